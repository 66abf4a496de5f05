"""Match the flat list of a run's task details with the tasks of its pipeline."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainpool.errors import UnknownAnswer
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.results import State
from trainpool.targets.values import seconds_in, time_in, typed

JOB_NAME = re.compile(r"projects/[^/\s]+/locations/[^/\s]+/customJobs/(\d+)")
_STATES: dict[str, State] = {
    **dict.fromkeys(("UNSPECIFIED", "STATE_UNSPECIFIED", "QUEUED", "PENDING"), "pending"),
    **dict.fromkeys(("RUNNING", "CANCELLING", "CANCEL_PENDING", "PAUSED"), "running"),
    # Vertex's SKIPPED is a cache hit.
    **dict.fromkeys(("SUCCEEDED", "SKIPPED"), "succeeded"),
    "NOT_TRIGGERED": "skipped",
    "FAILED": "failed",
    "CANCELLED": "cancelled",
}


@dataclass(eq=False)
class Node:
    """One entry of `taskDetails`."""

    detail: Json
    id: str
    children: list[Node] = field(default_factory=list)
    # None where the spec has no task of that name.
    task: Task | None = None
    index: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.detail.get("taskName", ""))

    @property
    def state(self) -> State:
        return state_of(self.detail)

    @property
    def cached(self) -> bool:
        return self.detail.get("state") == "SKIPPED"

    @property
    def created(self) -> float:
        return seconds_in(self.detail, "createTime")

    @property
    def ended(self) -> float:
        return seconds_in(self.detail, "endTime")

    @property
    def is_dag(self) -> bool:
        is_called_so = self.detail.get("execution", {}).get("schemaTitle") == "system.DagExecution"
        return bool(self.children) or is_called_so or bool(self.task and self.task.is_dag)

    @property
    def metadata(self) -> Json:
        """It has the parameters, as `input:NAME` and `output:NAME`."""
        found: Json = self.detail.get("execution", {}).get("metadata", {})
        return found

    @property
    def attempts(self) -> list[str]:
        """The number of each attempt's CustomJob. A cache hit may name those of another run."""
        executor = self.detail.get("executorDetail", {})
        own = {**executor.get("containerDetail", {}), **executor.get("customJobDetail", {})}
        names = [*own.get("failedMainJobs", []), *own.get("failedJobs", [])]
        names += [own.get("mainJob", ""), own.get("job", "")]
        return [] if self.cached else JOB_NAME.findall(" ".join(names))

    @property
    def launches(self) -> bool:
        """Its CustomJobs are Google's launcher, and the training is in another."""
        is_container = "containerDetail" in self.detail.get("executorDetail", {})
        return is_container and bool(self.task and self.task.is_google_launcher)

    @property
    def launched(self) -> list[str]:
        """Vertex has this output only once the launcher has ended."""
        named = str(self.metadata.get("output:gcp_resources", ""))
        return [] if self.cached else JOB_NAME.findall(named)

    def below(self) -> Iterator[Node]:
        for child in self.children:
            yield child
            yield from child.below()


def state_of(message: Json) -> State:
    """Of a run or a task."""
    state = str(message.get("state", "PENDING")).removeprefix("PIPELINE_STATE_")
    if state not in _STATES:
        raise UnknownAnswer(f"Vertex gives the state {state}")
    return _STATES[state]


def error_of(message: Json) -> str:
    """Of a run, a task or a job."""
    return str(message.get("error", {}).get("message", ""))


def decoded(values: Json, definitions: Json) -> Json:
    """Vertex may keep a number, a list or a mapping as text."""
    found = dict(values)
    for name, value in values.items():
        kind = definitions.get(name, {}).get("parameterType", "STRING")
        with contextlib.suppress(ValueError):
            if isinstance(value, str) and kind != "STRING":
                found[name] = json.loads(value)
    return typed(found, definitions)


def tree_of(job: Json, pipeline: Pipeline) -> Node:
    """Its root is the run, whether or not Vertex has an entry for that."""
    details = job.get("jobDetail", {}).get("taskDetails", [])
    root = Node(next((each for each in details if _is_the_run(each, job)), {}), "")
    nodes = [
        Node(each, each.get("taskId", f"entry-{number}"))
        for number, each in enumerate(details)
        if not _is_the_run(each, job)
    ]
    by_id = {node.id: node for node in nodes}
    for node in sorted(nodes, key=lambda n: (time_in(n.detail, "createTime") or "~", n.id)):
        by_id.get(node.detail.get("parentTaskId", ""), root).children.append(node)
    _match(pipeline, root.children, None, [])
    return root


def _is_the_run(detail: Json, job: Json) -> bool:
    """The run may have an entry of its own. Its top-level tasks may lack a parent too."""
    is_named_so = detail.get("taskName") == job["name"].rpartition("/")[2]
    is_typed_so = detail.get("execution", {}).get("schemaTitle") == "system.Run"
    return "parentTaskId" not in detail and (is_named_so or is_typed_so)


def _match(pipeline: Pipeline, nodes: list[Node], dag: Task | None, index: list[int]) -> None:
    """`nodes` are the tasks of one execution of `dag`."""
    loops: dict[str, tuple[Task, list[Node]]] = {}
    for node in nodes:
        node.task, node.index = _find(pipeline, dag, node), index
        if node.task and node.task.is_loop:
            loops.setdefault(node.task.name, (node.task, []))[1].append(node)
        elif node.children:
            _match(pipeline, node.children, node.task or dag, index)
    for loop, entries in loops.values():
        for number, inside in _iterations(pipeline, loop, entries):
            _match(pipeline, inside, loop, [*index, number])


def _iterations(
    pipeline: Pipeline, loop: Task, entries: list[Node]
) -> Iterator[tuple[int, list[Node]]]:
    """Google does not document how iterations are listed, so each way is understood."""
    children = [child for entry in entries for child in entry.children]
    if len(entries) > 1:
        # An entry for each iteration, and none for the loop.
        yield from enumerate(entry.children for entry in entries)
    elif not any(_find(pipeline, loop, child) for child in children):
        # An entry for the loop, and under it one for each iteration.
        for place, child in enumerate(children):
            numbered = child.name not in loop.names and re.search(r"\D(\d+)$", child.name)
            child.index = [*entries[0].index, int(numbered[1]) if numbered else place]
            yield child.index[-1], child.children
    else:
        # The tasks of all iterations, straight under the loop.
        for name in dict.fromkeys(child.name for child in children):
            yield from enumerate([child] for child in children if child.name == name)


def _find(pipeline: Pipeline, dag: Task | None, node: Node) -> Task | None:
    """By its name, or by a display name that no other has."""
    component = dag.component if dag else pipeline.spec["root"]
    specs = component.get("dag", {}).get("tasks", {})
    names = [name for name, s in specs.items() if s.get("taskInfo", {}).get("name") == node.name]
    if len(names) != 1:
        unique = node.detail.get("taskUniqueName", "").rpartition(".")[2]
        names = [name for name in (unique, node.name) if name in specs]
    return Task(pipeline, names[0], specs[names[0]], dag) if names else None
