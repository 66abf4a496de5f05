"""JAX and XGBoost on several ranks, with the manual's own scripts."""

import json
import os
import socket
import sys
import sysconfig
import textwrap
from pathlib import Path

import numpy
import pytest
from kfp import dsl

import trainpool
from tests.rigs import recipes, vertex_backend
from tests.rigs.marks import repeats
from tests.rigs.processes import BIN, Started, wait_for
from tests.rigs.ssh import Cluster
from trainpool.components import script_component
from trainpool.runtime.ranks import frameworks
from trainpool.runtime.system import network as ports

SHOW = 'env -0 > "env-$RANK-$TORCHELASTIC_RESTART_COUNT"'
# XGBoost imports these if it can, which would be most of each test's time.
QUICKLY = "import os, sys, time\nsys.modules.update(sklearn=None, pandas=None)\n"
IS_RIGHT = {"jax": recipes.has_jax_slope, "xgboost": recipes.has_xgboost_trees}


def script(framework, **before):
    """The recipe, with `before`'s lines in front of the first line that starts as named."""
    text = recipes.file(f"train_{framework}.py")
    for start, lines in before.items():
        assert f"\n{start}" in text
        text = text.replace(f"\n{start}", f"\n{lines}\n{start}", 1)
    Path("train.py").write_text(QUICKLY + text)
    Path("model").mkdir()
    return ["train.py", "model"]


def launch(*arguments, on=None, env=None):
    command = [BIN / "trainpool", "launch", "--launcher", "direct", *arguments]
    return Started(on.wrap(command) if on else command, env)


def shown(rank, attempt=0):
    pairs = Path(f"env-{rank}-{attempt}").read_text().split("\0")[:-1]
    return dict(pair.split("=", 1) for pair in pairs)


def test_the_variables_count_ranks_and_each_attempt_has_ports_that_can_be_bound(launcher):
    bind = "import os, socket; socket.socket().bind(('', int(os.environ['DMLC_TRACKER_PORT'])))"
    once = f'{SHOW}; [ $RANK != 0 ] || python -Sc "{bind}" && [ $TORCHELASTIC_RESTART_COUNT = 1 ]'
    shape = ["--replicas", 2, "--nproc-per-node", 2, "--max-restarts", 1, "--launcher", launcher]
    launch(*shape, "--no-python", "sh", "-c", once).ends_with(0)
    seen = [shown(rank, 1) for rank in range(4)]
    for rank, env in enumerate(seen):
        assert env["JAX_PROCESS_ID"] == env["DMLC_TASK_ID"] == str(rank)
        assert env["JAX_NUM_PROCESSES"] == env["DMLC_NUM_WORKER"] == "4"
    ((coordinator, host, port),) = {
        (env["JAX_COORDINATOR_ADDRESS"], env["DMLC_TRACKER_URI"], env["DMLC_TRACKER_PORT"])
        for env in seen
    }
    workers = json.loads(seen[0]["TF_CONFIG"])["cluster"]["worker"]
    addresses = {coordinator, f"{host}:{port}", f"{host}:{seen[0]['MASTER_PORT']}", *workers}
    assert len(addresses) == 7 and all(each.startswith("127.0.0.1:") for each in addresses)


