"""Each causal model of the installed transformers, at a tiny size. Run it with `make test-models`."""

import os

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.components import tiny_models
from trainpool.components.llm.model.base_model import Base
from trainpool.components.training.recipe import BadInput

pytestmark = [pytest.mark.slow, pytest.mark.repeat]
# What else must change for the sizes to fit together.
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_GEMMA_3N = {"num_kv_shared_layers": 0}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_ZAMBA |= {"attention_head_dim": 32, "attention_hidden_size": 64}
CHANGES = {
    "bamba": _MAMBA,
    "blt": {"global_config": {"encoder_cross_output_size": 64}},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 2, 4],
            }
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"o_groups": 2, "head_dim": 16},
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", *["full_attention", "mlp"] * 2],
    },
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note": {"audio_config": {"adapter_input_size": 32}},
    "gemma3n": {"text_config": _GEMMA_3N},
    "gemma3n_text": _GEMMA_3N,
    "granitemoehybrid": _MAMBA,
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {
        "num_attention_heads": 4,
        "index_layers": [2],
        "kv_source_layers": [0, 1, 2],
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "indexed_attention"],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 1},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "xlstm": {"num_blocks": 2},
    "zamba": {**_ZAMBA, "mamba_dt_rank": 4},
    "zamba2": {**_ZAMBA, "mamba_headdim": 8, "hybrid_layer_ids": [1, 2], "adapter_rank": 4},
}
WHYS = ("it is an encoder", "an encoder and a decoder", "from text alone", "needs a package")


@pytest.mark.parametrize("model_type", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_it_trains_as_a_plain_pass_would_or_is_refused_by_its_config(model_type, record_property):
    changes = CHANGES.get(model_type, {})
    if model_type.endswith("_assistant"):
        # These drafts for another model have no whole default config.
        text = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        config = transformers.AutoConfig.for_model(model_type, text_config=text)
    else:
        config = tiny_models.config_of(model_type, **changes)
    config.save_pretrained("config")
    try:
        Base(os.path.abspath("config")).outline  # noqa: B018
    except BadInput as refusal:
        assert f"a model of type {model_type} " in str(refusal)
        assert any(why in str(refusal) for why in WHYS), refusal
        return record_property("way", f"refused: {refusal}")
    base = tiny_models.save(model_type, **changes)
    with tiny_models.set_up(base) as run:
        tiny_models.assert_as_plain(run)
        held_out, objective = list(run.prepared.held_out), run.objective
        record_property(
            "way",
            f"joined={objective.is_joined} head={bool(objective.head)} one={objective.most_rows}",
        )
    done = tiny_models.trained(base)
    facts = done["metrics"].metadata
    assert facts["loss_after"] != facts["loss_before"]
    model = transformers.AutoModelForCausalLM.from_pretrained(done["model"].path)
    with torch.no_grad():
        loss = tiny_models.plain_loss(model, held_out)
    assert float(loss) == pytest.approx(facts["loss_after"], abs=1e-4)
