"""Decide whether a run lacks capacity, and describe the run that has its tasks' next choices."""

import copy
import logging
import re
import time
from dataclasses import dataclass, replace

from trainpool.errors import TrainpoolError
from trainpool.ir import mark
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.planning.rewritten import stored_plan
from trainpool.results import FINAL_STATES, hardware
from trainpool.runtime.specs.task import SPENT, Policy
from trainpool.runtime.specs.verdict import ABSENT
from trainpool.targets.values import seconds_in
from trainpool.targets.vertex.client.cloud_logging import CloudLogging
from trainpool.targets.vertex.client.connection import Resource
from trainpool.targets.vertex.client.failures import Explanation, Failures
from trainpool.targets.vertex.client.records import Record
from trainpool.targets.vertex.client.task_tree import Node, error_of
from trainpool.targets.vertex.client.training_jobs import TrainingJobs, is_waiting
from trainpool.targets.vertex.compiling.custom_job import FLEX_START_WAIT_S

_LOG = logging.getLogger("trainpool")
# Google documents no code for a stockout.
_SHORTAGE = re.compile(
    r"Resources are insufficient[^\n]{0,200}|The following quota metrics exceed[^\n]{0,300}"
)
# Vertex may go on to quote the user's own errors.
_REPLICA_FAILED = re.compile(r"exited with a non-zero status|ran out of memory")
_LOOK_EVERY_S = 30.0


@dataclass(frozen=True)
class _Choice:
    """What a task that has a fallback left is trying in this run."""

    node: Node
    task: Task
    mark: mark.Mark
    # Why it got no machines.
    cause: str = ""

    @property
    def used(self) -> int:
        """How many of the plan's fallbacks this run and those before it have had."""
        return len(self.mark.plan["fallbacks"]) - len(self.mark.containers)

    @property
    def settings(self) -> Json:
        plan = self.mark.plan
        changed = plan["fallbacks"][self.used - 1]["settings"] if self.used else {}
        return {**plan["settings"], **changed}

    @property
    def flex_start_wait_s(self) -> float | None:
        if self.settings.get("vertex.strategy") != "FLEX_START":
            return None
        wait_s = self.settings.get("vertex.max_wait_duration")
        return float(FLEX_START_WAIT_S if wait_s is None else wait_s)


def _choice_of(node: Node) -> _Choice | None:
    if node.task and (found := mark.read(node.task)) and found.containers:
        return _Choice(node, node.task, found)
    return None


