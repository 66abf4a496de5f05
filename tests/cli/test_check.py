"""`trainpool check` on this machine, and on ssh hosts."""

import json
from pathlib import Path

import pytest

import trainpool
from tests.rigs.ssh import Cluster

pytestmark = pytest.mark.slow


def verdicts(found):
    return {each["name"]: each["ok"] for each in found["checks"]}


def failures(found):
    return {each["name"]: each["detail"] for each in found["checks"] if not each["ok"]}


def test_each_thing_has_its_line_and_a_missing_secret_hides_no_other(monkeypatch, command):
    monkeypatch.setenv("HAS", "s3cret-value")
    block = {"replicas": 2, "checkpoint_dir": "checkpoints", "launcher": "direct"}
    block["secret_env"] = {"HAS": "a/b", "LACKS": "a/c"}
    Path("trainpool.yaml").write_text(json.dumps({"distributed_training": block}))
    done = command("check", "--json", code=1)
    names = ["code", "job", "ranks", "gpus", "secret HAS", "checkpoint_dir", "all_reduce", "output"]
    assert verdicts(done.json) == {**dict.fromkeys([*names, "logs"], True), "secret LACKS": False}
    assert "export LACKS=" in done.stdout and "s3cret-value" not in done.stdout + done.stderr


@pytest.mark.repeat
def test_ranks_that_cannot_reach_each_other_are_named():
    block = {"replicas": 2, "launcher": "direct", "env": {"GLOO_SOCKET_IFNAME": "absent0"}}
    result = trainpool.check({"distributed_training": block})
    (failed,) = [each for each in result.checks if not each.ok]
    assert not result.ok and failed.name == "ranks"
    assert "absent0" in failed.detail and "Check firewalls" in failed.detail


@pytest.mark.repeat
def test_hosts_that_share_no_checkpoint_folder_are_found(workplace):
    with Cluster(workplace / "ssh") as made:
        cluster = made.start(2)
        block = {"replicas": 2, "launcher": "direct", "checkpoint_dir": "/tmp/checkpoints"}
        ssh = {"hostfile": "hosts.txt", "ssh_config": str(cluster.config)}
        config = {"target": "ssh", "ssh": ssh, "distributed_training": block}
        Path("trainpool.yaml").write_text(json.dumps(config))
        found = cluster.trainpool("check", "--json").ends_with(1).json
        without = ["--set", "distributed_training.checkpoint_dir=null", "--json"]
        assert verdicts(cluster.trainpool("check", *without).ends_with(0).json)["output"]
    assert failures(found).keys() == {"checkpoint_dir"}, failures(found)
    assert "a disk that all replicas share" in failures(found)["checkpoint_dir"]
