"""A worker's way to the primary: wait out a late machine, but not a wrong one."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable

from .coordinator import PROTOCOL
from .errors import Problem
from .link import CLOSED, Link, Message
from .logs import say
from .work import Job


def say_hello(link: Link, job: Job) -> None:
    seat = job.seat
    link.send("hello", protocol=PROTOCOL, job=job.id, index=seat.index, replicas=seat.replicas)


class Dialler:
    """Tries until the primary says "welcome". From then on, messages go to `deliver`."""

    def __init__(self, job: Job, deliver: Callable[[Link, Message], None]) -> None:
        self._job = job
        self._deliver = deliver
        self._taken_since: float | None = None

    def dial(self) -> None:
        job, since = self._job, time.monotonic()
        reminder_s, pause_s = 5.0, 0.02
        while obstacle := self._try():
            waited_s = time.monotonic() - since
            if waited_s > job.policy.join_timeout_s:
                raise Problem(
                    f"after {job.policy.join_timeout_s:g} s (join_timeout) it was still waiting "
                    f"for the primary at {job.seat.address}: {obstacle}."
                )
            if waited_s > reminder_s:
                reminder_s = min(2 * waited_s, waited_s + 60)
                say(f"waiting for the primary (replica 0) at {job.seat.address}: {obstacle}")
            time.sleep(pause_s)
            pause_s = min(0.5, pause_s * 1.3)

    def _try(self) -> str | None:
        seat = self._job.seat
        try:
            connection = socket.create_connection((seat.host, seat.port), timeout=5)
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

        def receive(link: Link, message: Message) -> None:
            if not answers:
                answers.append(message)
                answered.set()
            if answers[0]["kind"] == "welcome":
                self._deliver(link, message)
            else:
                link.finish()

        say_hello(Link(connection, receive, self._job.silence_s), self._job)
        if not answered.wait(2 * self._job.silence_s):
            return {"kind": "lost", "reason": "it never answered"}
        return answers[0]

    def _understand(self, answer: Message) -> str | None:
        seat = self._job.seat
        if answer["kind"] == "welcome":
            return None
        if answer["kind"] == "taken":
            # After a restart, the primary may not have noticed yet that the old one is gone.
            self._taken_since = self._taken_since or time.monotonic()
            obstacle = f"another machine has joined as replica {seat.index}"
            if time.monotonic() - self._taken_since > 2 * self._job.silence_s:
                raise Problem(f"{obstacle}. Give each machine its own number.")
            return obstacle
        if answer["kind"] == "refused":
            raise Problem(
                f"the primary at {seat.address} belongs to another job ({answer.get('task')}, on "
                f"{answer.get('replicas')} replicas). Start the same command on every machine, "
                "or give this job its own port."
            )
        # A proxy accepts and then hangs up for as long as the primary is not there.
        if answer.get("reason") == CLOSED:
            return "something there accepts the connection and closes it"
        raise Problem(
            f"the program at {seat.address} is not a trainpool primary "
            f"({answer.get('reason', 'it gave an unknown answer')}). Check the address, or choose "
            "a free port."
        )
