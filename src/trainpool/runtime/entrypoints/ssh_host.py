"""The far end of an ssh connection: check this host, run one replica, and hand back its files.

Standard input brings lines of JSON, and a transfer. Standard output carries frames: a line with a
kind and a length, and that many bytes. When input ends or falls silent, so does everything here.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import queue
import shutil
import signal
import socket
import sys
import threading
from dataclasses import asdict
from typing import Any

from .. import variables
from ..errors import Problem
from ..group.supervisor import Command, Supervisor
from ..step import install
from ..system import events, network, processes, site_hook, transfer
from ..system.logs import write

# Whatever a login script printed before this is skipped.
GREETING = b"\ntrainpool host 1\n"
MESSAGE, FILES = 3, 4
_STOP_S = 7.0


def _frame(kind: int, data: Any) -> None:
    if len(data):
        write(1, b"%d %d\n" % (kind, len(data)) + data)


def _tell(kind: str, **fields: Any) -> None:
    _frame(MESSAGE, json.dumps({"kind": kind, **fields}).encode())


class _Host:
    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._heard = True
        self._silence_s = 60.0
        self._events: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._port: socket.socket | None = None
        self._folder = ""
        self._results: transfer.Changes | None = None
        self._supervisor: Supervisor | None = None
        self._running: threading.Thread | None = None

    def serve(self) -> None:
        processes.adopt_orphans()
        processes.on_stop_signal(lambda _: self._events.put(None))
        write(1, GREETING)
        processes.in_thread(self._obey)
        quiet_s = 0
        while quiet_s < self._silence_s:
            with contextlib.suppress(queue.Empty):
                self._events.get(timeout=1)
                break
            quiet_s, self._heard = 0 if self._heard else quiet_s + 1, False
        if self._supervisor and self._running:
            self._supervisor.stop(signal.SIGINT)
            self._running.join(_STOP_S)
        processes.kill_descendants(os.getpid())
        self._clean_up()

    # Standard input, as a stream that notes each sign of life.

    def readline(self, limit: int = -1) -> bytes:
        line, self._heard = sys.stdin.buffer.readline(limit), True
        return line

    def readinto(self, buffer: Any) -> int:
        count, self._heard = sys.stdin.buffer.readinto1(buffer), True  # type: ignore[union-attr]
        return int(count)

    def read(self, size: int) -> bytes:
        return sys.stdin.buffer.read(size)

    def _obey(self) -> None:
        try:
            while (line := self.readline()).endswith(b"\n"):
                if line.strip():
                    request = json.loads(line)
                    getattr(self, f"_on_{request.pop('kind')}")(**request)
        except (Problem, OSError) as error:
            _tell("problem", text=str(error))
        finally:
            self._events.put(None)

    def _on_check(
        self, silence_s: float, port: int | None, requirements: list[str], paths: list[list[str]]
    ) -> None:
        self._silence_s = silence_s
        problems = []
        try:
            install.require(requirements)
        except Problem as problem:
            problems.append(str(problem))
        for folder, path in paths:
            if not os.path.exists(os.path.join(folder if os.path.isdir(folder) else "", path)):
                problems.append(f"it has no {path}. Copy it there, or use --sync-dir.")
        if port is not None:
            try:
                self._port = network.reserve(False, port)
                self._port.listen(1024)
            except OSError as error:
                problems.append(f"it cannot listen on port {port}: {error.strerror}.")
        _tell(
            "checked",
            problems=problems,
            python=sys.executable,
            torch=_torch_version(),
            versions=install.versions(requirements),
            address=[*os.environ.get("SSH_CONNECTION", "").split(), "", "", ""][2],
            port=self._port and self._port.getsockname()[1],
        )

    def _on_probe(self, host: str, port: int) -> None:
        try:
            socket.create_connection((host, port), timeout=10).close()
            _tell("probed", why="")
        except OSError as error:
            _tell("probed", why=error.strerror or str(error))

    def _on_copy(self, folder: str, roots: list[str], results: str) -> None:
        # Hosts that share a disk make the same folder; a stranger's is refused.
        os.makedirs(folder, 0o700, exist_ok=True)
        if os.lstat(folder).st_uid != os.getuid():
            raise Problem(f"{folder} belongs to another user.")
        self._folder = folder
        transfer.receive(self, roots)
        os.makedirs(results, exist_ok=True)
        self._results = transfer.Changes([results])
        _tell("copied")

    def _on_run(
        self, task: str, entry: str, arguments: list[str], env: Any, cwd: str, max_restarts: int
    ) -> None:
        if entry == "script":
            events.mute()
        if self._port:
            port = self._port.getsockname()[1]
            self._port.close()
            self._port = network.reserve(False, port)
        with contextlib.suppress(OSError):
            os.chdir(cwd)
        path = [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
        env = {**os.environ, "PATH": os.pathsep.join(path), **env}
        if library := env.pop(variables.LIBRARY, None):
            env["PYTHONPATH"] = site_hook.search_path(library, env.get("PYTHONPATH"))
        command = Command([*processes.module_command(f"entrypoints.{entry}"), *arguments], env)
        record = os.path.join(self._scratch, "record")
        os.mkdir(record)
        supervisor = self._supervisor = Supervisor(
            task, [command], record, _frame, max_restarts, alone=False
        )

        def run() -> None:
            verdict = supervisor.run()
            _tell("ended", verdict=asdict(verdict), has_results=bool(self._new_files()))

        self._running = processes.in_thread(run)

    def _on_signal(self, number: int) -> None:
        if self._supervisor:
            self._supervisor.stop(number)

    def _on_fetch(self) -> None:
        def send() -> None:
            try:
                files = transfer.Transfer(self._new())
                files.send(lambda data: _frame(FILES, data))
            except (Problem, OSError) as error:
                _tell("problem", text=f"cannot send its results: {error}")

        processes.in_thread(send)

    def _on_received(self) -> None:
        self._results = None

    def _new(self) -> list[transfer.Entry]:
        entries = self._results.since() if self._results else []
        return [entry for entry in entries if "__pycache__" not in entry.name.split("/")]

    def _new_files(self) -> set[str]:
        return {entry.source for entry in self._new() if os.path.isfile(entry.source)}

    def _clean_up(self) -> None:
        """All that was copied goes. Results that have not been received stay."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        kept = self._new_files() if self._running else set()
        for folder, folders, names in os.walk(self._folder, topdown=False):
            for path in (os.path.join(folder, name) for name in [*names, *folders]):
                with contextlib.suppress(OSError):
                    if os.path.isdir(path) and not os.path.islink(path):
                        os.rmdir(path)
                    elif path not in kept:
                        os.remove(path)
        with contextlib.suppress(OSError):
            os.rmdir(self._folder)


def _torch_version() -> str | None:
    """Without importing it, which takes seconds."""
    from importlib import metadata

    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return "unknown" if importlib.util.find_spec("torch") else None


def main(unpacked_in: str) -> None:
    _Host(unpacked_in).serve()
    os._exit(0)
