"""Refuse, before anything starts, a run that this machine cannot finish."""

from collections.abc import Iterable

from trainpool.compiler.routes import Route
from trainpool.errors import InputError
from trainpool.ir import mark
from trainpool.ir.pipeline import Task
from trainpool.packaging import pins
from trainpool.results import TaskPlan
from trainpool.runs.local.memory_check import check_memory
from trainpool.runtime.errors import Problem
from trainpool.runtime.step import install
from trainpool.runtime.step.project import COMPONENT, REQUIREMENTS
from trainpool.runtime.step.workload import secrets_from_environment


def packages_of(task: Task, routes: Iterable[Route]) -> list[str]:
    """From `packages_to_install` and `requirements`."""
    marked, prelude = mark.read(task), install.split_prelude(task.command)[0]
    wanted = list(marked.packages) if marked else install.requirements(prelude or "")
    for route in routes:
        if route.archive and route.role == COMPONENT and task.path in route.tasks:
            for name, text in route.archive.read().items():
                if name.startswith(f"{REQUIREMENTS}/") and "constraints" not in name:
                    wanted += install.listed_in(text.decode())
    return list(dict.fromkeys(wanted))


def check_task(task: Task, plan: TaskPlan | None, wanted: list[str], is_here: bool) -> None:
    """`wanted` are the packages that it would install."""
    if not plan and (task.is_google_launcher or task.is_volume_step):
        raise InputError(
            f"task {task.path} acts on a cloud or a cluster, which `run` never does. "
            "Use `trainpool submit`."
        )
    if not task.container.get("command"):
        raise InputError(
            f"task {task.path}: its container has no `command`, and a local run has no image to "
            "take one from. Put the entrypoint in ContainerSpec(command=[...])."
        )
    try:
        if plan:
            secrets = [key for key in plan.settings if key.startswith("secret_env.")]
            secrets_from_environment([key.partition(".")[2] for key in secrets])
        if is_here:
            needed = pins.for_this_machine(wanted)
            install.require(needed)
            pins.warn_of_pins(task.path, install.versions(needed))
    except Problem as problem:
        raise InputError(f"task {task.path}: {problem}") from None
    if plan and is_here:
        check_size(plan)


def check_size(plan: TaskPlan) -> None:
    remedy = "--set distributed_training.replicas=2 --set distributed_training.nproc_per_node=1"
    if plan.workers_parameter:
        remedy = f"--param {plan.workers_parameter}=1"
    check_memory(f"task {plan.path}", plan.replicas, plan.world_size, plan.launcher, remedy)
