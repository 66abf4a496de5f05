"""Hold a config against the tasks that are compiled already. A rehearsal may change their size."""

from collections.abc import Mapping
from dataclasses import asdict, replace

from trainpool.config import overrides
from trainpool.config.interpolation import Unresolved
from trainpool.config.per_task import POOLS, Block
from trainpool.config.reader import KeyPath
from trainpool.config.schema import TaskSettings
from trainpool.config.settings import Setting, needed
from trainpool.errors import listing
from trainpool.ir import mark
from trainpool.ir.mark import Mark
from trainpool.ir.pipeline import Task
from trainpool.planning import pools, prices, rewritten, selection
from trainpool.planning.decide import as_json, for_target
from trainpool.planning.decision import size_fields
from trainpool.results import Pool, TaskPlan, shape
from trainpool.targets.base import Target

Resolved = Mapping[KeyPath, Setting]
_SIZE_KEYS = (("replicas",), ("nproc_per_node",), *((pool, "nproc_per_node") for pool in POOLS))


def settings_of_selected(task: Task, block: Block, is_selected_again: bool) -> Resolved:
    """A compiled file knows its selection, so `--set` and a block with no names need none."""
    if not (is_selected_again or task.pipeline.file):
        return {}
    resolved = block.resolve(task.names)
    if is_selected_again or not block.selectors():
        return resolved
    return {path: each for path, each in resolved.items() if each.place == overrides.PLACE}


def refuse_selecting(step: Task, block: Block) -> None:
    for selector in selection.selectors_of(step, block):
        if not selector.setting.gives_way:
            raise selector.setting.error(
                f"{step.path} was compiled as one of `steps`, and is never rewritten "
                "twice. To select it, compile the pipeline's source with this config."
            )


def plan_of(task: Task, found: Mark, resolved: Resolved, target: Target, is_run: bool) -> TaskPlan:
    """`target` is the one that it was compiled for."""
    plan = rewritten.stored_plan(task, found)
    if is_run and target.is_cloud:
        size = {p: resolved[p] for p in _SIZE_KEYS if p in resolved and not resolved[p].gives_way}
        resolved = {path: setting for path, setting in resolved.items() if path not in size}
        plan = _resize(task, found, plan, size, target) if size else plan
    if overruled := _check_agrees(task, found, resolved, target):
        keys = listing(f"{setting.key} ({setting.place})" for setting in overruled)
        plan.notes.append(f"the compiled file has its own value for {keys}")
    if found.is_selected:
        plan.notes.extend(prices.notes_on_compiled(plan, target.config))
    return plan


def _check_agrees(task: Task, found: Mark, resolved: Resolved, target: Target) -> list[Setting]:
    """Return the settings that disagree and give way."""
    # The file holds its own values, so a variable that is unset now contradicts nothing.
    given = for_target(resolved, target)
    given = {path: s for path, s in given.items() if not isinstance(s.value, Unresolved)}
    new, old = as_json(given), found.plan["values"]
    others = [s for p, s in sorted(given.items()) if new[s.key] != old.get(s.key, _default(p))]
    for setting in (setting for setting in others if not setting.gives_way):
        if setting.key == "replicas" and (name := found.plan.get("workers_parameter")):
            problem = f"{task.path} takes its size from a parameter. Use --param {name}=N."
            raise setting.error(problem)
        rehearse = " Only `trainpool run` takes another size, to rehearse the file."
        raise setting.error(
            f"{task.path} was compiled with another value, and is never rewritten twice. "
            "Compile the pipeline's source with this config, or leave this key out."
            + (rehearse if target.is_cloud and setting.path in _SIZE_KEYS else "")
        )
    return others


def _default(path: KeyPath) -> object:
    value: object = TaskSettings.model_construct()
    for key in path:
        value = getattr(value, key, None)
    return list(value) if isinstance(value, tuple) else value


def _resize(task: Task, found: Mark, plan: TaskPlan, size: Resolved, target: Target) -> TaskPlan:
    values = {setting.key: needed(setting) for setting in size.values()}
    replicas = values.get("replicas", plan.replicas)
    if plan.runs_as == "step" and replicas > 1:
        replicas = values["replicas"] = 1
        plan.notes.append("it was compiled as a standard step, and so has one replica")
    pattern = plan.pools if plan.pools[1:] else [*plan.pools, replace(plan.pools[0], role="worker")]
    own = pools.sized([_with_processes(pool, values) for pool in pattern], replicas)
    parameter = None if "replicas" in values else plan.workers_parameter
    if (own, parameter) == (plan.pools, plan.workers_parameter):
        return plan
    nprocs = [pool.nproc_per_node for pool in own for _ in range(pool.replicas)]
    changes = size_fields(own)
    changes.update(settings=plan.settings | values, workers_parameter=parameter)
    task.pipeline.unshare(task)
    task.set_container(target.resize(task, nprocs, bool(parameter)))
    # A run whose size is a parameter takes each execution's from here.
    stored = {**found.plan, **changes, "pools": list(map(asdict, own))}
    mark.write(task, replace(found, plan=stored).encode())
    was = f"the parameter {plan.workers_parameter}" if plan.workers_parameter else shape(plan.pools)
    note = f"compiled for {found.target} with {was}, and rehearsed at another size"
    origins = plan.origins | {setting.key: setting.place for setting in size.values()}
    return replace(plan, **changes, origins=origins, notes=[note, *plan.notes[1:]])


def _with_processes(pool: Pool, values: Mapping[str, int | str]) -> Pool:
    shared = values.get("nproc_per_node", pool.nproc_per_node)
    nproc = values.get(f"{pool.role}_pool.nproc_per_node", shared)
    count = max(pool.accelerator_count, 1) if nproc == "auto" else int(nproc)
    return replace(pool, nproc_per_node=count)
