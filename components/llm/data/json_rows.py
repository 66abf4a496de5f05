"""Read JSON: objects one after another, an array of them, or a table that pandas wrote.

Arrow's reader would give a column one type, and could not name a row's line.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ...training.recipe import BadInput
from .notes import Notes

_GAP = re.compile(r"[\s,\ufeff]*")
_CHAT = re.compile(r'\[\s*\{\s*"(role|from)"\s*:\s*"(system|user|human|assistant)"')
_WRAPPERS = ("train", "data", "rows", "records", "examples", "items", "instances")


class Number(float):
    """As an answer, 1.10 is not 1.1."""

    written = ""


def _number(written: str) -> float:
    number = Number(written)
    number.written = written
    return number


def _object(pairs: list[Any]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(found, key=keys.count)} is given twice")
    return found


_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(str(key).lower() in ("role", "from") for key in first)


def read(file: Any, label: str, fits: Any, notes: Notes) -> Iterator[tuple[str, dict[str, Any]]]:
    values = _values(file, label)
    first = list(itertools.islice(values, 2))
    table = len(first) == 1 and _table(first[0][1], label, fits, notes)
    if table:
        first = [(f"{label}, row {number}", row) for number, row in enumerate(table, 1)]
    for place, row in itertools.chain(first, values):
        if not (isinstance(row, dict) or is_chat(row)):
            raise BadInput(f'{place}: expected an object, such as {{"text": "..."}}.')
        yield place, row if isinstance(row, dict) else {"messages": row}


def _values(file: Any, label: str) -> Iterator[tuple[str, Any]]:
    """The file's values, or those of its array, with little more than one in memory."""
    text, at, line, item, more = "", 0, 1, 0, True
    while True:
        start = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        # Many rows may share a line.
        place = f"{label}:{line}, row {item}" if item else f"{label}:{line}"
        if len(text) - at > 1000 or not more:
            if at == len(text):
                break
            if text[at] == ("]" if item else "[") and not _CHAT.match(text, at):
                at, item = at + 1, 0 if item else 1
                continue
            try:
                value, at = _DECODER.raw_decode(text, start)
            except json.JSONDecodeError as error:
                # Otherwise the rest of the value may be yet to come.
                if not more or "\n" in text[error.pos :]:
                    last = line + text.count("\n", start, error.pos)
                    begun = f", in the row from line {line}" if last > line else ""
                    raise BadInput(
                        f"{label}:{last}: not valid JSON{begun}: {error.msg}. Mend or remove it."
                    ) from None
            except (ValueError, RecursionError) as error:
                raise BadInput(f"{place}: {error}. Mend or remove the row.") from None
            else:
                yield place, value
                line += text.count("\n", start, at)
                item = item + 1 if item else 0
                continue
        more = file.read(max(1 << 20, len(text) - at))
        text, at = text[at:] + more, 0
    if item:
        raise BadInput(f"{label}:{line}: the array has no end, so it is cut short. Copy it again.")


def _table(whole: Any, label: str, fits: Any, notes: Notes) -> Any:
    """The rows of a file that is one object, unless that is itself a row."""
    if not isinstance(whole, dict) or not whole or any(map(is_chat, whole.values())):
        return None
    columns = list(whole.values())
    if whole.keys() - {"index"} == {"columns", "data"}:
        return [dict(zip(whole["columns"], cells)) for cells in whole["data"]]
    for name in (*_WRAPPERS, *(whole if len(whole) == 1 and not fits(list(whole)) else ())):
        rows = whole.get(name)
        if rows and isinstance(rows, list) and isinstance(rows[0], dict):
            for other in whole:
                if other != name:
                    notes.add(f"its rows are those under {name}, and {other} is not used.", label)
            return rows
    if all(isinstance(column, dict) for column in columns):
        if all(map(str.isdigit, whole)):
            return columns
        if all(column.keys() == columns[0].keys() for column in columns):
            return [{name: whole[name][key] for name in whole} for key in columns[0]]
    if all(isinstance(column, list) and dict not in map(type, column) for column in columns):
        return [dict(zip(whole, cells)) for cells in itertools.zip_longest(*columns)]
    return None
