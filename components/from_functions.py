"""Bring your own model: a training component made from three functions."""

import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Optional

from kfp.dsl import Dataset, Input, Metrics, Model, Output

from trainpool.components import builder
from trainpool.components.function_source import Functions
from trainpool.components.recipe_inputs import with_recipe
from trainpool.components.renewing import Renewed
from trainpool.components.training.recipe import BadInput, Recipe
from trainpool.components.user_modules import UserModules
from trainpool.errors import InputError, did_you_mean
from trainpool.runtime.step.install import listed_in

_ARGUMENTS = {"model": 0, "dataset": 1, "loss": 2, "optimizer": 2, "collate": 1, "export": 2}


def training_component(
    *,
    model: Callable[..., Any],
    dataset: Callable[..., Any],
    loss: Callable[..., Any],
    optimizer: Callable[..., Any] | None = None,
    collate: Callable[..., Any] | None = None,
    name: str = "train",
    defaults: Mapping[str, Any] | None = None,
    base_image: str = builder.TORCH_IMAGE,
    packages_to_install: Sequence[str] = (),
    source: builder.Location | None = None,
    exclude: Sequence[str] = (),
    include: Sequence[str] = (),
    requirements: builder.Location | None = None,
    export: Callable[..., Any] | None = None,
) -> Any:
    """Make a KFP component that trains your model at any scale.

    Args:
        model: `model()` returns a `torch.nn.Module`.
        dataset: `dataset(path)` returns the rows in a Dataset artifact, as anything with `len`
            and indexing, or as an iterable.
        loss: `loss(model, batch)` returns the mean loss over the batch's rows, or a mapping with
            that under "loss" and other means to evaluate.
        optimizer: `optimizer(parameters, learning_rate)` returns one. Default: AdamW.
        collate: `collate(rows)` makes a batch. Default: torch's.
        name: The component's name, and so its task's.
        defaults: Other defaults for the component's inputs.
        base_image: An image that has torch, or can install it.
        packages_to_install: What the functions need besides torch.
        source: A folder to copy to every replica. Ranks run in it, and can import from it.
            Default: only those of your modules and packages that the functions import.
        exclude: What is not copied, as gitignore patterns.
        include: What is copied although git ignores it.
        requirements: A requirements.txt or pyproject.toml to install from.
        export: `export(model, path)` saves the trained model in the folder `path`, on rank 0.
            Default: its state dict, as `model.safetensors`.

    A function that has a parameter named `options` is given the component's input of that name.
    """
    given = {"model": model, "dataset": dataset, "loss": loss}
    optional = {"optimizer": optimizer, "collate": collate, "export": export}
    given |= {role: function for role, function in optional.items() if function is not None}
    unwanted, wanted = builder.patterns(exclude), builder.patterns(include)
    own = None if source is None else builder.pack_source(source, unwanted, wanted)
    files = builder.requirement_files(requirements, own)
    packages = ["torch>=2.4", "numpy", "safetensors", *packages_to_install]
    listed = [name for text in files.values() for name in listed_in(text.decode())]
    caller, packed = sys._getframe(1).f_globals, own.packed if own else None

    def copy() -> tuple[str, Callable[[], Any]]:
        modules = UserModules([*packages, *listed], unwanted, [] if own else wanted)
        functions = Functions(given, modules, caller)
        return functions.source, lambda: make(functions, modules)

    def make(functions: Functions, modules: UserModules) -> Any:
        for role, function in given.items():
            _check_signature(role, function, _ARGUMENTS[role])
        _check_defaults(defaults or {})
        found = modules.pack(functions.imports, packed, functions.files)
        written = hashlib.sha256(repr(sorted(functions.written)).encode()).hexdigest()
        code = builder.own_modules("training", "training/trackers")
        code["user_functions.py"] = functions.source.encode()
        return builder.make_component(
            train,
            name,
            {**files, **code},
            code=["training_component", written],
            more=[each for each in (packed, found) if each],
            defaults=defaults,
            base_image=base_image,
            packages_to_install=packages,
        )

    return Renewed(copy)


def _check_defaults(defaults: Mapping[str, Any]) -> None:
    inputs = inspect.signature(train).parameters
    for key, value in defaults.items():
        if key not in inputs or inputs[key].default in (None, inspect.Parameter.empty):
            raise InputError(
                f"defaults: {key} is no input with a default.{did_you_mean(key, inputs)}"
            )
        kind = type(inputs[key].default)
        try:
            # As the pipeline will hold it: 1e3 is a whole number, and "3" and True are none.
            held = json.loads(json.dumps(value, allow_nan=False))
            fits = not isinstance(held, bool) and kind(held) == held
        except (TypeError, ValueError):
            fits = False
        if not fits:
            raise InputError(f"defaults: {key} takes {kind.__name__}, not {value!r}.")
    try:
        Recipe.from_inputs(defaults)
    except BadInput as error:
        raise InputError(f"defaults: {error}") from None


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


@with_recipe()
def train(
    dataset: Input[Dataset],
    model: Output[Model],
    metrics: Output[Metrics],
    eval_dataset: Optional[Input[Dataset]] = None,  # noqa: UP045
    options: dict = {},  # type: ignore[type-arg]  # noqa: B006
) -> NamedTuple("Outputs", [("loss", float)]):  # type: ignore[valid-type]
    """Train a model with DDP or FSDP2, and export its weights.

    Args:
        dataset: The rows to train on.
        eval_dataset: The rows to evaluate on. Default: the training rows.
        options: Passed to your functions.
        model: A folder with `model.safetensors`, an ordinary state dict, or what `export` wrote.
        metrics: What the loss function returns, averaged over the evaluation rows.

    Returns:
        loss: The mean loss over the evaluation rows.
    """
    inputs = dict(locals())
    from user_functions import FUNCTIONS  # type: ignore[import-not-found]

    from trainpool.components.training.user_model import train_and_export

    return (train_and_export(FUNCTIONS, inputs),)
