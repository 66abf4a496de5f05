"""Nothing reads what the last block makes of a prompt, so its MLP need not run there."""

from __future__ import annotations

from typing import Any

import torch

from ...training.parallel import blocks


class LearnedOnly:
    """While `places` is set, the MLP runs on those positions, and gives `filler` for the others."""

    def __init__(self, model: Any) -> None:
        self._mlp = blocks(model)[-1].mlp
        self._whole, self._mlp.forward = self._mlp.forward, self._forward
        self.places: Any = None
        self.filler = 0.0

    def remove(self) -> None:
        del self._mlp.forward

    def _forward(self, x: Any) -> Any:
        if torch.compiler.is_compiling() or self.places is None:
            return self._whole(x)
        rows = x.flatten(0, -2)
        found = self._whole(rows.index_select(0, self.places)[None])[0]
        result = found.new_full((len(rows), found.shape[-1]), self.filler)
        return result.index_copy(0, self.places, found).view(*x.shape[:-1], -1)
