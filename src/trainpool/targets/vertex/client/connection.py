"""Reach Google's APIs: the credentials, Vertex's clients, and what their errors mean to a user.

Requests and answers are JSON as in the REST reference. Google's clients check and carry them.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any
from urllib.parse import urlsplit

import google.auth
from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import AuthorizedSession
from google.cloud import aiplatform_v1 as v1
from google.protobuf.json_format import MessageToDict, ParseDict

from trainpool.config.schema import VertexRuns
from trainpool.errors import InputError
from trainpool.ir.pipeline import Json
from trainpool.targets.service import Failure, ignoring, patiently
from trainpool.targets.vertex.client import refusals

REQUEST_S = 60.0
LOG_IN = (
    "no valid Google credentials were found. Run: gcloud auth application-default login, or set "
    "GOOGLE_APPLICATION_CREDENTIALS."
)


@dataclass(frozen=True)
class Kind:
    noun: str
    collection: str
    # Google's client, and what the names of its methods call this kind.
    client: type
    in_methods: str
    list_command: str = ""


RUN = Kind("run", "pipelineJobs", v1.PipelineServiceClient, "pipeline_job", "trainpool runs")
SCHEDULE = Kind(
    "schedule", "schedules", v1.ScheduleServiceClient, "schedule", "trainpool schedule list"
)
JOB = Kind("job", "customJobs", v1.JobServiceClient, "custom_job", "gcloud ai custom-jobs list")
STORE = Kind("store", "metadataStores", v1.MetadataServiceClient, "metadata_store")
_IDS = {RUN: r"[a-z][-a-z0-9]{0,127}", SCHEDULE: r"[\w-]{1,128}"}


class Connection:
    def __init__(self, settings: VertexRuns, place: Callable[[str], str]) -> None:
        self.settings, self._place = settings, place
        self.client = cache(self._new_client)

    @cached_property
    def credentials(self) -> Any:
        return google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])[0]

    @property
    def home(self) -> Location:
        for key in ("project", "region"):
            if not getattr(self.settings, key):
                raise self.refuse(key, f"it is not set. Add it, or pass --set vertex.{key}=VALUE.")
        return Location(self, str(self.settings.project), str(self.settings.region))

    @property
    def gateway(self) -> str | None:
        """One of Google's names serves one API. Any other address is a gateway to them all."""
        url = as_url(self.settings.api_endpoint or "aiplatform.googleapis.com")
        return None if (urlsplit(url).hostname or "").endswith(".googleapis.com") else url

    def locate(self, kind: Kind, given: str) -> Resource:
        """`given` is an id, or a full name."""
        full = rf"projects/([\w.:-]+)/locations/([a-z0-9-]+)/{kind.collection}/([\w-]+)"
        if found := re.fullmatch(full, given, re.ASCII):
            return Resource(Location(self, found[1], found[2]), kind, found[3])
        if not re.fullmatch(_IDS[kind], given, re.ASCII):
            raise InputError(
                f"{given} is not a Vertex {kind.noun}'s id. To see the ids: {kind.list_command}"
            )
        return Resource(self.home, kind, given)

    def refuse(self, key: str, problem: str) -> InputError:
        section, dot, rest = key.partition(".")
        return InputError(f"{self._place(section)}{dot}{rest}: {problem}")

    def request(self, method: str, url: str, **more: Any) -> Any:
        """To an API for which Google's SDK has no client."""
        response = self._session.request(method, url, timeout=REQUEST_S, **more)
        if not response.ok:
            raise exceptions.from_http_response(response)
        return response

    @cached_property
    def _session(self) -> Any:
        return AuthorizedSession(self.credentials)

    def _new_client(self, kind: Kind, region: str) -> Any:
        endpoint = self.settings.api_endpoint or f"{region}-aiplatform.googleapis.com"
        options = {"api_endpoint": endpoint}
        return kind.client(transport="rest", client_options=options, credentials=self.credentials)


