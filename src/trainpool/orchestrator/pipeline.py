"""Run a whole pipeline: follow its tasks, pass signals on, and sum up."""

import contextlib
import json
import logging
import os
import signal
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from trainpool.compiler.rewrite import Rewrite
from trainpool.errors import InputError, Interrupted, RunFailed, TrainpoolError
from trainpool.ir import mark
from trainpool.ir.archives import is_added
from trainpool.ir.pipeline import Json, Task
from trainpool.orchestrator import digests, executor_io, isolation, left_out, preflight, reuse
from trainpool.orchestrator.summary import Ended, at_start, task_result
from trainpool.orchestrator.task_log import TaskOutput
from trainpool.orchestrator.walker import Walker
from trainpool.packaging import pins
from trainpool.packaging.archive import Archive
from trainpool.planning import rewritten, sizing
from trainpool.results import RunResult, State, TaskExecution, TaskPlan, shape
from trainpool.runs.json_files import now
from trainpool.runs.local.record import Entry, Fingerprint
from trainpool.runs.local.recorder import Recorder
from trainpool.runs.request import Request
from trainpool.runs.usage import UsageLines, account
from trainpool.runtime import variables
from trainpool.runtime.errors import Problem
from trainpool.runtime.group.supervisor import Command
from trainpool.runtime.ranks import failures
from trainpool.runtime.specs.task import WORKERS
from trainpool.runtime.specs.verdict import Verdict
from trainpool.runtime.step import file_use, kept_files
from trainpool.runtime.step.kept_files import BESIDE_OUTPUTS
from trainpool.runtime.step.placeholders import Resolver
from trainpool.runtime.step.project import SCRIPT, SOURCE
from trainpool.runtime.step.workload import USED
from trainpool.runtime.system.processes import heeding_signals, on_stop_signal
from trainpool.targets import get_target
from trainpool.targets.client import described
from trainpool.targets.execution import Execution, Running, with_site_hook

_LOG = logging.getLogger("trainpool")


class Cancelled(Exception):
    pass


@dataclass(frozen=True)
class RunOptions:
    request: Request
    # What `digests.stock_code` gave before the rewrite.
    stock_code: Mapping[str, tuple[str, str]]
    secrets: Collection[str]
    cache: bool
    retry_of: str | None


def run_pipeline(rewrite: Rewrite, arguments: Mapping[str, Any], options: RunOptions) -> RunResult:
    return _Orchestrator(rewrite, arguments, options).run()


