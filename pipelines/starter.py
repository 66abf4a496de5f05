"""A pipeline with one training step. Edit `train`; the config says how many machines run it."""

from kfp import dsl
from kfp.dsl import Metrics, Model, Output


@dsl.component(
    base_image="pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime", packages_to_install=["torch>=2.4"]
)
def train(
    steps: int, learning_rate: float, model: Output[Model], metrics: Output[Metrics]
) -> float:
    """Every rank runs this function. Only rank 0's return value and metrics count."""
    import os

    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, world_size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD

    # Your data. Each rank takes its own share of the rows.
    torch.manual_seed(0)
    inputs = torch.randn(240, 4).to(device)
    targets = inputs.sum(dim=1, keepdim=True).sin()
    own = slice(rank, None, world_size)

    # Your model.
    network = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    parallel = DistributedDataParallel(network.to(device))
    optimizer = torch.optim.Adam(parallel.parameters(), learning_rate)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(parallel(inputs[own]), targets[own]).backward()
        optimizer.step()

    loss = torch.nn.functional.mse_loss(network(inputs), targets).item()
    metrics.log_metric("loss", loss)
    if rank == 0:
        print(f"loss {loss:.4f} at world size {world_size}")
        torch.save(network.state_dict(), model.path)

    # The model goes while the group is still held: the other way round, gloo can deadlock.
    del parallel
    dist.destroy_process_group(group)
    return loss


@dsl.pipeline
def training(steps: int = 200, learning_rate: float = 0.01) -> float:
    task = train(steps=steps, learning_rate=learning_rate)
    # Where the task is not selected, the image refuses KFP's pip install without this.
    task.set_env_variable("PIP_BREAK_SYSTEM_PACKAGES", "1")
    loss: float = task.outputs["Output"]
    return loss
