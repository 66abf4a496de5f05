"""`runs`, `status`, `cancel`, `report` and `submit --wait`, through kfp.Client."""

import json
from pathlib import Path

import pytest

import trainpool
from tests.rigs.kubeflow_user import FAILED, RUNNING, SAMPLES, SUCCEEDED
from tests.rigs.kubernetes.argo import CACHED, NAME, stamp
from tests.rigs.marks import repeats
from tests.samples.usage import PRICED, usage_line
from tests.targets.kubeflow import test_endings as endings

REPORT = [
    "train failed on rank 3 (replica 1): ValueError: shard 17 is unreadable",
    "  Traceback (most recent call last):",
    '    File "train.py", line 9, in train',
    "  ValueError: <b>shard 17</b> is unreadable",
]
POINT = '{"step": 3, "loss": 0.5}'
SWEEP = """\
from kfp import dsl

@dsl.component(base_image="python:3.11")
def train(epochs: int, rate: float, model: dsl.Output[dsl.Model]):
    pass

@dsl.pipeline
def sweep():
    with dsl.ParallelFor([5, 7]) as epochs:
        train(epochs=epochs, rate=1.0).set_retry(1)
"""


def text(*lines):
    return "".join(f"{line}\n" for line in lines)


def test_runs_are_listed_newest_first_and_no_further_than_needed(api, user):
    assert "submitted from this folder" in user("status", "last", code=2).stderr
    assert user("runs", "--json").json == {"runs": []}
    api.set_state(user.submit(), "SUCCEEDED")
    for number, state in enumerate(["FAILED", "FAILED", "PENDING", "CANCELING"], 2):
        given = {"parameters": {"epochs": float(number), "hf_token": "s3cret-s3cret"}}
        api.add_run(state, terminated=number in (3, 5), runtime_config=given)
    api.page_size, api.has_empty_pages, api.refusals = 2, True, {("GET", "/runs"): [429, 429]}
    done = user("runs", "--json")
    runs = done.json["runs"]
    assert json.dumps([(r["id"], r["state"], r["parameters"]["epochs"]) for r in runs]) == (
        '[["run-5", "running", 5], ["run-4", "pending", 4], ["run-3", "cancelled", 3], '
        '["run-2", "failed", 2], ["the-run", "succeeded", 1]]'
    )
    assert runs[0]["pipeline"] == "simple" and "s3cret" not in done.stdout
    assert [bool(run["finished"]) for run in runs] == [False, False, True, True, True]
    api.has_empty_pages = False

    def ids_and_requests(*flags):
        api.calls.clear()
        ids = [each["id"] for each in user("runs", "--json", *flags).json["runs"]]
        return ids, len(api.seen("GET", "/runs"))

    assert ids_and_requests("--limit", 2) == (["run-5", "run-4"], 1)
    assert ids_and_requests("--state", "failed") == (["run-2"], 1)
    assert ids_and_requests("--state", "cancelled") == (["run-3"], 1)
    assert ids_and_requests("--state", "running") == (["run-5"], 1)
    assert ids_and_requests("--state", "pending") == (["run-4"], 3)
    api.states = ["CANCELING"]
    # The newer ones are a colleague's.
    assert trainpool.get_run("last").id == "the-run"

    # Only the Workflow tells that run-3 was cancelled.
    api.refusals = {("GET", "/v1beta1/runs/run-3"): [503] * 99}
    assert "answered 503" in user("runs", code=1).stderr
    api.refusals = {("GET", "/runs"): [429] * 99}
    assert "answered 429" in user("runs", code=1).stderr


@pytest.mark.parametrize(
    ("has_workflow", "is_2_17"),
    [(True, True), (False, True), (False, False), *repeats((True, False))],
)
def test_each_iteration_has_its_own_state_and_log(api, user, has_workflow, is_2_17):
    Path("sweep.py").write_text(SWEEP)
    user("submit", "sweep.py")
    api.has_v1, api.is_2_17, api.compresses = has_workflow, is_2_17, True
    api.states, api.outcomes = ["FAILED"], {"train[0]": [FAILED, SUCCEEDED]}
    api.log = lambda pod: text(
        f"[rank 0] attempt {pod.attempt} of {pod.key}", *REPORT * (pod.key == "train[1]")
    )
    found = user("status", "last", "--json", code=1).json
    rows = found["tasks"]["train"]["iterations"]
    assert json.dumps([(row["parameters"], row["state"]) for row in rows]) == (
        '[[{"epochs": 5, "rate": 1.0}, "succeeded"], [{"epochs": 7, "rate": 1.0}, "failed"]]'
    )
    if has_workflow:
        assert rows[0]["outputs"]["model"]["uri"].endswith("/train/0/model")
    *lines, last = found["error"].removeprefix("train[1: epochs=7]: ").split("\n  ")
    assert lines == REPORT and last.startswith(f"That was in the pod {NAME}-")
    assert user("logs", "last", "train[0]").lines == [
        f"train[0: epochs=5] | [rank 0] attempt {attempt} of train[0]" for attempt in (0, 1)
    ]
    assert "It has train[0: epochs=5]" in user("logs", "last", "train[2]", code=2).stderr


