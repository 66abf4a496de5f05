"""The bundled nightly example: two nights into a real MLflow server, and each cloud's rehearsal."""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.rigs import mlflow_server
from tests.rigs.marks import repeats
from tests.rigs.processes import ROOT, overrides, trainpool

SMALL = ["--param=epochs=1", "--param=threshold=0"]


@pytest.fixture(autouse=True)
def project(monkeypatch):
    shutil.copytree(ROOT / "pipelines" / "nightly", "tickets")
    monkeypatch.chdir("tickets")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def test_it_is_short():
    assert len(Path("pipeline.py").read_text().splitlines()) <= 30


@pytest.mark.slow
@mlflow_server.TOGETHER
def test_the_second_nights_worse_model_does_not_take_the_alias(request, monkeypatch):
    def night(rates, *more):
        given = [*SMALL, f"--param=rates={rates}", *overrides(launcher="direct"), *more]
        return trainpool("run", "pipeline.py", "-c", "dev.yaml", *given, "--json").ends_with(0).json

    from trainpool.components.llm.model import pretrained

    # A download during the first night would count as a change to the files that it read.
    pretrained.fetch(
        yaml.safe_load(Path("dev.yaml").read_text())["parameters"]["base_model"], "", ""
    )
    url = mlflow_server.shared(request)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    # The second night's model is the worse of the first's, and need not be trained again.
    first, second = night([0.0, 0.0003]), night([0.0], "--cache")
    assert second["tasks"]["finetune-classifier"]["cached"]
    champion = mlflow_server.client(url).get_model_version_by_alias("tickets-dev", "champion")
    versions = mlflow_server.client(url).search_model_versions("name='tickets-dev'")
    best, worse = (run["tasks"]["pick-best"]["outputs"] for run in (first, second))
    assert best["index"] == 1 and best["score"] > worse["score"]
    assert (first["outputs"], second["outputs"]) == ({"Output": True}, {"Output": False})
    assert [each.version for each in versions] == [champion.version]
    assert float(champion.tags["trainpool.score"]) == best["score"]
    assert "is not registered" in second["tasks"]["register-model"]["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize("stage", repeats("prod", "staging"))
def test_the_file_that_ships_rehearses_at_a_smaller_size(stage):
    env = {"GCP_PROJECT": "p", "MLFLOW_TRACKING_TOKEN": "not-used-here"}
    trainpool(
        "compile", "pipeline.py", "-c", f"{stage}.yaml", "-o", "../p.yaml", env=env
    ).ends_with(0)
    given = [*SMALL, "--param=rates=[0.0003]", *overrides(replicas=1, nproc_per_node=1)]
    tasks = trainpool("run", "../p.yaml", *given, "--json", env=env).ends_with(0).json["tasks"]
    assert tasks["finetune-classifier"]["world_size"] == 1
    assert tasks["pick-best"]["outputs"]["score"] == tasks["finetune-classifier"]["outputs"]["f1"]
    assert "a rehearsal writes only" in tasks["register-model"]["warnings"][0]
