"""From a component's inputs to stored tokens. `trainpool preview` runs the same code."""

from __future__ import annotations

import itertools
import os
import random
import time
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from ..training.recipe import BadInput
from .data import process_pool, sources
from .data.notes import Notes, about
from .data.readers import Reader, Row
from .data.token_file import Batch, Limit, Stored
from .model import pretrained

# How many of the first rows have their places kept.
PLACES = 1000
_BATCH_CHARACTERS = 200_000
_SAY_EVERY_S = 5.0
RANGES = {"eval_fraction": (1e-9, 0.9), "max_length": (0, 1e9)}


@dataclass(frozen=True)
class Prepared:
    training: Stored
    held_out: Stored
    # The most tokens in a row, which the model may hold lower than `max_length`.
    length: int
    chat_template: str | None
    warnings: list[str]
    # For a classifier, by their numbers in the rows.
    labels: tuple[str, ...] = ()
    # Of the tokenizer's added tokens: those that are learned, and those that end an answer.
    added: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()


def check_ranges(inputs: Mapping[str, Any], ranges: Mapping[str, Any]) -> None:
    for name, (least, most) in ranges.items():
        if not least <= inputs.get(name, least) <= most:
            raise BadInput(f"{name}: expected {least:g} to {most:g}, not {inputs[name]}.")


