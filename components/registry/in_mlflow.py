"""MLflow's Model Registry. Each version has a run of its own, with the files and the metrics."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from trainpool.compiler.registry_rules import Refusal, check_mlflow_address

from . import mlflow_format
from .base import PREFIX, Registry, Request, Version, facts_in, failure

_RETRIES = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"
# A metric's name must also be a plain path.
_NOT_IN_A_NAME = re.compile(r"[^\w./ -]|(?<![^/])[./]|/$")
# MLflow's own patience is many minutes.
_DEFAULTS = {
    _RETRIES: "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}
_REMEDY = (
    "Check the address, and that MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and "
    "MLFLOW_TRACKING_PASSWORD, are set for the step if the server wants them."
)


@contextlib.contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


@contextlib.contextmanager
def connected(request: Request) -> Iterator[Registry]:
    address = request.address or os.environ.get("MLFLOW_TRACKING_URI", "")
    if not address:
        raise Refusal("address: give the URL of an MLflow server, or set MLFLOW_TRACKING_URI.")
    check_mlflow_address(address, request.origin.get("platform"))
    # MLflow counts a database's path from here, and the step may be in a copy of the project.
    if request.model and request.files and "folder" in request.origin:
        os.chdir(request.origin["folder"])
    with with_variables({k: v for k, v in _DEFAULTS.items() if k not in os.environ}):
        try:
            yield _Mlflow(request, address)
        except Refusal:
            raise
        except Exception as error:  # Each of its stores raises its own kinds.
            raise failure("MLflow", address, error, _REMEDY) from None


@contextlib.contextmanager
def _unless(code: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise


class _Mlflow(Registry):
    scoring = f"Give that version the tag {PREFIX}score"

    def __init__(self, request: Request, address: str) -> None:
        from mlflow import MlflowClient

        super().__init__(request)
        self._name, self._address = request.name, address
        # An address that is given must not lose to MLFLOW_REGISTRY_URI.
        self._client: Any = MlflowClient(address, request.address or None)

    def read(self) -> tuple[str | None, list[Version]]:
        holder, found, token = None, list[Any](), None
        if alias := self.request.alias:
            with _unless("RESOURCE_DOES_NOT_EXIST"):
                holder = self._client.get_registered_model(self._name).aliases.get(alias)
        while True:
            page = self._client.search_model_versions(f'name = "{self._name}"', page_token=token)
            found += page
            if not (token := page.token):
                return holder and str(holder), sorted(map(_version, found), key=lambda v: v.number)

    def add(self, facts: dict[str, str]) -> Version:
        client, request = self._client, self.request
        tags = {PREFIX + name: value for name, value in facts.items()}
        with tempfile.TemporaryDirectory() as scratch:
            files, inside = mlflow_format.arranged(request, Path(scratch))
            run = self._run(tags)
            self._check_store(run.artifact_uri)
            self._log_metrics(run.run_id)
            for name, path in files:
                client.log_artifact(run.run_id, str(path), posixpath.dirname(f"model/{name}"))
        client.set_terminated(run.run_id)
        with _unless("RESOURCE_ALREADY_EXISTS"):
            client.create_registered_model(self._name)
        if request.serving_image:
            tags["serving_image"] = request.serving_image
        source = f"{run.artifact_uri}/model/{inside}".rstrip("/")
        with with_variables({_RETRIES: "0"}):
            return _version(client.create_model_version(self._name, source, run.run_id, tags))

    def set_alias(self, version: Version) -> None:
        self._client.set_registered_model_alias(self._name, self.request.alias, version.name)

    def set_fact(self, version: Version, name: str, value: str) -> None:
        self._client.set_model_version_tag(self._name, version.name, PREFIX + name, value)

    def _run(self, tags: dict[str, str]) -> Any:
        """That of an earlier try, if there was one."""
        client, request = self._client, self.request
        place, name = os.getenv("MLFLOW_EXPERIMENT_ID"), os.getenv("MLFLOW_EXPERIMENT_NAME")
        if name or not place:
            if not client.get_experiment_by_name(name := name or self._name):
                with _unless("RESOURCE_ALREADY_EXISTS"):
                    client.create_experiment(name)
            place = client.get_experiment_by_name(name).experiment_id
        if earlier := client.search_runs([place], f"tags.`{PREFIX}key` = '{request.key}'"):
            return earlier[0].info
        if commit := request.origin.get("commit"):
            tags = {**tags, "mlflow.source.git.commit": commit}
        return client.create_run(place, None, tags, request.run.rpartition("/")[2] or None).info

    def _check_store(self, uri: str) -> None:
        """A server that names a plain folder leaves the writing to its clients."""
        store, server = urlparse(uri), urlparse(self._address).hostname
        is_near = self.request.is_local and server in (None, "localhost", "127.0.0.1", "::1")
        # The folder of all experiments is there if the server's disk is mounted.
        if store.scheme in ("", "file") and not (is_near or Path(store.path).parents[2].is_dir()):
            raise Refusal(
                f"MLflow keeps this experiment's files in {uri}, which would be on the step's own "
                "disk. Start the server with --serve-artifacts or a bucket, and name a new "
                "experiment in MLFLOW_EXPERIMENT_NAME."
            )

    def _log_metrics(self, run_id: str) -> None:
        from mlflow.entities import Metric

        request, now = self.request, int(time.time() * 1000)
        named = {_NOT_IN_A_NAME.sub("_", k[:250]): v for k, v in request.metrics.items()}
        if request.score is not None:
            named.setdefault("score", request.score)
        self._client.log_batch(run_id, [Metric(k, v, now, 0) for k, v in named.items()])


def _version(found: Any) -> Version:
    return Version(int(found.version), str(found.version), facts_in(found.tags))
