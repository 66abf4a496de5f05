"""A checkpoint is resumed from only by the training that it belongs to. One rank, in process."""

import gc
import itertools
import os
import random
import resource
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy
import pytest
import torch
from kfp import dsl
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter

from tests import released
from trainpool.components.training import checkpoints
from trainpool.components.training.batches import Rows
from trainpool.components.training.process_group import Group
from trainpool.components.training.recipe import BadInput, Recipe
from trainpool.components.training.user_model import train_and_export

pytestmark = pytest.mark.slow


def rows(_):
    x = torch.tensor([float(line) for line in Path("rows.txt").read_text().split()])[:, None]
    # As augmentation does, this draws random numbers.
    return [(one + torch.rand(1) / 100, 2 * one) for one in x]


def model():
    made = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Linear(64, 1))
    made[0].requires_grad_(False).bias.fill_(float(Path("base.txt").read_text()))
    return made


def loss(network, batch):
    return (network(batch[0]) - batch[1]).square().mean()


@pytest.fixture
def train(monkeypatch, capsys):
    # Each training collects garbage, and would go through all that earlier tests have imported.
    gc.collect()
    gc.freeze()
    Path("rows.txt").write_text(" ".join(str(n / 40) for n in range(40)))
    Path("base.txt").write_text("0.5")

    def run(folder="saved", execution=None, loss=loss, own={}, **settings):
        """Returns the loss, and what it printed."""
        os.makedirs(folder, exist_ok=True)
        Path(folder, ".trainpool-inputs.json").touch()
        monkeypatch.setenv("TRAINPOOL_CHECKPOINT_DIR", folder)
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", execution or os.urandom(4).hex())
        inputs = {"dataset": dsl.Dataset(uri="unused"), "eval_dataset": None, "options": {}}
        inputs |= {"model": dsl.Model(uri="model"), "metrics": dsl.Metrics(uri="metrics")}
        inputs |= {"max_steps": 6, "global_batch_size": 8, "checkpoint_every_steps": 2, **settings}
        try:
            result = train_and_export({"model": model, "dataset": rows, "loss": loss} | own, inputs)
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
        return result, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [("rows.txt", "0.925", "0.926", "the rows"), ("base.txt", "0.5", "0.6", "the first weights")],
)
def test_other_contents_start_afresh_and_nothing_is_lost(train, file, old, new, cause):
    first, before = train()[0], Path(file).read_text()
    Path(file).write_text(before.replace(old, new))
    result, said = train()
    assert f"warning: saved is not resumed from: it differs in {cause}." in said
    assert "resumed from step" not in said and result == train("other")[0] != first
    assert train()[1].startswith("resumed from step 6")
    Path(file).write_text(before)
    assert train() == (first, "resumed from step 6\n")


def test_only_settings_that_decide_the_result_count(train):
    train()
    assert "resumed from step 6" in train(micro_batch_size=2)[1]
    assert "differs in learning_rate (0.001, now 0.1)" in train(learning_rate=0.1)[1]


def test_a_restart_trusts_rows_that_come_out_differently(train):
    train(execution="one")
    Path("rows.txt").write_text(" ".join(reversed(Path("rows.txt").read_text().split())))
    assert "resumed from step 6" in train(execution="one")[1]


def test_resume_from_goes_on_to_more_steps(train):
    train()
    result, said = train("longer", max_steps=9, resume_from="saved")
    assert "resumed from step 6" in said and "differs in max_steps (6, now 9)" in said
    assert result == pytest.approx(train("whole", max_steps=9)[0], abs=1e-6)
    assert "resumed from step 9" in train("longer", max_steps=9, resume_from="saved")[1]
    assert "from step 4" in train("one", resume_from="saved/trainpool-step-00000004")[1]
    with pytest.raises(BadInput, match="of step 6, and this training has only 3"):
        train("shorter", max_steps=3, resume_from="saved")
    with pytest.raises(BadInput, match="resume_from: there is no checkpoint in /.*/svaed"):
        train("typo", resume_from="svaed")


