"""Find the credentials that a compiled file or a submitted run would show to whoever reads it."""

from collections.abc import Iterable, Iterator
from typing import Any

from trainpool.ir.archives import is_added
from trainpool.ir.mark import read
from trainpool.ir.pipeline import Json, Pipeline
from trainpool.packaging.credentials import has_credential, without_credentials
from trainpool.planning.decision import Decision


def places(pipeline: Pipeline, decisions: Iterable[Decision], parameters: Json) -> list[str]:
    """Before the rewrite, which encodes them."""
    found = _all(pipeline, decisions, parameters)
    return [place for place, name, value in found if without_credentials(value, name) != value]


def _all(
    pipeline: Pipeline, decisions: Iterable[Decision], parameters: Json
) -> Iterator[tuple[str, str, Any]]:
    for decision in (each for first in decisions for each in [first, *first.fallbacks.values()]):
        for name, value in decision.settings.env.items():
            yield decision.place(f"env.{name}"), name, value
    for name, value in parameters.items():
        yield f"parameter {name}", name, value
    root = pipeline.spec["root"].get("inputDefinitions", {}).get("parameters", {})
    for name, defined in root.items():
        yield f"the default of the parameter {name}", name, defined.get("defaultValue")
    for task in (task for task in pipeline.tasks if not is_added(task) and not read(task)):
        for name, defined in task.inputs.items():
            yield f"task {task.path}: the default of {name}", name, defined.get("defaultValue")
        for name, bound in task.spec.get("inputs", {}).get("parameters", {}).items():
            yield (
                f"task {task.path}: input {name}",
                name,
                bound.get("runtimeValue", {}).get("constant"),
            )
        for name, value in task.env.items():
            yield f"task {task.path}: variable {name}", name, value
        for line in (line for part in task.command if "pip" in part for line in part.splitlines()):
            if "pip install" in line and has_credential(line):
                yield f"task {task.path}: its packages or their index", "", line
