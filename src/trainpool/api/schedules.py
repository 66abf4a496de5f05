"""The Python twins of `trainpool schedule`."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from trainpool.api import crontab, pipelines
from trainpool.compiler.rewrite import configured_target
from trainpool.config import cron as cron_lines
from trainpool.config.layers import Config, Source
from trainpool.errors import InputError, TrainpoolError, listing
from trainpool.ir.pipeline import Pipeline
from trainpool.results import Schedule, ScheduleList, timestamp
from trainpool.targets import get_target
from trainpool.targets.client import Client
from trainpool.targets.provenance import without_commit
from trainpool.targets.scheduling import ScheduleRequest, Schedules
from trainpool.targets.versions import address_of, record_commit

_LOG = logging.getLogger("trainpool")


def create_schedule(
    pipeline: Any,
    cron: str,
    config: Source | None = None,
    parameters: Mapping[str, Any] | None = None,
    timezone: str | None = None,
    allow_overlap: bool = False,
    catch_up: bool = False,
    cache: bool = False,
) -> Schedule:
    """Run the pipeline as it is now, or NAME@VERSION, on a platform at a crontab line's times.

    The same call made again returns the same schedule. By default a run does not start while
    another goes on, missed runs are not made up, and the platform's cache is off.
    """
    line = cron_lines.normalised(cron)
    zone = None if timezone is None else cron_lines.zone_name(timezone)
    checked = pipelines.checked_config(config)
    if target := _target_without_service(pipeline, checked, parameters):
        arguments = crontab.run_arguments(pipeline, checked, parameters or {}, cache)
        refusal = (
            f"the target is {target}, which has no service to keep a schedule. Set `target` to "
            "vertex or kubeflow, or use this machine's cron."
        )
        if arguments is None:
            raise InputError(refusal)
        try:
            own_line = crontab.line(line, zone, arguments, allow_overlap)
        except InputError as error:
            raise InputError(f"{refusal} {error}") from None
        notes = crontab.notes(target, checked, arguments, catch_up)
        raise InputError(
            "\n".join([f"{refusal} Add this line with `crontab -e`:", own_line, *notes])
        )

    def request(ready: Pipeline, values: Mapping[str, Any]) -> ScheduleRequest:
        settings = (line, zone, allow_overlap, catch_up, cache)
        return ScheduleRequest(ready, values, _name(ready, values, settings), *settings)

    def check(client: Client, ready: Pipeline, values: Mapping[str, Any]) -> None:
        client.schedules().check(request(ready, values))

    client, ready, values = pipelines.prepared(pipeline, checked, parameters, check)
    record_commit(ready, values)
    schedules = client.schedules()
    made = schedules.create(request(ready, values))
    _warn_of_others(schedules, made)
    return _with_next_times(made)


def list_schedules(config: Source | None = None) -> ScheduleList:
    """The platform's schedules, whichever tool made them."""
    return ScheduleList([_with_next_times(each) for each in _schedules(config).all()])


def pause_schedule(id: str, config: Source | None = None) -> Schedule:
    """Start no more runs. Those that have started go on."""
    return _with_next_times(_schedules(config, id).set_paused(id, True))


def resume_schedule(id: str, config: Source | None = None) -> Schedule:
    """Start runs again."""
    return _with_next_times(_schedules(config, id).set_paused(id, False))


def delete_schedule(id: str, config: Source | None = None) -> Schedule:
    """Remove a schedule, and return what it was."""
    schedules = _schedules(config, id)
    found = schedules.get(id)
    schedules.delete(id)
    return replace(found, state="deleted")


def _schedules(config: Source | None, schedule_id: str | None = None) -> Schedules:
    if schedule_id is not None and not schedule_id.strip():
        raise InputError("the schedule's id is empty. `trainpool schedule list` shows the ids.")
    checked = pipelines.checked_config(config)
    is_vertex = (schedule_id or "").startswith("projects/")
    target = get_target("vertex" if is_vertex else configured_target(checked) or "local", checked)
    if not target.is_cloud:
        raise InputError(
            f"the target is {target.name}, which keeps no schedules. Pass the -c file of Vertex AI "
            "or Kubeflow, or see this machine's with `crontab -l`."
        )
    return target.client().schedules()


def _target_without_service(
    pipeline: Any, config: Config, parameters: Mapping[str, Any] | None
) -> str | None:
    if get_target(configured_target(config) or "local", config).is_cloud:
        return None
    # A compiled pipeline may know its target. This also keeps a broken one out of a crontab.
    name = pipelines.plan(pipeline, config, parameters).target
    return None if get_target(name, config).is_cloud else name


def _name(pipeline: Pipeline, parameters: Mapping[str, Any], settings: Sequence[Any]) -> str:
    parts = [without_commit(pipeline), pipeline.platform, dict(parameters), settings]
    text = json.dumps(parts, sort_keys=True) + address_of(pipeline)
    stem = re.sub(r"^[^a-z]+|[^a-z0-9-]+", "", pipeline.name.lower())[:40].rstrip("-")
    return f"{stem or 'schedule'}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def _with_next_times(schedule: Schedule) -> Schedule:
    # Another tool may have made a line that is not a crontab's.
    with contextlib.suppress(InputError):
        if schedule.state == "active":
            now = datetime.now().astimezone()
            times = cron_lines.next_times(schedule.cron, schedule.timezone, now)
            return replace(schedule, next_times=[str(timestamp(time)) for time in times])
    return schedule


def _warn_of_others(schedules: Schedules, made: Schedule) -> None:
    """After an edit, creating a schedule again leaves the old one running."""
    # The schedule exists by now, and a failure to list must not suggest otherwise.
    with contextlib.suppress(TrainpoolError):
        same = (each for each in schedules.all() if each.pipeline == made.pipeline)
        if others := [each.id for each in same if each.state == "active" and each.id != made.id]:
            _LOG.warning(
                "%s also runs on the schedule %s. If this one replaces it, remove that with "
                "`trainpool schedule delete`.",
                made.pipeline,
                listing(others, 5),
            )
