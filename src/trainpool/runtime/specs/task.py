"""The description of one task that travels from the compiler to the replicas."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import Problem

FORMAT = 2

# Inputs that the rewrite adds to a task start with this. User code never sees them.
HIDDEN = "trainpool-"
LOOP_ITEM = HIDDEN + "loop-"
PROJECT = HIDDEN + "project"
WORKERS = HIDDEN + "workers"
# The same for a platform's run, its retries and its fallbacks.
RUN = HIDDEN + "run"
# What the runs before a fallback on Vertex have spent on the task.
SPENT = HIDDEN + "spent"
MOST_WORKERS = 99_999
# The launcher of a task that is not selected, and has an entry under `steps`.
NO_LAUNCHER = "none"
# As much as a compiled pipeline may hold. Compressed text could grow to a thousand times that.
_MOST_UNPACKED = 64 << 20
# Base 85, less what the platforms expand, and what Go's JSON writes as six characters.
FROM_TEXT = str.maketrans(".,:/[]", "${}<>&")


@dataclass(frozen=True)
class Policy:
    """How a group of replicas is supervised."""

    launcher: str = "torchrun"
    max_restarts: int = 0
    join_timeout_s: float = 2700.0
    hang_timeout_s: float | None = None
    timeout_s: float | None = None
    grace_period_s: float = 30.0
    # The platform may take a replica away, and decides itself whether the job goes on.
    preemptible: bool = False
    independent_ranks: bool = False
    # An hour of the primary, and of a worker.
    prices: list[float] | None = None
    currency: str = ""
    max_cost: float | None = None
    # By earlier admissions and choices of the task.
    spent: float = 0.0

    def per_hour(self, replicas: Iterable[int]) -> float:
        prices = self.prices or [0.0]
        return sum(prices[-1 if index else 0] for index in replicas)


@dataclass(frozen=True)
class TaskSpec:
    task: str
    # Tells apart tasks of one name in different sub-pipelines.
    path: str
    # The component's own command and args, placeholders unresolved. A long one is in its archive.
    command: list[str]
    # Processes on each replica, the primary first.
    nprocs: list[int]
    # Where a replica learns its place: "single", or the name of a target.
    target: str = "single"
    policy: Policy = field(default_factory=Policy)
    env: dict[str, str] = field(default_factory=dict)
    env_templates: dict[str, str] = field(default_factory=dict)
    secret_env: dict[str, str] = field(default_factory=dict)
    # "environment" or "secret-manager".
    secret_source: str = "environment"
    # Shell scripts to source before the ranks start.
    setup_scripts: list[str] = field(default_factory=list)
    checkpoint_dir: str | None = None
    # Whether the folder of the task's outputs is one that all replicas see and that lasts.
    shared_outputs: bool = True
    integer_inputs: list[str] = field(default_factory=list)
    launcher_outputs: list[str] = field(default_factory=list)
    # The fields of each archive's `project.ArchiveRef`.
    archives: list[Any] = field(default_factory=list)
    # The pipeline parameter that counts the workers. Any beyond `nprocs` are like the last.
    workers: str | None = None

    def sized(self, executor_input: Any) -> TaskSpec:
        if not self.workers:
            return self
        count = executor_input.get("inputs", {}).get("parameterValues", {}).get(WORKERS)
        if count not in range(MOST_WORKERS + 1):
            wanted = f"a whole number from 0 to {MOST_WORKERS:,}"
            raise Problem(f"the parameter {self.workers} takes {wanted}, not {count}.")
        return self.with_replicas(1 + int(count))

    def with_replicas(self, count: int) -> TaskSpec:
        return replace(self, nprocs=(self.nprocs + self.nprocs[-1:] * count)[:count], workers=None)

    def with_policy(self, **changes: Any) -> TaskSpec:
        return replace(self, policy=replace(self.policy, **changes))

    def encode(self) -> str:
        fields = {key: value for key, value in vars(self).items() if value not in ([], {}, None)}
        # The runtime of an older compiled file knows no later field.
        policy, default = vars(self.policy), vars(Policy())
        fields["policy"] = {key: value for key, value in policy.items() if value != default[key]}
        return pack({"format": FORMAT, "command": [], **fields})

    @classmethod
    def decode(cls, text: str) -> TaskSpec:
        fields = unpack(text)
        found = fields.pop("format")
        if found > FORMAT:
            raise Problem(f"this step has format {found}, not {FORMAT}. Upgrade trainpool.")
        if found == 1:
            fields["target"] = fields.pop("placement")
        return cls.of(fields)

    @classmethod
    def of(cls, fields: dict[str, Any]) -> TaskSpec:
        return cls(**{**fields, "policy": Policy(**fields["policy"])})


def pack(value: Any) -> str:
    """Encode a value as text that no shell, platform or placeholder pass will alter."""
    return _compressed(json.dumps(value, sort_keys=True, separators=(",", ":")))


# A job's pools, and most tasks' marks, have the same.
@functools.lru_cache(16)
def _compressed(text: str) -> str:
    return as_text(zlib.compress(text.encode(), 9))


def unpack(text: str) -> Any:
    stream = zlib.decompressobj()
    with contextlib.suppress(zlib.error, ValueError):
        data = stream.decompress(base64.b85decode(text.translate(FROM_TEXT)), _MOST_UNPACKED)
        if stream.eof:
            return json.loads(data)
    raise Problem("this step's command is damaged. Compile the source again.")


def as_text(data: bytes) -> str:
    return base64.b85encode(data).decode().translate({new: old for old, new in FROM_TEXT.items()})
