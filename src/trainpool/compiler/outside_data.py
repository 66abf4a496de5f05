"""Find the tasks whose inputs only name their data, which a platform's cache would take for it."""

import json
from collections.abc import Iterator, Sequence

from trainpool.compiler.routes import Route
from trainpool.ir import archives, first_run, values
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.runtime.specs.task import HIDDEN
from trainpool.runtime.step.project import COMPONENT, SETTINGS
from trainpool.targets.retrying import checkpoint_dir

_TEXT_TYPES = ("STRING", "LIST", "STRUCT")
# Of the bundled trainers.
_CHOICES = ("schedule", "strategy", "precision", "report_to")


def tasks(pipeline: Pipeline, routes: Sequence[Route], parameters: Json | None) -> Iterator[Task]:
    """Bundled components, and tasks with a `checkpoint_dir`. None stands for any parameters."""
    bundled: dict[str, Json] = {}
    for route in routes:
        if route.role == COMPONENT and route.archive and route.is_ours:
            bundled |= dict.fromkeys(route.tasks, json.loads(route.archive.read()[SETTINGS]))
    if parameters is None:
        declared = pipeline.spec["root"].get("inputDefinitions", {}).get("parameters", {})
        parameters = dict.fromkeys(declared, "/")
    for task in pipeline.tasks:
        settings = bundled.get(task.path)
        if first_run.has(task) or not (settings or checkpoint_dir(task)):
            continue
        texts = [*(settings or {}).get("args", []), *_texts(task, parameters, settings or {})]
        if any("/" in text or "{{$" in text for text in texts) or _takes_an_import(task):
            yield task


def _texts(task: Task, parameters: Json, settings: Json) -> Iterator[str]:
    bound = task.spec.get("inputs", {}).get("parameters", {})
    for name, definition in task.inputs.items():
        is_choice = name in _CHOICES and settings.get("compares_data")
        if definition.get("parameterType") in _TEXT_TYPES and not is_choice:
            found = [] if name.startswith(HIDDEN) else values.values_of(task, name, parameters)
            # What another task gives may be anything.
            is_unknown = name in bound and not found and not name.startswith(HIDDEN)
            yield "/" if is_unknown else json.dumps(found)


def _takes_an_import(task: Task) -> bool:
    importers = [t for t in task.pipeline.tasks if t.importer and not archives.is_producer(t)]
    beside = {each.name for each in importers if each.parent is task.parent}
    return any(
        source["taskOutputArtifact"]["producerTask"] in beside
        if "taskOutputArtifact" in source
        else bool(importers)
        for name, source in task.spec.get("inputs", {}).get("artifacts", {}).items()
        if not name.startswith(HIDDEN)
    )
