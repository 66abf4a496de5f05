import pytest
from kfp import dsl

import trainpool
from trainpool.ir import loading
from trainpool.ir.outputs import run_outputs
from trainpool.results import TaskExecution
from trainpool.targets.client import described


@dsl.component(base_image="python:3.11")
def train(settings: dict, epochs: int):
    pass


@dsl.pipeline
def sweep(choices: list):
    with dsl.ParallelFor(choices) as settings:
        train(settings=settings, epochs=3)


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({"tag": "é b", "lr": 0.1}, "lr=0.1, tag=é b"),
        ({"tags": ["é"], "text": "a\nb"}, 'tags=["é"], text="a\\nb"'),
        ({"hf_token": "hf_abcdefghijkl"}, "hf_token=(hidden)"),
        ({}, "settings={}"),
    ],
)
def test_an_iteration_over_a_dict_is_labelled_with_its_keys(settings, shown):
    task = next(task for task in loading.load(sweep)[0].tasks if task.name == "train")
    given = {"settings": settings, "epochs": 3}
    execution = TaskExecution(task="train", state="running", index=[1], parameters=given)
    assert described(execution, task).label == f"train[1: {shown}]"


def test_a_field_that_kfps_compiler_loses_is_refused_with_the_remedy():
    @dsl.component(base_image="python:3.11")
    def show(text: str):
        pass

    @dsl.pipeline
    def formatted():
        with dsl.ParallelFor([{"lr": 1}]) as item:
            show(text=f"lr-{item.lr}")

    with pytest.raises(trainpool.InputError, match="lost the field lr of a loop's item"):
        trainpool.plan(formatted, {})


def test_a_submitted_runs_outputs_are_collected_as_a_local_runs_are():
    @dsl.component(base_image="python:3.11")
    def save(model: dsl.Output[dsl.Model]):
        pass

    @dsl.pipeline
    def grid() -> list[dsl.Model]:
        with dsl.ParallelFor([1, 2]), dsl.ParallelFor([3, 4]):
            saved = save()
        return dsl.Collected(saved.output)

    pipeline = loading.from_object(grid)
    path = pipeline.tasks[-1].path
    executions = [
        TaskExecution("save", "succeeded", index=[a, b], outputs={"model": f"{a}{b}"}, path=path)
        for a in (0, 1)
        for b in (0, 1)
    ]
    assert run_outputs(pipeline, executions) == {"Output": ["00", "01", "10", "11"]}
    running = TaskExecution("save", "running", index=[1, 1], path=path)
    assert run_outputs(pipeline, [*executions[:3], running]) == {}
