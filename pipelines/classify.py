"""Fine-tune a classifier on your `data`, or else on made-up reviews, and use it in a later step."""

from typing import NamedTuple

from kfp import dsl
from kfp.dsl import Dataset, Input, Model, Output

from trainpool import components


@dsl.component(base_image="python:3.11-slim")
def make_reviews(reviews: Output[Dataset], data: str = "") -> None:
    """144 made-up reviews: every combination of the phrases below. None if there is `data`."""
    import csv
    import itertools

    things = ["soup", "pizza", "coffee", "service", "terrace", "dessert"]
    verdicts = {
        "1 star": ["awful", "a disaster", "terrible", "the worst in town"],
        "3 stars": ["average", "nothing special", "acceptable", "so-so"],
        "5 stars": ["wonderful", "a delight", "excellent", "the best in town"],
    }
    wordings = ["The {0} was {1}.", "We came for the {0}, and found it {1}."]
    with open(reviews.path, "w", newline="") as file:
        if data:
            return
        table = csv.writer(file)
        table.writerow(["text", "label"])
        for thing, wording, label in itertools.product(things, wordings, verdicts):
            table.writerows([wording.format(thing, said), label] for said in verdicts[label])


@dsl.component(
    base_image="pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime",
    packages_to_install=["transformers>=4.56"],
)
def predict(model: Input[Model], text: str) -> str:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    classifier = AutoModelForSequenceClassification.from_pretrained(model.path)
    tokens = AutoTokenizer.from_pretrained(model.path)(text, truncation=True, return_tensors="pt")
    return str(classifier.config.id2label[int(classifier(**tokens).logits.argmax())])


class Outputs(NamedTuple):
    accuracy: float
    f1: float
    label: str


@dsl.pipeline
def classify(
    base_model: str = "google-bert/bert-base-uncased",
    data: str = "",
    split: str = "train",
    text_column: str = "",
    label_column: str = "",
    epochs: int = 3,
    learning_rate: float = 0.00005,
    export_uri: str = "",
    text: str = "The bread was excellent.",
    report_to: str = "none",
    max_length: int = 0,
) -> Outputs:
    tuned = components.finetune_classifier(
        dataset=make_reviews(data=data).output,
        data=data,
        split=split,
        text_column=text_column,
        label_column=label_column,
        base_model=base_model,
        max_length=max_length,
        epochs=epochs,
        learning_rate=learning_rate,
        export_uri=export_uri,
        report_to=report_to,
    )
    label = predict(model=tuned.outputs["model"], text=text)
    # The image refuses KFP's pip install without this.
    label.set_env_variable("PIP_BREAK_SYSTEM_PACKAGES", "1")
    return Outputs(tuned.outputs["accuracy"], tuned.outputs["f1"], label.output)
