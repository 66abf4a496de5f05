"""What the programs share: a scratch folder, and an orderly exit."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import NoReturn

from .. import variables
from ..errors import Problem
from ..specs.task import TaskSpec
from ..specs.verdict import Verdict
from ..system import events
from ..system.logs import write
from ..system.secrets import hidden_text


def run_task(body: Callable[[TaskSpec, str], Verdict], scratch: str | None) -> NoReturn:
    """For a program whose last arguments are the encoded spec and the executor input."""
    try:
        spec = TaskSpec.decode(sys.argv[-2])
    except Problem as problem:
        verdict = Verdict(1, f"[trainpool] {problem}")
        run_and_exit("", lambda _: verdict, scratch)
    run_and_exit(spec.task, lambda folder: body(spec, folder), scratch)


def run_and_exit(task: str, body: Callable[[str], Verdict], scratch: str | None = None) -> NoReturn:
    """Call `body` with a scratch folder, report how it ended, and exit with its code."""
    record_dir = os.environ.get(variables.RECORD_DIR)
    try:
        scratch = scratch or tempfile.mkdtemp(prefix="trainpool-")
        verdict = body(scratch)
    except (Problem, OSError) as error:
        verdict = Verdict(1, hidden_text(f"{task} failed: {error}"))
    finally:
        shutil.rmtree(scratch or "", ignore_errors=True)
    if report := verdict.report:
        # Where a record is kept, its reader shows the report, once for all replicas.
        words = "" if record_dir else report
        write(2, events.with_words(words, "verdict", text=report, cause=verdict.cause))
    if record_dir and not verdict.rejoin:
        with contextlib.suppress(OSError):
            verdict.save(record_dir)
    # Threads may be blocked in a name lookup, and teardown only costs time.
    os._exit(verdict.code)
