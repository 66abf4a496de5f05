import subprocess
from pathlib import Path

import pytest

from tests.rigs.git import commit
from tests.rigs.project import track, write_files
from trainpool.packaging.git_state import git_state_of
from trainpool.results import GitState, RunStatus
from trainpool.runs.report.page import write_report

FILES = {".gitignore": "*.bin\n", "a/pipeline.py": "", "b/report-form.html": ""}


@pytest.mark.parametrize(
    ("name", "is_dirty"),
    [
        ("weights.bin", False),
        (".trainpool/runs/0001/run.json", False),
        ("new/.trainpool/runs/0001/run.json", False),
        ("a/__pycache__/pipeline.pyc", False),
        ("a/pipeline.py", True),
        ("b/report-form.html", True),
        ("report-new.html", True),
        ("new/é .py", True),
    ],
)
def test_only_the_users_changes_make_a_tree_dirty(name, is_dirty):
    write_files(".", FILES)
    head = commit(".")
    subprocess.run(["git", "config", "status.showUntrackedFiles", "no"], check=True)
    for path in ("b/é 1.html", "reports/1.html"):
        write_report(RunStatus("1", "", "running"), [], Path(path))
    write_files(".", {name: "changed"})
    assert git_state_of(Path("a")) == GitState(head, is_dirty)


def test_it_is_the_repository_of_the_pipelines_file(monkeypatch):
    write_files("project", FILES)
    assert git_state_of(Path("project/a")) is None
    track("project")
    assert git_state_of(Path("project/a")) is None
    head = commit("project")
    assert git_state_of(Path("project/a")) == GitState(head, False)
    assert git_state_of(None) is None
    monkeypatch.chdir("project")
    assert git_state_of(None) == git_state_of(Path("..")) == GitState(head, False)
    monkeypatch.setenv("PATH", "")
    assert git_state_of(Path("a")) is None
