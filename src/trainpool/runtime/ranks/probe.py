"""Report on a rank from inside it, with no change to the user's code.

A site hook in the ranks' Python. It leaves files that start with the stem in
$_TRAINPOOL_PROBE: `.pid`; `.raised` for an uncaught exception; among several ranks `.state`
and `.waits`; and, where hangs are watched for, `.progress`, `.collectives`
and `.stack`.
"""

from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False  # Importing typing would slow every start.
if TYPE_CHECKING:
    from typing import Any

STEM = "_TRAINPOOL_PROBE"
INTERVAL = "_TRAINPOOL_PROBE_INTERVAL"
WORLD_SIZE = "_TRAINPOOL_PROBE_WORLD_SIZE"
_C10D = "torch.distributed.distributed_c10d"
EXCHANGES = "_trainpool_exchanges"
_WATCHED = {
    "torch": "compiler",
    "torch.autograd": "backward",
    "torch.compiler": "is_compiling",
    "torch.optim.optimizer": "register_optimizer_step_pre_hook",
}
_TAKEN = "_TRAINPOOL_PROBE_TAKEN"


def _leave(path: str, text: str) -> None:
    try:
        with open(f"{path}.{os.getpid()}", "w", errors="replace") as file:
            file.write(text)
        os.replace(file.name, path)
    except OSError:
        return


def _record_exceptions(stem: str) -> None:
    pid, previous = os.getpid(), sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: object) -> None:
        if os.getpid() == pid:
            import traceback

            lines = traceback.format_exception(kind, error, error.__traceback__)
            _leave(f"{stem}.raised", "".join(lines))
        previous(kind, error, error.__traceback__)

    sys.excepthook = hook


class _GroupWatcher:
    """It finds no module, but is asked at each import, and so learns when torch has loaded."""

    def __init__(self, stem: str, world_size: int) -> None:
        self._stem, self._world_size, self._watching = stem, world_size, False
        # Whoever holds this keeps the sampling thread out of torch.
        self.sampling: Any = None

    def find_spec(self, *_: object) -> None:
        c10d = sys.modules.get(_C10D)
        loaded = hasattr(c10d, "_update_default_pg") and all(
            hasattr(sys.modules.get(module), name) for module, name in _WATCHED.items()
        )
        if loaded and not self._watching:
            self._watching = True
            self._watch(c10d)

    def _watch(self, c10d: Any) -> None:
        import atexit

        own: Any = {"__name__": EXCHANGES}
        with open(os.path.join(os.path.dirname(__file__), f"{EXCHANGES}.py")) as file:
            exec(compile(file.read(), file.name, "exec"), own)
        exchanges = own["Exchanges"](lambda text: _leave(f"{self._stem}.state", text), _collectives)
        update = c10d._update_default_pg

        def update_default_group(group: Any) -> None:
            update(group)
            is_whole = hasattr(group, "size") and group.size() >= self._world_size
            exchanges.on_group(is_whole)
            if is_whole and not self.sampling and os.environ.get("TORCH_FR_BUFFER_SIZE") != "0":
                self.sampling = _thread.allocate_lock()
                # A thread that is inside torch when the interpreter ends can abort it.
                atexit.register(self.sampling.acquire, True, 1)
                _thread.start_new_thread(_sample_waits, (self._stem, self.sampling))

        c10d._update_default_pg = update_default_group


def _counts(recorder: str, stage: str) -> tuple[int, int]:
    """Over all groups, the numbers of the last collectives to reach `stage`, and to complete."""
    import json

    dump = getattr(sys.modules["torch"]._C._distributed_c10d, f"_dump_{recorder}_trace_json", None)
    begun = done = 0
    for group in json.loads(dump(False, False)).get("pg_status", {}).values() if dump else ():
        last = max(int(group["last_completed_collective"]), 0)
        begun, done = begun + max(int(group[f"last_{stage}_collective"]), last), done + last
    return begun, done


def _sample_waits(stem: str, sampling: Any) -> None:
    """Each second, leave five totals.

    They are the seconds watched, the seconds in collectives by a loose and by a strict rule, the
    collectives completed, and whether any overlapped. Overlapping ones can complete out of order,
    and gloo's numbers then show one in flight until the next begins. So the strict rule counts a
    stretch only if a lone enqueue opens it, or a lone completion closes it.
    """
    import random
    import time

    jitter, began = random.Random(), time.monotonic()
    loose = strict = unsure = cost_s = left_at = 0.0
    last, sure, overlapped = (0, 0), False, False
    while True:
        # Out of step with the training, and at most 0.5% of a core however large the dump.
        pause_s = max(0.04, 200 * cost_s) * (0.5 + jitter.random())
        time.sleep(pause_s)
        with sampling:
            since = time.thread_time()
            try:
                gloo, nccl = _counts("fr", "enqueued"), _counts("nccl", "started")
            except Exception:  # Another torch, with another recorder.
                return
            cost_s += (time.thread_time() - since - cost_s) / 50
        if gloo != last:
            if gloo[0] == last[0]:
                strict += unsure
            last, sure, unsure = gloo, gloo[1] == last[1], 0
        overlapped |= gloo[0] - gloo[1] > 1
        # Time in which this thread could not run is not counted: a rank that waits frees the GIL.
        if nccl[0] > nccl[1] or (sure and gloo[0] > gloo[1]):
            loose, strict = loose + pause_s, strict + pause_s
        elif gloo[0] > gloo[1]:
            loose, unsure = loose + pause_s, unsure + pause_s
        if (now := time.monotonic() - began) > left_at + 1:
            left_at = now
            _leave(f"{stem}.waits", str([now, loose, strict, gloo[1] + nccl[1], int(overlapped)]))


def _collectives() -> int | None:
    """How many collectives this process has reached. It stands still when one does not return."""
    count = 0
    try:
        for group in list(sys.modules[_C10D]._world.pg_map):
            for device in group._device_types:
                count += group._get_backend(device)._get_sequence_number_for_group()
    except Exception:  # No torch yet, or a backend that keeps no count.
        return None
    return count


def _report_progress(stem: str, interval_s: float) -> None:
    import time

    seen = None
    while True:
        # Importing counts, so that a slow start is not taken for a hang.
        state = (len(sys.modules), _collectives())
        if state != seen:
            seen = state
            _leave(f"{stem}.progress", f"{os.getpid()} {state}")
            if state[1]:
                _leave(f"{stem}.collectives", str(state[1]))
        time.sleep(interval_s)


def start() -> None:
    stem = os.environ.get(STEM, "")
    if not os.path.isdir(os.path.dirname(stem)):
        return
    # Only the first Python below the launcher is the rank; later ones are its helpers.
    first = os.environ.setdefault(_TAKEN, str(os.getpid())) == str(os.getpid())
    if first:
        _leave(f"{stem}.pid", str(os.getpid()))
        _record_exceptions(stem)
    if WORLD_SIZE in os.environ:
        sys.meta_path.insert(0, _GroupWatcher(stem, int(os.environ[WORLD_SIZE])))
    if INTERVAL in os.environ:
        import faulthandler
        import signal

        _thread.start_new_thread(_report_progress, (stem, float(os.environ[INTERVAL])))
        if first:
            # SIGURG is ignored by default, and faulthandler answers even while the GIL is held.
            stack = os.open(f"{stem}.stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            faulthandler.register(signal.SIGURG, stack, all_threads=True)
