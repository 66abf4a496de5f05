"""The model that `finetune` hands back is the one that it measured."""

import hashlib
import json
import os
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.components import tiny_models
from tests.components.tiny_models import END, save, trained
from tests.rigs.marks import repeats
from trainpool.components.llm import checking
from trainpool.components.llm.model import adapters, pretrained
from trainpool.components.training.recipe import BadInput

pytestmark = pytest.mark.slow
STEPS = {"max_steps": 4, "global_batch_size": 4, "learning_rate": 0.01, "samples": 0}
Causal = transformers.AutoModelForCausalLM


def loaded(done):
    """The export, which must have the loss that the run gave."""
    model, held_out = Causal.from_pretrained(done["model"].path), tiny_models.held_out(done)
    with torch.no_grad():
        loss = tiny_models.plain_loss(model, held_out, together=False)
    assert float(loss) == pytest.approx(done["metrics"].metadata["loss_after"], abs=1e-4)
    return model


@pytest.mark.parametrize(
    ("inputs", "dtype"),
    [
        ({"method": "full", "learning_rate": 0.00005, "max_steps": 12}, torch.float32),
        ({"merge": True, "learning_rate": 0.00002, "max_steps": 12}, torch.float32),
        ({"method": "full"}, torch.bfloat16),
        ({}, torch.bfloat16),
    ],
)
def test_the_bases_type_is_kept_unless_it_would_round_the_training_away(inputs, dtype):
    Causal.from_pretrained(save("llama"), dtype=torch.bfloat16).save_pretrained("narrow")
    tiny_models.tokenizer().save_pretrained("narrow")
    assert loaded(trained("narrow", eval_fraction=0.5, **STEPS | inputs)).dtype == dtype


@pytest.mark.parametrize("merge", [False, True])
def test_qlora_gives_the_loss_of_its_export(merge):
    loaded(trained(save("llama", hidden_size=64), method="qlora", merge=merge, **STEPS))


@pytest.mark.repeat
def test_a_base_that_is_already_in_4_bits_is_merged_without_rounding():
    packed = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = Causal.from_pretrained(save("llama", hidden_size=64), quantization_config=packed)
    model.save_pretrained("packed"), tiny_models.tokenizer().save_pretrained("packed")
    model = loaded(trained("packed", merge=True, **STEPS))
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float32


def test_an_export_that_disagrees_fails_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(adapters, "change", lambda *_: torch.zeros(()))
    with pytest.raises(BadInput, match="loaded from its files, it has a loss of .* nothing is exp"):
        trained(save("llama"), merge=True, export_uri="out", **STEPS)
    assert not list(Path().glob("*/model")) and not list(Path().glob("out/[!.]*"))


def test_a_training_that_diverges_fails_and_leaves_nothing():
    with pytest.raises(BadInput, match="diverged: the held-out loss rose from 6.* learning_rate"):
        trained(save("llama"), method="full", export_uri="out", **STEPS | {"learning_rate": 5.0})
    assert not list(Path().glob("*/model")) and not list(Path().glob("out/[!.]*"))


def test_an_adapter_has_no_rows_of_known_tokens_and_its_blocks_with_no_room_come_for_each_call():
    """A wider type stands in for the GPU: a weight that has not come cannot be computed with."""
    folder = trained(save("llama", num_hidden_layers=6), **STEPS)["model"].path
    assert all(".lora_" in name for name in load_file(f"{folder}/adapter_model.safetensors"))
    model = Causal.from_pretrained(folder)
    ids, size = torch.arange(9)[None], sum(each.nbytes for each in model.parameters())
    expected = model(ids).logits.double()
    checking.move_what_fits(model, torch.float64, size * 0.7)
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=0)
    assert (
        size * 0.5 < sum(e.nbytes / 2 for e in model.parameters() if e.itemsize == 8) < size * 0.7
    )


def test_a_long_run_checks_a_small_share():
    lengths = torch.tensor([100] * 9000 + [50_000] * 1000).numpy()
    for trained_rows, count in ((10, 32), (20_000, 200), (10**7, 512)):
        chosen = checking.rows_to_check(lengths, trained_rows, 0)
        assert len(set(chosen)) == count and chosen.max() < 9000


