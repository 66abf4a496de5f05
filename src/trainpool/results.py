"""The values that `plan`, `run` and `submit` return. Each mirrors its command's JSON."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, is_dataclass
from datetime import datetime, timezone
from typing import Any, Literal

from trainpool.runtime.specs.task import NO_LAUNCHER

State = Literal["pending", "running", "succeeded", "failed", "cancelled", "skipped"]
FINAL_STATES = ("succeeded", "failed", "cancelled")


class Result:
    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        # JSON has no NaN and no infinity, so they become text, as in protobuf's.
        return dict(json.loads(json.dumps(self, default=_fields), parse_constant=str))


def _fields(value: Any) -> Any:
    if not is_dataclass(value):
        return str(value)
    # Only a name with several executions has iterations.
    return {k: v for k, v in vars(value).items() if k != "iterations" or v is not None}


def timestamp(moment: datetime | None) -> str | None:
    """How every result gives a time: ISO 8601, in UTC."""
    return moment.astimezone(timezone.utc).isoformat(timespec="milliseconds") if moment else None


@dataclass(frozen=True)
class Pool:
    """Replicas with the same hardware. `cpu`, `memory` and the counts are for each replica."""

    role: Literal["primary", "worker"]
    replicas: int
    nproc_per_node: int
    machine_type: str | None = None
    accelerator_type: str | None = None
    accelerator_count: int = 0
    cpu: float | None = None
    memory: str | None = None
    # Of one replica for an hour.
    price: float | None = None


@dataclass(frozen=True, kw_only=True)
class _Priced:
    # None unless the config has a price for every pool.
    cost_per_hour: float | None = None

    def __post_init__(self) -> None:
        """It follows the pools, also through `replace`."""
        object.__setattr__(self, "cost_per_hour", per_hour(vars(self)["pools"]))


def per_hour(pools: Sequence[Pool]) -> float | None:
    costs = [pool.replicas * pool.price for pool in pools if pool.price is not None]
    return round(sum(costs), 6) if len(costs) == len(pools) else None


@dataclass(frozen=True)
class Forecast:
    """A task's set-up and running time at one size, with a range, and its estimated cost."""

    replicas: int
    seconds: float
    low_s: float
    high_s: float
    cost: float | None


@dataclass(frozen=True)
class Fallback(_Priced):
    """What a task runs as where there is no capacity for the choices before it."""

    # Its place in `fallbacks`, from 1.
    number: int
    replicas: int
    world_size: int
    gpus: int
    image: str
    pools: list[Pool]
    # The keys in which it differs from the first choice. None is a key's default.
    settings: dict[str, Any]
    # Whether its size follows the task's `workers_parameter`.
    follows_parameter: bool = False


@dataclass(frozen=True)
class TaskPlan(_Priced):
    name: str
    # The names of the DAGs around it, and its own, joined by "/".
    path: str
    runs_as: Literal["step", "job"]
    reason: str
    replicas: int
    world_size: int
    gpus: int
    # "none" for a task that is not selected, and has an entry under `steps`.
    launcher: str
    image: str
    pools: list[Pool]
    # Values that look like credentials are hidden.
    env: dict[str, str]
    # For each key that is not at its default: its value, and where that was given.
    settings: dict[str, Any]
    origins: dict[str, str]
    notes: list[str]
    warnings: list[str]
    # The pipeline input that gives the number of workers. The sizes above are for its value.
    workers_parameter: str | None = None
    fallbacks: list[Fallback] = field(default_factory=list)
    currency: str | None = None
    # With `like`. Where that run supports no forecast, it is empty and `assumptions` says why.
    forecast: list[Forecast] | None = None
    # The replicas past which more stop paying, if that is within the forecast's reach.
    pays_up_to: int | None = None
    assumptions: list[str] = field(default_factory=list)

    @property
    def is_selected(self) -> bool:
        return self.launcher != NO_LAUNCHER


