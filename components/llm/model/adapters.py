"""Put LoRA adapters on a base model."""

from __future__ import annotations

import copy
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import peft
import torch
import transformers
from peft.tuners import lora

from ...training.recipe import BadInput
from .base_model import is_for_text

LINEAR = torch.nn.Linear, transformers.Conv1D
# Linear layers that compute something else, and models whose kernels read `out_proj` themselves.
_UNFIT, _MAMBA = re.compile("Router|Grouped"), re.compile("mamba|falcon_h1|nemotron_h")


def config(outline: Any, inputs: Mapping[str, Any]) -> Any:
    """`outline` is the model without weights."""
    head, body = outline.get_output_embeddings(), set(outline.base_model.modules())
    # A classifier's own layers are trained whole.
    layers = {
        name: module
        for name, module in outline.named_modules()
        if isinstance(module, LINEAR)
        and (module is not head if head else module in body)
        and is_for_text(name)
        and not _UNFIT.search(type(module).__name__)
        and not (name.endswith(".out_proj") and _MAMBA.search(outline.config.model_type))
    }
    valid = sorted({name.rpartition(".")[2] for name in layers})
    chosen = inputs["target_modules"] or valid
    for target in chosen:
        if not _called(layers, [target]):
            raise BadInput(f"target_modules: the model has no {target}. It has {', '.join(valid)}.")
    names, everything = _called(layers, chosen), [name for name, _ in outline.named_modules()]
    # peft would take a short name for other modules too, and for the experts' joint weights.
    if names != _called(everything, chosen) or any("expert" in name for name in everything):
        chosen = names
    settings: Any = peft.LoraConfig(
        task_type="CAUSAL_LM" if head else None,
        r=int(inputs["lora_rank"]),
        lora_alpha=int(inputs["lora_alpha"]),
        lora_dropout=inputs["lora_dropout"],
        target_modules=list(chosen),
        fan_in_fan_out=any(isinstance(layer, transformers.Conv1D) for layer in layers.values()),
        revision=inputs["revision"] or None,
    )
    if head and (lost := _lost_in_loading(outline, settings)):
        if inputs["target_modules"]:
            raise BadInput(
                f"target_modules: peft cannot load an adapter on {min(lost)}. Remove it."
            )
        settings.target_modules = names - lost
    return settings


def _lost_in_loading(outline: Any, settings: Any) -> set[str]:
    """For a few models, peft changes some weights' names as it loads them, and then drops them."""
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(copy.deepcopy(outline), copy.deepcopy(settings))
        saved = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        loaded: Any = peft.set_peft_model_state_dict(model, saved)
    missing = (key for key in loaded.missing_keys if ".lora_" in key)
    return {key.split(".", 2)[2].partition(".lora_")[0] for key in missing}


def adapted(model: Any, settings: Any, name: str, folder: str) -> Any:
    # The adapter names its base as the user did, not by a folder that is about to go.
    model.name_or_path = folder if os.path.isdir(os.path.expanduser(name)) else name
    targets = set(settings.target_modules)
    whole = peft.get_peft_model(model, settings)
    # peft has shortened the names, and would then fail to load its own adapter.
    settings.target_modules = targets
    for layer in model.modules():
        if type(layer) is lora.Linear:
            layer.__class__ = _Linear
    return whole


@torch.no_grad()
def untrained(weight: Any, tokens: Sequence[int]) -> list[int]:
    """Those whose row in the output layer is nearly another's, the mean, or zero.

    No change to the layers before it can then make the model choose them.
    """
    own, some = weight[list(tokens)].float(), weight[:: len(weight) // 4096 + 1].float()
    mean = some.mean(0)
    close = (some - mean).norm(dim=1).median() / 5
    others = [*weight.split(8192), torch.stack([mean, mean * 0])]
    counts: Any = sum((torch.cdist(own, rows.float()) < close).sum(1) for rows in others)
    return [token for token, count in zip(tokens, counts.tolist()) if count > 1]


def token_rows(model: Any) -> dict[str, tuple[list[int], Any]]:
    """For each weight of which some rows are trained, their numbers and their values."""
    named = ((n, m.token_adapter) for n, m in model.named_modules() if hasattr(m, "token_adapter"))
    return {
        f"{name}.weight": (own.token_indices["default"], own.trainable_tokens_delta["default"])
        for name, own in named
    }


def first_weights(model: Any, seed: int) -> Iterator[tuple[Any, Any]]:
    """Each adapter's weight and its value, drawn as peft does, but the same on any device."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            bound = weight.shape[1] ** -0.5 if ".lora_A." in name else 0
            yield weight, torch.empty(weight.shape).uniform_(-bound, bound, generator=generator)


def change(layer: Any, whole: Any) -> Any:
    """What the layer's adapter adds to its weight. `whole` gathers a sharded tensor."""
    first, second = (whole(each["default"].weight) for each in (layer.lora_A, layer.lora_B))
    product = second @ first * layer.scaling["default"]
    return product.T if layer.fan_in_fan_out else product


class _Linear(lora.Linear):
    """The same sum with no float32 copy of the input, and two passes fewer over the output."""

    def forward(self, x: Any, *_: Any, **__: Any) -> Any:
        dropout, scale = self.lora_dropout["default"], self.scaling["default"]
        share = getattr(dropout, "p", 0) if self.training else 0
        up: Any = self.lora_B["default"].weight
        if x.is_cpu and share < 0.25 and not torch.compiler.is_compiling():
            rows = x.flatten(0, -2)
            low = self.lora_A["default"](thinned(rows, share) if share else rows)
            result = self.base_layer(rows)
            result.addmm_(low.to(result.dtype), up.T.to(result.dtype), alpha=scale / (1 - share))
            return result.view(*x.shape[:-1], result.shape[-1])
        result, low = self.base_layer(x), self.lora_A["default"](dropout(x)) * scale
        return torch.addmm(result.flatten(0, -2), low.flatten(0, -2), up.T).view(result.shape)


def thinned(x: Any, share: float) -> Any:
    """Dropout with no scaling. A CPU draws slowly, so only the gaps between the zeros are drawn."""
    mean = x.numel() * share
    # As `geometric_` gives them, which takes one logarithm at a time.
    drawn = torch.rand(int(mean + 8 * mean**0.5) + 16).neg_().log1p_()
    places = drawn.div_(math.log1p(-share)).long().add_(1).cumsum_(0).sub_(1)
    places = places[: int(torch.searchsorted(places, x.numel()))]
    return x.flatten().index_fill(0, places, 0).view(x.shape)


def _called(names: Iterable[str], targets: Iterable[str]) -> set[str]:
    ends = tuple(f".{target}" for target in targets)
    return {name for name in names if f".{name}".endswith(ends)}
