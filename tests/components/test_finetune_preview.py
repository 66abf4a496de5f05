"""The whole preparation, and `trainpool preview`, which runs it."""

import inspect
import json
import os
import pickle
import random
from datetime import datetime
from pathlib import Path

import pytest
from click.testing import CliRunner

import trainpool
from tests.components.finetune_rows import INPUTS, assistant, chat, user
from tests.rigs.project import write_files
from trainpool.cli import cli
from trainpool.components import finetune
from trainpool.components.llm import preparing
from trainpool.components.llm.chat.tokenizing import Encoder
from trainpool.components.llm.data import process_pool
from trainpool.components.llm.model import pretrained
from trainpool.components.training.recipe import BadInput

pytestmark = pytest.mark.slow


@pytest.fixture
def model(chat_model, tokenizer, monkeypatch):
    monkeypatch.setattr(pretrained, "load_tokenizer", {chat_model: tokenizer}.get)
    return chat_model


def write(name, rows):
    write_files(".", {name: "".join(json.dumps(row) + "\n" for row in rows)})


def counting(count):
    return [chat(user(f"Say {n}"), assistant(str(n)), id=n) for n in range(count)]


def prepare(model, say=print, **given):
    defaults = {name: spec.default for name, spec in finetune.component_spec.inputs.items()}
    inputs = defaults | {"data": "rows", "base_model": model} | given
    scratch = f"scratch{len(os.listdir())}"
    os.mkdir(scratch)
    return preparing.Preparation(inputs, scratch, say, datetime.now()).divide()


def test_any_number_of_processes_gives_the_same_rows(model, tokenizer, monkeypatch):
    monkeypatch.setattr(preparing, "_BATCH_CHARACTERS", 1000)
    monkeypatch.setattr(preparing, "_SAY_EVERY_S", -1)
    write("rows", counting(200))
    found, said = [], []
    for cores in (1, 3):
        monkeypatch.setattr(process_pool, "cores", lambda cores=cores: cores)
        # As it reaches the other ranks.
        sent = pickle.dumps(prepare(model, said.append))
        assert len(sent) < 1000
        found.append(pickle.loads(sent))
    one, three = (each.training for each in found)
    assert one.digest == three.digest and said.count("tokenised 200 rows") == 2 < len(said) / 20
    assert found[1].warnings == ["rows:1 and 199 more: the column id is not used."]
    # The order that checkpoints were made with.
    random.Random(0).shuffle(order := list(range(200)))
    answers = [tokenizer.decode(row.labels[row.labels >= 0]) for row in three]
    assert answers == [f"{n}<|im_end|>" for n in order[20:]]
    assert list(three.weights) == [(row.labels >= 0).sum() for row in three]
    assert list(three.lengths) == [len(row.ids) for row in three]
    write("rows", [*counting(150), chat(user("a"), assistant(""))])
    with pytest.raises(BadInput, match="rows:151: the answer in message 2 is empty"):
        prepare(model)


def test_the_digest_follows_tokens_masks_and_order(model):
    def digest(*pairs):
        write("d/train.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
        write("d/test.jsonl", [{"text": "Held out"}])
        return prepare(model, data="d").training.digest

    first, second = ("a b", " c"), ("d", " e")
    others = digest(second, first), digest(("a", " b c"), second), digest(first, ("d", " f"))
    assert digest(first, second) == digest(first, second) not in others


def test_the_command_marks_what_is_learned_and_counts(model):
    rows = [("One", " two\x1b"), ("a b c d", " e f g"), ("a b c d e f", " g"), ("x", " y")]
    write("d/train.jsonl", [{"q": q, "a": a} for q, a in rows[:3]])
    write("d/dev.jsonl", [{"q": q, "a": a} for q, a in rows[3:]])
    command = ["preview", "d", "--base-model", model, "--max-length=5", "--rows=2"]
    command += ["--prompt-column=q", "--completion-column=a"]
    done = CliRunner().invoke(cli, command, catch_exceptions=False)
    assert done.stdout == (
        "--- d/train.jsonl:1\nOne⟦ two\\x1b<|im_end|>⟧\n\n"
        "--- d/train.jsonl:2 (cut to 5 tokens)\na b c d⟦ e⟧\n\n"
        "What is learned stands between ⟦ and ⟧.\n"
        "Rows: 4, with 2 to train on and 1 held out.\n"
        "Tokens: 12, with 6 learned. The longest row has 8.\n"
        "Rows cut to 5 tokens: 2, with 1 left out for having no answer left.\n"
    )
    assert "warning: d/dev.jsonl: the validation split is held out" in done.stderr
    twin = trainpool.preview(
        Path("d"), model, rows=2, max_length=5, prompt_column="q", completion_column="a"
    )
    assert json.loads(CliRunner().invoke(cli, [*command, "--json"]).stdout) == twin.to_dict()
    assert twin.examples[1].labels == [-100] * 4 + twin.examples[1].input_ids[4:]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "rows: it has no rows"),
        ([{"q": "a"}], {"base_model": "/no/such/model"}, "rows:1: expected the column"),
        (counting(2), {"max_length": 1}, "max_length: expected 2 or more"),
        (counting(2), {"max_length": 3}, "no training row has an answer in 3 tokens"),
        (counting(2), {"eval_dataset": "none"}, "eval_dataset: no such file"),
    ],
)
def test_mistakes(model, rows, options, message):
    write("rows", rows)
    with pytest.raises(trainpool.InputError, match=message):
        trainpool.preview("rows", **{"base_model": model} | options)


def test_by_default_no_answer_is_cut(model):
    def preview(words, **options):
        write("rows", [{"prompt": "a", "completion": " word" * count} for count in (1, words)])
        return trainpool.preview("rows", model, rows=0, **options)

    found = preview(8190)
    assert (found.cut_rows, found.longest_row, found.max_length) == (0, 8192, 8192)
    with pytest.raises(trainpool.InputError, match="rows:2: it has 8,193 tokens, and the model"):
        preview(8191)
    assert preview(8191, max_length=9000).cut_rows == 1


@pytest.mark.parametrize("column", ["prompt", "question"])
def test_a_giant_row_never_reaches_the_tokenizer(column, model, monkeypatch):
    real, sizes = Encoder._encode, []

    def encode(self, texts, **options):
        sizes.extend(map(len, texts))
        return real(self, texts, **options)

    monkeypatch.setattr(Encoder, "_encode", encode)
    write("rows", [{column: "a", "completion": " word" * count} for count in (1, 200_000)])
    with pytest.raises(trainpool.InputError, match="rows:2: it has 1,000,.* characters.* max_len"):
        trainpool.preview("rows", model)
    cut = trainpool.preview("rows", model, max_length=40).examples[1]
    assert cut.cut and cut.pieces[-1].text.startswith(" word word") and len(cut.input_ids) == 40
    assert max(sizes) < 110_000


def test_preview_has_the_components_defaults():
    inputs, own = finetune.component_spec.inputs, inspect.signature(trainpool.preview).parameters
    shared = own.keys() - {"data", "rows", "eval_dataset"}
    assert shared >= set(INPUTS)
    assert {name: own[name].default for name in shared} == {
        name: inputs[name].default for name in shared
    }
