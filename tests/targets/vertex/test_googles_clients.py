"""Google's real client and real launcher, on a network that has only a stand-in server."""

import ctypes.util
import json
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from kfp import dsl

from tests.rigs import vertex_backend
from tests.rigs.google_cloud import BUCKET, PARENT
from tests.rigs.marks import repeats
from tests.rigs.processes import BIN, ROOT, Started, wait_for
from tests.samples.pipelines import simple

pytestmark = pytest.mark.slow
SIMPLE = f"{ROOT}/tests/samples/pipelines.py:simple"
ACCOUNT = "runs@the-project.iam.gserviceaccount.com"


def options(cloud):
    return ["-c", ROOT / "config/vertex.yaml", "--set", f"vertex.api_endpoint={cloud.url}"]


def command(cloud, *arguments):
    env = {**cloud.env(), "GCP_PROJECT": "the-project"}
    return Started(cloud.host.wrap([BIN / "trainpool", *arguments, *options(cloud)]), env)


@pytest.fixture
def here(cloud, user, monkeypatch):
    """The same command in this process."""

    def give(*arguments, code, env=None):
        for name, value in {"GCP_PROJECT": "the-project", **(env or {})}.items():
            monkeypatch.setenv(name, value)
        return user(*arguments, *options(cloud), code=code)

    return give


def test_submit_sends_every_setting_ctrl_c_detaches_and_cancel_stops(cloud, here):
    settings = {"service_account": ACCOUNT, "network": "projects/1/global/networks/n"}
    settings |= {"labels.team": "vision", "enable_caching": "false", "experiment": "trials"}
    flags = [part for key, value in settings.items() for part in ("--set", f"vertex.{key}={value}")]
    cloud.states = ["RUNNING"]
    done = command(cloud, "submit", SIMPLE, "--wait", "--param", "epochs=3", *flags)
    done.says("train: running").signal(signal.SIGINT)
    run_id = done.ends_with(130).stdout.strip()
    ((name, job),) = cloud.jobs.items()
    assert name == f"{PARENT}/pipelineJobs/{run_id}"
    assert f"locations/europe-west4/pipelines/runs/{run_id}?project=the-project" in done.stderr
    assert (job["serviceAccount"], job["network"]) == (ACCOUNT, settings["network"])
    assert job["labels"]["team"] == "vision" and job["runtimeConfig"]["parameterValues"] == {
        "epochs": 3
    }
    assert not job["pipelineSpec"]["root"]["dag"]["tasks"]["train"]["cachingOptions"]["enableCache"]
    assert (
        vertex_backend.payload_of(job["pipelineSpec"], "train")["job_spec"]["service_account"]
        == ACCOUNT
    )
    assert (
        cloud.seen("POST", "/contexts/trials:addContextChildren") and "warning" not in done.stderr
    )
    assert {call.method for call in cloud.calls if call.path.startswith("/storage")} == {"GET"}

    assert f"To stop it: trainpool cancel {run_id} -c " in done.stderr
    assert not cloud.seen("POST", ":cancel")
    assert here("cancel", run_id, "--json", code=0).json["state"] == "cancelled"
    assert len(cloud.seen("POST", f"{run_id}:cancel")) == 1
    assert f"Run {run_id}: cancelled" in here("status", run_id, code=1).stdout


def test_a_wait_outlasts_an_outage(cloud, here):
    cloud.states = ["RUNNING", "RUNNING", 503, "SUCCEEDED"]
    said = here("submit", SIMPLE, "--wait", code=0).stderr
    assert "train: running" in said and "train: succeeded" in said and "warning" not in said


def test_a_run_is_described_as_googles_sdk_would(cloud, user):
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import aiplatform, aiplatform_v1

    key = "projects/p/locations/l/keyRings/r/cryptoKeys/k"
    own = f"--set=vertex.encryption_spec_key_name={key}", "--set=vertex.labels.team=vision"
    user("submit", SIMPLE, "--param", "epochs=3", *own)
    (sent,) = (call.body for call in cloud.seen("POST", "/pipelineJobs"))
    Path("spec.json").write_text(json.dumps(json.loads(sent)["pipelineSpec"]))
    theirs = aiplatform.PipelineJob(
        "simple",
        "spec.json",
        pipeline_root=f"gs://{BUCKET}",
        parameter_values={"epochs": 3},
        encryption_spec_key_name=key,
        labels={"team": "vision"},
        project="the-project",
        location="europe-west4",
        credentials=AnonymousCredentials(),
    )
    assert aiplatform_v1.PipelineJob.from_json(sent) == theirs._gca_resource


