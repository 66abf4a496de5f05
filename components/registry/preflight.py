"""Before a run trains anything, see that each registry answers and has a holder to beat."""

import logging
import os
import re
import socket
from urllib.parse import urlsplit

from trainpool.compiler import registering, registry_rules
from trainpool.compiler.registry_rules import Refusal
from trainpool.errors import InputError
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.runtime.errors import Problem
from trainpool.runtime.step import install

from . import gate, step
from .base import Registry, Request, Version, failure
from .in_mlflow import with_variables

# A server that is down is to be reported in seconds.
_HASTE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"}
_CONNECT_S = 2.0
_IN_CLUSTER = re.compile(r"(?!localhost$)[\w-]*|.*\.svc(\..*)?")


def check(pipeline: Pipeline, parameters: Json, is_local: bool = True) -> None:
    ask = _ask if is_local else _ask_for_platform
    for task in registering.tasks(pipeline):
        for inputs in registering.known_inputs(task, parameters):
            try:
                if {"registry", "address"} <= inputs.keys():
                    ask(task, inputs)
            except (Refusal, Problem) as refusal:
                raise InputError(f"task {task.path}: {refusal}") from None


def _ask(task: Task, inputs: Json) -> None:
    request = Request(**{"name": "unknown", **inputs}, origin=registering.origin_of(task))
    if step.why_dry(request):
        return
    registry_rules.check(inputs, "local")
    install.require(["mlflow-skinny"] if request.registry == "mlflow" else [])
    own = registering.variables_of(task)
    if not request.address and "{{$" in own.get("MLFLOW_TRACKING_URI", ""):
        return
    if found := _holder(task, request, inputs, own):
        gate.merit(*found)


def _ask_for_platform(task: Task, inputs: Json) -> None:
    """The step may have a route or a token that this machine lacks, so only an answer counts."""
    own = registering.variables_of(task) if inputs["registry"] == "mlflow" else {}
    address = inputs["address"] or own.get("MLFLOW_TRACKING_URI", "")
    if inputs["registry"] == "vertex" or not re.match("https?://", address) or "{{$" in address:
        return
    given = {"name": "unknown", **inputs, "address": address}
    request, found = Request(**given, origin=registering.origin_of(task)), None
    try:
        url = urlsplit(address)
        if _IN_CLUSTER.fullmatch(url.hostname or ""):
            return
        port = url.port or (443 if url.scheme == "https" else 80)
        # The clients would wait for minutes on a firewall that drops their packets.
        socket.create_connection((url.hostname, port), _CONNECT_S).close()
        install.require(["mlflow-skinny"] if request.registry == "mlflow" else [])
        found = _holder(task, request, inputs, {})
    except (OSError, ValueError, Refusal, Problem) as error:
        said = failure("Its registry", address, error, "") if type(error) is not Refusal else error
        text = "task %s: not checked from this machine, so it may fail after the training. %s"
        logging.getLogger("trainpool").warning(text, task.path, str(said).strip())
    if found:
        gate.merit(*found)


def _holder(
    task: Task, request: Request, inputs: Json, variables: dict[str, str]
) -> tuple[Registry, Version] | None:
    """The version whose score is to be beaten."""
    haste = {name: value for name, value in _HASTE.items() if name not in os.environ}
    with with_variables({**haste, **variables}), step.connected(request) as registry:
        holder, _ = gate.look(registry)
    is_compared = {"name", "alias", "goal"} <= inputs.keys() and "score" in task.bound
    return (registry, holder) if holder and is_compared else None
