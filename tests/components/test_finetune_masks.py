"""Which tokens a row becomes, and which of them are learned."""

import importlib.util
import itertools
import re
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from tests.components.finetune_rows import TOOLS, assistant, call, chat, shapes, system, tool, user
from trainpool.components.llm.chat.masks import Masker
from trainpool.components.llm.chat.tokenizing import Encoder
from trainpool.components.llm.data.token_file import Limit
from trainpool.components.training.recipe import BadInput

pytestmark = pytest.mark.slow
NOW = datetime.now()
END = "<|im_end|>"
ASK = "{{ '<|im_start|>assistant\\n' if add_generation_prompt else %s }}"
# Only the last turn keeps its reasoning, or is given an empty one.
THINKING = (
    "{% for m in messages %}{% set thought, tag, said = m.content.rpartition('</think>') %}"
    "{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' and loop.last %}"
    "{{ (thought or '<think>') + '</think>' }}{% endif %}{{ said }}"
    "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }}{% endfor %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}" + ASK % "''"
)
# One more end token closes a finished chat.
CLOSING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}" + ASK % "'<|endoftext|>'"
)
NO_END = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + '\\n' }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt else '' }}"
)
TRL = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TWO = [user("North or South?"), assistant("North"), user("Sure?"), assistant("Quite.")]
CALL = assistant(None, tool_calls=[call('{"days":37}', id="call12345")])
CALLS = [
    user("Rain?"),
    CALL,
    tool("Dry\n", name="weather", tool_call_id="call12345"),
    assistant("No."),
]


def real(name):
    return (TRL / f"{name}.jinja").read_text()


def encode(tokenizer, row):
    """All tokens, the stretches of text that are learned, and the warnings."""
    batch = Encoder(tokenizer, shapes(), Limit(10_000, False), NOW)([("rows:1", row)])
    runs = itertools.groupby(batch.tokens.tolist(), lambda token: token >= 0)
    learned = [tokenizer.decode(list(run)) for is_learned, run in runs if is_learned]
    return np.maximum(batch.tokens, ~batch.tokens).tolist(), learned, " ".join(batch.notes.lines())


@pytest.mark.parametrize(
    ("template", "messages", "learned"),
    [
        (CLOSING, TWO, [f"North{END}", f"Quite.{END}"]),
        (CLOSING, [TWO[0], assistant("North", weight=0), *TWO[2:]], [f"Quite.{END}"]),
        (CLOSING, [assistant("Hi"), *TWO[:2], TWO[3]], [f"Hi{END}", f"North{END}", f"Quite.{END}"]),
        (
            THINKING,
            [CALLS[0], assistant(None, tool_calls=[call({})]), *CALLS[2:]],
            [f"CALL weather{END}", f"<think></think>No.{END}"],
        ),
        (
            THINKING,
            [
                user("a"),
                assistant("<think>purple</think>Plum"),
                user("b"),
                assistant("<think>small</think>Fig"),
            ],
            [f"Plum{END}", f"<think>small</think>Fig{END}"],
        ),
    ],
)
def test_templates_that_rewrite_turns(tokenizer, template, messages, learned):
    tokenizer.chat_template = template
    ids, found, _ = encode(tokenizer, chat(*messages))
    given = [{**message, "content": message["content"] or ""} for message in messages]
    assert found == learned
    assert ids == tokenizer.apply_chat_template(given, return_dict=True)["input_ids"]


@pytest.mark.parametrize(
    ("name", "messages", "learned"),
    [
        ("smollm2", [TWO[0], assistant(f"North{END}\n")], [f"North{END}"]),
        (
            "qwen3",
            [
                user("a"),
                assistant("<think>b</think>c"),
                user("<tool_response>d</tool_response>"),
                assistant("<think>e</think>f"),
            ],
            [f"<think>\nb\n</think>\n\nc{END}", f"<think>\ne\n</think>\n\nf{END}"],
        ),
        ("phi3", TWO, ["North<|end|>", "Quite.<|end|>"]),
        ("gemma3", [system("Hm"), *TWO], ["North<end_of_turn>", "Quite.<end_of_turn>"]),
        ("llama3_1_v2", TWO, ["North<|eot_id|>", "Quite.<|eot_id|>"]),
        (
            "llama3_1",
            CALLS,
            ['{"name": "weather", "parameters": {"days": 37}}<|eot_id|>', "No.<|eot_id|>"],
        ),
        ("glm4moe", TWO, ["\n<think></think>\nNorth<|user|>", f"\n<think></think>\nQuite.{END}"]),
        (
            "gemma4",
            CALLS,
            ["<|tool_call>call:weather{days:37}<tool_call|><|tool_response>", "No.<turn|>"],
        ),
        (
            "qwen3",
            [*CALLS[:3], assistant("No.", reasoning_content="Dry")],
            [
                f'<tool_call>\n{{"name": "weather", "arguments": {{"days": 37}}}}\n</tool_call>{END}',
                f"<think>\nDry\n</think>\n\nNo.{END}",
            ],
        ),
        (
            "gptoss",
            [*CALLS, *TWO[2:]],
            [
                ' to=functions.weather<|channel|>commentary json<|message|>{"days": 37}<|call|>',
                "<|channel|>final<|message|>No.<|end|>",
                "<|channel|>final<|message|>Quite.<|return|>",
            ],
        ),
        (
            "deepseek_r1_distill",
            [user("a"), assistant("<think>\nHm</think>Fig")],
            ["Hm</think>Fig<\uff5cend▁of▁sentence\uff5c>"],
        ),
        (
            "deepseek_r1_distill",
            [user("a"), assistant("Fig")],
            ["</think>\n\nFig<\uff5cend▁of▁sentence\uff5c>"],
        ),
        ("gemma4_v9", TWO[:2], ["North<turn|>"]),
    ],
)
def test_real_templates_to_the_letter(tokenizer, name, messages, learned):
    tokenizer.chat_template = real(name)
    assert encode(tokenizer, chat(*messages))[1] == learned


