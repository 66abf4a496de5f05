"""Spread a model over the ranks with DDP or FSDP2, and gather it again."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.parallel import DistributedDataParallel

from .process_group import Group
from .recipe import BadInput


def spread(model: Any, strategy: str, group: Group, gathered_as: Any = None) -> Any:
    """With `gathered_as`, FSDP sends weights in that type, and sums gradients in float32."""
    # NCCL would give up on a rank that is still loading after ten minutes.
    group.barrier()
    if strategy == "ddp":
        model.to(group.device)
        wrap = DistributedDataParallel
        return wrap(model, gradient_as_bucket_view=True) if group.size > 1 else model
    try:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    except ImportError:
        raise BadInput(f"strategy: fsdp needs torch 2.6, not {torch.__version__}.") from None
    mesh = init_device_mesh(group.device.type, (group.size,))
    policy = MixedPrecisionPolicy(gathered_as, gathered_as and torch.float32, None, False)
    # One block's weights are gathered at a time; that is what saves the memory.
    for block in blocks(model):
        fully_shard(block, mesh=mesh, mp_policy=policy)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def blocks(module: Any) -> list[Any]:
    """The layers that a model repeats."""
    stack = isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
    found = []
    for child in module.children():
        is_layer = stack and not isinstance(child, (torch.nn.ModuleList, torch.nn.ModuleDict))
        found += [child] if is_layer and any(child.children()) else blocks(child)
    return found


def release(model: Any) -> None:
    """After a pass with no backward one, FSDP's outermost weights are still whole."""
    if hasattr(model, "reshard"):
        model.reshard()


def local(tensor: Any) -> Any:
    """This rank's shard."""
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def as_bytes(tensor: Any) -> Any:
    return tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()


def holding_gradients(model: Any, hold: bool) -> contextlib.AbstractContextManager[Any]:
    """While gradients accumulate, DDP need not exchange them. FSDP does, to keep them sharded."""
    return model.no_sync() if hold and hasattr(model, "no_sync") else contextlib.nullcontext()


def autocast_type(precision: str, device: torch.device) -> torch.dtype | None:
    if precision == "auto":
        native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if native else None
    return {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def full_state(model: Any, trained_only: bool = False) -> dict[str, torch.Tensor]:
    """Every rank must call this. Rank 0 gets an ordinary state dict on the CPU."""
    options = StateDictOptions(
        full_state_dict=True, cpu_offload=True, ignore_frozen_params=trained_only
    )
    state: dict[str, Any] = get_model_state_dict(model, options=options)
    if trained_only:
        # torch leaves buffers in, and a frozen weight's second name.
        trained = {name for name, each in model.named_parameters() if each.requires_grad}
        state = {name: value for name, value in state.items() if name in trained}
    # Copies, because safetensors refuses tied weights that share memory.
    return {name: value.clone().contiguous() for name, value in state.items()}
