"""Run one replica on each host, and bring their results back."""

import io
import logging
import os
import shutil
import signal
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainpool.runtime import variables
from trainpool.runtime.errors import Problem
from trainpool.runtime.specs.topology import assignments
from trainpool.runtime.specs.verdict import Verdict
from trainpool.runtime.system import transfer
from trainpool.runtime.system.countdown import Countdown
from trainpool.runtime.variables import peer_timeout_s
from trainpool.ssh.checks import Needs, check
from trainpool.ssh.connection import Access, Connection
from trainpool.ssh.hosts import Hosts, Stopped

_LOG = logging.getLogger("trainpool")


@dataclass(frozen=True)
class SshJob:
    """What each host does. Paths are the hosts', but for `destination` and the files' sources."""

    task: str
    # A module of the runtime, and its arguments.
    entry: str
    arguments: Sequence[str]
    # The folder that is made for this job, and removed after it.
    folder: str
    roots: Sequence[str]
    files: Sequence[transfer.Entry]
    results: str
    destination: Path | None
    cwd: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    max_restarts: int = 0
    # Without this, the results of a failed job stay on the hosts.
    always_fetches: bool = False


def new_folder(access: Access) -> str:
    """One path for all hosts, so that every rank sees the same."""
    return os.path.join(access.work_dir, f"trainpool-{os.urandom(8).hex()}")


class SshGroup:
    """One run of one job."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts, self._connections = hosts, hosts.connections
        self._signal = 0

    def run(self, needs: Needs, job: SshJob) -> Verdict:
        try:
            address = check(self._hosts, needs)
            files = transfer.Transfer(job.files)
            for connection in self._connections:
                connection.send(
                    "copy", files, folder=job.folder, roots=job.roots, results=job.results
                )
            _, problems = self._hosts.collect(self._connections, None)
            if problems:
                return Verdict(1, f"{job.task} failed to start:{self._hosts.listed(problems)}")
            self._start(job, address)
            return self._train(job)
        except Stopped as ended:
            return Verdict(128 + ended.by, f"{job.task} was stopped by {ended.by.name}.")

    def _start(self, job: SshJob, address: str) -> None:
        places = assignments(len(self._connections), address)
        for connection, place in zip(self._connections, places, strict=True):
            env = {**job.env, **place}
            env.setdefault(variables.PEER_TIMEOUT, str(peer_timeout_s()))
            connection.send(
                "run",
                task=job.task,
                entry=job.entry,
                arguments=job.arguments,
                env=env,
                cwd=job.cwd,
                # A lone replica that was killed has nobody to rejoin.
                max_restarts=job.max_restarts if len(self._connections) > 1 else 0,
            )

    def _train(self, job: SshJob) -> Verdict:
        verdicts: dict[Connection, Verdict] = {}
        lost: dict[Connection, str] = {}
        holding, countdown = set(self._connections), Countdown()
        for connection, message in countdown.events(
            self._hosts.inbox, lambda: set(self._connections) - {*verdicts, *lost}
        ):
            if connection is None:
                self._signal = message["number"]
                for each in self._connections:
                    each.send("signal", number=self._signal)
                if self._signal != signal.SIGTERM:
                    countdown.start()
                continue
            if message["kind"] == "ended":
                verdicts[connection] = Verdict(**message["verdict"])
                holding -= set() if message["has_results"] else {connection}
            else:
                lost.setdefault(connection, message["text"])
            if (connection in lost or verdicts[connection].code) and self._signal != signal.SIGTERM:
                countdown.start()
        return self._judge(job, verdicts, lost, holding)

    def _judge(
        self,
        job: SshJob,
        verdicts: Mapping[Connection, Verdict],
        lost: Mapping[Connection, str],
        holding: set[Connection],
    ) -> Verdict:
        # Only the primary's verdict has a world size; others may be a lone machine's view.
        heard = sorted(verdicts.values(), key=lambda each: (not each.code, not each.world_size))
        verdict = next(iter(heard), Verdict(1))
        has_all = not lost and len(verdicts) == len(self._connections)
        if has_all and not verdict.code:
            return self._fetch(job, job.destination, verdict) if job.destination else verdict
        # After a signal, the user waits for no transfer.
        if has_all and holding and job.destination and job.always_fetches and not self._signal:
            brought = f"Its files were brought back to {os.path.relpath(job.destination)}."
            fetched = self._fetch(job, job.destination, replace(verdict, code=0, report=brought))
            return replace(verdict, report=f"{verdict.report}\n{fetched.report}")
        lines = [verdict.report] if verdict.report else []
        for connection, text in lost.items():
            place = f"replica {self._connections.index(connection)} ({connection.host.label})"
            lines.append(f"{job.task} failed on {place}: the connection to it was lost: {text}")
        lines = [*(lines or [f"{job.task} was stopped."]), *self._left(job, holding)]
        code = 128 + self._signal if self._signal else verdict.code or 1
        return replace(verdict, code=code, report="\n".join(lines))

    def _left(self, job: SshJob, holding: Iterable[Connection]) -> list[str]:
        names = ", ".join(each.host.label for each in self._connections if each in holding)
        line = f"Any files that it wrote are left in {job.results} on {names}."
        return [line] if names and job.destination else []

    def _fetch(self, job: SshJob, destination: Path, verdict: Verdict) -> Verdict:
        staging = destination.with_name(f".{destination.name}-incoming")
        parts = [str(staging / str(index)) for index in range(len(self._connections))]

        def fetch(connection: Connection, part: str) -> None:
            connection.send("fetch")
            try:
                transfer.receive(io.BufferedReader(connection), [part])
                self._hosts.inbox.put((connection, {"kind": "fetched"}))
            except (Problem, OSError) as error:
                self._hosts.inbox.put((connection, {"kind": "problem", "text": str(error)}))

        pool, code = ThreadPoolExecutor(len(parts)), 1
        try:
            for connection, part in zip(self._connections, parts, strict=True):
                pool.submit(fetch, connection, part)
            why = self._hosts.listed(self._hosts.collect(self._connections, None)[1])
            if not why:
                transfer.merge(parts, str(destination), _LOG.warning)
                for connection in self._connections:
                    connection.send("received")
                return verdict
        except OSError as error:
            why = f" {error}"
        except Stopped as ended:
            why, code = " it was stopped.", 128 + ended.by
        finally:
            for connection in self._connections:
                connection.hang_up()
            pool.shutdown()
            shutil.rmtree(staging, ignore_errors=True)
        lines = [f"{job.task} failed to bring its results back:{why}"]
        lines += self._left(job, self._connections)
        return replace(verdict, code=code, report="\n".join(lines))