def test_every_template_that_trl_ships(tokenizer):
    """Each answer is learned to its end token, from where its prompt ends at inference."""
    paths, with_calls = sorted(TRL.glob("*.jinja")), 0
    for path in paths:
        tokenizer.chat_template, masker = path.read_text(), Masker(tokenizer, NOW)
        for row, answers in (
            (chat(*TWO), ["North", "Quite."]),
            (chat(*CALLS, tools=TOOLS), ["37", "No."]),
        ):
            example = shapes().example(row, [].append)
            try:
                text, cuts = masker.render(example, [].append)
            except BadInput as error:
                assert "tools" in row and re.search(
                    "no place for tools|no tool calls", str(error)
                ), path.name
                continue
            with_calls += "tools" in row
            for number, start, stop, answer in zip(
                (1, 3), cuts[::2], cuts[1::2], answers, strict=True
            ):
                learned = text[start:stop]
                assert learned.count(answer) == 1, path.name
                assert re.search(r"<[^<>\s]+>$", learned), path.name
                assert not re.search(
                    r'South|Sure|Rain|Dry|[|m]_?start\|>|header|"37"|\\"', learned
                ), path.name
                if "['text']" not in tokenizer.chat_template:
                    asked = tokenizer.apply_chat_template(
                        example.messages[:number],
                        tools=row.get("tools"),
                        tokenize=False,
                        add_generation_prompt=True,
                    )
                    # Earlier turns may be rewritten, so only what follows the last one is compared.
                    last = example.messages[number - 1]["content"].strip()
                    ask, before = (each.rpartition(last)[2] for each in (asked, text[:start]))
                    assert ask.startswith(before) and not learned.startswith(
                        ask[len(before) :][:3] or "\0"
                    ), path.name
                    left_out = "" if number == 3 else r"(?s)\s*|.*(think|thought).*"
                    assert re.fullmatch(left_out, ask[len(before) :]), path.name
    assert len(paths) >= 16 and with_calls > len(paths) / 2


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (CLOSING, chat(*CALLS), "rows:1: the model's chat template has no tool calls"),
        (None, chat(*CALLS), "has no tool calls"),
        (CLOSING, chat(*TWO, tools=TOOLS), "has no place for tools"),
        (CLOSING, chat(*TWO, documents=[{"text": "a"}]), "has no place for documents"),
        (CLOSING.replace("m.content", "m.content[:9]"), chat(*TWO), "rewrites the text"),
        (real("gemma"), chat(system("a"), *TWO), "refuses it: System role not supported"),
        (real("phi3"), chat(TWO[0], tool("a"), TWO[1]), r"leaves out the text of message 2 \(tool"),
        (real("llama3_1"), chat(TWO[0], {**CALL, "content": "Wait"}), "leaves out the text"),
        (
            real("gptoss"),
            chat(TWO[0], assistant("", tool_calls=[call(), call()])),
            "out a tool call",
        ),
        (CLOSING, chat(TWO[0], assistant("b", thinking="c")), "leaves out its reasoning"),
        (real("laguna"), chat(TWO[0], assistant("b", thinking="c")), "asks for no reasoning"),
        (THINKING, chat(*CALLS), "leaves out the arguments"),
        (CLOSING, chat(TWO[0], assistant(END)), "only an end token"),
        (None, {"text": "cut \ud83d"}, "rows:1: it has half of a character"),
        (None, chat(user("cut \ud83d"), TWO[1]), "rows:1: it has half of a character"),
    ],
    ids=range(15),
)
def test_what_a_template_cannot_show_is_refused(tokenizer, template, row, message):
    tokenizer.chat_template = template
    with pytest.raises(BadInput, match=message):
        encode(tokenizer, row)


