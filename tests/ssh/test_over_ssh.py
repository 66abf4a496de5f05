import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests import contract
from tests.rigs import digits
from tests.rigs.marks import repeats
from tests.rigs.processes import ROOT, Started, overrides, owned, survivors, wait_for
from tests.rigs.ssh import Cluster
from tests.samples.pipelines import config

pytestmark = pytest.mark.slow
DIRECT = ["--launcher", "direct", "--sync-dir", "my 'code'"]
SCRIPT = """\
import json, os, pathlib, sys, time
import helper
rank = int(os.environ["RANK"])
print("training", json.dumps([sys.argv[2:], os.environ["WORLD_SIZE"], sorted(os.listdir())]))
exec(sys.argv[1])
"""
ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([rank + 1.0])
dist.all_reduce(total)
print("total", total.item())
dist.destroy_process_group()
"""
FOR_EVER = "time.sleep(3600)"


@pytest.fixture
def cluster(workplace):
    source = workplace / "my 'code'"
    source.mkdir()
    files = {"train it.py": SCRIPT, "helper.py": "", ".env": "A=1", ".gitignore": "big", "big": ""}
    for name, text in files.items():
        (source / name).write_text(text)
    with Cluster(workplace / "ssh") as made:
        yield made.start(3)


def is_clean(cluster):
    return not survivors() and not any(map(cluster.left_on, cluster.hosts))


def on_hosts(cluster):
    return [
        "--target",
        "ssh",
        "--set",
        "ssh.hostfile=hosts.txt",
        "--set",
        f"ssh.ssh_config={cluster.config}",
    ]


def test_the_contract(cluster):
    Path("hosts.txt").write_text(
        "{} slots=1\n{} slots=2\n{}\n".format(*(h.address for h in cluster.hosts))
    )
    Path("c.json").write_text(json.dumps({"distributed_training": contract.block(replicas=3)}))
    arguments = [contract.PIPELINE, "-c", "c.json", "--json", "--param", f"text={contract.TEXT}"]
    result = cluster.trainpool("run", *arguments, *on_hosts(cluster)).ends_with(0).json
    contract.check(result["outputs"], [1, 2, 1])
    time = result["tasks"]["group"]["time"]
    assert time["setup_s"] > 0 and time["running_s"] > 0 and time["lost_s"] == 0
    assert Path(result["run_dir"], "group", "rank-3.log").exists() and is_clean(cluster)


@pytest.mark.parametrize("workers", [1, *repeats(0, 2)])
def test_a_parameter_chooses_how_many_hosts_run(cluster, workers):
    Path("hosts.txt").write_text(
        "{} slots=1\n{} slots=2\n{}\n".format(*(h.address for h in cluster.hosts))
    )
    count = {"replica_count": {"parameter": "workers", "default": 2}}
    Path("c.json").write_text(json.dumps(config(launcher="direct", worker_pool=count)))
    arguments = [f"{ROOT}/tests/samples/pipelines.py:simple", "-c", "c.json", *on_hosts(cluster)]
    done = cluster.trainpool("run", *arguments, "--json", "--param", f"workers={workers}")
    size = [1, 3, 4][workers]
    assert done.ends_with(0).json["outputs"] == {"Output": size}
    assert done.json["tasks"]["train"]["world_size"] == size and is_clean(cluster)
    if workers == 2:
        done = cluster.trainpool("run", *arguments, "--param", "workers=3").ends_with(2)
        assert "hosts.txt" in done.stderr and "running" not in done.stderr


@pytest.mark.repeat
def test_digits_has_the_local_runs_loss(cluster):
    arguments = ["-c", ROOT / "config" / "ssh.yaml", "--param", f"epochs={digits.EPOCHS}", "--json"]
    arguments += [*on_hosts(cluster), *overrides(replicas=3, launcher="direct")]
    result = cluster.trainpool("run", digits.PIPELINE, *arguments).ends_with(0).json
    digits.check(result["outputs"])
    assert result["tasks"]["train"]["world_size"] == 3 and is_clean(cluster)


def test_a_synced_folder_runs_and_its_results_come_back(cluster):
    texts = ["it's", 'a "b"', "$HOME `id`", ""]
    code = "pathlib.Path('same').write_text('x'); pathlib.Path('own').write_text(str(rank))"
    done = cluster.launch(*DIRECT, "my 'code'/train it.py", code, *texts).ends_with(0)
    for rank in range(3):
        (line,) = [x for x in done.stdout.splitlines() if x.startswith(f"[rank {rank}] training")]
        arguments, size, files = json.loads(line.partition("training ")[2])
        assert (arguments, size) == (texts, "3")
        assert set(files) - {"__pycache__"} == {".gitignore", "helper.py", "train it.py"}
    assert "left out .env" in done.stderr
    results = {p.name: p.read_text() for p in Path(".trainpool/runs/0001/results").iterdir()}
    assert results == {"same": "x", "own": "0", "own.replica-1": "1", "own.replica-2": "2"}
    assert is_clean(cluster)


def test_code_that_looks_for_a_file_that_was_not_synced_stops(cluster):
    script = ["my 'code'/train it.py", "print('has', os.path.exists('big'))"]
    assert "--include big" in cluster.launch(*DIRECT, *script).ends_with(1).last_lines
    for flag, has in (("--include", True), ("--exclude", False)):
        assert f"has {has}" in cluster.launch(*DIRECT, flag, "big", *script).ends_with(0).stdout
    assert is_clean(cluster)


@pytest.mark.repeat
def test_hosts_that_have_different_scripts_do_not_train(cluster):
    for number, host in enumerate(cluster.hosts):
        host.path("/root/train.py").write_text(f"print('version', {number})")
    done = cluster.launch("--launcher", "direct", "train.py").ends_with(1)
    assert "needs the same script" in done.last_lines and "version" not in done.stdout


def test_every_problem_is_listed_before_anything_starts(cluster):
    stranger, bare = cluster.add_host(known=False), cluster.add_host(site_packages=False, port=2222)
    closed = cluster.network.add_host()
    lines = [
        cluster.hosts[0].address,
        closed.address,
        stranger.address,
        f"root@{bare.address}:2222",
    ]
    Path("hosts.txt").write_bytes("\r\n".join(["# ours", "", *lines]).encode())
    said = cluster.launch("train.py").ends_with(2).stderr
    for expected in (
        "hosts.txt:3: 192.0.2.2: it has no train.py",
        f"hosts.txt:4: {closed.address}: ssh: connect to host",
        f"hosts.txt:5: {stranger.address}: Host key verification failed",
        "has no torch",
    ):
        assert expected in said
    assert "Traceback" not in said and is_clean(cluster)


def test_hosts_that_cannot_reach_the_first_are_found_at_once(cluster):
    cluster.hosts[2].ip("route", "add", "unreachable", cluster.hosts[0].address)
    said = cluster.launch(*DIRECT, "train it.py", "").ends_with(2).stderr
    assert "192.0.2.4: it cannot reach the first host at 192.0.2.2:" in said


def test_aliases_and_jump_hosts_of_the_ssh_config_work(cluster):
    first, second, jump = (host.address for host in cluster.hosts)
    with cluster.config.open("a") as file:
        file.write(f"Host one\nHostName {first}\nHost two\nHostName {second}\nProxyJump {jump}\n")
    cluster.desk.ip("route", "add", "unreachable", second)
    Path("hosts.txt").write_text("one\ntwo slots=2\n")
    assert cluster.launch(*DIRECT, "train it.py", "").ends_with(0).stdout.count('"3"') == 3


def test_ctrl_c_ends_our_processes_only_and_values_stay_out_of_listings(cluster):
    bystander = Started(cluster.hosts[1].wrap(["python3", "-c", "import time; time.sleep(600)"]))
    code = f"print(os.environ['TOKEN'][::-1], os.environ['B']); {FOR_EVER}"
    variables = ["--env", "TOKEN", "--env", "B=a b"]
    running = cluster.launch(*DIRECT, *variables, "train it.py", code, env={"TOKEN": "s3cret"})
    running.says("terc3s a b", 3)
    assert not any("s3cret" in str(p.info["cmdline"]) for p in psutil.process_iter(["cmdline"]))
    running.signal(signal.SIGINT)
    assert "stopped by SIGINT" in running.ends_with(130, within_s=10).stderr
    assert [process.pid for process in owned()] == [bystander.pid]
    bystander.signal(signal.SIGKILL)
    assert is_clean(cluster)


def test_one_failure_ends_all_and_results_stay(cluster):
    code = f"pathlib.Path('saved').touch() or 1/0 if rank == 2 else {FOR_EVER}"
    said = cluster.launch(*DIRECT, "train it.py", code).ends_with(1).last_lines
    assert "train it.py failed on rank 2 (replica 2): ZeroDivisionError" in said
    *_, kept = left = cluster.left_on(cluster.hosts[2])
    assert len(left) == 3 and kept.endswith("/files/saved")
    assert f"left in /tmp/{os.path.dirname(kept)} on 192.0.2.4." in said
    assert not survivors() and not any(map(cluster.left_on, cluster.hosts[:2]))


@pytest.mark.parametrize("victim", ["a host", "this machine"])
def test_a_cut_link_leaves_nothing(cluster, victim):
    running = cluster.launch(*DIRECT, "train it.py", FOR_EVER, env={"TRAINPOOL_PEER_TIMEOUT": "5"})
    running.says("training", 3)
    cluster.network.cut(cluster.hosts[1] if victim == "a host" else cluster.desk)
    assert "train it.py failed on replica " in running.ends_with(1).last_lines
    wait_for(lambda: is_clean(cluster), within_s=30)


def test_killing_this_end_leaves_nothing(cluster):
    running = cluster.launch(*DIRECT, "train it.py", FOR_EVER).says("training", 3)
    running.signal(signal.SIGKILL)
    assert is_clean(cluster)


def test_a_restart_on_hosts(cluster):
    code = f"int(os.environ['TORCHELASTIC_RESTART_COUNT']) or (1/0 if rank else {FOR_EVER})"
    done = cluster.launch(*DIRECT, "--max-restarts", 1, "train it.py", code).ends_with(0)
    assert done.stderr.count("restarting all ranks (1 of 1)") == 1


@pytest.mark.repeat
def test_the_printed_commands_give_the_same_result(cluster):
    arguments = [
        "--replicas",
        2,
        "--env",
        "A=it's",
        "my 'code'/train it.py",
        ALL_REDUCE.replace("\n", ";")[1:],
    ]
    over_ssh = cluster.launch("--sync-dir", "my 'code'", *arguments).ends_with(0)
    printed = cluster.trainpool("launch", "--hostfile", "hosts.txt", "--print-commands", *arguments)
    by_hand = []
    for host, line in reversed(
        [*zip(cluster.hosts[:2], printed.ends_with(0).stdout.splitlines(), strict=True)]
    ):
        # Typed on a machine that has trainpool and the script.
        by_hand.append(Started(["nsenter", "-t", host.pid, "-n", "-u", "sh", "-c", line]))

    def totals(*outputs):
        return sorted(
            line for output in outputs for line in output.splitlines() if "] total" in line
        )

    expected = ["[rank 0] total 3.0", "[rank 1] total 3.0"]
    assert (
        totals(over_ssh.stdout) == totals(*(one.ends_with(0).stdout for one in by_hand)) == expected
    )


def test_the_hosts_have_no_trainpool(cluster):
    with pytest.raises(subprocess.CalledProcessError):
        cluster.hosts[0].run(f"{ROOT}/.venv/bin/python3", "-c", "import trainpool.errors")
