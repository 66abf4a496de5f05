"""Listing runs, following logs, and what reporting and watching cost a training."""

import json
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import (
    OURS,
    PROGRAMS,
    RUNS,
    figures,
    medians,
    output,
    peak_mb,
    row,
    seconds,
)
from tests.rigs.kubeflow_api import Pipelines
from tests.rigs.processes import ROOT


def _first_run() -> Path:
    output(OURS / "trainpool", "run", PROGRAMS / "three_tasks.py")
    return Path(".trainpool/runs/0001").absolute()


def listing() -> Iterator[str]:
    first = _first_run()
    for count in (100, 10_000):
        for number in range(1, count + 1):
            (folder := Path(f"{count}/.trainpool/runs/{number:04}")).mkdir(parents=True)
            shutil.copy(first / "run.json", folder)

    def lists(count: int) -> None:
        said = output("/usr/bin/env", "-C", count, OURS / "trainpool", "runs", "--json")
        assert int(json.loads(said)["runs"][0]["id"]) == count

    found = medians({"few": seconds(lists, 100), "many": seconds(lists, 10_000)})
    yield row("`runs` over 10,000 local runs", found["many"], "100 runs", found["few"], 2)


def following() -> Iterator[str]:
    log = min(_first_run().glob("*/output.log"))
    megabyte = b"[rank 0] step 1234  loss 0.123456  " + b"x" * 64 + b"\n"
    megabyte *= 10_000

    def peak(megabytes: int) -> float:
        with open(log, "wb") as file:
            file.writelines([megabyte] * megabytes)
        script = f'test "$("$0" logs last -f | grep -c x$)" = {megabytes * 10_000}'
        return peak_mb("sh", "-c", script, OURS / "trainpool")

    yield row("`logs -f` over 1 GB, peak memory", peak(1000), "10 MB", peak(10), 1.1, "MB")


def waiting() -> Iterator[str]:
    def lag(run_s: float) -> float:
        with Pipelines() as api:
            api.states, ended = ["RUNNING"], []

            def end() -> None:
                ended.append(time.monotonic())
                api.states = ["SUCCEEDED"]

            threading.Timer(run_s, end).start()
            config = "-c", ROOT / "config/kubeflow.yaml", f"--set=kubeflow.host={api.url}"
            output(OURS / "trainpool", "submit", ROOT / "pipelines/digits.py", *config, "--wait")
            return time.monotonic() - ended[0]

    # Long enough for the polls to be at their slowest, and ending at each point between two.
    worst = max(lag(15 + 0.3 * number) for number in range(6))
    yield row("`submit --wait` ends after its run, the worst of 6", worst, "limit", 3, 1)


def metrics() -> Iterator[str]:
    def ratio() -> float:
        program = PROGRAMS / "in_turns.py"
        said = output(OURS / "trainpool", "launch", "--nproc-per-node=2", program, "metrics")
        return figures(said, "ratio")[0]

    found = medians({"ratio": ratio}, RUNS)["ratio"]
    yield row("Throughput with a metric on every step", 100 * found, "none", 100, -0.99, "%")
