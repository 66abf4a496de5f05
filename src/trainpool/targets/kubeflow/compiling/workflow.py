"""Estimate the size of the Argo Workflow that a run becomes, from KFP's and Argo's sources.

The Workflow holds each distinct container and component once, as they are. Its status has some
nodes for each execution, which Argo compresses together and encodes in base 64. A step's nodes
hold its container four times; from KFP 2.17, each node also has a parent that repeats it.
"""

import json
import random
import zlib
from collections import Counter
from dataclasses import dataclass, field

from trainpool.ir import values
from trainpool.ir.archives import NEVER
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.results import size_text

LIMIT, _SAFE = 1 << 20, 900 << 10
# KFP's own templates; and a node's id, times and host, compressed.
_TEMPLATES, _NODE = 25_000, 90
# Copies further apart than this are not matched.
_WINDOW = 32 << 10
_SAMPLED_NODES = 1500


@dataclass(frozen=True)
class WorkflowSize:
    spec: int
    # Up to KFP 2.16.
    status: int
    # Loops whose items a task makes. Each is counted once.
    open_loops: list[str]

    @property
    def newest(self) -> int:
        return self.spec + 2 * self.status

    @property
    def is_safe(self) -> bool:
        return self.newest <= _SAFE

    @property
    def is_hopeless(self) -> bool:
        return self.spec + self.status > LIMIT

    @property
    def room_for_text(self) -> int:
        return _SAFE - self.newest

    def is_mostly(self, text_size: int) -> bool:
        """Whether it would fit without that much carried text."""
        return self.newest - text_size < LIMIT

    def describe(self) -> str:
        return (
            f"a run would make a Workflow of about {size_text(self.newest)} on KFP 2.17 "
            f"({size_text(self.spec + self.status)} before it), where Argo allows 1 MiB"
        )

    def unchecked(self) -> list[str]:
        counted = "the Workflow's estimate counts one"
        return [f"how many items {loop} has: {counted}" for loop in self.open_loops]

    def warnings(self) -> list[str]:
        if self.is_safe:
            return []
        fate = "It would" if self.newest > LIMIT else "It is near that, and may"
        return [
            f"{self.describe()}. {fate} stop midway, unless the install offloads node status. Set "
            "`store`, move long functions to `source`, or split the longest loop."
        ]


def estimate(pipeline: Pipeline, parameters: Json) -> WorkflowSize:
    model = _Model(pipeline, parameters)
    model.add_dag(pipeline.spec["root"], None, 1)
    spec = _TEMPLATES + sum(map(len, model.spec))
    return WorkflowSize(spec, _packed_size(model.nodes), model.open_loops)


@dataclass
class _Model:
    pipeline: Pipeline
    parameters: Json
    spec: set[str] = field(default_factory=set)
    nodes: Counter[str] = field(default_factory=Counter)
    open_loops: list[str] = field(default_factory=list)

    def add_dag(self, component: Json, dag: Task | None, executions: int) -> None:
        text = _json(component)
        self.spec.add(text)
        self.nodes.update({text: executions + 1, "": 2 * executions})
        for name, spec in component["dag"].get("tasks", {}).items():
            task = Task(self.pipeline, name, spec, dag)
            self.spec.add(_json(spec) + name.ljust(500))
            if spec.get("triggerPolicy") == NEVER:
                self.nodes.update({_json(task.component): 2})
                self.add_dag(task.component, task, 0)
            elif task.is_dag:
                self.add_dag(task.component, task, executions * self._iterations(task))
            else:
                self._add_step(task, executions)

    def _add_step(self, task: Task, executions: int) -> None:
        component = _json(task.component)
        container = _json(task.container or task.executor)
        self.spec |= {component, container}
        driver = component + container + _json([task.spec, task.kubernetes])
        # The pod patch is the driver's output, and the input of two more nodes.
        patch = _json([component, task.command, task.env])
        self.nodes.update({driver + patch: executions, patch: 2 * executions})

    def _iterations(self, task: Task) -> int:
        if not task.is_loop:
            return 1
        lengths = list(map(len, values.items_of(task, self.parameters)))
        if not lengths:
            self.open_loops.append(task.path)
        return max(lengths, default=1)


def _json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _packed_size(nodes: Counter[str]) -> int:
    """Nodes are in the order of their ids, which are hashes."""
    large = {text: count for text, count in nodes.items() if len(text) > _WINDOW}
    size = sum(len(zlib.compress(text.encode(), 1)) * count for text, count in large.items())
    small = sorted((+nodes).keys() - large.keys())
    counts = [nodes[text] for text in small]
    taken = min(sum(counts), _SAMPLED_NODES)
    packer = zlib.compressobj()
    sample = random.Random(0).sample(small, taken, counts=counts)
    packed = sum(len(packer.compress(text.encode())) for text in sample) + len(packer.flush())
    return (size + packed * sum(counts) // taken + _NODE * nodes.total()) * 4 // 3
