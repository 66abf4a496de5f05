"""Keep a rehearsal's storage clients from real buckets, whatever credentials it was given.

Their variables lead them to a server on loopback, which refuses every request and says why. A
client that has an endpoint of its own is stopped as it sends a request to write.
"""

import contextlib
import http.server
import json
import os
import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainpool.runtime.system import network, site_hook
from trainpool.runtime.system.processes import in_thread

# JSON, for the bundled components: a folder that takes the place of `export_uri`, and the
# variables with which they read their data from the real bucket.
REHEARSAL = "TRAINPOOL_REHEARSAL"
_URLS = (
    *("STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT"),
    *("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
)
# A cloud's machine has credentials of its own, for any client that asks.
_METADATA = ("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT")
# Such as MLFLOW_S3_ENDPOINT_URL, which code hands to a client itself.
_DECLARED = re.compile(r"(.*_)?(S3|MINIO|GCS)_ENDPOINT(_URL)?")
_GOOGLES = "GOOGLE_APPLICATION_CREDENTIALS"
_REFUSAL = (
    "A trainpool rehearsal reaches no bucket. Use the task's inputs and outputs, or on Vertex "
    "the path /gcs/BUCKET. To use the real bucket, run or submit the pipeline's source."
)
# The requests of S3's, Azure's and Google's clients, and to a signed URL.
_WRITE = (
    rb"(?is)(PUT|POST|PATCH|DELETE) .{0,8192}?"
    rb"(\r\nx-amz-content-sha256:|\r\nx-ms-version:|/storage/v1/|x-(amz|goog)-signature=)"
)
_GUARD = """\
import sys
def start(write, refusal):
    def guard(event, arguments):
        if event == "http.client.send" and isinstance(arguments[1], bytes):
            import re
            if re.match(write, arguments[1]):
                raise RuntimeError(refusal)
    sys.addaudithook(guard)
"""


def drop_endpoints(spec: dict[str, Any]) -> None:
    """From a task's spec, whose variables would otherwise replace those of `leading_to`."""
    for key in spec.keys() & {"env", "env_templates"}:
        spec[key] = {name: value for name, value in spec[key].items() if not _is_endpoint(name)}


def leading_to(address: str, env: Mapping[str, str], export: Path) -> dict[str, str]:
    own = dict.fromkeys(_URLS, f"http://{address}") | dict.fromkeys(_METADATA, address)
    own["CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE"] += "/storage/v1/"
    own["AWS_EC2_METADATA_DISABLED"] = "true"
    for name in filter(_DECLARED.fullmatch, env):
        own[name] = f"http://{address}" if "://" in env[name] else address
    reading = {name: env.get(name) for name in own}
    usual = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    if _GOOGLES not in env and os.path.isfile(login := os.environ.get(_GOOGLES, usual)):
        reading[_GOOGLES] = os.path.abspath(login)
    guard = site_hook.install(str(export.with_name(".bucket-site")), _GUARD, _WRITE, _REFUSAL)
    own["PYTHONPATH"] = site_hook.search_path(guard, env.get("PYTHONPATH"))
    return {**env, **own, REHEARSAL: json.dumps({"export": str(export), "reading": reading})}


def _is_endpoint(name: str) -> bool:
    return name in (*_URLS, *_METADATA) or bool(_DECLARED.fullmatch(name))


@contextlib.contextmanager
def refusing() -> Iterator[str]:
    """Gives the server's address."""

    def serve(connection: socket.socket, address: Any) -> None:
        with connection, contextlib.suppress(OSError):
            _Refusal(connection, address, None)  # type: ignore[arg-type]

    with network.serving(network.reserve(loopback=True), lambda *a: in_thread(serve, *a)) as port:
        yield f"{network.LOOPBACK}:{port}"


class _Refusal(http.server.BaseHTTPRequestHandler):
    timeout = 60
    # So that a client which waits for leave to send its body gets it.
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        # A client that is cut off while it sends would try again, and never see the reason.
        left = int(self.headers.get("Content-Length") or 0)
        while left and (data := self.rfile.read(min(left, 1 << 20))):
            left -= len(data)
        body = f"<Error><Code>AccessDenied</Code><Message>{_REFUSAL}</Message></Error>"
        if not any(name.lower().startswith("x-amz") for name in self.headers):
            body = json.dumps({"error": {"code": 403, "message": _REFUSAL}})
        self.send_response(403, _REFUSAL)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_: Any) -> None:
        pass
