"""Retry a run: in place where it is unchanged, and otherwise as a new run that uses the cache."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from trainpool.errors import InputError, TrainpoolError, listing
from trainpool.ir import first_run
from trainpool.ir.caching import is_caching
from trainpool.ir.pipeline import Pipeline, Task
from trainpool.runtime.system.folders import is_under
from trainpool.targets import retrying
from trainpool.targets.client import latest_of
from trainpool.targets.kubeflow.client import submitting
from trainpool.targets.kubeflow.client.connection import Connection, is_outage
from trainpool.targets.kubeflow.client.nodes import Node, nodes_of
from trainpool.targets.kubeflow.client.pod_logs import NoLog, PodLogs
from trainpool.targets.kubeflow.client.records import Record, root_of
from trainpool.targets.kubeflow.client.status import status_of
from trainpool.targets.kubeflow.compiling.pod import WORKSPACE
from trainpool.targets.service import once
from trainpool.targets.versions import Version

_LOG = logging.getLogger("trainpool")
_RESTARTED = ("PENDING", "RUNNING", "SUCCEEDED")


def retry(
    kfp: Connection,
    record: Record,
    logs: PodLogs,
    edited: tuple[Pipeline, Mapping[str, Any]] | None,
) -> str:
    run_id, before = str(record.run.run_id), record.pipeline
    retrying.check_state(run_id, record.state)
    nodes = nodes_of(record.workflow, record.was_terminated)
    succeeded, unfinished = _tasks(record, logs)
    changed = _changed_settings(kfp, record)
    if nodes and not (edited or changed):
        _save(logs, [node for node in nodes if node.is_pod and node.state in retrying.UNFINISHED])
        retrying.warn(retrying.not_resumed(unfinished, before or Pipeline({"root": {}})))
        _restart(kfp, run_id)
        return run_id
    if not edited:
        if before is None:
            raise InputError(
                f"KFP gives neither the pipeline nor the Workflow of run {run_id}. Name the "
                "pipeline with --pipeline FILE."
            )
        if not nodes:
            _LOG.warning(
                "KFP does not give this run's Workflow. To keep its logs, a new run starts."
            )
        edited = before, record.parameters
    before = before or edited[0]
    after = retrying.with_caching_as(run_id, before, edited[0], kfp.settings.enable_caching)
    repeated = retrying.not_reused(succeeded, after, (record.parameters, dict(edited[1])), _code_of)
    retrying.warn(changed, repeated, retrying.not_resumed(unfinished, after))
    retrying.warn(_of_the_workspace(unfinished))
    _bypass_stale_cache(before, after)
    source = edited[0] if _can_refer(edited[0], after) else after
    return submitting.start(kfp, source, edited[1], record.run)


def _can_refer(version: Pipeline, wanted: Pipeline) -> bool:
    """A run of a version has its very spec, without the first run's id that some tasks need."""
    return isinstance(version, Version) and not any(
        is_caching(own) != is_caching(task)
        or first_run.IN_STEP in task.bound
        or (first_run.has(task) and retrying.checkpoint_dir(task))
        for own, task in zip(version.tasks, wanted.tasks, strict=True)
    )


def _changed_settings(kfp: Connection, record: Record) -> list[str]:
    """A retry in place would keep the old ones."""
    root = root_of(record.run, record.pipeline)
    earlier = {"service_account": record.run.service_account, "pipeline_root": root}
    return retrying.changed_settings("kubeflow", earlier, dict(kfp.settings))


def _tasks(record: Record, logs: PodLogs) -> tuple[list[Task], list[Task]]:
    """Those that succeeded, and those that started and did not."""
    latest = latest_of(status_of(record, "", logs).executions)
    ran = [(each.state, task) for each in latest if (task := record.task_of(each))]
    ran.sort(key=lambda pair: pair[1].path)
    succeeded = [task for state, task in ran if state == "succeeded"]
    return succeeded, [task for state, task in ran if state in retrying.UNFINISHED]


def _save(logs: PodLogs, nodes: list[Node]) -> None:
    try:
        for node in nodes:
            try:
                with logs.whole(node.id, True) as file:
                    logs.saved.keep(node, file)
            except NoLog as error:
                if node.has_started:
                    _LOG.warning("the log of the pod %s cannot be saved: %s", node.pod, error)
                logs.saved.keep(node, None)
    except (OSError, TrainpoolError) as error:
        remedy = " Retry from a folder that you can write to." if isinstance(error, OSError) else ""
        raise TrainpoolError(
            "nothing was retried, since KFP would delete the failed pods and their logs cannot be "
            f"saved in {os.path.relpath(logs.saved.folder)}: {str(error).rstrip('.')}.{remedy}"
        ) from None


def _restart(kfp: Connection, run_id: str) -> None:
    once(
        lambda: kfp.send(lambda client: client._run_api.run_service_retry_run(run_id)),
        lambda: kfp.ask(lambda client: client.get_run(run_id)).state in _RESTARTED,
        is_outage,
    )


def _bypass_stale_cache(before: Pipeline, after: Pipeline) -> None:
    for new in after.tasks:
        old = retrying.task_at(before, new.path.split("/"))
        # KFP's cache ignores variables, and would return what the old ones made.
        if old and old.env != new.env and old.command == new.command:
            new.spec.setdefault("cachingOptions", {})["enableCache"] = False


def _code_of(task: Task) -> Any:
    return task.container.get("image"), task.command, task.env, task.importer


def _of_the_workspace(unfinished: list[Task]) -> Iterator[str]:
    folders = {task.path: retrying.checkpoint_dir(task) or "" for task in unfinished}
    if lost := [path for path, folder in folders.items() if is_under(folder, [WORKSPACE])]:
        yield (
            f"{listing(lost)} cannot resume, since a new run gets an empty workspace. Put "
            "checkpoint_dir on a mounted claim, or retry with no changes."
        )
