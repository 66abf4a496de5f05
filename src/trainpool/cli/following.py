"""Show a run's logs and progress while they are read."""

import contextlib
import itertools
import json
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import click

from trainpool.cli.display import conclusions, results
from trainpool.cli.options import Options
from trainpool.cli.streams import has_reader, plain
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


class _Watch:
    """Shows the progress and the warnings of a submitted run, and gathers its times."""

    def __init__(self) -> None:
        self._bars = _Bars(progress.show, may_draw=True)
        self._readers: dict[str, Reader] = defaultdict(Reader)
        self._usage: dict[str, UsageLines] = defaultdict(UsageLines)
        self._warnings: dict[str, dict[str, None]] = defaultdict(dict)

    def wait(self, run: Run) -> RunStatus:
        with contextlib.closing(self._bars):
            return run._wait_reading(
                self._take, lambda: any(u.is_open for u in self._usage.values())
            )

    def _take(self, status: RunStatus, lines: Iterator[tuple[TaskExecution, str]]) -> None:
        for execution, line in lines:
            match event := self._readers[execution.id].read(line):
                case Event(kind="metrics"):
                    self._bars.feed(execution, event)
                case Event(kind="usage"):
                    self._usage[execution.id].feed(event)
                case Event(kind="warning") if event.text not in self._warnings[execution.task]:
                    self._warnings[execution.task][event.text] = None
                    _LOG.warning("%s: %s", execution.label, event.text)
        self._bars.update(status)

    def completed(self, status: RunStatus) -> RunStatus:
        for name, task in status.tasks.items():
            task.warnings.extend(self._warnings[name])
        return with_usage(status, self._usage, is_submitted=True)


def show_submitted(options: Options, started: Run, wait: bool) -> None:
    status, first_id = RunStatus(started.id, started.url, "pending", git=started._git), started.id
    watch = _Watch()
    try:
        if not options.as_json:
            click.echo(started.id)
        click.echo(f"submitted {started.id}: {started.url}", err=True)
        if wait:
            status = watch.wait(started)
            click.echo(f"run {started.id} succeeded", err=True)
    except KeyboardInterrupt:
        stop = options.command("cancel", started.id)
        click.echo(f"\nDetached; the run goes on. To stop it: {stop}", err=True)
        raise
    except RunFailed as failure:
        assert isinstance(failure.result, RunStatus)
        status = failure.result
        raise
    finally:
        status = watch.completed(status)
        if options.as_json:
            options.show(replace(status, id=started.id, url=started.url))
        else:
            if started.id != first_id:
                click.echo(started.id)
            for line in [*results(status), *conclusions(status.tasks)]:
                click.echo(plain(line.words), err=True)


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
