"""Classify the UCI handwritten digits (E. Alpaydin and C. Kaynak), which scikit-learn ships."""

from typing import Any, NamedTuple

from kfp import dsl
from kfp.dsl import Dataset, Input, Metrics, Model, Output

from trainpool.components.builder import PYTHON_IMAGE, TORCH_IMAGE
from trainpool.components.from_functions import training_component


@dsl.component(base_image=PYTHON_IMAGE, packages_to_install=["scikit-learn", "safetensors"])
def load_digits(
    train_set: Output[Dataset], test_set: Output[Dataset], test_fraction: float = 0.2, seed: int = 0
) -> None:
    """Split the 1,797 images of 8 by 8 pixels.

    Args:
        test_fraction: The share of the rows that is held out.
        seed: Decides which rows those are.
        train_set: A safetensors file with `images` and `labels`.
        test_set: The held-out rows, in the same form.
    """
    from safetensors.numpy import save_file
    from sklearn import datasets, model_selection

    images, labels = datasets.load_digits(return_X_y=True)
    parts = model_selection.train_test_split(
        range(len(labels)), test_size=test_fraction, random_state=int(seed), stratify=labels
    )
    for artifact, rows in zip((train_set, test_set), parts):  # noqa: B905
        pixels = (images[rows] / 16).astype("float32", order="C")
        save_file({"images": pixels, "labels": labels[rows]}, artifact.path)
        artifact.metadata["rows"] = len(rows)


def classifier() -> Any:
    from torch import nn

    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))


def read_rows(path: str) -> Any:
    from safetensors.torch import load_file
    from torch.utils.data import TensorDataset

    data = load_file(path)
    return TensorDataset(data["images"], data["labels"])


def classification_loss(model: Any, batch: Any) -> Any:
    from torch.nn.functional import cross_entropy

    images, labels = batch
    logits = model(images)
    accuracy = (logits.argmax(1) == labels).double().mean()
    return {"loss": cross_entropy(logits, labels), "accuracy": accuracy}


train_digits = training_component(
    model=classifier,
    dataset=read_rows,
    loss=classification_loss,
    defaults={
        "epochs": 20,
        "learning_rate": 0.01,
        "schedule": "cosine",
        "checkpoint_every_steps": 100,
    },
)


@dsl.component(
    base_image=TORCH_IMAGE,
    packages_to_install=["torch>=2.4", "safetensors"],
    additional_funcs=[classifier, read_rows, classification_loss],
)
def evaluate_digits(
    model: Input[Model],
    dataset: Input[Dataset],
    metrics: Output[Metrics],
) -> NamedTuple("Outputs", [("accuracy", float), ("loss", float)]):  # type: ignore[valid-type]
    """Measure a trained classifier, in one process.

    Args:
        model: What `train_digits` exported.
        dataset: Rows that it was not trained on.
        metrics: The accuracy and the loss.

    Returns:
        accuracy: The share of rows that it gets right.
        loss: The mean cross-entropy.
    """
    from safetensors.torch import load_file

    network = classifier().requires_grad_(False)
    network.load_state_dict(load_file(f"{model.path}/model.safetensors"))
    measured = classification_loss(network, read_rows(dataset.path)[:])
    for name, value in measured.items():
        metrics.log_metric(name, float(value))
    return float(measured["accuracy"]), float(measured["loss"])


# Configs and results know its task by this name, as they know `train_digits` by `train`.
evaluate_digits.name = evaluate_digits.component_spec.name = "evaluate"
# The image refuses KFP's pip install without this.
evaluate_digits.component_spec.implementation.container.env = {"PIP_BREAK_SYSTEM_PACKAGES": "1"}
