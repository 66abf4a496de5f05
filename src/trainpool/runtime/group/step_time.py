"""Divide a step's time, from what `ranks/sampler.py` saw on all ranks at the same ticks."""

from __future__ import annotations

from collections import Counter
from typing import Any

_LEAST_TICKS = 15
_PARTS = {"c": "computing", "o": "computing", "d": "reading", "p": "prefetching"}


class StepTime:
    """For one attempt."""

    def __init__(self, world_size: int) -> None:
        self._latest = [(0, "")] * world_size
        self._tick = 0
        # No further tick is whole until these report, so most reports need no look at all ranks.
        self._behind = set(range(world_size))
        # Ranks leave a collective one by one. For so many ticks, each may still be in the last.
        self._tails = [0] * world_size
        self._facts: dict[str, Any] = {}
        # By part, and by rank for its collectives. A tick counts once a step has ended after it.
        self._counted: Counter[str | int] = Counter()
        self._since_step: Counter[str | int] | None = None

    def on_samples(self, samples: dict[str, Any]) -> None:
        for rank, (_, tick, states, facts) in samples.items():
            self._latest[int(rank)] = tick, states
            if tick > self._tick:
                self._behind.discard(int(rank))
            if rank == "0":
                self._facts = facts
        if self._behind:
            return
        first = max(self._tick, *(tick - len(states) for tick, states in self._latest))
        if (last := min(tick for tick, _ in self._latest)) > first:
            self._tick = last
            self._behind = {rank for rank, (tick, _) in enumerate(self._latest) if tick == last}
            rows = (states[first - tick :][: last - first] for tick, states in self._latest)
            for tick, column in enumerate(zip(*rows), first + 1):
                self._on_tick(tick, "".join(column))

    def _on_tick(self, tick: int, states: str) -> None:
        if states[0].isupper():
            self._counted.update(self._since_step)
            self._since_step = Counter()
        self._tails = [left if state in "bn " else 0 for left, state in zip(self._tails, states)]
        counts, states = self._since_step, states.lower()
        if counts is None or " " in states:
            return
        counts["ticks"] += 1
        counts["nccl"] += "n" in states
        are_blocked = not states.strip("bn")
        if tick % 4 == 0:
            counts["looked"] += 1
            counts["overlapped"] += not are_blocked and not states.strip("bno")
        for rank, state in enumerate(states):
            counts[rank] += state in "bn"
            is_moving = are_blocked or self._tails[rank]
            self._tails[rank] = max(self._tails[rank] + (1 if are_blocked else -1), 0)
            counts[_PARTS.get(state, "communicating" if is_moving else "waiting")] += 1

    def summary(self, attempt_s: float) -> dict[str, Any] | None:
        """The fields of `results.Step`."""
        facts, counts, ranks = dict(self._facts), Counter(self._counted), len(self._latest)
        is_timed = facts.pop("is_timed", None)
        if "count" not in facts:
            return None
        facts["seconds"] = facts.pop("span_s") / (facts["count"] - 1)
        facts["outside_s"] = max(attempt_s - facts["seconds"] * facts["count"], 0)
        if counts["nccl"]:
            # NCCL's states come late, so only each rank's total can be compared.
            least = ranks * min(counts[rank] for rank in range(ranks))
            counts["waiting"] += counts["communicating"] - least
            counts["communicating"] = least
        counts["data"] = counts["reading"] + counts["prefetching"]
        if (ticks := counts["ticks"]) >= _LEAST_TICKS:
            # On a GPU, collectives that NCCL does not time would pass for computing.
            rest = () if is_timed is False else ("computing", "communicating", "waiting")
            for part in ("data", "prefetching", *rest):
                facts[part] = counts[part] / ticks / ranks
            overlapped = counts["overlapped"] / max(counts["looked"], 1)
            facts["overlapped"] = None if counts["nccl"] or not rest else overlapped
        return facts
