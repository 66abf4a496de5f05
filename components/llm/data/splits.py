"""Tell from the name of a file or a sheet which part of the data it holds."""

from __future__ import annotations

import re

_SPLITS = {
    "train": "train(?:ing)?",
    "validation": "val(?:id(?:ation)?)?|dev|eval(?:uation)?|h[eo]ld[-_ ]?out",
    "test": "test(?:ing)?",
}


def split_of(name: str, asked: str = "") -> str:
    """By the first word that names one. What has no such word is for training."""
    known = not asked or re.fullmatch("|".join(_SPLITS.values()), asked, re.I)
    words = _SPLITS if known else {asked: re.escape(asked), **_SPLITS}
    either = "|".join(f"({word})" for word in words.values())
    # A capital starts a word too, as in TestCases.
    edge = "(?-i:(?<=[a-z])(?=[A-Z]))"
    found = re.search(
        rf"(?i)(?:(?<![a-z])|{edge})(?:{either})(?:set|data)?(?:(?![a-z])|{edge})", name
    )
    return list(words)[(found.lastindex or 1) - 1] if found else "train"
