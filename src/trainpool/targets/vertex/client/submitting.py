"""Check a pipeline against the run's settings, describe its run, and start that exactly once."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

from google.cloud import storage
from google.cloud.aiplatform_v1 import PipelineJob

from trainpool.errors import InputError, TrainpoolError, listing
from trainpool.ir.caching import set_caching
from trainpool.ir.pipeline import Json, Pipeline
from trainpool.targets.client import new_run_name
from trainpool.targets.service import Failure, ignoring, is_in_doubt, once, patiently
from trainpool.targets.versions import address_of
from trainpool.targets.vertex.client import refusals
from trainpool.targets.vertex.client.connection import (
    REQUEST_S,
    RUN,
    Connection,
    Kind,
    Location,
    Resource,
    as_message,
    explained,
)
from trainpool.targets.vertex.client.records import Record
from trainpool.targets.vertex.compiling import checks, tensorboard


def check(vertex: Connection, pipeline: Pipeline) -> None:
    root = root_of(vertex, pipeline)
    if pipeline.platform:
        owners = [f"{t.path} ({listing(t.kubernetes)})" for t in pipeline.tasks if t.kubernetes]
        raise InputError(
            f"{pipeline.origin}: Vertex cannot run the Kubernetes settings of "
            f"{listing(owners) or 'its pipeline_config'}. Remove them, or use `target: kubeflow`."
        )
    home, name = vertex.home, root.split("/")[2]
    tensorboard.check_region(pipeline, home.region)

    def exists() -> bool:
        with explained(home.explain):
            client = storage.Client(project=home.project, credentials=vertex.credentials)
            return bool(client.bucket(name).exists(timeout=REQUEST_S, retry=None))

    # The run's account needs the bucket; the person who submits may not be allowed to look.
    with ignoring(403):
        if not patiently(exists):
            raise vertex.refuse(
                "pipeline_root",
                f"the bucket {name} does not exist, and trainpool creates none. Run: gcloud "
                f"storage buckets create gs://{name} --project {home.project} "
                f"--location {home.region}",
            )


def root_of(vertex: Connection, pipeline: Pipeline, otherwise: str = "") -> str:
    root = vertex.settings.pipeline_root or pipeline.spec.get("defaultPipelineRoot") or otherwise
    if not root:
        raise vertex.refuse("pipeline_root", "it is not set. Give a gs://BUCKET/FOLDER.")
    checks.check_forms({"pipeline_root": root}, vertex.refuse)
    return str(root)


def job_for(
    vertex: Connection, pipeline: Pipeline, parameters: Mapping[str, Any], caching: bool | None
) -> Json:
    """As Google's SDK would describe it, whose `submit` would create a bucket and edit its policy.

    `caching` overrides every task's own choice, at every depth.
    """
    own = Pipeline(copy.deepcopy(pipeline.spec))
    set_caching(own, caching)
    return completed(vertex, with_inputs({}, pipeline, parameters), own)


def with_inputs(job: Json, pipeline: Pipeline, parameters: Mapping[str, Any]) -> Json:
    """As in the SDK, a version's spec goes with its address, and is what runs."""
    values = {name: value for name, value in parameters.items() if value is not None}
    named = {"displayName": pipeline.name[:128], "templateUri": address_of(pipeline)}
    return (
        job | named | {"runtimeConfig": {**job.get("runtimeConfig", {}), "parameterValues": values}}
    )


def completed(vertex: Connection, job: Json, pipeline: Pipeline) -> Json:
    """With the spec, and the config's account, network, key and root where it has them."""
    settings, root = vertex.settings, root_of(vertex, pipeline, Record(job).pipeline_root)
    key = settings.encryption_spec_key_name
    configured = {
        "serviceAccount": settings.service_account,
        "network": settings.network,
        "encryptionSpec": key and {"kmsKeyName": key},
    }
    return {
        **job,
        **{name: value for name, value in configured.items() if value},
        "pipelineSpec": pipeline.spec,
        "runtimeConfig": {**job.get("runtimeConfig", {}), "gcsOutputDirectory": root},
        "labels": {**job.get("labels", {}), **settings.labels},
    }


def start(at: Location, job: Json) -> Resource:
    """Every attempt has the same id, so Vertex itself refuses a second run."""
    run = Resource(at, RUN, new_run_name(Record(job).pipeline))
    request = {"pipeline_job": as_message(PipelineJob, job), "pipeline_job_id": run.id}
    doubt = f"the run may have started. Check with: trainpool status {run.id}"
    with contextlib.ExitStack() as stack:
        if experiment := at.vertex.settings.experiment:
            from trainpool.targets.vertex.client import experiments  # Late, since it takes seconds.

            stack.enter_context(experiments.filing(run, experiment))
        # A 429 to a creation is about machines, and does not pass.
        once(lambda: create(at, RUN, job, request), run.exists, is_in_doubt, doubt)
    return run


def create(at: Location, kind: Kind, job: Json, request: Json) -> Any:
    """One attempt at a run or a schedule of `job`. A refusal names the account that is at fault."""
    try:
        return at.create(kind, **request)
    except Failure as failure:
        said, root = failure.said, Record(job).pipeline_root
        remedy = refusals.at_creation(said, at.project, job.get("serviceAccount"), root)
        if remedy and not is_in_doubt(failure):
            raise TrainpoolError(
                f"Vertex refused ({failure.status}): {said}. {remedy}"
            ) from failure
        raise
