"""Tell apart the executions of a task in `dsl.ParallelFor`, or in several sub-pipelines."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainpool.ir.graph import CHANNEL
from trainpool.ir.pipeline import Task

_GROUP = re.compile(r"(for-loop|condition|condition-branches|exit-handler)-\d+")
_VALUE_LENGTH, _MOST_VALUES = 24, 3


def is_in_loop(task: Task) -> bool:
    return any(dag.is_loop for dag in task.ancestors)


def label(task: Task, index: Sequence[int], parameters: Mapping[str, Any]) -> str:
    """Such as `train[1: lr=0.1]`, with the inputs that a loop's item gives, or a dict's keys."""
    if not index:
        return _name(task)
    pairs: list[tuple[str, Any]] = []
    for name, value in sorted(parameters.items()):
        if _is_from_item(task, name):
            pairs += sorted(value.items()) if value and isinstance(value, dict) else [(name, value)]
    values = ", ".join(f"{_short(name)}={_short(value)}" for name, value in pairs[:_MOST_VALUES])
    place = ".".join(map(str, index))
    return f"{_name(task)}[{place}: {values}]" if values else f"{_name(task)}[{place}]"


def _name(task: Task) -> str:
    """After the sub-pipelines around it, where another task has the same."""
    around = [dag.name for dag in task.ancestors if not _GROUP.fullmatch(dag.name)]
    is_shared = around and task.pipeline.step_names[task.name] > 1
    return "/".join([*around, task.name]) if is_shared else task.name


def _is_from_item(task: Task, name: str) -> bool:
    bound, dag = task.bound, task.parent
    if dag is None or name not in bound:
        return False
    # An f-string is a constant that names other inputs.
    text = json.dumps(bound[name].get("runtimeValue", {}))
    named = [other for other in bound if other.startswith(CHANNEL) and f"'{other}'" in text]
    outer = (bound[each].get("componentInputParameter") for each in (name, *named))
    item = dag.spec.get("parameterIterator", {}).get("itemInput")
    return any(each == item or _is_from_item(dag, each) for each in outer if each)


def _short(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text if text.isprintable() else json.dumps(value)
    half = _VALUE_LENGTH // 2
    return text if len(text) <= _VALUE_LENGTH else f"{text[: half - 2]}...{text[1 - half :]}"
