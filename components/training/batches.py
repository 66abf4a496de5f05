"""Divide global batches among ranks, so that a step means the same at any world size."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from . import randomness
from .process_group import Group
from .recipe import Recipe


@dataclass(frozen=True)
class Piece:
    """One forward pass of one rank."""

    indices: list[int]
    weight: int
    # The weight of the whole global batch.
    total: int
    last: bool
    # Of its random numbers, which differ from those of every other pass and rank.
    seed: int


Pieces = Iterator[tuple[Piece, Any]]


@dataclass(frozen=True)
class Rows:
    data: Any
    collate: Callable[..., Any] | None = None
    # How much each row counts in a mean, such as its number of tokens. Default: 1.
    weights: Any = None
    # Given a batch and the number of ranks, the rows of each pass of each rank. Default: by count.
    deal: Callable[..., Any] | None = None

    def steps(self, recipe: Recipe) -> int:
        return recipe.steps(len(self.data))

    def training(self, recipe: Recipe, group: Group, start: int, stop: int) -> Pieces:
        return self._load(shuffled(len(self.data), recipe, start, stop), start, recipe, group)

    def evaluation(self, recipe: Recipe, group: Group) -> Pieces:
        size, count = recipe.global_batch_size, len(self.data)
        batches = (list(range(first, min(first + size, count))) for first in range(0, count, size))
        return self._load(batches, 0, recipe, group)

    def divide(self, batch: list[int], step: int, recipe: Recipe, group: Group) -> Iterator[Piece]:
        if self.deal:
            shares = self.deal(batch, group.size)
            own, count, spare = shares[group.rank], max(map(len, shares)), shares[0][-1][-1:]
        else:
            rows, most = batch[group.rank :: group.size], math.ceil(len(batch) / group.size)
            size, spare = recipe.micro_batch_size or most, batch[:2]
            own = [rows[first : first + size] for first in range(0, most, size)]
            count = len(own)
        total = self._weigh(batch)
        for number, part in itertools.zip_longest(range(count), own):
            seed = hash((recipe.seed, step, group.rank, number))
            # A rank with no rows left must still join the collectives, with rows that count nil.
            yield Piece(part or spare, self._weigh(part or []), total, number + 1 == count, seed)

    def __getitem__(self, piece: Piece) -> Any:
        """Its batch, with the same noise in whichever process it is read."""
        randomness.seed(piece.seed, 0)
        many = getattr(self.data, "__getitems__", None)
        rows = many(piece.indices) if many else [self.data[index] for index in piece.indices]
        return (self.collate or default_collate)(rows)

    def _weigh(self, indices: list[int]) -> int:
        return len(indices) if self.weights is None else int(self.weights[indices].sum())

    def _load(self, batches: Iterable[Any], start: int, recipe: Recipe, group: Group) -> Pieces:
        steps = (self.divide(rows, step, recipe, group) for step, rows in enumerate(batches, start))
        pieces, for_loader = itertools.tee(itertools.chain.from_iterable(steps))
        loader: Any = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            sampler=for_loader,
            collate_fn=as_it_is,
            num_workers=recipe.loader_workers,
            worker_init_fn=_outlast_sigterm,
            pin_memory=group.device.type == "cuda",
            # Datasets may seed generators of their own from the seed that this gives a worker.
            generator=torch.Generator().manual_seed(recipe.seed + group.rank),
        )
        return ((piece, moved(batch, group.device)) for piece, batch in zip(pieces, loader))


def shuffled(count: int, recipe: Recipe, start: int, stop: int) -> Iterator[list[int]]:
    """The global batch of each step, from the seed and the step alone."""
    size, order, current = recipe.global_batch_size, [], -1
    for step in range(start, stop):
        epoch, number = divmod(step, math.ceil(count / size))
        if epoch != current:
            generator = torch.Generator().manual_seed(recipe.seed * 1_000_003 + epoch)
            order, current = torch.randperm(count, generator=generator).tolist(), epoch
        yield order[number * size : (number + 1) * size]


def as_it_is(batch: Any) -> Any:
    return batch


def _outlast_sigterm(_worker: int) -> None:
    """A preemption signals the whole group, and a dead worker would fail the rank as it saves."""
    os.setpgid(0, 0)


def moved(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if hasattr(batch, "to"):
        return batch.to(device, non_blocking=True) if torch.is_tensor(batch) else batch.to(device)
    if isinstance(batch, Mapping):
        return {key: moved(value, device) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)):
        items = [moved(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
