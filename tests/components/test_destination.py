"""Of several runs for one `export_uri`, one gets it."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.rigs.processes import ROOT, Started
from tests.rigs.s3 import env
from trainpool.components.llm.destination import Export
from trainpool.components.training.recipe import BadInput


@pytest.fixture(autouse=True)
def model():
    os.mkdir("model")
    for name in ("weights", "config.json"):
        Path("model", name).touch()


def claimed(uri="out"):
    try:
        return Export(uri, in_container=False)
    except BadInput as refusal:
        return str(refusal)


def race(uri):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(claimed, [uri] * 3))
    (winner,) = (each for each in results if isinstance(each, Export))
    assert sum("another run has claimed" in str(each) for each in results) == 2
    winner.copy("model")
    assert "is not empty" in claimed(uri)


def test_of_runs_that_start_together_one_exports():
    race("out")
    assert sorted(os.listdir("out")) == ["config.json", "weights"]


@pytest.mark.slow
@pytest.mark.repeat
def test_so_it_is_on_s3(s3):
    uri = s3.new_store().replace("minio:", "s3:")
    code = f"from {__name__} import race; race({uri!r})"
    Started(s3.host.wrap(["python3", "-c", code]), {**env(), "PYTHONPATH": str(ROOT)}).ends_with(0)
    assert {name for name in s3.objects(uri) if name != "/"} == {"/config.json", "/weights"}


def test_a_dead_runs_claim_lapses_and_it_cannot_export_later():
    paused = claimed()
    os.utime(next(Path("out").iterdir()), (0, time.time() - 200))
    claimed().copy("model")
    with pytest.raises(BadInput, match="out is not empty"):
        paused.copy("model")
    paused.release()


def test_a_restart_takes_over_its_claim_and_its_unfinished_copy(monkeypatch):
    monkeypatch.setenv("TRAINPOOL_CHECKPOINT_DIR", os.getcwd())
    first = claimed()
    os.makedirs("out/config.json")
    with pytest.raises(BadInput, match="cannot write to out"):
        first.copy("model")
    os.rmdir("out/config.json")
    claimed().copy("model")
    first.release()
    assert "out is not empty" in claimed()


def test_places_that_cannot_take_it():
    with pytest.raises(BadInput, match="would vanish with this container"):
        Export("/dev/shm/model", in_container=True)
    assert "is not a folder, s3://" in claimed("hf://model")
    assert "is a file, and is left alone" in claimed("model/weights")
