"""Decide how a training job ends. Only the relay can say that it succeeded.

The cluster is polled, so there is no watch to lose.
"""

from __future__ import annotations

import functools
import time
from dataclasses import replace
from typing import Any

from ..specs.spending import Spending
from ..specs.task import TaskSpec
from ..specs.verdict import ABSENT, PRIMARY_LOST, REPLICA_LOST, STOPPED, TIMEOUT, UNREADY, Verdict
from ..system import events
from ..system.countdown import Countdown
from ..system.logs import say, write
from .api import Api, ApiError
from .job import TrainingJob, is_suspended
from .obstacles import NEVER_PASSES_S, SELDOM_PASSES_S, Cluster, Obstacle
from .pods import Pod
from .relay import Relay

# An obstacle that is gone sooner than this is not worth a line.
_QUIET_S = 5.0
_ABSENCES = (ABSENT, UNREADY, REPLICA_LOST, PRIMARY_LOST, STOPPED)


class Monitor:
    def __init__(
        self, api: Api, job: TrainingJob, relay: Relay, spec: TaskSpec, has_fallback: bool = False
    ) -> None:
        """With a fallback, it waits in a queue for no longer than join_timeout."""
        self._api, self._job, self._relay, self._spec = api, job, relay, spec
        self.has_fallback, self._was_queued = has_fallback, False
        # Set where the job has failed for want of room, and for nothing else.
        self.shortage = ""
        # Set where it has failed of something that the next kind of job lacks.
        self.fault_of_kind = ""
        self._cluster, self._spending = Cluster(api, job), Spending(spec.policy)
        # By uid, with those that were preempted.
        self._every: dict[str, Pod] = {}
        self._described: Any = {"spec": {}, "metadata": {}}
        self._fault, self._countdown = "", Countdown()
        self._steady_at = time.monotonic()
        # Since when there has been an obstacle of each patience.
        self._blocked_at: dict[float, float] = {}
        # How long pods have run, and by when those that were preempted must have been killed.
        self._ran_s = self._cleared_at = 0.0
        self._say_once = functools.cache(say)

    @property
    def _pods(self) -> list[Pod]:
        return [pod for pod in self._every.values() if not pod.preempted]

    def run(self) -> Verdict:
        relay, verdict, heard, looked_at = self._relay, None, False, 0.0
        while verdict is None:
            relay.changed.wait(0.3 if heard or self._fault or self._absent() else 3.0)
            relay.changed.clear()
            # Only a look that follows a report can tell whether a preemption has caused it.
            now, heard = time.monotonic(), self._has_failed()
            if any(pod.running for pod in self._pods):
                self._ran_s += now - looked_at
            self._spending.count(pod.index for pod in self._every.values() if pod.running)
            relay.spent = self._spending.total
            seen, looked_at = self._look(), now
            if seen and not self._is_clearing():
                relay.let_start(now)
            if heard or not self._has_failed():
                verdict = self._judge(seen)
        relay.over = True
        # Deleting the job deletes the logs.
        draining = Countdown()
        draining.start()
        while not draining.over:
            self._look()
            if all(pod.drained for pod in self._every.values()):
                break
            time.sleep(0.2)
        if verdict.code:
            endings = [self._ending(pod) for pod in self._pods if pod.cause not in verdict.report]
            return replace(verdict, report="\n".join([verdict.report, *endings[:8]]))
        return verdict

    def _ending(self, pod: Pod) -> str:
        return f"Kubernetes says of replica {pod.index}, in the pod {pod.name}: {pod.cause}"

    def _has_failed(self) -> bool:
        return bool(self._relay.reports.verdict or self._relay.reports.problem)

    def _is_clearing(self) -> bool:
        """Preempted pods hold the checkpoint folder until they have saved."""
        left = any(pod.preempted and not pod.ended for pod in self._every.values())
        return left and time.monotonic() < self._cleared_at

    def _look(self) -> bool:
        listed = {}
        try:
            listed = {pod["metadata"]["uid"]: pod for pod in self._job.pods()}
            self._described = self._api.call("GET", self._job.path, patience_s=0)
        except ApiError as error:
            if error.passing:
                return False
            if error.status != 404:
                raise
            self._note_fault(f"the job {self._job.name} was deleted")
        generation = self._described["metadata"].get("generation", 0)
        for uid, described in listed.items():
            if uid not in self._every:
                self._every[uid] = Pod(self._api, described, self._job.chosen, generation)
        staying = [pod for pod in self._pods if not pod.deleted]
        for uid, pod in self._every.items():
            pod.update(listed[uid]) if uid in listed else pod.vanish()
        # Two changes of the job between two looks: it was suspended, and admitted again.
        suspended = is_suspended(self._described)
        stale = [pod for pod in self._pods if suspended or pod.generation < generation - 1]
        if any(pod.deleted for pod in stale if pod in staying):
            self._start_over(stale)
        return True

    def _start_over(self, preempted: list[Pod]) -> None:
        if self._fault or self._relay.over or self._has_succeeded():
            return
        for pod in preempted:
            pod.preempted = True
        self._relay.start_over(int(self._ran_s))
        self._countdown, self._say_once = Countdown(), functools.cache(say)
        self._steady_at = time.monotonic()
        self._cleared_at = self._steady_at + self._job.grace_s
        then = "resume from its checkpoint, if it has one"
        if not self._spec.checkpoint_dir:
            then = "start over, as there is no checkpoint_dir"
        text = "the job was preempted, which costs no restart"
        action = f"Once admitted again it will {then}."
        facts = {"by": "launcher", "cause": STOPPED, "text": text, "action": action}
        write(2, events.with_words(f"[trainpool] {text}. {action}", "restart", **facts))

    def _has_succeeded(self) -> bool:
        return len(self._relay.reports.delivered) == len(self._spec.nprocs)

    def _judge(self, seen: bool) -> Verdict | None:
        reports, failed = self._relay.reports, f"{self._spec.task} failed"
        if self._has_succeeded():
            return Verdict(0)
        if self._has_failed():
            self._countdown.start()
            if not (seen or self._countdown.over):
                return None
        if reports.problem:
            return Verdict(1, f"{failed}: {reports.problem}. No outputs were published.")
        if verdict := reports.verdict:
            more = [self._fault] if self._fault and verdict.cause == REPLICA_LOST else []
            obstacles = [] if self._fault else self._obstacles()
            more += [f"Still waiting: {each.text}" for each in obstacles[:3]]
            if verdict.join_timed_out and verdict.cause in _ABSENCES:
                self._note_remedy(self._obstacles())
            if reports.ran_before_s and verdict.cause == TIMEOUT:
                more.append(f"That is after {reports.ran_before_s} s before it was preempted.")
            return replace(verdict, report="\n".join([verdict.report, *more]).strip())
        # A primary that runs stops the ranks itself, and lets them save.
        if 0 in self._absent() and (over := self._spending.verdict(self._spec.task)):
            return over
        if seen:
            self._find_faults()
        others_run = any(pod.running for pod in self._pods)
        if self._fault and (not others_run or self._countdown.over or self.fault_of_kind):
            return Verdict(1, f"{failed}: {self._fault}")
        stalled = self._stalled() if seen else ""
        return Verdict(1, f"{failed}: {stalled}") if stalled else None

    def _note_remedy(self, obstacles: list[Obstacle]) -> None:
        """After a wait that has failed: would a fallback help, or another kind of job?"""
        first = {each.nature: each.text.partition("\n")[0] for each in reversed(obstacles)}
        if "mistake" in first:
            return
        # The operator's init container gives up on a primary that has found no room.
        self.shortage = first.get("shortage", "")
        if self._job.other_kinds:
            self.fault_of_kind = first.get("kind", "")

    def _find_faults(self) -> None:
        reports, ends = self._relay.reports, [0] * len(self._spec.nprocs)
        for pod in self._pods:
            if pod.cause and self._spec.policy.max_restarts:
                self._say_once(self._ending(pod))
            if pod.ends and pod.index not in reports.delivered:
                ends[pod.index] += len(pod.ends)
                # Once training is over, there is no group for a new pod to join.
                if ends[pod.index] > self._spec.policy.max_restarts or (
                    reports.trained and pod.ended
                ):
                    how = pod.ends[max(pod.ends)]
                    self._note_fault(f"the pod of replica {pod.index}, {pod.name}, {how}")
                    if pod.obstacle and pod.obstacle.nature == "kind":
                        self._note_remedy(self._obstacles())
        for condition in self._described.get("status", {}).get("conditions", []):
            if (condition["type"], condition["status"]) == ("Failed", "True"):
                said = f"{condition.get('reason')}: {condition.get('message', '')}"
                self._note_fault(f"the job {self._job.name} ended with {said}")

    def _note_fault(self, text: str) -> None:
        self._fault = self._fault or text
        self._countdown.start()

    def _absent(self) -> set[int]:
        running = {pod.index for pod in self._pods if pod.running}
        return set(range(len(self._spec.nprocs))) - running - self._relay.reports.delivered

    def _stalled(self) -> str:
        now, limit_s = time.monotonic(), self._spec.policy.join_timeout_s
        queued = is_suspended(self._described) or any(p.gated for p in self._pods if not p.gone)
        # New pods may not be made before the preempted ones have ended.
        waits_freely = self._is_clearing() or (queued and not self.has_fallback)
        # The pods of a job that was admitted late get all of join_timeout too.
        if waits_freely or (self._was_queued and not queued) or not self._absent():
            self._steady_at = now
        self._was_queued = queued
        obstacles = [] if self._is_clearing() else self._obstacles()
        for each in obstacles if queued or now - self._steady_at > _QUIET_S else []:
            self._say_once(each.text)
        patience = {each.patience_s for each in obstacles}
        if self._job.other_kinds and any(each.nature == "kind" for each in obstacles):
            patience.add(NEVER_PASSES_S)
        self._blocked_at = {key: self._blocked_at.get(key, now) for key in patience}
        waited = [now - since for key, since in self._blocked_at.items() if now - since > key]
        if waited:
            head = f"its pods cannot start, and it has given up after {max(waited):.0f} s."
        elif now - self._steady_at >= limit_s:
            head = f"its pods had not started after {now - self._steady_at:.0f} s (join_timeout)."
        else:
            return ""
        self._note_remedy(obstacles)
        worst_first = sorted(obstacles, key=lambda each: each.patience_s)
        return "\n  ".join([head, *(each.text for each in worst_first[:8])])

    def _obstacles(self) -> list[Obstacle]:
        if is_suspended(self._described):
            return [self._cluster.queue(self._described["metadata"]["uid"])]
        absent, found = self._absent(), []
        pods = [pod for pod in self._pods if pod.obstacle and pod.index in absent]
        for pod in pods:
            # The scheduler's events repeat its condition.
            news = [e for e in self._cluster.events(pod.name) if "FailedScheduling" not in e.text]
            own = filter(None, [pod.obstacle, *news[-2:]])
            found += [each._replace(text=f"replica {pod.index}: {each.text}") for each in own]
        if absent - {pod.index for pod in self._pods if not pod.gone}:
            found += self._cluster.events(self._job.name)[-4:]
        if absent and not self._pods:
            title = self._job.chosen["title"]
            hint = "" if found else f" Check that the controller of {title} runs, and quotas."
            found.append(Obstacle(f"no pod has been made.{hint}", SELDOM_PASSES_S))
        return found
