"""Every way in which a group can go wrong, with real processes and both launchers."""

import itertools
import json
import os
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from tests.rigs.marks import repeats
from tests.rigs.processes import Started, owned, survivors, wait_for

ON_RANK_3 = "train failed on rank 3 (replica 1): "
UNREADABLE = "ValueError: shard 17 is unreadable"
RAISED = [ON_RANK_3 + UNREADABLE, "in raise_error"]
# Each rank that imports torch takes seconds, so those cases have no more than they need.
TWO_RANKS, THREE_RANKS = {"nproc_per_node": 1}, {"primary_pool": {"nproc_per_node": 1}}
ON_RANK_1, ON_RANK_2 = (f"train failed on rank {rank} (replica 1): " for rank in (1, 2))
QUICK_TO_GIVE_UP = {"TRAINPOOL_PEER_TIMEOUT": "4"}
AGAIN_WITH_TORCHRUN = pytest.mark.parametrize("launcher", ["direct", *repeats("torchrun")])


@dataclass
class Case:
    orders: dict
    # In the last 30 lines of every machine, in this order.
    report: list = field(default_factory=list)
    code: int = 1
    settings: dict = field(default_factory=dict)
    result: str | None = None
    # Done to the two machines once every rank has said `after`.
    act: object = None
    after: str = "round 0"
    # Anywhere in the primary's output.
    earlier: list = field(default_factory=list)


def send(number, *machines):
    return lambda group: [group[machine].signal(number) for machine in machines]


def kill_agent(group):
    (agent,) = psutil.Process(group[1].pid).children()
    agent.kill()


def torch(orders):
    return {"torch": True, **orders}


def stopped(name, replica):
    return [f"train was stopped by {name} on replica {replica}. No outputs were published."]


CASES = {
    "raises": Case(torch({"3": "raise_error", "*": "train"}), RAISED),
    "raises after its echoes": Case(
        torch({"2": "raise_after_echoes", "*": "train"}),
        [ON_RANK_2 + UNREADABLE, "in raise_error", "As a consequence, rank"],
        settings=THREE_RANKS,
    ),
    "raises and cannot exit": Case({"3": "raise_and_linger", "*": "train"}, RAISED),
    "raises after rank 0 has returned": Case({"3": "raise_late"}, RAISED),
    "raises among stubborn peers": Case(
        {"3": "raise_late", "0": "succeed", "*": "stubborn"},
        RAISED,
        act=lambda group: group[1].says("ValueError"),
    ),
    "is killed": Case(
        torch({"1": "get_killed", "*": "train"}),
        [ON_RANK_1 + "killed by SIGKILL"],
        settings=TWO_RANKS,
    ),
    "segfaults": Case(
        {"3": "segfault", "*": "train"}, [ON_RANK_3 + "killed by SIGSEGV", "in segfault"], 139
    ),
    "aborts": Case({"3": "abort", "*": "train"}, [ON_RANK_3 + "killed by SIGABRT"], 134),
    "exits 6": Case({"3": "exit_6", "*": "train"}, [ON_RANK_3 + "exited with code 6"], 6),
    "exits 3": Case({"3": "exit_3"}, [ON_RANK_3 + "exited with code 3", "--frobnicate"]),
    "returns early": Case(
        torch({"2": "succeed", "*": "train"}),
        [ON_RANK_2 + "it returned early"],
        settings=THREE_RANKS,
    ),
    "leaves children behind": Case({"*": "have_children"}, code=0, result="rank 0 round 0"),
    "fails once": Case(
        torch({"1@0": "raise_error", "*@0": "train"}),
        code=0,
        settings={**TWO_RANKS, "max_restarts": 2},
        result="rank 0 round 1",
        earlier=[ON_RANK_1 + UNREADABLE, "in raise_error"],
    ),
    "fails twice": Case(
        {"3@0": "segfault", "0@1": "get_killed"},
        code=0,
        settings={"max_restarts": 2},
        result="rank 0 round 2",
    ),
    "fails every time": Case({"3": "raise_error"}, RAISED, settings={"max_restarts": 1}),
    "collectives are progress, and then it hangs": Case(
        torch({"silent_steps": 130, "0": "wait_as_under_nccl", "1": "train", "2": "hang"}),
        [
            "failed on rank 2: the group hung",
            "in hang: time.sleep(3600)",
            "rank 0:",
            "rank 1:",
            "in all_reduce",
        ],
        settings={**THREE_RANKS, "hang_timeout": 5},
        earlier=["its silent steps are over"],
    ),
    "is frozen": Case(
        {"3": "freeze", "*": "hang"},
        ["failed on rank 3: the group hung", "no Python stack", "ranks 0-2:"],
        settings={"hang_timeout": 3},
    ),
    "hangs once": Case(
        {"3@0": "hang"},
        code=0,
        settings={"hang_timeout": 3, "max_restarts": 1},
        result="rank 0 round 1",
    ),
    "hangs past the group's own timeout": Case(
        torch({"1": "hang", "*": "train", "group_timeout_s": 3}),
        [ON_RANK_1 + "it stopped answering"],
        settings=TWO_RANKS,
    ),
    "output is progress, and a helper's exception is no fault": Case(
        {"2": "handle_a_helpers_exception", "3": "chatter"},
        code=0,
        settings={"hang_timeout": 3},
        result="rank 0 round 0",
    ),
    "runs out of time": Case(
        {"*": "train"}, ["it ran for 3 s (timeout)"], settings={"timeout": 3, "max_restarts": 5}
    ),
    "SIGTERM outlasts the grace period": Case(
        {"*": "stubborn"},
        stopped("SIGTERM", 0),
        143,
        {"grace_period": 1},
        act=send(signal.SIGTERM, 0),
        after="armed",
    ),
    "Ctrl-C": Case(
        {"*": "have_children_and_train", "3": "stubborn"},
        stopped("SIGINT", 1),
        130,
        {"max_restarts": 1},
        act=send(signal.SIGINT, 1),
        after="armed",
    ),
    "SIGTERM with children": Case(
        {"*": "have_children_and_train"},
        stopped("SIGTERM", 1),
        143,
        act=send(signal.SIGTERM, 1),
        after="armed",
    ),
    "the agent is killed": Case(
        {"*": "have_children_and_train"},
        ["train failed on replica 1: its agent killed by SIGKILL"],
        act=kill_agent,
        after="armed",
    ),
}

