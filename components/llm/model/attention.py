"""Attention for rows that are joined end to end, which stays within each row."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.masking_utils import AttentionMaskInterface

NAME = "within_rows"


@dataclass(frozen=True)
class Layout:
    """The rows of the pass at hand. A block that got them would be compiled for each number."""

    lengths: list[int]
    # Where each row starts, and the last one ends.
    edges: Any
    # The attention that the model chose for itself.
    own: str
    varlen: bool = False


@dataclass(frozen=True)
class Mask:
    """A model hands this to each layer's attention unread."""

    window: int | None


_layout: Any = None


def set_layout(layout: Layout) -> None:
    global _layout
    _layout = layout


def use(model: Any, name: str) -> None:
    for module in model.modules():
        if isinstance(getattr(module, "config", None), transformers.PretrainedConfig):
            module.config._attn_implementation = name


@contextlib.contextmanager
def using(model: Any, name: str) -> Iterator[None]:
    before = model.config._attn_implementation
    use(model, name)
    try:
        yield
    finally:
        use(model, before)


def edges(lengths: list[int]) -> Any:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def varlen_works(device: Any, dtype: Any) -> bool:
    """It needs torch 2.11 and an Ampere GPU. It must agree with the other way, gradient and all."""
    lengths, found = [40, 1, 23], []
    given = torch.linspace(0, 9e3, 3 * 4 * 64 * 64, device=device).sin().view(3, 1, 4, 64, 64)
    try:
        for varlen, window in itertools.product((False, True), (None, 5)):
            set_layout(Layout(lengths, edges(lengths).to(device), "sdpa", varlen))
            leaf = given.to(dtype).requires_grad_()
            result = _attend(torch.nn.Identity(), *leaf, Mask(window), scaling=0.2)[0]
            found.append([result, *torch.autograd.grad(result.square().sum(), leaf)])
    except (ImportError, RuntimeError, TypeError):
        return False
    pairs = zip(found[0] + found[1], found[2] + found[3])
    return all((a - b).float().norm() < 0.03 * a.float().norm() for a, b in pairs)


def _mask(**given: Any) -> Any:
    if given.get("use_vmap"):
        raise NotImplementedError("it has a mask of its own")
    return Mask(given.get("local_size"))


@torch.compiler.disable
def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **more: Any) -> Any:
    layout, window, size = _layout, attention_mask.window, query.shape[-1]
    is_plain = not more.get("dropout") and size == value.shape[-1] <= 256 and not size % 8
    if layout.varlen and is_plain:
        return _varlen(query, key, value, window, more.get("scaling")), None
    if layout.own == "sdpa":
        attend = transformers.AttentionInterface()["sdpa"]
    else:
        attend = sys.modules[type(module).__module__].eager_attention_forward
    rows = zip(*(each.split(layout.lengths, 2) for each in (query, key, value)))
    results = [attend(module, *row, _mask_of(row[0], window), **more)[0] for row in rows]
    return torch.cat(results, 1), None


def _mask_of(query: Any, window: int | None) -> Any:
    layout, count = _layout, query.shape[2]
    window = min(window or count, count)
    if layout.own == "sdpa" and window == count:
        return None
    seen = query.new_ones(1, 1, count, count, dtype=torch.bool).tril().triu(1 - window)
    return seen if layout.own == "sdpa" else ~seen * query.new_tensor(torch.finfo(query.dtype).min)


def _varlen(query: Any, key: Any, value: Any, window: int | None, scale: float | None) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    options: Any = {"scale": scale, "window_size": ((window or 0) - 1, 0)}
    if (copies := query.shape[1] // key.shape[1]) > 1:
        # Not every torch takes fewer heads of keys.
        key, value = (each.repeat_interleave(copies, 1) for each in (key, value))
    ends, most = _layout.edges, max(_layout.lengths)
    result: Any = varlen_attn(query, key, value, ends, ends, most, most, **options)
    return result[None]


transformers.AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
