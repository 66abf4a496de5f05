"""Find the tasks whose inputs only name their data, which a platform's cache would take for it."""

import json
from collections.abc import Iterator, Sequence

from trainpool.compiler.routes import Route
from trainpool.ir import archives, first_run, mark, values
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
        parameters = dict.fromkeys(pipeline.inputs, "/")
    for task in pipeline.tasks:
        settings = bundled.get(task.path)
        if first_run.has(task) or not (settings or checkpoint_dir(task)):
            continue
        texts = _texts(task, parameters, settings or {})
        if any("/" in text or "{{$" in text for text in texts) or _takes_an_import(task):
            yield task


def _texts(task: Task, parameters: Json, settings: Json) -> Iterator[str]:
    yield from settings.get("args", [])
    yield from (value for name, value in task.env.items() if name != mark.VARIABLE)
    if marked := mark.read(task):
        yield from marked.plan["env"].values()
    for name, definition in task.inputs.items():
        is_choice = name in _CHOICES and settings.get("compares_data")
        is_text = definition.get("parameterType") in _TEXT_TYPES
        if is_text and not is_choice and not name.startswith(HIDDEN):
            found = values.values_of(task, name, parameters)
            # What another task gives may be anything.
            yield "/" if name in task.bound and not found else json.dumps(found)


def _takes_an_import(task: Task) -> bool:
    importers = archives.importers(task.pipeline)
    # A sub-pipeline may hand on what it imports.
    around = (each for importer in importers for each in (*importer.ancestors, importer))
    beside = {each.name for each in around if each.parent is task.parent}
    return any(
        source["taskOutputArtifact"]["producerTask"] in beside
        if "taskOutputArtifact" in source
        else bool(importers)
        for name, source in task.spec.get("inputs", {}).get("artifacts", {}).items()
        if not name.startswith(HIDDEN)
    )