def shape(pools: Sequence[Pool]) -> str:
    """Replicas by processes, such as "4 x 2" or "1 x 1 + 3 x 2"."""
    if len({pool.nproc_per_node for pool in pools}) == 1:
        return f"{sum(pool.replicas for pool in pools)} x {pools[0].nproc_per_node}"
    return " + ".join(f"{pool.replicas} x {pool.nproc_per_node}" for pool in pools)


def hardware(pools: Sequence[Pool]) -> str:
    return " + ".join(dict.fromkeys(map(_hardware, pools)))


def _hardware(pool: Pool) -> str:
    gpus = pool.accelerator_count and f"{pool.accelerator_count} {pool.accelerator_type or 'GPU'}"
    own = [] if pool.machine_type else [pool.cpu and f"{pool.cpu:g} CPUs", pool.memory]
    return ", ".join(str(part) for part in [pool.machine_type, *own, gpus] if part) or "any"


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:,.1f} GiB"


@dataclass(frozen=True)
class ArchivePlan:
    """Files that travel to some tasks, packed together."""

    # "source", "script", "modules", "component" or "runtime".
    role: str
    digest: str
    tasks: list[str]
    file_count: int
    size_bytes: int
    # In a step of the pipeline, in a store, or in the task's own command.
    route: Literal["carried", "stored", "inline"]
    uri: str | None
    # How much it may grow on that route: compressed, or for a stored one its files.
    room_bytes: int | None
    files: list[str]
    # With the reason. It is known only while the source is packed, and not for a compiled file.
    left_out: dict[str, str]


@dataclass(frozen=True)
class Plan(Result):
    target: str
    tasks: list[TaskPlan]
    notes: list[str]
    # What only the platform can tell.
    unchecked: list[str]
    archives: list[ArchivePlan] = field(default_factory=list)
    # On Kubeflow, an estimate of what a run takes of Argo's 1 MiB.
    workflow_bytes: int | None = None


@dataclass(frozen=True)
class UploadResult(Result):
    """The URIs of the archives that were sent, and of those that the store had."""

    uploaded: list[str]
    present: list[str]


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    # What was proved, or the cause and the remedy.
    detail: str


@dataclass(frozen=True)
class CheckResult(Result):
    checks: list[Check]
    # The page or the folder of its run, if one was started.
    url: str | None = None

    @property
    def ok(self) -> bool:
        return all(each.ok for each in self.checks)


@dataclass(frozen=True)
class GitState:
    commit: str
    # Whether a file differed from the commit, or was new and not ignored.
    dirty: bool

    @property
    def text(self) -> str:
        return f"commit {self.commit[:10]}{' with changes' if self.dirty else ''}"


@dataclass(frozen=True)
class TaskSetup:
    """What a task of a run was to run as. What is not known is empty or None."""

    # Its image, and each key that is not at its default.
    settings: dict[str, Any] = field(default_factory=dict)
    # Replicas by processes, such as "4 x 2". Only a selected task has it.
    size: str = ""
    hardware: str = ""
    replicas: int | None = None
    world_size: int | None = None
    gpus: int | None = None
    # Short digests of its "component", and of its "source", "script" and "modules".
    code: dict[str, str] = field(default_factory=dict)
    # Of its optional inputs.
    defaults: dict[str, Any] = field(default_factory=dict)
    # Where an input comes from that is not written in the pipeline, such as "train.model".
    sources: dict[str, str] = field(default_factory=dict)


def size_of(setups: Mapping[str, TaskSetup]) -> str:
    """Of a run's largest task."""
    sized = [each for each in setups.values() if each.size]
    return max(sized, key=lambda each: each.world_size or math.inf, default=TaskSetup()).size


@dataclass(frozen=True)
class Published(Result):
    """A version of a pipeline. `submit` takes it as NAME@VERSION."""

    name: str
    version: str
    # Its page in KFP, or its address in Artifact Registry.
    url: str
    # False if the version was there already, with the same contents.
    created: bool


@dataclass(frozen=True)
class Artifact:
    uri: str
    metadata: dict[str, Any]