# One of each ending that torch's agent must hand on.
PASS_THROUGH_THE_AGENT = (
    "segfaults",
    "fails every time",
    "SIGTERM with children",
    "the agent is killed",
)
# The other cases that form a group expect gloo's own ways of failing.
ALSO_WITH_NCCL = ("raises", "is killed", "fails once")


def all_say(group, text, nproc=2):
    for machine in group:
        machine.says(text, times=nproc)


def with_each_launcher():
    for launcher, (name, case) in itertools.product(("direct", "torchrun"), CASES.items()):
        joins = "torch" in case.orders
        if name == "raises":
            # "fails once" has the same fault and the same report, with fewer ranks.
            slow = repeat = True
        elif launcher == "direct":
            # The launchers differ in who holds the store, which that case exercises too.
            slow, repeat = joins, joins and name != "fails once"
        else:
            slow, repeat = True, not joins and name not in PASS_THROUGH_THE_AGENT
        marks = [pytest.mark.slow] * slow + [pytest.mark.repeat] * repeat
        marks += [pytest.mark.gpu] * (name in ALSO_WITH_NCCL)
        yield pytest.param(launcher, case, id=f"{launcher}-{name}", marks=marks)


@pytest.mark.parametrize(("launcher", "case"), list(with_each_launcher()))
def test_one_verdict(case, scenario):
    job = scenario(case.orders, **case.settings)
    group = job.start_all()
    if case.act:
        all_say(group, case.after)
        case.act(group)
        assert not survivors(within_s=10)
    for machine in group:
        tail = machine.ends_with(case.code).last_lines
        for text in case.report:
            assert text in tail
            tail = tail[tail.index(text) :]
    for text in case.earlier:
        assert text in group[0].output
    assert job.result == case.result
    if case.result:
        rounds = [
            sorted(line.split()[3] for line in m.stdout.splitlines() if "] round " in line)
            for m in group
        ]
        nproc = case.settings.get("nproc_per_node", 2)
        assert rounds == [sorted(map(str, nproc * [*range(int(case.result[-1]) + 1)]))] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("launcher", repeats("torchrun"))
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("fill_the_gpu", "out of memory"),
        ("assert_on_the_gpu", "device-side assert"),
        ("hang", "the group hung"),
    ],
)
def test_a_fault_on_a_gpu_is_blamed_on_its_rank(scenario, on_gpu, fault, cause):
    if not on_gpu and fault != "hang":
        pytest.skip("this fault needs a GPU, and `make test-gpu`")
    job = scenario(torch({"3": fault, "*": "train"}), hang_timeout=25)
    for machine in job.start_all():
        assert machine.wait()
        assert cause in machine.stderr.partition("train failed on rank 3")[2]


