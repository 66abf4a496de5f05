"""On one machine nothing listens beyond loopback, although the machine has another interface."""

import ipaddress
import sys
from pathlib import Path

import pytest

import trainpool
from tests.rigs.marks import repeats
from tests.rigs.processes import BIN, Started

pytestmark = pytest.mark.slow
SCRIPT = """
import os, sys, time
import torch.distributed as dist

dist.init_process_group("gloo")
own = dist.TCPStore("localhost", 0, 1, True)
dist.TCPStore("localhost", own.port).set("key", os.environ["NCCL_SOCKET_IFNAME"])
dist.barrier()
print("NCCL is on", own.get("key").decode())
while not os.path.exists(sys.argv[1]):
    time.sleep(0.02)
dist.destroy_process_group()
"""
PIPELINE = """\
from kfp import dsl

@dsl.container_component
def train():
    return dsl.ContainerSpec(image="python:3.11", command={command!r})
"""


def listeners(host, command, ranks):
    # Gloo and NCCL take the address of the machine's name, or of its first real interface.
    host.hosts_file.write_text(f"127.0.0.1 localhost\n{host.address} unresolvable-1\n")
    running = Started(host.wrap([BIN / "trainpool", *command])).says("NCCL is on lo", ranks)
    rows = host.run("ss", "--listening", "--tcp", "--udp", "--numeric", "--no-header")
    Path("finish").touch()
    running.ends_with(0)
    return [row.split()[4].rpartition(":")[0].strip("[]") for row in rows.splitlines()]


def assert_on_loopback(addresses):
    assert len(addresses) >= 3 and "*" not in addresses
    assert all(ipaddress.ip_address(each).is_loopback for each in addresses), addresses


@pytest.mark.parametrize(
    ("launcher", "replicas", "nproc"),
    [("direct", 1, 1), *repeats(("direct", 2, 1), ("torchrun", 1, 2), ("torchrun", 2, 1))],
)
def test_launch(network, launcher, replicas, nproc):
    Path("train.py").write_text(SCRIPT)
    command = ["launch", "--launcher", launcher, "--replicas", replicas, "--nproc-per-node", nproc]
    command += ["train.py", "finish"]
    assert_on_loopback(listeners(network.add_host(), command, replicas * nproc))


@pytest.mark.parametrize(
    ("target", "launcher"),
    [("kubeflow", "torchrun"), *repeats(*((t, "direct") for t in ("local", "vertex", "kubeflow")))],
)
def test_a_run_or_a_rehearsal(network, target, launcher):
    command = [sys.executable, "-c", SCRIPT, str(Path("finish").absolute())]
    Path("p.py").write_text(PIPELINE.format(command=command))
    block = {"enabled_for_node_names": ["train"], "replicas": 2, "launcher": launcher}
    trainpool.compile("p.py:train", {"target": target, "distributed_training": block}, "p.yaml")
    assert_on_loopback(listeners(network.add_host(), ["run", "p.yaml"], 2))
