"""Create and manage the schedules of a region."""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from google.cloud import aiplatform_v1

from trainpool.errors import InputError, TrainpoolError
from trainpool.ir.pipeline import Json
from trainpool.results import Schedule
from trainpool.targets.scheduling import ScheduleRequest, caching_for, create_once
from trainpool.targets.service import ignoring, is_in_doubt, is_transient, once
from trainpool.targets.values import seconds_in
from trainpool.targets.vertex.client import submitting
from trainpool.targets.vertex.client.connection import (
    REQUEST_S,
    SCHEDULE,
    Connection,
    Resource,
    as_json,
    as_message,
    explained,
    id_of,
)
from trainpool.targets.vertex.client.records import Record
from trainpool.targets.vertex.compiling import checks
from trainpool.targets.waiting import comes_about

# Vertex takes `catch_up` only when a schedule is resumed, so its runs' label remembers the wish.
_CATCH_UP = "trainpool-catch-up"
_ACTIVE_LIMIT = "max_concurrent_active_run_count"
_CRON = re.compile(r"\s*(?:(?:CRON_)?TZ=(\S+)\s+)?(.*?)\s*", re.DOTALL)
_STATES: dict[str | None, Any] = {"PAUSED": "paused", "COMPLETED": "completed"}


class VertexSchedules:
    def __init__(self, vertex: Connection) -> None:
        self._vertex = vertex

    def check(self, request: ScheduleRequest) -> None:
        if not request.allow_overlap and _ACTIVE_LIMIT not in aiplatform_v1.Schedule.meta.fields:
            raise InputError(
                "this google-cloud-aiplatform cannot keep a schedule's runs from overlapping. Run: "
                "pip install --upgrade google-cloud-aiplatform"
            )
        checks.check_labels(self._labels(request), self._vertex.refuse)
        submitting.check(self._vertex, request.pipeline)

    def create(self, request: ScheduleRequest) -> Schedule:
        vertex, home = self._vertex, self._vertex.home
        if vertex.settings.experiment:
            log = logging.getLogger("trainpool")
            log.warning("a schedule cannot file its runs under vertex.experiment")
        caching = caching_for(request, "vertex", vertex.settings.enable_caching)
        job = submitting.job_for(vertex, request.pipeline, request.parameters, caching)
        job["labels"] = self._labels(request)
        name = f"{request.name}-{_digest(job, caching)}"
        if found := self._named(name):
            return _summary(found[0])
        fields = {
            "displayName": name,
            "cron": f"CRON_TZ={request.timezone or 'UTC'} {request.cron}",
            "createPipelineJobRequest": {"parent": str(home), "pipelineJob": job},
            # This limits only how many runs start at once.
            "maxConcurrentRunCount": 1,
            "allowQueueing": request.catch_up,
            **({} if request.allow_overlap else {_ACTIVE_LIMIT: 1}),
        }
        wanted = {"schedule": as_message(aiplatform_v1.Schedule, fields)}

        def send() -> Json:
            return as_json(submitting.create(home, SCHEDULE, job, wanted))

        return _summary(create_once(send, is_in_doubt, lambda: self._named(name), self._remove))

    def all(self) -> Iterator[Schedule]:
        listed = self._vertex.home.listed(SCHEDULE, filter="create_pipeline_job_request:*")
        return map(_summary, listed)

    def get(self, schedule_id: str) -> Schedule:
        return _summary(_get(self._vertex.locate(SCHEDULE, schedule_id)))

    def set_paused(self, schedule_id: str, is_paused: bool) -> Schedule:
        at = self._vertex.locate(SCHEDULE, schedule_id)
        found, wanted = _get(at), "PAUSED" if is_paused else "ACTIVE"
        if found.get("state") == "COMPLETED":
            raise InputError(f"schedule {at.id} has completed. Create a new one.")

        def send() -> Any:
            catch_up = _CATCH_UP in _job(found).get("labels", {})
            return at.send("pause") if is_paused else at.send("resume", catch_up=catch_up)

        # Vertex refuses to pause what is paused.
        if found.get("state") != wanted:
            once(send, lambda: at.get().get("state") == wanted, is_transient)
        return self.get(schedule_id)

    def delete(self, schedule_id: str) -> None:
        self._remove(_get(self._vertex.locate(SCHEDULE, schedule_id)))

    def _remove(self, schedule: Json) -> None:
        at = self._vertex.locate(SCHEDULE, schedule["name"])
        # It is gone once it is not found, also by a repeat of a request whose answer was lost.
        with contextlib.suppress(InputError), ignoring(404), explained(at.location.explain):
            if (deletion := at.ask("delete")).operation.done:
                deletion.result()
        # Not by its operation: Google's REST client asks for that under /ui, not /v1.
        if not comes_about(lambda: not at.exists(), REQUEST_S, 1.0):
            raise TrainpoolError(
                f"schedule {at.id} is still there {REQUEST_S:g} s after it was deleted, and may "
                "start runs. Pause it, and delete it again."
            )

    def _labels(self, request: ScheduleRequest) -> dict[str, str]:
        return {**self._vertex.settings.labels, **({_CATCH_UP: "true"} if request.catch_up else {})}

    def _named(self, name: str) -> list[Json]:
        """Those that can still run, oldest first."""
        wanted = f"display_name={json.dumps(name, ensure_ascii=False)}"
        listed = self._vertex.home.listed(SCHEDULE, filter=wanted)
        live = [s for s in listed if s["displayName"] == name and s.get("state") != "COMPLETED"]
        return sorted(live, key=lambda each: (seconds_in(each, "createTime"), each["name"]))


def _digest(job: Json, caching: bool | None) -> str:
    """The request's name says nothing of these, and a change to one must not go unheeded."""
    own = [Record(job).pipeline_root, caching, job["labels"], job.get("serviceAccount", "")]
    own += [job.get("network", ""), job.get("encryptionSpec", {}).get("kmsKeyName", "")]
    return hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:6]


def _get(at: Resource) -> Json:
    if "createPipelineJobRequest" not in (found := at.get()):
        raise InputError(f"schedule {at.id} runs no pipeline. Manage it in Google's console.")
    return found


def _job(schedule: Json) -> Json:
    return dict(schedule["createPipelineJobRequest"].get("pipelineJob", {}))


def _summary(schedule: Json) -> Schedule:
    cron = _CRON.fullmatch(schedule.get("cron", ""))
    assert cron
    return Schedule(
        id=id_of(schedule),
        pipeline=Record(_job(schedule)).name,
        cron=cron[2],
        timezone=cron[1] or "UTC",
        state=_STATES.get(schedule.get("state"), "active"),
    )
