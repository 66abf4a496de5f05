"""Start real processes, watch their output, and find those that a test has started."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
# Inherited by everything that a test starts. A rehearsal passes on only names like this.
OWNER = "TRAINPOOL_TEST_OWNER"
# An upper bound for anything that is expected to happen. Tests wait for events, not for this.
PATIENCE_S = float(os.environ.get("TRAINPOOL_TEST_PATIENCE_S", 240))


def wait_for(condition, what="", within_s=PATIENCE_S):
    deadline = time.monotonic() + within_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting: {what() if callable(what) else what}"
        time.sleep(0.02)
    return result


def owned(owner=None):
    owner, found = owner or os.environ[OWNER], []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(OWNER) == owner and process.pid != os.getpid():
                found.append(process)
    return found


def a_rank(number):
    ranks = (p for p in owned() if p.environ().get("RANK") == str(number))
    return next(p for p in ranks if "kfp.dsl.executor_main" in p.cmdline())


def survivors(owner=None, within_s=10):
    deadline = time.monotonic() + within_s
    while (left := owned(owner)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left


def kill(process):
    with contextlib.suppress(psutil.Error):
        process.kill()


def require(available, what):
    """A rig that is missing skips its tests, except under CI."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def rig_env():
    """For servers that outlive the test during which they start."""
    return {name: value for name, value in os.environ.items() if name != OWNER}


class Started:
    def __init__(self, command, env=None, cwd=None, **options):
        self._out, self._err = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", **(env or {})}
        options = {"stdin": subprocess.DEVNULL, "stdout": self._out, "stderr": self._err, **options}
        self.process = subprocess.Popen(list(map(str, command)), env=env, cwd=cwd, **options)
        self.pid = self.process.pid

    @staticmethod
    def _read(file):
        return os.pread(file.fileno(), 1 << 26, 0).decode(errors="replace")

    @property
    def stdout(self):
        return self._read(self._out)

    @property
    def stderr(self):
        return self._read(self._err)

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def last_lines(self):
        return "\n".join(self.stderr.splitlines()[-30:])

    @property
    def json(self):
        return json.loads(self.stdout)

    def wait(self, within_s=PATIENCE_S):
        wait_for(lambda: self.process.poll() is not None, lambda: self.output, within_s)
        return self.process.returncode

    def ends_with(self, code, within_s=PATIENCE_S):
        assert self.wait(within_s) == code, self.output
        return self

    def says(self, text, times=1):
        def said():
            ended = self.process.poll() is not None
            found = self.output.count(text) >= times
            assert found or not ended, f"ended without saying {text!r}:\n{self.output}"
            return found

        wait_for(said, lambda: f"{text!r} in:\n{self.output}")
        return self

    def signal(self, number):
        self.process.send_signal(number)


def trainpool(*arguments, **options):
    return Started([BIN / "trainpool", *arguments], **options)


def overrides(**settings):
    """`--set` arguments for keys of the distributed_training block."""
    pairs = (f"distributed_training.{key}={value}" for key, value in settings.items())
    return [part for pair in pairs for part in ("--set", pair)]
