"""`pytest -m cuda`. It needs torch, Triton and transformers, and downloads nothing."""

import gc

import pytest
import torch

from starsd_vllm.models import paths
from starsd_vllm.models.batch import Span, make_batch, slot_len
from starsd_vllm.models.cache import CacheSize
from starsd_vllm.models.fused_model import FusedModel
from starsd_vllm.models.interface import GRAPH_SIZES, NUM_TOP_TOKENS
from starsd_vllm.models.transformers_model import TransformersModel
from starsd_vllm.models.triton_runner import TritonRunner
from tests.support import kernel_checks
from tests.support.adapters import adapted_error
from tests.support.tiny_models import FAMILIES, logit_error, several_passes, tiny_model

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
CUDA = torch.device("cuda")
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


def runner_for(family, dtype, graph_sizes):
    kind = TransformersModel if family == "gpt2" else FusedModel
    return TritonRunner(kind(tiny_model(family).to(dtype), CUDA, dtype), graph_sizes)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_each_kernel_equals_its_formula(dtype):
    tolerance = TOLERANCES[dtype] / 5
    for shape in kernel_checks.ATTENTION_SHAPES:
        assert kernel_checks.attention_error(*shape, CUDA, dtype) < tolerance
    assert kernel_checks.delta_rule_error(CUDA, dtype) < tolerance
    assert kernel_checks.rotation_error(CUDA, dtype) < tolerance
    kernel_checks.check_best_tokens(151_936, CUDA, dtype)
    assert not kernel_checks.is_spoiled_by_an_earlier_nan(CUDA, dtype)


@pytest.mark.parametrize("graph_sizes", [(), GRAPH_SIZES], ids=["eager", "graphs"])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_transformers(family, dtype, graph_sizes):
    runner = runner_for(family, dtype, graph_sizes)
    assert logit_error(tiny_model(family), runner) < TOLERANCES[dtype]


def test_replayed_graphs_give_the_best_tokens():
    runner = runner_for("qwen3", torch.float32, GRAPH_SIZES)
    for ids, _, probs in several_passes(tiny_model("qwen3"), runner):
        assert ids[0] == probs.argmax()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
@torch.no_grad()
def test_a_busy_pass_has_more_tiles_and_spans_than_programs(family):
    runner = runner_for(family, torch.float32, GRAPH_SIZES)
    texts = torch.randint(200, (1000, 2), generator=torch.Generator().manual_seed(0))
    runner.allocate(CacheSize(len(texts) * slot_len(64), len(texts)))
    spans = [Span(text, 0, 2, slot) for slot, text in enumerate(texts.tolist())]
    found = runner.launch(make_batch(spans, 64)).result()
    expected = tiny_model(family)(texts).logits[:, -1].softmax(1).topk(NUM_TOP_TOKENS).values
    assert found.probs == pytest.approx(expected.numpy(), rel=0.01)


def test_the_graphs_fit_their_headroom_with_a_large_vocabulary():
    model = tiny_model("qwen3", vocab_size=151_936).bfloat16()
    runner = TritonRunner(FusedModel(model, CUDA, torch.bfloat16))
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    runner.allocate(CacheSize(slot_len(64)))
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < paths.CUDA_HEADROOM_BYTES // 2


def test_start_up_takes_the_graph_path_and_keeps_to_its_share_of_memory():
    gc.collect()
    settings = paths.Settings(CUDA, torch.float16, int8=False, gpu_memory_utilization=0.2)
    model = paths.build_model(tiny_model("llama").half(), list(range(60)), settings)
    assert model.profile.path == "fused Triton graph"
    total = torch.cuda.get_device_properties(CUDA).total_memory
    assert 0.05 * total < torch.cuda.memory_reserved() <= 0.2 * total


@pytest.mark.parametrize("family", ["llama", "lfm2", "qwen3_5_text"])
def test_start_up_reaches_the_last_slot_of_a_cache_that_fills_the_gpu(family):
    gc.collect()
    settings = paths.Settings(CUDA, torch.float16, int8=False)
    tiny = tiny_model(family, max_position_embeddings=512).half()
    model = paths.build_model(tiny, list(range(60)), settings)
    assert model.profile.path == "fused Triton graph"
    assert max(tensor.numel() for tensor in model.runner.cache.tensors.values()) > 2**31


@pytest.mark.parametrize("graph_sizes", [(), GRAPH_SIZES], ids=["eager", "graphs"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_rows_of_different_adapters_share_a_pass(family, graph_sizes):
    runner = runner_for(family, torch.float32, graph_sizes)
    assert adapted_error(tiny_model(family), runner, in_torch=True) < 0.05
