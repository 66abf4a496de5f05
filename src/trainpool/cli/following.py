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
from trainpool.runs.log_lines import Chatter
from trainpool.runs.usage import UsageLines, with_usage
from trainpool.targets.events import Event, Reader, is_event, metrics_in

_LOG = logging.getLogger("trainpool")
_LINES_AT_ONCE = 2000


class _Bars:
    """The progress of each execution that has logged any, and has not ended."""

    def __init__(self, write: Callable[[str], None], may_draw: bool) -> None:
        self._write, self._may_draw = write, may_draw
        self._each: dict[str, progress.Progress] = {}

    def feed(self, execution: TaskExecution, event: Event) -> None:
        if execution.id not in self._each:
            label = execution.label
            self._each[execution.id] = progress.Progress(
                label, lambda text: _LOG.warning("%s: %s", label, text), self._write, self._may_draw
            )
        self._each[execution.id].feed(event)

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
    readers: dict[str, Reader] = defaultdict(Reader)

    def take(status: RunStatus, lines: Iterator[tuple[TaskExecution, str]]) -> None:
        for execution, line in lines:
            match event := readers[execution.id].read(line):
                case Event(kind="metrics"):
                    bars.feed(execution, event)
                case Event(kind="usage"):
                    usage[execution.id].feed(event)
                case Event(kind="warning") if event.text not in warnings[execution.task]:
                    warnings[execution.task][event.text] = None
                    _LOG.warning("%s: %s", execution.label, event.text)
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
    chatter: dict[str, Chatter] = defaultdict(Chatter)

    def add(lines: Iterable[Line]) -> int:
        count = 0
        for execution, own, text in lines:
            count += 1
            if options.as_json:
                fields = {"task": execution.task, "label": execution.label, "rank": own}
                pending.append(json.dumps({**fields, "text": text}) + "\n")
            elif own is None and is_event(text) and not options.verbose:
                if event := metrics_in(text):
                    bars.feed(execution, event)
            elif options.verbose or not chatter[execution.id].has(own, text):
                prefix = "" if own is None else f"[rank {own}] "
                pending.append(f"{execution.label} | {prefix}{text}\n")
        return count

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
