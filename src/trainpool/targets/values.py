"""Read the times, parameters and artifacts that a platform reports."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pydantic import TypeAdapter

from trainpool.ir.pipeline import Json
from trainpool.results import Artifact, timestamp

# Python 3.10 itself reads neither a Z nor nine decimals.
_moment = TypeAdapter(datetime).validate_python


def time_in(fields: Json, key: str) -> str | None:
    return timestamp(_moment(fields[key])) if fields.get(key) else None


def seconds_in(fields: Json, key: str) -> float:
    """Since 1970, and 0 for a time that has not come."""
    return _moment(fields[key]).timestamp() if fields.get(key) else 0.0


def declared(component: Json, side: str, kind: str = "parameters") -> Json:
    """`side` is "input" or "output"."""
    found: Json = component.get(f"{side}Definitions", {}).get(kind, {})
    return found


def defaults_of(component: Json) -> Json:
    defined = declared(component, "input")
    return {name: d["defaultValue"] for name, d in defined.items() if "defaultValue" in d}


def typed(values: Json, definitions: Json) -> Json:
    """The platforms keep every number as a double."""

    def of_kind(value: Any, kind: str | None) -> Any:
        if type(value) is int and kind == "NUMBER_DOUBLE":
            return float(value)
        is_whole = isinstance(value, float) and value.is_integer()
        return int(value) if is_whole and kind == "NUMBER_INTEGER" else value

    return {
        name: of_kind(value, definitions.get(name, {}).get("parameterType"))
        for name, value in sorted(values.items())
    }


def artifacts(listed: Iterable[Json]) -> list[Artifact]:
    return [Artifact(each.get("uri", ""), each.get("metadata", {})) for each in listed]


def as_output(listed: Json, definition: Json) -> Artifact | list[Artifact]:
    own = artifacts(listed.get("artifacts", []))
    return own if definition.get("isArtifactList") or len(own) != 1 else own[0]
