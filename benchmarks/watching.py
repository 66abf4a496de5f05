"""What watching the ranks costs, how soon a slow one is named, and that no other is."""

import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import OURS, PROGRAMS, figures, medians, output, row

# These do not follow $RUNS: the targets are stated for them.
SLOW_RUNS, EVEN_RUNS = 4, 20
MINUTE = 60
PACED = [OURS / "trainpool", "launch", "--replicas=2", "--nproc-per-node=2", PROGRAMS / "paced.py"]
NAMED = re.compile(r"warning: rank (\d+) .* holds the others up")


def cost(of: str, what: str) -> Iterator[str]:
    def ratio() -> float:
        program = PROGRAMS / "in_turns.py"
        said = output(OURS / "trainpool", "launch", "--nproc-per-node=2", program, of)
        return figures(said, "ratio")[0]

    found = medians({"ratio": ratio})["ratio"]
    yield row(f"Throughput while {what}", 100 * found, "without", 100, -0.99, "%")


def slow_rank() -> Iterator[str]:
    def named_after(rank: int) -> float:
        """From the command's start. It is infinite where the wrong rank is named, or none."""
        since, finish = time.perf_counter(), Path("finish")
        command = [*PACED, str(2 * MINUTE), str(rank)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as running:
            assert running.stderr
            named = next((int(m[1]) for line in running.stderr if (m := NAMED.search(line))), None)
            taken = time.perf_counter() - since
            finish.touch()
            rest = running.stderr.read()
        finish.unlink()
        assert running.returncode == 0, rest
        return taken if named == rank and not NAMED.search(rest) else float("inf")

    worst = max(map(named_after, range(SLOW_RUNS)))
    what = f"A rank 30% slower than three others is named, the worst of {SLOW_RUNS} runs"
    yield row(what, worst, "limit", MINUTE, 1)


def even_ranks() -> Iterator[str]:
    quiet = sum(not NAMED.search(output(*PACED, MINUTE)) for _ in range(EVEN_RUNS))
    yield row("Even runs of a minute that name no rank", quiet, "all", EVEN_RUNS, -1, "runs")
