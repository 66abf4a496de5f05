"""Tell, from inside a rank, whether its training has anything to do with the other ranks'.

The probe loads this file beside itself once torch is there. It reports a state:

- `backward`: it has made a backward pass, and is in no process group with all ranks.
- `alone`: the same, and it has taken an optimizer step or saved the model.
- `apart`: it takes steps in a group, in which nothing has moved but a few numbers for a log.
- `together`: anything else, and whatever cannot be told. From then on nothing is watched.
"""

from __future__ import annotations

import atexit
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_OTHER_TRANSPORTS = ("horovod", "mpi4py", "torch_xla", "hivemind", "torchft", "bagua", "ray")
_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers.trainer", "accelerate.accelerator")
_COLLECTIVES = ("allreduce", "allgather", "broadcast", "reduce", "gather", "scatter", "barrier")
_POINT_TO_POINT = ("send", "recv", "recv_anysource")
# More than any log needs, and less than a compressed gradient has.
_FEW, _SHARE = 64, 1000


class Exchanges:
    def __init__(self, report: Callable[[str], None], count: Callable[[], int | None]) -> None:
        """`count` gives the collectives so far, with those that Python does not see."""
        self._torch = sys.modules["torch"]
        self._report, self._count = report, count
        self._state, self._in_group, self._has_backward = "", False, False
        self._originals: list[tuple[Any, str, Any, Any]] = []
        # The collectives that are accounted for; the numbers moved in this step; and how many
        # would be no log.
        self._known, self._moved, self._enough = 0, 0.0, float("inf")
        self._watch(self._torch.autograd, "backward", self._on_backward)
        sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(self._on_step)
        atexit.register(self._look)

    def on_group(self, has_all_ranks: bool) -> None:
        """The default group is made or destroyed."""
        self._look()
        if has_all_ranks and not self._in_group:
            self._in_group = True
            self._known = self._count() or 0
            self._set("joined")
            for name in (*_COLLECTIVES, *_POINT_TO_POINT):
                watcher = functools.partial(self._on_collective, name)
                self._watch(self._torch.distributed.ProcessGroup, name, watcher)

    def _set(self, state: str) -> None:
        if self._state in (state, "together"):
            return
        self._state = state
        framework = next((name for name in _FRAMEWORKS if name in sys.modules), "torch")
        self._report(f"{state} {framework}")
        while state == "together" and self._originals:
            owner, name, ours, original = self._originals.pop()
            # A library may have wrapped it since.
            if vars(owner)[name] is ours:
                setattr(owner, name, original)

    def _watch(self, owner: Any, name: str, watcher: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def watched(*args: Any, **options: Any) -> Any:
            if self._state == "together" or self._torch.compiler.is_compiling():
                return original(*args, **options)
            return watcher(functools.partial(original, *args, **options))

        if self._state != "together":
            self._originals.append((owner, name, watched, vars(owner)[name]))
            setattr(owner, name, watched)

    def _on_backward(self, call: Any) -> Any:
        if not self._has_backward:
            self._has_backward = True
            # What came before, such as a broadcast of the first weights, is no training.
            self._known = self._count() or 0
            if not self._in_group:
                self._set("backward")
                self._watch(self._torch.nn.Module, "state_dict", self._on_save)
        return call()

    def _on_save(self, call: Any) -> Any:
        if not self._in_group:
            self._set("together" if _has_other_transport() else "alone")
        return call()

    def _on_step(self, optimizer: Any, *_: Any) -> None:
        if self._state == "together" or self._torch.compiler.is_compiling():
            return
        if _has_other_transport() or (self._in_group and not self._has_backward):
            self._set("together")
        elif not self._in_group:
            self._set("alone")
        else:
            if self._state != "apart":
                self._measure([p for group in optimizer.param_groups for p in group["params"]])
            self._look()
            self._moved = 0

    def _measure(self, parameters: list[Any]) -> None:
        size = sum(p.numel() for p in parameters if p.grad is not None)
        self._enough = min(size, max(_FEW, size / _SHARE))
        is_sharded = any(hasattr(p, "device_mesh") for p in parameters)
        self._set("together" if is_sharded else "apart")

    def _look(self) -> None:
        if self._state == "apart":
            count = self._count()
            if count is None or count > self._known or self._moved >= self._enough:
                self._set("together")

    def _on_collective(self, name: str, call: Any) -> Any:
        before = self._count() or 0
        result = call()
        self._known += (self._count() or 0) - before
        if self._has_backward and name != "barrier":
            tensors = list(self._tensors([*call.args, *call.keywords.values()]))
            if name in _POINT_TO_POINT or _is_inside_model() or any(t.ndim > 1 for t in tensors):
                self._set("together")
            # Objects travel as bytes.
            self._moved += max(
                (t.numel() * min(t.element_size() / 4, 1) for t in tensors), default=0
            )
            self._look()
        return result

    def _tensors(self, values: Any) -> Iterator[Any]:
        for value in values:
            if isinstance(value, (list, tuple)):
                yield from self._tensors(value)
            elif isinstance(value, self._torch.Tensor):
                yield value


def _has_other_transport() -> bool:
    rpc = sys.modules.get("torch.distributed.rpc.api")
    uses_rpc = getattr(rpc, "_is_current_rpc_agent_set", bool)()
    return uses_rpc or any(name in sys.modules for name in _OTHER_TRANSPORTS)


def _is_inside_model() -> bool:
    """On a GPU, the backward pass has a thread of its own."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name not in ("forward", "backward", "_call_impl"):
        frame = frame.f_back
    return bool(frame) or threading.current_thread() is not threading.main_thread()
