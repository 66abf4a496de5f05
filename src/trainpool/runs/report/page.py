"""Write a run as one HTML file, which needs no network and no script."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from trainpool.ir import files
from trainpool.results import Artifact, RunStatus, TaskExecution, TaskSetup, size_text
from trainpool.runs import in_words, json_files
from trainpool.runs.facts import task_of
from trainpool.runs.report import chart as report_chart
from trainpool.runs.report import timeline
from trainpool.runs.report.chart import Chart, Series, chart
from trainpool.runs.report.log import Findings, read_log
from trainpool.runs.summaries import each_once, entries
from trainpool.runs.text import fine_duration_text, hours_text, number
from trainpool.targets.client import latest_of

_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")
_LONGEST_VALUE = 5000
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# What HTML or UTF-8 cannot hold, and what would turn the text around it backwards.
_UNWRITABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Row(NamedTuple):
    execution: TaskExecution
    series: Series
    found: Findings


class _Task(NamedTuple):
    name: str
    rows: list[_Row]
    charts: list[Chart]
    is_loop: bool
    # The parameters that differ between its iterations, and for each row its final values.
    varied: list[str]
    columns: list[str]
    finals: list[dict[str, Any]]


def write_report(
    status: RunStatus,
    lines: Iterable[tuple[TaskExecution, str]],
    path: Path,
    is_submitted: bool = False,
) -> None:
    """`lines` are the raw log of `status.executions`. They are read once, in bounded memory."""
    log = read_log(status, lines, is_submitted, "the report")
    status, executions = log.status, _executions(log.status)
    rows = rows_of(executions, log.found)
    times = [each.usage.time for each in executions if each.usage and each.usage.time]
    write_page(
        "page.html",
        path,
        status=status,
        error=status.error or next((e.error for e in latest_of(executions) if e.error), ""),
        rows=rows,
        words=in_words,
        timed=[row for row in rows if _is_timed(row)],
        longest_s=max((sum(astuple(time)) for time in times), default=0),
        tasks=list(_tasks(rows)),
        timeline=timeline.timeline(status, executions),
        inputs=list(_inputs(status, executions)),
    )


def write_page(template: str, path: Path, **values: Any) -> None:
    page = _TEMPLATES.get_template(template).render(**values, now=json_files.now())
    page = _UNWRITABLE.sub(lambda odd: ascii(odd[0])[1:-1], _COLOUR_CODE.sub("", page))
    files.write(page, Path(path))


def _inputs(status: RunStatus, executions: Sequence[TaskExecution]) -> Iterator[dict[str, Any]]:
    """A run records the values of parameters only, so an artifact is found by its source."""
    made = {
        (f"{each.task}.{name}", *each.index): value.uri
        for each in executions
        for name, value in each.outputs.items()
        if isinstance(value, Artifact)
    }
    for each in executions:
        found = {}
        for name, source in status.setups.get(task_of(each), TaskSetup()).sources.items():
            # It was made in this iteration, or outside a loop.
            keys = ((source, *each.index[:depth]) for depth in range(len(each.index) + 1))
            uri = next((made[key] for key in keys if key in made), None)
            found[name] = f"from {source}: {uri}" if uri else f"from {source}"
        yield dict(sorted({**found, **each.parameters}.items()))


def _executions(status: RunStatus) -> list[TaskExecution]:
    """With one for each task that has none, because it never started or left no record."""
    known = {each.task for each in status.executions}
    others = (TaskExecution(n, t.state, cached=t.cached) for n, t in status.tasks.items())
    every = [*status.executions, *(each for each in others if each.task not in known)]
    return [replace(each, label=each.label or each.task) for each in every]


def rows_of(executions: Sequence[TaskExecution], found: Mapping[str, Findings]) -> list[_Row]:
    paths: dict[str, set[str]] = defaultdict(set)
    tries: dict[tuple[str, str], list[int]] = defaultdict(list)
    places: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    for place, each in enumerate(executions):
        paths[each.task].add(each.path)
        tries[each.path, each.label].append(place)
        places[_home(each)].append(tuple(each.index))
    shades = {home: shades_of(indices) for home, indices in places.items()}
    rows = []
    for place, each in enumerate(executions):
        label, same = each.label, tries[each.path, each.label]
        if len(paths[each.task]) > 1:
            label = each.path.removesuffix(each.task) + label
        if len(same) > 1:
            count = same.index(place) + 1
            is_retried = executions[same[0]].state in ("failed", "cancelled")
            label += f" (try {count})" if is_retried else f" ({count})"
        replaced = place != same[-1] and each.state in ("failed", "cancelled")
        series = Series(place, label, shades[_home(each)][tuple(each.index)], replaced)
        rows.append(_Row(each, series, found.get(each.id) or Findings()))
    return rows


def _is_timed(row: _Row) -> bool:
    usage = row.execution.usage
    return bool(usage and usage.time and usage.time.setup_s and not row.series.replaced)


def _home(execution: TaskExecution) -> str:
    return execution.path or execution.task


def shades_of(indices: Iterable[tuple[int, ...]]) -> dict[tuple[int, ...], str]:
    ordered = sorted(set(indices))
    if len(ordered) <= len(_COLOURS):
        return dict(zip(ordered, _COLOURS, strict=False))
    # Too many to tell apart, so the colour says where in the loop a curve is.
    hues = (270 - 270 * place // (len(ordered) - 1) for place in range(len(ordered)))
    return {index: f"hsl({hue},75%,42%)" for index, hue in zip(ordered, hues, strict=True)}


def _tasks(rows: Sequence[_Row]) -> Iterator[_Task]:
    by_home: dict[str, list[_Row]] = defaultdict(list)
    for row in rows:
        by_home[_home(row.execution)].append(row)
    names = Counter(own[0].execution.task for own in by_home.values())
    for home, own in by_home.items():
        own.sort(key=lambda row: row.execution.index)
        task, is_loop = own[0].execution.task, any(row.execution.index for row in own)
        metrics = dict.fromkeys(name for row in own for name in row.found.curves)
        charts = [
            chart(name, [(r.series, r.found.curves[name]) for r in own if name in r.found.curves])
            for name in metrics
        ]
        given = [row.execution.parameters for row in own if row.execution.parameters]
        inputs = dict.fromkeys(name for parameters in given for name in parameters)
        varied = [name for name in inputs if any(p.get(name) != given[0].get(name) for p in given)]
        finals = [_final_values(row, varied, metrics) for row in own]
        columns = list(dict.fromkeys(name for values in finals for name in values))
        yield _Task(
            task if names[task] == 1 else home, own, charts, is_loop, varied, columns, finals
        )


def _final_values(row: _Row, taken: Collection[str], logged: Collection[str]) -> dict[str, Any]:
    """An input, a curve and an output may have one name, and each needs a column of its own."""
    curves = row.found.curves.items()
    values = {f"{name} (logged)" if name in taken else name: c.last.value for name, c in curves}
    for name, value in each_once(entries(row.execution.outputs)):
        if isinstance(value, int | float):
            values[f"{name} (output)" if name in taken or name in logged else name] = value
    return values


def _text(value: Any, digits: int = 12) -> str:
    if isinstance(value, float):
        return number(value, digits).replace(",", "")
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    more = len(text) - _LONGEST_VALUE
    return f"{text[:_LONGEST_VALUE]} ... and {more:,} more characters" if more > 0 else text


def _time(text: str | None) -> str:
    found = timeline.moment(text)
    return f"{found:%Y-%m-%d %H:%M:%S} UTC" if found else ""


def _took(what: RunStatus | TaskExecution) -> str:
    seconds = timeline.took_s(what)
    return "" if seconds is None else fine_duration_text(seconds)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("trainpool.runs.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(number=number, text=_text, time=_time, took=_took, entries=entries)
_TEMPLATES.filters.update(duration=fine_duration_text, size=size_text, hours=hours_text)
_TEMPLATES.globals.update(plot=report_chart)
