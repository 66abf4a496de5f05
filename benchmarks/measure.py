"""Time things in turn, so that a slow minute of the machine hits all of them alike."""

import gc
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROGRAMS = Path(__file__).with_name("programs")
OURS, PEERS = Path(sys.executable).parent, ROOT / "build" / "peers" / "bin"
RUNS = int(os.environ.get("RUNS", "5"))


def medians(cases: Mapping[str, Callable[[], float]], runs: int = RUNS) -> dict[str, float]:
    """The first round fills the caches, and is not counted."""
    rounds = [{name: case() for name, case in cases.items()} for _ in range(runs + 1)][1:]
    return {name: statistics.median(found[name] for found in rounds) for name in cases}


def output(*command: object) -> str:
    env = {**os.environ, "PATH": f"{Path(str(command[0])).parent}:{os.environ['PATH']}"}
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def seconds(function: Callable[..., object], *arguments: object) -> Callable[[], float]:
    def timed() -> float:
        # Or this case would pay for the garbage of the one before.
        gc.collect()
        since = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - since

    return timed


def peak_mb(*command: object) -> float:
    # Through a small process, or the child would inherit this process's own peak.
    code = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    code += "print('peak:', resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    return figures(output(OURS / "python", "-c", code, *command), "peak")[0] / 1024


def figures(text: str, label: str) -> list[float]:
    return [float(line.split()[-1]) for line in text.splitlines() if f"{label}: " in line]


def free_port() -> int:
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return int(holder.getsockname()[1])


def row(
    what: str, ours: float, other: str, theirs: float, limit: float = 0, unit: str = "s"
) -> str:
    """A negative limit is a lower bound."""
    ratio, target = ours / theirs, ""
    if limit:
        met = ratio >= -limit if limit < 0 else ratio <= limit
        bound = f"at least {-limit:g}" if limit < 0 else f"at most {limit:g}"
        target = f"{bound}: {'met' if met else '**missed**'}"
    own, others = (f"{n:,.0f} {unit}" if n >= 1000 else f"{n:.3g} {unit}" for n in (ours, theirs))
    return f"| {what} | {own} | {other}: {others} | {ratio:.2f} | {target} |"
