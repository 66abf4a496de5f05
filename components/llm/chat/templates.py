"""Learn how a chat template opens and ends an answer, by rendering chats made for the purpose."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from ...training.recipe import BadInput
from .chats import Json, Message

# For a model that has none. It is saved with the tokenizer, so that inference matches.
PLAIN = (
    "{% for m in messages %}{{ m['role'] + ':\\n' + m['content'] }}"
    "{{ eos_token if m['role'] == 'assistant' else '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)
# Letters and digits, which no template trims or escapes.
MARK = "Zq9k{}x"
_U, _A, _V, _B = (MARK.format(number) for number in range(4))
_SCHEMA = {"type": "object", "properties": {"k": {"type": "string", "description": "d"}}}
_TOOL = {"name": "f", "description": "d", "parameters": {**_SCHEMA, "required": ["k"]}}
_STAND_INS = {
    "tools": [{"type": "function", "function": {**_TOOL, "name": MARK.format("tools")}}],
    "documents": [{"title": "t", "text": MARK.format("documents")}],
}


def unsure(cause: str) -> BadInput:
    return BadInput(
        f"the model's chat template {cause}. Change the row, or choose a base_model whose "
        "template can show it."
    )


class Template:
    """With one set of options. The tools and documents themselves may differ from row to row."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], now: datetime) -> None:
        self._tokenizer, self.eos = tokenizer, tokenizer.eos_token
        self.options = {key: _STAND_INS.get(key, options[key]) for key in options}
        self.source = PLAIN
        if tokenizer.chat_template:
            # One date for the whole job, however long it takes.
            self.source = re.sub(
                r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""",
                lambda found: repr(now.strftime(found[2])),
                tokenizer.get_chat_template(None, options.get("tools")),
            )
        special = "".join(f"{re.escape(token)}|" for token in tokenizer.all_special_tokens)
        self._token = re.compile(special + r"<[^<>\s]+>|\[/?[A-Z_]+\]")
        self._parts = self._text_arguments = self._no_content = False
        self._study_answers()
        self._study_calls()

    def render(self, chats: Sequence[Any], options: Any = None, ask: bool = False) -> Any:
        try:
            texts = self._tokenizer.apply_chat_template(
                [[self._adapted(message) for message in chat] for chat in chats],
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=ask,
                **(options or self.options),
            )
        except Exception as error:  # A template may raise anything.
            raise unsure(f"refuses it: {str(error).rstrip('.')}") from None
        for number, chat in enumerate(chats):
            for result in (m["content"] for m in chat if isinstance(m["content"], Json)):
                twice = json.dumps(result, ensure_ascii=False)
                texts[number] = texts[number].replace(twice, result)
        return texts

    def shared(self, first: str, second: str) -> str:
        """What both start with, in whole special tokens."""
        count = len(os.path.commonprefix([first, second]))  # noqa: RUF071
        cut = (t.start() for t in self._token.finditer(first) if t.start() < count < t.end())
        return first[: next(cut, count)]

    def _adapted(self, message: Message) -> Message:
        if "tool_calls" in message:
            message = dict(message)
            if self._no_content:
                message["content"] = message["content"] or None
            if self._text_arguments:
                message["tool_calls"] = [_with_text_arguments(c) for c in message["tool_calls"]]
        if self._parts:
            return {**message, "content": [{"type": "text", "text": message["content"]}]}
        return message

    def _try(self, *contents: Any, ask: bool = False) -> str:
        """Render messages, or the texts of a user and an assistant in turn."""
        chat = [
            {"role": ("user", "assistant")[n % 2], "content": c} if isinstance(c, str) else c
            for n, c in enumerate(contents)
        ]
        try:
            return str(self.render([chat], ask=ask)[0])
        except BadInput as error:
            self._refusal = error
            return ""

    def _study_answers(self) -> None:
        self._refusal = unsure("leaves out or repeats the turns of a plain chat")
        for self._parts in (False, True):
            whole = self._try(_U, _A, _V, _B)
            pieces = re.split("|".join([_U, _A, _V, _B]), whole)
            if len(pieces) == 5:
                break
        else:
            raise self._refusal
        _, earlier, going_on, last, final = pieces
        for key in _STAND_INS.keys() & self.options.keys():
            if MARK.format(key) not in whole:
                raise unsure(f"has no place for {key}")
        # What follows a question at inference. Its `opener`, such as <think>, may be missing
        # from a finished chat.
        self.ask = self._try(_U, ask=True).rpartition(_U)[2]
        header = re.split("</?think>", self.ask)[0]
        header = min(self.shared(header, earlier), self.shared(header, last), key=len)
        self.opener = self.ask[len(header) :]
        if self.opener.strip() and earlier[len(header) :].strip() and "think" not in self.opener:
            raise unsure("starts an answer in one way at inference, and in another in a chat")
        self.doubles_thinking = (
            self._try(_U, f"<think>t</think>{_A}").partition(_U)[2].count("</think>") > 1
        )
        # What ends an answer while the chat goes on, and what ends the last one.
        both = self.shared(final, going_on)
        tokens = list(self._token.finditer(both))
        if tokens:
            # Some templates end every chat by asking for one more answer.
            self.ends = [both[: tokens[0 if final == self.ask else -1].end()].strip()] * 2
        else:
            rest = going_on[len(both) :].lstrip()
            token = self._token.match(rest)
            self.ends = [
                (going_on[: len(going_on) - len(rest) + token.end()] if token else both).strip(),
                final.strip(),
            ]
        self.stops = [self._last_token(end) for end in self.ends]

    def _study_calls(self) -> None:
        """Templates differ in whether arguments are an object or text, and no content is None."""
        function = {"name": _A, "arguments": {"k": _B}}
        call = {"id": "call00001", "type": "function", "function": function}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": _V, "name": "f", "tool_call_id": call["id"]}
        tried = []
        for style in ((False, False), (True, False), (False, True), (True, True)):
            self._text_arguments, self._no_content = style
            text = self._try(_U, turn)
            # An object that is printed as it is would be Python, not JSON.
            tried.append((_A not in text or "{'k'" in text, _B not in text, style, text))
            if not any(tried[-1][:2]):
                break
        self.lacks_calls, self.lacks_arguments, style, text = min(tried)
        self._text_arguments, self._no_content = style
        final = re.split(f"{_A}|{_B}", text)[-1]
        before, found, _ = self._try(_U, turn, result).partition(_V)
        going_on = before.rpartition(_A if self.lacks_arguments else _B)[2] if found else ""
        stop, last = self.stops
        if last and last not in final:
            last = self._last_token(final)
        if not stop or stop not in going_on:
            stop = last or [*self._token.findall(going_on[len(final) :]), ""][0]
        # The same for a turn with calls. The first is empty where it cannot be told.
        self.call_stops = [stop if going_on.count(stop) == 1 else "", last]

    def _last_token(self, text: str) -> str:
        return str(["", *self._token.findall(text)][-1])


def _with_text_arguments(call: Message) -> Message:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}
