"""Show results to people. It is plain when piped, and with NO_COLOR."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import click

from trainpool.cli.streams import plain
from trainpool.errors import listing
from trainpool.results import (
    ArchivePlan,
    Artifact,
    CheckResult,
    Comparison,
    Fallback,
    Iteration,
    Plan,
    RunList,
    RunResult,
    RunStatus,
    RunSummary,
    Schedule,
    ScheduleList,
    TaskExecution,
    TaskPlan,
    TaskResult,
    TaskStatus,
    UploadResult,
    hardware,
    shape,
    size_text,
)
from trainpool.runs.in_words import cost_lines, time_lines
from trainpool.runs.report.timeline import took_s
from trainpool.runs.text import duration_text, money_text

_COLOURS = {"succeeded": "green", "failed": "red", "cancelled": "yellow"}
_MARKS = ("bold", "dim", "underline")
_WORKER_COUNT = "worker_pool.replica_count"
_MOST_FACTS, _MOST_RESULTS, _WIDTH = 25, 3, 100
_DURATIONS = ("timeout", "grace_period", "max_wait_duration")


class Text(NamedTuple):
    words: str = ""
    # Any of bold, dim and underline, and a colour.
    style: str = ""


def show(value: object, verbose: bool) -> None:
    """`value` is the result of any command."""
    lines_of = _LINES_OF[type(value)]
    lines = lines_of(value, verbose) if isinstance(value, Plan | Comparison) else lines_of(value)
    for text, style in lines:
        words = plain(text)
        if style and not os.environ.get("NO_COLOR"):
            marks: dict[str, Any] = {mark: True for mark in style.split() if mark in _MARKS}
            colour = next((mark for mark in style.split() if mark not in _MARKS), None)
            words = click.style(words, fg=colour, **marks)
        click.echo(words)


def _columns(rows: Iterable[Sequence[str]], indent: str = "") -> list[Text]:
    """Never wrapped or cut, so that a name or a path can be copied and searched for."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = ("  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)) for row in rows)
    return [Text(indent + line.rstrip()) for line in padded]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[Text]:
    first, *others = _columns([header, *rows])
    return [Text(), Text(first.words, "bold underline"), *others]


def _plan(plan: Plan, verbose: bool) -> Iterator[Text]:
    yield Text(f"Target: {plan.target}", "bold")
    if not plan.tasks:
        added = any(archive.route != "inline" for archive in plan.archives)
        how = "what KFP compiles, with its archives" if added else "exactly what KFP compiles"
        yield Text(f"No task is selected: the pipeline is {how}.")
    else:
        header = ("Task", "Runs as", "Replicas x processes", "Hardware", "GPUs")
        yield from _table(header, map(_task_row, plan.tasks))
    for task in plan.tasks:
        yield from [Text(), Text(f"{task.path}: a {task.runs_as} ({task.reason})", "bold")]
        yield from _columns(_origins(task), "  ")
        yield from (Text(f"  {_fallback(each, task.currency)}") for each in task.fallbacks)
        yield from (Text(f"  {line}") for line in cost_lines(task))
        yield from (Text(f"  note: {note}") for note in task.notes)
        yield from (Text(f"  warning: {warning}", "yellow") for warning in task.warnings)
    yield from _archives(plan, verbose)
    if plan.notes or plan.unchecked:
        yield Text()
    yield from (Text(f"warning: {note}", "yellow") for note in plan.notes)
    yield from (Text(f"Cannot be checked offline: {item}", "dim") for item in plan.unchecked)


def _archives(plan: Plan, verbose: bool) -> Iterator[Text]:
    if plan.archives:
        header = ("Archive", "Files", "Compressed", "Route", "Room left", "To")
        yield from _table(header, (_archive_row(each, plan.target) for each in plan.archives))
    stores = {each.uri.rpartition("/")[0] for each in plan.archives if each.uri}
    yield from (Text(f"Stored in {store}") for store in sorted(stores) if store)
    if plan.workflow_bytes is not None:
        yield Text(f"A run's Workflow: about {size_text(plan.workflow_bytes)} of Argo's 1 MiB")
    for each in plan.archives:
        if each.role in ("runtime", "component"):
            continue
        if verbose:
            yield from [Text(), Text(f"The {each.role} of {listing(each.tasks, 3)}", "bold")]
            yield from (Text(f"  {_value(name)}") for name in each.files)
            rows = (("left out", _value(name), why) for name, why in each.left_out.items())
            yield from (Text(row.words, "dim") for row in _columns(rows, "  "))
        elif each.left_out:
            names = listing(map(_value, each.left_out), 4)
            yield Text(f"Left out of the {each.role}: {names}. -v says why.", "dim")


