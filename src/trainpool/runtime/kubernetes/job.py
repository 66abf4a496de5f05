"""Create and delete a training job, from the manifests that the compiler built."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from ..errors import Problem
from ..specs.task import Policy
from ..system.logs import say, warn
from .api import Api, ApiError

# A mapping {SLOT: name} in a manifest stands for a value that only the launcher step knows.
SLOT, MERGE = "<slot>", "<merge>"
# A mapping with {WHEN: name} is left out unless that value is true.
WHEN = "<when>"
JOB_LABEL, TASK_LABEL = "trainpool-job", "trainpool-task"
_STRICT = "?fieldValidation=Strict"
# The variables that KFP gives a step. Their entries are copied, so a secret stays a reference.
_INHERITED = re.compile(r"(?i:(https?|all|no)_proxy)|(MLFLOW|KFP)_.*")


def sizes(replicas: int, policy: Policy) -> dict[str, Any]:
    # A failed job's pods are deleted with their logs, so the launcher step must end it first.
    failures = (policy.max_restarts + 2) * replicas
    return {
        "replicas": replicas,
        "workers": replicas - 1,
        "nnodes": str(replicas),
        "failures": failures,
    }


def fill(node: Any, values: Mapping[str, Any]) -> Any:
    """A list in a list's slot is spliced in, less names that are taken. What is empty goes."""
    if isinstance(node, list):
        items: list[Any] = []
        for item in (fill(item, values) for item in node):
            taken = list(map(_name, items))
            items += (
                [one for one in item if _name(one) not in taken] if type(item) is list else [item]
            )
        return [item for item in items if item is not None]
    if not isinstance(node, dict):
        return node
    if SLOT in node:
        return values.get(node[SLOT])
    filled = {key: fill(item, values) for key, item in node.items()}
    if WHEN in filled and not values[filled.pop(WHEN)]:
        return None
    filled.update(filled.pop(MERGE, None) or {})
    return {key: item for key, item in filled.items() if item not in (None, [])}


def _name(item: Any) -> Any:
    return item.get("name", item) if isinstance(item, dict) else item


