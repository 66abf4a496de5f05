"""Find the paths on this machine that a pipeline names, which a cloud's tasks would not have."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainpool.compiler.rewrite import Rewrite
from trainpool.errors import InputError
from trainpool.ir import values
from trainpool.ir.archives import importers
from trainpool.ir.pipeline import Json, Task
from trainpool.runtime.specs.task import HIDDEN
from trainpool.runtime.system.transfer import is_under

# `split="train"` beside a folder train/ names no folder.
_NAMES_A_FOLDER = re.compile(r"data|dir|path|folder|file|model|root|checkpoint", re.IGNORECASE)
# Every image has its own.
_SYSTEM = re.compile(r"/[^/]*/?|/(dev|proc|sys|usr|bin|etc)/.*|\.*/?")
# These have nothing of the user's, where any other image may have a file of the same name.
STOCK_IMAGE = re.compile(r"(docker\.io/)?((library/)?python|pytorch/pytorch):.*")
_IS_WRITTEN = re.compile(
    r"(?<![a-z])(out|export|save|dest|dst|target|logs?(dir)?(?![a-z])|logging|cache|te?mp|work|result)",
    re.IGNORECASE,
)


def warnings(done: Rewrite, parameters: Json, uploads: bool) -> list[str]:
    """`uploads` says that a run is about to start. A file that it is sure to lack stops it."""
    if not done.target.is_cloud:
        return []
    found, mounts = [], done.target.mounts(done.pipeline)
    for task in importers(done.pipeline):
        for value in values.values_of(task, "uri", parameters):
            path = _as_path(value, mounts)
            if path and not os.path.exists(path):
                found.append(f"{task.path}: {value} is no URI, and no path on this machine.")
            elif path and not uploads:
                found.append(
                    f"{task.path}: {value} is on this machine. `trainpool submit` uploads it, and "
                    "a run that is started in another way will not have it."
                )
    for task in (task for task in done.pipeline.tasks if task.container):
        for text, is_sure in _in_parameters(done, task, parameters, mounts):
            if is_sure and uploads:
                raise InputError(text)
            found.append(text)
    return list(dict.fromkeys(found))


def replace_paths(done: Rewrite, parameters: Json, upload: Callable[[Path], str]) -> None:
    """Put the URI that `upload` gives in the place of each path that an importer takes."""
    mounts = done.target.mounts(done.pipeline)

    def uploaded(value: Any) -> Any:
        path = _as_path(value, mounts)
        return upload(Path(os.path.abspath(path))) if path and os.path.exists(path) else value

    for task in importers(done.pipeline):
        values.edit(task, "uri", parameters, uploaded)
        named = task.importer["artifactUri"]
        if "constant" in named:
            named["constant"] = uploaded(named["constant"])


def _as_path(value: Any, mounts: list[str]) -> str | None:
    path = value.removeprefix("file://") if isinstance(value, str) else ""
    if not path or re.search(r"://|\{\{|\0", path) or is_under(path, mounts):
        return None
    return os.path.expanduser(path)


def _in_parameters(
    done: Rewrite, task: Task, parameters: Json, mounts: list[str]
) -> Iterator[tuple[str, bool]]:
    """With each, whether the task is sure to want the file and to lack it."""
    for name in (name for name in task.inputs if not name.startswith(HIDDEN)):
        for value in _texts(values.values_of(task, name, parameters)):
            path = _as_path(value, mounts)
            if not path or _SYSTEM.fullmatch(path) or not os.path.exists(path):
                continue
            is_path = "/" in path or _NAMES_A_FOLDER.search(name)
            if (is_path or not os.path.isdir(path)) and not _travels(done, task, path):
                text = (
                    f"{task.path}: its input {name} names {value}, which is on this machine and "
                    "will not be where the task runs. Pass it through dsl.importer, which `submit` "
                    "uploads; or put it in `source`, and give its path from there. If the task "
                    "makes it itself, give a name that is not in use here."
                )
                is_read = (is_path or "." in path) and not _IS_WRITTEN.search(name)
                yield (
                    text,
                    bool(is_read and _has_only_its_archives(done, task) and _has_files(path)),
                )


def _has_only_its_archives(done: Rewrite, task: Task) -> bool:
    """Its image has nothing of the user's, and we know what each archive holds."""
    planned = (plan.image for plan in done.plan.tasks if plan.path == task.path)
    is_bare = STOCK_IMAGE.fullmatch(next(planned, task.container.get("image", "")))
    is_known = all(route.archive for route in done.routes if task.path in route.tasks)
    return bool(is_bare and is_known)


def _has_files(path: str) -> bool:
    return os.path.isfile(path) or any(names for _, _, names in os.walk(path))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _travels(done: Rewrite, task: Task, path: str) -> bool:
    wanted = f"{os.path.normpath(path)}/"
    own = (r.archive for r in done.routes if r.archive and task.path in r.tasks)
    return any(f"{name}/".startswith(wanted) for archive in own for name in archive.files)
