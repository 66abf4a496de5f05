"""The body of `finetune`."""

from __future__ import annotations

from typing import Any

import torch

from .data.token_file import IGNORED
from .model.base_model import Base
from .model.sft import NextToken
from .run import Run

_SAMPLE_TOKENS = 32


class CausalRun(Run):
    def objective_of(self, model: Any) -> NextToken:
        return NextToken(model)

    def set_up(self) -> None:
        self.tokenizer.chat_template = self.prepared.chat_template or self.tokenizer.chat_template
        self.load(Base(self.folder))
        self.objective.choose(self.trainer.call, self.longest_row, self.group)

    def train(self) -> dict[str, Any]:
        inputs, prepared = self.inputs, self.prepared
        self.set_up()
        count = min(int(inputs["samples"]), len(prepared.held_out))
        samples = [_divided(prepared.held_out[number]) for number in range(count)]
        whole, is_first = inputs["merge"] or inputs["method"] == "full", self.group.rank == 0
        is_sharded = self.recipe.strategy == "fsdp"
        with self.objective.as_loaded():
            asked = samples if is_sharded or is_first else []
            before = [self.trainer.call(self._answer, self.model, p, is_sharded) for p, _ in asked]
        self.group.barrier()
        facts = self.fit()
        self.save(facts, whole)
        after = [self._answer(self.exported, prompt) for prompt, _ in samples if is_first]
        rows = [
            [self._text(prompt[-400:]), self._text(answer[:200]), *answers]
            for (prompt, answer), *answers in zip(samples, before, after)
        ]
        table = {"Held-out samples": [("Prompt", "Expected", "Before", "After"), *rows]}
        self.hand_back(facts, whole, table if rows else {})
        return facts

    def _answer(self, model: Any, ids: Any, together: bool = False) -> str:
        prompt = torch.tensor(ids, device=self.group.device)[None]
        try:
            whole = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=min(_SAMPLE_TOKENS, self.prepared.length - len(ids)),
                do_sample=False,
                pad_token_id=self.tokenizer.eos_token_id,
                synced_gpus=together,
                # A model that is too large for its GPU takes seconds for a token.
                max_time=None if together else 60,
            )
        except Exception as error:  # A sample is not worth a training.
            self.group.warn(f"a sample could not be generated: {error!r:.200}")
            return ""
        return self._text(whole[0, len(ids) :])

    def _text(self, ids: Any) -> str:
        return str(self.tokenizer.decode(ids.tolist(), skip_special_tokens=True))


def _divided(row: Any) -> tuple[Any, Any]:
    """Plain text has no prompt, so the model is given its first half."""
    start = int((row.labels != IGNORED).argmax())
    start = start if start > 1 else max(len(row.ids) // 2, 1)
    return row.ids[:start], row.ids[start:]
