"""Every way in which a training job can end badly, against a real API server."""

import http.client
import itertools
import re
import signal
import time

import pytest
from kfp import dsl, kubernetes
from kfp.dsl import Model, Output

from tests.rigs.kubernetes.kubelet import ACCOUNT
from tests.rigs.kubernetes.manifests import TRAINER
from tests.rigs.marks import repeats
from tests.rigs.processes import wait_for
from tests.rigs.project import write_files
from tests.runtime.conftest import for_people
from tests.targets.kubeflow.test_on_a_cluster import KINDS, block, leftovers, training_pods
from trainpool.targets import events

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]
CODE = """\
import os, pathlib, signal, sys, time
rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
model = pathlib.Path(sys.argv[2])
model.mkdir(exist_ok=True)
(model / str(rank)).write_text(str(restarts))
print("training", os.environ.get("TRAINPOOL_CHECKPOINT_DIR"))
exec(sys.argv[1])
"""
PRICES = {"prices": {"per_hour": {"default": 3600}}}
FOR_EVER = "time.sleep(3600)"


@dsl.container_component
def train(code: str, model: Output[Model]):
    return dsl.ContainerSpec(image="python:3.11", command=["python3", "-c", CODE, code, model.path])


def fails_with(step, *texts, code=1):
    for text in texts:
        assert text in step.ends_with(code).last_lines
    assert not list(step.folder.iterdir())


def pod_of(kfp, index):
    return [pod for pod in training_pods(kfp) if pod.start[1]["PET_NODE_RANK"] == str(index)][-1]


def nothing_trains(kfp, within_s=10):
    wait_for(lambda: all(pod.lives[-1].ended.is_set() for pod in training_pods(kfp)), "", within_s)


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_failure_ends_the_job_and_shows_its_traceback(kfp, kind):
    step = kfp.start(train, block(kind), code=f"{FOR_EVER} if rank == 0 else {{}}['shard 17']")
    fails_with(step, "train failed on rank 1 (replica 1): KeyError: 'shard 17'", "Traceback")
    assert step.log.count("[rank 1] training") == 1
    wait_for(lambda: not leftovers(kfp), lambda: leftovers(kfp))


def test_a_pod_that_is_killed_is_named(kfp):
    step = kfp.start(train, block("trainjob"), code=FOR_EVER).says("] training", 2)
    pod_of(kfp, 1).lives[-1].signal(signal.SIGKILL)
    fails_with(step, "failed on replica 1: the replica was lost")


@pytest.mark.parametrize(("kind", "victim"), [("trainjob", 1), ("job", 0)])
def test_a_pod_that_is_started_again_rejoins(kfp, kind, victim):
    step = kfp.start(train, block(kind, max_restarts=1), code=f"restarts or {FOR_EVER}")
    step.says("] training", 2)
    pod_of(kfp, victim).lives[-1].signal(signal.SIGKILL)
    assert [(step.ends_with(0).folder / "model" / rank).read_text() for rank in "01"] == ["1", "1"]
    assert step.log.count("] training") == 4


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        (
            {
                "conditions": [
                    {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
                ]
            },
            "replica 1: Unschedulable",
        ),
        (
            {
                "containerStatuses": [
                    {"name": "node", "state": {"waiting": {"reason": "ErrImagePull"}}}
                ]
            },
            "replica 1: ErrImagePull",
        ),
        (None, "no pod has been made. Check that the controller of TrainJob"),
    ],
    ids=["unschedulable", "image", "no controller"],
)
def test_a_job_that_never_starts_says_why(kfp, status, reason):
    kfp.node.controlling = status is not None
    kfp.node.obstacle = lambda pod: "-node-0-1-" in pod["metadata"]["name"] and status
    fails_with(kfp.start(train, block("trainjob", join_timeout=4), code=""), "join_timeout", reason)
    wait_for(lambda: not leftovers(kfp), lambda: leftovers(kfp))


SAVES_WHEN_STOPPED = """
saved = pathlib.Path(os.environ["TRAINPOOL_CHECKPOINT_DIR"], str(rank))
def save(*_):
    while not os.path.exists("/shared/may-save"):
        time.sleep(0.05)
    saved.write_text("step 7")
    sys.exit(143)
if not saved.exists():
    signal.signal(signal.SIGTERM, save)
    print("stoppable")
    time.sleep(3600)
(model / str(rank)).write_text(f"{saved.read_text()}, {restarts} restarts")
"""


def suspend(kfp, kind, value):
    """As Kueue does, to preempt a job and to admit it."""
    version = {"job": "batch/v1", "trainjob": TRAINER, "pytorchjob": "kubeflow.org/v1"}[kind]
    (job,) = kfp.node.namespace.list(f"{kind}s", version)
    spec = {"runPolicy": {"suspend": value}} if kind == "pytorchjob" else {"suspend": value}
    kfp.node.namespace.call("PATCH", f"{kind}s/{job['metadata']['name']}", {"spec": spec}, version)


