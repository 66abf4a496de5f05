"""Bring your own model: a training component made from three functions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Optional

from kfp.dsl import Dataset, Input, Metrics, Model, Output

from trainpool.components import packing
from trainpool.components.function_source import module_source
from trainpool.errors import InputError, did_you_mean


def training_component(
    *,
    model: Callable[..., Any],
    dataset: Callable[..., Any],
    loss: Callable[..., Any],
    optimizer: Callable[..., Any] | None = None,
    collate: Callable[..., Any] | None = None,
    name: str = "train",
    defaults: Mapping[str, Any] | None = None,
    base_image: str = packing.TORCH_IMAGE,
    packages_to_install: Sequence[str] = (),
) -> Any:
    """Make a KFP component that trains your model at any scale.

    Args:
        model: `model()` returns a `torch.nn.Module`.
        dataset: `dataset(path)` returns the rows in a Dataset artifact, as anything with `len`
            and indexing.
        loss: `loss(model, batch)` returns the mean loss over the batch's rows, or a mapping with
            that under "loss" and other means to evaluate.
        optimizer: `optimizer(parameters, learning_rate)` returns one. Default: AdamW.
        collate: `collate(rows)` makes a batch. Default: torch's.
        name: The component's name, and so its task's.
        defaults: Other defaults for the component's inputs.
        base_image: An image that has torch, or can install it.
        packages_to_install: What the functions need besides torch.

    A function that has a parameter named `options` is given the component's input of that name.
    """
    given = {"model": model, "dataset": dataset, "loss": loss}
    given |= {k: f for k, f in (("optimizer", optimizer), ("collate", collate)) if f is not None}
    files = {**packing.own_modules("training"), "user_functions.py": module_source(given).encode()}
    for role, count in {"model": 0, "dataset": 1, "loss": 2, "optimizer": 2, "collate": 1}.items():
        if role in given:
            _check_signature(role, given[role], count)
    component = packing.make_component(
        train,
        name,
        packing.archive(files),
        base_image=base_image,
        packages_to_install=["torch>=2.4", "numpy", "safetensors", *packages_to_install],
    )
    inputs = component.component_spec.inputs
    for key, value in (defaults or {}).items():
        if key not in inputs or inputs[key].default is None:
            raise InputError(
                f"defaults: {key} is no input with a default.{did_you_mean(key, inputs)}"
            )
        inputs[key].default = value
    return component


def _check_signature(role: str, function: Callable[..., Any], count: int) -> None:
    signature = inspect.signature(function)
    options: dict[str, Any] = {"options": {}} if "options" in signature.parameters else {}
    try:
        signature.bind(*range(count), **options)
    except TypeError as error:
        raise InputError(
            f"{role}: {function.__name__} will be called with {count} arguments, and `options` if "
            f"it has that parameter, but: {error}."
        ) from None


def train(
    dataset: Input[Dataset],
    model: Output[Model],
    metrics: Output[Metrics],
    eval_dataset: Optional[Input[Dataset]] = None,  # noqa: UP045
    epochs: int = 1,
    max_steps: int = 0,
    global_batch_size: int = 64,
    micro_batch_size: int = 0,
    learning_rate: float = 0.001,
    schedule: str = "constant",
    warmup_steps: int = 0,
    max_grad_norm: float = 0.0,
    strategy: str = "ddp",
    precision: str = "fp32",
    checkpoint_every_steps: int = 0,
    loader_workers: int = 0,
    seed: int = 0,
    options: dict = {},  # type: ignore[type-arg]  # noqa: B006
) -> NamedTuple("Outputs", [("loss", float)]):  # type: ignore[valid-type]
    """Train a model with DDP or FSDP2, and export its weights.

    Args:
        dataset: The rows to train on.
        eval_dataset: The rows to evaluate on. Default: the training rows.
        epochs: Passes over the data.
        max_steps: Above 0, the number of optimizer steps, in place of `epochs`.
        global_batch_size: Rows in one optimizer step, over all ranks together.
        micro_batch_size: Above 0, the most rows in one forward pass; gradients accumulate.
        learning_rate: The rate, or with a schedule its peak.
        schedule: `constant`, `linear` or `cosine`.
        warmup_steps: Steps over which the rate rises from zero.
        max_grad_norm: Above 0, clip the gradient to this norm.
        strategy: `ddp`, or `fsdp` to shard the weights with FSDP2.
        precision: `fp32`, `bf16`, `fp16`, or `auto` for bf16 on GPUs that have it.
        checkpoint_every_steps: 0 saves every ten minutes. SIGTERM also saves.
        loader_workers: Processes that load data for each rank.
        seed: Decides the first weights and the order of the rows.
        options: Passed to your functions.
        model: A folder with `model.safetensors`, an ordinary state dict.
        metrics: What the loss function returns, averaged over the evaluation rows.

    Returns:
        loss: The mean loss over the evaluation rows.
    """
    inputs = dict(locals())
    from user_functions import FUNCTIONS  # type: ignore[import-not-found]

    from trainpool.components.training.custom import train_and_export

    return (train_and_export(FUNCTIONS, inputs),)
