"""Files of format version 1 must open in every later release. Never write them again."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import trainpool
from tests import released
from tests.rigs.kubeflow_api import Pipelines
from tests.rigs.processes import BIN, Started
from tests.rigs.ssh import Cluster
from trainpool.planning.images import TORCH_IMAGE
from trainpool.runtime.specs.verdict import Verdict

FITTING = {"distributed_training": {"tasks": {"fit": {"launcher": "direct"}}}}
FITTING["distributed_training"]["checkpoint_dir"] = "saved"
# What that release's own run of `fitting` ended with.
LOSS = pytest.approx(0.03726492449641228, abs=1e-6)


@pytest.fixture(autouse=True)
def files():
    released.copy_here()


def config(target):
    return ["config.yaml", {"target": target}]


def holds(new, old):
    """JSON may gain keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], item) for key, item in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if type(old) is list else new == old


def test_the_config_gives_the_same_plan():
    default = "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime"
    old = json.loads(Path("vertex.plan.json").read_text().replace(default, TORCH_IMAGE))
    assert holds(trainpool.plan("pipeline.py:released", config("vertex")).to_dict(), old)


@pytest.mark.parametrize("target", ["local", "vertex", "kubeflow", "ssh"])
def test_a_compiled_file_plans_and_compiles_to_itself(target):
    plan = trainpool.compile(f"{target}.yaml", config(target), "again.yaml", {"steps": 1})
    assert [(t.name, t.runs_as, t.world_size) for t in plan.tasks] == [
        ("script", "step", 2),
        ("train", "job", 2),
    ]
    assert plan.target == target
    assert Path("again.yaml").read_text() == Path(f"{target}.yaml").read_text()


@pytest.mark.parametrize("target", ["local", "vertex", "kubeflow"])
def test_a_compiled_file_runs(target):
    Path("script.py").unlink()
    result = trainpool.run(f"{target}.yaml", "config.yaml")
    assert holds(result.outputs["Output"], released.OUTPUT)
    assert result.tasks["script"].outputs["metrics"].metadata == {"world": 2}


@pytest.mark.slow
@pytest.mark.repeat
def test_a_compiled_file_runs_over_ssh(workplace):
    with Cluster(workplace / "ssh") as cluster:
        more = ["--set", f"ssh.ssh_config={cluster.start(2).config}", "--json"]
        done = cluster.trainpool("run", "ssh.yaml", "-c", "config.yaml", *more).ends_with(0)
    assert holds(done.json["outputs"]["Output"], released.OUTPUT)


def test_a_compiled_file_is_submitted_to_kubeflow_as_it_is(monkeypatch):
    with Pipelines() as api:
        monkeypatch.setenv("KFP_HOST", api.url)
        trainpool.submit("kubeflow.yaml", "config.yaml")
    sent = api.runs[0]["pipeline_spec"]
    assert [sent["pipeline_spec"], sent["platform_spec"]] == list(
        yaml.safe_load_all(Path("kubeflow.yaml").read_text())
    )


@pytest.mark.slow
def test_a_compiled_file_is_submitted_to_vertex_as_it_is(cloud):
    options = ["-c", "config.yaml", "--set", f"vertex.api_endpoint={cloud.url}"]
    command = cloud.host.wrap([BIN / "trainpool", "submit", "vertex.yaml", *options])
    Started(command, cloud.env()).ends_with(0)
    (job,) = cloud.jobs.values()
    # The server adds this copy of the executors.
    del job["pipelineSpec"]["deploymentConfig"]
    assert job["pipelineSpec"] == yaml.safe_load(Path("vertex.yaml").read_text())


def test_a_run_folder_is_kept_and_the_next_run_finds_the_same_checkpoint_folder():
    shutil.copytree("runs", ".trainpool/runs")
    old = json.loads(Path("runs/0001/run.json").read_text().replace("/runs/0001", "/runs/0002"))
    block = {"distributed_training": {"checkpoint_dir": "saved"}}
    result = trainpool.run("pipeline.py:released", ["config.yaml", block])
    new = Path(result.run_dir, "run.json").read_text().replace(str(Path.cwd()), "/tmp/project")
    assert holds(json.loads(new), old)
    assert Verdict.load(".trainpool/runs/0001/train") == Verdict(0, world_size=2)


@pytest.mark.slow
def test_a_compiled_file_resumes_from_its_checkpoint(capsys):
    shutil.copytree("checkpoints", "saved/fit")
    assert trainpool.run("fitting.yaml", {}).outputs["Output"] == LOSS
    assert "resumed from step 5" in capsys.readouterr().err


@pytest.mark.slow
def test_todays_trainer_resumes_from_the_checkpoint(capsys):
    """Format 2 names the folder of a bundled component anew, and for good."""
    shutil.copytree(next(Path("checkpoints").iterdir()), "saved/fit/38fc6ff62dd5cd7b")
    assert trainpool.run("pipeline.py:fitting", FITTING).outputs["Output"] == LOSS
    assert "resumed from step 5" in capsys.readouterr().err
