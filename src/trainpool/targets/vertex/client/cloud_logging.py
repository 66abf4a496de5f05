"""Ask Cloud Logging for the entries of CustomJobs, within a project's 60 reads a minute."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from functools import partial

from trainpool.ir.pipeline import Json
from trainpool.targets.service import is_transient, patiently
from trainpool.targets.values import seconds_in
from trainpool.targets.vertex.client.connection import Connection, as_url, explained, pages

URL_VARIABLE = "TRAINPOOL_LOGGING_URL"
PLATFORM, PRIMARY = "service", "workerpool0-0"
# How long after a task's end its last entries may still arrive.
_SETTLE_S = 15.0
_CLOCKS_DIFFER_S = 600.0
_PAGE = 1000
# After a burst, half of the quota: other people read the project's logs too.
_BURST, _PACE_S = 20, 2.0
_PAUSES_S = 1.0, 30.0
# Where a status waits for the answer.
_SHORT_PATIENCE_S = 10.0


@dataclass(frozen=True)
class Entry:
    job: str
    # Such as workerpool1-0, or PLATFORM.
    replica: str
    written: float
    received: float
    # The same for the same entry, and for no other of its job.
    key: str
    is_error: bool
    lines: list[str]


class CloudLogging:
    def __init__(self, vertex: Connection) -> None:
        self._vertex, given = vertex, os.environ.get(URL_VARIABLE)
        self._url = as_url(given or vertex.gateway or "logging.googleapis.com")
        # When the requests so far will have been paid for.
        self._paid_at = -float("inf")
        # Google's clock less this machine's, by the last reply. It errs on the low side.
        self.skew_s = 0.0

    def search(
        self, project: str, query: str, order: str, patience_s: float
    ) -> Iterator[list[Entry]]:
        """A page at a time."""
        request = {
            "resourceNames": [f"projects/{project}"],
            "filter": f'resource.type="ml_job" AND {query}',
            "orderBy": f"timestamp {order}",
            "pageSize": _PAGE,
        }

        def fetch(token: str) -> Json:
            body = {**request, "pageToken": token} if token else request
            return patiently(lambda: self._send(project, body), is_transient, patience_s, _PAUSES_S)

        return (list(map(_entry, page.get("entries", []))) for page in pages(fetch))

    def of_job(self, project: str, job: str, since: float, order: str) -> Iterator[list[Entry]]:
        """A search of all that is retained would give page after page with nothing in it."""
        query = of_jobs([job])
        if since:
            query += f" AND {compared('timestamp', '>=', since - _CLOCKS_DIFFER_S)}"
        return self.search(project, query, order, _SHORT_PATIENCE_S)

    def settled_at(self, ended: float) -> float:
        """When, by this machine's clock, the entries written before `ended` will have arrived."""
        return min(ended - self.skew_s, time.time()) + _SETTLE_S

    def _send(self, project: str, request: Json) -> Json:
        now = time.monotonic()
        self._paid_at = max(self._paid_at, now) + _PACE_S
        time.sleep(max(0.0, self._paid_at - now - _BURST * _PACE_S))
        with explained(partial(_explain, project)):
            response = self._vertex.request("POST", f"{self._url}/v2/entries:list", json=request)
            page = dict(response.json())
        with contextlib.suppress(KeyError, ValueError):
            self.skew_s = parsedate_to_datetime(response.headers["Date"]).timestamp() - time.time()
        return page


def of_jobs(jobs: Iterable[str]) -> str:
    return f"resource.labels.job_id=({' OR '.join(map(json.dumps, jobs))})"


def compared(field: str, operator: str, seconds: float) -> str:
    text = datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return f'{field}{operator}"{text}"'


def _entry(fields: Json) -> Entry:
    labels, written = fields.get("resource", {}).get("labels", {}), seconds_in(fields, "timestamp")
    payload = fields.get("jsonPayload", {})
    # Vertex puts a plain line in `message`, and takes a line of JSON for the payload itself.
    text = fields.get("textPayload", payload.get("message"))
    if not isinstance(text, str):
        text = json.dumps(payload, ensure_ascii=False) if payload else ""
    return Entry(
        job=labels.get("job_id", ""),
        replica=labels.get("task_name", ""),
        written=written,
        received=seconds_in(fields, "receiveTimestamp") or written,
        key=f"{fields['timestamp']} {fields.get('insertId')} {labels.get('task_name')}",
        is_error=fields.get("severity") in ("WARNING", "ERROR", "CRITICAL", "ALERT", "EMERGENCY"),
        lines=[line.removesuffix("\r") for line in text.removesuffix("\n").split("\n")],
    )


def _explain(project: str, status: int, said: str) -> str:
    remedy = {
        401: "Run: gcloud auth application-default login",
        403: f"Your own account needs roles/logging.viewer on {project}.",
        429: "Cloud Logging allows a whole project 60 reads a minute. Follow fewer runs at once, "
        "and try again.",
    }.get(status, f"If Cloud Logging has a private endpoint, set {URL_VARIABLE}.")
    if not status or status >= 500:
        remedy = "Check the network, and try again."
    if status == 403 and "is disabled" in said:
        remedy = "Run: gcloud services enable logging.googleapis.com"
    return f"cannot read the logs in {project}: {said}. {remedy}"
