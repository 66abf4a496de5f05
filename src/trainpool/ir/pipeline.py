"""A compiled pipeline and its tasks.

The IR is kept as the plain data of its YAML. A trip through protobuf would drop the fields of a
newer KFP, and tasks that are not selected must stay exactly as they are.
"""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from trainpool.errors import InputError

Json = dict[str, Any]
# For parameters and for artifacts: the key in the IR, and the word in its field names.
KINDS = (("parameters", "Parameter"), ("artifacts", "Artifact"))
# The trigger of an exit task, and of one that ignores failures.
ALWAYS = "ALL_UPSTREAM_TASKS_COMPLETED"
TAGS_VARIABLE = "TRAINPOOL_TAGS"
_GOOGLE_LAUNCHER = "google_cloud_pipeline_components.container."
_MAX_NESTING = 64


def at(data: Json, *keys: str) -> Json:
    """The mapping behind these keys. The IR leaves out those that are empty."""
    for key in keys:
        data = data.get(key, {})
    return data


@dataclass(eq=False)
class Task:
    pipeline: Pipeline = field(repr=False)
    name: str
    spec: Json = field(repr=False)
    # The loop, condition, exit handler or sub-pipeline that holds it.
    parent: Task | None

    @property
    def ancestors(self) -> list[Task]:
        """Outermost first."""
        return [*self.parent.ancestors, self.parent] if self.parent else []

    @property
    def path(self) -> str:
        return "/".join(task.name for task in [*self.ancestors, self])

    @property
    def names(self) -> list[str]:
        """Its name, and its display name where that differs."""
        shown = self.spec.get("taskInfo", {}).get("name", self.name)
        return [self.name] if shown == self.name else [self.name, shown]

    @property
    def component_name(self) -> str:
        return str(self.spec["componentRef"]["name"])

    @property
    def component(self) -> Json:
        component: Json = self.pipeline.spec["components"][self.component_name]
        return component

    @property
    def container(self) -> Json:
        """Empty for a DAG or an importer."""
        return at(self.executor, "container")

    @property
    def importer(self) -> Json:
        return at(self.executor, "importer")

    @property
    def executor(self) -> Json:
        return at(self.pipeline.executors, self.component.get("executorLabel", ""))

    @property
    def command(self) -> list[str]:
        return [*self.container.get("command", []), *self.container.get("args", [])]

    @property
    def env(self) -> dict[str, str]:
        return {entry["name"]: entry.get("value", "") for entry in self.container.get("env", [])}

    @property
    def tags(self) -> list[str]:
        return [tag for tag in self.env.get(TAGS_VARIABLE, "").split(",") if tag]

    @property
    def inputs(self) -> Json:
        """The definitions of the component's input parameters."""
        return at(self.component, "inputDefinitions", "parameters")

    @property
    def bound(self) -> Json:
        """Where its input parameters come from."""
        return at(self.spec, "inputs", "parameters")

    @property
    def kubernetes(self) -> Json:
        """What kfp-kubernetes has set on it."""
        executors = self.pipeline.platform_executors("kubernetes")
        return at(executors, self.component.get("executorLabel", ""))

    @property
    def is_dag(self) -> bool:
        return "dag" in self.component

    @property
    def is_loop(self) -> bool:
        return "parameterIterator" in self.spec or "artifactIterator" in self.spec

    @property
    def is_google_launcher(self) -> bool:
        return any(part.startswith(_GOOGLE_LAUNCHER) for part in self.command)

    @property
    def is_container_component(self) -> bool:
        """Its code is in its image, which may have no Python, and not in its command."""
        return not any("--component_module_path" in part for part in self.command)

    @property
    def is_volume_step(self) -> bool:
        """kfp-kubernetes' CreatePVC or DeletePVC, which the backend carries out itself."""
        return str(self.container.get("image", "")).startswith("argostub/")

    def set_container(self, container: Json) -> None:
        self.executor["container"] = container

    def set_kubernetes(self, settings: Json) -> None:
        label, pipeline = self.component["executorLabel"], self.pipeline
        if settings:
            section = pipeline.platform = pipeline.platform or {}
            for key in ("platforms", "kubernetes", "deploymentSpec", "executors"):
                section = section.setdefault(key, {})
            section[label] = settings
        else:
            pipeline.platform_executors("kubernetes").pop(label, None)

    def define(self, side: str, kind: str, name: str, definition: Json) -> None:
        """Add to the component's "input" or "output" "parameters" or "artifacts"."""
        self.component.setdefault(f"{side}Definitions", {}).setdefault(kind, {})[name] = definition

    def bind(self, kind: str, name: str, source: Json) -> None:
        self.spec.setdefault("inputs", {}).setdefault(kind, {})[name] = source

    def give(self, name: str, text: str, **definition: Any) -> None:
        """Add an input with a constant value, which may be a placeholder."""
        self.define("input", "parameters", name, {"parameterType": "STRING", **definition})
        self.bind("parameters", name, {"runtimeValue": {"constant": text}})


