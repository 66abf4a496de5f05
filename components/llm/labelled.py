"""Rows of a text and its label. A stored row is the text's tokens, then the label's number."""

from __future__ import annotations

import dataclasses
import functools
import json
from array import array
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from ..training.recipe import BadInput
from .data.cells import as_text, fold, is_empty, is_set
from .data.columns import Template, called
from .data.labels import Labels, name_of
from .data.notes import Note, Notes, about
from .data.readers import Reader, Row
from .data.token_file import Batch, Limit
from .preparing import Preparation, Prepared

# The columns that are found without being named. The first of each wins over the others.
_USUAL = {
    "text": "text sentence review reviewtext content comment message body document",
    "label": "label labels class category target rating stars sentiment intent",
}
_NAME_THEM = "Name yours with text_column or prompt_template, and label_column."


class Columns:
    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self._named = {role: inputs[f"{role}_column"] for role in _USUAL}
        self._template = Template(inputs["prompt_template"])
        if self._template.fields and self._named["text"]:
            raise BadInput("give either text_column or prompt_template.")
        self._find = functools.lru_cache(256)(self._columns)

    def fits(self, names: Sequence[str]) -> bool:
        return all(self._find(tuple(names)).values())

    def example(self, row: Mapping[str, Any], note: Note) -> tuple[str, str]:
        values, rest = {}, dict(row)
        for role, names in self._find(tuple(row)).items():
            if len(names) != 1:
                wanted = self._named.get(role) or role.strip("{}")
                problem = f"{' and '.join(names)} could be" if names else "no column is"
                columns = ", ".join(map(str, row))
                raise BadInput(f"{problem} {wanted}. Its columns are {columns}. {_NAME_THEM}")
            values[role] = row[names[0]]
            rest.pop(names[0], None)
            if role in _USUAL and is_empty(values[role]):
                raise BadInput(f"{names[0]} is empty. Fill it in, or remove the row.")
        for name in filter(lambda name: is_set(rest[name]), rest):
            note(f"the column {name} is not used.")
        label = name_of(values["label"])
        return as_text(values["text"]) if "text" in values else self._template.filled(values), label

    def _columns(self, names: Sequence[str]) -> dict[str, list[str]]:
        """The candidates for each role, and for each `{field}` of the template."""
        return {
            role: called(names, wanted[0]) or [name for name in names if fold(name) in wanted]
            for role, wanted in self._template.wanted(self._named, _USUAL, "text").items()
        }


class LabelledPreparation(Preparation):
    def divide(self) -> Prepared:
        self._labels.check()
        prepared, names = super().divide(), self._labels.names
        learned, held = (
            {int(part[number].ids[-1]) for number in range(len(part))}
            for part in (prepared.training, prepared.held_out)
        )
        if len(learned) < 2:
            only = names[learned.pop()]
            raise BadInput(f"every training row has the label {only}. A classifier needs two.")
        for numbers, text in (
            (held - learned, "only held-out rows have the label {}."),
            (learned - held, "no held-out row has the label {}, whose F1 therefore counts as 0."),
        ):
            if numbers:
                self.notes.add(text.format(", ".join(names[n] for n in sorted(numbers)[:9])))
        return dataclasses.replace(prepared, labels=tuple(names), warnings=self.notes.lines())

    def hold_out(self, rows: Any) -> Any:
        """Of each label by itself, so that the scores count a rare one too."""
        labels, is_held = np.array(self._numbers)[rows], np.zeros(len(rows), bool)
        for label in range(len(self._labels.names)):
            is_held[labels == label] = super().hold_out(rows[labels == label])
        if not is_held.any():
            raise BadInput("no label has two rows, so none can be held out. Check label_column.")
        return is_held

    def shapes(self) -> Any:
        self._labels, self._numbers = Labels(self.notes), array("h")
        return Columns(self.inputs)

    def reader(self, shapes: Any) -> Reader:
        return Reader(shapes.fits, self.notes, _naming_classes)

    def encoder(self, shapes: Any, now: datetime) -> Any:
        self.length = int(min(self.length, self.tokenizer.model_max_length))
        if self.length <= self.tokenizer.num_special_tokens_to_add():
            raise BadInput(f"max_length: {self.length} leaves no room for text. Raise it.")
        return functools.partial(_encode, self.tokenizer, shapes, self.limit())

    def take(self, batch: Batch) -> None:
        for end, (place, label) in zip(batch.counts[:, 1].cumsum(), batch.labels):
            self._numbers.append(self._labels.number(label, place))
            batch.tokens[end - 1] = self._numbers[-1]


def _encode(tokenizer: Any, columns: Columns, limit: Limit, rows: Sequence[Row]) -> Batch:
    notes, texts, labels, length = Notes(), [], [], limit.tokens
    for place, row in rows:
        with about(place):
            text, label = columns.example(row, functools.partial(notes.add, place=place))
            texts.append(limit.within(text).encode().decode())
            labels.append((place, label.encode().decode()))
    stored, counts = [], []
    for (place, _), text, ids in zip(rows, texts, tokenizer(texts, verbose=False)["input_ids"]):
        limit.check(len(ids), place)
        cut = ids
        if len(ids) > length:
            # By the tokenizer, which keeps the closing token.
            cut = tokenizer(text, truncation=True, max_length=length)["input_ids"]
        stored.append(~np.array([*cut, 0], np.int32))
        counts.append((len(ids) + 1, len(cut) + 1, 1))
    return Batch(np.concatenate(stored), np.array(counts, np.int64), notes, labels=labels)


def _naming_classes(schema: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Hugging Face's tables hold a class as a number, and -1 for none, with the names aside."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    classes = {
        column: dict(enumerate(feature["names"]))
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    return lambda row: {k: classes[k].get(v) if k in classes else v for k, v in row.items()}
