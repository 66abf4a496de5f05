"""What a target's service for runs must be able to do, and what those services share."""

import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from trainpool.ir import loops
from trainpool.ir.first_run import FOR_STEP
from trainpool.ir.graph import CHANNEL
from trainpool.ir.pipeline import Pipeline, Task
from trainpool.packaging.credentials import without_credentials
from trainpool.results import (
    Iteration,
    RunStatus,
    RunSummary,
    State,
    TaskExecution,
    TaskStatus,
    totals,
    worst,
)
from trainpool.runtime.specs.task import HIDDEN
from trainpool.targets.scheduling import Schedules
from trainpool.targets.versions import Versions


class LogReader(Protocol):
    """Reads one run's logs, and remembers how far it has got."""

    # How long to wait between two calls of `read`.
    interval_s: float

    def read(
        self, executions: Sequence[TaskExecution], is_last: bool
    ) -> Iterator[tuple[TaskExecution, str]]:
        """Each line of these executions that was not given before, in bounded memory.

        Lines have no line break, and keep their `[rank N] `. No call follows one with `is_last`.
        """


class Runs(Protocol):
    """Where runs are kept: a platform, or the folders of local runs."""

    def runs(self, state: State | None) -> Iterator[RunSummary]:
        """Newest first, fetched as they are asked for. `state` only lets it leave others out."""

    def url(self, run_id: str) -> str: ...

    def status(self, run_id: str, results: bool = True) -> RunStatus:
        """Without `results`, it may leave out the outputs that are slow to find."""

    def log_reader(self, run_id: str) -> LogReader: ...

    def cancel(self, run_id: str) -> None: ...


class Client(Runs, Protocol):
    """A service that runs whole pipelines."""

    def check(self, pipeline: Pipeline) -> None:
        """Refuse what it can, before anything is uploaded."""

    def submit(self, pipeline: Pipeline, parameters: Mapping[str, Any]) -> str:
        """Start exactly one run, and return its id."""

    def retry(self, run_id: str, edited: tuple[Pipeline, Mapping[str, Any]] | None) -> str:
        """Run what a failed or cancelled run has not finished, and return that run's id.

        With `edited`, another pipeline and its parameters take the place of the run's own.
        """

    def schedules(self) -> Schedules: ...

    def versions(self) -> Versions: ...


@runtime_checkable
class FallsBack(Protocol):
    """A client of a platform on which no step of ours can try a task's fallbacks."""

    def fall_back(self, status: RunStatus) -> str | None:
        """After each poll. Where the run has ended for want of capacity, the id of a new one."""


def new_run_name(pipeline: Pipeline) -> str:
    stem = re.sub(r"^[^a-z]+|[^a-z0-9-]+", "", pipeline.name.lower())[:80] or "run"
    return f"{stem}-{time.strftime('%Y%m%d%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


def status_from(run: RunSummary, url: str, target: str) -> RunStatus:
    """What a list of runs tells too."""
    shared = ("pipeline", "started", "finished", "parameters", "git")
    return RunStatus(run.id, url, run.state, target=target, **{k: getattr(run, k) for k in shared})


def described(execution: TaskExecution, task: Task | None) -> TaskExecution:
    """With its label, and only those inputs that are the user's and no credentials."""
    given = execution.parameters.items()
    own = {k: v for k, v in given if not k.startswith((HIDDEN, CHANNEL, FOR_STEP))}
    own = without_credentials(own)
    label = loops.label(task or Task(Pipeline({}), execution.task, {}, None), execution.index, own)
    path = execution.path or (task.path if task else "")
    return replace(execution, parameters=own, label=label, path=path)


def sum_up(
    run: RunStatus, executions: Iterable[TaskExecution], others: Mapping[str, State] | None = None
) -> RunStatus:
    """Add the `described` executions to what is known of the run, with the first failure first.

    Where a task was tried again, its latest execution counts. `others` have no execution yet.
    """
    ordered = sorted(executions, key=lambda each: (each.started or "~", each.task, each.index))
    latest = latest_of(ordered)
    by_task: dict[str, list[TaskExecution]] = {}
    for each in latest:
        by_task.setdefault(each.task, []).append(each)
    tasks = {name: TaskStatus(state) for name, state in (others or {}).items()}
    for name, own in by_task.items():
        ran = [each for each in own if each.state != "skipped"]
        cached = bool(ran) and all(each.cached for each in ran)
        state, used = worst(each.state for each in own), totals(each.usage for each in own)
        outputs = next((e.outputs for e in reversed(own) if e.state == "succeeded"), {})
        tasks[name] = TaskStatus(state, cached, iterations_of(own), outputs=outputs, **used)
    failed = sorted((each for each in latest if each.error), key=lambda e: e.finished or "~")
    # The runtime's report begins with the task's name.
    named = (
        e.error if str(e.error).startswith(f"{e.label} ") else f"{e.label}: {e.error}"
        for e in failed
    )
    return replace(
        run,
        tasks=dict(sorted(tasks.items())),
        error="\n".join(filter(None, [run.error, *named])).strip() or None,
        parameters=without_credentials(run.parameters),
        executions=ordered,
    )


def latest_of(ordered: Iterable[TaskExecution]) -> list[TaskExecution]:
    """Less those that failed and were tried again. Sub-pipelines may repeat a task's name."""
    kept: dict[tuple[str, tuple[int, ...]], list[TaskExecution]] = {}
    for each in ordered:
        same = kept.setdefault((each.task, tuple(each.index)), [])
        same[:] = [old for old in same if not _replaces(each, old)] + [each]
    return [each for same in kept.values() for each in same]


def _replaces(new: TaskExecution, old: TaskExecution) -> bool:
    is_same = bool(new.path) and (new.path, new.parameters) == (old.path, old.parameters)
    return is_same and old.state in ("failed", "cancelled")


def iterations_of(executions: Sequence[TaskExecution]) -> list[Iteration] | None:
    """All of them, where a loop or several sub-pipelines give one name to more than one."""
    if not any(each.index or each.label != executions[0].label for each in executions):
        return None
    ordered = sorted(executions, key=lambda each: (each.path, each.index))
    return [Iteration(e.parameters, e.state, e.outputs, e.label) for e in ordered]
