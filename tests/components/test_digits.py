"""The example, and through it the training loop, checkpoints and the Vertex commands."""

import json
import re
import signal
from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.rigs import digits, vertex_backend
from tests.rigs.marks import repeats
from tests.rigs.processes import ROOT, a_rank, overrides, wait_for
from tests.rigs.processes import trainpool as command
from trainpool.components import digits as example
from trainpool.pipelines.digits import digits as pipeline

pytestmark = pytest.mark.slow
CONFIG = ROOT / "config" / "local.yaml"


def run(*arguments):
    given = ["-c", CONFIG, "--param", f"epochs={digits.EPOCHS}", *arguments]
    return command("run", digits.PIPELINE, *given).ends_with(0)


@pytest.mark.parametrize(("replicas", "nproc"), repeats((1, 1), (1, 2), (3, 1)))
def test_the_loss_is_the_same_at_every_size(replicas, nproc):
    result = run(
        "--json", *overrides(replicas=replicas, nproc_per_node=nproc, launcher="direct")
    ).json
    digits.check(result["outputs"])
    assert result["tasks"]["train"]["world_size"] == replicas * nproc


def test_the_demo_is_two_by_two_and_brief():
    done = run()
    assert len(done.output.splitlines()) < 40 and "\x1b" not in done.output
    result = json.loads(Path(".trainpool/runs/0001/run.json").read_text())
    digits.check(result["outputs"])
    assert result["tasks"]["train"]["world_size"] == 4


@pytest.mark.repeat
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


TRAINING_ALONE = """\
from kfp import dsl
from trainpool.components import train_digits

@dsl.pipeline
def training(rows: str) -> float:
    return train_digits(dataset=dsl.importer(rows, dsl.Dataset).output, epochs=40).outputs["loss"]
"""


def train(replicas, **settings):
    settings |= {"enabled_for_node_names": "train", "launcher": "direct", "checkpoint_dir": "saved"}
    block = overrides(replicas=replicas, **settings)
    return command("run", "training.py", "--json", f"--param=rows={Path.cwd()}/rows", *block)


def unbroken():
    """The loss of one rank in this process."""
    from trainpool.components.training.user_model import train_and_export

    inputs = {
        name: each.default for name, each in example.train_digits.component_spec.inputs.items()
    }
    inputs |= {"dataset": dsl.Dataset(uri="rows"), "epochs": 40}
    inputs |= {"model": dsl.Model(uri="model"), "metrics": dsl.Metrics()}
    functions = {"model": example.classifier, "dataset": example.read_rows}
    return train_and_export({**functions, "loss": example.classification_loss}, inputs)


def saved_steps():
    return sorted(int(path.parent.name[-8:]) for path in Path("saved").rglob("complete.json"))


def test_killed_and_then_preempted_it_resumes_to_the_same_loss():
    example.load_digits.python_func(dsl.Dataset(uri="rows"), dsl.Dataset(uri="unused"))
    Path("training.py").write_text(TRAINING_ALONE)
    first = train(2, max_restarts=1)
    wait_for(saved_steps)
    a_rank(1).kill()
    first.says("resumed from step")
    wait_for(lambda: re.search(r"(?s)resumed from step.*step \d+/920", first.stderr))
    first.signal(signal.SIGTERM)
    (step,) = re.findall(r"stopped by SIGTERM; saved step (\d+)", first.ends_with(143).stderr)
    assert first.json["tasks"]["train"]["restarts"] == 1

    (folder,) = Path("saved/train").iterdir()
    ours, users = folder / "trainpool-step-00000915", folder / "my-step-00000001"
    for half_written in (ours, users):
        half_written.mkdir()
        (half_written / ".metadata").write_text("half written")
    resumed, expected = train(1), unbroken()
    assert f"resumed from step {step}\n" in resumed.ends_with(0).stderr
    assert resumed.json["outputs"]["Output"] == pytest.approx(expected, abs=1e-5)
    assert saved_steps() == [900, 920] and users.exists() and not ours.exists()
