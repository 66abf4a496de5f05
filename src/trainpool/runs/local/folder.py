"""The files of one local run. `launch` uses this too, so it imports little."""

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainpool.errors import InputError
from trainpool.runs import json_files
from trainpool.runtime import variables
from trainpool.runtime.system.processes import in_thread

RESULT, LOCK, CANCEL = "run.json", ".lock", ".cancel"
_CANCEL_POLL_S = 0.2


class RunFolder:
    """`.trainpool/runs/0007/`, with `run.json` and a folder for each execution of a task.

    Until it is closed, this process holds a lock there, by which others know that the run lives.
    """

    def __init__(self, first: Mapping[str, Any]) -> None:
        """`first` is what `run.json` holds at the start."""
        self.home, self._id = json_files.home(), os.urandom(8).hex()
        self.is_writable, self._closed = True, threading.Event()
        try:
            # It gets its number once it is whole, so that nobody takes it for a dead run's.
            self.path = json_files.make_folder("runs") / f".{self._id}"
            self.path.mkdir()
            self._lock = open(self.path / LOCK, "w")  # noqa: SIM115
            with contextlib.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_EX)
            self._write_pythons()
            self._take_number(first)
        except OSError as error:
            raise InputError(
                f"{self.home}: cannot write there: {error.strerror}. Run from a folder of your own."
            ) from None

    def close(self) -> None:
        self._closed.set()
        self._lock.close()

    def on_cancel(self, action: Callable[[], None]) -> None:
        """Call `action` if `trainpool cancel` asks for the run to stop."""

        def watch() -> None:
            while not self._closed.wait(_CANCEL_POLL_S):
                if os.path.exists(self.path / CANCEL):
                    return action()

        in_thread(watch)

    @property
    def bin(self) -> Path:
        return self.path / ".bin"

    def environment(self) -> dict[str, str]:
        """The variables of a task on this machine."""
        # KFP's executor writes no outputs if a stray CLUSTER_SPEC calls this machine a worker.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name != "CLUSTER_SPEC" and not name.startswith(variables.PRIVATE)
        }
        path = [str(self.bin), os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
        return {
            "PYTHONUNBUFFERED": "1",
            **inherited,
            "PATH": os.pathsep.join(path),
            variables.SKIP_INSTALL: "1",
            variables.RUN_DIR: str(self.path),
            variables.RUN_ID: self._id,
            variables.GCS_ROOT: str(self.home / "gcs"),
        }

    def new_execution(self, task: str) -> Path:
        """`train`, then `train.2` for a retry or the next iteration of a loop."""
        name = task.replace("/", "-").lstrip(".")
        path, count = self.path / name, 1
        while True:
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                return path
            count += 1
            path = self.path / f"{name}.{count}"

    def save(self, fields: Mapping[str, Any]) -> None:
        with self.warning_once():
            json_files.write(self.path / RESULT, fields)

    @contextlib.contextmanager
    def warning_once(self) -> Iterator[None]:
        """The run's result stands, whether or not it can be kept."""
        try:
            yield
        except OSError as error:
            if self.is_writable:
                warning = f"the record of this run cannot be written: {error.strerror}."
                logging.getLogger("trainpool").warning("%s", warning)
            self.is_writable = False

    def _take_number(self, first: Mapping[str, Any]) -> None:
        last = max(map(int, numbered(self.path.parent)), default=0)
        for number in itertools.count(last + 1):
            path = self.path.with_name(f"{number:04}")
            self.save({**first, "id": path.name, "run_dir": str(path)})
            try:
                self.path = self.path.rename(path)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                    raise

    def _write_pythons(self) -> None:
        """So that `python3` in any command is this Python, with no command edited."""
        self.bin.mkdir()
        for name in ("python", "python3"):
            (self.bin / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
            (self.bin / name).chmod(0o755)


def numbered(runs: Path) -> list[str]:
    """The names of the runs' folders, in no order."""
    return [name for name in os.listdir(runs) if name.isdecimal()] if runs.is_dir() else []
