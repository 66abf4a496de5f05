"""`retry` is KFP's own where nothing has changed, and otherwise a new run that uses the cache."""

from pathlib import Path

import pytest

from tests.rigs.processes import overrides
from trainpool.ir import mark
from trainpool.ir.pipeline import Pipeline

PIPELINE = """\
from kfp import dsl, kubernetes

@dsl.component(base_image="python:3.11")
def load(rows: int) -> int:
    return rows

@dsl.component(base_image="python:3.11")
def train(rows: int, epochs: int):
    pass

@dsl.pipeline
def fit(rows: int = 9, epochs: int = 1):
    loaded = load(rows=rows).set_env_variable("SPLIT", "small")
    kubernetes.mount_pvc(train(rows=loaded.output, epochs=epochs), "data", "/shared")
"""
RESUMING = overrides(checkpoint_dir="/shared/checkpoints")


@pytest.fixture
def fail(api, user):
    def submit(*flags, pipeline=PIPELINE):
        Path("pipeline.py").write_text(pipeline)
        api.states, api.log = ["FAILED"], "[rank 1] out of memory\n"
        return user("submit", "pipeline.py", "--param", "epochs=3", *flags).stdout.strip()

    return submit


def tasks(request):
    both = request["pipeline_spec"]
    return {t.name: t for t in Pipeline(both["pipeline_spec"], both["platform_spec"]).tasks}


def uses_cache(task):
    return task.spec.get("cachingOptions", {}).get("enableCache", False)


def test_an_unchanged_run_goes_on_in_place_and_keeps_its_failed_pods_log(api, user, fail):
    run = fail(*RESUMING, "--set", "kubeflow.enable_caching=false")
    api.lost_answers = {("POST", ":retry"): [503]}
    done = user("retry", "last")
    assert done.stdout == f"{run}\n" and "warning" not in done.stderr
    assert len(api.runs) == len(api.seen("POST", ":retry")) == 1
    assert "is still running" in user("retry", run, code=2).stderr

    # The new pod has the name of the one that was deleted.
    api.states, api.log = ["SUCCEEDED"], lambda pod: f"{pod.key} is done\n"
    assert user("logs", run).lines == [
        "load | load is done",
        "train | [rank 1] out of memory",
        "train | train is done",
    ]
    found = user("status", run, "--json").json
    assert (found["tasks"]["train"]["state"], found["error"]) == ("succeeded", None)
    assert [each["task"] for each in found["executions"]] == ["load", "train", "train"]
    assert "nothing to retry" in user("retry", run, code=2).stderr

    (saved,) = Path(".trainpool/retried", run).glob("*.json")
    saved.write_text("{")
    assert user("status", run).stderr.count(f"{saved} is damaged") == 1


def test_nothing_is_retried_while_the_logs_cannot_be_saved(api, user, fail):
    run = fail()
    api.refusals = {("GET", ending): [403] * 9 for ending in ("/logs", ":read")}
    assert "nothing was retried" in user("retry", run, code=1).stderr
    api.refusals = {}
    Path(".trainpool/retried").touch()
    assert "a folder that you can write to" in user("retry", run, code=1).stderr
    assert not api.seen("POST", ":retry")


def test_a_cancelled_run_whose_pod_has_gone_is_retried(api, user, fail):
    run = fail()
    api.states = ["RUNNING"]
    user("cancel", run)
    api.states, api.log = ["FAILED"], lambda pod: None
    said = user("retry", run).stderr
    assert "cannot be saved" in said and "train cannot resume" in said
    api.states, api.log = ["SUCCEEDED"], "the new pod's\n"
    done = user("logs", run, "train")
    assert (
        done.lines == ["train | the new pod's"] and "gone when the run was retried" in done.stderr
    )


def test_with_set_a_new_run_has_another_size_and_the_rest_as_it_was(api, user, fail):
    first = fail(*RESUMING, "--set", "kubeflow.service_account=runner")
    api.states = ["FAILED", "FAILED", "SUCCEEDED"]
    done = user("retry", first, "--wait", *overrides(replicas=4))
    assert done.stdout == "run-2\n" and "warning" not in done.stderr
    old, new = api.runs
    assert mark.read(tasks(new)["train"]).plan["world_size"] == 8
    assert tasks(new)["load"].container == tasks(old)["load"].container
    assert uses_cache(tasks(new)["load"]) and not api.seen("POST", ":retry")
    for key in ("experiment_id", "service_account", "runtime_config"):
        assert new[key] == old[key]


def test_a_new_run_says_what_it_has_to_do_again(api, user, fail):
    first = fail()
    said = user("retry", first, "--param", "rows=5").stderr
    assert "load succeeded but will run again, because an input has changed" in said
    assert "train cannot resume, and will start from the beginning" in said
    assert api.runs[1]["runtime_config"]["parameters"] == {"epochs": 3, "rows": 5}

    # KFP's cache would not notice.
    Path("edited.py").write_text(PIPELINE.replace("small", "large"))
    said = user("retry", first, "--pipeline", "edited.py").stderr
    assert "load succeeded but will run again, because the code or the settings" in said
    assert not uses_cache(tasks(api.runs[2])["load"])


def test_checkpoints_in_the_workspace_do_not_reach_a_new_run(api, user, fail):
    config = "pipeline_config=dsl.PipelineConfig(workspace=dsl.WorkspaceConfig(size='1Gi'))"
    pipeline = PIPELINE.replace("@dsl.pipeline", f"@dsl.pipeline({config})")
    first = fail(*overrides(checkpoint_dir="/kfp-workspace/checkpoints"), pipeline=pipeline)
    said = user("retry", first, *overrides(replicas=4)).stderr
    assert "train cannot resume, since a new run gets an empty workspace" in said
    beside = PIPELINE.replace("/shared", "/kfp-workspace-2")
    first = fail(*overrides(checkpoint_dir="/kfp-workspace-2/checkpoints"), pipeline=beside)
    assert "cannot resume" not in user("retry", first, *overrides(replicas=4)).stderr


def test_another_account_or_a_withheld_workflow_needs_a_new_run(api, user, fail):
    fail()
    elsewhere = api.add_run("FAILED")
    said = user("retry", elsewhere, "--set", "kubeflow.service_account=runner").stderr
    assert "kubeflow.service_account is runner now. In the earlier run it was not set." in said
    assert api.runs[2]["service_account"] == "runner"
    api.has_v1 = False
    assert "To keep its logs, a new run starts" in user("retry", elsewhere).stderr
    assert api.runs[3]["pipeline_spec"] == api.runs[0]["pipeline_spec"]
    assert api.runs[3]["runtime_config"]["parameters"] == {"epochs": 3, "rows": 9}
    assert "--pipeline FILE" in user("retry", elsewhere, *overrides(replicas=4), code=2).stderr
    assert not api.seen("POST", ":retry")
