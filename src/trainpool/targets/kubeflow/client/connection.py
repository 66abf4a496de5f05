"""Reach the Pipelines API through kfp.Client: the login, paging and its errors."""

import contextlib
import functools
import io
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import kfp
import urllib3
from kfp.client.set_volume_credentials import ServiceAccountTokenVolumeCredentials as FromFile

from trainpool.config.schema import KubeflowRuns
from trainpool.errors import InputError, TrainpoolError, UnknownAnswer
from trainpool.ir.pipeline import Json
from trainpool.targets.service import Failure, ignoring, is_transient, patiently

try:
    from kfp.server_api import ApiException
except ImportError:
    from kfp_server_api import ApiException

T = TypeVar("T")
WITHHELD = (403, 404, 405, 501)
# Each row holds a whole pipeline.
_PAGE = 25
_PROJECTED_TOKEN = "/var/run/secrets/kubeflow/pipelines/token"
# `ml-pipeline.NAMESPACE` alone cannot be told from a public name such as ml-pipeline.com.
_OWN_SERVICE = re.compile(
    r"https?://(ml-pipeline(-ui)?(\.kubeflow|\.[a-z0-9-]+\.svc(\.cluster\.local\.?)?)?"
    r"|localhost|127\.0\.0\.1)(:[0-9]+)?",
    re.ASCII | re.IGNORECASE,
)
_REMEDIES = {
    401: "Set kubeflow.token_env, cookie_env or token_file, or renew what it holds.",
    403: "Check kubeflow.namespace, and that you are logged in as one of its members. Logs need "
    "the verb readLog, and a service_account must be one that you may use.",
    404: "Check the id, and that kubeflow.host ends in /pipeline behind a gateway.",
}


def may_get_pods_token(host: str) -> bool:
    """It is for the cluster's own service, or a proxy in the pod, and for no other host."""
    return bool(_OWN_SERVICE.fullmatch(host))


def is_outage(failure: Failure) -> bool:
    """Not a 500, which is also KFP's answer to many a request that can never succeed."""
    return is_transient(failure) and failure.status != 500


def where(**wanted: str | list[str] | None) -> str | None:
    """A filter for a list: each key has that value, or one of those."""
    predicates = [
        {"key": key, "operation": "EQUALS", "stringValue": value}
        if isinstance(value, str)
        else {"key": key, "operation": "IN", "stringValues": {"values": value}}
        for key, value in wanted.items()
        if value
    ]
    return json.dumps({"predicates": predicates}) if predicates else None


def checked_id(given: str, kind: str, lister: str) -> str:
    if not re.fullmatch(r"[\w-]+", given, re.ASCII):
        raise InputError(f"{given} is not a Kubeflow {kind}'s id. `trainpool {lister}` shows them.")
    return given


