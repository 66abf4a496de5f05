"""Wait until something has come about."""

import time
from collections.abc import Callable


def comes_about(condition: Callable[[], bool], within_s: float, every_s: float) -> bool:
    deadline = time.monotonic() + within_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(every_s)
    return True
