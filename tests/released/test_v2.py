"""Compiled pipelines of format 2 must open in every later release. Never write them again."""

import os
from pathlib import Path

import pytest

import trainpool
from tests import released
from tests.rigs.ssh import Cluster


@pytest.fixture(autouse=True)
def stored():
    released.copy_here("v2")
    Path("script.py").unlink()


@pytest.mark.parametrize("name", ["local", "vertex", "kubeflow", "ssh", "parts"])
def test_a_compiled_file_plans_and_compiles_to_itself(name):
    plan = trainpool.compile(f"{name}.yaml", "config.yaml", "again.yaml", {"steps": 1})
    assert {(t.name, t.runs_as, t.world_size) for t in plan.tasks} == {
        ("script", "step", 2),
        ("train", "job", 2),
    }
    assert Path("again.yaml").read_text() == Path(f"{name}.yaml").read_text()


@pytest.mark.parametrize("target", ["local", "vertex", "kubeflow"])
def test_a_compiled_file_runs(target):
    result = trainpool.run(f"{target}.yaml", "config.yaml")
    assert result.outputs["Output"] == released.OUTPUT
    assert result.tasks["script"].outputs["metrics"].metadata == {"world": 2}


def test_an_archive_in_parts_and_an_exit_task_run():
    tasks = trainpool.run("parts.yaml", "config.yaml", {"items": [1]}).tasks
    assert tasks["train"].outputs["Output"] == released.OUTPUT
    assert tasks["script"].outputs["metrics"].metadata == {"world": 2}


@pytest.mark.slow
@pytest.mark.repeat
def test_a_compiled_file_runs_over_ssh(workplace):
    with Cluster(workplace / "ssh") as cluster:
        more = ["--set", f"ssh.ssh_config={cluster.start(2).config}", "--json"]
        done = cluster.trainpool("run", "ssh.yaml", "-c", "config.yaml", *more).ends_with(0)
    assert done.json["outputs"]["Output"] == released.OUTPUT


def test_an_unfinished_run_is_read_and_its_checkpoint_is_resumed():
    released.copy_here("v2_unfinished")
    os.renames("runs", ".trainpool/runs")
    assert "RuntimeError: preempted" in trainpool.get_run("1").status().error
    assert trainpool.retry("1").outputs == {"Output": 3}
