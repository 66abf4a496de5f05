"""Create and manage schedules, which KFP calls recurring runs."""

import copy
import logging
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo

from trainpool.errors import InputError, listing
from trainpool.ir.caching import set_caching
from trainpool.ir.pipeline import Pipeline
from trainpool.results import Schedule
from trainpool.targets.kubeflow.client import submitting
from trainpool.targets.kubeflow.client.connection import Connection, is_outage, where
from trainpool.targets.kubeflow.client.records import Records, root_of, time_of
from trainpool.targets.kubeflow.client.versions import uses_cache
from trainpool.targets.scheduling import ScheduleRequest, caching_for, create_once
from trainpool.targets.service import ignoring
from trainpool.targets.values import defaults_of
from trainpool.targets.versions import Version

_LOG = logging.getLogger("trainpool")
# KFP allows no more.
_MOST_AT_ONCE = 10
_IN_PROGRESS = ["PENDING", "RUNNING", "PAUSED"]


class KubeflowSchedules:
    def __init__(self, kfp: Connection, records: Records) -> None:
        self._kfp, self._records = kfp, records

    def check(self, request: ScheduleRequest) -> None:
        pipeline = request.pipeline
        if isinstance(pipeline, Version) and uses_cache(pipeline) and not request.cache:
            raise InputError(
                f"{pipeline.origin} has the cache on, so a run with unchanged inputs would train "
                "nothing, and KFP cannot change that for a schedule. Publish another version "
                "without kubeflow.enable_caching, or pass --cache."
            )
        if request.timezone in (None, "UTC"):
            return
        zone, now = ZoneInfo(request.timezone or ""), datetime.now(timezone.utc)
        year = [(now + timedelta(weeks=week)).astimezone(zone) for week in range(53)]
        if any(moment.utcoffset() for moment in year):
            offsets = " or ".join(dict.fromkeys(f"UTC{moment:%z}" for moment in year))
            raise InputError(
                f"--timezone {request.timezone}: KFP has one time zone for all schedules, which is "
                "UTC unless the install sets cronScheduleTimezone. Leave the option out, and write "
                f"the line in the install's zone. {request.timezone} is {offsets}."
            )

    def create(self, request: ScheduleRequest) -> Schedule:
        _LOG.warning(
            "KFP does not tell its time zone. These times hold for UTC, unless the install sets "
            "cronScheduleTimezone."
        )
        kfp, name = self._kfp, request.name
        if found := self._named(name):
            self._warn_of_changes(found[0], submitting.experiment_id(kfp))
            return self._summary(found[0])
        body = submitting.request_for(kfp, self._pipeline(request), request.parameters) | {
            "display_name": name,
            "mode": "ENABLE",
            # KFP's line starts with seconds.
            "trigger": {"cron_schedule": {"cron": f"0 {request.cron}"}},
            "max_concurrency": _MOST_AT_ONCE if request.allow_overlap else 1,
            "no_catchup": not request.catch_up,
        }

        def send() -> Any:
            return kfp.send(
                lambda c: c._recurring_run_api.recurring_run_service_create_recurring_run(body)
            )

        return self._summary(create_once(send, is_outage, lambda: self._named(name), self._remove))

    def all(self) -> Iterator[Schedule]:
        return map(self._summary, self._kfp.listed("recurring_runs", sort_by="created_at desc"))

    def get(self, schedule_id: str) -> Schedule:
        return self._summary(self._get(schedule_id))

    def set_paused(self, schedule_id: str, is_paused: bool) -> Schedule:
        found, verb = self._get(schedule_id), "disable" if is_paused else "enable"
        self._kfp.ask(lambda c: getattr(c, f"{verb}_recurring_run")(schedule_id), is_outage)
        if not is_paused and found.no_catchup and _is_paused(found):
            _LOG.warning("if a time has passed during the pause, KFP starts one run for it now")
        return self.get(schedule_id)

    def delete(self, schedule_id: str) -> None:
        found = self._get(schedule_id)
        wanted = where(recurring_run_id=schedule_id, state=_IN_PROGRESS)
        if going := [run.run_id for run in self._kfp.listed("runs", filter=wanted)]:
            raise InputError(
                f"schedule {schedule_id} owns the run {listing(going, 5)}, which Kubernetes would "
                "delete with it. Use `trainpool schedule pause`, then wait for the run or stop it "
                "with `trainpool cancel`, and delete again."
            )
        self._remove(found)

    def _pipeline(self, request: ScheduleRequest) -> Pipeline:
        settings = self._kfp.settings
        pipeline = Pipeline(copy.deepcopy(request.pipeline.spec), request.pipeline.platform)
        if not isinstance(request.pipeline, Version):
            caching = caching_for(request, "kubeflow", settings.enable_caching)
            set_caching(pipeline, caching)
        else:
            if request.cache and not uses_cache(pipeline):
                _LOG.warning("--cache has no effect: %s has the cache off", request.pipeline.origin)
            if self._can_refer(request):
                return request.pipeline
        # A server with plugins stores a schedule without its parameters and its root.
        for name, value in request.parameters.items():
            if value is not None:
                pipeline.inputs[name].update(defaultValue=value, isOptional=True)
        if settings.pipeline_root:
            pipeline.spec["defaultPipelineRoot"] = settings.pipeline_root
        return pipeline

    def _can_refer(self, request: ScheduleRequest) -> bool:
        """Not where a plugin may lose what differs from the version. Only runs show plugins."""
        spec, root = request.pipeline.spec, self._kfp.settings.pipeline_root
        defaults = defaults_of(spec["root"])
        own = [name for name, value in request.parameters.items() if value != defaults.get(name)]
        if root and root != spec.get("defaultPipelineRoot"):
            own.append("kubeflow.pipeline_root")
        if not own:
            return True
        newest = next(self._kfp.listed("runs", sort_by="created_at desc"), None)
        run = newest and self._records.run(newest.run_id)
        if run and not any(getattr(run, f"plugins_{side}", None) for side in ("input", "output")):
            return True
        _LOG.warning(
            "the schedule holds a copy of %s, so KFP will not show that version. With a plugin "
            "such as MLflow's, KFP would lose the schedule's own %s, and %s. To avoid the copy, "
            "publish a version with those values.",
            request.pipeline.origin,
            listing(own),
            "this install has one" if run else "no run shows yet whether this install has one",
        )
        return False

    def _warn_of_changes(self, found: Any, experiment: str) -> None:
        """The name does not depend on these settings."""
        settings, root = self._kfp.settings, root_of(found, self._records.pipeline(found))
        pairs = {
            "experiment": (experiment, found.experiment_id),
            "service_account": (settings.service_account, found.service_account),
            "pipeline_root": (settings.pipeline_root, root),
        }
        if changed := [f"kubeflow.{k}" for k, (new, old) in pairs.items() if new and new != old]:
            _LOG.warning(
                "schedule %s exists, and keeps its own %s. To change that, delete it first.",
                found.recurring_run_id,
                listing(changed),
            )

    def _get(self, schedule_id: str) -> Any:
        return self._kfp.one(
            "schedule", schedule_id, "schedule list", lambda c: c.get_recurring_run(schedule_id)
        )

    def _remove(self, found: Any) -> None:
        # A repeat of a request whose answer was lost finds nothing to delete.
        with ignoring(404):
            self._kfp.ask(lambda client: client.delete_recurring_run(found.recurring_run_id))

    def _named(self, name: str) -> list[Any]:
        """Oldest first."""
        listed = self._kfp.listed("recurring_runs", filter=where(display_name=name))
        same = (each for each in listed if each.display_name == name)
        return sorted(same, key=lambda s: (time_of(s.created_at) or "", s.recurring_run_id))

    def _summary(self, found: Any) -> Schedule:
        pipeline, trigger = self._records.pipeline(found), found.trigger
        timing = trigger and (trigger.cron_schedule or trigger.periodic_schedule)
        end = timing and time_of(timing.end_time) and timing.end_time
        is_over = end and end < datetime.now(timezone.utc)
        return Schedule(
            id=found.recurring_run_id,
            pipeline=pipeline.name if pipeline else found.display_name or "",
            cron=_line(trigger),
            timezone="UTC",
            state="completed" if is_over else "paused" if _is_paused(found) else "active",
        )


def _is_paused(found: Any) -> bool:
    return bool(found.status == "DISABLED" or found.mode == "DISABLE")


def _line(trigger: Any) -> str:
    """Five fields where those can say it. KFP's first field is seconds, and its sixth optional."""
    if trigger and trigger.periodic_schedule:
        return f"@every {trigger.periodic_schedule.interval_second}s"
    line = str(trigger.cron_schedule.cron or "") if trigger and trigger.cron_schedule else "@once"
    fields = line.replace("?", "*").split()
    if len(fields) not in (5, 6):
        return line
    seconds, *rest = [*fields, "*"][:6]
    return " ".join(rest if not seconds.strip("0") else [seconds, *rest])
