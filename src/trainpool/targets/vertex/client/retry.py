"""Describe the run that takes over from one that did not succeed. Vertex has no call for that."""

from collections.abc import Mapping
from typing import Any

from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.targets import retrying
from trainpool.targets.vertex.client import submitting
from trainpool.targets.vertex.client.connection import Connection, id_of
from trainpool.targets.vertex.client.records import Record
from trainpool.targets.vertex.compiling.checks import BILLING_LABEL

# What a request may set.
_OF_THE_REQUEST = (
    *("displayName", "runtimeConfig", "serviceAccount", "network", "encryptionSpec"),
    *("reservedIpRanges", "pscInterfaceConfig", "labels", "templateUri"),
)


def successor(
    vertex: Connection, old: Record, edited: Pipeline | None, parameters: Mapping[str, Any] | None
) -> Json:
    """What is None stays as it is in the run. It warns of what the new run will do again."""
    run_id, wanted = id_of(old.job), edited or old.pipeline
    retrying.check_state(run_id, old.state)
    job = {key: old.job[key] for key in _OF_THE_REQUEST if key in old.job}
    if parameters is not None:
        job = submitting.with_inputs(job, wanted, parameters)
    after = retrying.with_caching_as(run_id, old.pipeline, wanted, vertex.settings.enable_caching)
    new = Record(submitting.completed(vertex, job, after))
    new.job["labels"].pop(BILLING_LABEL, None)

    ran = [(node, node.task) for node in old.steps if node.task]
    succeeded = [task for node, task in ran if node.state == "succeeded"]
    unfinished = [task for node, task in ran if node.state != "succeeded" and node.attempts]
    retrying.warn(
        retrying.changed_settings("vertex", _settings(old), _settings(new)),
        retrying.not_reused(succeeded, after, (old.given, new.given), _code_of),
        retrying.not_resumed(unfinished, after),
    )
    return new.job


def _settings(run: Record) -> dict[str, str | None]:
    return {
        "service_account": run.job.get("serviceAccount"),
        "network": run.job.get("network"),
        "encryption_spec_key_name": run.job.get("encryptionSpec", {}).get("kmsKeyName"),
        "pipeline_root": run.pipeline_root,
    }


def _code_of(task: Task) -> Any:
    """Beside the pipeline's name and the task's inputs, this is Vertex's cache key."""
    return task.container, task.importer
