"""The kernels of the drafter beside a head. `beside_head` says how they fit into a step.

They run on the first tensor-parallel rank only. One rule keeps vLLM's output exact, and every
change here must keep to it: what we do at a position, and our confidence there, may depend on the
tokens before it and on the head's logits, but never on what the head drew at that position.

To mix, each of our candidates gets the head's log-probability plus a weighted sum of the features
that `mixer.HEAD_WEIGHTS` lists. All other tokens keep the head's logits. The weights are trained
online: `mix_kernel` saves its candidates, their features and their probabilities as training
samples, and in the next step `learn_kernel` compares them with the tokens that the target chose.

`exchange_kernel` describes the arguments `claims`, `notes` and `guesses`. `drafting/kernels.py`
defines *scored token*, and describes `indexes`, `lookup`, `states`, READS_HISTORY, ANSWERS_LEN and
LANES. benchmarks/support/head_rule.py has the same rule for the host.
"""

# Triton reads annotations as it compiles, so these are not postponed.
import math

import triton
import triton.language as tl

from starsd_vllm.client.session import ORIGINS, Origin
from starsd_vllm.drafting import mixer
from starsd_vllm.drafting.kernels import (
    ENTERED,
    FROM_GUESS,
    FROM_HISTORY,
    HEAD_DRAFTED_AT,
    ID_BITS,
    ID_MASK,
    LONG_MATCH,
    MAX_MATCHES,
    STATE_WORDS,
    clamp_ids,
    draft,
    find_matches,
    score_candidates,
    tokens_at,
)
from starsd_vllm.mailbox.edits import DRAWN, EDIT_ID_SHIFT, KEEP, edit_logits
from starsd_vllm.mailbox.exchange_kernels import (
    ACCESS_MASK,
    COMPLETE,
    COUNT_MASK,
    FILLED,
    FIRST_DRAFT,
    FIRST_SECOND,
    FLAGS_MASK,
    FLAGS_SHIFT,
    IS_COMPLETE,
    IS_PREDICTED,
    NOTE_WORDS,
    NUM_WANTED,
    ORIGIN_SHIFT,
    SAMPLES,
    SERVICE,
    STAMP_SHIFT,
    count_while,
)

MIN_LOG_PROB = tl.constexpr(mixer.MIN_LOG_PROB)
MIN_PROB = tl.constexpr(math.exp(mixer.MIN_LOG_PROB))
MAX_LOG_ODDS = tl.constexpr(mixer.MAX_LOG_ODDS)
HEAD_LEARNING_RATE = tl.constexpr(mixer.HEAD_LEARNING_RATE)
INITIAL_SQUARES = tl.constexpr(mixer.INITIAL_SQUARES)
SQUARES_DECAY = tl.constexpr(mixer.SQUARES_DECAY)
NUM_TRAINING_ROWS = tl.constexpr(mixer.NUM_TRAINING_ROWS)
NUM_FEATURES = tl.constexpr(len(mixer.HEAD_WEIGHTS))
FROM_HEAD = tl.constexpr(ORIGINS.index(Origin.HEAD))
# The confidence bits of a scored token that is certain.
CERTAIN = tl.constexpr(255 << ID_BITS.value)
# The number of logits that one program of `sum_kernel` reduces.
SUM_BLOCK = tl.constexpr(4096)

# The rows of `weights`.
FIXED = tl.constexpr(0)  # the initial weights, which never change
FITTED = tl.constexpr(1)
SQUARES = tl.constexpr(2)  # Adagrad's sums of squared gradients

# The rows of a request's `sums`, which have a column for each block of its logits.
BLOCK_MAX = tl.constexpr(0)
BLOCK_ARGMAX = tl.constexpr(1)  # the token with that logit, as a float
BLOCK_SUM = tl.constexpr(2)  # the sum of exp(logit - the block's maximum)
SUMS_ROWS = tl.constexpr(3)

# The rows of a request's `mixed`, which have a column for each position.
DECISIONS = tl.constexpr(0)  # as in `Edits.words`
CHOICES = tl.constexpr(1)  # the head's likeliest token before we changed its logits
MIXED_ORIGINS = tl.constexpr(2)  # the origin of our leading candidate, or -1 if none leads
MIXED_ROWS = tl.constexpr(3)

