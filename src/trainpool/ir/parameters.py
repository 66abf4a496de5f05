"""Check a run's parameters against the pipeline's signature, and give them its types."""

import json
import math
from collections.abc import Mapping
from typing import Any

from trainpool.config import values
from trainpool.config.reader import parse, typed
from trainpool.config.yaml_guard import PastLimit
from trainpool.errors import InputError, did_you_mean, listing
from trainpool.ir.pipeline import Pipeline

_NAMES = {
    "STRING": "text",
    "NUMBER_INTEGER": "a whole number",
    "NUMBER_DOUBLE": "a number",
    "BOOLEAN": "true or false",
    "LIST": "a list, such as [1, 2]",
    "STRUCT": 'a mapping, such as {"a": 1}',
}


def converted(pipeline: Pipeline, given: Mapping[str, tuple[Any, str]]) -> dict[str, Any]:
    """`given` holds each value with the place that it came from."""
    definitions, checked = pipeline.inputs, {}
    for name, (value, place) in given.items():
        if name not in definitions:
            known = listing(sorted(definitions)) or "none"
            raise InputError(
                f"{place}: the pipeline has no parameter {name}."
                f"{did_you_mean(name, definitions)} Its parameters: {known}."
            )
        kind = definitions[name].get("parameterType", "STRING")
        if value is None:
            continue
        try:
            checked[name] = _convert(value, kind)
        except PastLimit as error:
            raise InputError(f"{place}: {name}{error}") from None
        except (ValueError, TypeError, OverflowError, InputError):
            expected = _NAMES.get(kind, kind)
            raise InputError(
                f"{place}: {name} takes {expected}, not {values.shown(value)}."
            ) from None
    return checked


def check_parameters(pipeline: Pipeline, given: Mapping[str, tuple[Any, str]]) -> dict[str, Any]:
    """The same for a run, which needs them all."""
    inputs, checked = pipeline.spec["root"].get("inputDefinitions", {}), converted(pipeline, given)
    missing = sorted(n for n, d in pipeline.inputs.items() if n not in checked and is_required(d))
    if missing:
        raise InputError(
            f"{pipeline.origin}: no value for {listing(missing)}. Add --param {missing[0]}=VALUE, "
            "or put it under `parameters` in the config."
        )
    artifacts = [name for name, d in inputs.get("artifacts", {}).items() if is_required(d)]
    if artifacts:
        raise InputError(
            f"{pipeline.origin}: it takes the artifact {listing(artifacts)} as an input. "
            "Call it from a pipeline that supplies one, with dsl.importer for example."
        )
    return checked


def is_required(definition: Mapping[str, Any]) -> bool:
    return not definition.get("isOptional") and "defaultValue" not in definition


def _convert(value: Any, kind: str) -> Any:
    if kind == "STRING":
        return values.text(value)
    if kind == "BOOLEAN":
        return values.boolean(value)
    if kind in ("LIST", "STRUCT"):
        data = typed(parse(value, "").data if isinstance(value, str) else value)
        if not isinstance(data, list | tuple if kind == "LIST" else dict):
            raise TypeError
        return json.loads(json.dumps(data, allow_nan=False))
    number = float(value)
    if isinstance(value, bool) or not math.isfinite(number):
        raise ValueError
    if kind != "NUMBER_INTEGER":
        return number
    # KFP carries numbers as doubles, which would round a larger one.
    if not number.is_integer() or abs(number) >= 2**53:
        raise ValueError
    return int(number)
