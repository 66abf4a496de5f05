"""`runs`, `status` and `submit --wait`, through Google's client."""

import json
from pathlib import Path

import pytest
from kfp import dsl

from tests.rigs.google_cloud import PARENT
from tests.rigs.google_runs import NUMBERED
from tests.rigs.marks import repeats
from tests.rigs.project import write_files
from tests.rigs.vertex_user import EXITED, spec_of
from tests.samples.pipelines import simple, train
from tests.samples.usage import PRICED, usage_line

pytestmark = pytest.mark.slow
SIMPLE = "tests.samples.pipelines:simple"
REPORT = [
    "train failed on rank 3 (replica 1): ValueError: shard 17 is unreadable",
    "  Traceback (most recent call last):",
    '    File "train.py", line 9, in train',
    "  ValueError: shard 17 is unreadable",
    "Stopped by trainpool: ranks 0-2.",
]


@dsl.pipeline
def sweep():
    with dsl.ParallelFor([5, 7]) as epochs:
        train(epochs=epochs)


def metrics(user, step, loss):
    point = json.dumps({"step": step, "loss": loss, "total_steps": 40})
    return f"[trainpool] metrics {user.cloud.now():.2f} {point}"


def test_runs_are_listed_newest_first_and_no_further_than_needed(cloud, user):
    assert "submitted from this folder" in user("status", "last", code=2).stderr
    for number, state in enumerate(["FAILED", "SUCCEEDED", "FAILED", "QUEUED", "CANCELLING"]):
        given = {"parameterValues": {"epochs": number, "hf_token": "s3cret-s3cret"}}
        run = cloud.add_run(f"run-{number}", spec_of(simple), runtimeConfig=given)
        run.job["state"] = f"PIPELINE_STATE_{state}"
        user.clock.sleep(60)
    cloud.page_size, cloud.faults = 2, [("GET", "/pipelineJobs", 429)]
    done = user("runs", "--json")
    assert [(r["id"], r["state"], r["parameters"]["epochs"]) for r in done.json["runs"]] == [
        ("run-4", "running", 4),
        ("run-3", "pending", 3),
        ("run-2", "failed", 2),
        ("run-1", "succeeded", 1),
        ("run-0", "failed", 0),
    ]
    assert done.json["runs"][0]["pipeline"] == "simple" and "s3cret" not in done.stdout

    def ids_and_requests(*flags):
        cloud.calls.clear()
        ids = [each["id"] for each in user("runs", "--json", *flags).json["runs"]]
        return ids, len(cloud.seen("GET", "/pipelineJobs"))

    assert ids_and_requests("--limit", 2) == (["run-4", "run-3"], 1)
    assert ids_and_requests("--state", "failed") == (["run-2", "run-0"], 1)
    assert ids_and_requests("--state", "running") == (["run-4"], 1)
    assert ids_and_requests("--state", "pending") == (["run-3"], 3)
    assert "pipelineSpec" not in cloud.calls[-1].query["readMask"].split(",")
    # The others may be a colleague's.
    write_files(".trainpool/submitted", {"run-3.json": "{}"})
    assert "Run run-3: pending" in user("status", "last").stdout


@pytest.mark.parametrize("form", ["nested", *repeats("repeated", "flat")])
def test_each_iteration_has_its_own_state_outputs_and_log(cloud, user, form):
    """Google does not say how a loop is listed."""
    run = cloud.add_run("sweep-1", spec_of(sweep))
    loop = form != "repeated" and run.task("for-loop-2", executor=None)
    for number, (epochs, state) in enumerate([(5, "SUCCEEDED"), (7, "FAILED")]):
        name = f"for-loop-2-iteration-{number}" if loop else "for-loop-2"
        parent = loop if form == "flat" else run.task(name, loop, executor=None).ends(state)
        task = run.task("train", parent, epochs=float(epochs)).prints(f"[rank 0] {epochs} epochs")
        task.ends(state, Output=20.0) if epochs == 5 else task.prints(*REPORT).ends(state, EXITED)
        user.clock.sleep(1)
    run.ends("FAILED", "The DAG failed because some tasks failed.")
    found = user("status", "sweep-1", "--json", code=1).json
    rows = found["tasks"]["train"]["iterations"]
    assert json.dumps([(row["parameters"], row["state"], row["outputs"]) for row in rows]) == (
        '[[{"epochs": 5}, "succeeded", {"Output": 20}], [{"epochs": 7}, "failed", {}]]'
    )
    assert found["error"].startswith(f"train[1: epochs=7]: {REPORT[0]}")
    logged = user("logs", "sweep-1", "train[0]").lines
    assert logged == ["train[0: epochs=5] | [rank 0] 5 epochs"]


def test_waiting_shows_progress_and_then_the_first_failure(cloud, user):
    def script(run):
        task = run.task("train", epochs=1)
        for step in (10, 20, 30):
            user.clock.after(2 * step, lambda s=step: task.prints(metrics(user, s, 1 / s)))

        def fail():
            task.prints("train was stopped by SIGTERM on replica 1.", replica="workerpool1-0")
            # The two streams are collected apart, and arrive after Vertex has ended the run.
            task.prints(*REPORT[:2], "[rank 0] saving", *REPORT[2:], late_s=12, severity="ERROR")
            task.ends("FAILED", EXITED)
            run.ends("FAILED", "The DAG failed because some tasks failed.")

        user.clock.after(70, fail)

    cloud.script = script
    done = user("submit", SIMPLE, "--wait", code=1)
    for line in (
        "step 10/40  loss 0.1",
        "step 20/40  loss 0.05  2.0 s/step  40s left",
        "step 30/40",
    ):
        assert done.stderr.count(f"train | {line}") == 1
    assert "\n".join([*REPORT, EXITED]) in done.stderr
    shown = user("status", "last", code=1).stdout
    assert all(line in shown for line in REPORT) and shown.index(REPORT[0]) < shown.index(EXITED)
    page = Path(user("report", "last").stdout.strip()).read_text()
    assert "shard 17 is unreadable" in page and "<svg" in page and "loss" in page


