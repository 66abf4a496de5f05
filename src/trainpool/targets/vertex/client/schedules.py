"""Create and manage the schedules of a region."""

import contextlib
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from google.api_core import exceptions
from google.cloud import aiplatform_v1

from trainpool.errors import InputError, TrainpoolError
from trainpool.results import Schedule
from trainpool.targets.scheduling import ScheduleRequest, caching_for, without_twins
from trainpool.targets.vertex.client import submitting
from trainpool.targets.vertex.client.connection import (
    REPEATABLE,
    REQUEST_S,
    RETRY,
    SCHEDULE,
    Connection,
    Resource,
    as_json,
    is_there,
)
from trainpool.targets.vertex.client.status import name_of
from trainpool.targets.vertex.compiling import checks
from trainpool.targets.waiting import comes_about

_LOG = logging.getLogger("trainpool")
# Vertex takes `catch_up` only when a schedule is resumed, so its runs' label remembers the wish.
_CATCH_UP = "trainpool-catch-up"
_ACTIVE_LIMIT = "max_concurrent_active_run_count"
_CRON = re.compile(r"\s*(?:(?:CRON_)?TZ=(\S+)\s+)?(.*?)\s*", re.DOTALL)
_STATES: dict[str, Any] = {"PAUSED": "paused", "COMPLETED": "completed"}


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
            _LOG.warning("a schedule cannot file its runs under vertex.experiment")
        wanted = self._described(request)
        if found := self._named(wanted.display_name):
            return _summary(found[0])
        job = wanted.create_pipeline_job_request.pipeline_job
        with vertex.explained(home), submitting.blaming_the_right_account(job, home):
            made = self._create(wanted)
        return _summary(without_twins(made, lambda: self._named(wanted.display_name), self._remove))

    def all(self) -> Iterator[Schedule]:
        return map(_summary, self._listed("create_pipeline_job_request:*"))

    def get(self, schedule_id: str) -> Schedule:
        return _summary(self._get(self._vertex.locate(SCHEDULE, schedule_id)))

    def set_paused(self, schedule_id: str, is_paused: bool) -> Schedule:
        at = self._vertex.locate(SCHEDULE, schedule_id)

        def attempt() -> None:
            # Vertex refuses to pause what is paused, as by a request whose answer was lost.
            found, client = self._get(at), self._vertex.schedules(at.location)
            if found.state.name == "COMPLETED":
                raise InputError(f"schedule {at.id} has completed. Create a new one.")
            if found.state.name == ("PAUSED" if is_paused else "ACTIVE"):
                return
            if is_paused:
                client.pause_schedule(name=str(at), timeout=REQUEST_S)
            else:
                catch_up = _CATCH_UP in found.create_pipeline_job_request.pipeline_job.labels
                client.resume_schedule(name=str(at), catch_up=catch_up, timeout=REQUEST_S)

        with self._vertex.about(at):
            REPEATABLE["retry"](attempt)()
        return _summary(self._get(at))

    def delete(self, schedule_id: str) -> None:
        at = self._vertex.locate(SCHEDULE, schedule_id)
        self._get(at)
        # It is gone once it is not found, also by a repeat of a request whose answer was lost.
        with self._vertex.explained(at.location), contextlib.suppress(exceptions.NotFound):
            client = self._vertex.schedules(at.location)
            deletion: Any = client.delete_schedule(name=str(at), **REPEATABLE)
            if deletion.operation.done:
                deletion.result()
            # Not by its operation: Google's REST client asks for that under /ui, not /v1.
            if not comes_about(lambda: not is_there(client.get_schedule, at), REQUEST_S, 1.0):
                raise TrainpoolError(
                    f"schedule {at.id} is still there {REQUEST_S:g} s after it was deleted, and "
                    "may start runs. Pause it, and delete it again."
                )

    def _remove(self, twin: aiplatform_v1.Schedule) -> None:
        with contextlib.suppress(InputError):
            self.delete(twin.name)

    def _described(self, request: ScheduleRequest) -> aiplatform_v1.Schedule:
        vertex, pipeline = self._vertex, request.pipeline
        caching = caching_for(request, "vertex", vertex.settings.enable_caching)
        root = submitting.root_of(vertex, pipeline)
        job = submitting.job_for(vertex, pipeline, request.parameters, root, caching)
        job.labels.update(self._labels(request))
        # The request's name says nothing of these, and a change to one must not go unheeded.
        own = [root, caching, dict(job.labels), job.service_account, job.network]
        own.append(job.encryption_spec.kms_key_name)
        digest = hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()
        return aiplatform_v1.Schedule(
            display_name=f"{request.name}-{digest[:6]}",
            cron=f"CRON_TZ={request.timezone or 'UTC'} {request.cron}",
            create_pipeline_job_request={"parent": str(vertex.home), "pipeline_job": job},
            # This limits only how many runs start at once.
            max_concurrent_run_count=1,
            allow_queueing=request.catch_up,
            **({} if request.allow_overlap else {_ACTIVE_LIMIT: 1}),
        )

    def _labels(self, request: ScheduleRequest) -> dict[str, str]:
        return {**self._vertex.settings.labels, **({_CATCH_UP: "true"} if request.catch_up else {})}

    def _create(self, wanted: aiplatform_v1.Schedule) -> aiplatform_v1.Schedule:
        """Vertex chooses the id and so cannot refuse a repeat. Each one looks first."""
        home, attempts = self._vertex.home, itertools.count()

        def attempt() -> aiplatform_v1.Schedule:
            if next(attempts) and (found := self._named(wanted.display_name)):
                return found[0]
            client = self._vertex.schedules(home)
            return client.create_schedule(parent=str(home), schedule=wanted, timeout=REQUEST_S)

        try:
            return RETRY(attempt)()
        except (exceptions.RetryError, TrainpoolError, KeyboardInterrupt):
            _LOG.warning("the schedule may exist. The same command again makes no second one.")
            raise

    def _get(self, at: Resource) -> aiplatform_v1.Schedule:
        with self._vertex.about(at):
            found = self._vertex.schedules(at.location).get_schedule(name=str(at), **REPEATABLE)
        if "create_pipeline_job_request" not in found:
            raise InputError(f"schedule {at.id} runs no pipeline. Manage it in Google's console.")
        return found

    def _named(self, name: str) -> list[aiplatform_v1.Schedule]:
        """Those that can still run, oldest first."""
        listed = self._listed(f"display_name={json.dumps(name, ensure_ascii=False)}")
        live = [s for s in listed if s.display_name == name and s.state.name != "COMPLETED"]
        return sorted(live, key=lambda s: (type(s).pb(s).create_time.ToNanoseconds(), s.name))

    def _listed(self, query: str) -> Iterator[aiplatform_v1.Schedule]:
        vertex = self._vertex
        request = aiplatform_v1.ListSchedulesRequest(parent=str(vertex.home), filter=query)
        for page in vertex.pages(lambda at: vertex.schedules(at).list_schedules, request):
            yield from page.schedules


def _summary(schedule: aiplatform_v1.Schedule) -> Schedule:
    cron = _CRON.fullmatch(schedule.cron)
    assert cron
    return Schedule(
        id=schedule.name.rpartition("/")[2],
        pipeline=name_of(as_json(schedule.create_pipeline_job_request.pipeline_job)),
        cron=cron[2],
        timezone=cron[1] or "UTC",
        state=_STATES.get(schedule.state.name, "active"),
    )
