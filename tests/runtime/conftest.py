import json
from pathlib import Path

import pytest
from kfp import dsl

from tests.rigs import vertex_backend
from tests.rigs.network import Network
from trainpool.targets import events

SCENARIO = str(Path(__file__).with_name("scenario.py"))


@dsl.container_component
def train(orders: str, result: dsl.OutputPath(str)):
    # Behind a shell, as KFP's own components are.
    command = ["sh", "-c", 'python3 "$@"; exit $?', "sh", SCENARIO, result, orders]
    return dsl.ContainerSpec(image="python:3.11", command=command)


class Scenario(vertex_backend.Job):
    """`scenario.py` as a Vertex job of 2 x 2, started from the compiled commands."""

    def __init__(self, orders, host="127.0.0.1", folder="outputs", top=None, **settings):
        block = {"enabled_for_node_names": "train", "replicas": 2, "nproc_per_node": 2, **settings}
        ir = vertex_backend.compile_to_ir(train, block, **top or {})
        self.folder = Path(folder).absolute()
        given = vertex_backend.executor_input(
            ir, "train", self.folder, {"orders": json.dumps(orders)}
        )
        super().__init__(vertex_backend.payload_of(ir, "train", given), host)

    @property
    def result(self):
        path = self.folder / "result"
        return path.read_text() if path.exists() else None


def usage_lines(machine):
    found = map(events.parse, machine.stderr.splitlines())
    return [event.values for event in found if event and event.kind == "usage"]


def for_people(log):
    """Less the events, which repeat what it says."""
    return "".join(line for line in log.splitlines(True) if not events.is_event(line))


@pytest.fixture(params=["direct", pytest.param("torchrun", marks=pytest.mark.slow)])
def launcher(request):
    return request.param


@pytest.fixture
def scenario(launcher):
    return lambda orders, **settings: Scenario(orders, launcher=launcher, **settings)


@pytest.fixture
def network():
    with Network() as made:
        yield made
