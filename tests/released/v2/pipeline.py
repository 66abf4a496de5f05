"""The source of the files beside it. None of them may be edited."""

from kfp import dsl

from trainpool.components import script_component


@dsl.component(base_image="python:3.11", packages_to_install=["PyYAML"])
def train(steps: int) -> dict:
    import os

    return {"result": steps * int(os.environ["WORLD_SIZE"]), "mode": os.environ["MODE"]}


script = script_component("script.py", args=["{metrics}"], name="script")


@dsl.pipeline
def released(steps: int = 1) -> dict:
    script()
    return train(steps=steps).output


# It is so long that the runtime is carried in parts. The exit task has its own in its command.
@dsl.pipeline
def sweep(steps: int = 1, items: list = list(range(45))):
    with dsl.ParallelFor(items):
        train(steps=steps)
    with dsl.ExitHandler(script()):
        dsl.importer("unused", dsl.Dataset)
