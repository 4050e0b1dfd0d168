"""Chooses between our draft and a head's, and learns from what the target then says.

A contest is a step in which the two differ. Whichever was verified, the committed tokens show
which of them would have gone further. A logistic regression predicts that from our chance and the
head's at the place where they part. Where the choice must not see the head's tokens, a second set
of weights predicts it from the chances at the first place.
"""

# Triton reads annotations as it compiles, so these are not postponed.
import math

import triton
import triton.language as tl

from starsd_vllm.client import comparison
from starsd_vllm.client.session import SOURCES, Source
from starsd_vllm.drafting.kernels import ID_BITS, ID_MASK, READER_WORDS
from starsd_vllm.mailbox import layout
from starsd_vllm.mailbox.exchange_kernels import (
    ACCESS_SHIFT,
    COMPLETE,
    COUNT_MASK,
    FILLED,
    MAX_LIMIT_US,
    SAMPLES,
    SERVICE,
    SOURCE_SHIFT,
    STAMP_SHIFT,
    TERMS,
    count_while,
    now_ns,
    pick,
    read_guesses,
    spin,
)
from starsd_vllm.mailbox.sketch import NUM_CLASSES
from starsd_vllm.mailbox.swaps import KEEP

# `_describe` lists the features. The last weight has none: it counts the contests so far. With the
# head's tokens unseen, less is known, so that set starts more in the head's favour.
FIRST_WEIGHTS = tuple((bias, 0.8, -0.1, 0.8, 0.0, 0.0, 1.0, 0.0) for bias in (-0.3, -0.7))
NUM_FEATURES = tl.constexpr(len(FIRST_WEIGHTS[0]))
MAX_LOG_ODDS = tl.constexpr(6.0)  # about what a confidence of 8 bits can say
# For a head that shows no logits: its likeliest token's log-odds, and how far ours lies below it.
USUAL_ODDS, USUAL_GAP = tl.constexpr(2.0), tl.constexpr(4.0)
# A head's chances count in full once this part of its last 20 or so drafts began well. So one that
# does not suit its target never overrules us, and any other is trusted after a few steps.
TRUSTED_ACCEPTANCE, ACCEPTANCE_RATE = tl.constexpr(0.3), tl.constexpr(0.05)
# Gradient descent starts with long steps, to fit this head within a few answers. Later it follows
# the last few hundred contests. In replays, 0.01 to 0.05 did equally well.
MIN_RATE, FIRST_CONTESTS = tl.constexpr(0.02), tl.constexpr(10)
FULL_RATE_REQUESTS = tl.constexpr(16)
# A head is assumed to go on with this chance at each place. What the two drafts would add after
# the contested place counts with half its weight, since the chances have told part of that.
HEAD_CHANCE, STAKE_WEIGHT = tl.constexpr(0.7), tl.constexpr(0.5)
LOG_HEAD_CHANCE = tl.constexpr(math.log(HEAD_CHANCE.value))
# Where only verifying the head's draft shows how it does, that draft gets one close call in four.
CLOSE_CALL, TRIAL_STEPS = tl.constexpr(1.0), tl.constexpr(4)
# A slot's last choice is its generation (23 bits), these flags, and the history's length then (31).
UNSEEN, SWAPPED, JUDGED = (tl.constexpr(1 << bit) for bit in (32, 33, 34))
IS_HEADS = tl.constexpr(SOURCES.index(Source.HEAD) << layout.SOURCE_SHIFT)
HEAD_CODE_SHIFT = tl.constexpr(layout.HEAD_CODE_SHIFT)
NUM_HEAD_CODES = tl.constexpr(comparison.NUM_HEAD_CODES)


