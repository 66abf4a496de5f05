"""`submit --wait` tries the next choice when Vertex has no capacity, and for no other cause."""

import json
from pathlib import Path

import pytest

from tests.rigs import vertex_backend
from tests.rigs.vertex_user import EXITED
from tests.runtime.conftest import Scenario
from tests.samples.rewording import log_of, reworded  # noqa: F401
from tests.targets.vertex.test_retry import PIPELINE, executor, requests

pytestmark = pytest.mark.slow
STOCKOUT = "Resources are insufficient in region: europe-west4. Please try a different region."
QUOTA = (
    "The following quota metrics exceed quota limits: "
    "aiplatform.googleapis.com/custom_model_training_nvidia_a100_gpus"
)
MISSING = (
    "train failed: after 600 s (join_timeout) it was still waiting for replica 1 (not connected). "
    "Check that replica's log."
)
FALLBACKS = [
    {"vertex": {"strategy": "flex_start", "max_wait_duration": "15m"}},
    {"replicas": 3, "primary_pool": {"machine_type": "a2-highgpu-2g"}},
]


@pytest.fixture
def submit(cloud, user, few_polls):
    """Each course is that of `train` in one run. Later runs succeed."""

    def submit(*courses, flags=("--wait", "--json"), code=0, executor="customJobDetail"):
        Path("pipeline.py").write_text(PIPELINE)
        config, left = json.loads(Path("trainpool.yaml").read_text()), list(courses)
        config["distributed_training"] |= {
            "nproc_per_node": "auto",
            "primary_pool": {"machine_type": "a2-highgpu-1g"},
            "checkpoint_dir": "gs://b/checkpoints",
            "join_timeout": 600,
            "fallbacks": FALLBACKS,
        }
        Path("trainpool.yaml").write_text(json.dumps(config))

        def script(run):
            states = [task.answer("")[1]["state"] for task in cloud.tasks.values()]
            assert not {"JOB_STATE_PENDING", "JOB_STATE_QUEUED", "JOB_STATE_CANCELLING"} & {*states}
            run.task("load").ends("SUCCEEDED", Output=9)
            (left.pop(0) if left else succeeds)(run, run.task("train", executor=executor))

        cloud.script = script
        return user("submit", "pipeline.py", "--param", "epochs=3", *flags, code=code)

    return submit


def succeeds(run, train):
    train.ends("SUCCEEDED")
    run.ends("SUCCEEDED")


def fails(message, *log):
    def course(run, train):
        train.prints(*log).ends("FAILED", message)
        run.ends("FAILED")

    return course


def choices(cloud):
    jobs = [
        vertex_backend.payload_of(r["pipelineSpec"], "train")["job_spec"] for r in requests(cloud)
    ]
    return [
        (job["scheduling"]["strategy"], sum(p["replica_count"] for p in job["worker_pool_specs"]))
        for job in jobs
    ]


def test_each_choice_is_tried_in_turn_and_the_run_says_which_it_got(cloud, user, submit):
    done = submit(fails(STOCKOUT), fails(QUOTA))
    assert choices(cloud) == [("STANDARD", 2), ("FLEX_START", 2), ("STANDARD", 3)]
    first, _, last = requests(cloud)
    assert executor(last, "load") == executor(first, "load")
    assert "deploymentConfig" not in last["pipelineSpec"]
    ran = done.json["setups"]["train"]
    assert ran["replicas"] == 3 and "a2-highgpu-2g" in ran["hardware"]
    assert {**last, "pipelineSpec": None} == {**first, "pipelineSpec": None}
    assert "cannot resume" not in done.stderr and "will run again" not in done.stderr
    ids = [name.rpartition("/")[2] for name in cloud.jobs]
    assert done.json["id"] == ids[2] and done.json["state"] == "succeeded"
    (warning,) = user("status", ids[2], "--json").json["tasks"]["train"]["warnings"]
    assert warning.startswith("using fallback 2, on 3 x a2-highgpu-2g")
    assert f"for the first choice in run {ids[0]}: {STOCKOUT}" in warning
    assert f"for fallback 1 in run {ids[1]}: {QUOTA}" in warning
    assert "train: using fallback 1" in done.stderr and f"submitted {ids[1]}" in done.stderr


