"""What a group of replicas is asked to do, apart from how it is supervised."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Protocol

from .. import variables
from .task import Policy
from .topology import Topology


@dataclass(frozen=True)
class Environment:
    python: str
    variables: dict[str, str]
    # For the ranks alone: a user's queue.py must not shadow Python's in the launcher.
    import_path: list[str] = field(default_factory=list)
    folder: str | None = None


@dataclass(frozen=True)
class Checkpoints:
    folder: str
    # A file that every replica must see, where the user chose the folder.
    witness: str | None = None


class Workload(Protocol):
    def prepare(self) -> Environment:
        """Once on each replica. It may take minutes."""

    def checkpoints(self) -> Checkpoints | None:
        """Once, on the primary."""

    def command(self, rank: int, folder: str) -> list[str]:
        """For each rank of each attempt. `folder` is the attempt's own, on this replica."""

    def refusal(self) -> str:
        """On each replica, while its ranks run: why no attempt can be right, or nothing."""

    def after_attempt(self, has_succeeded: bool) -> None:
        """On each replica, once its ranks have ended and before the primary hears of that."""

    def publish(self) -> None:
        """On the primary, once every rank of the group has succeeded."""

    def clean_up(self) -> None:
        """On each replica, however the task ended."""


@dataclass(frozen=True)
class ReplicaSpec:
    """All that one replica needs to know."""

    task: str
    # Equal on the replicas of one job, and different from any other job's.
    id: str
    topology: Topology
    nproc: int
    policy: Policy
    workload: Workload
    # A folder of this process's own, removed when it ends.
    scratch: str
    record_dir: str | None = field(default_factory=lambda: os.environ.get(variables.RECORD_DIR))
    silence_s: float = field(default_factory=variables.peer_timeout_s)
    # Whether the log gets usage lines, which only a pipeline's client knows to hide.
    logs_usage: bool = True
    # Where the primary notes what the task has spent.
    ledger: str | None = None
