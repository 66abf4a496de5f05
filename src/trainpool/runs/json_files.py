"""Read and write the JSON files in `.trainpool`, each of which has a version."""

import json
import os
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from trainpool.errors import InputError

FORMAT = 1


def home() -> Path:
    return Path(".trainpool").absolute()


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def make_folder(name: str) -> Path:
    folder = home() / name
    folder.mkdir(parents=True, exist_ok=True)
    (home() / ".gitignore").write_text("*\n")
    return folder


def write(path: Path, fields: Mapping[str, Any]) -> None:
    """A reader finds the old file or the new one, whole."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.write_text(json.dumps({"version": FORMAT, **fields}, indent=2, default=str) + "\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> dict[str, Any] | None:
    """None where there is no such file."""
    try:
        return parse(path.read_bytes(), path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{os.path.relpath(path)}: cannot read it: {error.strerror}.") from None


def parse(text: bytes, path: Path) -> dict[str, Any]:
    try:
        fields = dict(json.loads(text))
        is_newer = (version := fields.pop("version")) > FORMAT
    except (ValueError, TypeError, KeyError, RecursionError):
        raise damaged(path, "it is not the JSON that trainpool wrote") from None
    if is_newer:
        raise InputError(
            f"{os.path.relpath(path)}: it has version {version}, and this release reads "
            f"{FORMAT}. Upgrade trainpool."
        )
    return fields


def damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"{os.path.relpath(path)} is damaged: {cause}. Restore the file, or remove it to see "
        "what is left of the run."
    )
