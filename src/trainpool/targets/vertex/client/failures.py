"""Find in Cloud Logging why a task failed."""

import itertools
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from trainpool.runtime.specs.verdict import ABSENT, PRIMARY_LOST, STOPPED, UNREADY
from trainpool.targets.events import last_words
from trainpool.targets.service import Failure, is_transient
from trainpool.targets.vertex.client.cloud_logging import PLATFORM, PRIMARY, CloudLogging, Entry
from trainpool.targets.vertex.client.task_tree import JOB_NAME, Node, error_of

# Each task costs reads of the project's quota, and a sweep may fail a hundred times over.
_MOST_TASKS, _MOST_PAGES, _MOST_ENTRIES = 3, 10, 3000
# A report further from the end of a replica's log is that of an earlier attempt.
_END_LINES, _PLATFORM_LINES = 200, 3
_ASK_AGAIN_S = 60.0
_BLAMED = re.compile(r"[Tt]he replica (workerpool\d+-\d+)")
# With these, the fault lies with another replica.
_ECHOES = (STOPPED, PRIMARY_LOST, ABSENT, UNREADY)


@dataclass(frozen=True)
class Explanation:
    text: str = ""
    # That of the runtime's verdict, and None without a verdict.
    cause: str | None = None
    # The log was read, and no replica has written to it.
    never_ran: bool = False


class Failures:
    """Of one run. Once a failed task's log is complete, it is not read again."""

    def __init__(self, logs: CloudLogging, project: str) -> None:
        self._logs, self._project = logs, project
        # By the task's id.
        self._causes: dict[str, Explanation] = {}
        # Why no log can be read, and until when. The tasks' logs are all as easy to read.
        self._problem, self._problem_until = "", -math.inf

    def explain(self, failed: Sequence[Node], has_ended: bool) -> dict[str, Explanation]:
        with_logs = [node for node in failed if node.attempts or node.launched]
        words = {}
        for node in sorted(with_logs, key=lambda node: node.ended or math.inf)[:_MOST_TASKS]:
            if node.id not in self._causes and time.monotonic() >= self._problem_until:
                try:
                    self._look_up(node, has_ended)
                except Failure as error:
                    pause_s = _ASK_AGAIN_S if is_transient(error) else math.inf
                    self._problem, self._problem_until = str(error), time.monotonic() + pause_s
            if node.id in self._causes:
                words[node.id] = self._causes[node.id]
            elif time.monotonic() < self._problem_until:
                return {**words, node.id: Explanation(self._problem)}
        return words

    def _look_up(self, node: Node, has_ended: bool) -> None:
        """While the run goes on, a log that may be incomplete is left for a later poll."""
        ended, began = node.ended, time.time()
        if not has_ended and self._logs.settled_at(ended) > began:
            return
        found = self._cause(node)
        # Only a reply tells Google's time.
        if (settled := self._logs.settled_at(ended)) > began:
            time.sleep(max(0.0, settled - time.time()))
            found = self._cause(node)
        self._causes[node.id] = found

    def _cause(self, node: Node) -> Explanation:
        name = node.task.name if node.task else node.name
        entries = self._end_of(node, (node.attempts or node.launched)[-1])
        if node.launches:
            named = JOB_NAME.findall(" ".join(line for each in entries for line in each.lines))
            for job in (named or node.launched)[-1:]:
                # Vertex's error is about the launcher's replica, not one of this job's.
                if (found := cause_in(name, self._end_of(node, job), "")).text:
                    return found
        return cause_in(name, entries, error_of(node.detail))

    def _end_of(self, node: Node, job: str) -> list[Entry]:
        """Oldest first."""
        entries: list[Entry] = []
        pages = self._logs.of_job(self._project, job, node.created, "desc")
        for page in itertools.islice(pages, _MOST_PAGES):
            entries += page
            if len(entries) >= _MOST_ENTRIES:
                break
        return entries[::-1]


def cause_in(task: str, entries: Sequence[Entry], said: str) -> Explanation:
    """The last words of the replica that failed first, and then the platform's own."""
    logs: dict[str, list[str]] = {}
    for entry in entries:
        logs.setdefault(entry.replica, []).extend(entry.lines)
    platform = logs.pop(PLATFORM, [])
    found = {replica: last_words(task, lines[-_END_LINES:]) for replica, lines in logs.items()}
    ends = {replica: words for replica, words in found.items() if words.lines}
    blamed = [each for each in _BLAMED.findall(" ".join([*platform, said]))[::-1] if each in ends]
    # The primary's report is the group's verdict. Without one, the first to fall silent knows most.
    last_written = {entry.replica: entry.written for entry in entries}
    replicas = sorted(ends, key=lambda r: (r != PRIMARY, last_written[r]))
    reports = [(ends[r].lines, verdict.cause) for r in replicas if (verdict := ends[r].verdict)]
    for lines, own in reports:
        if own not in _ECHOES:
            return Explanation("\n".join(lines), own)
    silent = [replica for replica in [*blamed, *replicas] if not ends[replica].verdict]
    lines, cause = reports[0] if reports else ([], None)
    if silent and (silent[0] in blamed or not reports):
        lines = [f"The log of {silent[0]} ends with:", *(f"  {at}" for at in ends[silent[0]].lines)]
        cause = None
    errors = [line for e in entries if e.replica == PLATFORM and e.is_error for line in e.lines]
    told = errors if errors or lines else platform
    news = [line for line in dict.fromkeys(told) if line not in said]
    logged = (f"Vertex logged: {line[:500]}" for line in news[-_PLATFORM_LINES:])
    return Explanation("\n".join([*lines, *logged]), cause, never_ran=not lines)
