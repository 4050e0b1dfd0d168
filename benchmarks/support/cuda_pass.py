"""The draft model's pass on a GPU, and its attention beside torch's and FlashInfer's.

`benchmarks.gpu` runs these. Off a GPU they take tiny sizes, and their times mean nothing.
"""

import gc
import importlib.util
import statistics
import timeit
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.draft_pass import transformers_seconds
from benchmarks.support.shapes import SHAPES, random_model
from benchmarks.support.stand_in import as_graph, seconds_of
from starsd_vllm.models.batch import PAGE_SIZE, Span, make_batch, pages_for
from starsd_vllm.models.cache import CacheSize, bytes_of
from starsd_vllm.models.fused_model import FusedModel
from starsd_vllm.models.inputs import Inputs
from starsd_vllm.models.kernels.paged_attention import paged_attention
from starsd_vllm.models.triton_runner import TritonRunner
from tests.support.tiny_models import tiny_model

CONTEXT = 128
MAX_LEN = 8192  # The service's default window.
# A pass with a prompt has a carry for each page: 9 rows of 64, and one to spare.
NUM_CARRIES = 577
# The KV cache may take this much of the free memory. The graphs and `transformers` get the rest.
CACHE_SHARE = 0.7
TINY_FREE_BYTES = 64 << 20


class Pass(NamedTuple):
    """Each row drafts one token after its context, and one more row may read a prompt."""

    rows: int
    context: int
    prompt_len: int = 0
    beside_transformers: bool = False

    @property
    def num_pages(self):
        return (self.rows + 1) * pages_for(max(self.context, self.prompt_len))


PASSES = [
    Pass(1, CONTEXT),
    Pass(32, CONTEXT, beside_transformers=True),
    Pass(256, CONTEXT),
    Pass(8, CONTEXT, prompt_len=1016),
    *(Pass(rows, context) for context in (1024, 4096, MAX_LEN) for rows in (1, 32, 256)),
]
# The last does not fit.
TINY_PASSES = [Pass(2, CONTEXT, beside_transformers=True), Pass(1, 512), Pass(256, MAX_LEN)]
# For the Llama on an H100.
GOALS_MS = {Pass(1, CONTEXT): 1.5, Pass(256, CONTEXT): 2.5}
GOAL_SHARE = 0.7


def batch_of(num_rows, prompt_len, context=CONTEXT):
    """No two rows share a page."""
    width = pages_for(max(context, prompt_len))
    text = [index % 100 for index in range(max(context, prompt_len))]
    pages = [range(row * width, (row + 1) * width) for row in range(num_rows + 1)]
    spans = [Span(text, own, context - 1, context) for own in pages[:-1]]
    batch = make_batch(spans + [Span(text, pages[-1], 0, prompt_len)] * (prompt_len > 0))
    batch.logit_scales = batch.logit_scales[:num_rows]
    return batch


def _median_s(run, count):
    return statistics.median(timeit.repeat(run, number=1, repeat=count))


def pass_times(device):
    """From a batch on the host to its candidates there. `transformers` runs eagerly."""
    on_gpu = device.type == "cuda"
    results = {}
    for name in SHAPES if on_gpu else ["tiny"]:
        if on_gpu:
            model = random_model(name, device, torch.bfloat16)
        else:
            model = tiny_model("qwen3", max_position_embeddings=MAX_LEN)
        for size, figures in _times_of(model, device, PASSES if on_gpu else TINY_PASSES).items():
            if name.startswith("llama") and size in GOALS_MS:
                figures["goal_ms"] = GOALS_MS[size]
            label = f"{name}, {size.rows} rows of {size.context} tokens"
            results[f"{label}, {size.prompt_len} tokens of a prompt"] = figures
        # The next model sizes its cache by the memory that is free.
        del model
        gc.collect()
        torch.cuda.empty_cache()
    return results


