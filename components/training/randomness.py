"""The generators of Python, numpy and torch, which users' code draws from."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch


def seed(*parts: int) -> None:
    """From where the training is, so that a resumed one draws the same with no state to save."""
    # numpy and torch would make the same numbers from one seed.
    first, second, third = (hash((*parts, number)) % 2**32 for number in range(3))
    random.seed(first)
    numpy.random.seed(second)
    torch.default_generator.manual_seed(third)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(third)


def swap(new: Any) -> Any:
    """Returns the generators' state, and sets the new one."""
    old = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    if new:
        random.setstate(new[0])
        numpy.random.set_state(new[1])
        torch.set_rng_state(new[2])
    return old


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    before = swap(None)
    yield
    swap(before)
