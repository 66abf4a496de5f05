"""Google's real client and real launcher, on a network that has only a stand-in server."""

import ctypes.util
import json
import signal
from pathlib import Path

import pytest
from kfp import dsl

from tests.rigs import vertex_backend
from tests.rigs.google_cloud import PARENT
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


def test_submit_sends_every_setting_and_waits(cloud):
    settings = {"service_account": ACCOUNT, "network": "projects/1/global/networks/n"}
    settings |= {"labels.team": "vision", "enable_caching": "false", "experiment": "trials"}
    flags = [part for key, value in settings.items() for part in ("--set", f"vertex.{key}={value}")]
    cloud.states = ["RUNNING"] * 6 + [503, "SUCCEEDED"]
    done = command(cloud, "submit", SIMPLE, "--wait", "--param", "epochs=3", *flags).ends_with(0)
    ((name, job),) = cloud.jobs.items()
    assert name == f"{PARENT}/pipelineJobs/{done.stdout.strip()}"
    assert "train: running" in done.stderr and "train: succeeded" in done.stderr
    assert (
        f"locations/europe-west4/pipelines/runs/{done.stdout.strip()}?project=the-project"
        in done.stderr
    )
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


def test_a_retry_never_starts_a_second_run_and_a_failure_exits_1(cloud, here):
    cloud.failures, cloud.states = [503, -503], ["FAILED"]
    done = here("submit", SIMPLE, "--wait", "--json", code=1)
    assert len(cloud.seen("POST", "/pipelineJobs")) == 3 and len(cloud.jobs) == 1
    assert "train: replica 1 exited with 1" in done.stderr and done.json["state"] == "failed"
    assert list(done.json["tasks"]) == ["train"]


def test_ctrl_c_detaches_and_cancel_stops(cloud, here):
    cloud.states = ["RUNNING"]
    waiting = command(cloud, "submit", SIMPLE, "--wait").says("train: running")
    waiting.signal(signal.SIGINT)
    run_id = waiting.ends_with(130).stdout.strip()
    assert f"To stop it: trainpool cancel {run_id} -c " in waiting.stderr
    assert not cloud.seen("POST", ":cancel")
    assert here("cancel", run_id, "--json", code=0).json["state"] == "cancelled"
    assert len(cloud.seen("POST", f"{run_id}:cancel")) == 1
    assert f"Run {run_id}: cancelled" in here("status", run_id, code=1).stdout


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
    absent = "google.cloud.aiplatform"
    code = f"import sys; sys.modules[{absent!r}] = None; from trainpool.cli import main; main()"
    arguments = ["python3", "-c", code, "submit", SIMPLE, "-c", ROOT / "config/vertex.yaml"]
    done = Started(cloud.host.wrap(arguments), {**cloud.env(), "GCP_PROJECT": "the-project"})
    assert "its `vertex` extra" in done.ends_with(2).stderr


@pytest.mark.parametrize(
    ("states", "code", "workers"),
    [
        (["RUNNING", "SUCCEEDED"], 0, None),
        # How Vertex prints an integer is not known.
        (["RUNNING", "FAILED"], 1, 2.0),
        (["RUNNING"], 0, 2),
    ],
    ids=["success", "failure", "cancel"],
)
def test_googles_launcher_takes_our_arguments(cloud, states, code, workers):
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
    shim = [
        "python3",
        ROOT / "tests/rigs/google_launcher.py",
        cloud.address,
        container["command"][-1],
    ]
    cloud.states = list(states)
    launcher = Started(
        cloud.host.wrap([*shim, *vertex_backend.resolve(container["args"], given)]), cloud.env()
    )
    if states == ["RUNNING"]:
        wait_for(lambda: len(cloud.seen("GET", "/customJobs/1")) > 1, lambda: launcher.output)
        launcher.signal(signal.SIGTERM)
    launcher.ends_with(code)
    assert len(cloud.seen("POST", ":cancel")) == (states == ["RUNNING"])
    spec = cloud.jobs[f"{PARENT}/customJobs/1"]["jobSpec"]
    assert [
        (p["replicaCount"], p["machineSpec"]["acceleratorCount"]) for p in spec["workerPoolSpecs"]
    ] == [("1", 2), ("2", 2)]
    assert json.loads(spec["workerPoolSpecs"][1]["containerSpec"]["args"][0]) == given
    assert (
        spec["scheduling"]["strategy"] == "SPOT"
        and "customJobs/1" in Path("gcp_resources").read_text()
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
