"""The body of `finetune_classifier`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..training.batches import Piece, Rows
from ..training.recipe import BadInput
from .checking import Score
from .data.labels import in_order, key_of
from .data.token_file import Tokens, padded
from .labelled import LabelledPreparation
from .model.base_model import Base
from .run import Run

# A larger matrix is more than a platform's metadata should hold.
_MOST_SHOWN = 50
# How many rows show which of its own labels a head gives to each of the data's.
_TRIED = 256


class Classes:
    """The loss of a classifier."""

    is_joined, most_rows = False, 0

    def __init__(self, model: Any, labels: Sequence[str]) -> None:
        self.model = model
        # For each stored number, the model's own, by the names in its config.
        self.numbers = [model.config.label2id[name] for name in labels]

    def logits_bytes(self, _tokens: int) -> int:
        return 0

    def collate(self, rows: Sequence[Tokens]) -> dict[str, Any]:
        inputs = padded([row.ids[:-1] for row in rows], self.model.config.pad_token_id)
        labels = [self.numbers[row.ids[-1]] for row in rows]
        return {"inputs": inputs, "labels": torch.tensor(labels)}

    def outputs(self, batch: Any) -> Any:
        return self.model(**batch["inputs"]).logits

    def __call__(self, _model: Any, batch: Any) -> Any:
        logits, labels = self.outputs(batch).float(), batch["labels"]
        self.chosen = logits.argmax(1)
        return torch.nn.functional.cross_entropy(logits, labels)


class ClassifierRun(Run):
    preparation, kind = LabelledPreparation, "AutoModelForSequenceClassification"

    def objective_of(self, model: Any) -> Classes:
        return Classes(model, self.prepared.labels)

    def train(self) -> dict[str, Any]:
        names = self._set_up()
        facts = self.fit()
        numbers, found = self.save(facts, True)
        self.after.labels[numbers] = found.labels
        matrix = self._confusion(self.after)
        right, seen = matrix.diag().double(), matrix.sum(0) + matrix.sum(1)
        facts["accuracy"] = float(right.sum() / matrix.sum())
        # Over the labels of the data, so that one which no held-out row has counts as 0.
        facts["f1"] = float((2 * right / seen.clamp(min=1))[self.objective.numbers].mean())
        self.group.say(f"held-out accuracy {facts['accuracy']:.4f}, f1 {facts['f1']:.4f}")
        names, counts = _commonest(names, matrix)
        self.inputs["confusion_matrix"].log_confusion_matrix(names, counts)
        table = [["Label, and what was predicted", *names]]
        table += ([name, *row] for name, row in zip(names, counts))
        self.hand_back(facts, True, {"Confusion matrix": table})
        return facts

    def score(self, rows: Rows) -> Score:
        labels = torch.zeros(len(rows.data), dtype=torch.int64)

        def note(piece: Piece) -> None:
            if piece.weight:
                labels[piece.indices] = self.objective.chosen.cpu()

        loss = self.trainer.evaluate(rows, note)["loss"]
        dist.all_reduce(labels, group=self.group.control)
        return Score(loss, labels.numpy())

    def has_diverged(self, before: Score, after: Score) -> bool:
        """A few wrong answers that are very sure raise the loss of a good classifier too."""
        old, new = self._confusion(before), self._confusion(after)
        is_better = new.trace() > max(old.trace(), new.sum(1).max())
        return super().has_diverged(before, after) and not is_better

    def trained_from(self) -> dict[str, Any]:
        found, labels = super().trained_from(), self.prepared.labels
        if self.objective.numbers != list(map(in_order(labels).index, labels)):
            found["the rows"].append(self.objective.numbers)
        return found

    def _set_up(self) -> list[str]:
        """Returns the names of the head's rows. A label keeps its row in the base's own head."""
        tokenizer, labels = self.tokenizer, self.prepared.labels
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side, tokenizer.model_max_length = "right", self.prepared.length
        config = Base(self.folder).config
        pad = tokenizer.pad_token_id
        if pad is None or pad >= getattr(config.get_text_config(), "vocab_size", pad + 1):
            raise BadInput("base_model: it has no token to pad with. Name another.")
        own = [str(name) for _, name in sorted(config.id2label.items())]
        places = {key_of(name): number for number, name in enumerate(own)}
        if set(labels) == set(map(str, range(len(own)))):
            places = {**{name: int(name) for name in labels}, **places}
        known = {places[key_of(name)]: name for name in labels if key_of(name) in places}
        new = [name for name in in_order(labels) if name not in known.values()]
        is_kept = len(labels) == len(own) or not new
        spare = iter(new)
        if is_kept:
            names = [known.get(number) or next(spare, name) for number, name in enumerate(own)]
        else:
            names = [*(known[number] for number in sorted(known)), *new]
        settings = {"problem_type": "single_label_classification", "pad_token_id": pad}
        base = Base(self.folder, self.kind, **_named(names), **settings)
        base.kept_rows = [] if is_kept else sorted(known)
        self.load(base)
        if is_kept and new[1:] and not base.missing:
            names = self._matched(names, new)
            base.settings.update(_named(names))
            self.objective.numbers = list(map(names.index, labels))
        return names

    def _matched(self, names: list[str], new: list[str]) -> list[str]:
        """A label that the head knows by another name gets the row that it chooses for it."""
        stored, free = self.prepared.training, list(map(names.index, new))
        numbers = np.random.default_rng(0).permutation(len(stored))[:_TRIED]
        found = self.score(self.rows(stored, int(stored.lengths.max()), numbers))
        counts = self._confusion(found, [stored[number] for number in numbers]).double()
        shares = (counts / counts.sum(1, keepdim=True).clamp(min=1))[free][:, free]
        names = list(names)
        for _ in new:
            label, row = divmod(int(shares.argmax()), len(new))
            names[free[row]] = new[label]
            shares[label], shares[:, row] = -1, -1
        return names

    def _confusion(self, score: Score, rows: Any = None) -> Any:
        """A row for each true label, and a column for each predicted one."""
        rows, count = rows or self.prepared.held_out, self.model.config.num_labels
        right = np.array([self.objective.numbers[rows[n].ids[-1]] for n in range(len(rows))])
        cells = torch.from_numpy(right * count + score.labels)
        return cells.bincount(minlength=count * count).view(count, count)


def _named(names: list[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}


def _commonest(names: list[str], matrix: Any) -> tuple[list[str], Any]:
    if len(names) <= _MOST_SHOWN:
        return names, matrix.tolist()
    kept = matrix.sum(1).argsort(descending=True, stable=True)[: _MOST_SHOWN - 1].sort().values
    groups = torch.full((len(names),), len(kept)).index_put((kept,), torch.arange(len(kept)))
    merged = torch.nn.functional.one_hot(groups)
    return [*(names[n] for n in kept), "(all others)"], (merged.T @ matrix @ merged).tolist()
