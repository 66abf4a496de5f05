"""The runs and schedules of Vertex AI Pipelines, through Google's own clients."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from trainpool.config.schema import VertexRuns
from trainpool.errors import TrainpoolError
from trainpool.ir.pipeline import Pipeline
from trainpool.results import RunStatus, RunSummary, State
from trainpool.targets.vertex.client import records, submitting
from trainpool.targets.vertex.client.cloud_logging import CloudLogging
from trainpool.targets.vertex.client.connection import RUN, Connection, Resource
from trainpool.targets.vertex.client.failures import Failures
from trainpool.targets.vertex.client.fallbacks import Fallbacks
from trainpool.targets.vertex.client.logs import VertexLogs
from trainpool.targets.vertex.client.records import Record
from trainpool.targets.vertex.client.retry import successor
from trainpool.targets.vertex.client.schedules import VertexSchedules
from trainpool.targets.vertex.client.status import status_of
from trainpool.targets.vertex.client.versions import VertexVersions
from trainpool.targets.vertex.compiling import checks


class VertexPipelines:
    def __init__(self, settings: VertexRuns, place: Callable[[str], str]) -> None:
        self._vertex = Connection(settings, place)
        self._logs = CloudLogging(self._vertex)
        self._failures = cache(lambda run: Failures(self._logs, run.location.project))
        self._fallbacks = cache(lambda run: Fallbacks(run, self._logs, self._failures(run)))
        # What the last status of each run was made of. Its logs and fallbacks go by that.
        self._polled: dict[Resource, Record] = {}
        checks.check_forms(dict(settings), self._vertex.refuse)
        checks.check_labels(settings.labels, self._vertex.refuse)

    def check(self, pipeline: Pipeline) -> None:
        submitting.check(self._vertex, pipeline)

    def submit(self, pipeline: Pipeline, parameters: Mapping[str, Any]) -> str:
        vertex = self._vertex
        job = submitting.job_for(vertex, pipeline, parameters, vertex.settings.enable_caching)
        return submitting.start(vertex.home, job).id

    def runs(self, state: State | None) -> Iterator[RunSummary]:
        return records.listed(self._vertex.home, state)

    def url(self, run_id: str) -> str:
        run = self._vertex.locate(RUN, run_id)
        console, at = "https://console.cloud.google.com/vertex-ai", run.location
        return f"{console}/locations/{at.region}/pipelines/runs/{run.id}?project={at.project}"

    def status(self, run_id: str, results: bool = True) -> RunStatus:
        run = self._vertex.locate(RUN, run_id)
        record = self._polled[run] = Record(run.get())
        project, explain = run.location.project, self._failures(run).explain
        return status_of(record, run_id, self.url(run_id), project, explain)

    def log_reader(self, run_id: str) -> VertexLogs:
        run = self._vertex.locate(RUN, run_id)
        return VertexLogs(self._logs, run.location.project, lambda: self._polled[run])

    def cancel(self, run_id: str) -> None:
        self._vertex.locate(RUN, run_id).ask("cancel")

    def fall_back(self, status: RunStatus) -> str | None:
        run = self._vertex.locate(RUN, status.id)
        try:
            pipeline = self._fallbacks(run).next_pipeline(self._polled[run])
        except TrainpoolError as error:
            raise TrainpoolError(f"run {run.id} did not fall back: {error}") from error
        return None if pipeline is None else self._replace(status.id, pipeline, None)

    def retry(self, run_id: str, edited: tuple[Pipeline, Mapping[str, Any]] | None) -> str:
        return self._replace(run_id, *(edited or (None, None)))

    def _replace(
        self, run_id: str, pipeline: Pipeline | None, parameters: Mapping[str, Any] | None
    ) -> str:
        run = self._vertex.locate(RUN, run_id)
        job = successor(self._vertex, Record(run.get()), pipeline, parameters)
        new = submitting.start(run.location, job)
        # A run that was named in full may be in another region than the config's.
        return new.id if run_id == run.id else str(new)

    def schedules(self) -> VertexSchedules:
        return VertexSchedules(self._vertex)

    def versions(self) -> VertexVersions:
        return VertexVersions(self._vertex)
