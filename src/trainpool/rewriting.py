"""The core: from a compiled pipeline and a config to a plan, and to the rewritten pipeline."""

from __future__ import annotations

from dataclasses import dataclass

from trainpool.config.block import Block
from trainpool.config.layers import Config, merged
from trainpool.config.settings import needed
from trainpool.errors import InputError
from trainpool.ir import mark
from trainpool.ir.pipeline import Pipeline, Task
from trainpool.planning import compiled, selection
from trainpool.planning.deciding import decide
from trainpool.planning.decision import Decision
from trainpool.results import Plan
from trainpool.targets import get_target
from trainpool.targets.base import Target


@dataclass(frozen=True)
class Rewrite:
    pipeline: Pipeline
    target: Target
    plan: Plan
    changed: bool


def configured_target(config: Config) -> str | None:
    setting = merged(config, "target").get(("target",))
    return str(needed(setting)) if setting else None


def rewrite(
    pipeline: Pipeline, config: Config, *, here: bool = False, selected: list[Task] | None = None
) -> Rewrite:
    """Edit `pipeline` in place. With `here`, a cloud target gives way to this machine."""
    block = Block(config)
    marks = {task: found for task in pipeline.tasks if (found := mark.read(task))}
    target = get_target(_choose_target(config, marks, here), config)
    if selected is None:
        selected = selection.select(pipeline, block)
    plans = {task: compiled.stored_plan(task, found) for task, found in marks.items()}
    decisions: list[Decision] = []
    for task in selected:
        resolved = block.resolve(task.names)
        if task in marks:
            compiled.check_agrees(task, marks[task], resolved)
        else:
            decisions.append(decide(task, resolved, target.name))
            target.check(decisions[-1])
    for decision in decisions:
        _apply(decision, target)
        plans[decision.task] = decision.summary()
    notes = selection.left_out(pipeline, list(plans)) + target.check_pipeline(pipeline)
    tasks = [plans[task] for task in pipeline.tasks if task in plans]
    plan = Plan(target.name, tasks, notes, list(target.unchecked) if tasks else [])
    return Rewrite(pipeline, target, plan, bool(decisions))


def _choose_target(config: Config, marks: dict[Task, mark.Mark], here: bool) -> str:
    wanted = configured_target(config)
    if here and "ssh" not in (wanted, *(found.target for found in marks.values())):
        return "local"
    for task, found in marks.items():
        wanted = wanted or found.target
        if found.target != wanted:
            setting = merged(config, "target").get(("target",))
            raise InputError(
                f"{setting.place if setting else task.pipeline.origin}: target: {task.path} was "
                f"compiled for {found.target}, not {wanted}, and is never rewritten twice. "
                "Compile the pipeline's source for the target that you want."
            )
    return wanted or "local"


def _apply(decision: Decision, target: Target) -> None:
    task = decision.task
    task.pipeline.unshare(task)
    container = target.rewrite(decision)
    entry = {"name": mark.VARIABLE, "value": compiled.make_mark(decision, target.name).encode()}
    task.set_container({**container, "env": [*container.get("env", []), entry]})