def _archive_row(archive: ArchivePlan, target: str) -> tuple[str, ...]:
    route: str = "in the command" if archive.route == "inline" else archive.route
    room = "" if archive.room_bytes is None else size_text(archive.room_bytes)
    if target in ("local", "ssh"):
        route, room = "copied", room if archive.route == "stored" else ""
    size, tasks = size_text(archive.size_bytes), listing(archive.tasks, 3)
    return archive.role, f"{archive.file_count:,}", size, route, room, tasks


def _uploads(result: UploadResult) -> Iterator[Text]:
    if result.uploaded or result.present:
        yield Text(f"{len(result.uploaded)} uploaded, {len(result.present)} in the store already")
    else:
        yield Text("Nothing to upload: this pipeline has no archive that goes to a store.")


def _checks(result: CheckResult) -> Iterator[Text]:
    width = max((len(each.name) for each in result.checks), default=0)
    for each in result.checks:
        first, *more = each.detail.split("\n")
        word, colour = ("ok", "green") if each.ok else ("FAILED", "red")
        yield Text(f"{word:6}  {each.name:{width}}  {first}", colour)
        yield from (Text(f"        {line}") for line in more)
    if result.url and not result.ok:
        yield Text(_path(result.url))


def _task_row(task: TaskPlan) -> tuple[str, ...]:
    size = f"{shape(task.pools)} = {task.world_size}"
    return task.path, task.runs_as, size, hardware(task.pools), str(task.gpus)


def _fallback(fallback: Fallback, currency: str | None) -> str:
    size = f"{shape(fallback.pools)} = {fallback.world_size} on {hardware(fallback.pools)}"
    if fallback.cost_per_hour is not None:
        size += f", {money_text(fallback.cost_per_hour, currency)} an hour"
    changes = {key: value for key, value in fallback.settings.items() if key != _WORKER_COUNT}
    return f"fallback {fallback.number}: {size} ({_pairs(changes) or 'the same again'})"


def _origins(task: TaskPlan) -> Iterator[tuple[str, str, str]]:
    pools = {f"{p.role}_pool.{key}": value for p in task.pools for key, value in vars(p).items()}
    known = {"replicas": 1, "nproc_per_node": "auto", **pools, **task.settings}
    size = {"replicas": "default", "nproc_per_node": "default"}
    origins = size | task.origins if task.is_selected else task.origins
    hidden = ["fallbacks"]
    if task.workers_parameter:
        hidden.append("replicas")
        known[_WORKER_COUNT] = f"--param {task.workers_parameter}"
    for key, origin in origins.items():
        if key in known and key not in hidden:
            unit = "s" if key.endswith(_DURATIONS) and not key.startswith("env.") else ""
            yield key, _value(known[key], digits=12) + unit, origin


def _result(result: RunResult) -> Iterator[Text]:
    yield Text(f"Run {result.state}: {_path(result.run_dir)}", f"bold {_COLOURS[result.state]}")
    yield from results(result)
    yield from conclusions(result.tasks)


def results(run: RunResult | RunStatus) -> Iterator[Text]:
    """The run's outputs, and then those of its tasks that they do not repeat."""
    rows = [(name, _output(value)) for name, value in run.outputs.items()]
    tasks: Mapping[str, TaskResult | TaskStatus] = run.tasks
    is_status = isinstance(run, RunStatus)
    for task_name, task in tasks.items():
        for each in task.iterations or []:
            if not is_status:
                rows.append((each.label, f"{each.state:9}  {_iteration(each)}"))
            elif each.outputs:
                rows.append((each.label, _iteration(each)))
        for name, value in () if task.iterations else task.outputs.items():
            is_repeat = name in run.outputs and run.outputs[name] == value
            if isinstance(value, Artifact) or (is_status and not is_repeat):
                text = _output(value) if isinstance(value, Artifact) else _output(value)[:200]
                rows.append((f"{task_name}.{name}", text))
    yield from _columns((row for row in rows if row[1]), "  ")


