"""Which checkpoints a folder holds, and whether they were trained from what this run has."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .recipe import BadInput

FORMAT = 2
# Written last and removed first: a folder without it is never loaded.
MARKER = "complete.json"
_NAME = re.compile(r"trainpool-step-(\d+)")


class Saved(NamedTuple):
    path: Path
    progress: dict[str, Any]
    # A mapping in it is a sample, of which two executions compare what both have.
    trained_from: dict[str, Any]
    execution: str


def outlasts_execution() -> bool:
    """Whether later runs will find the checkpoints, as under `checkpoint_dir`."""
    folder = os.environ.get("TRAINPOOL_CHECKPOINT_DIR")
    return bool(folder and Path(folder, ".trainpool-inputs.json").exists())


def this_execution() -> str:
    return os.environ.get("TORCHELASTIC_RUN_ID", "")


def whole(folder: Path) -> list[Saved]:
    """The newest first. `folder` may itself be one checkpoint."""
    found = []
    for path in [folder, *_own(folder)]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            marker = json.loads((path / MARKER).read_text())
            if marker["version"] > FORMAT:
                raise BadInput(f"{path} was saved by a newer trainpool. Upgrade, or move it away.")
            record = marker.get("trained_from", {}), marker.get("execution", "")
            found.append(Saved(path, marker["progress"], *record))
    return sorted(found, key=lambda saved: -saved.progress["step"])


def before_restart() -> dict[str, Any]:
    """What this execution's own checkpoints were trained from."""
    top = os.environ.get("TRAINPOOL_CHECKPOINT_DIR")
    places = [Path(top), *Path(top).glob("afresh-*")] if top and this_execution() else []
    own = (each for place in places for each in whole(place) if each.execution == this_execution())
    return next((each.trained_from for each in own), {})


def choose(top: Path, trained_from: Mapping[str, Any]) -> tuple[Path, list[str]]:
    """The folder to use, and warnings. Another training's checkpoints are left as they are."""
    warnings = []
    for number in itertools.count(1):
        folder = top if number == 1 else top / f"afresh-{number}"
        saved = whole(folder)
        if not saved or not (changed := differences(saved[0], trained_from)):
            break
        warnings.append(f"{folder} is not resumed from: it differs in {', '.join(changed)}.")
    if saved:
        warnings = [f"{folder} does not say what it was trained from, so that is not checked."]
        warnings *= not saved[0].trained_from
    elif warnings:
        warnings = [f"{warnings[-1]} Checkpoints start afresh in {folder}."]
    # What an interrupted save left must not mix with a new one.
    for path in set(_own(folder)) - {each.path for each in saved}:
        if (path / MARKER).exists():
            warnings.append(f"{path} is not resumed from: its {MARKER} is damaged.")
        remove(path)
    return folder, warnings


def differences(saved: Saved, trained_from: Mapping[str, Any]) -> list[str]:
    """A restart has the same inputs, so there a sample that differs only shows randomness.

    A function in `trained_from` gives its value for a step.
    """
    found, is_restart = [], saved.execution == this_execution() != ""
    for name, new in trained_from.items():
        old = saved.trained_from.get(name, new)
        if callable(new):
            differs = not is_restart and old not in (new, new(saved.progress["step"]))
        elif isinstance(new, dict):
            differs = not is_restart and any(old.get(n, v) != v for n, v in new.items())
        else:
            differs = old != new
        if differs:
            found.append(f"{name} ({old}, now {new})" if isinstance(new, (int, float)) else name)
    return found


def remove(path: Path) -> None:
    (path / MARKER).unlink(missing_ok=True)
    shutil.rmtree(path, ignore_errors=True)


def _own(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _NAME.fullmatch(path.name)]
