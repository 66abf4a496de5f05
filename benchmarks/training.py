"""The general training component."""

from collections.abc import Iterator

from benchmarks.measure import OURS, PEERS, PROGRAMS, RUNS, figures, medians, output, row


def throughput() -> Iterator[str]:
    program = PROGRAMS / "transformer.py"
    settings = ["--set=distributed_training.tasks.train.nproc_per_node=2"]
    found = medians(
        {
            "ours": lambda: min(
                figures(output(OURS / "trainpool", "run", program, *settings), "rate")
            ),
            "hand": lambda: min(
                figures(
                    output(PEERS / "torchrun", "--nproc-per-node=2", "--tee=1", program), "rate"
                )
            ),
        },
        2 * RUNS - 1,
    )
    what = "Throughput, general component, 2 ranks"
    yield row(what, found["ours"], "hand-written DDP", found["hand"], -0.98, "rows/s")


def checkpoint_stall() -> Iterator[str]:
    said = output(
        OURS / "trainpool", "launch", "--nproc-per-node=2", PROGRAMS / "save.py", 3 * RUNS
    )
    blocked, whole = (
        {name: figures(said, f"{name} {kind}")[0] for name in ("none", "ours", "theirs")}
        for kind in ("blocked", "whole")
    )
    yield row(
        "Stall per checkpoint, 150 MB", blocked["ours"], "synchronous", blocked["theirs"], 0.3
    )
    ours, theirs = (whole[name] - whole["none"] for name in ("ours", "theirs"))
    yield row("The same, with the slowing of the next steps", ours, "synchronous", theirs)
