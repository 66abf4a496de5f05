"""Find and add the versions of pipelines, in the profile's namespace."""

import json
import logging
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainpool.errors import InputError
from trainpool.ir import files
from trainpool.ir.caching import is_caching
from trainpool.ir.pipeline import Pipeline
from trainpool.results import size_text
from trainpool.targets import versions
from trainpool.targets.kubeflow.client.connection import Connection, is_outage, where
from trainpool.targets.provenance import without_commit
from trainpool.targets.service import Failure, ignoring, is_in_doubt, patiently
from trainpool.targets.versions import MOST_LISTED, Version

_MOST_BYTES = 32 << 20
# KFP gives a file back in a form of its own, so the description holds the digest of ours.
_DIGEST = re.compile(r"\bsha256:([0-9a-f]{64})\b")
_NEWEST = {"page_size": MOST_LISTED, "sort_by": "created_at desc"}


class KubeflowVersions:
    def __init__(self, kfp: Connection) -> None:
        self._kfp = kfp
        self._is_multi_user = kfp.ask(lambda client: client.get_kfp_healthz()).multi_user
        self._namespace = kfp.namespace if self._is_multi_user else None
        self.place = f"the namespace {self._namespace}" if self._namespace else kfp.name

    def complete(self, pipeline: Pipeline) -> None:
        if self._is_multi_user and not self._namespace:
            raise InputError(
                "kubeflow.namespace is not set, so KFP would share the pipeline and its code with "
                "all of its users. Set that key to your profile's namespace."
            )
        # No run or schedule of a version can turn the cache off, and with it they might not train.
        settings = self._kfp.settings
        versions.write_in(pipeline, settings.pipeline_root, bool(settings.enable_caching))
        if (size := len(files.dump(pipeline).encode())) > _MOST_BYTES:
            raise InputError(
                f"{pipeline.origin}: the compiled file has {size_text(size)}, and KFP takes "
                f"{size_text(_MOST_BYTES)}. Pass large values as artifacts, and set `store`."
            )

    def find(self, name: str, version: str) -> Version | None:
        owner = self._pipeline_id(name)
        row = owner and self._row(owner, version)
        if not row:
            return None
        # A list may leave the contents out.
        own = row.pipeline_version_id
        both = self._kfp.ask(lambda c: c.get_pipeline_version(owner, own)).pipeline_spec or {}
        origin, digest = f"{name}@{version}", _DIGEST.search(row.description or "")
        return Version(
            files.parse(json.dumps(both.get("pipeline_spec", both)), origin).spec,
            both.get("platform_spec"),
            origin=origin,
            address=f"{owner}/{own}",
            url=f"{self._kfp.host or '/pipeline'}/#/pipelines/details/{owner}/version/{own}",
            digest=digest[1] if digest else "",
        )

    def add(self, pipeline: Pipeline, version: str) -> bool:
        name = pipeline.name
        if not self._pipeline_id(name):
            # Not by an upload, which would make a first version that has the pipeline's name.
            fields = {"name": name, "display_name": name, "namespace": self._namespace}
            fields["description"] = without_commit(pipeline)["pipelineInfo"].get("description")
            self._create(
                lambda client: client._pipelines_api.pipeline_service_create_pipeline(
                    {key: value for key, value in fields.items() if value}
                ),
                lambda: self._pipeline_id(name),
            )
        owner, description = self._pipeline_id(name), f"sha256:{versions.digest_of(pipeline)}"
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "pipeline.yaml")
            files.write(files.dump(pipeline), path)
            return self._create(
                lambda client: client.upload_pipeline_version(
                    str(path), version, pipeline_id=owner, description=description
                ),
                lambda: self._row(str(owner), version),
            )

    def pipelines(self) -> list[str]:
        page = self._kfp.ask(lambda c: c.list_pipelines(namespace=self._namespace, **_NEWEST))
        return [row.name or row.display_name for row in page.pipelines or []]

    def of(self, name: str) -> list[str]:
        owner = self._pipeline_id(name)
        return [row.name or row.display_name for row in self._rows(owner)] if owner else []

    def _create(self, send: Callable[[Any], object], is_there: Callable[[], object]) -> bool:
        """KFP refuses a name that is taken, so to send the request again is safe."""

        def attempt() -> bool:
            try:
                self._kfp.send(send)
            except Failure as failure:
                is_taken = failure.status == 409
                if not ((is_taken or is_in_doubt(failure)) and is_there()):
                    raise
                return not is_taken
            return True

        # A name is taken a moment before the lists show it.
        return patiently(attempt, lambda failure: is_outage(failure) or failure.status == 409)

    def _pipeline_id(self, name: str) -> str | None:
        def get(client: Any) -> Any:
            api = client._pipelines_api
            return api.pipeline_service_get_pipeline_by_name(name, namespace=self._namespace)

        with ignoring(404):
            return str(self._kfp.ask(get).pipeline_id)
        return None

    def _row(self, owner: str, version: str) -> Any:
        return next(iter(self._rows(owner, version)), None)

    def _rows(self, owner: str, version: str | None = None) -> list[Any]:
        wanted = where(name=version)
        page = self._kfp.ask(lambda c: c.list_pipeline_versions(owner, filter=wanted, **_NEWEST))
        return page.pipeline_versions or []


def uses_cache(pipeline: Pipeline) -> bool:
    return any(task.container and is_caching(task) for task in pipeline.tasks)


def check_caching(version: Version, wanted: bool | None) -> None:
    """KFP takes the cache's setting from the version alone."""
    if wanted is False and uses_cache(version):
        raise InputError(
            f"kubeflow.enable_caching is false, but {version.origin} has the cache on, and KFP "
            "cannot change that for a run. Publish another version with this config."
        )
    if wanted and not uses_cache(version):
        logging.getLogger("trainpool").warning(
            "%s has the cache off, whatever kubeflow.enable_caching says now", version.origin
        )