def test_a_retry_never_starts_a_second_run_and_a_failure_exits_1(cloud, here):
    def fails_and_is_found_late(run):
        cloud.faults.append(("GET", run.id, 404))
        run.task("train").ends("FAILED", "replica 1 exited with 1")
        run.ends("FAILED")

    cloud.failures, cloud.script = [503, -503], fails_and_is_found_late
    done = here("submit", SIMPLE, "--wait", "--json", code=1)
    assert len(cloud.seen("POST", "/pipelineJobs")) == 3 and len(cloud.jobs) == 1
    assert "train: replica 1 exited with 1" in done.stderr and done.json["state"] == "failed"
    assert list(done.json["tasks"]) == ["train"]


def test_a_run_that_may_have_started_is_named(cloud, here):
    cloud.failures = [-503]
    cloud.script = lambda run: cloud.faults.append(("GET", run.id, 403))
    said = here("submit", SIMPLE, code=1).stderr
    (name,) = cloud.jobs
    assert f"may have started. Check with: trainpool status {name.rpartition('/')[2]}" in said


@pytest.mark.parametrize(
    ("failure", "arguments", "env", "code", "remedy"),
    [
        (403, [], {}, 1, "Your own account needs roles/aiplatform.user"),
        *repeats(
            (409, [], {}, 1, "refused (409)"),
            (429, [], {}, 1, "a quota in europe-west4 is used up"),
        ),
        (
            0,
            [],
            {"GOOGLE_APPLICATION_CREDENTIALS": "absent.json"},
            1,
            "gcloud auth application-default",
        ),
        (0, [], {"GCP_PROJECT": "other"}, 2, "gcloud storage buckets create gs://other-pipelines"),
        (0, ["--param", "epoch=3"], {}, 2, "Did you mean epochs"),
    ],
    ids=["403", "409", "quota", "credentials", "bucket", "parameter"],
)
def test_what_goes_wrong_gets_a_remedy(cloud, here, failure, arguments, env, code, remedy):
    cloud.failures = [failure]
    said = here("submit", SIMPLE, *arguments, env=env, code=code).stderr
    assert remedy in said and len(said.splitlines()) <= 2 and not cloud.jobs
    assert not (arguments and cloud.calls)


def test_a_refusal_of_the_runs_account_is_not_blamed_on_the_submitter(cloud, here):
    cloud.failures = [403]
    cloud.failure_message = "Permission 'aiplatform.metadataStores.get' denied on resource"
    said = here("submit", SIMPLE, env={"GCP_SERVICE_ACCOUNT": ACCOUNT}, code=1).stderr
    assert f"the-project --member serviceAccount:{ACCOUNT} --role roles/aiplatform.user" in said
    assert "Your own account" not in said


def test_a_projects_first_experiment_makes_its_metadata_store(cloud, here):
    cloud.has_metadata_store = False
    here("submit", SIMPLE, "--set", "vertex.experiment=trials", code=0)
    assert len(cloud.seen("POST", "/metadataStores")) == 1 and len(cloud.jobs) == 1
    assert not [call for call in cloud.calls if "/operations/" in call.path]


def test_a_missing_extra_is_named(cloud):
    absent = "google.cloud.aiplatform_v1"
    code = f"import sys; sys.modules[{absent!r}] = None; from trainpool.cli import main; main()"
    arguments = ["python3", "-c", code, "submit", SIMPLE, "-c", ROOT / "config/vertex.yaml"]
    done = Started(cloud.host.wrap(arguments), {**cloud.env(), "GCP_PROJECT": "the-project"})
    assert "its `vertex` extra" in done.ends_with(2).stderr


def test_googles_launcher_takes_our_arguments(cloud):
    shim = cloud.host.wrap(["python3", ROOT / "tests/rigs/google_launcher.py", cloud.address])
    launchers = Started(shim, cloud.env(), stdin=subprocess.PIPE)
    with launchers.process:
        launch(cloud, launchers, ["RUNNING", "SUCCEEDED"], code=0, workers=None)
        # How Vertex prints an integer is not known.
        launch(cloud, launchers, ["RUNNING", "FAILED"], code=1, workers=2.0)
        launch(cloud, launchers, ["RUNNING"], code=0, workers=2)


