"""Write several runs as one HTML file, with their differences first."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from trainpool.packaging.credentials import without_credentials
from trainpool.results import size_of
from trainpool.runs import comparison
from trainpool.runs.facts import task_of
from trainpool.runs.report.chart import Chart, Series, chart
from trainpool.runs.report.curves import Curve
from trainpool.runs.report.log import RunLog
from trainpool.runs.report.page import rows_of, shades_of, write_page

_LONGEST_VALUE = 300


def write_comparison(runs: Sequence[RunLog], path: Path) -> None:
    found = comparison.compared(runs)
    colours = shades_of((place,) for place in range(len(runs))).values()
    heads = zip(comparison.heads(found), colours, strict=True)
    keys = [Series(place, head, colour, False) for place, (head, colour) in enumerate(heads)]
    facts = comparison.in_columns(found)
    times = [fact for fact in facts if fact.section == "time"]
    write_page(
        "side_by_side.html",
        path,
        runs=[run.status for run in runs],
        keys=keys,
        errors=[without_credentials((run.status.error or "").splitlines()) for run in runs],
        any_differs=bool(found.differences),
        differences=comparison.sections(fact for fact in facts if fact.differs),
        times=times,
        others=comparison.sections(f for f in facts if not f.differs and f.section != "time"),
        notes=found.notes,
        charts=_charts(runs, keys),
        size_of=size_of,
        title_of=comparison.title,
        texts_of=lambda fact: comparison.texts(fact, _LONGEST_VALUE),
    )


def _charts(runs: Sequence[RunLog], keys: Sequence[Series]) -> dict[str, list[Chart]]:
    """By the task. A curve has the colour of its run."""
    rows = [
        [r for r in rows_of(run.status.executions, run.found) if r.found.curves] for run in runs
    ]
    tasks = [dict.fromkeys(task_of(row.execution) for row in own) for own in rows]
    # Where each run trains in one task, its curves belong together whatever that is called.
    names = dict.fromkeys(name for own in tasks for name in own)
    shared = " and ".join(names) if all(len(own) < 2 for own in tasks) else ""
    curves: dict[str, dict[str, list[tuple[Series, Curve]]]] = defaultdict(dict)
    for key, own in zip(keys, rows, strict=True):
        for row in own:
            label = f"{key.label} {row.series.label}"
            series = Series(key.number, label, key.colour, row.series.replaced)
            by_metric = curves[shared or task_of(row.execution)]
            for metric, curve in row.found.curves.items():
                by_metric.setdefault(metric, []).append((series, curve))
    return {task: [chart(*each) for each in own.items()] for task, own in curves.items()}
