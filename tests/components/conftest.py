import pytest
from kfp import local


@pytest.fixture
def stock(monkeypatch):
    from kfp.local import config

    monkeypatch.setattr(config.LocalExecutionConfig, "instance", None)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    local.init(local.SubprocessRunner(use_venv=False))
