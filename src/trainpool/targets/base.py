"""What a target must be able to do."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from trainpool.config.layers import Config
from trainpool.errors import InputError
from trainpool.ir.archives import Carrier
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.packaging.archive import Archive
from trainpool.planning.decision import Decision
from trainpool.planning.traits import Traits
from trainpool.targets import containers
from trainpool.targets.client import Client
from trainpool.targets.execution import Execution, Running, on_this_machine

if TYPE_CHECKING:
    from trainpool.targets.kubeflow.compiling.workflow import WorkflowSize


class Target(abc.ABC):
    """A new target needs `check`, `rewrite` and `runtime`. The rest default to this machine."""

    name: str
    # Whether its tasks run where nothing of this machine is.
    is_cloud = False
    # Whether `trainpool run` starts its tasks on this machine. For a cloud, that is a rehearsal.
    executes_here = True
    traits = Traits()
    # Estimates what a run takes of a limit on the run as a whole, where there is one.
    workflow_size: Callable[[Pipeline, Json], WorkflowSize] | None = None

    def __init__(self, config: Config) -> None:
        self.config = config

    @abc.abstractmethod
    def check(self, decision: Decision) -> Decision:
        """Refuse what cannot be honoured. Return a copy, completed, that notes what is left out."""

    @abc.abstractmethod
    def rewrite(self, decision: Decision) -> Json:
        """Return the task's new container. The task's component is its own, and may be edited."""

    @abc.abstractmethod
    def runtime(self) -> Archive:
        """One for all selected tasks, whatever their settings, so that a pipeline holds it once."""

    def resize(self, task: Task, nprocs: list[int], has_parameter: bool) -> Json:
        """A compiled task's container at another size. Only a rehearsal may start it."""
        return containers.with_nprocs(task.container, nprocs, has_parameter)

    def carrier(self, task: Task, decision: Decision | None) -> Carrier:
        """For an archive that this task is the first to take."""
        return containers.carrier(task, decision)

    def store(self, pipeline: Pipeline) -> str | None:
        """Empty where archives need none, and stay beside the compiled file."""
        return ""

    def mounts(self, pipeline: Pipeline) -> list[str]:
        """Folders that its tasks have, and this machine may have as well."""
        return []

    def check_pipeline(self, pipeline: Pipeline) -> list[str]:
        """Notes about the pipeline as a whole."""
        return []

    def preflight(self, packages: Mapping[Task, list[str]], replicas: int) -> None:
        """Before a run's first task, refuse what other machines could not finish.

        `replicas` is the size of the largest of these tasks.
        """
        return

    def execute(self, execution: Execution) -> AbstractContextManager[Running]:
        return on_this_machine(execution)

    def client(self) -> Client:
        raise InputError(
            f"the target is {self.name}, which has no service to take runs. Use `trainpool run`, "
            "or set `target` to vertex or kubeflow."
        )
