"""The GPU's form of `prediction`, which explains the rule. `exchange_kernel` calls `follow`.

A request's cursor, run and anchor are words of its slot's state, which `kernels` lays out.
"""

# Triton reads annotations as it compiles, so these are not postponed.
import triton
import triton.language as tl

from starsd_vllm.drafting import prediction
from starsd_vllm.drafting.kernels import (
    ANCHOR,
    CURSOR,
    ID_BITS,
    NUM_FOLLOWED,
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
BACKWARD_COST = tl.constexpr(prediction.BACKWARD_COST)
MAX_STEP_TOKENS = tl.constexpr(prediction.MAX_STEP_TOKENS)
SCORE_SHIFT = tl.constexpr(prediction.SCORE_SHIFT)
CLOSENESS_SHIFT = tl.constexpr(prediction.CLOSENESS_SHIFT)
MAX_DISTANCE = tl.constexpr(prediction.MAX_DISTANCE)
# The confidences after runs that are not full, as the eight bytes of one word.
SHORT_RUN_CONFIDENCES = tl.constexpr(
    int.from_bytes(prediction.RUN_CONFIDENCES[:-1], "little", signed=True)
)
FULL_RUN_CONFIDENCE = tl.constexpr(prediction.RUN_CONFIDENCES[-1])
# The number of positions that a search ranks at once.
SEARCH_BLOCK = tl.constexpr(128)


@triton.jit
def follow(
    indexes: tl.tensor,  # as in `kernels.enter_kernel`
    state: tl.tensor,  # [STATE_WORDS]: the slot's
    length: tl.tensor,  # of the history
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Do the work of `Prediction.follow` and `Prediction.guess` for one request.

    Return the guess as [LANES] scored tokens, the run, and how many of the history's new tokens
    were predicted and mispredicted. Without a prediction, the guess is all -1 and the rest are 0.
    """
    text_len = tl.load(state + PREDICTION_LEN).to(tl.int32)
    guess = tl.full((LANES,), -1, tl.int32)
    run = text_len * 0
    num_agreed = text_len * 0
    num_new = text_len * 0
    if text_len > 0:
        text = tl.load(state + PREDICTION).to(tl.pointer_type(tl.int32))
        cursor = tl.load(state + CURSOR).to(tl.int32)
        anchor = tl.load(state + ANCHOR).to(tl.int32)
        start = tl.load(state + NUM_FOLLOWED).to(tl.int32)
        offsets = tl.arange(0, MAX_STEP_TOKENS)
        run = tl.load(state + RUN).to(tl.int32)
        num_new = tl.maximum(length - start, 0)
        is_compared = (offsets < num_new) & (cursor + offsets < text_len)
        expected = tl.load(text + cursor + offsets, is_compared, other=-1)
        agrees = tokens_at(indexes, state, start + offsets) == expected
        num_agreed = tl.min(tl.where(agrees, MAX_STEP_TOKENS, offsets))
        cursor = cursor + num_agreed
        run = run + num_agreed
        if (num_new > 0) & ((num_agreed < num_new) | (run < FULL_RUN)):
            is_full_and_near = (run >= FULL_RUN) & (cursor >= anchor) & (cursor - anchor < NEAR)
            anchor = tl.where(is_full_and_near | (run >= LONG_RUN), cursor, anchor)
            cursor, run = _search(indexes, state, length, text, text_len, anchor)
        tl.debug_barrier()  # Every thread must have read these four words before any writes them.
        tl.store(state + CURSOR, cursor)
        tl.store(state + ANCHOR, anchor)
        tl.store(state + NUM_FOLLOWED, start + num_new)
        tl.store(state + RUN, run)

        lanes = tl.arange(0, LANES)
        shifts = 8 * tl.minimum(run + lanes, FULL_RUN - 1).to(tl.int64)
        after_short = (tl.full((), SHORT_RUN_CONFIDENCES, tl.int64) >> shifts & 255).to(tl.int32)
        confidences = tl.where(run + lanes < FULL_RUN, after_short, FULL_RUN_CONFIDENCE)
        # Past the text's end the id is -1, which makes the whole scored token -1.
        ids = tl.load(text + cursor + lanes, cursor + lanes < text_len, other=-1)
        guess = confidences << ID_BITS | ids
    is_counted = (num_new <= MAX_STEP_TOKENS).to(tl.int32)
    return guess, run, num_agreed * is_counted, (num_new - num_agreed) * is_counted


@triton.jit
def _search(
    indexes: tl.tensor,
    state: tl.tensor,
    length: tl.tensor,
    text: tl.tensor,  # [text_len]: the prediction
    text_len: tl.tensor,
    anchor: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the position that `Prediction._search` would choose, and the run there."""
    best = tl.full((), -(1 << 62), tl.int64)
    first = text_len * 0
    while first <= text_len:
        positions = first + tl.arange(0, SEARCH_BLOCK)
        in_text = positions <= text_len
        is_matching = in_text
        runs = positions * 0
        for back in tl.static_range(1, FULL_RUN + 1):
            before = tl.load(text + positions - back, (positions >= back) & in_text, other=-1)
            is_matching &= before == tokens_at(indexes, state, length - back)
            runs += is_matching.to(tl.int32)
        distances = tl.maximum(positions - anchor, (anchor - positions) * BACKWARD_COST)
        # An integer's bit length is its biased exponent as a float32, minus 126.
        exponents = distances.to(tl.float32).to(tl.int32, bitcast=True) >> 23
        distance_bits = tl.maximum(exponents - 126, 0)
        # The rank's lowest 20 bits hold the position (16) and its run (4), so `max` finds both.
        ranks = (runs * TOKEN_WORTH - distance_bits).to(tl.int64) << SCORE_SHIFT
        closeness = MAX_DISTANCE - distances
        ranks |= closeness.to(tl.int64) << CLOSENESS_SHIFT | positions << 4 | runs
        best = tl.maximum(best, tl.max(tl.where(in_text, ranks, best)))
        first += SEARCH_BLOCK
    return (best >> 4 & 0xFFFF).to(tl.int32), (best & 15).to(tl.int32)
