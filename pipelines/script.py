"""An existing torchrun script as a pipeline step."""

from pathlib import Path

from kfp import dsl
from kfp.dsl import Dataset, Input, Metrics, Output

from trainpool.components import script_component

train = script_component(
    "fit.py",
    source=Path(__file__).with_name("regression"),
    args=["--data", "{dataset}", "--out", "{model}"],
    parameters={"steps": 100, "lr": 0.1},
)


@dsl.component(base_image="python:3.11-slim")
def make_rows(rows: Output[Dataset]) -> None:
    """Points near the plane z = 2x - 3y + 1."""
    import json
    import random

    draw = random.Random(0).gauss
    points = [(draw(0, 1), draw(0, 1)) for _ in range(200)]
    with open(rows.path, "w") as file:
        json.dump([(x, y, 2 * x - 3 * y + 1 + draw(0, 0.1)) for x, y in points], file)


@dsl.component(base_image="python:3.11-slim")
def read_loss(metrics: Input[Metrics]) -> float:
    return float(metrics.metadata["loss"])


@dsl.pipeline
def script(steps: int = 100, lr: float = 0.1) -> float:
    trained = train(dataset=make_rows().output, steps=steps, lr=lr)
    loss: float = read_loss(metrics=trained.outputs["metrics"]).output
    return loss
