"""Call the Kubernetes API as the pod's own service account."""

from __future__ import annotations

import http.client
import json
import os
import ssl
import time
from typing import Any

from ..errors import Problem

_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
BROKEN = (OSError, http.client.HTTPException)


class ApiError(Problem):
    """`status` is 0 where there was no answer."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status

    @property
    def passing(self) -> bool:
        # 401: the token was rotated, and its file is read again for the next try.
        return self.status in (0, 401, 429) or self.status >= 500


def _account(name: str) -> str:
    with open(f"{_ACCOUNT}/{name}") as file:
        return file.read().strip()


class Api:
    def __init__(self) -> None:
        try:
            self.namespace = _account("namespace")
            self._host = os.environ["KUBERNETES_SERVICE_HOST"]
            self._port = int(os.environ["KUBERNETES_SERVICE_PORT"])
        except (OSError, KeyError):
            raise Problem(
                "it was compiled for Kubeflow, and this is not a pod with a service account token."
            ) from None
        self._tls = ssl.create_default_context(cafile=f"{_ACCOUNT}/ca.crt")
        # Python 3.13 turns this on, and the authorities of many clusters do not pass it.
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT

    def path(self, resource: str, version: str = "v1") -> str:
        root = "apis" if "/" in version else "api"
        return f"/{root}/{version}/namespaces/{self.namespace}/{resource}"

    def open(self, method: str, path: str, body: Any = None, timeout_s: float = 30) -> Any:
        connection = http.client.HTTPSConnection(
            self._host, self._port, timeout=timeout_s, context=self._tls
        )
        headers = {"Authorization": f"Bearer {_account('token')}"}
        headers["Content-Type"] = "application/json"
        connection.request(method, path, body and json.dumps(body), headers)
        reply = connection.getresponse()
        if reply.status < 300:
            return reply
        text = reply.read().decode(errors="replace")
        if text.startswith("{"):
            text = json.loads(text).get("message", text)
        raise ApiError(reply.status, text.strip()[:500] or f"HTTP {reply.status}")

    def call(self, method: str, path: str, body: Any = None, patience_s: float = 180) -> Any:
        deadline, pause_s = time.monotonic() + patience_s, 0.1
        while True:
            try:
                with self.open(method, path, body) as reply:
                    return json.loads(reply.read())
            except (*BROKEN, ValueError) as error:
                failure = ApiError(0, f"the Kubernetes API does not answer: {error!r}")
            except ApiError as error:
                failure = error
            if not failure.passing or time.monotonic() > deadline:
                raise failure
            time.sleep(pause_s)
            pause_s = min(5.0, 2 * pause_s)