def test_the_users_values_win_and_an_outer_launchs_do_not():
    inner = [BIN / "trainpool", "launch", "--launcher", "direct", "--nproc-per-node", 2]
    own = ["--env", "DMLC_TRACKER_PORT=9091", "--no-python"]
    exported = {"JAX_COORDINATOR_ADDRESS": "localhost:1234", "TRAINPOOL_RANKS_PER_GPU": "2"}
    launch(*own, *inner, "--no-python", "sh", "-c", SHOW, env=exported).ends_with(0)
    env = shown(1)
    assert (env["DMLC_TRACKER_PORT"], env["JAX_COORDINATOR_ADDRESS"]) == ("9091", "localhost:1234")
    assert (env["JAX_PROCESS_ID"], env["DMLC_NUM_WORKER"]) == ("1", "2")
    assert env["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_a_port_that_is_in_use_or_set_aside_is_not_chosen(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server, ports.set_aside() as first:
        taken = [server.getsockname()[1], first.getsockname()[1]]
        monkeypatch.setattr(ports, "_QUIET_PORTS", taken)
        with pytest.raises(OSError, match="no port"):
            ports.set_aside()
    with ports.set_aside() as again:
        assert again.getsockname()[1] in taken


@pytest.mark.parametrize(
    ("replicas_gpus", "ranks_gpus", "size", "own"),
    [
        ("a,b,c,d,e", "a,b,c,d,e", 2, ([2, 3], ["c", "d"])),
        ("3,0", "3,0", 2, ([1], ["0"])),
        ("0,1,2,3", "2,3", 2, ([], [])),
        ("0,1", "0,1", 1, ([], [])),
    ],
)
def test_a_replicas_gpus_are_divided(monkeypatch, replicas_gpus, ranks_gpus, size, own):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ranks_gpus)
    monkeypatch.setenv("LOCAL_RANK", str(size - 1))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(size))
    assert frameworks._Fitter(False, replicas_gpus)._own_gpus() == own


def listening_ports(host):
    rows = host.run("ss", "--listening", "--tcp", "--numeric", "--no-header").splitlines()
    return [int(row.split()[3].rpartition(":")[2]) for row in rows]


def reached_from(other, host):
    def answers(port):
        with socket.socket() as probe:
            return probe.connect_ex((host.address, port)) == 0

    return other.call(lambda: list(filter(answers, listening_ports(host))))


PAUSE = """\
print("paused with", os.environ["CUDA_VISIBLE_DEVICES"], {})
while not os.path.exists("go"):
    time.sleep(0.02)"""
PAUSES = {
    "jax": {"if rank": PAUSE.format("jax.config.read('jax_cuda_visible_devices')")},
    "xgboost": {"    x = ": "    " + PAUSE.format("'only'").replace("\n", "\n    ")},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "gpus"),
    [("jax", ["a,b,c,d 0,1", "a,b,c,d 2,3"]), ("xgboost", ["a,b only", "c,d only"])],
)
def test_on_one_machine_no_other_reaches_it_and_ranks_have_their_own_gpus(network, framework, gpus):
    host, other = network.add_host(), network.add_host()
    host.hosts_file.write_text(f"127.0.0.1 localhost\n{host.address} unresolvable-1\n")
    command = ["--nproc-per-node", 2, *script(framework, **PAUSES[framework])]
    running = launch(*command, on=host, env={"CUDA_VISIBLE_DEVICES": "a,b,c,d"})
    running.says("paused with", 2)
    assert len(listening_ports(host)) >= 3 and reached_from(other, host) == []
    Path("go").touch()
    running.ends_with(0)
    assert all(f"[rank {n}] paused with {own}\n" in running.stdout for n, own in enumerate(gpus))
    IS_RIGHT[framework](Path("model"))


@pytest.mark.slow
@pytest.mark.repeat
def test_xgboost_waits_for_a_late_tracker_and_is_closed_while_it_waits_for_a_rank(network):
    host, other = network.add_host(), network.add_host()
    late = "while rank == {} and not os.path.exists('{}'):\n    time.sleep(0.02)"
    command = script("xgboost", **{"if rank": late.format(0, "a"), "with": late.format(0, "b")})
    running = launch("--replicas", 2, *command, on=host).says("for the 3 time")
    Path("a").touch()
    wait_for(lambda: host.run("ss", "-ltn").count("%lo") == 2, lambda: running.output)
    assert reached_from(other, host) == []
    Path("b").touch()
    running.ends_with(0)
    recipes.has_xgboost_trees(Path("model"))


def image_without_torch():
    """A Python that has every installed package but torch and trainpool. Returns its folder."""
    Started([sys.executable, "-m", "venv", "--without-pip", "image"]).ends_with(0)
    (own,) = Path("image").glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "torch" not in path.name and "trainpool" not in path.name:
            (own / path.name).symlink_to(path)
    Started(["image/bin/python3", "-c", "import torch"]).ends_with(1)
    return Path("image/bin").absolute()


