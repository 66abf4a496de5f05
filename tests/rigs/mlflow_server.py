"""A real MLflow server on loopback, which keeps the files itself, as `mlflow server` does."""

import contextlib
import http.client
import signal
import sys
from urllib.parse import urlencode

import pytest

from tests.rigs import processes
from tests.rigs.processes import Started
from tests.rigs.web import Service

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true"}
# For the tests that use it, so that only one of the workers starts it.
TOGETHER = pytest.mark.xdist_group("mlflow")
_URL = pytest.StashKey()
# The app of `mlflow server`, without the seconds that its command takes.
_SERVE = """\
from mlflow.server import app
from werkzeug.serving import make_server
server = make_server("127.0.0.1", 0, app)
print(server.port, "is the port", flush=True)
server.serve_forever()
"""


def shared(request):
    """Its URL. It takes ten seconds to start, so it serves every test, each under its own names."""
    config = request.config
    if _URL not in config.stash:
        stack, folder = contextlib.ExitStack(), request.getfixturevalue("tmp_path_factory")
        config.add_cleanup(stack.close)
        config.stash[_URL] = stack.enter_context(_serving(folder.mktemp("mlflow")))
    return config.stash[_URL]


@contextlib.contextmanager
def _serving(folder):
    env = {**QUIET, processes.OWNER: "mlflow", "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true"}
    env["_MLFLOW_SERVER_FILE_STORE"] = f"sqlite:///{folder}/mlflow.db"
    env["_MLFLOW_SERVER_ARTIFACT_ROOT"] = "mlflow-artifacts:/"
    env["_MLFLOW_SERVER_ARTIFACT_DESTINATION"] = f"{folder}/files"
    server = Started([sys.executable, "-c", _SERVE], env, cwd=folder)
    try:
        yield f"http://127.0.0.1:{server.says('is the port').stdout.split()[0]}"
    finally:
        server.signal(signal.SIGKILL)
        server.wait()


def client(url):
    from mlflow import MlflowClient

    return MlflowClient(url, url)


class Gateway(Service):
    """In front of the server. It may want a token, and lose a request or its answer."""

    def __init__(self, url, token=None):
        super().__init__()
        self._behind, self._token = url.removeprefix("http://"), token
        # As (end of the path, status), each for one write. A negative one comes after the write.
        self.faults = []

    def answer(self, call):
        if self._token and call.headers.get("authorization") != f"Bearer {self._token}":
            return 401, "Unauthorized"
        due = (each for each in self.faults if call.method != "GET" and call.path.endswith(each[0]))
        if fault := next(due, None):
            self.faults.remove(fault)
        if not fault or fault[1] < 0:
            link = http.client.HTTPConnection(self._behind)
            link.request(
                call.method, f"{call.path}?{urlencode(call.query)}", call.body, call.headers
            )
            with contextlib.closing(link), link.getresponse() as reply:
                answer = reply.status, reply.read()
        return (abs(fault[1]), "as the test asked") if fault else answer
