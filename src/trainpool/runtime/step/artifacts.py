"""A step whose replicas share no disk: which of its files travel."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import Problem
from ..system.folders import is_under
from . import links
from .placeholders import artifact_path, artifacts_in, local_path
from .workload import Step


def input_paths(executor_input: Mapping[str, Any]) -> list[str]:
    paths = map(artifact_path, artifacts_in(executor_input.get("inputs", {})))
    return sorted({path for path in paths if os.path.isabs(path) and os.path.exists(path)})


def output_folders(executor_input: Mapping[str, Any]) -> list[str]:
    """Whole folders, since dsl.get_uri() may name anything in them."""
    outputs = executor_input["outputs"]
    uris = [outputs["outputFile"], *(artifact["uri"] for artifact in artifacts_in(outputs))]
    uris += [parameter["outputFile"] for parameter in outputs.get("parameters", {}).values()]
    return sorted({os.path.dirname(local_path(uri)) for uri in uris})


class TransferredStep(Step):
    """Leaves every output of this replica inside `output_folders`."""

    def after_attempt(self, has_succeeded: bool) -> None:
        super().after_attempt(has_succeeded)
        for link in links.links_in(self._artifact_paths()) if has_succeeded else ():
            links.refuse_dead(link)

    def _settle_outputs(self) -> None:
        """A transfer follows links, and its receiver gathers the kept files."""

    def publish(self) -> None:
        for path, written in self._executor_outputs(self._to_publish.values()):
            home = [*output_folders(self.executor_input), *input_paths(self.executor_input)]
            for artifact in artifacts_in(written):
                self._link_custom_path(artifact)
                found = local_path(artifact["uri"])
                if found != artifact["uri"] and os.path.exists(found) and not is_under(found, home):
                    raise Problem(
                        f"an output was moved to {artifact['uri']}, outside the task's own folder, "
                        "and would stay on this replica. Take its uri from dsl.get_uri()."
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
        """KFP uploads from there to the artifact's URI, and a transfer follows links."""
        if custom := artifact.pop("custom_path", None):
            with contextlib.suppress(OSError):
                os.symlink(os.path.abspath(custom), local_path(artifact["uri"]))
