"""Times the draft model's pass on a GPU, and compares its attention with torch's and FlashInfer's.

`benchmarks.gpu` runs these timings. Without a GPU they use tiny sizes, and their times mean
nothing.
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
from starsd_vllm.models.batch import STATE_INTERVAL, Span, make_batch, slot_len
from starsd_vllm.models.cache import Cache, CacheSize, bytes_of, kv_slab
from starsd_vllm.models.fused_model import FusedModel
from starsd_vllm.models.inputs import Inputs
from starsd_vllm.models.kernels.tree_attention import tree_attention
from starsd_vllm.models.triton_runner import TritonRunner
from starsd_vllm.models.window import DEFAULT_LENS
from tests.support.tiny_models import tiny_model

CONTEXT = 128
MAX_LEN = DEFAULT_LENS[-1]
# Prompts are read in chunks of this many tokens, which fit in a recurrent model's ring.
CHUNK = 96
# The KV cache may take this much of the free memory. The graphs and `transformers` get the rest.
CACHE_SHARE = 0.7
TINY_FREE_BYTES = 64 << 20
FLASHINFER_PAGE_SIZE = 16


class Pass(NamedTuple):
    """The size of a pass. Each row drafts one token for its trunk and one for each branch.

    Further sessions prefill `prompt_len` tokens in all, in the same pass.
    """

    rows: int
    context: int
    branches: int = 0
    prompt_len: int = 0
    beside_transformers: bool = False

    @property
    def num_slots(self):
        return self.rows + len(range(0, self.prompt_len, CHUNK))

    @property
    def num_cells(self):
        return self.num_slots * slot_len(self.context)


PASSES = [
    Pass(1, CONTEXT),
    Pass(32, CONTEXT, beside_transformers=True),
    Pass(256, CONTEXT),
    Pass(8, CONTEXT, prompt_len=1016),
    *(Pass(rows, context) for context in (512, 1024, MAX_LEN) for rows in (1, 32, 256)),
    *(Pass(rows, context, branches=7) for context in (512, 1024) for rows in (1, 32, 128)),
]
# The last of these does not fit in TINY_FREE_BYTES, on purpose.
TINY_PASSES = [
    Pass(2, CONTEXT, beside_transformers=True),
    Pass(1, 512, branches=2, prompt_len=5),
    Pass(256, MAX_LEN),
]
# Our goals for Llama-3.2-1B on an H100: two passes' times, and attention's share of the bandwidth.
GOALS_MS = {Pass(1, CONTEXT): 1.5, Pass(256, CONTEXT): 2.5}
GOAL_SHARE = 0.7


def batch_of(size):
    """Make a batch of this size. A branch is another last token, in a cell behind the trunk."""
    text = [index % 100 for index in range(size.context)]
    last = size.context - 1
    trunk = Span(text, last, size.context, loaded_at=last // STATE_INTERVAL * STATE_INTERVAL)
    spans = []
    for slot in range(size.rows):
        spans.append(trunk._replace(slot=slot))
        for number in range(size.branches):
            spans.append(trunk._replace(slot=slot, fork=last, shift=1 + number))
    for slot, start in enumerate(range(0, size.prompt_len, CHUNK), size.rows):
        spans.append(Span(text, 0, min(CHUNK, size.prompt_len - start), slot, wants_logits=False))
    return make_batch(spans, size.context)


def _median_s(run, count):
    return statistics.median(timeit.repeat(run, number=1, repeat=count))


def pass_times(device):
    """Time each pass from its batch on the host to its candidates on the host.

    `transformers`, which some passes are compared with, runs in eager mode.
    """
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
            label += f", {size.branches} branches, {size.prompt_len} tokens of a prompt"
            results[label] = figures
        # The next model sizes its cache by the memory that is free.
        del model
        gc.collect()
        torch.cuda.empty_cache()
    return results


def _times_of(model, device, sizes):
    on_gpu = device.type == "cuda"
    runner = TritonRunner(FusedModel(model, device, model.dtype))
    free_bytes = torch.cuda.mem_get_info(device)[0] if on_gpu else TINY_FREE_BYTES
    cell_bytes = bytes_of(runner.slabs, per_ring=False)
    ring_bytes = bytes_of(runner.slabs, per_ring=True)
    num_rings = max(size.num_slots for size in sizes) if ring_bytes else 0
    most_cells = (CACHE_SHARE * free_bytes - num_rings * ring_bytes) / cell_bytes
    fitting = [size for size in sizes if size.num_cells <= most_cells]
    runner.allocate(CacheSize(max(size.num_cells for size in fitting), num_rings))
    results = {size: {"skipped": "its KV cache does not fit"} for size in sizes}
    for size in fitting:
        batch = batch_of(size)
        seconds = _median_s(lambda: runner.launch(batch).result(), 50 if on_gpu else 1)  # noqa: B023
        results[size] = {"ms": 1000 * seconds}
        if size.beside_transformers:
            eager = min(transformers_seconds(model, size.rows, CONTEXT, 16)[1] for _ in range(2))
            results[size]["transformers_over_ours"] = eager / seconds
    return results


def attention_times(device):
    """Time each contender's attention, with the heads of Llama-3.2-1B.

    A contender runs 16 layers in turn, so that the GPU's caches cannot hold their keys and values.
    `share` is the part of the GPU's peak bandwidth that it reaches. The other contenders read
    copies of the KV cache in their own layouts.
    """
    on_gpu = device.type == "cuda"
    results = {}
    sizes = [(1, 2048), (8, 2048), (128, 768), (256, 2048), (256, 128)] if on_gpu else [(1, 320)]
    for rows, context in sizes:
        layers = [_contenders(device, rows, context) for _ in range(16 if on_gpu else 1)]
        # Each token has a key and a value, of 2-byte numbers, for 8 heads of 64 dimensions.
        num_bytes = 2 * 2 * 8 * 64 * rows * context
        expected = layers[0]["torch"]().float()
        for name, first in layers[0].items():
            figures = {"error": (first().float() - expected).abs().max().item()}
            if on_gpu:
                graph = as_graph(lambda: [layer[name]() for layer in layers])  # noqa: B023
                seconds = seconds_of(graph, 20) / 16
                properties = torch.cuda.get_device_properties(device)
                peak = 2 * properties.memory_clock_rate * 1000 * properties.memory_bus_width / 8
                figures |= {"us": 1e6 * seconds, "share": num_bytes / seconds / peak}
                figures["goal_share"] = GOAL_SHARE
            results[f"{rows} rows of {context} tokens, {name}"] = figures
    return results


def _contenders(device, rows, context):
    """Make one layer's random inputs, and return each contender's function for its attention."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    size = Pass(rows, context)
    cache = Cache([kv_slab(8, 64, dtype)], CacheSize(size.num_cells), device)
    inputs = Inputs(rows, rows, cache)
    inputs.fill(batch_of(size))
    kv = cache[0].normal_()
    query = torch.randn((rows, 32, 64), dtype=dtype, device=device)
    windows = kv.unflatten(1, (rows, -1))[:, :, :context]
    k, v = (half.transpose(0, 1).contiguous() for half in windows.chunk(2))
    grouped = query.view(rows, 8, 4, 64)  # heads that share keys count as queries
    contenders = {
        "ours": lambda: tree_attention(query, kv, inputs, 64**-0.5, 0),
        "torch": lambda: scaled_dot_product_attention(grouped, k, v).reshape(query.shape),
    }
    if device.type == "cuda" and importlib.util.find_spec("flashinfer"):
        import flashinfer

        scratch = torch.zeros(128 << 20, dtype=torch.uint8, device=device)
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            scratch, "HND", use_tensor_cores=True
        )
        page_size = FLASHINFER_PAGE_SIZE
        width = context // page_size
        starts = torch.arange(rows + 1, dtype=torch.int32) * width
        pages = torch.arange(rows * width, dtype=torch.int32, device=device)
        last_lens = torch.full((rows,), page_size, dtype=torch.int32)
        wrapper.plan(starts, pages, last_lens, 32, 8, 64, page_size, q_data_type=dtype)
        by_page = tuple(
            half.reshape(8, -1, page_size, 64).transpose(0, 1).contiguous()
            for half in windows.chunk(2)
        )
        contenders["FlashInfer"] = lambda: wrapper.run(query, by_page)
    return contenders
