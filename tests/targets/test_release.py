"""A pipeline that registers its model, from a commit to a scheduled version."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

import trainpool
from tests.rigs import kubeflow_user, vertex_user
from tests.rigs.git import commit
from tests.rigs.kubeflow_api import Pipelines
from tests.rigs.processes import ROOT, Started, require
from tests.rigs.project import write_files
from tests.rigs.web import Service
from tests.samples.nightly import nightly
from tests.test_manual import BLOCK
from trainpool.ir import files
from trainpool.ir.caching import is_caching, set_caching
from trainpool.ir.pipeline import Pipeline
from trainpool.planning.setups import setups_of

SOURCE = "project/pipeline.py"
SERVER = "https://mlflow.example.com"
ADDRESS = "--param", f"address={SERVER}"
# Hands a command to `Commands`.
SHIM = """\
#!{python} -S
import http.client, json, sys
link = http.client.HTTPConnection("{address}")
link.request("POST", "/", json.dumps(sys.argv[1:]))
code, out, err = json.load(link.getresponse())
sys.stdout.write(out), sys.stderr.write(err), sys.exit(code)
"""


class Commands(Service):
    """Runs a script's `trainpool` in this process, since each start would import Google's SDK."""

    def __init__(self, capsys, host):
        super().__init__()
        self._capsys, self._host, self._turn = capsys, host, threading.Lock()

    def answer(self, call):
        codes = []

        def on_host(main):
            try:
                self._host.call(main)
            except SystemExit as ending:
                codes.append(ending.code or 0)
                raise

        with self._turn:
            words = json.loads(call.body)
            done = vertex_user.give(self._capsys, *words, code=mock.ANY, call=on_host)
        return 200, [*codes, done.stdout, done.stderr]


@pytest.mark.slow
def test_the_manuals_release_script(cloud, monkeypatch, capsys):
    require(shutil.which("jq"), "jq")
    script = BLOCK.findall((ROOT / "docs/production.md").read_text())[-1][-1]
    user = vertex_user.User(cloud, monkeypatch, capsys)
    with Pipelines(cloud.host) as api, Commands(capsys, cloud.host) as commands:
        api.busy = "prepare"
        shim = Path("bin/trainpool").absolute()
        write_files(
            "bin", {shim.name: SHIM.format(python=sys.executable, address=commands.address)}
        )
        shim.chmod(0o755)
        shutil.copytree(ROOT / "pipelines/nightly", "tickets")
        monkeypatch.chdir("tickets")
        monkeypatch.setenv("KFP_HOST", api.url)
        monkeypatch.setenv("GCP_PROJECT", "the-project")
        prod = Path("prod.yaml")
        prod.write_text(
            prod.read_text().replace("vertex:", f"vertex:\n  api_endpoint: {cloud.url}")
        )

        def tag(version):
            head = commit(".")
            subprocess.run(["git", "tag", version], check=True)
            for stage in ("staging.yaml", "prod.yaml"):
                user("compile", "pipeline.py", "-c", stage, "-o", f"../build/{stage}")
            return head

        def release(text=script, code=0):
            """Returns the versions that are scheduled afterwards, each with its parameters."""
            Started(["bash", "-c", f'PATH="{shim.parent}:$PATH"\n{text}']).ends_with(code)
            jobs = [s["createPipelineJobRequest"]["pipelineJob"] for s in cloud.schedules.values()]
            tags = {digest: name for name, digest in cloud.templates.tags["nightly"].items()}
            return [
                (tags[job["templateUri"].rpartition("/")[2]], job["runtimeConfig"]) for job in jobs
            ]

        head = tag("1.0")
        first = release()
        assert [version for version, _ in first] == ["1.0"] and release() == first
        assert len(api.catalog.versions) == 1 and len(api.runs) == 2
        assert user("runs", "-c", "staging.yaml", "--json").json["runs"][0]["git"] == {
            "commit": head,
            "dirty": False,
        }

        prod.write_text(prod.read_text().replace("epochs: 3", "epochs: 4"))
        tag("1.1")
        # The schedule that exists must outlast a failure to make the next.
        cloud.faults = [("POST", "/schedules", 400)]
        assert release(code=1) == first
        assert [version for version, _ in release()] == ["1.1"]

        back = script[script.index("new=") :].replace("--cron", "--set parameters=null --cron")
        ((version, given),) = release(f"version=1.0\n{back}")
        assert version == "1.0" and not given.get("parameterValues")


@pytest.fixture
def user(api, monkeypatch, capsys):
    write_files("project", {"pipeline.py": (ROOT / "tests/samples/nightly.py").read_text()})
    return kubeflow_user.User(api, monkeypatch, capsys)


def move_on():
    """To a later commit, and a tree that is not clean."""
    Path("project/notes.txt").touch()
    commit("project")
    Path("project/more.txt").touch()


def test_a_later_commit_makes_no_other_version_schedule_or_run(api, user):
    head, schedule = commit("project"), ["schedule", "create", SOURCE, "--cron", "@daily"]
    api.states = ["FAILED"]
    run = user("submit", SOURCE, *ADDRESS).stdout
    user(*schedule, *ADDRESS)
    user("publish", SOURCE, "--version", "1", *ADDRESS)
    move_on()
    assert user("retry", run.strip()).stdout == run
    user(*schedule, *ADDRESS)
    assert user("publish", SOURCE, "--version", "1", *ADDRESS, "--json").json["created"] is False
    assert len(api.runs) == len(api.schedules) == 1 and head not in str(api.catalog.pipelines)
    assert user("submit", "nightly@1", "--json").json["git"] == {"commit": head, "dirty": False}


def test_a_run_of_a_compiled_file_has_the_commit_that_the_registry_gets(api, user):
    head = commit("project")
    user("compile", SOURCE, *ADDRESS, "-o", "project/x.yaml")
    move_on()
    user("publish", "project/x.yaml", "--version", "1")
    for source in ("project/x.yaml", "nightly@1"):
        assert user("submit", source, "--json").json["git"] == {"commit": head, "dirty": False}


def test_a_changed_retry_of_a_version_registers_as_the_first_run(api, user):
    user("publish", SOURCE, "--version", "1", *ADDRESS)
    api.states = ["FAILED"]
    run = user("submit", "nightly@1").stdout.strip()
    user("retry", run, "--param", "goal=min")
    spec = api.runs[1]["pipeline_spec"]
    (task,) = [t for t in Pipeline(spec.get("pipeline_spec", spec)).tasks if "register" in t.name]
    assert task.bound["trainpool_first_run"]["runtimeValue"]["constant"] == run


def test_a_version_may_leave_values_to_its_runs_which_are_checked(api, user):
    text = Path(SOURCE).read_text()
    Path(SOURCE).write_text(text.replace('name: str = "tickets"', 'name: str = ""'))
    user("publish", SOURCE, "--version", "1", *ADDRESS)
    assert "name: the registry cannot take ''" in user("submit", "nightly@1", code=2).stderr
    Path("later.yaml").write_text("extends: trainpool.yaml\nparameters: {name: a, seed: 1}")
    later = ["submit", "nightly@1", "-c", "later.yaml"]
    assert "add --set parameters.seed=null" in user(*later, code=2).stderr
    user(*later, "--set", "parameters.seed=null")
    assert [run["runtime_config"]["parameters"] for run in api.runs] == [{"name": "a"}]


def test_a_step_that_would_not_find_mlflow_is_named_before_the_training(api, user):
    variable = "steps.register-model.env.MLFLOW_TRACKING_URI"
    assert f"or set {variable}" in user("submit", SOURCE).stderr
    assert "MLflow" not in user("submit", SOURCE, "--set", f"{variable}={SERVER}").stderr
    secret = f"{variable.replace('env', 'secret_env')}=mlflow/uri"
    assert "MLflow" not in user("submit", SOURCE, "--set", secret).stderr
    said = user("submit", SOURCE, "--set", f"{variable}=sqlite:///a.db", code=2).stderr
    assert "would be on the step's own disk" in said and len(api.runs) == 3


@pytest.mark.slow
def test_on_vertex_nothing_else_could_name_mlflow(cloud, monkeypatch, capsys):
    user = vertex_user.User(cloud, monkeypatch, capsys)
    source = f"{ROOT}/tests/samples/nightly.py"
    assert "nothing says where MLflow is" in user("submit", source, code=2).stderr
    user("submit", source, "--set", "steps.register-model.image=my-team/steps:1")
    assert len(cloud.jobs) == 1


def test_registering_is_never_cached_and_what_is_added_to_it_is_not_compared():
    setups = []
    for target in ("vertex", "kubeflow"):
        trainpool.compile(nightly, {"target": target}, "x.yaml")
        pipeline = files.parse(Path("x.yaml").read_text(), "")
        setups.append(setups_of(pipeline, {})["register-model"])
        set_caching(pipeline, True)
        tasks = {task.name: task for task in pipeline.tasks}
        assert is_caching(tasks["train"]) and not is_caching(tasks["register-model"])
    assert setups[0] == setups[1]
