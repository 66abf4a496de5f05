"""Keep the files that code writes into its copy of the project, which ends with the task.

Each replica puts its own beside their destination, and whoever ends the task gathers them.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Callable, Mapping
from typing import Any

from ..specs.task import HIDDEN
from ..system.folders import below, link_or_copy, merge
from .placeholders import artifacts_in, local_path
from .project import Project

# The output of a script, and the place of any other task's files.
OUTPUT, BESIDE_OUTPUTS = "files", HIDDEN + "files"
_PART = ".trainpool-replica-"
_BY_PRODUCT = re.compile(r"(^|/)(__pycache__|[^/]*\.egg-info)/")


def destination(project: Project, outputs: Mapping[str, Any]) -> str:
    """As a URI."""
    name = OUTPUT if project.settings.get("has_files_output") else BESIDE_OUTPUTS
    if listed := outputs.get("artifacts", {}).get(name):
        return str(listed["artifacts"][0]["uri"])
    first = [*(artifact["uri"] for artifact in artifacts_in(outputs)), outputs["outputFile"]][0]
    # KFP's launcher uploads nothing but the outputs themselves.
    folder = first if "KFP_POD_NAME" in os.environ else os.path.dirname(first)
    return f"{folder}/{BESIDE_OUTPUTS}"


class KeptFiles:
    """Made just before the ranks start."""

    def __init__(self, project: Project, uri: str, replica: int) -> None:
        self._project, self._part = project, f"{local_path(uri)}{_PART}{replica}"
        self._known = self._states()

    def keep(self) -> None:
        """The copy stays as it is, since a restarted attempt may need it."""
        for (source, name), state in self._states().items():
            if self._known.get((source, name)) != state:
                path = os.path.join(self._part, name)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)
                link_or_copy(os.path.realpath(f"{source}/{name}"), path)
                self._known[source, name] = state

    def _states(self) -> dict[tuple[str, str], tuple[int, int]]:
        states = {}
        for source, is_excluded in self._project.sources:
            for path in (f"{at}/{name}" for at, _, names in os.walk(source) for name in names):
                name = path[len(source) + 1 :]
                if os.path.isfile(path) and not (_BY_PRODUCT.search(name) or is_excluded(name)):
                    found = os.stat(path)
                    states[source, name] = found.st_size, found.st_mtime_ns
        return states


def move_to_buckets(folder: str, mount: str) -> None:
    """To `open`, gs://b/model is the relative path gs:/b/model, which ends with the replica."""
    for _, name, source in list(below([f"{folder}/gs:"])):
        if os.path.isfile(source):
            os.makedirs(os.path.dirname(f"{mount}/{name}"), exist_ok=True)
            shutil.copyfile(source, f"{mount}/{name}")
            os.remove(source)


def keep_seconds(outputs: Mapping[str, Any]) -> None:
    """A second version of an output that is one file lies beside it, where KFP would leave it."""
    if listed := outputs.get("artifacts", {}).get(BESIDE_OUTPUTS):
        folder = local_path(listed["artifacts"][0]["uri"])
        for artifact in artifacts_in(outputs):
            for path in glob.glob(f"{glob.escape(local_path(artifact['uri']))}.replica-*"):
                os.makedirs(folder, exist_ok=True)
                shutil.move(path, folder)


def gather(outputs: Mapping[str, Any], warn: Callable[[str], None]) -> None:
    uris = [outputs["outputFile"], *(artifact["uri"] for artifact in artifacts_in(outputs))]
    folders = {*uris[1:], *map(os.path.dirname, uris)}
    for uri in sorted({*uris[1:], *(f"{folder}/{BESIDE_OUTPUTS}" for folder in folders)}):
        into = local_path(uri)
        parts = glob.glob(f"{glob.escape(into + _PART)}*")
        if not parts:
            continue
        count = 1 + max(int(part.rpartition("-")[2]) for part in parts)
        merge([f"{into}{_PART}{index}" for index in range(count)], into, warn)
        for part in parts:
            shutil.rmtree(part)
        if uri.endswith(BESIDE_OUTPUTS):
            names = [each.name for each in below([into]) if os.path.isfile(each.source)]
            more = f" and {len(names) - 8:,} more" if names[8:] else ""
            warn(
                f"what it wrote into its copy of the source is kept in {uri}: "
                f"{', '.join(names[:8])}{more}"
            )
