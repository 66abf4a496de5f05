import pytest

from tests.rigs.kubeflow_user import User
from tests.rigs.kubernetes.backend import Backend
from tests.rigs.kubernetes.control_plane import ControlPlane
from tests.rigs.kubernetes.kubelet import Node
from tests.rigs.kubernetes.kueue import Kueue
from tests.rigs.network import require_namespaces


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    require_namespaces()
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as made:
        made.start()
        yield made


@pytest.fixture
def kfp(plane, workplace):
    plane.install_trainer("2.3.0")
    with Node(plane.new_namespace(), workplace / "node") as node:
        node.start()
        yield Backend(node, workplace)


@pytest.fixture
def kueue(kfp):
    with Kueue(kfp.node) as made:
        yield made.start()


@pytest.fixture
def user(api, monkeypatch, capsys):
    return User(api, monkeypatch, capsys)
