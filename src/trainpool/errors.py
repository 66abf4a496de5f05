"""The errors that are meant for users."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainpool.results import RunResult, RunStatus


class TrainpoolError(Exception):
    """Its text gives the place, the cause and the remedy."""

    exit_code = 1


class InputError(TrainpoolError):
    """The config, the pipeline or an argument is wrong. Nothing was started."""

    exit_code = 2


class UnknownAnswer(TrainpoolError):
    """A platform has answered in a way that this release cannot read."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}, which this release does not understand. Upgrade trainpool, or see the run's "
            "page. `trainpool cancel` still works."
        )


class RunFailed(TrainpoolError):
    """A run started and did not succeed. `result` says how far it got."""

    def __init__(self, message: str, result: RunResult | RunStatus) -> None:
        super().__init__(message)
        self.result = result


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a local run, raised once its tasks have stopped."""

    def __init__(self, result: RunResult) -> None:
        super().__init__(result.error)
        self.result = result


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, with a leading space, or nothing."""
    import difflib  # Late, since every launch waits for this module.

    by_folded = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_folded, n=1, cutoff=0.7)
    return f" Did you mean {by_folded[nearest[0]]}?" if nearest else ""


def listing(choices: Iterable[object], most: int = 20) -> str:
    items = [str(choice) for choice in choices]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
