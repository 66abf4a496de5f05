"""Compile a model's blocks for the training, where that repays its time."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ...training.parallel import blocks
from ...training.process_group import Group

# Parameters times tokens, on one rank. An H100 takes ten minutes over that, of which compiling
# saves about four, and it has taken up to four itself.
_WORTH_IT = 2.5e16


def compiled(objective: Any, wanted: str, tokens: float, group: Group) -> contextlib.ExitStack:
    """Returns what undoes it."""
    model, undo = objective.model, contextlib.ExitStack()
    work = tokens / group.size * sum(each.numel() for each in model.parameters())
    is_worth = group.device.type == "cuda" and work > _WORTH_IT
    if wanted == "off" or (wanted == "auto" and not is_worth) or not blocks(model):
        return undo
    if why := _failure(group.device):
        group.warn(f"the model is not compiled, so training is slower: {why}")
        return undo
    group.say("compiling the model's blocks, which can take minutes")
    # A block that cannot be compiled runs as it is.
    torch._dynamo.config.suppress_errors = True
    torch._dynamo.config.optimize_ddp = False
    # Otherwise LoRA's scale becomes a tensor on the CPU, whose kernel needs a C++ compiler.
    torch._dynamo.config.specialize_float = True
    for block in blocks(model):
        # All blocks of a kind share one compilation.
        block.forward = torch.compile(block.forward, dynamic=True)
        undo.callback(delattr, block, "forward")
        if getattr(block, "gradient_checkpointing", False):
            # torch compiles nothing of a checkpoint that holds a graph break, so ours goes outside.
            block.gradient_checkpointing = False
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            undo.callback(setattr, block, "gradient_checkpointing", True)
    if head := getattr(objective, "head", None):
        head.chunk = torch.compile(head.chunk, dynamic=True)
        undo.callback(delattr, head, "chunk")
    return undo


def _failure(device: Any) -> str:
    try:
        with torch._dynamo.config.patch(suppress_errors=False):
            torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # Each missing tool has an error of its own.
        cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        return f"{cause[:200].rstrip('.')}. Does the image have gcc and g++?"
    return ""
