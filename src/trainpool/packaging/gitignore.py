"""Ask what git ignores in a folder, with git where it is there and without it elsewhere."""

import functools
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec


class GitIgnore:
    def __init__(self, folder: str, unwanted: Sequence[str] = ()) -> None:
        """git need not look into what the patterns in `unwanted` match."""
        self._folder = folder
        self._files = {name.rstrip("/") for name in _ask_git(folder, unwanted)}
        self._folders = {parent for name in self._files for parent in _parents(name)}
        self._rules = functools.cache(self._read)

    def ignores(self, name: str, is_folder: bool) -> bool:
        if self._files:
            return name not in self._files and name not in self._folders
        # The innermost file that has an opinion decides.
        for parent in [*_parents(name), ""]:
            inside = name[len(parent) :].lstrip("/") + ("/" if is_folder else "")
            rules = self._rules(parent)
            if rules and (said := rules.check_file(inside).include) is not None:
                return said
        return False

    def is_repository(self, name: str) -> bool:
        """Of a folder: git lists a submodule, or another repository, as one entry."""
        return name in self._files

    def _read(self, parent: str) -> GitIgnoreSpec | None:
        path = Path(self._folder, parent, ".gitignore")
        if not path.is_file():
            return None
        return GitIgnoreSpec.from_lines(path.read_text("utf-8-sig", "replace").splitlines())


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def _ask_git(folder: str, unwanted: Sequence[str]) -> list[str]:
    """Nothing without git, outside a repository, or where the folder itself is ignored."""
    command = ["git", "-C", folder, "ls-files", "-z", "-co", "--exclude-standard"]
    try:
        # git reads such patterns from the top of the repository.
        if not os.path.exists(f"{folder}/.git"):
            unwanted = ()
        command += [f"--exclude={pattern}" for pattern in unwanted]
        listed = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    return [os.fsdecode(name) for name in listed.split(b"\0") if name]
