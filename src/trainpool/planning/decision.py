"""What was decided for one task. Targets work from this, and never from raw config."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from trainpool.config.schema import TaskSettings
from trainpool.config.values import Parameter
from trainpool.errors import InputError
from trainpool.ir.pipeline import Task
from trainpool.packaging.credentials import without_credentials
from trainpool.results import Fallback, Pool, TaskPlan
from trainpool.runtime.specs.task import NO_LAUNCHER
from trainpool.runtime.step.project import ArchiveRef


@dataclass
class Decision:
    task: Task
    settings: TaskSettings
    # The config's values for this task and their places, by dotted key.
    values: dict[str, Any]
    origins: dict[str, str]
    image: str
    pools: list[Pool] = field(default_factory=list)
    is_job: bool = False
    reason: str = ""
    # The component's command, unless an archive has it; and the task's archives.
    command: list[str] = field(default_factory=list)
    refs: list[ArchiveRef] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Of the pools' prices.
    currency: str | None = None
    # By their place in the config's list, from 1.
    fallbacks: dict[int, Decision] = field(default_factory=dict)
    # Under `steps`: it gets variables or an image only, and so needs no runtime and no Python.
    is_bare: bool = False

    @property
    def is_selected(self) -> bool:
        return self.settings.launcher != NO_LAUNCHER

    @property
    def workers(self) -> Parameter | None:
        """With one, the pools are a pattern that `sized` cuts or stretches."""
        count = self.settings.worker_pool.replica_count
        return count if isinstance(count, Parameter) and self.settings.enabled else None

    @property
    def nprocs(self) -> list[int]:
        """Processes on each replica, the primary first."""
        return [pool.nproc_per_node for pool in self.pools for _ in range(pool.replicas)]

    def copy(self) -> Decision:
        """One whose notes, warnings and origins can be added to."""
        notes, warnings = list(self.notes), list(self.warnings)
        return replace(self, origins=dict(self.origins), notes=notes, warnings=warnings)

    def keys_below(self, *prefixes: str) -> list[str]:
        """The keys that the config sets among these, or under them."""
        return [key for key in self.values if any(f"{key}.".startswith(f"{p}.") for p in prefixes)]

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.place(key)}: {problem}")

    def place(self, key: str) -> str:
        found = next((k for k in self.origins if f"{k}.".startswith(f"{key}.")), None)
        if found is None and key.startswith("worker_pool."):
            return self.place(key.replace("worker_pool.", "primary_pool."))
        return f"{self.origins[found] if found else f'task {self.task.path}'}: {key}"

    def shown_values(self) -> dict[str, Any]:
        """A secret's name stands under a key such as HF_TOKEN, so only its form can tell."""
        return {
            key: without_credentials(value, "" if key.startswith("secret_env.") else key)
            for key, value in self.values.items()
        }

    def summary(self) -> TaskPlan:
        settings = self.shown_values()
        notes, warnings = list(self.notes), list(self.warnings)
        for number, other in self.fallbacks.items():
            notes += [f"fallback {number}: {n}" for n in other.notes if n not in self.notes]
            warnings += [f"fallback {number}: {w}" for w in other.warnings if w not in warnings]
        return TaskPlan(
            name=self.task.name,
            path=self.task.path,
            runs_as="job" if self.is_job else "step",
            reason=self.reason,
            **size_fields(self.pools),
            launcher=self.settings.launcher,
            image=self.image,
            env=without_credentials(self.settings.env),
            settings=settings,
            origins=self.origins,
            # Two pools may give the same one.
            notes=list(dict.fromkeys(notes)),
            warnings=list(dict.fromkeys(warnings)),
            workers_parameter=self.workers.parameter if self.workers else None,
            currency=max(each.currency or "" for each in (self, *self.fallbacks.values())) or None,
            fallbacks=[
                _fallback(n, each.summary(), settings) for n, each in self.fallbacks.items()
            ],
        )


def size_fields(pools: list[Pool]) -> dict[str, Any]:
    """Those of a `TaskPlan` or a `Fallback`."""
    return {
        "pools": pools,
        "replicas": sum(pool.replicas for pool in pools),
        "world_size": sum(pool.replicas * pool.nproc_per_node for pool in pools),
        "gpus": sum(pool.replicas * pool.accelerator_count for pool in pools),
    }


def _fallback(number: int, plan: TaskPlan, first: dict[str, Any]) -> Fallback:
    keys = sorted({*first, *plan.settings} - {"fallbacks"})
    changed = {
        key: plan.settings.get(key) for key in keys if plan.settings.get(key) != first.get(key)
    }
    size = plan.replicas, plan.world_size, plan.gpus
    return Fallback(number, *size, plan.image, plan.pools, changed, bool(plan.workers_parameter))
