"""What `finetune` and `finetune_classifier` share, from their inputs to the model's export."""

from __future__ import annotations

import functools
import importlib.util
import logging
import os
import tempfile
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import transformers

from ..training.batches import Rows, shuffled
from ..training.checkpoint_folders import outlasts_execution
from ..training.dealing import Dealer
from ..training.process_group import Group, joined
from ..training.recipe import BadInput, Recipe
from ..training.reporting import Reporter, reporting
from ..training.trainer import Trainer
from . import models, preparing, report, storage, trainee
from .base import Base
from .compiling import compiled
from .destination import Export
from .memory import Memory, peak_bytes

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
    """A subclass gives the preparation, the base, the objective and `train`."""

    preparation = preparing.Preparation

    @classmethod
    def start(cls, inputs: Mapping[str, Any]) -> dict[str, Any]:
        recipe = Recipe.from_inputs(inputs)
        _check(inputs, recipe)
        # KFP's executor turns on INFO for every library, and these would log each request.
        for library in ("httpx", "httpx2"):
            logging.getLogger(library).setLevel(logging.WARNING)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # It would build a plan for each new shape, at about a second each.
        torch.backends.cuda.enable_cudnn_sdp(False)
        with tempfile.TemporaryDirectory() as scratch, joined() as group:  # noqa: SIM117
            with reporting(inputs, recipe, group) as reporter:
                return cls(inputs, recipe, group, scratch, reporter).train()

    def __init__(
        self,
        inputs: Mapping[str, Any],
        recipe: Recipe,
        group: Group,
        scratch: str,
        reporter: Reporter | None = None,
    ) -> None:
        self._reporter = reporter or Reporter(group)
        self.inputs, self.recipe, self.group, self._scratch = inputs, recipe, group, scratch
        self._memory = Memory(inputs, recipe, group)
        self._export = Export(inputs["export_uri"]) if inputs["export_uri"] else None
        # The cheap checks come before the download.
        if self._export and group.rank == 0:
            on_platform = storage.is_remote(inputs["model"].uri)
            self._export.check(on_platform or "KUBERNETES_SERVICE_HOST" in os.environ)
        now = group.decided_by_first(_first_start)
        found = group.once_per_machine(lambda: self._prepare(now))
        if isinstance(found, BadInput):
            raise found
        self.prepared, self.folder = found
        for warning in self.prepared.warnings:
            group.warn(warning)
        training, held_out = self.prepared.training, self.prepared.held_out
        if group.decided_by_first(lambda: training.digest) != training.digest:
            raise BadInput("the replicas read different rows. Give each the same data and model.")
        group.say(f"{len(training):,} rows to train on, and {len(held_out):,} held out")
        self.tokenizer = models.load_tokenizer(self.folder)

    def train(self) -> dict[str, Any]:
        raise NotImplementedError

    def base(self, folder: str) -> Base:
        return Base(folder)

    def load(self, base: Base, objective: Any) -> None:
        recipe, group = self.recipe, self.group
        optimizer = functools.partial(torch.optim.AdamW, fused=True)
        with self._memory.loading():
            self._trainee = own = trainee.Trainee(base, self.inputs, recipe, group)
            self.model, self.objective = own.model, objective(own.model)
            self.trainer = Trainer(
                own.trained, self.objective, recipe, group, optimizer, own.spread, self._reporter
            )

    def fit(self) -> dict[str, Any]:
        inputs, recipe, group, trainer = self.inputs, self.recipe, self.group, self.trainer
        stored = self.prepared.training
        longest = max(int(each.lengths.max()) for each in (stored, self.prepared.held_out))
        tokens = self._memory.tokens_in_a_pass(trainer, self.objective, longest)
        training, self.held_out = (self._rows(e, tokens) for e in (stored, self.prepared.held_out))
        before, steps = trainer.evaluate(self.held_out)["loss"], training.steps(recipe)
        expected = steps * min(recipe.global_batch_size, len(stored)) * stored.lengths.mean()
        with compiled(self.model, inputs["compile"], expected, group):
            every = int(inputs["eval_every_steps"])
            trainer.fit(training, self._trained_from(), self.held_out, every, before, False)
        after = trainer.evaluate(self.held_out)["loss"]
        group.say(f"held-out loss: {before:.4f} before, {after:.4f} after")
        self._reporter.point(step=steps, eval_loss=after)
        facts = {"loss_before": before, "loss_after": after, "steps": steps}
        facts.update(training_rows=len(stored), held_out_rows=len(self.prepared.held_out))
        if trainer.seconds:
            batches = shuffled(len(stored), recipe, trainer.start, steps)
            count = sum(int(stored.lengths[batch].sum()) for batch in batches)
            facts["tokens_per_second"] = round(count / trainer.seconds, 1)
        facts["peak_memory_gib"] = round(-group.least(-peak_bytes(group.device)) / 2**30, 3)
        return facts

    def hand_back(self, facts: dict[str, Any], whole: bool, tables: Mapping[str, Any]) -> None:
        inputs, folder = self.inputs, self.inputs["model"].path
        self._reporter.final(facts["steps"], facts)
        (self._trainee.save_whole if whole else self._trainee.save_adapter)(folder)
        if self.group.rank:
            return
        self.tokenizer.save_pretrained(folder)
        kind = "full" if inputs["method"] == "full" else "merged" if whole else "peft-adapter"
        about = {"base_model": inputs["base_model"], "format": kind, "world_size": self.group.size}
        inputs["model"].metadata.update(about, framework="transformers")
        for name, value in facts.items():
            inputs["metrics"].log_metric(name, value)
        ends = (0, facts["loss_before"]), (facts["steps"], facts["loss_after"])
        held_out = [ends[0], *self.trainer.held_out_curve, ends[1]]
        curves = {"Training loss": self.trainer.curve, "Held-out loss": held_out}
        page = report.page({**about, **facts}, curves, tables)
        Path(inputs["report"].path).write_text(page, encoding="utf-8")
        if self._export:
            self._export.copy(folder)
            inputs["model"].metadata["export_uri"] = inputs["export_uri"]

    def _prepare(self, now: datetime) -> Any:
        """An error is returned, so that the ranks that wait end with it too."""
        inputs, say = self.inputs, functools.partial(print, flush=True)

        def check(folder: str) -> None:
            base = self.base(folder)
            trainee.check(base, inputs, self.recipe)
            if not base.is_quantized:
                self._memory.check_weights(base.outline)

        try:
            prepared = self.preparation(inputs, self._scratch, say, now, check).divide()
            return prepared, models.fetch(inputs["base_model"], inputs["revision"], self._scratch)
        except BadInput as error:
            return error

    def _rows(self, stored: Any, tokens: int) -> Rows:
        objective = self.objective
        most = objective.most_rows or self.recipe.micro_batch_size
        dealer = Dealer(stored.lengths, tokens, not objective.is_joined, most)
        return Rows(stored, objective.collate, stored.weights, dealer.deal)

    def _trained_from(self) -> dict[str, Any]:
        found = {name: self.inputs[name] for name in _DECIDING}
        found["the rows"] = [self.prepared.training.digest, *self.prepared.labels]
        # A restart has the same model, and reading a large one takes minutes.
        if self.group.rank == 0 and (outlasts_execution() or self.recipe.resume_from):
            found["base_model"] = models.digest(self.folder)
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
