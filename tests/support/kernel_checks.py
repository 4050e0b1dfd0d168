"""Single kernels against plain formulas, on any device. Each error is relative to the result."""

import torch
from torch.nn.functional import normalize, scaled_dot_product_attention, softplus

from starsd_vllm.models.batch import STATES_PER_SLOT, Span, make_batch, slot_len
from starsd_vllm.models.cache import Cache, CacheSize, Slab, kv_slab, ring_slab
from starsd_vllm.models.inputs import Inputs
from starsd_vllm.models.interface import NUM_TOP_TOKENS
from starsd_vllm.models.kernels import rowwise
from starsd_vllm.models.ops import Attention, DeltaRule, Rotary
from starsd_vllm.models.triton_runner import TritonOps

# Heads, KV heads, their size, and the window, which may be shorter than a branch.
ATTENTION_SHAPES = [(4, 2, 24, 0), (3, 1, 16, 21), (1, 1, 16, 2), (8, 1, 512, 70)]
MAX_LEN = 640


def in_triton(batch, cache):
    """With some padding."""
    inputs = Inputs(len(batch.token_ids) + 2, len(batch.logit_spans), cache)
    inputs.fill(batch)
    return TritonOps(inputs, cache)


def _random_cache(slabs, num_slots, device):
    torch.manual_seed(0)
    cache = Cache(slabs, CacheSize(num_slots * slot_len(MAX_LEN), num_slots), device)
    for tensor in cache.tensors.values():
        tensor.normal_()
    return cache


def _error(found, expected):
    return ((found.cpu().double() - expected).norm() / expected.norm()).item()


def attention_error(num_heads, num_kv_heads, head_dim, window, device, dtype, make_ops=in_triton):
    """One session has two tiles, one has only branches, and one has a new trunk."""
    text = range(MAX_LEN)
    spans = [
        Span(text, 590, 601, slot=2),
        Span(text, 595, 598, slot=2, fork=595, shift=700 - 595),
        Span(text, 303, 307, slot=2, fork=300, shift=645 - 300),
        Span(text, 601, 602, slot=2, fork=601, shift=1),
        Span(text, 130, 131, slot=0, fork=40, shift=650 - 40),
        Span(text, 47, 48, slot=0, fork=45, shift=760 - 45),
        Span(text, 0, 3, slot=1),
    ]
    cache = _random_cache([kv_slab(num_kv_heads, head_dim, dtype)], 3, device)
    slots = cache[0].unflatten(1, (3, -1))
    slots[:, 2, 560:590] *= 2  # so that the highest scores come late
    kept = slots.cpu().double()
    batch = make_batch(spans, MAX_LEN)
    ops = make_ops(batch, cache)
    count = len(batch.token_ids)
    heads = torch.randn(len(ops.token_ids), num_heads + 2 * num_kv_heads, head_dim).to(dtype)
    found = ops.attend(heads.to(device), Attention(0, num_heads, head_dim**-0.5, window))[:count]
    expected = []
    lengths = [span.end - span.start for span in spans]
    for span, own in zip(spans, heads[:count].split(lengths), strict=True):
        query, new = own.double().transpose(0, 1).tensor_split((num_heads,))
        cells = [*range(span.fork), *range(span.fork + span.shift, span.end + span.shift)]
        kept[:, span.slot, cells[span.start :]] = new
        k, v = kept[:, span.slot, cells].chunk(2)
        distances = torch.arange(span.start, span.end)[:, None] - torch.arange(span.end)
        mask = (distances >= 0) & (distances < (window or span.end))
        expected.append(scaled_dot_product_attention(query, k, v, mask, enable_gqa=True))
    return _error(found, torch.cat(expected, 1).transpose(0, 1))


def is_spoiled_by_an_earlier_nan(device, dtype, make_ops=in_triton):
    """A branch leaves NaN in a cell that lies between those of the next pass's two branches."""
    cache = _random_cache([kv_slab(1, 16, dtype)], 1, device)
    for shifts, value in (([11], torch.nan), ([10, 12], 1.0)):
        spans = [Span(range(9), 5, 6, fork=5, shift=shift) for shift in shifts]
        ops = make_ops(make_batch(spans, MAX_LEN), cache)
        heads = torch.full((len(ops.token_ids), 3, 16), value, dtype=dtype, device=device)
        found = ops.attend(heads, Attention(0, 1, 1.0, 0))
    return not found[:2].isfinite().all()


