import http.server
import os
import socket
import threading
from pathlib import Path

import pytest

from tests.rigs.marks import repeats
from tests.runtime.conftest import Scenario


def direct(orders=None, **settings):
    return Scenario(orders or {}, launcher="direct", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", *repeats("direct")])
def test_a_late_primary_with_a_late_name_and_names_that_peers_cannot_resolve(scenario, network):
    first, second = network.add_host(), network.add_host()
    job = scenario({"torch": True}, host="the-primary", nproc_per_node=1)
    worker = job.start(1, on=second).says("at the-primary:").says("does not resolve yet")
    primary = job.start(0, on=first)
    second.hosts_file.write_text(f"127.0.0.1 localhost\n{first.address} the-primary\n")
    worker.ends_with(0)
    primary.ends_with(0)
    assert job.result == "rank 0 round 0"


@pytest.mark.slow
def test_the_primary_says_who_is_missing():
    job = direct(replicas=4, nproc_per_node=1)
    group = [job.start(2), job.start(0).says("waiting for replicas 1, 3 (not connected)")]
    for machine in [*group, job.start(3), job.start(1)]:
        machine.ends_with(0)


@pytest.mark.parametrize(
    ("number", "missing"), [(0, "replica 1 (not connected)"), (1, "the primary at 127.0.0.1")]
)
def test_join_timeout(number, missing):
    report = direct(join_timeout=1).start(number).ends_with(1).last_lines
    assert f"after 1 s (join_timeout) it was still waiting for {missing}" in report


def test_a_stranger_holds_the_port():
    job = direct()
    with http.server.HTTPServer(("127.0.0.1", job.port), http.server.BaseHTTPRequestHandler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        primary, worker = job.start_all()
        assert f"cannot listen on port {job.port}: it is in use" in primary.ends_with(1).stderr
        assert "is not a trainpool primary" in worker.ends_with(1).stderr
        web.shutdown()
    assert "Traceback" not in primary.output + worker.output


def test_a_silent_stranger_holds_the_port():
    job = direct()
    job.holder.listen()
    worker = job.start(1, {"TRAINPOOL_PEER_TIMEOUT": "2"})
    assert "is not a trainpool primary (it was silent" in worker.ends_with(1).stderr


def test_strangers_and_other_jobs_do_not_disturb_a_group():
    job, other = direct({"*": "train_until_told"}), direct(folder="elsewhere")
    other.port = job.port
    primary, worker = job.start_all()
    worker.says("round 0")
    for noise in (b"GET / HTTP/1.1\r\n\r\n", b"\xff\x00" * 99, b"[1]\n", b'{"kind": "done"}\n'):
        with socket.create_connection(("127.0.0.1", job.port)) as stranger:
            stranger.sendall(noise)
    assert "belongs to another job (train, on 2 replicas)" in other.start(1).ends_with(1).stderr
    twin = job.start(1, {"TRAINPOOL_PEER_TIMEOUT": "2"})
    assert "another replica has joined as replica 1" in twin.ends_with(1).stderr
    primary.says("ignored a stranger").says("turned away a replica of another job")
    Path("finish").touch()
    assert [primary.wait(), worker.wait(), job.result] == [0, 0, "rank 0 round 0"]


@pytest.mark.slow
def test_mismatched_torch_versions():
    # A second torch cannot be installed beside the first, so this one misreports itself.
    os.mkdir("other")
    Path("other/sitecustomize.py").write_text(
        "if 'ranks.agent' in open('/proc/self/cmdline').read():\n"
        "    import torch\n"
        "    torch.__version__ = '2.4.1+cu121'\n"
    )
    job = Scenario({})
    for machine in (job.start(0), job.start(1, {"PYTHONPATH": "other"})):
        report = machine.ends_with(1).last_lines
        assert "different versions of torch: replica 0 has 2." in report
        assert "replica 1 has 2.4.1" in report


def test_a_machine_without_torch_fails_the_group():
    os.mkdir("other")
    Path("other/sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    job = Scenario({})
    for machine in (job.start(0), job.start(1, {"PYTHONPATH": "other"})):
        report = machine.ends_with(1).last_lines
        assert "failed on replica 1" in report and "`launcher: direct`" in report


def test_a_checkpoint_folder_that_is_not_shared_is_refused(network):
    hosts = [network.add_host(private_files=True) for _ in range(2)]
    job = direct(host=hosts[0].address, checkpoint_dir="gs://bucket/saved")
    for machine in [job.start(number, on=host) for number, host in enumerate(hosts)]:
        report = machine.ends_with(1).last_lines
        assert "failed on replica 1: it does not see the primary's files in /gcs/bucket" in report


def test_an_earlier_job_of_the_same_command_is_turned_away():
    job, now = direct(nproc_per_node=1), {"CLOUD_ML_JOB_ID": "2"}
    earlier, primary = job.start(1, {"CLOUD_ML_JOB_ID": "1"}), job.start(0, now)
    assert "belongs to another job" in earlier.ends_with(1).stderr
    assert [job.start(1, now).wait(), primary.wait(), job.result] == [0, 0, "rank 0 round 0"]


def test_the_wrong_cluster_spec_is_explained():
    report = direct().start(0, {"CLUSTER_SPEC": "{}"}).ends_with(1).stderr
    assert "CLUSTER_SPEC does not describe" in report and "Traceback" not in report
