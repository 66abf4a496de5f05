"""Find at the start how many tokens fit in a pass, and whether that needs checkpointing."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import resource
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from ...training import parallel
from ...training.batches import moved
from ...training.process_group import Group
from ...training.recipe import BadInput, Recipe
from ...training.trainer import Trainer
from ..data.token_file import Tokens
from . import adapters

# Larger passes are no faster.
_ENOUGH_TOKENS = {"cuda": 8192, "cpu": 1024}
# Of the free memory. The rest is for passing values, and the allocator's gaps.
_USED = 0.8


def free_bytes(device: Any) -> float:
    """This rank's share."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        sharing = int(os.environ.get("TRAINPOOL_RANKS_PER_GPU", "1"))
        return torch.cuda.mem_get_info(device)[0] / sharing
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        most, used = (Path("/sys/fs/cgroup", f"memory.{n}").read_text() for n in ("max", "stat"))
        free = min(free, int(most) - int(used.split()[1]))
    # The replicas of a local run share this machine.
    here = "WORLD_SIZE" if os.environ.get("MASTER_ADDR") == "127.0.0.1" else "LOCAL_WORLD_SIZE"
    return float(free / int(os.environ.get(here, "1")))


def peak_bytes(device: Any) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Memory:
    def __init__(self, inputs: Mapping[str, Any], recipe: Recipe, group: Group) -> None:
        self._inputs, self._recipe, self._group = inputs, recipe, group

    def check_weights(self, outline: Any) -> None:
        """Before they are fetched."""
        method, group = self._inputs["method"], self._group
        dtype = parallel.autocast_type(self._recipe.precision, group.device) or torch.float32
        count = sum(each.numel() for each in outline.parameters())
        # bitsandbytes leaves the rest as it is, and that may be most of a mixture of experts.
        layers = (e for e in outline.base_model.modules() if isinstance(e, adapters.LINEAR))
        packed = sum(layer.weight.numel() for layer in layers)
        # A trained weight has a gradient and two moments, all in float32.
        sizes = {"full": 16 * count, "lora": dtype.itemsize * count}
        sizes["qlora"] = packed // 2 + dtype.itemsize * (count - packed)
        size = sizes[method] / (group.size if self._recipe.strategy == "fsdp" else 1)
        if size > (free := free_bytes(group.device)):
            problem = f"the model needs {_gib(size)} on each rank"
            raise self._no_room(problem, free, may_pack=sizes["qlora"] < free)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        free = free_bytes(self._group.device)
        with _out_of_memory() as failed:
            yield
        if failed:
            raise self._no_room("the model does not fit", free)

    def tokens_in_a_pass(self, trainer: Trainer, objective: Any, sample: Any, longest: int) -> int:
        """Turns gradient checkpointing on if the longest row needs it."""
        group, recipe, model = self._group, self._recipe, objective.model
        trained = (parallel.local(each) for each in model.parameters() if each.requires_grad)
        # Of the gradients, and of each of the optimizer's two moments.
        state, free = 4 * sum(each.numel() for each in trained), free_bytes(group.device)
        no_room = self._no_room(f"a row of {longest:,} tokens does not fit", free, True)
        # From its end, where a classifier has its label, and T5 and BART need their end token.
        ids = np.resize(sample[::-1], longest)[::-1].copy()

        def batch(length: int, count: int = 1) -> Any:
            row = Tokens(ids[-length:], ids[-length:])
            return moved(objective.collate([row] * count), group.device)

        def fits(count: int) -> bool:
            with _out_of_memory() as failed:
                _moments = torch.empty(2 * state, dtype=torch.uint8, device=group.device)
                # A second pass has the first one's gradients beside it.
                trainer.try_passes(
                    batch(longest, count), 2 if self._inputs["method"] == "full" else 1
                )
            if failed and recipe.strategy == "fsdp":
                # The others are waiting in the middle of the pass.
                raise no_room
            return bool(group.least(not failed))

        with _out_of_memory() as failed:
            short, long = (trainer.call(_saved_bytes, objective, batch(n)) for n in (2, longest))
        if failed:
            raise no_room
        rows = min(-(-recipe.global_batch_size // group.size), recipe.micro_batch_size or 1 << 30)
        counts = range(1, min(rows, max(_ENOUGH_TOKENS[group.device.type] // longest, 1)) + 1)
        choices = self._checkpointing(model)
        for recomputes in choices:
            size = (long - short) * longest / max(longest - 2, 1)
            if recomputes:
                enable = getattr(model, "activation_checkpointing_enable", None)
                (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
                # Each block keeps its input, about a twentieth, and one at a time has the rest.
                size *= min(0.05 + 1 / (len(parallel.blocks(model)) or 1), 1)
            room = free * _USED - 3 * state
            count = sum(n * size + objective.logits_bytes(n * longest) <= room for n in counts)
            # A GPU says when it is full, so there the trial has the last word.
            is_last = group.device.type == "cuda" and recomputes == choices[-1]
            count = int(group.least(max(count, 1) if is_last else count))
            while count and not fits(count):
                count //= 2
            if count:
                if group.device.type == "cuda":
                    # Trials that failed are no part of the training's peak.
                    torch.cuda.reset_peak_memory_stats(group.device)
                how = ", with gradient checkpointing" if recomputes else ""
                group.say(f"up to {count * longest:,} tokens in a pass{how}")
                return count * longest
        raise no_room

    def _checkpointing(self, model: Any) -> list[bool]:
        """Whether to use it, in the order of preference."""
        wanted = self._inputs["gradient_checkpointing"]
        if getattr(model, "supports_gradient_checkpointing", True):
            return [True] if wanted else [False, True]
        if wanted:
            self._group.warn("gradient_checkpointing is not used: this model lacks it.")
        return [False]

    def _no_room(
        self, problem: str, free: float, by_length: bool = False, may_pack: bool = True
    ) -> BadInput:
        method, is_sharded = self._inputs["method"], self._recipe.strategy == "fsdp"
        device, precision = self._group.device, self._recipe.precision
        is_wide = device.type == "cuda" and not parallel.autocast_type(precision, device)
        half = "bf16" if parallel.autocast_type("auto", device) else "fp16"
        packed = "method qlora with strategy ddp" if is_sharded else "method qlora"
        options = {
            "a lower max_length, which cuts rows": by_length,
            f"precision {half}": is_wide,
            "method lora": method == "full",
            packed: may_pack and method != "qlora",
            "more replicas": is_sharded,
            "strategy fsdp on more ranks": not is_sharded and method != "qlora",
            "strategy fsdp on more ranks, with method lora": method == "qlora",
        }
        remedies = [text for text, helps in options.items() if helps]
        return BadInput(
            f"{problem}, and {_gib(free)} of the {device.type} memory is free. Use "
            f"{'; '.join(remedies)}; or hardware with more memory."
        )


def _saved_bytes(objective: Any, batch: Any) -> int:
    """What a backward pass would need, counted and not kept."""
    seen: Any = weakref.WeakSet()
    sizes = []

    def count(tensor: Any) -> None:
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())

    objective.model.train()
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda _: _):
        objective.outputs(batch)
    return sum(sizes)


@contextlib.contextmanager
def _out_of_memory() -> Any:
    failed: list[bool] = []
    try:
        yield failed
    except RuntimeError as error:
        if not re.search("out of memory|allocate memory|_STATUS_ALLOC_FAILED", str(error)):
            raise
        failed.append(True)
    if failed:
        gc.collect()


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"
