"""Tell the replicas which of a project's files they lack, so code that looks for one stops."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainpool.packaging import credentials, sources

CONFIG = "a config of trainpool's"
_LISTED = 1000
# Tools make these. To name them would change the archive whenever one has run.
_BY_PRODUCT = re.compile(
    r"\.(mypy|pytest|ruff)_cache|\.(tox|nox|idea|vscode|hypothesis|coverage)|node_modules"
    r"|lightning_logs|version_\d+|wandb|mlruns|.*\.(egg-info|code|pyc|log|swp)"
)


def describe(
    folder: Path, left_out: Mapping[str, str], exclude: Sequence[str], key: str = "%s: [{}]"
) -> dict[str, Any]:
    """`absent` has the remedy for each name, and `exclude` the patterns for the runtime's `re`."""
    excluded = sources.matching(exclude)
    absent: dict[str, str] = {}
    for name, why in left_out.items():
        if why not in (sources.IGNORED, sources.LEADS_OUTSIDE, CONFIG):
            continue
        found = (each for each in _files(folder, name.rstrip("/")) if not excluded.match_file(each))
        names = list(itertools.islice(found, _LISTED + 1))
        if names[_LISTED:]:
            names = [f"{name.rstrip('/')}/"]
        fix = f"To send it: {key % 'include'}"
        if why == sources.LEADS_OUTSIDE:
            fix = "Put the file itself there"
        remedy = f"{why}. {fix}. If the code is meant to do without it: {key % 'exclude'}"
        absent |= {each: remedy for each in names if not _is_no_input(folder, each)}
    patterns = [[each.regex.pattern, each.include] for each in excluded.patterns if each.regex]
    return {key: value for key, value in (("absent", absent), ("exclude", patterns)) if value}


def _files(root: Path, name: str) -> Iterator[str]:
    path, last = root / name, name.rpartition("/")[2]
    if sources.is_litter(path) or _BY_PRODUCT.fullmatch(last) or credentials.by_name(last):
        return
    if os.path.isfile(path):
        yield name
    # Deeper than any project, and so a loop of links.
    elif os.path.isdir(path) and os.access(path, os.R_OK) and name.count("/") < 20:
        with os.scandir(path) as entries:
            for entry in entries:
                yield from _files(root, f"{name}/{entry.name}")


def _is_no_input(root: Path, name: str) -> bool:
    try:
        with open(root / name, "rb") as file:
            is_small = os.fstat(file.fileno()).st_size <= credentials.SMALL_BYTES
            head = file.read(-1 if is_small else 64)
    except OSError:
        return False
    return head.startswith(sources.COMPILED) or bool(credentials.by_contents(name, head))
