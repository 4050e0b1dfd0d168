"""Measures what a model's passes cost, from a few that start-up runs. This imports no torch.

Each term of the cost is the difference between two passes that differ in only that respect:

- One token against a chunk of tokens gives the time for each token.
- Rows of one token, with short histories against long ones, give the time to read a history.
- A chunk at the start of a history against one at its end gives the time for each pair of tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import MIN_CARRIES, PAGE_SIZE, Batch, Span, make_batch, pages_for

# The fastest of these counts. The first round also warms the model up.
NUM_ROUNDS = 3


class _Sizes(NamedTuple):
    chunk: int
    context: int
    num_rows: int


# The long rows read about as many bytes as a small model's weights have, or more, so their time
# stands out from the noise.
_CPU_SIZES = _Sizes(chunk=64, context=1024, num_rows=4)
_CUDA_SIZES = _Sizes(chunk=256, context=4096, num_rows=64)


def measure_cost(
    seconds_of: Callable[[Batch], float], max_len: int, num_pages: int, device: str
) -> Cost:
    """`seconds_of` runs a pass and returns its time. `device` is "cpu" or "cuda"."""
    chunk, context, num_rows = _sizes(max_len, num_pages, device)
    batches = {
        "token": _batch(num_rows=1, num_tokens=1, context=1),
        "early chunk": _batch(num_rows=1, num_tokens=chunk, context=chunk),
    }
    # In a shorter window, the differences would be mostly noise.
    has_context = context >= 2 * chunk
    if has_context:
        batches["late chunk"] = _batch(num_rows=1, num_tokens=chunk, context=context)
        batches["short rows"] = _batch(num_rows, num_tokens=1, context=PAGE_SIZE)
        batches["long rows"] = _batch(num_rows, num_tokens=1, context=context)
    # The passes take turns, so a slow moment of the machine does not spoil all timings of one.
    rounds = [{name: seconds_of(each) for name, each in batches.items()} for _ in range(NUM_ROUNDS)]
    times = {name: min(float(each[name]) for each in rounds) for name in batches}

    context_s = pair_s = 0.0
    if has_context:
        num_pairs = chunk * (context - chunk)
        pair_s = max((times["late chunk"] - times["early chunk"]) / num_pairs, 0.0)
        num_read = num_rows * (context - PAGE_SIZE)
        # A row of one token does a pair's operations too, however fast it reads.
        context_s = max((times["long rows"] - times["short rows"]) / num_read, pair_s)
    attention = Cost(fixed_s=0, token_s=0, context_s=context_s, pair_s=pair_s)
    short_s = times["token"] - float(attention.pass_s(1, 1, 1))
    long_s = times["early chunk"] - float(attention.pass_s(chunk, 1, chunk))
    # The bounds keep a noisy timing from giving absurd sizes to the passes.
    token_s = min(max((long_s - short_s) / (chunk - 1), short_s / 512), short_s / 5)
    return Cost(fixed_s=short_s - token_s, token_s=token_s, context_s=context_s, pair_s=pair_s)


def num_timed_pages(max_len: int, num_pages: int, device: str) -> int:
    """`measure_cost` reads this many of the cache's first pages."""
    sizes = _sizes(max_len, num_pages, device)
    return sizes.num_rows * pages_for(sizes.context)


def _sizes(max_len: int, num_pages: int, device: str) -> _Sizes:
    wanted = _CUDA_SIZES if device == "cuda" else _CPU_SIZES
    context = min(wanted.context, max_len, num_pages * PAGE_SIZE)
    num_rows = min(wanted.num_rows, num_pages // pages_for(context))
    return _Sizes(min(wanted.chunk, context), context, num_rows)


def _batch(num_rows: int, num_tokens: int, context: int) -> Batch:
    """Each row has pages of its own. Shared pages would be read from the processor's cache."""
    text = [0] * context
    width = pages_for(context)
    spans = [
        Span(text, range(row * width, (row + 1) * width), context - num_tokens, context)
        for row in range(num_rows)
    ]
    batch = make_batch(spans)
    # A model with recurrent layers has far fewer carries than pages.
    batch.carry_table = batch.page_table % MIN_CARRIES
    return batch
