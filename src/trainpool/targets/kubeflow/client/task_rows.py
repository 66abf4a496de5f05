"""Read the rows of KFP's tasks API, which servers without ML Metadata have."""

from collections.abc import Iterator
from dataclasses import replace

from trainpool.errors import UnknownAnswer
from trainpool.ir.pipeline import Json
from trainpool.results import Artifact, State, TaskExecution
from trainpool.targets.kubeflow.client.nodes import UNEXPLAINED, lost_id
from trainpool.targets.kubeflow.client.records import Record
from trainpool.targets.retrying import task_at
from trainpool.targets.values import artifacts, declared, time_in

_STATES: dict[str | None, State] = {
    **dict.fromkeys((None, "RUNTIME_STATE_UNSPECIFIED", "PENDING"), "pending"),
    **dict.fromkeys(("SUCCEEDED", "CACHED"), "succeeded"),
    "RUNNING": "running",
    "FAILED": "failed",
    "SKIPPED": "skipped",
}


def executions_of(record: Record) -> Iterator[TaskExecution]:
    """Each attempt at each step, and the groups that have failed by themselves."""
    rows = {row["task_id"]: row for row in record.tasks or []}
    failed_in = {row.get("parent_task_id") for row in rows.values() if row.get("state") == "FAILED"}
    for row in rows.values():
        names = row["scope_path"].split(".")[1:]
        task = task_at(record.pipeline, names) if record.pipeline else None
        state = _state(row, record)
        is_step = row["type"] in ("RUNTIME", "IMPORTER")
        if not is_step and (row.get("state") != "FAILED" or row["task_id"] in failed_in):
            continue
        said = row.get("status_metadata", {}).get("message")
        last = TaskExecution(
            task=row["name"],
            state=state,
            id=row["task_id"],
            index=_index(row, rows),
            started=time_in(row, "create_time"),
            finished=time_in(row, "end_time"),
            parameters=_values(row.get("inputs", {})),
            outputs=_outputs(row, task.component if task else {}) if state == "succeeded" else {},
            cached=row.get("state") == "CACHED",
            error=(said or UNEXPLAINED) if state == "failed" else None,
            path="/".join(names),
        )
        yield from _attempts(last, row.get("pods", []))


def _state(row: Json, record: Record) -> State:
    if row.get("state") not in _STATES:
        raise UnknownAnswer(f"KFP gives the task {row['name']} the state {row['state']}")
    state = _STATES[row.get("state")]
    return "cancelled" if state == "failed" and record.was_terminated else record.ended(state)


def _index(row: Json, rows: dict[str, Json]) -> list[int]:
    parent = rows.get(row.get("parent_task_id", ""))
    if parent is None:
        return []
    own = int(row.get("type_attributes", {}).get("iteration_index", 0))
    return [*_index(parent, rows), own] if parent["type"] == "LOOP" else _index(parent, rows)


def _attempts(last: TaskExecution, pods: list[Json]) -> Iterator[TaskExecution]:
    names = [pod["name"] for pod in pods if pod.get("type") == "EXECUTOR"]
    for number, name in enumerate(names[:-1]):
        own = lost_id(name, number) if name in names[number + 1 :] else name
        yield replace(last, id=own, state="failed", finished=None, outputs={}, error=UNEXPLAINED)
    if names:
        yield replace(last, id=names[-1])
    elif last.state == "failed" and pods:
        yield replace(last, id=pods[-1]["name"])
    else:
        # Its driver has run, and its own pod has not reported yet.
        yield replace(last, state="pending" if last.state == "running" else last.state)


def _values(side: Json) -> Json:
    return {each["parameter_key"]: each.get("value") for each in side.get("parameters", [])}


def _outputs(row: Json, component: Json) -> Json:
    defined = declared(component, "output", "artifacts")
    listed: dict[str, list[Artifact]] = {}
    for each in row.get("outputs", {}).get("artifacts", []):
        listed.setdefault(each["artifact_key"], []).extend(artifacts(each.get("artifacts", [])))
    outputs = _values(row.get("outputs", {}))
    for name, own in listed.items():
        if defined.get(name, {}).get("isArtifactList"):
            outputs[name] = own
        elif own and name != "executor-logs":
            # Each metric is an artifact of its own.
            metadata = {key: value for each in own for key, value in each.metadata.items()}
            outputs[name] = Artifact(own[0].uri, metadata)
    return outputs