def test_a_fallback_is_told_what_the_choices_before_it_have_spent(cloud, submit):
    def preempted_after_two_hours(run, train):
        pools = [{"replicaCount": "1"}, {"replicaCount": "1"}]
        train.custom_job = {"jobSpec": {"workerPoolSpecs": pools}}
        train.custom_job |= {"startTime": "2026-12-01T10:00:00Z", "endTime": "2026-12-01T12:00:00Z"}
        fails(STOCKOUT)(run, train)

    limit, price = "--set=distributed_training.max_cost", "--set=prices.per_hour.default=3"
    submit(*[preempted_after_two_hours] * 2, flags=["--wait", price, f"{limit}=100"])
    tasks = [r["pipelineSpec"]["root"]["dag"]["tasks"]["train"] for r in requests(cloud)]
    spent = [task["inputs"]["parameters"].get("trainpool-spent") for task in tasks]
    assert spent == [None, *({"runtimeValue": {"constant": n}} for n in ("12.0", "24.0"))]
    done = submit(preempted_after_two_hours, flags=["--wait", price, f"{limit}=10"], code=1)
    assert "has spent its max_cost" in done.stderr and len(requests(cloud)) == 4


def test_a_run_fails_once_no_choice_is_left(cloud, submit):
    done = submit(*[fails(STOCKOUT)] * 3, flags=["--wait"], code=1)
    said = done.stderr
    assert done.lines[-1] == list(cloud.jobs)[-1].rpartition("/")[2]
    # The summary has every cause so far, which no earlier line does.
    assert any("the first choice" in at and "for fallback 1" in at for at in said.splitlines())
    assert len(cloud.jobs) == 3 and f"failed: train: {STOCKOUT}" in said


@pytest.mark.parametrize(
    "course",
    [
        fails(EXITED, "train failed: rank 0 raised", f"RuntimeError: {STOCKOUT}"),
        fails(f"{EXITED} Its log ends with: {QUOTA}"),
        fails("The replica workerpool0-0 ran out of memory."),
        fails(EXITED, "train failed: rank 1 exited with 1", MISSING.removeprefix("train failed")),
        fails(EXITED, MISSING.replace("not connected", "setting up")),
        lambda run, train: (train.ends("CANCELLED", STOCKOUT), run.ends("CANCELLED")),
        lambda run, train: (run.task("load").ends("FAILED", EXITED), fails(STOCKOUT)(run, train)),
    ],
    ids=["raised", "quoted", "memory", "crashed first", "slow set-up", "cancelled", "other task"],
)
def test_no_other_cause_falls_back(cloud, submit, course):
    submit(course, code=1)
    assert len(cloud.jobs) == 1


def test_a_detached_run_gets_the_first_choice_only(cloud, user, submit):
    run = submit(fails(STOCKOUT), flags=[]).stdout.strip()
    assert STOCKOUT in user("status", run, code=1).stdout
    assert len(cloud.jobs) == 1
    assert "gets the first choice only" in " ".join(user("plan", "pipeline.py").stdout.split())


@pytest.mark.parametrize(("waited_s", "runs"), [(910, 3), (60, 2)])
def test_missing_replicas_and_a_flex_start_that_ran_out_fall_back(
    cloud, user, submit, waited_s, runs
):
    def expires(run, train):
        train.custom_job["state"] = "JOB_STATE_PENDING"
        user.clock.after(
            waited_s, lambda: (train.custom_job.clear(), fails("It ended.")(run, train))
        )

    said = submit(fails(EXITED, MISSING), expires, code=0 if runs == 3 else 1).stderr
    assert len(cloud.jobs) == runs and "Cancelling" not in said
    assert "replica 1 (not connected)" in said
    assert ("after 900 s (max_wait_duration)" in said) == (runs == 3)


