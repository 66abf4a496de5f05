"""Show rows as `finetune` will train on them, by running its own preparation."""

import itertools
import logging
import os
import tempfile
from dataclasses import dataclass
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from trainpool.errors import InputError
from trainpool.results import Result


@dataclass(frozen=True)
class Piece:
    text: str
    learned: bool


@dataclass(frozen=True)
class Example:
    place: str
    pieces: list[Piece]
    input_ids: list[int]
    # The token where it is learned, and -100 elsewhere.
    labels: list[int]
    cut: bool


@dataclass(frozen=True)
class Preview(Result):
    rows: int
    training_rows: int
    held_out_rows: int
    cut_rows: int
    # Those whose answer was cut away.
    left_out_rows: int
    tokens: int
    learned_tokens: int
    # Before any cut.
    longest_row: int
    max_length: int
    warnings: list[str]
    examples: list[Example]


def preview(
    data: str | os.PathLike[str],
    base_model: str | os.PathLike[str] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    *,
    rows: int = 3,
    revision: str = "",
    split: str = "train",
    text_column: str = "",
    prompt_column: str = "",
    completion_column: str = "",
    messages_column: str = "",
    prompt_template: str = "",
    max_length: int = 0,
    eval_fraction: float = 0.1,
    eval_dataset: str | os.PathLike[str] = "",
    seed: int = 0,
) -> Preview:
    """Prepare all of `data` as `finetune` does with these inputs, and show the first `rows`."""
    inputs = {**locals(), "data": os.fspath(data), "base_model": os.fspath(base_model)}
    inputs["eval_dataset"] = eval_dataset and SimpleNamespace(path=eval_dataset)
    if not inputs["data"]:
        raise InputError("data: it is empty. Give a file, a folder or a dataset.")
    from trainpool.components.training.recipe import BadInput

    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _preview(inputs, scratch)
    except BadInput as error:
        raise InputError(str(error)) from None
    except ModuleNotFoundError as error:
        raise InputError(
            f'preview needs {error.name}. Install the llm extra: pip install ".[llm]" in a clone.'
        ) from None


def _preview(inputs: dict[str, Any], scratch: str) -> Preview:
    from trainpool.components.llm.preparing import PLACES, Preparation, check_ranges

    check_ranges(inputs, {"rows": (0, PLACES)})
    done = Preparation(inputs, scratch, logging.getLogger("trainpool").info, datetime.now())
    whole, kept, learned = done.counts.T
    if len(whole) > 1:
        prepared = done.divide()
        sizes = len(prepared.training), len(prepared.held_out)
    else:
        sizes = int(learned[0] > 0), 0
        done.notes.add("one row is too few to train on: some are held out to measure the loss.")
    first = done.stored("first", slice(inputs["rows"]))
    examples = []
    for number in range(len(first)):
        ids, labels = (part.tolist() for part in first[number])
        pieces, cut = _pieces(done.tokenizer, ids, labels), bool(whole[number] > done.length)
        examples.append(Example(done.places[number], pieces, ids, labels, cut))
    return Preview(
        len(whole),
        *sizes,
        cut_rows=int((whole > kept).sum()),
        left_out_rows=int((learned == 0).sum()),
        tokens=int(kept[learned > 0].sum()),
        learned_tokens=int(learned.sum()),
        longest_row=int(whole.max()),
        max_length=done.length,
        warnings=done.notes.lines(),
        examples=examples,
    )


def _pieces(tokenizer: Any, ids: list[int], labels: list[int]) -> list[Piece]:
    def text(start: int, stop: int) -> str:
        return str(tokenizer.decode(ids[start:stop], clean_up_tokenization_spaces=False))

    pieces, before, start = [], 0, 0
    for learned, run in itertools.groupby(label >= 0 for label in labels):
        stop = start + len(list(run))
        # With the piece before it, since decoding may drop a space that comes first.
        pieces.append(Piece(text(before, stop)[len(text(before, start)) :], learned))
        before, start = start, stop
    return pieces
