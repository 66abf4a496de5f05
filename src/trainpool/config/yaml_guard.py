"""Measure YAML or JSON before it is loaded, which would expand it in memory."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from trainpool.errors import InputError

_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[][{},]')


class PastLimit(InputError):
    """The text may be well formed, but there is too much of it."""


class Limits(NamedTuple):
    """All count with aliases expanded."""

    depth: int
    values: int
    bytes: int
    digits: int
    remedy: str

    def excess(self, depth: int, values: int = 0, size: int = 0) -> str | None:
        if depth > self.depth:
            return f"nested more than {self.depth} deep, aliases counted. Flatten it."
        if values > self.values:
            return f"more than {self.values:,} values, aliases counted. {self.remedy}"
        if size > self.bytes:
            return f"more than {self.bytes >> 20} MiB of text, aliases counted. {self.remedy}"
        return None


def check_json(text: str, origin: str, limits: Limits) -> None:
    depth = 0
    for count, token in enumerate(_JSON_TOKEN.finditer(text)):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if problem := limits.excess(depth, count // 2):
            raise PastLimit(f"{origin}: {problem}")


def check_yaml(text: str, origin: str, loader: Any, limits: Limits) -> None:
    values = size = deepest = 0
    # Each open collection, with the figures from before it; and what each anchor stands for.
    opened: list[tuple[str | None, int, int, int]] = []
    anchors: dict[str | None, tuple[int, int, int]] = {}
    for event in _events(text, origin, loader, limits):
        problem = None
        if isinstance(event, yaml.ScalarEvent):
            values, size = values + 1, size + len(event.value)
            anchors[event.anchor] = (1, len(event.value), 0)
            # Converting a number takes quadratic time.
            if len(event.value) > limits.digits and re.fullmatch(r"[-+.:\d_]+", event.value):
                problem = None if event.style else f"a number of over {limits.digits:,} digits."
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, size, deepest))
            # An alias inside its own anchor has no end.
            anchors[event.anchor] = (0, 0, limits.depth + 1)
            values, deepest = values + 1, len(opened)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, size_before, deepest_before = opened.pop()
            anchors[anchor] = (values - values_before, size - size_before, deepest - len(opened))
            deepest = max(deepest, deepest_before)
        elif isinstance(event, yaml.AliasEvent):
            more, longer, height = anchors.get(event.anchor, (0, 0, 0))
            values, size, deepest = values + more, size + longer, max(deepest, len(opened) + height)
        if problem := problem or limits.excess(deepest, values, size):
            raise PastLimit(f"{origin}:{event.start_mark.line + 1}: {problem}")


def _events(text: str, origin: str, loader: Any, limits: Limits) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, loader)
    except yaml.MarkedYAMLError as error:
        # libyaml reads ahead, and may meet its own, higher limit first.
        if "nesting depth" not in str(error.problem):
            raise
        raise PastLimit(f"{origin}: {limits.excess(limits.depth + 1)}") from None
