"""The loss of a causal model, by the fastest way that is seen to give the model's own result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from ...training.batches import moved
from ...training.process_group import Group
from ...training.recipe import BadInput
from ..data.token_file import IGNORED, Tokens, padded
from . import attention
from .base_model import is_for_text
from .head import Head, hidden_states
from .last_block import LearnedOnly


class NextToken:
    # A classifier has its labels for the last pass here.
    chosen = ()

    def __init__(self, model: Any) -> None:
        self.model, self._own = model, model.config._attn_implementation
        self._config = model.config.get_text_config()
        self.head: Any = None
        self.last: LearnedOnly | None = None
        self.is_joined = self._varlen = False
        # Above 0, the most rows that a pass may have.
        self.most_rows = 0

    def logits_bytes(self, tokens: int) -> int:
        """Of the logits, their softmax, and the gradients of both."""
        rows = min(tokens, self.head.rows) if self.head else tokens
        return int(18 * rows * self._config.vocab_size)

    def choose(self, call: Callable[..., Any], ids: Any, group: Group) -> None:
        """Try each fast way on rows made of `ids`. `call` is the trainer's."""
        self._device = device = group.device
        one = torch.eye(1, device=device)
        self._dtype = call(torch.mm, one, one).dtype
        # One length, so that the same kernels run; a row to follow them; and a short one.
        count = min(len(ids), 16)
        rows = [np.resize(ids, count), np.resize(ids[::-1], count), np.roll(ids, 1)[: count - 1]]
        self._rows = [Tokens(row, row) for row in rows]
        if self._dtype != torch.float32 and device.type == "cuda" and self._own == "sdpa":
            self._varlen = attention.varlen_works(device, self._dtype)

        def works(check: Callable[[], Any], otherwise: str) -> bool:
            def tried() -> str:
                try:
                    check()
                except Exception as error:  # A model that does not fit may fail in any way.
                    is_known = type(error) is NotImplementedError
                    return str(error) if is_known else f"a trial gave {error!r:.100}"
                return ""

            why = call(tried)
            if not (is_fine := group.least(not why)):
                name = self.model.config.model_type
                group.say(f"{name}: {otherwise}, which is slower: {why or 'a rank failed a trial'}")
            return bool(is_fine)

        call(self._check_causal)
        if not works(self._find_head, "logits are made for every position"):
            self.head = None
        self.is_joined = works(self._check_joined, "rows are padded, not joined")
        attention.use(self.model, attention.NAME if self.is_joined else self._own)
        if not self.is_joined and not works(self._check_padded, "a pass has one row"):
            self.most_rows = 1
        is_sharded = any(hasattr(each, "unshard") for each in self.model.modules())
        # A GPU gains little by it. Under FSDP, a trial that fails would leave a pass half done.
        if self.head and device.type == "cpu" and not is_sharded:
            call(self._spare_last_block)

    def as_loaded(self) -> contextlib.AbstractContextManager[None]:
        if self.last:
            self.last.places = None
        return attention.using(self.model, self._own)

    def collate(self, rows: Sequence[Tokens]) -> dict[str, Any]:
        lengths = [len(row.ids) for row in rows]
        if self.is_joined:
            positions = np.concatenate([np.arange(length) for length in lengths])
            inputs = padded([np.concatenate([row.ids for row in rows])])
            inputs["position_ids"] = torch.from_numpy(positions)[None]
            widths = lengths
        else:
            inputs, widths = padded([row.ids for row in rows]), [max(lengths)] * len(rows)
        edges = attention.edges(widths)
        # The position before each learned token predicts it.
        learned = [np.flatnonzero(row.labels[1:] != IGNORED) for row in rows]
        places = np.concatenate([own + edge for own, edge in zip(learned, edges.tolist())])
        targets = np.concatenate([row.labels[own + 1] for row, own in zip(rows, learned)])
        return {
            "inputs": {**inputs, "use_cache": False},
            "lengths": lengths,
            "edges": edges,
            "places": torch.from_numpy(places),
            "targets": torch.from_numpy(targets),
        }

    def outputs(self, batch: Any) -> Any:
        """Hidden states or, with no head of ours, all that the model returns."""
        attention.set_layout(
            attention.Layout(batch["lengths"], batch["edges"], self._own, self._varlen)
        )
        inputs = batch["inputs"]
        if self.last:
            self.last.places = batch["places"]
        return hidden_states(self.model, inputs) if self.head else self.model(**inputs)

    def __call__(self, _model: Any, batch: Any) -> Any:
        found, places, targets = self.outputs(batch), batch["places"], batch["targets"]
        if self.head:
            return self.head.loss(found.flatten(0, 1).index_select(0, places), targets)
        loss = cross_entropy(found.logits.flatten(0, 1).index_select(0, places).float(), targets)
        if self._balances_experts and self.model.training:
            loss = loss + found.aux_loss * self._config.router_aux_loss_coef
        return loss

    @property
    def _balances_experts(self) -> bool:
        names = "output_router_logits", "router_aux_loss_coef"
        return all(getattr(self._config, name, None) for name in names)

    def _on_trial(self, *rows: Tokens) -> Any:
        found = self.outputs(moved(self.collate(rows), self._device))
        return (found if self.head else found.logits).float()

    def _differ(self, first: Any, second: Any, rounding: float) -> bool:
        limit = rounding * torch.finfo(self._dtype).eps
        return not (first - second).norm() <= min(limit, 0.1) * first.norm()

    def _check_causal(self) -> None:
        row = self._rows[0].ids
        other = np.append(row[:-1], int(row[-1] == 0))
        first, second = (self._on_trial(Tokens(each, each))[:, :-1] for each in (row, other))
        if self._differ(first, second, 1000):
            raise BadInput(
                "base_model: a token sees those after it, so the loss would fall with nothing "
                "learned. Name a causal model."
            )

    def _find_head(self) -> None:
        if self._balances_experts:
            raise NotImplementedError("its config asks for a loss on the routers")
        self.head = Head(self.model, moved(self.collate(self._rows[:1]), self._device)["inputs"])

    def _check_joined(self) -> None:
        model, (first, second, last) = self.model, self._rows
        parts = (module for name, module in model.named_modules() if is_for_text(name))
        convolves = any(isinstance(part, torch.nn.Conv1d) for part in parts)
        if convolves or getattr(model, "_is_stateful", False):
            raise NotImplementedError("it keeps a state between tokens")
        is_chunked = getattr(self._config, "attention_chunk_size", None)
        if is_chunked or self._own not in ("sdpa", "eager"):
            raise NotImplementedError("its attention is of another kind")
        alone, self.is_joined = self._on_trial(last), True
        with attention.using(model, attention.NAME):
            one, other = (self._on_trial(row, last)[:, len(row.ids) :] for row in (first, second))
        if self._differ(one, other, 4) or self._differ(alone, one, 200):
            raise NotImplementedError("a row changes the next one's result")

    def _spare_last_block(self) -> None:
        ids = self._rows[0].ids
        row = Tokens(ids, np.where(np.arange(len(ids)) % 2, ids, IGNORED))
        places = self.collate([row])["places"]
        expected = self._on_trial(row)[:, places]
        with contextlib.suppress(Exception):  # A model that does not fit may fail in any way.
            self.last = LearnedOnly(self.model)
            # It shows in whatever reads it.
            self.last.filler = float("nan")
            if not self._differ(expected, self._on_trial(row)[:, places], 200):
                self.last.filler = 0.0
                return
        if self.last:
            self.last.remove()
        self.last = None

    def _check_padded(self) -> None:
        first, _, last = self._rows
        if self._differ(self._on_trial(last), self._on_trial(first, last)[1:, :-1], 200):
            raise NotImplementedError("padding changes its result")
