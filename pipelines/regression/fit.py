"""Fit a linear model with DDP: torchrun --nproc-per-node 2 fit.py --data rows.json --out model"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def fit(options: argparse.Namespace) -> None:
    rows = torch.tensor(json.loads(options.data.read_text()))
    own = rows[dist.get_rank() :: dist.get_world_size()]
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(rows.shape[1] - 1, 1))
    optimizer = torch.optim.SGD(model.parameters(), options.lr)
    for _ in range(options.steps):
        optimizer.zero_grad()
        # DDP averages over ranks, so this is the gradient of the mean over all rows.
        error = (model(own[:, :-1]) - own[:, -1:]).square().sum() / len(rows)
        (error * dist.get_world_size()).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        loss = (model.module(rows[:, :-1]) - rows[:, -1:]).square().mean().item()
        options.out.mkdir(exist_ok=True)
        torch.save(model.module.state_dict(), options.out / "weights.pt")
        (options.out / "metrics.json").write_text(json.dumps({"loss": loss}))
        print(f"loss {loss:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=0.1)
    dist.init_process_group("gloo")
    # Gloo can deadlock if the model's destructor is what frees the group.
    group = dist.group.WORLD
    fit(parser.parse_args())
    dist.destroy_process_group()
