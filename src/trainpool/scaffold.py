"""The files of a new project."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from trainpool.config.json_schema import json_schema
from trainpool.config.schema import TARGETS
from trainpool.errors import InputError

_SCHEMA = "trainpool.schema.json"
_DEFAULT = """\
# Read when no -c is given. For another target: trainpool plan pipeline.py -c config/vertex.yaml
version: 1

distributed_training:
  enabled_for_node_names: [train]
  # Machines. Here, each is a process of its own.
  replicas: 1
"""


def write_project(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Each path, and whether it was written."""
    for name, text in _files().items():
        path = folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if absent := not os.path.lexists(path):
                with path.open("x", encoding="utf-8") as file:
                    file.write(text)
        except OSError as error:
            raise InputError(
                f"{path}: cannot write it: {error.strerror}. Name another folder."
            ) from None
        yield path, absent


def _files() -> dict[str, str]:
    def shipped(package: str, name: str) -> str:
        return resources.files(f"trainpool.{package}").joinpath(name).read_text(encoding="utf-8")

    link = "# yaml-language-server: $schema="
    return {
        "pipeline.py": shipped("pipelines", "starter.py"),
        "trainpool.yaml": f"{link}{_SCHEMA}\n{_DEFAULT}",
        **{
            f"config/{target}.yaml": f"{link}../{_SCHEMA}\n"
            + shipped("ready_configs", f"{target}.yaml")
            for target in TARGETS
        },
        _SCHEMA: json.dumps(json_schema(), indent=2) + "\n",
    }
