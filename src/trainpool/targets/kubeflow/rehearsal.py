"""Play the cluster for a task compiled for Kubeflow: a disk for each pod, and the relay between."""

import contextlib
import hashlib
import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainpool.runtime import variables
from trainpool.runtime.group.supervisor import Command
from trainpool.runtime.kubernetes.relay import Relay
from trainpool.runtime.specs.task import TaskSpec, pack, unpack
from trainpool.runtime.specs.verdict import Verdict
from trainpool.runtime.step.placeholders import artifacts_in, json_escape, local_path
from trainpool.runtime.step.workload import parse_executor_input
from trainpool.runtime.system import events, network, processes
from trainpool.runtime.system.folders import is_under, merge
from trainpool.targets import endpoints, mounts
from trainpool.targets.execution import Execution, Running, as_step, on_this_machine
from trainpool.targets.step_command import StepCommand


def without_volumes(execution: Execution, _address: str = "") -> list[Command]:
    """Also where this machine has the volume, which may hold a real training's checkpoints."""

    def move(spec: dict[str, Any]) -> None:
        if folder := spec.get("checkpoint_dir"):
            spec["checkpoint_dir"] = f"{execution.home}/volumes{os.path.normpath(folder)}"

    (step,) = as_step(execution)
    return [replace(step, arguments=StepCommand.of(step.arguments).edited(move))]


@contextlib.contextmanager
def as_pods(execution: Execution) -> Iterator[Running]:
    """They run this release's runtime, whose relay need then speak to no other."""
    with tempfile.TemporaryDirectory(prefix="trainpool-", ignore_cleanup_errors=True) as tmp:
        job = _Job(execution, without_volumes(execution)[0], Path(tmp))
        with contextlib.closing(job), on_this_machine(execution, job.pods, job.folders) as pods:
            job.running = pods
            yield job


