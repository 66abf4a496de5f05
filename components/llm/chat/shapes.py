"""Find what a row's columns mean: a chat, a prompt with its answer, or plain text."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...training.recipe import BadInput
from ..data.cells import as_text, fold, is_empty, is_set, parsed, refuse_media, take
from ..data.columns import Template, called
from ..data.json_rows import is_chat
from ..data.notes import Note
from . import chats
from .chats import SKIP, Message

# The columns that are found without being named. The first of each wins over the others.
_USUAL = {
    "messages": "messages conversations conversation contents chat dialog dialogue",
    "prompt": "prompt instruction question query problem inputtext user human input",
    "completion": "completion output response answer solution outputtext assistant",
    "text": "text",
}
_SHAPES = (("messages",), ("prompt", "completion"), ("text",))
_CHATS, _ANSWERS = _USUAL["messages"].split()[1:], _USUAL["completion"].split()
_CONTEXT = ("input", "context")
_NAME_THEM = (
    "Name yours with prompt_column or prompt_template and completion_column, with "
    "messages_column, or with text_column."
)


@dataclass
class Example:
    """A chat, or else a prompt and the answer that follows it directly."""

    prompt: str = ""
    answer: str = ""
    messages: list[Message] = field(default_factory=list)
    # The numbers of the messages to learn.
    learned: list[int] = field(default_factory=list)
    # For the chat template, such as the tools.
    options: dict[str, Any] = field(default_factory=dict)


class Shapes:
    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self._named = {role: inputs[f"{role}_column"] for role in _USUAL}
        self._template = Template(inputs["prompt_template"])
        self._fields = self._template.fields
        given = {role for role, name in self._named.items() if name}
        self._shapes = [
            s for s in _SHAPES if given | ({"prompt"} if self._fields else set()) <= set(s)
        ]
        if not self._shapes or (self._fields and "prompt" in given):
            raise BadInput(f"the columns that are named do not go together. {_NAME_THEM}")
        self._find = functools.lru_cache(256)(self._columns)

    def fits(self, names: Sequence[str]) -> bool:
        return bool(self._find(tuple(names)))

    def example(self, row: Mapping[str, Any], note: Note, chat_model: bool = True) -> Example:
        names = tuple(row)
        # A column such as `conversation` may as well hold a number or a title.
        likely = tuple(n for n in names if fold(n) not in _CHATS or _is_list(row[n]))
        columns, rest = self._find(likely) or self._find(names), dict(row)
        if not any(self._named.values()) and is_set(take(dict(row), "rejected")):
            raise BadInput(
                "chosen and rejected are preferences, which finetune does not train on. To learn "
                "the chosen answers alone, set completion_column to chosen."
            )
        if not columns:
            wanted = [*filter(None, self._named.values()), *self._fields]
            lacks = [name for name in wanted if fold(name) not in map(fold, names)]
            usual = (
                "prompt and completion" if wanted else "messages, prompt and completion, or text"
            )
            raise BadInput(
                f"expected the column {' and '.join(lacks) or usual}. Its columns are "
                f"{', '.join(map(str, names))}. {_NAME_THEM}"
            )
        values = {role: row[name] for role, name in columns.items()}
        for role, name in columns.items():
            rest.pop(name, None)
            if role in _USUAL and is_empty(values[role]) and not self._has_input(role, rest):
                raise BadInput(f"{name} is empty. Fill it in, or remove the row.")
        if "text" in values:
            if is_chat(_as_chat(values["text"])):
                raise BadInput(f"{columns['text']} holds a chat. Name it with messages_column.")
            if not self._named["text"] and is_set(take(dict(rest), *_ANSWERS)):
                raise BadInput(f"it has an answer, and text may be its prompt. {_NAME_THEM}")
            example = Example(answer=as_text(values["text"]))
        elif "messages" in values:
            example = _chat(chats.messages(values["messages"], note), rest, note)
        else:
            example = self._pair(columns, values, rest, note, chat_model)
        for name, value in rest.items():
            if is_set(value):
                _leave_out(name, value, "text" in values, note)
        return example

    def _columns(self, names: Sequence[str]) -> dict[str, str]:
        """The column for each role, and for each `{field}` of the template."""
        for shape in self._shapes:
            named = {role: self._named[role] for role in shape}
            found = {
                role: [name for one in wanted for name in called(names, one)]
                for role, wanted in self._template.wanted(named, _USUAL, "prompt").items()
            }
            if all(found.values()):
                return {role: candidates[0] for role, candidates in found.items()}
        return {}

    def _has_input(self, role: str, rest: Mapping[str, Any]) -> bool:
        return role == "prompt" and is_set(take(dict(rest), *_CONTEXT))

    def _pair(self, columns: Any, values: Any, rest: Any, note: Note, chat_model: bool) -> Example:
        # Only these are text to continue. An instruction or a question is a turn of a chat.
        plain = True
        for role in ("prompt", "completion"):
            if role in columns and not self._named[role] and fold(columns[role]) != role:
                plain = False
                for name in rest:
                    if fold(name) in set(_USUAL[role].split()) - {"input"} and is_set(rest[name]):
                        raise BadInput(
                            f"both {columns[role]} and {name} could be the {role}. {_NAME_THEM}"
                        )
        prompt, answer = _as_chat(values.get("prompt")), _as_chat(values["completion"])
        if self._fields:
            prompt = self._template.filled(values)
            plain = not chat_model
        elif not is_chat(prompt):
            more = [name for name in rest if fold(name) in _CONTEXT and is_set(rest[name])]
            if more and plain and fold(columns["prompt"]) != "instruction":
                raise BadInput(
                    f"{more[0]} may belong to the prompt. Say what does with prompt_template, "
                    f"such as {{{columns['prompt']}}}\\n\\n{{{more[0]}}}."
                )
            prompt = "\n\n".join(
                as_text(v) for v in (prompt, *map(rest.pop, more)) if not is_empty(v)
            )
        history = parsed(take(rest, "history"))
        if is_set(history) and not is_chat(history):
            if not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in history):
                raise BadInput("expected pairs of a question and its answer in history. Mend it.")
            history = [turn for q, a in history for turn in _turns(q, "user") + _turns(a)]
        asked = chats.messages(_turns(prompt, "user"), note)
        answers = chats.messages(_turns(answer), note)
        # Preference data often repeats the prompt before each answer.
        answers = answers[len(asked) :] if answers[: len(asked)] == asked else answers
        before = chats.messages(history, note) if is_set(history) else []
        example = _chat([*before, *({**m, SKIP: True} for m in asked), *answers], rest, note)
        if (
            plain
            and len(example.messages) == 2
            and not (example.options or is_chat(prompt) or is_chat(answer))
        ):
            return Example(prompt, as_text(answer))
        return example


def _chat(messages: list[Message], rest: dict[str, Any], note: Note) -> Example:
    system = take(rest, "system", "systemprompt", "systeminstruction", "systemmessage")
    if is_set(system):
        given = system if isinstance(system, dict) else {"content": system}
        first = chats.messages({**given, "role": "system"}, note)[0]
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, first)
        elif messages[0]["content"] != first["content"]:
            raise BadInput("the system column and the first message differ. Keep one of them.")
    if messages and messages[-1]["role"] != "assistant":
        if (answer := take(rest, *_ANSWERS)) is not None:
            messages += chats.messages(_turns(_as_chat(answer)), note)
        else:
            note("no answer follows its last message, so nothing is learned from that.")
    learned = [n for n, m in enumerate(messages) if not m.pop(SKIP, 0) and m["role"] == "assistant"]
    if any(m["role"] == "user" and not m["content"].strip() for m in messages):
        note("a user's message is empty.")
    for number in learned:
        message = messages[number]
        if not (message["content"].rpartition("</think>")[2].strip() or "tool_calls" in message):
            raise BadInput(
                f"the answer in message {number + 1} is empty. Fill it in, or remove it."
            )
    if not any(learned):
        raise BadInput(
            "no assistant answers another message, or each answer has the weight 0, so there is "
            "nothing to learn. Add an answer, or remove the row."
        )
    options = {}
    if rest:
        given = take(rest, "chattemplatekwargs")
        options = dict(parsed(given)) if is_set(given) else {}
        more = chats.tools(take(rest, "tools", "functions")), parsed(take(rest, "documents"))
        options.update({k: v for k, v in zip(("tools", "documents"), more) if is_set(v)})
    return Example(messages=messages, learned=learned, options=options)


def _turns(value: Any, role: str = "assistant") -> Any:
    return value if is_chat(value) else [{"role": role, "content": as_text(value)}]


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip()[:1] == "[")


def _as_chat(value: Any) -> Any:
    """The messages in a cell, or else the cell as it is."""
    if isinstance(value, dict) and {"role", "content"} <= value.keys():
        return [value]
    found = parsed(value) if _is_list(value) else None
    found = [parsed(item) for item in found] if isinstance(found, list) else []
    keys = set(map(fold, found[0])) if is_chat(found) else set()
    return found if keys & {"content", "value", "parts", "text", "toolcalls"} else value


def _leave_out(name: str, value: Any, is_text: bool, note: Note) -> None:
    key, said = fold(name), fold(str(value)[:9])
    if not is_text:
        refuse_media(name)
    if key in ("label", "ktotag") and said == "false" and not is_text:
        raise BadInput(f"{name} marks this answer as a bad one. Remove such rows.")
    if key in ("weight", "sampleweight") and said not in ("1", "1.0", "true"):
        raise BadInput(f"{name} is {value}, and rows cannot be weighted. Remove the row or {name}.")
    note(f"the column {name} is not used.")
