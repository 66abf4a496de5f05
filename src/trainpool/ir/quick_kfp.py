"""Import kfp without its client, which takes most of the time and which few pipelines use."""

import importlib
import importlib.util
import os
import sys
from typing import Any

# KFP's own switch, with which its tasks start. `kfp.dsl` heeds it too, so it must not stay set.
_BARE = "_KFP_RUNTIME"


def import_kfp() -> None:
    """Whatever `import kfp` would have brought comes when it is asked for."""
    if "kfp" in sys.modules or _BARE in os.environ:
        return
    os.environ[_BARE] = "true"
    try:
        kfp = importlib.import_module("kfp")
    finally:
        del os.environ[_BARE]

    def on_missing(name: str) -> Any:
        if importlib.util.find_spec(f"kfp.{name}"):
            return importlib.import_module(f"kfp.{name}")
        if vars(kfp).pop("__getattr__", None):
            importlib.import_module("kfp.components")
            vars(kfp)["Client"] = importlib.import_module("kfp.client").Client
        return getattr(kfp, name)

    vars(kfp)["__getattr__"] = on_missing
    importlib.import_module("kfp.dsl")
