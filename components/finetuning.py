"""Fine-tuning of Hugging Face language models and classifiers, which hands the model back."""

from typing import Any, NamedTuple, Optional

from kfp.dsl import HTML, ClassificationMetrics, Dataset, Input, Metrics, Model, Output

from trainpool.components import builder
from trainpool.components.recipe_inputs import with_recipe
from trainpool.planning.images import TORCH_IMAGE

PACKAGES = [
    "torch>=2.6",
    "transformers>=4.56",
    "peft>=0.17",
    "datasets>=3",
    "pyarrow>=15",
    "openpyxl>=3.1",
    "bitsandbytes>=0.48",
    "sentencepiece",
    "protobuf",
]
_FOLDERS = ["training", "training/trackers", "llm", "llm/data", "llm/model"]
_NOT_NEEDED = ["training/user_model", "training/samples", "training/streams"]
_FOR_CLASSIFIERS = ["classifier", "labelled", "data/labels"]
_FOR_CAUSAL = ["causal", "model/sft", "model/head", "model/last_block", "model/attention"]
_SHARED_ARGS = """\
        dataset: A file of rows, or a folder of them. Give this or `data`; an empty file is none.
        eval_dataset: The held-out rows. Default: a folder's own, or `eval_fraction` of the rows.
        base_model: A name on the Hub, a folder, `s3://` or `gs://`.
        revision: A branch, tag or commit on the Hub.
        data: A file, a folder, `s3://`, `gs://`, or a Hub dataset as `NAME` or `NAME:CONFIG`.
        split: The split of a folder or a Hub dataset to train on.
        eval_fraction: The share of the rows that is held out.
        lora_rank: The rank of the adapters.
        lora_alpha: Their scale is this over the rank.
        lora_dropout: On the adapters' input.
        export_uri: An empty folder, `s3://` or `gs://` that also gets the model.
        gradient_checkpointing: Always use less memory and more time. Default: only if needed.
        eval_every_steps: Above 0, also measure the held-out loss this often.
        compile: `on`, `off`, or `auto` to use `torch.compile` for a long run on GPUs.
"""
_RECIPE = {"global_batch_size": 16, "schedule": "linear", "max_grad_norm": 1.0, "precision": "auto"}


@with_recipe("loader_workers", args=_SHARED_ARGS, **_RECIPE, learning_rate=0.0002)
def finetune_causal(
    model: Output[Model],
    metrics: Output[Metrics],
    report: Output[HTML],
    dataset: Optional[Input[Dataset]] = None,  # noqa: UP045
    eval_dataset: Optional[Input[Dataset]] = None,  # noqa: UP045
    base_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    revision: str = "",
    data: str = "",
    split: str = "train",
    text_column: str = "",
    prompt_column: str = "",
    completion_column: str = "",
    messages_column: str = "",
    eval_fraction: float = 0.1,
    max_length: int = 0,
    lora_rank: int = 16,
    lora_alpha: int = 32,
    lora_dropout: float = 0.05,
    target_modules: list = [],  # type: ignore[type-arg]  # noqa: B006
    merge: bool = False,
    export_uri: str = "",
    samples: int = 3,
    gradient_checkpointing: bool = False,
    prompt_template: str = "",
    method: str = "lora",
    eval_every_steps: int = 0,
    compile: str = "auto",
) -> NamedTuple("Outputs", [("loss_before", float), ("loss_after", float)]):  # type: ignore[valid-type]
    """Fine-tune a causal language model.

    Args:
        text_column: Plain text, all of which is learned. Default: `text`.
        prompt_column: Text that the completion follows directly. Default: `prompt`.
        completion_column: The answer to the prompt. Default: `completion`.
        messages_column: A chat, whose assistant turns are learned. Default: `messages`.
        max_length: Above 0, longer rows are cut to this many tokens. With 0, each must fit whole.
        target_modules: The layers to adapt. Default: every linear one but the output.
        merge: Give whole weights in place of an adapter.
        samples: Held-out rows to generate from for the report.
        prompt_template: Makes the prompt from columns, such as `{title}: {body}`.
        method: `lora`, `qlora` for adapters on a 4-bit model, or `full` to train every weight.
        model: A PEFT adapter or whole weights, with the tokenizer.
        metrics: The two losses, steps, rows, `tokens_per_second` and `peak_memory_gib`.
        report: The loss curves, and samples before and after.

    Returns:
        loss_before: The base model's mean loss on a token of the held-out answers.
        loss_after: The same for `model`, as it is loaded from its files.
    """
    inputs = dict(locals())
    from trainpool.components.llm import importing

    with importing():
        from trainpool.components.llm.causal import CausalRun

    facts = CausalRun.start(inputs)
    return facts["loss_before"], facts["loss_after"]


