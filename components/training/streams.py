"""Rows that can only be iterated. Every rank reads them all, and keeps its share of each step."""

from __future__ import annotations

import hashlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset

from . import randomness, samples
from .batches import Pieces, Rows, moved
from .process_group import Group
from .recipe import BadInput, Recipe


def is_stream(data: Any) -> bool:
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return isinstance(data, Iterable) and (isinstance(data, IterableDataset) or not indexed)


class Stream:
    def __init__(
        self, name: str, opened: Callable[[], Any], collate: Any, recipe: Recipe, group: Group
    ) -> None:
        self._name, self._opened, self._collate = name, opened, collate
        self._recipe, self._group = recipe, group
        # How many batches to evaluate on. The training rows may have no end.
        self._most: int | None = None
        self.sample = samples.of_some_rows(next(self._batches(0)))
        # How many batches have been trained on, and on rank 0 their digest.
        self._step, self._digest = 0, hashlib.sha256()
        if not group.least(group.decided_by_first(lambda: self.sample) == self.sample):
            raise BadInput(
                f"{name}: the ranks read different rows. Give each the whole stream, with a fixed "
                "seed if it is shuffled: trainpool divides it among them."
            )

    def steps(self, recipe: Recipe) -> int:
        def count() -> int:
            return sum(1 for _ in self._told(self._batches(0), "counting (max_steps skips this)"))

        self._most = (
            self._most or recipe.max_steps or recipe.epochs * self._group.decided_by_first(count)
        )
        return self._most

    def training(self, recipe: Recipe, group: Group, start: int, stop: int) -> Pieces:
        batches = self._noted()
        for _ in self._told(itertools.islice(batches, start), "skipping what was trained on"):
            pass
        group.barrier()
        return self._pieces(itertools.islice(batches, stop - start), start)

    def evaluation(self, recipe: Recipe, group: Group) -> Pieces:
        batches = itertools.islice(self._batches(0), self._most)
        return self._pieces(self._told(batches, "evaluating"), 0)

    def digest(self, step: int) -> str:
        """Of all the rows up to that step. For a checkpoint of an earlier run, they are read."""
        if step != self._step:
            for _ in self._told(itertools.islice(self._noted(), step), "comparing the rows"):
                pass
        return self._digest.hexdigest()[:16]

    def _noted(self) -> Iterator[list[Any]]:
        self._digest = hashlib.sha256()
        batches = itertools.chain.from_iterable(map(self._batches, itertools.count()))
        for self._step, batch in enumerate(batches, 1):
            if self._group.rank == 0:
                samples.feed(self._digest, batch)
            yield batch

    def _pieces(self, batches: Iterator[list[Any]], start: int) -> Pieces:
        for step, batch in enumerate(batches, start):
            rows = Rows(batch, self._collate)
            for piece in rows.divide(list(range(len(batch))), step, self._recipe, self._group):
                yield piece, moved(rows[piece], self._group.device)

    def _batches(self, epoch: int) -> Iterator[list[Any]]:
        """With random numbers of their own, so that a shuffle is the same on every rank."""
        seed, size = (self._recipe.seed + epoch) % 2**32, self._recipe.global_batch_size
        own = (
            random.Random(seed).getstate(),
            numpy.random.RandomState(seed).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
        )
        rows = self._rows(epoch)
        for number in itertools.count():
            others = randomness.swap(own)
            batch = list(itertools.islice(rows, size))
            own = randomness.swap(others)
            if not batch and not number:
                raise BadInput(f"{self._name}: your function must give new rows at each call.")
            if not batch:
                return
            yield batch

    def _rows(self, epoch: int) -> Iterator[Any]:
        data = self._opened()
        if hasattr(data, "set_epoch"):
            data.set_epoch(epoch)
        yield from data

    def _told(self, batches: Iterator[Any], doing: str) -> Iterator[Any]:
        return self._group.told(batches, f"{self._name}: {doing}: {{:,}} batches")