class _Orchestrator:
    def __init__(self, rewrite: Rewrite, arguments: Mapping[str, Any], options: RunOptions) -> None:
        self._pipeline = rewrite.pipeline
        self._plans = {plan.path: plan for plan in rewrite.plan.tasks}
        self._routes = rewrite.routes
        self._steps = [t for t in self._pipeline.tasks if not t.is_dag and not is_added(t)]
        self._packages = {task: preflight.packages_of(task, self._routes) for task in self._steps}
        named = {task: found.target for task in self._steps if (found := mark.read(task))}
        targets = {n: get_target(n, rewrite.target.config) for n in {"local", *named.values()}}
        self._targets = {t: targets[named.get(t, "local")] for t in self._pipeline.tasks}
        # Beside a cloud's tasks, those that are not selected are rehearsed as well.
        is_rehearsal = any(target.is_cloud for target in targets.values())
        self._rehearsed = {
            task
            for task, target in self._targets.items()
            if target.is_cloud or (is_rehearsal and task not in named)
        }
        self._checked: set[Task] = set()
        for task in self._steps:
            # A task under a condition may never start, so it is checked if and when it does.
            policies = (t.spec.get("triggerPolicy", {}) for t in [*task.ancestors, task])
            if task.container and not any("condition" in policy for policy in policies):
                self._check(task)
        for name in set(named.values()):
            own = {task: self._packages[task] for task in named if named[task] == name}
            targets[name].preflight(own, max(self._plans[task.path].replicas for task in own))
        self._stopped = threading.Event()
        self._arguments, self._reuse = arguments, reuse.Reuse(options.cache, options.retry_of)
        code = {
            t.path: digests.of_code(t, stock[0], self._plans.get(t.path), self._routes)
            for t in self._steps
            if t.container and (stock := options.stock_code.get(t.path))
        }
        first = replace(at_start(rewrite, self._steps, arguments, code), retry_of=options.retry_of)
        self._recorder = Recorder(first, options.request, options.secrets)
        self._folder, self._secrets = self._recorder.folder, options.secrets
        self._first = replace(first, id=self._folder.path.name, run_dir=str(self._folder.path))
        self._stock_code = options.stock_code
        self._signal, self._is_cancelled = 0, False
        self._running: set[Running] = set()
        self._ended: list[Ended] = []
        self._walker = Walker(self._pipeline, self._run_task, self._run_level(Path()))

    def _check(self, task: Task) -> None:
        if task not in self._checked and not is_added(task):
            is_here = self._targets[task].executes_here
            preflight.check_task(task, self._plans.get(task.path), self._packages[task], is_here)
            self._checked.add(task)

    def run(self) -> RunResult:
        outputs = None
        with contextlib.closing(self._folder), self._passing_stops_on():
            try:
                outputs = heeding_signals(lambda: self._walker.run(self._arguments))
            except Cancelled:
                pass
            except OSError as error:
                self._walker.problems.append(f"the run failed: {error}")
            result = self._result(outputs)
            self._recorder.save(result)
        if result.state == "cancelled" and self._signal == signal.SIGINT:
            raise Interrupted(result)
        if result.error:
            failure = RunFailed(result.error, result)
            failure.exit_code = 128 + self._signal if self._signal and not self._is_cancelled else 1
            raise failure
        return result

    @contextlib.contextmanager
    def _passing_stops_on(self) -> Iterator[None]:
        def stop(number: int) -> None:
            self._signal = self._signal or number
            self._stopped.set()
            for running in list(self._running):
                running.stop(number)

        def cancel() -> None:
            self._is_cancelled = not self._signal
            stop(signal.SIGTERM)

        is_main = threading.current_thread() is threading.main_thread()
        previous = on_stop_signal(stop) if is_main else {}
        self._folder.on_cancel(cancel)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _run_task(self, task: Task, arguments: Json, index: list[int]) -> Json | None:
        run_level = self._run_level(Path(task.name))
        values = self._recorder.scrubbed(executor_io.own_values(task, arguments, run_level))
        new = described(TaskExecution(task.name, "running", index=index, parameters=values), task)
        if not task.container:
            outputs = {"artifact": executor_io.imported(task, arguments, run_level)}
            # An importer has no folder to be known by.
            new = replace(new, id=f"{task.name}-{os.urandom(4).hex()}")
            ended = self._take(task, new, outputs, None)
        elif self._stopped.is_set():
            raise Cancelled
        else:
            ended = self._reuse_or_execute(task, arguments, new)
        self._ended.append(ended)
        if self._stopped.is_set():
            raise Cancelled
        return ended.outputs

    def _reuse_or_execute(self, task: Task, arguments: dict[str, Any], new: TaskExecution) -> Ended:
        record, fingerprint = self._folder.new_execution(task.name), None
        if code := self._first.code_digests.get(task.path):
            fingerprint = replace(
                reuse.fingerprint(task, code, arguments), folder=self._place(record)
            )
            if old := self._reuse.match(task, new, fingerprint, arguments):
                _LOG.info("%s: reused from run %s", new.label, old.folder.partition("/")[0])
                own = self._reuse.adopt(task, old, self._place(record))
                return self._take(task, replace(new, id=record.name, cached=True), *own)
        tries: list[tuple[TaskExecution, UsageLines]] = []
        ended = self._execute(task, arguments, new, record, fingerprint, tries)
        for pause_s in _backoff(task):
            if ended.execution.state != "failed" or self._stopped.wait(pause_s):
                break
            _LOG.debug("%s", ended.execution.error)
            record = self._folder.new_execution(task.name)
            ended = self._execute(task, arguments, new, record, fingerprint, tries)
        return ended

    def _take(
        self, task: Task, new: TaskExecution, outputs: dict[str, Any], old: Fingerprint | None
    ) -> Ended:
        """Outputs for which nothing has to run."""
        done = replace(
            new, state="succeeded", started=now(), finished=now(), outputs=_shown(outputs)
        )
        if not is_added(task):
            self._recorder.note(Entry(done, old))
        if old is None:
            return Ended(done, outputs, 0)
        return Ended(done, outputs, old.world_size, 0, old.warnings)

    def _execute(
        self,
        task: Task,
        arguments: dict[str, Any],
        new: TaskExecution,
        record: Path,
        fingerprint: Fingerprint | None,
        tries: list[tuple[TaskExecution, UsageLines]],
    ) -> Ended:
        plan, since, began = self._plans.get(task.path), time.monotonic(), time.time()
        # A wrong number of workers fails the attempt.
        with contextlib.suppress(InputError):
            plan = self._plan(task, arguments)
        world_size = plan.world_size if plan else 1
        new = replace(new, id=record.name, started=now())
        fingerprint = fingerprint and replace(
            fingerprint, folder=self._place(record), world_size=world_size
        )
        size = f" as {shape(plan.pools)} (replicas x processes)" if plan else ""
        # The steps that trainpool has added are none of the user's concern.
        tell = _LOG.debug if is_added(task) else _LOG.info
        if not is_added(task):
            self._recorder.note(Entry(new, fingerprint))
        tell("%s: running%s", new.label, size)
        output = TaskOutput(new.label, str(record / "output.log"), self._recorder.masked)
        with contextlib.closing(output):
            outputs, verdict = self._attempt(
                task, arguments, Entry(new, fingerprint), record, output
            )
        state: State = "succeeded"
        if outputs is None:
            state = "cancelled" if self._stopped.is_set() else "failed"
        tell("%s: %s after %.1f s", new.label, state, time.monotonic() - since)
        error = _report(verdict, record, new) if state == "failed" else None
        done = replace(new, state=state, finished=now(), outputs=_shown(outputs or {}), error=error)
        tries.append((done, output.usage))
        done = replace(done, usage=account(tries, is_submitted=False))
        if fingerprint:
            logs, is_here = list(record.glob(f"outputs/{USED}*")), self._targets[task].executes_here
            use = reuse.Use(logs, self._stock_code[task.path][1], began, is_here)
            fingerprint = replace(
                reuse.concluded(task, fingerprint, arguments, use, outputs),
                warnings=list(output.warnings),
            )
            if outputs is not None:
                self._reuse.remember(task, fingerprint)
        if error or not is_added(task):
            self._recorder.note(Entry(done, fingerprint))
        return Ended(done, outputs, world_size, verdict.restarts, list(output.warnings))

    def _attempt(
        self, task: Task, arguments: dict[str, Any], entry: Entry, record: Path, output: TaskOutput
    ) -> tuple[dict[str, Any] | None, Verdict]:
        sources = self._sources(task)
        if sources or task in self._rehearsed:
            arguments = {name: executor_io.from_anywhere(each) for name, each in arguments.items()}
        try:
            (folder := record / "outputs").mkdir()
            if entry.fingerprint:
                self._reuse.bring_checkpoints(entry.execution, entry.fingerprint, record)
            given = executor_io.executor_input(task, arguments, folder, self._run_level(record))
            verdict = self._start(task, self._plan(task, arguments), given, record, output)
            kept_files.gather(given["outputs"], lambda text: output.write(2, _warning(text)))
            outputs = executor_io.read_outputs(task, given) if verdict.code == 0 else None
            # A report with no rank is the runtime's own, and has its remedy.
            is_ours = task.path in self._plans and verdict.rank is None
            hint = "" if is_ours else left_out.hint(verdict.report, sources)
            return outputs, replace(verdict, report=verdict.report + hint)
        except (TrainpoolError, Problem) as error:
            return None, Verdict(1, str(error))
        except OSError as error:
            return None, Verdict(1, f"{task.name} failed to start: {error}")

    def _plan(self, task: Task, arguments: Mapping[str, Any]) -> TaskPlan | None:
        """Another task or a loop may give the number of workers, so each execution has its own."""
        plan = self._plans.get(task.path)
        if not (plan and plan.workers_parameter and (marked := mark.read(task))):
            return plan
        count = sizing.count(plan, arguments.get(WORKERS), self._targets[task])
        plan = sizing.with_workers(rewritten.stored_plan(task, marked), count)
        if self._targets[task].executes_here:
            preflight.check_size(plan)
        return plan

    def _place(self, record: Path) -> str:
        return f"{self._folder.path.name}/{record.name}"

    def _sources(self, task: Task) -> list[Archive]:
        own = (r for r in self._routes if r.role in (SOURCE, SCRIPT) and task.path in r.tasks)
        return [route.archive for route in own if route.archive]

    def _start(
        self, task: Task, plan: TaskPlan | None, given: Json, record: Path, output: TaskOutput
    ) -> Verdict:
        self._check(task)
        words = Resolver(given, self._run_level(record)).command(task.command)
        env, following = self._folder.environment(), contextlib.ExitStack()
        env[variables.FIRST_RUN] = self._reuse.first_run(self._first)
        if plan:
            env[variables.SECRETS] = json.dumps(sorted(self._secrets))
        scripts = (r.archive for r in self._routes if r.role == SCRIPT and task.path in r.tasks)
        for home in (archive.origin for archive in scripts if archive and archive.origin):
            env[variables.SCRIPT_HOME] = str(home)
        command = Command(words, env)
        if task in self._rehearsed:
            command = isolation.isolated(command, record, pins.names(self._packages.get(task, [])))
        elif plan is None:
            metrics = record / "metrics.jsonl"
            command = replace(command, env={**command.env, variables.METRICS_LOG: str(metrics)})
            following.enter_context(output.following(metrics))
        if plan is None and not is_added(task):
            command = self._watching_files(command, record)
        execution = Execution(task, plan, given, command, record, self._folder.home, output.write)
        with following, self._targets[task].execute(execution) as running:
            self._running.add(running)
            if self._signal:
                running.stop(self._signal)
            try:
                verdict = running.run()
            finally:
                self._running.remove(running)
        if verdict.code and plan is None:
            found = failures.diagnose(0, 0, verdict.code, "", output.errors)
            lines = [f"{task.name} failed: {found.summary}", *found.detail.splitlines()]
            return replace(verdict, report="\n  ".join(lines))
        return verdict

    def _watching_files(self, command: Command, record: Path) -> Command:
        """A selected task's replicas do this themselves."""
        log, own = str(record / "outputs" / f"{USED}0"), [str(self._folder.home)]
        return with_site_hook(command, file_use.install(str(record / ".file-use"), log, own, {}))

    def _run_level(self, record: Path) -> dict[str, str]:
        run = f"{self._pipeline.name}-{self._folder.path.name}"
        workspace = self._folder.path / "workspace"
        workspace.mkdir(exist_ok=True)
        created = datetime.fromtimestamp(self._folder.bin.stat().st_mtime, timezone.utc).isoformat()
        return {
            "pipeline_google_cloud_project_id": "rehearsal",
            "pipeline_google_cloud_location": "local",
            "pipeline_persistent_resource_id": "",
            "pipeline_job_name": run,
            "pipeline_job_resource_name": run,
            "pipeline_job_uuid": self._folder.path.name,
            "pipeline_job_create_time_utc": created,
            "pipeline_job_schedule_time_utc": created,
            "pipeline_task_name": record.name.partition(".")[0],
            "pipeline_task_uuid": f"{self._folder.path.name}-{record.name}",
            "pipeline_root": str(self._folder.path),
            "workspace_path": str(workspace),
        }

    def _result(self, outputs: dict[str, Any] | None) -> RunResult:
        ended: dict[str, list[Ended]] = {}
        for each in self._ended:
            ended.setdefault(each.execution.task, []).append(each)
        tasks = {n: task_result(task, ended.get(n, [])) for n, task in self._first.tasks.items()}
        result = replace(self._first, tasks=tasks, finished=now())
        if self._signal:
            by = "`trainpool cancel`" if self._is_cancelled else signal.Signals(self._signal).name
            return replace(result, state="cancelled", error=f"the run was stopped by {by}.")
        if outputs is None:
            causes = [each.execution.error for each in self._ended if each.execution.error]
            causes += self._walker.problems
            return replace(result, state="failed", error=causes[0])
        definitions = self._pipeline.spec["root"].get("outputDefinitions", {}).get("parameters", {})
        typed = {
            n: executor_io.declared(outputs[n], definitions.get(n, {})) for n in sorted(outputs)
        }
        return replace(result, state="succeeded", outputs=_shown(typed))


def _shown(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {n: executor_io.public(value) for n, value in outputs.items() if n != BESIDE_OUTPUTS}


def _warning(text: str) -> bytes:
    return f"[trainpool] warning: {text}\n".encode(errors="replace")


def _backoff(task: Task) -> Iterator[float]:
    """The seconds before each retry that `set_retry` asks for."""
    policy = task.spec.get("retryPolicy", {})
    pause_s = float(policy.get("backoffDuration", "0s")[:-1])
    for _ in range(policy.get("maxRetryCount", 0)):
        yield min(pause_s, float(policy.get("backoffMaxDuration", "3600s")[:-1]))
        pause_s *= policy.get("backoffFactor") or 2


def _report(verdict: Verdict, record: Path, execution: TaskExecution) -> str:
    log = record / ("output.log" if verdict.rank is None else f"rank-{verdict.rank}.log")
    where = f"\nThat was in the iteration {execution.label}." * bool(execution.index)
    return verdict.report + where + (f"\nFull log: {os.path.relpath(log)}" if log.exists() else "")
