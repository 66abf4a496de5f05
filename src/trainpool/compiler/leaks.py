"""Find the credentials that a compiled file or a submitted run would show to whoever reads it."""

from collections.abc import Iterable, Iterator
from typing import Any

from trainpool.ir.archives import is_added
from trainpool.ir.mark import read
from trainpool.ir.pipeline import Json, Pipeline
from trainpool.ir.values import items_of
from trainpool.packaging.component import without_archives
from trainpool.packaging.credentials import without_credentials
from trainpool.planning.decision import Decision


def places(pipeline: Pipeline, decisions: Iterable[Decision], parameters: Json) -> list[str]:
    """Before the rewrite, which encodes them."""
    in_config = [
        choice.place(key)
        for first in decisions
        for choice in (*first.fallbacks.values(), first)
        for key, shown in choice.shown_values().items()
        if shown != choice.values[key]
    ]
    found = _values(pipeline, parameters)
    others = [place for place, name, value in found if without_credentials(value, name) != value]
    return in_config + others


def _values(pipeline: Pipeline, parameters: Json) -> Iterator[tuple[str, str, Any]]:
    for name, value in parameters.items():
        yield f"parameter {name}", name, value
    for name, defined in pipeline.inputs.items():
        yield f"the default of the parameter {name}", name, defined.get("defaultValue")
    seen: set[str] = set()
    for task in (task for task in pipeline.tasks if not is_added(task) and not read(task)):
        place = f"task {task.path}"
        for name, defined in task.inputs.items():
            yield f"{place}: the default of {name}", name, defined.get("defaultValue")
        for name, bound in task.bound.items():
            yield f"{place}: input {name}", name, bound.get("runtimeValue", {}).get("constant")
        for name, value in task.env.items():
            yield f"{place}: variable {name}", name, value
        yield f"{place}: an item", "", items_of(task, parameters)
        # An archive's text may have any form by chance.
        for part in without_archives(task.command, place)[0]:
            if part not in seen:
                seen.add(part)
                what = "packages or their index" if "pip install" in part else "code or arguments"
                yield f"{place}: its {what}", "", part
