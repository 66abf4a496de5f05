"""Rows of tokens in files, which the ranks of a machine map into memory and so share."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...training.recipe import BadInput

IGNORED = -100


class Batch(NamedTuple):
    """Tokenised rows, end to end. A token that is not learned is kept as `~id`."""

    tokens: Any
    # For each row: its tokens before and after the cut, and those with a loss.
    counts: Any
    notes: Any
    # To be saved with the tokenizer, if chats were rendered with another than its own.
    chat_template: str | None = None
    # For a classifier, each row's place and label.
    labels: Any = ()
    # The special tokens that end the last answers.
    ends: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Limit:
    """The most tokens in a row, and whether a longer one is cut. Otherwise it is refused."""

    tokens: int
    cuts: bool

    def within(self, text: str) -> str:
        """Tokenising takes some 200 bytes for a character, so a giant text must not get there."""
        most = min(32 * self.tokens + 100_000, 4_000_000)
        if len(text) > most and not (self.cuts and 8 * self.tokens < most):
            raise BadInput(self._too_long(f"{len(text):,} characters"))
        return text[:most]

    def check(self, count: int, place: str) -> None:
        if count > self.tokens and not self.cuts:
            raise BadInput(f"{place}: " + self._too_long(f"{count:,} tokens"))

    def _too_long(self, size: str) -> str:
        return (
            f"it has {size}, and the model takes {self.tokens:,} tokens. Shorten or remove the "
            "row, or set max_length to have long rows cut."
        )


class Tokens(NamedTuple):
    ids: Any
    labels: Any


@dataclass(frozen=True)
class Stored:
    """Some of the rows in a file of tokens, in an order. It is small enough to send to a rank."""

    tokens_path: str
    index_path: str
    # The SHA-256 of the rows' lengths, tokens and masks, in order.
    digest: str

    @classmethod
    def write(cls, tokens_path: str, name: str, index: Any, tick: Callable[[], None]) -> Stored:
        """`index` has each row's start, length and number of learned tokens."""
        digest, path = hashlib.sha256(), f"{tokens_path}-{name}.npy"
        np.save(path, index)
        with open(tokens_path, "rb") as file:
            for first in range(0, len(index), 4096):
                tick()
                for start, length, _ in index[first : first + 4096].tolist():
                    digest.update(length.to_bytes(8, "little"))
                    digest.update(os.pread(file.fileno(), 4 * length, 4 * start))
        return cls(tokens_path, path, digest.hexdigest())

    @functools.cached_property
    def _tokens(self) -> Any:
        return np.memmap(self.tokens_path, np.int32, "r")

    @functools.cached_property
    def _index(self) -> Any:
        return np.load(self.index_path, "r").view(np.ndarray)

    @property
    def lengths(self) -> Any:
        return self._index[:, 1]

    @property
    def weights(self) -> Any:
        return self._index[:, 2]

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, number: int) -> Tokens:
        start, length, _ = self._index[number]
        row = np.array(self._tokens[start : start + length], np.int64)
        return Tokens(np.where(row < 0, ~row, row), np.where(row < 0, IGNORED, row))


def padded(rows: Sequence[Any], filler: int = 0) -> dict[str, Any]:
    """A model's inputs for these rows of token ids."""
    import torch

    mask = np.arange(max(map(len, rows))) < np.array([[len(row)] for row in rows])
    ids = np.full(mask.shape, filler, np.int64)
    ids[mask] = np.concatenate(rows)
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask).long()}
