"""Gather what the report shows from one execution's log, in bounded memory."""

import re
from collections import Counter
from dataclasses import dataclass

from trainpool.runs.log_lines import split_rank
from trainpool.runs.metrics import Metrics, is_metrics
from trainpool.runs.report.curves import Curve
from trainpool.runs.usage import UsageLines, is_usage

_OURS = "[trainpool] "
_WARNING = f"{_OURS}warning: "
_MOST_METRICS, _MOST_RESTARTS, _MOST_WARNINGS = 500, 100, 50
_CAUSE_LINES, _LINE_LENGTH = 60, 1000
_CAUSE = re.compile(r".*? (failed( on |:)|was stopped\b)")
_RESTART = re.compile(r"restarting all ranks \(|waiting for the platform to bring the replica back")
_GONE = re.compile(r"(?:(replica \d+)|a replica) is gone; starting it again")
_PREEMPTED = "the job was preempted, "
_LOSS = re.compile(r"(replica \d+): the replica was lost|was stopped by \w+ on (replica \d+)")


@dataclass
class Restart:
    # The last step that was logged before it.
    step: float | None
    cause: str
    detail: str
    action: str
    # The coordinator and the platform may each tell of one lost replica. This is set while only
    # one of them has: whether that was the coordinator, and the replica if it was named.
    loss: tuple[bool, str | None] | None = None


class Findings:
    def __init__(self) -> None:
        self.curves: dict[str, Curve] = {}
        self.restarts: list[Restart] = []
        self.restart_count = 0
        self.warnings: Counter[str] = Counter()
        self.usage = UsageLines()
        self._metrics = Metrics(self._warn)
        self.step: float | None = None
        # The latest report of a failure, which a restart may follow.
        self._cause: list[str] = []
        self._in_cause = False

    @property
    def cause(self) -> str:
        """The report of a failure that no restart followed."""
        return "\n".join(self._cause)

    def read(self, line: str) -> None:
        if is_usage(line):
            self.usage.feed(line)
        elif line.startswith(_OURS):
            self._read_metrics(line) if is_metrics(line) else self._read_own(line[:_LINE_LENGTH])
        elif line.startswith("[rank "):
            if _WARNING in line and (text := split_rank(line)[1]).startswith(_WARNING):
                self._warn(text[len(_WARNING) : _LINE_LENGTH])
        elif self._in_cause:
            self._cause.append(line[:_LINE_LENGTH])
            # A traceback's end says the most.
            if len(self._cause) > _CAUSE_LINES:
                self._cause[_CAUSE_LINES // 2 : _CAUSE_LINES // 2 + 2] = ["..."]

    def _read_metrics(self, line: str) -> None:
        if not (point := self._metrics.parse(line)):
            return
        self.step = point.step
        for name, value in point.values.items():
            if name not in self.curves:
                if len(self.curves) == _MOST_METRICS:
                    self.warnings[f"only the first {_MOST_METRICS} metrics are shown."] = 1
                    continue
                self.curves[name] = Curve()
            self.curves[name].add(point.step, value)

    def _read_own(self, line: str) -> None:
        text = line.removeprefix(_OURS)
        if line.startswith(_WARNING):
            self._warn(line.removeprefix(_WARNING))
        elif _RESTART.match(text):
            cause, *detail = self._cause or ["The log does not give the cause."]
            lost = _LOSS.search(cause)
            loss = (True, lost[1] or lost[2]) if lost else None
            self._note(Restart(self.step, cause, "\n".join(detail), text, loss))
            self._cause, self._in_cause = [], False
        elif gone := _GONE.match(text):
            cause, _, action = text.partition("; ")
            self._note(Restart(self.step, cause, "", action, (False, gone[1])))
        elif text.startswith(_PREEMPTED):
            cause, _, action = text.partition(". ")
            self._note(Restart(self.step, cause, "", action, (False, None)))
        elif _CAUSE.match(text):
            self._cause, self._in_cause = [text], True

    def _note(self, new: Restart) -> None:
        old = self.restarts[-1] if self.restarts else None
        if old and old.loss and new.loss and _is_one_loss(old.loss, new.loss):
            # The platform knows of a preemption, and otherwise the coordinator knows more.
            best = next((r for r in (old, new) if r.cause.startswith(_PREEMPTED)), None)
            best = best or (new if new.loss[0] else old)
            self.restarts[-1] = Restart(old.step, best.cause, best.detail, best.action)
            return
        self.restart_count += 1
        self.restarts.append(new)
        if len(self.restarts) > _MOST_RESTARTS:
            del self.restarts[_MOST_RESTARTS // 2]

    def _warn(self, text: str) -> None:
        if text in self.warnings or len(self.warnings) < _MOST_WARNINGS:
            self.warnings[text] += 1
        else:
            self.warnings["there are more warnings in the log."] = 1


def _is_one_loss(old: tuple[bool, str | None], new: tuple[bool, str | None]) -> bool:
    return old[0] != new[0] and (old[1] == new[1] or None in (old[1], new[1]))
