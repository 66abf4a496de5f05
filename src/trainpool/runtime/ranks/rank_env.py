"""The variables that ranks get beyond those that the launcher sets."""

from __future__ import annotations

import glob
import json
import sys
import time
from collections.abc import Mapping

from .. import variables
from ..specs.workload import Environment, ReplicaSpec
from ..system import network, site_hook
from ..system.channel import Message
from . import frameworks, loopback, probe

# Left over from a platform or an outer launcher, these would steer torch's agent or the ranks.
_STRAY_PREFIXES = ("PET_", "TORCHELASTIC_", "TORCH_ELASTIC_", variables.PRIVATE)
_GPUS = ("nvidia*", "nvhost*", "dxg", "kfd", "dri/render*")
_OTHER_DEVICES = (
    "accel*",
    "vfio/[0-9]*",
    "neuron*",
    "hl[0-9]*",
    "davinci*",
    "cambricon*",
    "mtgpu*",
)
_STRAY = ("NODE_RANK", variables.CHECKPOINT_DIR)
# The defaults that a rank was given, which a launch inside that rank must not take for the user's.
_GIVEN = variables.PRIVATE + "GIVEN"
# Of gloo, NCCL, and TensorPipe, which torch's RPC uses.
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")


def for_replica(spec: ReplicaSpec, inherited: Mapping[str, str]) -> dict[str, str]:
    outer = json.loads(inherited.get(_GIVEN, "{}"))
    env = {
        name: value
        for name, value in inherited.items()
        if not name.startswith(_STRAY_PREFIXES) and name not in _STRAY and outer.get(name) != value
    }
    env.setdefault("PYTHONUNBUFFERED", "1")
    env.setdefault("PYTHONFAULTHANDLER", "1")
    env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    # As under torchrun: ranks that share a replica would otherwise each take every core.
    if spec.nproc > 1 or (spec.topology.replicas > 1 and spec.topology.loopback):
        env.setdefault("OMP_NUM_THREADS", "1")
    # JAX would otherwise take three quarters of the GPU's memory for the first of them.
    if variables.RANKS_PER_GPU in env:
        env.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Without this, Accelerate and Hugging Face's Trainer form no group on CPUs.
    if spec.nproc * spec.topology.replicas > 1 and not _may_have_accelerator(env):
        env.setdefault("ACCELERATE_USE_CPU", "true")
    return env


def _may_have_accelerator(env: Mapping[str, str]) -> bool:
    """In doubt it may: to leave one idle is worse than a warning."""
    are_gpus_hidden = env.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    devices = _OTHER_DEVICES if are_gpus_hidden else _OTHER_DEVICES + _GPUS
    return sys.platform != "linux" or any(glob.glob(f"/dev/{name}") for name in devices)


def for_attempt(
    spec: ReplicaSpec, start: Message, environment: Environment
) -> list[dict[str, str]]:
    """One mapping for each rank of this replica."""
    index, inherited = spec.topology.index, environment.variables
    is_here = all(map(network.is_loopback, start["hosts"]))
    gpus = inherited.get("CUDA_VISIBLE_DEVICES")
    sites = [site_hook.install(f"{spec.scratch}/frameworks", frameworks, is_here, gpus)]
    if is_here:
        sites.append(site_hook.install(f"{spec.scratch}/loopback", loopback))
    import_path = [*sites, *environment.import_path, inherited.get("PYTHONPATH")]
    env = {
        "TORCHELASTIC_RESTART_COUNT": str(start["attempt"]),
        "TORCHELASTIC_MAX_RESTARTS": str(spec.policy.max_restarts),
        "PYTHONPATH": site_hook.search_path(*import_path),
    }
    # Gloo advertises whatever this replica's name resolves to, which peers may not reach.
    interface = network.interface_of(start["hosts"][index])
    for name in _INTERFACES if is_here else _INTERFACES[:1]:
        if interface and name not in inherited:
            env[name] = interface
    if sum(start["nprocs"]) > 1 or spec.logs_usage:
        env[probe.WORLD_SIZE] = str(sum(start["nprocs"]))
        if inherited.get("TORCH_FR_BUFFER_SIZE") != "0":
            # A small difference is more likely the message's delay.
            skew_s = start["time"] - time.time()
            env[probe.SKEW] = str(skew_s if abs(skew_s) > 0.1 and not is_here else 0)
    if sum(start["nprocs"]) > 1:
        # The probe reads torch's flight recorder, which older versions leave off.
        if not inherited.keys() & {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}:
            env["TORCH_FR_BUFFER_SIZE"] = "2000"
        # NCCL then tells when a collective starts. With one work queue, it would stop overlapping.
        if not inherited.keys() & {"TORCH_NCCL_ENABLE_TIMING", "CUDA_DEVICE_MAX_CONNECTIONS"}:
            env["TORCH_NCCL_ENABLE_TIMING"] = "1"
    if start["checkpoints"]:
        env[variables.CHECKPOINT_DIR] = start["checkpoints"]["folder"]
    workers = [
        _address(host, port)
        for host, ports, nproc in zip(start["hosts"], start["ports"], start["nprocs"])
        for port in ports[:nproc]
    ]
    first = sum(start["nprocs"][:index])
    ranks = range(first, first + spec.nproc)
    return [{**env, **_for_frameworks(start, workers, rank, inherited)} for rank in ranks]


def _for_frameworks(
    start: Message, workers: list[str], rank: int, inherited: Mapping[str, str]
) -> dict[str, str]:
    """TensorFlow's variable, and those that Kubeflow Trainer sets for JAX and XGBoost."""
    primary, (jax_port, tracker_port) = start["hosts"][0], start["ports"][0][-2:]
    defaults = {
        "JAX_COORDINATOR_ADDRESS": _address(primary, jax_port),
        "JAX_NUM_PROCESSES": len(workers),
        "JAX_PROCESS_ID": rank,
        "DMLC_TRACKER_URI": primary,
        "DMLC_TRACKER_PORT": tracker_port,
        "DMLC_NUM_WORKER": len(workers),
        "DMLC_TASK_ID": rank,
    }
    given = {name: str(value) for name, value in defaults.items() if not inherited.get(name)}
    # Vertex's own TF_CONFIG counts replicas, and is absent with one.
    tensorflow = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank}}
    return {**given, _GIVEN: json.dumps(given), "TF_CONFIG": json.dumps(tensorflow)}


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
