"""Each way of training gives on several ranks what it gives on one."""

import itertools
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.components import on_several_ranks as cases
from tests.components import test_classifier, test_export, tiny_models
from tests.rigs.marks import repeats
from tests.rigs.processes import BIN, ROOT, Started
from trainpool.components.training.process_group import joined
from trainpool.components.training.recipe import BadInput

pytestmark = pytest.mark.slow


@pytest.fixture
def alone():
    with tiny_models.leaving_the_group(), joined() as group:
        yield group


@pytest.mark.parametrize("ranks", [2, *repeats(3)])
def test_several_ranks_agree_with_one(ranks, alone):
    for name in ("gemma3", "gemma2", "mixtral", "mamba"):
        tiny_models.save(name, name)
    tiny_models.write_rows(), test_classifier.write(), test_classifier.save_encoder()
    test_export.save_chat_base(is_tied=True)
    launch = [BIN / "trainpool", "launch", f"--nproc-per-node={ranks}", "--launcher=direct"]
    several = Started([*launch, cases.__file__, "found.json"], {"PYTHONPATH": str(ROOT)})
    expected = {name: cases.tune(name, alone, strategy="ddp") for name in cases.TUNINGS}
    expected |= {name: cases.train(name, alone, strategy="ddp") for name in cases.OWN}
    assert "warning" not in several.ends_with(0).output
    found = json.loads(Path("found.json").read_text())
    for name in cases.TUNINGS:
        ours, theirs, error = found[name], expected[name], 0.02 if "precision" in name else 1e-4
        for key in theirs.keys() & {"loss_before", "loss_after", "accuracy"}:
            assert ours[key] == pytest.approx(theirs[key], abs=error), (name, key)
        files = (next(Path(each["model"]).glob("*.safetensors")) for each in (ours, theirs))
        torch.testing.assert_close(
            *map(load_file, files), atol=0.05 if error > 1e-4 else 5e-3, rtol=0
        )
    torch.manual_seed(0)
    idle = [each.item() for each in cases.Heads().idle.parameters()]
    for name in cases.OWN:
        assert found[name]["weights"] == pytest.approx(expected[name]["weights"], abs=1e-5), name
        assert found[name]["row"] == pytest.approx(11) and found[name]["weights"][4:] == idle


@pytest.mark.parametrize("name", ["unused", "a stream"])
def test_it_resumes_to_the_same_weights(name, alone, monkeypatch, capsys):
    expected = cases.train(name, alone)
    os.mkdir("saved")
    monkeypatch.setenv("TRAINPOOL_CHECKPOINT_DIR", "saved")
    for _ in range(2):
        assert cases.train(name, alone, checkpoint_every_steps=7) == expected
    assert "resumed from step 7" in capsys.readouterr().out


def test_a_stream_without_an_end_is_evaluated_on_what_was_trained_on(alone, monkeypatch):
    endless = {**cases.FUNCTIONS, "dataset": lambda _: itertools.count()}
    monkeypatch.setitem(cases.OWN, "endless", (endless, {"max_steps": 3}))
    assert cases.train("endless", alone)["row"] == pytest.approx(7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": lambda _, rows=iter(range(9)): rows}, "must give new rows at each call"),  # noqa: B008
        ({"dataset": lambda _: []}, "must return rows, and gave none"),
        ({"export": lambda model, path: None}, "export: your function wrote nothing"),
    ],
)
def test_mistakes(change, message, alone, monkeypatch):
    monkeypatch.setitem(cases.OWN, "wrong", (cases.FUNCTIONS | change, {}))
    with pytest.raises(BadInput, match=message):
        cases.train("wrong", alone)
