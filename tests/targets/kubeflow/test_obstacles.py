"""Jobs that wait, in a queue or behind an init container, against a real API server."""

import time

import pytest

from tests.rigs.kubernetes.kueue import FULL, TOO_SMALL
from tests.rigs.marks import repeats
from tests.rigs.processes import wait_for
from tests.targets.kubeflow.test_capacity import ranks
from tests.targets.kubeflow.test_endings import FOR_EVER, fails_with, pod_of, train
from tests.targets.kubeflow.test_on_a_cluster import block, leftovers
from trainpool.targets.kubeflow.compiling import manifests, steps

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]


@pytest.fixture
def with_role(kfp):
    """An account with the Role that trainpool ships, and no other."""
    kfp.account = "trainer"
    kfp.node.namespace.apply(steps._role().replace("pipeline-runner", kfp.account))
    kfp.node.namespace.await_right(kfp.account, "kueue.x-k8s.io", "workloads", "list")


def queued(kind, queue="team", **settings):
    return block(kind, kubeflow={"queue": queue}, **settings)


@pytest.mark.parametrize("kind", ["trainjob", *repeats("job", "pytorchjob")])
def test_a_job_says_why_it_waits_and_starts_once_admitted(kfp, kueue, with_role, kind):
    kueue.queues["team"] = FULL
    step = kfp.start(train, queued(kind, join_timeout=6), code="")
    step.says("the job waits in its queue: Pending: couldn't assign flavors")
    # Time in a queue does not count towards join_timeout.
    time.sleep(7)
    kueue.queues["team"] = None
    assert ranks(step) == ["0", "1"] and "bypasses" not in step.log


def test_a_train_job_starts_in_a_queue_that_it_does_not_name(kfp, kueue):
    kueue.queues["default"] = None
    step = kfp.start(train, block("trainjob"), code="")
    assert ranks(step) == ["0", "1"] and "Kueue takes it" in step.log


def test_a_job_that_its_controller_cannot_update_fails_with_the_event(kfp, kueue, monkeypatch):
    monkeypatch.setitem(manifests._TRAINER_SINCE, "terminationGracePeriodSeconds", "2.2")
    kueue.queues["team"] = None
    step = kfp.start(train, queued("trainjob"), code="")
    fails_with(step, "TrainJobResourcesCreationFailed: ", "field is immutable")
    assert "Check that the controller" not in step.last_lines
    wait_for(lambda: not leftovers(kfp), lambda: leftovers(kfp))


@pytest.mark.parametrize(
    ("queue", "cause"),
    [("typo", "LocalQueue typo doesn't exist"), *repeats(("small", "> maximum capacity"))],
)
def test_a_wait_that_cannot_end_is_a_failure(kfp, kueue, with_role, queue, cause):
    kueue.queues["small"] = TOO_SMALL
    fails_with(kfp.start(train, queued("job", queue), code=""), "can never be admitted", cause)
    wait_for(lambda: not leftovers(kfp), lambda: leftovers(kfp))


@pytest.mark.repeat
def test_a_queue_that_is_too_small_falls_back_at_once(kfp, kueue, with_role):
    kueue.queues |= {"team": TOO_SMALL, "large": None}
    settings = queued("job", fallbacks=[{"kubeflow": {"queue": "large"}}])
    step = kfp.start(train, settings, code="")
    assert ranks(step) == ["0", "1"] and "first choice: the job can never be admitted" in step.log


@pytest.mark.repeat
def test_an_account_that_may_not_read_workloads_is_told_the_role(kfp, kueue):
    kfp.account = "pipeline-runner"
    kfp.start(train, queued("job", "typo"), code="").says("may not read its Workload").says(
        "resources: [workloads]"
    )


def in_init(state):
    status = {"name": "init-pytorch", "state": state}
    return lambda pod: "-worker-" in pod["metadata"]["name"] and {"initContainerStatuses": [status]}


def test_auto_takes_a_job_where_the_operators_image_cannot_be_pulled(kfp):
    kfp.node.namespace.plane.install_trainer(None)
    kfp.node.obstacle = in_init({"waiting": {"reason": "ImagePullBackOff"}})
    step = kfp.start(train, block("auto"), code="")
    assert ranks(step) == ["0", "1"] and "created Job" in step.log
    assert "its init container init-pytorch (alpine:3.10) waits: ImagePullBackOff" in step.log
    wait_for(lambda: not leftovers(kfp), lambda: leftovers(kfp))


@pytest.mark.repeat
def test_a_failed_init_container_is_named(kfp):
    failed = in_init({"terminated": {"exitCode": 3, "reason": "Error"}})
    kfp.node.obstacle = lambda pod: failed(pod) and {**failed(pod), "phase": "Failed"}
    step = kfp.start(train, block("pytorchjob"), code="")
    fails_with(step, "its init container init-pytorch (alpine:3.10) exited with code 3")


@pytest.mark.repeat
def test_an_eviction_is_told_in_kubernetes_words(kfp):
    step = kfp.start(train, block(), code=FOR_EVER).says("] training", 2)
    said = {"reason": "PreemptionByScheduler", "message": "to accommodate a higher priority pod"}
    status = {"conditions": [{"type": "DisruptionTarget", "status": "True", **said}]}
    path = f"pods/{pod_of(kfp, 1).name}"
    kfp.node.namespace.call("PATCH", f"{path}/status", {"status": status})
    kfp.node.namespace.call("DELETE", path)
    fails_with(step, "PreemptionByScheduler: to accommodate a higher priority pod", code=143)
