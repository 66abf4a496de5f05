"""Run a function over batches on all cores, in order, with only a few batches in memory."""

from __future__ import annotations

import gc
import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

# One process reads the rows, and cannot feed more.
_MOST = 16
# Starting processes costs more than this many batches do.
_ALONE = 4
_function: Any = None


def cores() -> int:
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return min(len(usable) or os.cpu_count() or 1, _MOST)


def mapped(function: Callable[[Any], Any], batches: Iterator[Any]) -> Iterator[Any]:
    count = cores()
    yield from map(function, itertools.islice(batches, _ALONE if count > 1 else None))
    first = list(itertools.islice(batches, 1))
    if not first:
        return
    # Forked, since a new interpreter would take seconds to import transformers.
    with ProcessPoolExecutor(
        count, multiprocessing.get_context("fork"), _begin, (function,)
    ) as pool:
        waiting: deque[Any] = deque()
        for batch in itertools.chain(first, batches):
            waiting.append(pool.submit(_call, batch))
            if len(waiting) > 2 * count:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _begin(function: Any) -> None:
    global _function
    _function = function
    # The tokenizer's own threads did not survive the fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()
    threading.Thread(target=_end_with, args=[multiprocessing.parent_process()], daemon=True).start()


def _end_with(parent: Any) -> None:
    parent.join()
    os._exit(1)


def _call(batch: Any) -> Any:
    return _function(batch)
