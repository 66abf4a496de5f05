"""The runs and schedules of Kubeflow Pipelines, through kfp.Client."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from trainpool.config.schema import KubeflowRuns
from trainpool.ir.caching import set_caching
from trainpool.ir.pipeline import Pipeline
from trainpool.results import RunStatus, RunSummary, State
from trainpool.targets.kubeflow.client import retry, submitting
from trainpool.targets.kubeflow.client.connection import Connection, checked_id
from trainpool.targets.kubeflow.client.logs import KubeflowLogs
from trainpool.targets.kubeflow.client.pod_logs import PodLogs
from trainpool.targets.kubeflow.client.records import Records
from trainpool.targets.kubeflow.client.results import Results
from trainpool.targets.kubeflow.client.schedules import KubeflowSchedules
from trainpool.targets.kubeflow.client.status import status_of
from trainpool.targets.kubeflow.client.versions import KubeflowVersions, check_caching
from trainpool.targets.service import Failure
from trainpool.targets.versions import Version

_STOPPING = ("CANCELING", "CANCELED", "FAILED", "SUCCEEDED")


class KubeflowPipelines:
    def __init__(self, settings: KubeflowRuns, place: Callable[[str], str]) -> None:
        self._kfp = Connection(settings, place)
        self._records = Records(self._kfp)
        self._logs_of = cache(lambda run_id: PodLogs(self._kfp, run_id))
        self._results_of = cache(lambda _run_id: Results(self._records, self._logs_of))

    def check(self, pipeline: Pipeline) -> None:
        self._kfp.ask(lambda client: client)
        if isinstance(pipeline, Version):
            check_caching(pipeline, self._kfp.settings.enable_caching)

    def submit(self, pipeline: Pipeline, parameters: Mapping[str, Any]) -> str:
        set_caching(pipeline, self._kfp.settings.enable_caching)
        return submitting.start(self._kfp, pipeline, parameters)

    def runs(self, state: State | None) -> Iterator[RunSummary]:
        return self._records.runs(state)

    def url(self, run_id: str) -> str:
        return f"{self._kfp.host or '/pipeline'}/#/runs/details/{checked_id(run_id, 'run', 'runs')}"

    def status(self, run_id: str, results: bool = True) -> RunStatus:
        record, logs = self._records.record(run_id), self._logs_of(run_id)
        return status_of(
            record, self.url(run_id), logs, self._results_of(run_id) if results else None
        )

    def log_reader(self, run_id: str) -> KubeflowLogs:
        return KubeflowLogs(self._logs_of(run_id), self.url(run_id))

    def cancel(self, run_id: str) -> None:
        try:
            self._kfp.ask(lambda client: client.terminate_run(run_id))
        except Failure as failure:
            # KFP refuses to terminate a run that is stopping, or has ended.
            if failure.status != 400 or self._records.run(run_id).state not in _STOPPING:
                raise

    def retry(self, run_id: str, edited: tuple[Pipeline, Mapping[str, Any]] | None) -> str:
        return retry.retry(self._kfp, self._records.record(run_id), self._logs_of(run_id), edited)

    def schedules(self) -> KubeflowSchedules:
        return KubeflowSchedules(self._kfp, self._records)

    def versions(self) -> KubeflowVersions:
        return KubeflowVersions(self._kfp)