FAIL_ONCE = "assert (rank, os.environ['TORCHELASTIC_RESTART_COUNT']) != (2, '0'), 'as asked'"
FAULTS = {"jax": {"slope = 0": FAIL_ONCE}, "xgboost": {"    x = ": f"    {FAIL_ONCE}"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "launcher", "faults"),
    [
        *((framework, "direct", 0) for framework in IS_RIGHT),
        *repeats(*((framework, "torchrun", 1) for framework in IS_RIGHT)),
    ],
)
def test_a_vertex_job_on_hosts_whose_names_lead_nowhere(network, framework, launcher, faults):
    # The primary's address is not the first in order, and one name leads to loopback, as on Debian.
    hosts = [network.add_host(), network.add_host()][::-1]
    hosts[0].hosts_file.write_text("127.0.0.1 localhost\n127.0.1.1 unresolvable-2\n")
    lines = FAULTS[framework] if faults else {}
    if framework == "xgboost":
        lines = {**lines, "    rows": "    assert collective.get_rank() == rank"}
    command = ["python3", *map(os.path.abspath, script(framework, **lines))]

    @dsl.container_component
    def train():
        return dsl.ContainerSpec(image="python:3.11", command=command)

    block = {"enabled_for_node_names": "train", "replicas": 2, "launcher": launcher}
    block |= {"worker_pool": {"nproc_per_node": 1 + faults}, "max_restarts": faults}
    ir = vertex_backend.compile_to_ir(train, block)
    given = vertex_backend.executor_input(ir, "train", Path("outputs").absolute())
    job = vertex_backend.Job(vertex_backend.payload_of(ir, "train", given), hosts[0].address)
    image = image_without_torch() if launcher == "direct" else BIN
    env = {"PATH": f"{image}:{os.environ['PATH']}", "https_proxy": "http://127.0.0.1:9"}
    group = [job.start(n, env, on=host) for n, host in enumerate(hosts)]
    for machine in group:
        machine.ends_with(0)
    assert ("restarting all ranks" in group[0].stderr) == bool(faults)
    IS_RIGHT[framework](Path("model"))


@pytest.mark.parametrize("framework", repeats(*IS_RIGHT))
def test_over_ssh(workplace, framework):
    with Cluster(workplace / "ssh") as made:
        cluster = made.start(2)
        script(framework)
        copy = ["--sync-dir", ".", "--exclude", "ssh/"]
        cluster.launch("--launcher", "direct", *copy, "train.py", ".").ends_with(0)
    IS_RIGHT[framework](Path(".trainpool/runs/0001/results"))


@pytest.mark.parametrize("framework", repeats(*IS_RIGHT))
def test_a_rehearsal_for_kubeflow(framework):
    script(framework)
    train = script_component("train.py", args=["{model}"])
    block = {"enabled_for_node_names": ["train"], "replicas": 2, "launcher": "direct"}
    trainpool.compile(train, {"target": "kubeflow", "distributed_training": block}, "p.yaml")
    done = Started([BIN / "trainpool", "run", "p.yaml", "--json"]).ends_with(0)
    IS_RIGHT[framework](Path(done.json["tasks"]["train"]["outputs"]["model"]["uri"]))


@pytest.mark.parametrize("framework", repeats(*IS_RIGHT))
def test_one_rank_gives_the_same_model(framework):
    launch(*script(framework)).ends_with(0)
    IS_RIGHT[framework](Path("model"))


