"""Follow a task's input back to where its value is written, if that is known before the run."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from trainpool.ir.pipeline import Json, Task

Change = Callable[[Any], Any]
FIELD = re.compile(r'parseJson\(string_value\)\["(.*)"\]')


def values_of(task: Task, name: str, parameters: Json) -> list[Any]:
    """There are several where the input is the item of a loop, and none where a task makes it."""
    found: list[Any] = []
    edit(task, name, parameters, _noting(found))
    return found


def items_of(loop: Task, parameters: Json) -> list[list[Any]]:
    """The same for the lists that a loop runs over."""
    found: list[Any] = []
    if "parameterIterator" in loop.spec:
        _edit_items(loop, parameters, _noting(found))
    return found


def _noting(found: list[Any]) -> Change:
    def note(value: Any) -> Any:
        found.append(value)
        return value

    return note


def edit(task: Task, name: str, parameters: Json, change: Change) -> None:
    """Change the value where it is written: in a constant, a loop's items, or `parameters`."""
    bound = task.bound.get(name)
    if bound is None:
        _edit_key(task.inputs.get(name, {}), "defaultValue", change)
        return
    if field := FIELD.fullmatch(bound.get("parameterExpressionSelector", "")):
        change = _in_field(field[1], change)
    _edit_key(bound.get("runtimeValue", {}), "constant", change)
    outer, dag = bound.get("componentInputParameter"), task.parent
    if outer and dag is None:
        old = parameters.get(outer, task.pipeline.inputs.get(outer, {}).get("defaultValue"))
        if old is not None and (new := change(old)) != old:
            parameters[outer] = new
    elif outer and dag and outer == dag.spec.get("parameterIterator", {}).get("itemInput"):
        _edit_items(dag, parameters, lambda items: [change(item) for item in items])
    elif outer and dag:
        edit(dag, outer, parameters, change)


def _edit_items(loop: Task, parameters: Json, change: Change) -> None:
    def in_list(items: Any) -> Any:
        if not isinstance(items, str):
            return change(items) if isinstance(items, list) else items
        with contextlib.suppress(ValueError):
            if (changed := in_list(json.loads(items))) != json.loads(items):
                return json.dumps(changed)
        return items

    items = loop.spec["parameterIterator"]["items"]
    _edit_key(items, "raw", in_list)
    if "inputParameter" in items:
        edit(loop, items["inputParameter"], parameters, in_list)


def _edit_key(holder: Json, key: str, change: Change) -> None:
    if key in holder:
        holder[key] = change(holder[key])


def _in_field(key: str, change: Change) -> Change:
    def changed(item: Any) -> Any:
        return {**item, key: change(item[key])} if isinstance(item, dict) and key in item else item

    return changed
