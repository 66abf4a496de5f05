"""Carry the ranks' output as whole, labelled lines, in bounded memory."""

from __future__ import annotations

import contextlib
import os
import re
import select
import threading
import time
from collections.abc import Sequence

from . import events
from .processes import in_thread
from .secrets import Hider, hidden

_CHUNK = 1 << 16
_MAX_LINE = 1 << 16
_TAIL = 1 << 15
_REDRAW_S = 5.0
_OVERDRAWN = re.compile(rb"(?m)^.*\r(?=[^\r\n])|\r+$")
_WRITING = threading.Lock()


def write(fd: int, data: bytes) -> None:
    """Write all of `data` in one piece. A reader that went away must not end the training."""
    view = memoryview(hidden(data))
    with _WRITING, contextlib.suppress(OSError):
        while view:
            try:
                view = view[os.write(fd, view) :]
            except BlockingIOError:
                _poll([fd], select.POLLOUT).poll()


def _poll(fds: Sequence[int], event: int) -> select.poll:
    """Not `select`, which takes no descriptor above 1023."""
    waiting = select.poll()
    for fd in fds:
        waiting.register(fd, event)
    return waiting


def say(text: str) -> None:
    """Print the runtime's own words."""
    write(2, f"[trainpool] {text}\n".encode(errors="replace"))


def warn(text: str) -> None:
    """`trainpool run` repeats such a line in its summary."""
    write(2, events.warning(text))


class LogFile:
    """A log that cannot be written says so once, and does not end the training."""

    def __init__(self, path: str) -> None:
        self._path: str | None = path
        with contextlib.suppress(OSError):
            open(path, "ab").close()

    def write(self, data: bytes) -> bytes:
        """Returns a line to show, or nothing."""
        try:
            if self._path and data:
                with open(self._path, "ab") as file:
                    file.write(data)
        except OSError as error:
            cut, self._path = self._path, None
            return events.warning(f"the log {cut} is cut short: {error.strerror}.")
        return b""


class Lines:
    """Cuts a byte stream into lines of valid UTF-8, each with a prefix."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix.encode()
        self._pending = b""
        self._drawn = time.monotonic()

    def feed(self, data: bytes) -> bytes:
        whole, newline, self._pending = (self._pending + data).rpartition(b"\n")
        whole += newline
        # A progress bar redraws one line. Keep its latest state, and show that now and then.
        redraw = self._pending.rstrip(b"\r").rfind(b"\r")
        if redraw >= 0:
            self._pending = self._pending[redraw + 1 :]
            if time.monotonic() - self._drawn > _REDRAW_S:
                self._drawn = time.monotonic()
                whole += self._pending + b"\n"
        if len(self._pending) > _MAX_LINE:
            # The rest of a rank's line must not begin as the runtime's own lines do.
            cut = -3 if self._pending.endswith(b"[t") else -2
            whole, self._pending = whole + self._pending[:cut] + b"\n", self._pending[cut:]
        return self._label(whole)

    def flush(self) -> bytes:
        return self.feed(b"\n") if self._pending else b""

    def _label(self, whole: bytes) -> bytes:
        if not whole:
            return b""
        if b"\r" in whole:
            whole = _OVERDRAWN.sub(b"", whole)
        whole = whole.decode(errors="replace").encode()
        return self._prefix + whole[:-1].replace(b"\n", b"\n" + self._prefix) + b"\n"


class Stream:
    """The stdout or stderr of one rank, read through a named pipe."""

    def __init__(self, path: str, rank: int, destination: int, log_file: str | None) -> None:
        os.mkfifo(path)
        # Holding the writing end too means no end-of-file before the rank has opened it.
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self.size = 0
        self._tail = b""
        self._lines = Lines(f"[rank {rank}] ")
        self._destination = destination
        self._log = LogFile(log_file) if log_file else None
        self._lock, self._hider = threading.Lock(), Hider()

    def pull(self, size: int = _CHUNK) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            data = os.read(self.fd, size)
            self.size += len(data)
            self._take(self._hider.feed(data))

    def _take(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL:]
        if self._log:
            write(2, self._log.write(data))
        write(self._destination, self._lines.feed(data))

    def tail(self) -> str:
        """The end of all that the rank has written so far."""
        self.pull(1 << 20)
        return _OVERDRAWN.sub(b"", self._tail).decode(errors="replace")

    def close(self) -> None:
        self.pull(1 << 20)
        self._take(self._hider.feed(b"", is_last=True))
        write(self._destination, self._lines.flush())
        os.close(self.fd)


class Pump:
    """Empties streams in the background until it is closed."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = {stream.fd: stream for stream in streams}
        self._closed, self._close = os.pipe()
        self._thread = in_thread(self._run)

    def _run(self) -> None:
        waiting = _poll([self._closed, *self._streams], select.POLLIN)
        while True:
            readable = [fd for fd, _ in waiting.poll()]
            if self._closed in readable:
                return
            for fd in readable:
                self._streams[fd].pull()

    def close(self) -> None:
        os.close(self._close)
        self._thread.join()
        os.close(self._closed)
        for stream in self._streams.values():
            stream.close()
