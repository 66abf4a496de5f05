"""The real kfp.Client, against a stand-in for the Pipelines API."""

import json
import signal
from functools import partial
from pathlib import Path

import kfp
import pytest
import yaml
from google.protobuf.json_format import ParseDict
from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineSpec

import trainpool
from tests.rigs import processes
from tests.rigs.kubeflow_api import Pipelines
from tests.rigs.kubeflow_versions import as_kept
from tests.rigs.vertex_user import give
from tests.samples.pipelines import config, nested, simple
from trainpool.targets.kubeflow.client.connection import may_get_pods_token

TOKEN = "the-s3cret"
CONFIG = processes.ROOT / "config/kubeflow.yaml"
DIGITS = processes.ROOT / "pipelines/digits.py"


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setenv("LOGIN", TOKEN)
    with Pipelines() as made:
        monkeypatch.setenv("KFP_HOST", made.url)
        yield made


def submit(api, pipeline=simple, **settings):
    return trainpool.submit(
        pipeline, {**config("kubeflow"), "kubeflow": {"host": api.url, **settings}}
    )


def command(*arguments):
    return processes.trainpool(*arguments, "-c", CONFIG)


def test_every_setting_is_sent(api):
    api.states = ["PENDING", 503, "SUCCEEDED"]
    settings = {"namespace": "team", "experiment": "trials", "service_account": "runner"}
    run = submit(api, nested, **settings, pipeline_root="s3://b/r", enable_caching=False)
    assert {name: task.state for name, task in run.wait().tasks.items()} == dict.fromkeys(
        ("report", "train", "train-2"), "succeeded"
    )
    assert run.url == f"{api.url}/#/runs/details/the-run"
    assert json.loads(api.seen("POST", "/experiments")[0].body) == {
        "display_name": "trials",
        "namespace": "team",
    }
    (sent,) = api.runs
    assert (sent["service_account"], sent["runtime_config"]["pipeline_root"]) == (
        "runner",
        "s3://b/r",
    )
    spec = ParseDict(sent["pipeline_spec"]["pipeline_spec"], PipelineSpec())
    assert not spec.components["comp-inner"].dag.tasks["train"].caching_options.enable_cache
    assert "/dev/shm" in str(sent["pipeline_spec"]["platform_spec"])


@pytest.mark.filterwarnings("ignore:This client only works")
def test_a_run_and_a_schedule_are_asked_for_as_kfps_client_would(api):
    own = {"pipeline_root": "s3://b/r", "service_account": "runner"}
    settings = {**config("kubeflow"), "kubeflow": {"host": api.url, **own}}
    trainpool.submit(simple, settings, {"epochs": 3})
    trainpool.create_schedule(simple, "0 3 * * *", settings, {"epochs": 3})
    client = kfp.Client(api.url)
    timing = {"cron_expression": "0 0 3 * * *", "no_catchup": True}
    ways = {
        "/runs": client.run_pipeline,
        "/recurringruns": partial(client.create_recurring_run, **timing),
    }
    for route, send in ways.items():
        ours = json.loads(api.seen("POST", route)[0].body)
        text = yaml.dump_all(ours["pipeline_spec"].values(), Dumper=yaml.CSafeDumper)
        Path("same.yaml").write_text(text)
        names = "id-of-Default", ours["display_name"]
        send(*names, pipeline_package_path="same.yaml", params={"epochs": 3}, **own)
        theirs = json.loads(api.seen("POST", route)[1].body)
        assert {**ours, "pipeline_spec": as_kept(text)} == theirs


def test_the_server_judges_the_fields_of_a_newer_kfp(api):
    trainpool.compile(simple, config("kubeflow"), "x.yaml")
    Path("x.yaml").write_text(Path("x.yaml").read_text().replace("\nroot:", "\nnovelty: 1\nroot:"))
    submit(api, "x.yaml")
    assert api.runs[0]["pipeline_spec"]["pipeline_spec"]["novelty"] == 1


@pytest.mark.parametrize("way", ["token_env", "cookie_env", "token_file", "projected"])
def test_ways_to_log_in(api, way, monkeypatch):
    Path("token").write_text(TOKEN + "\n")
    api.wanted = TOKEN if way == "cookie_env" else f"Bearer {TOKEN}"
    if way == "projected":
        monkeypatch.setenv("KF_PIPELINES_SA_TOKEN_PATH", "token")
    run = submit(
        api, **({} if way == "projected" else {way: "token" if "file" in way else "LOGIN"})
    )
    if not way.endswith("_env"):
        Path("token").write_text("rotated")
        api.wanted = "Bearer rotated"
    assert run.wait().state == "succeeded" and TOKEN not in json.dumps(api.runs)


def test_the_pods_token_is_only_for_the_clusters_own_service():
    own = ["ml-pipeline:8888", "ml-pipeline-ui", "ml-pipeline.kubeflow:8888", "ml-pipeline.kfp.svc"]
    own += ["ML-Pipeline.kubeflow.svc.cluster.local.:8888", "localhost:8080"]
    others = ["ml-pipeline.example.com", "ml-pipeline.example", "ml-pipeline-staging"]
    others += ["ml-pipeline.kubeflow.example.com", "ml-pipeline.kubeflow.svc.example.com"]
    others += ["ml-pipeline.a.svc.cluster.local.example.com", "localhost.example.com"]
    assert [host for host in own + others if may_get_pods_token(f"https://{host}")] == own


def test_a_401_gets_a_remedy_and_shows_no_token(api):
    api.wanted = "another"
    said = command("submit", DIGITS, "-v", "--set", "kubeflow.token_env=LOGIN").ends_with(1).output
    assert "answered 401" in said and "Set kubeflow.token_env" in said
    assert TOKEN not in said and "Traceback" not in said


def test_no_part_of_a_long_token_is_shown(api, monkeypatch):
    """The server's text is cut, and an identity token is longer than what is kept of that."""
    monkeypatch.setenv("LOGIN", TOKEN * 100)
    api.wanted = "another"
    with pytest.raises(trainpool.TrainpoolError, match=r"not this one: Bearer \(hidden\)\."):
        submit(api, token_env="LOGIN")


def test_a_lost_answer_starts_no_second_run(api):
    api.refusals, api.lost_answers = {("POST", "/runs"): [429]}, {("POST", "/runs"): [503]}
    assert submit(api).id == "the-run" and len(api.runs) == 1


def test_a_host_that_is_not_there(api):
    api.__exit__()
    with pytest.raises(trainpool.TrainpoolError, match="port-forward"):
        submit(api)


def test_ctrl_c_detaches_and_cancel_stops(api, capsys):
    api.states = ["RUNNING"]
    waiting = command("submit", DIGITS, "--wait").says("train: running")
    waiting.signal(signal.SIGINT)
    assert (
        waiting.ends_with(130).stdout == "the-run\n"
        and "trainpool cancel the-run" in waiting.stderr
    )
    assert "is being stopped" in give(capsys, "cancel", "the-run", "-c", CONFIG).stderr
    assert api.states == ["CANCELING"]
