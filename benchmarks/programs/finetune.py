"""Two epochs of LoRA, of which the second is timed. Usage: ours|trl MODEL [NAME=JSON...]

`ours` is whichever trainpool is on the path. It reads rows.jsonl and held.jsonl.
"""

import json
import resource
import sys
import time
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

ROWS_IN_A_STEP, MAX_LENGTH = 32, 2048
ON_GPU = torch.cuda.is_available()


def ours(model: str, settings: dict[str, Any]) -> None:
    from kfp import dsl

    from trainpool.components import finetune

    finetune.python_func(
        model=dsl.Model(uri="model"),
        metrics=dsl.Metrics(uri="metrics"),
        report=dsl.HTML(uri="report"),
        eval_dataset=dsl.Dataset(uri="held.jsonl"),
        base_model=model,
        data="rows.jsonl",
        epochs=2,
        global_batch_size=ROWS_IN_A_STEP,
        max_length=MAX_LENGTH,
        **settings,
    )


def varlen(_: Any, *given: Any, cu_seq_lens_q: Any, max_length_q: int, **more: Any) -> Any:
    """FlashAttention 2 for TRL's joined rows, from torch's own copy, which needs no download."""
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (each[0].transpose(0, 1).bfloat16() for each in given[:3])
    key, value = (e.repeat_interleave(query.shape[1] // e.shape[1], 1) for e in (key, value))
    sizes = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
    result = varlen_attn(query, key, value, *sizes, scale=more["scaling"], window_size=(-1, 0))
    return result[None], None


def trl(model: str, settings: dict[str, Any]) -> None:
    import datasets
    import peft
    import transformers
    from trl import SFTConfig, SFTTrainer

    rows = settings.pop("rows")
    transformers.AttentionInterface.register("varlen", varlen)
    loading = {"dtype": torch.bfloat16 if ON_GPU else torch.float32}
    loading["attn_implementation"] = settings.pop("attention", "sdpa")
    config = SFTConfig(
        "trl",
        model_init_kwargs=loading,
        num_train_epochs=2,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=ROWS_IN_A_STEP // rows,
        max_length=MAX_LENGTH,
        gradient_checkpointing=False,
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    adapters = peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    data = datasets.load_dataset("json", data_files="rows.jsonl", split="train", cache_dir="cache")
    SFTTrainer(model, config, train_dataset=data, peft_config=adapters).train()


def main() -> None:
    with open("rows.jsonl") as file:
        # A word is a token, and each row gains an end token.
        lengths = [len("".join(json.loads(line).values()).split()) + 1 for line in file]
    steps, times = len(lengths) // ROWS_IN_A_STEP, []

    def note(*_: object) -> None:
        if ON_GPU and len(times) % steps == steps - 1:
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    register_optimizer_step_post_hook(note)
    settings = {k: json.loads(v) for k, _, v in (each.partition("=") for each in sys.argv[3:])}
    {"ours": ours, "trl": trl}[sys.argv[1]](sys.argv[2], settings)
    assert len(times) == 2 * steps
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print("rate:", sum(lengths) / (times[-1] - times[steps - 1]))
    print("peak:", (torch.cuda.max_memory_allocated() if ON_GPU else own) / 2**30)


main()