@with_recipe("loader_workers", args=_SHARED_ARGS, **_RECIPE, learning_rate=0.00005, epochs=3)
def finetune_classes(
    model: Output[Model],
    metrics: Output[Metrics],
    confusion_matrix: Output[ClassificationMetrics],
    report: Output[HTML],
    dataset: Optional[Input[Dataset]] = None,  # noqa: UP045
    eval_dataset: Optional[Input[Dataset]] = None,  # noqa: UP045
    base_model: str = "google-bert/bert-base-uncased",
    revision: str = "",
    data: str = "",
    split: str = "train",
    text_column: str = "",
    label_column: str = "",
    prompt_template: str = "",
    eval_fraction: float = 0.1,
    max_length: int = 0,
    method: str = "full",
    lora_rank: int = 16,
    lora_alpha: int = 32,
    lora_dropout: float = 0.05,
    target_modules: list = [],  # type: ignore[type-arg]  # noqa: B006
    export_uri: str = "",
    gradient_checkpointing: bool = False,
    eval_every_steps: int = 0,
    compile: str = "auto",
) -> NamedTuple("Outputs", [("accuracy", float), ("f1", float)]):  # type: ignore[valid-type]
    """Fine-tune an encoder or a causal language model to give each text one label.

    Args:
        text_column: The text to classify. Default: `text`.
        label_column: Its label, as a name or a number. Default: `label`.
        prompt_template: Makes the text from columns, such as `{title}: {body}`.
        max_length: Above 0, longer texts are cut to this many tokens. With 0, each must fit whole.
        method: `full` to train every weight, `lora`, or `qlora` for adapters on a 4-bit model.
        target_modules: The layers to adapt. Default: every linear one but the classifier's own.
        model: Whole weights with the labels' names, and the tokenizer.
        metrics: Accuracy, F1, losses, steps, rows, `tokens_per_second` and `peak_memory_gib`.
        confusion_matrix: A row for each true label, and a column for each predicted one.
        report: The loss curves and the confusion matrix.

    Returns:
        accuracy: The share of the held-out rows that get the right label.
        f1: The mean of the labels' F1 scores on those rows (macro F1).
    """
    inputs = dict(locals())
    from trainpool.components.llm import importing

    with importing():
        from trainpool.components.llm.classifier import ClassifierRun

    facts = ClassifierRun.start(inputs)
    return facts["accuracy"], facts["f1"]


def _component(function: Any, name: str, folders: list[str], others: list[str]) -> Any:
    """Room in a pipeline is scarce, so each travels without the other's modules."""
    without = [*_NOT_NEEDED, *(f"llm/{module}" for module in others)]
    files = builder.own_modules(*folders, without=[f"{each}.py" for each in without])
    return builder.make_component(
        function, name, files, code=name, base_image=TORCH_IMAGE, packages_to_install=PACKAGES
    )


finetune = _component(finetune_causal, "finetune", [*_FOLDERS, "llm/chat"], _FOR_CLASSIFIERS)
finetune_classifier = _component(finetune_classes, "finetune_classifier", _FOLDERS, _FOR_CAUSAL)
