"""Choose the lines of a run's logs that a user has asked for, by task and by rank."""

import re

from trainpool.errors import InputError, did_you_mean, listing
from trainpool.results import RunStatus, TaskExecution
from trainpool.targets.events import metrics_in

_ITERATION = re.compile(r"(?P<task>[^\[]*)(?:\[(?P<index>\d{1,9}(?:\.\d{1,9})*)(?::.*)?\])?", re.S)


class Selection:
    def __init__(self, task: str | None, rank: int | None) -> None:
        """`task` is a name, a path, or an iteration such as `train[1]`."""
        found = _ITERATION.fullmatch(task or "")
        self._given, self._rank = task, rank
        # KFP names a task after its function, with dashes.
        self._task = re.sub("[_ ]", "-", (found["task"] if found else task or "").lower())
        self._index = list(map(int, found["index"].split("."))) if found and found["index"] else []
        # The ranks that have printed, and the tasks whose every line is their one process's.
        self._seen: set[int] = set()
        self._single: set[str] = set()
        self._is_rank_known = rank is None
        if rank is not None and rank < 0:
            raise InputError(f"--rank {rank}: ranks count from 0.")

    def executions(self, status: RunStatus, is_last: bool) -> list[TaskExecution]:
        """Raises once it is certain that what was asked for does not exist."""
        own = [e for e in status.executions if self._task in ("", *_names(e))]
        names = {e.task for e in own} | {name for name in status.tasks if self._task in ("", name)}
        # Vertex AI lists a task only once it has come to it.
        is_whole = is_last or any(task.world_size for task in status.tasks.values())
        if self._given and not names and is_whole:
            near, known = did_you_mean(self._task, status.tasks), listing(status.tasks) or "none"
            raise InputError(
                f"run {status.id} has no task {self._given}.{near} Its tasks: {known}."
            )
        chosen = [each for each in own if each.index[: len(self._index)] == self._index]
        if self._index and not chosen and is_last:
            known = listing(dict.fromkeys(each.label for each in own)) or "none"
            raise InputError(f"run {status.id} has no {self._given}. It has {known}.")
        sizes = {name: size for name in names if (size := status.tasks[name].world_size)}
        self._single = {name for name, size in sizes.items() if size == 1}
        if sizes and self._rank is not None:
            self._is_rank_known = self._rank < max(sizes.values())
            # A task whose size the run decides may have more.
            if not self._is_rank_known and sizes.keys() == names:
                raise self._no_rank(status, max(sizes.values()) - 1)
        return chosen

    def has(self, execution: TaskExecution, rank: int | None, text: str) -> bool:
        if self._rank is None:
            return True
        if rank is None:
            return self._rank == 0 and (execution.task in self._single or bool(metrics_in(text)))
        self._seen.add(rank)
        return rank == self._rank

    def conclude(self, status: RunStatus) -> None:
        """A platform does not say how many ranks there are, but the log does."""
        if self._is_rank_known or self._rank in self._seen:
            return
        if self._seen:
            raise self._no_rank(status, max(self._seen))
        raise InputError(f"no rank has printed anything in run {status.id}. Leave out --rank.")

    def _no_rank(self, status: RunStatus, highest: int) -> InputError:
        ranks = f"Its ranks are 0 to {highest}" if highest else "Its one rank is 0"
        return InputError(
            f"{self._given or f'run {status.id}'} has no line of rank {self._rank}. {ranks}."
        )


def _names(execution: TaskExecution) -> tuple[str, ...]:
    return execution.task, execution.path, execution.label.partition("[")[0]