def _times_of(model, device, sizes):
    on_gpu = device.type == "cuda"
    runner = TritonRunner(FusedModel(model, device, model.dtype))
    free_bytes = torch.cuda.mem_get_info(device)[0] if on_gpu else TINY_FREE_BYTES
    most_pages = CACHE_SHARE * free_bytes / bytes_of(runner.slabs, carried=False)
    fitting = [size for size in sizes if size.num_pages <= most_pages]
    num_pages = max(size.num_pages for size in fitting)
    runner.allocate(CacheSize(num_pages, MAX_LEN, NUM_CARRIES))
    results = {size: {"skipped": "its KV cache does not fit"} for size in sizes}
    for size in fitting:
        batch = batch_of(size.rows, size.prompt_len, size.context)
        if any(slab.carried for slab in runner.slabs) and not size.prompt_len:
            # Each row needs only one carry.
            batch.carry_table = batch.page_table // pages_for(size.context)
        seconds = _median_s(lambda: runner.launch(batch).result(), 50 if on_gpu else 1)  # noqa: B023
        results[size] = {"ms": 1000 * seconds}
        if size.beside_transformers:
            eager = min(transformers_seconds(model, size.rows, CONTEXT, 16)[1] for _ in range(2))
            results[size]["transformers_over_ours"] = eager / seconds
    return results


def attention_times(device):
    """For the Llama's heads. Each contender takes turns among layers, so that no cache holds them.

    A share is of the device's peak bandwidth. torch reads a copy without pages, which favours it.
    """
    on_gpu, results = device.type == "cuda", {}
    sizes = [(1, 8192), (8, 8192), (64, 4096), (256, 2048), (256, 128)] if on_gpu else [(1, 320)]
    for rows, context in sizes:
        layers = [_contenders(device, rows, context) for _ in range(16 if on_gpu else 1)]
        num_bytes, expected = 2 * 2 * 8 * 64 * rows * context, layers[0]["torch"]().float()
        for name, first in layers[0].items():
            figures = {"error": (first().float() - expected).abs().max().item()}
            if on_gpu:
                graph = as_graph(lambda: [layer[name]() for layer in layers])  # noqa: B023
                seconds, own = seconds_of(graph, 20) / 16, torch.cuda.get_device_properties(device)
                peak = 2 * own.memory_clock_rate * 1000 * own.memory_bus_width / 8
                figures |= {"us": 1e6 * seconds, "share": num_bytes / seconds / peak}
                figures["goal_share"] = GOAL_SHARE
            results[f"{rows} rows of {context} tokens, {name}"] = figures
    return results


def _contenders(device, rows, context):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    batch, width = batch_of(rows, 0, context), pages_for(context)
    table = torch.randperm(rows * width, dtype=torch.int32).view(rows, width)
    batch.page_table = batch.carry_table = table.numpy()
    inputs, table = Inputs(rows, rows, rows, pages_for(MAX_LEN), device), table.to(device)
    inputs.fill(batch)
    kv = torch.randn((16, rows * width, PAGE_SIZE, 64), dtype=dtype, device=device)
    query = torch.randn((rows, 32, 64), dtype=dtype, device=device)
    k, v = (half[:, table].flatten(2, 3).transpose(0, 1).contiguous() for half in kv.chunk(2))
    grouped = query.view(rows, 8, 4, 64)  # heads that share keys count as queries
    contenders = {
        "ours": lambda: paged_attention(query, kv, inputs, 64**-0.5, 0),
        "torch": lambda: scaled_dot_product_attention(grouped, k, v).reshape(query.shape),
    }
    if device.type == "cuda" and importlib.util.find_spec("flashinfer"):
        import flashinfer

        scratch = torch.zeros(128 << 20, dtype=torch.uint8, device=device)
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            scratch, "HND", use_tensor_cores=True
        )
        starts = torch.arange(rows + 1, dtype=torch.int32) * width
        last_lens = torch.full((rows,), PAGE_SIZE, dtype=torch.int32)
        wrapper.plan(starts, table.flatten(), last_lens, 32, 8, 64, PAGE_SIZE, q_data_type=dtype)
        by_page = tuple(half.transpose(0, 1).contiguous() for half in kv.chunk(2))
        contenders["FlashInfer"] = lambda: wrapper.run(query, by_page)
    return contenders
