"""The launcher step on Kubeflow. Its arguments are the order, the spec and the executor input."""

from __future__ import annotations

import hashlib
import json
import os
import signal
import sys
import time
from typing import Any

from . import carrying, processes
from .entry import run_and_exit
from .errors import Problem
from .kube_api import Api, ApiError
from .kube_job import TrainingJob, rights_wanted
from .kube_watch import Watch
from .relay import Relay
from .spec import Spec, unpack
from .step import parse_executor_input
from .verdict import Verdict


class _Stopped(BaseException):
    pass


def _stop(number: int) -> None:
    processes.on_stop_signal(lambda _: None)
    raise _Stopped(number)


def _own_pod(api: Api, order: Any) -> Any:
    path = api.path(f"pods/{os.environ.get('KFP_POD_NAME') or os.uname().nodename}")
    try:
        # The kubelet reports a pod's address a moment after it has started.
        for _ in range(240):
            pod = api.call("GET", path)
            if pod["status"].get("podIP"):
                return pod
            time.sleep(0.5)
    except ApiError as error:
        account = str(error).partition('" cannot')[0].rpartition(":")[2]
        remedy = rights_wanted(api, order, account) * (error.status == 403)
        raise Problem(f"it cannot read its own pod: {error}{remedy}") from None
    raise Problem("its own pod has no address.")


def _modules() -> dict[str, str]:
    folder, found = os.path.dirname(__file__), {}
    for name in os.listdir(folder):
        if name.endswith(".py"):
            with open(os.path.join(folder, name)) as file:
                found[name] = file.read()
    return found


def _launch(order: Any, spec: Spec, executor_input: Any) -> Verdict:
    api = Api()
    own = _own_pod(api, order)
    given = executor_input.get("inputs", {}).get("parameterValues", {})
    shared = order["shared"]
    inputs = [p for p in carrying.input_paths(executor_input) if not carrying.is_under(p, shared)]
    work = {"spec": spec.encode(), "input": executor_input, "inputs": inputs}
    start = json.dumps([_modules(), work]).encode()
    relay = Relay(start, inputs, carrying.output_folders(executor_input))
    host = own["status"]["podIP"]
    address = f"[{host}]:{relay.port}" if ":" in host else f"{host}:{relay.port}"
    values = {**given, "relay": address, "digest": hashlib.sha256(start).hexdigest()}
    job = TrainingJob(api, order, own, spec.path)
    try:
        try:
            job.create(values, relay.token)
            verdict = Watch(api, job, relay, spec).run()
        finally:
            # From here on a signal must not keep the job from being deleted.
            processes.on_stop_signal(lambda _: None)
            job.delete()
        if verdict.code == 0:
            relay.publish()
        return verdict
    except ApiError as error:
        remedy = job.remedy * (error.status == 403 and " cannot " in str(error))
        raise Problem(f"{error}{remedy}") from None
    finally:
        relay.discard()


def main(unpacked_in: str) -> None:
    order, encoded, executor_input = sys.argv[-3:]
    spec = Spec.decode(encoded)

    def body(_scratch: str) -> Verdict:
        try:
            processes.on_stop_signal(_stop)
            return _launch(unpack(order), spec, parse_executor_input(executor_input, spec))
        except _Stopped as stopped:
            name = signal.Signals(stopped.args[0])
            report = f"{spec.task} was stopped by {name.name}. No outputs were published."
            return Verdict(128 + name, report)

    run_and_exit(spec.task, body, unpacked_in)