@pytest.mark.parametrize("has_workflow", [True, False])
def test_tasks_are_found_in_exit_handlers_conditions_and_sub_pipelines(api, user, has_workflow):
    user.submit("nested")
    api.has_v1, api.log = has_workflow, lambda pod: text(pod.key)
    api.outcomes = {"train-2[0]": CACHED}
    done = user("logs", "last")
    assert sorted(done.lines) == [
        "inner/train | train",
        "report | report",
        "train | train",
        "train-2[1: epochs=2] | train-2[1]",
    ]
    assert done.stderr == "train-2[0: epochs=1]: its outputs and its log are an earlier run's\n"


def test_a_submitted_run_has_a_cost_and_gives_a_forecast(api, user):
    api.log = lambda pod: text(usage_line(stamp(0), 0, 0, 30, 200, 0, **PRICED))
    size = "--set=distributed_training.nproc_per_node=2"
    done = user("submit", f"{SAMPLES}:simple", size, "--wait")
    assert "Estimated cost: 2.30 EUR" in done.stderr
    larger = size, "--set=distributed_training.replicas=4", "--like=last", "--json"
    (task,) = user("plan", f"{SAMPLES}:simple", *larger).json["tasks"]
    assert {each["replicas"]: each["seconds"] for each in task["forecast"]}[4] == 140
    assert "changed" not in str(task["assumptions"])


def test_waiting_shows_progress_and_then_the_first_failure(api, user, monkeypatch):
    # Still often enough to see each point by itself.
    monkeypatch.setattr("trainpool.runs.handle._MAX_POLL_S", 8.0)
    written, evicted = [], ("Failed", "pod deleted")

    def fail():
        line = usage_line(stamp(0), 0, 20, 30, 200, 40, slowest_rank=3)
        written.extend([*REPORT, line, "Error: exit status 1"])
        api.states, api.outcomes = ["FAILED"], {"train": [evicted, FAILED]}

    for step in (10, 20, 30):
        point = json.dumps({"step": step, "loss": 1 / step, "total_steps": 40})
        line = f"[trainpool] metrics {1767323045 + 2 * step}.00 {point}"
        user.clock.after(2 * step, lambda line=line: written.append(line))
    user.clock.after(5, lambda: api.outcomes.update(train=[evicted, RUNNING]))
    user.clock.after(75, fail)
    api.states = ["PENDING", "RUNNING"]
    api.log = lambda pod: text(*written) if pod.attempt else ""
    done = user("submit", f"{SAMPLES}:simple", "--wait", code=1)
    for line in ("step 10/40  loss 0.1", "step 20/40  loss 0.05  2.0 s/step  40s left", "step 30"):
        assert done.stderr.count(f"train | {line}") == 1
    assert "\n  ".join(REPORT) in done.stderr and "exit status" not in done.stderr
    assert "Time of train: waiting 20s" in done.stderr
    assert "running 3m20s, lost to restarts 40s" in done.stderr
    shown = user("status", "last", code=1).stdout
    assert all(line in shown for line in REPORT) and "usage" not in shown + done.stderr
    page = Path(user("report", "last").stdout.strip()).read_text()
    assert "&lt;b&gt;shard 17" in page and "<svg" in page and "loss" in page
    assert "pod deleted" in page and "rank 3 held the others up" in page


@pytest.mark.slow
@pytest.mark.repeat
@pytest.mark.xdist_group("kubernetes")
def test_a_launcher_steps_own_log_gives_the_ranks_the_progress_and_the_cause(api, user, kfp):
    code = (
        f"print({POINT!r}, file=open(os.environ['TRAINPOOL_METRICS_LOG'], 'a'), flush=True); "
        f"{endings.FOR_EVER} if rank else {{}}['shard 17']"
    )
    step = kfp.start(endings.train, endings.block("job"), code=code)
    api.states, api.log = ["FAILED"], step.ends_with(1).log
    cause = user("status", user.submit(), "--json", code=1).json["error"].splitlines()
    assert cause[0] == "train failed on rank 0 (replica 0): KeyError: 'shard 17'"
    assert any("Traceback" in line for line in cause)
    shown = user("logs", "last", "train", "--rank", 0).stdout
    assert shown.count("[rank 0] training") == 1 and "[rank 1]" not in shown
    assert "train | step 3  loss 0.5" in shown


def test_a_run_is_waited_for_even_if_its_logs_may_not_be_read(api, user):
    api.states = ["RUNNING", "RUNNING", "FAILED"]
    api.refusals = {("GET", ending): [403] * 9 for ending in ("/logs", ":read")}
    said = user("submit", f"{SAMPLES}:simple", "--wait", code=1).stderr
    assert "no progress is shown" in said and "train: Error (exit code 1)\n  That was in" in said
    done = user("report", "last")
    assert "the report lacks the curves" in done.stderr and Path(done.stdout.strip()).exists()


def test_cancel_stops_only_a_run_that_goes_on(api, user):
    api.states, api.lost_answers = ["RUNNING"], {("POST", ":terminate"): [503]}
    user.submit()
    assert "The run is being stopped" in user("cancel", "last").stderr
    api.states = ["FAILED"]
    found = user("cancel", "last", "--json").json
    assert (found["state"], found["tasks"]["train"]["state"]) == ("cancelled", "cancelled")
    assert len(api.seen("POST", ":terminate")) == 2


def test_a_run_that_does_not_exist(api, user):
    for command in ("status", "logs", "cancel", "retry", "report"):
        said = user(command, "absent", code=2).stderr
        assert f"{api.url} has no run absent. `trainpool runs` shows the ids" in said
    assert "is not a Kubeflow run's id" in user("status", "../recurringruns", code=2).stderr
