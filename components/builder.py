"""Make lightweight components that bring ordinary modules, and a user's project, along.

KFP's own embedded files carry the time of compiling, so no two compilations would agree and the
cache would never hit.
"""

import functools
import json
import linecache
import logging
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from kfp import dsl

from trainpool.errors import InputError
from trainpool.packaging import archive, project
from trainpool.packaging.comments import without_comments
from trainpool.packaging.component import with_archives
from trainpool.packaging.project import Packed
from trainpool.packaging.sources import Listing
from trainpool.planning.images import TORCH_IMAGE as TORCH_IMAGE
from trainpool.runtime.step.project import COMPONENT, SETTINGS, SOURCE, ArchiveRef

PYTHON_IMAGE = "python:3.11-slim"
# Where an output is a model, KFP imports these to watch them save it, which takes seconds.
_HIDE_FRAMEWORKS = "import sys; sys.modules.update(torch=None, xgboost=None)"

Location = str | os.PathLike[str]


def own_modules(*names: str, without: Iterable[str] = ()) -> dict[str, bytes]:
    """Modules or folders of this package, to be importable under their usual names."""
    root = Path(__file__).parent
    files = {"trainpool/__init__.py": b"", "trainpool/components/__init__.py": b""}
    for name in names:
        for path in sorted((root / name).glob("*.py")) or [root / f"{name}.py"]:
            if (inside := path.relative_to(root).as_posix()) not in without:
                files[f"trainpool/components/{inside}"] = _module(path)
    return files


def other_module(module: ModuleType) -> dict[str, bytes]:
    """The same for one from elsewhere in trainpool."""
    return {f"{module.__name__.replace('.', '/')}.py": _module(Path(str(module.__file__)))}


@functools.cache
def _module(path: Path) -> bytes:
    return without_comments(path.read_text(encoding="utf-8")).encode()


def patterns(given: Sequence[Location] | Location) -> list[str]:
    return [str(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]


@dataclass(frozen=True)
class Source:
    folder: Path
    listing: Listing
    packed: Packed


def pack_source(source: Location, exclude: list[str], include: list[str]) -> Source:
    folder = Path(source).expanduser()
    listing = project.list_source(folder, exclude, include)
    if listing.note:
        logging.getLogger("trainpool").warning("%s: %s", source, listing.note)
    return Source(folder, listing, project.pack_source(folder, listing, SOURCE, include))


def requirement_files(requirements: Location | None, source: Source | None) -> dict[str, bytes]:
    """The file may be named from here, or from `source`."""
    if requirements is None:
        return {}
    from trainpool.packaging.requirements import requirement_files

    if not isinstance(requirements, str | os.PathLike):
        raise InputError("requirements: give a file's path. A list goes in packages_to_install.")
    packed = source.packed.archive if source else None
    paths = [start / requirements for start in (Path(), packed and packed.origin) if start]
    found = [path for path in paths if path.is_file()]
    if not found:
        raise InputError(f"requirements: there is no file {requirements}. Check the path.")
    if found[1:] and not found[0].samefile(found[1]):
        raise InputError(f"requirements: {found[0]} and {found[1]} both exist. Give a full path.")
    return requirement_files(found[0], SOURCE, packed)


def make_component(
    function: Callable[..., Any],
    name: str,
    files: Mapping[str, bytes],
    code: object,
    more: Sequence[Packed] = (),
    defaults: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    hides_frameworks: bool = False,
    **component_options: Any,
) -> Any:
    """`dsl.component`, with `files` and the archives in `more` on the path while it runs.

    `code` names the checkpoint folder, together with the user's archives and the inputs. It must
    hold all else that the user gave, and nothing that a later release may change.
    """
    component = dsl.component(function, **component_options)
    inputs = component.component_spec.inputs or {}
    ours = {key: spec.default for key, spec in inputs.items() if spec.default is not None}
    for key, value in (defaults or {}).items():
        inputs[key].default = value
    container = component.component_spec.implementation.container
    # KFP has read the inputs' descriptions already, and room in a command is scarce.
    container.command[-1] = without_comments(container.command[-1])
    if hides_frameworks:
        container.command[-1] = f"{_HIDE_FRAMEWORKS}\n{container.command[-1]}"
    is_trainer = "trainpool/components/training/recipe.py" in files
    for_runtime = {
        "code": code,
        "defaults": ours,
        # Where a training reports to does not change what it trains.
        "uncounted": ["report_to"] if is_trainer else [],
        # It resumes only on the rows that it was trained on, wherever they come from.
        "compares_data": is_trainer,
        **(settings or {}),
    }
    own = archive.pack_component(
        {**files, SETTINGS: json.dumps(for_runtime, sort_keys=True).encode()}
    )
    packed = [Packed(own, ArchiveRef(own.digest, COMPONENT, [COMPONENT])), *more]
    container.command = with_archives(container.command, packed)
    component.name = component.component_spec.name = dsl.utils.maybe_rename_for_k8s(name)
    return component


def function_from(text: str, name: str, scope: Mapping[str, Any]) -> Any:
    """KFP takes a component's inputs from a function's signature, and its code from the source."""
    filename, made = f"<{name} {zlib.crc32(text.encode())}>", dict(scope)
    linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
    exec(compile(text, filename, "exec", dont_inherit=True), made)
    return made[name]
