"""`retry` starts a new run, which Vertex's cache spares the tasks that had succeeded."""

import json
from pathlib import Path

import pytest

from tests.rigs import vertex_backend
from tests.rigs.processes import overrides
from tests.rigs.vertex_user import EXITED, spec_of
from tests.samples.pipelines import simple

pytestmark = pytest.mark.slow
ACCOUNT = "runs@the-project.iam.gserviceaccount.com"
PIPELINE = """\
from kfp import dsl

@dsl.component(base_image="python:3.11")
def load(rows: int) -> int:
    return rows

@dsl.component(base_image="python:3.11")
def train(rows: int, epochs: int):
    pass

@dsl.pipeline
def fit(rows: int = 9, epochs: int = 1):
    train(rows=load(rows=rows).output, epochs=epochs)
"""


def fail(run):
    run.task("load").ends("SUCCEEDED", Output=9)
    run.task("train").ends("FAILED", EXITED)
    run.ends("FAILED")


def requests(cloud):
    return [json.loads(call.body) for call in cloud.seen("POST", "/pipelineJobs")]


def executor(request, task):
    return vertex_backend.container_of(request["pipelineSpec"], task)


def submit(cloud, user, *flags):
    Path("pipeline.py").write_text(PIPELINE)
    cloud.script = fail
    return user("submit", "pipeline.py", "--param", "epochs=3", *flags).stdout.strip()


def test_a_retry_is_the_same_request_and_with_set_another_size(cloud, user):
    kept = ["--set", "vertex.labels.team=vision", "--set", f"vertex.service_account={ACCOUNT}"]
    first = submit(cloud, user, *kept, *overrides(checkpoint_dir="gs://b/checkpoints"))
    cloud.failures = [-503]
    done = user("retry", first)
    assert "warning" not in done.stderr and len(cloud.jobs) == 2
    assert [name.rpartition("/")[2] for name in cloud.jobs] == [first, done.stdout.strip()]
    assert requests(cloud)[1] == requests(cloud)[0]

    cloud.script = lambda run: run.ends("SUCCEEDED")
    done = user("retry", "last", "--wait", *overrides(replicas=4))
    old, new = requests(cloud)[0], requests(cloud)[-1]
    assert "warning" not in done.stderr and "succeeded" in done.stderr
    job = vertex_backend.payload_of(new["pipelineSpec"], "train")["job_spec"]
    assert [pool["replica_count"] for pool in job["worker_pool_specs"]] == [1, 3]
    assert executor(new, "load") == executor(old, "load")
    assert {**new, "pipelineSpec": None} == {**old, "pipelineSpec": None}
    assert "nothing to retry" in user("retry", done.stdout.strip(), code=2).stderr


def test_a_retry_says_what_it_has_to_do_again(cloud, user):
    first = submit(cloud, user)
    said = user("retry", first, "--param", "rows=5").stderr
    assert "load succeeded but will run again, because an input has changed" in said
    assert "train cannot resume, and will start from the beginning" in said
    assert requests(cloud)[1]["runtimeConfig"]["parameterValues"] == {"epochs": 3, "rows": 5}
    said = user("retry", first, "--set", "vertex.enable_caching=false").stderr
    assert "load succeeded but will run again, because caching is off" in said


def test_a_run_from_elsewhere_is_retried_as_it_is_with_the_account_that_is_given(cloud, user):
    own = {"labels": {"vertex-ai-pipelines-run-billing-id": "1", "a": "b"}, "network": "n"}
    run = cloud.add_run("run-1", spec_of(simple), scheduleName="schedules/1", **own)
    assert "is still running" in user("retry", "run-1", code=2).stderr
    run.ends("CANCELLED")
    said = user("retry", "run-1", "--set", f"vertex.service_account={ACCOUNT}").stderr
    assert f"vertex.service_account is {ACCOUNT} now. In the earlier run it was not set." in said
    same = {key: run.job[key] for key in ("displayName", "runtimeConfig", "network")}
    same["pipelineSpec"] = spec_of(simple)
    assert requests(cloud) == [{**same, "serviceAccount": ACCOUNT, "labels": {"a": "b"}}]
    assert "--pipeline FILE" in user("retry", "run-1", *overrides(replicas=4), code=2).stderr
