"""Start, find and end the processes that belong to this one, and no others."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from .. import variables

_PR_SET_CHILD_SUBREAPER = 36
# A process stuck in a driver never dies; do not wait for it for ever.
_KILL_WAIT_S = 5.0
# A process that sets no handlers in this long gets its signal all the same.
_START_WAIT_S = 10.0
# The exit codes of whatever a stop signal has ended.
STOP_CODES = tuple(128 + number for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM))
T = TypeVar("T")
_held: list[int] = []


class Process(NamedTuple):
    pid: int
    group: int


def in_thread(function: Callable[..., Any], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def module_command(module: str, python: str = sys.executable, site: bool = True) -> list[str]:
    """The command that calls `main()` of another module of the runtime, such as `ranks.agent`.

    Without `site` it sees no installed package, and starts sooner. The guard never needs any.
    """
    package = __name__.removesuffix(".system.processes")
    root = os.path.abspath(__file__)
    for _ in __name__.split("."):
        root = os.path.dirname(root)
    # The working directory comes off the path: a user's queue.py must not shadow Python's.
    code = f"import sys;sys.path[:]=[*filter(None,sys.path),{root!r}]\n"
    flags = "-c" if site and module != "system.guard" else "-Sc"
    return [python, flags, f"{code}from {package}.{module} import main;main()"]


def adopt_orphans() -> None:
    """Keep even daemonised grandchildren below this process, where they can be found."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(root: int) -> list[Process]:
    """The living processes below `root`. Empty on a system without /proc."""
    children: dict[int, list[tuple[Process, bool]]] = {}
    for name in _candidates(root):
        if name.isdigit():
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                stat = file.read().rpartition(b")")[2].split()
                # A leader shows as a zombie while its other threads still run.
                alive = stat[0] != b"Z" or int(stat[17]) > 1
                process = Process(int(name), int(stat[2]))
                children.setdefault(int(stat[1]), []).append((process, alive))
    found, parents = [], [root]
    while parents:
        for process, alive in children.pop(parents.pop(), []):
            parents.append(process.pid)
            if alive:
                found.append(process)
    return found


def _candidates(root: int) -> list[str]:
    """Where the kernel lists children, the rest of the machine need not be read."""
    if not os.path.exists("/proc/thread-self/children"):
        return os.listdir("/proc") if os.path.isdir("/proc") else []
    found = [str(root)]
    for pid in found:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with (
                    contextlib.suppress(OSError),
                    open(f"/proc/{pid}/task/{thread}/children") as file,
                ):
                    found += file.read().split()
    return found


def send(pids: Iterable[int], number: int) -> None:
    """Signal processes, or groups where negative, that may have ended already."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_descendants(root: int) -> None:
    deadline = time.monotonic() + _KILL_WAIT_S
    # Look again after each pass, since a process may fork between the look and the kill. And
    # look twice: a list of children can skip one while another is being reaped.
    while (found := descendants(root) or descendants(root)) and time.monotonic() < deadline:
        send((process.pid for process in found), signal.SIGKILL)
        time.sleep(0.005)


def on_stop_signal(action: Callable[[int], None]) -> dict[int, Any]:
    """Returns the earlier handlers. Under nohup, a hang-up is meant to be ignored."""
    earlier: dict[int, Any] = {
        number: signal.signal(number, lambda received, _: action(received))
        # SIGTERM comes last, since `await_handlers` takes it for all.
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    }
    for _ in range(len(_held)):
        action(_held.pop(0))
    return earlier


def hold_stop_signals() -> None:
    """Keep them for the next call of `on_stop_signal`."""
    on_stop_signal(_held.append)


def await_handlers(pid: int) -> None:
    """Until a process has called `on_stop_signal`, or has ended.

    Before that, Python turns SIGINT into an exception, which an import can swallow.
    """
    deadline = time.monotonic() + _START_WAIT_S
    with contextlib.suppress(OSError, KeyError):
        while time.monotonic() < deadline:
            with open(f"/proc/{pid}/status", errors="replace") as file:
                caught = {line[:6]: line[7:] for line in file}["SigCgt"]
            if int(caught, 16) >> (signal.SIGTERM - 1) & 1:
                return
            time.sleep(0.01)


def heeding_signals(function: Callable[[], T]) -> T:
    """Call a function that waits, while the main thread stays free to run signal handlers.

    A signal that comes just before a wait, or to another thread, does not end that wait.
    """
    results: list[T] = []
    errors: list[BaseException] = []

    def call() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)

    thread = in_thread(call)
    while thread.is_alive():
        thread.join(0.1)
    if errors:
        raise errors[0]
    return results[0]


def on_parent_death(action: Callable[[], None]) -> None:
    """Call `action` when the parent that holds this process's lifeline is gone."""

    def watch() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 1024):
                pass
        action()

    if os.environ.pop(variables.LIFELINE, None):
        in_thread(watch)


def shell_code(code: int) -> int:
    """A return code as a shell would report it."""
    return 128 - code if code < 0 else code


def signal_name(code: int) -> str | None:
    """The signal behind a return code, also where a shell has turned it into 128 + N."""
    try:
        return signal.Signals(shell_code(code) - 128).name
    except ValueError:
        return None


def describe_exit(code: int) -> str:
    name = signal_name(code)
    if name is None:
        return f"exited with code {code}"
    return f"killed by {name}" + (f" (exit code {code})" if code > 0 else "")
