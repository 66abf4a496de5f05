"""Bring the chats of OpenAI, ShareGPT, Gemini and Anthropic to the form that templates take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...training.recipe import BadInput
from ..data.cells import as_text, fold, is_empty, is_set, parsed, refuse_media, take
from ..data.notes import Note

Message = dict[str, Any]
# In a message that is not to be learned. It is removed before a template sees it.
SKIP = "_skip"
_ROLES = {
    name: role
    for role, names in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt model bot ai chatbot chatgpt bing bard",
        "tool": "tool function observation ipython environment functionresponse toolresponse "
        "functioncalloutput",
        "call": "functioncall toolcall",
    }.items()
    for name in names.split()
}
_TEXTS = ("text", "inputtext", "outputtext")
_CALLS, _RESULTS = ("functioncall", "tooluse"), ("functionresponse", "toolresult")
_PARTS = (*_TEXTS, *_CALLS, *_RESULTS, "thinking", "image", "imageurl", "audio", "refusal")


class Json(str):
    """A tool's result that was an object or a list, which must not be encoded a second time."""


def messages(value: Any, note: Note) -> list[Message]:
    found: list[Message] = []
    for given in _listed(parsed(value)):
        for message in _messages(parsed(given), note):
            last = found[-1] if found else {}
            # Some formats give each of a turn's calls a message of its own.
            if "tool_calls" in last and last.keys() == message.keys() and not message["content"]:
                last["tool_calls"] += message["tool_calls"]
            else:
                found.append(message)
    return found


def tools(value: Any) -> list[Any]:
    found = []
    for tool in _objects(value, "tools"):
        if declared := take(tool, "functiondeclarations"):
            found += tools([*declared, tool] if tool else [*declared])
        elif isinstance(tool.get("function"), dict):
            found.append(tool)
        elif "name" in tool:
            renamed = {"parameters" if key == "input_schema" else key: tool[key] for key in tool}
            found.append({"type": renamed.pop("type", "function"), "function": renamed})
        else:
            raise BadInput(f"the tool with {', '.join(tool)} is no function. Name or remove it.")
    return found


def _messages(given: Any, note: Note) -> Iterator[Message]:
    if not isinstance(given, dict):
        raise BadInput("expected a list of messages, each with role and content. Mend the row.")
    role = _ROLES.get(str(given.get("role")))
    if len(given) == 2 and role and role != "call" and isinstance(given.get("content"), str):
        yield {"role": role, "content": given["content"]}
        return
    rest = {key: value for key, value in given.items() if value is not None}
    said = take(rest, "role", "from", "speaker", "author", "type")
    # Gemini's role may be left out.
    role = "user" if not said and "parts" in rest else _ROLES.get(fold(str(said)))
    if not role:
        raise BadInput(
            f"a message with the keys {', '.join(given)} has the role {said}. Give it one of "
            "system, user, assistant and tool."
        )
    parts = take(rest, "parts")
    content = take(rest, "content", "value", "text", "message", "output", "refusal")
    calls = _objects(take(rest, "toolcalls", "functioncall"), "tool_calls")
    if role == "call":
        calls += _objects(content, "a call") if content else [rest]
        role, content, rest = "assistant", "", rest if content else {}
    if content is None and parts is None and not calls and role != "assistant":
        raise BadInput(f"a message with the keys {', '.join(given)} has no content. Add that.")
    message: Message = {"role": role, "content": "", "tool_calls": calls}
    message["thinking"] = as_text(take(rest, "reasoningcontent", "thinking", "reasoning"))
    results: list[Message] = []
    parts = _listed(parts or []) + (_listed(content) if _has_parts(content, role) else [])
    for part in parts:
        _add_part(part, message, results, note)
    if not _has_parts(content, role):
        message["content"] += as_text(content)
        if role == "tool" and isinstance(content, (dict, list)):
            message["content"] = Json(message["content"])
    message["tool_calls"] = [_call(call, note) for call in calls]
    message["reasoning_content"] = message["thinking"]
    if calls and role != "assistant":
        raise BadInput(f"a {role} message calls a tool. Only the assistant can.")
    weight = parsed(take(rest, "weight", "train", "training", "loss"))
    if weight not in (None, 0, 1):
        raise BadInput(f"a message has the weight {weight!r}. Use 1 to learn it, or 0 not to.")
    if weight and role != "assistant":
        note(f"a {role} message is marked to be learned, and only the assistant's are.")
    message[SKIP] = True if parsed(take(rest, "masked")) or weight == 0 else None
    for key in rest:
        if is_set(rest[key]):
            refuse_media(key)
            message.setdefault(key, rest[key])
    yield from results
    if message["content"] or calls or not results:
        yield {key: value for key, value in message.items() if is_set(value) or key == "content"}


