"""Load the export as its user will, and judge its loss against the trained model's."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..training.parallel import blocks
from ..training.recipe import BadInput
from .model import pretrained
from .model.base_model import Base
from .model.memory import free_bytes

_FEWEST, _MOST = 32, 512


@dataclass(frozen=True)
class Score:
    loss: float
    # For a classifier, the label that it gives each row.
    labels: Any = ()


def rows_to_check(lengths: Any, trained: float, seed: int) -> Any:
    """A hundredth of what one rank has `trained` on, so that the others do not wait long."""
    count = int(min(max(trained / 100, _FEWEST), _MOST))
    # A plain pass makes logits for every position, which a long row has no room for.
    short = np.flatnonzero(lengths <= max(np.median(lengths), 4096))
    return np.sort(np.random.default_rng(seed).permutation(short)[:count])


def load(base: Base, folder: str, is_whole: bool, device: Any) -> Any:
    place, room = folder if is_whole else base.folder, free_bytes(device) * 0.7
    size = sum(file.stat().st_size for file in pretrained.weight_files(place))
    # On the CPU, the files are mapped and need no room.
    is_large = device.type == "cuda" and size > room and (is_whole or not base.is_quantized)
    options = {"dtype": "auto", "device_map": {"": "cpu" if is_large else device}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = pretrained.load(base.kind, place, use_kernels=False, **options)
        if not is_whole:
            # As `from_pretrained` does for an adapter, which would fetch the base once more.
            model.load_adapter(folder)
    if is_large:
        move_what_fits(model, device, room)
    return model.eval()


def move_what_fits(model: Any, device: Any, room: float) -> None:
    """The other blocks come for each call. With accelerate's way, an adapter would be lost."""
    size = sum(each.nbytes for each in model.parameters())
    kept: dict[Any, Any] = {}

    def fetch(block: Any, *_: Any) -> None:
        for weight in block.parameters():
            weight.data = kept[weight].to(device)

    def put_back(block: Any, *_: Any) -> None:
        for weight in block.parameters():
            weight.data = kept[weight]

    for block in blocks(model):
        if size > room:
            kept.update({weight: weight.data for weight in block.parameters()})
            size -= sum(weight.nbytes for weight in block.parameters())
            block.register_forward_pre_hook(fetch)
            block.register_forward_hook(put_back)
    for each in (*model.parameters(), *model.buffers()):
        each.data = each.data if each in kept else each.data.to(device)


def keeps_all(before: float, trained: Score, exported: Score) -> bool:
    """Whether a narrow type of number has cost nothing that counts."""
    room = 0.002 + 0.01 * min(trained.loss, abs(before - trained.loss))
    is_close = abs(exported.loss - trained.loss) <= room
    return is_close and np.array_equal(trained.labels, exported.labels)


def agrees(trained: Score, exported: Score, tokens: int, is_exact: bool) -> bool:
    """In 16 bits each token's loss has an error, which averages out over many."""
    room = 0.02 + 0.02 * trained.loss + 0.3 / tokens**0.5
    return bool(abs(exported.loss - trained.loss) <= (room / 10 if is_exact else room))


def is_far_worse(before: float, after: float) -> bool:
    return after - before > min(0.25 + before / 2, 1)


def divergence(before: float, after: float) -> BadInput:
    return BadInput(
        f"the training diverged: the held-out loss rose from {before:.4f} to {after:.4f}, so "
        "nothing is exported. Lower learning_rate. If the training loss fell, the model has "
        "overfitted: train for fewer steps, or on more rows."
    )
