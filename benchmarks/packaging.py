"""Packing a project, and the room that code takes in a pipeline."""

import os
import subprocess
import sysconfig
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

import trainpool
from benchmarks.compiling import pipeline_of
from benchmarks.measure import OURS, ROOT, medians, peak_mb, row, seconds
from trainpool.components import finetune
from trainpool.packaging import project

BLOCK = {"enabled_for_node_names": "*", "replicas": 4}


def sweep(count: int) -> Any:
    @dsl.pipeline
    def loop() -> None:
        with dsl.ParallelFor(list(range(count))) as seed:
            finetune(data="gs://bucket/rows.jsonl", seed=seed)

    return loop


def sizes() -> Iterator[str]:
    def over_stock(count: int, target: str) -> int:
        config = {"target": target, "distributed_training": BLOCK}
        trainpool.compile(pipeline_of(count), config, "ours.yaml")
        compiler.Compiler().compile(pipeline_of(count), "stock.yaml")
        return os.path.getsize("ours.yaml") - os.path.getsize("stock.yaml")

    for target in ("vertex", "kubeflow"):
        added = (over_stock(101, target) - over_stock(1, target)) / 100 / 1024
        yield row(f"Added to the file by a job, {target.title()}", added, "limit", 6, 1, "KiB")
    config = {"target": "kubeflow", "distributed_training": BLOCK}
    digits = trainpool.plan(ROOT / "pipelines/digits.py", ROOT / "config/kubeflow.yaml")
    for what, plan, limit in (
        ("the digits run", digits, 300),
        ("20 `finetune` jobs in a loop", trainpool.plan(sweep(20), config), 900),
    ):
        assert {archive.route for archive in plan.archives} == {"carried"} and plan.workflow_bytes
        what = f"Workflow of {what}, with no store, estimated"
        yield row(what, plan.workflow_bytes / 1024, "limit", limit, 1, "KiB")


def write_project(folder: str, file_bytes: int) -> None:
    """10,000 files of real source text, from Python's own library, tracked by git."""
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(path.read_bytes() for path in library)
    starts = cycle(range(0, len(text) - file_bytes, file_bytes))
    for number in range(10_000):
        path, start = Path(folder, f"package{number % 100}", f"module{number}.py"), next(starts)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text[start : start + file_bytes])
    for arguments in (["init", "-q"], ["add", "."]):
        subprocess.run(["git", *arguments], cwd=folder, check=True)


def pack(folder: str) -> None:
    listing = project.list_source(Path(folder), [], [])
    assert len(listing.files) == 10_000
    project.pack_source(Path(folder), listing, "project").archive.path.unlink()


def large_project() -> Iterator[str]:
    write_project("large", 10_000)
    write_project("small", 1_000)
    tar = ["tar", "czf", "large.tar.gz", "--exclude=.git", "large"]
    plan = [OURS / "trainpool", "plan", "trainpool.pipelines.starter"]
    source = "--set=distributed_training.tasks.train.source="
    found = medians(
        {
            "ours": seconds(pack, "large"),
            "tar": seconds(subprocess.check_call, tar),
            "peak large": lambda: peak_mb(*plan, f"{source}large"),
            "peak small": lambda: peak_mb(*plan, f"{source}small"),
        }
    )
    what = "Choose and pack 100 MB in 10,000 files"
    yield row(what, found["ours"], "`tar czf`", found["tar"], 1.5)
    yield row("The same, peak memory", found["peak large"], "10 MB", found["peak small"], 1.1, "MB")
