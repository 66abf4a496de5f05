"""Download the logs of a run's pods, and tell their own lines from KFP's and Argo's."""

import base64
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from typing import IO

from trainpool.errors import TrainpoolError
from trainpool.ir.pipeline import Json
from trainpool.targets.kubeflow.client.connection import WITHHELD, Connection, is_outage, said_in
from trainpool.targets.kubeflow.client.records import Record, time_of
from trainpool.targets.kubeflow.client.saved import SavedPods
from trainpool.targets.service import Failure

_BLOCK, _REASON = 1 << 16, 200
# Only from Go files: torch and TensorFlow write lines of the same form.
_NOISE = re.compile(
    r'[IW]\d{4} [\d:.]+ +\d+ \S+\.go:\d+\] |time="?\S+ level=.* argo=true'
    r"|(Error: |[EF]\d{4} .*\.go:\d+\] .*)exit status \d+$"
)
LAUNCHERS = re.compile(r"[IWEF]\d{4} [\d:.]+ +\d+ \S+\.go:\d+\] ")
_POD = re.compile(
    r"(.*?)-(?:metadata-\d+-\d+-)?(?:retry-)?system-(?:container|dag|importer)[a-z-]*-(\d+)"
)
_DATA = re.compile(rb'\{\s*"data":\s*"')
_API_ERROR = b'{"error_message":'


class NoLog(Exception):
    """Neither the pod nor an archive has it."""


class NoRoute(NoLog):
    """The server has none of the routes for logs."""


class Noise:
    """Recognises what KFP's launcher and Argo's executor write around a step's own output."""

    def __init__(self) -> None:
        self._is_dumping = False

    def has(self, line: str) -> bool:
        if self._is_dumping and line.startswith((" ", "\t", "}")):
            self._is_dumping = not line.startswith("}")
            return True
        is_noise = bool(_NOISE.match(line))
        # The launcher prints JSON over many lines.
        self._is_dumping = is_noise and line.endswith("{")
        return is_noise


class PodLogs:
    def __init__(self, kfp: Connection, run_id: str) -> None:
        self._kfp, self._run_id = kfp, run_id
        self.saved = SavedPods(run_id)
        self._of_the_run: dict[str, str] = {}
        # `host` is either the UI's server or the API's, and each has a route of its own.
        self._routes = ["ui", "v2beta1", "v1alpha1"]
        self._tails: dict[str, list[str]] = {}

    def note(self, record: Record) -> None:
        """The UI's server finds a pod by its namespace, and an archive by the run's day."""
        metadata = record.workflow.get("metadata", {})
        created = metadata.get("creationTimestamp") or time_of(record.run.created_at) or ""
        namespace = metadata.get("namespace") or self._kfp.namespace or ""
        self._of_the_run = {"podnamespace": namespace, "createdat": created[:10]}

    @contextlib.contextmanager
    def whole(self, pod_id: str, has_ended: bool, pod_first: bool = False) -> Iterator[IO[bytes]]:
        """In a file, so that nothing is shown of a download that turns out to have failed.

        Only Argo's archive has what Kubernetes has rotated away, and only once the pod has ended.
        """
        saved = self.saved.log(pod_id)
        if "~" in pod_id:
            raise NoLog("that of an earlier attempt went with its pod")
        if self.saved.has(pod_id) and not os.path.exists(saved):
            # The server would answer with the log of the pod that has taken its name.
            raise NoLog("it was gone when the run was retried")
        file: IO[bytes]
        with contextlib.ExitStack() as stack:
            try:
                if os.path.exists(saved):
                    file = stack.enter_context(open(saved, "rb"))
                else:
                    file = stack.enter_context(tempfile.TemporaryFile())
                    routes = list(self._routes)
                    if has_ended:
                        routes.insert(len(routes) if pod_first else 0, "archive")
                    self._download(pod_id.partition("@")[0], routes, file)
            except OSError as error:
                raise TrainpoolError(f"cannot read a log: {error}. Check that file.") from None
            file.seek(0)
            yield file

    def tail(self, pod_id: str, is_last: bool) -> list[str]:
        """The end of a failed pod's log, or nothing where that cannot be read."""
        if pod_id not in self._tails:
            try:
                with self.whole(pod_id, True) as file:
                    text, is_cut = _end_of(file).decode(errors="replace"), file.tell() > _BLOCK
            except (NoLog, TrainpoolError):
                return self._tails.setdefault(pod_id, []) if is_last else []
            # Not `splitlines`, nor a part of a line: either could take a rank's number off.
            lines, noise = re.split(r"\r\n?|\n", text)[1 if is_cut else 0 :], Noise()
            self._tails[pod_id] = [line for line in lines if not noise.has(line)]
        return self._tails[pod_id]

    def _download(self, pod: str, routes: list[str], file: IO[bytes]) -> None:
        reasons = []
        for route in routes:
            try:
                if route == "archive":
                    self._from_archive(pod, file)
                else:
                    self._from_pod(route, pod, file)
                    self._routes = [route]
                return
            except NoLog as error:
                reasons.append(str(error))
        if not any(reasons):
            raise NoRoute("the server has none of the known routes for logs")
        raise NoLog(next(filter(None, reasons)))

    def _from_archive(self, pod: str, file: IO[bytes]) -> None:
        node = "-".join(found.groups()) if (found := _POD.fullmatch(pod)) else pod
        route = f"/apis/v2beta1/runs/{self._run_id}/nodes/{node}/artifacts/main-logs:read"
        with tempfile.TemporaryFile() as answer:
            self._fetch(route, {}, answer, (400, 500, *WITHHELD))
            answer.seek(0)
            if not (start := _DATA.match(answer.read(100))):
                raise NoLog("")
            # The server has answered 200 by the time that the store fails it.
            if not re.search(rb'"\s*\}\s*$', _end_of(answer)):
                raise NoLog("its archive was cut short")
            answer.seek(start.end())
            file.seek(0)
            file.truncate()
            while block := answer.read(_BLOCK):
                # It passes over the quote and the brace at the end.
                file.write(base64.b64decode(block))

    def _from_pod(self, api: str, pod: str, file: IO[bytes]) -> None:
        route, query = f"/apis/{api}/runs/{self._run_id}/nodes/{pod}/log", {}
        if api == "ui":
            route, query = "/k8s/pod/logs", {"podname": pod, "runid": self._run_id}
            query |= self._of_the_run
        self._fetch(route, query, file, (400, 404, 500, 501))
        # Up to KFP 2.17 the API answers 200 to an error, and appends it to whatever it has sent.
        _, found, rest = _end_of(file).rpartition(_API_ERROR)
        if api != "ui" and found and rest.endswith(b"}") and b"\n" not in rest:
            raise NoLog(said_in(found + rest)[:_REASON])

    def _fetch(self, route: str, query: Json, file: IO[bytes], absent: tuple[int, ...]) -> None:
        def download(_client: object) -> None:
            file.seek(0)
            file.truncate()
            file.writelines(self._kfp.get(route, query).stream(_BLOCK))

        try:
            self._kfp.ask(download, is_outage)
        except Failure as failure:
            if failure.status not in absent:
                raise
            # Any other 404 is from a server that lacks this route.
            has_route = failure.status not in (404, 501) or re.match("pod|artifact", failure.said)
            raise NoLog(failure.said[:_REASON] if has_route else "") from None


def _end_of(file: IO[bytes]) -> bytes:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _BLOCK))
    return file.read()
