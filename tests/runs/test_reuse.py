"""`run --cache` and `retry` reuse what is unchanged, and nothing else."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import trainpool
from tests.rigs import processes
from tests.rigs.processes import overrides
from tests.rigs.project import write_files
from trainpool import InputError, RunFailed
from trainpool.runtime.step import sameness

PIPELINE = """\
from kfp import dsl

@dsl.component(base_image="python:3.11")
def prepare(rows: str, data: dsl.Output[dsl.Dataset]):
    import cleaning
    open(data.path, "w").write(cleaning.clean(open(rows).read()))

@dsl.component(base_image="python:3.11")
def train(data: dsl.Input[dsl.Dataset], steps: int, hf_token: str) -> str:
    import os, pathlib
    saved = pathlib.Path(os.environ["TRAINPOOL_CHECKPOINT_DIR"], "step")
    start = int(saved.read_text()) if saved.exists() else 0
    if os.environ.get("BREAK"):
        if os.environ["RANK"] == "0":
            saved.write_text(str(start + 2))
            raise ValueError("broken")
        return ""
    return f"{open(data.path).read()} {start}-{steps} on {os.environ['WORLD_SIZE']}"

@dsl.pipeline
def training(rows: str = "rows.txt", steps: int = 5, hf_token: str = "") -> str:
    return train(data=prepare(rows=rows).output, steps=steps, hf_token=hf_token).output
"""
CONFIG = "distributed_training: {enabled_for_node_names: train, launcher: direct}"


@pytest.fixture(autouse=True)
def project(workplace, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    helpers = {"cleaning.py": "from words import clean", "words.py": "clean = str.upper"}
    write_files(".", {"p.py": PIPELINE, "rows.txt": "a", "trainpool.yaml": CONFIG, **helpers})


def outcome(result):
    return result.outputs["Output"], [name for name, task in result.tasks.items() if task.cached]


def cached(**parameters):
    return outcome(trainpool.run("p.py", None, parameters, cache=True))


def fail(monkeypatch, action):
    with monkeypatch.context() as patched, pytest.raises(RunFailed, match="broken"):
        patched.setenv("BREAK", "1")
        action()


def test_the_cache_skips_only_what_is_unchanged():
    trainpool.run("p.py")
    assert cached() == ("A 0-5 on 1", ["prepare", "train"])
    assert cached(steps=6) == ("A 0-6 on 1", ["prepare"])
    # A run owns what it has reused.
    shutil.rmtree(".trainpool/runs/0001")
    last = trainpool.run("p.py", cache=True)
    assert outcome(last) == ("A 0-5 on 1", ["prepare", "train"])
    os.remove(last.tasks["prepare"].outputs["data"].uri)
    # The same bytes again, so the training stands.
    assert cached() == ("A 0-5 on 1", ["train"])
    Path("rows.txt").write_text("b")
    assert cached() == ("B 0-5 on 1", [])
    Path("words.py").write_text("clean = str.lower")
    assert cached() == ("b 0-5 on 1", [])
    Path("p.py").write_text(PIPELINE.replace(" on ", " over "))
    assert cached() == ("b 0-5 over 1", ["prepare"])
    Path("p.py").write_text(PIPELINE.replace("rows).o", "rows).set_caching_options(False).o"))
    assert cached() == ("b 0-5 on 1", ["train"])


def test_a_large_output_is_the_same_in_the_run_that_reuses_it(monkeypatch):
    monkeypatch.setattr(sameness, "_MOST_BYTES", 0)
    fail(monkeypatch, lambda: trainpool.run("p.py"))
    assert outcome(trainpool.retry("1")) == ("A 2-5 on 1", ["prepare"])
    assert cached() == ("A 2-5 on 1", ["prepare", "train"])


def test_the_cache_follows_the_source_and_the_variables():
    write_files("code", {"data.json": "1"})
    config = ["trainpool.yaml", {"distributed_training": {"source": "code"}}]
    trainpool.run("p.py", config)
    Path("code/data.json").write_text("2")
    assert outcome(trainpool.run("p.py", config, cache=True))[1] == ["prepare"]
    config.append({"distributed_training": {"env": {"MODE": "fast"}}})
    assert outcome(trainpool.run("p.py", config, cache=True))[1] == ["prepare"]


def test_a_retry_resumes_at_another_size_with_the_runs_own_settings(monkeypatch):
    token = {"hf_token": "hf_" + "madeUp12" * 3}
    fail(monkeypatch, lambda: trainpool.run("p.py", None, {"steps": 9, **token}))
    with pytest.raises(InputError, match=r"Add --param hf_token=\.\.\."):
        trainpool.retry("last")
    two = {"distributed_training": {"replicas": 2}}
    fail(monkeypatch, lambda: trainpool.retry("last", two, token))
    result = trainpool.retry("last", None, token)
    assert outcome(result) == ("A 4-9 on 2", ["prepare"]) and result.retry_of == "0002"
    options = [*overrides(replicas=3), "--param", f"hf_token={token['hf_token']}", "--json"]
    again = processes.trainpool("retry", "1", *options).ends_with(0)
    assert again.json["outputs"] == {"Output": "A 2-9 on 3"}


def test_a_retry_does_not_resume_from_other_data_or_code(monkeypatch, caplog):
    fail(monkeypatch, lambda: trainpool.run("p.py"))
    Path("rows.txt").write_text("b")
    assert outcome(trainpool.retry("1")) == ("B 0-5 on 1", [])
    Path("rows.txt").write_text("a")
    Path("p.py").write_text(PIPELINE.replace(" on ", " over "))
    assert outcome(trainpool.retry("1")) == ("A 0-5 over 1", ["prepare"])
    said = [record.getMessage() for record in caplog.records if "afresh" in record.msg]
    assert "as its input data changed" in said[0] and "as its code changed" in said[1]


def test_a_retry_asks_for_a_pipeline_that_no_file_names(monkeypatch):
    import runpy

    pipeline = runpy.run_path("p.py")["training"]
    fail(monkeypatch, lambda: trainpool.run(pipeline))
    with pytest.raises(InputError, match="--pipeline FILE"):
        trainpool.retry("last")
    assert outcome(trainpool.retry("last", pipeline=pipeline)) == ("A 2-5 on 1", ["prepare"])


def test_a_run_leaves_the_callers_setuptools_working():
    script = (
        "import trainpool\n"
        "from tests.samples.pipelines import report\n"
        "trainpool.run(report, {}, {'value': 1})\n"
        "import distutils.core, setuptools\n"
    )
    processes.Started(
        [sys.executable, "-c", script], {"PYTHONPATH": str(processes.ROOT)}
    ).ends_with(0)