def _has_parts(content: Any, role: str) -> bool:
    """As against data, such as a list of entities, which is learned as JSON."""
    if content == [] or (role == "user" and isinstance(content, list) and "'type'" in str(content)):
        return role != "tool"
    return any(
        isinstance(part, dict)
        and (
            (fold(str(part.get("type"))) in _PARTS and len(part) > 1 and part is not content)
            or (len(part) == 1 and fold(*part) in _PARTS and part is not content)
            or (part.keys() == {"type", "text"} and part["type"] == "text")
        )
        for part in _listed(content)
    )


def _add_part(given: Any, message: Message, results: list[Message], note: Note) -> None:
    part = given if isinstance(given, dict) else {"text": given}
    part = {key: value for key, value in part.items() if value is not None}
    kind = fold(str(take(part, "type") or ""))
    if kind in _CALLS or (inner := take(part, *_CALLS)):
        message["tool_calls"].append(part if kind in _CALLS else inner)
        part = {} if kind in _CALLS else part
    elif kind in _RESULTS or (inner := take(part, *_RESULTS)):
        part.update({} if kind in _RESULTS else inner)
        named = {"name": take(part, "name"), "tool_call_id": take(part, "tooluseid", "id")}
        result = take(part, "response", "content")
        results += _messages(
            {"role": "tool", "content": "" if result is None else result, **named}, note
        )
    elif kind in ("", "thinking", "refusal", *_TEXTS) and (
        (text := take(part, "text", "thinking", "refusal", "content")) is not None
    ):
        is_thought = take(part, "thought") or kind == "thinking"
        message["thinking" if is_thought else "content"] += as_text(text)
    else:
        raise BadInput(
            f"a message has a part with {given.get('type') or ', '.join(given)}, and only text "
            "and tool calls can be learned. Remove the part, or the row."
        )
    for key in (key for key in part if is_set(part[key])):
        refuse_media(key)
        note(f"the key {key} of a message's part is not used.")


def _call(given: Any, note: Note) -> Message:
    call = dict(given)
    inner = parsed(take(call, "function") or {})
    call.update(inner if isinstance(inner, dict) else {"name": inner})
    name, arguments = take(call, "name"), take(call, "arguments", "args", "input", "parameters")
    # Some writers encode them twice.
    arguments = {} if is_empty(arguments) else parsed(parsed(arguments))
    if is_empty(name) or not isinstance(arguments, dict):
        raise BadInput("a tool call needs a name, and arguments that are a JSON object. Mend it.")
    found = {"type": "function", "function": {"name": str(name), "arguments": arguments}}
    identity, _ = take(call, "callid", "id", "tooluseid"), take(call, "type")
    for key in call:
        note(f"the key {key} of a tool call is not used.")
    return {"id": identity, **found} if identity else found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _objects(value: Any, what: str) -> list[Any]:
    found = [parsed(item) for item in _listed(parsed(value))] if is_set(value) else []
    if not all(isinstance(item, dict) for item in found):
        raise BadInput(f"{what} is not valid JSON, or not a list of objects. Mend it.")
    return [dict(item) for item in found]
