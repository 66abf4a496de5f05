"""Check the hosts together, run one replica on each, and bring their results back."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import queue
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainpool.errors import InputError
from trainpool.hosts.address import split_address
from trainpool.hosts.connection import Access, Connection
from trainpool.hosts.hostfile import Host
from trainpool.runtime import carrying, network, parcel, variables
from trainpool.runtime.entry import peer_timeout_s
from trainpool.runtime.errors import Problem
from trainpool.runtime.link import Message
from trainpool.runtime.verdict import Verdict

_LOG = logging.getLogger("trainpool")
_CHECK_S = 60.0
# How long the others get to reach a verdict by themselves once a host has failed.
_CONCLUDE_S = 7.0


@dataclass(frozen=True)
class Needs:
    torch: bool
    packages: Sequence[str] = ()
    # Pairs of a working directory and a path that must exist from there.
    paths: Sequence[Sequence[str]] = ()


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


class _Ended(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def new_folder(access: Access) -> str:
    """One path for all hosts, so that every rank sees the same."""
    return os.path.join(access.work_dir, f"trainpool-{os.urandom(8).hex()}")


class HostGroup(contextlib.AbstractContextManager["HostGroup"]):
    def __init__(
        self, hosts: Sequence[Host], access: Access, emit: Callable[[int, bytes], None]
    ) -> None:
        self._hosts, self._access, self._emit = hosts, access, emit
        self._inbox: queue.SimpleQueue[tuple[Connection | None, Message]] = queue.SimpleQueue()
        self._links: list[Connection] = []
        self._address = ""
        self._signal = 0

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + 10
        for link in self._links:
            link.hang_up()
        for link in self._links:
            link.wait(deadline - time.monotonic())

    def stop(self, number: int) -> None:
        """Pass a signal on. Safe to call from any thread, and from a signal handler."""
        self._inbox.put((None, {"kind": "signal", "number": number}))

    def run(self, needs: Needs, errand: Errand) -> Verdict:
        try:
            self.check(needs)
            files = parcel.Parcel(errand.files)
            for link in self._links:
                link.send(
                    "copy", files, folder=errand.folder, roots=errand.roots, results=errand.results
                )
            _, problems = self._collect(self._links, None)
            if problems:
                return Verdict(1, f"{errand.task} failed to start:{self._list(problems)}")
            verdict = self._train(errand)
            if verdict.code or not errand.destination:
                return verdict
            return self._fetch(errand, errand.destination, verdict)
        except _Ended as ended:
            return ended.verdict

    def check(self, needs: Needs) -> None:
        """Raise with every problem of every host."""
        chosen, port = split_address(self._access.primary or "")
        for host in self._hosts:
            link = Connection(host, self._access, lambda *pair: self._inbox.put(pair), self._emit)
            own_port = None if self._links or len(self._hosts) == 1 else port or 0
            self._links.append(link)
            link.send(
                "check",
                silence_s=peer_timeout_s(),
                port=own_port,
                requirements=needs.packages,
                paths=needs.paths,
            )
        found, problems = self._collect(self._links, _CHECK_S)
        problems += [(link, text) for link, said in found.items() for text in said["problems"]]
        problems += _torch_problems(found) if needs.torch else []
        primary = found.get(self._links[0], {})
        if primary.get("port"):
            address = chosen or self._find_address(primary["address"])
            self._address = f"{address}:{primary['port']}"
            problems += self._probe([*found.keys() - self._links[:1]], address, primary["port"])
        if problems:
            raise InputError(
                f"the hosts are not ready, so nothing was started:{self._list(problems)}"
            )

    def _find_address(self, connected_at: str) -> str:
        """The address at which its sshd was reached, unless that was through a forwarded port."""
        if connected_at and not network.is_loopback(connected_at):
            return connected_at
        command = self._access.ssh(self._hosts[0], "-G")
        settings = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        found = re.search(r"(?m)^hostname (\S+)", settings)
        return found[1] if found else self._hosts[0].name

    def _probe(self, links: list[Connection], host: str, port: int) -> list[tuple[Connection, str]]:
        for link in links:
            link.send("probe", host=host, port=port)
        found, problems = self._collect(links, _CHECK_S)
        remedy = (
            "Open the ports between the hosts, or name its address with --primary or ssh.primary."
        )
        return problems + [
            (link, f"it cannot reach the first host at {self._address}: {said['why']}. {remedy}")
            for link, said in found.items()
            if said["why"]
        ]

    def _collect(
        self, links: Iterable[Connection], timeout_s: float | None
    ) -> tuple[dict[Connection, Message], list[tuple[Connection, str]]]:
        """One answer from each. With no timeout, the first problem ends the wait."""
        waiting = set(links)
        answers: dict[Connection, Message] = {}
        problems: list[tuple[Connection, str]] = []
        deadline = timeout_s and time.monotonic() + timeout_s
        while waiting and (timeout_s or not problems):
            try:
                link, message = self._inbox.get(
                    timeout=deadline and max(deadline - time.monotonic(), 0)
                )
            except queue.Empty:
                return answers, problems + [(link, "it does not answer.") for link in waiting]
            if link is None:
                name = signal.Signals(message["number"])
                raise _Ended(Verdict(128 + name, f"stopped by {name.name} before training began."))
            if message["kind"] not in ("lost", "problem"):
                answers[link] = message
            elif link in waiting or link in answers:
                problems.append((link, message["text"]))
                answers.pop(link, None)
            waiting.discard(link)
        return answers, problems

    def _start(self, errand: Errand) -> None:
        for index, link in enumerate(self._links):
            env = {**errand.env, variables.REPLICA: f"{index} {self._address or '127.0.0.1:0'}"}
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
                link, message = self._inbox.get(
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
                self._inbox.put((link, {"kind": "fetched"}))
            except (Problem, OSError) as error:
                self._inbox.put((link, {"kind": "problem", "text": str(error)}))

        pool, code = ThreadPoolExecutor(len(parts)), 1
        try:
            for link, part in zip(self._links, parts, strict=True):
                pool.submit(fetch, link, part)
            why = self._list(self._collect(self._links, None)[1])
            if not why:
                carrying.merge(parts, str(destination), _LOG.warning, errand.keep_both)
                for link in self._links:
                    link.send("received")
                return verdict
        except OSError as error:
            why = f" {error}"
        except _Ended as ended:
            why, code = " it was stopped.", ended.verdict.code
        finally:
            for link in self._links:
                link.hang_up()
            pool.shutdown()
            shutil.rmtree(staging, ignore_errors=True)
        lines = [f"{errand.task} failed to bring its results back:{why}"]
        return replace(
            verdict, code=code, report="\n".join(lines + self._left(errand, self._links))
        )

    def _list(self, problems: Iterable[tuple[Connection, str]]) -> str:
        ordered = sorted(problems, key=lambda problem: self._links.index(problem[0]))
        return "".join(
            f"\n  {link.host.place}: {link.host.label}: {text}" for link, text in ordered
        )


def _torch_problems(found: Mapping[Connection, Message]) -> list[tuple[Connection, str]]:
    versions = {link: str(said["torch"]).partition("+")[0] for link, said in found.items()}
    usable = [v for v in versions.values() if [*map(int, re.findall(r"\d+", v)[:2])] >= [2, 4]]
    usual = max(sorted(usable), key=usable.count, default=None)
    problems = []
    for link, version in versions.items():
        python = found[link]["python"]
        if version == "None":
            problems.append((link, f"{python} has no torch. Install it, or name another Python."))
        elif version not in (usual, "unknown"):
            wanted = f"{usual}, as on other hosts" if usual else "2.4 or newer"
            problems.append((link, f"{python} has torch {version}. Install {wanted}."))
    return problems
