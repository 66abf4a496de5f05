"""Find the return values and metrics of a run's tasks, on a server that keeps them in ML Metadata.

KFP's API gives none of them there. But its launcher writes each task's outputs to the task's log.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import IO, Any

from trainpool.errors import TrainpoolError, listing
from trainpool.ir import values
from trainpool.ir.archives import is_added
from trainpool.ir.pipeline import Json, Task
from trainpool.results import TaskExecution
from trainpool.targets import events
from trainpool.targets.kubeflow.client.executions import executions_of
from trainpool.targets.kubeflow.client.pod_logs import NoLog, PodLogs
from trainpool.targets.kubeflow.client.records import Record, Records
from trainpool.targets.values import as_output, declared, typed

_START = re.compile(rb"I\d{4} [\d:.]+ +\d+ \S+\.go:\d+\] ExecutorOutput: ")
_LONGEST_LINE, _MOST_EARLIER_RUNS = 1 << 20, 100
_DECODER = json.JSONDecoder()


class Results:
    """Of one run. Each execution's are looked for once."""

    def __init__(self, records: Records, logs_of: Callable[[str], PodLogs]) -> None:
        self._records, self._logs_of = records, logs_of
        # By the execution's id: its outputs, and why some are missing.
        self._found: dict[str, tuple[Json, str]] = {}

    def added_to(
        self, record: Record, executions: list[TaskExecution]
    ) -> Iterator[tuple[TaskExecution, str]]:
        """Each with a warning, or none."""
        for each in executions:
            task = record.task_of(each)
            has_outputs = task and task.container and task.component.get("outputDefinitions")
            if not (task and has_outputs and each.state == "succeeded" and record.tasks is None):
                yield each, ""
                continue
            if each.id not in self._found:
                self._found[each.id] = self._look_up(record, task, each, executions)
            outputs, problem = self._found[each.id]
            whose = "its results" if each.label == each.task else f"the results of {each.label}"
            warning = problem and f"{whose} are not all known: {problem}."
            yield replace(each, outputs=outputs), warning

    def _look_up(
        self, record: Record, task: Task, each: TaskExecution, others: list[TaskExecution]
    ) -> tuple[Json, str]:
        try:
            if each.cached:
                if not (origin := self._origin(record, task, each, others)):
                    return {}, "they are an earlier run's, and KFP does not say whose"
                record, each = origin
            logs = self._logs_of(record.run.run_id)
            logs.note(record)
            with logs.whole(each.id, has_ended=True) as file:
                outputs = {**each.outputs, **_outputs_in(file, task)}
        except (NoLog, TrainpoolError) as error:
            return each.outputs, f"its log cannot be read: {str(error).rstrip('.')}"
        defined = declared(task.component, "output")
        missing = sorted(defined.keys() - outputs.keys())
        return typed(outputs, defined), f"its log lacks {listing(missing)}" if missing else ""

    def _origin(
        self, record: Record, task: Task, cached: TaskExecution, others: list[TaskExecution]
    ) -> tuple[Record, TaskExecution] | None:
        """The newest earlier execution with the same code and inputs, as KFP's cache takes it."""
        sources = {each.path for each in _sources(task) if each.container}
        # What a task has made anew in this run cannot be compared with what it made then.
        if any(e.path in sources and e.state == "succeeded" and not e.cached for e in others):
            return None
        wanted = _making(task, record.parameters)
        for earlier in self._earlier:
            same = earlier.task_of(cached)
            is_before = earlier.run.created_at <= record.run.created_at
            if is_before and same and _making(same, earlier.parameters) == wanted:
                whole = self._records.record(earlier.run.run_id)
                for each in executions_of(whole)[0]:
                    is_same = (each.path, each.index) == (cached.path, cached.index)
                    if is_same and each.state == "succeeded" and not each.cached:
                        return whole, each
        return None

    @cached_property
    def _earlier(self) -> list[Record]:
        return list(itertools.islice(self._records.listed(None), _MOST_EARLIER_RUNS))


def _sources(task: Task) -> list[Task]:
    """The tasks from whose outputs its inputs come, at any distance."""
    found: dict[str, Task] = {}
    waiting = [*task.ancestors, task]
    while waiting:
        each = waiting.pop()
        for name in re.findall(r'"producerTask": "(.*?)"', json.dumps(each.spec)):
            dag = each.parent.component if each.parent else task.pipeline.spec["root"]
            source = Task(task.pipeline, name, dag["dag"]["tasks"][name], each.parent)
            inside = [t for t in task.pipeline.tasks if t.path.startswith(f"{source.path}/")]
            for new in (t for t in [source, *inside] if t.path not in found and not is_added(t)):
                found[new.path] = new
                waiting.append(new)
    return [found[path] for path in sorted(found)]


def _making(task: Task, parameters: Json) -> list[Any]:
    """All that the pipeline says of how a task's outputs come about."""
    return [
        [
            each.pipeline.name,
            each.spec.get("inputs"),
            each.spec.get("cachingOptions"),
            each.container.get("image"),
            each.command,
            {name: values.values_of(each, name, dict(parameters)) for name in each.inputs},
        ]
        for each in [task, *_sources(task)]
    ]


def _outputs_in(log: IO[bytes], task: Task) -> Json:
    defined = task.component["outputDefinitions"]
    dump, files, is_in_dump = b"", {}, False
    while line := log.readline(_LONGEST_LINE):
        is_in_dump = is_in_dump and line.startswith(b" ")
        if is_in_dump:
            dump += line
        elif _START.match(line):
            dump, is_in_dump = b"\n", True
        elif (event := events.parse(line.decode(errors="replace"))) and event.kind == "output":
            files.update(event.values)
    outputs: Json = {}
    for name, definition in defined.get("parameters", {}).items():
        with contextlib.suppress(KeyError, ValueError, TypeError):
            is_text = definition.get("parameterType") == "STRING"
            outputs[name] = files[name] if is_text else json.loads(files[name])
    # A long one is cut, so each output is read by itself.
    text = dump.decode(errors="replace")
    for found in re.finditer(r'\n    ("[^"]*"): +', text):
        with contextlib.suppress(ValueError):
            name, value = json.loads(found[1]), _DECODER.raw_decode(text, found.end())[0]
            if name in defined.get("parameters", {}):
                outputs[name] = value
            elif definition := defined.get("artifacts", {}).get(name):
                outputs[name] = as_output(value, definition)
    return outputs
