"""What keeps a job from starting, in the words of Kubernetes' events and of Kueue."""

from __future__ import annotations

import math
import re
import time
from typing import Any, NamedTuple

from .api import Api, ApiError
from .job import TrainingJob

# How long an obstacle may last: one that cannot pass, one that seldom does while other pods hold
# their GPUs, and a wait in a queue of which nothing tells whether it can end.
NEVER_PASSES_S, SELDOM_PASSES_S, UNKNOWN_S = 5.0, 300.0, 86400.0
_ASK_EVERY_S = 2.0
_REFUSED = re.compile(r"is immutable|is invalid|denied the request|violates PodSecurity")
# Kueue gives one of these for each flavor, and the job waits if any may have room later.
_TOO_LARGE = re.compile(r"> maximum capacity|unavailable in ClusterQueue|untolerated|node affinity")
_ROOM_LATER = re.compile(r"insufficient unused quota|[Pp]reempt|topology")


class Obstacle(NamedTuple):
    text: str
    # Without a limit, join_timeout applies, or in a queue nothing.
    patience_s: float = math.inf
    # "shortage": a fallback may have room. "kind": another kind of job would not meet it.
    # "mistake": nothing else would help.
    nature: str = ""


def told(said: Any) -> str:
    """A condition, an event or a container's state."""
    return ": ".join(text.strip() for text in (said.get("reason"), said.get("message")) if text)


class Cluster:
    """Asks now and then, since a list of events can be long. Not every account may read them."""

    def __init__(self, api: Api, job: TrainingJob) -> None:
        self._api, self._job = api, job
        self._answers: dict[str, tuple[float, Any]] = {}

    def events(self, name: str) -> list[Obstacle]:
        """The warnings about one pod or, given the job's name, about all that is no pod."""
        path = self._api.path("events?fieldSelector=type%3DWarning")
        found = []
        for event in self._ask(path).get("items", []):
            about = event["involvedObject"]
            if about.get("kind") == "Pod":
                is_wanted = about.get("name") == name
            else:
                is_wanted = name == self._job.name and about.get("name", "").startswith(name)
            if is_wanted:
                found.append(_of_event(event))
        return list(dict.fromkeys(found))

    def queue(self, uid: str) -> Obstacle:
        """Why the job is suspended."""
        waits = "the job waits in its queue"
        version = self._ask("/apis/kueue.x-k8s.io").get("preferredVersion", {}).get("groupVersion")
        if not version:
            return Obstacle(waits, nature="shortage")
        query = f"workloads?labelSelector=kueue.x-k8s.io/job-uid%3D{uid}"
        answer = self._ask(self._api.path(query, version))
        if answer.get("code") == 403:
            blind = "and this account may not read its Workload, which says whether that can end."
            return Obstacle(f"{waits}, {blind}{self._job.remedy}", UNKNOWN_S, "shortage")
        for workload in answer.get("items", []):
            return _of_workload(waits, workload)
        return Obstacle(waits, UNKNOWN_S, "shortage")

    def _ask(self, path: str) -> Any:
        asked_at, answer = self._answers.get(path, (-math.inf, {}))
        if time.monotonic() - asked_at > _ASK_EVERY_S:
            try:
                answer = self._api.call("GET", path, patience_s=0)
            except ApiError as error:
                answer = answer if error.passing else {"code": error.status}
            self._answers[path] = time.monotonic(), answer
        return answer


def _of_event(event: Any) -> Obstacle:
    text = told(event)
    if "exceeded quota" in text:
        return Obstacle(text, nature="shortage")
    if _REFUSED.search(text):
        return Obstacle(text, NEVER_PASSES_S, "mistake")
    if event.get("reason") == "FailedMount" and "not found" in text:
        return Obstacle(text, SELDOM_PASSES_S, "mistake")
    return Obstacle(text)


def _of_workload(waits: str, workload: Any) -> Obstacle:
    status = workload.get("status", {})
    conditions = {each["type"]: each for each in status.get("conditions", [])}
    if workload.get("spec", {}).get("active") is False:
        cause = told(conditions.get("Evicted", {})) or "its spec.active is false"
        return Obstacle(f"its queue has given the job up: {cause}", NEVER_PASSES_S, "mistake")
    reserved = conditions.get("QuotaReserved", {})
    if reserved.get("status") != "False":
        checks = [each for each in status.get("admissionChecks", []) if each["state"] != "Ready"]
        said = [f"{each['name']}: {each.get('message') or each['state']}" for each in checks]
        return Obstacle(": ".join([waits, *said]), nature="shortage")
    text = told(reserved)
    never = f"the job can never be admitted: {text}."
    if "doesn't exist" in text:
        remedy = "Check kubeflow.queue against: kubectl get localqueues"
        return Obstacle(f"{never} {remedy}", NEVER_PASSES_S, "mistake")
    if _TOO_LARGE.search(text) and not _ROOM_LATER.search(text):
        return Obstacle(f"{never} Ask for less, or use another queue.", NEVER_PASSES_S, "shortage")
    # A queue that is inactive may be on hold, or broken.
    is_unsure = reserved.get("reason") in ("Inadmissible", "Misconfigured", "Suspended")
    return Obstacle(f"{waits}: {text}", UNKNOWN_S if is_unsure else math.inf, "shortage")
