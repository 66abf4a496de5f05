"""Show how far each training has got: as live bars on a terminal, and as plain lines elsewhere."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from trainpool.runs.metrics import Metrics, Point
from trainpool.runs.text import duration_text

if TYPE_CHECKING:
    from trainpool.targets.events import Event

_LINE_EVERY_S, _REDRAW_S = 10.0, 0.1
# The rate is that of the last minute or so.
_SAMPLES, _SAMPLE_EVERY_S = 60, 1.0
_MOST_VALUES = 3
_SCREEN = threading.RLock()
_BARS: list[Any] = []


@contextlib.contextmanager
def above_bars() -> Iterator[None]:
    """Around anything else that is written to the terminal."""
    with _SCREEN:
        if not _BARS:
            yield
            return
        with _bar_class().external_write_mode(sys.stderr):
            yield
            sys.stdout.flush()


def show(text: str) -> None:
    """Write whole lines to standard error. A closed terminal or pipe must not end the training."""
    with contextlib.suppress(OSError, ValueError), above_bars():
        sys.stderr.write(text)
        sys.stderr.flush()


class Progress:
    """Of one execution. `write` is given the plain lines."""

    def __init__(
        self,
        label: str,
        warn: Callable[[str], None],
        write: Callable[[str], None],
        may_draw: bool = True,
    ) -> None:
        self._label, self._metrics, self._write = label, Metrics(warn), write
        self._samples: deque[Point] = deque(maxlen=_SAMPLES)
        self._values: dict[str, float] = {}
        self._last: Point | None = None
        self._written: Point | None = None
        self._is_live = may_draw and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._bar: Any = None
        self._drawn_at = 0.0

    def feed(self, event: Event) -> None:
        point = self._metrics.parse(event)
        if point is None:
            return
        # After a restart.
        if self._last and point.step < self._last.step:
            self._samples.clear()
        if not self._samples or point.time_s - self._samples[-1].time_s >= _SAMPLE_EVERY_S:
            self._samples.append(point)
        elif point.time_s == self._samples[-1].time_s:
            # Lines are timed in batches, and a batch's time is that of its last line.
            self._samples[-1] = point
        self._last, self._values = point, {**dict(list(self._values.items())[:50]), **point.values}
        if self._is_live:
            if time.monotonic() - self._drawn_at > _REDRAW_S:
                self.draw()
        elif not self._written or point.time_s - self._written.time_s >= _LINE_EVERY_S:
            self._write_line()

    def draw(self) -> None:
        if not (self._is_live and self._last) or self._last is self._written:
            return
        point, self._drawn_at = self._last, time.monotonic()
        with _SCREEN, contextlib.suppress(OSError, ValueError):
            if self._bar is None:
                self._bar = _new_bar()
                _BARS.append(self._bar)
            total, bar = point.total_steps, self._bar
            bar.bar_format = "{desc} |{bar:12}| {unit}" if total else "{desc} | {unit}"
            bar.total, bar.n = total, min(point.step, total or point.step)
            bar.desc, bar.unit = self._label, self._text(point)
            bar.refresh()

    def close(self) -> None:
        """The last state stays, as a plain line."""
        with _SCREEN, contextlib.suppress(OSError, ValueError):
            if self._bar is not None:
                _BARS[:] = [bar for bar in _BARS if bar is not self._bar]
                bar, self._bar = self._bar, None
                bar.close()
        if self._last is not self._written:
            self._write_line()

    def _write_line(self) -> None:
        assert self._last
        self._written = self._last
        self._write(f"{self._label} | {self._text(self._last)}\n")

    def _text(self, point: Point) -> str:
        total, first = point.total_steps, self._samples[0]
        parts = [f"step {point.step:.12g}" + (f"/{total:.12g}" if total else "")]
        names = sorted(self._values, key=lambda name: (name != "loss", "loss" not in name))
        values = [f"{_plain(name)} {_short(self._values[name])}" for name in names[:_MOST_VALUES]]
        parts += values[:1]
        if point.time_s > first.time_s and point.step > first.step:
            rate = (point.step - first.step) / (point.time_s - first.time_s)
            parts.append(f"{rate:,.1f} steps/s" if rate >= 1 else f"{1 / rate:,.1f} s/step")
            if total and total > point.step:
                parts.append(f"{duration_text((total - point.step) / rate)} left")
        return "  ".join(parts + values[1:])


def _short(value: float) -> str:
    return f"{value:,.0f}" if 9999 < abs(value) < 1e9 else f"{value:.4g}"


def _plain(name: str) -> str:
    return name[:40] if name.isprintable() else ascii(name[:40])


def _new_bar() -> Any:
    columns, rows = os.get_terminal_size(sys.stderr.fileno())
    size = {"ncols": (columns or 100) - 1, "nrows": rows or 24}
    return _bar_class()(file=sys.stderr, leave=False, bar_format=" ", **size)


@functools.cache
def _bar_class() -> Any:
    from tqdm import tqdm

    # With no thread of its own, and no semaphore for other processes.
    kind: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    kind.set_lock(_SCREEN)
    return kind
