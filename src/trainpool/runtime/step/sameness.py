"""Whether what a task used is still the same: one answer for the cache, `retry` and checkpoints.

A state is text that is equal for equal contents. It is empty where nothing is there.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..system.claims import LOCK
from ..system.folders import hash_of, is_under
from .file_use import NAMES, SERVICE, THERE, UNKNOWN, WRITTEN, state_of
from .left_out import is_installed
from .placeholders import local_path

# Larger inputs count by their place, sizes and times, or every start would wait for them.
_MOST_BYTES, _MOST_HASHED, _MOST_FILES = 16 << 20, 1000, 50_000
# States that say nothing of contents.
_MERE = ("", THERE)
# tcp:// is where torch's ranks meet.
_URI = re.compile(r"(?!tcp:)[a-z][a-z0-9+]*://\S")
# As in --data=rows.csv, or Hydra's data.path=rows.csv.
_ASSIGNMENT = re.compile(r"[-+\w.]+=")
# These connect in compiled code, which no hook sees.
DRIVERS = ("psycopg", "psycopg2", "MySQLdb", "pyodbc", "oracledb", "cx_Oracle", "connectorx")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def of_path(top: str, is_output: bool = False) -> str:
    """A local run's output is the same in the run that takes it over, however large it is."""
    if not (os.path.isfile(top) or os.path.isdir(top)):
        return ""
    files = sorted(itertools.islice(_files(top), None if is_output else _MOST_FILES + 1))
    with contextlib.suppress(OSError):
        stats = {path[len(top) :]: os.stat(path) for path in files}
        if sum(s.st_size for s in stats.values()) <= _MOST_BYTES and len(files) <= _MOST_HASHED:
            return digest({name: _contents(top + name) for name in stats})
        if is_output or len(files) <= _MOST_FILES:
            times = {name: (s.st_size, s.st_mtime_ns) for name, s in stats.items()}
            return digest(times if is_output else [top, times])
    return UNKNOWN


def behind(values: Mapping[str, Any]) -> dict[str, str]:
    """For each value that has text, the state of the files that this names."""
    states = {}
    for name, value in values.items():
        if found := [_behind(text) for text in _texts(value)]:
            known = [each for each in found if each != UNKNOWN]
            states[name] = digest(known) if any(known) else ""
            # Apart, so that the files beside a URI are still compared.
            if UNKNOWN in found:
                states[f"{name} "] = UNKNOWN
    return states


class Used(NamedTuple):
    """What a task's Pythons did with files outside its own folders."""

    # The state of each file as it was first used, less those that the task wrote itself.
    read: dict[str, str]
    written: set[str]
    # Whether it changed a file that it had read or a folder that it listed, or used too many.
    is_in_doubt: bool
    # The addresses that it connected to, where data may have come from.
    connected: set[str]

    @classmethod
    def from_logs(cls, logs: Iterable[Any]) -> Used:
        read: dict[str, str] = {}
        written, connected, is_in_doubt = set(), set(), False
        for log in logs:
            with contextlib.suppress(FileNotFoundError), open(log, "rb") as file:
                for line in os.fsdecode(file.read()).split("\0")[:-1]:
                    state, _, path = line.partition(":")
                    if state == WRITTEN:
                        is_in_doubt |= path not in written and read.get(path, THERE) not in _MERE
                        written.add(path)
                    elif state == SERVICE:
                        connected.add(path)
                    elif state == UNKNOWN:
                        is_in_doubt = True
                    elif read.get(path, THERE) == THERE:
                        read[path] = state
        used = cls(read, written, is_in_doubt, connected)
        folders = set(map(os.path.dirname, written))
        for path in [path for path in read if used.has(path) or path in folders]:
            is_in_doubt |= read.pop(path).startswith(NAMES) and not used.has(path)
        return used._replace(is_in_doubt=is_in_doubt)

    @property
    def imported(self) -> set[str]:
        """The names of installed packages."""
        inside = (path.rpartition("-packages/")[2] for path in self.read if is_installed(path))
        return {re.split("[/.]", name)[0] for name in inside}

    @property
    def outside(self) -> list[str]:
        """What it may have read that cannot be looked at again."""
        drivers = sorted(self.imported.intersection(DRIVERS))
        places = [*(f"from {at}" for at in sorted(self.connected)), *(f"with {d}" for d in drivers)]
        return [f"what it read {place}" for place in places]

    def has(self, path: str) -> bool:
        """Whether the task wrote this file, or made a folder around it."""
        return not self.written.isdisjoint(_with_parents(path))

    def wrote_to(self, value: Any) -> bool:
        places = [os.path.abspath(_path(text)) for text in _texts(value) if text]
        return any(is_under(path, places) for path in self.written)


def differing(old: Mapping[str, str], now: Mapping[str, str], is_strict: bool) -> list[str]:
    """Unless `is_strict`, only what was there counts."""
    return [
        name
        for name, state in old.items()
        if (state or is_strict) and now.get(name, state) != state
    ]


def changed_files(read: Mapping[str, str], is_strict: bool) -> list[str]:
    """Unless `is_strict`, only contents count, and no installed package does."""
    if not is_strict:
        read = {p: s for p, s in read.items() if s not in _MERE and not is_installed(p)}
    now = {path: state_of(path, state.partition(" ")[0] or THERE) for path, state in read.items()}
    # A file that is gone may have been the task's own, from a program that cannot be watched.
    return differing(read, {p: s for p, s in now.items() if s or is_strict}, is_strict)


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


def _path(text: str) -> str:
    return os.path.expanduser(local_path(text.removeprefix("file://")))


def _behind(text: str) -> str:
    path = _path(text)
    if any(sign in path for sign in "*?[") and "/" in path and not os.path.exists(path):
        import glob

        found = list(map(of_path, sorted(itertools.islice(glob.iglob(path), _MOST_HASHED + 1))))
        if found:
            return UNKNOWN if UNKNOWN in found or found[_MOST_HASHED:] else digest(found)
    is_mounted = text.startswith("file://") or (
        text.startswith("gs://") and os.path.isdir("/".join(path.split("/")[:3]))
    )
    # KFP puts copies under /s3 and /minio, which say nothing of the bucket.
    return of_path(path) if is_mounted or not _URI.match(text) else UNKNOWN


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        is_assigned = _ASSIGNMENT.match(value) and not os.path.exists(value)
        yield (value.partition("=")[2] if is_assigned else value) if value.isprintable() else ""
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _contents(path: str) -> str:
    # A file under /proc or /sys claims to be empty, and reading it may never end.
    if not os.path.getsize(path):
        return ""
    with open(path, "rb") as file:
        return hash_of(file)


def _files(top: str) -> Iterator[str]:
    if os.path.isfile(top):
        yield top
    seen = set()
    for at, folders, names in os.walk(top, followlinks=True):
        is_new = (real := os.path.realpath(at)) not in seen
        seen.add(real)
        folders[:] = [
            name
            for name in folders
            if is_new and name[0] != "." and name != "__pycache__"
            if not os.path.exists(os.path.join(at, name, LOCK))
        ]
        yield from filter(os.path.isfile, (os.path.join(at, name) for name in names))
