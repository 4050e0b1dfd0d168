"""Prints how many drafts of vLLM's own `suffix` kernels were compared with our model of them."""

import random
from types import SimpleNamespace

import torch
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from starsd_vllm.evaluate.suffix import DEPTH, Suffix
from tests.support.slots import Slots

K = 4
MAX_LEN = 128
config = SimpleNamespace(
    speculative_config=SimpleNamespace(
        num_speculative_tokens=K,
        suffix_decoding_max_tree_depth=DEPTH,
        suffix_decoding_corpus_tokens=1 << 20,
        suffix_decoding_max_cached_requests=10_000,
        enable_adaptive_verification=True,
    ),
    scheduler_config=SimpleNamespace(max_num_seqs=1),
    model_config=SimpleNamespace(max_model_len=MAX_LEN),
)
rng = random.Random(0)
slots = Slots(1, MAX_LEN)
model = Suffix()
count = 0
real = SuffixSpeculator(config, slots.device, slots)
phrases = [rng.choices(range(1, 12), k=rng.randint(2, 4)) for _ in range(6)]
for tag in range(10):
    slots.add(tag, prompt := rng.choice(phrases))
    model.open(tag, prompt)
    real.add_request(slots.req_id_to_index[tag], None)
    for tokens in rng.choices(phrases, k=4):
        batch, num_sampled = slots.commit({tag: tokens})
        last = torch.tensor([tokens[-1]])
        drafts = real.propose(
            batch, *[None] * 4, num_sampled, K + 1 - num_sampled, last, *[None] * 3
        )
        assert drafts[0].tolist() == model.propose({tag: tokens}, K)[tag]
        confidences = torch.tensor((model.confidences(tag) + [0.0] * K)[:K])
        assert torch.allclose(real.draft_token_confidence_probs[0], confidences)
        count += 1
    real.on_requests_finished({tag})
    model.release(tag)
    slots.remove(tag)
print(count)
