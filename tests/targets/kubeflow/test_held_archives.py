"""A run with no store reads its code from its own pipeline, on KFP 2.17 and on the next server."""

import contextlib
import hashlib
import random
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from kfp import dsl

from tests.rigs import digits, project
from tests.rigs.kubernetes.backend import Step, compiled
from tests.rigs.network import Host
from tests.rigs.recorded_kubeflow import Recorded
from tests.targets.kubeflow.test_on_a_cluster import block
from trainpool.ir import archives

on_a_cluster = pytest.mark.xdist_group("kubernetes")
pytestmark = pytest.mark.slow
PAYLOAD = random.Random(0).randbytes(400 << 10)


@dsl.component(base_image="python:3.11")
def train() -> int:
    import zlib
    from pathlib import Path

    import weights

    return zlib.crc32(Path(weights.__file__).with_name("payload.bin").read_bytes())


def large_project():
    project.write_files("source", {"weights.py": ""})
    Path("source/payload.bin").write_bytes(PAYLOAD)
    return compiled(train, block(source="source"))


@on_a_cluster
def test_digits_trains_with_its_code_from_the_workflow(kfp):
    paths = []
    kfp.account, kfp.node.fault = "pipeline-runner", lambda request: paths.append(request.path)
    digits.check(kfp.run(digits.PIPELINE, block(), epochs=digits.EPOCHS))
    assert sum(path.endswith(f"/workflows/{kfp.workflow}") for path in paths) == 2


@on_a_cluster
@pytest.mark.repeat
def test_400_kib_that_do_not_compress_need_no_bucket(kfp):
    assert kfp.run_compiled(large_project()) == {"Output": zlib.crc32(PAYLOAD)}


@on_a_cluster
def test_an_account_that_may_not_read_its_workflow_is_told_the_role_that_cures_it(kfp):
    kfp.account, ir = "trainer", kfp.create_workflow(compiled(train, block()))
    reader = next(filter(archives.is_producer, ir.tasks))
    said = Step(kfp, reader, {}).ends_with(1).log
    assert "cannot get resource" in said and "Set `store`" in said and "Traceback" not in said
    kfp.node.namespace.apply(said.partition(" -f -\n")[2])
    kfp.node.namespace.await_right("trainer", "argoproj.io", "workflows", "get")
    assert Path(Step(kfp, reader, {}).outputs()["artifact"].uri).stat().st_size


def test_on_the_next_server_it_is_read_from_the_run():
    ir = large_project()
    with (
        contextlib.closing(Host("step", private_files=True)) as pod,
        Recorded("next/succeeds", host=pod, port=8888) as server,
    ):
        server.body("?view=FULL")["pipeline_spec"] = {"pipeline_spec": ir.spec}
        pod.path("/var/run/secrets/kfp").mkdir(parents=True)
        pod.path("/var/run/secrets/kfp/token").write_text("the-token")
        flags = server.launcher_flags()
        flags[flags.index("--ml_pipeline_server_address") + 1] = "127.0.0.1"
        launcher = ["sh", "-c", f'shift {len(flags)}; "$@"; exit $?', "launch", *flags]
        for reader in filter(archives.is_producer, ir.tasks):
            _, dash_c, program, _, digest, role = reader.command
            command = [sys.executable, dash_c, program, "/tmp/new/archive", digest, role]
            subprocess.run(pod.wrap([*launcher, *command]), check=True)
            assert hashlib.sha256(pod.path("/tmp/new/archive").read_bytes()).hexdigest() == digest
        assert [call.headers["authorization"] for call in server.calls] == ["Bearer the-token"] * 2
