"""Run one command so that nothing of it outlives this process or its parent."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading

from .. import variables
from . import processes

_GRACE_S = 5.0


def main() -> None:
    command = sys.argv[1:]
    env = {k: v for k, v in os.environ.items() if not k.startswith(variables.PRIVATE)}
    processes.adopt_orphans()
    try:
        child = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, close_fds=False, start_new_session=True
        )
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)

    def kill() -> None:
        processes.send([-child.pid], signal.SIGKILL)
        processes.kill_descendants(os.getpid())

    stopped_by: list[int] = []

    def stop(number: int) -> None:
        stopped_by.append(number)
        processes.send([-child.pid], signal.SIGTERM)
        threading.Timer(_GRACE_S, kill).start()

    processes.on_stop_signal(stop)
    processes.on_parent_death(kill)
    code = processes.heeding_signals(child.wait)
    kill()
    # A command that returns early because it was told to stop has not succeeded.
    os._exit(128 + stopped_by[0] if stopped_by else processes.shell_code(code))