def _output(value: Any) -> str:
    """Of an artifact, where its files are, or else its metrics. A bucket may hold either."""
    if not isinstance(value, Artifact):
        return _value(value) or '""'
    if os.path.exists(value.uri):
        return _value(value)
    metrics = ", ".join(_metric(key, item) for key, item in value.metadata.items())[:200]
    return "  ".join(filter(None, [metrics, value.uri if "://" in value.uri else ""]))


def conclusions(tasks: Mapping[str, TaskResult | TaskStatus]) -> Iterator[Text]:
    yield from map(Text, time_lines(tasks))
    for name, task in tasks.items():
        yield from (Text(f"warning: {name}: {text}", "yellow") for text in task.warnings)


def _iteration(iteration: Iteration) -> str:
    parts = []
    for name, value in sorted(iteration.outputs.items()):
        if isinstance(value, Artifact) and not os.path.exists(value.uri) and value.metadata:
            parts += [_metric(key, item) for key, item in value.metadata.items()]
        elif value != "":
            parts.append(f"{name} {_value(value)[:200]}")
    # A script's `outputs` repeat its metrics.
    return ", ".join(dict.fromkeys(parts))


def _metric(key: str, value: Any) -> str:
    if key == "confusionMatrix" and isinstance(value, dict) and "rows" in value:
        return f"a confusion matrix of {len(value['rows'])} classes"
    return f"{key} {_value(value)}"


def _status(status: RunStatus) -> Iterator[Text]:
    yield Text(f"Run {status.id}: {status.state}", f"bold {_COLOURS.get(status.state, '')}".strip())
    facts = [status.pipeline, status.started and f"started {_moment(status.started)}"]
    facts += [_took(status), status.git.text if status.git else "", _pairs(status.parameters)]
    if any(facts):
        yield Text(", ".join(filter(None, facts)))
    latest = {each.label: each for each in status.executions}
    latest |= {each.task: each for each in status.executions if each.task not in latest}
    attempts = Counter(each.label for each in status.executions)
    rows = []
    for name, task in status.tasks.items():
        states = [(each.label, each.state) for each in task.iterations or []]
        for label, state in states or [(name, task.state)]:
            own = latest.get(label)
            is_cached = own.cached if own else task.cached
            took = _took(own) if own and not is_cached else ""
            remark = f" (attempt {attempts[label]})" if attempts[label] > 1 else ""
            rows.append((label, state + (" (cached)" if is_cached else remark), took))
    yield from _columns(rows, "  ")
    if found := list(results(status)):
        yield from [Text("Results", "bold"), *found]
    yield from conclusions(status.tasks)
    yield from (Text(line) for line in (status.error, _path(status.url)) if line)


def _runs(listed: RunList) -> Iterator[Text]:
    if not listed.runs:
        yield Text("No runs.")
        return
    rows = []
    for run in listed.runs:
        times = _moment(run.started), _took(run)
        main = list(run.results.items())[:_MOST_RESULTS]
        numbers = " ".join(f"{_value(name)}={_range(value)}" for name, value in main)
        # Among many parameters, those that tell the runs apart must not be cut off.
        same = [each.parameters for each in listed.runs if each.pipeline == run.pipeline]
        given = sorted(run.parameters.items(), key=lambda p: all(s.get(p[0]) == p[1] for s in same))
        facts = _value(run.size), numbers, _pairs(dict(given), 60)
        rows.append((run.id, _value(run.pipeline), run.state, *times, *facts))
    header = ("Run", "Pipeline", "State", "Started", "Took", "Size", "Results", "Parameters")
    yield from _table(header, rows)[1:]