class Connection:
    def __init__(self, settings: KubeflowRuns, place: Callable[[str], str]) -> None:
        self.settings, self._place = settings, place
        self.host = (settings.host or os.environ.get("KF_PIPELINES_ENDPOINT", "")).rstrip("/")
        self._answered = False
        if not self.host and "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise InputError(
                f"{place('host')}: it is not set. Run `kubectl port-forward -n kubeflow "
                "svc/ml-pipeline-ui 8080:80`, and give http://localhost:8080."
            )
        if self.host and not re.fullmatch(r"https?://[^\s@]+", self.host):
            raise InputError(
                f"{place('host')}: expected http://HOST or https://HOST, with no login."
            )
        self._secrets = {key: self._variable(key) for key in ("token_env", "cookie_env")}

    def send(self, call: Callable[[Any], T]) -> T:
        """One attempt, by a `call` that is given the client."""
        # The client prints links, and standard output is for results.
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return call(self._client)
            except (ApiException, urllib3.exceptions.HTTPError, ValueError, OSError) as error:
                raise self._explained(error) from None

    def ask(
        self, call: Callable[[Any], T], may_pass: Callable[[Failure], bool] = is_transient
    ) -> T:
        return patiently(lambda: self.send(call), may_pass)

    def get(self, route: str, query: Json | None = None) -> Any:
        """Within `send`: an unread reply, from a route for which the client has no method."""
        return self._client._run_api.api_client.call_api(
            route,
            "GET",
            query_params=list((query or {}).items()),
            auth_settings=["Bearer"],
            _preload_content=False,
        )

    def json_unless_withheld(self, route: str, query: Json | None = None) -> Json | None:
        """None where the server lacks the route, or keeps it closed."""
        with ignoring(*WITHHELD):
            data = self.ask(lambda _: self.get(route, query).data)
            with contextlib.suppress(ValueError):
                if isinstance(answer := json.loads(data), dict):
                    return answer
            # The UI's server has its own page for any route.
            if data.lstrip()[:1] != b"<":
                raise UnknownAnswer(f"{self.name} answers {route} with {data[:60]!r}")
        return None

    def listed(self, rows: str, **query: Any) -> Iterator[Any]:
        """The profile's "runs" or "recurring_runs", each page fetched when it is needed."""
        # The client leaves out its own namespace when it lists schedules.
        token, query = "", {**query, "namespace": self.namespace}

        def fetch(client: Any) -> Any:
            return getattr(client, f"list_{rows}")(token, _PAGE, **query)

        while True:
            page = self.ask(fetch)
            yield from getattr(page, rows) or []
            if not (token := page.next_page_token):
                return

    def one(self, kind: str, given: str, lister: str, fetch: Callable[[Any], T]) -> T:
        """The run or the schedule with that id."""
        checked_id(given, kind, lister)
        with ignoring(404):
            return self.ask(fetch)
        raise InputError(
            f"{self.name} has no {kind} {given}. `trainpool {lister}` shows the ids. Behind a "
            "gateway, check that kubeflow.host ends in /pipeline."
        )

    @property
    def namespace(self) -> str | None:
        return self.settings.namespace or self.ask(lambda c: c.get_user_namespace()) or None

    @property
    def name(self) -> str:
        return self.host or "the cluster's own service"

    def _variable(self, key: str) -> str | None:
        name = getattr(self.settings, key)
        if name and not re.fullmatch(r"[A-Za-z_]\w{0,63}", name):
            raise InputError(f"{self._place(key)}: give the name of a variable, not its value.")
        value = os.environ.get(name, "").strip() if name else None
        if name and not (value and value.isascii() and value.isprintable()):
            raise InputError(
                f"{self._place(key)}: that variable is unset, or is not one line of text."
            )
        return value

    @functools.cached_property
    def _client(self) -> Any:
        settings, token = self.settings, self._secrets["token_env"]
        for key in ("token_file", "ssl_ca_cert"):
            if (path := getattr(settings, key)) and not os.path.isfile(path):
                raise InputError(f"{self._place(key)}: there is no file {path}. Check the path.")
        projected = os.environ.get("KF_PIPELINES_SA_TOKEN_PATH", _PROJECTED_TOKEN)
        local = may_get_pods_token(self.host)
        token_file = settings.token_file or (local and os.path.isfile(projected) and projected)
        # With no host, `namespace` would name the service's own, so the profile's comes later.
        profile = {"namespace": settings.namespace} if self.host and settings.namespace else {}
        client = kfp.Client.__new__(kfp.Client)
        # Its health check waits for half a minute, and then hides the cause.
        client.get_kfp_healthz = lambda: self._noted(
            client._healthz_api.healthz_service_get_healthz()
        )
        client.__init__(
            host=self.host or None,
            existing_token=token,
            cookies=self._secrets["cookie_env"],
            credentials=FromFile(token_file) if token_file and not token else None,
            ssl_ca_cert=settings.ssl_ca_cert,
            **profile,
        )
        http = client._run_api.api_client.rest_client
        send = http.request
        http.request = lambda *args, **named: self._noted(
            send(*args, **{**named, "_request_timeout": (15, 120)})
        )
        return client

    def _noted(self, answer: T) -> T:
        self._answered = True
        return answer

    def _explained(self, error: Exception) -> TrainpoolError:
        status = getattr(error, "status", 0) or 0
        said = (
            said_in(getattr(error, "body", "")) if status else str(getattr(error, "reason", error))
        )
        # Before the text is cut, which would leave the start of a long token.
        for secret in filter(None, self._secrets.values()):
            said = said.replace(secret, "(hidden)")
        if status:
            self._answered = True
            shown = "no detail" if not said or "<html" in said.lower() else said[:400]
            text = f"{self.name} answered {status}: {shown}. {_REMEDIES.get(status, '')}"
            return Failure(text.strip(), status, said)
        text = (
            f"cannot use Kubeflow Pipelines at {self.name}: {said}. Check kubeflow.host, and that "
            "a port-forward or a login is still alive."
        )
        # A host that has never answered is more likely wrong than down.
        is_down = self._answered and not isinstance(error, ValueError | OSError)
        return Failure(text, 0, said) if is_down else TrainpoolError(text)


def said_in(body: str | bytes | None) -> str:
    """The message of an error's body. The routes for uploads and logs have a form of their own."""
    text = body.decode(errors="replace") if isinstance(body, bytes) else body or ""
    with contextlib.suppress(ValueError, AttributeError):
        fields = json.loads(text)
        text = fields.get("message") or fields.get("error_message") or fields.get("error") or text
    return " ".join(str(text).split())