# The words of a row of `training_rows`, which says whose samples the same row of `sample_*` has.
NUM_POSITIONS = tl.constexpr(0)  # how many positions have samples
SAMPLED_SLOT = tl.constexpr(1)
SAMPLED_AT = tl.constexpr(2)  # the slot's generation as a stamp, and the history's length then
TRAINING_WORDS = tl.constexpr(3)


# Mixing. These two kernels are part of the head's CUDA graphs.


@triton.jit(do_not_specialize_on_alignment=["slots"])
def sum_kernel(
    logits: tl.tensor,  # [requests, stride]: the head's, for one position
    stride: tl.constexpr,
    slots: tl.tensor,  # [requests]: -1 for a row of padding
    sums: tl.tensor,  # out: [requests, SUMS_ROWS, PARTS]
    VOCAB_SIZE: tl.constexpr,
    PARTS: tl.constexpr,  # the number of blocks in a row of logits
) -> None:
    """The first half of a log-softmax and an argmax, which `_reduce_sums` completes.

    One program reduces one block of one request's logits.
    """
    row = tl.program_id(0) // PARTS
    part = tl.program_id(0) % PARTS
    if tl.load(slots + row) >= 0:
        ids = part * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
        block = tl.load(logits + row.to(tl.int64) * stride + ids, ids < VOCAB_SIZE, other=-math.inf)
        # With this floor, a block that is all -inf gives no NaN below.
        block = tl.maximum(block.to(tl.float32), -1e30, tl.PropagateNan.ALL)
        best = tl.max(block)
        out = sums + row * SUMS_ROWS * PARTS + part
        tl.store(out + BLOCK_MAX * PARTS, best)
        best_id = tl.min(tl.where(block == best, ids, VOCAB_SIZE))
        tl.store(out + BLOCK_ARGMAX * PARTS, best_id.to(tl.float32))
        tl.store(out + BLOCK_SUM * PARTS, tl.sum(tl.exp(block - best)))


