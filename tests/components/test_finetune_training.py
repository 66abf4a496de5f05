"""How `finetune` trains, on tiny models and one rank in this process."""

import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.components import tiny_models
from tests.components.tiny_models import save, set_up, trained
from tests.rigs.marks import repeats
from trainpool.components.llm.data.dealing import dealt
from trainpool.components.llm.model import (
    adapters,
    attention,
    last_block,
    memory,
    pretrained,
    trainee,
)
from trainpool.components.training.recipe import BadInput
from trainpool.components.training.trainer import Trainer

pytestmark = pytest.mark.slow
STEPS = {"max_steps": 4, "global_batch_size": 4, "learning_rate": 0.01, "lora_dropout": 0.0}
STEPS["samples"] = 0


def loss_of(done):
    return done["metrics"].metadata["loss_after"]


@pytest.mark.parametrize(
    ("model_type", "changes", "method"),
    [
        ("llama", {"tie_word_embeddings": True}, "full"),
        ("gpt2", {}, "lora"),
        ("mistral", {"sliding_window": 3}, "lora"),
        ("gemma2", {"final_logit_softcapping": 0.7}, "full"),
        ("granite", {"logits_scaling": 0.3, "attention_multiplier": 0.9}, "lora"),
        ("phi", {}, "full"),
        ("gpt_oss", {}, "lora"),
        ("gemma3", {}, "lora"),
    ],
    ids=["tied", "positions", "window", "cap", "scale", "bias", "sinks", "a vision tower"],
)
def test_the_fast_way_gives_the_plain_loss_and_gradient(model_type, changes, method):
    with set_up(save(model_type, **changes), method=method) as run:
        assert run.objective.is_joined
        # gpt-oss's MLP gives its routers' scores too.
        assert bool(run.objective.last) == (model_type != "gpt_oss")
        run.objective.head.rows = 7
        tiny_models.assert_as_plain(run)
        named = run.model.named_parameters()
        assert not [name for name, each in named if each.requires_grad and "vision" in name]


def test_an_mlp_that_later_positions_read_runs_on_all(monkeypatch):
    monkeypatch.setattr(last_block, "blocks", lambda model: model.model.layers[:1])
    with set_up(save("llama")) as run:
        assert not run.objective.last
        tiny_models.assert_as_plain(run)


@pytest.mark.parametrize(
    ("model_type", "said"),
    [
        ("mamba", "rows are padded, not joined, which is slower: it keeps a state"),
        ("rwkv", "rows are padded, not joined"),
        ("bloom", "rows are padded, not joined"),
        ("ergo", "logits are made for every position, which is slower"),
    ],
)
def test_a_model_that_does_not_fit_it_takes_the_plain_way(model_type, said, capsys):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    with set_up(save(model_type)) as run:
        tiny_models.assert_as_plain(run)
    assert f"{model_type}: {said}" in capsys.readouterr().out


def test_a_loss_on_the_routers_is_kept():
    folder = save("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    with set_up(folder) as run, run.objective.as_loaded():
        row, model = run.prepared.training[0], run.model.train()
        ids, labels = (torch.tensor(each)[None] for each in row)
        expected = model(input_ids=ids, labels=labels).loss
        run.objective.is_joined = False
        torch.testing.assert_close(run.objective(None, run.objective.collate([row])), expected)


def test_the_gpus_attention_gets_the_arguments_that_torch_takes(monkeypatch):
    """Its kernel cannot run here. torch checks the call, and a stand-in follows torch's docs."""
    from torch.nn.attention import varlen

    real = varlen.varlen_attn

    def stand_in(query, key, value, starts, *more, scale, window_size):
        on_meta = (each.detach().to("meta") for each in (query, key, value, starts, more[0]))
        assert real(*on_meta, *more[1:], scale=scale, window_size=window_size).shape == query.shape
        at = torch.arange(len(query))
        row, back = torch.bucketize(at, starts, right=True), at[:, None] - at
        left, right = (len(at) if side < 0 else side for side in window_size)
        seen = (row[:, None] == row) & (back <= left) & (-back <= right)
        heads = (each.transpose(0, 1) for each in (query, key, value))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads, seen, scale=scale).transpose(0, 1)

    assert not attention.varlen_works("cpu", torch.bfloat16)
    monkeypatch.setattr(varlen, "varlen_attn", stand_in)
    assert attention.varlen_works("cpu", torch.bfloat16)
    with set_up(save("mistral", sliding_window=3)) as run:
        run.objective._varlen = True
        tiny_models.assert_as_plain(run)
    monkeypatch.setattr(varlen, "varlen_attn", lambda *a, **k: stand_in(*a, **k | {"scale": 1}))
    assert not attention.varlen_works("cpu", torch.bfloat16)


