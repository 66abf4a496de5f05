"""Place a run's executions along its time."""

from collections.abc import Sequence
from datetime import datetime, timezone
from typing import NamedTuple

from trainpool.results import RunStatus, RunSummary, TaskExecution
from trainpool.runs.text import fine_duration_text

_GAPS_S = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30]
_GAPS_S += [60 * minutes for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 360, 720)]
_MOST_TICKS = 6


class Timeline(NamedTuple):
    # Each execution's left end and width, in percent of the run's time. None if it has no times.
    bars: list[tuple[float, float] | None]
    ticks: list[tuple[float, str]]


def timeline(status: RunStatus, executions: Sequence[TaskExecution]) -> Timeline:
    whole, spans = _span(status), [_span(each) for each in executions]
    if whole and took_s(status) is not None:
        # A platform may give a cached task the times of the run that it comes from.
        spans = [
            None if span and each.cached and span[0] < whole[0] else span
            for each, span in zip(executions, spans, strict=True)
        ]
    times = [time for span in (whole, *spans) if span for time in span]
    start = min(times, default=0)
    length = max(max(times, default=0) - start, 0.001)

    def percent(seconds: float) -> float:
        return round(100 * seconds / length, 2)

    bars = [
        (percent(span[0] - start), percent(span[1] - span[0])) if span else None for span in spans
    ]
    gap = next((g for g in _GAPS_S if length / g < _MOST_TICKS), None)
    gap = gap or 86400 * (length // (86400 * _MOST_TICKS) + 1)
    marks = [count * gap for count in range(_MOST_TICKS) if count * gap < 0.93 * length]
    return Timeline(bars, [(percent(m), fine_duration_text(m)) for m in marks if any(bars)])


def _span(what: RunStatus | TaskExecution) -> tuple[float, float] | None:
    """Only an instant, where one of its ends is not known."""
    first = moment(what.started) or moment(what.finished)
    return (first.timestamp(), first.timestamp() + (took_s(what) or 0)) if first else None


def took_s(what: RunStatus | RunSummary | TaskExecution) -> float | None:
    """Until now, while it runs. None where an end is not known."""
    started, finished = moment(what.started), moment(what.finished)
    finished = finished or (datetime.now(timezone.utc) if what.state == "running" else None)
    return max(0.0, (finished - started).total_seconds()) if started and finished else None


def moment(text: str | None) -> datetime | None:
    try:
        found = datetime.fromisoformat(str(text).replace("Z", "+00:00"))
        return found.replace(tzinfo=found.tzinfo or timezone.utc).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        return None
