"""Where a task's time went, from its usage lines to the summary, the JSON and the report."""

import json
from dataclasses import astuple, replace
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

from tests.cli.conftest import compiled
from tests.rigs.processes import overrides, trainpool
from tests.runs.test_report import TRAIN, at, page, table
from tests.runtime.test_usage import NVIDIA_SMI, with_nvidia_smi
from tests.samples.usage import GPU, usage_line
from trainpool.results import RunStatus, TaskStatus
from trainpool.runs.in_words import time_lines
from trainpool.runs.usage import UsageLines, with_usage
from trainpool.targets.client import sum_up
from trainpool.targets.events import last_words, parse

UNEVEN = """\
from kfp import dsl

@dsl.component(base_image="python:3.11")
def train():
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    done = torch.zeros(1)
    while not done.item():
        time.sleep(0.02 + 0.04 * dist.get_rank())
        done.fill_(os.path.exists("finish"))
        dist.all_reduce(done)
    dist.destroy_process_group()

@dsl.pipeline
def uneven():
    train()
"""


@pytest.mark.slow
def test_a_slow_rank_and_an_idle_gpu_in_unedited_code(command):
    group = overrides(enabled_for_node_names="train", replicas=2, launcher="direct")
    running = trainpool("run", compiled(UNEVEN), *group, env=with_nvidia_smi(NVIDIA_SMI, "0,1"))
    running.says("warning: rank 1 (replica 1) holds the others up")
    Path("finish").touch()
    summary = running.ends_with(0).stdout
    for part in (
        "Time of train: waiting ",
        " GPU-hours\n  rank 1 held the others up\n",
        "  GPUs: NVIDIA L4, 0 to 87% busy, memory up to 19.5 GiB of 22.5 GiB\n",
        "warning: train: GPU 1 of replica 1 stood idle",
    ):
        assert part in summary
    task = json.loads(Path(".trainpool/runs/0001/run.json").read_text())["tasks"]["train"]
    _, setup, ran, lost = task["time"].values()
    assert task["slowest_rank"] == 1 and ran > 12 and lost == 0
    assert task["gpu_hours"] == pytest.approx(2 * (setup + ran) / 3600, abs=1e-5)
    assert summary[summary.index("Time of") :] in command("status", "last").stdout
    assert "] event " not in running.output + command("logs", "last").stdout
    command("report", "last", "-o", "r.html")
    found = BeautifulSoup(Path("r.html").read_text(), "html.parser")
    assert table(found, "#time tbody")[0][0] == "train rank 1 held the others up"
    assert "stood idle" in found.select_one("#warnings").text


def line(began_s, *seconds, **more):
    return usage_line(at(0), began_s, *seconds, **more)


def accounted(*logs):
    """Each of `logs` is an execution of a submitted run, and its lines."""
    lines = {each.id: UsageLines() for each, _ in logs}
    for each, own in logs:
        for event in filter(None, map(parse, own)):
            lines[each.id].feed(event)
    status = sum_up(RunStatus("7", "", "succeeded"), [each for each, _ in logs])
    return with_usage(status, lines, is_submitted=True).tasks["train"]


def seconds(task):
    """The four times, and the GPU-seconds."""
    return *astuple(task.time), round(task.gpu_hours * 3600)


STARTING, WHOLE = line(30, 5, 10, 0, 0, is_last=False), line(30, 5, 10, 40, 7)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([STARTING, WHOLE], (35, 18, 40, 7, 130)),
        ([WHOLE, STARTING], (35, 18, 40, 7, 130)),
        ([STARTING], (35, 10, 55, 0, 130)),
        ([line(0, 0, 5, 25, 0, is_last=False), line(50, 0, 5, 45, 0)], (0, 10, 45, 45, 160)),
        ([line(0, 0, 5, 25, 0), line(50, 0, 5, 45, 0, saved_s=25)], (0, 10, 65, 25, 160)),
    ],
    ids=["whole", "out of order", "no last line", "a new primary", "which finds a checkpoint"],
)
def test_every_second_of_an_execution_is_counted_once(lines, expected):
    assert seconds(accounted((TRAIN, lines))) == expected


@pytest.mark.parametrize(
    "damaged",
    [
        WHOLE[:-9],
        WHOLE.replace('"running_s": 40', '"running_s": NaN'),
        WHOLE.replace('"running_s": 40', '"running_s": -40'),
        WHOLE.replace('"running_s": 40', '"running_s": "long"'),
        WHOLE.replace('"mean_use": 87', '"mean_use": 1e999'),
        WHOLE.replace('"gpu_count": 2', f'"gpu_count": {10**400}'),
        WHOLE.replace('"version": 1', '"version": 2'),
        "[trainpool] event " + "[" * 100_000,
        "[trainpool] event is up",
    ],
    ids=["cut", "NaN", "negative", "text", "infinite", "huge", "newer", "nested", "words"],
)
def test_a_damaged_line_is_passed_over(damaged):
    assert accounted((TRAIN, [STARTING, damaged])) == accounted((TRAIN, [STARTING]))
    assert accounted((TRAIN, [damaged])).time is None


