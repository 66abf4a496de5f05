"""Follow a training job's pods: their logs, their ends, and what keeps them from starting."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable
from typing import Any

from ..system.logs import warn, write
from ..system.processes import describe_exit, in_thread
from .api import BROKEN, Api, ApiError
from .obstacles import NEVER_PASSES_S, SELDOM_PASSES_S, Obstacle, told

_INDEX = "batch.kubernetes.io/job-completion-index"
_OPERATOR = "training.kubeflow.org/replica-"
_ON_ITS_WAY = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")
_NO_IMAGE_EVER = ("InvalidImageName", "ErrImageNeverPull")


class Pod:
    def __init__(self, api: Api, described: Any, kind: Any, generation: int) -> None:
        """`kind` is the candidate from which its job was made."""
        metadata = described["metadata"]
        marks = {**metadata.get("labels", {}), **metadata.get("annotations", {})}
        is_worker = marks.get(_OPERATOR + "type", "").lower() == "worker"
        self.index = int(marks.get(_INDEX, marks.get(_OPERATOR + "index", 0))) + is_worker
        self.name: str = metadata["name"]
        self._api, self._container, self._added = api, kind["container"], kind.get("adds")
        # Of the job, when this pod was first seen.
        self.generation = generation
        # How each life of its container ended.
        self.ends: dict[int, str] = {}
        # What Kubernetes says of an end that its program did not choose.
        self.cause = ""
        self.running = self.gated = self.gone = self.deleted = self.preempted = False
        self.obstacle: Obstacle | None = None
        self._init_logs: dict[str, str] = {}
        self._restarts = 0
        self._follower: Any = None
        self._last_stamp, self._seen_at_stamp = self._to_skip = b"", 0

    @property
    def ended(self) -> bool:
        return self.gone or (self._restarts in self.ends and not self.running)

    @property
    def drained(self) -> bool:
        return not (self._follower and self._follower.is_alive())

    def update(self, described: Any) -> None:
        status = described.get("status", {})
        self.deleted = "deletionTimestamp" in described["metadata"]
        every = status.get("containerStatuses", [])
        own: Any = next((c for c in every if c["name"] == self._container), {})
        state, before = own.get("state", {}), own.get("lastState", {}).get("terminated")
        self._restarts, self.running = own.get("restartCount", 0), "running" in state
        for life in range(self._restarts + bool(before and "waiting" in state)):
            self.ends.setdefault(life, _describe(before or {}))
        conditions = {each["type"]: each for each in status.get("conditions", [])}
        disruption = conditions.get("DisruptionTarget", {})
        causes = [told(disruption) if disruption.get("status") == "True" else "", told(status)]
        causes.append(_detail(state.get("terminated") or before or {}))
        self.cause = "; ".join(filter(None, causes)) or self.cause
        self.gated = bool(described["spec"].get("schedulingGates"))
        self.obstacle = None if self.running else self._obstacle(described, own, conditions)
        if "terminated" in state:
            self.ends[self._restarts] = _describe(state["terminated"])
        elif status.get("phase") == "Failed":
            why = f": {self.obstacle.text}" if self.obstacle else ""
            self.ends[self._restarts] = f"failed{why}"
        if self.running or before or "terminated" in state:
            finished = self._follower and self.drained
            if not self._follower or (finished and not self.ended):
                self._follower = in_thread(self._follow)

    def vanish(self) -> None:
        if self.running:
            self.ends.setdefault(self._restarts, "was deleted")
            self.cause = self.cause or "it was deleted"
        self.gone = self.deleted = True
        self.running, self.obstacle = False, None

    def _obstacle(self, described: Any, own: Any, conditions: Any) -> Obstacle | None:
        scheduled = conditions.get("PodScheduled", {})
        if scheduled.get("status") == "False" or self.gated:
            text = told(scheduled) or "it has scheduling gates"
            if "persistentvolumeclaim" in text and "not found" in text:
                return Obstacle(text, SELDOM_PASSES_S, "mistake")
            return Obstacle(text, nature="shortage")
        inits = {each["name"]: each for each in described["spec"].get("initContainers", [])}
        for found in described.get("status", {}).get("initContainerStatuses", []):
            is_done = found.get("state", {}).get("terminated", {}).get("exitCode") == 0
            # A sidecar is an init container that goes on running.
            is_sidecar = inits[found["name"]].get("restartPolicy") and found.get("started")
            if not (is_done or is_sidecar):
                return self._in_init(found, inits[found["name"]]["image"])
        if "terminated" in own.get("state", {}) or described["status"].get("phase") == "Failed":
            return None
        return _waiting(own) or Obstacle("it has not started")

    def _in_init(self, found: Any, image: str) -> Obstacle:
        name, state = found["name"], found.get("state", {})
        ending = state.get("terminated") or found.get("lastState", {}).get("terminated")
        if ending:
            said = f"{_describe(ending)}{self._last_words(name, 'terminated' not in state)}"
            obstacle = Obstacle(said, SELDOM_PASSES_S, "mistake")
        else:
            waiting = _waiting(found) or Obstacle("it has not started")
            obstacle = waiting._replace(text=f"waits: {waiting.text}")
            obstacle = Obstacle("is running") if "running" in state else obstacle
        nature = "kind" if obstacle.nature and name == self._added else obstacle.nature
        text = f"its init container {name} ({image}) {obstacle.text}"
        return Obstacle(text, obstacle.patience_s, nature)

    def _last_words(self, container: str, is_previous: bool) -> str:
        if container not in self._init_logs:
            query = f"container={container}&tailLines=3&previous={str(is_previous).lower()}"
            path = self._api.path(f"pods/{self.name}/log?{query}")
            with contextlib.suppress(ApiError, *BROKEN), self._api.open("GET", path) as reply:
                words = reply.read(600).decode(errors="replace").split()
                self._init_logs[container] = " ".join(words)
        return f" after: {said}" if (said := self._init_logs.get(container)) else ""

    def _follow(self) -> None:
        restarts = 0
        while True:
            ended, now = self.ended, self._restarts
            try:
                if now > restarts:
                    restarts = now
                    self._read("previous")
                self._read("follow")
                if ended:
                    return
            except (ApiError, *BROKEN) as error:
                status = getattr(error, "status", 0)
                if status == 403:
                    warn(f"cannot read the log of {self.name}: {error}")
                    while not self.ended:
                        time.sleep(1)
                if status in (403, 404) or self.gone:
                    return
            time.sleep(0.3)

    def _read(self, mode: str) -> None:
        query = f"pods/{self.name}/log?container={self._container}&timestamps=true&{mode}=true"
        if self._last_stamp:
            query += f"&sinceTime={self._last_stamp[:19].decode()}Z"
        # A new stream starts at a whole second, and so repeats some lines.
        self._to_skip = self._last_stamp, self._seen_at_stamp
        with self._api.open("GET", self._api.path(query), timeout_s=120) as reply:
            pending = b""
            while data := reply.read1(1 << 16):
                *lines, pending = (pending + data).split(b"\n")
                write(1, b"".join(self._new(lines)))

    def _new(self, lines: Iterable[bytes]) -> Iterable[bytes]:
        for line in lines:
            stamp, _, text = line.partition(b" ")
            until, count = self._to_skip
            if not stamp[:4].isdigit() or stamp < until:
                continue
            if stamp == until and count:
                self._to_skip = until, count - 1
                continue
            self._to_skip = b"", 0
            self._seen_at_stamp = self._seen_at_stamp + 1 if stamp == self._last_stamp else 1
            self._last_stamp = stamp
            yield text + b"\n"


def _waiting(container: Any) -> Obstacle | None:
    waiting = container.get("state", {}).get("waiting", {})
    if waiting.get("reason") in _NO_IMAGE_EVER:
        return Obstacle(told(waiting), NEVER_PASSES_S, "mistake")
    if waiting.get("reason") in _ON_ITS_WAY:
        return Obstacle(told(waiting))
    return Obstacle(told(waiting), SELDOM_PASSES_S, "mistake") if waiting else None


def _describe(ending: Any) -> str:
    how = describe_exit(ending["exitCode"]) if "exitCode" in ending else "ended"
    return f"{how} ({detail})" if (detail := _detail(ending)) else how


def _detail(ending: Any) -> str:
    is_plain = ending.get("reason") in ("Error", "Completed")
    return told({**ending, "reason": None} if is_plain else ending)
