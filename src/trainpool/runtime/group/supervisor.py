"""Play the platform for replicas on this machine: start them, restart them, and end them."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from .. import variables
from ..specs.verdict import REPLICA_LOST, Verdict
from ..system import events, processes
from ..system.countdown import CONCLUDE_S, Countdown
from ..system.logs import Lines


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    env: Mapping[str, str]
    cwd: str | None = None


class Supervisor:
    """`emit` is given stream 1 or 2, and whole lines. It is called from several threads."""

    def __init__(
        self,
        task: str,
        commands: Sequence[Command],
        record_dir: str,
        emit: Callable[[int, bytes], None],
        max_restarts: int = 0,
        alone: bool = True,
    ) -> None:
        """With `alone` false, the group has other replicas elsewhere."""
        self._task = task
        self._alone = alone
        self._commands = commands
        self._record_dir = record_dir
        self._emit = emit
        self._restarts_left = [max_restarts] * len(commands)
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._events: queue.SimpleQueue[tuple[int | None, int]] = queue.SimpleQueue()
        self._stopped = False
        self._first_fault: Verdict | None = None

    def stop(self, number: int) -> None:
        """Pass a signal on. Safe to call from any thread, and from a signal handler."""
        self._events.put((None, number))

    def run(self) -> Verdict:
        reported = None
        try:
            for index in range(len(self._commands)):
                self._start(index)
            self._wait()
            if self._running:
                # From here on the replicas would only report that they were abandoned.
                reported = Verdict.load(self._record_dir) or self._first_fault
                self._cut_lifelines()
                self._wait()
        finally:
            self._cut_lifelines()
        return reported or Verdict.load(self._record_dir) or self._first_fault or Verdict(0)

    def _wait(self) -> None:
        countdown = Countdown()
        for ended, value in countdown.events(self._events, lambda: self._running):
            if ended is None:
                self._stopped = True
                for child in self._running.values():
                    processes.in_thread(_send, child, value)
            elif not self._restart(ended, value) and value and not self._first_fault:
                self._first_fault = self._describe(ended, value)
                if not self._stopped:
                    countdown.start()

    def _start(self, index: int) -> None:
        command = self._commands[index]
        child = self._running[index] = subprocess.Popen(
            command.arguments,
            env={**command.env, variables.LIFELINE: "1", variables.RECORD_DIR: self._record_dir},
            cwd=command.cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Its own session, so that a Ctrl-C reaches it once, through stop().
            start_new_session=True,
        )
        processes.in_thread(self._follow, index, child)

    def _follow(self, index: int, child: subprocess.Popen[bytes]) -> None:
        readers = [
            processes.in_thread(self._copy, pipe, stream)
            for stream, pipe in ((1, child.stdout), (2, child.stderr))
        ]
        code = child.wait()
        # What it started sees this, and ends.
        _close(child)
        for reader in readers:
            reader.join(CONCLUDE_S)
        self._events.put((index, code))

    def _copy(self, pipe: IO[bytes], stream: int) -> None:
        lines = Lines()
        with pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self._emit(stream, lines.feed(data))
        self._emit(stream, lines.flush())

    def _restart(self, index: int, code: int) -> bool:
        del self._running[index]
        lost = code < 0 or code == 128 + signal.SIGTERM
        group_lives = self._running or not self._alone
        if self._stopped or not lost or not group_lives or not self._restarts_left[index]:
            return False
        if Verdict.load(self._record_dir):
            return False
        self._restarts_left[index] -= 1
        which = f"replica {index}" if self._alone else "a replica"
        text, action = f"{which} is gone", "starting it again"
        replica = index if self._alone else None
        facts = {"by": "supervisor", "cause": REPLICA_LOST, "replica": replica}
        words = f"[trainpool] {text}; {action}"
        self._emit(2, events.with_words(words, "restart", text=text, action=action, **facts))
        self._start(index)
        return True

    def _describe(self, index: int, code: int) -> Verdict:
        place = f" on replica {index}" if len(self._commands) > 1 else ""
        report = f"{self._task} failed{place}: {processes.describe_exit(code)}"
        return Verdict(processes.shell_code(code), report)

    def _cut_lifelines(self) -> None:
        for child in self._running.values():
            _close(child)


def _send(child: subprocess.Popen[bytes], number: int) -> None:
    processes.await_handlers(child.pid)
    child.send_signal(number)


def _close(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        if child.stdin:
            child.stdin.close()
