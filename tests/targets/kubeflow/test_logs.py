"""`logs`, against servers that give only whole logs, and pods whose logs rotate or go."""

import json
import random

import pytest

from tests.rigs.kubeflow_user import FAILED, RUNNING, SAMPLES, SUCCEEDED
from tests.rigs.marks import repeats

BEFORE = """\
time="2026-01-02T03:04:05.000Z" level=info msg="capturing logs" argo=true
I0102 03:04:05.000001      19 launcher_v2.go:90] input ComponentSpec:{
  "executorLabel": "exec-train"
}
"""
AFTER = "I0102 04:00:00.000001      19 launcher_v2.go:188] publish success.\n"
TORCHS = "W0102 03:04:06.000001 7 torch/distributed/run.py:793] a warning"


def followed(api, user, *downloads):
    """The pod gives each in turn, and its run ends with the last."""
    api.states, left = ["RUNNING"] * (len(downloads) - 1) + ["SUCCEEDED"], list(downloads)
    api.has_launcher, api.log = False, lambda pod: left.pop(0)
    done = user("logs", user.submit(), "train", "-f")
    assert not left
    return [line.removeprefix("train | ") for line in done.lines], done.stderr


@pytest.mark.parametrize("is_ui", [True, False], ids=["ui", "api"])
def test_logs_by_task_and_rank(api, user, is_ui):
    own = f"[rank 0] same\n[rank 0] same\n[rank 2] é\r\n[rank 3] last\n{TORCHS}\n"
    logs = {"train": ["[rank 0] first attempt\n", BEFORE + own + AFTER], "report": ["no end"]}
    api.is_ui, api.log = is_ui, lambda pod: logs[pod.key][pod.attempt]
    api.outcomes = {"train": [FAILED, SUCCEEDED]}
    run = user.submit()
    assert user("logs", run).stdout.split("\n") == [
        "train | [rank 0] first attempt",
        *["train | [rank 0] same"] * 2,
        "train | [rank 2] é",
        "train | [rank 3] last",
        f"train | {TORCHS}",
        "report | no end",
        "",
    ]
    assert user("logs", run, "report", "--rank", 0).lines == ["report | no end"]
    assert user("logs", "last", "train", "--rank", 3).lines == ["train | [rank 3] last"]
    assert "no task trian. Did you mean train?" in user("logs", run, "trian", code=2).stderr
    assert "Its ranks are 0 to 3" in user("logs", run, "train", "--rank", 4, code=2).stderr

    logs["report"] = [None]
    done = user("logs", run, "report")
    assert not done.stdout and "the log of report cannot be read to its end" in done.stderr


@pytest.mark.parametrize(
    ("seed", "is_ui"), [(0, True), (1, False), *repeats(*((n, n % 2) for n in range(2, 8)))]
)
def test_following_loses_and_repeats_no_line(api, user, seed, is_ui):
    chance = random.Random(seed)
    lines = [
        [f"[rank {n // 2 % 4}] é {attempt} {n // 2}" for n in range(150)] for attempt in (0, 1)
    ]
    whole = [(BEFORE + "\n".join(own) + "\n" + AFTER).encode() for own in lines]
    sizes = [0, 0]

    def log(pod):
        """It ends anywhere, even within a letter."""
        if pod.node["phase"] != "Running":
            return whole[pod.attempt]
        sizes[pod.attempt] += chance.choice([0, 1, 50, 333])
        return None if chance.random() < 0.2 else whole[pod.attempt][: sizes[pod.attempt]]

    api.is_ui, api.has_launcher, api.log = is_ui, False, log
    api.states = [
        "PENDING",
        ("RUNNING", {"train": ("Pending", "")}),
        *[("RUNNING", {})] * 8,
        503,
        ("RUNNING", {"train": [FAILED, (None, "")]}),
        *[("RUNNING", {"train": [FAILED, RUNNING]})] * 8,
        ("SUCCEEDED", {"train": [FAILED, SUCCEEDED]}),
    ]
    api.refusals = {("GET", "/logs" if is_ui else "/log"): [None, 429, 502]}
    done = user("logs", user.submit(), "train", "-f", "--json")
    found = [f"[rank {each['rank']}] {each['text']}" for each in map(json.loads, done.lines)]
    assert found == lines[0] + lines[1]
    assert done.stderr == "run the-run succeeded\n"


def test_the_place_is_kept_when_the_archive_takes_over(api, user):
    from_archive = BEFORE + "b\na\n\nc\n"
    lines, said = followed(api, user, BEFORE + "a\nb\n\n", BEFORE + "a\n", from_archive)
    assert lines == ["a", "b", "", "c"] and "warning" not in said


def test_a_rotation_repeats_nothing_and_is_told(api, user):
    downloads = BEFORE + "a\nb\n", "", "c\n", "c\nd\n", BEFORE + "a\nb\nc\nd\ne\n"
    lines, said = followed(api, user, *downloads)
    assert lines == list("abcde") and said.count("Kubernetes has rotated its log") == 1


def test_a_log_that_was_rotated_before_the_first_read_is_told(api, user):
    api.states, api.has_launcher, api.log = ["RUNNING"], False, "line 95232\n"
    done = user("logs", user.submit(), "train")
    assert done.lines == ["train | line 95232"] and "its first lines are missing" in done.stderr


def test_a_pod_that_argo_makes_again_is_no_rotation(api, user):
    again = BEFORE.replace("03:04:05", "03:09:00")
    lines, said = followed(api, user, BEFORE + "a\nb\n", again + "a\n", again + "a\nb\nc\n")
    assert lines == list("ababc") and "started the step again" in said and "rotated" not in said


@pytest.mark.parametrize("is_ui", [True, False], ids=["ui", "api"])
def test_the_log_and_the_traceback_outlive_the_pod(api, user, is_ui):
    api.is_ui, api.keeps_pods, api.states = is_ui, False, ["FAILED"]
    api.log = "".join(f"line {n}\n" for n in range(30_000)) + "KeyError: 'shard 17'\n"
    done = user("logs", user.submit(), "train")
    assert len(done.lines) == 30_001 and "warning" not in done.stderr
    assert "train: KeyError: 'shard 17'" in user("status", "last", code=1).stdout


def test_a_long_log_is_fetched_less_often(api, user):
    log = BEFORE + f"{'x' * 1023}\n" * 5 * 1024
    lines, _ = followed(api, user, log, f"{log}end\n")
    assert len(lines) == 5 * 1024 + 1 and user.clock.monotonic() >= 5


def test_logs_that_may_not_be_read_are_an_error(api, user):
    api.refusals = {("GET", "/logs"): [403], ("GET", ":read"): [403]}
    said = user("logs", user.submit(), code=1).stderr
    assert "answered 403" in said and "Check kubeflow.namespace" in said


def test_the_run_says_which_choice_it_got(api, user):
    said = "using fallback 1, with 4 replicas. There was no room for the first choice: replica 1."
    logs = {"train": f"[trainpool] warning: {said}\n[rank 7] trained\n"}
    api.log = lambda pod: logs.get(pod.key, "")
    fallbacks = "distributed_training.fallbacks=[{replicas: 4}]"
    done = user("submit", f"{SAMPLES}:simple", "--set", fallbacks, "--wait", "--json")
    task = done.json["tasks"]["train"]
    assert f"train: {said}" in done.stderr
    assert (task["warnings"], task["world_size"]) == ([said], None)
    assert said in user("logs", "last").stdout
    assert user("logs", "last", "train", "--rank", 7).lines == ["train | [rank 7] trained"]
