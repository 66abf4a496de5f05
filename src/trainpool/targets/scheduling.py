"""What a platform's schedules must be able to do, and what the platforms share in making one."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from trainpool.errors import TrainpoolError
from trainpool.ir.pipeline import Pipeline
from trainpool.results import Schedule
from trainpool.targets.service import Failure, once

T = TypeVar("T")
_LOG = logging.getLogger("trainpool")


@dataclass(frozen=True)
class ScheduleRequest:
    pipeline: Pipeline
    parameters: Mapping[str, Any]
    # The same for the same request, so that a repeated one makes no second schedule.
    name: str
    # Five fields of numbers, lists, ranges and steps. Sunday is 0.
    cron: str
    # An IANA name, or None where the user gave none.
    timezone: str | None
    allow_overlap: bool
    catch_up: bool
    cache: bool


class Schedules(Protocol):
    """Its results have no `next_times`."""

    def check(self, request: ScheduleRequest) -> None:
        """Refuse what the platform cannot honour, before anything is uploaded."""

    def create(self, request: ScheduleRequest) -> Schedule:
        """Make exactly one, or return the one that has this name already."""

    def all(self) -> Iterator[Schedule]: ...

    def get(self, schedule_id: str) -> Schedule: ...

    def set_paused(self, schedule_id: str, is_paused: bool) -> Schedule: ...

    def delete(self, schedule_id: str) -> None: ...


def caching_for(request: ScheduleRequest, target: str, configured: bool | None) -> bool | None:
    """The cache never expires, so with it a run whose inputs are the same would train nothing."""
    if configured and not request.cache:
        _LOG.warning("scheduled runs ignore %s.enable_caching, unless you pass --cache", target)
    if configured is False and request.cache:
        _LOG.warning("--cache has no effect while %s.enable_caching is false", target)
    return configured if request.cache else False


def create_once(
    send: Callable[[], T],
    may_pass: Callable[[Failure], bool],
    named: Callable[[], Sequence[T]],
    remove: Callable[[T], None],
) -> T:
    """A platform chooses the id, and so cannot refuse a repeat.

    `named` gives the schedules with the new one's name, oldest first.
    """
    doubt = "the schedule may exist. The same command again makes no second one."
    made = once(send, lambda: next(iter(named()), None), may_pass, doubt)
    # A request that seemed lost may have arrived late, or another user may have sent one.
    try:
        oldest, *twins = named() or [made]
        for twin in twins:
            remove(twin)
    except TrainpoolError as error:
        _LOG.warning("check for a twin with `trainpool schedule list`, because %s", error)
        return made
    return oldest
