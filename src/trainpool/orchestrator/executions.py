"""Give each task of a local run its outputs, by reusing or executing it, and record how."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainpool.errors import InputError, TrainpoolError
from trainpool.ir.archives import is_added
from trainpool.ir.pipeline import Json, Task
from trainpool.orchestrator import executor_io, reuse
from trainpool.orchestrator.executor_io import shown
from trainpool.orchestrator.local_task import LocalTask
from trainpool.orchestrator.starter import Starter
from trainpool.orchestrator.summary import Ended
from trainpool.orchestrator.task_log import TaskOutput
from trainpool.results import State, TaskExecution, shape
from trainpool.runs.json_files import now
from trainpool.runs.local.record import Entry, Fingerprint
from trainpool.runs.local.recorder import Recorder
from trainpool.runs.usage import UsageLines, account
from trainpool.runtime.errors import Problem
from trainpool.runtime.specs.verdict import Verdict
from trainpool.runtime.step.workload import USED
from trainpool.targets.client import described

_LOG = logging.getLogger("trainpool")


class Cancelled(Exception):
    pass


class Executions:
    def __init__(
        self, tasks: dict[Task, LocalTask], starter: Starter, recorder: Recorder, old: reuse.Reuse
    ) -> None:
        self._tasks, self._starter, self._recorder, self._reuse = tasks, starter, recorder, old
        self.ended: list[Ended] = []

    def outputs_of(self, task: Task, arguments: Json, index: list[int]) -> Json | None:
        """None if it has failed."""
        run_level = self._starter.run_level(Path(task.name))
        values = self._recorder.scrubbed(executor_io.own_values(task, arguments, run_level))
        new = described(TaskExecution(task.name, "running", index=index, parameters=values), task)
        if not task.container:
            outputs = {"artifact": executor_io.imported(task, arguments, run_level)}
            # An importer has no folder to be known by.
            new = replace(new, id=f"{task.name}-{os.urandom(4).hex()}")
            ended = self._take(task, new, outputs, None)
        elif self._starter.stopped.is_set():
            raise Cancelled
        else:
            ended = self._reuse_or_execute(self._tasks[task], arguments, new)
        self.ended.append(ended)
        if self._starter.stopped.is_set():
            raise Cancelled
        return ended.outputs

    def _reuse_or_execute(self, local: LocalTask, arguments: Json, new: TaskExecution) -> Ended:
        task, fingerprint = local.task, None
        record = self._recorder.folder.new_execution(task.name)
        if local.code_digest:
            fingerprint = reuse.fingerprint(task, local.code_digest, arguments, local.variables)
            fingerprint = replace(fingerprint, folder=_place(record))
            if old := self._reuse.match(task, new, fingerprint, arguments):
                _LOG.info("%s: reused from run %s", new.label, reuse.run_of(old))
                own = self._reuse.adopt(task, old, _place(record))
                return self._take(task, replace(new, id=record.name, cached=True), *own)
        tries: list[tuple[TaskExecution, UsageLines]] = []
        ended = self._execute(local, arguments, new, record, fingerprint, tries)
        for pause_s in _backoff(task):
            if ended.execution.state != "failed" or self._starter.stopped.wait(pause_s):
                break
            _LOG.debug("%s", ended.execution.error)
            record = self._recorder.folder.new_execution(task.name)
            ended = self._execute(local, arguments, new, record, fingerprint, tries)
        return ended

    def _take(
        self, task: Task, new: TaskExecution, outputs: Json, old: Fingerprint | None
    ) -> Ended:
        """Outputs for which nothing has to run."""
        done = replace(
            new, state="succeeded", started=now(), finished=now(), outputs=shown(outputs)
        )
        if not is_added(task):
            self._recorder.note(Entry(done, old))
        if old is None:
            return Ended(done, outputs, 0)
        return Ended(done, outputs, old.world_size, 0, old.warnings)

    def _execute(
        self,
        local: LocalTask,
        arguments: Json,
        new: TaskExecution,
        record: Path,
        fingerprint: Fingerprint | None,
        tries: list[tuple[TaskExecution, UsageLines]],
    ) -> Ended:
        task, plan, since, began = local.task, local.plan, time.monotonic(), time.time()
        # A wrong number of workers fails the attempt.
        with contextlib.suppress(InputError):
            plan = local.sized(arguments)
        world_size = plan.world_size if plan else 1
        new = replace(new, id=record.name, started=now())
        if fingerprint:
            fingerprint = replace(fingerprint, folder=_place(record), world_size=world_size)
        size = (
            f" as {shape(plan.pools)} (replicas x processes)" if plan and local.is_selected else ""
        )
        # The steps that trainpool has added are none of the user's concern.
        tell = _LOG.debug if is_added(task) else _LOG.info
        if not is_added(task):
            self._recorder.note(Entry(new, fingerprint))
        tell("%s: running%s", new.label, size)
        output = TaskOutput(new.label, str(record / "output.log"), self._recorder.masked)
        try:
            if fingerprint:
                self._reuse.bring_checkpoints(new, fingerprint, record)
            outputs, verdict = self._starter.run(local, arguments, record, output)
        except (TrainpoolError, Problem) as problem:
            outputs, verdict = None, Verdict(1, str(problem))
        except OSError as problem:
            outputs, verdict = None, Verdict(1, f"{task.name} failed to start: {problem}")
        finally:
            output.close()
        state: State = "succeeded"
        if outputs is None:
            state = "cancelled" if self._starter.stopped.is_set() else "failed"
        tell("%s: %s after %.1f s", new.label, state, time.monotonic() - since)
        error = _report(verdict, record, new) if state == "failed" else None
        done = replace(new, state=state, finished=now(), outputs=shown(outputs or {}), error=error)
        tries.append((done, output.usage))
        done = replace(done, usage=account(tries, is_submitted=False))
        if fingerprint:
            logs = list(record.glob(f"outputs/{USED}*"))
            is_here = local.target.executes_here
            use = reuse.Use(logs, local.stock_command, local.scripts, began, is_here)
            fingerprint = reuse.concluded(task, fingerprint, arguments, use, outputs)
            fingerprint = replace(fingerprint, warnings=list(output.warnings))
            if outputs is not None:
                self._reuse.remember(task, fingerprint)
        if error or not is_added(task):
            self._recorder.note(Entry(done, fingerprint))
        return Ended(done, outputs, world_size, verdict.restarts, list(output.warnings))


def _place(record: Path) -> str:
    return f"{record.parent.name}/{record.name}"


def _backoff(task: Task) -> Iterator[float]:
    """The seconds before each retry that `set_retry` asks for."""
    policy = task.spec.get("retryPolicy", {})
    pause_s = float(policy.get("backoffDuration", "0s")[:-1])
    for _ in range(policy.get("maxRetryCount", 0)):
        yield min(pause_s, float(policy.get("backoffMaxDuration", "3600s")[:-1]))
        pause_s *= policy.get("backoffFactor") or 2


def _report(verdict: Verdict, record: Path, execution: TaskExecution) -> str:
    lines = [verdict.report]
    if execution.index:
        lines.append(f"That was in the iteration {execution.label}.")
    log = record / ("output.log" if verdict.rank is None else f"rank-{verdict.rank}.log")
    if log.exists():
        lines.append(f"Full log: {os.path.relpath(log)}")
    return "\n".join(lines)
