"""Run code of ours at the start of each of a task's Pythons, as a `sitecustomize` module."""

from __future__ import annotations

import os
from types import ModuleType

# Python runs only the first such module on its path, so each passes on to the one that it hides.
_PASS_ON = """
import os, sys
sys.path[:] = [at for at in sys.path if at != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
"""


def install(folder: str, code: ModuleType | str, *arguments: object) -> str:
    """Returns the folder, for PYTHONPATH. `code` defines `start`, which is given the arguments."""
    if isinstance(code, ModuleType):
        code = joined(code)
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, "sitecustomize.py"), "w") as file:
        file.write(f"{code}\nstart(*{arguments!a}){_PASS_ON}")
    return folder


def joined(*modules: ModuleType) -> str:
    """The text of one module, for several that import only from each other by a relative name."""
    lines = ["from __future__ import annotations\n"]
    for module in modules:
        with open(str(module.__file__)) as file:
            lines += [line for line in file if not line.startswith(("from .", "from __future__"))]
    return "".join(lines)


def search_path(*entries: str | None) -> str:
    """An empty entry would stand for the working directory."""
    return os.pathsep.join(filter(None, entries))
