"""Find the answers in a rendered chat.

The chat is rendered twice, the second time with a mark in each message. If taking the marks out
gives the first rendering, they show where each message is, and that none was left out. The cost
is in line with the turns, and it holds for templates that rewrite earlier turns.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from ...training.recipe import BadInput
from ..data.notes import Note
from .chats import Message
from .shapes import Example
from .templates import MARK, Template, unsure

# After a message's text (e), after its reasoning (r), or before its text (s).
_MARKS = re.compile(MARK.format(r"([ers]\d+)"))
# A template may trim the space that ends a message, or write it as JSON.
_SPACE = re.compile(r"(?:\s|\\[nrt])*")
# Such as /nothink or </tool_response>, at the end of a message.
_SWITCH = re.compile(r"<?/\w+>?\s*$")
_THINKING = ("reasoning_content", "thinking")
# Stands inside a special token that a message has as text. The text is tokenised apart there.
BREAK = MARK.format("b")
_TO_REASON = (
    'Set the column chat_template_kwargs to {"enable_thinking": true} if the model has that, write '
    "the reasoning in the answer's text, or remove it."
)
_KNOWN = {"role", "content", "tool_calls", *_THINKING}


class Masker:
    def __init__(self, tokenizer: Any, now: datetime) -> None:
        self._tokenizer, self._now = tokenizer, now
        self._templates: dict[str, Template] = {}
        self._shown: dict[Any, bool] = {}
        special = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        # Reasoning is given in these.
        special = {*special, *tokenizer.all_special_tokens} - {"<think>", "</think>"}
        self._special = re.compile("|".join(re.escape(t) for t in special if t[1:]) or "(?!)")

    def render(self, example: Example, note: Note) -> tuple[str, list[int]]:
        """The chat as text, and where each answer starts and stops in it."""
        options = example.options
        plain = {k: k in ("tools", "documents") or v for k, v in options.items()}
        key = json.dumps(plain, default=str) if options else ""
        if key not in self._templates:
            self._templates[key] = Template(self._tokenizer, options, self._now)
        template = self._templates[key]
        for name in options:
            if name not in template.source:
                note(f"the model's chat template does not use {name}.")
        chat = _Chat(template, example, note, lambda value: self._as_text(value, note))
        for role, name in {
            (m["role"], k) for m in chat.messages if len(m) > 2 for k in m.keys() - _KNOWN
        }:
            if (role, name) not in self._shown:
                self._shown[role, name] = chat.shows(role, name)
            if not self._shown[role, name]:
                note(f"the model's chat template does not use the key {name} of {role} messages.")
        cuts = chat.cuts(example.learned)
        return chat.text, cuts

    def _as_text(self, value: Any, note: Note) -> Any:
        if isinstance(value, dict):
            return {key: self._as_text(item, note) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_text(item, note) for item in value]
        while isinstance(value, str) and (found := self._special.search(value)):
            note(f"a message has {found[0]}, which is taken as text and not as that token.")
            value = type(value)(value.replace(found[0], found[0][0] + BREAK + found[0][1:]))
        return value


class _Chat:
    def __init__(self, template: Template, example: Example, note: Note, as_text: Any) -> None:
        self._template, self._options, self._note = template, as_text(example.options), note
        self.messages = as_text([self._cleaned(message) for message in example.messages])
        # A mark may disturb a template that looks for a switch in a system or user message.
        for gently in (False, True):
            self._marked = [self._with_marks(n, gently) for n in range(len(self.messages))]
            self.text, marked = template.render([self.messages, self._marked], self._options)
            pieces = _MARKS.split(marked)
            if "".join(pieces[::2]) == self.text:
                break
        else:
            raise unsure("rewrites the text of a message, so the answers cannot be told for sure")
        self._at: dict[str, int] = {}
        at = 0
        for piece, name in zip(pieces[::2], pieces[1::2]):
            at += len(piece)
            if name in self._at and self.messages[int(name[1:])]["role"] != "system":
                raise unsure(f"repeats message {int(name[1:]) + 1}")
            self._at[name] = at
        self._check()

    def shows(self, role: str, key: str) -> bool:
        bare = [{k: m[k] for k in m if (m["role"], k) != (role, key)} for m in self.messages]
        try:
            return bool(self._template.render([bare], self._options)[0] != self.text)
        except BadInput:
            return True

    def cuts(self, learned: Sequence[int]) -> list[int]:
        cuts, wanted = [0], set(learned)
        question = answer = -1
        for number, message in enumerate(self.messages):
            if number in wanted:
                start = self._start(number, question, answer)
                cuts += [start, self._stop(number, start)]
                if not cuts[-3] <= start < cuts[-1]:
                    raise unsure(f"moves message {number + 1}")
            question = number if message["role"] == "user" else question
            answer = number if message["role"] == "assistant" else answer
        return cuts[1:]

    def _cleaned(self, message: Message) -> Message:
        template, content = self._template, message["content"]
        if message["role"] != "assistant":
            return message
        # The template adds the end token.
        for stop in (template.eos, *template.stops):
            while stop and content.rstrip().endswith(stop):
                content = content.rstrip()[: -len(stop)]
                if not content.strip() and "tool_calls" not in message:
                    raise BadInput("an answer is only an end token. Fill it in, or remove it.")
        if template.doubles_thinking and "</think>" in content and "thinking" not in message:
            thought, _, content = content.partition("</think>")
            thought, content = thought.replace("<think>", "", 1).strip(), content.lstrip()
            message = {**message, **dict.fromkeys(_THINKING, thought)}
        return {**message, "content": content}

    def _with_marks(self, number: int, gently: bool) -> Message:
        message = dict(self.messages[number])
        if gently and message["role"] == "system":
            return message
        thought, tag, text = "", "", message["content"]
        if message["role"] == "assistant":
            thought, tag, text = text.rpartition("</think>")
            if thought.replace("<think>", "").strip():
                thought = _marked(thought, f"r{number}")
            elif message.get("thinking"):
                message.update(dict.fromkeys(_THINKING, _marked(message["thinking"], f"r{number}")))
        if text.strip() or message["role"] in ("user", "tool"):
            switch = gently and message["role"] == "user" and _SWITCH.search(text)
            cut = switch.start() if switch else len(text)
            text = _marked(text[:cut], f"e{number}") + text[cut:]
            # Elsewhere, the mark of the message before shows where this one starts.
            follows_call = number and "tool_calls" in self.messages[number - 1]
            if follows_call or (not number and message["role"] == "assistant"):
                rest = text.lstrip()
                text = text[: len(text) - len(rest)] + MARK.format(f"s{number}") + rest
        message["content"] = type(message["content"])(thought + tag + text)
        return message

    def _check(self) -> None:
        reached = 0
        for number, message in enumerate(self._marked):
            role, at = message["role"], self._at.get(f"e{number}")
            if "tool_calls" in message and self._template.lacks_calls:
                raise unsure("has no tool calls")
            if at is None and MARK.format(f"e{number}") in message["content"]:
                raise unsure(f"leaves out the text of message {number + 1} ({role})")
            if at is not None and role != "system":
                if at < reached:
                    raise unsure(f"moves message {number + 1}")
                reached = at

    def _start(self, number: int, question: int, answer: int) -> int:
        """Where the prompt for this answer ends at inference."""
        template, before, ask = self._template, self._marked[number - 1], self._template.ask
        at = self._at.get(f"e{number - 1}" if number else "s0")
        if at is None or (number and "tool_calls" in before):
            raise unsure(f"does not show where message {number + 1} starts")
        if not number:
            return at
        mark = MARK.format(f"e{number - 1}")
        if before["role"] != "user" or not before["content"].rstrip().endswith(mark):
            # Only the last few messages are rendered, or long chats would cost the square.
            first = answer if before["role"] == "tool" and answer > question else number - 1
            window = self._marked[first:number]
            if 0 <= question < first:
                window.insert(0, self._marked[question])
            ask = template.render([window], ask=True)[0].rpartition(mark)[2]
        ask = ask[_past_space(ask, 0) :]
        at, header = _past_space(self.text, at), ask.removesuffix(template.opener)
        if not self.text.startswith(header, at):
            raise _starts_otherwise(number)
        shared = template.shared(ask, self.text[at : at + len(ask)])
        marked, last = self._marked[number], number + 1 == len(self.messages)
        mark = MARK.format(f"r{number}")
        reasons = mark in marked["content"] + marked.get("thinking", "")
        if reasons and f"r{number}" not in self._at:
            if last and ask.rstrip().endswith("<think>") and "tool_calls" not in marked:
                return self._keep_reasoning(number, at, ask)
            if last:
                raise BadInput(f"the model's chat template leaves out its reasoning. {_TO_REASON}")
            self._note("as at inference, the chat template drops the reasoning of earlier answers.")
        if shared != ask and last:
            return self._finish_prompt(number, at + len(shared), ask, len(shared), reasons)
        return at + len(shared)

    def _finish_prompt(self, number: int, at: int, ask: str, written: int, reasons: bool) -> int:
        """For a template that ends a prompt with text which it leaves out of a finished chat."""
        rest, answer = ask[written:], self.text[at:]
        is_open = ask.rstrip().endswith("<think>")
        if reasons and rest.strip() and not is_open:
            raise BadInput(f"the model's chat template asks for no reasoning. {_TO_REASON}")
        if "<think>" in rest and "<think>" in answer:
            raise _starts_otherwise(number)
        more = rest + ("</think>\n\n" if is_open and "</think>" not in answer else "")
        self.text = self.text[:at] + more + answer
        if f"e{number}" in self._at:
            self._at[f"e{number}"] += len(more)
        return at + len(rest)

    def _keep_reasoning(self, number: int, at: int, ask: str) -> int:
        """For a template that asks for reasoning at inference, and strips it from every chat."""
        message, end = self.messages[number], self._at[f"e{number}"]
        answer = message["content"].strip()
        if "</think>" not in answer:
            answer = f"{message['thinking']}\n</think>\n\n{answer}"
        text = self.text[:at] + ask + answer.removeprefix("<think>").lstrip()
        self.text, self._at[f"e{number}"] = text + self.text[end:], len(text)
        return at + len(ask)

    def _stop(self, number: int, start: int) -> int:
        """Where the answer's end token ends."""
        template, text = self._template, self.text
        last, calls = number + 1 == len(self.messages), self.messages[number].get("tool_calls", ())
        stop, at = (template.call_stops if calls else template.stops)[last], -1
        if last and not stop:
            # With no end token the model would never learn to stop.
            self.text = text.rstrip() + template.eos
            at = len(self.text)
        elif calls:
            # Between the turn's end and the next message's text, all is the template's own.
            found = text.rfind(
                stop, start, len(text) if last else self._at.get(f"s{number + 1}", 0)
            )
            at = found + len(stop) if stop and found >= 0 else -1
        elif text.startswith(
            end := template.ends[last], past := _past_space(text, self._at[f"e{number}"])
        ):
            at = past + len(end)
        if at < self._at.get(f"e{number}", 0):
            raise unsure(f"does not show where message {number + 1} ends")
        names = [call["function"]["name"] for call in calls]
        if any(self.text.count(name, start, at) < names.count(name) for name in names):
            raise unsure(f"leaves out a tool call of message {number + 1}")
        if names and template.lacks_arguments and any(c["function"]["arguments"] for c in calls):
            raise unsure("leaves out the arguments of tool calls")
        return at


def _starts_otherwise(number: int) -> BadInput:
    return unsure(f"starts message {number + 1} in one way at inference, and in another here")


def _marked(text: str, name: str) -> str:
    body = text.rstrip()
    return body + MARK.format(name) + text[len(body) :]


def _past_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]