def test_the_cpus_dropout_drops_each_value_alike_and_keeps_the_mean():
    torch.manual_seed(0)
    given = torch.ones(4000, 2, 5, requires_grad=True)
    found = torch.stack([adapters.thinned(each, 0.1) for each in given])
    found.sum().backward()
    assert given.grad.equal(found) and (found.mean(0) - 0.9).abs().max() < 0.02
    with set_up(save("llama"), lora_dropout=0.2) as run:
        layer, x = run.model.model.layers[0].mlp.up_proj, torch.randn(32).expand(40_000, 32)
        layer.lora_B["default"].weight.data.normal_()
        noisy, plain = layer.train()(x), layer.eval()(x[:1])[0]
        assert noisy.std(0).min() > 0.5 and (noisy.mean(0) - plain).abs().max() < 0.06


@pytest.mark.parametrize("padded", [False, True])
def test_each_row_is_dealt_once_and_no_rank_has_much_more(padded):
    draw = random.Random(0)
    for _ in range(200):
        lengths = np.array([min(int(draw.lognormvariate(5, 0.8)) + 1, 999) for _ in range(64)])
        batch, ranks = draw.sample(range(64), draw.randint(1, 40)), draw.randint(1, 9)
        tokens, most_rows = draw.randint(999, 4000), draw.choice([0, 1, 3])
        shares = dealt(lengths, tokens, not padded, most_rows, batch, ranks)
        assert sorted(n for share in shares for one in share for n in one) == sorted(batch)
        for one in (lengths[one] for share in shares for one in share):
            assert (one.max() * len(one) if padded else one.sum()) <= tokens
            assert len(one) <= (most_rows or 64)
        loads = [sum(lengths[one].sum() for one in share) for share in shares]
        assert max(loads) - min(loads) <= lengths[batch].max()


def test_less_memory_changes_the_passes_and_not_the_result(monkeypatch, capsys):
    folder, found = save("llama", num_hidden_layers=6), []
    inputs = {**STEPS, "lora_rank": 1, "max_steps": 2}
    for free in (1 << 30, 1_500_000, 500_000):
        monkeypatch.setattr(memory, "free_bytes", lambda _, free=free: free)
        found.append((loss_of(trained(folder, **inputs)), capsys.readouterr().out))
    tokens = [int(re.search(r"up to (\d+) tokens", said)[1]) for _, said in found]
    assert tokens[0] > tokens[1]
    assert ["with gradient checkpointing" in said for _, said in found] == [False, False, True]
    assert [loss for loss, _ in found] == pytest.approx([found[0][0]] * 3, abs=1e-5)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 250_000)
    with pytest.raises(
        BadInput,
        match="tokens does not fit.* lower max_length, which cuts rows; method qlora; strategy fsdp",
    ):
        trained(folder, **inputs)
    assert "step 1" not in capsys.readouterr().out


def test_a_trial_that_runs_out_of_memory_halves_the_pass(monkeypatch, capsys):
    real = Trainer.try_passes

    def try_passes(self, batch, count):
        if len(batch["lengths"]) > 2:
            torch.empty(1 << 50)
        real(self, batch, count)

    monkeypatch.setattr(Trainer, "try_passes", try_passes)
    trained(save("llama"), **STEPS)
    assert "up to 50 tokens in a pass\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model_type", "inputs", "message"),
    [
        ("bert", {}, "type bert cannot be trained here: it is an encoder, which finetune_class"),
        ("t5", {}, "type t5 cannot be trained here: it has an encoder and a decoder"),
        ("vit", {}, "type vit cannot be trained here"),
        ("llama", {"target_modules": ["q_proj", "v_porj"]}, "no v_porj. It has down_proj, gate_"),
        ("llama", {"method": "full"}, r"needs [\d.]+ GiB on each rank.* method lora; method qlora"),
        ("llama", {"method": "qlora", "strategy": "fsdp"}, "4-bit weights cannot be sharded"),
        ("llama", {"method": "dora"}, "method: dora is not one of lora, qlora, full"),
    ],
)
def test_what_the_config_rules_out_is_refused_before_the_weights(
    model_type, inputs, message, monkeypatch
):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 80 << 30)
    transformers.AutoConfig.for_model(model_type).save_pretrained("base")
    tiny_models.tokenizer().save_pretrained("base")
    fetch = pretrained.fetch
    monkeypatch.setattr(pretrained, "fetch", lambda *given, weights: fetch(*given, weights))
    with pytest.raises(BadInput, match=message):
        trained("base", **inputs)


