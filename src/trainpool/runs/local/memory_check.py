"""Refuse a group whose processes alone would not fit in this machine's memory."""

import contextlib
import os
from pathlib import Path

from trainpool.errors import InputError

# The resident size of a Python that has imported torch, and of one that has not.
_TORCH_MB, _PYTHON_MB = 300, 20


def check_memory(place: str, replicas: int, ranks: int, launcher: str, remedy: str) -> None:
    each_mb = _TORCH_MB if launcher == "torchrun" else _PYTHON_MB
    # Each replica also has the runtime and its launcher.
    needed_mb = (ranks + replicas) * each_mb + replicas * _PYTHON_MB
    if needed_mb > (available_mb := _memory_mb()):
        raise InputError(
            f"{place}: {ranks} ranks need about {needed_mb / 1024:.1f} GiB before any training, "
            f"and this machine has {available_mb / 1024:.1f}. Shrink the run: {remedy}"
        )


def _memory_mb() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits) >> 20
