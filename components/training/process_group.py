"""Join the other ranks, on the right device and backend."""

from __future__ import annotations

import contextlib
import gc
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_SAY_EVERY_S = 10.0
# Gloo can deadlock if a model's destructor is what frees a group, so none is ever freed that way.
_KEPT: list[Any] = []


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    local_rank: int
    device: torch.device
    # On the CPU, for small messages that must not wait for the GPU or time out with it.
    control: Any

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def warn(self, text: str) -> None:
        """`trainpool run` repeats such a line in its summary."""
        self.say(f"[trainpool] warning: {text}")

    def told(self, items: Iterable[T], text: str) -> Iterator[T]:
        """`hang_timeout` takes silence for a hang. `text` has a place for the count."""
        said_at = time.monotonic()
        for number, item in enumerate(items, 1):
            if time.monotonic() - said_at > _SAY_EVERY_S:
                said_at = time.monotonic()
                self.say(text.format(number))
            yield item

    def barrier(self) -> None:
        dist.barrier(self.control)

    def decided_by_first(self, decide: Callable[[], T]) -> T:
        box: list[Any] = [decide() if self.rank == 0 else None]
        dist.broadcast_object_list(box, src=0, group=self.control)
        answer: T = box[0]
        return answer

    def least(self, own: float) -> float:
        """Of the ranks' values. For True and False, whether all are true."""
        value = torch.tensor(own, dtype=torch.float64)
        dist.all_reduce(value, dist.ReduceOp.MIN, self.control)
        return value.item()

    def once_per_machine(self, fetch: Callable[[], T]) -> T:
        """Call `fetch` on each machine's first rank, and give the others its answer."""
        answers: list[Any] = [None] * self.size
        own = fetch() if self.local_rank == 0 else None
        dist.all_gather_object(answers, own, group=self.control)
        answer: T = answers[self.rank - self.local_rank]
        return answer


def cpu_group() -> Any:
    # Ranks wait on it while one of them downloads or uploads a model.
    _KEPT.append(dist.new_group(backend="gloo", timeout=timedelta(hours=12)))
    return _KEPT[-1]


@contextlib.contextmanager
def joined() -> Iterator[Group]:
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", local_rank), "nccl"
        torch.cuda.set_device(device)
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        dist.init_process_group(backend)
    else:
        # Under stock KFP there is no launcher: this is a group of one.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    _KEPT.append(dist.group.WORLD)
    group = Group(dist.get_rank(), dist.get_world_size(), local_rank, device, cpu_group())
    yield group
    group.barrier()
    gc.collect()
    dist.destroy_process_group()
