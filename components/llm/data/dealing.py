"""Deal rows of tokens to ranks and to passes, so that no rank waits long for another."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import Any


def dealt(
    lengths: Any, tokens: int, joined: bool, most_rows: int, batch: Sequence[int], ranks: int
) -> list[list[list[int]]]:
    """The passes of each rank. A pass has at most `tokens`, padding included. No row is longer."""
    rows = sorted(zip(lengths[batch].tolist(), batch), reverse=True)
    cut, most = _joined if joined else _padded, most_rows or len(rows)
    shares = (cut(own, tokens, most) if own else [] for own in _evenly(rows, ranks, len(rows)))
    return [[[number for _, number in one] for one in passes] for passes in shares]


def _joined(rows: list[Any], tokens: int, most: int) -> list[Any]:
    count = max(math.ceil(_total(rows) / tokens), math.ceil(len(rows) / most))
    while max(map(_total, passes := _evenly(rows, count, most))) > tokens:
        count += 1
    return passes


def _padded(rows: list[Any], tokens: int, most: int) -> list[Any]:
    passes = [rows[:1]]
    for row in rows[1:]:
        count, width = len(passes[-1]), passes[-1][0][0]
        is_full = (count + 1) * width > tokens or count == most
        # A pass of its own costs less than so much padding.
        if is_full or (row[0] < width * 0.7 and count * width > tokens / 4):
            passes.append([])
        passes[-1].append(row)
    return passes


def _total(rows: list[Any]) -> int:
    return sum(length for length, _ in rows)


def _evenly(rows: list[Any], count: int, most: int) -> list[list[Any]]:
    """The longest come first, and each goes where there are the fewest tokens."""
    parts: list[list[Any]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for row in rows:
        load, number = heapq.heappop(loads)
        parts[number].append(row)
        if len(parts[number]) < most:
            heapq.heappush(loads, (load + row[0], number))
    return parts
