"""What a local task's text says of its code, and of the files and variables that it may use."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence

from trainpool.compiler.routes import Route
from trainpool.ir import mark
from trainpool.ir.pipeline import Pipeline, Task
from trainpool.packaging.component import without_archives
from trainpool.results import TaskPlan
from trainpool.runtime.step.sameness import digest

_DECIDING = ("env.", "secret_env.", "image")
_WORD = re.compile(r"(>\s*[\"']?)?([\w./~-]{3,255})")
_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]+")
_SCRIPTS = (".py", ".sh")


def stock_code(pipeline: Pipeline) -> dict[str, tuple[str, str]]:
    """A digest and the command of each task by its path, before the rewrite gives it a size."""
    found = {}
    for task in pipeline.tasks:
        command = without_archives(task.command, f"task {task.path}")[0]
        container = {**task.container, "command": command, "args": []}
        inputs = task.component.get("inputDefinitions")
        found[task.path] = digest([container, inputs]), "\n".join(command)
    return found


def of_code(task: Task, stock: str, plan: TaskPlan | None, routes: Sequence[Route]) -> str:
    own = (route for route in routes if task.path in route.tasks and route.role != "runtime")
    archives = sorted((r.archive and r.archive.fingerprint) or r.digest for r in own)
    settings = {k: v for k, v in (plan.settings if plan else {}).items() if k.startswith(_DECIDING)}
    # The plan hides credentials, but a URL with one may lead to other data.
    env = {name: value for name, value in task.env.items() if name != mark.VARIABLE}
    return digest([stock, archives, settings, env])


def named(command: str, files: Iterable[str]) -> tuple[set[str], set[str]]:
    """The files and the shell's variables that code names, also through the scripts that it names.

    No hook sees what a shell or a compiled library reads. `files` are further scripts.
    """
    paths: set[str] = set()
    names: set[str] = set()
    left = [command, *map(_text, files)]
    while left:
        found = set(_WORD.findall(left.pop()))
        written = {word for redirect, word in found if redirect}
        for word in {word for _, word in found} - written:
            if word in os.environ and _VARIABLE.fullmatch(word):
                names.add(word)
            elif "." in word or "/" in word:
                path = os.path.abspath(os.path.expanduser(word))
                if path not in paths and os.path.isfile(path):
                    paths.add(path)
                    left.append(_text(path))
    return paths, names


def _text(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read(1 << 20) if path.endswith(_SCRIPTS) else ""
    return ""
