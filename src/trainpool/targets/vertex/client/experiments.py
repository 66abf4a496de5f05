"""File a run under a Vertex experiment. Nothing else needs Google's high-level SDK."""

import contextlib
import logging
from collections.abc import Iterator

from google.cloud import aiplatform

from trainpool.errors import TrainpoolError
from trainpool.targets.service import ignoring, patiently
from trainpool.targets.vertex.client.connection import STORE, Location, Resource, explained
from trainpool.targets.waiting import comes_about

_NEW_STORE_S = 300.0


@contextlib.contextmanager
def filing(run: Resource, experiment: str) -> Iterator[None]:
    """Around the start of the run."""
    _ensure_metadata_store(run.location)
    with _sdk(run.location):
        aiplatform.Experiment.get_or_create(experiment)
    yield
    try:
        with _sdk(run.location):
            aiplatform.PipelineJob.get(str(run))._associate_to_experiment(experiment)
    except (TrainpoolError, RuntimeError, ValueError) as error:
        # The run is going, and its id must reach the user.
        log = logging.getLogger("trainpool")
        log.warning("%s was not filed under %s: %s", run.id, experiment, error)


def _ensure_metadata_store(at: Location) -> None:
    """Google's SDK would wait for its operation, which the REST client asks for under /ui."""
    store, key = Resource(at, STORE, "default"), at.vertex.settings.encryption_spec_key_name
    if store.exists():
        return
    fields = {"encryption_spec": {"kms_key_name": key}} if key else {}
    with ignoring(409):
        patiently(lambda: at.create(STORE, metadata_store=fields, metadata_store_id=store.id))
    if not comes_about(store.exists, _NEW_STORE_S, 2.0):
        raise at.vertex.refuse(
            "experiment",
            f"the project's first metadata store is not ready after {_NEW_STORE_S:g} s, so no "
            "run was started. Submit again in a few minutes.",
        )


@contextlib.contextmanager
def _sdk(at: Location) -> Iterator[None]:
    """The settings of Google's SDK are global, so the caller's are put back after."""
    defaults = aiplatform.initializer.global_config
    saved, silenced = dict(vars(defaults)), logging.root.manager.disable
    logging.disable(max(silenced, logging.INFO))
    try:
        with explained(at.explain):
            type(defaults).__init__(defaults)
            aiplatform.init(
                project=at.project,
                location=at.region,
                credentials=at.vertex.credentials,
                api_endpoint=at.vertex.settings.api_endpoint,
                api_transport="rest",
            )
            yield
    finally:
        vars(defaults).update(saved)
        logging.disable(silenced)
