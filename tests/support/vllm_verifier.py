"""Our verification beside vLLM's own kernels, with no engine. It prints its findings as JSON.

With an architecture as its argument, such as 90, it only compiles our kernels for that GPU.
"""

import json
import math
import random
import sys
from unittest import mock

import numpy as np
import torch
from starsd_cpu_ops import register
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from starsd_vllm.drafting import noise
from starsd_vllm.engine import verification_kernels
from starsd_vllm.engine.verification_kernels import verify_by_equality
from starsd_vllm.protocol.messages import MAX_SEED, MIN_SEED
from tests.support.absent_gpu import pretend
from tests.support.interpreter import shuffled_blocks

NUM_BATCHES = 24
NUM_REQUESTS = 2400
# Markov chains over four tokens.
TARGET = torch.tensor([[2, 5, 2, 1], [1, 1, 5, 3], [4, 2, 1, 3], [3, 3, 3, 1]]) / 10
DRAFTER = torch.tensor([[1, 4, 1, 4], [4, 1, 3, 2], [2, 2, 2, 4], [1, 6, 2, 1]]) / 10


class Batch:
    """Request n has slot n, and `counts[n]` rows."""

    def __init__(self, counts, temperatures, seeds, first_position):
        counts = torch.tensor(counts)
        self.slots = torch.arange(len(counts))
        self.first_rows = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        self.row_slots = self.slots.repeat_interleave(counts)
        self.places = (torch.arange(counts.sum()) - self.first_rows[self.row_slots]).int()
        self.positions = self.places.long() + first_position
        self.temperatures = torch.tensor(temperatures, dtype=torch.float32)
        self.seeds = torch.tensor(seeds)

    def plain(self, logits, use_fp64=False):
        given = self.row_slots, self.temperatures, self.seeds, self.positions
        return gumbel_sample(logits, *given, False, False, use_fp64=use_fp64).tolist()

    def verified(self, verifier, logits, inputs, k, use_fp64=False):
        tokens, counts = verifier(
            logits,
            None,
            torch.tensor(inputs, dtype=torch.int32),
            self.first_rows,
            self.positions,
            self.slots,
            self.row_slots,
            self.places,
            self.temperatures,
            self.seeds,
            k,
            use_fp64=use_fp64,
        )
        return [row[:count] for row, count in zip(tokens.tolist(), counts.tolist(), strict=True)]


def random_seeds(rng, count):
    return [rng.randint(MIN_SEED, MAX_SEED) for _ in range(count)]


def commits_plain_tokens(seed):
    """The logits have ties and masked tokens. Drafts differ in length, and some have -1."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    k = rng.choice([1, 3, 4])
    vocab_size = rng.choice([7, 32, 41])
    counts = [rng.randint(1, k + 1) for _ in range(3)]
    batch = Batch(counts, rng.choices([0, 0.7, 1], k=3), random_seeds(rng, 3), rng.randrange(10**6))
    logits = torch.randint(3, (sum(counts), vocab_size + 5))[:, :vocab_size]
    logits = logits.to(rng.choice([torch.float32, torch.float16]))
    logits[torch.rand(logits.shape) < rng.choice([0, 0.8])] = -math.inf
    use_fp64 = seed % 4 == 0
    plain = iter(batch.plain(logits, use_fp64))

    inputs = []
    expected = []
    for count in counts:
        tokens = [next(plain) for _ in range(count)]
        draft = tokens[:-1]
        num_right = rng.randrange(count)
        if num_right < len(draft):
            draft[num_right] = rng.choice([-1, (draft[num_right] + 1) % vocab_size])
        inputs += [0, *draft]
        expected.append(tokens[: num_right + 1])
    with mock.patch.object(verification_kernels, "BLOCK", 16), shuffled_blocks(rng):
        return batch.verified(verify_by_equality, logits, inputs, k, use_fp64) == expected


def our_noise_is_vllms():
    seeds = [0, -1, MIN_SEED, MAX_SEED, *random_seeds(random.Random(0), 4)]
    tokens = Batch([2] * len(seeds), [1] * len(seeds), seeds, 99).plain(torch.zeros(16, 1000))
    ours = [noise.of_vocabulary(seed, index, 1000) for seed in seeds for index in (100, 101)]
    return tokens == np.argmax(ours, axis=1).tolist()


def rows_sampled_after_a_first_rejection(k=4):
    """If blocks run in order, as they roughly do on a GPU."""
    sample = verification_kernels.gumbel_noised_argmax
    sizes = []

    def counted(logits, *args, **kwargs):
        sizes.append(logits.shape[0].value)
        return sample(logits, *args, **kwargs)

    logits = torch.tensor([[0.0, 99.0]] * (k + 1))
    with mock.patch.object(verification_kernels, "gumbel_noised_argmax", counted):
        Batch([k + 1], [1], [0], 0).verified(verify_by_equality, logits, [0] * (k + 1), k)
    return sizes.count(verification_kernels.BLOCK)


def p_value(verifier, *, uses_noise, k=2):
    """Of the committed tokens, given the token before each. Each request has a random seed."""
    seeds = random_seeds(random.Random(1), NUM_REQUESTS)
    texts = [[number % len(TARGET)] for number in range(NUM_REQUESTS)]
    for seed, text in zip(seeds, texts, strict=True):
        for index in range(1, k + 1):
            added = noise.of_vocabulary(seed, index, len(TARGET)) * uses_noise
            text.append(int((DRAFTER[text[-1]].log().numpy() + added).argmax()))
    inputs = [token for text in texts for token in text]
    batch = Batch([k + 1] * NUM_REQUESTS, [1] * NUM_REQUESTS, seeds, 0)
    with mock.patch.object(verification_kernels, "BLOCK", len(TARGET)):
        committed = batch.verified(verifier, TARGET[inputs].log(), inputs, k)

    seen = torch.zeros_like(TARGET)
    for text, tokens in zip(texts, committed, strict=True):
        for before, token in zip(text, tokens, strict=False):
            seen[before, token] += 1
    expected = seen.sum(1, keepdim=True) * TARGET
    statistic = ((seen - expected) ** 2 / expected).sum()
    degrees_of_freedom = len(TARGET) * (len(TARGET) - 1)
    return torch.special.gammaincc(torch.tensor(degrees_of_freedom / 2), statistic / 2).item()


def compiled_for(arch):
    names = []
    pretend(arch, names.append)
    batch = Batch([5, 5], [1, 1], [0, 0], 0)
    for dtype, use_fp64 in ((torch.bfloat16, False), (torch.float32, False), (torch.float32, True)):
        batch.verified(
            verify_by_equality, torch.zeros(10, 151_936, dtype=dtype), [0] * 10, 4, use_fp64
        )
    return names


def findings():
    register()
    return {
        "wrong batches": [seed for seed in range(NUM_BATCHES) if not commits_plain_tokens(seed)],
        "our noise is vLLM's": our_noise_is_vllms(),
        "rows sampled": rows_sampled_after_a_first_rejection(),
        "p-values": {
            "greedy drafts, stock verifier": p_value(rejection_sample, uses_noise=False),
            "noisy drafts, our verifier": p_value(verify_by_equality, uses_noise=True),
            "noisy drafts, stock verifier": p_value(rejection_sample, uses_noise=True),
        },
    }


if __name__ == "__main__":
    print(json.dumps(compiled_for(int(sys.argv[1])) if sys.argv[1:] else findings()))
