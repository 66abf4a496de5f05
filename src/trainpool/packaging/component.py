"""The command of a bundled component, which names its archives and holds those that are small."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from trainpool.errors import InputError
from trainpool.packaging import archive as archives
from trainpool.packaging.archive import Archive
from trainpool.packaging.bootstrap import boot_command, runtime_archive
from trainpool.packaging.project import Packed
from trainpool.results import size_text
from trainpool.runtime.errors import Problem
from trainpool.runtime.specs.task import pack, unpack
from trainpool.runtime.step.install import split_prelude
from trainpool.runtime.step.project import ArchiveRef
from trainpool.runtime.variables import PIP_OVERRIDE

# With the rest of the command, this stays within what both platforms pass to a container.
INLINE_BYTES = 72 << 10
_ENTRY = "component"
# For KFP's pip and for ours. $0 is a full path only under kfp.local, on the user's own machine.
_ALLOW_PIP = f'case "$0" in /*) ;; *) export {PIP_OVERRIDE}="${{{PIP_OVERRIDE}-1}}" ;; esac'
# The components' archives, by digest. A KFP pipeline keeps only their commands, which have no
# room for a large archive, nor for the list of what was left out.
_KNOWN: dict[str, Archive] = {}
_IS_OURS = ContextVar("loaded_by_trainpool", default=False)


class Part(NamedTuple):
    """One archive of a task's code. A large one is unknown unless this process made it."""

    ref: ArchiveRef
    archive: Archive | None

    def as_input(self) -> "Part":
        return Part(self.ref._replace(text=""), self.archive)


@contextlib.contextmanager
def loaded_by_trainpool() -> Iterator[None]:
    """Components that are made meanwhile will not meet KFP's own compiler."""
    token = _IS_OURS.set(True)
    try:
        yield
    finally:
        _IS_OURS.reset(token)


def with_archives(command: Sequence[str], packed: Sequence[Packed]) -> list[str]:
    """KFP's command, with the archives unpacked around what follows its install script."""
    refs, room = [], INLINE_BYTES
    for each in packed:
        _KNOWN[each.archive.digest] = each.archive
        fits = each.archive.size <= room
        if not fits and not _IS_OURS.get():
            logging.getLogger("trainpool").warning(
                "%s: at %s compressed, it is too large to be part of a component. trainpool's "
                "compile, run and submit bring it along; under KFP's own compiler the task fails.",
                each.archive.origin or f"the {each.ref.role} of a component",
                size_text(each.archive.size),
            )
        if fits:
            room -= each.archive.size
        refs.append(each.ref._replace(text=each.archive.text if fits else ""))
    prelude, rest = split_prelude(command)
    boot = boot_command("python3", _ENTRY, runtime_archive(_ENTRY), inline=True)
    install = ["sh", "-c", _ALLOW_PIP + prelude] if prelude else []
    return [*install, *boot, pack(refs), *rest]


def without_archives(command: Sequence[str], place: str) -> tuple[list[str], list[ArchiveRef]]:
    """The reverse. Any other command has none."""
    prelude, rest = split_prelude(command)
    if rest[3:4] != [_ENTRY] or "trainpool_runtime" not in rest[2]:
        return list(command), []
    install = ["sh", "-c", prelude.removeprefix(_ALLOW_PIP)] if prelude else []
    try:
        return [*install, *rest[6:]], list(_refs(rest[5]))
    except (Problem, ValueError, TypeError, IndexError):
        raise InputError(f"{place}: its command is damaged. Compile the source again.") from None


def without_texts(command: Sequence[str]) -> list[str]:
    """The same command, for a task that takes all its archives as inputs."""
    at = command.index(_ENTRY) + 2
    refs = [ref._replace(text="") for ref in _refs(command[at])]
    return [*command[:at], pack(refs), *command[at + 1 :]]


@functools.lru_cache(32)
def _refs(text: str) -> list[ArchiveRef]:
    return [ArchiveRef(*each) for each in unpack(text)]


def parts_of(command: Sequence[str], place: str) -> tuple[list[str], list[Part]]:
    """As `without_archives`, with the archives themselves."""
    own, refs = without_archives(command, place)
    for ref in refs:
        if ref.text and ref.digest not in _KNOWN:
            _KNOWN[ref.digest] = archives.from_text(ref.text, ref.digest, place)
    return own, [Part(ref, _KNOWN.get(ref.digest)) for ref in refs]
