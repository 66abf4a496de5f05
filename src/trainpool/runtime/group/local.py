"""Run all the replicas of a job on this machine."""

from __future__ import annotations

import itertools
import os
import signal
import subprocess
from collections.abc import Callable, Sequence

from .. import variables
from ..specs.task import Policy
from ..specs.topology import assignments
from ..specs.verdict import Verdict
from ..system import network, processes
from ..system.logs import say, write
from .supervisor import Command, Supervisor


def run_replicas(
    task: str, arguments: Sequence[str], nprocs: Sequence[int], policy: Policy, scratch: str
) -> Verdict:
    """Start `arguments` once for each replica, each told its place."""
    record_dir = os.environ.get(variables.RECORD_DIR, scratch)
    with network.reserve(loopback=True) as holder:
        address = f"{network.LOOPBACK}:{holder.getsockname()[1]}"
        commands = [
            Command(arguments, {**os.environ, **gpus, **place})
            for gpus, place in zip(share_gpus(nprocs, say), assignments(len(nprocs), address))
        ]
        supervisor = Supervisor(task, commands, record_dir, write, policy.max_restarts)
        processes.on_stop_signal(supervisor.stop)
        # The replicas notice in turn, and end their ranks.
        processes.on_parent_death(lambda: supervisor.stop(signal.SIGKILL))
        return processes.heeding_signals(supervisor.run)


def share_gpus(nprocs: Sequence[int], tell: Callable[[str], None]) -> list[dict[str, str]]:
    """Variables for each replica. NCCL refuses two ranks on one GPU of one host."""
    gpus = visible_gpus()
    if not gpus:
        return [{} for _ in nprocs]
    if len(gpus) < max(nprocs):
        tell(
            f"a replica's {max(nprocs)} ranks need a GPU each and this machine has {len(gpus)}: "
            "using the CPU. To share GPUs, run more replicas with fewer ranks each."
        )
        return [{"CUDA_VISIBLE_DEVICES": ""} for _ in nprocs]
    each, devices = max(len(gpus) // sum(nprocs), 1), itertools.cycle(gpus)
    shares = [
        {"CUDA_VISIBLE_DEVICES": ",".join(next(devices) for _ in range(nproc * each))}
        for nproc in nprocs
    ]
    if len(gpus) < sum(nprocs):
        noun = "GPUs" if len(gpus) > 1 else "GPU"
        tell(
            f"{sum(nprocs)} ranks share {len(gpus)} {noun} over NCCL, which "
            'shows behaviour and not speed. For the CPU, export CUDA_VISIBLE_DEVICES="".'
        )
        for index, share in enumerate(shares):
            # Each replica passes for a host, and reaches the others through sockets.
            share.update(
                NCCL_HOSTID=f"replica-{index}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
            )
            share[variables.RANKS_PER_GPU] = str(-(-sum(nprocs) // len(gpus)))
    return shares


def visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return [gpu for gpu in listed.replace(" ", "").split(",") if gpu not in ("", "-1")]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []
