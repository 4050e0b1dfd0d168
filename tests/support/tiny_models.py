"""Small models with random weights, and a comparison of our passes with `transformers`."""

import itertools
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from starsd_vllm.models.batch import STATE_INTERVAL, Span, make_batch, slot_len
from starsd_vllm.models.cache import CacheSize

VOCAB_SIZE = 211
MAX_LEN = 256
# Of four sessions, in no order.
SLOTS = (4, 0, 3, 1)
_BRANCH_LEN = 6
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_LEN,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXED = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 80},
    "mistral": {"sliding_window": 21},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {"head_dim": 32},
    "gemma3_text": {"head_dim": 32, "query_pre_attn_scalar": 20, **_MIXED},
    "gpt2": {},
    "qwen3_5_text": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 24,
        "linear_value_head_dim": 20,
    },
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "conv_bias": True,
        "block_auto_adjust_ff_dim": False,
    },
    "gemma4_text": {
        "num_hidden_layers": 5,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", *_MIXED["layer_types"] * 2],
        "sliding_window": 21,
        "head_dim": 16,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 3.0,
    },
}
HYBRIDS = ("qwen3_5_text", "lfm2", "gemma4_text")
LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")


def tiny_model(family, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{**_COMMON, **FAMILIES.get(family, {}), **changes})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # norms and biases start at values that would hide mistakes
                weight += 0.2 * torch.randn_like(weight)
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):  # a state should outlast many chunks
                tensor.uniform_(-7, -1)
            elif name.endswith("layer_scalar"):
                tensor.uniform_(0.6, 1.4)
            elif family == "gemma4_text" and name.endswith("q_norm.weight"):
                tensor *= 0.25  # its scores have no other scale
    return model


def allocate(runner):
    runner.allocate(CacheSize(num_cells=5 * slot_len(MAX_LEN), num_rings=5))
    for tensor in runner.cache.tensors.values():
        tensor.normal_()  # what a slot held before must not matter


def random_tree(rng, length, slot, *, is_recurrent):
    """Yield one session's spans for each pass, as it reads a text and drafts branches off it.

    Branches live for two passes. Those of a recurrent model lie close behind the trunk, so that all
    fit in its ring. Those of any other may also lie beyond the window.
    """

    def tokens(count):
        return [rng.randrange(VOCAB_SIZE) for _ in range(count)]

    trunk = Span(tokens(length), 0, 0, slot)
    while trunk.end < length:
        end = min(length, trunk.end + rng.choice([1, 1, 2, 5, 41]))
        later_end = min(length, end + rng.choice([0, 1, 5]))
        # A state may be saved at once, or be left to a later pass that replays the tokens.
        saved_at = (end - rng.choice([0, STATE_INTERVAL])) // STATE_INTERVAL * STATE_INTERVAL
        saved_at = max(saved_at, trunk.loaded_at)
        is_near = is_recurrent or rng.random() < 0.3
        first_cell = (later_end if is_near else MAX_LEN) + rng.randrange(10)
        branches = []
        for number in rng.sample(range(5), rng.choice([0, 2, 3])):
            fork = rng.randint(max(saved_at, 1), end)
            branch = trunk._replace(
                text=trunk.text[:fork] + tokens(_BRANCH_LEN),
                start=fork,
                end=fork + rng.choice([1, 1, 3]),
                fork=fork,
                shift=first_cell + number * _BRANCH_LEN - fork,
            )
            branches.append(branch)
        trunk = trunk._replace(start=trunk.end, end=end)
        yield [trunk._replace(saved_at=saved_at), *branches]

        state = {"loaded_at": saved_at, "side": trunk.side ^ (saved_at > trunk.loaded_at)}
        trunk = trunk._replace(start=end, end=later_end, **state)
        going_on = [
            branch._replace(start=branch.end, end=branch.end + rng.choice([0, 1, 3]), **state)
            for branch in branches
        ]
        yield [span for span in (trunk, *going_on) if span.start < span.end]


@torch.no_grad()
def logit_error(model, runner, lengths=(150, 37, 3, 70), seed=0):
    """The worst relative error over passes that mix chunks, single tokens and branches."""
    allocate(runner)
    rng = random.Random(seed)
    trees = [
        random_tree(rng, length, slot, is_recurrent=runner.cache.is_recurrent)
        for length, slot in zip(lengths, SLOTS, strict=False)
    ]
    expected = {}
    errors = []
    for sessions in itertools.zip_longest(*trees, fillvalue=[]):
        spans = [span._replace(wants_logits=rng.random() < 0.6) for own in sessions for span in own]
        if not spans:
            continue
        logits = runner.logits(make_batch(spans, MAX_LEN))
        for span, found in zip([span for span in spans if span.wants_logits], logits, strict=True):
            text = tuple(span.text)
            if text not in expected:
                expected[text] = model(torch.tensor([text])).logits[0]
            wanted = expected[text][span.end - 1]
            errors.append((found.cpu() - wanted).norm() / wanted.norm())
    return torch.stack(errors).max().item()


@torch.no_grad()
def several_passes(model, runner):
    """Draft for three texts behind a chunk of a prompt. Yield candidates, and the true softmax."""
    allocate(runner)
    texts = [list(range(3 + i, 18 + 2 * i)) for i in range(3)]
    for step in range(3):
        prompt = Span(range(50), 5 * step, 5 * step + 5, SLOTS[3], wants_logits=False)
        spans = [
            Span(text, len(text) - 1 if step else 0, len(text), slot)
            for text, slot in zip(texts, SLOTS, strict=False)
        ]
        found = runner.launch(make_batch([prompt, *spans], MAX_LEN)).result()
        for text, ids, chances in zip(texts, found.ids, found.probs, strict=True):
            yield (
                ids.tolist(),
                chances.tolist(),
                model(torch.tensor([text])).logits[0, -1].softmax(0),
            )
            text.append(int(ids[0]))
