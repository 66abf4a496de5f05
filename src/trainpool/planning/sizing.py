"""The number of workers as a pipeline parameter: its definition, and the size that it gives."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from trainpool.config.per_task import WORKER_COUNT, Block
from trainpool.config.settings import Setting
from trainpool.config.values import Parameter, whole_number
from trainpool.errors import InputError
from trainpool.ir import mark, values
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.planning import pools
from trainpool.planning.decision import size_fields
from trainpool.planning.traits import Platform
from trainpool.results import Fallback, TaskPlan
from trainpool.runtime.specs.task import MOST_WORKERS, WORKERS


def declare(pipeline: Pipeline, block: Block, selected: Iterable[Task]) -> None:
    """Give the pipeline the inputs that these tasks name, with the config's defaults."""
    first: dict[str, Setting] = {}
    for task in (task for task in selected if not mark.read(task)):
        resolved = block.resolve(task.names)
        setting, enabled = resolved.get(WORKER_COUNT), resolved.get(("enabled",))
        if setting is None or (enabled and enabled.value is False):
            continue
        wanted: Parameter = setting.value
        _define(pipeline, setting)
        if wanted.default is not None:
            other = first.setdefault(wanted.parameter, setting)
            if other.value != wanted:
                raise setting.error(
                    f"{wanted.parameter} has the default {other.value.default} at {other.place}. "
                    "Give it one default, or give each task a parameter of its own."
                )


def _define(pipeline: Pipeline, setting: Setting) -> None:
    name, default = setting.value.parameter, setting.value.default
    inputs = pipeline.spec["root"].setdefault("inputDefinitions", {})
    new = {"parameterType": "NUMBER_INTEGER", "description": "Replicas beside the primary."}
    definition = inputs.setdefault("parameters", {}).setdefault(name, new)
    if definition.get("parameterType") != "NUMBER_INTEGER" or name in inputs.get("artifacts", {}):
        raise setting.error(
            f"the pipeline's input {name} is not an int. Declare it as `{name}: int`, or name "
            "another parameter."
        )
    if default is None:
        if definition.get("isOptional") and definition.get("defaultValue") is None:
            raise setting.error(f"the pipeline's input {name} may be None. Add `default` here.")
        return
    if definition.get("defaultValue", default) != default:
        pipeline.replaced_defaults.setdefault(name, definition["defaultValue"])
    definition.update(defaultValue=float(default), isOptional=True)


def notes(pipeline: Pipeline) -> list[str]:
    return [
        f"the config's default for {name} replaces the pipeline's own, {old}"
        for name, old in pipeline.replaced_defaults.items()
    ]


def for_parameters(task: Task, plan: TaskPlan, parameters: Json, target: Platform) -> TaskPlan:
    """At the largest size that is known before the run. Every known value is checked."""
    if not plan.workers_parameter:
        return plan
    known = [count(plan, value, target) for value in values.values_of(task, WORKERS, parameters)]
    if known:
        return with_workers(plan, max(known))
    note = f"{plan.workers_parameter} has no value yet, so the size shown is an example"
    return replace(plan, notes=[*plan.notes, note])


def count(plan: TaskPlan, value: Any, target: Platform) -> int:
    place = f"task {plan.path}: the parameter {plan.workers_parameter}"
    try:
        workers = whole_number(value, 0, MOST_WORKERS)
    except ValueError as error:
        raise InputError(f"{place}: {error} It counts the replicas beside the primary.") from None
    if workers < target.traits.least_workers:
        raise InputError(
            f"{place}: it is 0, and on {target.name} an empty worker pool is not known to work. "
            "Give 1 or more, or for one machine compile with `replicas: 1`."
        )
    return workers


def with_workers(pattern: TaskPlan, workers: int) -> TaskPlan:
    def size(choice: TaskPlan | Fallback) -> dict[str, Any]:
        return size_fields(pools.sized(choice.pools, 1 + workers))

    fallbacks = [replace(f, **size(f)) if f.follows_parameter else f for f in pattern.fallbacks]
    return replace(pattern, **size(pattern), fallbacks=fallbacks)
