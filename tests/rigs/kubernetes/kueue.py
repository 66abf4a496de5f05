"""Stands in for Kueue 0.19: a real webhook that suspends jobs, and Workloads that say why."""

import base64
import contextlib
import json
import socket
from pathlib import Path

from tests.rigs.kubernetes import servers
from tests.rigs.kubernetes.controllers import is_suspended, pod_patch
from tests.rigs.kubernetes.manifests import KUEUE, OPERATOR, TRAINER
from tests.rigs.processes import wait_for

LABEL = "kueue.x-k8s.io/queue-name"
_HOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
_KINDS = {"jobs": "batch/v1", "trainjobs": TRAINER, "pytorchjobs": OPERATOR}
_SHORT = "couldn't assign flavors to pod set main: "
# As a queue's state: why it does not admit a job.
FULL = ("Pending", _SHORT + "insufficient unused quota for cpu in flavor any, 1 more needed")
TOO_SMALL = (
    "Pending",
    _SHORT + "insufficient quota for cpu in flavor any, request > maximum capacity (2 > 1)",
)


class Kueue(contextlib.ExitStack):
    def __init__(self, node):
        super().__init__()
        self._node, self._namespace = node, node.namespace
        # The LocalQueues, each None while it has room. One named `default` takes every job.
        self.queues = {}
        self._states = {}

    def start(self):
        plane, name = self._namespace.plane, self._namespace.name
        listener = socket.socket()
        listener.bind(("127.0.0.1", 0))
        self.callback(servers.serve(listener, plane, self._review))
        rule = {"operations": ["CREATE"], "apiGroups": ["*"], "apiVersions": ["*"]}
        hook = {
            "name": "kueue.rig.invalid",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}},
            "rules": [{**rule, "resources": list(_KINDS)}],
            "clientConfig": {
                "url": f"https://127.0.0.1:{listener.getsockname()[1]}",
                "caBundle": base64.b64encode(Path(plane.certificate).read_bytes()).decode(),
            },
        }
        plane.call("POST", _HOOKS, {"metadata": {"name": name}, "webhooks": [hook]})
        self.callback(plane.call, "DELETE", f"{_HOOKS}/{name}")
        pod = {"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]}
        job = {
            "metadata": {"name": "a", "labels": {LABEL: "a"}},
            "spec": {"template": {"spec": pod}},
        }
        wait_for(lambda: is_suspended(self._namespace.create("jobs?dryRun=All", job, "batch/v1")))
        self._node.other_controllers.append(self._control)
        return self

    def _queue_of(self, job):
        owners = [owner["kind"] for owner in job["metadata"].get("ownerReferences", [])]
        default = "default" if "default" in self.queues and "TrainJob" not in owners else None
        return job["metadata"].get("labels", {}).get(LABEL, default)

    def _review(self, request):
        review = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        asked = review.pop("request")
        review["response"] = {"uid": asked["uid"], "allowed": True}
        if self._queue_of(asked["object"]):
            inside = "/runPolicy" if asked["object"]["kind"] == "PyTorchJob" else ""
            patch = json.dumps([{"op": "add", "path": f"/spec{inside}/suspend", "value": True}])
            review["response"]["patchType"] = "JSONPatch"
            review["response"]["patch"] = base64.b64encode(patch.encode()).decode()
        request.begin(200, "application/json")
        request.chunk(json.dumps(review).encode())
        request.chunk(b"")

    def _control(self):
        for plural, version in _KINDS.items():
            for job in self._namespace.list(plural, version):
                queue, uid = self._queue_of(job), job["metadata"]["uid"]
                state = self.queues.get(
                    queue, ("Inadmissible", f"LocalQueue {queue} doesn't exist")
                )
                # Trainer is quicker: it has made a JobSet of the job as it was created.
                is_seen = plural != "trainjobs" or uid in self._node.as_created
                if queue and is_seen and self._states.get(uid, "new") != state:
                    self._note(uid, state)
                    if state is None:
                        self._admit(f"{plural}/{job['metadata']['name']}", version, job)

    def _note(self, uid, state):
        reason, message = state or ("QuotaReserved", "Quota reserved in ClusterQueue any")
        condition = {"type": "QuotaReserved", "status": str(not state), "reason": reason}
        status = {"status": {"conditions": [{**condition, "message": message}]}}
        if uid in self._states:
            self._namespace.call("PATCH", f"workloads/{uid}", status, KUEUE)
        else:
            metadata = {"name": uid, "labels": {"kueue.x-k8s.io/job-uid": uid}}
            made = {"apiVersion": KUEUE, "kind": "Workload", "metadata": metadata, **status}
            self._namespace.create("workloads", made, KUEUE)
        self._states[uid] = state

    def _admit(self, path, version, job):
        spec = {"runPolicy": {"suspend": False}} if version == OPERATOR else {"suspend": False}
        if "runtimePatches" in job["spec"]:
            # It writes the job back through the types of Trainer 2.2.
            pod_patch(job["spec"])["spec"].pop("terminationGracePeriodSeconds", None)
            spec["runtimePatches"] = job["spec"]["runtimePatches"]
        self._namespace.call("PATCH", path, {"spec": spec}, version)
