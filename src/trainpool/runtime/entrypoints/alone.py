"""The entry of a task under `steps`: one process, with none of a rank's variables.

It imports nothing of a group's, because an exit task has all of this in its command.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from typing import IO

from .. import variables
from ..errors import Problem
from ..ranks.failures import diagnose
from ..specs.task import TaskSpec
from ..specs.verdict import STOPPED, Verdict
from ..step.workload import Step, parse_executor_input
from ..system import processes, site_hook
from ..system.logs import Lines, write
from ..system.secrets import Hider
from .ending import run_task

_TAIL = 1 << 15


class _Stopped(BaseException):
    pass


class _Run:
    def __init__(self, spec: TaskSpec, scratch: str) -> None:
        self._task, self._scratch = spec.task, scratch
        self._step = Step(spec, parse_executor_input(sys.argv[-1], spec), scratch)
        self._guard: subprocess.Popen[bytes] | None = None
        self._signals: list[int] = []

    def verdict(self) -> Verdict:
        task, step = self._task, self._step
        try:
            processes.on_stop_signal(self._stop)
            processes.on_parent_death(lambda: os.kill(os.getpid(), signal.SIGTERM))
            code, errors = self._run()
            if self._signals:
                raise _Stopped
            if refusal := step.refusal():
                raise Problem(refusal)
            step.after_attempt(code == 0)
            if code == 0:
                step.publish()
                return Verdict(0)
            found = diagnose(0, 0, code, "", errors)
            report = "\n  ".join([f"{task} failed: {found.summary}", *found.detail.splitlines()])
            return step.explained(Verdict(processes.shell_code(code), report))
        except _Stopped:
            name = signal.Signals(self._signals[0])
            return Verdict(128 + name, f"{task} was stopped by {name.name}.", cause=STOPPED)
        finally:
            processes.hold_stop_signals()
            step.clean_up()

    def _stop(self, number: int) -> None:
        self._signals.append(number)
        if self._guard:
            processes.await_handlers(self._guard.pid)
            self._guard.send_signal(number)
        elif not self._signals[1:]:
            raise _Stopped

    def _run(self) -> tuple[int, str]:
        """Returns the exit code, and the end of stderr."""
        prepared = self._step.prepare()
        env = {"PYTHONUNBUFFERED": "1", **prepared.variables, variables.LIFELINE: "1"}
        env["PYTHONPATH"] = site_hook.search_path(*prepared.import_path, env.get("PYTHONPATH"))
        if prepared.folder:
            env["PWD"] = prepared.folder
        command = [*processes.module_command("system.guard"), *self._step.command(0, self._scratch)]
        pipe, errors = subprocess.PIPE, bytearray()
        with subprocess.Popen(
            command, env=env, cwd=prepared.folder, stdin=pipe, stdout=pipe, stderr=pipe
        ) as guard:
            self._guard = guard
            readers = [
                processes.in_thread(_copy, guard.stdout, 1, bytearray()),
                processes.in_thread(_copy, guard.stderr, 2, errors),
            ]
            for wait in (*(reader.join for reader in readers), guard.wait):
                processes.heeding_signals(wait)
        return guard.returncode, errors.decode(errors="replace")


def _copy(pipe: IO[bytes], stream: int, tail: bytearray) -> None:
    hider, lines, data = Hider(), Lines(), b"."
    while data:
        data = os.read(pipe.fileno(), 1 << 16)
        shown = lines.feed(hider.feed(data, is_last=not data)) + (b"" if data else lines.flush())
        tail[:] = (tail + shown)[-_TAIL:]
        write(stream, shown)


def main(unpacked_in: str) -> None:
    run_task(lambda spec, scratch: _Run(spec, scratch).verdict(), unpacked_in)