@dataclass(frozen=True)
class Location:
    vertex: Connection
    project: str
    region: str

    def __str__(self) -> str:
        return f"projects/{self.project}/locations/{self.region}"

    def send(self, kind: Kind, method: str, **request: Any) -> Any:
        """One attempt."""
        with explained(self.explain):
            call = getattr(self.vertex.client(kind, self.region), method)
            return call(request, timeout=REQUEST_S)

    def create(self, kind: Kind, **request: Any) -> Any:
        return self.send(kind, f"create_{kind.in_methods}", parent=str(self), **request)

    def listed(self, kind: Kind, **query: Any) -> Iterator[Json]:
        """The pager of older clients would retry only its first page."""

        def fetch(token: str) -> Json:
            request = {**query, "parent": str(self), "page_token": token}
            pager = patiently(lambda: self.send(kind, f"list_{kind.in_methods}s", **request))
            return as_json(next(pager.pages))

        return (row for page in pages(fetch) for row in page.get(kind.collection, []))

    def explain(self, status: int, said: str) -> str:
        if not status or status >= 500:
            return f"cannot reach Vertex AI: {said}. Check the network, and try again."
        project, region = self.project, self.region
        return {
            401: LOG_IN,
            403: f"Vertex refused (403): {said}. {refusals.for_submitter(said, project)}",
            404: f"not found in {project}, {region}: {said}. Check the project and region.",
            409: f"Vertex refused (409): {said}. This request changed nothing; try it again.",
            429: f"a quota in {region} is used up: {said}. Wait, raise it, or use another region.",
        }.get(status, f"Vertex refused: {said}.")


@dataclass(frozen=True)
class Resource:
    location: Location
    kind: Kind
    id: str

    def __str__(self) -> str:
        return f"{self.location}/{self.kind.collection}/{self.id}"

    def send(self, verb: str, **request: Any) -> Any:
        """One attempt. It raises an InputError only where there is no such thing."""
        at, kind = self.location, self.kind
        with ignoring(404):
            return at.send(kind, f"{verb}_{kind.in_methods}", name=str(self), **request)
        raise InputError(
            f"there is no {kind.noun} {self.id} in {at.project}, {at.region}. Check the project "
            f"and region. To see the ids: {kind.list_command}"
        )

    def ask(self, verb: str) -> Any:
        return patiently(lambda: self.send(verb))

    def get(self) -> Json:
        return as_json(self.ask("get"))

    def exists(self) -> bool:
        with contextlib.suppress(InputError):
            return self.ask("get") is not None
        return False


@contextlib.contextmanager
def explained(explain: Callable[[int, str], str]) -> Iterator[None]:
    """`explain` makes the text for users of a status, and of what was said."""
    try:
        yield
    except (exceptions.GoogleAPIError, GoogleAuthError, OSError) as raised:
        error = raised.cause if isinstance(raised, exceptions.RetryError) else raised
        if isinstance(error, exceptions.GoogleAPICallError):
            status = int(error.code or 400)
        else:
            status = 0 if isinstance(error, TransportError | OSError) else 401
        said = re.sub(r"^\w+ https?://\S+: ", "", str(getattr(error, "message", error))).strip()
        said = said.partition("\n")[0][:400].rstrip(".")
        asked = getattr(getattr(error, "response", None), "headers", {}).get("Retry-After", "")
        wait_s = float(asked) if asked.isdecimal() else 0.0
        raise Failure(explain(status, said), status, said, wait_s) from raised


def pages(fetch: Callable[[str], Json]) -> Iterator[Json]:
    """`fetch` is given the last page's token. An empty page may have others after it."""
    yield (page := fetch(""))
    while token := page.get("nextPageToken"):
        yield (page := fetch(token))


def as_url(endpoint: str) -> str:
    return (endpoint if "://" in endpoint else f"https://{endpoint}").rstrip("/")


def as_json(message: Any) -> Json:
    return MessageToDict(type(message).pb(message))


def as_message(kind: Any, fields: Json) -> Any:
    return kind.wrap(ParseDict(fields, kind.pb()()))


def id_of(fields: Json) -> str:
    """The last part of a resource's name."""
    return str(fields["name"]).rpartition("/")[2]