@dataclass(frozen=True)
class TaskTime:
    """Where a task's seconds went."""

    waiting_s: float = 0.0
    setup_s: float = 0.0
    running_s: float = 0.0
    lost_s: float = 0.0


@dataclass(frozen=True)
class GpuUse:
    replica: int
    index: int
    name: str
    # In percent.
    mean_use: float | None = None
    peak_use: float | None = None
    peak_memory_bytes: int | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Step:
    """The mean optimizer step of a task's last attempt."""

    seconds: float
    count: int
    replicas: int
    ranks: int
    # The attempt's time before its first step and after its last.
    outside_s: float
    # Shares of the ranks' time, which sum to 1. None where the training was too short, and
    # all but `data` where collectives on a GPU were not timed.
    computing: float | None = None
    data: float | None = None
    communicating: float | None = None
    waiting: float | None = None
    # The part of `data` in which workers were prefetching.
    prefetching: float | None = None
    # The part of `computing` in which collectives moved data too. None under NCCL.
    overlapped: float | None = None
    # Rank 0's collectives in a step, and the size of their tensors.
    collectives: float | None = None
    bytes: int | None = None
    # "fixed" where the global batch is known not to grow with the ranks.
    batch: str | None = None


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What an execution took, with the tries that failed before it. A task has the sums."""

    time: TaskTime | None = None
    # None unless one rank held the others up.
    slowest_rank: int | None = None
    gpu_hours: float = 0.0
    gpus: list[GpuUse] = field(default_factory=list)
    step: Step | None = None
    # Estimates from the config's prices. The last two are parts of the first.
    currency: str | None = None
    cost: float | None = None
    cost_of_restarts: float | None = None
    cost_of_waiting: float | None = None


@dataclass(frozen=True)
class Iteration:
    """A task in one pass of the loops around it, or one of several tasks of the same name."""

    # The task's own inputs.
    parameters: dict[str, Any]
    state: State
    outputs: dict[str, Any]
    # As in the logs, such as "train[1: lr=0.1]".
    label: str = ""


@dataclass(frozen=True)
class TaskResult(Usage):
    """For a task that ran several times, as in a loop, the worst state and the sum of restarts."""

    state: State
    world_size: int = 1
    restarts: int = 0
    # The artifacts and parameters of its latest execution that succeeded.
    outputs: dict[str, Any] = field(default_factory=dict)
    # What trainpool warned of while it ran.
    warnings: list[str] = field(default_factory=list)
    # It succeeded without running: its outputs are those of an earlier run.
    cached: bool = False
    iterations: list[Iteration] | None = None


@dataclass(frozen=True)
class RunResult(Result):
    state: State
    run_dir: str
    outputs: dict[str, Any]
    tasks: dict[str, TaskResult]
    error: str | None = None
    id: str = ""
    pipeline: str = ""
    started: str | None = None
    finished: str | None = None
    # With the defaults. Values that look like credentials are hidden.
    parameters: dict[str, Any] = field(default_factory=dict)
    # Without the archives' lists of files.
    plan: Plan | None = None
    # By each task's path, a digest of its code, source and variables.
    code_digests: dict[str, str] = field(default_factory=dict)
    # The id of the run that this one retries.
    retry_of: str | None = None
    # None outside a repository.
    git: GitState | None = None
    # By each task's name, or where names repeat its label.
    setups: dict[str, TaskSetup] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskExecution:
    """One time that a task was started, or was taken from an earlier run."""

    task: str
    state: State
    # Unique in the run. The target finds the log by it.
    id: str = ""
    # Its place in each loop around it, from 0 and outermost first.
    index: list[int] = field(default_factory=list)
    # The task's name, or in a loop such as "train[1: lr=0.1]".
    label: str = ""
    started: str | None = None
    finished: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    cached: bool = False
    # Why it failed, or why the platform is trying it again.
    error: str | None = None
    # The names of the DAGs around it, and its own, joined by "/".
    path: str = ""
    # For a submitted run, None unless its log was read.
    usage: Usage | None = None


@dataclass(frozen=True)
class RunStatus(Result):
    id: str
    # Its page, or the folder of a local run.
    url: str
    state: State
    tasks: dict[str, TaskStatus] = field(default_factory=dict)
    error: str | None = None
    pipeline: str = ""
    started: str | None = None
    finished: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    # In the order in which they started.
    executions: list[TaskExecution] = field(default_factory=list)
    # Empty for a run that records no parameters either: one of `launch` or of the first release.
    target: str = ""
    git: GitState | None = None
    setups: dict[str, TaskSetup] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskStatus(Usage):
    """A submitted run has its usage in its log, which `--wait` reads."""

    state: State
    # It succeeded without running: its outputs are those of an earlier run.
    cached: bool = False
    iterations: list[Iteration] | None = None
    # None where the target does not tell.
    world_size: int | None = None
    warnings: list[str] = field(default_factory=list)
    # The artifacts and parameters of its latest execution that succeeded.
    outputs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RunSummary:
    id: str
    pipeline: str
    state: State
    started: str | None
    finished: str | None
    parameters: dict[str, Any]
    git: GitState | None = None
    # Of its largest task, such as "4 x 2".
    size: str = ""
    # Its main numbers. A submitted run has them once its status has been read from this folder.
    results: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RunList(Result):
    """Newest first."""

    runs: list[RunSummary]


@dataclass(frozen=True)
class Fact:
    """One thing about several runs."""

    # Its section and its label, such as "settings.train.max_restarts".
    name: str
    # For each run. None where the run has no such thing.
    values: list[Any]
    differs: bool
    # The places of the runs that do not record it. They count as no difference.
    unknown: list[int] = field(default_factory=list)

    @property
    def section(self) -> str:
        return self.name.partition(".")[0]

    @property
    def label(self) -> str:
        return self.name.partition(".")[2]


@dataclass(frozen=True)
class Comparison(Result):
    runs: list[str]
    # By the fact's name, a value for each run.
    differences: dict[str, list[Any]]
    # Not in the JSON: all facts, also those that are the same, and what could not be compared.
    facts: list[Fact] = field(default_factory=list, repr=False)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"runs": self.runs, "differences": super().to_dict()["differences"]}


@dataclass(frozen=True)
class LogLine(Result):
    task: str
    # The task's name, or in a loop such as "train[1: lr=0.1]".
    label: str
    # None for a line of trainpool's or the platform's, and in a task that is not selected.
    rank: int | None
    text: str


@dataclass(frozen=True)
class Schedule(Result):
    id: str
    pipeline: str
    # Five fields, as in a crontab, unless another tool has made one that they cannot express.
    cron: str
    timezone: str
    state: Literal["active", "paused", "completed", "deleted"]
    next_times: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ScheduleList(Result):
    schedules: list[Schedule]


def totals(usages: Iterable[Usage | None]) -> dict[str, Any]:
    """The fields of a task that sum up its executions. The GPUs and step are the longest one's."""
    known = [(each, each.time) for each in usages if each and each.time]
    if not known:
        return {}
    seconds = zip(*(astuple(time) for _, time in known), strict=True)
    slow = Counter(each.slowest_rank for each, _ in known if each.slowest_rank is not None)
    longest = max(known, key=lambda pair: (pair[0].gpu_hours, pair[1].running_s))[0]
    sums = {
        name: round(sum(getattr(each, name) or 0 for each, _ in known), 6)
        for name in ("gpu_hours", "cost", "cost_of_restarts", "cost_of_waiting")
        if any(getattr(each, name) is not None for each, _ in known)
    }
    return {
        "time": TaskTime(*(round(sum(part), 3) for part in seconds)),
        "slowest_rank": max(slow, key=slow.__getitem__, default=None),
        "gpus": longest.gpus,
        "step": longest.step,
        "currency": next((each.currency for each, _ in known if each.currency), None),
        **sums,
    }


def worst(states: Iterable[State]) -> State:
    """One state for the several executions of a task."""
    order = ["failed", "cancelled", "running", "pending", "succeeded", "skipped"]
    return min(states, key=order.index, default="skipped")
