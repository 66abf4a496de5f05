"""The example, and through it the training loop, checkpoints and the Vertex commands."""

import json
import signal
from pathlib import Path

import pytest

import trainpool
from tests.rigs import digits, vertex_backend
from tests.rigs.processes import ROOT, a_rank, overrides, wait_for
from tests.rigs.processes import trainpool as command
from trainpool.pipelines.digits import digits as pipeline

pytestmark = pytest.mark.slow
CONFIG = ROOT / "config" / "local.yaml"


def run(*arguments, epochs=digits.EPOCHS, **settings):
    options = ["-c", CONFIG, "--json", "--param", f"epochs={epochs}", *overrides(**settings)]
    return command("run", digits.PIPELINE, *options, *arguments)


@pytest.mark.parametrize(("replicas", "nproc"), [(1, 1), (1, 2), (3, 1)])
def test_the_loss_is_the_same_at_every_size(replicas, nproc):
    result = run(replicas=replicas, nproc_per_node=nproc, launcher="direct").ends_with(0).json
    digits.check(result["outputs"])
    assert result["tasks"]["train"]["world_size"] == replicas * nproc


def test_the_demo_is_two_by_two_and_brief():
    done = command("run", digits.PIPELINE, "-c", CONFIG, "--param", f"epochs={digits.EPOCHS}")
    assert len(done.ends_with(0).output.splitlines()) < 40 and "\x1b" not in done.output
    result = json.loads(Path(".trainpool/runs/0001/run.json").read_text())
    digits.check(result["outputs"])
    assert result["tasks"]["train"]["world_size"] == 4


def test_the_compiled_vertex_commands_and_stock_kfp_agree(stock):
    digits.check(pipeline(epochs=digits.EPOCHS).outputs)
    rows = next(Path().rglob("train_set")).absolute()
    (alone,) = (
        json.loads(path.read_text())["parameterValues"]
        for path in Path().rglob("train/executor_output.json")
    )
    trainpool.compile(digits.PIPELINE, ROOT / "config" / "vertex.yaml", "vertex.yaml")
    ir, folder = vertex_backend.read_ir("vertex.yaml"), Path("job").absolute()
    given = vertex_backend.executor_input(
        ir, "train", folder, {"epochs": float(digits.EPOCHS)}, {"dataset": rows}
    )
    payload = vertex_backend.payload_of(ir, "train", given)
    assert [
        p.replica_count for p in vertex_backend.parse_job(payload).job_spec.worker_pool_specs
    ] == [1, 1]
    for machine in vertex_backend.Job(payload).start_all():
        machine.ends_with(0)
    written = json.loads((folder / "executor_output.json").read_text())
    assert written["artifacts"]["model"]["artifacts"][0]["metadata"]["world_size"] == 4
    assert written["parameterValues"]["loss"] == pytest.approx(alone["loss"], abs=1e-5)


def whole_checkpoints():
    return sorted(path.parent for path in Path().rglob("complete.json"))


def test_killed_or_preempted_it_resumes_to_the_same_loss():
    settings = {"epochs": 40, "nproc_per_node": 1, "launcher": "direct"}
    expected = (
        run(replicas=1, **{**settings, "checkpoint_dir": "first"})
        .ends_with(0)
        .json["outputs"]["loss"]
    )
    assert [path.name[-3:] for path in whole_checkpoints()] == ["800", "900"]

    killed = run(max_restarts=1, **settings)
    wait_for(lambda: list(Path(".trainpool").rglob("complete.json")))
    a_rank(1).kill()
    assert killed.ends_with(0).json["tasks"]["train"]["restarts"] == 1
    assert "resumed from step" in killed.stderr
    assert killed.json["outputs"]["loss"] == pytest.approx(expected, abs=1e-5)

    preempted = run(checkpoint_dir="second", **settings).says("step 1")
    preempted.signal(signal.SIGTERM)
    step = (
        preempted.ends_with(143).stderr.partition("stopped by SIGTERM; saved step ")[2].split()[0]
    )
    (folder,) = Path("second/train").iterdir()
    for name in ("trainpool-step-00000915", "my-step-00000001"):
        (folder / name).mkdir()
        (folder / name / ".metadata").write_text("half written")
    resumed = run(checkpoint_dir="second", replicas=3, **settings).ends_with(0)
    assert f"resumed from step {step}\n" in resumed.stderr
    assert resumed.json["outputs"]["loss"] == pytest.approx(expected, abs=1e-5)
    assert (folder / "my-step-00000001").exists() and not (
        folder / "trainpool-step-00000915"
    ).exists()