def replace(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


def zero_the_weights(at):
    state = {"model": {"1.weight": torch.empty(1, 64)}}
    torch.distributed.checkpoint.load(state, checkpoint_id=at, no_dist=True)
    replace(at / "__0_0.distcp", state["model"]["1.weight"].numpy().tobytes(), bytes(256))


DAMAGES = {
    "zeros": zero_the_weights,
    "a digit": lambda at: replace(at / "complete.json", b'"step": ', b'"step": 1'),
    "cut": lambda at: os.truncate(at / "__0_0.distcp", (at / "__0_0.distcp").stat().st_size - 900),
    "gone": lambda at: (at / "__0_0.distcp").unlink(),
    "metadata": lambda at: os.truncate(at / ".metadata", 10),
    "marker": lambda at: os.truncate(at / "complete.json", 10),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_checkpoint_gives_way(train, damage):
    expected = train()[0]
    older, newest = sorted(Path("saved").glob("trainpool-step-*"))
    damage(newest)
    result, said = train()
    assert f"warning: {newest} " in said and "resumed from step 4" in said and result == expected
    for each in (older, newest):
        damage(each)
    result, said = train()
    assert "resumed from step" not in said and "Traceback" not in said and result == expected


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("name", ["complete.json", "__0_0.distcp"])
def test_a_read_error_costs_no_checkpoint(train, name):
    """Permissions do not stop root. A link to itself stops anyone."""

    def obstruct(at):
        (at / name).rename(at / "aside")
        (at / name).symlink_to(name)

    expected = train()[0]
    older, newest = sorted(Path("saved").glob("trainpool-step-*"))
    obstruct(newest)
    before = contents(newest)
    result, said = train()
    assert f"{newest} cannot be resumed from: [Errno 40]" in said
    assert "resumed from step 4" in said and result == expected
    obstruct(older)
    with pytest.raises(BadInput, match="cannot be read: .* Retry when it can be read"):
        train()
    assert contents(newest) == before and (older / "aside").exists()
    (newest / "aside").replace(newest / name)
    assert "resumed from step 6" in train()[1]


def test_an_old_checkpoint_that_cannot_be_removed_does_not_cost_the_new_one(train):
    Path("elsewhere").mkdir(), Path("saved").mkdir()
    Path("saved/trainpool-step-00000001").symlink_to("../elsewhere")
    expected, said = train()
    assert "cannot remove the old checkpoint saved/trainpool-step-00000001" in said
    assert sorted(path.name[-1] for path in Path("saved").glob("trainpool-*")) == ["1", "4", "6"]
    assert train() == (expected, "resumed from step 6\n")


def test_a_save_that_fails_ends_the_training_only_if_that_lasts(train, monkeypatch):
    expected, limits = train("other")[0], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        result, said = train()
        monkeypatch.setattr(checkpoints, "_FAILING_S", 0.0)
        assert train()[0] == expected
        with pytest.raises(BadInput, match="no checkpoint could be saved.*File too large"):
            train(max_steps=20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "warning: cannot save checkpoints in saved: [Errno 27] File too large." in said
    assert result == expected and not list(Path("saved").glob("trainpool-step-*"))


class Noisy(Sequence):
    def __len__(self):
        return 600

    def __getitem__(self, number):
        x = float(Path("base.txt").read_text()) if number == 400 else 0.0
        return torch.tensor([x, random.random(), numpy.random.rand(), torch.rand(()).item()])


def averaged():
    made = torch.nn.ModuleDict({name: torch.nn.Linear(4, 1) for name in ("own", "mean", "still")})
    made.mean.requires_grad_(False), made.still.requires_grad_(False)
    return made


def averaging_loss(network, batch):
    if network.training:
        network.mean.weight.data.lerp_(network.own.weight.data, 0.3)
    noise = random.random() + numpy.random.rand() + torch.rand(())
    return (network.own(batch) + network.mean(batch) + network.still(batch) - noise).square().mean()


AVERAGING = {"model": averaged, "dataset": lambda _: Noisy(), "loss": averaging_loss}


@pytest.mark.parametrize("workers", [0, 2])
def test_frozen_weights_that_change_and_all_noise_come_through(train, workers):
    expected = train(own=AVERAGING)[0]
    assert train(own=AVERAGING) == (expected, "resumed from step 6\n")
    shutil.rmtree("saved/trainpool-step-00000006")
    result, said = train(own=AVERAGING, loader_workers=workers)
    assert "resumed from step 4" in said and result == expected
    keys = FileSystemReader("saved/trainpool-step-00000006").read_metadata().state_dict_metadata
    saved = {key for key in keys if key.startswith("model.")}
    assert saved == {"model.own.weight", "model.own.bias", "model.mean.weight"}


def test_no_two_ranks_steps_or_generators_draw_the_same():
    drawn, recipe = [], Recipe(global_batch_size=8, micro_batch_size=2)
    Path("base.txt").write_text("0")
    for rank, start in itertools.product((0, 1), (0, 2)):
        group = Group(rank, 2, 0, torch.device("cpu"), None)
        drawn += [batch for _, batch in Rows(Noisy()).training(recipe, group, start, start + 2)]
    assert len(torch.cat(drawn)[:, 1:].unique()) == 4 * 8 * 3


def test_one_changed_row_among_many_noisy_ones_is_seen(train):
    train(own=AVERAGING)
    Path("base.txt").write_text("0.6")
    assert "it differs in the rows" in train(own=AVERAGING)[1]


def test_a_stream_is_compared_as_far_as_it_was_trained_on(train):
    own = {"dataset": lambda _: iter(rows(_)), "model": lambda: torch.nn.Linear(1, 1)}
    expected = train(own=own, max_steps=4)[0]
    shutil.rmtree("saved/trainpool-step-00000004")
    result, said = train(own=own, max_steps=4)
    assert "resumed from step 2" in said and result == expected
    assert "resumed from step 4" in train(own=own, max_steps=4)[1]
    Path("rows.txt").write_text(Path("rows.txt").read_text().replace("0.775", "0.776"))
    assert "it differs in the stream" in train(own=own, max_steps=4)[1]


class Counting(torch.optim.AdamW):
    """As Prodigy does, it keeps state among its settings."""

    def step(self, closure=None):
        self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1
        self.param_groups[0]["lr"] *= self.param_groups[0]["count"]
        super().step()


def test_resume_from_takes_new_settings_and_keeps_the_optimizers_own(train):
    def run(folder, decay, **settings):
        own = {"optimizer": lambda weights, rate: Counting(weights, rate, weight_decay=decay)}
        own["loss"] = lambda network, batch: loss(network, batch) * 0
        train(folder, own=own, learning_rate=0.01, **settings)
        return load_file("model/model.safetensors")["1.weight"]

    before = run("saved", 0.0)
    after = run("longer", 0.5, max_steps=8, resume_from="saved")
    torch.testing.assert_close(after, before * (1 - 0.07 * 0.5) * (1 - 0.08 * 0.5))


def test_resume_from_may_add_momentum(train):
    def run(folder, momentum, **settings):
        own = {"optimizer": lambda weights, rate: torch.optim.SGD(weights, rate, momentum)}
        return train(folder, own=own, **settings)[0]

    run("saved", 0.0)
    plain, fast = (run(f"with {m}", m, max_steps=9, resume_from="saved") for m in (0.0, 0.9))
    assert fast < plain == run("whole", 0.0, max_steps=9)


def test_the_writer_leaves_the_gpu_alone(train, monkeypatch):
    """Its thread has chosen no GPU, so every rank would open the first."""
    copying_ahead, real = [], FileSystemWriter.write_data

    def write_data(self, *given):
        copying_ahead.append(self.per_thread_copy_ahead)
        return real(self, *given)

    monkeypatch.setattr(FileSystemWriter, "write_data", write_data)
    train()
    assert copying_ahead == [0, 0, 0]


@pytest.mark.parametrize("inputs", [{}, {"folder": "other", "resume_from": "saved"}])
def test_a_checkpoint_of_format_1_resumes(train, inputs):
    shutil.copytree(Path(released.__file__).with_name("checkpoint_format_1"), "saved")
    result, said = train(**inputs)
    assert "resumed from step 4" in said and "differs" not in said
    # What the run of commit 6732eb6 that wrote it ended with.
    assert result == pytest.approx(1.5424742, abs=1e-6)
