"""Measure a compiled pipeline's text before it is loaded, which would expand it in memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import yaml

from trainpool.errors import InputError

# All count with aliases expanded.
MAX_BYTES = 64 << 20
MAX_VALUES = 1_000_000
MAX_DEPTH = 64
_MAX_DIGITS = 1000
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[][{},]')


def check_json(text: str, origin: str) -> None:
    depth = 0
    for count, token in enumerate(_JSON_TOKEN.finditer(text)):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if problem := _excess(count // 2, 0, depth):
            raise InputError(f"{origin}: {problem}")


def check_yaml(text: str, origin: str, loader: Any) -> None:
    values = size = deepest = 0
    # Each open collection, with the figures from before it; and what each anchor stands for.
    opened: list[tuple[str | None, int, int, int]] = []
    anchors: dict[str | None, tuple[int, int, int]] = {}
    for event in _events(text, origin, loader):
        problem = None
        if isinstance(event, yaml.ScalarEvent):
            values, size = values + 1, size + len(event.value)
            anchors[event.anchor] = (1, len(event.value), 0)
            # Converting a number takes quadratic time.
            if len(event.value) > _MAX_DIGITS and re.fullmatch(r"[-+.:\d_]+", event.value):
                problem = None if event.style else f"a number of over {_MAX_DIGITS:,} digits."
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, size, deepest))
            # An alias inside its own anchor has no end.
            anchors[event.anchor] = (0, 0, MAX_DEPTH + 1)
            values, deepest = values + 1, len(opened)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, size_before, deepest_before = opened.pop()
            anchors[anchor] = (values - values_before, size - size_before, deepest - len(opened))
            deepest = max(deepest, deepest_before)
        elif isinstance(event, yaml.AliasEvent):
            more, longer, height = anchors.get(event.anchor, (0, 0, 0))
            values, size, deepest = values + more, size + longer, max(deepest, len(opened) + height)
        if problem := problem or _excess(values, size, deepest):
            raise InputError(f"{origin}:{event.start_mark.line + 1}: {problem}")


def _events(text: str, origin: str, loader: Any) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, loader)
    except yaml.MarkedYAMLError as error:
        # libyaml reads ahead, and may meet its own, higher limit first.
        if "nesting depth" not in str(error.problem):
            raise
        raise InputError(f"{origin}: {_excess(0, 0, MAX_DEPTH + 1)}") from None


def _excess(values: int, size: int, depth: int) -> str | None:
    if depth > MAX_DEPTH:
        return f"nested more than {MAX_DEPTH} deep, aliases counted. Flatten it."
    if values > MAX_VALUES:
        return f"more than {MAX_VALUES:,} values, aliases counted. Split the pipeline."
    if size > MAX_BYTES:
        return f"more than {MAX_BYTES >> 20} MiB of text, aliases counted. Split the pipeline."
    return None
