"""Trainings that `test_any_size.py` runs alone and on several ranks, which start only once."""

import gc
import json
import os
import random
import sys
import tempfile
from pathlib import Path

import transformers
from kfp import dsl
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.components import tiny_models
from trainpool import components
from trainpool.components.llm.causal import CausalRun
from trainpool.components.llm.classifier import ClassifierRun
from trainpool.components.training import user_model
from trainpool.components.training.process_group import joined
from trainpool.components.training.recipe import Recipe
from trainpool.components.training.trackers.reporting import reporting

TUNING = {"max_steps": 3, "global_batch_size": 5, "learning_rate": 0.01, "lora_dropout": 0.0}
TUNINGS = {
    "a vision tower": ("gemma3", {"micro_batch_size": 2}),
    "experts": ("mixtral", {"strategy": "fsdp", "method": "full", "gradient_checkpointing": True}),
    "tied weights": ("gemma2", {"strategy": "fsdp", "merge": True, "eval_every_steps": 2}),
    "a state": ("mamba", {"strategy": "fsdp", "global_batch_size": 1}),
    "mixed precision": ("gemma2", {"strategy": "fsdp", "method": "full", "precision": "bf16"}),
    "new tokens": ("base", {"strategy": "fsdp", "data": "chats.csv"}),
    "a classifier": ("encoder", {"strategy": "fsdp", "method": "lora", "data": "rows.csv"}),
}


class Heads(nn.Module):
    """Few rows use `rare`, so some ranks and steps do not. None uses `idle`."""

    def __init__(self):
        super().__init__()
        self.body, self.rare, self.idle = (nn.Linear(1, 1) for _ in range(3))


def loss(model, batch):
    x = batch[:, None].float() / 20
    predicted = checkpoint(model.body, x.requires_grad_(), use_reentrant=True)
    if (is_rare := batch[:, None] % 9 == 0).any():
        predicted = predicted + is_rare * model.rare(x)
    return {"loss": (predicted - x.sin()).square().mean(), "row": batch.float().mean()}


def stream(_):
    rows = list(range(23))
    random.shuffle(rows)
    yield from rows


def export(model, path):
    Path(path, "weights.json").write_text(json.dumps([w.item() for w in model.parameters()]))


FUNCTIONS = {"model": Heads, "dataset": lambda _: list(range(23)), "loss": loss, "export": export}
OWN = {
    "unused": (FUNCTIONS, {}),
    "unused, sharded": (FUNCTIONS, {"strategy": "fsdp"}),
    "a stream": ({**FUNCTIONS, "dataset": stream}, {}),
}


def tune(name, group, **changes):
    folder, given = TUNINGS[name]
    is_classifier = folder == "encoder"
    component = components.finetune_classifier if is_classifier else components.finetune
    given = {"data": "rows.jsonl", "samples": 1, **TUNING, **given, **changes}
    inputs = tiny_models.inputs_of(component, base_model=folder, **given)
    run, recipe = ClassifierRun if is_classifier else CausalRun, Recipe.from_inputs(inputs)
    with reporting(inputs, recipe, group) as reporter:
        facts = run(inputs, recipe, group, tempfile.mkdtemp(dir="."), reporter).train()
    return {**facts, "model": inputs["model"].path}


def train(name, group, **changes):
    functions, given = OWN[name]
    inputs = {"dataset": dsl.Dataset(uri="unused"), "eval_dataset": None, "options": {}}
    inputs |= {"model": dsl.Model(uri=tempfile.mkdtemp(dir=".")), "metrics": dsl.Metrics()}
    inputs |= {"epochs": 2, "global_batch_size": 5, "micro_batch_size": 1, "learning_rate": 0.1}
    recipe = Recipe.from_inputs(inputs | given | changes)
    with reporting(inputs, recipe, group) as reporter:
        user_model._run(functions, inputs, recipe, group, reporter)
    if not group.rank:
        weights = json.loads(Path(inputs["model"].path, "weights.json").read_text())
        return {**inputs["metrics"].metadata, "weights": weights}


if __name__ == "__main__":
    # As the components do, or each collection would go through all that was imported.
    gc.freeze()
    transformers.logging.disable_progress_bar()
    os.environ.pop("TRAINPOOL_CHECKPOINT_DIR", None)
    with joined() as group:
        found = {name: tune(name, group) for name in TUNINGS}
        found |= {name: train(name, group) for name in OWN}
        if not group.rank:
            Path(sys.argv[1]).write_text(json.dumps(found))
