"""Find a run's tasks and pods in KFP's `task_details`, where the server withholds the Workflow.

A row has a node's last name, its state and the ids of its children, and no message. An id is the
hash of a whole name, so the names that the pipeline implies tell which row is which.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.results import FINAL_STATES, State, TaskExecution
from trainpool.targets.kubeflow.client.nodes import UNEXPLAINED, Node
from trainpool.targets.kubeflow.client.records import STATES, Record, time_of


@dataclass(frozen=True)
class _Place:
    task: Task
    index: list[int]
    # The whole name of the node above its pods.
    executor: str


def executions_of(record: Record) -> Iterator[TaskExecution]:
    rows = record.details
    if not (rows and record.pipeline):
        return
    names, tree = {t.name for t in record.pipeline.tasks if not t.is_dag}, _Tree(rows)
    places = dict(tree.places(record.pipeline))
    for row in rows:
        name, state = row.display_name or "", _state(row, record)
        if name not in names and state == "failed":
            name = name.removesuffix("-driver")
        if name not in names:
            continue
        started, finished = time_of(row.start_time), time_of(row.end_time)
        base = TaskExecution(name, state, started=started, finished=finished)
        if place := next(filter(None, map(places.get, _children(row))), None):
            yield from _attempts(base, place, tree.pods(place))
        else:
            error = "it failed. Its log is on the run's page." if state == "failed" else None
            yield replace(base, error=error)


def pods_lost(record: Record, node: Node) -> list[str | None]:
    """When the node's pod was made again. Argo keeps one node, and only KFP's history shows it."""
    own = node.fields.get("displayName"), node.time("startedAt"), node.time("finishedAt")
    rows = [
        row
        for row in record.details
        if row.display_name == own[0]
        and (time_of(row.start_time), time_of(row.end_time)) == own[1:]
    ]
    history = (rows[0].state_history or []) if len(rows) == 1 else []
    return [
        time_of(new.update_time)
        for old, new in itertools.pairwise(history)
        if (old.state, new.state) == ("RUNNING", "PENDING")
    ]


def _state(row: Any, record: Record) -> State:
    # KFP has no state for a node that Argo left out after a failure.
    state = STATES[row.state] if row.state else "skipped"
    if state == "failed" and record.was_terminated:
        return "cancelled"
    if state in ("pending", "running") and record.state in FINAL_STATES:
        return record.state if state == "running" else "skipped"
    return state


def _attempts(base: TaskExecution, place: _Place, pods: list[str]) -> Iterator[TaskExecution]:
    base = replace(base, index=place.index, path=place.task.path)
    if not pods:
        yield replace(base, cached=base.state == "succeeded")
    for pod in pods:
        state = base.state if pod == pods[-1] else "failed"
        error = UNEXPLAINED if state == "failed" else None
        yield replace(base, id=pod, state=state, error=error)


def _children(row: Any) -> list[str]:
    return [child.pod_name for child in row.child_tasks or [] if child.pod_name]


class _Tree:
    def __init__(self, rows: list[Any]) -> None:
        self._ids = {child for row in rows for child in _children(row)}
        self._workflow = min(self._ids, default="").rpartition("-")[0]
        shown = {row.display_name or "" for row in rows}
        # From KFP 2.17, each node has its attempts below it.
        self._first = "(0)" if "root(0)" in shown else ""
        numbers = (re.match(r"iteration-iterations\((\d+):", name) for name in shown)
        self._longest_loop = max((int(found[1]) + 1 for found in numbers if found), default=0)

    def places(self, pipeline: Pipeline) -> Iterator[tuple[str, _Place]]:
        """By the id of the child that the task's own row would have."""
        root = f"{self._workflow}{self._first}.root{self._first}"
        return self._below(pipeline, pipeline.spec["root"], None, root, [])

    def pods(self, place: _Place) -> list[str]:
        """Oldest first."""
        attempts = (self._id(f"{place.executor}({number})") for number in itertools.count())
        ids = list(itertools.takewhile(self._ids.__contains__, attempts))
        if not (ids or self._first):
            ids = [self._id(place.executor)]
        return [f"{self._workflow}-{_template(place.task)}-{i.rpartition('-')[2]}" for i in ids]

    def _below(
        self, pipeline: Pipeline, dag: Json, parent: Task | None, above: str, index: list[int]
    ) -> Iterator[tuple[str, _Place]]:
        first = self._first
        for name, spec in dag["dag"].get("tasks", {}).items():
            task, node = Task(pipeline, name, spec, parent), f"{above}.{name}{first}"
            if spec.get("triggerPolicy", {}).get("strategy") == "ALL_UPSTREAM_TASKS_COMPLETED":
                node = f"{above}.{spec['dependentTasks'][0]}.onExit{first}.{name}{first}"
            if "parameterIterator" in spec:
                for n in range(self._longest_loop):
                    item = f"{node}.iteration-iterations({n}:{n}){first}.iteration-item{first}"
                    yield from self._below(pipeline, task.component, task, item, [*index, n])
            elif task.is_dag:
                yield from self._below(pipeline, task.component, task, node, index)
            else:
                place = _Place(task, index, f"{node}.executor")
                yield self._id(node if first else place.executor), place

    def _id(self, name: str) -> str:
        """Argo's, which is FNV-1a."""
        value = 0x811C9DC5
        for byte in name.encode():
            value = (value ^ byte) * 0x01000193 & 0xFFFFFFFF
        return f"{self._workflow}-{value}"


def _template(task: Task) -> str:
    metadata = task.kubernetes.get("podMetadata", {})
    counts = [len(metadata.get(key, {})) for key in ("annotations", "labels")]
    prefix = f"metadata-{counts[0]}-{counts[1]}-" if any(counts) else ""
    retry = "retry-" if "retryPolicy" in task.spec else ""
    return f"{prefix}{retry}system-container-impl"
