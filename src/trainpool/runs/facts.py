"""Describe a run as named facts, by which it is compared with others."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from trainpool.packaging.credentials import without_credentials
from trainpool.results import RunStatus, TaskExecution, TaskSetup, TaskStatus, size_of
from trainpool.runs.in_words import shares_of
from trainpool.runs.report.log import RunLog
from trainpool.runs.report.timeline import took_s
from trainpool.runs.summaries import entries
from trainpool.runtime.step.project import COMPONENT, MODULES, SCRIPT, SOURCE
from trainpool.targets.client import latest_of

# In the order in which they are shown. A fact's name begins with one.
SECTIONS = {
    "run": "Run",
    "parameters": "Parameters",
    "inputs": "Inputs of the tasks",
    "settings": "Settings",
    "size": "Size",
    "code": "Code",
    "results": "Results",
    "metrics": "Last logged metrics",
    "tasks": "Tasks",
    "time": "Time and cost",
}
_UUID = r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}"
_OWN = "(the run's own)"
_WORD = re.compile(r"""[^\s"'=,;()]+""")


class Group(NamedTuple):
    # A section, or a section and a task, such as "settings.train".
    name: str
    facts: Mapping[str, Any]
    # Whether a fact that is missing was absent from the run. Otherwise it is only not known.
    is_whole: bool = True


def facts_of(log: RunLog) -> Iterator[Group]:
    """A group that the run does not record is left out."""
    run, executions = log.status, _named_executions(log.status)
    own = _own_names(run)
    error = run.error and _hiding(run.error.partition("\n")[0], f"{own}|{_UUID}")
    yield Group("run", {"pipeline": run.pipeline} if run.pipeline else {}, is_whole=False)
    yield Group("run", {"state": run.state, "error": error}, is_whole=False)
    if run.target:
        yield Group("run", {"target": run.target, "size": size_of(run.setups) or None}, False)
        yield Group("parameters", run.parameters)
        yield from _inputs(run, executions)
    yield Group("code", asdict(run.git) if run.git else {}, is_whole=not gap_in(run))
    for name, setup in run.setups.items():
        # The size has the replicas.
        settings = {key: value for key, value in setup.settings.items() if key != "replicas"}
        yield Group(f"settings.{name}", settings, is_whole=bool(settings))
        yield Group(f"size.{name}", _size(run, name), is_whole=False)
        code = {**dict.fromkeys((SOURCE, SCRIPT, MODULES)), "inputs": setup.sources or None}
        # An earlier release has one digest of another kind, or none.
        code = code | setup.code if COMPONENT in setup.code else dict(setup.code)
        yield Group(f"code.{name}", code, is_whole=False)
    yield Group("results", _results(run, executions))
    yield Group("metrics", {}, log.is_whole)
    # Vertex also lists loops and conditions as tasks.
    yield Group("tasks", {name: t.state for name, t in run.tasks.items() if name in run.setups})
    for name, each in executions.items():
        yield Group("tasks", {name: "cached" if each.cached else each.state})
        # A log that breaks off does not have the last values.
        if log.is_whole and (found := log.found.get(each.id)):
            last = {key: curve.last.value for key, curve in found.curves.items()}
            yield Group("metrics", {name: {**last, "step": found.step}})
            yield Group("tasks", {f"{name}.restarts": found.restart_count or None})
    if run.finished and run.started:
        yield Group("time", {"total_s": took_s(run)}, is_whole=False)
    for name, task in run.tasks.items():
        yield Group(f"time.{name}", _time(task), is_whole=False)


def gap_in(run: RunStatus) -> str:
    """What a run of `launch` or of an earlier release does not record."""
    if not run.target:
        return "its parameters, settings or code"
    is_whole = run.setups and all(COMPONENT in each.code for each in run.setups.values())
    return "" if is_whole else "its code as newer runs do"


def _named_executions(run: RunStatus) -> dict[str, TaskExecution]:
    """The last try of each, under a name that the same task has in another run."""
    named, seen = {}, Counter[str]()
    for each in sorted(latest_of(run.executions), key=lambda e: (e.path, e.task, e.index)):
        # An iteration's label has its inputs, which may be what differs.
        name = task_of(each) + (f"[{'.'.join(map(str, each.index))}]" if each.index else "")
        seen[name] += 1
        named[f"{name} ({seen[name]})" if seen[name] > 1 else name] = each
    return named


