"""Choose the files of a source folder that may leave this machine."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainpool.errors import InputError

_LITTER = {".git", ".hg", ".svn", ".trainpool", "__pycache__", ".ipynb_checkpoints", ".DS_Store"}
_SECRET_NAME = re.compile(
    r"\.env(rc)?(\..*)?|.*\.env|id_(rsa|dsa|ecdsa|ed25519).*|.*\.(pem|key|p12|pfx|ppk|jks|keystore)"
    r"|\.(netrc|pypirc|npmrc|git-credentials|ssh|aws|kube|gnupg|docker)|credentials(\.json)?"
    r"|application_default_credentials\.json",
    re.IGNORECASE,
)
_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\n)")
_SEARCHED_BYTES = 1 << 20


@dataclass(frozen=True)
class Listing:
    # Relative to the folder, sorted.
    files: list[str]
    # What git would have taken and this does not, with the reason.
    withheld: dict[str, str]

    @property
    def note(self) -> str:
        shown = [f"{name} ({why})" for name, why in list(self.withheld.items())[:8]]
        return (
            f"left out {', '.join(shown)}" + ", and more" * (len(self.withheld) > 8)
            if shown
            else ""
        )


def list_folder(folder: Path) -> Listing:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Check the path.")
    root, files, withheld = folder.resolve(), [], {}
    try:
        for name in sorted(set(_not_ignored(root, (root,)))):
            why = _why_not(root, name)
            if why:
                withheld[name] = why
            else:
                files.append(name)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot read it: {error.strerror}.") from None
    return Listing(files, withheld)


def locate(script: str, folder: Path, listing: Listing) -> str:
    """A script's name inside the folder. It may be given from there, or from here."""
    root = os.path.abspath(folder)
    names = [os.path.relpath(os.path.abspath(script), root), os.path.normpath(script)]
    for name in names:
        if name in listing.files:
            return name
    for name in (name for name in names if not name.startswith("..") and (folder / name).exists()):
        why = listing.withheld.get(name, "git ignores it")
        raise InputError(f"{script}: it would be left out of {folder}: {why}.")
    raise InputError(f"{script}: no such file in {folder}. Name a folder that holds it.")


def _why_not(root: Path, name: str) -> str | None:
    real = (root / name).resolve()
    if not real.is_relative_to(root):
        return "a link that leads outside"
    if not real.is_file():
        return "not a file"
    if any(map(_SECRET_NAME.fullmatch, [*Path(name).parts, *real.relative_to(root).parts])):
        return "it may hold secrets"
    with real.open("rb") as file:
        return "it holds a private key" if _KEY.search(file.read(_SEARCHED_BYTES)) else None


def _not_ignored(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    for name in _ask_git(folder) or _walk(folder, []):
        path, parts = folder / name, Path(name).parts
        in_environment = any((folder.joinpath(*parts[:n]) / "pyvenv.cfg").exists() for n in (1, 2))
        if _LITTER & set(parts) or in_environment or not os.path.lexists(path):
            continue
        real = Path(os.path.realpath(path))
        # A submodule, or a link to a folder.
        if path.is_dir() and real.is_relative_to(above[0]) and real not in above:
            yield from (f"{Path(name)}/{inner}" for inner in _not_ignored(real, (*above, real)))
        elif path.exists():
            yield name


def _ask_git(folder: Path) -> list[str]:
    """Nothing without git, outside a repository, or where the folder itself is ignored."""
    command = ["git", "-C", str(folder), "ls-files", "-z", "-co", "--exclude-standard"]
    try:
        listed = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    return [os.fsdecode(name) for name in listed.split(b"\0") if name]


def _walk(folder: Path, rules: list[tuple[Path, list[str]]], prefix: str = "") -> Iterator[str]:
    from pathspec import GitIgnoreSpec

    if (folder / ".gitignore").is_file():
        text = (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="replace")
        rules = [*rules, (folder, text.splitlines())]
    specs = [(base, GitIgnoreSpec.from_lines(lines)) for base, lines in rules]
    for path in folder.iterdir():
        is_folder = path.is_dir() and not path.is_symlink()
        found = (spec.check_file(f"{path.relative_to(at)}{'/' * is_folder}") for at, spec in specs)
        # The innermost file that has an opinion decides.
        opinions = [False, *(match.include for match in found if match.include is not None)]
        if opinions[-1] or path.name in _LITTER or (path / "pyvenv.cfg").exists():
            continue
        yield from (
            _walk(path, rules, f"{prefix}{path.name}/") if is_folder else [prefix + path.name]
        )
