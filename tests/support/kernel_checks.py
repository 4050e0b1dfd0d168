"""Single kernels against plain formulas, on any device. Each error is relative to the result."""

import numpy as np
import torch
from torch.nn.functional import normalize, scaled_dot_product_attention, softplus

from starsd_vllm.models.batch import PAGE_SIZE, Span, make_batch, pages_for
from starsd_vllm.models.cache import Cache, CacheSize, Slab, kv_slab
from starsd_vllm.models.inputs import Inputs
from starsd_vllm.models.kernels import carried, top_tokens
from starsd_vllm.models.ops import Attention, DeltaRule, Rotary
from starsd_vllm.models.triton_runner import TritonOps

# Heads, KV heads, their size, and the window.
ATTENTION_SHAPES = [(4, 2, 24, 0), (3, 1, 16, 21), (8, 1, 512, 70)]


def in_triton(batch, cache):
    """With some padding."""
    num_spans, width = batch.page_table.shape
    inputs = Inputs(len(batch.slots) + 2, num_spans + 1, num_spans, width, cache.device)
    inputs.fill(batch)
    return TritonOps(inputs, cache)


def _random_cache(slabs, num_pages, device):
    torch.manual_seed(0)
    cache = Cache(slabs, CacheSize(num_pages, 0, num_pages), device)
    for tensor in cache.tensors.values():
        tensor.normal_()
    return cache


def _error(found, expected):
    return ((found.cpu().double() - expected).norm() / expected.norm()).item()


def attention_error(num_heads, num_kv_heads, head_dim, window, device, dtype):
    """The first row has more parts than are merged at once, and the second has tiles of them."""
    runs = [(4400, 1), (600, 11), (0, 3)]
    cache = _random_cache([kv_slab(num_kv_heads, head_dim, dtype)], 320, device)
    free = iter(torch.randperm(320).tolist())
    spans = [
        Span(range(5000), [next(free) for _ in range(pages_for(at + n))], at, at + n)
        for at, n in runs
    ]
    cache[0][:, spans[0].pages[-2:]] *= 2  # so that the highest scores come in a late part
    ops = in_triton(make_batch(spans), cache)
    heads = torch.randn(len(ops.token_ids), num_heads + 2 * num_kv_heads, head_dim).to(dtype)
    kept, expected = cache[0].cpu().double(), []
    found = ops.attend(heads.to(device), Attention(0, num_heads, head_dim**-0.5, window))[:-2]
    for span, own in zip(spans, heads[:-2].split([n for _, n in runs]), strict=True):
        query, new = own.double().transpose(0, 1).tensor_split((num_heads,))
        k, v = torch.cat((kept[:, span.pages].flatten(1, 2)[:, : span.start], new), 1).chunk(2)
        distances = torch.arange(span.start, span.end)[:, None] - torch.arange(span.end)
        mask = (distances >= 0) & (distances < (window or span.end))
        expected.append(scaled_dot_product_attention(query, k, v, mask, enable_gqa=True))
    return _error(found, torch.cat(expected, 1).transpose(0, 1))


def delta_rule_error(device, dtype, make_ops=in_triton):
    """The text is read in uneven chunks, and after two of them some tokens are taken back."""
    heads, key_dim, value_dim, length = 2, 20, 72, 70
    log = Slab(1, (PAGE_SIZE, key_dim + heads * (value_dim + 2)), dtype, carried=True)
    state = Slab(1, (heads, key_dim, value_dim), torch.float32, carried=True)
    cache = _random_cache([log, state], 5, device)
    rates, biases = torch.tensor([1e-3, 0.1]), torch.tensor([0.5, -0.5])
    layer = DeltaRule(0, 1, 1, rates.to(device), biases.to(device))
    rows = torch.randn(length, 2 * key_dim + heads * (value_dim + 2))
    rows[10:35, : 2 * key_dim], rows[10:35, -2 * heads : -heads] = rows[10, : 2 * key_dim], 6
    rows, found = rows.to(dtype), torch.empty(length, heads, value_dim)
    for start, end, num_wrong in ((0, 1, 0), (1, 37, 5), (32, 33, 0), (33, 50, 3), (47, 70, 0)):
        ops = make_ops(make_batch([Span(range(length), [3, 0, 4, 1, 2], start, end)]), cache)
        x = torch.randn(len(ops.token_ids), rows.shape[1]).to(dtype)
        x[: end - start - num_wrong] = rows[start : end - num_wrong]
        qkv, gates = x.to(device).tensor_split((-2 * heads,), 1)
        found[start:end] = ops.delta_rule(qkv, gates, layer)[: end - start]
    state, expected = torch.zeros(heads, key_dim, value_dim).double(), []
    for row in rows.double():
        q, k, v, writing, fading = row.split([key_dim, key_dim, heads * value_dim, heads, heads])
        q, k = normalize(q, dim=0) * key_dim**-0.5, normalize(k, dim=0)
        state = state * (-rates * softplus(fading + biases)).exp()[:, None, None]
        update = writing.sigmoid()[:, None] * (v.view(heads, -1) - k @ state)
        state = state + k[:, None] * update[:, None]
        expected.append(q @ state)
    return _error(found, torch.stack(expected))


def rotation_error(device, dtype):
    """A text of one token attends to itself alone, so this reads the key that was kept."""
    cache, position = _random_cache([kv_slab(1, 24, dtype)], 1, device), 3_000_001
    ops = in_triton(make_batch([Span([0], [0], 0, 1, position)]), cache)
    heads, inv_freq = torch.randn(3, 3, 24).to(dtype), torch.tensor([1, 0.3, 0.01, 1e-4])
    ops.attend(heads.to(device), Attention(0, 1, 1.0, 0, None, Rotary(inv_freq, 1.25, device)))
    key = heads[0, 1].double()
    turned = 1.25 * torch.complex(key[:4], key[4:8]) * (1j * position * inv_freq.double()).exp()
    return _error(cache[0][0, 0, 0], torch.cat((turned.real, turned.imag, key[8:])))


def check_best_tokens(vocab_size, device, dtype):
    """One row has its best tokens side by side, and one has them all equal."""
    torch.manual_seed(0)
    logits, scales = (3 * torch.randn(3, vocab_size)).to(dtype), torch.tensor([1, 0.4, 1.2])
    logits[1, -9:] += 20
    logits[2, :: max(1, vocab_size // 20)] = 30
    ids, bits = top_tokens.best_candidates(logits.to(device), scales.to(device)).cpu()
    expected = (logits.float() * scales[:, None]).softmax(1)
    assert all(len(set(row)) == 8 for row in ids.tolist())
    assert torch.equal(logits.gather(1, ids.long()), logits.topk(8).values)
    assert torch.allclose(bits.view(torch.float32), expected.gather(1, ids.long()), rtol=1e-3)


def check_copies(device):
    slabs = [kv_slab(1, 8, torch.float16), Slab(1, (3, 1500), torch.float32, carried=True)] * 2
    cache, batch = _random_cache(slabs, 6, device), make_batch([Span([0], [0], 0, 1)])
    batch.copies, batch.carry_copies = np.array([[[1, 1], [4, 0]], [[2, 5], [3, 1]]], np.int32)
    expected = [cache[i][:, [0, 5, 2, 2, 4, 5] if i % 2 else [1, 1, 2, 3, 1, 5]] for i in range(4)]
    cache.copy_for(batch, carried.copy_pages)
    assert all(torch.equal(cache[i], expected[i]) for i in range(4))
