"""Refuse a source folder that is too large, and work out the `exclude` that would cure it."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from trainpool.errors import InputError
from trainpool.results import size_text

BYTES, FILES = 500 << 20, 100_000
_MOST_PATTERNS = 12
_SLASH = re.compile("/")


def check(folder: Path, sizes: Mapping[str, int], whole: bool) -> None:
    """Unless `whole`, the counting stopped at the limit."""
    if _fits(sizes):
        return
    measure = _measure(sizes, "") if whole else f"at least {_measure(sizes, '')}"
    raise InputError(
        f"{folder}: it has {measure}, and a source may have "
        f"{size_text(BYTES)} and {FILES:,} files. The largest parts: {largest_parts(sizes)}. "
        f"Add this to what you exclude: exclude: {json.dumps(_cure(sizes), ensure_ascii=False)}. "
        "Data is better passed as an input, with dsl.importer."
    )


def largest_parts(sizes: Mapping[str, int]) -> str:
    tops: Counter[str] = Counter()
    for name, weight in _weights(sizes).items():
        tops["".join(name.partition("/")[:2])] += weight
    return ", ".join(f"{top} ({_measure(sizes, top)})" for top, _ in tops.most_common(5))


def _fits(sizes: Mapping[str, int]) -> bool:
    return len(sizes) <= FILES and sum(sizes.values()) <= BYTES


def _weights(sizes: Mapping[str, int]) -> Mapping[str, int]:
    return dict.fromkeys(sizes, 1) if len(sizes) > FILES else sizes


def _measure(sizes: Mapping[str, int], part: str) -> str:
    is_folder = part[-1:] in ("", "/")
    own = [size for name, size in sizes.items() if name.startswith(part)] if is_folder else []
    count = f" in {len(own):,} file{'s' if len(own) > 1 else ''}" if own else ""
    return size_text(sum(own or [sizes[part]])) + count


def _cure(sizes: Mapping[str, int]) -> list[str]:
    """The fewest patterns, from among those that leave the Python files alone where they can."""
    modules = (name for name in sizes if name.endswith(".py"))
    code = {name[: found.end()] for name in modules for found in _SLASH.finditer(name)}
    groups = {name: _group(name, code) for name in sizes}
    patterns: list[str] = []
    while not _fits(sizes) and len(patterns) < _MOST_PATTERNS:
        totals: Counter[str] = Counter()
        for name, weight in _weights(sizes).items():
            totals[groups[name]] += weight
        heaviest = max(sorted(totals), key=totals.__getitem__)
        members = [name for name in sizes if groups[name] == heaviest]
        alone = len(members) == 1 and not heaviest.endswith("/")
        patterns.append(f"/{_literal(members[0]) if alone else heaviest}")
        sizes = {name: size for name, size in sizes.items() if groups[name] != heaviest}
    # Too scattered for that, so whole folders go.
    return patterns if _fits(sizes) else ["/*/", *patterns]


def _group(name: str, code: set[str]) -> str:
    """The outermost folder around it that has no Python, or else the files of its kind."""
    for found in _SLASH.finditer(name):
        if name[: found.end()] not in code:
            return _literal(name[: found.end()])
    folder, slash, base = name.rpartition("/")
    _, dot, kind = base.rpartition(".")
    return _literal(folder + slash) + (f"*.{_literal(kind)}" if dot else _literal(base))


def _literal(name: str) -> str:
    return re.sub(r"[\\*?\[\]]", r"\\\g<0>", name)