@triton.jit(
    do_not_specialize=["head_stride"],
    do_not_specialize_on_alignment=["slots", "head_drafts", "temperatures", "current_position"],
)
def mix_kernel(
    logits: tl.tensor,  # in and out: [requests, stride]: the head's, for one position
    stride: tl.constexpr,
    slots: tl.tensor,  # [requests]: -1 for a row of padding
    head_drafts: tl.tensor,  # [requests, head_stride]: the head's tokens before this position
    head_stride: tl.tensor,
    temperatures: tl.tensor,  # [slots]: the head's
    current_position: tl.tensor,  # [1]
    sums: tl.tensor,  # [requests, SUMS_ROWS, PARTS]
    weights: tl.tensor,  # [3, NUM_FEATURES]
    sample_ids: tl.tensor,  # out: [NUM_TRAINING_ROWS, LANES, MAX_MATCHES]: the candidates, or -1
    sample_features: tl.tensor,  # out: [NUM_TRAINING_ROWS, LANES, MAX_MATCHES, NUM_FEATURES]
    sample_probs: tl.tensor,  # out: [NUM_TRAINING_ROWS, LANES, MAX_MATCHES]
    logit_edits: tl.tensor,  # out: [requests, MAX_MATCHES]: `Edits.logits`
    mixed: tl.tensor,  # out: [requests, MIXED_ROWS, LANES]
    claims: tl.tensor,  # [slots]
    notes: tl.tensor,  # [requests, NOTE_WORDS]
    guesses: tl.tensor,  # [requests, LANES]
    indexes: tl.tensor,  # [words]
    lookup: tl.tensor,  # [entries]
    states: tl.tensor,  # [slots, STATE_WORDS]
    LANES: tl.constexpr,
    READS_HISTORY: tl.constexpr,
    ANSWERS_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,  # This and the next two are as in `HeadTraits`.
    SHOWS_SEEDS: tl.constexpr,
    WATERMARKS: tl.constexpr,
    PARTS: tl.constexpr,
    PADDED_PARTS: tl.constexpr,  # PARTS, rounded up to a power of two
) -> None:
    """Rewrite the logits of our candidates for one position. One program does one request."""
    row = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    candidates = tl.arange(0, MAX_MATCHES)
    slot = tl.load(slots + row).to(tl.int64)
    position = tl.load(current_position).to(tl.int32)
    row_logits = logits + row.to(tl.int64) * stride
    edits = tl.full((MAX_MATCHES,), -1, tl.int64)
    if slot >= 0:
        flags = tl.load(claims + slot) >> FLAGS_SHIFT & FLAGS_MASK
        note = notes + row * NOTE_WORDS
        if position < _num_allowed(note, flags, temperatures + slot, SHOWS_SEEDS, WATERMARKS):
            # Find our candidates, and what the head thinks of them.
            before = tl.load(head_drafts + row * head_stride + lanes, lanes < position, other=-1)
            guess = _guess_after(before, position, tl.load(guesses + row * LANES + lanes), lanes)
            ids, log_odds, history_levels, answers_levels, is_guess = _candidates(
                indexes, lookup, states + slot * STATE_WORDS, tl.load(note + FIRST_SECOND), guess,
                position, lanes, READS_HISTORY, ANSWERS_LEN, VOCAB_SIZE,
            )  # fmt: skip
            log_total, choice = _reduce_sums(sums + row * SUMS_ROWS * PARTS, PARTS, PADDED_PARTS)
            # Logits that give no distribution, such as NaNs, stay as they are and train nothing.
            ids = tl.where(tl.abs(log_total) < 1e29, ids, -1)
            head_log_probs = tl.load(row_logits + ids, ids >= 0, other=0).to(tl.float32) - log_total
            head_log_probs = tl.where(ids >= 0, head_log_probs, -math.inf)
            features = _features(log_odds, head_log_probs, history_levels, answers_levels, is_guess)
            rest = 1 - tl.sum(tl.exp(head_log_probs))  # the head's probability for all other tokens
            head_log_probs = tl.maximum(head_log_probs, MIN_LOG_PROB)

            # A request with no access may be seeded. Other requests must not shape its drafts, so
            # it does not use the weights that they have trained.
            weights_at = tl.where(flags & ACCESS_MASK == 0, FIXED, FITTED) * NUM_FEATURES
            row_weights = tl.load(weights + weights_at + tl.arange(0, NUM_FEATURES))
            boosts = tl.sum(features * row_weights[None, :], 1)
            log_probs = tl.minimum(head_log_probs + boosts, 30.0)  # not yet normalized
            odds = tl.where(ids >= 0, tl.exp(log_probs), 0.0)
            probs = odds / (tl.sum(odds) + tl.maximum(rest, MIN_PROB))
            logit_bits = (log_probs + log_total).to(tl.uint32, bitcast=True).to(tl.int64)
            edits = tl.where(ids >= 0, ids.to(tl.int64) << EDIT_ID_SHIFT | logit_bits, -1)

            # If a candidate has most of the probability, that becomes the position's confidence,
            # whichever token the head then draws. Otherwise the head's own confidence stands.
            leads = probs > 0.5
            out = mixed + row * MIXED_ROWS * LANES + position
            decisions = DRAWN | (255 * probs + 0.5).to(tl.int32) << ID_BITS | ids
            # The comparison gives FROM_ANSWERS or FROM_HISTORY.
            origins = tl.where(is_guess, FROM_GUESS, (answers_levels > history_levels).to(tl.int32))
            tl.store(out + DECISIONS * LANES, tl.max(tl.where(leads, decisions, KEEP)))
            tl.store(out + CHOICES * LANES, choice)
            tl.store(out + MIXED_ORIGINS * LANES, tl.max(tl.where(leads, origins, -1)))
            if row < NUM_TRAINING_ROWS:
                at = (row * LANES + position) * MAX_MATCHES + candidates
                tl.store(sample_ids + at, ids)
                tl.store(sample_probs + at, probs)
                first_features = sample_features + at[:, None] * NUM_FEATURES
                tl.store(first_features + tl.arange(0, NUM_FEATURES), features)
    tl.store(logit_edits + row * MAX_MATCHES + candidates, edits)
    tl.debug_barrier()  # Every thread must have read the head's logits before any changes them.
    edit_logits(row_logits, edits)


