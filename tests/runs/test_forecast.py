"""A forecast's numbers, against cases that can be worked out by hand, and its refusals."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import pytest

import trainpool
from tests.samples.pipelines import config, simple
from trainpool.api.forecast import with_forecasts
from trainpool.ir import files
from trainpool.planning.setups import from_plan, setups_of
from trainpool.results import RunStatus, Step, TaskExecution, TaskStatus, TaskTime, Usage

SHARES = dict.fromkeys(("computing", "data", "communicating", "waiting"), 0.0)
# 1,000 steps of a second on two replicas, after 100 s of set-up and imports.
STEP = Step(1.0, 1000, 2, 2, 60, prefetching=0, overlapped=0, bytes=10**9, **SHARES)
TIME = TaskTime(waiting_s=500, setup_s=40, running_s=1060)


def plan_of(target="vertex", **block):
    return planned(json.dumps(config(target, **block)))


@functools.cache
def planned(text):
    return trainpool.plan(simple, [json.loads(text), {"prices": {"per_hour": {"default": 18}}}])


def run_with(step, name="train", state="succeeded", slowest_rank=None, ran=None, **more):
    ran = plan_of(**{"replicas": 2, **(ran or {})})
    usage = Usage(time=TIME, step=step, slowest_rank=slowest_rank)
    execution = TaskExecution(name, state, "1", path=name, usage=usage, **more)
    return RunStatus(
        "7",
        "",
        state,
        {name: TaskStatus(state)},
        executions=[execution],
        target=ran.target,
        setups={name: from_plan(ran.tasks[0])},
    )


def forecast(batch=None, replicas=4, slowest_rank=None, **shares):
    run = run_with(replace(STEP, **shares), slowest_rank=slowest_rank)
    return with_forecasts(plan_of(replicas=replicas), run, batch).tasks[0]


def at(task, replicas):
    return next(each for each in task.forecast if each.replicas == replicas)


@pytest.mark.parametrize(
    ("batch", "shares", "at_4", "at_8"),
    [
        ("fixed", {"computing": 1}, 500, 250),
        ("growing", {"computing": 1}, 500, 250),
        # A ring sends 1, 1.5 and 1.75 times the gradients at 2, 4 and 8.
        ("fixed", {"computing": 0.2, "communicating": 0.8}, 100 + 1200, 50 + 1400),
        ("growing", {"computing": 0.2, "communicating": 0.8}, 1400 / 2, 1600 / 4),
        ("fixed", {"computing": 0.5, "data": 0.4, "communicating": 0.1}, 450 + 150, 225 + 175),
        # Prefetching workers go on while the gradients travel.
        (
            "fixed",
            {"computing": 0.2, "data": 0.7, "prefetching": 0.7, "communicating": 0.1},
            500,
            250,
        ),
        ("growing", {"computing": 0.8, "waiting": 0.2, "slowest_rank": 1}, 500, 250),
    ],
)
def test_the_time_at_other_sizes(batch, shares, at_4, at_8):
    task = forecast(batch, **shares)
    assert [at(task, n).seconds - 100 for n in (2, 4, 8)] == pytest.approx(
        [1000, at_4, at_8], abs=1
    )
    for each in task.forecast:
        assert each.low_s < each.seconds < each.high_s
        assert each.cost == pytest.approx(each.replicas * 18 * each.seconds / 3600)


def test_gradients_that_hid_behind_the_backward_pass_come_out_as_it_shrinks():
    hidden = {"computing": 0.96, "communicating": 0.04, "overlapped": 0.36, "collectives": 10}
    assert at(forecast("growing", **hidden), 4).seconds - 100 == pytest.approx(510, abs=10)
    assert at(forecast("fixed", **hidden), 8).seconds - 100 == pytest.approx(240 + 580, abs=40)


def test_each_iteration_of_a_loop_keeps_its_own_imports():
    once = run_with(replace(STEP, computing=1))
    passes = [replace(once.executions[0], id=str(n), index=[n]) for n in range(3)]
    (task,) = with_forecasts(plan_of(replicas=4), replace(once, executions=passes), "fixed").tasks
    assert at(task, 8).seconds == pytest.approx(3 * (100 + 250), abs=1)
    assert "the sum over 3 iterations" in task.assumptions[-1]


def test_waiting_for_no_one_rank_grows_with_the_ranks():
    assert at(forecast("growing", computing=0.8, waiting=0.2), 8).seconds > 100 + 250 + 50


def test_the_size_past_which_machines_stop_paying():
    assert forecast("fixed", computing=0.2, communicating=0.8).pays_up_to == 1
    assert forecast("fixed", computing=0.95, communicating=0.05).pays_up_to == 16
    # The 100 s that no size shortens set a limit of their own.
    assert forecast("growing", computing=1).pays_up_to == 32


def test_the_range_covers_what_the_run_does_not_show():
    shares = {"computing": 0.5, "communicating": 0.5}
    fixed, growing, either = (at(forecast(b, **shares), 8) for b in ("fixed", "growing", None))
    assert either.seconds == growing.seconds and growing.high_s < fixed.seconds < either.high_s
    assert at(forecast(None, **shares), 8) == either
    bundled = with_forecasts(
        plan_of(replicas=4), run_with(replace(STEP, batch="fixed", **shares)), None
    )
    assert at(bundled.tasks[0], 8) == fixed
    assert at(forecast("growing", computing=0.1, data=0.9), 8).high_s > 1000
    nccl = at(forecast("growing", overlapped=None, **shares), 8)
    assert nccl.low_s < nccl.seconds <= growing.seconds and nccl.high_s >= growing.high_s


def test_there_is_no_number_far_past_the_run():
    task = forecast(replicas=128, computing=1)
    assert max(each.replicas for each in task.forecast) <= 32
    assert "no forecast past 32 replicas" in task.assumptions[-1]


@pytest.mark.parametrize(
    ("step", "ran", "why"),
    [
        ({"replicas": 1, "ranks": 1}, {"replicas": 1}, "has seen no network"),
        ({"replicas": 1, "ranks": 8}, {"replicas": 1, "nproc_per_node": 8}, "has seen no network"),
        ({"computing": None}, {}, "did not time its collectives"),
        ({}, {"target": "local"}, "the run was on local"),
        ({}, {"primary_pool": {"machine_type": "n1-standard-8"}}, "the run was on n1-standard-8"),
        ({"ranks": 4}, {"nproc_per_node": 2}, "another nproc_per_node"),
    ],
)
def test_a_run_that_supports_no_forecast_gives_no_number(step, ran, why):
    run = run_with(replace(STEP, **{"computing": 1, **step}), ran=ran)
    (task,) = with_forecasts(plan_of(replicas=4), run, None).tasks
    assert task.forecast == [] and task.pays_up_to is None and why in task.assumptions[0]


@pytest.mark.parametrize(
    ("run", "said"),
    [
        ({"name": "evaluate"}, "has the tasks evaluate, and not train"),
        ({"step": None}, "no measurements: train showed no torch training steps"),
        ({"step": replace(STEP, computing=None, data=None)}, "trained too briefly"),
        ({"state": "failed"}, "did not train to its end"),
        ({"cached": True}, "was not reused"),
        ({"state": "running"}, "is still running"),
    ],
)
def test_a_run_of_no_use_is_refused(run, said):
    with pytest.raises(trainpool.InputError, match=f"--like 7: .*{said}"):
        with_forecasts(plan_of(replicas=4), run_with(**{"step": STEP, **run}), None)


def test_a_task_of_the_same_name_in_another_pipeline_is_another_task():
    trainpool.compile(simple, config("vertex", replicas=4), "p.yaml")
    pipeline, run = (
        files.parse(Path("p.yaml").read_text(), ""),
        run_with(replace(STEP, computing=1)),
    )
    own = setups_of(pipeline, {})["train"].code

    def assumed(name, code):
        setups = {"train": replace(run.setups["train"], code=code)}
        like = replace(run, pipeline=name, setups=setups)
        return " ".join(
            with_forecasts(plan_of(replicas=4), like, None, pipeline).tasks[0].assumptions
        )

    assert "took 1,000 steps" in assumed("other", own) and "changed" not in assumed("other", own)
    assert "Its code has changed" in assumed(pipeline.name, {"component": "0"})
    with pytest.raises(trainpool.InputError, match="of the pipeline other, whose train has other"):
        assumed("other", {"component": "0"})
