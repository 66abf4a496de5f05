"""One replica's part: set up, join, run each attempt, and obey the primary's verdict."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import socket
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import Any

from ..errors import Problem
from ..ranks import rank_env
from ..ranks.attempt import Attempt
from ..ranks.failures import Failure
from ..ranks.launchers import Launch
from ..specs.verdict import ABSENT, PRIMARY_LOST, STOPPED, TIMEOUT, UNSHARED, Verdict
from ..specs.workload import Environment, ReplicaSpec
from ..system import gpus, network, processes
from ..system.channel import Channel, Message
from ..system.secrets import hidden_text
from .coordinator import STOP_S, Coordinator
from .join import Connector, JoinTimeout, say_hello

_TICK_S = 0.1
_INTERRUPT_GRACE_S = 5.0


class Replica:
    """Every event arrives through one queue, so the handlers need no locks."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self._spec = spec
        self._inbox: queue.SimpleQueue[tuple[Channel | None, Message]] = queue.SimpleQueue()
        self._primary: Channel | None = None
        self._addresses = {"host": network.LOOPBACK, "primary": network.LOOPBACK}
        self._environment: Environment | None = None
        self._checkpoints: Message | None = None
        self._agent: Channel | None = None
        self._agent_process: subprocess.Popen[bytes] | None = None
        self._idle: Message | None = None
        self._offered = False
        self._attempt: Attempt | None = None
        self._next_attempt = self._spent = 0
        self._lost_primary = ""
        self._leaving: Message | None = None
        self._leave_by = float("inf")
        self._verdict: Verdict | None = None
        self._ended = threading.Event()
        self._deadline = time.monotonic() + (spec.policy.timeout_s or float("inf"))

    def run(
        self, watch_parent: Callable[[Callable[[], None]], None] = processes.on_parent_death
    ) -> Verdict:
        """`watch_parent` arranges a call for when whatever started this replica is gone."""
        spec = self._spec
        processes.adopt_orphans()
        processes.on_stop_signal(lambda number: self._post("signal", number=number))
        watch_parent(lambda: self._post("orphaned"))
        coordinator = Coordinator(spec) if spec.topology.index == 0 else None
        if coordinator:
            say_hello(Channel(coordinator.own_end, self._receive), spec)
        else:
            self._in_background(Connector(spec, self._receive).connect, "unreachable")
        self._in_background(self._prepare, "problem")
        try:
            return self._loop()
        finally:
            self._ended.set()
            self._end_agent()
            if self._attempt:
                self._attempt.close()
            spec.workload.clean_up()
            if self._primary:
                self._primary.finish()
            if coordinator:
                coordinator.thread.join(2 * STOP_S)

    def _loop(self) -> Verdict:
        next_tick = 0.0
        while self._verdict is None:
            with contextlib.suppress(queue.Empty):
                channel, message = self._inbox.get(timeout=_TICK_S if self._attempt else 1)
                if channel in (None, self._primary, self._agent) or message["kind"] == "welcome":
                    getattr(self, f"_on_{message['kind']}")(channel, message)
            if self._verdict is None and time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK_S
                self._tick()
            self._offer()
        return self._verdict

    def _receive(self, channel: Channel, message: Message) -> None:
        self._inbox.put((channel, message))

    def _post(self, kind: str, **fields: Any) -> None:
        self._inbox.put((None, {"kind": kind, **fields}))

    def _tell(self, kind: str, **fields: Any) -> None:
        if self._primary:
            self._primary.send(kind, **fields)

    def _in_background(self, function: Callable[[], None], on_error: str) -> None:
        def call() -> None:
            try:
                function()
            except (Problem, OSError) as error:
                self._post(on_error, text=str(error), is_late=isinstance(error, JoinTimeout))
            except Exception:  # A thread that died unseen would leave the group waiting.
                self._post(on_error, text=traceback.format_exc())

        processes.in_thread(call)

    def _prepare(self) -> None:
        workload = self._spec.workload
        environment = workload.prepare()
        checkpoints = workload.checkpoints() if self._spec.topology.index == 0 else None
        self._post("prepared", environment=environment, checkpoints=checkpoints)

    def _offer(self) -> None:
        if self._primary and self._idle and not (self._offered or self._leaving):
            self._offered = True
            self._tell(
                "ready",
                attempt=self._next_attempt,
                spent=self._spent,
                nproc=self._spec.nproc,
                checkpoints=self._checkpoints,
                **self._addresses,
                **self._idle,
            )

    def _tick(self) -> None:
        policy, now = self._spec.policy, time.monotonic()
        if now >= self._deadline:
            self._deadline = float("inf")
            report = f"{self._spec.task} failed: it ran for {policy.timeout_s:g} s (timeout)."
            self._leave(Verdict(1, report, cause=TIMEOUT), policy.grace_period_s)
        if self._leaving and now >= self._leave_by:
            self._go()
        if self._attempt and self._agent_process:
            self._heed_refusal()
            self._report(self._attempt.tick(self._agent_process.pid))
            if policy.hang_timeout_s and self._attempt.progressed():
                self._tell("progress")
            if states := self._attempt.new_states():
                self._tell("states", states=states)
            if samples := self._attempt.new_samples():
                self._tell("samples", samples=samples)

    def _heed_refusal(self) -> None:
        if not self._leaving and (text := self._spec.workload.refusal()):
            self._leave(self._blame(text))

    def _report(self, failures: Iterable[Failure]) -> None:
        for failure in failures:
            self._tell("failed", failure=asdict(failure))

    def _blame(self, text: str) -> Verdict:
        task, index = self._spec.task, self._spec.topology.index
        return Verdict(1, f"{task} failed on replica {index}: {hidden_text(text)}")

    # Events from this replica.

    def _on_prepared(self, _channel: None, message: Message) -> None:
        prepared: Environment = message["environment"]
        env = rank_env.for_replica(self._spec, prepared.variables)
        self._environment = replace(prepared, variables=env)
        self._checkpoints = message["checkpoints"] and asdict(message["checkpoints"])
        self._start_agent()
        processes.in_thread(gpus.sample, env, self._ended, self._tell)

    def _on_problem(self, _channel: Channel | None, message: Message) -> None:
        self._leave(self._blame(message["text"]))

    def _on_unreachable(self, _channel: None, message: Message) -> None:
        self._verdict = self._blame(message["text"])
        if message.get("is_late"):
            self._verdict = replace(self._verdict, cause=ABSENT, join_timed_out=True)

    def _on_orphaned(self, _channel: None, _message: Message) -> None:
        self._verdict = self._blame("the program that started it is gone.")
        self._tell("leaving", verdict=asdict(self._verdict), grace_s=0, fatal=True)

    def _on_signal(self, _channel: None, message: Message) -> None:
        name, grace_s = signal.Signals(message["number"]), self._spec.policy.grace_period_s
        preempted = name == signal.SIGTERM
        if not preempted:
            grace_s = 0 if self._leaving else min(grace_s, _INTERRUPT_GRACE_S)
        task, index = self._spec.task, self._spec.topology.index
        report = f"{task} was stopped by {name.name} on replica {index}. No outputs were published."
        self._leave(
            Verdict(128 + name, report, cause=STOPPED, replica=index), grace_s, not preempted
        )
        if not self._primary and not self._attempt and index:
            self._go()

    def _leave(self, verdict: Verdict, grace_s: float = STOP_S, fatal: bool = True) -> None:
        """Ask the primary to end the attempt. Its answer, or failing that the clock, lets us go."""
        self._leaving = {"verdict": asdict(verdict), "grace_s": grace_s, "fatal": fatal}
        self._leave_by = min(self._leave_by, time.monotonic() + grace_s + 2 * STOP_S)
        self._tell("leaving", **self._leaving)
        self._stop_ranks(grace_s)

    def _go(self) -> None:
        if self._leaving:
            rejoin = not self._leaving["fatal"] and self._may_restart
            self._verdict = Verdict(**{**self._leaving["verdict"], "rejoin": rejoin})

    @property
    def _may_restart(self) -> bool:
        policy = self._spec.policy
        return policy.preemptible or max(self._next_attempt, 1) <= policy.max_restarts

    # Events from the primary.

    def _on_welcome(self, channel: Channel, _message: Message) -> None:
        self._primary, self._offered = channel, False
        if self._spec.topology.index:
            with contextlib.suppress(OSError):
                self._addresses = {
                    "host": network.host_of(channel.socket.getsockname()),
                    "primary": network.host_of(channel.socket.getpeername()),
                }
        if self._leaving:
            self._tell("leaving", **self._leaving)

    def _on_start(self, _channel: Channel, start: Message) -> None:
        spec, index, checkpoints = self._spec, self._spec.topology.index, start["checkpoints"]
        self._next_attempt, self._offered = start["attempt"] + 1, False
        if checkpoints and checkpoints["witness"] and not os.path.exists(checkpoints["witness"]):
            text = (
                f"it does not see the primary's files in {checkpoints['folder']}, so it could not "
                "resume. Set checkpoint_dir to a disk that all replicas share, or remove it."
            )
            self._leave(replace(self._blame(text), cause=UNSHARED))
        if self._leaving or not (self._agent and self._environment and self._idle):
            self._tell("done", returned=[])
            return
        self._idle = None
        envs = rank_env.for_attempt(spec, start, self._environment)
        first = sum(start["nprocs"][:index])
        self._attempt = Attempt(spec, start["attempt"], first, envs, self._environment.folder)
        seen_at = self._addresses["primary"]
        launch = Launch(
            command=self._attempt.command,
            run_id=spec.id,
            replica=index,
            nprocs=start["nprocs"],
            master_addr=start["hosts"][0] if network.is_loopback(seen_at) else seen_at,
            master_port=start["store_port"],
            # Every replica is ready, so only a blocked port can make the rendezvous slow.
            timeout_s=max(60.0, 4 * spec.silence_s),
        )
        self._agent.send("launch", launch=launch._asdict())

    def _on_stop(self, _channel: Channel, message: Message) -> None:
        self._stop_ranks(message["grace_s"])

    def _on_dump(self, _channel: Channel, _message: Message) -> None:
        if self._attempt and self._agent_process:
            self._tell("stacks", stacks=self._attempt.stacks(self._agent_process.pid))

    def _on_again(self, _channel: Channel, message: Message) -> None:
        self._spent = message["spent"]
        if self._leaving and not self._leaving["fatal"]:
            self._go()

    def _on_verdict(self, _channel: Channel, message: Message) -> None:
        self._verdict = Verdict(**message["verdict"])

    def _on_lost(self, channel: Channel, message: Message) -> None:
        if channel is self._agent:
            self._on_agent_lost()
            return
        self._primary, self._lost_primary = None, message["reason"]
        if self._attempt:
            self._stop_ranks(self._leaving["grace_s"] if self._leaving else STOP_S)
        else:
            self._carry_on_alone()

    def _carry_on_alone(self) -> None:
        spec = self._spec
        if self._leaving:
            self._go()
        elif not self._may_restart:
            report = f"{spec.task} failed on replica 0: the primary was lost: {self._lost_primary}"
            self._verdict = Verdict(1, report, max(self._next_attempt - 1, 0), cause=PRIMARY_LOST)
        else:
            self._in_background(Connector(spec, self._receive).connect, "unreachable")

    # The agent and its events.

    def _start_agent(self) -> None:
        spec, environment = self._spec, self._environment
        assert environment
        ours, theirs = socket.socketpair()
        scope = "loopback" if spec.topology.loopback else "all"
        arguments = [theirs.fileno(), spec.scratch, spec.policy.launcher, scope, spec.nproc]
        needs_torch = spec.policy.launcher != "direct"
        command = processes.module_command("ranks.agent", environment.python, needs_torch)
        with theirs, open(self._agent_log, "wb") as log:
            self._agent_process = subprocess.Popen(
                [*command, *map(str, arguments)],
                env=environment.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._agent = Channel(ours, self._receive)

    @property
    def _agent_log(self) -> str:
        return os.path.join(self._spec.scratch, "agent.log")

    def _end_agent(self) -> None:
        if self._attempt:
            self._attempt.kill()
        if self._agent_process:
            self._agent_process.kill()
        processes.kill_descendants(os.getpid())
        if self._agent_process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._agent_process.wait(STOP_S)
        self._agent = self._idle = None

    def _on_agent_lost(self) -> None:
        self._end_agent()
        assert self._agent_process
        with open(self._agent_log, errors="replace") as log:
            detail = "".join(log.readlines()[-15:]).rstrip()
        summary = f"its agent {processes.describe_exit(self._agent_process.returncode or 0)}"
        if self._attempt:
            echo = "DistNetworkError" in detail or "DistStoreError" in detail
            self._report([Failure(self._spec.topology.index, None, summary, detail, echo=echo)])
            self._abandon_attempt()
        elif not self._leaving:
            self._leave(self._blame(f"{summary}\n{detail}"))

    def _on_started(self, _channel: Channel, message: Message) -> None:
        if self._attempt:
            self._attempt.on_started(message["pids"])

    def _on_exited(self, _channel: Channel, message: Message) -> None:
        if self._attempt:
            self._heed_refusal()
        if self._attempt:
            self._report(self._attempt.on_exited(message["local_rank"], message["code"]))

    def _on_idle(self, _channel: Channel, message: Message) -> None:
        self._idle = {key: value for key, value in message.items() if key != "kind"}
        self._end_attempt()

    def _stop_ranks(self, grace_s: float) -> None:
        if self._attempt and self._attempt.started:
            self._attempt.stop(grace_s)
        elif self._attempt:
            # The agent may be waiting for a replica that is gone, in a call that nothing ends.
            self._end_agent()
            self._abandon_attempt()

    def _abandon_attempt(self) -> None:
        self._end_attempt()
        if self._may_restart and not self._leaving:
            self._start_agent()

    def _end_attempt(self) -> None:
        if self._attempt:
            ended, self._attempt = self._attempt, None
            ended.close()
            findings = ended.findings()
            try:
                self._spec.workload.after_attempt(len(ended.returned) == self._spec.nproc)
            except (Problem, OSError) as error:
                findings["returned"] = []
                self._leave(self._blame(str(error)))
            self._tell("done", **findings)
            if not self._primary:
                self._carry_on_alone()
