"""From a row's columns to a chat, or to a prompt and its answer."""

import json

import pytest

from tests.components.finetune_rows import (
    FUNCTION,
    TOOLS,
    assistant,
    call,
    chat,
    shapes,
    system,
    tool,
    user,
)
from trainpool.components.llm.chat.shapes import Example
from trainpool.components.training.recipe import BadInput

PLAIN = [system("Be brief"), user("Hi\n\nthere"), assistant("Hello")]
RESULT = '{"sky": "clear"}'
ARGUMENTS = '{"days":3}'


def example(row, chat_model=True, **named):
    said = []
    return shapes(**named).example(row, said.append, chat_model), said


def sharegpt(**turns):
    return [{"from": role, "value": value} for role, value in turns.items()]


def gemini(role, *parts):
    return {"role": role, "parts": list(parts)}


def texts(*words):
    return [{"type": "text", "text": word} for word in words]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": PLAIN},
        {"Messages": json.dumps(PLAIN)},
        {"system": "Be brief", "messages": PLAIN[1:]},
        {"system": "Be brief", "messages": PLAIN, "tools": "", "images": []},
        chat(
            {"role": "developer", "content": "Be brief"}, user(texts("Hi\n\n", "there")), PLAIN[2]
        ),
        {"messages": [{"Role": m["role"].title(), "text": m["content"]} for m in PLAIN]},
        {"conversations": sharegpt(system="Be brief", human="Hi\n\nthere", gpt="Hello")},
        {
            "systemInstruction": gemini("user", {"text": "Be brief"}),
            "contents": [
                gemini("user", {"text": "Hi\n\nthere"}),
                gemini("model", {"text": "Hello"}),
            ],
        },
        {"system": [{"text": "Be brief"}], "messages": [user([{"text": "Hi\n\nthere"}]), PLAIN[2]]},
        {"system": "Be brief", "instruction": "Hi", "input": "there", "output": "Hello"},
        {"system": "Be brief", "instruction": "Hi", "context": "there", "response": "Hello"},
        {"system": "Be brief", "instruction": "", "input": "Hi\n\nthere", "output": "Hello"},
        {"system_prompt": "Be brief", "Question": "Hi\n\nthere", "Answer": "Hello"},
        {"system": "Be brief", "prompt": "Hi\n\nthere", "completion": "Hello"},
        {"prompt": PLAIN[:2], "completion": PLAIN[2:]},
        {"prompt": str(PLAIN[:2]), "completion": "Hello"},
        {"messages": PLAIN[:2], "response": "Hello"},
    ],
)
def test_the_same_chat_in_every_shape(row):
    assert example(row) == (Example(messages=PLAIN, learned=[2]), [])


@pytest.mark.parametrize(
    "row",
    [
        chat(
            user("Hi"),
            assistant(None, tool_calls=[call(ARGUMENTS)]),
            tool(RESULT),
            assistant("Fine"),
            tools=TOOLS,
        ),
        chat(
            user("Hi"),
            assistant(None, function_call={"name": "weather", "arguments": ARGUMENTS}),
            {"role": "function", "content": RESULT},
            assistant("Fine"),
            functions=[FUNCTION],
        ),
        chat(
            user("Hi"),
            {"type": "function_call", "name": "weather", "arguments": ARGUMENTS},
            {"type": "function_call_output", "output": RESULT},
            assistant([{"type": "output_text", "text": "Fine", "annotations": []}]),
            tools=[{"type": "function", **FUNCTION}],
        ),
        {
            "conversations": sharegpt(
                human="Hi",
                function_call=json.dumps(call()["function"]),
                observation=RESULT,
                gpt="Fine",
            ),
            "tools": json.dumps([FUNCTION]),
        },
        {
            "contents": [
                gemini("user", {"text": "Hi"}),
                gemini("model", {"functionCall": {"name": "weather", "args": {"days": 3}}}),
                {"parts": [{"functionResponse": {"response": {"sky": "clear"}}}]},
                gemini("model", {"text": "Fine"}),
            ],
            "tools": [{"functionDeclarations": [FUNCTION]}],
        },
        chat(
            user("Hi"),
            assistant([{"type": "tool_use", "name": "weather", "input": {"days": 3}}]),
            user([{"type": "tool_result", "content": texts(RESULT)}]),
            assistant(texts("Fine")),
            tools=[{k.replace("parameters", "input_schema"): v for k, v in FUNCTION.items()}],
        ),
    ],
    ids=["openai", "openai functions", "openai responses", "sharegpt", "gemini", "anthropic"],
)
def test_the_same_tool_call_in_every_shape(row):
    messages = [user("Hi"), assistant("", tool_calls=[call()]), tool(RESULT), assistant("Fine")]
    assert example(row) == (
        Example(messages=messages, learned=[1, 3], options={"tools": TOOLS}),
        [],
    )


