"""Models of any architecture with a few random weights, and the components run in this process."""

import contextlib
import json
import os
import random
import tempfile
from datetime import datetime
from pathlib import Path

import tokenizers
import torch
import transformers
from kfp import dsl

from trainpool import components
from trainpool.components.llm.causal import CausalRun
from trainpool.components.llm.preparing import Preparation
from trainpool.components.training.process_group import joined
from trainpool.components.training.recipe import Recipe
from trainpool.components.training.trackers.reporting import reporting

VOCABULARY, END = 264, 256
_SIZES = {
    VOCABULARY: "vocab_size unpadded_vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    32: "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim "
    "intermediate_size ffn_dim n_inner d_ff dff dim_ff d_inner decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size lru_width "
    "adapter_in_dim adapter_out_dim hidden_size_global embedding_dim attention_hidden_size moe_shared_expert_intermediate_size",
    16: "head_dim global_head_dim kv_channels v_head_dim q_lora_rank kv_lora_rank o_lora_rank "
    "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim index_head_dim "
    "linear_head_dim swa_head_dim d_head",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size "
    "chunk_size mamba_chunk_size",
    5: "sliding_window sliding_window_size window_size attention_window_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads "
    "linear_num_value_heads index_n_heads linear_num_heads index_num_heads num_experts_per_token",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers depth".split()  # noqa: SIM905


def tokenizer():
    """A token for each byte."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(letters)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")


def shrunk(settings):
    """Two blocks, or one of each kind."""
    depth = next((settings[name] for name in _DEPTHS if settings.get(name)), None)
    by_block = [v for v in settings.values() if isinstance(v, list) and len(v) == depth]
    kinds = [str([each[n] for each in by_block]) for n in range(depth or 0)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})[:4]
    small = {}
    for name, value in settings.items():
        if name == "qk_head_dim":
            continue
        if name == "per_layer_config" and value:
            own = {int(number): shrunk(each) for number, each in value.items()}
            value = {str(new): own[old] for new, old in enumerate(kept) if old in own}
        elif isinstance(value, dict) and name.endswith("config"):
            value = shrunk(value)
        elif value in by_block and len(value) > 1:
            value = [_SMALL.get(name, value[n]) for n in kept]
        elif type(value) is int and value > 0:
            if name in _DEPTHS:
                value = len(kept)
            elif name in ("num_key_value_heads", "num_kv_heads"):
                value = 2 if value == settings.get("num_attention_heads") else 1
            elif name.endswith(("token_id", "token_index")) and value >= END:
                value = END if name.startswith("eos") else END + 1 + len(name) % 7
            value = min(_SMALL.get(name, value), value)
        small[name] = value
    if "qk_rope_head_dim" in small and "head_dim" in small:
        is_whole = settings["head_dim"] > settings["qk_rope_head_dim"]
        small["head_dim"] = small["qk_rope_head_dim"] * (1 + is_whole)
    return small


def config_of(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = shrunk(kind().to_dict())
    for name, value in changes.items():
        is_inner = name.endswith("config") and settings.get(name)
        settings[name] = {**settings[name], **value} if is_inner else value
    return kind.from_dict(json.loads(json.dumps(settings)))


def save(model_type, folder="base", **changes):
    """With weights large enough that a wrong mask or scale shows in the loss."""
    config = config_of(model_type, **changes)
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config)
    assert sum(each.numel() for each in outline.parameters()) < 3e7, "shrink it further"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.1 * (weight.dim() > 1)
    model.save_pretrained(folder)
    # Some save only the part of the config that is for text, and the Hub has the whole.
    if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        config_of(model_type, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return os.path.abspath(folder)


def write_rows(count=12):
    draw = random.Random(0)
    rows = [
        {"prompt": "ab c" * draw.randint(1, 4), "completion": f" {n}" * draw.randint(1, 6)}
        for n in range(count)
    ]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return os.path.abspath("rows.jsonl")


def inputs_of(component, **given):
    spec = component.component_spec
    inputs = {name: each.default for name, each in spec.inputs.items()}
    kinds = {"model": dsl.Model, "metrics": dsl.Metrics, "report": dsl.HTML}
    kinds["confusion_matrix"] = dsl.ClassificationMetrics
    folder = tempfile.mkdtemp(dir=".")
    outputs = {name: kind(uri=f"{folder}/{name}") for name, kind in kinds.items()}
    return inputs | {name: outputs[name] for name in outputs.keys() & spec.outputs.keys()} | given


@contextlib.contextmanager
def leaving_the_group():
    try:
        yield
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def trained(base, run=CausalRun, component=components.finetune, **given):
    """The component's inputs, with its outputs filled in."""
    inputs = inputs_of(component, base_model=base, **given)
    inputs["data"] = inputs["data"] or write_rows()
    with leaving_the_group():
        run.start(inputs)
    return inputs


@contextlib.contextmanager
def set_up(base, **given):
    """A run of `finetune` that is about to train."""
    inputs = inputs_of(components.finetune, base_model=base, data=write_rows(), **given)
    recipe = Recipe.from_inputs(inputs)
    with leaving_the_group(), joined() as group, reporting(inputs, recipe, group) as reporter:
        run = CausalRun(inputs, recipe, group, tempfile.mkdtemp(dir="."), reporter)
        run.set_up()
        yield run


def held_out(inputs):
    return list(
        Preparation(inputs, tempfile.mkdtemp(dir="."), print, datetime.now()).divide().held_out
    )


def plain_loss(model, rows, together=True):
    """The mean over the learned tokens, from the logits of the model's own padded pass."""
    if not together:
        counts = [int((row.labels[1:] >= 0).sum()) for row in rows]
        return sum(plain_loss(model, [r]) * n for r, n in zip(rows, counts, strict=True)) / sum(
            counts
        )

    def stacked(lists, filler):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), True, filler)

    mask = stacked([[1] * len(row.ids) for row in rows], 0)
    ids, labels = stacked([r.ids for r in rows], 0), stacked([r.labels for r in rows], -100)
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits.float()
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def assert_as_plain(run):
    """Against a second copy that transformers and peft have loaded by themselves."""
    import peft

    ours = {name: each for name, each in run.trainer.model.named_parameters() if each.requires_grad}
    plain = transformers.AutoModelForCausalLM.from_pretrained(run.folder, dtype=torch.float32)
    if run.inputs["method"] == "lora":
        with torch.no_grad():
            for weight in ours.values():
                weight.normal_(0, 0.05)
        run.trainer.model.save_pretrained("adapter")
        plain = peft.PeftModel.from_pretrained(plain, "adapter", is_trainable=True)
    rows, objective = list(run.prepared.training)[:5], run.objective
    run.model.eval()
    batches = [[row] for row in rows] if objective.most_rows else [rows]
    batches = [objective.collate(batch) for batch in batches]
    counts = [len(batch["targets"]) for batch in batches]
    loss = sum(objective(None, b) * n for b, n in zip(batches, counts, strict=True)) / sum(counts)
    expected = plain_loss(plain.eval(), rows, not objective.most_rows)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-5)
    (loss + expected).backward()
    theirs = dict(plain.named_parameters())
    pairs = [(each.grad, theirs[name].grad) for name, each in ours.items()]
    found, wanted = (
        torch.cat([pair[side].flatten() for pair in pairs if pair[1] is not None])
        for side in (0, 1)
    )
    assert (found - wanted).norm() < 1e-4 * wanted.norm()
