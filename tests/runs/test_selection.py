import pytest

from trainpool import InputError
from trainpool.results import RunStatus, TaskExecution, TaskStatus
from trainpool.runs.log_filter import Selection


def test_a_task_of_unknown_size_has_the_ranks_that_its_log_shows():
    tasks = {"load": TaskStatus("succeeded", world_size=1), "train": TaskStatus("succeeded")}
    train = TaskExecution(task="train", state="succeeded")
    status = RunStatus("run", "", "succeeded", tasks=tasks, executions=[train])

    def lines_of(rank):
        selection = Selection(None, rank)
        assert selection.executions(status, True) == [train]
        found = [own for own in range(8) if selection.has(train, own, "text")]
        selection.conclude(status)
        return found

    assert lines_of(7) == [7]
    with pytest.raises(InputError, match="Its ranks are 0 to 7"):
        lines_of(8)