def test_a_failed_try_is_lost_and_no_gpu_is_held_until_the_next():
    first = replace(TRAIN, id="0", state="failed", finished=at(20))
    again = replace(TRAIN, started=at(3000), finished=at(3050))
    logs = (first, [line(0, 0, 5, 15, 0)]), (again, [line(3000, 0, 5, 45, 0)])
    assert seconds(accounted(*logs)) == (0, 10, 45, 2995, 140)
    assert [row[0] for row in table(page(*logs), "#time tbody")] == ["train (try 2)"]


def test_what_did_not_run_or_has_no_known_end_gains_no_time():
    assert accounted((replace(TRAIN, cached=True), [WHOLE])).time is None
    ended = replace(TRAIN, state="failed", finished=None)
    assert seconds(accounted((ended, [WHOLE]))) == (5, 10, 40, 7, 114)


def test_iterations_are_added_up_and_the_report_has_each():
    passes = [replace(TRAIN, id=str(n), index=[n], label=f"train[{n}]") for n in range(2)]
    idle = {**GPU, "index": 1, "mean_use": 0, "peak_use": 0}
    logs = (passes[0], [WHOLE]), (passes[1], [line(0, 0, 2, 98, 0, slowest_rank=0, gpus=[idle])])
    assert list(time_lines({"train": accounted(*logs), "other": TaskStatus("succeeded")})) == [
        "Time of train, over its iterations: waiting 35s, set-up 20s, running 2m18s, "
        "lost to restarts 7s, 0.09 GPU-hours",
        "  rank 0 held the others up",
        "  GPUs: NVIDIA L4, 0% busy, memory up to 20.0 GiB of 24.0 GiB",
    ]
    found = page(*logs)
    assert table(found, "#time tbody") == [
        ["train[0]", "5s", "48s", "40s", "7s", "0.05", ""],
        ["train[1] rank 0 held the others up", "0s", "2s", "1m38s", "0s", "0.06", ""],
    ]
    widths = [part["style"] for part in found.select(".shares i")[:4]]
    assert widths == [f"width:{percent}.00%" for percent in (5, 48, 40, 7)]
    assert "0.11 GPU-hours in all" in found.text
    assert [cell.text for cell in found.select(".gpus .bad")] == ["0%", "0%"]


def test_last_words_are_for_people():
    log = ["[rank 0] loading", STARTING, '[trainpool] metrics 1.00 {"step": 1}', "Killed", WHOLE]
    assert last_words("train", log).lines == ["[rank 0] loading", "Killed"]


def test_the_cost_and_what_was_lost_of_it():
    step = {"seconds": 1, "count": 40, "replicas": 2, "ranks": 2, "outside_s": 5}
    step |= {"computing": 0.4, "data": 0, "communicating": 0.1, "waiting": 0.5, "bytes": 2 << 20}
    hourly = {"currency": "EUR", "per_hour": 3600}
    first = line(0, 0, 5, 25, 0, cost=30, **hourly)
    task = accounted(
        (TRAIN, [first, line(50, 0, 5, 45, 0, saved_s=25, cost=50, step=step, **hourly)])
    )
    # No machine was held between the two primaries.
    assert (task.cost, task.cost_of_restarts, task.cost_of_waiting) == (80, 5, 20)
    assert list(time_lines({"train": task}))[1:4] == [
        "  A step: 1 s, 1 steps a second, 2 MiB exchanged; computing 40%, waiting for data 0%, "
        "communicating 10%, waiting for a slower rank 50%",
        "  Waiting for a slower rank holds the step up. Even batches usually help, and less work "
        "that only one rank does.",
        "  Estimated cost: 80.00 EUR, of which it lost 5.00 EUR to restarts and 20.00 EUR to "
        "waiting ranks",
    ]
    assert accounted((TRAIN, [WHOLE])).cost is None


def test_a_killed_primary_is_paid_for_and_an_absent_replica_is_not():
    hourly = {"currency": "EUR", "per_hour": 3600}
    killed = line(0, 0, 5, 0, 0, cost=5, is_last=False, **hourly)
    task = accounted((TRAIN, [killed, line(50, 0, 5, 45, 0, cost=50, **hourly)]))
    assert (task.cost, task.cost_of_restarts) == (100, 45)
    # For 80 s, one of eight replicas waited for the others to come back.
    task = accounted((TRAIN, [line(0, 0, 5, 15, 80, cost=30, **hourly)]))
    assert (task.cost, task.cost_of_restarts) == (30, 10)
