"""A Ctrl-C is never lost, at whatever moment and to whichever thread it comes."""

import ctypes
import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.rigs.marks import repeats
from tests.rigs.processes import overrides, trainpool, wait_for
from tests.rigs.ssh import Cluster

PIPELINE = """\
from kfp import dsl

@dsl.container_component
def train():
    return dsl.ContainerSpec(image="python:3.11", command=["sh", "wait.sh"])
"""
# Holds a process where Python drops exceptions, as it does in the callbacks of each import.
SLOW_START = """\
import os, sys, time

class Dropped:
    def __del__(self):
        open({folder!r} + "/starting", "w").close()
        while not os.path.exists({folder!r} + "/go"):
            time.sleep(0.01)

def hook(event, arguments):
    if event == "import" and arguments[0].endswith({module!r}) and {condition}:
        Dropped()

sys.addaudithook(hook)
"""
LAUNCH = ["launch", "--launcher", "direct", "--no-python"]
SELECTED = overrides(enabled_for_node_names="train", launcher="direct")
COMMANDS = {
    "run": ["run", "p.py:train", *SELECTED],
    "run unselected": ["run", "p.py:train"],
    "launch": [*LAUNCH, "sh", "wait.sh"],
    "launch replicas": [*LAUNCH, "--replicas", "2", "sh", "wait.sh"],
}


@pytest.fixture(autouse=True)
def files():
    Path("p.py").write_text(PIPELINE)
    Path("wait.sh").write_text("echo training; exec sleep 600")


def slow_start(module, condition="'_TRAINPOOL_LIFELINE' in os.environ"):
    Path("site").mkdir()
    text = SLOW_START.format(folder=os.getcwd(), module=module, condition=condition)
    Path("site/sitecustomize.py").write_text(text)
    return {"PYTHONPATH": os.path.abspath("site")}


def interrupt_as_it_starts(running):
    wait_for(Path("starting").exists, lambda: running.output)
    running.signal(signal.SIGINT)
    Path("go").touch()
    assert "KeyboardInterrupt" not in running.ends_with(130, within_s=60).output


def interrupt_another_thread(running):
    others = {thread.id for thread in psutil.Process(running.pid).threads()} - {running.pid}
    assert ctypes.CDLL(None).tgkill(running.pid, min(others), signal.SIGINT) == 0
    running.ends_with(130, within_s=60)


@pytest.mark.parametrize("name", ["launch replicas", *repeats("run")])
def test_while_a_replica_imports(name):
    interrupt_as_it_starts(trainpool(*COMMANDS[name], env=slow_start("group.replica")))


@pytest.mark.parametrize("module", ["launch_flags", *repeats("ssh.hostfile")])
def test_while_launch_imports(module):
    interrupt_as_it_starts(trainpool(*COMMANDS["launch"], env=slow_start(module, "True")))


def test_while_run_imports():
    interrupt_as_it_starts(trainpool(*COMMANDS["run"], env=slow_start("kfp", "True")))


@pytest.mark.parametrize("name", ["run unselected", "launch replicas", *repeats("run", "launch")])
def test_where_the_main_thread_does_not_get_the_signal(name):
    interrupt_another_thread(trainpool(*COMMANDS[name]).says("training"))


@pytest.mark.slow
@pytest.mark.repeat
def test_over_ssh(workplace):
    with Cluster(workplace / "ssh") as cluster:
        hosts = ["--hostfile", "hosts.txt", "--ssh-config", cluster.start(2).config]
        running = cluster.trainpool(*LAUNCH, *hosts, "sh", "-c", Path("wait.sh").read_text())
        interrupt_another_thread(running.says("training", 2))
