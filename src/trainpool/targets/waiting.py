"""Wait for a service: until a request gets through, or until something has come about."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def patiently(
    call: Callable[[], T],
    errors: tuple[type[Exception], ...],
    least_wait_s: Callable[[Exception], float],
    patience_s: float,
    pauses_s: tuple[float, float],
) -> T:
    """Pauses double from the first to the longest. An error that is final asks an infinite wait."""
    deadline, (pause_s, longest_s) = time.monotonic() + patience_s, pauses_s
    while True:
        try:
            return call()
        except errors as error:
            wait_s = max(pause_s, least_wait_s(error))
            if time.monotonic() + wait_s > deadline:
                raise
            logging.getLogger("trainpool").debug("asking again after %s", type(error).__name__)
        time.sleep(wait_s)
        pause_s = min(longest_s, 2 * pause_s)


def comes_about(condition: Callable[[], bool], within_s: float, every_s: float) -> bool:
    deadline = time.monotonic() + within_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(every_s)
    return True
