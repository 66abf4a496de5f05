"""Which checkpoints a folder holds, and whether they were trained from what this run has."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shutil
import zlib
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
    # Each one's size and checksum. Format 1 has none.
    files: dict[str, list[int]]


def outlasts_execution() -> bool:
    """Whether later runs will find the checkpoints, as under `checkpoint_dir`."""
    folder = os.environ.get("TRAINPOOL_CHECKPOINT_DIR")
    return bool(folder and Path(folder, ".trainpool-inputs.json").exists())


def this_execution() -> str:
    return os.environ.get("TORCHELASTIC_RUN_ID", "")


def whole(folder: Path) -> list[Saved]:
    """The newest first. `folder` may itself be one checkpoint."""
    found = [each for each in _read_all(folder).values() if isinstance(each, Saved)]
    return sorted(found, key=lambda saved: -saved.progress["step"])


def unreadable(folder: Path) -> dict[Path, OSError]:
    """Those of which it is not known whether they are whole."""
    return {path: each for path, each in _read_all(folder).items() if isinstance(each, OSError)}


def mark(path: Path, record: Mapping[str, Any]) -> None:
    marker = {"version": FORMAT, **record}
    with (path / f"{MARKER}.new").open("w") as file:
        json.dump({**marker, "checksum": _checksum(marker)}, file)
        file.flush()
        # The checkpoint before the last is removed next.
        os.fsync(file.fileno())
    (path / f"{MARKER}.new").replace(path / MARKER)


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
        warnings = []
        if not saved[0].trained_from:
            warnings = [f"{folder} does not say what it was trained from, so that is not checked."]
    elif warnings:
        warnings = [f"{warnings[-1]} Checkpoints start afresh in {folder}."]
    for path, found in _read_all(folder).items():
        if isinstance(found, ValueError):
            warnings.append(f"{path} is not resumed from: its {MARKER} is damaged.")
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


def outdated(newest: Path, keep: int) -> list[Path]:
    """What came before the last few whole ones, and what interrupted saves have left."""
    found = {p: each for p, each in _read_all(newest.parent).items() if p.name <= newest.name}
    kept = sorted(path for path, each in found.items() if isinstance(each, Saved))[-keep:]
    own = (path for path in found if _NAME.fullmatch(path.name) and path not in kept)
    return [path for path in own if not isinstance(found[path], OSError)]


def remove(path: Path) -> None:
    (path / MARKER).unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path)


def _read_all(folder: Path) -> dict[Path, Saved | OSError | ValueError | None]:
    try:
        names = sorted(filter(_NAME.fullmatch, os.listdir(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        return {folder: error}
    return {path: _read(path) for path in (folder, *(folder / name for name in names))}


def _read(path: Path) -> Saved | OSError | ValueError | None:
    """None if it has no marker, and a ValueError if that is damaged."""
    try:
        marker = json.loads((path / MARKER).read_bytes())
        if marker["version"] > FORMAT:
            raise BadInput(f"{path} was saved by a newer trainpool. Upgrade, or move it away.")
        if marker["version"] > 1 and marker.pop("checksum") != _checksum(marker):
            return ValueError()
        record = marker.get("trained_from", {}), marker.get("execution", "")
        return Saved(path, marker["progress"], *record, marker.get("files", {}))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        return error
    except (ValueError, LookupError, TypeError):
        return ValueError()


def _checksum(marker: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(marker).encode())
