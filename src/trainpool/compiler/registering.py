"""Check `pick_best` and `register_model` before a run, and tell the second where it comes from."""

import contextlib
import json
import os
import re
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from trainpool.compiler import registry_rules as rules
from trainpool.compiler.routes import Purpose
from trainpool.config.layers import Config
from trainpool.errors import InputError
from trainpool.ir import conditions, mark, values
from trainpool.ir.archives import CHECK_STEP
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.packaging.git_state import git_state_of
from trainpool.targets import get_target
from trainpool.targets.base import Target

PAIR_STEP = CHECK_STEP + "pair-of-scores"
_INPUTS = ("name", "registry", "address", "score", "goal", "threshold", "alias", "serving_image")
_RUN = {"vertex": "{{$.pipeline_job_resource_name}}", "kubeflow": "{{$.pipeline_job_uuid}}"}
# No platform reaches such an address, so it cannot be production's.
_HERE = re.compile(r"(sqlite|file):|(https?://)?(localhost|127(\.\d+){3}|\[::1\])([:/]|$)")
_RUN_HERE, _FIRST_RUN_HERE = "{{$.pipeline_job_name}}", "{{$.pipeline_first_run}}"


def prepare(pipeline: Pipeline, target: Target, purpose: Purpose, parameters: Json) -> bool:
    """Returns whether it has edited the pipeline."""
    if purpose in ("compile", "distribute"):
        # An empty default waits for the value that a run will give.
        blank = (name for name, each in pipeline.inputs.items() if each.get("defaultValue") == "")
        parameters = {**dict.fromkeys(blank), **parameters}
    platform = target.name if target.is_cloud else "local"
    for task in pipeline.tasks:
        try:
            if task.env.get(rules.STEP) == rules.PICK and _may_start(task, parameters):
                _check_picking(task, parameters, platform)
            elif _registers(task):
                for inputs in known_inputs(task, parameters):
                    rules.check(inputs, platform if target.is_cloud else None)
        except rules.Refusal as refusal:
            raise InputError(f"{pipeline.origin}: task {task.path}: {refusal}") from None
    # A file that was compiled for a platform stays so, where no config names one.
    todo = [task for task in tasks(pipeline) if target.is_cloud or not origin_of(task)]
    for task in todo:
        origin = origin_of(task) or {"pipeline": pipeline.name, **_commit(pipeline)}
        run = _RUN.get(platform, _RUN_HERE)
        _tell(task, run, target.traits.run_placeholder, {**origin, "platform": platform})
    return bool(todo)


def run_here(pipeline: Pipeline, config: Config, parameters: Json, typed: Collection[str]) -> None:
    """After the rewrite. `typed` names the parameters that are this run's own, not a config's."""
    marks = filter(None, map(mark.read, pipeline.tasks))
    has_cloud_tasks, blank = any(m.target in _RUN for m in marks), dict.fromkeys(pipeline.inputs)
    own = blank | {name: parameters[name] for name in typed if name in parameters}
    for task in tasks(pipeline):
        was, given = origin_of(task), _known(task, "address", own)
        origin = {**was, "platform": "local", "folder": os.getcwd()}
        # Any other address is production's, and a small trial must not end up there.
        is_typed = all(given) and given != _known(task, "address", blank)
        named = [each for each in _known(task, "address", parameters) if each]
        is_here = bool(named) and all(map(_HERE.match, named))
        if (has_cloud_tasks or was["platform"] in _RUN) and not (is_typed or is_here):
            origin["dry"] = True
        for inputs in [] if "dry" in origin else known_inputs(task, parameters):
            if inputs.get("registry") == "vertex" and inputs.get("address") != "":
                origin["store"] = get_target("vertex", config).store(pipeline)
        _tell(task, _RUN_HERE, _FIRST_RUN_HERE, origin)


def _tell(task: Task, run: str, first_run: str, origin: Json) -> None:
    task.pipeline.unshare(task)
    text = json.dumps(origin, sort_keys=True)
    for name, value in {rules.RUN: run, rules.FIRST_RUN: first_run, rules.ORIGIN: text}.items():
        task.give(name, value, isOptional=True)
    task.spec["cachingOptions"] = {"enableCache": False}


def place_pairs(pipeline: Pipeline, target: Target) -> None:
    """The steps that `pick_best` adds have its image, which the config may have replaced."""
    if not (picking := next((task for task in pipeline.tasks if rules.PAIRED in task.env), None)):
        return
    carrier = target.carrier(picking, None)
    for task in (task for task in pipeline.tasks if task.name.startswith(PAIR_STEP)):
        task.set_container({**task.container, "image": carrier.image})
        task.set_kubernetes(carrier.kubernetes)


def tasks(pipeline: Pipeline) -> list[Task]:
    """The uses of `register_model`."""
    return list(filter(_registers, pipeline.tasks))


def origin_of(task: Task) -> Json:
    found: Json = json.loads((values.values_of(task, rules.ORIGIN, {}) or ["{}"])[0])
    return found


def variables_of(task: Task) -> dict[str, str]:
    """Its container's, and those that the config gives it."""
    return {**task.env, **(found.plan["env"] if (found := mark.read(task)) else {})}


def known_inputs(task: Task, parameters: Json) -> list[Json]:
    """What is known before the run. A loop gives several such sets, and a false condition none."""
    if not _may_start(task, parameters):
        return []
    found = {name: _known(task, name, parameters) for name in _INPUTS}
    fixed = {name: each[0] for name, each in found.items() if len(each) == 1}
    looped = [{name: value} for name, each in found.items() if each[1:] for value in each]
    return [fixed | one for one in looped or [{}]]


def _registers(task: Task) -> bool:
    return task.env.get(rules.STEP) == rules.REGISTER or rules.ORIGIN in task.bound


def _known(task: Task, name: str, parameters: Json) -> list[Any]:
    if name not in task.bound:
        return [task.inputs.get(name, {}).get("defaultValue")]
    return [each for each in values.values_of(task, name, parameters) if "{{$" not in str(each)]


def _may_start(task: Task, parameters: Json) -> bool:
    for dag in task.ancestors:
        condition = dag.spec.get("triggerPolicy", {}).get("condition", "true")
        found = {name: _known(dag, name, parameters) for name in conditions.operands(condition)}
        with contextlib.suppress(TypeError, ValueError):
            known = {name: each[0] for name, each in found.items() if len(each) == 1}
            if known.keys() == found.keys() and not conditions.holds(condition, known):
                return False
    return True


def _check_picking(task: Task, parameters: Json, platform: str) -> None:
    for goal in _known(task, "goal", parameters):
        rules.check_goal(goal)
    if platform != "local" and rules.PAIRED not in task.env:
        raise rules.Refusal(
            "the platform may collect `models` and `scores` in different orders. Pass "
            "dsl.Collected of two outputs from one loop, in the pipeline that has the loop."
        )


def _commit(pipeline: Pipeline) -> Json:
    # Where a compiled file lies says nothing of where it was made.
    git = None if pipeline.file else git_state_of(pipeline.folder)
    return asdict(git) if git else {}
