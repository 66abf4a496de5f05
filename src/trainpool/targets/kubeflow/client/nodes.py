"""Find a pipeline's tasks among the nodes of its Argo Workflow.

A node's name says where it is. In `RUN.root.loop.iteration-iterations(1:1).iteration-item.train.
executor(2)`, the pod is the third attempt at `train` in the loop's second iteration. Before a
task's own pod, a driver resolves its inputs and looks in the cache.
"""

import contextlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from trainpool.ir.pipeline import Json
from trainpool.results import State, TaskExecution
from trainpool.targets.values import time_in

# The names of the DAGs around a task and its own, and its place in each loop.
Place = tuple[tuple[str, ...], tuple[int, ...]]
_PART = re.compile(r"([^(]*)(?:\((\d+):[^)]*\))?.*", re.DOTALL)
# In place of a message, where the platform gives none.
UNEXPLAINED = "it failed"
_BAD = ("failed", "cancelled")
_PHASES: dict[str, State] = {
    **dict.fromkeys(("", "Pending"), "pending"),
    "Running": "running",
    "Succeeded": "succeeded",
    **dict.fromkeys(("Failed", "Error"), "failed"),
    **dict.fromkeys(("Skipped", "Omitted"), "skipped"),
}


@dataclass(frozen=True)
class Node:
    fields: Json
    pod: str
    # Whether the run that it belongs to was terminated.
    was_terminated: bool

    @property
    def id(self) -> str:
        """A retry of the run makes a new pod of the same name."""
        return f"{self.pod}@{re.sub(r'[^0-9]', '', self.fields.get('startedAt') or '')}"

    @property
    def message(self) -> str:
        return str(self.fields.get("message") or "")

    @property
    def state(self) -> State:
        state = _PHASES[self.fields.get("phase", "")]
        # A termination's signals give 137 or 143.
        by_itself = re.search(r"OOMKilled|exit code (?!137|143)", self.message)
        return "cancelled" if state == "failed" and self.was_terminated and not by_itself else state

    @property
    def has_started(self) -> bool:
        """Not where its pod still waits, or waited until the run was stopped."""
        has_waited = self.state == "cancelled" and "outputs" not in self.fields
        return self.state != "pending" and not has_waited

    @property
    def is_pod(self) -> bool:
        return self.fields.get("type") in ("Pod", "Plugin")

    @property
    def is_driver(self) -> bool:
        """Not one that is a step of its own, as for a volume."""
        is_named = _parts(self.fields["name"])[-1][0].endswith("-driver")
        return is_named and self.fields.get("templateName", "").endswith("-driver")

    def time(self, key: str) -> str | None:
        return time_in(self.fields, key)

    def output(self, name: str) -> str:
        given = (self.fields.get("outputs") or {}).get("parameters", [])
        return next((each.get("value", "") for each in given if each["name"] == name), "")


@dataclass
class Step:
    """The nodes of one task in one iteration, in the order in which they started."""

    nodes: list[Node] = field(default_factory=list)
    # Those that a retry of the run has removed.
    earlier: list[Node] = field(default_factory=list)

    @property
    def driver(self) -> Node | None:
        drivers = [n for n in self.nodes if n.is_driver and n.fields.get("type") != "Retry"]
        return drivers[-1] if drivers else None

    @property
    def attempts(self) -> list[Node]:
        """Its own pods, and drivers that did not let it start."""
        pods = [node for node in [*self.earlier, *self.nodes] if node.is_pod]
        return [n for n in pods if not n.is_driver or n.state in _BAD]

    @property
    def is_cached(self) -> bool:
        return bool(self.driver and self.driver.output("cached-decision") == "true")

    @property
    def is_waiting(self) -> bool:
        """For its first pod, or after a failure for the next."""
        if self.is_cached or (self.attempts and self.attempts[-1].state not in _BAD):
            return False
        is_retried = bool(self.attempts) and self.attempts[-1] in self.earlier
        return is_retried or any(node.state in ("pending", "running") for node in self.nodes)

    def executor_input(self) -> Json:
        """The driver writes it into the pod's command, unless the task is cached."""
        with contextlib.suppress(ValueError, LookupError):
            patch = json.loads(self.driver.output("pod-spec-patch") if self.driver else "")
            main = patch["containers"][0]
            words = [*main.get("command", []), *main.get("args", [])]
            return dict(json.loads(words[words.index("--executor_input") + 1]))
        return {}


