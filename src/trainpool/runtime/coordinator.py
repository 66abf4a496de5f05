"""The primary's view of the group: it starts each round and gives the one verdict."""

from __future__ import annotations

import contextlib
import errno
import queue
import socket
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from . import failures, hangs, network
from .errors import Problem
from .failures import Failure, name_ranks
from .link import NOT_OURS, Link, Message
from .logs import say
from .processes import in_thread
from .verdict import Verdict
from .work import Job

PROTOCOL = 1
# How long an echo waits for its cause, which may still be unwinding its stack.
_SETTLE_S = 5.0
# Between SIGTERM and SIGKILL when the group is broken, and so cannot save anyway.
STOP_S = 3.0
# A machine that is still dialling gets this long to hear that the job is over.
_LINGER_S = 2.0


@dataclass
class _Member:
    link: Link
    ready: Message | None = None


@dataclass
class _Round:
    number: int
    nprocs: list[int]
    running: set[int]
    progress_at: float = field(default_factory=time.monotonic)
    failures: list[Failure] = field(default_factory=list)
    returned: set[int] = field(default_factory=set)
    stop_at: float | None = None
    stopping: bool = False
    stacks: dict[int, str] = field(default_factory=dict)
    stacks_due: set[int] | None = None
    # Set where the round ends for a reason other than a failure of a rank or machine.
    ending: Verdict | None = None


