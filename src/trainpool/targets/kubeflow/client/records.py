"""Fetch what KFP keeps about runs: their states, their pipelines, and their Workflows or tasks.

Which of the last three a server gives depends on its version and on the install.
"""

import base64
import gzip
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from trainpool.errors import UnknownAnswer
from trainpool.ir.pipeline import Json, Pipeline, Task
from trainpool.packaging.credentials import without_credentials
from trainpool.planning.setups import setups_of
from trainpool.results import FINAL_STATES, RunSummary, State, TaskExecution, size_of, timestamp
from trainpool.targets.kubeflow.client.connection import Connection, where
from trainpool.targets.provenance import git_of
from trainpool.targets.retrying import task_at
from trainpool.targets.values import declared, defaults_of, typed
from trainpool.targets.versions import Version

STATES: dict[str | None, State] = {
    **dict.fromkeys((None, "RUNTIME_STATE_UNSPECIFIED", "PENDING"), "pending"),
    **dict.fromkeys(("RUNNING", "CANCELING", "PAUSED"), "running"),
    "SUCCEEDED": "succeeded",
    "FAILED": "failed",
    "CANCELED": "cancelled",
    "SKIPPED": "skipped",
}
# Not "pending", which a run also is before it has any state.
_FILTERS: dict[State | None, list[str]] = {
    "running": ["RUNNING", "CANCELING", "PAUSED"],
    "succeeded": ["SUCCEEDED"],
    "failed": ["FAILED", "SKIPPED"],
    "cancelled": ["CANCELED", "FAILED", "SKIPPED"],
}


@dataclass(frozen=True)
class Record:
    # KFP's own object.
    run: Any
    pipeline: Pipeline | None
    # Argo's, and empty where the server does not give it.
    workflow: Json = field(default_factory=dict)
    # The rows of the tasks API, on a server that has one.
    tasks: list[Json] | None = None

    @property
    def details(self) -> list[Any]:
        """Up to KFP 2.18, a row for each of Argo's nodes."""
        details = getattr(self.run, "run_details", None)
        return (details and details.task_details) or []

    @property
    def was_terminated(self) -> bool:
        """KFP terminates a run by setting its deadline, and Argo then ends it as failed."""
        run = self.run
        if run.state in ("CANCELING", "CANCELED"):
            return True
        if self.workflow:
            return bool(self.workflow["spec"].get("activeDeadlineSeconds") == 0)
        # The history has this state only if the run was looked at while it was stopping.
        return "CANCELING" in [past.state for past in (run.state_history or [])[-2:]]

    @property
    def state(self) -> State:
        if self.run.state in ("FAILED", "SKIPPED"):
            return "cancelled" if self.was_terminated else "failed"
        if self.run.state not in STATES:
            raise UnknownAnswer(f"KFP gives run {self.run.run_id} the state {self.run.state}")
        return STATES[self.run.state]

    @property
    def parameters(self) -> Json:
        """With the defaults, and with any credentials."""
        root = self.pipeline.spec["root"] if self.pipeline else {}
        given = self.run.runtime_config and self.run.runtime_config.parameters
        return typed({**defaults_of(root), **(given or {})}, declared(root, "input"))

    def ended(self, state: State) -> State:
        """Of a step. One that is killed cannot report its end, which is then the run's."""
        is_open = state in ("pending", "running")
        return self.state if is_open and self.state in FINAL_STATES else state

    def task_of(self, execution: TaskExecution) -> Task | None:
        """By its path. Without a Workflow there may be only a name."""
        if not self.pipeline:
            return None
        named = (task for task in self.pipeline.tasks if task.name == execution.task)
        return task_at(self.pipeline, execution.path.split("/")) or next(named, None)

    def summary(self) -> RunSummary:
        run = self.run
        return RunSummary(
            id=run.run_id,
            pipeline=self.pipeline.name if self.pipeline else run.display_name or "",
            state=self.state,
            started=time_of(run.created_at),
            finished=time_of(run.finished_at) if self.state in FINAL_STATES else None,
            parameters=without_credentials(self.parameters),
            git=git_of(self.pipeline),
            size=size_of(setups_of(self.pipeline, self.parameters, may_fall_back=True)),
        )


