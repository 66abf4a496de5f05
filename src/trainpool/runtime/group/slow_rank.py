"""Name the rank that holds the others up: it is the one that waits least in collectives."""

from __future__ import annotations

from collections import Counter, deque

from ..system.logs import warn

# Ranks report each second, so this is two reports.
_WINDOW_S = 1.5
_LEAST_WINDOWS, _MOST_WINDOWS = 8, 30
# As a share of the time, and in standard errors.
_LEAST_GAP, _LEAST_Z = 0.1, 4.5
# What sampling alone gives a window's gap. A few windows may show less by chance.
_LEAST_VARIANCE = 0.004


class SlowRank:
    def __init__(self) -> None:
        self._named: Counter[int] = Counter()
        self._warned: set[int] = set()
        self._judged = 0
        self.on_start([])

    def on_start(self, nprocs: list[int]) -> None:
        self._replicas = [index for index, nproc in enumerate(nprocs) for _ in range(nproc)]
        self._opened = [[0.0] * 3] * len(self._replicas)
        # The latest totals of the ranks that have enough for the window to close.
        self._latest: dict[int, list[float]] = {}
        self._windows: deque[list[float]] = deque(maxlen=_MOST_WINDOWS)

    def on_waits(self, waits: dict[str, list[float]]) -> None:
        """By rank: the seconds watched, the seconds in collectives, and how many have completed."""
        for rank, new in waits.items():
            old = self._opened[int(rank)]
            # A window needs a finished collective, so that one long stall does not fill many.
            if new[0] - old[0] > _WINDOW_S and new[2] != old[2]:
                self._latest[int(rank)] = new
        if len(self._latest) == len(self._opened):
            pairs = [(old, self._latest.pop(rank)) for rank, old in enumerate(self._opened)]
            self._opened = [new for _, new in pairs]
            self._windows.append([(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairs])
            if len(self._windows) >= _LEAST_WINDOWS:
                self._judge()

    @property
    def slowest(self) -> int | None:
        often = (rank for rank, count in self._named.most_common(1) if 4 * count >= self._judged)
        return next(often, None)

    def _judge(self) -> None:
        self._judged += 1
        # For a rank in the lower half, this is the upper median of the others.
        usual = [sorted(shares)[(len(shares) + 1) // 2] for shares in self._windows]
        for rank, replica in enumerate(self._replicas):
            gaps = sorted(others - shares[rank] for others, shares in zip(usual, self._windows))
            # Without the two largest, a checkpoint or an evaluation on one rank does not count.
            del gaps[-2:]
            mean = sum(gaps) / len(gaps)
            variance = max(sum((gap - mean) ** 2 for gap in gaps) / len(gaps), _LEAST_VARIANCE)
            if mean >= max(_LEAST_GAP, _LEAST_Z * (variance / (len(gaps) - 1)) ** 0.5):
                # A slow machine makes all of its ranks slow.
                if replica not in self._warned:
                    self._warned.add(replica)
                    warn(
                        f"rank {rank} (replica {replica}) holds the others up: they spend "
                        f"{mean:.0%} more of the time waiting in collectives than it does. Check "
                        "its machine, its share of the data, and work that only it does."
                    )
                self._named[rank] += 1
