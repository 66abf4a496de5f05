"""Kubeflow's Model Registry. It has no aliases, so each is a property of the registered model."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import requests

from trainpool.compiler.registry_rules import Refusal

from .base import PREFIX, Registry, Request, Version, facts_in, failure, warn
from .rest import Api

_TITLE = "Kubeflow's registry"
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# In the run's own namespace, or else in Kubeflow's.
_SERVICES = ("model-registry-service", "model-registry-service.kubeflow")
_MOST_CLASHES = 20


@contextlib.contextmanager
def connected(request: Request) -> Iterator[Registry]:
    address = (request.address or _in_cluster()).partition("/api/model_registry")[0].rstrip("/")
    access = "Give the step's service account access, or set KF_PIPELINES_SA_TOKEN_PATH."
    with requests.Session() as session:
        token = Path(os.environ.get("KF_PIPELINES_SA_TOKEN_PATH") or _ACCOUNT / "token")
        with contextlib.suppress(OSError):
            session.headers["Authorization"] = f"Bearer {token.read_text().strip()}"
        for version in ("v1", "v1alpha3"):
            api = Api(_TITLE, f"{address}/api/model_registry/{version}", session, access)
            if api.call("GET", "registered_models", None, [404], pageSize=1):
                yield _Kubeflow(request, api)
                return
    raise failure(_TITLE, address, "no model registry answers there", "Check `address`.")


def _in_cluster() -> str:
    for host in _SERVICES:
        with contextlib.suppress(OSError):
            socket.getaddrinfo(host, 8080)
            return f"http://{host}:8080"
    raise Refusal(
        f"address: neither this namespace nor kubeflow has a {_SERVICES[0]}. Give the registry's "
        "URL."
    )


class _Kubeflow(Registry):
    scoring = f"Give that version the property {PREFIX}score"

    def __init__(self, request: Request, api: Api) -> None:
        super().__init__(request)
        self._api, self._alias = api, f"alias.{request.alias}"

    def read(self) -> tuple[str | None, list[Version]]:
        if not (model := self._model()):
            return None, []
        path = f"registered_models/{model['id']}/versions"
        listed = self._api.pages(path, "items", "nextPageToken")
        return _values(model).get(self._alias), list(map(self._version, listed))

    def add(self, facts: dict[str, str]) -> Version:
        request, api = self.request, self._api
        if not self._model():
            api.call("POST", "registered_models", {"name": request.name}, [409])
        values: dict[str, Any] = {**request.metrics, "serving_image": request.serving_image or None}
        values |= {PREFIX + name: value for name, value in facts.items()}
        values[f"{PREFIX}score"] = request.score
        body = {"registeredModelId": self._model()["id"], "customProperties": _properties(values)}
        # The server refuses a name twice, so two runs cannot get one number.
        for _ in range(_MOST_CLASHES):
            numbers = [int(each.name) for each in self.read()[1] if each.name.isdecimal()]
            name = str(max(numbers, default=0) + 1)
            if made := api.call("POST", "model_versions", {**body, "name": name}, [409]):
                return self._version(made)
        raise failure(_TITLE, api.url, "it refuses each new version as a duplicate", "Retry.")

    def finish(self, version: Version) -> None:
        if self._has_artifact(version.number):
            return
        request, uri = self.request, self.request.model.uri
        if "://" not in uri:
            uri = Path(uri).absolute().as_uri()
            warn(f"the registry holds only where the files are, and that is this machine: {uri}")
        artifact = {"artifactType": "model-artifact", "name": request.name, "state": "LIVE"}
        # KFP's own name for its S3 store, which no server of models knows.
        artifact["uri"] = "s3" + uri.removeprefix("minio") if uri.startswith("minio://") else uri
        if isinstance(framework := request.model.metadata.get("framework"), str):
            artifact["modelFormatName"] = {"transformers": "huggingface"}.get(framework, framework)
        if request.origin.get("platform") == "kubeflow":
            artifact.update(modelSourceKind="kfp", modelSourceClass="pipelinerun")
            artifact.update(modelSourceId=request.run, modelSourceName=request.origin["pipeline"])
            with contextlib.suppress(OSError):
                artifact["modelSourceGroup"] = (_ACCOUNT / "namespace").read_text().strip()
        self._api.call("POST", f"model_versions/{version.number}/artifacts", artifact)

    def set_alias(self, version: Version) -> None:
        self._set(f"registered_models/{self._model()['id']}", self._alias, version.name)

    def set_fact(self, version: Version, name: str, value: str) -> None:
        self._set(f"model_versions/{version.number}", PREFIX + name, value)

    def _set(self, path: str, name: str, value: str) -> None:
        """The server replaces all of the properties."""
        had = self._api.call("GET", path).get("customProperties") or {}
        self._api.call("PATCH", path, {"customProperties": {**had, **_properties({name: value})}})

    def _model(self) -> Any:
        return self._api.call("GET", "registered_model", None, [404], name=self.request.name)

    def _has_artifact(self, number: int) -> bool:
        return bool(self._api.call("GET", f"model_versions/{number}/artifacts").get("items"))

    def _version(self, found: Mapping[str, Any]) -> Version:
        facts, number = facts_in(_values(found)), int(found["id"])
        is_under_way = "since" in facts and "settled" not in facts
        return Version(number, found["name"], facts, not is_under_way or self._has_artifact(number))


def _properties(values: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {name: "string" if isinstance(v, str) else "double" for name, v in values.items()}
    return {
        name: {"metadataType": f"Metadata{kind.title()}Value", f"{kind}_value": values[name]}
        for name, kind in kinds.items()
        if values[name] is not None
    }


def _values(found: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: str(value)
        for name, each in (found.get("customProperties") or {}).items()
        for key, value in each.items()
        if key.endswith("_value")
    }
