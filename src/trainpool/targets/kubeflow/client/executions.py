"""Find a run's executions: in its Workflow, in KFP's tasks, or in KFP's list of Argo's nodes."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace

from trainpool.errors import UnknownAnswer
from trainpool.ir import values
from trainpool.ir.archives import is_added
from trainpool.ir.pipeline import Json, Task
from trainpool.results import FINAL_STATES, Artifact, TaskExecution
from trainpool.targets.client import described
from trainpool.targets.kubeflow.client import details, nodes, task_rows
from trainpool.targets.kubeflow.client.nodes import UNEXPLAINED, Node, Place, Step
from trainpool.targets.kubeflow.client.records import Record
from trainpool.targets.values import declared, typed

_ON_ITS_WAY = ("", "ContainerCreating", "PodInitializing")


def executions_of(
    record: Record, earlier: Iterable[Node] = ()
) -> tuple[list[TaskExecution], list[TaskExecution]]:
    """Those of the steps, and the failures of groups. `earlier` are the nodes before a retry."""
    try:
        rows = list(task_rows.executions_of(record))
        if current := nodes.nodes_of(record.workflow, record.was_terminated):
            steps, groups = nodes.steps_of(current, earlier)
            found = [each for place in steps for each in _of_step(record, place, steps[place])]
            return list(_completed(record, _with_outputs(found, rows))), groups
        if record.tasks is None:
            return list(_completed(record, details.executions_of(record))), []
        groups = [each for each in rows if _is_group(record, each)]
        return list(_completed(record, (each for each in rows if each not in groups))), groups
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UnknownAnswer(f"KFP's tasks of run {record.run.run_id} have {error!r}") from None


def _is_group(record: Record, execution: TaskExecution) -> bool:
    task = record.task_of(execution)
    return not execution.path or bool(task and task.is_dag)


def _completed(record: Record, found: Iterable[TaskExecution]) -> Iterator[TaskExecution]:
    """With their labels and types, and less our own steps while all is well with them."""
    for each in found:
        task = record.task_of(each)
        if task is None:
            yield described(each, None)
        elif each.error or not is_added(task):
            # Every attempt has the same inputs, which is how a later one is known to replace it.
            given = {**_written_inputs(task, each.index, record.parameters), **each.parameters}
            outputs = typed(each.outputs, declared(task.component, "output"))
            own = replace(each, parameters=typed(given, task.inputs), outputs=outputs)
            # With no place, a later iteration must not pass for another attempt at this one.
            yield replace(described(own, task), path=each.path)


def _with_outputs(found: list[TaskExecution], rows: list[TaskExecution]) -> list[TaskExecution]:
    made = {(e.path, *e.index): e.outputs for e in rows if e.state == "succeeded"}
    return [
        replace(each, outputs=made.get((each.path, *each.index), each.outputs))
        if each.state == "succeeded"
        else each
        for each in found
    ]


def _of_step(record: Record, place: Place, step: Step) -> list[TaskExecution]:
    names, index = place
    attempts, given, path = step.attempts, step.executor_input(), "/".join(names)
    inputs = given.get("inputs", {}).get("parameterValues", {})
    # Its id is for what has no pod of its own.
    base = TaskExecution(names[-1], "pending", f"{path}{[*index]}", [*index], parameters=inputs)
    base = replace(base, path=path)
    outputs = _artifacts(record.task_of(base), given)
    found = [each for node in attempts for each in _in_pod(record, base, node, outputs)]
    is_over = record.state in FINAL_STATES or record.was_terminated
    if step.is_cached and step.driver:
        started, finished = step.driver.time("startedAt"), step.driver.time("finishedAt")
        found += [replace(base, state="succeeded", cached=True, started=started, finished=finished)]
    elif step.is_waiting and not is_over:
        cause = found[-1].error if found and attempts[-1] not in step.earlier else None
        found.append(replace(base, error=cause and f"KFP is trying again after: {cause}"))
    elif not found:
        is_over |= any(node.state == "skipped" for node in step.nodes)
        found.append(replace(base, state="skipped" if is_over else "pending"))
    return found


def _in_pod(
    record: Record, base: TaskExecution, node: Node, outputs: Json
) -> Iterator[TaskExecution]:
    state, started, error = node.state, node.time("startedAt"), None
    for number, lost in enumerate(details.pods_lost(record, node)):
        why = "its pod was deleted or evicted, and Argo made it again"
        own = replace(base, id=nodes.lost_id(node.id, number), state="failed", error=why)
        yield replace(own, started=started, finished=lost)
        started = lost
    if state == "failed":
        error = node.message or UNEXPLAINED
    state = record.ended(state)
    if state == "pending" and node.message not in _ON_ITS_WAY:
        error = f"its pod waits: {node.message}"
    yield replace(
        base,
        id=node.id,
        state=state,
        started=started if node.has_started else None,
        finished=node.time("finishedAt"),
        outputs=outputs if state == "succeeded" else {},
        error=error,
    )


def _written_inputs(task: Task, index: list[int], parameters: Json) -> Json:
    """Those that the pipeline itself tells, for a task that is cached or has not started."""
    found = {}
    for name in task.inputs:
        each = values.values_of(task, name, dict(parameters))
        if len(each) > 1:
            # In nested loops, nothing says which loop's items these are.
            each = each[index[0] : index[0] + 1] if len(index) == 1 else []
        if each and "{{$" not in json.dumps(each[0]):
            found[name] = each[0]
    return found


def _artifacts(task: Task | None, executor_input: Json) -> Json:
    """Where the task was told to write them."""
    defined = declared(task.component, "output", "artifacts") if task else {}
    given = executor_input.get("outputs", {}).get("artifacts", {})
    return {
        name: Artifact(listed["artifacts"][0].get("uri", ""), {})
        for name, listed in given.items()
        if name in defined and listed.get("artifacts") and not defined[name].get("isArtifactList")
    }
