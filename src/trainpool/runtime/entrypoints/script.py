"""A plain command as a workload: what `trainpool launch` runs."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ..group.local import run_replicas
from ..group.replica import Replica
from ..specs.task import Policy, pack, unpack
from ..specs.topology import Topology, assigned_topology
from ..specs.verdict import Verdict
from ..specs.workload import Checkpoints, Environment, ReplicaSpec
from ..system import events, processes
from .ending import run_and_exit

if TYPE_CHECKING:
    from ..step.checkpoint_dir import Training


@dataclass(frozen=True)
class Script:
    name: str
    # What follows `python`, or with `is_python` false the whole command.
    arguments: list[str]
    # On each replica. A machine that is started by hand knows only its own.
    nprocs: list[int]
    is_python: bool = True
    policy: Policy = field(default_factory=Policy)
    # The user's choice, and the place for checkpoints without one.
    checkpoint_dir: str | None = None
    own_checkpoints: str | None = None
    # A JSON file with the remedy for each file that a copy of the user's folder lacks.
    absent: str | None = None
    # The same for a primary that is started again.
    run: str = field(default_factory=lambda: os.urandom(8).hex())
    # An earlier launch's, to go on with its training.
    job_id: str | None = None

    def encode(self) -> str:
        return pack(asdict(self))

    @property
    def key(self) -> str:
        """Without the script's folder, which may differ from machine to machine."""
        text = json.dumps([self.name, self.arguments[1:]])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def path(self) -> str | None:
        first = self.arguments[0]
        return first if first != "-m" and (self.is_python or "/" in first) else None

    def _contents(self) -> str:
        """Machines that have different scripts under one name are not of one job."""
        paths = [self.path]
        if self.arguments[0] == "-m":
            stem = self.arguments[1].replace(".", os.sep)
            paths = [f"{stem}.py", f"{stem}/__main__.py"]
        for path in filter(os.path.isfile, filter(None, paths)):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                data = file.read()
                # A first line names this machine's interpreter, and a binary is its own build.
                text = data.partition(b"\n")[2] if data.startswith(b"#!") else data
                return "" if b"\0" in text else hashlib.sha256(text).hexdigest()[:16]
        return ""

    def run_replica(self, topology: Topology, scratch: str) -> Verdict:
        if topology.replicas > 1:
            topology = replace(topology, job=f"{topology.job} {self._contents()}")
        events.mute()
        job = self.name, self.key, topology, self.nprocs[topology.index], self.policy
        return Replica(ReplicaSpec(*job, _Workload(self, scratch), scratch, logs_usage=False)).run()

    def run_here(self, scratch: str) -> Verdict:
        if len(self.nprocs) == 1:
            return self.run_replica(Topology(), scratch)
        events.mute()
        again = [*processes.module_command("entrypoints.script"), self.encode()]
        return run_replicas(self.name, again, self.nprocs, self.policy, scratch)


class _Workload:
    def __init__(self, script: Script, scratch: str) -> None:
        self._script, self._scratch = script, scratch
        self._used = os.path.join(scratch, "used")
        self._training: Training | None = None
        self._site = self._trainings = ""

    def prepare(self) -> Environment:
        script, absent = self._script, {}
        if not (script.checkpoint_dir or script.absent):
            return Environment(sys.executable, dict(os.environ))
        from ..step import checkpoint_dir, file_use  # Late, since most launches need neither.

        if script.absent:
            with open(script.absent) as file:
                absent[os.getcwd()] = json.load(file)
        own, log = [self._scratch], None
        if script.checkpoint_dir:
            home = checkpoint_dir.mounted(script.checkpoint_dir)
            self._trainings = os.path.join(home, script.name)
            own, log = [*own, self._trainings], self._used
        self._site = file_use.install(os.path.join(self._scratch, "site"), log, own, absent)
        return Environment(sys.executable, dict(os.environ), [self._site])

    def checkpoints(self) -> Checkpoints | None:
        script = self._script
        if self._trainings:
            from ..step.checkpoint_dir import Training
            from ..step.checkpoint_key import Key

            key = Key(script.key, script.key, {"its arguments": script.key})
            values = {f"argument {n}": word for n, word in enumerate(script.arguments) if n}
            run = script.job_id or script.run
            self._training = Training(
                self._trainings, key, values, run, script.run, self._used, is_launch=True
            )
            return self._training.checkpoints
        if script.own_checkpoints:
            os.makedirs(script.own_checkpoints, exist_ok=True)
            return Checkpoints(script.own_checkpoints)
        return None

    def refusal(self) -> str:
        if not self._site:
            return ""
        from ..step import file_use

        return file_use.refusal(self._site)

    def command(self, rank: int, folder: str) -> list[str]:
        python = [sys.executable, "-u"] if self._script.is_python else []
        return [*python, *self._script.arguments]

    def after_attempt(self, has_succeeded: bool) -> None:
        """A script runs in the user's own folder, where nothing is deleted."""

    def publish(self) -> None:
        """A script's results are whatever it wrote."""
        if self._training:
            self._training.finish()

    def clean_up(self) -> None:
        if self._training:
            self._training.release()


def main() -> None:
    fields: Any = unpack(sys.argv[-1])
    script = Script(**{**fields, "policy": Policy(**fields["policy"])})
    replicas = len(script.nprocs)
    run_and_exit(
        script.name, lambda scratch: script.run_replica(assigned_topology(replicas), scratch)
    )
