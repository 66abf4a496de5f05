"""Place a run's executions along its time."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from trainpool.results import RunStatus, TaskExecution
from trainpool.runs.progress import duration_text

_GAPS_S = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30]
_GAPS_S += [60 * minutes for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 360, 720)]
_MOST_TICKS = 6


@dataclass(frozen=True)
class Bar:
    # In percent of the run's time.
    left: float
    width: float
    # Empty where its end is not known.
    took: str


@dataclass(frozen=True)
class Timeline:
    # One for each execution, and None for one with no times.
    bars: list[Bar | None]
    ticks: list[tuple[float, str]]
    took: str


def timeline(status: RunStatus, executions: Sequence[TaskExecution], now: datetime) -> Timeline:
    whole = _span(status, now)
    spans = [_span(each, now) for each in executions]
    if whole and whole[1] is not None:
        # A platform may give a cached task the times of the run that it comes from.
        spans = [
            None if s and e.cached and s[0] < whole[0] else s
            for e, s in zip(executions, spans, strict=True)
        ]
    times = [time for span in (whole, *spans) if span for time in span if time is not None]
    start, end = min(times, default=0), max(times, default=0)
    length = max(end - start, 0.001)
    bars: list[Bar | None] = []
    for span in spans:
        if span is None:
            bars.append(None)
        else:
            left, width = span[0] - start, (span[1] or span[0]) - span[0]
            bars.append(
                Bar(round(100 * left / length, 2), round(100 * width / length, 2), _took(span))
            )
    gap = next((g for g in _GAPS_S if length / g < _MOST_TICKS), None)
    gap = gap or 86400 * (length // (86400 * _MOST_TICKS) + 1)
    marks = [count * gap for count in range(_MOST_TICKS) if count * gap < 0.93 * length]
    ticks = [(round(100 * mark / length, 2), duration(mark)) for mark in marks]
    return Timeline(bars, ticks if any(bars) else [], _took(whole) if whole else "")


def _span(what: RunStatus | TaskExecution, now: datetime) -> tuple[float, float | None] | None:
    started, finished = moment(what.started), moment(what.finished)
    if not started:
        return (finished.timestamp(), None) if finished else None
    finished = finished or (now if what.state == "running" else None)
    return started.timestamp(), max(started, finished).timestamp() if finished else None


def _took(span: tuple[float, float | None]) -> str:
    return "" if span[1] is None else duration(span[1] - span[0])


def moment(text: str | None) -> datetime | None:
    try:
        found = datetime.fromisoformat(str(text).replace("Z", "+00:00"))
        return found.replace(tzinfo=found.tzinfo or timezone.utc).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        return None


def duration(seconds: float) -> str:
    """With tenths while it is short, as the ticks of a short run need."""
    return f"{round(seconds, 1):g}s" if seconds < 10 else duration_text(seconds)