def launch(cloud, launchers, states, code, workers):
    """One that would stay RUNNING is cancelled."""
    number = len(cloud.jobs) + 1
    Path("gcp_resources").unlink(missing_ok=True)
    pool = {"machine_type": "g2-standard-24"}
    block = {
        "tasks": {"train": {}},
        "worker_pool": {"replica_count": {"parameter": "workers"} if workers else 2},
        "primary_pool": pool,
        "vertex": {"strategy": "spot"},
    }
    ir = vertex_backend.compile_to_ir(simple, block)
    container, given = (
        vertex_backend.container_of(ir, "train"),
        vertex_backend.executor_input(
            ir, "train", Path.cwd(), workers and {"trainpool-workers": workers}
        ),
    )
    cloud.states = list(states)
    words = [container["command"][-1], *vertex_backend.resolve(container["args"], given)]
    launchers.process.stdin.write(f"{json.dumps(words)}\n".encode())
    launchers.process.stdin.flush()
    if states == ["RUNNING"]:
        polls = f"/customJobs/{number}"
        wait_for(lambda: len(cloud.seen("GET", polls)) > 1, lambda: launchers.output)
        (launcher,) = psutil.Process(launchers.pid).children()
        launcher.send_signal(signal.SIGTERM)
    codes = re.findall(r"exit code (\S+)", launchers.says("exit code", number).stdout)
    assert int(codes[-1]) == code, launchers.output
    assert len(cloud.seen("POST", ":cancel")) == (states == ["RUNNING"])
    spec = cloud.jobs[f"{PARENT}/customJobs/{number}"]["jobSpec"]
    assert [
        (p["replicaCount"], p["machineSpec"]["acceleratorCount"]) for p in spec["workerPoolSpecs"]
    ] == [("1", 2), ("2", 2)]
    assert json.loads(spec["workerPoolSpecs"][1]["containerSpec"]["args"][0]) == given
    assert (
        spec["scheduling"]["strategy"] == "SPOT"
        and f"customJobs/{number}" in Path("gcp_resources").read_text()
    )


@dsl.container_component
def train():
    return dsl.ContainerSpec(
        image="python:3.11", command=["sh", "-c", 'echo "got $HF_TOKEN ${HF_TOKEN#s} $NCCL_NET"']
    )


def test_secrets_and_nccl_set_up_reach_every_rank(cloud):
    block = {"tasks": {"train": {}}, "replicas": 2, "nproc_per_node": 1, "launcher": "direct"}
    block |= {
        "secret_env": {"HF_TOKEN": "hf-token"},
        "service_account": ACCOUNT,
        "primary_pool": {"machine_type": "a3-ultragpu-8g"},
    }
    ir = vertex_backend.compile_to_ir(train, block)
    payload = vertex_backend.payload_of(
        ir, "train", vertex_backend.executor_input(ir, "train", Path.cwd())
    )
    env = {"GCE_METADATA_HOST": cloud.address, "TRAINPOOL_SECRET_MANAGER_URL": cloud.url}

    def start_all():
        job = vertex_backend.Job(payload)
        return [job.start(number, env, on=cloud.host) for number in range(2)]

    for machine in start_all():
        assert "roles/secretmanager.secretAccessor" in machine.ends_with(1).stderr
    cloud.secrets["projects/the-project/secrets/hf-token/versions/latest"] = b"s3cret $$"
    script = "mkdir -p /usr/local/gib/scripts; echo NCCL_NET=gIB > /usr/local/gib/scripts/set_nccl_env.sh"
    cloud.host.run("sh", "-ec", f"mount -t tmpfs none /usr/local; {script}")
    for machine in start_all():
        network = "gIB" if ctypes.util.find_library("ibverbs") else "Socket"
        assert f"got *** 3cret $$ {network}" in machine.ends_with(0).stdout
    library = "touch /usr/local/libibverbs.so.1; echo LD_LIBRARY_PATH=/usr/local"
    cloud.host.run("sh", "-ec", f"{library} >> /usr/local/gib/scripts/set_nccl_env.sh")
    for machine in start_all():
        assert "got *** 3cret $$ gIB" in machine.ends_with(0).stdout