@dsl.pipeline
def with_volume():
    kubernetes.mount_pvc(train(code=""), "checkpoints", "/shared")


def test_the_files_of_a_failed_task_are_kept_on_its_volume(kfp):
    write_files("source", {"a.py": ""})
    settings = block(checkpoint_dir="/shared/c", source="source")
    code = """
open("last.ckpt", "w").write(str(rank))
open(f"/shared/wrote-{rank}", "w")
while not os.path.exists("/shared/wrote-0"): pass
assert rank == 0
"""
    step = kfp.start(with_volume, settings, code=code).ends_with(1)
    folder = re.search(r"are kept in /shared/(\S+)\.$", step.last_lines, re.M)[1]
    for rank in range(2):
        kept = kfp.node.volume("checkpoints") / folder / f"replica-{rank}"
        assert (kept / "trainpool-files/last.ckpt").read_text() == str(rank)
        assert (kept / f"model/{rank}").exists()


def has_resumed(step):
    saved = [(step.ends_with(0).folder / "model" / rank).read_text() for rank in "01"]
    assert saved == ["step 7, 0 restarts"] * 2
    assert step.log.count("] the job was preempted") == 1
    assert not re.search(r"failed(?!/)", step.log)


@pytest.mark.parametrize(("kind", "restarts"), [("job", 0), *repeats(("pytorchjob", 1))])
def test_a_preempted_job_waits_in_its_queue_and_resumes(kfp, kind, restarts):
    (kfp.node.volume("checkpoints") / "may-save").touch()
    settings = block(kind, checkpoint_dir="/shared/c", join_timeout=6, max_restarts=restarts)
    step = kfp.start(with_volume, settings, code=SAVES_WHEN_STOPPED).says("] stoppable", 2)
    suspend(kfp, kind, True)
    step.says("was preempted")
    nothing_trains(kfp)
    time.sleep(7)
    suspend(kfp, kind, False)
    has_resumed(step)


def test_new_pods_wait_until_the_preempted_ones_have_saved(kfp):
    def hide_the_job(request):
        return 503 if hidden and "/trainjobs/" in request.path else None

    # The launcher step never sees the job suspended.
    hidden, kfp.node.fault = False, hide_the_job
    settings = block("trainjob", checkpoint_dir="/shared/c")
    step = kfp.start(with_volume, settings, code=SAVES_WHEN_STOPPED).says("] stoppable", 2)
    hidden = True
    suspend(kfp, "trainjob", True)
    step.until(lambda: all(pod.kill_at for pod in training_pods(kfp)))
    suspend(kfp, "trainjob", False)
    hidden = False
    step.says("was preempted").until(lambda: len(training_pods(kfp)) == 4)
    # Long enough for them to claim a checkpoint folder, were they not held.
    time.sleep(2)
    (kfp.node.volume("checkpoints") / "may-save").touch()
    has_resumed(step)


@pytest.mark.repeat
def test_the_time_before_a_preemption_counts_towards_the_timeout(kfp):
    step = kfp.start(train, block(timeout=12), code=FOR_EVER).says("] training", 2)
    time.sleep(2)
    suspend(kfp, "job", True)
    step.says("it will start over, as there is no checkpoint_dir")
    suspend(kfp, "job", False)
    fails_with(step, "(timeout)")
    said = for_people(step.log)
    after, before = map(int, re.findall(r"(\d+) s (?:\(timeout|before it was)", said)[-2:])
    assert before >= 2 and before + after == 12


@pytest.mark.parametrize("how", repeats("preempted", "killed"))
def test_what_earlier_pods_have_spent_counts_towards_max_cost(kfp, how):
    settings = block(max_cost=24, max_restarts=1)
    step = kfp.start(train, settings, top=PRICES, code=FOR_EVER).says("] training", 2)
    if how == "killed":
        pod_of(kfp, 0).lives[-1].signal(signal.SIGKILL)
    else:
        suspend(kfp, "job", True)
        step.says("was preempted")
        suspend(kfp, "job", False)
    fails_with(step, "it has spent an estimated 24 USD (max_cost)")
    usages = [e.values for e in map(events.parse, step.log.splitlines()) if e and e.kind == "usage"]
    assert usages[-1]["cost"] < 24
    wait_for(lambda: not leftovers(kfp), lambda: leftovers(kfp))


def test_terminating_the_run_deletes_the_job_first(kfp):
    step = kfp.start(train, block("pytorchjob"), code=FOR_EVER).says("] training", 2)
    calls = []
    kfp.node.fault = lambda request: calls.append((request.command, request.path))
    step.life.signal(signal.SIGTERM)
    fails_with(step, "train was stopped by SIGTERM", code=143)
    assert "/pytorchjobs/" in next(path for method, path in calls if method == "DELETE")
    nothing_trains(kfp)
    wait_for(lambda: not leftovers(kfp), lambda: leftovers(kfp))


