"""Show a run's logs and progress while they are read."""

import contextlib
import itertools
import json
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from trainpool.cli.options import Options
from trainpool.cli.streams import has_reader
from trainpool.errors import RunFailed
from trainpool.results import RunStatus, TaskExecution
from trainpool.runs import progress
from trainpool.runs.handle import Line, Run
from trainpool.runs.log_lines import WARNING, Chatter
from trainpool.runs.metrics import is_metrics
from trainpool.runs.usage import UsageLines, is_usage, with_usage

_LOG = logging.getLogger("trainpool")
_LINES_AT_ONCE = 2000


class _Bars:
    """The progress of each execution that has logged any, and has not ended."""

    def __init__(self, write: Callable[[str], None], may_draw: bool) -> None:
        self._write, self._may_draw = write, may_draw
        self._each: dict[str, progress.Progress] = {}

    def feed(self, execution: TaskExecution, line: str) -> None:
        if execution.id not in self._each:
            label = execution.label
            self._each[execution.id] = progress.Progress(
                label, lambda text: _LOG.warning("%s: %s", label, text), self._write, self._may_draw
            )
        self._each[execution.id].feed(line)

    def update(self, status: RunStatus) -> None:
        running = {each.id for each in status.executions if each.state == "running"}
        for key, each in self._each.items():
            each.draw() if key in running else each.close()

    def close(self) -> None:
        for each in self._each.values():
            each.close()


def wait_showing_progress(run: Run) -> RunStatus:
    """The status, also that of a RunFailed, has the times and warnings that the logs gave."""
    usage: dict[str, UsageLines] = defaultdict(UsageLines)
    warnings: dict[str, dict[str, None]] = defaultdict(dict)

    def take(status: RunStatus, lines: Iterator[tuple[TaskExecution, str]]) -> None:
        for execution, line in lines:
            if is_metrics(line):
                bars.feed(execution, line)
            elif is_usage(line):
                usage[execution.id].feed(line)
            elif (found := WARNING.match(line)) and found[1] not in warnings[execution.task]:
                warnings[execution.task][found[1]] = None
                _LOG.warning("%s: %s", execution.label, found[1])
        bars.update(status)

    def completed(status: RunStatus) -> RunStatus:
        tasks = {
            name: replace(task, warnings=[*task.warnings, *warnings[name]])
            for name, task in status.tasks.items()
        }
        return with_usage(replace(status, tasks=tasks), usage, is_submitted=True)

    with contextlib.closing(_Bars(progress.show, True)) as bars:
        try:
            return completed(
                run._wait_reading(take, lambda: any(u.is_open for u in usage.values()))
            )
        except RunFailed as failure:
            assert isinstance(failure.result, RunStatus)
            failure.result = completed(failure.result)
            raise


def show_logs(
    run: Run, task: str | None, rank: int | None, follow: bool, options: Options
) -> RunStatus:
    pending: list[str] = []
    chatter: dict[str, Chatter] = {}

    def add(lines: Iterable[Line]) -> int:
        count = 0
        for execution, own, text in lines:
            count += 1
            if options.as_json:
                fields = {"task": execution.task, "label": execution.label, "rank": own}
                pending.append(json.dumps({**fields, "text": text}) + "\n")
            elif own is None and is_metrics(text) and not options.verbose:
                bars.feed(execution, text)
            elif options.verbose or not is_chatter(execution.id, own, text):
                prefix = "" if own is None else f"[rank {own}] "
                pending.append(f"{execution.label} | {prefix}{text}\n")
        return count

    def is_chatter(key: str, own: int | None, text: str) -> bool:
        if own is None and is_usage(text):
            return True
        return (chatter.get(key) or chatter.setdefault(key, Chatter())).has(own, text)

    def flush() -> None:
        if pending:
            with progress.above_bars():
                text, encoding = "".join(pending), sys.stdout.encoding
                sys.stdout.buffer.write(text.encode(encoding, "replace"))
                sys.stdout.flush()
            pending.clear()

    bars = _Bars(pending.append, follow and sys.stdout.isatty())
    try:
        for status, lines in run._polls(task, rank, follow):
            while add(itertools.islice(lines, _LINES_AT_ONCE)) and has_reader():
                flush()
            bars.update(status)
            flush()
            if not has_reader():
                break
    finally:
        bars.close()
        flush()
    return status
