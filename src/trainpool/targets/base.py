"""What a target must be able to do."""

from __future__ import annotations

import abc
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from trainpool.config.layers import Config, merged
from trainpool.config.schema import Section
from trainpool.config.settings import Setting, build, needed
from trainpool.errors import InputError
from trainpool.ir.archives import Carrier, Reader
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.packaging.archive import Archive
from trainpool.planning.decision import Decision
from trainpool.runtime.group.supervisor import Command
from trainpool.targets import containers
from trainpool.targets.client import Client
from trainpool.targets.execution import Execution, Running, on_this_machine

if TYPE_CHECKING:
    from trainpool.targets.kubeflow.compiling.workflow import WorkflowSize

S = TypeVar("S", bound=Section)


class Target(abc.ABC):
    name: str
    # What the plan says cannot be known offline.
    unchecked: tuple[str, ...] = ()
    # Whether its tasks run where nothing of this machine is.
    is_cloud = False
    # Whether `trainpool run` starts its tasks on this machine. For a cloud, that is a rehearsal.
    executes_here = True
    # Whether a file beside a task's outputs is lost.
    keeps_only_outputs = False
    # What the platform replaces with the id by which its client knows the run.
    run_placeholder = "{{$.pipeline_job_uuid}}"
    # The keys that make a task a job here, even with one replica.
    job_keys: tuple[str, ...] = ()
    # Where a parameter counts them. With more than 0, a step of its own checks the value.
    least_workers = 0
    # What the plan says about who tries the fallbacks.
    fallbacks_note = ""
    # The length of an archive's text past which `compile` prefers a store, and needs one.
    carried_safely = carried_at_most = 131_000
    # What may happen between the two.
    carrying_risk = ""
    # What to do where an archive must be stored, and there is no store.
    store_remedy = ""
    # Estimates what a run takes of a limit on the run as a whole, where there is one.
    workflow_size: Callable[[Pipeline, Json], WorkflowSize] | None = None

    def __init__(self, config: Config) -> None:
        self.config = config

    @abc.abstractmethod
    def check(self, decision: Decision) -> None:
        """Refuse what cannot be honoured, complete the rest, and note what is left out."""

    @abc.abstractmethod
    def rewrite(self, decision: Decision) -> Json:
        """Return the task's new container. The task's component is its own, and may be edited."""

    @abc.abstractmethod
    def runtime(self) -> Archive:
        """One for all tasks, whatever their settings, so that a pipeline holds it once."""

    def fallback_containers(self, decision: Decision) -> list[Json]:
        """Where the client falls back, the container that it submits for each fallback."""
        return []

    def carrier(self, task: Task, decision: Decision | None) -> Carrier:
        """For an archive that this task is the first to take."""
        return containers.carrier(task, decision)

    def reader(self) -> Reader | None:
        """With one, a carried archive is held apart from the step that writes it."""
        return None

    def store(self, pipeline: Pipeline) -> str | None:
        """Empty where archives need none, and stay beside the compiled file."""
        return ""

    def mounts(self, pipeline: Pipeline) -> list[str]:
        """Folders that its tasks have, and this machine may have as well."""
        return []

    def alters(self, text: str, variables: Container[str]) -> str | None:
        """How it would change this text in a parameter. `variables` are those that tasks set."""
        return None

    def configured_store(self) -> Setting | None:
        return merged(self.config, "store").get(("store",))

    def check_pipeline(self, pipeline: Pipeline) -> list[str]:
        """Notes about the pipeline as a whole."""
        return []

    def preflight(self, packages: Mapping[Task, list[str]], replicas: int) -> None:
        """Before a run's first task, refuse what other machines could not finish.

        `replicas` is the size of the largest of these tasks.
        """
        return

    def execute(self, execution: Execution) -> AbstractContextManager[Running]:
        return on_this_machine(execution, self.replicas)

    def replicas(self, execution: Execution, address: str) -> list[Command]:
        """What the platform would start for a selected task. `address` is the primary's."""
        command, listed = execution.command, execution.task.container.get("env", [])
        return [replace(command, env={**command.env, **containers.expand_env(listed, command.env)})]

    def client(self) -> Client:
        raise InputError(
            f"the target is {self.name}, which has no service to take runs. Use `trainpool run`, "
            "or set `target` to vertex or kubeflow."
        )

    def section(self, kind: type[S], *keys: str) -> S:
        """The top-level section named after this target, or only some keys of it."""
        found = merged(self.config, self.name).items()
        return build(kind, {p[1:]: needed(s) for p, s in found if not keys or p[1] in keys})

    def place(self, key: str) -> str:
        found = [s.place for p, s in merged(self.config, self.name).items() if p[1] == key]
        return f"{found[0] if found else 'config'}: {self.name}.{key}"
