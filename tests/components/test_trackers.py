"""$TRAINPOOL_METRICS_LOG and `report_to`, read back by each tracker's own code."""

import gc
import json
import os
import signal
import socket
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from kfp import dsl

from tests.components import tiny_models
from tests.rigs import mlflow_server, processes
from tests.rigs.processes import overrides, wait_for
from trainpool.components import finetune_classifier, train_digits
from trainpool.components.training import step_sync
from trainpool.components.training.recipe import BadInput, Recipe
from trainpool.components.training.trackers import reporting, tracker_process
from trainpool.components.training.user_model import train_and_export

slow, repeat = pytest.mark.slow, pytest.mark.repeat
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
SECRET = "hunter2"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("MLFLOW_", "WANDB_", "AIP_", "TENSORBOARD_")):
            monkeypatch.delenv(name)
    folders = {f"WANDB_{kind}_DIR": os.path.abspath("home") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in {**QUIET, **folders, "WANDB_MODE": "offline"}.items():
        monkeypatch.setenv(name, value)


class Mlflow:
    def __init__(self, url, experiment):
        self.url, self._experiment = url, experiment

    def call(self, path, body=None, **query):
        import requests

        url = f"{self.url}/api/2.0/mlflow/{path}"
        reply = requests.request("POST" if body else "GET", url, json=body, params=query)
        reply.raise_for_status()
        return reply.json()

    def runs(self):
        found = self.call("experiments/get-by-name", experiment_name=self._experiment)
        return self.call("runs/search", {"experiment_ids": [found["experiment"]["experiment_id"]]})[
            "runs"
        ]

    def curve(self, run, name):
        found = self.call("metrics/get-history", run_id=run["info"]["run_id"], metric_key=name)
        return sorted((each["step"], each["value"]) for each in found["metrics"])


@pytest.fixture
def mlflow(monkeypatch, request):
    url = mlflow_server.shared(request)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    return Mlflow(url, request.node.name)


def pairs(listed):
    return {each["key"]: each["value"] for each in listed}


def boards(top="."):
    """For each run, each scalar's steps and values."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folders = sorted({path.parent for path in Path(top).rglob("events.out.tfevents.*")})
    return [
        {
            tag: [(each.step, each.value) for each in run.Scalars(tag)]
            for tag in run.Tags()["scalars"]
        }
        for run in (EventAccumulator(str(folder)).Reload() for folder in folders)
    ]


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    # A header, and then records in LevelDB's framing. These all fit in its first block.
    data, at = path.read_bytes(), 7
    while at < len(data):
        size = int.from_bytes(data[at + 4 : at + 6], "little")
        yield Record.FromString(data[at + 7 : at + 7 + size])
        at += 7 + size


def wandb_values(items):
    return {each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}


def steps(curve):
    return [step for step, _ in curve]


def logged():
    return [json.loads(line) for line in Path("log").read_text().splitlines()]


@pytest.fixture
def train(monkeypatch, capsys):
    """One rank, in this process. `at` maps a pass's number to what happens in it."""
    # Each training collects garbage, and would go through all that earlier tests have imported.
    gc.collect()
    gc.freeze()
    monkeypatch.setenv("TRAINPOOL_METRICS_LOG", "log")
    monkeypatch.setenv("TRAINPOOL_SKIP_INSTALL", "1")

    def run(execution="one", at={}, lasting=True, **settings):
        passes = iter(range(1, 1 << 20))

        def loss(network, batch):
            at.get(next(passes), int)()
            error = network(batch) - 2 * batch
            return {"loss": error.square().mean(), "error@1": error.abs().mean()}

        os.makedirs("saved", exist_ok=True)
        if lasting:
            Path("saved/.trainpool-inputs.json").touch()
        monkeypatch.setenv("TRAINPOOL_CHECKPOINT_DIR", "saved")
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", execution)
        inputs = tiny_models.inputs_of(train_digits, dataset=dsl.Dataset(uri="unused"))
        inputs |= {"max_steps": 6, "checkpoint_every_steps": 2, "schedule": "linear", **settings}
        functions = {"model": lambda: torch.nn.Linear(1, 1), "loss": loss}
        functions["dataset"] = lambda _: torch.linspace(0, 1, 8)[:, None]
        with tiny_models.leaving_the_group():
            train_and_export(functions, inputs)
        assert Path(inputs["model"].path, "model.safetensors").exists()
        return capsys.readouterr().out

    return run


def warnings(said):
    return [line for line in said.splitlines() if line.startswith("[trainpool] warning:")]


def fail():
    raise ValueError("a fault")


def test_names_are_read_in_any_case_and_checked():
    assert Recipe(report_to="WandB, TensorBoard wandb").trackers == ["tensorboard", "wandb"]
    assert Recipe.from_inputs({"report_to": ["mlflow"]}).trackers == ["mlflow"]
    assert Recipe(report_to="None").trackers == Recipe(report_to="").trackers == []
    assert Recipe(report_to="wandb").deciding == Recipe().deciding
    with pytest.raises(BadInput, match="comet is not one of tensorboard, mlflow, wandb, none"):
        Recipe(report_to="mlflow,comet")


def test_what_looks_like_a_secret_is_hidden():
    plain = {"max_tokens": 5, "tokenizer": "gpt2", "data": "gs://bucket/rows", "flag": True}
    secret = {"hf_token": SECRET, "db": [{"password": SECRET}], "apiKey": [SECRET]}
    secret |= {"a": f"s3://me:{SECRET}@host/x", "b": f"https://host/x?sig={SECRET}"}
    secret |= {"c": f"hf_{SECRET * 4}"}
    found = dict(tracker_process._flat({**plain, "options": secret}))
    assert found.items() >= plain.items() and SECRET not in str(found)
    assert found["options.a"] == "s3://(hidden)@host/x" and "options.db.0.password" in found


@slow
def test_the_metrics_log_has_at_most_a_thousand_points_and_the_last_step(train, monkeypatch):
    monkeypatch.setattr(step_sync, "_POINT_EVERY_S", 1e9)
    train(max_steps=1001, checkpoint_every_steps=0, eval_dataset=dsl.Dataset(uri="unused"))
    *points, held_out = logged()
    assert [point["step"] for point in points] == [*range(2, 1001, 2), 1001]
    assert points[0].keys() == {"step", "total_steps", "loss", "learning_rate"}
    assert points[0]["total_steps"] == 1001 and points[-1]["loss"] < points[0]["loss"]
    assert points[-1]["learning_rate"] == pytest.approx(0.01 / 1001)
    assert held_out == {"step": 1001, "eval_loss": pytest.approx(points[-1]["loss"], abs=1e-4)}


@slow
def test_a_long_training_does_not_wait_for_its_thousandth_part(train, monkeypatch):
    monkeypatch.setattr(step_sync, "_POINT_EVERY_S", 0)
    with pytest.raises(ValueError, match="a fault"):
        train(max_steps=10**6, checkpoint_every_steps=0, at={3: fail})
    assert logged()[0]["step"] == 1


@slow
@pytest.mark.parametrize("path", ["no/such/folder", "/dev/full"])
def test_a_metrics_log_that_cannot_be_written_draws_one_warning(train, monkeypatch, path):
    monkeypatch.setenv("TRAINPOOL_METRICS_LOG", path)
    (warning,) = warnings(train())
    assert f"progress is not reported: {path}: " in warning


@slow
@mlflow_server.TOGETHER
def test_all_three_get_the_curves_the_settings_and_the_final_metrics(train, mlflow):
    options = {"width": 3, "api_token": SECRET}
    said = train(report_to="TensorBoard,mlflow,wandb", options=options)
    curve = [(point["step"], pytest.approx(point["loss"])) for point in logged()]
    assert not warnings(said) and steps(curve) == [1, 2, 3, 4, 5, 6]

    (board,) = boards("saved/tensorboard")
    assert board["loss"] == curve and "tensorboard --logdir saved/tensorboard" in said
    assert board.keys() == {"loss", "learning_rate", "final/loss", "final/error_1"}
    (events,) = Path("saved").rglob("events.*")
    assert b"options.width" in events.read_bytes()

    (run,) = mlflow.runs()
    assert mlflow.curve(run, "loss") == curve and run["info"]["status"] == "FINISHED"
    final = pairs(run["data"]["metrics"])["final/loss"]
    assert board["final/loss"] == [(6, pytest.approx(final))]
    expected = {"max_steps": "6", "options.width": "3", "options.api_token": "(hidden)"}
    assert pairs(run["data"]["params"]).items() >= expected.items()

    (path,) = Path("saved").rglob("*.wandb")
    records = list(wandb_records(path))
    history = [wandb_values(each.history.item) for each in records if each.HasField("history")]
    assert [(row["_step"], row["loss"]) for row in history] == curve
    assert wandb_values(i for each in records for i in each.config.update)["options.width"] == 3
    assert wandb_values(i for each in records for i in each.summary.update)["final/loss"] == final
    assert f"wandb sync {path.parent}" in said.replace(f"{Path.cwd()}/", "")
    files = [path for path in Path("saved").rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


@slow
@repeat
@mlflow_server.TOGETHER
def test_a_later_execution_goes_on_with_the_run_that_it_resumes(train, mlflow, monkeypatch):
    monkeypatch.setattr(reporting, "_HURRIED_S", processes.PATIENCE_S)
    with pytest.raises(ValueError, match="a fault"):
        train("one", {6: fail}, report_to="tensorboard,mlflow", checkpoint_every_steps=3)
    assert [run["info"]["status"] for run in mlflow.runs()] == ["FAILED"]
    wait_for(lambda: list(Path("saved").rglob("complete.json")))
    said = train("two", report_to="tensorboard,mlflow", micro_batch_size=4)
    assert "resumed from step 3" in said and not warnings(said)
    (run,), (board,) = mlflow.runs(), boards()
    assert steps(mlflow.curve(run, "loss")) == steps(board["loss"]) == [1, 2, 3, 4, 5, 6]
    assert run["info"]["status"] == "FINISHED"


@slow
def test_a_new_run_gets_the_curve_that_its_checkpoint_has(train):
    train("one")
    assert "resumed from step 6" in train("two", report_to="tensorboard")
    train("three", report_to="tensorboard", learning_rate=0.5)
    first, other = boards()
    assert steps(first["loss"]) == steps(other["loss"]) == [1, 2, 3, 4, 5, 6]
    assert first["loss"] != other["loss"]


SWEEP = """\
import os
from kfp import dsl
from trainpool.components import training_component

def model():
    import torch
    return torch.nn.Linear(1, 1)

def rows(path):
    import torch
    return torch.linspace(0, 1, 8)[:, None]

def loss(network, batch):
    vars(network)["passes"] = getattr(network, "passes", 0) + 1
    if network.passes == 4 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise ValueError("a fault")
    return (network(batch) - batch).square().mean()

train = training_component(model=model, dataset=rows, loss=loss)

@dsl.pipeline
def sweep(seeds: list, report_to: str = "tensorboard"):
    data = dsl.importer(__file__, dsl.Dataset).output
    with dsl.ParallelFor(seeds, parallelism=1) as seed:
        train(dataset=data, seed=seed, max_steps=6, report_to=report_to)
"""


def sweep(*arguments, **settings):
    Path("sweep.py").write_text(SWEEP)
    block = overrides(enabled_for_node_names="train", launcher="direct", max_restarts=1, **settings)
    return processes.trainpool("run", "sweep.py", *arguments, *block).ends_with(0)


@slow
@repeat
def test_each_iteration_has_one_run_over_two_ranks_and_a_restart():
    done = sweep("--param=seeds=[1,2]", replicas=2)
    first, second = boards(".trainpool/runs")
    assert steps(first["loss"]) == steps(second["loss"]) == [1, 2, 3, 4, 5, 6]
    assert first["loss"] != second["loss"] and "[rank 1] tensorboard" not in done.output


@slow
def test_a_restart_before_the_first_checkpoint_is_the_same_run(train, monkeypatch):
    monkeypatch.setattr(reporting, "_HURRIED_S", processes.PATIENCE_S)
    monkeypatch.setenv("AIP_TENSORBOARD_LOG_DIR", "logs/")
    with pytest.raises(ValueError, match="a fault"):
        train(at={2: fail}, lasting=False, report_to="tensorboard")
    assert [steps(board["loss"]) for board in boards("logs")] == [[1]]
    assert "resumed" not in train(lasting=False, report_to="tensorboard")
    assert [steps(board["loss"]) for board in boards("logs")] == [[1, 2, 3, 4, 5, 6]]


@slow
def test_fine_tuning_reports_its_held_out_losses(monkeypatch):
    monkeypatch.setenv("TRAINPOOL_METRICS_LOG", "log")
    base = tiny_models.save("llama")
    done = tiny_models.trained(base, max_steps=4, eval_every_steps=2, report_to="tensorboard")
    facts, (board,) = done["metrics"].metadata, boards(done["metrics"].path)
    held_out = [(point["step"], point["eval_loss"]) for point in logged() if "eval_loss" in point]
    assert held_out[::2] == [(0, facts["loss_before"]), (4, facts["loss_after"])]
    assert board["eval_loss"] == [(step, pytest.approx(loss)) for step, loss in held_out]
    assert steps(held_out) == [0, 2, 4] and board["final/steps"] == [(4, 4)]


@slow
@repeat
@mlflow_server.TOGETHER
def test_a_classifier_reports_into_the_run_that_kfp_opened(mlflow, monkeypatch):
    from tests.components.test_classifier import ClassifierRun, save_encoder, write

    run_id = mlflow.call("runs/create", {"experiment_id": "0"})["run"]["info"]["run_id"]
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    given = {"data": write(), "epochs": 1, "report_to": "mlflow"}
    done = tiny_models.trained(save_encoder(), ClassifierRun, finetune_classifier, **given)
    mlflow.call(
        "runs/log-parameter", {"run_id": run_id, "key": "learning_rate", "value": "0.00005"}
    )
    data = mlflow.call("runs/get", run_id=run_id)["run"]["data"]
    assert pairs(data["metrics"])["final/f1"] == done["metrics"].metadata["f1"]
    assert pairs(data["params"])["trainer.learning_rate"] == "5e-05"


@slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_tracker_that_dies_or_hangs_draws_one_warning(train, monkeypatch, number):
    def strike():
        (own,) = (p for p in psutil.Process().children() if "tensorboard" in p.cmdline())
        own.send_signal(number)

    monkeypatch.setattr(reporting, "_WAIT_S", 0.2 if number == signal.SIGSTOP else 60)
    (warning,) = warnings(train(at={3: strike}, report_to="tensorboard"))
    assert ("in time" if number == signal.SIGSTOP else "ended with code -9") in warning


@slow
def test_a_server_that_is_down_draws_one_warning_without_its_password(train, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://me:{SECRET}@127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        (warning,) = warnings(train(report_to="mlflow"))
    assert "mlflow may miss points: API request to" in warning and SECRET not in warning


@slow
@repeat
def test_a_tracker_that_comes_back_gets_every_point(train, capsys, monkeypatch):
    def repair():
        wait_for(lambda: "may miss points" in capsys.readouterr().out)
        os.remove("logs")

    Path("logs").touch()
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "logs")
    train(at={5: repair}, report_to="tensorboard")
    assert [steps(board["loss"]) for board in boards("logs")] == [[1, 2, 3, 4, 5, 6]]


@slow
@repeat
def test_no_login_and_no_address_each_draw_one_warning(train, monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        first, second = sorted(warnings(train(report_to="wandb mlflow")))
    assert "MLFLOW_TRACKING_URI is not set" in first and "API key" in second


@slow
def test_a_missing_package_is_refused_where_nothing_is_installed(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(BadInput, match="lacks mlflow. Run: .* -m pip install mlflow-skinny$"):
        train(report_to="mlflow,tensorboard")


@slow
@repeat
def test_elsewhere_a_missing_package_is_installed_for_the_tracker_alone(train, monkeypatch):
    monkeypatch.delenv("TRAINPOOL_SKIP_INSTALL")
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", os.getcwd())
    (warning,) = warnings(train(report_to="wandb"))
    assert "pip cannot install wandb" in warning
    with zipfile.ZipFile("wandb-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("wandb.py", "raise ImportError('imported from the wheel')")
        wheel.writestr(
            "wandb-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: wandb\nVersion: 1"
        )
        wheel.writestr("wandb-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("wandb-1.dist-info/RECORD", "")
    (warning,) = warnings(train(report_to="wandb"))
    assert "imported from the wheel" in warning
