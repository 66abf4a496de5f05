import gc
import os
import signal
import sys
import uuid
from collections import Counter

import pytest

from tests.rigs import processes

# A shell starts background jobs with Ctrl-C ignored, and what the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, request):
    """Each test has a folder of its own, and fails if it leaves a process behind."""
    monkeypatch.chdir(tmp_path)
    # Loading a pipeline puts its folder there.
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv(processes.OWNER, uuid.uuid4().hex)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if not (os.environ.get("TRAINPOOL_TEST_GPU") and request.node.get_closest_marker("gpu")):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.delenv("TRAINPOOL_TEST_GPU", raising=False)
    for name in ("GCP_PROJECT", "GCP_REGION", "CLUSTER_SPEC", "RANK", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    # A training in this process sets it, and would keep later tests' hosts on loopback.
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    owner = os.environ[processes.OWNER]
    yield tmp_path
    _free_process_groups()
    left = processes.survivors(owner, within_s=10)
    for process in left:
        processes.kill(process)
    assert not left, f"left running: {left}"


def _free_process_groups():
    """A rank keeps its groups until it exits. In this process, their threads would pile up."""
    module = sys.modules.get("trainpool.components.training.process_group")
    if module and module._KEPT:
        if module.dist.is_initialized():
            module.dist.destroy_process_group()
        gc.collect()
        module._KEPT.clear()


@pytest.fixture
def on_gpu(workplace):
    """Whether this test's ranks are to use CUDA and NCCL."""
    return bool(os.environ.get("TRAINPOOL_TEST_GPU"))


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    from tests.rigs.s3 import S3

    with S3() as server:
        yield server.start(tmp_path_factory.mktemp("s3"))


@pytest.fixture
def cloud():
    from tests.rigs.google_cloud import GoogleCloud
    from tests.rigs.network import Host

    host = Host("workstation")
    with GoogleCloud(host) as made:
        yield made
    host.close()


def pytest_collection_modifyitems(items):
    # The longest first, so that the workers finish together. The runtime's wait more than others.
    items.sort(key=lambda item: (not item.get_closest_marker("slow"), "runtime" not in item.nodeid))


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")
