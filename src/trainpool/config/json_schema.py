"""The config as a JSON Schema of draft 7, which is what editors read."""

from __future__ import annotations

from typing import Any

from trainpool.config.schema import File


def json_schema() -> dict[str, Any]:
    schema = File.model_json_schema(ref_template="#/definitions/{model}")
    definitions = schema.pop("$defs")
    for section in [schema, *definitions.values()]:
        for key, value in section["properties"].items():
            section["properties"][key] = _or_null(value)
    head = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return {**head, **schema, "title": "trainpool config", "definitions": definitions}


def _or_null(value: dict[str, Any]) -> dict[str, Any]:
    """Null resets any key. This also keeps `$ref` apart, whose siblings draft 7 ignores."""
    about = {"description": value.pop("description")} if "description" in value else {}
    value.pop("default", None)
    if isinstance(value.get("additionalProperties"), dict):
        value["additionalProperties"] = _or_null(value["additionalProperties"])
    kinds = [kind for kind in value.get("anyOf", [value]) if kind != {"type": "null"}]
    return {**about, "anyOf": [*kinds, {"type": "null"}]}
