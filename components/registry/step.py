"""The body of `register_model`."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from trainpool.compiler import registry_rules as rules
from trainpool.compiler.registry_rules import Refusal

from . import gate
from .base import Registry, Request, warn


def run(inputs: Mapping[str, Any]) -> tuple[bool, str]:
    # Where the task is selected, only rank 0's outputs count.
    if os.environ.get("RANK", "0") != "0":
        return False, ""
    try:
        request = _request(inputs)
        outcome = _outcome(request)
    except Refusal as refusal:
        sys.exit(str(refusal))
    if outcome.why_not:
        warn(f"{request.name} is not registered: {outcome.why_not}")
    else:
        alias = request.alias and f", with the alias {request.alias}"
        print(f"{request.name} is registered as version {outcome.version}{alias}.")
    return not outcome.why_not, outcome.version


def why_dry(request: Request) -> str:
    """Why this run leaves the registry alone, or nothing."""
    if request.origin.get("dry"):
        return "a rehearsal writes only to an `address` on this machine, or one that --param gives."
    if request.is_local and request.registry != "mlflow" and not request.address:
        return f"a local run writes to {request.registry}'s registry only if `address` is given."
    return ""


def connected(request: Request) -> AbstractContextManager[Registry]:
    if request.registry == "mlflow":
        from .in_mlflow import connected as connect
    elif request.registry == "vertex":
        from .in_vertex import connected as connect
    else:
        from .in_kubeflow import connected as connect
    return connect(request)


def _outcome(request: Request) -> gate.Outcome:
    # A local run does not fetch what an importer names in a bucket, and MLflow alone needs it.
    is_elsewhere = request.is_local and "://" in request.model.uri and request.registry != "mlflow"
    if not (is_elsewhere or any(path.stat().st_size for path in request.files.values())):
        raise Refusal(f"model: {request.model.uri} is empty. Save the model at its output's path.")
    if why_not := gate.under_threshold(request) or why_dry(request):
        return gate.Outcome(why_not=why_not)
    _leave_rehearsal()
    with connected(request) as registry:
        return gate.register(registry)


def _request(inputs: Mapping[str, Any]) -> Request:
    # KFP passes on only the inputs that the function names.
    at = sys.argv.index("--executor_input") + 1 if "--executor_input" in sys.argv else 0
    added = json.loads(sys.argv[at])["inputs"]["parameterValues"] if at else {}
    origin = added.get(rules.ORIGIN, {})
    origin = json.loads(origin) if isinstance(origin, str) else origin
    if "://" not in inputs["model"].uri:
        origin["platform"] = "local"
    elif origin.get("platform") == "local" and "folder" not in origin:
        del origin["platform"]  # It was compiled for no platform, and then given to one.
    rules.check(inputs, origin.get("platform"))
    numbers = {k: float(inputs[k]) for k in ("score", "threshold") if inputs[k] is not None}
    metrics = dict(_numbers(inputs["metrics"].metadata)) if inputs["metrics"] else {}
    return Request(
        **{**inputs, **numbers, "metrics": metrics},
        run=added.get(rules.RUN, ""),
        first_run=added.get(rules.FIRST_RUN, ""),
        origin=origin,
    )


def _numbers(found: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in found.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}.")
        elif rules.is_finite(value):
            yield prefix + name, float(value)
        # Kubeflow adds these two to every artifact.
        elif name not in ("display_name", "store_session_info"):
            print(f"The metric {prefix}{name} is no finite number, and is not recorded.")


def _leave_rehearsal() -> None:
    """It was given an address to write to, and so needs the credentials that it is kept from."""
    rehearsal = json.loads(os.getenv("TRAINPOOL_REHEARSAL", "{}"))
    for name, value in rehearsal.get("reading", {}).items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
