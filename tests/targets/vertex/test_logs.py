"""`logs`, against a Cloud Logging whose entries are late, out of order and in short pages."""

import json
import random

import pytest

from tests.rigs.google_logging import READS_A_MINUTE
from tests.rigs.marks import repeats
from tests.rigs.vertex_user import spec_of
from tests.samples.pipelines import simple

pytestmark = pytest.mark.slow


@pytest.fixture
def run(cloud, user):
    return cloud.add_run("run-1", spec_of(simple))


def test_logs_by_task_and_rank(cloud, user, run):
    cloud.add_run("other", spec_of(simple)).task("train").prints("[rank 0] another run's")
    train = run.task("train").prints("Job is running.", replica="service")
    train.prints("[rank 0] first attempt").tries_again().prints("[rank 0] same", "[rank 0] same")
    train.prints("[rank 2] é\r\n[rank 3] two in one", replica="workerpool1-0").ends("SUCCEEDED")
    run.task("report").prints({"accuracy": 0.9}).ends("SUCCEEDED")
    run.ends("SUCCEEDED")
    user.clock.sleep(3 * 86400)
    cloud.logging.page_size, cloud.logging.has_gaps = 2, True
    assert user("logs", "run-1").lines == [
        "train | Job is running.",
        "train | [rank 0] first attempt",
        *["train | [rank 0] same"] * 2,
        "train | [rank 2] é",
        "train | [rank 3] two in one",
        'report | {"accuracy": 0.9}',
    ]
    assert user("logs", "run-1", "report").lines == ['report | {"accuracy": 0.9}']
    assert user("logs", "run-1", "train", "--rank", 3).lines == ["train | [rank 3] two in one"]
    assert "no task trian. Did you mean train?" in user("logs", "run-1", "trian", code=2).stderr
    assert "Its ranks are 0 to 3" in user("logs", "run-1", "train", "--rank", 4, code=2).stderr


@pytest.mark.parametrize(
    ("seed", "ahead_s"), [(0, 600), (1, -600), *repeats(*((seed, 0) for seed in range(2, 8)))]
)
def test_following_loses_and_repeats_no_line(cloud, user, run, seed, ahead_s):
    chance, written, end_s, tasks = random.Random(seed), [], 200, [run.task("train")]

    def write():
        # The last ones are found up to 14 s after the end.
        left_s, rank = end_s + 14 - user.clock.monotonic(), chance.randrange(4)
        late_s = min(left_s, chance.choice([0, 0, 3, 100]))
        hidden_s = min(left_s - late_s, chance.choice([0, 0, 50]))
        written.append(text := f"line {len(written) // 2}")
        replica = f"workerpool{rank // 2}-0"
        line = f"[rank {rank}] {text}"
        chance.choice(tasks).prints(line, replica=replica, late_s=late_s, hidden_s=hidden_s)

    # With a silence that is longer than the sweeps overlap.
    for at in [*range(50), *range(140, end_s + 1)] * 2:
        user.clock.after(at, write)
    user.clock.after(30, tasks[0].tries_again)
    user.clock.after(150, lambda: tasks.append(run.task("report")))
    user.clock.after(end_s, lambda: [each.ends("SUCCEEDED") for each in (*tasks, run)])
    user.clock.after(20, lambda: cloud.faults.append(("POST", "entries:list", 503)))
    user.clock.ahead_s, cloud.logging.page_size = ahead_s, 40
    found = [json.loads(line)["text"] for line in user("logs", "run-1", "-f", "--json").lines]
    assert sorted(found) == sorted(written) and len(written) == 222
    assert not cloud.logging.refused and not cloud.faults


def test_a_long_log_leaves_others_half_of_the_quota_and_waits_for_a_used_one(cloud, user, run):
    run.task("train").prints(*range(70))
    cloud.logging.page_size, cloud.logging.reads = 1, [cloud.now()] * READS_A_MINUTE
    assert user("logs", "run-1").lines == [f"train | {number}" for number in range(70)]
    own = cloud.logging.reads[READS_A_MINUTE:]
    assert 0 < cloud.logging.refused < 10 and own[-1] - own[-31] >= 59.9


@pytest.mark.parametrize(
    ("status", "message", "remedy"),
    [
        (429, "Quota exceeded", "60 reads a minute"),
        *repeats(
            (403, "Cloud Logging API is disabled", "gcloud services enable logging.googleapis.com"),
            (404, "Not found", "set TRAINPOOL_LOGGING_URL"),
            (503, "Unavailable", "Check the network"),
        ),
    ],
)
def test_logs_that_cannot_be_read_are_an_error(cloud, user, run, status, message, remedy):
    run.task("train").prints("a line")
    cloud.faults, cloud.failure_message = [("POST", "entries:list", status)] * 99, message
    said = user("logs", "run-1", code=1).stderr
    assert f"cannot read the logs in the-project: {message}." in said and remedy in said


def test_a_log_that_is_gone_or_is_an_earlier_runs_is_not_just_empty(user, run):
    run.task("train").prints("of the run that filled the cache").ends("SKIPPED")
    run.task("report").ends("SUCCEEDED")
    done = user("logs", run.ends("SUCCEEDED").id)
    assert not done.stdout and "train: its outputs and its log are an earlier run's" in done.stderr
    assert "Cloud Logging has nothing of report. By default it keeps logs for 30" in done.stderr
