"""Keep the shape of a curve of any length in bounded memory."""

import math
from typing import NamedTuple

_MOST_BUCKETS = 400
_MOST_ENDS = 200


class Sample(NamedTuple):
    # Its place in the log.
    order: int
    step: float
    value: float
    # How often the steps had gone back before it, as they do after a restart.
    lap: int


class Curve:
    """Each bucket of consecutive samples keeps its lowest, its highest and one that is not finite.

    When there are too many, the buckets become twice as wide.
    """

    def __init__(self) -> None:
        self.count = 0
        self.not_finite = 0
        self.last = Sample(-1, -math.inf, math.nan, 0)
        self._width = 1
        self._buckets: list[list[Sample | None]] = []
        # The first sample, and those on both sides of each place where the steps went back.
        self._ends: list[Sample] = []

    def add(self, step: float, value: float) -> None:
        went_back = step < self.last.step
        sample = Sample(self.count, step, value, self.last.lap + went_back)
        if not self.count:
            self._ends.append(sample)
        elif went_back and len(self._ends) < _MOST_ENDS:
            self._ends += [self.last, sample]
        if self.count % self._width == 0:
            if len(self._buckets) == _MOST_BUCKETS:
                self._widen()
            self._buckets.append([None, None, None])
        _keep(self._buckets[-1], sample)
        self.last = sample
        self.count += 1
        self.not_finite += not math.isfinite(value)

    def _widen(self) -> None:
        for first, second in zip(self._buckets[::2], self._buckets[1::2], strict=True):
            for sample in filter(None, second):
                _keep(first, sample)
        self._buckets, self._width = self._buckets[::2], 2 * self._width

    def samples(self) -> list[Sample]:
        """Those that were kept, in the order of the log."""
        kept = [*self._ends, *(s for bucket in self._buckets for s in bucket if s), self.last]
        return sorted({sample.order: sample for sample in kept}.values())


def _keep(bucket: list[Sample | None], sample: Sample) -> None:
    low, high, odd = bucket
    if not math.isfinite(sample.value):
        bucket[2] = odd or sample
        return
    if low is None or sample.value < low.value:
        bucket[0] = sample
    if high is None or sample.value > high.value:
        bucket[1] = sample
