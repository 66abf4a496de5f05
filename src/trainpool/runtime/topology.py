"""Learn "I am machine i of n, and the primary is at this address" from the platform."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass

from . import network, variables
from .errors import Problem
from .spec import Spec


@dataclass(frozen=True)
class Seat:
    """One machine's place in the group."""

    index: int = 0
    replicas: int = 1
    host: str = network.LOOPBACK
    port: int = 0

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def loopback(self) -> bool:
        return network.is_loopback(self.host)


def seat_at(index: int, replicas: int, address: str) -> Seat:
    host, _, port = address.rpartition(":")
    return Seat(index, replicas, host.strip("[]"), int(port))


def find_seat(spec: Spec) -> Seat:
    """Read only the source that the compiler named, so that stray variables change nothing."""
    replicas = len(spec.nprocs)
    if replicas == 1:
        return Seat()
    if spec.placement == "local":
        index, address = os.environ[variables.REPLICA].split()
        return seat_at(int(index), replicas, address)
    seat = _from_cluster_spec()
    if seat.replicas != replicas:
        raise Problem(
            f"CLUSTER_SPEC lists {seat.replicas} machines, but the step was compiled for "
            f"{replicas}. Set `replicas` in the config and compile again."
        )
    return seat


def _from_cluster_spec() -> Seat:
    try:
        described = json.loads(os.environ["CLUSTER_SPEC"])
        cluster, task = described["cluster"], described["task"]
        index = {"workerpool0": 0, "workerpool1": 1}[task["type"]] + int(task["index"])
        return seat_at(index, 1 + len(cluster.get("workerpool1", [])), cluster["workerpool0"][0])
    except (LookupError, TypeError, ValueError) as error:
        raise Problem(
            f"CLUSTER_SPEC does not describe a primary and a worker pool ({error!r}). This command "
            "belongs in a Vertex CustomJob; `trainpool run FILE` rehearses it on one machine."
        ) from None
