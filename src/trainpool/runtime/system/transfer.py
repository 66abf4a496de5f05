"""Move files over a byte stream, with lengths and digests, in constant memory.

For each file or folder, a line of JSON; for a file, then its bytes and their CRC-32. An empty
line ends the transfer. Paths are relative to roots that the receiver chooses, and links are
followed by the sender, so nothing can land outside those roots.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..errors import Problem
from .folders import Entry, below, hash_of, is_under, merge

# With what its callers use to choose the files that they send, and to place those that come.
__all__ = ["Changes", "Entry", "Transfer", "below", "hash_of", "is_under", "merge", "receive"]

_BLOCK = 1 << 20
_CUT = "the transfer was cut off"


class Changes:
    """What has been made or altered under some roots since this was created."""

    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = roots
        self._before = set(self._states())

    def since(self) -> list[Entry]:
        return [entry for entry, state in self._states() if (entry, state) not in self._before]

    def _states(self) -> Iterator[tuple[Entry, object]]:
        for entry in below(self._roots):
            with contextlib.suppress(FileNotFoundError):
                found = os.stat(entry.source)
                yield entry, os.path.isfile(entry.source) and (found.st_size, found.st_mtime_ns)


class Transfer:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._parts: list[tuple[bytes, str, int | None]] = []
        self.length = 1
        for root, name, source in entries:
            found = os.stat(source)
            size = None if stat.S_ISDIR(found.st_mode) else found.st_size
            line = json.dumps([root, name, size, found.st_mode & 0o777, found.st_mtime_ns]) + "\n"
            self._parts.append((line.encode(), source, size))
            self.length += len(line) + (0 if size is None else size + 4)

    def send(self, write: Callable[[Any], object]) -> None:
        for line, source, size in self._parts:
            write(line)
            if size is not None:
                with open(source, "rb", 0) as file:
                    write(_copy(file, write, size, f"{source} shrank while it was being sent"))
        write(b"\n")


def receive(stream: Any, roots: Sequence[str]) -> None:
    while (line := stream.readline(1 << 16)) != b"\n":
        if not line.endswith(b"\n"):
            raise Problem(_CUT)
        try:
            root, name, size, mode, changed_ns = json.loads(line)
            if root < 0 or name.startswith("/") or ".." in name.split("/"):
                raise IndexError
            path = os.path.join(roots[root], name).rstrip("/")
            os.makedirs(path if size is None else os.path.dirname(path), exist_ok=True)
        except IndexError:
            raise Problem(f"it named {name!r}, which is outside the task's own paths") from None
        except (ValueError, TypeError, AttributeError):
            raise Problem("the transfer was damaged") from None
        if size is not None:
            _receive_file(stream, path, size, mode, changed_ns)


def _receive_file(stream: Any, path: str, size: int, mode: int, changed_ns: int) -> None:
    # Under another name until it is whole: machines that share a disk may both be writing it.
    draft = os.path.join(os.path.dirname(path), f".trainpool-{os.urandom(6).hex()}")
    try:
        with open(draft, "wb") as file:
            digest = _copy(stream, file.write, size, f"{_CUT} in {os.path.basename(path)}")
        if stream.read(4) != digest:
            raise Problem(f"{os.path.basename(path)} was damaged on its way")
        os.chmod(draft, mode & 0o777 | 0o600)
        os.utime(draft, ns=(changed_ns, changed_ns))
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def _copy(source: Any, write: Callable[[Any], object], size: int, if_short: str) -> bytes:
    buffer, digest = memoryview(bytearray(min(size, _BLOCK))), 0
    while size:
        count = source.readinto(buffer[:size])
        if not count:
            raise Problem(if_short)
        digest, size = zlib.crc32(buffer[:count], digest), size - count
        write(buffer[:count])
    return digest.to_bytes(4, "big")
