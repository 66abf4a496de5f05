"""Read a run's status from Vertex's PipelineJob."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from trainpool.errors import InputError
from trainpool.ir import archives, mark
from trainpool.ir.outputs import run_outputs
from trainpool.ir.pipeline import Json
from trainpool.planning.setups import setups_of
from trainpool.results import FINAL_STATES, RunStatus, State, TaskExecution, worst
from trainpool.runtime.specs.verdict import STOPPED
from trainpool.targets.client import described, status_from, sum_up
from trainpool.targets.values import as_output, declared, time_in
from trainpool.targets.vertex.client import refusals
from trainpool.targets.vertex.client.failures import Explanation
from trainpool.targets.vertex.client.records import Record
from trainpool.targets.vertex.client.task_tree import Node, decoded, error_of
from trainpool.targets.vertex.compiling.checks import RESOURCES_OUTPUT

# Gives the failed tasks' last words by their ids. The flag says whether the run has ended.
Explain = Callable[[Sequence[Node], bool], Mapping[str, Explanation]]


def status_of(record: Record, run_id: str, url: str, project: str, explain: Explain) -> RunStatus:
    pipeline, root, has_ended = record.pipeline, record.tree, record.state in FINAL_STATES
    nodes = [node for node in root.below() if _is_shown(node)]
    words = explain([node for node in nodes if node.state == "failed"], has_ended)
    executions = [_execution(node, words.get(node.id, Explanation())) for node in nodes]
    run = replace(
        status_from(record.summary(), url, "vertex"),
        id=run_id,
        outputs={**run_outputs(pipeline, executions), **_outputs(root, pipeline.spec["root"])},
        setups=setups_of(pipeline, record.parameters),
    )
    found = sum_up(run, executions, _other_states(root))
    for task in (task for task in pipeline.tasks if task.name in found.tasks):
        # A run of a later release still has a status.
        with contextlib.suppress(InputError):
            if (marked := mark.read(task)) and marked.fell_back:
                found.tasks[task.name].warnings.append(marked.fell_back.replace("\n", " "))
    # The run's own error is mostly an echo, so it comes after the tasks'.
    own, account = error_of(record.job), record.job.get("serviceAccount")
    # Not from the logs, in which the account that lacks a role may be the job's.
    said = "\n".join([own, *map(_cause, nodes)])
    remedy = refusals.during_run(said, project, account, record.pipeline_root)
    return replace(found, error="\n".join(filter(None, [found.error, own, remedy])) or None)


def _is_shown(node: Node) -> bool:
    if node.is_dag:
        # A DAG mostly fails because a task in it did.
        return node.state == "failed" and all(each.state != "failed" for each in node.below())
    return not _is_ours(node) or node.state == "failed" or bool(_cause(node))


def _is_ours(node: Node) -> bool:
    return bool(node.task and archives.is_added(node.task))


def _other_states(root: Node) -> dict[str, State]:
    """Every entry is listed under Vertex's name for it: DAGs, and display names too."""
    states: dict[str, list[State]] = {}
    for node in root.below():
        if not _is_ours(node):
            states.setdefault(node.name, []).append(node.state)
    return {name: worst(each) for name, each in states.items()}


def _execution(node: Node, logged: Explanation) -> TaskExecution:
    component, causes = node.task.component if node.task else {}, [_cause(node), logged.text]
    # Vertex says only that a replica exited, and the runtime's report says why.
    if logged.cause not in (None, STOPPED):
        causes.reverse()
    execution = TaskExecution(
        task=node.task.name if node.task else node.name,
        state=node.state,
        id=node.id,
        index=list(node.index),
        started=time_in(node.detail, "startTime"),
        finished=time_in(node.detail, "endTime"),
        parameters=_values(node, "input", component),
        outputs=_outputs(node, component),
        cached=node.cached,
        error="\n".join(filter(None, causes)) or None,
    )
    return described(execution, node.task)


def _cause(node: Node) -> str:
    earlier = list(filter(None, map(error_of, node.detail.get("pipelineTaskStatus", []))))
    if (final := error_of(node.detail)) or not earlier:
        return final
    if node.detail.get("state") in ("PENDING", "RUNNING"):
        return f"Vertex is trying again after: {earlier[-1]}"
    return "" if node.state == "succeeded" else earlier[-1]


def _outputs(node: Node, component: Json) -> Json:
    # Vertex names an artifact before it is written.
    if node.state != "succeeded":
        return {}
    outputs = _values(node, "output", component)
    if node.task and node.task.is_google_launcher:
        outputs.pop(RESOURCES_OUTPUT, None)
    for name, listed in node.detail.get("outputs", {}).items():
        outputs[name] = as_output(listed, declared(component, "output", "artifacts").get(name, {}))
    return outputs


def _values(node: Node, side: str, component: Json) -> Json:
    pairs, prefix = node.metadata.items(), f"{side}:"
    values = {key.removeprefix(prefix): value for key, value in pairs if key.startswith(prefix)}
    return decoded(values, declared(component, side))
