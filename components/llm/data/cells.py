"""Names and values in a row, however they were spelled or stored."""

from __future__ import annotations

import ast
import functools
import json
import re
from typing import Any

from ...training.recipe import BadInput

_MEDIA = re.compile(r"(input)?(image|audio|video|img)s?(url|uri|path|file)?s?")


@functools.lru_cache(4096)
def fold(name: Any) -> str:
    """`Tool Calls`, `toolCalls` and `tool_calls` are one name."""
    return re.sub(r"[\s_\ufeff-]", "", str(name).lower())


def take(fields: dict[str, Any], *names: str) -> Any:
    """Remove and return the first that is there. What nobody takes is warned of."""
    for name in names:
        for key in fields:
            if fold(key) == name:
                return fields.pop(key)
    return None


def is_empty(value: Any) -> bool:
    # Only NaN differs from itself.
    return not value.strip() if isinstance(value, str) else value is None or value != value


def is_set(value: Any) -> bool:
    return not is_empty(value) and value not in ([], {}, "[]")


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if is_empty(value):
        return ""
    if isinstance(value, (dict, list, int, float)):
        return getattr(value, "written", "") or json.dumps(value, ensure_ascii=False, default=str)
    # pandas keeps a date as its midnight.
    return str(value).removesuffix(" 00:00:00")


def parsed(value: Any) -> Any:
    """A list or an object that a table holds as text: JSON, or as pandas prints it."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        try:
            # numpy puts no comma between items.
            return ast.literal_eval(re.sub(r"\}\n *\{", "},{", value.strip()))
        except (ValueError, SyntaxError, TypeError, MemoryError):
            return value


def refuse_media(name: str) -> None:
    if _MEDIA.fullmatch(fold(name)):
        raise BadInput(f"it has {name}, and only text can be learned. Remove that, or the row.")