@triton.jit(
    do_not_specialize=[
        *("stride", "stamp", "k", "has_model", "first_second"),
        *("may_wait", "head_stride", "head_has_run"),
    ],
    do_not_specialize_on_alignment=[
        *("histories", "lengths", "slots", "num_sampled", "records"),
        *("temperatures", "head_drafts"),
    ],
)
def choose_kernel(
    histories: tl.tensor,  # these ten are as in `exchange_kernel`
    stride: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    num_sampled: tl.tensor,
    stamp: tl.tensor,
    k: tl.tensor,
    has_model: tl.tensor,
    first_second: tl.tensor,
    records: tl.tensor,
    may_wait: tl.tensor,
    temperatures: tl.tensor,  # [slots]
    head_drafts: tl.tensor,  # [requests, head_stride]
    head_stride: tl.tensor,
    head_has_run: tl.tensor,
    log_probs: tl.tensor,  # these two are the head's `Sketches`
    likely_ids: tl.tensor,
    weights: tl.tensor,  # [2, NUM_FEATURES]
    acceptance: tl.tensor,  # [1]: of the head's first token, of late
    choices: tl.tensor,  # [slots]
    rivals: tl.tensor,  # [slots, 2, K]: our draft and the head's, in each slot's contest
    features: tl.tensor,  # [slots, NUM_FEATURES]
    swaps: tl.tensor,  # out: [requests, K]
    control: tl.tensor,  # these thirteen are as in `exchange_kernel`
    guesses: tl.tensor,
    claims: tl.tensor,
    missing: tl.tensor,
    picks: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    readers: tl.tensor,
    K: tl.constexpr,
    LANES: tl.constexpr,
    GUESS_LEN: tl.constexpr,
    READS_HISTORY: tl.constexpr,
    NUM_ANSWERS: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,  # these three are as in `Head`
    HEAD_SAMPLES: tl.constexpr,
    SHOWS_SEEDS: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0), tl.arange(0, LANES)
    slot = tl.load(slots + row).to(tl.int64)
    history = histories + slot * stride
    length = tl.minimum(tl.load(lengths + slot), stride).to(tl.int32)
    claim = tl.load(claims + slot)
    generation, access = claim >> STAMP_SHIFT, claim >> ACCESS_SHIFT & 255
    own_rivals = rivals + slot * (2 * K) + lanes
    own_features = features + slot * NUM_FEATURES + tl.arange(0, NUM_FEATURES)
    last = tl.load(choices + slot)
    if last >> STAMP_SHIFT == generation:
        if last & SWAPPED == 0:
            passed = tl.where(length - (last & COUNT_MASK) > 1, 1.0, 0.0)
            tl.atomic_add(acceptance, _shared(passed - tl.load(acceptance)) * ACCEPTANCE_RATE)
        if last & JUDGED != 0:
            _learn(last, own_rivals, own_features, weights, history, length, K, LANES)

    drafted = tl.load(picks + 2 * row * LANES + lanes)
    fields, asks = tl.load(picks + (2 * row + 1) * LANES + lanes), tl.load(missing + row) != 0
    if asks:  # a guess may have come while the head ran
        terms = tl.load(control + TERMS, may_wait != 0, other=0, volatile=True)
        if terms >> STAMP_SHIFT == stamp:
            spin(control, stamp, now_ns() + 1000 * (terms & MAX_LIMIT_US))
        offered, rules = read_guesses(control, guesses, slot, asks, GUESS_LEN)
        drafted, fields = pick(
            words, table, readers + slot * READER_WORDS, first_second, length, k, claim, asks,
            offered, rules, LANES, GUESS_LEN, READS_HISTORY, NUM_ANSWERS, VOCAB_SIZE,
        )  # fmt: skip
    count = count_while((drafted >= 0) & (drafted & ID_MASK < VOCAB_SIZE), lanes, LANES)
    ours, sampled = tl.where(lanes < count, drafted & ID_MASK, -1), tl.load(num_sampled + row) > 0
    has_place = sampled & (lanes < k) & (head_has_run != 0)
    theirs = tl.load(head_drafts + row * head_stride + lanes, has_place, other=-1).to(tl.int32)

    # `temperatures` are the head's, which may be 0 for a request that samples. On vLLM 0.34 they
    # are the only ones that we see.
    is_random = (access & SAMPLES != 0) | (tl.load(temperatures + slot) > 0)
    # A choice that saw the head's samples would bend the distribution that the sampler relies on.
    unseen = is_random | (head_has_run == 0)
    at = tl.where(unseen, 0, count_while(ours == theirs, lanes, LANES))
    contested = at < count_while(ours >= 0, lanes, LANES)
    # Which sample a seed or a watermark gives depends on the drafts. Those requests have no access.
    contested &= ~is_random | ((access & SAMPLES - 1 != 0) & SHOWS_SEEDS)
    # A sampled draft passes more often than it equals the text. Only verifying it tells how often.
    is_drawn = is_random & HEAD_SAMPLES
    needs_trial = is_drawn | (head_has_run == 0)
    swapped = contested & ~contested
    if contested:
        chances = tl.where(ours >= 0, drafted >> ID_BITS, 0)
        sketch, token = (slot * K + at) * NUM_CLASSES, tl.sum(tl.where(lanes == at, ours, 0))
        head_odds, gap = _read_sketch(log_probs + sketch, likely_ids + sketch, token)
        trust = tl.minimum(tl.load(acceptance) / TRUSTED_ACCEPTANCE, 1.0)
        found, stake = _describe(chances, head_odds, gap, trust, at, k, lanes)
        own_weights = weights + tl.where(unseen, NUM_FEATURES, 0) + tl.arange(0, NUM_FEATURES)
        margin = tl.where(needs_trial & (stamp % TRIAL_STEPS == 0), CLOSE_CALL, 0.0)
        swapped = tl.sum(tl.load(own_weights) * found) + stake > margin
        tl.store(own_features, found)
        tl.store(own_rivals, ours, lanes < K)
        tl.store(own_rivals + K, theirs, lanes < K)
    flags = tl.where(unseen, UNSEEN, 0) | tl.where(swapped, SWAPPED, 0)
    flags |= tl.where(contested & ~(swapped & needs_trial), JUDGED, 0)
    choice = generation << STAMP_SHIFT | flags | length
    tl.store(choices + slot, tl.where(sampled & (k > 0), choice, 0))

    # vLLM verifies an empty place too, so it needs a valid id.
    swap = tl.where(ours >= 0, drafted, 0)
    tl.store(swaps + row * K + lanes, tl.where(swapped, swap, KEEP), lanes < K)
    # The head will draw with the same noise again, so later guesses must not depend on its draws.
    told = tl.where(swapped, ours, tl.where(is_drawn, -1, theirs))
    told = tl.where((told >= 0) & (access & SERVICE != 0), FILLED | told, 0)
    told |= fields & COMPLETE | tl.where(swapped, fields >> SOURCE_SHIFT << SOURCE_SHIFT, IS_HEADS)
    # For the live gain. The text does not show how far a sampled draft would have gone.
    codes = tl.where((theirs >= 0) & (access & SERVICE != 0), theirs % NUM_HEAD_CODES + 1, 0)
    told = tl.where(is_drawn, 0, codes).to(tl.int64) << HEAD_CODE_SHIFT | told
    second_pick = records + row * (2 + 2 * K) + 2 + K + lanes
    tl.store(second_pick, stamp.to(tl.int64) << STAMP_SHIFT | told, lanes < K, cache_modifier=".wt")


