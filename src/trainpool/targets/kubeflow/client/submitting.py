"""Start exactly one run of a pipeline."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainpool.ir import files
from trainpool.ir.pipeline import Pipeline
from trainpool.targets.client import new_run_name
from trainpool.targets.kubeflow.client.connection import Connection, where
from trainpool.targets.service import once
from trainpool.targets.versions import Version


@contextlib.contextmanager
def as_file(pipeline: Pipeline) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pipeline.yaml")
        path.write_text(files.dump(pipeline), encoding="utf-8")
        yield str(path)


@contextlib.contextmanager
def as_source(pipeline: Pipeline) -> Iterator[dict[str, str]]:
    """The arguments with which the client makes a run or a schedule of it."""
    if isinstance(pipeline, Version):
        yield dict(zip(("pipeline_id", "version_id"), pipeline.address.split("/"), strict=True))
    else:
        with as_file(pipeline) as path:
            yield {"pipeline_package_path": path}


def experiment_id(kfp: Connection) -> str:
    name, namespace = kfp.settings.experiment or "Default", kfp.settings.namespace
    return str(kfp.ask(lambda c: c.create_experiment(name, namespace=namespace)).experiment_id)


def start(
    kfp: Connection, pipeline: Pipeline, parameters: Mapping[str, Any], like: Any = None
) -> str:
    """Where the config names no experiment, root or account, those of the run `like` apply."""
    settings, name = kfp.settings, new_run_name(pipeline)
    inherited = like and not settings.experiment and like.experiment_id
    experiment = inherited or experiment_id(kfp)
    root = like and like.runtime_config and like.runtime_config.pipeline_root

    def create(client: Any) -> Any:
        with as_source(pipeline) as source:
            return client.run_pipeline(
                experiment,
                name,
                params=dict(parameters),
                pipeline_root=settings.pipeline_root or root,
                service_account=settings.service_account or (like and like.service_account),
                **source,
            )

    def look() -> Any:
        found = kfp.listed("runs", experiment_id=experiment, filter=where(display_name=name))
        return next((each for each in found if each.display_name == name), None)

    doubt = f"the run may have started. Before you try again, look for {name} in the UI."
    # KFP cannot refuse a duplicate, so only a request that was turned away is sent again.
    run = once(lambda: kfp.send(create), look, lambda failure: failure.status == 429, doubt)
    return str(run.run_id)