def test_a_model_that_sees_ahead_is_no_success():
    with pytest.raises(BadInput, match="a token sees those after it"):
        trained(save("llama", is_causal=False), **STEPS)


def test_an_image_with_no_compiler_still_trains(monkeypatch, capsys):
    import torch
    from torch._inductor import config, utils

    # An earlier test of this process may have compiled the same function.
    torch.compiler.reset()
    utils.clear_caches()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", os.path.abspath("cache"))
    # monkeypatch would undo this by deleting the setting, for all later tests.
    with config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        assert loss_of(trained(save("llama"), compile="on", **STEPS))
    said = capsys.readouterr().out
    assert "warning: the model is not compiled" in said and "no-such-compiler" in said


@pytest.mark.repeat
@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled_blocks_give_the_same_result(checkpointing, capsys):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    # More layers than torch would compile one by one.
    folder = save("llama", num_hidden_layers=10)
    inputs = {**STEPS, "gradient_checkpointing": checkpointing}
    losses = [loss_of(trained(folder, compile=choice, **inputs)) for choice in ("on", "off")]
    assert "compiling" in capsys.readouterr().out and counters["stats"]["unique_graphs"] > 2
    assert not [why for why in counters["unimplemented"] if "limit" in why]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "inputs"),
    [
        ("mixtral", {"method": "full"}),
        ("gpt2", {"merge": True}),
        ("gemma3", {"merge": True}),
    ],
)
def test_shards_load_as_the_model_that_was_trained(model_type, inputs, monkeypatch):
    monkeypatch.setattr(trainee, "PART_BYTES", 40_000)
    folder = save(model_type)
    done = trained(folder, **STEPS, **inputs)
    held_out = tiny_models.held_out(done)
    index = json.loads(Path(done["model"].path, "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    with open(f"{folder}/model.safetensors", "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    assert index["weight_map"].keys() == header.keys() - {"__metadata__"}
    model = transformers.AutoModelForCausalLM.from_pretrained(done["model"].path)
    assert tiny_models.plain_loss(model, held_out).item() == pytest.approx(loss_of(done), abs=1e-4)


@pytest.mark.parametrize("precision", ["bf16", *repeats("fp16")])
def test_qlora_learns_nearly_as_lora_does_and_merges(precision):
    folder, inputs = (
        save("llama", hidden_size=64),
        {**STEPS, "max_steps": 12, "precision": precision},
    )
    with set_up(folder, method="qlora") as run:
        assert run.model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
        held_out = list(run.prepared.held_out)
    done = trained(folder, method="qlora", merge=True, **inputs)
    assert loss_of(done) < done["metrics"].metadata["loss_before"] - 0.5
    assert loss_of(done) == pytest.approx(loss_of(trained(folder, **inputs)), abs=0.3)
    model = transformers.AutoModelForCausalLM.from_pretrained(done["model"].path)
    assert tiny_models.plain_loss(model, held_out).item() == pytest.approx(loss_of(done), abs=0.3)


def test_watching_and_going_on(monkeypatch, capsys):
    def run(place, **more):
        os.makedirs(place, exist_ok=True)
        Path(place, ".trainpool-inputs.json").touch()
        monkeypatch.setenv("TRAINPOOL_CHECKPOINT_DIR", place)
        inputs = {**STEPS, "schedule": "constant", "eval_every_steps": 2, "lora_dropout": 0.1}
        return trained(folder, **inputs | more), capsys.readouterr().out

    folder = save("llama")
    whole, _ = run("whole", max_steps=6, eval_every_steps=0)
    first, said = run("first", max_steps=3)
    assert "step 2/3  held-out loss" in said
    assert all(first["metrics"].metadata[n] > 0 for n in ("tokens_per_second", "peak_memory_gib"))
    second, said = run("second", max_steps=6, resume_from="first")
    assert "resumed from step 3" in said and loss_of(second) == loss_of(whole)
    curve = re.search(r'Held-out loss by.*?points="(.*?)"', Path(second["report"].path).read_text())
    assert sorted({float(point.split(",")[0]) for point in curve[1].split()}) == [
        50,
        236.7,
        423.3,
        610,
    ]
    said = run("first", max_steps=3, data=tiny_models.write_rows(13))[1]
    assert "first is not resumed from: it differs in the rows" in said
    save("llama", rms_norm_eps=1e-3, vocab_size=270)
    with pytest.raises(BadInput, match="has another base_model"):
        run("third", resume_from="whole")
