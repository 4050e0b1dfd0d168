"""A head's cache, against the same head attending to plain tensors."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig

from starsd_vllm.models.batch import Span, make_batch
from starsd_vllm.models.eagle.cached_head import CachedHead
from starsd_vllm.models.eagle.checkpoint import Checkpoint
from starsd_vllm.models.eagle.head import Head, weight_shapes
from starsd_vllm.models.interface import HiddenStates
from starsd_vllm.models.paths import Settings

WIDTH = 32
VOCAB_SIZE = 50
MAX_LEN = 64


@pytest.fixture
def checkpoint():
    """With one layer, a token's keys depend on nothing before it, so dropping tokens is exact."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", num_hidden_layers=1, **sizes)
    shapes = weight_shapes(config, eagle3=False, num_aux=0)
    shapes |= dict.fromkeys(["embed_tokens.weight", "lm_head.weight"], (VOCAB_SIZE, WIDTH))
    weights = {name: 0.2 * torch.randn(shape) for name, shape in shapes.items()}
    return Checkpoint(config, weights, [], torch.arange(VOCAB_SIZE))


def last_output(checkpoint, text, states):
    def attend(layer, q, k, v, scale, window):
        heads = [each.transpose(0, 1) for each in (q, k, v)]
        return scaled_dot_product_attention(*heads, is_causal=True, scale=scale).transpose(0, 1)

    head = Head(checkpoint.config, checkpoint.weights)
    return head.forward(torch.tensor(text), torch.arange(len(text)), states, attend)[-1:]


def as_sent(states):
    return HiddenStates(bytearray(states.numpy().tobytes()), "float32")


def test_a_slot_goes_on_without_its_oldest_tokens_and_its_neighbour_with_all(checkpoint):
    settings = Settings(
        torch.device("cpu"),
        torch.float32,
        int8=False,
        max_model_len=MAX_LEN,
        kv_cache_memory_bytes=1 << 20,
    )
    head = CachedHead(checkpoint, settings, state_bytes=4 * WIDTH)
    text = list(range(41))
    states = torch.randn(len(text), WIDTH)
    spans = [Span(text, 0, 40, slot=0, wants_logits=False), Span(text, 0, 40, slot=2)]
    _, [output] = head.run(make_batch(spans, MAX_LEN), [as_sent(states[:40])] * 2)
    assert torch.allclose(output, last_output(checkpoint, text[:40], states[:40]), atol=1e-4)

    head.drop_oldest(2, count=7, num_kept=33)
    batch = make_batch([Span(text, 40, 41, slot=0), Span(text[7:], 33, 34, slot=2)], MAX_LEN)
    batch.positions = np.array([40, 40], np.int32)
    _, [whole, cut] = head.run(batch, [as_sent(states[40:]), states[40:]])
    assert torch.allclose(whole, last_output(checkpoint, text, states), atol=1e-4)
    assert torch.allclose(cut, last_output(checkpoint, text[7:], states[7:]), atol=1e-4)
