"""The ranks' one exchange besides gradients: their losses, and whether to save."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .process_group import Group
from .recipe import BadInput

# Each exchange makes the ranks wait for each other, and the CPU for the GPU, so they are spaced.
_EVERY_S, _MOST_STEPS = 1.0, 100
_SAVE_EVERY_S = 600.0
_CURVE_POINTS = 200
_LOG_LINES, _LOG_EVERY_S = 5, 30.0
_POINTS, _POINT_EVERY_S = 1000, 3.0


class Progress:
    def __init__(
        self, group: Group, steps: int, curve: list[Any], report: Callable[[int, float], None]
    ) -> None:
        self._group, self._steps, self._curve, self._report = group, steps, curve, report
        self._unreported: list[float] = []
        self._shares: list[torch.Tensor] = []
        self._stretch: list[float] = []
        self._gap, self._printed_step = 1, 0
        self._met_at = self._printed_at = self._saved_at = self._reported_at = time.monotonic()

    def after(
        self, step: int, share: torch.Tensor, preempted: bool, now: bool
    ) -> tuple[bool, bool]:
        """Whether any rank was preempted, and whether a timed save is due. All get one answer."""
        self._shares.append(share)
        if len(self._shares) < self._gap and not now:
            return False, False
        shares = torch.stack(self._shares).cpu()
        self._shares, since, self._met_at = [], self._met_at, time.monotonic()
        gap = min(_EVERY_S * len(shares) / (self._met_at - since), _MOST_STEPS)
        overdue = self._met_at - self._saved_at > _SAVE_EVERY_S
        # Rank 0's clock decides.
        timed = (overdue, gap) if self._group.rank == 0 else (False, 0.0)
        values = torch.cat([torch.tensor([preempted, *timed]), shares.float()])
        dist.all_reduce(values, group=self._group.control)
        any_preempted, save, self._gap, *losses = values.tolist()
        self._saved_at = self._met_at if save else self._saved_at
        for number, loss in enumerate(losses, step - len(losses) + 1):
            self._note(number, loss)
        return bool(any_preempted), bool(save)

    def _note(self, step: int, loss: float) -> None:
        require_finite(loss, f"at step {step}")
        self._stretch.append(loss)
        mean, last = sum(self._stretch) / len(self._stretch), step == self._steps
        far = step - self._printed_step >= self._steps / _LOG_LINES
        if far or last or self._met_at - self._printed_at > _LOG_EVERY_S:
            self._printed_step, self._printed_at = step, self._met_at
            self._group.say(f"step {step}/{self._steps}  loss {mean:.4f}")
        if last or step % math.ceil(self._steps / _CURVE_POINTS) == 0:
            self._curve.append((step, mean))
            self._stretch.clear()
        self._unreported.append(loss)
        late = self._met_at - self._reported_at > _POINT_EVERY_S
        if last or late or step % math.ceil(self._steps / _POINTS) == 0:
            self._report(step, sum(self._unreported) / len(self._unreported))
            self._unreported, self._reported_at = [], self._met_at


def require_finite(loss: float, where: str) -> None:
    if not math.isfinite(loss):
        raise BadInput(f"the loss is {loss} {where}. Lower learning_rate, or check the data.")
