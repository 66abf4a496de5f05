"""The order of a DAG's tasks, and the faults for which a platform refuses a graph."""

import graphlib
import re
from collections.abc import Iterator

from trainpool.errors import InputError, listing
from trainpool.ir import conditions
from trainpool.ir.parameters import is_required
from trainpool.ir.pipeline import KINDS, Json, Pipeline, Task, at

CHANNEL = "pipelinechannel--"


def upstream(spec: Json) -> set[str]:
    sources = (s for kind, _ in KINDS for s in at(spec, "inputs", kind).values())
    made = (each for source in sources for each in source.values() if isinstance(each, dict))
    producers = {each["producerTask"] for each in made if "producerTask" in each}
    return producers | set(spec.get("dependentTasks", []))


def in_order(tasks: Json) -> list[str]:
    waiting = {name: sorted(upstream(spec)) for name, spec in sorted(tasks.items())}
    return list(graphlib.TopologicalSorter(waiting).static_order())


def check(pipeline: Pipeline) -> None:
    for task in pipeline.tasks:
        for fault in _faults(task):
            raise InputError(f"{pipeline.origin}: task {task.path}: {fault}")
    for dag in [pipeline.spec["root"], *(task.component for task in pipeline.tasks if task.is_dag)]:
        try:
            in_order(dag["dag"].get("tasks", {}))
        except graphlib.CycleError as error:
            names = listing(dict.fromkeys(error.args[1]))
            problem = f"{names} wait for each other. Remove one of the dependencies."
            raise InputError(f"{pipeline.origin}: {problem}") from None


def _faults(task: Task) -> Iterator[str]:
    dag = task.parent.component if task.parent else task.pipeline.spec["root"]
    beside, bound = dag["dag"]["tasks"], task.spec.get("inputs", {})
    for name in sorted(upstream(task.spec) - beside.keys()):
        yield f"it waits for {name}, which is not beside it. Compile the pipeline's source again."
    for kind, word in KINDS:
        for name, source in bound.get(kind, {}).items():
            outer, made = source.get(f"componentInput{word}"), source.get(f"taskOutput{word}")
            if outer and outer not in at(dag, "inputDefinitions", kind):
                yield _of_a_field(outer) or (
                    f"KFP's compiler has not passed {outer.removeprefix(CHANNEL)} down to it. Move "
                    "the block around it into a @dsl.pipeline of its own, with that as an input."
                )
            if made:
                producer, key = made["producerTask"], made[f"output{word}Key"]
                component = Task(task.pipeline, "", beside[producer], task.parent).component
                if key not in at(component, "outputDefinitions", kind):
                    fault = f"its input {name} is {key} of {producer}, which has none."
                    yield _of_a_field(key) or fault
    item = task.spec.get("parameterIterator", {}).get("itemInput")
    for name, definition in task.inputs.items() if task.container else ():
        if is_required(definition) and name != item and name not in task.bound:
            yield f"nothing gives its input {name}. Pass a value where the task is made."
    try:
        conditions.operands(task.spec.get("triggerPolicy", {}).get("condition", "true"))
    except ValueError as error:
        yield f"its condition is no valid CEL: {error}. Compile it with a newer KFP."


def _of_a_field(name: str) -> str:
    """KFP's compiler sometimes takes `item.field` for a value from outside the loop."""
    if not (field := re.search(r"-subvar-(\w+)", name)):
        return ""
    return (
        f"KFP's compiler has lost the field {field[1]} of a loop's item, as it does in an f-string "
        "and in some nested blocks. Pass the whole item to the component, and read the field there."
    )
