"""Find and add the versions of pipelines, as tagged templates in Artifact Registry.

The requests are those of kfp's RegistryClient, which has no timeouts and reads one page of a list.
"""

import hashlib
import re
from typing import Any
from urllib.parse import quote, unquote

from trainpool.errors import UnknownAnswer
from trainpool.ir import files
from trainpool.ir.pipeline import Json, Pipeline
from trainpool.targets import versions
from trainpool.targets.service import ignoring, is_transient, once, patiently
from trainpool.targets.versions import Version
from trainpool.targets.vertex.client import submitting
from trainpool.targets.vertex.client.connection import LOG_IN, Connection, explained, id_of, pages

_REPOSITORY = re.compile(
    r"(?:https://)?(([a-z0-9-]+)-kfp\.pkg\.dev)/(([a-z0-9.-]+(?:/[a-z0-9-]+)??)/([\w-]+))/?",
    re.ASCII,
)
_FORM = "https://REGION-kfp.pkg.dev/PROJECT/NAME"


class VertexVersions:
    def __init__(self, vertex: Connection) -> None:
        self._vertex, given = vertex, vertex.settings.templates
        if not (found := _REPOSITORY.fullmatch(given or "")):
            problem = f"{given} is not" if given else "it is not set. Give"
            raise vertex.refuse("templates", f"{problem} a KFP repository's address, as {_FORM}.")
        host, self._region, path, project, self._id = found.groups()
        # A project in a domain has a slash in an address, for the colon in its id.
        self._project = project.replace("/", ":")
        self._name = f"projects/{self._project}/locations/{self._region}/repositories/{self._id}"
        self.place, private = f"https://{host}/{path}", vertex.gateway
        self._files = f"{private}/{path}" if private else self.place
        self._api = f"{private or 'https://artifactregistry.googleapis.com'}/v1/{self._name}"

    def complete(self, pipeline: Pipeline) -> None:
        root = submitting.root_of(self._vertex, pipeline)
        versions.write_in(pipeline, root, self._vertex.settings.enable_caching)

    def find(self, name: str, version: str) -> Version | None:
        package = quote(name, safe="")
        if not (tag := self._get(f"/packages/{package}/tags/{quote(version)}")):
            self._check_repository()
            return None
        # By its digest: a tag can be moved, and Vertex would need a role to look it up.
        path = f"{package}/{tag['version'].rpartition('/')[2]}"
        content = patiently(lambda: self._send("GET", f"{self._files}/{path}")).content
        found = files.parse(content.decode(errors="replace"), f"{name}@{version}")
        uri = f"{self.place}/{path}"
        facts = uri, uri, versions.digest_of(found)
        return Version(found.spec, found.platform, found.header, found.origin, None, {}, *facts)

    def add(self, pipeline: Pipeline, version: str) -> bool:
        """An upload would move a tag that it names, while the creation of one fails."""
        content, package = files.dump(pipeline).encode(), f"/packages/{pipeline.name}"
        said = f"{pipeline.name}/sha256:{hashlib.sha256(content).hexdigest()}"
        with ignoring(409):
            form = {"content": ("pipeline.yaml", content)}
            said = patiently(lambda: self._send("POST", self._files, files=form)).text.strip()
        if not re.fullmatch(rf"{re.escape(pipeline.name)}/sha256:[0-9a-f]+", said):
            raise UnknownAnswer(f"{self.place} answers an upload with {said[:80]!r}")
        body = {"version": f"{self._name}{package}/versions/{said.partition('/')[2]}"}

        def tag() -> Any:
            url = f"{self._api}{package}/tags"
            return self._send("POST", url, params={"tagId": version}, json=body)

        with ignoring(409):
            once(tag, lambda: self._get(f"{package}/tags/{version}"), is_transient)
            return True
        return False

    def pipelines(self) -> list[str]:
        return self._listed("/packages")

    def of(self, name: str) -> list[str]:
        return self._listed(f"/packages/{quote(name, safe='')}/tags")[::-1]

    def _listed(self, path: str) -> list[str]:
        listed = pages(lambda token: self._get(path, pageSize=1000, pageToken=token or None))
        key = path.rpartition("/")[2]
        return [unquote(id_of(row)) for page in listed for row in page.get(key, [])]

    def _check_repository(self) -> None:
        if not (found := self._get("")):
            raise self._vertex.refuse(
                "templates",
                f"the repository {self._id} does not exist, and trainpool creates none. Run: "
                f"gcloud artifacts repositories create {self._id} --repository-format kfp "
                f"--project {self._project} --location {self._region}",
            )
        if (kind := found.get("format")) != "KFP":
            raise self._vertex.refuse(
                "templates", f"{self._id} has the format {kind}. Name a repository of format KFP."
            )

    def _get(self, path: str, **query: Any) -> Json:
        """Of the repository, or of something in it. Empty where there is no such thing."""
        with ignoring(404), explained(self._explain):
            return dict(patiently(lambda: self._send("GET", self._api + path, params=query)).json())
        return {}

    def _send(self, method: str, url: str, **more: Any) -> Any:
        with explained(self._explain):
            return self._vertex.request(method, url, **more)

    def _explain(self, status: int, said: str) -> str:
        if status in (0, 429) or status >= 500:
            remedy = "Check the network, and give the same command again."
            return f"cannot reach {self.place}: {said}. {remedy}"
        refusal = f"{self.place} refused ({status}): {said}."
        return {
            401: LOG_IN,
            403: f"{refusal} You need roles/artifactregistry.writer on it to publish, and "
            f"otherwise roles/artifactregistry.reader. {self._project} needs the API "
            "artifactregistry.googleapis.com.",
        }.get(status, refusal)
