"""The body of `finetune`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from .checking import Score
from .data.token_file import IGNORED, Tokens
from .model.sft import NextToken
from .run import Run

_SAMPLE_TOKENS = 32


class CausalRun(Run):
    def set_up(self) -> None:
        rows, tokenizer = self.prepared.training, self.tokenizer
        tokenizer.chat_template = self.prepared.chat_template or tokenizer.chat_template
        self.load(self.base(self.folder), NextToken)
        self.objective.choose(self.trainer.call, rows[int(rows.lengths.argmax())].ids, self.group)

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

    def score_plainly(self, model: Any, rows: Sequence[Tokens]) -> Score:
        total = count = 0.0
        for row in self.group.told(rows, "checking row {:,}"):
            ids, labels = (torch.tensor(each, device=self.group.device) for each in row)
            output = model(
                input_ids=ids[None], attention_mask=torch.ones_like(ids[None]), use_cache=False
            )
            learned = labels[1:] != IGNORED
            loss = cross_entropy(output.logits[0, :-1][learned].float(), labels[1:][learned])
            total += float(loss) * int(learned.sum())
            count += int(learned.sum())
        return Score(total / count)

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
