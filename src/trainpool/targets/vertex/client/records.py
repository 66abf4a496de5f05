"""What Vertex keeps about a run, which is a PipelineJob, and the list of a region's runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from trainpool.ir.pipeline import Json, Pipeline
from trainpool.packaging.credentials import without_credentials
from trainpool.results import RunSummary, State
from trainpool.targets.provenance import git_of, size_in
from trainpool.targets.values import defaults_of, time_in
from trainpool.targets.vertex.client.connection import RUN, Location, id_of
from trainpool.targets.vertex.client.task_tree import Node, decoded, state_of, tree_of

_PAGE = 100
# Without a mask, each row has its whole spec.
_FIELDS = [
    *("name", "display_name", "state", "create_time", "start_time", "end_time"),
    *("pipeline_spec.pipeline_info", "runtime_config"),
]
# Not "pending", which is also every state that this release does not know.
_FILTERS: dict[State | None, list[str]] = {
    "running": ["RUNNING", "CANCELLING", "PAUSED"],
    "succeeded": ["SUCCEEDED"],
    "failed": ["FAILED"],
    "cancelled": ["CANCELLED"],
}


@dataclass(frozen=True)
class Record:
    job: Json

    @property
    def name(self) -> str:
        """Its pipeline's."""
        info = self.job.get("pipelineSpec", {}).get("pipelineInfo", {})
        return str(info.get("name") or self.job.get("displayName", ""))

    @property
    def state(self) -> State:
        return state_of(self.job)

    @property
    def pipeline_root(self) -> str:
        return str(self.job.get("runtimeConfig", {}).get("gcsOutputDirectory", ""))

    @property
    def given(self) -> Json:
        """Its parameters, without the defaults."""
        return dict(self.job.get("runtimeConfig", {}).get("parameterValues", {}))

    @property
    def parameters(self) -> Json:
        """With the defaults, where the job has its spec."""
        defaults = defaults_of(self.pipeline.spec["root"])
        return decoded({**defaults, **self.given}, self.pipeline.inputs)

    @cached_property
    def pipeline(self) -> Pipeline:
        """A run of another tool's may have no spec of this form."""
        spec = {"root": {"dag": {}}, "components": {}, **self.job.get("pipelineSpec", {})}
        # Vertex adds a second copy of the executors, which would outlive an edit of the first.
        spec.pop("deploymentConfig", None)
        return Pipeline(spec, origin=f"run {self.job.get('name', '').rpartition('/')[2]}")

    @cached_property
    def tree(self) -> Node:
        return tree_of(self.job, self.pipeline)

    @property
    def steps(self) -> list[Node]:
        return [node for node in self.tree.below() if not node.is_dag]

    def summary(self) -> RunSummary:
        return RunSummary(
            id=id_of(self.job),
            pipeline=self.name,
            state=self.state,
            started=time_in(self.job, "startTime") or time_in(self.job, "createTime"),
            finished=time_in(self.job, "endTime"),
            parameters=without_credentials(self.parameters),
            git=git_of(self.pipeline),
            size=size_in(self.pipeline, self.parameters),
        )


def listed(at: Location, state: State | None) -> Iterator[RunSummary]:
    wanted = " OR ".join(f'state="PIPELINE_STATE_{name}"' for name in _FILTERS.get(state, []))
    query = {"order_by": "create_time desc", "page_size": _PAGE, "read_mask": {"paths": _FIELDS}}
    return (Record(job).summary() for job in at.listed(RUN, filter=wanted, **query))
