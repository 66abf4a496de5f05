"""Fine-tune a language model on your `data`, or else on requests and their work orders."""

from typing import NamedTuple

from kfp import dsl
from kfp.dsl import Dataset, Output

from trainpool import components


@dsl.component(base_image="python:3.11-slim")
def make_chats(chats: Output[Dataset], data: str = "") -> None:
    """120 made-up chats: every combination of the phrases below. None if there is `data`."""
    import itertools
    import json

    things = ["printer", "projector", "heater", "router", "door lock"]
    rooms = ["kitchen", "lobby", "library", "workshop"]
    faults = {
        "will not turn on": "power",
        "makes a loud noise": "noise",
        "smells of smoke": "safety",
    }
    wordings = ["The {0} in the {1} {2}.", "Please have a look in the {1}, the {0} {2}."]
    with open(chats.path, "w") as file:
        if data:
            return
        for thing, room, fault, wording in itertools.product(things, rooms, faults, wordings):
            messages = [
                {"role": "user", "content": wording.format(thing, room, fault)},
                {"role": "assistant", "content": f"ORDER {faults[fault]} | {thing} | {room}"},
            ]
            print(json.dumps({"messages": messages}), file=file)


class Outputs(NamedTuple):
    loss_before: float
    loss_after: float


@dsl.pipeline
def finetune(
    base_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_steps: int = 30,
    export_uri: str = "",
    data: str = "",
    split: str = "train",
    text_column: str = "",
    prompt_column: str = "",
    completion_column: str = "",
    messages_column: str = "",
    prompt_template: str = "",
    max_length: int = 0,
    report_to: str = "none",
) -> Outputs:
    tuned = components.finetune(
        dataset=make_chats(data=data).output,
        data=data,
        split=split,
        text_column=text_column,
        prompt_column=prompt_column,
        completion_column=completion_column,
        messages_column=messages_column,
        prompt_template=prompt_template,
        max_length=max_length,
        base_model=base_model,
        max_steps=max_steps,
        export_uri=export_uri,
        global_batch_size=4,
        learning_rate=0.001,
        checkpoint_every_steps=5,
        report_to=report_to,
    )
    return Outputs(tuned.outputs["loss_before"], tuned.outputs["loss_after"])
