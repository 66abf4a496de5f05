"""Say a pool's hardware in Kubernetes' terms."""

from dataclasses import replace

from trainpool.config import values
from trainpool.errors import did_you_mean
from trainpool.ir.pipeline import Json
from trainpool.planning import machines
from trainpool.planning.decision import Decision
from trainpool.planning.pools import own_amount, require_one_backend
from trainpool.results import Pool

_GPU = "nvidia.com/gpu"
_SIZES = {"cpu": values.cpus, "memory": values.memory_bytes}


def check(decision: Decision) -> None:
    decision.pools = [_with_accelerator(decision, _sized(decision, p)) for p in decision.pools]
    require_one_backend(decision)
    for key in _SIZES if decision.is_job else ():
        if "{{$" in (own_amount(decision.task, key, "Request") or ""):
            problem = "the task's request for it is a pipeline parameter. Give it a constant."
            raise decision.error(f"primary_pool.{key}", problem)


def limits(decision: Decision, pool: Pool) -> Pool:
    """What the task only requested must not become a limit, at which its pod would be killed."""
    task = decision.task
    requested = {
        key: None
        for key, size in _SIZES.items()
        if not own_amount(task, key, "Limit")
        and not decision.keys_below(f"primary_pool.{key}", f"{pool.role}_pool.{key}")
        and (request := own_amount(task, key, "Request"))
        and "{{$" not in request
        and size(request) == size(str(getattr(pool, key) or request))
    }
    return replace(pool, **requested)  # type: ignore[arg-type]


def resources(decision: Decision, pool: Pool) -> Json:
    limited = limits(decision, pool)
    most = {"cpu": limited.cpu and f"{limited.cpu:g}", "memory": limited.memory}
    least = {
        key: request
        for key, size in _SIZES.items()
        if (request := own_amount(decision.task, key, "Request"))
        and size(request) <= size(str(most[key] or request))
    }
    if pool.accelerator_count:
        most[str(pool.accelerator_type)] = str(pool.accelerator_count)
    found = {"limits": {key: value for key, value in most.items() if value}, "requests": least}
    return {key: value for key, value in found.items() if value}


def _sized(decision: Decision, pool: Pool) -> Pool:
    if not pool.machine_type:
        return pool
    key, machine = f"{pool.role}_pool", machines.machines().get(pool.machine_type)
    named = {what for what in _SIZES if decision.keys_below(f"{key}.{what}")}
    if machine is None and not (pool.cpu or pool.memory):
        raise decision.error(
            f"{key}.machine_type",
            f"Kubernetes has no machine types, and the size of {pool.machine_type} is unknown."
            f"{did_you_mean(pool.machine_type, machines.machines())} Set cpu and memory instead.",
        )
    if machine:
        size = {"cpu": float(machine.cpus), "memory": f"{machine.gib:g}Gi"}
        pool = replace(pool, **{k: v for k, v in size.items() if k not in named})  # type: ignore[arg-type]
    decision.notes.append(
        f"Kubernetes has no machine types, so {pool.machine_type} stands for limits of "
        f"{pool.cpu or 0:g} CPUs and {pool.memory}. They need a node that is somewhat larger."
    )
    return pool


def _with_accelerator(decision: Decision, pool: Pool) -> Pool:
    key, name = f"{pool.role}_pool", pool.accelerator_type
    if not pool.accelerator_count:
        if name:
            raise decision.error(f"{key}.accelerator_type", "it needs accelerator_count. Set that.")
        return pool
    if name and "/" in name:
        return pool
    if name and not name.startswith("NVIDIA_"):
        raise decision.error(
            f"{key}.accelerator_type",
            f"{name} is no Kubernetes resource.{did_you_mean(name, machines.accelerators())} "
            f"Give one such as {_GPU} or amd.com/gpu.",
        )
    decision.notes.append(
        f"the pods ask for {_GPU}, of any model"
        + (f". To get {name}, add a node selector with kfp-kubernetes" if name else "")
    )
    return replace(pool, accelerator_type=_GPU)
