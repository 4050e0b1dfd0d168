"""The device's form of `prediction`. A request's state is in its reader."""

# Triton reads annotations as it compiles, so these are not postponed.
import triton
import triton.language as tl

from starsd_vllm.drafting import prediction
from starsd_vllm.drafting.kernels import (
    ANCHOR,
    CURSOR,
    FOLLOWED,
    ID_BITS,
    PREDICTION,
    PREDICTION_LEN,
    RUN,
    tokens_at,
)

FULL_RUN = tl.constexpr(prediction.FULL_RUN)
TRUSTED_RUN = tl.constexpr(prediction.TRUSTED_RUN)
NEAR = tl.constexpr(prediction.NEAR)
LONG_RUN = tl.constexpr(prediction.LONG_RUN)
TOKEN_WORTH = tl.constexpr(prediction.TOKEN_WORTH)
BACK_COST = tl.constexpr(prediction.BACK_COST)
MAX_STEP = tl.constexpr(prediction.MAX_STEP)
# Those of the runs that are not full, a byte each.
SHORT_CHANCES = tl.constexpr(int.from_bytes(prediction.CHANCES[:-1], "little", signed=True))
FULL_CHANCE = tl.constexpr(prediction.CHANCES[-1])
SEARCH_BLOCK = tl.constexpr(128)


@triton.jit
def follow(
    words: tl.tensor, reader: tl.tensor, length: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The words of its guess, its run, and the new tokens that it foresaw and that it did not."""
    size = tl.load(reader + PREDICTION_LEN).to(tl.int32)
    guess = tl.full((LANES,), -1, tl.int32)
    run = size * 0
    agreed = size * 0
    num_new = size * 0
    if size > 0:
        text = tl.load(reader + PREDICTION).to(tl.pointer_type(tl.int32))
        cursor = tl.load(reader + CURSOR).to(tl.int32)
        anchor = tl.load(reader + ANCHOR).to(tl.int32)
        start = tl.load(reader + FOLLOWED).to(tl.int32)
        at = tl.arange(0, MAX_STEP)
        run = tl.load(reader + RUN).to(tl.int32)
        num_new = tl.maximum(length - start, 0)
        expected = tl.load(text + cursor + at, (at < num_new) & (cursor + at < size), other=-1)
        agreed = tl.min(tl.where(tokens_at(words, reader, start + at) == expected, MAX_STEP, at))
        cursor = cursor + agreed
        run = run + agreed
        if (num_new > 0) & ((agreed < num_new) | (run < FULL_RUN)):
            is_near = (run >= FULL_RUN) & (cursor >= anchor) & (cursor - anchor < NEAR)
            anchor = tl.where(is_near | (run >= LONG_RUN), cursor, anchor)
            cursor, run = _search(words, reader, length, text, size, anchor)
        tl.debug_barrier()  # all of the block's threads have read these four
        tl.store(reader + CURSOR, cursor)
        tl.store(reader + ANCHOR, anchor)
        tl.store(reader + FOLLOWED, start + num_new)
        tl.store(reader + RUN, run)
        lanes = tl.arange(0, LANES)
        shifts = 8 * tl.minimum(run + lanes, FULL_RUN - 1).to(tl.int64)
        short = (tl.full((), SHORT_CHANCES, tl.int64) >> shifts & 255).to(tl.int32)
        chances = tl.where(run + lanes < FULL_RUN, short, FULL_CHANCE)
        guess = chances << ID_BITS | tl.load(text + cursor + lanes, cursor + lanes < size, other=-1)
    is_step = (num_new <= MAX_STEP).to(tl.int32)
    return guess, run, agreed * is_step, (num_new - agreed) * is_step


@triton.jit
def _search(
    words: tl.tensor,
    reader: tl.tensor,
    length: tl.tensor,
    text: tl.tensor,
    size: tl.tensor,
    anchor: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The new cursor, and its run."""
    best = tl.full((), -(1 << 62), tl.int64)
    first = size * 0
    while first <= size:
        places = first + tl.arange(0, SEARCH_BLOCK)
        matches = places <= size
        runs = places * 0
        for back in tl.static_range(1, FULL_RUN + 1):
            before = tl.load(text + places - back, (places >= back) & (places <= size), other=-1)
            matches &= before == tokens_at(words, reader, length - back)
            runs += matches.to(tl.int32)
        ways = tl.maximum(places - anchor, (anchor - places) * BACK_COST)
        num_bits = tl.maximum((ways.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126, 0)
        ranks = (runs * TOKEN_WORTH - num_bits).to(tl.int64) << 40
        ranks |= ((1 << 20) - 1 - ways).to(tl.int64) << 20 | places << 4 | runs
        best = tl.maximum(best, tl.max(tl.where(places <= size, ranks, best)))
        first += SEARCH_BLOCK
    return (best >> 4 & 0xFFFF).to(tl.int32), (best & 15).to(tl.int32)