@pytest.mark.parametrize(
    ("row", "learned"),
    [
        (chat(user("a"), assistant("", weight=0), user("c"), assistant("d", weight=1)), [3]),
        (
            chat(user("a", weight=0.0), assistant("b"), user("c"), assistant("d", train="false")),
            [1],
        ),
        ({"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]}, [3]),
        ({"history": [["a", "b"]], "instruction": "c", "output": "d"}, [1, 3]),
    ],
)
def test_which_turns_are_learned(row, learned):
    found = example(row)[0]
    assert (
        found.learned == learned and [list(m) for m in found.messages] == [["role", "content"]] * 4
    )


@pytest.mark.parametrize(
    "value",
    [
        {"tree": "ök", "age": 3, "ok": True},
        [{"text": "Oslo", "type": "PLACE"}],
        [1, None],
        0,
        False,
    ],
)
def test_data_as_an_answer_is_json(value):
    text = json.dumps(value, ensure_ascii=False)
    assert example(chat(user("a"), assistant(value)))[0].messages[1]["content"] == text
    assert example({"prompt": "a", "completion": value})[0] == Example("a", text)


def test_named_columns_and_prompt_template():
    row = {"Title": "{a}", "body": 2, "label": "b", "id": 7}
    named = {"prompt_template": r"{{{title}}}\n{body}:", "completion_column": "label"}
    assert example(row, False, **named) == (
        Example("{{a}}\n2:", "b"),
        ["the column id is not used."],
    )
    assert example(row, **named)[0].messages == [user("{{a}}\n2:"), assistant("b")]
    assert example(row, prompt_column="title", completion_column="body")[0] == Example("{a}", "2")
    alpaca = {"instruction": "a", "input": "b", "output": "c"}
    named = {"prompt_column": "instruction", "completion_column": "output"}
    assert example(alpaca, **named)[0] == Example("a\n\nb", "c")
    preference = {"prompt": "a", "chosen": [user("a"), assistant("b")], "rejected": "c"}
    found, said = example(preference, completion_column="chosen")
    assert (found.messages, said) == (preference["chosen"], ["the column rejected is not used."])


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"prompt": "a", "completion": "b", "conversation": 7}, "the column conversation is"),
        ({"instruction": "a", "output": "b", "text": "a b"}, "the column text is not used"),
        (chat(user("a"), assistant("b"), user("c")), "no answer follows its last message"),
        (chat(user(" "), assistant("b")), "a user's message is empty"),
        (chat(user("a", weight=1), assistant("b")), "a user message is marked to be learned"),
        (chat(user([{"type": "text", "text": "a", "lang": "en"}]), assistant("b")), "the key lang"),
    ],
)
def test_warnings(row, warning):
    (said,) = example(row)[1]
    assert warning in said


@pytest.mark.parametrize(
    ("row", "named", "message"),
    [
        ({"prompt": "a"}, {"text_column": "txet"}, "the column txet. Its columns are prompt"),
        ({"a": 1, "output": 2}, {"prompt_template": "{a} {b}"}, "expected the column b"),
        ({}, {"prompt_template": '{"a": {a}}'}, "prompt_template: .* Double a brace"),
        ({}, {"prompt_template": "{a}", "text_column": "a"}, "do not go together"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {}, "preferences"),
        (chat(user("a"), assistant("b"), user("c"), chosen="d", rejected="e"), {}, "preferences"),
        ({"prompt": "a", "completion": "b", "label": False}, {}, "marks this answer as a bad one"),
        ({"prompt": "a", "completion": "b", "weight": 0.5}, {}, "rows cannot be weighted"),
        (
            {"prompt": "a", "completion": "b", "context": "c"},
            {},
            "context may belong to the prompt",
        ),
        ({"problem": "a", "solution": "b", "answer": "c"}, {}, "both answer and solution"),
        ({"text": "a", "output": "b"}, {}, "text may be its prompt"),
        ({"text": [user("a"), assistant("b")]}, {}, "text holds a chat"),
        (chat(user("a"), assistant("b"), image="a.png"), {}, "it has image"),
        (chat(user("a", images=["a.png"]), assistant("b")), {}, "it has images"),
        (
            chat(user([{"type": "image_url", "image_url": {}}]), assistant("b")),
            {},
            "with image_url",
        ),
        ({"contents": [gemini("user", {"fileData": {}})]}, {}, "a part with fileData"),
        (chat(user("a"), assistant("b"), tools=[{"googleSearch": {}}]), {}, "is no function"),
        (chat(*PLAIN, system="Be long"), {}, "the system column and the first message differ"),
        (chat(user("a")), {}, "no assistant answers"),
        (chat(user("a"), assistant("b", weight=0)), {}, "nothing to learn"),
        (chat(user("a"), assistant("b", weight=2)), {}, "has the weight 2"),
        (chat(user("a"), assistant(" ")), {}, "the answer in message 2 is empty"),
        (chat(user("a"), assistant("<think>b</think>")), {}, "the answer in message 2 is empty"),
        (chat({"role": "user", "words": "a"}, assistant("b")), {}, "role, words has no content"),
        (chat({"role": "narrator", "content": "a"}), {}, "has the role narrator"),
        (chat("a", "b"), {}, "expected a list of messages"),
        (chat(user("a"), assistant("", tool_calls=[call('{"days": ')])), {}, "a JSON object"),
    ],
)
def test_mistakes(row, named, message):
    with pytest.raises(BadInput, match=message):
        example(row, **named)