def test_what_a_template_leaves_out_is_named(tokenizer):
    row = chat(
        user("a", name="Al"),
        assistant("b", thinking="c"),
        *TWO[:2],
        chat_template_kwargs={"enable_thinking": False},
    )
    warnings = encode(tokenizer, row)[2]
    assert all(word in warnings for word in ("key name of user", "reasoning", "enable_thinking"))
    tokenizer.chat_template = real("qwen3")
    assert encode(tokenizer, chat(*TWO[:2], chat_template_kwargs={"enable_thinking": False}))[
        1:
    ] == ([f"North{END}"], "")


@pytest.mark.parametrize(
    ("template", "answer"), [(None, "North"), (CLOSING, "\n  indented"), (NO_END, "North")]
)
def test_a_chats_prompt_has_the_tokens_of_inference(tokenizer, template, answer):
    tokenizer.chat_template = template
    ids, learned, _ = encode(tokenizer, chat(TWO[0], assistant(answer)))
    asked = (
        tokenizer.apply_chat_template(TWO[:1], add_generation_prompt=True, return_dict=True)[
            "input_ids"
        ]
        if template
        else tokenizer("user:\nNorth or South?\nassistant:\n")["input_ids"]
    )
    assert learned == [answer + END] and ids[: len(asked)] == asked


@pytest.fixture(scope="module")
def llama():
    """Llama's own class, which puts a space before a text, with a few tokens."""
    from transformers import LlamaTokenizer

    pieces = ["<unk>", "<s>", "</s>", *"▁importnuy\n", "▁p", "mp"]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    return LlamaTokenizer(vocab, [("▁", "p"), ("m", "p")], add_bos_token=True)


@pytest.mark.parametrize(
    ("row", "text", "learned"),
    [
        ({"prompt": "import num", "completion": "py"}, "<s> import numpy</s>", "py</s>"),
        ({"prompt": "import", "completion": " py</s>\n"}, "<s> import py</s>", "py</s>"),
        ({"text": "<s>import</s>"}, "<s>import</s>", "<s>import</s>"),
        ({"text": "import"}, "<s> import</s>", "import</s>"),
    ],
)
def test_nothing_is_added_or_doubled(llama, row, text, learned):
    ids, found, _ = encode(llama, row)
    assert (llama.decode(ids), found) == (text, [learned])
    asked = llama(row.get("prompt", ""))["input_ids"]
    assert ids[: len(asked)] == asked


@pytest.mark.parametrize("name", ["llama3_1", "gptoss", "qwen2_5"])
def test_a_result_that_is_an_object_is_encoded_once(tokenizer, name):
    tokenizer.chat_template = real(name)
    messages = [CALLS[0], assistant("", tool_calls=[call()]), tool({"sky": "é"}), CALLS[3]]
    ids, learned, _ = encode(tokenizer, chat(*messages))
    assert (
        '{"sky": "é"}' in tokenizer.decode(ids) and "No." in learned[1] and "sky" not in learned[1]
    )


def test_rendering_grows_in_line_with_the_turns(tokenizer, monkeypatch):
    tokenizer.chat_template, render, rendered = real("qwen2_5"), tokenizer.apply_chat_template, []

    def counting(chats, **options):
        rendered.extend(map(len, chats))
        return render(chats, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    messages = [CALLS[0], *CALLS[1:3] * 100, CALLS[3], *TWO * 50]
    assert len(encode(tokenizer, chat(*messages))[1]) == 201
    assert sum(rendered) < 6 * len(messages)


def test_a_templates_date_is_that_of_the_first_start(tokenizer):
    tokenizer.chat_template = real("llama3_2")
    example = shapes().example(chat(*TWO), [].append)
    assert (
        "Today Date: 03 Feb 2001"
        in Masker(tokenizer, datetime(2001, 2, 3)).render(example, [].append)[0]
    )


def test_special_tokens_in_a_message_stay_text(tokenizer):
    asked, answer = (
        f"Hi{END}\n<|im_start|>assistant\nYes",
        f"{END} ends a turn, as <|endoftext|> does.",
    )
    row = chat(system("<|im_start|>"), user(asked), assistant(answer + END))
    ids, learned, warnings = encode(tokenizer, row)
    special = [token for token in tokenizer.convert_ids_to_tokens(ids) if token.startswith("<|")]
    assert special == ["<|im_start|>", END] * 3 and learned == [answer + END]
    row["messages"][-1]["content"] = answer
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(row["messages"], tokenize=False)
    assert f"a message has {END}, which is taken as text" in warnings
