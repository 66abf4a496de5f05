"""Work out the outputs of a DAG, a loop or a whole run from those of its tasks."""

from collections.abc import Callable, Sequence

from trainpool.ir.pipeline import Json, Pipeline, Task, at
from trainpool.results import TaskExecution


def of_dag(component: Json, of_task: Callable[[str], Json]) -> Json:
    """With `dsl.OneOf` an output has several sources, of which one has run."""
    wiring, outputs = at(component, "dag", "outputs"), {}
    for name, spec in (at(wiring, "parameters") | at(wiring, "artifacts")).items():
        sources = [spec.get("valueFromParameter"), *spec.get("artifactSelectors", [])]
        sources += at(spec, "valueFromOneof").get("parameterSelectors", [])
        for source in filter(None, sources):
            key = source.get("outputParameterKey") or source["outputArtifactKey"]
            if key in (made := of_task(source["producerSubtask"])):
                outputs[name] = made[key]
    return outputs


def of_loop(loop: Task, iterations: Sequence[Json]) -> Json:
    """Over nested loops, parameters give a list of lists, and artifacts one list."""
    artifacts = at(loop.component, "outputDefinitions", "artifacts")
    outputs: Json = {}
    for name in [*at(loop.component, "outputDefinitions", "parameters"), *artifacts]:
        outputs[name] = []
        for value in (each[name] for each in iterations if name in each):
            outputs[name] += value if isinstance(value, list) and name in artifacts else [value]
    return outputs


def run_outputs(pipeline: Pipeline, executions: Sequence[TaskExecution]) -> Json:
    """Those that are known so far."""
    made = {(e.path, *e.index): e.outputs for e in executions if e.state == "succeeded"}

    def inside(dag: Task | None, index: list[int]) -> Json:
        component = dag.component if dag else pipeline.spec["root"]
        specs = at(component, "dag", "tasks")
        return of_dag(
            component, lambda name: of_task(Task(pipeline, name, specs[name], dag), index)
        )

    def of_task(task: Task, index: list[int]) -> Json:
        if not task.is_dag:
            return made.get((task.path, *index), {})
        if not task.is_loop:
            return inside(task, index)
        depth, prefix = len(index), f"{task.path}/"
        within = (e.index for e in executions if e.path.startswith(prefix) and e.index[depth:])
        numbers = sorted({each[depth] for each in within if each[:depth] == index})
        each = [inside(task, [*index, number]) for number in numbers]
        # A list that lacks an iteration would be wrong.
        whole = set.intersection(*map(set, each)) if each else set()
        return {name: values for name, values in of_loop(task, each).items() if name in whole}

    return inside(None, [])