def lost_id(pod_id: str, number: int) -> str:
    """For a pod whose name, and with that its log, has gone to the next one."""
    return f"{pod_id}~{number}"


def nodes_of(workflow: Json, was_terminated: bool) -> list[Node]:
    metadata = workflow.get("metadata", {})
    is_by_id = metadata.get("annotations", {}).get("workflows.argoproj.io/pod-name-format") == "v1"

    def pod(node: Json) -> str:
        by_template = metadata["name"], node.get("templateName"), node["id"].rpartition("-")[2]
        return str(node["id"]) if is_by_id else "-".join(filter(None, by_template))

    listed = workflow.get("status", {}).get("nodes") or {}
    # KFP's retry may leave a copy of a node under its pod's name.
    once = {n["id"]: listed.get(n["id"], n) for n in listed.values()}
    return [Node(node, pod(node), was_terminated) for node in once.values()]


def steps_of(
    nodes: Iterable[Node], earlier: Iterable[Node]
) -> tuple[dict[Place, Step], list[TaskExecution]]:
    """And the drivers of DAGs whose last attempt failed."""
    steps: dict[Place, Step] = {}
    drivers: dict[Place, Node] = {}
    current = sorted(nodes, key=_order)
    for node in current:
        if place := _place(node):
            steps.setdefault(place, Step()).nodes.append(node)
        elif node.is_pod:
            parts = _parts(node.fields["name"])
            drivers[tuple(n for n, _ in parts), tuple(i or 0 for _, i in parts)] = node
    ids = {node.id for node in current}
    for node in sorted(earlier, key=_order):
        if node.id not in ids and (place := _place(node)):
            steps.setdefault(place, Step()).earlier.append(node)
    return steps, [_failure(node) for node in drivers.values() if node.state == "failed"]


def _failure(driver: Node) -> TaskExecution:
    """Of a DAG's driver. All loops have the same names for theirs."""
    names = [name for name, _ in _parts(driver.fields["name"]) if not name.startswith("iteration-")]
    name = f"{names[-1].removesuffix('-driver')}-driver"
    return TaskExecution(name, "failed", driver.id, error=driver.message or UNEXPLAINED)


def _order(node: Node) -> tuple[str, list[int]]:
    """Times are in whole seconds, so the attempts' numbers settle a tie."""
    return node.time("startedAt") or "~", [
        int(number) for number in re.findall(r"\((\d+)\)", node.fields["name"])
    ]


def _parts(name: str) -> list[tuple[str, int | None]]:
    found = [match for part in name.split(".") if (match := _PART.fullmatch(part))]
    return [(match[1], None if match[2] is None else int(match[2])) for match in found]


def _place(node: Node) -> Place | None:
    """None for the nodes of a DAG."""
    template = node.fields.get("templateName", "")
    if not re.search(r"system-(container|importer)", template):
        return None
    names: list[str] = []
    index: list[int] = []
    # The first two are the Workflow and its root.
    for name, iteration in _parts(node.fields["name"])[2:]:
        if iteration is not None:
            index.append(iteration)
        elif name == "onExit":
            # An exit task hangs below the DAG that it waits for, which is its sibling.
            del names[-1:]
        elif name != "iteration-item":
            names.append(name)
    if "system-container-impl" in template:
        del names[-1:]
    elif node.is_driver and names:
        names[-1] = names[-1].removesuffix("-driver")
    return (tuple(names), tuple(index)) if names else None