@AGAIN_WITH_TORCHRUN
def test_out_of_memory_is_named(scenario):
    parent = next((p for p in map(Path, _own_memory_cgroups()) if os.access(p, os.W_OK)), None)
    if parent is None:
        pytest.skip("this test needs a memory cgroup that it may divide")
    cgroup = parent / f"trainpool-test-{os.getpid()}"
    cgroup.mkdir()
    try:
        (cgroup / "memory.limit_in_bytes").write_text(str(700 << 20))
        (cgroup / "memory.swappiness").write_text("0")
        job = scenario({"3": "eat_memory", "*": "train"})
        enter = ["sh", "-c", f'echo $$ > {cgroup}/cgroup.procs; exec "$@"', "sh"]
        primary, worker = job.start(0), job.start(1, before=enter)
        assert "killed by SIGKILL (exit code 137): out of memory" in primary.ends_with(1).last_lines
        assert ON_RANK_3 in worker.ends_with(1).last_lines
    finally:
        for process in survivors():
            process.kill()
        wait_for(lambda: not (cgroup / "cgroup.procs").read_text())
        cgroup.rmdir()


def _own_memory_cgroups():
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return [f"/sys/fs/cgroup/memory{line.split(':')[2]}" for line in lines if ":memory:" in line]


@AGAIN_WITH_TORCHRUN
def test_the_primary_outlives_the_last_write(scenario):
    job = scenario({"3": "write_late"})
    primary, worker = job.start_all()
    wait_for(lambda: all(os.path.exists(f"exiting-{rank}") for rank in range(3)))
    # Longer than the primary lingers for any other reason.
    time.sleep(3)
    assert primary.process.poll() is None and job.result is None
    Path("finish").touch()
    primary.ends_with(0)
    assert os.path.exists("last-write") and job.result == "rank 0 round 0"
    worker.ends_with(0)
    assert sorted(os.listdir(job.folder)) == ["result", "trainpool-checkpoints"]


@pytest.mark.parametrize(
    ("launcher", "machines"),
    [
        ("direct", [1]),
        pytest.param("torchrun", [0, 1], marks=pytest.mark.slow),
        *repeats(("direct", [0, 1]), ("torchrun", [1])),
    ],
    ids=str,
)
def test_sigterm_reaches_every_rank_once_and_is_no_success(scenario, machines):
    job = scenario({"*": "save_on_sigterm"})
    group = job.start_all()
    all_say(group, "armed")
    send(signal.SIGTERM, *machines)(group)
    for machine in group:
        assert "Traceback" not in machine.ends_with(143).output
    assert [Path(f"saved-{rank}").read_text() for rank in range(4)] == ["1"] * 4
    assert job.result is None


@pytest.mark.parametrize("victim", [0, 1], ids=["primary", "worker"])
def test_a_killed_runtime_leaves_nothing_and_spares_others(scenario, victim):
    bystander = Started(["python3", "-c", "import time; time.sleep(600)"])
    job = scenario({"*": "have_children_and_train"})
    group = job.start_all()
    all_say(group, "armed")
    group[victim].signal(signal.SIGKILL)
    wait_for(lambda: [p.pid for p in owned()] == [bystander.pid], owned, within_s=10)
    assert f"train failed on replica {victim}" in group[1 - victim].ends_with(1).last_lines
    assert job.result is None
    bystander.signal(signal.SIGKILL)


@pytest.mark.parametrize(
    ("launcher", "victim", "number", "with_torch"),
    [
        pytest.param("torchrun", 0, signal.SIGKILL, True, marks=pytest.mark.slow),
        ("direct", 1, signal.SIGKILL, False),
        ("direct", 0, signal.SIGTERM, False),
        ("direct", 1, signal.SIGTERM, False),
        *repeats(
            ("direct", 0, signal.SIGKILL, True),
            ("torchrun", 1, signal.SIGKILL, False),
            ("torchrun", 0, signal.SIGTERM, False),
            ("torchrun", 1, signal.SIGTERM, False),
        ),
    ],
)
def test_a_restarted_machine_rejoins_at_the_cost_of_one_restart(
    scenario, victim, number, with_torch
):
    nproc = 1 if with_torch else 2
    job = scenario({"torch": with_torch, "*@0": "train"}, max_restarts=1, nproc_per_node=nproc)
    group = job.start_all()
    all_say(group, "round 0", nproc)
    group[victim].signal(number)
    assert group[victim].wait() in (-signal.SIGKILL, 143)
    group[victim] = job.start(victim)
    for machine in group:
        assert machine.ends_with(0).stdout.count("round 1") == nproc
    assert job.result == "rank 0 round 1"
    lines = "".join(machine.stdout for machine in group).splitlines()
    folders = {line.split("checkpoints ")[1] for line in lines}
    assert folders == {str(job.folder / "trainpool-checkpoints")}


