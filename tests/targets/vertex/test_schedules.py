"""`schedule`, through Google's client."""

import pytest

from tests.rigs.marks import repeats
from tests.rigs.processes import ROOT

pytestmark = pytest.mark.slow
SAMPLES = "tests.samples.pipelines"
CREATE = ["schedule", "create", f"{SAMPLES}:simple", "--cron", "0 3 * * mon-fri"]


def job_of(schedule):
    return schedule["createPipelineJobRequest"]["pipelineJob"]


def caching(schedule):
    spec = job_of(schedule)["pipelineSpec"]
    dags = [each["dag"] for each in (spec["root"], *spec["components"].values()) if "dag" in each]
    tasks = [task for dag in dags for task in dag["tasks"].values()]
    return {task.get("cachingOptions", {}).get("enableCache", False) for task in tasks}


def test_by_default_runs_do_not_overlap_catch_up_or_use_the_cache(cloud, user):
    nested = ["schedule", "create", f"{SAMPLES}:nested", "--cron", "0 3 * * mon-fri"]
    made = user(*nested, "--timezone", "asia/tokyo", "--param", "flag=false").stdout
    ((key, schedule),) = cloud.schedules.items()
    assert made.startswith(f"Schedule {key}: active") and made.count(" 03:00 JST") == 3
    assert schedule["cron"] == "CRON_TZ=Asia/Tokyo 0 3 * * 1-5"
    assert schedule["maxConcurrentActiveRunCount"] == "1" and not schedule["allowQueueing"]
    assert caching(schedule) == {False} and not cloud.jobs
    assert job_of(schedule)["runtimeConfig"]["parameterValues"] == {"flag": False}

    # Vertex refuses each repeat of a request whose answer was lost.
    cloud.faults = [("POST", ":pause", -503), ("POST", ":resume", -503)]
    paused = user("schedule", "pause", key, "--json").json
    assert (paused["state"], paused["next_times"], schedule["state"]) == ("paused", [], "PAUSED")
    assert user("schedule", "resume", key, "--json").json["state"] == "active"
    assert not schedule["catchUp"] and not cloud.faults
    assert user("schedule", "delete", key, "--json").json["state"] == "deleted"
    assert not cloud.schedules and user("schedule", "list").lines == ["There are no schedules."]


def test_a_registry_is_asked_in_each_run_whatever_the_config_says(cloud, user):
    create = ["schedule", "create", f"{ROOT}/tests/samples/nightly.py", "--cron", "0 3 * * *"]
    create.append("--param=registry=vertex")
    key = user(*create, "--cache", "--set", "vertex.enable_caching=true", "--json").json["id"]
    spec = job_of(cloud.schedules[key])["pipelineSpec"]
    tasks = spec["root"]["dag"]["tasks"] | spec["components"]["comp-for-loop-1"]["dag"]["tasks"]
    assert tasks["train"]["cachingOptions"]["enableCache"]
    assert not tasks["register-model"]["cachingOptions"].get("enableCache")


def test_each_default_can_be_changed(cloud, user):
    key = user(*CREATE, "--allow-overlap", "--catch-up", "--cache", "--json").json["id"]
    schedule = cloud.schedules[key]
    assert schedule["maxConcurrentActiveRunCount"] == "0" and schedule["allowQueueing"]
    assert True in caching(schedule) and schedule["cron"].startswith("CRON_TZ=UTC ")
    user("schedule", "pause", key)
    user("schedule", "resume", key)
    assert schedule["catchUp"]


def test_there_is_a_second_schedule_only_after_a_change(cloud, user):
    cloud.faults = [("POST", "/schedules", 503), ("POST", "/schedules", -503)]
    key = user(*CREATE, "--json").json["id"]
    assert user(*CREATE, "--json").json["id"] == key
    assert list(cloud.schedules) == [key] and len(cloud.seen("POST", "/schedules")) == 2
    done = user(*CREATE, "--json", "--set", "vertex.labels.team=vision")
    assert job_of(cloud.schedules[done.json["id"]])["labels"] == {"team": "vision"}
    assert f"simple also runs on the schedule {key}" in done.stderr


def test_a_twin_from_a_request_that_arrived_late_is_removed(cloud, user, monkeypatch):
    add = cloud.schedules.add
    monkeypatch.setattr(cloud.schedules, "add", lambda fields: add(fields) and add(fields))
    assert [user(*CREATE, "--json").json["id"]] == list(cloud.schedules)


def test_other_tools_schedules_and_those_that_do_not_exist(cloud, user):
    request = {"createPipelineJobRequest": {"pipelineJob": {"displayName": "theirs\x1b[2J"}}}
    for cron in ("1 * * * *", "TZ=Europe/Paris 0 0 L * *", "CRON_TZ=Mars/Base 0 0 * * *"):
        cloud.schedules.add({"displayName": "theirs", "cron": cron, **request})
    cloud.schedules.add({"cron": "0 0 * * *", "createNotebookExecutionJobRequest": {}})
    cloud.schedules["4003"]["state"], cloud.page_size = "COMPLETED", 2
    rows = user("schedule", "list", "--json").json["schedules"]
    assert sorted((s["id"], s["timezone"], s["state"], len(s["next_times"])) for s in rows) == [
        ("4001", "UTC", "active", 3),
        ("4002", "Europe/Paris", "active", 0),
        ("4003", "Mars/Base", "completed", 0),
    ]
    assert "theirs\\u001b" in user("schedule", "list").stdout
    assert "has completed" in user("schedule", "resume", "4003", code=2).stderr
    assert "runs no pipeline" in user("schedule", "delete", "4004", code=2).stderr
    for verb in ("pause", "resume", "delete"):
        said = user("schedule", verb, "99", code=2).stderr
        assert "no schedule 99 in the-project" in said and "trainpool schedule list" in said
    cloud.schedules.deletion_s = 3600
    assert "is still there" in user("schedule", "delete", "4002", code=1).stderr
    cloud.schedules.deletion_error = {"code": 9, "message": "It is in use"}
    assert "It is in use" in user("schedule", "delete", "4001", code=1).stderr
    assert len(cloud.schedules) == 4


@pytest.mark.parametrize(
    ("status", "remedy"),
    [(503, "the schedule may exist"), *repeats((403, "needs roles/aiplatform.user"))],
)
def test_a_creation_that_fails_says_so(cloud, user, status, remedy):
    cloud.faults = [("POST", "/schedules", status)] * 99
    done = user(*CREATE, code=1)
    assert remedy in done.stderr and not done.stdout
