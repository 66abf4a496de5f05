"""Find the CustomJobs in which a run's tasks train, read their states, and stop them."""

import itertools

from trainpool.errors import TrainpoolError
from trainpool.ir.pipeline import Json
from trainpool.targets.vertex.client.cloud_logging import CloudLogging
from trainpool.targets.vertex.client.connection import JOB, Location, Resource, id_of
from trainpool.targets.vertex.client.task_tree import JOB_NAME, Node
from trainpool.targets.waiting import comes_about

_WAITING = ("QUEUED", "PENDING")
_ENDED = ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED")
_STOP_S, _POLL_S = 900.0, 5.0
# Google's launcher names its job in its first lines.
_MOST_PAGES = 5


class TrainingJobs:
    def __init__(self, logs: CloudLogging, location: Location) -> None:
        self._logs, self._location = logs, location
        # By the number of the launcher's own job.
        self._launched: dict[str, str] = {}

    def of(self, node: Node) -> Json | None:
        """That of the task's last attempt, or None where it has made none."""
        numbers = node.launched or node.attempts
        if node.launches and node.attempts and not node.launched:
            numbers = self._named_by(node, node.attempts[-1])
        return Resource(self._location, JOB, numbers[-1]).get() if numbers else None

    def stop(self, node: Node) -> None:
        """Return only once its job has ended. A launcher that was killed leaves it going."""
        job = self.of(node)
        if job is None or _state(job) in _ENDED:
            return
        own = Resource(self._location, JOB, id_of(job))
        if _state(job) != "CANCELLING":
            own.ask("cancel")
        if not comes_about(lambda: _state(own.get()) in _ENDED, _STOP_S, _POLL_S):
            raise TrainpoolError(
                f"job {own.id} has not stopped after {_STOP_S:g} s. Run: gcloud ai custom-jobs "
                f"cancel {own}"
            )

    def _named_by(self, node: Node, launcher: str) -> list[str]:
        if launcher not in self._launched:
            pages = self._logs.of_job(self._location.project, launcher, node.created, "asc")
            entries = itertools.chain.from_iterable(itertools.islice(pages, _MOST_PAGES))
            named = (n for each in entries for n in JOB_NAME.findall(" ".join(each.lines)))
            found = next((number for number in named if number != launcher), None)
            if found is None and next(pages, None) is not None:
                raise TrainpoolError(
                    f"Cloud Logging does not show which job the launcher {launcher} has made. "
                    "Check that none is left with: gcloud ai custom-jobs list"
                )
            if found is None:
                return []
            self._launched[launcher] = found
        return [self._launched[launcher]]


def is_waiting(job: Json) -> bool:
    return _state(job) in _WAITING


def _state(job: Json) -> str:
    return str(job.get("state")).removeprefix("JOB_STATE_")
