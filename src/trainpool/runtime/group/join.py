"""A worker's way to the primary: wait out a late replica, but not a wrong one."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable

from ..errors import Problem
from ..specs.workload import ReplicaSpec
from ..system.channel import CLOSED, Channel, Message
from ..system.logs import say
from .coordinator import identity


class JoinTimeout(Problem):
    pass


def say_hello(channel: Channel, spec: ReplicaSpec) -> None:
    channel.send("hello", index=spec.topology.index, **identity(spec))


class Connector:
    """Tries until the primary says "welcome". From then on, messages go to `deliver`."""

    def __init__(self, spec: ReplicaSpec, deliver: Callable[[Channel, Message], None]) -> None:
        self._spec = spec
        self._deliver = deliver
        self._taken_since: float | None = None

    def connect(self) -> None:
        spec, since = self._spec, time.monotonic()
        reminder_s, pause_s = 5.0, 0.02
        while obstacle := self._try():
            waited_s = time.monotonic() - since
            if waited_s > spec.policy.join_timeout_s:
                raise JoinTimeout(
                    f"after {spec.policy.join_timeout_s:g} s (join_timeout) it was still waiting "
                    f"for the primary at {spec.topology.address}: {obstacle}."
                )
            if waited_s > reminder_s:
                reminder_s = min(2 * waited_s, waited_s + 60)
                say(f"waiting for the primary (replica 0) at {spec.topology.address}: {obstacle}")
            time.sleep(pause_s)
            pause_s = min(0.5, pause_s * 1.3)

    def _try(self) -> str | None:
        topology = self._spec.topology
        try:
            connection = socket.create_connection((topology.host, topology.port), timeout=5)
            # With nobody listening, a port on this machine can end up connected to itself.
            if connection.getsockname() == connection.getpeername():
                connection.close()
                raise ConnectionRefusedError
        except socket.gaierror:
            return "its name does not resolve yet"
        except ConnectionRefusedError:
            return "nothing listens there yet"
        except OSError as error:
            return error.strerror or str(error)
        return self._understand(self._greet(connection))

    def _greet(self, connection: socket.socket) -> Message:
        answers: list[Message] = []
        answered = threading.Event()

        def receive(channel: Channel, message: Message) -> None:
            if not answers:
                answers.append(message)
                answered.set()
            if answers[0]["kind"] == "welcome":
                self._deliver(channel, message)
            else:
                channel.finish()

        say_hello(Channel(connection, receive, self._spec.silence_s), self._spec)
        if not answered.wait(2 * self._spec.silence_s):
            return {"kind": "lost", "reason": "it never answered"}
        return answers[0]

    def _understand(self, answer: Message) -> str | None:
        topology = self._spec.topology
        if answer["kind"] == "welcome":
            return None
        if answer["kind"] == "taken":
            # After a restart, the primary may not have noticed yet that the old one is gone.
            self._taken_since = self._taken_since or time.monotonic()
            obstacle = f"another replica has joined as replica {topology.index}"
            if time.monotonic() - self._taken_since > 2 * self._spec.silence_s:
                raise Problem(f"{obstacle}. Give each replica its own number.")
            return obstacle
        if answer["kind"] == "refused":
            raise Problem(
                f"the primary at {topology.address} belongs to another job "
                f"({answer.get('task')}, on {answer.get('replicas')} replicas). Stop that job, or "
                "give this one its own port. With `launch`, every machine needs the same script "
                "and arguments, and by hand the same --job-id."
            )
        # A proxy accepts and then hangs up for as long as the primary is not there.
        if answer.get("reason") == CLOSED:
            return "something there accepts the connection and closes it"
        raise Problem(
            f"the program at {topology.address} is not a trainpool primary "
            f"({answer.get('reason', 'it gave an unknown answer')}). Check the address, or choose "
            "a free port."
        )
