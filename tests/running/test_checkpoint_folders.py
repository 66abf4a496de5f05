from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.pipelines import IMAGE, config


@dsl.component(base_image=IMAGE)
def make(text: str, data: dsl.Output[dsl.Dataset]):
    with open(data.path, "w") as file:
        file.write(text)


@dsl.component(base_image=IMAGE)
def train(rate: float, data: dsl.Input[dsl.Dataset]) -> str:
    import os

    return os.environ["TRAINPOOL_CHECKPOINT_DIR"]


@dsl.pipeline
def once(rate: float = 0.1, text: str = "rows") -> str:
    return train(rate=rate, data=make(text=text).output).output


def folder(parameters=None, pipeline=once, **block):
    return trainpool.run(pipeline, config(launcher="direct", **block), parameters).outputs["Output"]


def test_by_default_it_belongs_to_one_execution():
    first, second = folder(), folder()
    assert "/runs/0001/train/" in first and "/runs/0002/train/" in second


def test_with_checkpoint_dir_a_rerun_finds_it_and_other_inputs_do_not():
    first = folder(checkpoint_dir="saved")
    assert Path(first).parent == Path("saved/train").absolute()
    assert folder(checkpoint_dir="saved", replicas=2) == first
    assert folder({"rate": 0.2}, checkpoint_dir="saved") != first
    assert folder({"text": "other rows"}, checkpoint_dir="saved") != first


def looping(items):
    @dsl.pipeline
    def loop() -> list[str]:
        data = make(text="rows").output
        # The task does not take the item, so its inputs are the same each time.
        with dsl.ParallelFor(items, parallelism=1), dsl.ParallelFor([0]):
            task = train(rate=0.1, data=data)
        return dsl.Collected(task.output)

    return loop


def test_iterations_of_a_loop_never_share_one():
    first, second = folder(pipeline=looping([1, 2]), checkpoint_dir="saved")
    assert first != second
    with pytest.raises(trainpool.InputError, match="repeats an item"):
        folder(pipeline=looping([1, 1]), checkpoint_dir="saved")


def test_identical_executions_at_one_time_do_not_share_one():
    from trainpool.runtime.checkpoints import claim

    assert [claim("saved").folder, claim("saved").folder] == ["saved", "saved-2"]