def _range(value: Any) -> str:
    """Of a loop's numbers, the lowest and the highest."""
    if isinstance(value, list) and (
        numbers := [n for n in value if isinstance(n, int | float) and n == n]
    ):
        return "..".join(dict.fromkeys(_value(n, 4) for n in (min(numbers), max(numbers))))
    return _value(value, 4)


def _comparison(found: Comparison, verbose: bool) -> Iterator[Text]:
    from trainpool.runs import comparison

    heads = comparison.heads(found)
    yield from (Text(f"{h} is {run}") for h, run in zip(heads, found.runs, strict=True) if h != run)
    if not found.differences:
        yield Text("Nothing differs.")
    facts = comparison.in_columns(found)
    shown = [fact for fact in facts if fact.differs or fact.section == "time" or verbose]
    most = 200 if verbose else max(20, _WIDTH // len(heads))
    rows, styles, blank = [["", *heads]], ["bold underline"], [""] * len(heads)
    for section, own in comparison.sections(shown).items():
        first = sorted(own, key=lambda fact: not fact.differs)[: None if verbose else _MOST_FACTS]
        kept = [fact for fact in own if fact in first] if own[0].section == "time" else first
        rows.append([section, *blank])
        rows += ([f"  {_value(comparison.title(f))}", *comparison.texts(f, most)] for f in kept)
        styles += ["bold", *("" if fact.differs else "dim" for fact in kept)]
        if more := len(own) - len(kept):
            rows, styles = [*rows, [f"  and {more} more", *blank]], [*styles, "yellow"]
    yield from (Text(row.words, style) for row, style in zip(_columns(rows), styles, strict=True))
    errors = next((fact.values for fact in found.facts if fact.name == "run.error"), [])
    yield from (Text(f"{h}: {text}", "red") for h, text in zip(heads, errors, strict=False) if text)
    yield from (Text(note, "dim") for note in found.notes)
    if not verbose:
        yield Text("-v shows everything, also what is the same.", "dim")


def _schedule(found: Schedule) -> Iterator[Text]:
    yield Text(f"Schedule {found.id}: {found.state}")
    rows = [("pipeline", found.pipeline), ("cron", found.cron), ("time zone", found.timezone)]
    rows += [("" if n else "next", time) for n, time in enumerate(_next_times(found))]
    yield from _columns(((name, _value(text)) for name, text in rows), "  ")


def _schedules(found: ScheduleList) -> list[Text]:
    rows = [
        (s.id, s.pipeline, s.state, s.cron, s.timezone, "".join(_next_times(s)[:1]))
        for s in found.schedules
    ]
    header = ("Id", "Pipeline", "State", "Cron", "Time zone", "Next")
    # Other people name schedules too, and a control character must not reach the terminal.
    table = _table(header, ([*map(_value, row)] for row in rows))
    return table[1:] if rows else [Text("There are no schedules.")]


def _next_times(found: Schedule) -> list[str]:
    """By the clock of the schedule's own zone."""
    from trainpool.config import cron

    times = (datetime.fromisoformat(time) for time in found.next_times)
    return [f"{time.astimezone(cron.zone(found.timezone)):%a %Y-%m-%d %H:%M %Z}" for time in times]


def _moment(time: str | None) -> str:
    return f"{datetime.fromisoformat(time).astimezone():%Y-%m-%d %H:%M}" if time else ""


def _took(what: RunStatus | RunSummary | TaskExecution) -> str:
    seconds = took_s(what)
    return "" if seconds is None else duration_text(seconds)


def _pairs(parameters: dict[str, Any], most: int = 400) -> str:
    text = " ".join(f"{name}={_value(value)}" for name, value in parameters.items())
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _value(value: Any, digits: int = 6) -> str:
    if isinstance(value, Artifact):
        return _path(value.uri)
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


def _path(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


_LINES_OF: dict[type, Callable[..., Iterable[Text]]] = {
    CheckResult: _checks,
    Comparison: _comparison,
    Plan: _plan,
    RunList: _runs,
    RunResult: _result,
    RunStatus: _status,
    Schedule: _schedule,
    ScheduleList: _schedules,
    UploadResult: _uploads,
}
