"""The body of the component that `training_component` makes."""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import os
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from safetensors.torch import save_file

from . import samples
from .batches import Rows
from .checkpoint_folders import before_restart, outlasts_execution
from .parallel import full_state
from .process_group import Group, joined
from .recipe import BadInput, Recipe
from .streams import Stream, is_stream
from .trackers.reporting import Reporter, reporting
from .trainer import Trainer


def train_and_export(
    functions: Mapping[str, Callable[..., Any]], inputs: Mapping[str, Any]
) -> float:
    recipe = Recipe.from_inputs(inputs)
    bound = {role: _with_options(f, inputs["options"]) for role, f in functions.items()}
    with joined() as group, reporting(inputs, recipe, group) as reporter:
        return _run(bound, inputs, recipe, group, reporter)


def _run(
    user: Mapping[str, Callable[..., Any]],
    inputs: Mapping[str, Any],
    recipe: Recipe,
    group: Group,
    reporter: Reporter,
) -> float:
    def rows(name: str) -> Any:
        opened = functools.partial(user["dataset"], inputs[name].path)
        if is_stream(data := opened()):
            if recipe.loader_workers:
                group.warn(f"{name} is an iterable, so loader_workers is not used for it.")
            return Stream(name, opened, user.get("collate"), recipe, group)
        if not hasattr(data, "__len__") or not len(data):
            raise BadInput(f"{name}: your dataset function must return rows, and gave none.")
        return Rows(data, user.get("collate"))

    # Equal on all ranks: FSDP keeps each rank's own slice of the first weights.
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(recipe.seed)
    training = rows("dataset")
    held_out = rows("eval_dataset") if inputs["eval_dataset"] else training
    optimizer = user.get("optimizer", torch.optim.AdamW)
    model, trained_from = user["model"](), {"options": _digest(inputs["options"])}
    if group.decided_by_first(lambda: outlasts_execution() or recipe.resume_from):
        trained_from |= _about_rows(training, recipe, group)
        trained_from["the first weights"] = samples.of_weights(model)
    trainer = Trainer(model, user["loss"], recipe, group, optimizer, reporter=reporter)
    steps = trainer.fit(training, trained_from)
    means = trainer.evaluate(held_out)
    if held_out is not training:
        reporter.point(step=steps, eval_loss=means["loss"])
    reporter.final(steps, means)
    _export(user, model, inputs["model"].path, recipe, group)
    if group.rank == 0:
        inputs["model"].metadata.update(framework="pytorch", steps=steps, world_size=group.size)
        for name, value in means.items():
            inputs["metrics"].log_metric(name, value)
    return means["loss"]


def _about_rows(rows: Any, recipe: Recipe, group: Group) -> dict[str, Any]:
    if isinstance(rows, Stream):
        return {"the rows": rows.sample, "the stream": rows.digest, "steps": rows.steps(recipe)}
    # A restart has the same rows, and reading them all takes as long as an epoch's loading.
    known = group.decided_by_first(lambda: before_restart().get("the rows"))
    return {"the rows": known or samples.of_rows(rows.data, recipe.loader_workers, group)}


def _export(user: Mapping[str, Any], model: Any, path: str, recipe: Recipe, group: Group) -> None:
    is_whole = "export" in user and recipe.strategy == "ddp"
    state = {} if is_whole else full_state(model)
    if group.rank:
        return
    os.makedirs(path, exist_ok=True)
    if "export" not in user:
        save_file(state, os.path.join(path, "model.safetensors"), {"format": "pt"})
        return
    if not is_whole:
        model = user["model"]()
        model.load_state_dict(state)
    user["export"](model.eval(), path)
    if not os.listdir(path):
        raise BadInput("export: your function wrote nothing. Save the model in the folder it gets.")


def _digest(value: Any) -> Any:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _with_options(function: Callable[..., Any], options: Any) -> Callable[..., Any]:
    wanted = "options" in inspect.signature(function).parameters
    return functools.partial(function, options=options) if wanted else function
