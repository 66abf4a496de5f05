"""The speed and memory of `finetune`, on Llamas with random weights. Each case runs once."""

import json
import os
import random
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import OURS, PEERS, PROGRAMS, ROOT, figures, output, row

RELEASED = "7581ac3"
# Vocabulary, width, width in the MLP, blocks, heads, and heads of keys.
SMALL = 8192, 512, 2048, 4, 8, 2
MEDIUM = 32_000, 2048, 8192, 12, 32, 8
LLAMA_1B = 128_256, 2048, 8192, 16, 32, 8
LLAMA_8B = 128_256, 4096, 14_336, 32, 32, 8
_JOINED = ["use_liger_kernel=true", "padding_free=true", 'attention="varlen"']
# The sizes, our goal, and TRL's rows in a pass: the fastest of those that fit is the one to beat.
ON_GPU = {"1B": (LLAMA_1B, 60_000, (16, 32)), "8B": (LLAMA_8B, 13_000, (8, 16))}


def write_model(sizes: tuple[int, ...], dtype: str) -> str:
    import tokenizers
    import torch
    import transformers

    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    settings = dict(zip([*names.split(), "num_key_value_heads"], sizes, strict=True))
    config = transformers.LlamaConfig(**settings, tie_word_embeddings=sizes != LLAMA_8B)
    transformers.logging.disable_progress_bar()
    shutil.rmtree("base", ignore_errors=True)
    torch.manual_seed(0)
    # One core takes minutes to draw billions of weights.
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained("base")
    torch.cuda.empty_cache()
    vocabulary = {f"w{number}": number for number in range(sizes[0])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    # The last one, which no other word starts with.
    end = f"w{sizes[0] - 1}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=end).save_pretrained(
        "base"
    )
    return os.path.abspath("base")


def write_rows(count: int) -> None:
    """Of log-normal lengths, with a median of 330 tokens. Half of each is the prompt."""
    draw = random.Random(0)
    for name, rows in (("rows.jsonl", count), ("held.jsonl", 4)):
        with open(name, "w") as file:
            for _ in range(rows):
                length = max(min(round(330 * draw.lognormvariate(0, 0.8)), 2048), 4)
                words = [f" w{draw.randrange(1, 8000)}" for _ in range(length - 1)]
                prompt, answer = "".join(words[: length // 2]), "".join(words[length // 2 :])
                print(json.dumps({"prompt": prompt, "completion": answer}), file=file)


def measured(python: list[object], *arguments: object) -> tuple[float, float]:
    said = output(*python, PROGRAMS / "finetune.py", *arguments)
    return figures(said, "rate")[0], figures(said, "peak")[0]


def on_cpu() -> Iterator[str]:
    for folder, place in (("src/trainpool", "trainpool"), ("components", "trainpool/components")):
        Path("released", place).mkdir(parents=True)
        files = subprocess.check_output(["git", "-C", ROOT, "archive", f"{RELEASED}:{folder}"])
        subprocess.run(["tar", "-xC", f"released/{place}"], input=files, check=True)
    model, env = write_model(SMALL, "float32"), ["/usr/bin/env", "CUDA_VISIBLE_DEVICES="]
    write_rows(64)
    rate, peak = measured([*env, OURS / "python"], "ours", model)
    old = measured([*env, "PYTHONPATH=released", OURS / "python"], "ours", model)
    theirs = measured([*env, PEERS / "python"], "trl", model, "rows=1")
    yield row("`finetune` on a CPU", rate, RELEASED, old[0], -1.8, "tokens/s")
    yield row("The same", rate, "TRL, with no padding", theirs[0], -1.5, "tokens/s")
    yield row("The same, peak memory", peak, RELEASED, old[1], 0.6, "GiB")


def on_gpu(name: str) -> Iterator[str]:
    import torch

    if not torch.cuda.is_available():
        yield f"| `finetune` at {name} on a GPU | not run: there is no GPU | | | |"
        return
    write_rows(384)
    sizes, goal, passes = ON_GPU[name]
    model, found = write_model(sizes, "bfloat16"), []
    for rows in passes:
        try:
            found.append(measured([PEERS / "python"], "trl", model, *_JOINED, f"rows={rows}"))
        except SystemExit as error:
            if "out of memory" not in str(error):
                raise
            yield f"| TRL at {name}, {rows} rows in a pass | out of memory | | | |"
    for choice in ("on", "auto"):
        rate, peak = measured([OURS / "python"], "ours", model, f'compile="{choice}"')
        what = f"`finetune` at {name} on {torch.cuda.get_device_name()}, `compile: {choice}`"
        yield row(what, rate, "the goal for an H100", goal, -1, "tokens/s")
        for their_rate, their_peak in sorted(found)[-1:]:
            yield row("The same", rate, "TRL with Liger", their_rate, -1.5, "tokens/s")
            yield row("The same, peak memory", peak, "TRL with Liger", their_peak, 1, "GiB")


def sharded_load() -> Iterator[str]:
    model = write_model(MEDIUM, "float32")
    size = sum(path.stat().st_size for path in Path(model).glob("*.safetensors")) / 2**30
    launch = [OURS / "trainpool", "launch", "--nproc-per-node=4", PROGRAMS / "load_shards.py"]
    said = output("/usr/bin/env", "CUDA_VISIBLE_DEVICES=", f"PATH={OURS}", *launch, model)
    what = "Loading with `fsdp` on 4 ranks, a rank's peak memory"
    yield row(what, max(figures(said, "peak")), "the model", size, 0.5, "GiB")
    yield row(
        "The same, less Python's own", max(figures(said, "added")), "the model", size, unit="GiB"
    )