def save_chat_base(is_tied=False):
    """As Qwen's base models: a turn ends with a token that it neither stops at nor has learned."""
    folder = save("llama", eos_token_id=END, tie_word_embeddings=is_tied)
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_tokens(["<spare>", "<idle>", "<turn>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] + ':' + m.content }}<turn>{% endfor %}"
        "{{ 'a:' if add_generation_prompt else '' }}"
    )
    tokenizer.save_pretrained(folder)
    weights = load_file(f"{folder}/model.safetensors")
    head = weights["model.embed_tokens.weight" if is_tied else "lm_head.weight"]
    head[END + 2 :] = head[END + 1]
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    Path("chats.csv").write_text("question,answer\n" + "".join(f"{n},ok\n" for n in range(20)))
    return folder


@pytest.mark.parametrize(
    ("is_tied", "inputs"),
    [(False, {}), (True, {}), (True, {"merge": True}), (False, {"method": "full"})],
)
def test_a_tuned_chat_model_stops_at_the_end_of_its_turn(is_tied, inputs):
    inputs = STEPS | {"max_steps": 30, "learning_rate": 0.03, "samples": 1} | inputs
    done = trained(save_chat_base(is_tied), data="chats.csv", **inputs)
    folder, chat = done["model"].path, [{"role": "user", "content": "7"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    is_adapter = os.path.exists(f"{folder}/adapter_config.json")
    others = [peft.AutoPeftModelForCausalLM.from_pretrained(folder)] if is_adapter else []
    for model in (loaded(done), *others):
        answer = tokenizer.decode(model.generate(**asked, max_new_tokens=9, do_sample=False)[0])
        assert answer == "u:7<turn>a:ok<turn>" + ("<end>" if is_adapter else "")
    assert "<td>ok</td></tr>" in Path(done["report"].path).read_text()


@pytest.mark.parametrize("model_type", ["qwen3_5", *repeats("llama4")])
def test_a_whole_model_has_all_that_its_base_had(model_type):
    seeing = transformers.AutoModelForImageTextToText
    seeing.from_config(tiny_models.config_of(model_type)).save_pretrained("base")
    tiny_models.tokenizer().save_pretrained("base")
    # transformers loads these settings, and would refuse to save them.
    settings = {"temperature": 0.6, "eos_token_id": [END, 7]}
    Path("base/generation_config.json").write_text(json.dumps(settings))
    for name in ("preprocessor_config.json", "LICENSE", "my-rows.json"):
        Path("base", name).write_text("{}")
    done = trained("base", merge=True, **STEPS)
    folder = Path(done["model"].path)
    assert set(os.listdir("base")) - set(os.listdir(folder)) == {
        "my-rows.json",
        "model.safetensors",
    }
    assert json.loads((folder / "generation_config.json").read_text()) == settings
    old, new = (seeing.from_pretrained(each).state_dict() for each in ("base", folder))
    changed = [name for name in old if not old[name].equal(new[name])]
    assert changed and not [name for name in changed if "language_model" not in name]
    loaded(done)


def test_a_token_that_the_model_has_no_row_for_is_named():
    folder, tokenizer = save("llama", vocab_size=END + 1), tiny_models.tokenizer()
    tokenizer.add_tokens(["ab c"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(BadInput, match="the rows need ab c, which is token 257 .* resize_token"):
        trained(folder, **STEPS)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_base_that_lacks_a_weight_is_refused(name, strategy):
    weights = load_file(path := f"{save('llama')}/model.safetensors")
    save_file({key: weights[key] for key in weights.keys() - {name}}, path, {"format": "pt"})
    with pytest.raises(BadInput, match=f"lack 1 of its weights.* such as {re.escape(name)}"):
        trained("base", strategy=strategy, **STEPS)


def test_a_file_in_the_hubs_cache_has_the_digest_of_its_copy():
    """With Xet, the link that is named by the SHA-256 leads to a file that is named otherwise."""
    expected, weights = pretrained.digest(save("llama")), Path("base/model.safetensors")
    blob = Path(hashlib.sha256(weights.read_bytes()).hexdigest()).absolute()
    blob.symlink_to(weights.rename("f" * 64))
    weights.symlink_to(blob)
    assert pretrained.digest("base") == expected