@triton.jit
def _candidates(
    indexes: tl.tensor,
    lookup: tl.tensor,
    state: tl.tensor,
    first_second: tl.tensor,
    guess: tl.tensor,  # [LANES] scored tokens, from `_guess_after`
    position: tl.tensor,
    lanes: tl.tensor,  # [LANES]
    READS_HISTORY: tl.constexpr,
    ANSWERS_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Our candidates for a position: the tokens that matches vote for, and the guess's token.

    Return five [MAX_MATCHES] vectors: the candidate or -1, its log-odds, its highest level in the
    history and in the answers, and whether it is the guess's token.
    """
    length = tl.load(state + ENTERED).to(tl.int32)
    # The context is the draft so far, and before that the history.
    in_draft = position - 1 - tl.arange(0, LONG_MATCH)
    drafted = clamp_ids(tl.gather(guess, tl.maximum(in_draft, 0), 0) & ID_MASK)
    context = tl.where(in_draft >= 0, drafted, tokens_at(indexes, state, length + in_draft))
    matches, is_match = find_matches(
        indexes, lookup, state, first_second, length, context,
        READS_HISTORY, ANSWERS_LEN, VOCAB_SIZE,
    )  # fmt: skip
    ids, _, odds, total, history_levels, answers_levels = score_candidates(
        lookup, matches, is_match
    )
    log_odds = tl.log((odds + 1.0) / (total - odds + 1.0))

    # If the guess's token is a candidate, it keeps that lane. Otherwise it takes the last free one.
    guessed = tl.sum(tl.where(lanes == position, guess, 0))  # guess[position]
    candidates = tl.arange(0, MAX_MATCHES)
    is_same = ids == guessed & ID_MASK
    lane = tl.max(tl.where(is_same, candidates + MAX_MATCHES, tl.where(ids < 0, candidates, 0)))
    in_lane = candidates == lane % MAX_MATCHES
    is_guess = in_lane & (guessed >= 0) & (guessed & ID_MASK < VOCAB_SIZE)
    confidence = tl.maximum(guessed, 0) >> ID_BITS
    guess_log_odds = tl.maximum(tl.log((confidence + 0.5) / (255.5 - confidence)), log_odds)
    history_levels = tl.where(ids >= 0, history_levels, 0)
    answers_levels = tl.where(ids >= 0, answers_levels, 0)
    ids = tl.where(is_guess, guessed & ID_MASK, ids)
    log_odds = tl.where(is_guess, guess_log_odds, log_odds)
    log_odds = tl.clamp(log_odds, -MAX_LOG_ODDS, MAX_LOG_ODDS)
    return ids, log_odds, history_levels, answers_levels, is_guess


@triton.jit
def _reduce_sums(
    sums: tl.tensor,  # [SUMS_ROWS, PARTS]: one request's
    PARTS: tl.constexpr,
    PADDED_PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The log-sum-exp of all the head's logits, and its likeliest token."""
    parts = tl.arange(0, PADDED_PARTS)
    maxima = tl.load(sums + BLOCK_MAX * PARTS + parts, parts < PARTS, other=-math.inf)
    best = tl.max(maxima)
    ids = tl.load(sums + BLOCK_ARGMAX * PARTS + parts, parts < PARTS, other=0)
    block_sums = tl.load(sums + BLOCK_SUM * PARTS + parts, parts < PARTS, other=0)
    total = tl.sum(block_sums * tl.exp(maxima - best))
    return best + tl.log(total), tl.min(tl.where(maxima == best, ids.to(tl.int32), ID_MASK))


@triton.jit
def _features(
    log_odds: tl.tensor,  # All five are [MAX_MATCHES].
    head_log_probs: tl.tensor,
    history_levels: tl.tensor,
    answers_levels: tl.tensor,
    is_guess: tl.tensor,
) -> tl.tensor:
    """The candidates' features, [MAX_MATCHES, NUM_FEATURES], in the order of `mixer.HEAD_WEIGHTS`.

    They are scaled to about the same size, so that one learning rate suits all.
    """
    columns = tl.arange(0, NUM_FEATURES)[None, :]
    log_odds = log_odds[:, None]
    head_log_probs = head_log_probs[:, None]
    features = tl.where(columns == 1, log_odds / 2, 1.0)  # Column 0 keeps the constant 1.
    features = tl.where(columns == 2, tl.maximum(log_odds - 1, 0) / 2, features)
    features = tl.where(columns == 3, -1 - tl.maximum(head_log_probs, MIN_LOG_PROB) / 2, features)
    features = tl.where(columns == 4, tl.where(head_log_probs == -math.inf, 1.0, 0.0), features)
    features = tl.where(columns == 5, history_levels[:, None] / 4, features)
    features = tl.where(columns == 6, answers_levels[:, None] / 4, features)
    return tl.where(columns == 7, tl.where(is_guess[:, None], 1.0, 0.0), features)


# Finishing the draft.


@triton.jit(
    do_not_specialize=["stamp", "head_stride"],
    do_not_specialize_on_alignment=["slots", "head_drafts", "temperatures", "records"],
)
def finish_kernel(
    slots: tl.tensor,  # [requests]
    head_drafts: tl.tensor,  # [requests, head_stride]: the head's finished drafts
    head_stride: tl.tensor,
    temperatures: tl.tensor,  # [slots]: the head's
    stamp: tl.tensor,  # the step's
    records: tl.tensor,  # out: [requests, FIRST_DRAFT + 2 * K]: this step's, in the mailbox
    training_rows: tl.tensor,  # out: [NUM_TRAINING_ROWS, TRAINING_WORDS]
    decisions: tl.tensor,  # out: [requests, K]: `Edits.words`
    head_choices: tl.tensor,  # out: [slots, LANES]: for the next step's `exchange_kernel`
    mixed: tl.tensor,  # [requests, MIXED_ROWS, LANES]
    claims: tl.tensor,  # [slots]
    notes: tl.tensor,  # [requests, NOTE_WORDS]
    guesses: tl.tensor,  # [requests, LANES]
    indexes: tl.tensor,  # [words]
    lookup: tl.tensor,  # [entries]
    states: tl.tensor,  # in and out: [slots, STATE_WORDS]
    LANES: tl.constexpr,
    READS_HISTORY: tl.constexpr,
    ANSWERS_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,  # This and the next two are as in `HeadTraits`.
    SHOWS_SEEDS: tl.constexpr,
    WATERMARKS: tl.constexpr,
    K: tl.constexpr,  # the largest k
    HEAD_TOKENS: tl.constexpr,  # `HeadTraits.num_tokens`
    MIXES: tl.constexpr,  # `HeadTraits.mixes`
    MIN_SWAP: tl.constexpr,  # the confidence from which our token replaces the head's
    HEAD_SAMPLES: tl.constexpr,  # `HeadTraits.samples`
) -> None:
    """Swap in our tokens if the head did not mix, continue its draft, and post the result.

    One program does one request.
    """
    row = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    slot = tl.load(slots + row).to(tl.int64)
    note = notes + row * NOTE_WORDS
    claim = tl.load(claims + slot)
    state = states + slot * STATE_WORDS
    flags = claim >> FLAGS_SHIFT & FLAGS_MASK
    length = tl.load(state + ENTERED).to(tl.int32)
    num_allowed = _num_allowed(note, flags, temperatures + slot, SHOWS_SEEDS, WATERMARKS)
    guess = tl.load(guesses + row * LANES + lanes)
    first_second = tl.load(note + FIRST_SECOND)
    from_head = (lanes < HEAD_TOKENS) & (lanes < tl.load(note + NUM_WANTED))
    tokens = tl.load(head_drafts + row * head_stride + lanes, from_head, other=-1).to(tl.int32)
    decided = tl.full((LANES,), KEEP, tl.int32)
    choices = tokens  # what the head would have drafted without us
    end = num_allowed * 0 + HEAD_TOKENS  # where the head's part of the draft ends
    origin = num_allowed * 0 + FROM_HEAD

    if MIXES:
        # `mix_kernel` has already decided the head's positions.
        row_mixed = mixed + row * MIXED_ROWS * LANES
        num_mixed = tl.minimum(num_allowed, HEAD_TOKENS)
        decided = tl.load(row_mixed + DECISIONS * LANES + lanes, lanes < num_mixed, other=KEEP)
        choices = tl.load(row_mixed + CHOICES * LANES + lanes, lanes < num_mixed, other=tokens)
        origin = tl.load(row_mixed + MIXED_ORIGINS * LANES, num_allowed > 0, other=-1)
        origin = tl.where(origin < 0, FROM_HEAD, origin)
        if row < NUM_TRAINING_ROWS:
            # A request with no access shares nothing with others, so it trains nothing.
            training = training_rows + row * TRAINING_WORDS
            tl.store(training + NUM_POSITIONS, tl.where(flags & ACCESS_MASK == 0, 0, num_mixed))
            tl.store(training + SAMPLED_SLOT, slot)
            tl.store(training + SAMPLED_AT, claim >> STAMP_SHIFT << STAMP_SHIFT | length)
    else:
        position = num_allowed * 0
        while position < tl.minimum(end, num_allowed):
            # Draft one token of our own after the tokens before this position.
            drafted, own_origin = draft(
                indexes, lookup, state, first_second, length,
                _guess_after(tokens, position, guess, lanes), position + 1,
                READS_HISTORY, ANSWERS_LEN, VOCAB_SIZE, LANES,
            )  # fmt: skip
            swaps = (lanes == position) & (drafted >> ID_BITS >= MIN_SWAP)
            swaps_first = (position == 0) & (tl.max(swaps.to(tl.int32)) > 0)
            origin = tl.where(swaps_first, own_origin, origin)
            # If our token differs, the head's later tokens continue a text that is no longer the
            # draft.
            end = tl.min(tl.where(swaps & (drafted & ID_MASK != tokens), position + 1, end))
            decided = tl.where(swaps, drafted, decided)
            tokens = tl.where(swaps, drafted & ID_MASK, tokens)
            position += 1

    # Continue from the end of the head's part.
    drafted, _ = draft(
        indexes, lookup, state, first_second, length, _guess_after(tokens, end, guess, lanes),
        tl.where(end < num_allowed, num_allowed, 0), READS_HISTORY, ANSWERS_LEN, VOCAB_SIZE, LANES,
    )  # fmt: skip
    # vLLM verifies an empty position too, so that needs a valid id. It gets 0.
    decided = tl.where(lanes < end, decided, tl.maximum(drafted, 0))
    tl.store(decisions + row * K + lanes, decided, lanes < K)

    # Post the final draft. If the head drew it at random, it is posted without its tokens: the head
    # may draw with the same noise again, so the service's later guesses must not depend on a draw.
    is_drawn = _is_random(flags, temperatures + slot) & HEAD_SAMPLES
    tokens = tl.where(lanes < end, tokens, tl.where(drafted >= 0, drafted & ID_MASK, -1))
    from_prediction = (origin == FROM_GUESS) & (tl.load(note + IS_PREDICTED) != 0)
    origin = tl.where(from_prediction, FROM_HISTORY, origin)
    posts_tokens = (flags & SERVICE != 0) & ~is_drawn
    words = tl.where(posts_tokens & (tokens >= 0), FILLED | tokens, 0) | origin << ORIGIN_SHIFT
    words |= tl.where(tl.load(note + IS_COMPLETE) != 0, COMPLETE, 0)
    words = stamp.to(tl.int64) << STAMP_SHIFT | words
    tl.store(head_choices + slot * LANES + lanes, choices)
    tl.store(state + HEAD_DRAFTED_AT, tl.where(posts_tokens & (tl.max(choices) >= 0), length, 0))
    final_draft = records + row * (FIRST_DRAFT + 2 * K) + FIRST_DRAFT + K
    tl.store(final_draft + lanes, words, lanes < K, cache_modifier=".wt")


# Training.


@triton.jit
def learn_kernel(
    training_rows: tl.tensor,  # in and out: [NUM_TRAINING_ROWS, TRAINING_WORDS]
    weights: tl.tensor,  # in and out: [3, NUM_FEATURES]
    sample_ids: tl.tensor,  # [NUM_TRAINING_ROWS, LANES, MAX_MATCHES]
    sample_features: tl.tensor,  # [NUM_TRAINING_ROWS, LANES, MAX_MATCHES, NUM_FEATURES]
    sample_probs: tl.tensor,  # [NUM_TRAINING_ROWS, LANES, MAX_MATCHES]
    claims: tl.tensor,  # [slots]
    indexes: tl.tensor,  # [words]
    states: tl.tensor,  # [slots, STATE_WORDS]
    LANES: tl.constexpr,
) -> None:
    """Take one step of Adagrad, toward the tokens that the target chose at the mixed positions.

    The objective is the log-likelihood of those tokens. One program does all of the work.
    """
    rows = tl.arange(0, NUM_TRAINING_ROWS)
    columns = tl.arange(0, NUM_FEATURES)
    training = training_rows + rows * TRAINING_WORDS
    slots = tl.load(training + SAMPLED_SLOT)
    sampled_at = tl.load(training + SAMPLED_AT)
    row_states = states + slots * STATE_WORDS
    starts = sampled_at & COUNT_MASK
    # A sample counts only if the target has chosen a token at its position, which it has up to the
    # first rejection, and if its slot still has the same request.
    counts = tl.minimum(tl.load(training + NUM_POSITIONS), tl.load(row_states + ENTERED) - starts)
    is_same_request = (tl.load(claims + slots) ^ sampled_at) >> STAMP_SHIFT == 0
    counts = tl.where(is_same_request, counts, 0).to(tl.int32)

    gradient = tl.zeros((NUM_FEATURES,), tl.float32)
    position = tl.max(counts) - 1
    while position >= 0:
        at = (rows * LANES + position)[:, None] * MAX_MATCHES + tl.arange(0, MAX_MATCHES)
        chosen = tokens_at(indexes, row_states, starts + position)
        is_chosen = tl.where(tl.load(sample_ids + at) == chosen[:, None], 1, 0)
        errors = is_chosen - tl.load(sample_probs + at)
        errors = tl.where((position < counts)[:, None], errors, 0.0)
        features = tl.load(sample_features + at[:, :, None] * NUM_FEATURES + columns)
        gradient += tl.sum(tl.sum(errors[:, :, None] * features, 1), 0)
        position -= 1

    fitted = weights + FITTED * NUM_FEATURES + columns
    squares = weights + SQUARES * NUM_FEATURES + columns
    new_squares = SQUARES_DECAY * tl.load(squares) + gradient * gradient
    new_weights = tl.load(fitted) + HEAD_LEARNING_RATE * gradient / tl.sqrt(
        new_squares + INITIAL_SQUARES
    )
    tl.debug_barrier()  # Every thread must have read these words before any writes them.
    if tl.max(tl.abs(gradient)) > 0:
        tl.store(squares, new_squares)
        tl.store(fitted, new_weights)
    tl.store(training + NUM_POSITIONS, 0)  # Each sample is used once.


# What both `mix_kernel` and `finish_kernel` need.


@triton.jit
def _is_random(flags: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Whether a request samples. `temperature` points to the head's temperature for it.

    Neither source is enough alone. The head's temperature may be 0 for a request that samples, and
    on vLLM 0.34 we do not see the request's own.
    """
    return (flags & SAMPLES != 0) | (tl.load(temperature) > 0)


@triton.jit
def _num_allowed(
    note: tl.tensor,
    flags: tl.tensor,
    temperature: tl.tensor,
    SHOWS_SEEDS: tl.constexpr,
    WATERMARKS: tl.constexpr,
) -> tl.tensor:
    """How many positions of a request's draft we may decide. At 0, the head's draft stands.

    We do not touch a sampled request's draft if the request may be watermarked, or if we cannot
    tell whether it is seeded. A watermarked request is admitted with no access.
    """
    is_unmarked = (flags & ACCESS_MASK != 0) | (not WATERMARKS)
    may_sample = is_unmarked & SHOWS_SEEDS
    return tl.where(may_sample | ~_is_random(flags, temperature), tl.load(note + NUM_WANTED), 0)


@triton.jit
def _guess_after(
    tokens: tl.tensor,  # [LANES]: the draft so far
    count: tl.tensor,
    guess: tl.tensor,  # [LANES] scored tokens: the request's guess in this step
    lanes: tl.tensor,  # [LANES]
) -> tl.tensor:
    """A guess that forces a draft to begin with the first `count` of these tokens.

    Those tokens are certain. The rest of `guess` follows them if it begins with the same tokens.
    """
    ids = tokens.to(tl.int32) & ID_MASK
    begins_alike = count_while(guess & ID_MASK == ids, lanes, lanes.shape[0]) >= count
    return tl.where(lanes < count, CERTAIN | ids, tl.where(begins_alike, guess, -1))