@pytest.mark.parametrize("kind", ["trainjob", "job"])
def test_pods_stop_when_the_launcher_is_killed(kfp, kind):
    kfp.node.image_env["TRAINPOOL_PEER_TIMEOUT"] = "5"
    step = kfp.start(train, block(kind), code=FOR_EVER).says("] training", 2)
    first = [pod.lives[0] for pod in training_pods(kfp)]
    step.life.signal(signal.SIGKILL)
    wait_for(lambda: all(life.ended.is_set() for life in first), within_s=20)
    nothing_trains(kfp)
    assert len(training_pods(kfp)) == 2
    assert (
        sum(life.log.count("] training") for pod in training_pods(kfp) for life in pod.lives) == 2
    )


def test_a_retry_clears_its_earlier_attempt_and_resumes_in_its_folder(kfp):
    def attempt():
        step = kfp.start(with_volume, block(checkpoint_dir="/shared/c"), code=FOR_EVER)
        return step, step.says("] training", 2).log.rpartition("] training ")[2].split()[0]

    kfp.node.image_env["TRAINPOOL_PEER_TIMEOUT"] = "600"
    (first, folder), (sibling, its_folder) = attempt(), attempt()
    assert folder.startswith("/shared/c/train/") and its_folder == f"{folder}-2"
    first.life.signal(signal.SIGKILL)
    first.until(lambda: first.pod.status["phase"] == "Failed")
    retry, resumed_in = attempt()
    assert resumed_in == folder and retry.log.count("which an earlier attempt left") == 1
    assert "earlier attempt" not in sibling.log and not sibling.life.ended.is_set()


def test_a_troubled_api_is_survived(kfp):
    counters, revoked = {}, set()

    def fault(request):
        route = (
            request.command,
            request.path.partition("?")[0].split("/")[-1],
            "dryRun" in request.path,
        )
        number = next(counters.setdefault(route, itertools.count()))
        if request.headers["Authorization"].split()[1] in revoked:
            return 401
        if route[1] == "log":
            return ["cut", 503, "cut", "cut", None][min(number, 4)]
        return [429, "lose", None, 500, None][number % 5]

    kfp.node.fault = fault
    step = kfp.start(train, block(), code="for n in range(300): print('line', n); time.sleep(0.01)")
    token = step.says("] training").pod.host.path(f"{ACCOUNT}/token")
    revoked.add(token.read_text())
    token.write_text(kfp.node.namespace.token(kfp.account))
    assert token.read_text() not in revoked
    lines = step.ends_with(0).log.splitlines()
    for rank in range(2):
        own = [line for line in lines if line.startswith(f"[rank {rank}] line")]
        assert own == [f"[rank {rank}] line {n}" for n in range(300)]
    wait_for(lambda: not leftovers(kfp), lambda: leftovers(kfp))


@pytest.mark.repeat
def test_a_wrong_token(kfp):
    kfp.edit_pod = lambda pod, env: env["PET_NODE_RANK"] == "1" and env.update(_TRAINPOOL_TOKEN="0")
    fails_with(kfp.start(train, block(), code=""), "refused the token", "the pod of replica 1")


LARGE = "rank and open(model / 'large', 'w').truncate({})"


def test_a_full_disk(kfp):
    kfp.disk_size = "1M"
    step = kfp.start(train, block(), code=LARGE.format(8 << 20))
    # The replicas share the disk, so either may be the one that finds it full.
    fails_with(step, "the outputs of replica", "did not arrive: No space left on device")


def test_a_cut_transfer(kfp):
    step = kfp.start(train, block(), code=LARGE.format(7 << 30))
    step.until(lambda: list(step.folder.glob(".trainpool-incoming-*/1/model/.trainpool-*")))
    pod_of(kfp, 1).lives[-1].signal(signal.SIGKILL)
    fails_with(step, "the outputs of replica 1 did not arrive", "No outputs were published")


def test_a_path_outside_the_artifact(kfp):
    step = kfp.start(train, block(), code=FOR_EVER).says("] training", 2)
    env = pod_of(kfp, 1).start[1]
    link = http.client.HTTPConnection(env["_TRAINPOOL_RELAY"])
    kfp.node.gateway.call(link.connect)
    transfer = b'[0, "../../../../outside", 0, 420, 0]\n\0\0\0\0\n'
    link.request(
        "POST", "/outputs/1", transfer, {"Authorization": f"Bearer {env['_TRAINPOOL_TOKEN']}"}
    )
    fails_with(step, "it named '../../../../outside', which is outside the task's own paths")
    assert not list(step.pod.host.path("/minio").rglob("outside"))
    link.close()