class _Job:
    running: Running

    def __init__(self, execution: Execution, step: Command, tmp: Path) -> None:
        self._execution, self._step, self._tmp = execution, step, tmp
        parts = StepCommand.of(step.arguments)
        spec = TaskSpec.decode(parts.spec)
        self._given = parse_executor_input(parts.executor_input, spec)
        self._spec = spec.sized(self._given)
        self._disks = [execution.record / f"replica-{n}" for n in range(len(self._spec.nprocs))]
        self._outputs = os.path.dirname(self._given["outputs"]["outputFile"])
        uris = (each["uri"] for each in artifacts_in(self._given.get("inputs", {})))
        found = {uri: self._source(uri) for uri in uris}
        self._inputs = {uri: path for uri, path in found.items() if path}
        self._id = os.urandom(8).hex()
        self._work = {f"work/{n}": self._work_for(n) for n in range(len(self._disks))}
        self._relay = Relay(self._work, [*self._inputs.values()], [self._outputs], loopback=True)
        self._relay.let_start(math.inf)

    def pods(self, _execution: Execution, address: str) -> list[Command]:
        host, _, port = address.rpartition(":")
        shared = {
            **self._step.env,
            **self._spec.env,
            "PET_NNODES": str(len(self._disks)),
            "PET_MASTER_ADDR": host,
            "PET_MASTER_PORT": port,
            variables.RELAY: f"{network.LOOPBACK}:{self._relay.port}",
            variables.TOKEN: self._relay.token,
            variables.ORPHAN_CODE: "1",
        }
        start, commands = processes.module_command("entrypoints.training_pod"), []
        for index, disk in enumerate(self._disks):
            for folder in (disk / "files/outputs", disk / "home", disk / "work"):
                folder.mkdir(parents=True)
            (self._tmp / str(index)).mkdir()
            own = {
                "PET_NODE_RANK": str(index),
                "HOME": str(disk / "home"),
                "TMPDIR": "/tmp" if mounts.are_allowed() else str(self._tmp / str(index)),
                variables.DIGEST: hashlib.sha256(self._work[f"work/{index}"]).hexdigest(),
            }
            commands.append(Command(start, shared | own, str(disk / "work")))
        return commands

    def folders(self, index: int) -> dict[str, Path]:
        """A pod's own, and what of /tmp it needs in order to run."""
        disk, env = self._disks[index], self._step.env
        searched = [at for name in ("PATH", "PYTHONPATH") for at in env.get(name, "").split(":")]
        needed = [sys.prefix, sys.executable, __file__, str(disk), *sys.path, *searched]
        parts = (Path(at).parts for path in needed for at in (path, os.path.realpath(path)))
        kept = (Path(*each[:3]) for each in parts if each[:2] == ("/", "tmp") and each[2:])
        return {
            **mounts.stand_ins(disk),
            "/tmp": self._tmp / str(index),
            **{str(path): path for path in kept if path.exists()},
            self._place(index): disk / "files",
        }

    def stop(self, number: int) -> None:
        self.running.stop(number)

    def run(self) -> Verdict:
        processes.in_thread(self._dismiss_when_done)
        verdict, reports = self.running.run(), self._relay.reports
        if len(reports.delivered) == len(self._disks):
            self._relay.publish(self._warn)
            self._name_real_places()
            return verdict
        # A cluster would lose these, but they may show what went wrong.
        parts = [str(disk / "files/outputs") for disk in self._disks]
        merge(parts, self._outputs, self._warn)
        if verdict.code:
            return verdict
        why = reports.problem or "the outputs of a replica did not arrive"
        failed = Verdict(1, f"{self._spec.task} failed: {why}. No outputs were published.")
        return reports.verdict or failed

    def close(self) -> None:
        self._relay.close()
        self._relay.discard()
        for disk in self._disks:
            shutil.rmtree(disk / "files", ignore_errors=True)
        for folder in [*(at for disk in self._disks for at in disk.glob("*")), *self._disks]:
            with contextlib.suppress(OSError):
                folder.rmdir()
        with contextlib.suppress(OSError):
            (self._execution.record / ".pod").rmdir()

    def _dismiss_when_done(self) -> None:
        relay = self._relay
        while not relay.over and len(relay.reports.delivered) < len(self._disks):
            relay.changed.wait()
            relay.changed.clear()
        relay.over = True

    def _warn(self, text: str) -> None:
        self._execution.emit(2, events.warning(text))

    def _source(self, uri: str) -> str | None:
        """None for what is absent, or in the workspace, which all pods mount."""
        path = local_path(uri)
        if path != uri:
            path = f"{self._execution.home}{path}"
        is_shared = is_under(path, [str(self._execution.record.parent / "workspace")])
        return path if os.path.exists(path) and not is_shared else None

    def _place(self, index: int) -> str:
        """Of a pod's inputs and outputs: as on a cluster one path for all, if mounts allow that."""
        if mounts.are_allowed():
            return os.path.realpath(self._execution.record / ".pod")
        return str(self._disks[index] / "files")

    def _input_places(self, index: int) -> dict[str, str]:
        return {
            uri: f"{self._place(index)}/inputs/{number}/{Path(path).name}"
            for number, (uri, path) in enumerate(self._inputs.items())
        }

    def _work_for(self, index: int) -> bytes:
        places, outputs = self._input_places(index), f"{self._place(index)}/outputs"
        given = json.loads(_moved(self._given, {self._outputs: outputs}))
        for artifact in artifacts_in(given.get("inputs", {})):
            artifact["uri"] = places.get(artifact["uri"], artifact["uri"])
        endpoints.drop_endpoints(spec := unpack(self._spec.encode()))
        work = {"spec": pack(spec), "input": given, "inputs": [*places.values()], "id": self._id}
        return json.dumps({**work, "certificates": {}}).encode()

    def _name_real_places(self) -> None:
        path = Path(self._given["outputs"]["outputFile"])
        places = {place: uri for uri, place in self._input_places(0).items()}
        places[f"{self._place(0)}/outputs"] = self._outputs
        with contextlib.suppress(FileNotFoundError, ValueError):
            path.write_text(_moved(json.loads(path.read_bytes()), places))


def _moved(value: object, places: dict[str, str]) -> str:
    """As JSON."""
    text = json.dumps(value)
    for old, new in places.items():
        text = text.replace(json_escape(old), json_escape(new))
    return text
