"""A causal model's loss, with logits for the learned positions only, a chunk at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import cross_entropy, linear

_HUGE = 2.0**20


def hidden_states(model: Any, inputs: Mapping[str, Any]) -> Any:
    """What the model's own forward gives its output layer, which then gets one position."""
    found = []

    def take(_: Any, arguments: Any) -> Any:
        found.append(arguments[0])
        return arguments[0][:, :1]

    with model.get_output_embeddings().register_forward_pre_hook(take):
        model(**inputs)
    (hidden,) = found
    return hidden


class Head:
    """Logits are `cap * tanh(scale * x / cap)` of the output layer's `x`, or with no cap scaled."""

    def __init__(self, model: Any, inputs: Mapping[str, Any]) -> None:
        """Find both by giving the model known values as `x`. Raises if it does anything else."""
        self._layer = layer = model.get_output_embeddings()
        ids = inputs["input_ids"]
        if (
            type(getattr(layer, "original_module", layer)) is not torch.nn.Linear
            or hidden_states(model, inputs).shape[:2] != ids.shape
        ):
            raise NotImplementedError("its output layer is of another kind")
        given = torch.arange(ids.numel() * layer.out_features, device=ids.device).sin() * 50
        given[0], given[1] = 2**-9, _HUGE
        given = given.view(*ids.shape, -1)
        with layer.register_forward_hook(lambda *_: given.clone()):
            logits = model(**inputs).logits.float()
        small, huge = logits[0, 0, :2].tolist()
        self._scale = round(small * 2**9, 6)
        self._cap = huge if huge < self._scale * _HUGE / 2 else 0
        self._scale = self._scale if self._cap else huge / _HUGE
        if logits.shape != given.shape or not logits.allclose(self._finish(given), 1e-4, 1e-4):
            raise NotImplementedError("it changes its logits in a way of its own")
        self.rows = max((1 << (27 if ids.is_cuda else 23)) // layer.out_features, 128)

    def loss(self, hidden: Any, targets: Any) -> Any:
        layer, wanted = self._layer, torch.is_grad_enabled()
        total = _Chunked.apply(self, wanted, targets, hidden, layer.weight, layer.bias)  # type: ignore[no-untyped-call]
        return total / len(targets)

    def chunk(self, targets: Any, hidden: Any, weight: Any, bias: Any) -> Any:
        logits = self._finish(linear(hidden, weight, bias).float())
        return cross_entropy(logits, targets, reduction="sum")

    def _finish(self, logits: Any) -> Any:
        logits = logits if self._scale == 1 else logits * self._scale
        return (logits / self._cap).tanh() * self._cap if self._cap else logits


class _Chunked(torch.autograd.Function):
    """Each chunk's gradient is taken at once, so that its logits need not be kept."""

    @staticmethod
    def forward(
        context: Any, head: Head, wanted: bool, targets: Any, hidden: Any, *own: Any
    ) -> Any:
        needs = [wanted and need for need in context.needs_input_grad[3:]]
        layer = [w if w is None else w.detach().requires_grad_(n) for w, n in zip(own, needs[1:])]
        total, context.gradients = 0, []
        for rows, answers in zip(hidden.split(head.rows), targets.split(head.rows)):
            rows = rows.detach().requires_grad_(needs[0])
            with torch.set_grad_enabled(any(needs)):
                loss = head.chunk(answers, rows, *layer)
            if any(needs):
                loss.backward()
            total += loss.detach()
            context.gradients.append(rows.grad)
        first = torch.cat(context.gradients) if needs[0] else None
        context.gradients = [first, *(w if w is None else w.grad for w in layer)]
        return total

    @staticmethod
    def backward(context: Any, factor: Any) -> Any:
        found, context.gradients = context.gradients, None
        # In float32, since fp16's loss scale is beyond fp16.
        scaled = (g if g is None else (g.float() * factor).to(g.dtype) for g in found)
        return None, None, None, *scaled
