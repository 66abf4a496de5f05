"""The model that is trained: loaded for its method, spread over the ranks, and saved."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers

from ..training import parallel
from ..training.process_group import Group
from ..training.recipe import BadInput, Recipe
from . import adapters
from .base import CAUSAL, PART_BYTES, Base, is_for_text, tensors


class Trainee:
    def __init__(self, base: Base, inputs: Mapping[str, Any], recipe: Recipe, group: Group) -> None:
        self._base, self._recipe, self._group = base, recipe, group
        self._computed_in = parallel.autocast_type(recipe.precision, group.device)
        method = inputs["method"]
        # Frozen weights need no more precision than they are computed in.
        dtype = (method != "full" and self._computed_in) or torch.float32
        options: dict[str, Any] = {}
        if recipe.strategy == "fsdp":
            options["device_map"] = "meta"
        elif method == "qlora" or group.device.type == "cuda":
            options["device_map"] = {"": group.device}
        if method == "qlora" and not base.is_quantized:
            options["quantization_config"] = _four_bits(base.outline, dtype)
        torch.manual_seed(recipe.seed)
        self.model, self._peft = base.load(dtype, **options), None
        for layer in self.model.modules():
            # In evaluation, bitsandbytes would repack its weights into a form that cannot train.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        own = dict(self.model.named_parameters())
        trained = [each for name, each in own.items() if is_for_text(name) and method == "full"]
        if base.kind != CAUSAL:
            body = set(self.model.base_model.parameters())
            trained += [each for n, each in own.items() if n in base.missing or each not in body]
        elif missing := sorted(filter(is_for_text, base.missing)):
            group.warn(
                f"base_model lacks {len(missing)} weights, such as {missing[0]}: they are random."
            )
        self.model.requires_grad_(False)
        if method != "full":
            settings = adapters.config(base.outline, inputs)
            self._peft = adapters.adapted(self.model, settings, inputs["base_model"], base.folder)
        for each in trained:
            if each.is_floating_point():
                each.data = each.data.float()
                each.requires_grad = True

    @property
    def trained(self) -> Any:
        """With PEFT's wrapper, by whose names checkpoints know the weights."""
        return self._peft or self.model

    def spread(self, module: Any, strategy: str, group: Group) -> Any:
        """Under FSDP the model is still empty, and each rank reads only its shards."""
        if strategy == "ddp":
            self._start_adapters()
            return parallel.spread(module, strategy, group)
        sharded = parallel.spread(module, strategy, group, self._computed_in)
        sharded.to_empty(device=group.device)
        own = tensors(self.model)
        torch.manual_seed(self._recipe.seed)
        for name, value in self._base.weights(group.say):
            _fill(own[name], value)
            del value
        self._start_adapters()
        group.barrier()
        return sharded

    def save_adapter(self, folder: str) -> None:
        """Every rank must call this and `save_whole`. Rank 0 writes."""
        named = self.trained.named_parameters()
        state = {name: _whole(each).cpu() for name, each in named if each.requires_grad}
        if self._group.rank == 0:
            self.trained.save_pretrained(folder, state_dict=state, save_embedding_layers=False)

    @torch.no_grad()
    def save_whole(self, folder: str) -> None:
        """The base's files with what training changed, a shard at a time, in their own type."""
        base, own, is_first = self._base, tensors(self.model), self._group.rank == 0
        if base.is_quantized:
            if is_first:
                self.trained.merge_and_unload().save_pretrained(folder)
            return
        layers = {f"{n}.weight": m for n, m in self.model.named_modules() if hasattr(m, "lora_A")}
        kept = base.missing | (set() if self._peft else self.model.state_dict().keys())
        parts, index = base.parts(PART_BYTES), {}
        for number, names in enumerate(parts, 1):
            shard = base.part(names) if is_first else None
            found = tensors(shard) if shard else {}
            for name in names:
                if name in kept or own[name].requires_grad:
                    value = _whole(own[name])
                    if shard:
                        found[name].copy_(value)
                if name in layers:
                    value = adapters.change(layers[name], _whole)
                    if shard:
                        found[name].add_(value.cpu())
            if shard and len(parts) == 1:
                shard.save_pretrained(folder)
            elif shard:
                file = f"model-{number:05}-of-{len(parts):05}.safetensors"
                index.update(dict.fromkeys(_save_shard(shard, Path(folder, file)), file))
                self._group.say(f"saved {file}")
            # The others wait here, where they cannot time out.
            self._group.barrier()
        if index:
            size = sum(os.path.getsize(f"{folder}/{file}") for file in set(index.values()))
            text = json.dumps({"metadata": {"total_size": size}, "weight_map": index}, indent=1)
            Path(folder, "model.safetensors.index.json").write_text(text)

    def _start_adapters(self) -> None:
        for weight, value in adapters.first_weights(self.model, self._recipe.seed):
            _fill(weight, value)


def check(base: Base, inputs: Mapping[str, Any], recipe: Recipe) -> None:
    """All that the model's config tells, before its weights are fetched."""
    method, outline = inputs["method"], base.outline
    if base.is_quantized and (method == "full" or recipe.strategy == "fsdp"):
        raise BadInput("base_model: it is quantized. Use its original, or lora with strategy ddp.")
    if method != "full":
        adapters.config(outline, inputs)


def _four_bits(outline: Any, dtype: Any) -> Any:
    body = set(outline.base_model.modules())
    heads = [name for name, each in outline.named_modules() if name and each not in body]
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[*heads, "lm_head", "pooler"],
    )


@torch.no_grad()
def _fill(target: Any, value: Any) -> None:
    if hasattr(target, "to_local"):
        mesh, target = target.device_mesh, target.to_local()
        value = value[-(-len(value) // mesh.size()) * mesh.get_rank() :][: len(target)]
    target.copy_(value)


def _whole(tensor: Any) -> Any:
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def _save_shard(model: Any, path: Path) -> list[str]:
    """Through transformers, which gives the weights the names that other programs expect."""
    state = {name: value for name, value in model.state_dict().items() if not value.is_meta}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        model.save_pretrained(scratch, state_dict=state, max_shard_size="1000GB")
        for file in Path(scratch).iterdir():
            file.replace(path if file.suffix == ".safetensors" else path.with_name(file.name))
    if not path.exists():
        return []
    with safetensors.safe_open(path, "pt") as file:
        return list(file.keys())