@pytest.mark.parametrize("launcher", ["direct"])
def test_on_spot_machines_the_survivors_wait_for_vertex(scenario):
    """Preemptions cost no restart, however they come, and a failure still ends the job."""
    job = scenario({"3@4": "raise_error", "*": "train"}, vertex={"strategy": "spot"})
    group = job.start_all()
    for attempt, (victim, number) in enumerate(
        itertools.product((0, 1), (signal.SIGKILL, signal.SIGTERM))
    ):
        all_say(group, f"round {attempt}")
        group[victim].signal(number)
        group[victim].wait()
        group[victim] = job.start(victim)
    for machine in group:
        assert RAISED[0] in machine.ends_with(1).last_lines


@pytest.mark.slow
@AGAIN_WITH_TORCHRUN
def test_a_machine_that_is_cut_off_stops_by_itself(scenario, network):
    hosts = [network.add_host(), network.add_host()]
    job = scenario({"*": "have_children_and_train"}, host=hosts[0].address)
    group = [job.start(n, QUICK_TO_GIVE_UP, on=host) for n, host in enumerate(hosts)]
    all_say(group, "armed")
    network.cut(hosts[1])
    assert (
        "failed on replica 1: the replica was lost: it was silent" in group[0].ends_with(1).stderr
    )
    assert "the primary was lost: it was silent" in group[1].ends_with(1).stderr
    assert job.result is None


@pytest.mark.slow
@AGAIN_WITH_TORCHRUN
def test_a_mended_link_costs_one_restart(scenario, network):
    hosts = [network.add_host(), network.add_host()]
    job = scenario({"*@0": "train"}, host=hosts[0].address, max_restarts=1)
    group = [job.start(n, QUICK_TO_GIVE_UP, on=host) for n, host in enumerate(hosts)]
    all_say(group, "round 0")
    network.cut(hosts[1])
    group[0].says("restarting all ranks (1 of 1)")
    network.mend(hosts[1])
    assert [machine.wait() for machine in group] == [0, 0]
    assert job.result == "rank 0 round 1"


def test_stray_variables_change_nothing(scenario):
    stray = {"PET_STANDALONE": "1", "PET_NNODES": "9", "RANK": "7", "LOCAL_RANK": "5"}
    stray |= {"MASTER_ADDR": "nowhere.invalid", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": "x"}
    stray |= {"TORCH_ELASTIC_WORKER_IDENTICAL": "1", "TRAINPOOL_CHECKPOINT_DIR": "/stray"}
    job = scenario({"*": "show_variables"}, primary_pool={"nproc_per_node": 1})
    for machine in job.start_all(stray):
        machine.ends_with(0)
    seen = [json.loads(Path(f"env-{rank}.json").read_text()) for rank in range(3)]
    names = ["RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "MASTER_ADDR"]
    assert [[env[name] for name in names] for env in seen] == [
        ["0", "0", "0", "1", "3", "127.0.0.1"],
        ["1", "0", "1", "2", "3", "127.0.0.1"],
        ["2", "1", "1", "2", "3", "127.0.0.1"],
    ]
    assert len({env["MASTER_PORT"] for env in seen} - {"1"}) == 1
    assert not any(name.startswith("PET_") for env in seen for name in env)
    assert seen[0]["ACCELERATE_USE_CPU"] == "true"
    assert seen[0]["TRAINPOOL_CHECKPOINT_DIR"] != "/stray"
    assert json.loads(seen[2]["CLUSTER_SPEC"])["task"] == {"type": "workerpool1", "index": 0}
    tensorflow = [json.loads(env["TF_CONFIG"]) for env in seen]
    assert [config["task"]["index"] for config in tensorflow] == [0, 1, 2]
    assert len({address for config in tensorflow for address in config["cluster"]["worker"]}) == 3
