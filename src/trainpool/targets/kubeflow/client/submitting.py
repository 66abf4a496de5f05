"""Start exactly one run of a pipeline."""

from collections.abc import Mapping
from typing import Any

from trainpool.ir.pipeline import Json, Pipeline
from trainpool.targets.client import new_run_name
from trainpool.targets.kubeflow.client.connection import Connection, where
from trainpool.targets.service import once
from trainpool.targets.versions import Version


def experiment_id(kfp: Connection) -> str:
    name, namespace = kfp.settings.experiment or "Default", kfp.settings.namespace
    return str(kfp.ask(lambda c: c.create_experiment(name, namespace=namespace)).experiment_id)


def request_for(
    kfp: Connection, pipeline: Pipeline, parameters: Mapping[str, Any], like: Any = None
) -> Json:
    """What a run and a schedule share. kfp.Client takes only a file, which it reads slowly.

    Where the config names no experiment, root or account, those of the run `like` apply.
    """
    settings = kfp.settings
    config: Json = {"parameters": dict(parameters)}
    inherited = like and not settings.experiment and like.experiment_id
    request: Json = {"experiment_id": inherited or experiment_id(kfp), "runtime_config": config}
    earlier_root = like and like.runtime_config and like.runtime_config.pipeline_root
    if root := settings.pipeline_root or earlier_root:
        config["pipeline_root"] = root
    if account := settings.service_account or (like and like.service_account):
        request["service_account"] = account
    if isinstance(pipeline, Version):
        owner, own = pipeline.address.split("/")
        request["pipeline_version_reference"] = {"pipeline_id": owner, "pipeline_version_id": own}
    else:
        both = {"pipeline_spec": pipeline.spec, "platform_spec": pipeline.platform}
        request["pipeline_spec"] = both if pipeline.platform else pipeline.spec
    return request


def start(
    kfp: Connection, pipeline: Pipeline, parameters: Mapping[str, Any], like: Any = None
) -> str:
    name = new_run_name(pipeline)
    request = {**request_for(kfp, pipeline, parameters, like), "display_name": name}

    def create() -> Any:
        return kfp.send(lambda client: client._run_api.run_service_create_run(request))

    def look() -> Any:
        wanted = {"experiment_id": request["experiment_id"], "filter": where(display_name=name)}
        return next((run for run in kfp.listed("runs", **wanted) if run.display_name == name), None)

    doubt = f"the run may have started. Before you try again, look for {name} in the UI."
    # KFP cannot refuse a duplicate, so only a request that was turned away is sent again.
    return str(once(create, look, lambda failure: failure.status == 429, doubt).run_id)