def delta_rule_error(device, dtype, make_ops=in_triton):
    """The text is read in uneven chunks, and after two of them some tokens are taken back."""
    heads = 2
    key_dim = 20
    value_dim = 72
    length = 150
    log = ring_slab(key_dim + heads * (value_dim + 2), dtype)
    states = Slab(1, (STATES_PER_SLOT, heads, key_dim, value_dim), torch.float32, per_ring=True)
    cache = _random_cache([log, states], 2, device)
    cache[0].fill_(torch.nan)  # what a ring held before must not matter
    rates = torch.tensor([1e-3, 0.1])
    biases = torch.tensor([0.5, -0.5])
    layer = DeltaRule(0, 1, 1, rates.to(device), biases.to(device))
    rows = torch.randn(length, 2 * key_dim + heads * (value_dim + 2))
    rows[10:35, : 2 * key_dim] = rows[10, : 2 * key_dim]
    rows[10:35, -2 * heads : -heads] = 6
    rows = rows.to(dtype)
    found = torch.empty(length, heads, value_dim)
    text = range(length)
    passes = [
        (Span(text, 0, 1), 0),
        (Span(text, 1, 37, saved_at=16), 5),
        (Span(text, 32, 33, side=1, loaded_at=16, saved_at=32), 0),
        (Span(text, 33, 50, side=0, loaded_at=32), 3),
        (Span(text, 47, 112, side=0, loaded_at=32, saved_at=112), 0),
        # A branch, whose cells lie across the end of the ring.
        (Span(text, 112, 120, side=1, loaded_at=112), 0),
        (Span(text, 120, 135, side=1, loaded_at=112, fork=120, shift=5, saved_at=128), 0),
        (Span(text, 135, 150, side=0, loaded_at=128, fork=120, shift=5), 0),
    ]
    for span, num_wrong in passes:
        ops = make_ops(make_batch([span._replace(slot=1)], MAX_LEN), cache)
        count = span.end - span.start
        x = torch.randn(len(ops.token_ids), rows.shape[1]).to(dtype)
        x[: count - num_wrong] = rows[span.start : span.end - num_wrong]
        qkv, gates = x.to(device).tensor_split((-2 * heads,), 1)
        found[span.start : span.end] = ops.delta_rule(qkv, gates, layer)[:count]
    state = torch.zeros(heads, key_dim, value_dim).double()
    expected = []
    for row in rows.double():
        q, k, v, writing, fading = row.split([key_dim, key_dim, heads * value_dim, heads, heads])
        q = normalize(q, dim=0) * key_dim**-0.5
        k = normalize(k, dim=0)
        state = state * (-rates * softplus(fading + biases)).exp()[:, None, None]
        update = writing.sigmoid()[:, None] * (v.view(heads, -1) - k @ state)
        state = state + k[:, None] * update[:, None]
        expected.append(q @ state)
    return _error(found, torch.stack(expected))


def rotation_error(device, dtype):
    """A text of one token attends to itself alone, so this reads the key that was kept."""
    cache = _random_cache([kv_slab(1, 24, dtype)], 1, device)
    position = 3_000_001
    batch = make_batch([Span([0], 0, 1)], MAX_LEN)
    batch.positions = batch.indices + position
    ops = in_triton(batch, cache)
    heads = torch.randn(3, 3, 24).to(dtype)
    inv_freq = torch.tensor([1, 0.3, 0.01, 1e-4])
    ops.attend(heads.to(device), Attention(0, 1, 1.0, 0, None, Rotary(inv_freq, 1.25, device)))
    key = heads[0, 1].double()
    turned = 1.25 * torch.complex(key[:4], key[4:8]) * (1j * position * inv_freq.double()).exp()
    return _error(cache[0][0, 0], torch.cat((turned.real, turned.imag, key[8:])))


def check_best_tokens(vocab_size, device, dtype):
    """One row has its best tokens side by side, and one has them all equal."""
    torch.manual_seed(0)
    logits = (3 * torch.randn(3, vocab_size)).to(dtype)
    scales = torch.tensor([1, 0.4, 1.2])
    logits[1, -17:] += 20
    logits[2, :: max(1, vocab_size // 20)] = 30
    ids, bits = rowwise.best_candidates(logits.to(device), scales.to(device)).cpu()
    expected = (logits.float() * scales[:, None]).softmax(1)
    assert all(len(set(row)) == NUM_TOP_TOKENS for row in ids.tolist())
    assert torch.equal(logits.gather(1, ids.long()), logits.topk(NUM_TOP_TOKENS).values)
    assert torch.allclose(bits.view(torch.float32), expected.gather(1, ids.long()), rtol=1e-3)
