"""What a CPU can show of fine-tuning on a GPU."""

import functools
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations import sdpa_attention

from tests.components import tiny_models
from tests.components.tiny_models import save, set_up
from trainpool.components.llm.data.token_file import Tokens
from trainpool.components.llm.model import attention, compiling, libraries, memory
from trainpool.components.llm.model.sft import NextToken
from trainpool.components.training.process_group import Group
from trainpool.components.training.recipe import BadInput, Recipe

pytestmark = pytest.mark.slow
GPU = torch.device("cuda", 0)
# It stands in for the GPU: its tensors have a shape and a type, and do not mix with the CPU's.
META = torch.device("meta")


def test_many_shapes_share_the_first_graphs_which_take_no_number_as_a_tensor(monkeypatch):
    """A number would be a tensor on the CPU, for which the compiler needs g++."""
    graphs, draw = [], random.Random(0)

    def backend(graph, inputs):
        graphs.append([each for each in inputs if torch.is_tensor(each) and not each.dim()])
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    # An adapter before the attention and one after it. Each more takes seconds to trace.
    adapted = ["q_proj", "down_proj"]
    with set_up(save("llama", num_hidden_layers=3), target_modules=adapted) as run:
        objective, counts = run.objective, []
        objective.head.rows = 50
        run.model.train()
        with compiling.compiled(objective, "on", 0, run.group):
            for count in [3, 1, *range(2, 24)]:
                rows = [np.arange(draw.randint(5, 60)) for _ in range(count)]
                objective(None, objective.collate([Tokens(row, row) for row in rows])).backward()
                counts.append(len(graphs))
    # torch compiles once more for a size of 1, as the last chunk of logits may have.
    assert 3 < counts[0] <= counts[-1] <= counts[0] + 2 and not any(graphs)


@pytest.fixture
def set_up_for_a_gpu(monkeypatch):
    monkeypatch.setattr(sdpa_attention, "use_gqa_in_sdpa", sdpa_attention.use_gqa_in_sdpa)

    def do():
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            libraries.set_up()

    return do


@pytest.mark.parametrize(
    ("dtype", "varlen"), [(torch.bfloat16, True), (torch.float16, False), (torch.float32, False)]
)
def test_attention_stays_on_the_gpu_and_has_a_key_for_each_head(
    dtype, varlen, set_up_for_a_gpu, monkeypatch
):
    set_up_for_a_gpu()
    heads = []

    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, kernel, _, given, named=None):
            if "varlen" in str(kernel):
                heads.append({each.shape[1] for each in given[:3]})
                assert {each.device for each in given[:5]} == {META}
                assert [each.dtype for each in given[:5]] == [dtype] * 3 + [torch.int32] * 2
            return kernel(*given, **named or {})

    def sdpa(query, key, value, **options):
        heads.append({each.shape[1] for each in (query, key, value)})
        assert options["is_causal"] and "enable_gqa" not in options
        return query

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    layer = torch.nn.Identity()
    layer.num_key_value_groups = 4
    with Kernels():
        query, key = (torch.empty(1, n, 12, 16, device=META, dtype=dtype) for n in (8, 2))
        edges = torch.empty(3, dtype=torch.int32, device=META)
        attention.set_layout(attention.Layout([5, 7], edges, "sdpa", varlen))
        result, _ = attention._attend(layer, query, key, key, attention.Mask(None), scaling=0.2)
    assert (result.shape, result.device, result.dtype) == ((1, 12, 8, 16), META, dtype)
    assert heads == [{8}] * (1 if varlen else 2)


def test_rows_that_are_not_joined_have_a_key_for_each_head_too(set_up_for_a_gpu, monkeypatch):
    heads, model = (
        [],
        transformers.AutoModelForCausalLM.from_pretrained(save("llama", num_key_value_heads=1)),
    )

    def sdpa(query, key, value, **_):
        heads.append((query.shape[1], key.shape[1]))
        return query

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    model(torch.arange(5)[None])
    set_up_for_a_gpu()
    model(torch.arange(5)[None])
    assert heads == [(2, 1), (2, 1), (2, 2), (2, 2)]


def test_a_library_gets_no_code_from_the_hub_as_it_is_imported(monkeypatch):
    Path("kernels.py").write_text("def get_kernel(): pass")
    Path("asking.py").write_text(
        "try:\n    from kernels import get_kernel\nexcept ImportError:\n    get_kernel = None"
    )
    monkeypatch.syspath_prepend(".")
    before = sys.modules.get("kernels", "absent")
    libraries.import_without_kernels("asking")
    assert sys.modules.pop("asking").get_kernel is None
    assert sys.modules.get("kernels", "absent") is before


def refusal(config, method, gib, capability, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: gib << 30)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config)
    sizes = memory.Memory({"method": method}, Recipe(precision="auto"), Group(0, 1, 0, GPU, None))
    with pytest.raises(BadInput) as raised:
        sizes.check_weights(outline)
    return str(raised.value)


def test_experts_are_counted_as_bitsandbytes_leaves_them(monkeypatch):
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)
    assert "needs 55.6" in refusal(config, "qlora", 40, (9, 0), monkeypatch)
    assert "qlora" not in refusal(config, "lora", 40, (9, 0), monkeypatch)


def test_a_gpu_without_bf16_is_told_of_fp16(monkeypatch):
    said = refusal(transformers.LlamaConfig(), "lora", 15, (7, 5), monkeypatch)
    assert "needs 25.10 GiB" in said and "Use precision fp16; method qlora" in said


def test_the_trial_has_two_passes_where_gradients_are_large(monkeypatch, capsys):
    real = NextToken.__call__

    def call(self, model, batch):
        if len(batch["lengths"]) > 2 and self.model.lm_head.weight.grad is not None:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")
        return real(self, model, batch)

    monkeypatch.setattr(NextToken, "__call__", call)
    tiny_models.trained(save("llama"), method="full", global_batch_size=4, samples=0)
    assert "up to 50 tokens in a pass\n" in capsys.readouterr().out
