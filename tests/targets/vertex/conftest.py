import pytest


@pytest.fixture
def user(cloud, monkeypatch, capsys):
    from tests.rigs.vertex_user import User

    return User(cloud, monkeypatch, capsys)


@pytest.fixture
def few_polls(monkeypatch):
    """At the usual pace, a wait of minutes is hundreds of polls."""
    monkeypatch.setattr("trainpool.runs.handle._MAX_POLL_S", 30.0)
