"""Walk a pipeline's graph as a platform does: its loops, conditions and exit handlers."""

import json
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trainpool.errors import TrainpoolError
from trainpool.ir import conditions, graph, outputs
from trainpool.ir.graph import CHANNEL
from trainpool.ir.pipeline import ALWAYS, KINDS, Json, Pipeline, Task, at
from trainpool.ir.values import FIELD
from trainpool.orchestrator.executor_io import resolved
from trainpool.runtime.step.placeholders import Resolver

# Given a task, its arguments and its place in each loop, returns its outputs; None if it failed.
Execute = Callable[[Task, Json, list[int]], "Json | None"]
# Each may take every core or GPU of the machine.
_ITERATIONS_AT_ONCE = 2


class Walker:
    def __init__(self, pipeline: Pipeline, execute: Execute, run_level: Mapping[str, str]) -> None:
        self._pipeline, self._execute, self._run_level = pipeline, execute, run_level
        # A sub-pipeline that is used twice has one set of tasks.
        self._tasks = {(t.parent and t.parent.component_name, t.name): t for t in pipeline.tasks}
        # What went wrong outside any task.
        self.problems: list[str] = []

    def run(self, arguments: Mapping[str, Any]) -> Json | None:
        return self._dag(None, dict(arguments), [])

    def _dag(self, dag: Task | None, given: Json, index: list[int]) -> Json | None:
        component = dag.component if dag else self._pipeline.spec["root"]
        defined = at(component, "inputDefinitions", "parameters")
        # None is the lack of a value, so a default takes its place.
        inputs = given | {
            n: d.get("defaultValue") for n, d in defined.items() if given.get(n) is None
        }
        specs = component["dag"].get("tasks", {})
        made: dict[str, Json] = {}
        failed: set[str] = set()
        # After a failure, only these and the tasks that follow them start.
        going_on: set[str] = set()
        for name in graph.in_order(specs):
            task = self._tasks[dag and dag.component_name, name]
            before = graph.upstream(specs[name])
            is_always = at(task.spec, "triggerPolicy").get("strategy") == ALWAYS
            if is_always or (before <= made.keys() and (not failed or before & going_on)):
                if is_always or failed:
                    going_on.add(name)
                try:
                    own = self._task(task, self._arguments(task, inputs, made), index)
                except TrainpoolError as error:
                    self.problems.append(f"{task.path} failed: {error}")
                    own = None
                if own is None:
                    failed.add(name)
                else:
                    made[name] = own
        return None if failed else outputs.of_dag(component, lambda name: made.get(name, {}))

    def _arguments(self, task: Task, inputs: Json, made: Mapping[str, Json]) -> Json:
        arguments = {}
        for kind, word in KINDS:
            for name, source in at(task.spec, "inputs", kind).items():
                if output := source.get(f"taskOutput{word}"):
                    value = made.get(output["producerTask"], {}).get(output[f"output{word}Key"])
                elif status := source.get("taskFinalStatus"):
                    value = self._final_status(status["producerTask"], made)
                elif outer := source.get(f"componentInput{word}"):
                    value = inputs.get(outer)
                else:
                    value = source.get("runtimeValue", {}).get("constant")
                field = FIELD.fullmatch(source.get("parameterExpressionSelector", ""))
                arguments[name] = _field_of(value, field[1]) if field else value
        return arguments

    def _final_status(self, producer: str, made: Mapping[str, Json]) -> Json:
        error = {} if producer in made else {"code": 1, "message": f"Task {producer} failed."}
        return {
            "state": "FAILED" if error else "SUCCEEDED",
            "pipelineJobResourceName": self._run_level["pipeline_job_resource_name"],
            "pipelineTaskName": producer,
            "error": error,
        }

    def _task(self, task: Task, arguments: Json, index: list[int]) -> Json | None:
        if not _is_triggered(task, arguments):
            return {}
        if task.is_dag:
            resolver = Resolver({"inputs": {"parameterValues": dict(arguments)}}, self._run_level)
            for name, source in task.bound.items():
                if "runtimeValue" in source:
                    arguments[name] = resolved(arguments[name], resolver)
        start = self._dag if task.is_dag else self._execute
        loop = task.spec.get("parameterIterator") or task.spec.get("artifactIterator")
        if not loop:
            return start(task, arguments, index)

        def iteration(number: int, item: Any) -> Json | None:
            return start(task, {**arguments, loop["itemInput"]: item}, [*index, number])

        items = _items(loop["items"], arguments)
        limit = task.spec.get("iteratorPolicy", {}).get("parallelismLimit") or _ITERATIONS_AT_ONCE
        with ThreadPoolExecutor(min(limit, _ITERATIONS_AT_ONCE)) as pool:
            results = list(pool.map(iteration, range(len(items)), items))
        done = [each for each in results if each is not None]
        return outputs.of_loop(task, done) if len(done) == len(results) else None


def _is_triggered(task: Task, arguments: Json) -> bool:
    condition = task.spec.get("triggerPolicy", {}).get("condition", "true")
    for name in (name for name in conditions.operands(condition) if arguments.get(name) is None):
        logging.getLogger("trainpool").warning(
            "a condition compares %s, which is None. A platform may refuse that, so give it a "
            "value before you submit.",
            name.removeprefix(CHANNEL),
        )
    try:
        return conditions.holds(condition, arguments)
    except (TypeError, ValueError) as error:
        raise TrainpoolError(f"its condition has no answer: {error}. Check its values.") from None


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _field_of(item: Any, key: str) -> Any:
    fields = _parsed(item)
    if not isinstance(fields, dict) or key not in fields:
        raise TrainpoolError(f"a loop's item has no field {key}. Give each item that key.")
    return fields[key]


def _items(source: Json, arguments: Json) -> list[Any]:
    name = source.get("inputParameter") or source.get("inputArtifact")
    items = _parsed(arguments.get(name) if name else source["raw"])
    if not isinstance(items, list):
        what = "None" if items is None else "no list"
        name = str(name).removeprefix(CHANNEL)
        raise TrainpoolError(f"a loop runs over {name}, which is {what}. Give it a list.")
    return items
