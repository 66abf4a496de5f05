import pytest

from tests.rigs.kubeflow_api import Pipelines


@pytest.fixture
def api():
    with Pipelines() as made:
        yield made
