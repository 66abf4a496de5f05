"""Run one replica on each host, and bring their results back."""

from __future__ import annotations

import io
import logging
import os
import queue
import shutil
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainpool.hosts.checking import Needs, check
from trainpool.hosts.connection import Access, Connection
from trainpool.hosts.connections import Connections, Stopped
from trainpool.runtime import carrying, parcel, variables
from trainpool.runtime.entry import peer_timeout_s
from trainpool.runtime.errors import Problem
from trainpool.runtime.verdict import Verdict

_LOG = logging.getLogger("trainpool")
# How long the others get to reach a verdict by themselves once a host has failed.
_CONCLUDE_S = 7.0


@dataclass(frozen=True)
class Errand:
    """What each host does. Paths are the hosts', but for `destination` and the files' sources."""

    task: str
    # A module of the runtime, and its arguments.
    entry: str
    arguments: Sequence[str]
    # The folder that is made for this errand, and removed after it.
    folder: str
    roots: Sequence[str]
    files: Sequence[parcel.Entry]
    results: str
    destination: Path | None
    cwd: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    max_restarts: int = 0
    # Whether a file that differs from an earlier replica's is kept under another name.
    keep_both: bool = False


def new_folder(access: Access) -> str:
    """One path for all hosts, so that every rank sees the same."""
    return os.path.join(access.work_dir, f"trainpool-{os.urandom(8).hex()}")


class HostGroup:
    """One run of one errand."""

    def __init__(self, hosts: Connections) -> None:
        self._hosts, self._links = hosts, hosts.links
        self._address = ""
        self._signal = 0

    def run(self, needs: Needs, errand: Errand) -> Verdict:
        try:
            self._address = check(self._hosts, needs)
            files = parcel.Parcel(errand.files)
            for link in self._links:
                link.send(
                    "copy", files, folder=errand.folder, roots=errand.roots, results=errand.results
                )
            _, problems = self._hosts.collect(self._links, None)
            if problems:
                return Verdict(1, f"{errand.task} failed to start:{self._hosts.listed(problems)}")
            verdict = self._train(errand)
            if verdict.code or not errand.destination:
                return verdict
            return self._fetch(errand, errand.destination, verdict)
        except Stopped as ended:
            return Verdict(128 + ended.by, f"{errand.task} was stopped by {ended.by.name}.")

    def _start(self, errand: Errand) -> None:
        for index, link in enumerate(self._links):
            env = {**errand.env, variables.REPLICA: f"{index} {self._address}"}
            env.setdefault(variables.PEER_TIMEOUT, str(peer_timeout_s()))
            link.send(
                "run",
                task=errand.task,
                entry=errand.entry,
                arguments=errand.arguments,
                env=env,
                cwd=errand.cwd,
                # A lone replica that was killed has nobody to rejoin.
                max_restarts=errand.max_restarts * (len(self._links) > 1),
            )

    def _train(self, errand: Errand) -> Verdict:
        self._start(errand)
        verdicts: dict[Connection, Verdict] = {}
        lost: dict[Connection, str] = {}
        holding, deadline = set(self._links), None
        while verdicts.keys() | lost.keys() != set(self._links):
            try:
                link, message = self._hosts.inbox.get(
                    timeout=deadline and max(deadline - time.monotonic(), 0)
                )
            except queue.Empty:
                break
            if link is None:
                self._signal = message["number"]
                for each in self._links:
                    each.send("signal", number=self._signal)
                if self._signal != signal.SIGTERM:
                    deadline = deadline or time.monotonic() + _CONCLUDE_S
                continue
            if message["kind"] == "ended":
                verdicts[link] = Verdict(**message["verdict"])
                holding -= set() if message["has_results"] else {link}
            else:
                lost.setdefault(link, message["text"])
            if (link in lost or verdicts[link].code) and self._signal != signal.SIGTERM:
                deadline = deadline or time.monotonic() + _CONCLUDE_S
        return self._judge(errand, verdicts, lost, holding)

    def _judge(
        self,
        errand: Errand,
        verdicts: Mapping[Connection, Verdict],
        lost: Mapping[Connection, str],
        holding: set[Connection],
    ) -> Verdict:
        # Only the primary's verdict has a world size; others may be a lone machine's view.
        heard = sorted(
            verdicts.values(), key=lambda verdict: (not verdict.code, not verdict.world_size)
        )
        verdict = next(iter(heard), Verdict(1))
        if not verdict.code and not lost and len(verdicts) == len(self._links):
            return verdict
        lines = [verdict.report] if verdict.report else []
        for link, text in lost.items():
            place = f"replica {self._links.index(link)} ({link.host.label})"
            lines.append(f"{errand.task} failed on {place}: the connection to it was lost: {text}")
        lines = [*(lines or [f"{errand.task} was stopped."]), *self._left(errand, holding)]
        code = 128 + self._signal if self._signal else verdict.code or 1
        return replace(verdict, code=code, report="\n".join(lines))

    def _left(self, errand: Errand, holding: Iterable[Connection]) -> list[str]:
        names = ", ".join(link.host.label for link in self._links if link in holding)
        line = f"Any files that it wrote are left in {errand.results} on {names}."
        return [line] if names and errand.destination else []

    def _fetch(self, errand: Errand, destination: Path, verdict: Verdict) -> Verdict:
        staging = destination.with_name(f".{destination.name}-incoming")
        parts = [str(staging / str(index)) for index in range(len(self._links))]

        def fetch(link: Connection, part: str) -> None:
            link.send("fetch")
            try:
                parcel.receive(io.BufferedReader(link), [part])
                self._hosts.inbox.put((link, {"kind": "fetched"}))
            except (Problem, OSError) as error:
                self._hosts.inbox.put((link, {"kind": "problem", "text": str(error)}))

        pool, code = ThreadPoolExecutor(len(parts)), 1
        try:
            for link, part in zip(self._links, parts, strict=True):
                pool.submit(fetch, link, part)
            why = self._hosts.listed(self._hosts.collect(self._links, None)[1])
            if not why:
                carrying.merge(parts, str(destination), _LOG.warning, errand.keep_both)
                for link in self._links:
                    link.send("received")
                return verdict
        except OSError as error:
            why = f" {error}"
        except Stopped as ended:
            why, code = " it was stopped.", 128 + ended.by
        finally:
            for link in self._links:
                link.hang_up()
            pool.shutdown()
            shutil.rmtree(staging, ignore_errors=True)
        lines = [f"{errand.task} failed to bring its results back:{why}"]
        return replace(
            verdict, code=code, report="\n".join(lines + self._left(errand, self._links))
        )
