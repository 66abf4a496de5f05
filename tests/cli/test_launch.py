import json
import shlex
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.rigs.git import commit
from tests.rigs.processes import Started, survivors, trainpool

SCRIPT = """\
import json, os, sys, time
names = ["RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"]
rank, size, restarts = (int(os.environ[name]) for name in names)
print(json.dumps([rank, size, sys.argv[2:], __name__]))
exec(sys.argv[1])
"""


@pytest.fixture(autouse=True)
def script():
    Path("train.py").write_text(SCRIPT)


def launch(line, *more, **options):
    return trainpool("launch", "--launcher", "direct", *shlex.split(line), *more, **options)


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("train.py", 1),
        ("--standalone --nnodes=1:1 --nproc_per_node=2 --max_restarts 0 train.py", 2),
        ("--nnodes 1 --node_rank 0 --master_addr localhost --master_port 1234 train.py", 1),
        ("--replicas 2 --nproc-per-node 2 -m train", 4),
    ],
)
def test_torchruns_spellings_and_the_scripts_own_flags(line, size):
    own = ["--replicas", "9", "-m", "$$ ${local_rank}", "--help"]
    lines = launch(line, "", *own).ends_with(0).stdout.splitlines()
    seen = sorted(json.loads(line.partition("] ")[2]) for line in lines)
    assert seen == [[rank, size, own, "__main__"] for rank in range(size)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--rdzv_backend c10d train.py", "--rdzv-backend: this flag of torchrun is not supported"),
        ("--tee 3 train.py", "--tee: this flag of torchrun"),
        ("--nnodes 1:4 train.py", "A group has a fixed size"),
        ("--replicas 0 train.py", "1 or more"),
        ("--replicas 1000000000 --primary a --print-commands train.py", "at most 100,000"),
        ("--nproc-per-node 1000000000 train.py", "at most 1,024"),
        ("--replicas 100000 --nproc-per-node 1000 train.py", "GiB before any training"),
        ("--timeout soon train.py", "expected a duration"),
        ("trian.py", "trian.py: no such file"),
        ("--env NOT_SET_HERE train.py", "--env NOT_SET_HERE: it is not set"),
        ("--env RANK=1 train.py", "sets or clears"),
        ("--sync-dir . train.py", "--sync-dir is for --hostfile"),
        ("--replicas 2 --node-rank 1 train.py", "--node-rank needs --primary"),
        ("--replicas 2 --node-rank 2 --primary localhost:1 train.py", "numbered 0 to 1"),
        ("--replicas 2 --primary localhost:1 train.py", "needs this machine's --node-rank"),
        ("--hostfile none train.py", "none: cannot read it"),
    ],
)
def test_mistakes(line, message):
    said = launch(line).ends_with(2).stderr
    assert message in said and "Traceback" not in said


@pytest.mark.parametrize("shape", ["--nproc-per-node 2", "--replicas 2"])
def test_diagnosis_restart_and_ctrl_c(shape):
    said = launch(f"{shape} train.py", "1/0 if rank else time.sleep(600)").ends_with(1).last_lines
    assert (
        "train.py failed on rank 1" in said
        and "ZeroDivisionError" in Path(said.split()[-1]).read_text()
    )
    launch(f"{shape} --max-restarts 1 train.py", "restarts or 1/0").ends_with(0)
    running = launch(f"{shape} train.py", "time.sleep(600)").says("__main__", 2)
    running.signal(signal.SIGINT)
    running.ends_with(130)
    assert not survivors()


def test_a_rerun_gets_the_same_checkpoint_folder_only_for_the_same_arguments():
    def folder(*arguments):
        code = "print(os.environ['TRAINPOOL_CHECKPOINT_DIR'])"
        return (
            launch("--checkpoint-dir saved train.py", code, *arguments)
            .ends_with(0)
            .stdout.split()[-1]
        )

    # The first has finished, so the second gets its twin.
    assert f"{folder('a')}-2" == folder("a") != f"{folder('b')}-2"


def test_by_hand_the_primary_takes_only_replicas_of_its_own_job():
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        line = f"--replicas 2 --primary 127.0.0.1:{holder.getsockname()[1]} --print-commands"
        earlier, own = (
            launch(f"{line} train.py pass").ends_with(0).stdout.splitlines() for _ in range(2)
        )
        Path("edited").mkdir()
        Path("edited/train.py").write_text(f"{SCRIPT}print('another model')")
        primary = Started(shlex.split(own[0]))
        for command, folder in ((earlier[1], "."), (own[1], "edited")):
            said = Started(shlex.split(command), cwd=folder).ends_with(1).stderr
            assert "belongs to another job" in said and "--job-id" in said
        assert [Started(shlex.split(own[1])).wait(), primary.wait()] == [0, 0]


def test_the_script_does_not_wait_for_git_and_the_run_has_its_commit():
    head = commit(".")
    # git asks this hook what has changed, and gets no answer until the script has started.
    hook = Path(".git/slow").absolute()
    hook.write_text("#!/bin/sh\nuntil [ -e .git/started ]; do sleep 0.02; done\nexit 1\n")
    hook.chmod(0o755)
    subprocess.run(["git", "config", "core.fsmonitor", hook], check=True)
    launch("train.py", "open('.git/started', 'w')").ends_with(0, within_s=60)
    record = json.loads(Path(".trainpool/runs/0001/run.json").read_text())
    assert (record["state"], record["git"]) == ("succeeded", {"commit": head, "dirty": False})


def test_it_imports_nothing_heavy():
    command = ["python3", "-X", "importtime", "-m", "trainpool", "launch", "--launcher", "direct"]
    imported = Started([*command, "train.py", ""]).ends_with(0).stderr.split()
    assert "trainpool.api.launch" in imported
    assert not {"kfp", "pydantic", "yaml", "torch"} & set(imported)
