"""The checksums of a checkpoint's files. The ranks share the reading."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist


class Damaged(Exception):
    """As against an OSError, after which the files may be sound."""


def of_files(folder: Path, own: Iterable[str], peers: Any) -> dict[str, list[int]]:
    """The size and CRC-32 of each rank's `own` files. If one cannot read, all raise its error."""
    try:
        found: Any = {name: _of_file(folder / name) for name in own}
    except OSError as error:
        found = error
    parts: list[Any] = [None] * dist.get_world_size(peers)
    dist.all_gather_object(parts, found, group=peers)
    for part in parts:
        if isinstance(part, OSError):
            raise part
    return {name: sums for part in parts for name, sums in part.items()}


def verify(folder: Path, expected: Mapping[str, list[int]], peers: Any) -> None:
    own = sorted(expected)[dist.get_rank(peers) :: dist.get_world_size(peers)]
    for name, (size, checksum) in of_files(folder, own, peers).items():
        if size < expected[name][0]:
            raise Damaged(f"a file is cut short ({name})")
        if [size, checksum] != expected[name]:
            raise Damaged(f"a file is damaged ({name} does not have its checksum)")


def _of_file(path: Path) -> list[int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return [size, checksum]
