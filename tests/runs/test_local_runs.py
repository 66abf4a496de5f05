"""Local runs are listed, watched, followed and cancelled from another process."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.cli.conftest import compiled
from tests.rigs import processes
from tests.rigs.processes import ROOT, overrides, survivors
from tests.samples.pipelines import config, report, simple
from trainpool import InputError

GROUP = overrides(enabled_for_node_names="train", replicas=2, launcher="direct")
TOKEN = "hf_" + "s3cret" * 5
TALKING = """\
from kfp import dsl

@dsl.component(base_image="python:3.11")
def train(lines: int, auth: str):
    import os, time
    for number in range(lines):
        print("line", number, "é" * (number % 50))
    print("waiting")
    while not os.path.exists("go on"):
        time.sleep(0.02)
    print("the end", end="")
    os._exit(0)

@dsl.pipeline
def talking(lines: int = 3, hf_token: str = ""):
    train(lines=lines, auth=hf_token)
"""


def talking(*options):
    return processes.trainpool("run", compiled(TALKING), *GROUP, *options).says("waiting", times=2)


def test_a_run_is_recorded_from_its_start_and_followed_to_its_end(command):
    secrets = ["--param", f"hf_token={TOKEN}", *overrides(**{"env.API_KEY": TOKEN[::-1]})]
    running = talking("--param", "lines=20000", *secrets)
    record = json.loads(Path(".trainpool/runs/0001/run.json").read_text())
    assert (record["state"], record["finished"]) == ("running", None) and record["started"]
    assert record["plan"]["tasks"][0]["world_size"] == 2 and record["code_digests"]["train"]
    (listed,) = command("runs", "--json").json["runs"]
    assert listed == {
        "git": None,
        "size": "2 x 1",
        "results": {},
        "id": "0001",
        "pipeline": "talking",
        "state": "running",
        "started": record["started"],
        "finished": None,
        "parameters": {"hf_token": "(hidden)", "lines": 20000},
    }
    assert command("status", "last", "--json").json["tasks"]["train"]["state"] == "running"
    following = processes.trainpool("logs", "1", "train", "-f").says("waiting", times=2)
    Path("go on").touch()
    running.ends_with(0)
    lines = following.ends_with(0).stdout.splitlines()
    wanted = [*(f"line {n} {'é' * (n % 50)}" for n in range(20000)), "waiting", "the end"]
    for rank in (0, 1):
        prefix = f"train | [rank {rank}] "
        assert [line.removeprefix(prefix) for line in lines if line.startswith(prefix)] == wanted
    assert len(lines) == 2 * len(wanted)
    one = list(trainpool.get_run("last").logs(rank=1))
    assert {line.rank for line in one} == {1} and "Got executor_input" in str(one)
    kept = b"".join(p.read_bytes() for p in Path(".trainpool").rglob("*") if p.is_file())
    assert TOKEN.encode() not in kept and TOKEN[::-1].encode() not in kept


def test_another_terminal_cancels_it(command):
    running = talking()
    assert command("cancel", "last", "--json").json["state"] == "cancelled"
    assert "stopped by `trainpool cancel`" in running.ends_with(1).stderr
    assert trainpool.get_run("1").status().tasks["train"].state == "cancelled"
    trainpool.get_run("1").cancel()


def test_a_run_whose_process_died_reads_as_failed(command):
    running = talking()
    following = processes.trainpool("logs", "last", "-f").says("waiting", times=2)
    running.signal(signal.SIGKILL)
    assert "died" in following.ends_with(0).stderr and not survivors()
    status = command("status", "last", "--json", code=1).json
    assert (status["state"], status["tasks"]["train"]["state"]) == ("failed", "failed")
    assert [run.id for run in trainpool.list_runs(state="FAILED").runs] == ["0001"]
    Path("go on").touch()
    assert command("retry", "last", "--json").json["tasks"]["train"]["world_size"] == 2


def test_a_launched_script_is_a_run_too():
    Path("s.py").write_text("import time; print('up'); time.sleep(600)")
    running = processes.trainpool("launch", "--launcher=direct", "--nproc-per-node=2", "s.py")
    running.says("up", times=2)
    run = trainpool.get_run("last")
    assert [(line.rank, line.text) for line in run.logs()] == [(0, "up"), (1, "up")]
    run.cancel()
    running.ends_with(143)
    assert [(r.pipeline, r.state) for r in trainpool.list_runs().runs] == [("s.py", "cancelled")]


@dsl.component(base_image="python:3.11")
def fit(rate: float, name: str, depth: int = 1) -> float:
    print("fitting", name)
    assert rate < 0.3, "too fast"
    return rate * depth


@dsl.pipeline
def sweep():
    with dsl.ParallelFor([0.1, 0.5]) as rate, dsl.ParallelFor([1, 2]) as depth:
        fit(rate=rate, name=f"<{rate}>", depth=depth)
    with dsl.ParallelFor([7]):
        report()


def test_each_iteration_has_its_own_lines_and_row(command, capsys):
    with pytest.raises(trainpool.RunFailed, match=r"iteration fit\[1\.[01]: depth=") as failure:
        trainpool.run(sweep, {})
    run = trainpool.get_run("last")
    rows = failure.value.result.to_dict()["tasks"]["fit"]["iterations"]
    assert rows == run.status().to_dict()["tasks"]["fit"]["iterations"]
    assert [(r["parameters"], r["state"], r["outputs"]) for r in rows] == [
        ({"depth": 1, "name": "<0.1>", "rate": 0.1}, "succeeded", {"Output": 0.1}),
        ({"depth": 2, "name": "<0.1>", "rate": 0.1}, "succeeded", {"Output": 0.2}),
        ({"depth": 1, "name": "<0.5>", "rate": 0.5}, "failed", {}),
        ({"depth": 2, "name": "<0.5>", "rate": 0.5}, "failed", {}),
    ]
    label = "fit[0.1: depth=2, name=<0.1>, rate=0.1]"
    assert f"{label} | fitting <0.1>\n" in capsys.readouterr().err
    assert command("logs", "last", "fit[0.1]", "--rank=0").stdout == f"{label} | fitting <0.1>\n"
    assert {line.label[:7] for line in run.logs("Fit[1]")} == {"fit[1.0", "fit[1.1"}
    assert f"  {label}  succeeded" in command("status", "last", code=1).stdout
    assert command("report", "last").stdout == "report-0001.html\n"
    assert "name=&lt;0.1&gt;" in Path("report-0001.html").read_text()


def test_what_is_unknown_or_damaged_is_named(command):
    with pytest.raises(InputError, match="no run last in .*Go to the folder"):
        trainpool.get_run("last")
    result = trainpool.run(simple, config(replicas=2, launcher="direct"))
    assert "iterations" not in result.to_dict()["tasks"]["train"]
    run = trainpool.get_run(result.run_dir, {"target": "vertex"})
    for action, cause in [
        (lambda: trainpool.get_run("0002"), "no run 0002 .* The last is 0001"),
        (lambda: trainpool.get_run("../.."), "no run"),
        (lambda: list(run.logs("trian")), r"no task trian\. Did you mean train\?"),
        (lambda: list(run.logs("train[3]")), r"no train\[3\]\. It has train"),
        (lambda: list(run.logs("train", 2)), "no line of rank 2. Its ranks are 0 to 1"),
        (lambda: list(run.logs(rank=-1)), "count from 0"),
        (lambda: trainpool.list_runs(state="done"), "not one of pending"),
        (lambda: trainpool.list_runs(limit=0), "1 or more"),
        (lambda: trainpool.retry("1"), "has succeeded"),
    ]:
        with pytest.raises(InputError, match=cause):
            action()
    shutil.copytree(result.run_dir, ".trainpool/runs/0002")
    path = Path(".trainpool/runs/0002/run.json")
    whole = json.loads(path.read_text())
    for text, cause in [
        ("", "is damaged"),
        ("[1]", "is damaged"),
        (json.dumps({**whole, "tasks": 3}), "is damaged: tasks"),
        (json.dumps({**whole, "started": "noon"}), "is damaged"),
        (json.dumps({**whole, "version": 9}), "Upgrade trainpool"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=f"0002/run.json.* {cause}"):
            trainpool.get_run("last").status()
    listing = command("runs", "--json")
    assert [each["id"] for each in listing.json["runs"]] == ["0001"]
    assert "run 0002 is not listed" in listing.stderr
    path.unlink()
    assert trainpool.get_run("2").status().tasks["train"].state == "succeeded"


def test_runs_are_in_the_order_of_their_numbers_with_the_first_releases():
    for name in ("0001", "9999", "10000"):
        shutil.copytree(ROOT / "tests/released/v1/runs/0001", f".trainpool/runs/{name}")
    os.remove(".trainpool/runs/9999/run.json")
    found = trainpool.list_runs(limit=2).runs
    assert [(run.id, run.state) for run in found] == [("10000", "succeeded"), ("9999", "failed")]
    old = trainpool.get_run("1")
    assert old.wait().outputs["Output"]["result"] == 6
    whole = Path(old.url, "script/output.log").read_text().splitlines()
    assert [f"[rank {line.rank}] {line.text}" for line in old.logs("script")] == whole
    page = old.report("old.html").read_text()
    assert "script" in page and "Where the time went" not in page
    assert old.status().tasks["script"].time is None
    with pytest.raises(InputError, match="earlier release"):
        trainpool.retry("9999")