def _inputs(run: RunStatus, executions: Mapping[str, TaskExecution]) -> Iterator[Group]:
    first: dict[str, dict[str, Any]] = {}
    varied: dict[str, set[str]] = defaultdict(set)
    given = {}
    for name, each in executions.items():
        setup = run.setups.get(task_of(each), TaskSetup())
        values = {**setup.defaults, **each.parameters} if each.started or each.cached else {}
        # What comes from a parameter or from another task is compared there.
        values = {key: value for key, value in values.items() if key not in setup.sources}
        given[name] = values = _hiding(values, _own_names(run))
        earlier = first.setdefault(each.task, values)
        varied[each.task] |= {key for key in values if values[key] != earlier.get(key)}
    yield Group("inputs", {})
    for name, values in given.items():
        yield Group(f"inputs.{name}", values, is_whole=False)
        # An iteration that only this run has is shown with what sets it apart.
        items = values.keys() & varied[executions[name].task]
        yield Group("inputs", {f"{name}.{key}": values[key] for key in items})


def _results(run: RunStatus, executions: Mapping[str, TaskExecution]) -> dict[str, Any]:
    found = dict(entries(run.outputs, with_uris=False))
    for name, each in executions.items():
        found |= {f"{name}.{key}": value for key, value in entries(each.outputs, with_uris=False)}
    # A rehearsed job has the output of Google's launcher.
    found = {name: value for name, value in found.items() if not name.endswith(".gcp_resources")}
    # A cached task's results have the names of the run that made them.
    others = f"\\.trainpool/|{_UUID}|{re.escape(run.pipeline)}-\\d{{14}}"
    shown = _hiding(found, f"{_own_names(run)}|^{re.escape(run.id)}(-|$)|{others}")
    return {name: value for name, value in shown.items() if value != _OWN}


def task_of(execution: TaskExecution) -> str:
    return execution.label.partition("[")[0] or execution.task


def _size(run: RunStatus, name: str) -> dict[str, Any]:
    setup, task = run.setups[name], run.tasks.get(name, TaskStatus("skipped"))
    size = {"replicas": setup.replicas, "world_size": setup.world_size, "gpus": setup.gpus}
    machines = setup.hardware
    if run.target in ("local", "ssh", ""):
        # These targets ignore the hardware that is asked for, so only what was seen counts.
        size |= {"world_size": task.world_size or setup.world_size, "gpus": len(task.gpus) or None}
        machines = ", ".join(dict.fromkeys(gpu.name for gpu in task.gpus))
    return {k: v for k, v in {**size, "hardware": machines or None}.items() if v is not None}


def _time(task: TaskStatus) -> dict[str, float]:
    if task.time is None or task.cached:
        return {}
    # A task that is not selected has nothing but its running time.
    seconds = asdict(task.time) if task.time.setup_s else {"running_s": task.time.running_s}
    found = {**seconds, "gpu_hours": task.gpu_hours, "estimated_cost": task.cost}
    if step := task.step:
        found["steps_a_second"] = 1 / step.seconds if step.seconds else None
        found |= {f"{part}_share": share for part, share in shares_of(step).items()}
    return {name: value for name, value in found.items() if value is not None}


def _own_names(run: RunStatus) -> str:
    """A pattern for the paths and names that hold this run's id."""
    name = re.escape(run.id.rpartition("/")[2])
    if not run.id.isdecimal():
        return f"\\b{name}\\b"
    return f"\\.trainpool/runs/{name}\\b|{re.escape(run.pipeline)}-{name}\\b"


def _hiding(value: Any, pattern: str) -> Any:
    """Without credentials, and without the words that have the pattern."""

    def word(found: re.Match[str]) -> str:
        return _OWN if re.search(pattern, found[0]) else found[0]

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(each) for key, each in item.items()}
        if isinstance(item, list):
            return list(map(clean, item))
        return _WORD.sub(word, item) if isinstance(item, str) else item

    return clean(without_credentials(value))
