"""`plan --like RUN`: what that run measured of each task, and whether it supports a forecast."""

from collections.abc import Iterator
from dataclasses import replace

from trainpool.errors import InputError, listing
from trainpool.ir.pipeline import Pipeline
from trainpool.planning.setups import setups_of
from trainpool.results import (
    FINAL_STATES,
    Plan,
    RunStatus,
    TaskExecution,
    TaskPlan,
    TaskSetup,
    Usage,
    hardware,
    totals,
)
from trainpool.runs.facts import task_of
from trainpool.runs.forecast import with_forecast
from trainpool.targets.client import latest_of

BATCHES = ("fixed", "growing")
_LEAST_STEPS = 5


def with_forecasts(
    plan: Plan, status: RunStatus, batch: str | None, pipeline: Pipeline | None = None
) -> Plan:
    """`status` has the usage from its logs, and `pipeline` is the rewritten one of the plan."""
    place = f"--like {status.id}"
    if batch not in (None, *BATCHES):
        raise InputError(f"--batch: {batch} is not one of {listing(BATCHES)}.")
    if status.state not in FINAL_STATES:
        raise InputError(f"{place}: that run is still {status.state}. Wait for its end.")
    latest = latest_of(status.executions)
    paths = [task.path for task in plan.tasks if task.is_selected]
    own = {path: [each for each in latest if (each.path or each.task) == path] for path in paths}
    if not own:
        raise InputError(f"{place}: no task is selected, so there is no size to forecast.")
    if not any(own.values()):
        raise InputError(
            f"{place}: that run has the tasks {listing(status.tasks)}, and not {listing(own)}. "
            "Name a run of this pipeline; `trainpool runs` lists them."
        )
    tasks, lacks, planned = {task.path: task for task in plan.tasks}, [], setups_of(pipeline, {})
    for path, executions in own.items():
        done = [each for each in executions if each.state == "succeeded" and not each.cached]
        usage, name = _usage(done), task_of(done[0]) if done else ""
        ran, code = status.setups.get(name), planned.get(name, TaskSetup()).code
        has_changed = bool(code and ran and ran.code and ran.code != code)
        if has_changed and pipeline and pipeline.name != status.pipeline:
            raise InputError(
                f"{place}: that run is of the pipeline {status.pipeline}, whose {path} has "
                f"other code. Name a run of {pipeline.name}; `trainpool runs` lists them."
            )
        if lack := _lack(bool(done), usage):
            lacks.append(f"{path} {lack}")
            why = f"in run {status.id} it {lack}"
        else:
            why = _misfit(tasks[path], plan.target, usage, status, ran)
        if why:
            tasks[path] = replace(tasks[path], forecast=[], assumptions=[f"No forecast: {why}."])
        else:
            tasks[path] = with_forecast(tasks[path], usage, batch)
            tasks[path].assumptions.extend(_caveats(has_changed, len(done), ran, plan.target))
    if len(lacks) == len(own):
        raise InputError(f"{place}: that run has no measurements: {lacks[0]}.")
    return replace(plan, tasks=list(tasks.values()))


def _usage(done: list[TaskExecution]) -> Usage:
    """Each iteration of a loop has its own imports, which no size shortens."""
    usages = [each.usage for each in done if each.usage]
    usage = Usage(**totals(usages))
    outside_s = sum(u.step.outside_s if u.step else u.time.running_s for u in usages if u.time)
    return replace(usage, step=usage.step and replace(usage.step, outside_s=outside_s))


def _caveats(has_changed: bool, count: int, ran: TaskSetup | None, target: str) -> Iterator[str]:
    if has_changed:
        yield "Its code has changed since that run, and is taken as no slower."
    if count > 1:
        yield f"It is the sum over {count} iterations of its loop."
    if ran and not ran.hardware:
        yield "The run does not say which hardware it got. It takes this one."
    if target == "local":
        yield "The run's replicas shared a machine, and saw no real network."


def _lack(has_run: bool, usage: Usage) -> str:
    if not has_run:
        return "did not train to its end. Name a run in which it succeeded, and was not reused"
    if not usage.step:
        return (
            "showed no torch training steps, or its logs have expired, or it is of an earlier "
            "release. Run it again, as a selected task"
        )
    if usage.step.data is None or usage.step.count < _LEAST_STEPS:
        return f"trained too briefly. Let it take {_LEAST_STEPS} steps and a few seconds at least"
    return ""


def _misfit(
    task: TaskPlan, target: str, usage: Usage, run: RunStatus, ran: TaskSetup | None
) -> str:
    assert usage.step
    if usage.step.replicas == 1:
        return "the run had one replica, and so has seen no network. Run it on 2"
    if usage.step.computing is None:
        return (
            "the run did not time its collectives on the GPUs. That takes NCCL, torch 2.5 or "
            "newer, and TORCH_NCCL_ENABLE_TIMING=1 under env"
        )
    if run.target != target:
        return f"the run was on {run.target}, which says nothing of {target}. Run it on 2 there"
    # One replica has only the primary's.
    if ran and ran.hardware and not f"{ran.hardware} + ".startswith(f"{hardware(task.pools)} + "):
        return f"the run was on {ran.hardware}. Run it on 2 replicas of this hardware"
    nprocs = [pool.nproc_per_node for pool in task.pools]
    if nprocs[0] + nprocs[-1] * (usage.step.replicas - 1) != usage.step.ranks:
        return "the run had another nproc_per_node. Run it on 2 replicas with this one"
    return ""
