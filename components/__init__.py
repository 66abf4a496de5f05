"""Reusable KFP components. Each works under stock KFP, and scales by `distributed_training`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainpool.components.digits import evaluate_digits, load_digits, train_digits
    from trainpool.components.finetuning import finetune, finetune_classifier
    from trainpool.components.from_functions import training_component
    from trainpool.components.registering import pick_best, register_model
    from trainpool.components.script import script_component

__all__ = [
    "evaluate_digits",
    "finetune",
    "finetune_classifier",
    "load_digits",
    "pick_best",
    "register_model",
    "script_component",
    "train_digits",
    "training_component",
]
_HOMES = {
    "digits": ("evaluate_digits", "load_digits", "train_digits"),
    "finetuning": ("finetune", "finetune_classifier"),
    "from_functions": ("training_component",),
    "registering": ("pick_best", "register_model"),
    "script": ("script_component",),
}


def __getattr__(name: str) -> Any:
    # On first use, since making a component packs its code, and a pipeline needs few of them.
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
