"""The inputs that every bundled trainer has: the fields of `Recipe`."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from trainpool.components.builder import function_from
from trainpool.components.training.recipe import Recipe

_DESCRIPTIONS = {
    "epochs": "Passes over the data.",
    "max_steps": "Above 0, the number of optimizer steps, in place of `epochs`.",
    "global_batch_size": "Rows in one optimizer step, over all ranks together.",
    "micro_batch_size": "Above 0, the most rows in one forward pass; gradients accumulate.",
    "learning_rate": "The rate, or with a schedule its peak.",
    "schedule": "`constant`, `linear` or `cosine`.",
    "warmup_steps": "Steps over which the rate rises from zero.",
    "max_grad_norm": "Above 0, clip the gradient to this norm.",
    "strategy": "`ddp`, or `fsdp` to shard the weights with FSDP2.",
    "precision": "`fp32`, `bf16`, `fp16`, or `auto` for bf16 on GPUs that have it.",
    "checkpoint_every_steps": "0 saves every ten minutes. SIGTERM also saves.",
    "loader_workers": "Processes that load data for each rank.",
    "seed": "Decides all that is random, such as the first weights and the order of the rows.",
    "resume_from": "Another run's checkpoint folder to go on from, as after raising the steps.",
    "report_to": "`tensorboard`, `mlflow`, `wandb`, several with commas between, or `none`.",
}


def with_recipe(*without: str, args: str = "", **defaults: Any) -> Callable[..., Any]:
    """Decorates a component's function, which takes its inputs with `locals()`.

    `args` has more lines for the Args of its docstring.
    """
    own = [field for field in fields(Recipe) if field.name not in without]
    signature = "".join(f"{f.name}: {f.type} = {defaults.get(f.name, f.default)!r},\n" for f in own)
    described = "".join(f"        {f.name}: {_DESCRIPTIONS[f.name]}\n" for f in own)

    def decorate(function: Callable[..., Any]) -> Any:
        text = "def " + inspect.getsource(function).partition("\ndef ")[2]
        text = text.replace(") -> ", f"{signature}) -> ", 1)
        text = text.replace("\n    Returns:", f"{args}{described}\n    Returns:", 1)
        return function_from(text, function.__name__, function.__globals__)

    return decorate