class Records:
    def __init__(self, kfp: Connection) -> None:
        self._kfp = kfp
        self._versions: dict[tuple[str, str], Json] = {}

    def run(self, run_id: str) -> Any:
        return self._kfp.one("run", run_id, "runs", lambda client: client.get_run(run_id))

    def record(self, run_id: str) -> Record:
        # The state comes first, so that a run that has ended never has an older Workflow.
        run = self.run(run_id)
        found = Record(run, self.pipeline(run), self._workflow(run_id))
        return found if found.details else replace(found, tasks=self._tasks(run_id))

    def listed(self, state: State | None) -> Iterator[Record]:
        """Newest first, with neither Workflows nor tasks."""
        wanted = where(state=_FILTERS.get(state))
        for run in self._kfp.listed("runs", sort_by="created_at desc", filter=wanted):
            yield Record(run, self.pipeline(run))

    def runs(self, state: State | None) -> Iterator[RunSummary]:
        for found in self.listed(state):
            # It may have been cancelled, with only its Workflow to tell.
            workflow = self._workflow(found.run.run_id) if found.state == "failed" else {}
            yield replace(found, workflow=workflow).summary()

    def pipeline(self, holder: Any) -> Pipeline | None:
        """That of a run or a schedule."""
        both, version = holder.pipeline_spec or {}, holder.pipeline_version_reference
        ids = version and (version.pipeline_id, version.pipeline_version_id)
        if is_version := not both and ids and ids[1]:
            both = self._version(ids)
        spec, platform = both.get("pipeline_spec", both), both.get("platform_spec")
        if "dag" not in spec.get("root", {}):
            return None
        if is_version:
            return Version(spec, platform, address="{}/{}".format(*ids))
        return Pipeline(spec, platform)

    def _workflow(self, run_id: str) -> Json:
        # The newer API has no field for it.
        reply = self._kfp.json_unless_withheld(f"/apis/v1beta1/runs/{run_id}")
        try:
            # It is missing until Argo's first report.
            if reply is None or not (text := reply["pipeline_runtime"].get("workflow_manifest")):
                return {}
            workflow: Json = json.loads(text)
            if packed := workflow["status"].pop("compressedNodes", None):
                workflow["status"]["nodes"] = json.loads(gzip.decompress(base64.b64decode(packed)))
        except (ValueError, LookupError, TypeError, OSError, EOFError, zlib.error) as error:
            raise UnknownAnswer(f"the Workflow of run {run_id} has {error!r}") from None
        return workflow

    def _tasks(self, run_id: str) -> list[Json] | None:
        rows: list[Json] = []
        query: Json = {}
        while True:
            page = self._kfp.json_unless_withheld(f"/apis/v2beta1/runs/{run_id}/tasks", query)
            if page is None:
                return None
            if page and not {"tasks", "next_page_token"} & page.keys():
                raise UnknownAnswer(f"KFP lists the tasks of run {run_id} as {sorted(page)}")
            rows += page.get("tasks", [])
            if not page.get("next_page_token"):
                return rows
            query = {"page_token": page["next_page_token"], "page_size": 200}

    def _version(self, ids: tuple[str, str]) -> Json:
        if ids not in self._versions:
            route = "/apis/v2beta1/pipelines/{}/versions/{}".format(*ids)
            found = self._kfp.json_unless_withheld(route) or {}
            self._versions[ids] = found.get("pipeline_spec", {})
        return self._versions[ids]


def root_of(holder: Any, pipeline: Pipeline | None) -> str | None:
    """That of a run or a schedule. A schedule may hold its root only in its pipeline."""
    given = holder.runtime_config and holder.runtime_config.pipeline_root
    return given or (pipeline.spec.get("defaultPipelineRoot") if pipeline else None)


def time_of(moment: datetime | None) -> str | None:
    """KFP gives the start of 1970, or of the year 1, for a time that has not come."""
    return timestamp(moment) if moment and moment.year > 1970 else None
