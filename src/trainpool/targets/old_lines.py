"""Give the fields of events for the lines of the runtimes that wrote no events.

Compiled files carry their runtime, so these wordings are fixed for good, whatever ours become.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from trainpool.runtime.ranks.metrics_log import fields_of
from trainpool.runtime.specs import verdict as causes

_OURS = "[trainpool] "
FOR_PROGRAMS = tuple(f"{_OURS}{kind} " for kind in ("metrics", "usage", "output"))
_REPORT_LINES, _LINE_LENGTH = 60, 1000
_REPORT = re.compile(r".*? (failed( on |:)|was stopped\b)")
_AGAIN = re.compile(r"restarting all ranks \(|waiting for the platform to bring the replica back")
_GONE = re.compile(r"((?:replica (\d{1,9})|a replica) is gone); (starting it again)")
_PREEMPTED = re.compile(r"(the job was preempted, .*?)\. (.*)")
_CAUSES = {
    causes.STOPPED: r"\S+ was stopped(?: by \w+ on replica (\d{1,9}))?",
    causes.REPLICA_LOST: r".*replica (\d{1,9}): the (?:replica|machine) was lost",
    causes.PRIMARY_LOST: r".*the primary was lost()",
    causes.ABSENT: r"\S+ failed[^:]*: after \S+ s \(join_timeout\) it was still waiting for "
    r"(?:.*?\(not connected\)|the primary)()",
    causes.UNREADY: r".*\(join_timeout\)()",
}


def data_event(line: str) -> dict[str, Any]:
    """For a line that begins with one of FOR_PROGRAMS."""
    kind, _, rest = line.removeprefix(_OURS).partition(" ")
    if kind == "metrics":
        stamp, _, text = rest.partition(" ")
        return {"version": 1, "kind": kind, "time": stamp, **fields_of(text or " ")}
    values = json.loads(rest)
    return {"version": values["version"] if kind == "usage" else 1, "kind": kind, "values": values}


def verdict(task: str, log: Sequence[str]) -> dict[str, Any] | None:
    # A replica's two streams may be collected apart, so other lines can fall inside its report.
    lines = [line for line in log if not line.startswith(("[rank ", _OURS))]
    for number in reversed(range(len(lines))):
        if lines[number].startswith((f"{task} failed", f"{task} was stopped")):
            return _reported("verdict", lines[number:])
    return None


class Restarts:
    def __init__(self) -> None:
        # The latest report of a failure, which a restart may follow.
        self._report: list[str] = []

    def read(self, line: str) -> dict[str, Any] | None:
        """For each line that is no rank's."""
        text = line[:_LINE_LENGTH].removeprefix(_OURS)
        if not line.startswith(_OURS):
            self._report += [text] if self._report else []
            # A traceback's end says the most.
            if len(self._report) > _REPORT_LINES:
                self._report[_REPORT_LINES // 2 : _REPORT_LINES // 2 + 2] = ["..."]
        elif _AGAIN.match(text):
            report, self._report = self._report or ["The log does not give the cause."], []
            return {**_reported("restart", report), "action": text}
        elif found := _GONE.match(text):
            fields = {"text": found[1], "replica": found[2] and int(found[2]), "action": found[3]}
            return {"kind": "restart", "by": "supervisor", "cause": causes.REPLICA_LOST, **fields}
        elif found := _PREEMPTED.match(text):
            fields = {"text": found[1], "action": found[2]}
            return {"kind": "restart", "by": "launcher", "cause": causes.STOPPED, **fields}
        elif _REPORT.match(text) and not text.startswith("warning: "):
            self._report = [text]
        return None


def _reported(kind: str, report: Sequence[str]) -> dict[str, Any]:
    fields = {"kind": kind, "text": "\n".join(report)}
    for cause, pattern in _CAUSES.items():
        if found := re.match(pattern, report[0]):
            return {**fields, "cause": cause, "replica": int(found[1]) if found[1] else None}
    return fields
