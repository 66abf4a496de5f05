"""Turn rows into tokens, a batch at a time."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from ...training.recipe import BadInput
from ..data.notes import Notes, about
from ..data.readers import Row
from ..data.token_file import Batch, Limit
from .masks import BREAK, Masker
from .shapes import Shapes
from .templates import PLAIN

# Text that a piece is tokenised after. The first that does not merge with it serves.
_LEADS = ("\n", "\ue000", "0", "=")


class Encoder:
    def __init__(
        self, tokenizer: Any, shapes: Shapes, limit: Limit, now: datetime, stops: Sequence[int] = ()
    ) -> None:
        """`stops` are the tokens at which the base model's generation ends."""
        if tokenizer.eos_token_id is None:
            raise BadInput("base_model: its tokenizer has no end token. Name a causal model.")
        self._tokenizer, self._shapes, self._limit = tokenizer, shapes, limit
        self._masker = Masker(tokenizer, now)
        self._added = set(tokenizer.get_added_vocab().values())
        self._stops = [stop for stop in stops if stop in self._added]
        usual, bare = tokenizer("a")["input_ids"], self._ids(["a"])[0]
        self._bos = usual[: usual.index(bare[0])]
        self._leads = dict(zip(_LEADS, self._ids(_LEADS)))
        if self._following(["a"]) == [bare]:
            # This one puts no space before a text.
            self._leads = {"": []}

    def __call__(self, rows: Sequence[Row]) -> Batch:
        notes, chats, pairs, unfinished = Notes(), {}, {}, set()
        chat_model, eos = bool(self._tokenizer.chat_template), self._tokenizer.eos_token
        for number, (place, row) in enumerate(rows):
            said: dict[str, None] = {}
            with about(place):
                example = self._shapes.example(row, said.setdefault, chat_model)
                if example.messages:
                    text, cuts = self._masker.render(example, said.setdefault)
                    chats[number] = self._limit.within(text).encode().decode(), cuts
                    if example.learned[-1] + 1 < len(example.messages):
                        unfinished.add(number)
                else:
                    answer = example.answer
                    while answer.rstrip().endswith(eos):
                        answer = answer.rstrip().removesuffix(eos)
                    if not answer.encode().strip():
                        raise BadInput("the answer is only an end token. Fill it in.")
                    parts = example.prompt.encode().decode(), answer
                    pairs[number] = self._limit.within(parts[0]), self._limit.within(parts[1])
            for text in said:
                notes.add(text, place)
        found = dict(zip(chats, self._chats(list(chats.values()))))
        found.update(zip(pairs, self._pairs(list(pairs.values()))))
        whole, ends = [], set()
        for number, (place, _) in enumerate(rows):
            ids = found[number]
            if number not in unfinished and len(learned := np.flatnonzero(ids >= 0)):
                end = int(ids[learned[-1]])
                if len(ids) <= self._limit.tokens:
                    ends.add(end)
                if self._stops and end not in self._stops:
                    # An adapter cannot change where its base stops, so that token is learned too.
                    ids = np.append(ids[: learned[-1] + 1], np.int32(self._stops[0]))
            self._limit.check(len(ids), place)
            whole.append(ids)
        cut = [row[: self._limit.tokens] for row in whole]
        # Nothing predicts the first token.
        counts = [(len(w), len(c), np.count_nonzero(c[1:] >= 0)) for w, c in zip(whole, cut)]
        template = PLAIN if chats and not chat_model else None
        sizes = np.array(counts, np.int64)
        return Batch(
            np.concatenate(cut), sizes, notes, template, ends=frozenset(ends & self._added)
        )

    def _pairs(self, pairs: Sequence[tuple[str, str]]) -> Iterator[Any]:
        # Apart, so that the prompt's tokens are those that it will have at inference.
        starts = self._ids([prompt or answer for prompt, answer in pairs])
        answers = iter(self._following([answer for prompt, answer in pairs if prompt]))
        for (prompt, _), start in zip(pairs, starts):
            bos = [] if start[: len(self._bos)] == self._bos else self._bos
            asked, answer = (bos + start, next(answers)) if prompt else (bos, start)
            yield _masked([*asked, *answer, self._tokenizer.eos_token_id], [len(asked), None])

    def _chats(self, chats: Sequence[tuple[str, list[int]]]) -> Iterator[Any]:
        if not chats:
            return
        fast = self._tokenizer.is_fast
        found = self._encode([text for text, _ in chats], return_offsets_mapping=fast)
        for number, (text, cuts) in enumerate(chats):
            ids = found["input_ids"][number]
            is_plain = fast and BREAK not in text
            places = is_plain and self._places(text, cuts, ids, found["offset_mapping"][number])
            if not places:
                first, *rest = text[: cuts[0]].split(BREAK)
                ids, places = self._ids([first])[0], []
                pieces = [text[start:stop] for start, stop in zip(cuts, [*cuts[1:], None])]
                for parts in [rest, *(piece.split(BREAK) for piece in pieces)]:
                    ids += itertools.chain.from_iterable(self._following(parts))
                    places.append(len(ids))
                places.pop()
            yield _masked(ids, places)

    def _places(self, text: str, cuts: list[int], ids: list[int], offsets: Any) -> Any:
        """The token at each cut, or None if one token has both prompt and answer in it."""
        places = [bisect.bisect_left(offsets, (cut,)) for cut in cuts]
        for number, (cut, place) in enumerate(zip(cuts, places)):
            over = text[cut : offsets[place - 1][1]] if place else ""
            # An end token or a special one may take in the space after it.
            if over and not (over.isspace() and (number % 2 or ids[place - 1] in self._added)):
                return None
        return places

    def _following(self, texts: Sequence[str]) -> list[list[int]]:
        """As they go on from other text. Alone, Llama's tokenizer would put a space before each."""
        found: dict[str, list[int]] = {}
        for lead, start in self._leads.items():
            left = [text for text in texts if text not in found]
            for text, ids in zip(left, self._ids([lead + text for text in left])):
                if ids[: len(start)] == start:
                    found[text] = ids[len(start) :]
        if lost := set(texts) - found.keys():
            raise BadInput(f"base_model: its tokenizer cannot go on with {min(lost)[:40]!r}.")
        return [found[text] for text in texts]

    def _ids(self, texts: Sequence[str]) -> Any:
        return self._encode(list(texts))["input_ids"] if texts else []

    def _encode(self, texts: list[str], **options: bool) -> Any:
        return self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options
        )


def _masked(ids: list[int], places: Sequence[Any]) -> Any:
    row = ~np.array(ids, np.int32)
    for start, stop in zip(places[::2], places[1::2]):
        row[start:stop] ^= -1
    return row
