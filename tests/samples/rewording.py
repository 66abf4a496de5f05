"""A runtime whose messages have none of the words by which programs once knew them."""

import shutil

import pytest

from trainpool.packaging import bootstrap

REWORDED = {
    "} failed": "} broke",
    " was stopped": " got halted",
    " was lost": " went missing",
    "(join_timeout)": "[too late]",
    "still waiting": "yet listening",
    "not connected": "away",
    "restarting all ranks": "once more",
    "[trainpool] warning: ": "[trainpool] mind: ",
}


@pytest.fixture
def reworded(tmp_path, monkeypatch):
    """Whatever the test compiles carries that runtime."""
    copy = shutil.copytree(bootstrap._ROOT, tmp_path / "reworded")
    for path in copy.rglob("*.py"):
        text = path.read_text()
        for old, new in REWORDED.items():
            text = text.replace(old, new)
        path.write_text(text)
    monkeypatch.setattr(bootstrap, "_ROOT", copy)
    bootstrap.runtime_archive.cache_clear()
    yield
    bootstrap.runtime_archive.cache_clear()


def log_of(machine, code=1):
    """The lines of a replica that has ended."""
    log = machine.ends_with(code).stderr
    assert not [old for old in REWORDED if old.lstrip("}") in log]
    return log.splitlines()
