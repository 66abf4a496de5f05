"""Learn "I am replica i of n, and the primary is at this address" from the platform."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass

from .. import variables
from ..errors import Problem
from ..system import network
from .task import TaskSpec


@dataclass(frozen=True)
class Topology:
    """One replica's place in the group."""

    index: int = 0
    replicas: int = 1
    host: str = network.LOOPBACK
    port: int = 0
    # Tells this start of the job from any other, also from one of the same command.
    job: str = ""

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def loopback(self) -> bool:
        return network.is_loopback(self.host)


def topology_at(index: int, replicas: int, address: str, job: str) -> Topology:
    host, _, port = address.rpartition(":")
    return Topology(index, replicas, host.strip("[]"), int(port), job)


def assignments(replicas: int, address: str) -> list[dict[str, str]]:
    """The variables that tell each replica of a new job its place."""
    job = os.urandom(8).hex()
    return [{variables.REPLICA: f"{index} {address} {job}"} for index in range(replicas)]


def find_topology(spec: TaskSpec) -> Topology:
    """Read only the source that the compiler named, so that stray variables change nothing.

    Only on Vertex is a spec not sized by now: there, the platform tells the size.
    """
    replicas = len(spec.nprocs)
    if spec.workers:
        return _from_cluster_spec()
    if replicas == 1:
        return Topology()
    if spec.target in ("local", "ssh"):
        return assigned_topology(replicas)
    topology = _from_cluster_spec() if spec.target == "vertex" else _from_torchrun_variables()
    if topology.replicas != replicas:
        raise Problem(
            f"the platform started {topology.replicas} replicas, but the step was compiled for "
            f"{replicas}. Set `replicas` in the config and compile again."
        )
    return topology


def assigned_topology(replicas: int) -> Topology:
    if variables.REPLICA not in os.environ:
        raise Problem("it was compiled for ssh hosts. Start it with `trainpool run`.")
    index, address, job = os.environ[variables.REPLICA].split()
    return topology_at(int(index), replicas, address, job)


def _from_torchrun_variables() -> Topology:
    names = ("NODE_RANK", "NNODES", "MASTER_ADDR", "MASTER_PORT")
    # The launcher step makes a token for each job. Whoever holds the port must not learn it.
    job = hashlib.sha256(os.environ.get(variables.TOKEN, "").encode()).hexdigest()[:16]
    try:
        index, replicas, host, port = (os.environ[f"PET_{name}"] for name in names)
        return Topology(int(index), int(replicas), host, int(port), job)
    except (KeyError, ValueError) as error:
        raise Problem(
            f"its pod lacks torchrun's variables ({error!r}). Set `kubeflow.runtime` to one with "
            "a torch policy, such as torch-distributed."
        ) from None


def _from_cluster_spec() -> Topology:
    try:
        described = json.loads(os.environ["CLUSTER_SPEC"])
        cluster, task = described["cluster"], described["task"]
        if task["type"] == "chief":
            return Topology()
        index = {"workerpool0": 0, "workerpool1": 1}[task["type"]] + int(task["index"])
        replicas, job = 1 + len(cluster.get("workerpool1", [])), os.getenv("CLOUD_ML_JOB_ID", "")
        return topology_at(index, replicas, cluster["workerpool0"][0], job)
    except (LookupError, TypeError, ValueError) as error:
        raise Problem(
            f"CLUSTER_SPEC does not describe a primary and a worker pool ({error!r}). This command "
            "belongs in a Vertex CustomJob; `trainpool run FILE` rehearses it on one replica."
        ) from None
