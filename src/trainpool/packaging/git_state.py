"""Which commit a run's files come from."""

from __future__ import annotations

import contextlib
import os
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainpool.packaging.reports import is_report

if TYPE_CHECKING:
    from trainpool.results import GitState

_COMPILED = b"# PIPELINE DEFINITION"
_STATUS = ("status", "--porcelain=v2", "--branch", "-z", "--untracked-files=normal")
# What a run itself leaves in a project: its records, and the bytecode of what it imports.
_NOT_OURS = (".", ":(glob,exclude)**/.trainpool/**", ":(glob,exclude)**/__pycache__/**")


def git_state_of(folder: Path | None) -> GitState | None:
    """Of the repository that holds a pipeline's folder, or else of the current folder's."""
    from trainpool.results import GitState  # Late, since `launch` does not wait for it.

    fields = (folder and git_fields(folder)) or git_fields(Path())
    return GitState(**fields) if fields else None


def git_fields(folder: Path) -> dict[str, Any] | None:
    """As JSON. None outside a repository, before its first commit, and without git."""
    try:
        top = _git(folder, "rev-parse", "--show-toplevel").removesuffix("\n")
        lines = _git(Path(top), *_STATUS, "--", *_NOT_OURS).split("\0")[:-1]
    except (OSError, subprocess.CalledProcessError):
        return None
    commit = next(line.split()[2] for line in lines if line.startswith("# branch.oid "))
    changes = (line for line in lines if not line.startswith("# "))
    is_dirty = any(not _is_ours(top, line) for line in changes)
    return None if commit == "(initial)" else {"commit": commit, "dirty": is_dirty}


def _is_ours(top: str, line: str) -> bool:
    """A report or a compiled pipeline. Else a second compilation would differ from the first."""
    if not line.startswith(("? ", "1 ")):
        return False
    path = Path(top, line.split(" ", 1 if line[0] == "?" else 8)[-1])
    files = (each for each in path.rglob("*") if not each.is_dir()) if path.is_dir() else [path]
    return all(is_report(each) or _is_compiled(each) for each in files)


def _is_compiled(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return path.parent.suffix == ".code" or file.readline(99).strip() == _COMPILED
    return False


def _git(folder: Path, *arguments: str) -> str:
    # Without the option, `status` takes a lock that fails the user's own git commands.
    command = ["git", "--no-optional-locks", *arguments]
    return os.fsdecode(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
