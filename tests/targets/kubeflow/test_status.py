"""What `status` and `cancel` make of the nodes, states and refusals of KFP's server."""

import re

import pytest
from kfp import dsl

import trainpool
from tests.samples.pipelines import config, report, train

REPORT = ["train failed on rank 1 (replica 1): KeyError: 'shard 17'", "1 other rank was stopped."]
LOG = "\n".join(
    [
        *(f"[rank 0] step {n}" for n in range(20_000)),
        *REPORT,
        "I0102 04:00:00.000001      19 launcher_v2.go:188] publish success.",
        "F0102 04:00:00.000002      19 main.go:58] failed to execute component: exit status 1",
        'time="2026-01-02T04:00:01.000Z" level=info msg="sub-process exited" argo=true',
        "Error: exit status 1",
    ]
)


@dsl.component(base_image="python:3.11")
def load_driver():
    pass


@dsl.pipeline
def sweep():
    loaded = load_driver()
    with dsl.ParallelFor([1, 2]) as epochs:
        trained = train(epochs=epochs).after(loaded)
        with dsl.If(trained.output > 0):
            report(value=trained.output)


@pytest.fixture
def run(api):
    return trainpool.submit(
        sweep, {**config("kubeflow", replicas=2), "kubeflow": {"host": api.url}}
    )


def states(status):
    assert list(status.tasks) == ["load-driver", "report", "train"]
    return [status.state, *(status.tasks[n].state for n in ("load-driver", "train", "report"))]


def test_only_the_pipelines_own_tasks_are_listed(api, run):
    for api.is_2_17, api.by_version in ((True, False), (False, True)):
        api.states = ["PENDING", "RUNNING", "SUCCEEDED"]
        assert states(run.status()) == ["pending"] * 4
        assert states(run.status()) == ["running", "succeeded", "running", "pending"]
        assert states(run.status()) == ["succeeded"] * 4


@pytest.mark.parametrize("is_newest_ui", [True, False])
def test_a_failure_has_its_cause_and_what_follows_is_skipped(api, run, is_newest_ui):
    api.states, api.log = ["FAILED"], LOG
    api.is_ui = api.is_2_17 = is_newest_ui
    api.outcomes = {"train[0]": ("Succeeded", "")}
    with pytest.raises(trainpool.RunFailed, match="shard 17") as failure:
        run.wait()
    *lines, last = failure.value.result.error.removeprefix("train[1: epochs=2]: ").split("\n  ")
    assert lines == REPORT
    assert re.fullmatch(r"That was in the pod pipeline-x7k2p-met\S+: Error \(exit code 1\)", last)
    # The other iteration's report has run.
    assert states(run.status()) == ["failed", "succeeded", "failed", "succeeded"]
    downloads = [call.path for call in api.seen("GET", ":read")]
    assert len(downloads) == len(set(downloads))


def test_causes_that_are_in_no_log(api, run):
    api.states, api.is_ui = ["FAILED"], False
    api.outcomes = {"train": ("Failed", "OOMKilled (exit code 137)")}
    said = run.status().error.splitlines()[::2]
    assert said == [f"train[{n}: epochs={n + 1}]: OOMKilled (exit code 137)" for n in (0, 1)]
    api.outcomes = {"train-driver": ("Error", "exceeded quota")}
    assert states(run.status()) == ["failed", "succeeded", "failed", "skipped"]
    cause, place = run.status().error.splitlines()[:2]
    assert cause.endswith("epochs=1]: exceeded quota") and "system-container-driver-" in place
    api.outcomes = {"root-driver": ("Error", "exceeded quota")}
    assert states(run.status()) == ["failed", "skipped", "skipped", "skipped"]
    assert run.status().error.startswith("root-driver: exceeded quota")
    api.outcomes = {"iteration-driver": ("Error", "exceeded quota")}
    assert run.status().error.startswith("for-loop-2-driver: exceeded quota")
    api.outcomes, api.has_v1 = {"train[0]": ("Succeeded", "")}, False
    assert run.status().error.startswith("train[1: epochs=2]: it failed\n  That was in the pod")
    assert states(run.status()) == ["failed", "succeeded", "failed", "succeeded"]
    api.outcomes = {"train-driver[0]": ("Error", "exceeded quota"), "train": ("Succeeded", "")}
    assert run.status().error == "train: it failed. Its log is on the run's page."


def test_a_step_that_writes_an_archive_is_listed_if_it_fails(api, run):
    tasks = api.runs[0]["pipeline_spec"]["pipeline_spec"]["root"]["dag"]["tasks"]
    api.states, api.busy = ["FAILED"], next(name for name in tasks if "runtime" in name)
    status = run.status()
    assert (status.tasks[api.busy].state, status.tasks["train"].state) == ("failed", "skipped")


def test_a_run_can_be_cancelled_twice_and_then_reads_cancelled(api, run):
    api.states = ["RUNNING"]
    run.cancel()
    run.cancel()
    assert len(api.seen("POST", ":terminate")) == 2 and run.status().state == "running"
    api.states = ["FAILED"]
    with pytest.raises(trainpool.RunFailed, match=r"was cancelled\.") as ending:
        run.wait()
    assert states(ending.value.result) == ["cancelled", "succeeded", "cancelled", "skipped"]
    api.outcomes = {"train": ("Failed", "Error (exit code 1)")}
    assert states(run.status()) == ["cancelled", "succeeded", "failed", "skipped"]
