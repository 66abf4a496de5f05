"""`status` and `logs` on what KFP 2.17 and the next server really answered."""

import contextlib
import json
from pathlib import Path

import pytest

from tests.rigs.recorded_kubeflow import RUNS, Recorded
from tests.rigs.vertex_user import give

STATES = {
    "rank-fails": ("failed", {"check": "skipped", "train": "failed"}),
    "cancelled": ("cancelled", {"check": "skipped", "train": "cancelled"}),
    "retried": ("succeeded", dict.fromkeys(("prep", "train"), "succeeded")),
    "stored-archives": ("succeeded", {"train": "succeeded"}),
    "control-flow": (
        "succeeded",
        {**dict.fromkeys(("best", "say", "train"), "succeeded"), "say-2": "skipped"},
    ),
}
ALL_WELL = "succeeded", dict.fromkeys(("check", "train"), "succeeded")
with_and_without_v1 = pytest.mark.parametrize("has_v1", [True, False], ids=["v1", "no v1"])


@pytest.fixture
def replay(capsys):
    def start(*names, has_v1=True):
        server = stack.enter_context(Recorded(*names))
        if not has_v1:
            server.forget("/v1beta1/")
        config = {"target": "kubeflow", "kubeflow": {"host": server.url}}
        Path("trainpool.yaml").write_text(json.dumps(config))
        server.ask = lambda verb, *more, code=0: give(capsys, verb, server.run_id, *more, code=code)
        return server

    with contextlib.ExitStack() as stack:
        yield start


@with_and_without_v1
@pytest.mark.parametrize("name", RUNS)
def test_each_task_has_its_state(replay, name, has_v1):
    state, tasks = STATES.get(name.partition("/")[2], ALL_WELL)
    found = replay(name, has_v1=has_v1).ask("status", "--json", code=int(state != "succeeded")).json
    assert (found["state"], {n: t["state"] for n, t in found["tasks"].items()}) == (state, tasks)


@with_and_without_v1
@pytest.mark.parametrize("name", ["2.17/succeeds", "2.17/pod-deleted", "next/succeeds"])
def test_a_run_shows_its_results(replay, name, has_v1):
    server = replay(name, has_v1=has_v1)
    train = server.ask("status", "--json").json["tasks"]["train"]
    assert train["outputs"]["Output"] == "plain" and not train["warnings"]
    assert train["outputs"]["metrics"]["metadata"] == {"accuracy": 0.93}
    assert train["outputs"]["model"]["uri"].endswith("/model")
    assert "train.metrics  accuracy 0.93" in server.ask("status").stdout


def test_a_cached_task_has_the_results_of_the_run_that_made_them(replay):
    server = replay("2.17/cached", "2.17/succeeds")
    train = server.ask("status", "--json").json["tasks"]["train"]
    assert train["cached"] and not train["outputs"] and "an earlier run's" in train["warnings"][0]
    # The run that it took them from was not recorded, and this one had another config.
    earlier = server.runs[1]
    earlier["pipeline_spec"] = server.run["pipeline_spec"]
    outputs = server.ask("status", "--json").json["tasks"]["train"]["outputs"]
    assert outputs["Output"] == "plain" and earlier["run_id"] in outputs["model"]["uri"]


@with_and_without_v1
@pytest.mark.parametrize("name", ["2.17/rank-fails", "next/rank-fails"])
def test_a_failure_leads_with_its_cause_after_its_pod_has_gone(replay, name, has_v1):
    server = replay(name, has_v1=has_v1)
    first, *rest = server.ask("status", "--json", code=1).json["error"].splitlines()
    assert first == "train failed on rank 1 (replica 1): ValueError: row 17 is broken"
    assert "Traceback" in rest[0] and rest[-1].startswith("  That was in the pod probe-")
    logs = server.ask("logs", "train")
    assert "train | [rank 1] hello from 1 of 2" in logs.stdout and "warning" not in logs.stderr
    assert ".go:" not in logs.stdout + "".join(rest)


@with_and_without_v1
def test_a_sub_pipelines_task_is_shown_beside_a_loops_of_its_name(replay, has_v1):
    lines = replay("2.17/control-flow", has_v1=has_v1).ask("status").lines
    for label in ("inner/train", "train[0: rate=0.1]", "train[1: rate=0.2]"):
        assert sum(line.startswith(f"  {label} ") and "succeeded" in line for line in lines) == 1


def test_a_launcher_step_that_argo_ran_again_has_two_attempts(replay):
    found = replay("2.17/launcher-deleted").ask("status", "--json").json
    lost, last = (each for each in found["executions"] if each["task"] == "train")
    assert (lost["state"], last["state"]) == ("failed", "succeeded") and not found["error"]
    assert "Argo made it again" in lost["error"] and lost["finished"] == last["started"]


def no_tasks(server):
    server.forget("/tasks")


def other_fields(server):
    rows = server.body("/tasks")
    rows["items"] = rows.pop("tasks")


def no_such_task(server):
    rows = server.body("/tasks")
    rows["tasks"] = [row for row in rows["tasks"] if row["name"] != "train"]


@pytest.mark.parametrize(
    "change",
    [
        no_tasks,
        other_fields,
        no_such_task,
        lambda server: server.run.update(state="ARCHIVING"),
        lambda server: server.body("/tasks")["tasks"][-1].update(state="DONE"),
        lambda server: server.body("/tasks")["tasks"][-1].pop("scope_path"),
    ],
)
def test_an_answer_that_is_not_understood_is_an_error(replay, change):
    server = replay("next/succeeds", has_v1=False)
    change(server)
    for verb in ("status", "logs"):
        done = server.ask(verb, code=1)
        assert not done.stdout and "Upgrade" in done.stderr and "Traceback" not in done.stderr


def test_a_server_with_no_route_for_logs_is_an_error(replay):
    server = replay("next/rank-fails", has_v1=False)
    server.forget("main-logs")
    assert "none of the known routes for logs" in server.ask("logs", code=1).stderr
