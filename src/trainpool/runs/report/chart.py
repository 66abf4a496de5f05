"""Lay out one metric's curves as the coordinates of an SVG."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainpool.runs.report.curves import Curve, Sample
from trainpool.runs.text import number

# The plot inside the template's viewBox.
LEFT, RIGHT, TOP, BOTTOM = 64, 524, 22, 232
_FEW_POINTS = 30
_MOST_MARKS = 20
_LOG_RATIO = 50


@dataclass(frozen=True)
class Series:
    """One execution, in every chart of its task."""

    number: int
    label: str
    colour: str
    # It failed, and the task was tried again.
    replaced: bool


@dataclass(frozen=True)
class Line:
    series: Series
    last: Sample
    path: str
    # The steps that were done again later.
    redone: str
    dots: str
    crosses: str
    # Where the steps began again.
    marks: str


@dataclass(frozen=True)
class Chart:
    metric: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_log: bool
    lowest: float | None
    highest: float | None
    not_finite: int


class _Axis:
    def __init__(
        self, values: Sequence[float], ends: tuple[int, int], is_log: bool = False
    ) -> None:
        self._ends, self._is_log = ends, is_log
        self._least, self._most = min(values, default=0), max(values, default=0)
        self._low, self._high = self._scaled(self._least), self._scaled(self._most)
        self._is_flat = self._high - self._low <= max(abs(self._high) * 1e-12, 1e-300)

    def _scaled(self, value: float) -> float:
        # A quarter, so that no difference of two floats overflows.
        return math.log10(value) if self._is_log else value / 4

    def place(self, value: float) -> float:
        share = (
            0.5 if self._is_flat else (self._scaled(value) - self._low) / (self._high - self._low)
        )
        return round(self._ends[0] + share * (self._ends[1] - self._ends[0]), 1)

    def ticks(self, least_gap: float = 0) -> list[tuple[float, str]]:
        if self._is_flat:
            return [(self.place(self._least), number(self._least))]
        if self._is_log:
            powers = range(math.ceil(self._low), math.floor(self._high) + 1)
            values = [10.0**power for power in powers[:: len(powers) // 7 + 1]]
        else:
            gap = max(_round_gap((self._high - self._low) * 0.7), least_gap)
            counts = range(math.ceil(self._least / gap), math.floor(self._most / gap) + 1)
            values = [count * gap for count in counts]
        values = values if len(values) > 1 else [self._least, self._most]
        digits = next((d for d in range(6, 17) if _are_distinct(values, d)), 17)
        return [(self.place(value), number(value, digits)) for value in values]


def _are_distinct(values: Sequence[float], digits: int) -> bool:
    return len({number(value, digits) for value in values}) == len(values)


def _round_gap(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next((power * factor for factor in (1, 2, 5) if power * factor >= least), power * 10)


def chart(metric: str, curves: Sequence[tuple[Series, Curve]]) -> Chart:
    kept = [curve.samples() for _, curve in curves]
    steps = [sample.step for samples in kept for sample in samples]
    values = [s.value for samples in kept for s in samples if math.isfinite(s.value)]
    lowest, highest = min(values, default=None), max(values, default=None)
    # One spike, or a loss that falls steeply, would flatten all the rest.
    is_log = (
        bool(values) and min(values) > 0 and max(values) > _LOG_RATIO * statistics.median(values)
    )
    origin = [0.0] if min(steps) < max(steps) / 10 else []
    x, y = _Axis([*origin, *steps], (LEFT, RIGHT)), _Axis(values, (BOTTOM, TOP), is_log)
    lines = [_line(series, own, x, y) for (series, _), own in zip(curves, kept, strict=True)]
    x_ticks = x.ticks(least_gap=1 if all(step == int(step) for step in steps) else 0)
    not_finite = sum(curve.not_finite for _, curve in curves)
    y_ticks = y.ticks() if values else []
    return Chart(metric, lines, x_ticks, y_ticks, is_log, lowest, highest, not_finite)


def _line(series: Series, samples: list[Sample], x: _Axis, y: _Axis) -> Line:
    path: list[str] = []
    redone: list[str] = []
    dots: list[str] = []
    for piece, is_redone in _pieces(samples):
        points = [f"{x.place(sample.step):g} {y.place(sample.value):g}" for sample in piece]
        points = [point for point, _ in itertools.groupby(points)]
        (redone if is_redone else path).append("M" + " ".join(points))
        if len(points) == 1 or (len(samples) <= _FEW_POINTS and not is_redone):
            dots += [f"M{point}h0" for point in points]
    odd = {
        (round(x.place(sample.step) / 4) * 4, BOTTOM if sample.value < 0 else TOP - 12)
        for sample in samples
        if not math.isfinite(sample.value)
    }
    crosses = "".join(f"M{left - 3} {top - 3}l6 6m0-6l-6 6" for left, top in sorted(odd))
    again = {x.place(new.step) for old, new in itertools.pairwise(samples) if new.lap > old.lap}
    marks = "".join(f"M{left:g} {TOP}V{BOTTOM + 8}" for left in sorted(again)[:_MOST_MARKS])
    return Line(series, samples[-1], "".join(path), "".join(redone), "".join(dots), crosses, marks)


def _pieces(samples: list[Sample]) -> Iterator[tuple[list[Sample], bool]]:
    """Unbroken stretches of finite values, and whether a later lap began before each."""
    laps = [list(lap) for _, lap in itertools.groupby(samples, lambda sample: sample.lap)]
    again_from = math.inf
    for lap in reversed(laps):
        for is_finite, run in itertools.groupby(lap, lambda sample: math.isfinite(sample.value)):
            stretch = list(run) if is_finite else []
            standing = [sample for sample in stretch if sample.step < again_from]
            if standing:
                yield standing, False
            if len(standing) < len(stretch):
                yield stretch[max(len(standing) - 1, 0) :], True
        again_from = min(again_from, lap[0].step)