BOOSTS = "import xgboost\nxgboost.train({}, xgboost.DMatrix([[1]], label=[1]), 1)\n"
DERIVES = "import jax, numpy\nslope = jax.grad(lambda x: x * x)(1.0)\n"
SAVES = "numpy.save('model/slope.npy', slope)\n"
JOINS_TORCH = (
    "import torch.distributed as d\nd.init_process_group('gloo')\nd.destroy_process_group()\n"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "flags", "remedy"),
    [
        (DERIVES + SAVES, [], "Call jax.distributed.initialize()"),
        (BOOSTS, [], "CommunicatorContext"),
        *repeats(
            (DERIVES + SAVES + "time.sleep(3600)", [], "Call jax.distributed.initialize()"),
            (BOOSTS, ["--independent-ranks"], ""),
            (DERIVES + "numpy.save('saliency.npy', slope)", [], ""),
            (DERIVES + BOOSTS + SAVES + JOINS_TORCH, [], ""),
            (JOINS_TORCH + DERIVES + SAVES + BOOSTS, [], ""),
        ),
    ],
    ids=["jax", "xgboost", "early", "on purpose", "no training", "before torch", "after torch"],
)
def test_ranks_that_train_and_join_no_group_fail(code, flags, remedy):
    Path("model").mkdir()
    Path("train.py").write_text(QUICKLY + code)
    said = launch("--replicas", 2, *flags, "train.py").ends_with(1 if remedy else 0).stderr
    assert remedy in said and ("a model of its own" in said) == bool(remedy)


@pytest.mark.slow
@pytest.mark.repeat
def test_ranks_that_train_apart_would_give_another_model():
    for name, folder in (("jax", "a"), ("xgboost", "b")):
        os.mkdir(folder)
        half = recipes.file(f"train_{name}.py").replace(", size)[rank]", ", 2)[0]")
        Path("half.py").write_text(QUICKLY + half)
        launch("half.py", folder).ends_with(0)
    assert numpy.load("a/slope.npy") < 0.5
    for check, folder in zip(IS_RIGHT.values(), "ab", strict=True):
        with pytest.raises(AssertionError):
            check(Path(folder))


@pytest.mark.slow
@pytest.mark.repeat
def test_code_that_joins_no_group_or_one_of_its_own_is_left_alone():
    Path("own.py").write_text(f"""{QUICKLY}
import jax, xgboost
from xgboost import collective
assert jax.process_count() == 1
collective.init()
assert not collective.is_distributed()
collective.finalize()
tracker = xgboost.RabitTracker(n_workers=1, host_ip="127.0.0.1")
tracker.start()
with collective.CommunicatorContext(**tracker.worker_args()):
    assert collective.get_world_size() == 1 and os.environ["CUDA_VISIBLE_DEVICES"] == "a,b"
tracker.wait_for()
""")
    launch("--nproc-per-node", 2, "own.py", env={"CUDA_VISIBLE_DEVICES": "a,b"}).ends_with(0)


@pytest.mark.slow
@pytest.mark.repeat
def test_jax_takes_trainers_variables_as_arguments():
    command = script("jax")
    arguments = """
    num_processes=int(os.environ["JAX_NUM_PROCESSES"]),
    process_id=int(os.environ["JAX_PROCESS_ID"]),
    coordinator_address=os.environ["JAX_COORDINATOR_ADDRESS"],
"""
    text = Path("train.py").read_text()
    Path("train.py").write_text(text.replace("initialize()", f"initialize({arguments})"))
    launch("--replicas", 2, *command).ends_with(0)
    recipes.has_jax_slope(Path("model"))


@pytest.mark.slow
def test_the_rank_that_raises_is_blamed_though_xgboost_fails_the_others_first():
    # Leaving the block closes the rank's sockets, so the others' errors come before its own.
    lines = {"with": "try:", "if rank == 0:\n    tracker.wait": "finally:\n    time.sleep(rank)"}
    command = script("xgboost", **{"    model = ": "    assert rank == 0, 'as asked'"}, **lines)
    head, rest = Path("train.py").read_text().split("try:\n")
    block, tail = rest.split("finally:")
    Path("train.py").write_text(f"{head}try:\n{textwrap.indent(block, '    ')}finally:{tail}")
    report = launch("--replicas", 2, *command).ends_with(1).stderr
    assert "failed on rank 1 (replica 1): AssertionError: as asked" in report
    assert "As a consequence, rank 0" in report
