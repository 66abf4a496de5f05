import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cli.conftest import compiled
from tests.rigs.processes import trainpool
from tests.samples.pipelines import simple
from trainpool.cli.following import show_submitted
from trainpool.cli.options import Options
from trainpool.results import RunStatus, TaskStatus
from trainpool.runs.handle import Run


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["run", "p.yaml"], 0),
        (["compile", "p.yaml", "-o", "/dev/stdout"], 0),
        (["init"], 0),
        (["--help"], 0),
        (["launch", "--replicas", "9999", "--primary", "a", "--print-commands", "x.py"], 0),
        (["launch", "--launcher", "direct", "--no-python", "echo", "hello"], 0),
        (["launch", "absent.py"], 2),
        (["no-such-command"], 2),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else None,
)
def test_a_reader_that_has_left_changes_no_exit_code(arguments, code):
    compiled(simple)
    reading, writing = os.pipe()
    os.close(reading)
    trainpool(*arguments, stdout=writing, stderr=writing).ends_with(code)
    os.close(writing)


def test_a_result_that_cannot_be_stored_is_an_error():
    with Path("/dev/full").open("w") as full:
        said = trainpool("--version", stdout=full).ends_with(1).stderr
    assert said.startswith("error: cannot write to standard output: No space left")


def test_the_summary_of_a_submitted_run_does_not_steer_the_terminal(capsys):
    task = TaskStatus("succeeded", warnings=["slow\x1b]0;title\x07"])
    status = RunStatus("7", "", "succeeded", {"train": task})
    reader = SimpleNamespace(interval_s=0, read=lambda *_: iter([]))
    platform = SimpleNamespace(url=str, status=lambda _: status, log_reader=lambda _: reader)
    show_submitted(Options((), (), (), None, False, False), Run(platform, "7"), wait=True)
    assert "warning: train: slow\\x1b]0;title\\x07\n" in capsys.readouterr().err
