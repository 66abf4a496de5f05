"""The model that is trained: loaded for its method, spread over the ranks, and saved."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from ...training import parallel
from ...training.process_group import Group
from ...training.recipe import BadInput, Recipe
from . import adapters
from .base_model import CAUSAL, PART_BYTES, Base, is_for_text, tensors
from .model_files import Shards


class Trainee:
    def __init__(
        self,
        base: Base,
        inputs: Mapping[str, Any],
        recipe: Recipe,
        group: Group,
        lora: Any,
        added: Sequence[int] = (),
    ) -> None:
        """`lora` is what `check` gave. `added` are the tokenizer's added tokens to be learned."""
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
        self.model.requires_grad_(False)
        if lora:
            lora.trainable_token_indices = self._rows_to_train(added) if added else None
            self._peft = adapters.adapted(self.model, lora, inputs["base_model"], base.folder)
            trained += [rows for _, rows in adapters.token_rows(self.model).values()]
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
        own, rows = tensors(self.model), adapters.token_rows(self.model)
        torch.manual_seed(self._recipe.seed)
        for name, value in self._base.weights(group.say):
            _fill(own[name], value)
            if name in rows:
                _fill(rows[name][1], value[rows[name][0]])
            del value
        self._start_adapters()
        group.barrier()
        return sharded

    def save_adapter(self, folder: str) -> None:
        """Every rank must call this and `save_whole`. Rank 0 writes. This one ends the model."""
        named = self.trained.named_parameters(remove_duplicate=False)
        state = {name: _whole(each).cpu() for name, each in named if each.requires_grad}
        if self._group.rank == 0:
            self.trained.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        # That makes room for the check of the export.
        for each in self.model.parameters() if self._recipe.strategy == "ddp" else ():
            each.data = each.data.new_empty(0)

    @torch.no_grad()
    def save_whole(self, folder: str, dtype: Any) -> None:
        """The base's files with what training changed, a shard at a time."""
        base, own = self._base, tensors(self.model)
        layers = {f"{n}.weight": m for n, m in self.model.named_modules() if hasattr(m, "lora_A")}
        rows = adapters.token_rows(self.model)
        kept = base.missing | (set() if self._peft else self.model.state_dict().keys())
        parts = base.parts(math.inf if base.is_quantized else PART_BYTES)
        files = Shards(folder) if self._group.rank == 0 else None
        for number, names in enumerate(parts, 1):
            shard = files and base.part(names, dtype)
            shard = shard.dequantize() if shard and base.is_quantized else shard
            found = tensors(shard) if shard else {}
            for name in names:
                # Adapters have learned to go with the 4-bit weights, and not with the original.
                if name in kept or own[name].requires_grad or hasattr(own[name], "quant_state"):
                    value = _whole(own[name])
                    if shard:
                        found[name].copy_(value)
                if name in layers:
                    value = adapters.change(layers[name], _whole)
                    if shard:
                        found[name].add_(value.cpu())
                if name in rows:
                    value = _whole(rows[name][1])
                    if shard:
                        found[name][rows[name][0]] = value.to(found[name])
            if files:
                files.add(shard)
            if parts[1:]:
                self._group.say(f"saved part {number} of {len(parts)}")
            # The others wait here, where they cannot time out.
            self._group.barrier()
        if files:
            files.finish(base)

    def _rows_to_train(self, added: Sequence[int]) -> dict[str, list[int]] | None:
        """As a base model's chat tokens, which its own training never saw."""
        model, group = self.model, self._group
        head, first = model.get_output_embeddings(), model.get_input_embeddings()
        # Of two that are tied, peft wants the input's name.
        layer = first if first.weight is head.weight else head
        name = next(name for name, module in model.named_modules() if module is layer)

        def find() -> list[int]:
            weight = layer.weight
            if weight.is_meta:
                names = [n for n, each in tensors(model).items() if each is weight]
                weight = tensors(self._base.part(names))[names[0]]
            return adapters.untrained(weight, [token for token in added if token < len(weight)])

        if not (tokens := group.decided_by_first(find)):
            return None
        group.say(
            f"also training the rows of the tokens {tokens}, which base_model has not learned"
        )
        return {name: tokens}

    def _start_adapters(self) -> None:
        for weight, value in adapters.first_weights(self.model, self._recipe.seed):
            _fill(weight, value)


def check(base: Base, inputs: Mapping[str, Any], recipe: Recipe) -> Any:
    """All that the model's config tells, before its weights are fetched. Returns LoRA's config."""
    method, outline = inputs["method"], base.outline
    if base.is_quantized and (method == "full" or recipe.strategy == "fsdp"):
        raise BadInput("base_model: it is quantized. Use its original, or lora with strategy ddp.")
    is_merged = base.is_quantized and inputs.get("merge", True)
    if is_merged and "bitsandbytes" not in str(base.config.quantization_config):
        raise BadInput("base_model: its quantized weights cannot be merged. Use its original.")
    return None if method == "full" else adapters.config(outline, inputs)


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
    if hasattr(tensor, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(tensor.data, tensor.quant_state)
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()
