"""Tell whether the user's functions give what they gave before, whatever they read it from."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from . import randomness
from .batches import as_it_is
from .parallel import as_bytes
from .process_group import Group

_PRIME, _PART = 2_147_483_647, 256


@dataclass(frozen=True)
class _Parts:
    """Each is spread over all the rows, and is read with the same random numbers every time."""

    data: Any

    def __getitem__(self, first: int) -> str:
        count, digest = len(self.data), hashlib.sha256()
        with randomness.undisturbed():
            randomness.seed(first)
            for number in range(first, min(first + _PART, count)):
                feed(digest, self.data[(number + 1) * _PRIME % count])
        return digest.hexdigest()[:16]


def of_some_rows(data: Any) -> dict[str, Any]:
    """Their number, and a digest unless they change with each reading."""
    found: dict[str, Any] = {"count": len(data)}
    if (digest := _Parts(data)[0]) == _Parts(data)[0]:
        found[str(min(len(data), _PART))] = digest
    return found


def of_rows(data: Any, workers: int, group: Group) -> dict[str, Any]:
    """The ranks share the reading, and the result does not depend on their number."""
    found = of_some_rows(data)
    if not group.least(len(found) > 1):
        return {"count": len(data)}
    own = range(_PART * (group.rank + 1), len(data), _PART * group.size)
    parts: Any = _Parts(data)
    loader = DataLoader(parts, None, sampler=own, num_workers=workers, collate_fn=as_it_is)
    read = group.told(loader, f"comparing the rows: part {{:,}} of {len(own):,}")
    total = torch.tensor(sum(int(digest, 16) for digest in read) % 2**48)
    dist.all_reduce(total, group=group.control)
    return {**found, "the rest": int(total) % 2**48}


def of_weights(model: Any) -> dict[str, Any]:
    """Rounded, since the last bits of random numbers differ between processors."""
    total = 0.0
    for parameter in model.parameters():
        if not (torch.nn.parameter.is_lazy(parameter) or parameter.is_meta or parameter.is_sparse):
            flat = parameter.detach().flatten()
            some = flat[:: len(flat) // 4096 + 1].to("cpu", torch.float64)
            total += float(some @ torch.arange(len(some), dtype=torch.float64).cos())
    return {"sum": f"{total:.4g}"}


def feed(digest: Any, value: Any, depth: int = 0) -> None:
    if torch.is_tensor(value):
        digest.update(as_bytes(value))
    elif isinstance(value, numpy.ndarray) and value.dtype == object:
        feed(digest, value.tolist(), depth + 1)
    elif hasattr(value, "tobytes"):
        digest.update(value.tobytes())
    elif isinstance(value, (str, bytes, int, float)):
        digest.update(f"{value!r},".encode())
    elif depth < 6:
        if not isinstance(value, (Mapping, list, tuple)):
            value = getattr(value, "__dict__", ())
        for part in value.values() if isinstance(value, Mapping) else value:
            feed(digest, part, depth + 1)
