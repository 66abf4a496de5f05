"""The launcher step on Kubeflow. Its arguments are the request, the spec and the executor input."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import os
import signal
import sys
import time
import zlib
from dataclasses import asdict, replace
from typing import Any

from ..errors import Problem
from ..kubernetes.api import Api, ApiError
from ..kubernetes.job import TrainingJob, rights_wanted, sizes
from ..kubernetes.monitor import Monitor
from ..kubernetes.relay import Relay
from ..specs.task import FROM_TEXT, TaskSpec
from ..specs.verdict import STOPPED, Verdict
from ..step import artifacts, kept_files
from ..step.placeholders import local_path
from ..step.project import ArchiveRef, bad_archive, open_archive
from ..step.workload import parse_executor_input
from ..system import bootstrap, processes
from ..system.folders import hash_of, is_under
from ..system.logs import say, warn
from .ending import run_task

ROLE, POD_START, USUAL = "role.yaml", "pod-start.txt", "usual-request.json"


class _Stopped(BaseException):
    pass


def _stop(number: int) -> None:
    processes.on_stop_signal(lambda _: None)
    raise _Stopped(number)


def _own_pod(api: Api, request: Any) -> Any:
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
        remedy = rights_wanted(api, request, account) if error.status == 403 else ""
        raise Problem(f"it cannot read its own pod: {error}{remedy}") from None
    raise Problem("its own pod has no address.")


def _check_archives(spec: TaskSpec, executor_input: Any) -> None:
    """Before any GPU is asked for."""
    for ref in (ArchiveRef(*each) for each in spec.archives):
        try:
            with open_archive(ref, executor_input) as file:
                if hash_of(file) != ref.digest:
                    raise OSError("it was altered or cut short")
        except OSError as error:
            raise bad_archive(ref, error) from None


def _beside(name: str) -> str:
    """A file that the compiler added to the runtime's archive."""
    with open(os.path.join(os.path.dirname(__file__), name)) as file:
        return file.read()


def read_request(text: str, usual: str) -> Any:
    """It is compressed against a usual one, so that a command holds only what differs."""
    data = base64.b85decode(text.translate(FROM_TEXT))
    return json.loads(zlib.decompressobj(zdict=usual.encode()).decompress(data))


def _certificates(names: list[str]) -> dict[str, str]:
    """KFP puts the install's authorities in a file of this pod, and names it in these variables."""
    found = {}
    for name in names:
        with (
            contextlib.suppress(KeyError, OSError),
            open(os.environ[name], encoding="latin-1") as file,
        ):
            found[name] = file.read()
    return found


def _launch(request: Any, first: TaskSpec, executor_input: Any) -> Verdict:
    """Try the choices in order, for as long as each fails for want of room."""
    spec = first.sized(executor_input)
    _check_archives(spec, executor_input)
    api, request = Api(), {**request, "role": _beside(ROLE)}
    own, left = _own_pod(api, request), request.get("fallbacks", [])
    tried: list[str] = []
    while True:
        relay, values = _serve(request, spec, executor_input, own["status"]["podIP"])
        job = TrainingJob(api, request, own, spec.path)
        monitor = Monitor(api, job, relay, spec, has_fallback=bool(left))
        verdict = _run_job(job, values, monitor, relay, executor_input["outputs"])
        if not verdict.code:
            return verdict
        if monitor.shortage and left:
            name = f"fallback {request['number']}" if tried else "the first choice"
            tried.append(f"There was no room for {name}: {monitor.shortage.rstrip('.')}.")
            request = {**request, **left.pop(0)}
            spec = TaskSpec.of({**asdict(first), **request["spec"]}).sized(executor_input)
            size = f"{len(spec.nprocs)} replicas" if len(spec.nprocs) > 1 else "1 replica"
            warn(f"using fallback {request['number']}, with {size}. {tried[-1]}")
        elif monitor.fault_of_kind:
            say(f"not a {job.chosen['title']} after all: {monitor.fault_of_kind}")
            request = {**request, "candidates": job.other_kinds}
        else:
            return replace(verdict, report="\n".join([verdict.report, *tried]))
        spec = spec.with_policy(spent=relay.spent)


def _serve(request: Any, spec: TaskSpec, executor_input: Any, host: str) -> tuple[Relay, Any]:
    """A relay with one job's work, and the values that lead that job's pods to it."""
    shared = request["shared"]
    inputs = [path for path in artifacts.input_paths(executor_input) if not is_under(path, shared)]
    fields = {"spec": spec.encode(), "input": executor_input, "inputs": inputs}
    work = json.dumps({**fields, "certificates": _certificates(request["certificates"])}).encode()
    reference = sys.argv[2]
    fetch = bootstrap.from_text if reference[64:] else bootstrap.from_input
    with fetch(reference, sys.argv[-1]) as runtime:
        texts = {"runtime": runtime.read(), "work": work}
    relay = Relay(texts, inputs, artifacts.output_folders(executor_input))
    return relay, {
        **executor_input.get("inputs", {}).get("parameterValues", {}),
        **sizes(len(spec.nprocs), spec.policy),
        "relay": f"[{host}]:{relay.port}" if ":" in host else f"{host}:{relay.port}",
        "digest": hashlib.sha256(work).hexdigest(),
        "start": ["-c", _beside(POD_START), "training_pod", reference[:64]],
    }


def _run_job(
    job: TrainingJob, values: Any, monitor: Monitor, relay: Relay, outputs: Any
) -> Verdict:
    """Where another job is to follow, nothing of this one is left."""
    try:
        try:
            job.create(values, relay.token)
            verdict = monitor.run()
        finally:
            # From here on a signal must not keep the job from being deleted.
            processes.hold_stop_signals()
            job.delete()
        if verdict.code == 0:
            # KFP would not upload a second version that lay beside an output.
            relay.publish(warn, local_path(kept_files.uri_of(outputs, kept_files.BESIDE_OUTPUTS)))
            kept_files.gather(outputs, warn)
        elif monitor.fault_of_kind or (monitor.shortage and monitor.has_fallback):
            processes.on_stop_signal(_stop)
            if not job.outlive_pods():
                raise Problem(f"the pods of {job.name} outlast it, so no other job was started.")
        return verdict
    except ApiError as error:
        remedy = job.remedy if error.status == 403 and " cannot " in str(error) else ""
        raise Problem(f"{error}{remedy}") from None
    finally:
        relay.over = True
        relay.discard()


def _run(spec: TaskSpec, _scratch: str) -> Verdict:
    try:
        processes.on_stop_signal(_stop)
        given = parse_executor_input(sys.argv[-1], spec)
        return _launch(read_request(sys.argv[-3], _beside(USUAL)), spec, given)
    except _Stopped as stopped:
        name = signal.Signals(stopped.args[0])
        report = f"{spec.task} was stopped by {name.name}. No outputs were published."
        return Verdict(128 + name, report, cause=STOPPED)


def main(unpacked_in: str) -> None:
    run_task(_run, unpacked_in)
