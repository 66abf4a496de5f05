import json
import os
import pty
import signal
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import compiled
from tests.rigs.processes import ROOT, Started, overrides, survivors, trainpool
from tests.samples.pipelines import simple

SIMPLE = f"{ROOT}/tests/samples/pipelines.py:simple"
SELECT = overrides(enabled_for_node_names="train")
DIGITS = [ROOT / "pipelines/digits.py", "-c", ROOT / "config/vertex.yaml"]
FAILING = """\
from kfp import dsl

@dsl.component(base_image="python:3.11")
def train(fail: bool):
    import os, subprocess, time
    subprocess.Popen(["setsid", "sleep", "600"])
    print("training [bold]")
    if fail and os.environ.get("RANK", "3") == "3":
        raise ValueError("shard 17 is unreadable")
    time.sleep(600)

@dsl.pipeline
def failing(fail: bool = True):
    train(fail=fail)
"""
PAIR = overrides(enabled_for_node_names="train", replicas=2, launcher="direct")
GROUP = [*PAIR, *overrides(nproc_per_node=2)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *(
            ([SIMPLE, *SELECT, *overrides(replicas=n)], f"not {n}.")
            for n in ("0", "-3", "2.5", "true")
        ),
        ([SIMPLE, *SELECT, *overrides(replcas=2)], "unknown key. Did you mean replicas?"),
        ([SIMPLE, *overrides(enabled_for_node_names="trian")], "no task matches trian"),
        ([ROOT / "LICENSE"], "Give a .py file"),
        ([SIMPLE, "-c", "absent.yaml"], "absent.yaml: cannot read it"),
    ],
)
def test_bad_input_exits_2_and_leaves_the_output_alone(command, arguments, cause):
    Path("out.yaml").write_text("precious")
    done = command("compile", *arguments, "-o", "out.yaml", code=2)
    assert cause in done.stderr and "Traceback" not in done.stderr and not done.stdout
    assert Path("out.yaml").read_text() == "precious" and os.listdir() == ["out.yaml"]


def test_the_output_never_replaces_a_config(command):
    Path("trainpool.yaml").write_text("target: local\n")
    assert "would be lost" in command("compile", SIMPLE, "-o", "trainpool.yaml", code=2).stderr


def test_plan_and_compile_need_no_network_or_torch_and_repeat_exactly():
    from tests.rigs.network import require_namespaces

    require_namespaces()
    code = "import sys; sys.modules['torch'] = None; from trainpool.cli import main; main()"
    offline = ["unshare", "-n", sys.executable, "-c", code]
    for seed in "12":
        Started([*offline, "compile", *DIGITS, "-o", seed], {"PYTHONHASHSEED": seed}).ends_with(0)
    assert Path("1").read_bytes() == Path("2").read_bytes()
    plan = Started([*offline, "plan", *DIGITS, "--json"]).ends_with(0).json
    wanted = {"name": "train", "runs_as": "job", "replicas": 2, "world_size": 4}
    assert plan["target"] == "vertex" and plan["tasks"][0].items() >= wanted.items()


def test_run_prints_json_and_reads_the_default_config(command):
    block = {"enabled_for_node_names": "train", "replicas": 2, "launcher": "direct"}
    config = {"parameters": {"epochs": 9}, "distributed_training": block}
    Path("trainpool.yaml").write_text(json.dumps(config))
    done = command("run", SIMPLE, "--param", "epochs=5", "--json")
    assert (done.json["state"], done.json["outputs"]) == ("succeeded", {"Output": 10})
    wanted = {"state": "succeeded", "world_size": 2, "restarts": 0}
    assert done.json["tasks"]["train"].items() >= wanted.items()
    run_dir = Path(done.json["run_dir"])
    assert json.loads((run_dir / "run.json").read_text()) == {"version": 1, **done.json}
    assert "Got executor_input" in (run_dir / "train/rank-1.log").read_text()
    assert "KFP Executor" not in done.stderr and len(done.stderr.splitlines()) == 4


@pytest.mark.parametrize(
    ("selection", "headline"),
    [(GROUP, "train failed on rank 3 (replica 1): "), ([], "train failed: ")],
    ids=["selected", "not selected"],
)
def test_a_failed_run_ends_with_its_cause(selection, headline):
    done = trainpool("run", compiled(FAILING), *selection, "--json").ends_with(1)
    assert f"error: {headline}ValueError: shard 17 is unreadable" in done.last_lines
    assert "training [bold]" in Path(done.stderr.rpartition("Full log: ")[2].strip()).read_text()
    assert (done.json["state"], done.json["tasks"]["train"]["state"]) == ("failed", "failed")
    assert os.listdir(f"{done.json['run_dir']}/train/outputs") in ([], ["trainpool-checkpoints"])


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
@pytest.mark.parametrize("selection", [PAIR, []], ids=["selected", "not selected"])
def test_nothing_is_left_when_run_is_stopped(number, code, selection):
    arguments = compiled(FAILING), *selection, "--param", "fail=no"
    running = trainpool("run", *arguments, start_new_session=True)
    running.says("training", times=2 if selection else 1)
    os.killpg(running.pid, number)
    assert not survivors(within_s=10)
    assert "Traceback" not in running.ends_with(code).stderr


@pytest.mark.parametrize(
    ("env", "coloured"), [({"TERM": "xterm"}, True), ({"NO_COLOR": "1"}, False)]
)
def test_colour_only_on_a_terminal_that_wants_it(command, env, coloured):
    ours, theirs = pty.openpty()
    trainpool("plan", compiled(simple), *SELECT, env=env, stdout=theirs).ends_with(0)
    assert (b"\x1b[" in os.read(ours, 1 << 16)) == coloured
    piped = command("plan", SIMPLE, *SELECT).stdout
    assert "\x1b" not in piped and "train  step     1 x 1 = 1" in piped