@pytest.mark.parametrize("kind", ["customJobDetail", "containerDetail"])
def test_a_job_that_only_waits_is_stopped_before_the_next_starts(cloud, user, submit, kind):
    cancelled_at = []

    def waits(run, train):
        if kind == "containerDetail":
            train.launches()
        train.custom_job["state"] = "JOB_STATE_QUEUED"
        # The job outlasts its run.
        train.when_job_cancelled = lambda: user.clock.after(120, train.custom_job.clear)

        def cancel():
            cancelled_at.append(user.clock.monotonic())
            user.clock.after(20, lambda: (train.ends("CANCELLED"), run.ends("CANCELLED")))

        run.when_cancelled = cancel

    said = submit(waits, executor=kind).stderr
    assert choices(cloud) == [("STANDARD", 2), ("FLEX_START", 2)]
    assert len(cancelled_at) == 1 and 600 <= cancelled_at[0] < 700
    assert "its job had no machines after 600 s (join_timeout)" in said


def test_nothing_starts_beside_a_job_that_will_not_stop(cloud, submit):
    def lingers(run, train):
        fails(STOCKOUT)(run, train)
        train.custom_job["state"] = "JOB_STATE_PENDING"

    said = submit(lingers, flags=["--wait"], code=1).stderr
    assert len(cloud.jobs) == 1 and "gcloud ai custom-jobs cancel projects/" in said


@pytest.mark.parametrize("busy", ["its job", "another task"])
def test_a_run_in_which_something_runs_is_not_cancelled(cloud, user, submit, busy):
    def course(run, train):
        if busy == "another task":
            train.custom_job["state"] = "JOB_STATE_QUEUED"
            run.task("load")
        user.clock.after(900, lambda: succeeds(run, train))

    submit(course)
    assert len(cloud.jobs) == 1 and not cloud.seen("POST", ":cancel")


@pytest.mark.parametrize(("job_said", "runs"), [(STOCKOUT, 2), (EXITED, 1), (None, 2)])
def test_behind_a_launcher_the_cause_is_that_of_its_job(cloud, submit, job_said, runs):
    def course(run, launcher):
        if job_said:
            launcher.launches().custom_job["error"] = {"message": job_said}
        fails(EXITED, f"RuntimeError: {job_said or QUOTA}")(run, launcher)

    submit(course, executor="containerDetail", code=2 - runs)
    assert len(cloud.jobs) == runs
    searches = [json.loads(call.body)["filter"] for call in cloud.seen("POST", "/entries:list")]
    assert searches and all("imestamp>=" in search for search in searches)


@pytest.mark.usefixtures("reworded")
@pytest.mark.parametrize("missing", [1, 0, None], ids=["a worker", "the primary", "nobody"])
def test_the_cause_decides_whatever_the_runtime_calls_it(cloud, submit, missing):
    patience = {} if missing is None else {"join_timeout": 1}
    job = Scenario({"1": "raise_error"}, launcher="direct", nproc_per_node=1, **patience)
    started = {number: job.start(number) for number in (0, 1) if number != missing}
    logs = {number: log_of(machine) for number, machine in started.items()}

    def course(run, train):
        for number, log in logs.items():
            train.prints(*log, replica=f"workerpool{number}-0")
        # In an earlier release's words, which count for nothing beside a verdict.
        fails(EXITED, *([MISSING] if missing is None else []))(run, train)

    done = submit(course, code=1 if missing is None else 0)
    assert len(cloud.jobs) == (1 if missing is None else 2)
    if missing is None:
        assert done.json["error"].startswith("train broke on rank 1 (replica 1): ")
