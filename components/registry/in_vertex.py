"""Vertex AI's Model Registry. A label cannot hold a number, so a version's description is JSON."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

import google.auth
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import AuthorizedSession

from trainpool.compiler.registry_rules import VERTEX_ADDRESS, Refusal

from .base import Registry, Request, Version, failure
from .rest import Api

_TITLE = "Vertex AI's registry"
_ALREADY_EXISTS, _LONGEST_UPLOAD_S = 6, 7200


@contextlib.contextmanager
def connected(request: Request) -> Iterator[Registry]:
    given = VERTEX_ADDRESS.fullmatch(request.address)
    of_run = VERTEX_ADDRESS.fullmatch(request.run.partition("/pipelineJobs/")[0])
    assert given
    if not (parent := given["parent"] or (of_run and of_run["parent"])):
        raise Refusal("address: give Vertex AI's as projects/PROJECT/locations/REGION.")
    if request.is_local and not request.origin.get("store"):
        raise Refusal(
            "Vertex AI reads a model from Cloud Storage, so a local run uploads it first. Set "
            "`store` or vertex.pipeline_root to a gs://BUCKET/FOLDER."
        )
    url = given["endpoint"] or f"https://{parent.rpartition('/')[2]}-aiplatform.googleapis.com"
    access = "Give the account roles/aiplatform.user in that project."
    try:
        login = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])[0]
        with AuthorizedSession(login) as session:
            yield _Vertex(request, Api(_TITLE, f"{url}/v1", session, access), parent, login)
    except GoogleAuthError as error:
        remedy = "On your own machine, run: gcloud auth application-default login"
        raise failure(_TITLE, url, error, remedy) from None


class _Vertex(Registry):
    scoring = 'Give that version a description such as {"score": 0.9}'

    def __init__(self, request: Request, api: Api, parent: str, login: Any) -> None:
        super().__init__(request)
        self._api, self._parent, self._login = api, parent, login
        self._model = f"{parent}/models/{request.name}"
        # Below, a wrong address would pass for a model that is not there yet.
        api.call("GET", f"{parent}/models", pageSize=1)
        # An upload outlives a step that dies, and its version is listed only once it has ended.
        if request.model:
            path = f"{self._model}/operations"
            for operation in list(api.pages(path, "operations", "pageToken", [400, 403, 404, 501])):
                if "UploadModel" in operation.get("metadata", {}).get("@type", ""):
                    self._ended(operation)

    def read(self) -> tuple[str | None, list[Version]]:
        listed = list(self._api.pages(f"{self._model}:listVersions", "models", "pageToken", [404]))
        holders = (each for each in listed if self.request.alias in each.get("versionAliases", []))
        return next((each["versionId"] for each in holders), None), list(map(_version, listed))

    def add(self, facts: dict[str, str]) -> Version:
        request = self.request
        labels = {f"trainpool-{name}": facts[name] for name in ("commit", "dirty") if name in facts}
        model = {
            "displayName": request.name,
            "artifactUri": self._folder(),
            "containerSpec": {"imageUri": request.serving_image},
            "versionDescription": json.dumps({**facts, "metrics": request.metrics}),
            # The run's own label ties the version to it in the bill.
            "labels": {**json.loads(os.getenv("VERTEX_AI_PIPELINES_RUN_LABELS", "{}")), **labels},
        }
        run = request.run.split("/")
        if run[4:5] == ["pipelineJobs"] and not request.address.partition("projects/")[2]:
            model["pipelineJob"] = request.run
        # Another run may create the model first.
        first = [] if self.read()[1] else [({"modelId": request.name}, [409])]
        for where, unless in [*first, ({"parentModel": self._model}, [])]:
            path, body = f"{self._parent}/models:upload", {**where, "model": model}
            if operation := self._api.call("POST", path, body, unless):
                ended = self._ended(operation)
                if "response" in ended:
                    name = ended["response"]["modelVersionId"]
                    return Version(int(name), name, facts)
                if not (unless and ended["error"].get("code") == _ALREADY_EXISTS):
                    break
        remedy = "Check `serving_image`, and that Vertex AI's service agent may read the files."
        raise failure(_TITLE, self._model, ended["error"].get("message"), remedy)

    def set_alias(self, version: Version) -> None:
        path = f"{self._model}@{version.name}:mergeVersionAliases"
        self._api.call("POST", path, {"versionAliases": [self.request.alias]})

    def set_fact(self, version: Version, name: str, value: str) -> None:
        path = f"{self._model}@{version.name}"
        found = self._api.call("GET", path)
        text = json.dumps({**_described(found), name: value})
        body = {"displayName": found["displayName"], "versionDescription": text}
        self._api.call("PATCH", path, body, updateMask="versionDescription")

    def _ended(self, operation: Any) -> Any:
        started = time.monotonic()
        while not operation.get("done"):
            if (waited := time.monotonic() - started) > _LONGEST_UPLOAD_S:
                raise failure(_TITLE, operation["name"], "the upload has not ended", "Retry later.")
            time.sleep(min(waited / 2, 10))
            operation = self._api.call("GET", operation["name"])
        return operation

    def _folder(self) -> str:
        request, uri = self.request, str(self.request.model.uri)
        if request.is_local and "://" not in uri:
            return self._upload(f"{request.origin['store']}/models/{request.name}/{request.key}")
        if not uri.startswith("gs://") or os.path.isfile(request.model.path):
            raise Refusal(
                f"model: Vertex AI takes a folder in Cloud Storage, and {uri} is none. Save the "
                "model in a folder at its output's path, under a gs:// pipeline root."
            )
        return uri

    def _upload(self, uri: str) -> str:
        from google.api_core.exceptions import GoogleAPIError
        from google.cloud import storage

        client = storage.Client(self._parent.split("/")[1], self._login)
        bucket, _, folder = uri.removeprefix("gs://").partition("/")
        try:
            for name, path in self.request.files.items():
                client.bucket(bucket).blob(f"{folder}/{name}").upload_from_filename(str(path))
        except (GoogleAPIError, OSError) as error:
            raise failure("Cloud Storage", uri, error, "Check that you may write there.") from None
        return uri


def _described(version: Mapping[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(version.get("versionDescription", "")), dict):
            return found
    return {}


def _version(found: Mapping[str, Any]) -> Version:
    facts = {name: str(value) for name, value in _described(found).items()}
    return Version(int(found["versionId"]), found["versionId"], facts)