@dataclass(eq=False)
class Pipeline:
    spec: Json
    platform: Json | None = None
    # The comment that KFP writes above the documents.
    header: str = ""
    # Where it came from, for messages.
    origin: str = "the pipeline"
    # The compiled file, if it came from one.
    file: Path | None = None
    # The pipeline's own defaults for the inputs to which the config has given others.
    replaced_defaults: Json = field(default_factory=dict)
    # The folder of the Python file that it came from.
    folder: Path | None = field(default=None, kw_only=True)

    @property
    def name(self) -> str:
        return str(self.spec.get("pipelineInfo", {}).get("name", "pipeline"))

    @property
    def executors(self) -> Json:
        return at(self.spec, "deploymentSpec", "executors")

    @property
    def inputs(self) -> Json:
        """The definitions of its input parameters."""
        return at(self.spec["root"], "inputDefinitions", "parameters")

    def platform_executors(self, platform: str) -> Json:
        return at(self.platform or {}, "platforms", platform, "deploymentSpec", "executors")

    @cached_property
    def tasks(self) -> list[Task]:
        """Every task at every depth. The tasks of a DAG that is used twice appear once."""
        return list(self._walk(self.spec["root"], None, set()))

    @cached_property
    def step_names(self) -> Counter[str]:
        """How many tasks that are no DAGs have each name."""
        return Counter(task.name for task in self.tasks if not task.is_dag)

    def add_step(self, name: str, executor: Json, spec: Json | None = None) -> Task:
        """Define a step of ours. `spec` is its entry in some DAG, if it has one yet."""
        self.spec["components"][f"comp-{name}"] = {"executorLabel": f"exec-{name}"}
        self.executors[f"exec-{name}"] = executor
        self.forget_tasks()
        return Task(self, name, step_spec(name) if spec is None else spec, None)

    def forget_tasks(self) -> None:
        """After tasks have been added or removed."""
        for name in ("tasks", "step_names", "_uses"):
            vars(self).pop(name, None)

    def _walk(self, dag: Json, parent: Task | None, seen: set[str]) -> Iterator[Task]:
        for name, spec in sorted(dag["dag"].get("tasks", {}).items()):
            task = Task(self, name, spec, parent)
            yield task
            if not task.is_dag:
                continue
            outer = [each.component_name for each in task.ancestors]
            if len(outer) >= _MAX_NESTING or task.component_name in outer:
                raise InputError(
                    f"{self.origin}: {name}: sub-pipelines, loops and conditions are nested more "
                    f"than {_MAX_NESTING} deep. Flatten the pipeline."
                )
            if task.component_name not in seen:
                seen.add(task.component_name)
                yield from self._walk(task.component, task, seen)

    @cached_property
    def _uses(self) -> Counter[tuple[str, str]]:
        uses = Counter(("component", task.component_name) for task in self.tasks)
        labels = (c.get("executorLabel", "") for c in self.spec["components"].values())
        return uses + Counter(("executor", label) for label in labels)

    def unshare(self, task: Task) -> None:
        """Give a task a component and an executor of its own, so that they can be edited."""
        components, label = self.spec["components"], task.component["executorLabel"]
        if self._uses["component", task.component_name] > 1:
            self._uses["component", task.component_name] -= 1
            self._uses["executor", label] += 1
            name = _free_name(task.component_name, components)
            components[name] = copy.deepcopy(task.component)
            task.spec["componentRef"]["name"] = name
        if self._uses["executor", label] > 1:
            self._uses["executor", label] -= 1
            name = task.component["executorLabel"] = _free_name(label, self.executors)
            platforms = (self.platform or {}).get("platforms", {})
            for executors in [self.executors, *map(self.platform_executors, platforms)]:
                if label in executors:
                    executors[name] = copy.deepcopy(executors[label])

    def pass_loop_items(self, task: Task, prefix: str) -> None:
        """Hand a task the item of each loop around it, as inputs named `prefix` and a number."""
        chain = [*task.ancestors, task]
        for depth, loop in enumerate(task.ancestors):
            for kind, key in KINDS:
                source = loop.spec.get(f"{key.lower()}Iterator", {}).get("itemInput")
                if source is None:
                    continue
                definition = loop.component["inputDefinitions"][kind][source]
                for inner in chain[depth + 1 :]:
                    if inner.is_dag and self._uses["component", inner.component_name] > 1:
                        raise InputError(
                            f"{task.path}: checkpoint_dir cannot tell this loop's iterations "
                            f"apart, because {inner.name} is shared. Compile it with a newer KFP."
                        )
                    inner.define("input", kind, f"{prefix}{depth}", copy.deepcopy(definition))
                    inner.bind(kind, f"{prefix}{depth}", {f"componentInput{key}": source})
                    source = f"{prefix}{depth}"


def step_spec(name: str) -> Json:
    return {"componentRef": {"name": f"comp-{name}"}, "taskInfo": {"name": name}}


def _free_name(name: str, taken: Json) -> str:
    return next(free for n in itertools.count(2) if (free := f"{name}-{n}") not in taken)
