"""Preparing chats for `finetune`. Each case is long, so it runs once."""

import json
import os
import random
import re
from collections.abc import Iterator

from benchmarks.measure import OURS, PEERS, PROGRAMS, ROOT, figures, output, row
from trainpool.components.llm.model import pretrained

ROWS = int(os.environ.get("ROWS", "200000"))
# `cpu` counts all processes' time, for a machine that is busy with other work.
CLOCK = os.environ.get("CLOCK", "seconds")


def write_chats(rows: int, turns: int) -> str:
    """Each turn is a question of 12 words and an answer of 30, drawn from the licence's text."""
    words, draw = re.findall(r"\S+", (ROOT / "LICENSE").read_text()), random.Random(0)
    with open(name := f"{rows}-{turns}.jsonl", "w") as file:
        for _ in range(rows):
            messages = [
                {"role": role, "content": " ".join(draw.choices(words, k=count))}
                for role, count in [("user", 12), ("assistant", 30)] * turns
            ]
            print(json.dumps({"messages": messages}), file=file)
    return name


def chats() -> Iterator[str]:
    model = pretrained.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", "", "", weights=False)
    program, few = PROGRAMS / "prepare.py", ROWS // 10
    small, large = write_chats(few, 2), write_chats(ROWS, 2)
    said = "".join(output(OURS / "python", program, "ours", model, f) for f in (small, large))
    (small_s, large_s), (small_mb, large_mb) = figures(said, CLOCK), figures(said, "peak")
    (theirs,) = figures(output(PEERS / "python", program, "trl", model, large), CLOCK)
    yield row(f"Prepare {ROWS:,} chats", large_s, "TRL's SFTTrainer", theirs, 1)
    yield row("The same", large_s, f"{few:,} chats", small_s, 12)
    yield row("The same, a rank's peak memory", large_mb, f"{few:,} chats", small_mb, 1.2, "MB")
    files = write_chats(few // 4, 5), write_chats(few // 4, 50)
    short, long = figures(output(OURS / "python", program, "ours", model, *files), CLOCK)
    yield row(f"Prepare {few // 4:,} chats of 50 turns", long, "5 turns", short, 12)