class Coordinator:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._inbox: queue.SimpleQueue[tuple[Link, Message]] = queue.SimpleQueue()
        self._members: dict[int, _Member] = {}
        self._index_of: dict[Link, int] = {}
        self._round: _Round | None = None
        self._restarts = 0
        self._world_size = 0
        self._last_report = ""
        self._fatal: Verdict | None = None
        self._verdict: Verdict | None = None
        self._said: set[str] = set()
        self._begin_joining()
        self._server = self._listen() if job.seat.replicas > 1 else None
        # The primary's own replica joins like any other, through a private pair of sockets.
        self.own_end, other_end = socket.socketpair()
        Link(other_end, self._receive)
        self.thread = in_thread(self._run)

    def _listen(self) -> socket.socket:
        seat = self._job.seat
        try:
            server = network.reserve(seat.loopback, seat.port)
            server.listen(1024)
        except OSError as error:
            why = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise Problem(
                f"the primary cannot listen on port {seat.port}: {why}. "
                "Stop the program that holds it, or choose another port."
            ) from None
        in_thread(self._accept, server)
        return server

    def _accept(self, server: socket.socket) -> None:
        while server.fileno() >= 0:
            try:
                Link(server.accept()[0], self._receive, self._job.silence_s)
            except OSError:
                time.sleep(0.1)

    def _receive(self, link: Link, message: Message) -> None:
        self._inbox.put((link, message))

    def _run(self) -> None:
        try:
            while self._verdict is None:
                self._take_one()
                if self._verdict is None:
                    self._watch(self._round) if self._round else self._await_members()
        except Exception:  # Were this thread to die unseen, every machine would wait for ever.
            self._end(Verdict(1, f"trainpool's runtime failed:\n{traceback.format_exc()}"))
        unheard = len(self._members) < self._job.seat.replicas and not self._world_size
        since = time.monotonic()
        while time.monotonic() - since < _LINGER_S and (self._members or unheard):
            self._take_one()
        if self._server:
            with contextlib.suppress(OSError):
                self._server.shutdown(socket.SHUT_RDWR)
            self._server.close()

    def _take_one(self) -> None:
        try:
            link, message = self._inbox.get(timeout=0.1)
        except queue.Empty:
            return
        index = self._index_of.get(link)
        if index is None:
            self._on_newcomer(link, message)
        elif message["kind"] == "lost":
            self._on_lost(index, message["reason"])
        elif self._verdict is None:
            handler: Callable[[int, Message], None] = getattr(self, f"_on_{message['kind']}")
            handler(index, message)

    def _on_newcomer(self, link: Link, message: Message) -> None:
        job, index = self._job, message.get("index")
        if message["kind"] == "lost":
            if message["reason"] == NOT_OURS:
                self._say_once(f"ignored a stranger on port {job.seat.port}")
            return
        identity = [message.get(key) for key in ("kind", "protocol", "job", "replicas")]
        if identity != ["hello", PROTOCOL, job.id, job.seat.replicas] or not (
            type(index) is int and 0 <= index < job.seat.replicas
        ):
            self._say_once("turned away a machine of another job")
            link.send("refused", task=job.task, replicas=job.seat.replicas)
            link.finish()
        elif index in self._members or (index == 0) != (link.socket.family == socket.AF_UNIX):
            link.send("taken")
            link.finish()
        else:
            self._members[index], self._index_of[link] = _Member(link), index
            link.send("welcome")
            if self._verdict:
                link.send("verdict", verdict=asdict(self._verdict))

    def _on_lost(self, index: int, reason: str) -> None:
        del self._index_of[self._members.pop(index).link]
        if self._verdict:
            return
        failure = Failure(index, None, f"the machine was lost: {reason}")
        if index == 0:
            # The primary was told to stop. The others wait for the platform to bring it back.
            self._verdict = Verdict(1)
            for member in self._members.values():
                member.link.finish()
        elif self._round and index in self._round.running:
            self._note(self._round, failure)
            self._finish(self._round, index)
        elif not self._round and not self._job.policy.max_restarts:
            self._end(Verdict(1, f"{self._job.task} failed on {failure.place}: {failure.summary}"))

    def _on_ready(self, index: int, message: Message) -> None:
        self._members[index].ready = message

    def _on_progress(self, _index: int, _message: Message) -> None:
        if self._round:
            self._round.progress_at = time.monotonic()

    def _on_failed(self, _index: int, message: Message) -> None:
        if self._round:
            self._note(self._round, Failure(**message["failure"]))

    def _on_done(self, index: int, message: Message) -> None:
        if self._round:
            self._round.returned.update(message["returned"])
            self._finish(self._round, index)

    def _on_stacks(self, index: int, message: Message) -> None:
        if self._round and self._round.stacks_due:
            self._round.stacks.update({int(r): text for r, text in message["stacks"].items()})
            self._round.stacks_due.discard(index)

    def _on_leaving(self, index: int, message: Message) -> None:
        """A machine was told to stop, or met a fault that no restart can cure."""
        verdict = Verdict(message["code"], message["report"])
        self._members[index].ready = None
        if message["fatal"] or not self._job.policy.max_restarts:
            self._fatal = self._fatal or verdict
        if self._round:
            if not self._round.failures:
                self._round.ending = self._round.ending or verdict
            self._stop(self._round, message["grace_s"])
        elif self._fatal:
            self._end(self._fatal)
        else:
            self._members[index].link.send("again")

    def _begin_joining(self) -> None:
        self._joining_since = time.monotonic()
        self._next_reminder_s = 5.0

    def _await_members(self) -> None:
        job = self._job
        ready = [member.ready for _, member in sorted(self._members.items()) if member.ready]
        if len(ready) == job.seat.replicas:
            self._start(ready)
            return
        waited_s = time.monotonic() - self._joining_since
        if waited_s > job.policy.join_timeout_s:
            report = (
                f"{job.task} failed: after {job.policy.join_timeout_s:g} s (join_timeout) it was "
                f"still waiting for {self._missing()}. Check that machine's log, and that it "
                f"can reach {job.seat.address}."
            )
            self._end(Verdict(1, "\n".join(filter(None, [self._last_report, report]))))
        elif waited_s > self._next_reminder_s and len(self._members) < job.seat.replicas:
            self._next_reminder_s = min(2 * waited_s, waited_s + 60)
            say(f"waiting for {self._missing()}")

    def _missing(self) -> str:
        absent = set(range(self._job.seat.replicas)) - set(self._members)
        busy = {index for index, member in self._members.items() if not member.ready}
        states = [(absent, "not connected"), (busy, "setting up")]
        return " and ".join(f"{name_ranks(who, 'replica')} ({how})" for who, how in states if who)

    def _start(self, ready: list[Message]) -> None:
        versions = {str(offer["torch"]).partition("+")[0]: n for n, offer in enumerate(ready)}
        if len(versions) > 1:
            listed = ", ".join(f"replica {n} has {version}" for version, n in versions.items())
            report = f"the machines run different versions of torch: {listed}"
            self._end(Verdict(1, f"{self._job.task} failed: {report}. Install the same on all."))
            return
        # A restarted primary knows nothing of earlier rounds; the others remember.
        self._restarts = max(offer["round"] for offer in ready)
        nprocs = [offer["nproc"] for offer in ready]
        self._world_size = sum(nprocs)
        self._round = _Round(self._restarts, nprocs, set(self._members))
        # The primary's ranks use the address at which the others found it.
        reached_at = [offer["primary"] for offer in ready[1:]] or [network.LOOPBACK]
        host = next((h for h in reached_at if not network.is_loopback(h)), reached_at[0])
        hosts = [host] + [offer["host"] for offer in ready[1:]]
        self._broadcast(
            "start",
            round=self._restarts,
            nprocs=nprocs,
            hosts=[host if network.is_loopback(own) else own for own in hosts],
            ports=[offer["ports"] for offer in ready],
            store_port=ready[0]["port"],
            checkpoints=ready[0]["checkpoints"],
        )
        for member in self._members.values():
            member.ready = None

    def _watch(self, current: _Round) -> None:
        now, limit_s = time.monotonic(), self._job.policy.hang_timeout_s
        if current.stopping:
            return
        if current.stop_at is not None:
            if now >= current.stop_at:
                self._stop(current, STOP_S)
        elif current.stacks_due is not None:
            if not current.stacks_due & current.running:
                returned = dict.fromkeys(current.returned, hangs.RETURNED)
                report = hangs.report(self._job.task, limit_s or 0, {**returned, **current.stacks})
                current.ending = Verdict(1, report)
                self._stop(current, STOP_S)
        elif limit_s and now - current.progress_at > limit_s:
            current.stacks_due = set(current.running)
            self._broadcast("dump")

    def _note(self, current: _Round, failure: Failure) -> None:
        current.failures.append(failure)
        if current.ending:
            return  # Others may be using their grace period.
        if not failure.echo:
            self._stop(current, STOP_S)
        elif current.stop_at is None:
            current.stop_at = time.monotonic() + _SETTLE_S

    def _stop(self, current: _Round, grace_s: float) -> None:
        current.stopping = True
        self._broadcast("stop", grace_s=min(grace_s, self._job.policy.grace_period_s))

    def _finish(self, current: _Round, index: int) -> None:
        current.running.discard(index)
        if current.running:
            return
        self._round = None
        verdict = self._judge(current)
        limit = self._job.policy.max_restarts
        if verdict.code == 0 or self._fatal or current.number >= limit:
            self._end(verdict)
            return
        self._last_report = verdict.report
        say(f"{verdict.report}\n[trainpool] restarting all ranks ({current.number + 1} of {limit})")
        self._broadcast("again")
        self._begin_joining()

    def _judge(self, current: _Round) -> Verdict:
        task = self._job.task
        if len(current.returned) == sum(current.nprocs) and not current.failures:
            try:
                self._job.work.publish()
            except (Problem, OSError) as error:
                self._fatal = Verdict(1, f"{task} failed to publish its outputs: {error}")
                return self._fatal
            return Verdict(0)
        if current.ending or not current.failures:
            return self._fatal or current.ending or Verdict(1, f"{task} was stopped")
        cause = failures.root_cause(current.failures)
        report = failures.report(task, current.failures, current.nprocs, current.returned)
        return Verdict(cause.code, report, rank=cause.rank)

    def _end(self, verdict: Verdict) -> None:
        self._verdict = replace(verdict, restarts=self._restarts, world_size=self._world_size)
        # Saved before anyone hears it: a local run restarts a replica that ends without one.
        if self._job.record_dir:
            with contextlib.suppress(OSError):
                self._verdict.save(self._job.record_dir)
        self._broadcast("verdict", verdict=asdict(self._verdict))

    def _broadcast(self, kind: str, **fields: Any) -> None:
        for member in self._members.values():
            member.link.send(kind, **fields)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)
