"""A small transformer, as a hand-written DDP loop and as a pipeline of the general component."""

import time
from typing import Any

import torch
from torch import nn

STEPS, WARM_UP, BATCH = 110, 10, 32
CALLS: list[float] = []


def network() -> nn.Module:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.Sequential(
        nn.Embedding(256, 128), nn.TransformerEncoder(layer, 2), nn.Linear(128, 256)
    )


def rows(path: str) -> torch.Tensor:
    return torch.randint(256, (BATCH * STEPS, 33))


def loss(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    CALLS.append(time.perf_counter())
    if len(CALLS) == STEPS:
        print(f"rate: {BATCH * (STEPS - 1 - WARM_UP) / (CALLS[-1] - CALLS[WARM_UP])}")
    return nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def by_hand() -> None:
    from torch.utils.data import DataLoader, DistributedSampler

    data, model = rows(""), nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for batch in DataLoader(data, BATCH // 2, sampler=DistributedSampler(data)):
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    group = torch.distributed.group.WORLD
    by_hand()
    torch.distributed.destroy_process_group()
else:
    from kfp import dsl

    from trainpool.components import training_component

    train: Any = training_component(model=network, dataset=rows, loss=loss)

    @dsl.pipeline
    def pipeline() -> None:
        train(dataset=dsl.importer("unused", dsl.Dataset).output, global_batch_size=BATCH)
