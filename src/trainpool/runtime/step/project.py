"""A task's code on one replica: unpack its archives, and say where its ranks run and import."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from .. import variables
from ..errors import Problem
from ..system import bootstrap

# The folders of archives, by what they hold: what trainpool made for the component; the
# component's `source`; the config's `source`; a script with no source; modules that were found.
COMPONENT, SOURCE, PROJECT, SCRIPT, MODULES = "component", "source", "project", "script", "modules"
UNPACKED = "unpacked"
# In the component's archive.
SETTINGS, REQUIREMENTS = "component.json", "requirements"
# In a source's archive, unless nothing was left out.
ABOUT = ".trainpool-source.json"
_NO_SUCH_FILE = re.compile(r"No such file or directory: '([^']+)'")


class ArchiveRef(NamedTuple):
    """Where one archive is unpacked. Paths are relative to the folder that holds them all."""

    digest: str
    folder: str
    import_path: list[str]
    # Stands for the user's files in it, whatever release packed them.
    fingerprint: str = ""
    # The archive itself, where no input brings it.
    text: str = ""

    @property
    def role(self) -> str:
        return self.folder.partition("/")[0]


def open_archive(ref: ArchiveRef, executor_input: Mapping[str, Any]) -> Any:
    if ref.text:
        return bootstrap.from_text(ref.digest + ref.text, "")
    return bootstrap.from_input(ref.digest, json.dumps(executor_input))


def bad_archive(ref: ArchiveRef, error: Exception) -> Problem:
    if isinstance(error, LookupError):
        return Problem(
            f"its {ref.role} is too large to be part of a component, and KFP's own compiler "
            "left it out. Compile the pipeline with `trainpool compile`, or `trainpool submit` it."
        )
    return Problem(
        f"cannot unpack the archive {ref.digest[:12]} with its {ref.role}: {error}. If the "
        "archive is stored, run `trainpool upload` on the compiled file. If it is carried, run "
        "the pipeline with caching off."
    )


class Project:
    def __init__(self, scratch: str, archives: Iterable[Any], executor_input: Any) -> None:
        root = os.path.join(os.path.realpath(scratch), UNPACKED)
        refs = [ArchiveRef(*each) for each in archives]
        for each in refs:
            try:
                with open_archive(each, executor_input) as file:
                    bootstrap.unpack(each.digest, file, os.path.join(root, each.folder))
            except (OSError, LookupError) as error:
                raise bad_archive(each, error) from None
        self.fingerprints = [each.fingerprint for each in refs if each.fingerprint]
        self.import_path = [os.path.join(root, at) for each in refs for at in each.import_path]
        own = [each for role in (SOURCE, PROJECT, SCRIPT) for each in refs if each.role == role]
        # Where the ranks run. Without one of the user's, they stay where the image starts them.
        self.folder = os.path.join(root, own[0].import_path[0]) if own else None
        self._sources = {each.role: os.path.join(root, each.folder) for each in own}
        self._component = os.path.join(root, COMPONENT)
        about = {folder: _take_about(folder) for folder in self._sources.values()}
        self.absent = {at: each["absent"] for at, each in about.items() if "absent" in each}
        # Each copy, and what tells the names that `exclude` matches there.
        self.sources = [(at, _matcher(each.get("exclude", []))) for at, each in about.items()]
        if (
            self.folder
            and own[0].role == SCRIPT
            and (home := os.environ.get(variables.SCRIPT_HOME))
        ):
            self.absent[self.folder] = home
        self.settings: dict[str, Any] = {}
        if os.path.exists(path := os.path.join(self._component, SETTINGS)):
            with open(path) as file:
                self.settings = json.load(file)

    def requirements(self) -> list[tuple[str, str]]:
        """Each file for pip, and the folder that the paths in it start from."""
        files = {role: f"{self._component}/{REQUIREMENTS}/{role}.txt" for role in (SOURCE, PROJECT)}
        return [
            (path, self._sources.get(role) or self.folder or self._component)
            for role, path in files.items()
            if os.path.exists(path)
        ]


def _take_about(folder: str) -> Any:
    if not os.path.exists(path := os.path.join(folder, ABOUT)):
        return {}
    with open(path) as file:
        os.remove(path)
        return json.load(file)


def _matcher(patterns: list[Any]) -> Callable[[str], bool]:
    """As in git, the last pattern that matches decides."""
    compiled = [(re.compile(text), excludes) for text, excludes in reversed(patterns)]
    return lambda name: next((excludes for each, excludes in compiled if each.search(name)), False)


def in_source(path: str) -> str:
    """A path in a message of the ranks', less the folder of their copy of the source."""
    return re.sub(rf"^/.*?/{UNPACKED}/({SOURCE}|{PROJECT}|{SCRIPT})/", "", path)


def not_travelled(report: str) -> str:
    """A line for a failure on a file that may have been left out, or nothing."""
    found = _NO_SUCH_FILE.search(report.partition("\n")[0])
    name = found and in_source(found[1])
    if not name or name.startswith("/"):
        return ""
    return (
        f"\n{name} is not among the files that were copied. If it is in `source`, "
        "`trainpool plan -v` says why it was left out, and `include` adds it."
    )
