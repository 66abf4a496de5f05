"""Read the metrics in a task's log."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

# `launch` shows its messages through `progress`, and must not wait for pydantic.
if TYPE_CHECKING:
    from trainpool.targets.events import Event


@dataclass(frozen=True)
class Point:
    # Seconds since 1970, by the clock of the primary.
    time_s: float
    step: float
    total_steps: float | None
    # The other numbers. They may be NaN or infinite.
    values: dict[str, float]


class Metrics:
    """For the events of one execution. `warn` is called for the first malformed one only."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._warned = warn, False
        self._step, self._has_steps = 0.0, False
        self._total_steps: float | None = None

    def parse(self, event: Event) -> Point | None:
        with contextlib.suppress(ValueError, OverflowError):
            if not event.text:
                return self._point(event.time, dict(event.values))
        text = event.text or json.dumps(event.values)
        if text.strip() and not self._warned:
            self._warned = True
            self._warn(
                f"skipped a line of $TRAINPOOL_METRICS_LOG, and any more like it: {text[:80]!r}. "
                'Write one JSON object a line, such as {"step": 10, "loss": 0.3}.'
            )
        return None

    def _point(self, time_s: float, fields: dict[str, Any]) -> Point:
        step, total = (_count(fields.pop(key, None)) for key in ("step", "total_steps"))
        values = {key: float(v) for key, v in fields.items() if type(v) in (int, float)}
        self._has_steps |= step is not None
        # A line with no step belongs to the last one, or where there has been none is counted.
        if step is not None:
            self._step = step
        elif not self._has_steps:
            self._step += 1
        self._total_steps = total or self._total_steps
        return Point(time_s, self._step, self._total_steps, values)


def _count(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError
    return float(value)
