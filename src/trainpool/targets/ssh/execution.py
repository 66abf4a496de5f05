"""One execution of a task on the ssh hosts: its inputs go out, and its outputs come back."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainpool.errors import InputError
from trainpool.ir.pipeline import Task
from trainpool.packaging import pins
from trainpool.runtime import variables
from trainpool.runtime.errors import Problem
from trainpool.runtime.specs.task import TaskSpec
from trainpool.runtime.specs.verdict import Verdict
from trainpool.runtime.step.placeholders import artifacts_in
from trainpool.runtime.step.workload import secrets_from_environment
from trainpool.runtime.system.folders import below
from trainpool.runtime.system.logs import LogFile
from trainpool.ssh.checks import Needs, check
from trainpool.ssh.hosts import Hosts
from trainpool.ssh.job import SshGroup, SshJob, new_folder
from trainpool.targets.containers import expand_env
from trainpool.targets.execution import Execution, Running
from trainpool.targets.step_command import StepCommand

if TYPE_CHECKING:
    from trainpool.targets.ssh import Ssh

_LOG = logging.getLogger("trainpool")
_RANK = re.compile(rb"\[rank (\d+)\] ")


def check_hosts(target: Ssh, wanted: Mapping[Task, list[str]], replicas: int) -> None:
    """Before the first task starts, so that none runs in vain. `wanted` are their packages."""
    specs = list(map(_spec, wanted))
    names = {name for own in wanted.values() for name in own if not re.match(r"kfp(==|$)", name)}
    needs = Needs(any(map(_needs_torch, specs)), sorted(names), warn_of=pins.warn_of_pins)
    with Hosts(target.hosts(replicas), target.access, lambda *_: None) as connections:
        check(connections, needs)


@dataclass(eq=False)
class _OnHosts:
    hosts: Hosts
    needs: Needs
    job: SshJob
    outputs: Path
    # Pairs of a path on the hosts and the same path here.
    places: list[tuple[str, str]]

    def stop(self, number: int) -> None:
        self.hosts.stop(number)

    def run(self) -> Verdict:
        verdict = SshGroup(self.hosts).run(self.needs, self.job)
        path = self.outputs / "executor_output.json"
        if verdict.code == 0 and path.exists():
            with contextlib.suppress(ValueError):
                written = _moved(json.loads(path.read_bytes()), self.places)
                path.write_text(json.dumps(written))
                for uri in (artifact["uri"] for artifact in artifacts_in(written)):
                    is_own = uri.startswith(str(self.outputs))
                    if os.path.isabs(uri) and not is_own and not os.path.exists(uri):
                        _LOG.warning("%s: the output %s is on the hosts only", self.job.task, uri)
        return verdict


@contextlib.contextmanager
def on_hosts(target: Ssh, execution: Execution) -> Iterator[Running]:
    task, given, record = execution.task, execution.executor_input, execution.record
    spec, folder = _spec(task).sized(given), new_folder(target.access)
    inputs = [a["uri"] for a in artifacts_in(given["inputs"]) if os.path.exists(a["uri"])]
    places = [
        (f"{folder}/inputs/{number}/{Path(path).name}", path)
        for number, path in enumerate(dict.fromkeys(inputs))
    ]
    copied = list(places)
    if any("kfp.dsl" in part for part in task.command):
        copied += _kfp(f"{folder}/library")
    places.append((f"{folder}/outputs", str(record / "outputs")))
    remote = copy.deepcopy(given)
    outwards = [(here, there) for there, here in places]
    remote["outputs"] = _moved(given["outputs"], outwards)
    for artifact in artifacts_in(remote["inputs"]):
        artifact["uri"] = dict(outwards).get(artifact["uri"], artifact["uri"])
    files = below([here for _, here in copied])
    job = SshJob(
        task=task.name,
        entry="step",
        arguments=[spec.encode(), json.dumps(remote)],
        folder=folder,
        roots=[there for there, _ in copied],
        files=[e for e in files if e.root < len(places) - 1 or not _is_spare(e.name)],
        results=f"{folder}/outputs",
        destination=record / "outputs",
        env={
            **expand_env(task.container.get("env", []), {}),
            **secrets_from_environment(spec.secret_env),
            variables.SKIP_INSTALL: "1",
            variables.RUN_DIR: folder,
            variables.SECRETS: execution.command.env[variables.SECRETS],
            variables.FIRST_RUN: execution.command.env[variables.FIRST_RUN],
            variables.LIBRARY: f"{folder}/library",
        },
        max_restarts=spec.policy.max_restarts,
        always_fetches=True,
    )

    log_of = functools.cache(lambda rank: LogFile(f"{record}/rank-{rank}.log"))

    def keep(stream: int, lines: bytes) -> None:
        warnings = [log_of(rank).write(b"".join(own)) for rank, own in _by_rank(lines).items()]
        execution.emit(stream, lines + b"".join(warnings))

    with Hosts(target.hosts(len(spec.nprocs)), target.access, keep) as connections:
        yield _OnHosts(connections, Needs(_needs_torch(spec)), job, record / "outputs", places)


def _spec(task: Task) -> TaskSpec:
    try:
        return TaskSpec.decode(StepCommand.of(task.command).spec)
    except Problem as problem:
        raise InputError(f"task {task.path}: {problem}") from None


def _needs_torch(spec: TaskSpec) -> bool:
    return spec.policy.launcher == "torchrun"


def _kfp(library: str) -> list[tuple[str, str]]:
    """KFP's executor goes along, as its own install step would bring it: without dependencies."""
    import kfp

    found = metadata.distribution("kfp")
    record = f"kfp-{found.version}.dist-info/METADATA"
    return [
        (f"{library}/kfp", os.path.dirname(kfp.__file__)),
        (f"{library}/{record}", str(found.locate_file(record))),
    ]


def _is_spare(name: str) -> bool:
    return name.endswith(("_test.py", ".pyc"))


def _moved(value: Any, places: list[tuple[str, str]]) -> Any:
    if isinstance(value, dict):
        return {key: _moved(item, places) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, places) for item in value]
    for old, new in places if isinstance(value, str) else []:
        if f"{value}/".startswith(f"{old}/"):
            return new + value[len(old) :]
    return value


def _by_rank(lines: bytes) -> dict[int, list[bytes]]:
    by_rank: dict[int, list[bytes]] = {}
    for line in lines.splitlines(True):
        if found := _RANK.match(line):
            by_rank.setdefault(int(found[1]), []).append(line[found.end() :])
    return by_rank
