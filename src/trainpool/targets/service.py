"""Send requests to a platform's API: again while a failure may pass, or only once in effect."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from trainpool.errors import TrainpoolError

T = TypeVar("T")
_LOG = logging.getLogger("trainpool")


class Failure(TrainpoolError):
    """Of one request. `status` is HTTP's, or 0 without an answer. `said` is the service's text."""

    def __init__(self, text: str, status: int = 0, said: str = "", wait_s: float = 0.0) -> None:
        super().__init__(text)
        self.status, self.said, self.retry_after_s = status, said, wait_s


def is_in_doubt(failure: Failure) -> bool:
    """Whether the request may have been carried out. 501 is for a route that the server lacks."""
    return not failure.status or (failure.status >= 500 and failure.status != 501)


def is_transient(failure: Failure) -> bool:
    return is_in_doubt(failure) or failure.status == 429


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        if failure.status not in statuses:
            raise


def patiently(
    send: Callable[[], T],
    may_pass: Callable[[Failure], bool] = is_transient,
    patience_s: float = 60.0,
    pauses_s: tuple[float, float] = (0.25, 8.0),
) -> T:
    """Pauses double from the first to the longest."""
    deadline, (pause_s, longest_s) = time.monotonic() + patience_s, pauses_s
    while True:
        try:
            return send()
        except Failure as failure:
            wait_s = max(pause_s, failure.retry_after_s)
            if not may_pass(failure) or time.monotonic() + wait_s > deadline:
                raise
            _LOG.debug("asking again after the status %d", failure.status)
        time.sleep(wait_s)
        pause_s = min(longest_s, 2 * pause_s)


def once(
    send: Callable[[], T],
    look: Callable[[], T | None],
    may_pass: Callable[[Failure], bool],
    doubt: str = "",
) -> T:
    """From the first lost answer on, each failure is followed by a `look` for what was wanted.

    `doubt` is the warning for a user who is left without knowing.
    """
    is_open = False

    def attempt() -> T:
        nonlocal is_open
        try:
            return send()
        except Failure as failure:
            is_open |= is_in_doubt(failure)
            if is_open and (found := look()):
                return found
            raise

    try:
        return patiently(attempt, may_pass)
    except (TrainpoolError, KeyboardInterrupt) as error:
        if doubt and (is_open or isinstance(error, KeyboardInterrupt)):
            _LOG.warning("%s", doubt)
        raise