class Preparation:
    """Reads and tokenises every row, into files under `scratch`."""

    def __init__(
        self,
        inputs: Mapping[str, Any],
        scratch: str,
        say: Callable[[str], None],
        now: datetime,
        check_model: Callable[[str], Any] = str,
    ) -> None:
        check_ranges(inputs, RANGES)
        if inputs["max_length"] == 1:
            raise BadInput("max_length: expected 2 or more, or 0 for the model's own limit.")
        self.inputs, self._say, self._said_at = inputs, say, time.monotonic()
        self._path = os.path.join(scratch, "tokens")
        self._template: str | None = None
        self.notes = Notes()
        shapes = self.shapes()
        self.places: list[str] = []
        # Their first rows are checked before anything is fetched.
        parts = [
            _checked(rows, label, shapes)
            for rows, label in self._sources(self.reader(shapes), scratch)
            if rows
        ]
        self.folder = pretrained.fetch(
            inputs["base_model"], inputs["revision"], scratch, weights=False
        )
        self.checked = check_model(self.folder)
        # Unless this is set, the tokenizer warns in each process that is forked.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.tokenizer = pretrained.load_tokenizer(self.folder)
        most, self._vocabulary = pretrained.limits(self.folder)
        self.length = int(min(inputs["max_length"] or most, most))
        self._added = np.array(list(self.tokenizer.get_added_vocab().values()), np.int32)
        self._learned: set[int] = set()
        self._ends: set[int] = set()
        encoder = self.encoder(shapes, now)
        with open(self._path, "wb") as file:
            found = [self._write(file, encoder, rows) for rows in parts]
        # For each row: its tokens before and after the cut, and those with a loss.
        self.counts, self._own = np.concatenate(found), len(found[0])

    def stored(self, name: str, numbers: Any) -> Stored:
        starts = np.cumsum(self.counts[:, 1]) - self.counts[:, 1]
        index = np.column_stack([starts[numbers], self.counts[numbers, 1:]])
        return Stored.write(self._path, name, index, lambda: self._tick(f"indexing {name} rows"))

    def divide(self) -> Prepared:
        total, count = len(self.counts), self._own
        if count < total:
            training, held_out = np.split(np.arange(total), [count])
        elif total < 2:
            raise BadInput("one row is too few: some are held out to measure the loss.")
        else:
            order = array("q", range(total))
            random.Random(int(self.inputs["seed"])).shuffle(order)
            is_held = self.hold_out(shuffled := np.array(order))
            training, held_out = shuffled[~is_held], shuffled[is_held]
        kept = self._kept("training", training), self._kept("held-out", held_out)
        added, ends = tuple(sorted(self._learned)), tuple(sorted(self._ends))
        return Prepared(*kept, self.length, self._template, self.notes.lines(), (), added, ends)

    def hold_out(self, rows: Any) -> Any:
        """For each of these shuffled rows, whether it is held out. One at least is left."""
        count = max(round(len(rows) * self.inputs["eval_fraction"]), 1)
        return np.arange(len(rows)) < min(count, len(rows) - 1)

    def limit(self) -> Limit:
        return Limit(self.length, bool(self.inputs["max_length"]))

    # A classifier has its own of these four, and travels without the modules that they import.
    def shapes(self) -> Any:
        from .chat.shapes import Shapes

        return Shapes(self.inputs)

    def reader(self, shapes: Any) -> Reader:
        return Reader(shapes.fits, self.notes)

    def encoder(self, shapes: Any, now: datetime) -> Any:
        from .chat.tokenizing import Encoder

        stops = pretrained.generation(self.folder)["eos_token_id"]
        return Encoder(self.tokenizer, shapes, self.limit(), now, stops)

    def take(self, batch: Batch) -> None:
        self._template = self._template or batch.chat_template
        self._learned.update(self._added[np.isin(self._added, batch.tokens)].tolist())
        self._ends |= batch.ends

    def check_token(self, number: int) -> None:
        if number >= self._vocabulary:
            raise BadInput(
                f"base_model: the rows need {self.tokenizer.convert_ids_to_tokens(number)}, which "
                f"is token {number:,} of its tokenizer, and the model has only {self._vocabulary:,}"
                ". Call resize_token_embeddings(len(tokenizer)) on the model, and save it again."
            )

    def _sources(self, reader: Reader, scratch: str) -> list[tuple[Any, str]]:
        inputs = self.inputs
        label, given = inputs["data"] or "dataset", inputs["eval_dataset"]
        if inputs["data"]:
            rows, held_out = sources.locate(label, inputs["split"], reader, scratch, not given)
        else:
            path = Path(inputs["dataset"].path)
            rows, held_out = sources.at(path, label, inputs["split"], reader, not given)
        if given:
            held_out = sources.at(Path(given.path), "eval_dataset", "", reader)[0]
        return [(rows, label), (held_out, "eval_dataset" if given else f"{label}, held out")]

    def _write(self, file: Any, encoder: Any, rows: Iterator[Row]) -> Any:
        counts, done = [], 0
        for batch in process_pool.mapped(encoder, self._batches(rows)):
            self.check_token(int(max(batch.tokens.max(), ~batch.tokens.min())))
            self.take(batch)
            file.write(batch.tokens.tobytes())
            counts.append(batch.counts)
            done += len(batch.counts)
            for text, (place, count) in batch.notes.found.items():
                self.notes.add(text, place, count)
            self._tick(f"tokenised {done:,} rows")
        return np.concatenate(counts)

    def _batches(self, rows: Iterator[Row]) -> Iterator[list[Row]]:
        batch, size = [], 0
        for row in rows:
            if len(self.places) < PLACES:
                self.places.append(row[0])
            batch.append(row)
            size += len(str(row))
            if size > _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _kept(self, what: str, numbers: Any) -> Stored:
        whole, cut, learned = self.counts[numbers].T
        kept, length = numbers[learned > 0], self.length
        if not len(kept):
            raise BadInput(f"no {what} row has an answer in {length} tokens. Raise max_length.")
        if long := np.count_nonzero(whole > cut):
            left = len(numbers) - len(kept)
            text = f"{long} of {len(numbers)} {what} rows are cut to {length} tokens (max_length)"
            if left:
                text += f", and {left} are left out, having no answer left"
            self.notes.add(text)
        return self.stored(what, kept)

    def _tick(self, text: str) -> None:
        """`hang_timeout` takes silence for a hang."""
        if time.monotonic() - self._said_at > _SAY_EVERY_S:
            self._said_at = time.monotonic()
            self._say(text)


def _checked(rows: Iterator[Row], label: str, shapes: Any) -> Iterator[Row]:
    first = next(rows, None)
    if not first:
        raise BadInput(f"{label}: it has no rows. Check the path.")
    with about(first[0]):
        shapes.example(first[1], lambda _: None)
    return itertools.chain([first], rows)
