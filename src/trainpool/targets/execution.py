"""One execution of one task in `trainpool run`, and the usual way to start it: on this machine."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from trainpool.ir.archives import is_added
from trainpool.ir.pipeline import Json, Task
from trainpool.results import TaskPlan
from trainpool.runtime import variables
from trainpool.runtime.group.local import share_gpus
from trainpool.runtime.group.supervisor import Command, Supervisor
from trainpool.runtime.specs.verdict import Verdict
from trainpool.runtime.step import install
from trainpool.runtime.system import network, processes, site_hook
from trainpool.targets.containers import expand_env
from trainpool.targets.step_command import StepCommand

# In the variables of a task that is rehearsed.
REHEARSED = variables.PRIVATE + "REHEARSED"


@dataclass(frozen=True)
class Execution:
    task: Task
    # None where no runtime starts the task.
    plan: TaskPlan | None
    executor_input: Json
    # For this machine: the task's command with its placeholders resolved, its variables, and
    # the folder to run in.
    command: Command
    # The execution's own folder, and `.trainpool`, which all runs share.
    record: Path
    home: Path
    # Is given stream 1 or 2, and whole lines.
    emit: Callable[[int, bytes], None]


class Running(Protocol):
    def run(self) -> Verdict: ...

    def stop(self, number: int) -> None:
        """Pass a signal on, from any thread."""


def as_step(execution: Execution, _address: str = "") -> list[Command]:
    """The task's one command, with its container's variables."""
    command, listed = execution.command, execution.task.container.get("env", [])
    return [replace(command, env={**command.env, **expand_env(listed, command.env)})]


@contextlib.contextmanager
def on_this_machine(
    execution: Execution,
    replicas: Callable[[Execution, str], list[Command]] = as_step,
    folders: Callable[[int], Mapping[str, Path]] | None = None,
) -> Iterator[Running]:
    """`replicas` gives what the platform would start, given the primary's address.

    In a rehearsal, `folders` gives what to mount for a replica, by path.
    """
    task, plan, record = execution.task, execution.plan, execution.record
    with contextlib.ExitStack() as stack:
        if plan:
            port = stack.enter_context(network.reserve(loopback=True)).getsockname()[1]
            commands = _with_gpus(replicas(execution, f"{network.LOOPBACK}:{port}"), plan)
        else:
            commands = [_guarded(task, execution.command)]
        commands = [replace(each, cwd=each.cwd or execution.command.cwd) for each in commands]
        if REHEARSED in execution.command.env and not is_added(task):
            from trainpool.targets import endpoints, mounts  # Late, since most runs need neither.

            address = stack.enter_context(endpoints.refusing())
            for index, command in enumerate(commands):
                own = folders(index) if folders else mounts.stand_ins(execution.home)
                commands[index] = mounts.mounted(_fenced(command, execution, address), own, record)
        restarts = plan.settings.get("max_restarts", 0) if plan else 0
        yield Supervisor(task.name, commands, str(record), execution.emit, restarts)


def with_site_hook(command: Command, folder: str) -> Command:
    path = site_hook.search_path(folder, command.env.get("PYTHONPATH"))
    return replace(command, env={**command.env, "PYTHONPATH": path})


def _guarded(task: Task, command: Command) -> Command:
    # Installing into the user's own environment is not this run's business.
    own = install.split_prelude(command.arguments)[1]
    own[0] = sys.executable if is_added(task) else own[0]
    return Command([*processes.module_command("system.guard"), *own], {**command.env, **task.env})


def _with_gpus(commands: list[Command], plan: TaskPlan) -> list[Command]:
    nprocs = [pool.nproc_per_node for pool in plan.pools for _ in range(pool.replicas)]
    # A local job is one command, which divides the GPUs itself.
    warn = logging.getLogger("trainpool").warning
    shares = share_gpus(nprocs, warn) if len(commands) == len(nprocs) else [{}]
    return [
        # The image's interpreter may be at a path that this machine lacks.
        Command([sys.executable, *each.arguments[1:]], {**each.env, **gpus}, each.cwd)
        for each, gpus in zip(commands, shares, strict=True)
    ]


def _fenced(command: Command, execution: Execution, address: str) -> Command:
    """With the secrets that the platform would fetch, and no way to a bucket."""
    from trainpool.targets import endpoints

    plan, arguments = execution.plan, command.arguments
    keys = (key.partition(".") for key in (plan.settings if plan else ()))
    names = [name for section, _, name in keys if section == "secret_env"]
    for kind in ("secretAsEnv", "configMapAsEnv"):
        sources = execution.task.kubernetes.get(kind, [])
        names += [pair["envVar"] for each in sources for pair in each.get("keyToEnv", [])]
    env = {**{name: os.environ[name] for name in names if name in os.environ}, **command.env}
    # A training pod gets its spec from the relay.
    if plan and variables.RELAY not in env:
        arguments = StepCommand.of(arguments).edited(endpoints.drop_endpoints)
    env = endpoints.leading_to(address, env, execution.record / "export")
    return Command(arguments, env, command.cwd)
