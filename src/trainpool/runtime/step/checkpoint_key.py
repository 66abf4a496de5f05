"""Name a task's checkpoint folder by what it is trained from: its code and its inputs."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .. import variables
from ..specs.task import HIDDEN, LOOP_ITEM
from ..system.folders import hash_of
from ..system.logs import say
from .placeholders import artifact_path
from .project import Project

# Reading more of one input would keep the GPUs waiting for minutes.
_MOST_BYTES, _MOST_FILES = 20 << 30, 50_000


class Key(NamedTuple):
    name: str
    # The first release knew an input by its URI, unless a local run had made it.
    first_name: str
    # To tell users what differs from another folder's.
    parts: dict[str, Any]


def given_values(inputs: Any) -> dict[str, Any]:
    return {k: v for k, v in inputs.get("parameterValues", {}).items() if _is_users(k)}


def key_of(path: str, command: list[str], project: Project, inputs: Any) -> Key:
    """Its name must stay the same in every release, or an upgrade orphans users' checkpoints.

    So a bundled component names the user's code in place of its command, which is ours. And its
    inputs count only where they differ from their defaults, since a release may add some.
    """
    code, defaults = project.settings.get("code", command), project.settings.get("defaults", {})
    uncounted = project.settings.get("uncounted", ())
    values = {k: v for k, v in given_values(inputs).items() if k not in uncounted}
    own = {k: v for k, v in values.items() if k not in defaults or v != defaults[k]}

    def artifacts(identify: Callable[[Any], list[Any]]) -> dict[str, Any]:
        return {
            name: [[a.get("metadata", {}), *identify(a)] for a in listed.get("artifacts", [])]
            for name, listed in inputs.get("artifacts", {}).items()
            if _is_users(name)
        }

    contents = {a["uri"]: _by_content(a) for a in _listed(inputs)}
    now = artifacts(lambda a: contents[a["uri"]])
    before = artifacts(lambda a: contents[a["uri"]] if _is_remade(a) else _by_place(a["uri"]))
    parts = {
        "the code": _digest([code, *project.fingerprints]),
        **{name: _digest(found) for name, found in now.items()},
        # Text may be secret.
        **{k: v if isinstance(v, (int, float)) else _digest(v) for k, v in values.items()},
    }
    name, first = (
        _digest([path, code, own, each, *project.fingerprints]) for each in (now, before)
    )
    return Key(name, first, parts)


def unseen_uris(inputs: Any) -> dict[str, list[str]]:
    """Those of the input artifacts whose contents are not here, and so not in the key."""
    named = inputs.get("artifacts", {}).items()
    return {
        name: [a["uri"] for a in listed.get("artifacts", []) if not _files(artifact_path(a))]
        for name, listed in named
        if _is_users(name)
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _is_users(name: str) -> bool:
    return name.startswith(LOOP_ITEM) or not name.startswith(HIDDEN)


def _listed(inputs: Any) -> list[Any]:
    named = inputs.get("artifacts", {}).items()
    return [a for name, listed in named if _is_users(name) for a in listed.get("artifacts", [])]


def _is_remade(artifact: Mapping[str, Any]) -> bool:
    return bool(artifact["uri"].startswith(os.environ.get(variables.RUN_DIR, "\0") + os.sep))


def _files(top: str) -> list[str]:
    nested = (os.path.join(at, name) for at, _, names in os.walk(top) for name in names)
    return [top] if os.path.isfile(top) else sorted(filter(os.path.isfile, nested))


def _by_place(top: str) -> list[Any]:
    states = ((at[len(top) :], [os.path.getsize(at), os.path.getmtime(at)]) for at in _files(top))
    return [top, *(part for pair in states for part in pair)]


def _by_content(artifact: Mapping[str, Any]) -> list[Any]:
    from concurrent.futures import ThreadPoolExecutor

    top = artifact_path(artifact)
    files = _files(top)
    if not _is_remade(artifact):
        if not files:
            return [artifact["uri"]]
        if len(files) > _MOST_FILES or sum(map(os.path.getsize, files)) > _MOST_BYTES:
            say(f"{top} is large, so checkpoints follow its place, sizes and times, not its bytes")
            return _by_place(top)

    def read(path: str) -> list[str]:
        with open(path, "rb") as file:
            return [path[len(top) :], hash_of(file)]

    with ThreadPoolExecutor(16) as pool:
        return [part for pair in pool.map(read, files) for part in pair]