class Fallbacks:
    """Watches one run. Nothing falls back unless every task that holds the run up can."""

    def __init__(self, run: Resource, logs: CloudLogging, failures: Failures) -> None:
        self._run, self._jobs, self._failures = run, TrainingJobs(logs, run.location), failures
        # The tasks that were all waiting at the last look, and since when.
        self._waiting: tuple[set[str], float] = (set(), 0.0)
        self._next_look = 0.0
        self._has_warned = False
        self._cancelled_for: list[_Choice] = []

    def next_pipeline(self, run: Record) -> Pipeline | None:
        """After each poll. With a result, the run and the jobs that it replaces have ended."""
        steps, state = run.steps, run.state
        if not any(map(_choice_of, steps)):
            return None
        failed = [node for node in steps if node.state == "failed"]
        if state not in FINAL_STATES:
            self._watch(steps, failed)
            return None
        if state == "succeeded" or (state == "cancelled" and not self._cancelled_for):
            return None
        known = {each.node.id for each in self._cancelled_for}
        others = self._shortages([node for node in failed if node.id not in known])
        if others is None or not (short := [*self._cancelled_for, *others]):
            return None
        for node in (node for node in steps if node.id in {each.node.id for each in short}):
            self._jobs.stop(node)
        spent = self._totals(short)
        new = _with_next_choices(run.pipeline, short, self._run.id)
        for task in (task for task in new.tasks if task.path in spent):
            task.give(SPENT, str(spent[task.path]))
        return new

    def _totals(self, short: list[_Choice]) -> dict[str, float]:
        """By each task that has max_cost. One that has nothing left asks for no more machines."""
        totals: dict[str, float] = {}
        for each in short:
            if limit := each.settings.get("max_cost"):
                before = each.task.bound.get(SPENT, {}).get("runtimeValue", {}).get("constant", 0)
                total = float(before) + self._spent(each)
                if total >= limit:
                    raise TrainpoolError(
                        f"{each.task.path} had no capacity, and has spent its max_cost. "
                        "`trainpool retry` allows as much again, and resumes from checkpoint_dir."
                    )
                totals[each.task.path] = max(total, totals.get(each.task.path, 0))
        return totals

    def _spent(self, own: _Choice) -> float:
        """At most: a spot job has no machines for some of its time."""
        job, plan = self._jobs.of(own.node) or {}, stored_plan(own.task, own.mark)
        began, ended = seconds_in(job, "startTime"), seconds_in(job, "endTime")
        pools = (plan.fallbacks[own.used - 1] if own.used else plan).pools
        specs = job.get("jobSpec", {}).get("workerPoolSpecs", [])
        counts = (int(each.get("replicaCount", 1)) for each in specs)
        hourly = sum(n * (pool.price or 0) for n, pool in zip(counts, pools, strict=False))
        return hourly * ((ended or time.time()) - began) / 3600 if began else 0.0

    def _watch(self, steps: list[Node], failed: list[Node]) -> None:
        if self._cancelled_for or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_EVERY_S
        # A task that waits only for the ones before it has no job yet.
        active = [n for n in steps if n.state == "running" or (n.state == "pending" and n.attempts)]
        try:
            stalled = self._stalled(active)
            if not stalled or self._shortages(failed) is None:
                return
        except TrainpoolError as error:
            if not self._has_warned:
                _LOG.warning("a job that only waits for machines may not fall back: %s", error)
            self._has_warned = True
            return
        _LOG.warning("%s: %s. Cancelling the run.", stalled[0].task.path, stalled[0].cause)
        self._run.ask("cancel")
        self._cancelled_for = stalled

    def _stalled(self, active: list[Node]) -> list[_Choice]:
        (ids, since), self._waiting = self._waiting, (set(), 0.0)
        found, limit_s = [], 0.0
        for node in active:
            # A flex start is meant to wait, and has a limit of its own.
            if not (own := _choice_of(node)) or own.flex_start_wait_s is not None:
                return []
            if not ((job := self._jobs.of(node)) and is_waiting(job)):
                return []
            own_s = own.settings.get("join_timeout") or Policy.join_timeout_s
            cause = f"its job had no machines after {own_s:g} s (join_timeout)"
            found.append(replace(own, cause=cause))
            limit_s = max(limit_s, own_s)
        now = {node.id for node in active}
        self._waiting = now, since if now == ids else time.monotonic()
        return found if time.monotonic() - self._waiting[1] >= limit_s else []

    def _shortages(self, failed: list[Node]) -> list[_Choice] | None:
        """None if one has failed for another cause, or has no choice left."""
        found = []
        for own in map(_choice_of, failed):
            if not (own and (cause := self._lack_of_capacity(own.node, own.flex_start_wait_s))):
                return None
            found.append(replace(own, cause=cause))
        return found

    def _lack_of_capacity(self, node: Node, wait_s: float | None) -> str | None:
        def explanation() -> Explanation:
            return self._failures.explain([node], True).get(node.id, Explanation(never_ran=True))

        said = error_of(node.detail)
        if node.launches:
            # The task's own error says only that Google's launcher has exited.
            job = self._jobs.of(node)
            said = error_of(job) if job else explanation().text
        if not _REPLICA_FAILED.search(said) and (found := _SHORTAGE.search(said)):
            return found[0]
        if (logged := explanation()).cause == ABSENT:
            return logged.text.partition("\n")[0]
        has_waited = wait_s and node.created and node.ended - node.created >= wait_s
        if has_waited and logged.never_ran and not _REPLICA_FAILED.search(said):
            return f"its flex start had no machines after {wait_s:g} s (max_wait_duration)"
        return None


def _with_next_choices(old: Pipeline, short: list[_Choice], run_id: str) -> Pipeline:
    new = Pipeline(copy.deepcopy(old.spec), origin=old.origin)
    # The iterations of a loop have one container between them.
    for label, each in {s.task.component["executorLabel"]: s for s in short}.items():
        choices, used = stored_plan(each.task, each.mark).fallbacks, each.used
        was = f"fallback {choices[used - 1].number}" if used else "the first choice"
        lack = f"There was no capacity for {was} in run {run_id}: {each.cause.rstrip('. ')}."
        got = choices[used]
        size = "" if got.follows_parameter else f"{got.replicas} x "
        head = f"using fallback {got.number}, on {size}{hardware(got.pools)}."
        _LOG.warning("%s: %s %s", each.task.path, head, lack)
        container, *left = each.mark.containers
        story = "\n".join([head, *each.mark.fell_back.splitlines()[1:], lack])
        text = replace(each.mark, containers=left, fell_back=story).encode()
        env = [*container.get("env", []), {"name": mark.VARIABLE, "value": text}]
        new.executors[label]["container"] = {**container, "env": env}
    return new
