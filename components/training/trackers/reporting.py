"""Rank 0's points, for $TRAINPOOL_METRICS_LOG and for the trackers of `report_to`.

Each tracker has a process of its own, which follows a file. So whatever its library imports,
waits for or dies of, training only ever appends a line.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..checkpoint_folders import outlasts_execution, this_execution
from ..process_group import Group
from ..recipe import TRACKERS, BadInput, Recipe

# For the trackers to finish, after a training that succeeded and after one that did not.
_WAIT_S, _HURRIED_S = 60, 5


class _Lines:
    """A file of JSON lines, which is given up at the first error. With no path, it is none."""

    def __init__(self, group: Group, path: str = "") -> None:
        self._group, self.path = group, path
        self._file: Any = None

    def add(self, *lines: Any) -> None:
        try:
            if self.path:
                self._file = self._file or open(self.path, "ab", 0)  # noqa: SIM115
                self._file.write("".join(json.dumps(line) + "\n" for line in lines).encode())
        except OSError as error:
            self._group.warn(f"progress is not reported: {self.path}: {error.strerror}.")
            self.path = ""

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()


class Reporter:
    def __init__(self, group: Group, log: str = "") -> None:
        self.log, self.spool = _Lines(group, log), _Lines(group)

    def begin(self, checkpoints: Path | None, resumed: bool, earlier: Iterable[Any]) -> None:
        """Name the run. A tracker takes those of the `earlier` points that it lacks."""
        # A restart is the same execution, and a later one finds the name with the checkpoints.
        run = hashlib.sha256(this_execution().encode() or os.urandom(8)).hexdigest()[:12]
        if checkpoints and self.spool.path:
            with contextlib.suppress(OSError):
                kept = checkpoints / "tracker-run"
                run = (resumed and kept.exists() and kept.read_text()) or run
                checkpoints.mkdir(exist_ok=True)
                kept.write_text(run)
        lasting = dict.fromkeys(("path", "uri"), str(checkpoints)) if outlasts_execution() else {}
        self.spool.add({**lasting, "run": run}, *earlier)

    def point(self, **values: float) -> None:
        self.log.add(values)
        values.pop("total_steps", None)
        self.spool.add(values)

    def final(self, step: int, values: Mapping[str, float]) -> None:
        self.spool.add({"step": step, **{f"final/{name}": v for name, v in values.items()}})


@contextlib.contextmanager
def reporting(inputs: Mapping[str, Any], recipe: Recipe, group: Group) -> Iterator[Reporter]:
    names = [] if group.rank else recipe.trackers
    reporter = Reporter(group, "" if group.rank else os.environ.get("TRAINPOOL_METRICS_LOG", ""))
    missing = {name: TRACKERS[name] for name in names if not _has(name)}
    if missing and os.environ.get("TRAINPOOL_SKIP_INSTALL", "") not in ("", "0"):
        remedy = shlex.join([sys.executable, "-m", "pip", "install", *missing.values()])
        raise BadInput(f"report_to: this Python lacks {', '.join(missing)}. Run: {remedy}")
    scratch, followers, status = "", [], "FAILED"
    try:
        if names:
            scratch, output = tempfile.mkdtemp(), inputs["metrics"]
            kinds = str, int, float, list, dict
            settings = {name: value for name, value in inputs.items() if isinstance(value, kinds)}
            settings.update(vars(recipe), world_size=group.size)
            reporter.spool.path = f"{scratch}/points"
            reporter.spool.add({"settings": settings, "path": output.path, "uri": output.uri})
            followers = [_Follower(name, scratch, missing.get(name, ""), group) for name in names]
        yield reporter
        status = "FINISHED"
    except SystemExit as error:
        status = status if isinstance(error, BadInput) else "KILLED"
        raise
    finally:
        reporter.spool.add({"status": status})
        deadline = time.monotonic() + (_WAIT_S if status == "FINISHED" else _HURRIED_S)
        for follower in followers:
            follower.end(deadline)
        reporter.log.close()
        reporter.spool.close()
        shutil.rmtree(scratch, ignore_errors=True)


def _has(module: str) -> bool:
    # A folder of logs that is named like the package has no origin.
    return bool(getattr(importlib.util.find_spec(module), "origin", None))


class _Follower(threading.Thread):
    """Starts one tracker's process and passes on what it says, with one warning at most."""

    def __init__(self, name: str, scratch: str, package: str, group: Group) -> None:
        super().__init__(name=name, daemon=True)
        self._group, self._warned = group, False
        command = [sys.executable, str(Path(__file__).with_name("tracker_process.py"))]
        self._process: Any = subprocess.Popen(
            [*command, name, scratch, package, str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            errors="replace",
        )
        self.start()

    def run(self) -> None:
        with self._process.stdout as lines:
            for line in map(str.strip, lines):
                if line.startswith("!"):
                    self._warn(line[1:])
                else:
                    self._group.say(f"{self.name}: {line}")
        if code := self._process.wait():
            self._warn(f"its process ended with code {code}")

    def end(self, deadline: float) -> None:
        while True:
            self.join(min(deadline - time.monotonic(), 10))
            if not self.is_alive():
                return
            if time.monotonic() >= deadline:
                break
            # Silence would count towards hang_timeout.
            self._group.say(f"waiting for {self.name}")
        self._warn("it did not finish in time")
        self._process.kill()
        self.join(1)

    def _warn(self, text: str) -> None:
        warned, self._warned = self._warned, True
        if not warned:
            self._group.warn(f"report_to: {self.name} may miss points: {text}.")
