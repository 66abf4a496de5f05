"""A training pod: fetch the inputs, take part in the group, and hand the outputs back."""

from __future__ import annotations

import contextlib
import hashlib
import http.client
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from .. import variables
from ..errors import Problem
from ..group.replica import Replica
from ..kubernetes import trainer_status
from ..ranks import metrics_log
from ..specs.task import TaskSpec
from ..specs.topology import find_topology
from ..specs.verdict import Verdict
from ..specs.workload import Environment, ReplicaSpec
from ..step import artifacts
from ..system import processes, transfer
from .ending import run_and_exit

_BROKEN = (OSError, http.client.HTTPException)


class _Dismissed(Problem):
    """The launcher step has its verdict, and whatever this pod might add would be an echo."""


class _PodStep(artifacts.TransferredStep):
    def __init__(self, spec: TaskSpec, request: Any, admission: int, scratch: str) -> None:
        super().__init__(spec, request["input"], scratch)
        self._topology, self._inputs = find_topology(spec), request["inputs"]
        self._admission, self._orphaned, self._dismissed = admission, False, False
        self._outputs = transfer.Changes(artifacts.output_folders(self.executor_input))
        self._id: str | None = request.get("id")
        self._abandon: Callable[[], None] = lambda: os._exit(1)

    @property
    def job_id(self) -> str:
        """In a rehearsal, the replicas' paths may differ."""
        return self._id or super().job_id

    def prepare(self) -> Environment:
        try:
            with self._ask("inputs") as reply:
                transfer.receive(reply, self._inputs)
        except (Problem, *_BROKEN) as error:
            why = getattr(error, "strerror", None) or error
            raise Problem(f"its inputs did not arrive: {why}") from None
        self._outputs = transfer.Changes(artifacts.output_folders(self.executor_input))
        return super().prepare()

    def run(self) -> Verdict:
        spec, topology, scratch = self._spec, self._topology, self._scratch
        job = spec.task, self.job_id, topology, spec.nprocs[topology.index], spec.policy
        try:
            with trainer_status.reporting(
                lambda: {} if topology.index else metrics_log.latest(scratch)
            ):
                verdict = Replica(ReplicaSpec(*job, self, scratch)).run(self._follow)
            verdict = self.explained(verdict)
            _exit_on_stop_signal()
            self._abandon = lambda: os._exit(1)
            if verdict.code == 0:
                files = transfer.Transfer(self._outputs.since())
                self._ask("outputs", files.length, files.send).close()
                # A pod that had ended would be missing from the group after a preemption.
                with contextlib.suppress(Problem, *_BROKEN):
                    while True:
                        self._ask("end").close()
                return verdict
        except (Problem, *_BROKEN) as error:
            verdict = Verdict(1, f"{spec.task} failed on replica {topology.index}: {error}")
            verdict = self.explained(verdict)
        if verdict.code and not verdict.rejoin and not self._orphaned:
            body = json.dumps(asdict(verdict)).encode()
            with contextlib.suppress(Problem, *_BROKEN):
                with contextlib.suppress(_Dismissed):
                    self._ask("verdict", len(body), lambda write: write(body)).close()
                # The launcher step shows it, once for all pods.
                return replace(verdict, report="")
        if self._dismissed:
            verdict = replace(verdict, report="")
        orphan_code = int(os.environ[variables.ORPHAN_CODE])
        return replace(verdict, code=orphan_code) if self._orphaned else verdict

    def _follow(self, on_orphaned: Callable[[], None]) -> None:
        def watch() -> None:
            silence_s, heard = variables.peer_timeout_s(), time.monotonic()
            while time.monotonic() - heard < silence_s:
                time.sleep(1)
                try:
                    self._ask("alive", timeout_s=5).close()
                    heard = time.monotonic()
                except Problem as problem:
                    self._dismissed = isinstance(problem, _Dismissed)
                    break
                except _BROKEN:
                    continue
            self._orphaned = True
            on_orphaned()

        processes.in_thread(watch)
        self._abandon = on_orphaned
        processes.on_parent_death(lambda: self._abandon())

    def _ask(self, route: str, *body: Any, **options: Any) -> Any:
        return _ask(f"{route}/{self._topology.index}/{self._admission}", *body, **options)


def _exit_on_stop_signal() -> None:
    """A container's first process ignores a signal for which it has no handler."""
    processes.on_stop_signal(lambda number: os._exit(128 + number))


def _ask(route: str, length: int = 0, send: Any = None, timeout_s: float = 120) -> Any:
    # http.client, which no proxy variable steers.
    connection = http.client.HTTPConnection(os.environ[variables.RELAY], timeout=timeout_s)
    headers = {"Authorization": f"Bearer {os.environ[variables.TOKEN]}"}
    headers["Content-Length"] = str(length)
    connection.request("POST", f"/{route}", None, headers)
    if send:
        send(connection.send)
    reply = connection.getresponse()
    if reply.status != 200:
        kind = _Dismissed if reply.status == 410 else Problem
        raise kind(f"the launcher step answered {reply.status} {reply.reason}")
    return reply


def main(unpacked_in: str | None = None) -> None:
    _exit_on_stop_signal()
    try:
        work = _ask(f"work/{os.environ.get('PET_NODE_RANK', 0)}").read()
        while not (admission := _ask("admission").read()):
            pass
    except (Problem, *_BROKEN) as error:
        if not isinstance(error, _Dismissed):
            print(f"[trainpool] the launcher step is gone: {error}")
        sys.exit(int(os.environ[variables.ORPHAN_CODE]))
    if hashlib.sha256(work).hexdigest() != os.environ[variables.DIGEST]:
        sys.exit(f"[trainpool] {os.environ[variables.RELAY]} is not its launcher step")
    request = json.loads(work)
    number, ran_s, spent = json.loads(admission)
    spec = TaskSpec.decode(request["spec"]).with_policy(spent=spent)
    if ran_s and (limit_s := spec.policy.timeout_s):
        spec = spec.with_policy(timeout_s=max(limit_s - ran_s, 1))
    unpacked_in = unpacked_in or tempfile.mkdtemp(prefix="trainpool-")
    for name, text in request["certificates"].items():
        os.environ[name] = os.path.join(unpacked_in, f"{name}.pem")
        with open(os.environ[name], "w", encoding="latin-1") as file:
            file.write(text)
    run_and_exit(spec.task, lambda at: _PodStep(spec, request, number, at).run(), unpacked_in)
