"""What `finetune` and `finetune_classifier` share, from their inputs to the model's export."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..training import parallel
from ..training.batches import Rows, moved, shuffled
from ..training.checkpoint_folders import outlasts_execution
from ..training.process_group import Group, joined
from ..training.recipe import BadInput, Recipe
from ..training.trackers.reporting import Reporter, reporting
from ..training.trainer import Trainer
from . import checking, html_page, preparing
from .checking import Score
from .data import remote_files
from .data.dealing import dealt
from .destination import Export
from .model import libraries, pretrained, trainee
from .model.base_model import CAUSAL, Base
from .model.compiling import compiled
from .model.memory import Memory, peak_bytes
from .model.model_files import add_serving_files

_RANGES = {
    "lora_rank": (1, 4096),
    "lora_alpha": (1, 1e6),
    "lora_dropout": (0, 0.99),
    "eval_every_steps": (0, 1e12),
    "samples": (0, 100),
}
_CHOICES = {"method": ("lora", "qlora", "full"), "compile": ("auto", "on", "off")}
_DECIDING = ("method", "lora_rank", "lora_alpha", "lora_dropout", "target_modules")


class Run:
    """A subclass gives `train` and `objective_of`."""

    preparation, kind = preparing.Preparation, CAUSAL

    @classmethod
    def start(cls, inputs: Mapping[str, Any]) -> dict[str, Any]:
        inputs = remote_files.as_rehearsed(inputs)
        recipe = Recipe.from_inputs(inputs)
        _check(inputs, recipe)
        libraries.set_up()
        with tempfile.TemporaryDirectory() as scratch, joined() as group:  # noqa: SIM117
            with reporting(inputs, recipe, group) as reporter:
                return cls(inputs, recipe, group, scratch, reporter).train()

    def __init__(
        self,
        inputs: Mapping[str, Any],
        recipe: Recipe,
        group: Group,
        scratch: str,
        reporter: Reporter,
    ) -> None:
        self.inputs, self.recipe, self.group, self._scratch = inputs, recipe, group, scratch
        self._reporter, self._memory = reporter, Memory(inputs, recipe, group)
        self._export = None
        # The cheap checks come before the download.
        if inputs["export_uri"] and group.rank == 0:
            on_platform = remote_files.is_remote(inputs["model"].uri)
            in_container = on_platform or "KUBERNETES_SERVICE_HOST" in os.environ
            self._export = Export(inputs["export_uri"], in_container)
        now = group.decided_by_first(_first_start)
        found = group.once_per_machine(lambda: self._prepare(now))
        if isinstance(found, BadInput):
            raise found
        self.prepared, self.folder, self._lora = found
        for warning in self.prepared.warnings:
            group.warn(warning)
        training, held_out = self.prepared.training, self.prepared.held_out
        if group.decided_by_first(lambda: training.digest) != training.digest:
            raise BadInput("the replicas read different rows. Give each the same data and model.")
        group.say(f"{len(training):,} rows to train on, and {len(held_out):,} held out")
        self.tokenizer = pretrained.load_tokenizer(self.folder)
        self.longest_row = training[int(training.lengths.argmax())].ids

    def train(self) -> dict[str, Any]:
        raise NotImplementedError

    def objective_of(self, model: Any) -> Any:
        """Its loss, as yet with none of our faster ways."""
        raise NotImplementedError

    def score(self, rows: Rows) -> Score:
        """Of the trained model."""
        return Score(self.trainer.evaluate(rows)["loss"])

    def has_diverged(self, before: Score, after: Score) -> bool:
        return checking.is_far_worse(before.loss, after.loss)

    def load(self, base: Base) -> None:
        recipe, group = self.recipe, self.group
        optimizer = functools.partial(torch.optim.AdamW, fused=True)
        with self._memory.loading():
            own = trainee.Trainee(base, self.inputs, recipe, group, self._lora, self.prepared.added)
            self._base, self._trainee = base, own
            self.model, self.objective = own.model, self.objective_of(own.model)
            self.trainer = Trainer(
                own.trained, self.objective, recipe, group, optimizer, own.spread, self._reporter
            )

    def fit(self) -> dict[str, Any]:
        inputs, recipe, group, trainer = self.inputs, self.recipe, self.group, self.trainer
        stored = self.prepared.training
        longest = max(int(each.lengths.max()) for each in (stored, self.prepared.held_out))
        tokens = self._memory.tokens_in_a_pass(trainer, self.objective, self.longest_row, longest)
        training, held_out = (self.rows(each, tokens) for each in (stored, self.prepared.held_out))
        before, steps = self.score(held_out), training.steps(recipe)
        expected = steps * min(recipe.global_batch_size, len(stored)) * stored.lengths.mean()
        with compiled(self.objective, inputs["compile"], expected, group):
            every = int(inputs["eval_every_steps"])
            trainer.fit(training, self.trained_from(), held_out, every, before.loss, False)
        trainer.free_optimizer()
        self.after = self.score(held_out)
        if self.has_diverged(before, self.after):
            raise checking.divergence(before.loss, self.after.loss)
        facts = {"loss_before": before.loss, "loss_after": self.after.loss, "steps": steps}
        facts.update(training_rows=len(stored), held_out_rows=len(self.prepared.held_out))
        if trainer.seconds:
            batches = shuffled(len(stored), recipe, trainer.start, steps)
            count = sum(int(stored.lengths[batch].sum()) for batch in batches)
            facts["tokens_per_second"] = round(count / trainer.seconds, 1)
        facts["peak_memory_gib"] = round(-group.least(-peak_bytes(group.device)) / 2**30, 3)
        return facts

    def save(self, facts: dict[str, Any], whole: bool) -> tuple[Any, Score]:
        """Write the model, and correct `loss_after` by what its files give on some held-out rows.

        Returns those rows' numbers and their score. On rank 0, `exported` is then that model.
        """
        group, recipe, stored = self.group, self.recipe, self.prepared.held_out
        count = facts["steps"] * min(recipe.global_batch_size, facts["training_rows"]) / group.size
        numbers = checking.rows_to_check(stored.lengths, count, recipe.seed)
        rows = self.rows(stored, int(stored.lengths.max()), numbers)
        before, trained = facts["loss_before"], self.score(rows)
        found, is_wide = self._saved(whole, "auto", rows)
        if whole and not is_wide and not checking.keeps_all(before, trained, found):
            group.say(
                "the base's type of number would lose some of the training: saving in float32"
            )
            found, is_wide = self._saved(whole, torch.float32, rows)
        is_exact = is_wide and not parallel.autocast_type(recipe.precision, group.device)
        is_fine = checking.agrees(trained, found, rows.weights.sum(), is_exact)
        if self.inputs["method"] == "qlora" and not whole:
            # This adapter is loaded on the original weights, where it may well do better.
            is_fine = found.loss - trained.loss < 0.1 + abs(before - trained.loss) / 4
        if not is_fine:
            self._remove_model()
            remedy = "Name another base_model or method" if whole else "Set merge to true"
            raise BadInput(
                f"model: loaded from its files, it has a loss of {found.loss:.4f} on "
                f"{len(numbers)} held-out rows, where the trained one has {trained.loss:.4f}. So "
                f"nothing is exported. {remedy}."
            )
        after = facts["loss_after"] = max(facts["loss_after"] + found.loss - trained.loss, 0.0)
        group.say(f"held-out loss: {before:.4f} before, {after:.4f} after")
        self._reporter.point(step=facts["steps"], eval_loss=after)
        return numbers, found

    def hand_back(self, facts: dict[str, Any], whole: bool, tables: Mapping[str, Any]) -> None:
        inputs, folder = self.inputs, self.inputs["model"].path
        self._reporter.final(facts["steps"], facts)
        if self.group.rank:
            return
        kind = "full" if inputs["method"] == "full" else "merged" if whole else "peft-adapter"
        about = {"base_model": inputs["base_model"], "format": kind, "world_size": self.group.size}
        inputs["model"].metadata.update(about, framework="transformers")
        for name, value in facts.items():
            inputs["metrics"].log_metric(name, value)
        ends = (0, facts["loss_before"]), (facts["steps"], facts["loss_after"])
        held_out = [ends[0], *self.trainer.held_out_curve, ends[1]]
        curves = {"Training loss": self.trainer.curve, "Held-out loss": held_out}
        page = html_page.page({**about, **facts}, curves, tables)
        Path(inputs["report"].path).write_text(page, encoding="utf-8")
        if self._export:
            self._export.copy(folder)
            inputs["model"].metadata["export_uri"] = inputs["export_uri"]

    def _saved(self, whole: bool, dtype: Any, rows: Rows) -> tuple[Score, bool]:
        """The score of what was saved, and whether it loads in float32."""
        folder, group = self.inputs["model"].path, self.group

        def scored() -> tuple[Score, bool]:
            self.tokenizer.save_pretrained(folder)
            add_serving_files(self._base, folder, self.prepared.ends)
            group.say(f"checking the saved model on {len(rows.data):,} held-out rows")
            self.exported = checking.load(self._base, folder, whole, group.device)
            return self._score_export(rows), self.exported.dtype == torch.float32

        self._remove_model()
        if whole:
            self._trainee.save_whole(folder, dtype)
        else:
            self._trainee.save_adapter(folder)
        return group.decided_by_first(scored)

    @torch.no_grad()
    def _score_export(self, rows: Rows) -> Score:
        plain, losses, labels = self.objective_of(self.exported), [], []
        for row in self.group.told(rows.data, "checking row {:,}"):
            batch = moved(plain.collate([row]), self.group.device)
            losses.append(float(plain(self.exported, batch)))
            labels += [int(label) for label in plain.chosen]
        return Score(float(np.average(losses, weights=rows.weights)), labels)

    def _remove_model(self) -> None:
        self.exported = None
        if self.group.rank == 0:
            shutil.rmtree(self.inputs["model"].path, ignore_errors=True)
        self.group.barrier()

    def _prepare(self, now: datetime) -> Any:
        """An error is returned, so that the ranks that wait end with it too."""
        inputs, say = self.inputs, functools.partial(print, flush=True)

        def check(folder: str) -> Any:
            base = Base(folder, self.kind)
            lora = trainee.check(base, inputs, self.recipe)
            if not base.is_quantized:
                self._memory.check_weights(base.outline)
            return lora

        try:
            rows = self.preparation(inputs, self._scratch, say, now, check)
            prepared = rows.divide()
            folder = pretrained.fetch(inputs["base_model"], inputs["revision"], self._scratch)
            return prepared, folder, rows.checked
        except BadInput as error:
            return error

    def rows(self, stored: Any, tokens: int, numbers: Any = None) -> Rows:
        """All of them or those with these numbers, in passes of so many tokens."""
        objective, chosen = self.objective, slice(None) if numbers is None else numbers
        most = objective.most_rows or self.recipe.micro_batch_size
        deal = functools.partial(dealt, stored.lengths[chosen], tokens, objective.is_joined, most)
        data = stored if numbers is None else [stored[number] for number in numbers]
        return Rows(data, objective.collate, stored.weights[chosen], deal)

    def trained_from(self) -> dict[str, Any]:
        found = {name: self.inputs[name] for name in _DECIDING}
        found["the rows"] = [self.prepared.training.digest, *self.prepared.labels]
        # A restart has the same model, and reading a large one takes minutes.
        if self.group.rank == 0 and (outlasts_execution() or self.recipe.resume_from):
            found["base_model"] = pretrained.digest(self.folder)
        return found


def _check(inputs: Mapping[str, Any], recipe: Recipe) -> None:
    preparing.check_ranges(inputs, _RANGES)
    for name, choices in _CHOICES.items():
        if inputs[name] not in choices:
            raise BadInput(f"{name}: {inputs[name]} is not one of {', '.join(choices)}.")
    if inputs["method"] == "qlora" and recipe.strategy == "fsdp":
        raise BadInput("method: 4-bit weights cannot be sharded. Use strategy ddp, or method lora.")
    if inputs["method"] == "qlora" and not importlib.util.find_spec("bitsandbytes"):
        raise BadInput("method: qlora needs bitsandbytes. Install it where the task runs.")
    # A pipeline cannot leave an input out at run time, but it can leave it empty.
    given = inputs["dataset"] and Path(inputs["dataset"].path)
    is_blank = inputs["data"] and given and given.is_file() and not given.stat().st_size
    if bool(given and not is_blank) == bool(inputs["data"]):
        raise BadInput("give the rows as either the artifact `dataset` or the parameter `data`.")


def _first_start() -> datetime:
    """Some chat templates write the date, and a run that resumes must have the same tokens."""
    folder, now = os.environ.get("TRAINPOOL_CHECKPOINT_DIR"), datetime.now()
    if not folder:
        return now
    path = Path(folder, "first-start")
    if not (path.exists() and path.read_text()):
        path.write_text(now.isoformat())
    return datetime.fromisoformat(path.read_text())
