"""Gather a selected task's code: its component's, and what the config adds."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from trainpool.config.layers import path_from
from trainpool.errors import InputError
from trainpool.packaging import component, project
from trainpool.packaging.archive import Archive, pack_component
from trainpool.packaging.component import Part
from trainpool.packaging.project import Packed
from trainpool.packaging.sources import BadInclude
from trainpool.planning.decision import Decision
from trainpool.runtime.specs.task import pack
from trainpool.runtime.step.project import COMPONENT, PROJECT, SETTINGS, SOURCE, ArchiveRef

# A command this short takes less room among the settings than an archive of its own would.
_SHORT_COMMAND = 1000
_LONGEST_ARGUMENT = 128 << 10


class Code(NamedTuple):
    # Empty where the component's archive has it.
    command: list[str]
    parts: list[Part]


class CodeCollector:
    """One for a pipeline, so that each folder and each component is packed once."""

    def __init__(self) -> None:
        self._source = functools.cache(_pack_source)
        self._component = functools.cache(_pack_component)

    def collect(self, decision: Decision) -> Code:
        task = decision.task
        command, own = component.parts_of(task.command, f"task {task.path}")
        if (longest := max(len(part.encode()) for part in command)) >= _LONGEST_ARGUMENT:
            raise InputError(
                f"task {task.path}: its command has an argument of {longest:,} bytes, which Linux "
                "cannot pass to a rank. Move the code to a module, and set `source`."
            )
        bundled = next((part.archive for part in own if part.ref.role == COMPONENT), None)
        parts = [part.as_input() for part in own if not bundled or part.archive is not bundled]
        source = self._source_of(decision, parts)
        if source and all(part.ref.fingerprint != source.ref.fingerprint for part in parts):
            parts.append(Part(source.ref, source.archive))
            # What was found for the component must not hide the same module in its project.
            parts.sort(key=lambda part: part.ref.role not in (SOURCE, PROJECT))
        requirements = _requirements(decision, source.archive if source else None)
        if not (bundled or requirements) and len(pack(command)) <= _SHORT_COMMAND:
            return Code(command, parts)
        return Code([], [self._component(bundled, tuple(command), *requirements.items()), *parts])

    def _source_of(self, decision: Decision, own: list[Part]) -> Packed | None:
        settings = decision.settings
        if not settings.source:
            for key in decision.keys_below("exclude", "include"):
                if any(part.ref.role == SOURCE for part in own):
                    problem = "it acts on the config's `source`, and not on the component's"
                    raise decision.error(key, f"{problem}. Pass {key}=[...] to the component.")
                decision.warnings.append(f"{decision.place(key)} has no use without `source`")
            return None
        try:
            folder = _path(decision, "source")
            packed, note = self._source(folder, settings.exclude, settings.include)
        except BadInclude as error:
            raise decision.error("include", error.problem) from None
        except InputError as error:
            raise decision.error("source", str(error)) from None
        if note:
            decision.warnings.append(f"source: {note}")
        return packed


def _pack_source(
    folder: Path, exclude: tuple[str, ...], include: tuple[str, ...]
) -> tuple[Packed, str]:
    listing = project.list_source(folder, exclude, include)
    if not listing.files:
        raise InputError(f"nothing in {folder} would be copied. Check it.")
    return project.pack_source(folder, listing, PROJECT, include), listing.note


def _pack_component(
    bundled: Archive | None, command: tuple[str, ...], *more: tuple[str, bytes]
) -> Part:
    """With the command, which a platform would otherwise repeat for each pool and execution."""
    files = {**(bundled.read() if bundled else {}), **dict(more)}
    settings = {**json.loads(files.get(SETTINGS, "{}")), "command": command}
    files[SETTINGS] = json.dumps(settings, sort_keys=True).encode()
    archive = pack_component(files)
    return Part(ArchiveRef(archive.digest, COMPONENT, [COMPONENT]), archive)


def _requirements(decision: Decision, source: Archive | None) -> dict[str, bytes]:
    if not decision.settings.requirements:
        return {}
    from trainpool.packaging.requirements import requirement_files

    path = _path(decision, "requirements")
    if not path.is_file():
        raise decision.error("requirements", f"there is no file {path}. Check the path.")
    return requirement_files(path, PROJECT, source)


def _path(decision: Decision, key: str) -> Path:
    return path_from(decision.origins[key], getattr(decision.settings, key))
