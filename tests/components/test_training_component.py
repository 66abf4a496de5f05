import os
from pathlib import Path

import pytest
import torch
from kfp import dsl
from safetensors.torch import load_file
from torch import nn

import trainpool
from tests.rigs.marks import repeats
from trainpool.components import training_component
from trainpool.components.training.recipe import BadInput
from trainpool.components.training.user_model import train_and_export

ROWS = 37


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(width, width), nn.Tanh())

    def forward(self, x):
        return x + self.inner(x)


def network(options):
    return nn.Sequential(
        nn.Linear(3, options["width"]), Block(options["width"]), nn.Linear(options["width"], 1)
    )


def rows(path):
    x = torch.randn(ROWS, 3, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True).sin(), torch.arange(ROWS))


def loss(model, batch):
    x, y, number = batch
    # Through its parts, which DDP's wrapper would not have, and not keep in step.
    predicted = model[2](model[1](model[0](x)))
    bits = torch.tensor(torch.finfo(predicted.dtype).bits)
    return {"loss": (predicted - y).square().mean(), "number": number.double().mean(), "bits": bits}


def sgd(parameters, learning_rate):
    # Unlike Adam, it shows a gradient that is off by a factor.
    return torch.optim.SGD(parameters, learning_rate, momentum=0.5)


FUNCTIONS = {"model": network, "dataset": rows, "loss": loss, "optimizer": sgd}
train = training_component(**FUNCTIONS)
COMMON = {"epochs": 4, "global_batch_size": 12, "learning_rate": 0.05, "options": {"width": 5}}


def trained(nproc, block=None, **inputs):
    @dsl.pipeline
    def pipeline():
        train(dataset=dsl.importer("unused", dsl.Dataset).output, **{**COMMON, **inputs})

    block = {"tasks": {"train": {}}, "nproc_per_node": nproc, "launcher": "direct", **(block or {})}
    return trainpool.run(pipeline, {"distributed_training": block}).tasks["train"].outputs


def trained_here(**settings):
    """On one rank, in this process."""
    inputs = {"dataset": dsl.Dataset(uri="unused"), "eval_dataset": None}
    inputs |= {"model": dsl.Model(uri="model"), "metrics": dsl.Metrics()}
    return train_and_export(FUNCTIONS, inputs | COMMON | settings)


def by_hand():
    torch.manual_seed(0)
    model, data = network(COMMON["options"]), rows("")
    optimizer = sgd(model.parameters(), 0.05)
    for epoch in range(4):
        for batch in torch.randperm(ROWS, generator=torch.Generator().manual_seed(epoch)).split(12):
            optimizer.zero_grad()
            loss(model, data[batch])["loss"].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    return model, loss(model, data[:])["loss"].item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nproc", "inputs"),
    [
        (2, {"micro_batch_size": 4}),
        *repeats(
            (
                2,
                {
                    "strategy": "fsdp",
                    "micro_batch_size": 4,
                    "checkpoint_every_steps": 5,
                    "loader_workers": 1,
                },
            )
        ),
    ],
    ids=["ddp", "fsdp"],
)
def test_it_agrees_with_a_plain_loop_in_one_process(nproc, inputs, capsys, monkeypatch):
    model, expected = by_hand()
    if "strategy" not in inputs:
        # The ranks go on from where one rank was after three steps.
        with monkeypatch.context() as patch:
            patch.setenv("TRAINPOOL_CHECKPOINT_DIR", "alone")
            trained_here(max_steps=4, checkpoint_every_steps=3, max_grad_norm=0.5)
        inputs = {**inputs, "resume_from": os.path.abspath("alone")}
    block = {"checkpoint_dir": "saved"}
    outputs = trained(nproc, block, max_grad_norm=0.5, **inputs)
    assert outputs["loss"] == pytest.approx(expected, abs=1e-5)
    assert outputs["metrics"].metadata["number"] == pytest.approx((ROWS - 1) / 2)
    torch.testing.assert_close(
        load_file(f"{outputs['model'].uri}/model.safetensors"), model.state_dict()
    )
    if "strategy" in inputs:
        # The newest checkpoint, of the last step, is cut short.
        os.truncate(next(Path("saved").rglob("*16/__1_0.distcp")), 100)
        (folder,) = Path("saved/train").absolute().iterdir()
        again = trained(1, block, max_grad_norm=0.5, resume_from=str(folder), **inputs)
        assert again["loss"] == pytest.approx(expected, abs=1e-5)
        said = capsys.readouterr().err
        assert "16 cannot be resumed from: a file is cut short" in said
        assert "resumed from step 15" in said
    else:
        assert "resumed from step 3" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "strategy"), [("bf16", "ddp"), ("fp16", "fsdp")])
@pytest.mark.repeat
def test_mixed_precision(precision, strategy):
    outputs = trained(2, precision=precision, strategy=strategy, max_grad_norm=0.5)
    assert outputs["metrics"].metadata["bits"] == 16
    # fp16 skips steps until its loss scale has settled.
    assert outputs["loss"] == pytest.approx(by_hand()[1], abs=0.05 if precision == "fp16" else 0.01)


@pytest.mark.slow
def test_a_loss_that_is_not_finite_is_no_success():
    with pytest.raises(BadInput, match=r"the loss is (nan|inf) at step \d+. Lower"):
        trained_here(learning_rate=1e9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": lambda: None}, "model: give a function that is defined with `def`"),
        ({"loss": rows}, "loss: rows will be called with 2 arguments"),
        ({"defaults": {"epoch": 1}}, "Did you mean epochs"),
        ({"defaults": {"epochs": "many"}}, "defaults: epochs takes int, not 'many'"),
        ({"defaults": {"epochs": 2.5}}, "epochs takes int"),
        ({"defaults": {"seed": True}}, "seed takes int"),
        ({"defaults": {"learning_rate": "0.1"}}, "learning_rate takes float"),
        ({"defaults": {"options": [1]}}, "options takes dict"),
        ({"defaults": {"schedule": "step"}}, "defaults: schedule: step is not one of"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises(trainpool.InputError, match=message):
        training_component(**{"model": network, "dataset": rows, "loss": loss, **change})