@triton.jit
def _read_sketch(
    log_probs: tl.tensor, ids: tl.tensor, token: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The log-odds of the head's likeliest token, and how far our token's logit lies below it."""
    classes = tl.arange(0, NUM_CLASSES)
    found = tl.load(log_probs + classes)
    if tl.sum((found != found).to(tl.int32)) == 0:
        best = tl.max(found)
        odds = best - tl.log(tl.maximum(1 - tl.exp(best), 1e-9))
        gap = best - tl.max(tl.where(tl.load(ids + classes) == token, found, float("-inf")))
    else:
        odds, gap = tl.full((), USUAL_ODDS, tl.float32), tl.full((), USUAL_GAP, tl.float32)
    return tl.minimum(tl.maximum(odds, -MAX_LOG_ODDS), MAX_LOG_ODDS), tl.minimum(gap, MAX_LOG_ODDS)


@triton.jit
def _describe(
    chances: tl.tensor,
    head_odds: tl.tensor,
    gap: tl.tensor,
    trust: tl.tensor,
    at: tl.tensor,
    k: tl.tensor,
    lanes: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The features of a contest at this place, and how much more our draft would win by.

    They are scaled to about the same size, so that one rate of learning suits all.
    """
    odds, index = tl.log((chances + 0.5) / (256 - chances)), tl.arange(0, NUM_FEATURES)
    next_odds = tl.sum(tl.where((lanes == at + 1) & (chances > 0), odds, 0.0))
    found = tl.where(index == 0, 1.0, 0.0)
    found = tl.where(index == 1, tl.sum(tl.where(lanes == at, odds, 0.0)), found)
    found = tl.where(index == 2, trust * head_odds, found)
    found = tl.where(index == 3, trust * (1 - gap / 2), found)
    found = tl.where(index == 4, next_odds / 2, found)
    found = tl.where((index == 5) & (at > 0), 1.0, found)
    found = tl.where(index == 6, 1 - trust, found)

    reached = tl.cumprod(tl.where(lanes > at, chances / 255, 1.0), 0)
    our_tokens = tl.sum(tl.where(lanes >= at, reached, 0.0))
    their_tokens = (1 - tl.exp((k - at) * LOG_HEAD_CHANCE)) / (1 - HEAD_CHANCE)
    return found, tl.log(our_tokens / their_tokens) * STAKE_WEIGHT


@triton.jit
def _learn(
    choice: tl.tensor,
    rivals: tl.tensor,
    features: tl.tensor,
    weights: tl.tensor,
    history: tl.tensor,
    length: tl.tensor,
    K: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    start, lanes = (choice & COUNT_MASK).to(tl.int32), tl.arange(0, LANES)
    said = tl.load(history + start + lanes, start + lanes < length, other=-2)
    ours = count_while(tl.load(rivals, lanes < K, other=-1) == said, lanes, LANES)
    theirs = count_while(tl.load(rivals + K, lanes < K, other=-1) == said, lanes, LANES)
    if choice & SWAPPED == 0:  # a head that ran after the choice has left no draft here
        theirs = tl.maximum(theirs, length - start - 1)
    if ours != theirs:
        index, found = tl.arange(0, NUM_FEATURES), tl.load(features)
        own_weights = weights + tl.where(choice & UNSEEN != 0, NUM_FEATURES, 0) + index
        current, is_count = tl.load(own_weights), index == NUM_FEATURES - 1
        error = tl.where(ours > theirs, 1.0, 0.0) - tl.sigmoid(tl.sum(current * found))
        rate = 1 / (tl.sum(tl.where(is_count, current, 0.0)) + FIRST_CONTESTS) + MIN_RATE
        tl.atomic_add(own_weights, tl.where(is_count, 1.0, _shared(rate * error) * found))


@triton.jit
def _shared(step: tl.tensor) -> tl.tensor:
    """A large batch takes shorter steps, since its requests all take theirs at once."""
    return step / tl.maximum(1.0, tl.num_programs(0) / FULL_RATE_REQUESTS)
