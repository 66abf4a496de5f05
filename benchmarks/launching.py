"""Starting, restarting and ending groups of ranks."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.measure import (
    OURS,
    PEERS,
    PROGRAMS,
    RUNS,
    figures,
    free_port,
    medians,
    output,
    row,
    seconds,
)

JOIN = PROGRAMS / "join.py"


def bare(size: int) -> str:
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [
        subprocess.Popen(
            [sys.executable, JOIN],
            env={**os.environ, **shared, "RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in range(size)
    ]
    said = b"".join(rank.communicate()[0] for rank in ranks).decode()
    assert not any(rank.returncode for rank in ranks)
    return said


def start_to_exit() -> Iterator[str]:
    for size in (2, 4):
        ours = [OURS / "trainpool", "launch", "--nproc-per-node", size]
        torchrun = [PEERS / "torchrun", "--nproc-per-node", size]
        commands = {
            "ours": [*ours, JOIN],
            "torchrun": [*torchrun, JOIN],
            "torchrun's fork mode": [*torchrun, "--run-path", "--start-method=fork", JOIN],
            "accelerate": [
                PEERS / "accelerate",
                "launch",
                "--multi_gpu",
                "--num_processes",
                size,
                JOIN,
            ],
            "TorchX": [
                PEERS / "torchx",
                "run",
                "-s",
                "local_cwd",
                "dist.ddp",
                "-j",
                f"1x{size}",
                "--script",
                JOIN,
            ],
        }

        def joins(command: list[object], size: int = size) -> None:
            assert output(*command).count("joined: ") == size, command

        found = medians({name: seconds(joins, command) for name, command in commands.items()})
        what, held = f"`launch`, start to exit, {size} ranks", size == 2
        yield row(what, found["ours"], "torchrun", found["torchrun"], 0.8 if held else 0)
        for peer in list(commands)[2:]:
            yield row("The same", found["ours"], peer, found[peer])
        # These two differ by less than single runs do, so they get more.
        direct = [*ours, "--launcher", "direct", JOIN]
        pair = {"bare": seconds(bare, size), "direct": seconds(joins, direct)}
        found = medians(pair, 6 * RUNS + 1)
        yield row(
            "The same with `--launcher direct`",
            found["direct"],
            "bare processes",
            found["bare"],
            1.1 if held else 0,
        )


def restart() -> Iterator[str]:
    def ours(launcher: str) -> float:
        shape = [
            "--replicas",
            2,
            "--nproc-per-node",
            2,
            "--max-restarts",
            1,
            "--launcher",
            launcher,
        ]
        said = output(OURS / "trainpool", "launch", *shape, JOIN, "fail once")
        return max(figures(said, "joined")) - figures(said, "fault")[0]

    def floor() -> float:
        since = time.time()
        return max(figures(bare(4), "joined")) - since

    found = medians(
        {"bare": floor, **{name: partial(ours, name) for name in ("torchrun", "direct")}},
        2 * RUNS - 1,
    )
    for name in ("torchrun", "direct"):
        yield row(
            f"Fault to all joined again, 2x2, `{name}`",
            found[name],
            "bare processes",
            found["bare"],
            1.2,
        )


def many_replicas() -> Iterator[str]:
    def run(replicas: int) -> None:
        fail_once = '[ "$RANK $TORCHELASTIC_RESTART_COUNT" != "1 0" ]'
        options = [
            "--replicas",
            replicas,
            "--launcher",
            "direct",
            "--max-restarts",
            1,
            "--no-python",
        ]
        assert "(1 of 1)" in output(OURS / "trainpool", "launch", *options, "sh", "-c", fail_once)

    found = medians({"few": seconds(run, 32), "many": seconds(run, 256)})
    yield row(
        "Join, verdict and one restart, 256 replicas",
        found["many"],
        "32 replicas",
        found["few"],
        10,
    )
