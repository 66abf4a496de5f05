"""Refuse the values that a platform would change on their way to a task."""

import json
import re
from collections.abc import Iterable
from typing import Any

from trainpool.errors import InputError
from trainpool.ir import values
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.runtime.specs.task import HIDDEN
from trainpool.targets.base import Target

# In a pipeline's own constants these are meant, since KFP's DSL writes them.
_PLACEHOLDER = re.compile(r"\{\{\$[^}]{0,40}\}{0,2}")
_REMEDY = "Put the text in a file, in `source` or an artifact, and pass its name instead."


def refuse_altered(
    pipeline: Pipeline, selected: Iterable[Task], given: Json, target: Target
) -> None:
    """A run's parameters, and whatever else is known to reach a selected task."""
    if not target.is_cloud:
        return
    alteration = target.traits.alteration
    variables = {name for task in pipeline.tasks for name in task.env}

    def check(place: str, value: Any, is_given: bool) -> None:
        text = json.dumps(value, ensure_ascii=False)
        placeholder = _PLACEHOLDER.search(text) if is_given else None
        change = alteration and alteration(text, variables)
        if change or placeholder:
            said = change or f"KFP takes {placeholder and placeholder[0]} for a placeholder"
            raise InputError(f"{place}: it would not arrive as written, since {said}. {_REMEDY}")

    for name, value in given.items():
        check(f"parameter {name}", value, True)
    for task in selected:
        for name in (name for name in task.inputs if not name.startswith(HIDDEN)):
            for value in values.values_of(task, name, dict(given)):
                check(f"task {task.path}: input {name}", value, False)