def test_waiting_and_the_report_say_where_the_time_went(cloud, user, few_polls):
    def script(run):
        task = run.task("train", epochs=1)
        # The runtime writes one as training starts, so the last is known to be on its way.
        task.prints(usage_line(task.detail["startTime"], 100, 20, 30, 0, 0, is_last=False))

        def succeed():
            line = usage_line(task.detail["startTime"], 100, 20, 30, 200, 40, slowest_rank=3)
            task.prints("[trainpool] warning: GPU 1 of replica 0 stood idle", line, late_s=5)
            task.ends("SUCCEEDED")
            run.ends("SUCCEEDED")

        user.clock.after(400, succeed)

    cloud.script = script
    assert user("submit", SIMPLE, "--wait").stderr.splitlines()[-4:] == [
        "Time of train: waiting 2m00s, set-up 40s, running 3m20s, lost to restarts 40s, "
        "0.16 GPU-hours",
        "  rank 3 held the others up",
        "  GPUs: NVIDIA L4, 87% busy, memory up to 20.0 GiB of 24.0 GiB",
        "warning: train: GPU 1 of replica 0 stood idle",
    ]
    assert "usage" not in user("logs", "last").stdout
    page = Path(user("report", "last").stdout.strip()).read_text()
    assert '"number">2m00s<' in page and "rank 3 held the others up" in page


def test_a_submitted_run_has_a_cost_and_gives_a_forecast(cloud, user, few_polls):
    def script(run):
        task = run.task("train", epochs=1)
        task.prints(usage_line(task.detail["startTime"], 0, 0, 30, 200, 0, **PRICED))
        user.clock.after(230, lambda: [task.ends("SUCCEEDED"), run.ends("SUCCEEDED")])

    cloud.script = script
    done = user("submit", SIMPLE, "--wait", "--json")
    assert done.json["tasks"]["train"]["cost"] == pytest.approx(2.3, abs=0.01)
    assert "Estimated cost: 2.30 EUR" in Path(user("report", "last").stdout.strip()).read_text()
    larger = "--set=distributed_training.replicas=4", "--set=prices.per_hour.default=18"
    (task,) = user("plan", SIMPLE, *larger, "--like=last", "--json").json["tasks"]
    (planned,) = (each for each in task["forecast"] if each["replicas"] == 4)
    assert (planned["seconds"], planned["cost"]) == pytest.approx((140, 2.8), rel=0.01)
    assert "changed" not in str(task["assumptions"])


def test_a_replica_that_died_without_a_report_is_quoted(cloud, user):
    run = cloud.add_run("run-1", spec_of(simple))
    task = run.task("train").prints("train failed on rank 0 (replica 0): in the first attempt")
    task.tries_again().prints("[rank 2] loading the model", replica="workerpool1-0")
    task.prints("train was stopped by SIGTERM on replica 0.")
    task.prints("The replica workerpool1-0 ran out of memory.", replica="service", severity="ERROR")
    task.ends("FAILED", "The job failed.")
    user.clock.ahead_s = 7200
    task.prints("[rank 2] allocating 80 GiB", replica="workerpool1-0", late_s=5)
    run.ends("FAILED")
    assert user("status", "run-1", "--json", code=1).json["error"].splitlines() == [
        "train: The job failed.",
        "The log of workerpool1-0 ends with:",
        "  [rank 2] loading the model",
        "  [rank 2] allocating 80 GiB",
        "Vertex logged: The replica workerpool1-0 ran out of memory.",
    ]


def test_the_job_is_found_behind_a_launcher_that_runs_as_a_container(cloud, user):
    run = cloud.add_run("run-1", spec_of(simple))
    launcher = run.task("train", executor="containerDetail")
    launcher.prints(f"Job {NUMBERED}/customJobs/42 is in a non-final state 3.")
    cloud.logging.write("42", "workerpool0-0", "[rank 1] step 1", *REPORT)
    launcher.ends("FAILED", EXITED)
    run.ends("FAILED")
    assert REPORT[0] in user("status", "run-1", code=1).stdout
    assert user("logs", "run-1", "--rank", 1).lines == ["train | [rank 1] step 1"]


def test_a_run_is_waited_for_even_if_its_logs_may_not_be_read(cloud, user):
    def script(run):
        task = run.task("train")
        user.clock.after(30, lambda: (task.ends("FAILED", EXITED), run.ends("FAILED")))

    cloud.script, cloud.faults = script, [("POST", "entries:list", 403)] * 9
    said = user("submit", SIMPLE, "--wait", code=1).stderr
    assert "no progress is shown" in said and f"{EXITED}\ncannot read the logs" in said
    assert "needs roles/logging.viewer on the-project" in said
    assert len(cloud.seen("POST", "entries:list")) == 2


def test_a_run_that_does_not_exist(cloud, user):
    for command in ("status", "logs", "cancel", "retry", "report"):
        said = user(command, "absent", code=2).stderr
        assert "no run absent in the-project, europe-west4" in said and "trainpool runs" in said
    assert "is not a Vertex run's id" in user("status", "../schedules", code=2).stderr
    elsewhere = f"{PARENT.replace('europe-west4', 'us-east1')}/pipelineJobs/absent"
    assert "the-project, us-east1" in user("status", elsewhere, code=2).stderr
