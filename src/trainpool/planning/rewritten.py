"""Keep a task's plan in its mark, and read it from there."""

import functools
from dataclasses import asdict

from trainpool.ir.mark import Mark
from trainpool.ir.pipeline import Json, Task
from trainpool.planning.code_digests import code_digests
from trainpool.planning.decision import Decision
from trainpool.results import Fallback, Pool, TaskPlan
from trainpool.runtime.step.install import requirements, split_prelude

_NOT_KEPT = (
    *("name", "path", "origins", "notes", "warnings"),
    *("cost_per_hour", "forecast", "pays_up_to", "assumptions"),
)
# Each execution repeats the mark, and most tasks have neither.
_KEPT_IF_SET = ("workers_parameter", "fallbacks", "currency")
# Most tasks have the same install script, and shlex is slow.
_packages_of = functools.lru_cache(16)(requirements)


def make_mark(decision: Decision, target: str, containers: list[Json]) -> Mark:
    plan = {key: value for key, value in asdict(decision.summary()).items() if key not in _NOT_KEPT}
    prelude, _ = split_prelude(decision.task.command)
    packages = list(_packages_of(prelude or ""))
    plan = {key: value for key, value in plan.items() if value or key not in _KEPT_IF_SET}
    plan["values"] = decision.values
    plan["code"] = code_digests(decision.task, decision.refs, bool(decision.settings.requirements))
    is_container = not decision.is_selected and decision.task.is_container_component
    tags = decision.task.tags
    return Mark(target, plan, tags, packages, containers, "", decision.is_bare, is_container)


def stored_plan(task: Task, mark: Mark) -> TaskPlan:
    fields = {key: value for key, value in mark.plan.items() if key not in ("values", "code")}
    fields["pools"] = [Pool(**pool) for pool in fields["pools"]]
    fields["fallbacks"] = [
        Fallback(**{**each, "pools": [Pool(**pool) for pool in each["pools"]]})
        for each in fields.get("fallbacks", [])
    ]
    origins = dict.fromkeys(fields["settings"], "compiled in")
    notes = [f"compiled for {mark.target} already, and left as it is"] if mark.is_selected else []
    return TaskPlan(task.name, task.path, **fields, origins=origins, notes=notes, warnings=[])
