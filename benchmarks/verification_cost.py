"""Times verification by equality on a GPU, as a ratio to vLLM's own rejection sampler.

Both verifiers get the same invented logits and drafts, at several batch sizes, draft lengths and
temperatures. No model runs. Without a GPU, one tiny case runs under Triton's interpreter, and its
times mean nothing.
"""

import itertools
import time

import torch
import triton.testing
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from benchmarks.support.common import arguments, save, show
from starsd_vllm.engine.verification_kernels import verify_by_equality

# The chance that a position's draft token is the target's, which gives 2.8 tokens a step at k=4.
ACCEPTANCE = 0.7


def step_of(num_requests, k, temperature, vocab_size, device):
    """Invent the arguments of a verifier, in the order that `verify_by_equality` lists them.

    Each row of the logits has one token that the target is all but sure to sample.
    """
    num_rows = num_requests * (k + 1)
    with torch.device(device):
        rows = torch.arange(num_rows)
        logits = torch.randn(num_rows, vocab_size)
        best = torch.randint(1, vocab_size, (num_rows,))
        logits[rows, best] = 40
        inputs = torch.where(torch.rand(num_rows) < ACCEPTANCE, best, 0).roll(1).int()
        slots = torch.arange(num_requests)
        first_rows = torch.arange(0, num_rows + 1, k + 1).int()
        positions = rows % (k + 1)
        temperatures = torch.full((num_requests,), temperature)
    draft_logits = None
    row_slots = rows // (k + 1)
    row_offsets = positions.int()
    seeds = slots
    return (
        logits,
        draft_logits,
        inputs,
        first_rows,
        positions,
        slots,
        row_slots,
        row_offsets,
        temperatures,
        seeds,
        k,
    )


def milliseconds(verifier, step, device):
    if device == "cuda":
        return triton.testing.do_bench_cudagraph(lambda: verifier(*step))
    started = time.perf_counter()
    verifier(*step)
    return 1000 * (time.perf_counter() - started)


def main():
    args = arguments(__doc__).parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cases = [(2, 4, 1.0, 64)]
    if device == "cuda":
        cases = itertools.product((1, 16, 64, 256), (4, 16), (0.0, 1.0), [151_936])
    results = {}
    for num_requests, k, temperature, vocab_size in cases:
        step = step_of(num_requests, k, temperature, vocab_size, device)
        ours = milliseconds(verify_by_equality, step, device)
        stock = milliseconds(rejection_sample, step, device)
        label = f"{num_requests} requests, k={k}, temperature {temperature:g}, {vocab_size} tokens"
        results[label] = {"ms": ours, "over_stock": ours / stock}
        show(label, results[label])
    save(args, "verification_cost", results)


if __name__ == "__main__":
    main()
