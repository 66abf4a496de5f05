"""The digits pipeline's result in one process, which every other way of running it must match."""

import functools
import math
import tempfile

from tests.rigs.processes import ROOT

PIPELINE = str(ROOT / "pipelines" / "digits.py")
EPOCHS = 6


@functools.cache
def reference():
    """The held-out loss after a plain torch loop, with the example's settings."""
    import torch
    from kfp import dsl

    from trainpool.components import digits

    with tempfile.TemporaryDirectory() as folder:
        parts = [dsl.Dataset(uri=f"{folder}/{name}") for name in ("training", "held-out")]
        digits.load_digits.python_func(*parts)
        training, held_out = (digits.read_rows(part.path) for part in parts)
    torch.manual_seed(0)
    model = digits.classifier()
    optimizer = torch.optim.AdamW(model.parameters())
    draws = (torch.Generator().manual_seed(epoch) for epoch in range(EPOCHS))
    batches = [b for draw in draws for b in torch.randperm(len(training), generator=draw).split(64)]
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * step / len(batches))) / 2
        optimizer.zero_grad()
        digits.classification_loss(model, training[batch])["loss"].backward()
        optimizer.step()
    return digits.classification_loss(model, held_out[:])["loss"].item()


def check(outputs):
    assert outputs["accuracy"] >= 0.95
    assert abs(outputs["loss"] - reference()) < 1e-5
