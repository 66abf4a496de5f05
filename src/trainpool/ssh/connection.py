"""One ssh connection, with the runtime's `ssh_host` at its far end."""

from __future__ import annotations

import contextlib
import io
import json
import queue
import shlex
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainpool.errors import InputError
from trainpool.packaging.bootstrap import boot_command, runtime_archive
from trainpool.runtime.entrypoints.ssh_host import FILES, GREETING, MESSAGE
from trainpool.runtime.system import transfer
from trainpool.runtime.system.channel import Message
from trainpool.runtime.system.processes import in_thread
from trainpool.runtime.variables import peer_timeout_s
from trainpool.ssh.hostfile import Host

# One line, in quotes that every login shell reads alike. The rest comes through standard input.
_FIRST = (
    'import sys,json;a=json.loads(getattr(sys.stdin,"buffer",sys.stdin).readline());'
    "sys.argv[1:]=a[1:];exec(a[0])"
)
_REMEDIES = {
    "Host key verification failed": "Connect once with plain ssh, to check and accept its key.",
    "Permission denied": "Load a key that it accepts into ssh-agent; no password can be typed.",
    "not found": "Name the host's interpreter with --python, or ssh.python in a config.",
    "No such file": "Name the host's interpreter with --python, or ssh.python in a config.",
}


@dataclass(frozen=True)
class Access:
    """How hosts are reached and used."""

    python: str = "python3"
    ssh_config: str | None = None
    # HOST or HOST:PORT at which the other hosts find the first.
    primary: str | None = None
    work_dir: str = "/tmp"

    def ssh(self, host: Host, *options: str) -> list[str]:
        flags = [("-F", self.ssh_config), ("-l", host.user), ("-p", host.port)]
        given = [str(part) for flag in flags if flag[1] for part in flag]
        return ["ssh", *given, *options, "--", host.name]


class Connection(io.RawIOBase):
    """Messages go to `deliver`, the last being "lost". Reading it gives the host's transfer."""

    def __init__(
        self,
        host: Host,
        access: Access,
        deliver: Callable[[Connection, Message], None],
        emit: Callable[[int, bytes], None],
    ) -> None:
        self.host = host
        self._deliver, self._emit = deliver, emit
        self._ended = threading.Event()
        self._files: queue.Queue[bytes] = queue.Queue(8)
        self._block = memoryview(b"")
        self._discarding = False
        self._said = b""
        options = {
            "BatchMode": "yes",
            "ConnectTimeout": 15,
            "ServerAliveInterval": max(1, int(peer_timeout_s() / 4)),
            "ServerAliveCountMax": 4,
            "RemoteCommand": "none",
            "ClearAllForwardings": "yes",
        }
        python = access.python
        python = "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)
        command = access.ssh(host, "-T", *(f"-o{key}={value}" for key, value in options.items()))
        try:
            self._ssh: Any = subprocess.Popen(
                [*command, f"exec {python} -c {shlex.quote(_FIRST)}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # A Ctrl-C must not cut the connection over which the hosts are told to stop.
                start_new_session=True,
            )
        except FileNotFoundError:
            raise InputError("there is no ssh command here. Install an OpenSSH client.") from None
        self._requests: queue.SimpleQueue[bytes | transfer.Transfer | None] = queue.SimpleQueue()
        runtime = runtime_archive("ssh_host", "step", "script", comments=True)
        boot = boot_command("", "ssh_host", runtime, inline=True)[2:]
        self._requests.put(json.dumps(boot).encode() + b"\n")
        self._errors = in_thread(self._read_errors)
        in_thread(self._write)
        in_thread(self._read)

    def send(self, kind: str, files: transfer.Transfer | None = None, **fields: Any) -> None:
        """Never blocks, so a host that is cut off holds up no other."""
        self._requests.put(json.dumps({"kind": kind, **fields}).encode() + b"\n")
        if files:
            self._requests.put(files)

    def hang_up(self) -> None:
        self._discarding = True
        self._requests.put(None)

    def wait(self, timeout_s: float) -> None:
        """The host ends the connection once it has cleaned up."""
        if not self._ended.wait(max(timeout_s, 0)):
            self._ssh.kill()
            self._ssh.wait()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._block:
            if self._discarding or (self._ended.is_set() and self._files.empty()):
                return 0
            with contextlib.suppress(queue.Empty):
                self._block = memoryview(self._files.get(timeout=0.2))
        count = min(len(buffer), len(self._block))
        buffer[:count], self._block = self._block[:count], self._block[count:]
        return count

    def _write(self) -> None:
        def write(data: Any) -> None:
            if self._discarding:
                raise BrokenPipeError
            pipe.write(data)

        try:
            with self._ssh.stdin as pipe:
                while True:
                    try:
                        request = self._requests.get(timeout=0.5)
                    except queue.Empty:
                        request = b"\n"  # Tells the host that this machine is still here.
                    if request is None:
                        return
                    pipe.write(request) if isinstance(request, bytes) else request.send(write)
                    pipe.flush()
        except BrokenPipeError:
            return
        except Exception as error:  # Unseen, it would leave the group waiting.
            self._deliver(self, {"kind": "problem", "text": f"cannot copy to it: {error}"})

    def _read_errors(self) -> None:
        with self._ssh.stderr as pipe:
            for line in pipe:
                self._said = (self._said + line)[-2000:]

    def _read(self) -> None:
        with self._ssh.stdout as pipe, contextlib.suppress(ValueError):
            while (line := pipe.readline()) and line != GREETING[1:]:
                pass
            while line := pipe.readline():
                kind, length = map(int, line.split())
                data = pipe.read(length)
                if kind == MESSAGE:
                    self._deliver(self, json.loads(data))
                elif kind == FILES:
                    self._pass_on(data)
                else:
                    self._emit(kind, data)
        self._ssh.wait()
        self._errors.join(1)
        self._deliver(self, {"kind": "lost", "text": self._explain()})
        self._ended.set()

    def _pass_on(self, data: bytes) -> None:
        while not self._discarding:
            with contextlib.suppress(queue.Full):
                return self._files.put(data, timeout=0.2)

    def _explain(self) -> str:
        lines = self._said.decode(errors="replace").strip().splitlines()
        said = " ".join(line.strip() for line in lines[-2:]) or "the connection ended"
        remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in said), "")
        return f"{said.rstrip('.')}. {remedy}".strip()
