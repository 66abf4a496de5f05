"""Follow the logs of a run's tasks, with one query for all their jobs and replicas.

Entries are sorted by when they were written, but arrive in another order. So each sweep asks for
what Cloud Logging has *received* since a little before the last one, and drops what it has given.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from trainpool.errors import listing
from trainpool.results import TaskExecution
from trainpool.targets.values import seconds_in
from trainpool.targets.vertex.client.cloud_logging import CloudLogging, Entry, compared, of_jobs
from trainpool.targets.vertex.client.records import Record
from trainpool.targets.vertex.client.task_tree import JOB_NAME

_LOG = logging.getLogger("trainpool")
# How long an entry may take from being received to being found, and from being written to that.
_OVERLAP_S, _DELAY_S = 60.0, 3600.0
# A filter has 20,000 characters at most.
_MOST_JOBS = 500
# Past the minute in which a used-up quota comes back.
_PATIENCE_S = 130.0


@dataclass
class _Job:
    execution_id: str
    is_launcher: bool = False
    has_entries: bool = False
    # Everything received before this has been given, and so have the later entries in `given`.
    floor: float = 0.0
    given: dict[str, float] = field(default_factory=dict)


class VertexLogs:
    """After an error, or a `read` that was not taken to its end, it may repeat lines."""

    interval_s = 5.0

    def __init__(self, logs: CloudLogging, project: str, polled: Callable[[], Record]) -> None:
        self._logs, self._project, self._polled = logs, project, polled
        self._jobs: dict[str, _Job] = {}

    def read(
        self, executions: Sequence[TaskExecution], is_last: bool
    ) -> Iterator[tuple[TaskExecution, str]]:
        wanted = {each.id: each for each in executions}
        if not wanted:
            return
        ended, began = self._find_jobs(wanted), time.time()
        yield from self._look(wanted, is_last)
        if not is_last:
            return
        if ended and (settled := self._logs.settled_at(ended)) > began:
            time.sleep(max(0.0, settled - time.time()))
            yield from self._look(wanted, True)
        self._warn_of_empty_logs(wanted)

    def _find_jobs(self, wanted: dict[str, TaskExecution]) -> float:
        """Returns when the last of those that have ended did, or 0."""
        run, ends = self._polled(), [0.0]
        for node in run.tree.below():
            if node.id in wanted and (node.attempts or node.launched):
                ends.append(node.ended or seconds_in(run.job, "endTime"))
                for number in node.attempts:
                    self._jobs.setdefault(number, _Job(node.id, node.launches))
                for number in node.launched:
                    self._jobs.setdefault(number, _Job(node.id))
        return max(ends)

    def _look(
        self, wanted: dict[str, TaskExecution], is_last: bool
    ) -> Iterator[tuple[TaskExecution, str]]:
        """Also at the jobs that a launcher's log names on the way."""
        done: set[str] = set()
        while left := [
            n for n, job in self._jobs.items() if job.execution_id in wanted and n not in done
        ][:_MOST_JOBS]:
            done.update(left)
            for job, entry in self._sweep({n: self._jobs[n] for n in left}, is_last):
                for line in entry.lines:
                    for number in JOB_NAME.findall(line) if job.is_launcher else []:
                        self._jobs.setdefault(number, _Job(job.execution_id))
                    yield wanted[job.execution_id], line

    def _sweep(self, jobs: dict[str, _Job], is_last: bool) -> Iterator[tuple[_Job, Entry]]:
        began, floor = time.time(), 0.0
        # This ends the sweep even if the jobs write faster than it reads.
        until = began + self._logs.skew_s + _OVERLAP_S
        query = self._query(jobs, None if is_last else until)
        for page in self._logs.search(self._project, query, "asc", _PATIENCE_S):
            # Only a reply tells Google's time.
            floor = floor or min(until, began + self._logs.skew_s) - _OVERLAP_S
            for entry in page:
                job = jobs[entry.job]
                if entry.received >= job.floor and entry.key not in job.given:
                    job.has_entries = True
                    if entry.received >= floor:
                        job.given[entry.key] = entry.received
                    yield job, entry
        for job in jobs.values():
            job.floor = max(job.floor, floor)
            job.given = {key: at for key, at in job.given.items() if at >= job.floor}

    def _query(self, jobs: dict[str, _Job], until: float | None) -> str:
        floors = {number: job.floor for number, job in jobs.items() if job.floor}
        fresh = [number for number in jobs if number not in floors]
        choices = [of_jobs(fresh)] if fresh else []
        if floors:
            floor = min(floors.values())
            # Only `timestamp` has an index.
            since = [compared("timestamp", ">=", floor - _DELAY_S)]
            since.append(compared("receiveTimestamp", ">=", floor))
            choices.append(f"({' AND '.join([of_jobs(floors), *since])})")
        terms = [f"({' OR '.join(choices)})"]
        if created := seconds_in(self._polled().job, "createTime"):
            terms.append(compared("timestamp", ">=", created - _DELAY_S))
        if until:
            terms.append(compared("receiveTimestamp", "<=", until))
        return " AND ".join(terms)

    def _warn_of_empty_logs(self, wanted: dict[str, TaskExecution]) -> None:
        """Vertex itself writes to the log of every job, so an empty one is a missing one."""
        jobs = self._jobs.values()
        empty = {j.execution_id for j in jobs} - {j.execution_id for j in jobs if j.has_entries}
        if labels := [each.label for each in wanted.values() if each.id in empty and each.finished]:
            _LOG.warning(
                "Cloud Logging has nothing of %s. By default it keeps logs for 30 days, and a "
                "project's log router may leave some out.",
                listing(labels, 5),
            )
