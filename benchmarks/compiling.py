"""Compiling, rewriting, and the commands' own start."""

import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from kfp import compiler, dsl

import trainpool
from benchmarks.measure import OURS, PROGRAMS, RUNS, medians, output, peak_mb, row, seconds

CONFIG = {
    "target": "vertex",
    "distributed_training": {"enabled_for_node_names": "*", "replicas": 4},
}


@dsl.component(base_image="python:3.11")
def train(number: int) -> int:
    return number


def pipeline_of(count: int, component: Callable[[], Any] = lambda: train) -> Any:
    @dsl.pipeline
    def many() -> None:
        for number in range(count):
            component()(number=number)

    return many


def stock(count: int, component: Callable[[], Any] = lambda: train) -> None:
    compiler.Compiler().compile(pipeline_of(count, component), f"stock-{count}.yaml")


def hundred_tasks() -> Iterator[str]:
    warnings.simplefilter("ignore")
    from google_cloud_pipeline_components.v1.custom_job import (
        create_custom_training_job_from_component,
    )

    wrapped = create_custom_training_job_from_component(train, replica_count=4)
    found = medians(
        {
            "ours": seconds(lambda: trainpool.compile(pipeline_of(100), CONFIG, "ours.yaml")),
            "stock": seconds(stock, 100),
            "wrapper": seconds(stock, 100, lambda: wrapped),
        }
    )
    yield row("Compile 100 tasks, all Vertex jobs", found["ours"], "stock kfp", found["stock"], 1)
    yield row("The same", found["ours"], "Google's wrapper, made once", found["wrapper"])


def thousand_tasks() -> Iterator[str]:
    settings = ["--target=vertex", "--set=distributed_training.tasks.*.replicas=4"]

    command = [OURS / "trainpool", "compile", *settings, "-o", "ours.yaml"]
    cases = {}
    for count in (100, 1000):
        stock(count)
        cases[f"time {count}"] = seconds(
            trainpool.compile, f"stock-{count}.yaml", CONFIG, os.devnull
        )
        cases[f"peak {count}"] = lambda count=count: peak_mb(*command, f"stock-{count}.yaml")
    found = medians(cases)
    what = "Rewrite 1,000 tasks of YAML"
    yield row(f"{what}, in process", found["time 1000"], "100 tasks", found["time 100"], 12)
    yield row(f"{what}, peak memory", found["peak 1000"], "100 tasks", found["peak 100"], 12, "MB")


def help_text() -> Iterator[str]:
    found = medians({name: seconds(output, OURS / name, "--help") for name in ("trainpool", "kfp")})
    yield row("`trainpool --help`", found["trainpool"], "`kfp --help`", found["kfp"], 0.4)


def local_run() -> Iterator[str]:
    program = PROGRAMS / "three_tasks.py"
    ours, theirs = (
        seconds(output, OURS / "trainpool", "run", program),
        seconds(output, OURS / "python", program),
    )
    found = medians({"ours": ours, "stock": theirs}, 3 * RUNS)
    yield row(
        "Three local tasks, none selected", found["ours"], "stock kfp.local", found["stock"], 1
    )
