"""A step whose machines share no disk: which of its files travel, and how they are put together."""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .errors import Problem
from .parcel import below
from .placeholders import artifact_path, artifacts_in, local_path
from .step import Step


def is_under(path: str, folders: Iterable[str]) -> bool:
    return any(f"{os.path.normpath(path)}/".startswith(f"{f.rstrip('/')}/") for f in folders)


def input_paths(executor_input: Mapping[str, Any]) -> list[str]:
    paths = map(artifact_path, artifacts_in(executor_input.get("inputs", {})))
    return sorted({path for path in paths if os.path.isabs(path) and os.path.exists(path)})


def output_folders(executor_input: Mapping[str, Any]) -> list[str]:
    """Whole folders, since dsl.get_uri() may name anything in them."""
    outputs = executor_input["outputs"]
    uris = [outputs["outputFile"], *(artifact["uri"] for artifact in artifacts_in(outputs))]
    uris += [parameter["outputFile"] for parameter in outputs.get("parameters", {}).values()]
    return sorted({os.path.dirname(local_path(uri)) for uri in uris})


class CarriedStep(Step):
    """Leaves every output of this machine inside `output_folders`."""

    def publish(self) -> None:
        for path, written in self._executor_outputs(self._to_publish.values()):
            home = [*output_folders(self._input), *input_paths(self._input)]
            for artifact in artifacts_in(written):
                self._link_custom_path(artifact)
                found = local_path(artifact["uri"])
                if found != artifact["uri"] and os.path.exists(found) and not is_under(found, home):
                    raise Problem(
                        f"an output was moved to {artifact['uri']}, outside the task's own folder, "
                        "and would stay on this machine. Take its uri from dsl.get_uri()."
                    )
            with open(path, "w") as file:
                json.dump(written, file)
        super().publish()

    def clean_up(self) -> None:
        for _, written in self._executor_outputs(list(self._temporary)):
            for artifact in artifacts_in(written):
                self._link_custom_path(artifact)
        super().clean_up()

    def _executor_outputs(self, staged: Iterable[str]) -> Iterable[tuple[str, Any]]:
        for path in staged:
            if path.endswith(".json") and os.path.exists(path):
                with contextlib.suppress(ValueError), open(path) as file:
                    yield path, json.load(file)

    def _link_custom_path(self, artifact: dict[str, Any]) -> None:
        """KFP uploads from there to the artifact's URI, and a parcel follows links."""
        if custom := artifact.pop("custom_path", None):
            with contextlib.suppress(OSError):
                os.symlink(os.path.abspath(custom), local_path(artifact["uri"]))


def merge(
    parts: Sequence[str], into: str, warn: Callable[[str], None], keep_both: bool = False
) -> None:
    """Move each replica's files into one folder. Where two differ, the earlier replica's wins."""
    taken: set[str] = set()
    for index, part in enumerate(parts):
        differing = []
        for _, name, source in list(below([part])):
            path = os.path.join(into, name)
            if os.path.isdir(source):
                os.makedirs(path, exist_ok=True)
            elif name not in taken and not os.path.isdir(path):
                taken.add(name)
                shutil.move(source, path)
            elif not filecmp.cmp(source, path, shallow=False):
                differing.append(name)
                if keep_both:
                    shutil.move(source, f"{path}.replica-{index}")
        if differing:
            names = ", ".join(differing[:3]) + (", ..." if differing[3:] else "")
            fate = f"its own end in .replica-{index}" if keep_both else "the earlier one's are kept"
            warn(f"replica {index} and an earlier one wrote different bytes to {names}; {fate}")
