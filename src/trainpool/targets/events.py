"""Read the runtime's events from a task's log."""

import contextlib
import json
import zlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter

from trainpool.runtime.system.events import PREFIX, VERSION, WARNING
from trainpool.targets import old_lines

_REPORT_LINES, _TAIL_LINES, _LINE_LENGTH = 40, 10, 500
_MOST_ECHOES = 200


@dataclass(frozen=True)
class Event:
    kind: Literal["metrics", "usage", "output", "warning", "restart", "verdict"]
    # For people: a warning, the report of a failure, or a line of metrics that is no JSON object.
    text: str = ""
    # The metrics, the usage, or the output by its name.
    values: dict[Any, Any] = field(default_factory=dict)
    # Of metrics: seconds since 1970, by the clock of the primary.
    time: float = 0.0
    # Of a restart or a verdict, as in `Verdict`.
    cause: str = ""
    replica: int | None = None
    # Of a restart: who tells of it, and for people what happens now.
    by: Literal["primary", "supervisor", "launcher"] = "primary"
    action: str = ""
    # The CRC-32 of each `[trainpool]` line that follows to say the same to people.
    echo: list[int] = field(default_factory=list)


_EVENT = TypeAdapter(Event)


def is_event(line: str) -> bool:
    """Whether the line is for programs, even if this release cannot read it."""
    return line.startswith((PREFIX, *old_lines.FOR_PROGRAMS))


def parse(line: str) -> Event | None:
    """None also for a newer release's event, and for one that a platform has cut short."""
    if is_event(line):
        with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
            is_new = line.startswith(PREFIX)
            fields = json.loads(line[len(PREFIX) :]) if is_new else old_lines.data_event(line)
            if fields["version"] == VERSION:
                return _EVENT.validate_python(fields)
    return None


def metrics_in(line: str) -> Event | None:
    event = parse(line)
    return event if event and event.kind == "metrics" else None


class Reader:
    """For the lines of one execution, in their order."""

    def __init__(self) -> None:
        self._echoes: deque[int] = deque(maxlen=_MOST_ECHOES)
        # A local run of an earlier release's file has lines of both forms in one log.
        self._old = old_lines.Restarts()

    def read(self, line: str) -> Event | None:
        if is_event(line):
            event = parse(line)
            self._echoes += event.echo if event else []
            return event
        if line.startswith("[rank "):
            return _labelled(line.partition("] ")[2])
        if self._echoes and (checksum := zlib.crc32(line.encode(errors="replace"))) in self._echoes:
            self._echoes.remove(checksum)
            return None
        restart = self._old.read(line)
        return Event(**restart) if restart else _labelled(line)


def _labelled(text: str) -> Event | None:
    return Event("warning", text.removeprefix(WARNING)) if text.startswith(WARNING) else None


@dataclass(frozen=True)
class LastWords:
    lines: list[str] = field(default_factory=list)
    # Where the lines are the runtime's report.
    verdict: Event | None = None


def last_words(task: str, log: Sequence[str]) -> LastWords:
    """Of a failed task: the runtime's report, or without one the end of the log."""
    said = [line[:_LINE_LENGTH] for line in log if line.strip() and not is_event(line)]
    verdict = next((e for e in map(parse, reversed(log)) if e and e.kind == "verdict"), None)
    if not verdict and (old := old_lines.verdict(task, said)):
        verdict = Event(**old)
    if not verdict:
        return LastWords(said[-_TAIL_LINES:])
    lines = [line[:_LINE_LENGTH] for line in verdict.text.split("\n") if line.strip()]
    return LastWords(lines[:_REPORT_LINES], verdict)
