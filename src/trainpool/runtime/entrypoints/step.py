"""The entry of a compiled step. Its arguments are the encoded spec and the executor input."""

from __future__ import annotations

import os
import sys

from .. import variables
from ..group.replica import Replica
from ..specs.task import SPENT, TaskSpec
from ..specs.topology import find_topology
from ..specs.verdict import Verdict
from ..specs.workload import ReplicaSpec
from ..step.placeholders import local_path
from ..step.workload import Step, parse_executor_input
from ..system import processes
from .ending import run_task


def _run(compiled: TaskSpec, scratch: str) -> Verdict:
    given = parse_executor_input(sys.argv[-1], compiled)
    spec = compiled if compiled.target == "vertex" else compiled.sized(given)
    if spec.target == "local" and variables.REPLICA not in os.environ:
        from ..group.local import run_replicas

        again = [*processes.module_command("entrypoints.step"), *sys.argv[-2:]]
        return run_replicas(spec.task, again, spec.nprocs, spec.policy, scratch)
    kind = Step
    if spec.target == "ssh":
        from ..step.artifacts import TransferredStep

        kind = TransferredStep
    step, topology = kind(spec, given, scratch), find_topology(spec)
    spent = given.get("inputs", {}).get("parameterValues", {}).get(SPENT, 0)
    spec = spec.with_replicas(topology.replicas).with_policy(spent=float(spent))
    outputs = os.path.dirname(local_path(given["outputs"]["outputFile"]))
    job = spec.task, step.job_id, topology, spec.nprocs[topology.index], spec.policy
    own = ReplicaSpec(*job, step, scratch, ledger=os.path.join(outputs, ".trainpool-spent"))
    return step.explained(Replica(own).run())


def main(unpacked_in: str | None = None) -> None:
    run_task(_run, unpacked_in)
