"""Work out a run's outputs from those of its tasks."""

from collections.abc import Sequence

from trainpool.ir.graph import output_sources
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.results import TaskExecution


def run_outputs(pipeline: Pipeline, executions: Sequence[TaskExecution]) -> Json:
    """Those that are known so far."""
    made = {(e.path, *e.index): e.outputs for e in executions if e.state == "succeeded"}

    def of_task(spec: Json, path: str, index: list[int]) -> Json:
        task = Task(pipeline, "", spec, None)
        if not task.is_dag:
            return made.get((path, *index), {})
        if not task.is_loop:
            return of_dag(task.component["dag"], f"{path}/", index)
        depth = len(index)
        inside = (e for e in executions if e.path.startswith(f"{path}/") and e.index[depth:])
        numbers = sorted({e.index[depth] for e in inside if e.index[:depth] == index})
        each = [of_dag(task.component["dag"], f"{path}/", [*index, number]) for number in numbers]
        # A list that lacks an iteration would be wrong.
        names = set.intersection(*map(set, each)) if each else set()
        return {name: [own[name] for own in each] for name in names}

    def of_dag(dag: Json, prefix: str, index: list[int]) -> Json:
        wiring, outputs = dag.get("outputs", {}), {}
        for name, spec in {**wiring.get("parameters", {}), **wiring.get("artifacts", {})}.items():
            for task, key in output_sources(spec):
                if key in (found := of_task(dag["tasks"][task], prefix + task, index)):
                    outputs[name] = found[key]
        return outputs

    return of_dag(pipeline.spec["root"].get("dag", {}), "", [])
