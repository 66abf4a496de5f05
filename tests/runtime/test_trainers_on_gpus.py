"""The bundled trainers on two replicas, which under `make test-gpu` may share one GPU."""

import os
import sys

import pytest
from kfp import dsl

import trainpool
from tests.rigs import digits
from tests.rigs.processes import ROOT, Started
from trainpool.components import finetune, finetune_classifier

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.repeat]


def run(pipeline, task, replicas, parameters=None):
    block = {"enabled_for_node_names": task, "replicas": replicas}
    return trainpool.run(pipeline, {"distributed_training": block}, parameters)


def test_digits(on_gpu):
    result = run(digits.PIPELINE, "train", 2, {"epochs": digits.EPOCHS})
    digits.check(result.outputs)
    assert result.tasks["train"].world_size == 2 and bool(result.tasks["train"].gpus) == on_gpu


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [("ddp", "fp32"), ("ddp", "bf16"), ("ddp", "fp16"), ("fsdp", "bf16"), ("fsdp", "fp16")],
)
def test_finetune_learns_as_on_one_rank(strategy, precision, on_gpu):
    from tests.components import tiny_models

    inputs = {"base_model": tiny_models.save("llama"), "data": tiny_models.write_rows(40)}
    inputs |= {"precision": precision, "lora_dropout": 0.0, "merge": strategy == "fsdp"}

    def trained(replicas, **more):
        @dsl.pipeline
        def pipeline():
            finetune(max_steps=3, learning_rate=0.01, global_batch_size=4, **inputs, **more)

        return run(pipeline, "finetune", replicas).tasks["finetune"]

    alone, together = trained(1), trained(2, strategy=strategy)
    assert together.world_size == 2 and bool(together.gpus) == on_gpu
    change = alone.outputs["loss_after"] - alone.outputs["loss_before"]
    assert together.outputs["loss_after"] - together.outputs["loss_before"] == pytest.approx(
        change, rel=0.2
    )


@pytest.mark.parametrize(
    ("method", "precision"), [("lora", "bf16"), ("full", "bf16"), ("lora", "fp32")]
)
def test_compiled_blocks_learn_as_plain_ones(method, precision, on_gpu):
    """Each run also checks its export, with a plain pass, against the fast way."""
    from tests.components import tiny_models

    inputs = {"base_model": tiny_models.save("mistral"), "data": tiny_models.write_rows(40)}
    inputs |= {"method": method, "precision": precision, "lora_dropout": 0.0, "max_steps": 6}

    @dsl.pipeline
    def pipeline():
        for choice in ("on", "off"):
            finetune(learning_rate=0.01, global_batch_size=7, compile=choice, **inputs)

    compiled, plain = run(pipeline, "finetune*", 1).tasks.values()
    assert bool(compiled.gpus) == on_gpu and not compiled.warnings
    assert compiled.outputs["loss_after"] == pytest.approx(plain.outputs["loss_after"], abs=0.05)
    assert compiled.outputs["loss_after"] < compiled.outputs["loss_before"] - 0.3


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_classifier_learns_and_saves_checkpoints(strategy, on_gpu):
    from tests.components import test_classifier

    inputs = {"base_model": os.path.abspath(test_classifier.save_encoder()), "epochs": 8}
    inputs |= {"data": os.path.abspath(test_classifier.write()), "checkpoint_every_steps": 10}

    @dsl.pipeline
    def pipeline():
        finetune_classifier(learning_rate=0.01, strategy=strategy, **inputs)

    task = run(pipeline, "finetune-classifier", 2).tasks["finetune-classifier"]
    assert bool(task.gpus) == on_gpu and task.outputs["f1"] == 1
    assert not [warning for warning in task.warnings if "checkpoint" in warning]


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_that_the_gpu_has_no_room_for_is_checked_all_the_same(merge, on_gpu):
    code = f"""if True:
        from tests.components.tiny_models import save, trained
        from trainpool.components.llm import checking
        checking.free_bytes = lambda _: 200_000
        trained(save("llama", num_hidden_layers=6), max_steps=4, learning_rate=0.01, merge={merge})
    """
    said = Started([sys.executable, "-c", code], {"PYTHONPATH": str(ROOT)}).ends_with(0).output
    assert "held-out loss: " in said and "warning:" not in said
