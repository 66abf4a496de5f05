"""Start a local run's tasks on their targets, and pass stop signals on to them."""

import contextlib
import json
import signal
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from trainpool.ir.archives import is_added
from trainpool.ir.pipeline import Json
from trainpool.orchestrator import executor_io, left_out
from trainpool.orchestrator.local_task import LocalTask
from trainpool.orchestrator.task_log import TaskOutput
from trainpool.runs.local.folder import RunFolder
from trainpool.runtime import variables
from trainpool.runtime.group.supervisor import Command
from trainpool.runtime.ranks import failures
from trainpool.runtime.specs.verdict import Verdict
from trainpool.runtime.step import file_use, kept_files
from trainpool.runtime.step.placeholders import Resolver
from trainpool.runtime.step.project import SCRIPT, SOURCE
from trainpool.runtime.step.workload import USED
from trainpool.runtime.system import events
from trainpool.runtime.system.processes import on_stop_signal
from trainpool.targets.execution import Execution, Running, with_site_hook


class Starter:
    def __init__(
        self, pipeline: str, folder: RunFolder, first_run: str, secrets: Collection[str]
    ) -> None:
        self._pipeline, self._folder = pipeline, folder
        self._first_run, self._secrets = first_run, secrets
        self._created = datetime.now(timezone.utc).isoformat()
        self._running: set[Running] = set()
        # The first signal that came, and whether it stands for `trainpool cancel`.
        self.signal, self.is_cancelled, self.stopped = 0, False, threading.Event()

    @contextlib.contextmanager
    def passing_stops_on(self) -> Iterator[None]:
        def cancel() -> None:
            self.is_cancelled = not self.signal
            self._stop(signal.SIGTERM)

        is_main = threading.current_thread() is threading.main_thread()
        previous = on_stop_signal(self._stop) if is_main else {}
        self._folder.on_cancel(cancel)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _stop(self, number: int) -> None:
        self.signal = self.signal or number
        self.stopped.set()
        for running in list(self._running):
            running.stop(number)

    def run_level(self, record: Path) -> dict[str, str]:
        """The values of KFP's run-level placeholders, for the execution in this folder."""
        root = self._folder.path
        (workspace := root / "workspace").mkdir(exist_ok=True)
        return {
            "pipeline_google_cloud_project_id": "rehearsal",
            "pipeline_google_cloud_location": "local",
            "pipeline_persistent_resource_id": "",
            "pipeline_job_name": f"{self._pipeline}-{root.name}",
            "pipeline_job_resource_name": f"{self._pipeline}-{root.name}",
            "pipeline_job_uuid": root.name,
            "pipeline_job_create_time_utc": self._created,
            "pipeline_job_schedule_time_utc": self._created,
            "pipeline_task_name": record.name.partition(".")[0],
            "pipeline_task_uuid": f"{root.name}-{record.name}",
            "pipeline_first_run": self._first_run,
            "pipeline_root": str(root),
            "workspace_path": str(workspace),
        }

    def run(
        self, local: LocalTask, arguments: Mapping[str, Any], record: Path, output: TaskOutput
    ) -> tuple[dict[str, Any] | None, Verdict]:
        """There are no outputs unless it has succeeded."""
        task, sources = local.task, local.archives(SOURCE, SCRIPT)
        if sources or local.is_rehearsed:
            arguments = {name: executor_io.from_anywhere(each) for name, each in arguments.items()}
        (folder := record / "outputs").mkdir(exist_ok=True)
        given = executor_io.executor_input(task, arguments, folder, self.run_level(record))
        plan = local.sized(arguments)
        local.check()
        command = self._command(local, given, record)
        with contextlib.ExitStack() as stack:
            if not (local.is_selected or local.is_rehearsed):
                metrics = record / "metrics.jsonl"
                command = replace(command, env={**command.env, variables.METRICS_LOG: str(metrics)})
                stack.enter_context(output.following(metrics))
            home = self._folder.home
            execution = Execution(task, plan, given, command, record, home, output.write)
            verdict = self._wait_for(stack.enter_context(local.target.execute(execution)))
        kept_files.gather(given["outputs"], lambda text: output.write(2, events.warning(text)))
        if verdict.code == 0:
            return executor_io.read_outputs(task, given), verdict
        report = verdict.report
        if not plan:
            found = failures.diagnose(0, 0, verdict.code, "", output.errors)
            lines = [f"{task.name} failed: {found.summary}", *found.detail.splitlines()]
            report = "\n  ".join(lines)
        # A report with no rank is the runtime's own, and has its remedy.
        if not local.is_selected or verdict.rank is not None:
            report += left_out.hint(report, sources)
        return None, replace(verdict, report=report)

    def _command(self, local: LocalTask, given: Json, record: Path) -> Command:
        env = {**self._folder.environment(), variables.FIRST_RUN: self._first_run}
        if local.plan:
            env[variables.SECRETS] = json.dumps(sorted(self._secrets))
        for archive in local.archives(SCRIPT):
            if archive.origin:
                env[variables.SCRIPT_HOME] = str(archive.origin)
        command = Command(Resolver(given, self.run_level(record)).command(local.task.command), env)
        if local.is_rehearsed:
            from trainpool.orchestrator.isolation import isolated  # Late, as it is slow to import.

            command = isolated(command, record, local.packages)
        # The runtime watches a task's files itself.
        if local.plan or is_added(local.task):
            return command
        log, own = str(record / "outputs" / f"{USED}0"), [str(self._folder.home)]
        return with_site_hook(command, file_use.install(str(record / ".file-use"), log, own, {}))

    def _wait_for(self, running: Running) -> Verdict:
        self._running.add(running)
        if self.signal:
            running.stop(self.signal)
        try:
            return running.run()
        finally:
            self._running.remove(running)
