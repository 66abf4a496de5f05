import functools
from pathlib import Path

import pytest

import trainpool
from tests.rigs.vertex_user import give


@pytest.fixture
def command(capsys):
    """Gives a command in this process, which has imported KFP already."""
    return functools.partial(give, capsys)


def compiled(source):
    """The pipeline as stock YAML, which a command in a process of its own reads without KFP."""
    if isinstance(source, str):
        Path("p.py").write_text(source)
        source = "p.py"
    trainpool.compile(source, {}, "p.yaml")
    return "p.yaml"