class TrainingJob:
    """`request` holds the candidates, best first. Each has a manifest or a refusal."""

    def __init__(self, api: Api, request: Mapping[str, Any], own_pod: Any, task_path: str) -> None:
        self._api, self._request, self._own = api, request, own_pod
        self.name = f"{request['stem']}-{os.urandom(5).hex()}"
        run = own_pod["metadata"].get("labels", {}).get("pipeline/runid", "")
        self._task = hashlib.sha256(f"{run}/{task_path}".encode()).hexdigest()[:24]
        self.grace_s: int = request["grace_s"]
        self._made: list[str] = []
        self.chosen: Any = None
        self.path = ""

    def create(self, values: Mapping[str, Any], token: str) -> None:
        spec = self._own["spec"]
        main = next(each for each in spec["containers"] if each["name"] == "main")
        mounts = main.get("volumeMounts", [])
        workspace = [mount for mount in mounts if mount["mountPath"] == "/kfp-workspace"][:1]
        values = {
            **values,
            "name": self.name,
            "primary": f"{self.name}-0.{self.name}",
            "task": self._task,
            "owner": _reference("v1", "Pod", self._own),
            "account": spec.get("serviceAccountName"),
            "pull_secrets": spec.get("imagePullSecrets"),
            "env": [entry for entry in main.get("env", []) if _INHERITED.fullmatch(entry["name"])],
            "security": main.get("securityContext"),
            "pod_security": spec.get("securityContext"),
            "workspace_mount": workspace,
            "workspace": [v for m in workspace for v in spec["volumes"] if v["name"] == m["name"]],
            "token": {"value": "for the dry run"},
        }
        self.chosen = chosen = self._choose(values)
        jobs = self._collection(chosen)
        self._clear_earlier_attempts(jobs)
        values["token"] = self._hide(token, values)
        self.path = f"{jobs}/{self.name}"
        made = self._post(jobs, fill(chosen["manifest"], values))
        if chosen.get("service"):
            values["owner"] = _reference(chosen["version"], made["kind"], made)
            self._post(self._api.path("services"), fill(chosen["service"], values))
        say(f"created {chosen['title']} {self.name} in {self._api.namespace}")
        for warning in chosen.get("warnings", []):
            warn(warning)
        if (queue := self._request["queue"]) and not is_suspended(made):
            warn(f"no Kueue took the job, so it bypasses the queue {queue}")

    def delete(self) -> None:
        """The job first, and nothing is printed before: a terminated step has a second to live."""
        for path in sorted(self._made, key=lambda made: made != self.path):
            try:
                self._api.call("DELETE", f"{path}?propagationPolicy=Background", patience_s=20)
            except ApiError as error:
                if error.status not in (403, 404) or (path == self.path and error.status == 403):
                    warn(f"cannot delete {path}: {error}. Its pods stop by themselves.")

    def outlive_pods(self, name: str = "") -> bool:
        """Wait for those of a deleted job, which hold the GPUs and the checkpoint folder."""
        deadline = time.monotonic() + self.grace_s
        while (left := self.pods(name, 60)) and time.monotonic() < deadline:
            time.sleep(0.5)
        return not left

    def pods(self, name: str = "", patience_s: float = 0) -> list[Any]:
        query = f"pods?labelSelector={self.chosen['pod_label']}%3D{name or self.name}"
        return list(self._api.call("GET", self._api.path(query), patience_s=patience_s)["items"])

    def _collection(self, candidate: Any) -> str:
        return self._api.path(candidate["plural"], candidate["version"])

    def _choose(self, values: Mapping[str, Any]) -> Any:
        reasons: dict[str, str] = {}
        closed, forbidden, restricted = set(), False, self._is_restricted()
        for given in self._request["candidates"]:
            candidate = {**given, **given.get("if_restricted", {})} if restricted else given
            title, why = candidate["title"], candidate.get("refusal")
            if candidate["plural"] in closed:
                continue
            try:
                if not why:
                    path = f"{self._collection(candidate)}{_STRICT}&dryRun=All"
                    answer = self._api.call("POST", path, fill(candidate["manifest"], values))
                    # A namespace may have a queue for jobs that name none.
                    why = candidate.get("if_queued") if is_suspended(answer) else None
                if not why:
                    for other, reason in reasons.items():
                        say(f"not a {other}: {reason}")
                    say(f"{title} is the first kind asked for that is installed, allowed and fits")
                    return candidate
            except ApiError as error:
                if error.passing:
                    raise
                why = str(error)
                if "unknown field" in why:
                    why = "the cluster has another version"
                    why += f" ({str(error).rpartition('strict decoding error: ')[2][:120]})"
                else:
                    closed.add(candidate["plural"])
                    title = candidate["manifest"]["kind"]
                    if error.status in (403, 404) and not self._is_installed(candidate):
                        why = "it is not installed"
                    forbidden |= "cannot create resource" in why
            reasons[title] = why
        listed = "".join(f"\n  {title}: {why}" for title, why in reasons.items())
        raise Problem(f"no kind of job can run it here:{listed}{self.remedy if forbidden else ''}")

    @property
    def other_kinds(self) -> list[Any]:
        """The candidates that are left, should the chosen kind turn out not to work here."""
        candidates, plural = self._request["candidates"], self.chosen["plural"]
        last = max(n for n, each in enumerate(candidates) if each["plural"] == plural)
        return [each for each in candidates[last + 1 :] if "manifest" in each]

    @property
    def remedy(self) -> str:
        account = self._own["spec"].get("serviceAccountName", "default")
        return rights_wanted(self._api, self._request, account)

    def _is_restricted(self) -> bool:
        """Pod Security judges pods, so the dry run of a job does not tell."""
        pod = {
            "metadata": {"name": self.name},
            "spec": {"containers": [{"name": "a", "image": "a"}]},
        }
        try:
            self._api.call("POST", self._api.path("pods?dryRun=All"), pod)
        except ApiError as error:
            return "violates PodSecurity" in str(error)
        return False

    def _is_installed(self, candidate: Any) -> bool:
        """Rights are checked first, so a 403 does not tell."""
        try:
            found = self._api.call("GET", f"/apis/{candidate['version']}")["resources"]
        except ApiError as error:
            return error.status != 404
        return any(resource["name"] == candidate["plural"] for resource in found)

    def _post(self, collection: str, manifest: Any) -> Any:
        # Noted first: a signal may come between the creation and its answer.
        self._made.append(f"{collection}/{self.name}")
        try:
            return self._api.call("POST", collection + _STRICT, manifest)
        except ApiError as error:
            if error.status != 409:
                raise
        # The name is ours alone, so an earlier try went through and its answer was lost.
        return self._api.call("GET", self.path) if self.path == self._made[-1] else None

    def _hide(self, token: str, values: Mapping[str, Any]) -> Any:
        metadata = {"name": self.name, "ownerReferences": [values["owner"]]}
        secret = {"metadata": metadata, "stringData": {"t": token}}
        try:
            self._post(self._api.path("secrets"), secret)
        except ApiError as error:
            if error.status != 403:
                raise
            return {"value": token}
        return {"valueFrom": {"secretKeyRef": {"name": self.name, "key": "t"}}}

    def _clear_earlier_attempts(self, jobs: str) -> None:
        """Other iterations of a loop have the same label, and a launcher step that still runs."""
        labelled = self._api.call("GET", f"{jobs}?labelSelector={TASK_LABEL}%3D{self._task}")
        for job in labelled["items"]:
            name, owners = job["metadata"]["name"], job["metadata"].get("ownerReferences", [])
            if any(map(self._is_running, owners)):
                continue
            with contextlib.suppress(ApiError):
                self._api.call("DELETE", f"{jobs}/{name}?propagationPolicy=Background")
            say(f"deleted {name}, which an earlier attempt left")
            self.outlive_pods(name)

    def _is_running(self, owner: Any) -> bool:
        if owner["uid"] == self._own["metadata"]["uid"]:
            return False
        try:
            status = self._api.call("GET", self._api.path(f"pods/{owner['name']}"))["status"]
        except ApiError as error:
            return error.status != 404
        states = [c["state"] for c in status.get("containerStatuses", []) if c["name"] == "main"]
        return status["phase"] in ("Pending", "Running") and "terminated" not in [*states, {}][0]


def rights_wanted(api: Api, request: Mapping[str, Any], account: str) -> str:
    role = request["role"].replace("pipeline-runner", account)
    return f"\nTo allow it, apply this with: kubectl apply -n {api.namespace} -f -\n{role}"


def is_suspended(job: Any) -> bool:
    return bool(job["spec"].get("runPolicy", job["spec"]).get("suspend"))


def _reference(version: str, kind: str, owner: Any) -> dict[str, str]:
    metadata = owner["metadata"]
    return {"apiVersion": version, "kind": kind, "name": metadata["name"], "uid": metadata["uid"]}
