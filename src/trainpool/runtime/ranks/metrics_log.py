"""Pass on, in the task's log, the lines that rank 0 appends to $TRAINPOOL_METRICS_LOG."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import time
from collections.abc import Callable
from typing import Any

from ..system import events
from ..system.logs import Lines
from ..system.secrets import hidden

_END = 1 << 14


class MetricsLog:
    """It is a plain file, so a write to it never waits for us."""

    def __init__(self, path: str, hide: Callable[[bytes], bytes] = hidden) -> None:
        self._file = open(path, "ab+", 0)  # noqa: SIM115
        self._lines, self._hide = Lines(), hide
        self.size = 0

    def pull(self, last: bool = False) -> bytes:
        """The lines that are new, ready for the log."""
        data = self._file.read()
        self.size += len(data)
        lines = self._lines.feed(data)
        if last:
            lines += self._lines.flush()
            self._file.close()
        texts = self._hide(lines).decode(errors="replace").split("\n")
        now = round(time.time(), 2)
        return b"".join(_event(now, text) for text in texts if text.strip())


def _event(now: float, text: str) -> bytes:
    try:
        return events.line("metrics", time=now, **fields_of(text))
    except RecursionError:  # The event is one level deeper than the line.
        return events.line("metrics", time=now, text=text)


def fields_of(text: str) -> dict[str, Any]:
    """For the event of one line."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(text.lstrip("\ufeff")), dict):
            return {"values": values}
    return {"text": text}


def latest(scratch: str) -> dict[str, float]:
    """The newest number under each name, from the end of the newest attempt's file."""
    values: dict[str, float] = {}
    paths = glob.glob(f"{glob.escape(scratch)}/attempt-*/0.metrics")
    with contextlib.suppress(OSError, ValueError):
        path = max(paths, key=os.path.getmtime)
        with open(path, "rb") as file:
            # Only the first line may have the total.
            first = file.readline(_END)
            file.seek(max(os.path.getsize(path) - _END, 0))
            for line in [first, *file]:
                found = fields_of(line.decode(errors="replace")).get("values", {})
                values.update((k, v) for k, v in found.items() if type(v) in (int, float))
    return values
