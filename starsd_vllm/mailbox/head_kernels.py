"""The drafter beside an engine's own head. These run on the first tensor-parallel rank.

vLLM's sampler is exact if each token was drawn from the distribution that it is told of, and if no
place is trimmed because of its own token. So what we do at a place, and our confidence there,
depend only on the tokens before it and on the head's logits: never on what the head drew from them.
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
    NUM_VOTERS,
    READER_WORDS,
    clamp,
    draft,
    find_votes,
    tokens_at,
    weigh,
)
from starsd_vllm.mailbox.edits import DRAWN, KEEP, edit_logits
from starsd_vllm.mailbox.exchange_kernels import (
    ACCESS_SHIFT,
    COMPLETE,
    COUNT,
    COUNT_MASK,
    FILLED,
    FIRST_SECOND,
    IS_COMPLETE,
    IS_PREDICTED,
    NOTE_WORDS,
    ORIGIN_SHIFT,
    SAMPLES,
    SERVICE,
    STAMP_SHIFT,
    count_while,
)

MIN_LOG_PROB = tl.constexpr(mixer.MIN_LOG_PROB)
MIN_PROB = tl.constexpr(math.exp(mixer.MIN_LOG_PROB))
MAX_LOG_ODDS = tl.constexpr(mixer.MAX_LOG_ODDS)
HEAD_RATE = tl.constexpr(mixer.HEAD_RATE)
FIRST_SQUARES = tl.constexpr(mixer.FIRST_SQUARES)
SQUARES_KEPT = tl.constexpr(mixer.SQUARES_KEPT)
NUM_TEACHERS = tl.constexpr(mixer.NUM_TEACHERS)
NUM_FEATURES = tl.constexpr(len(mixer.HEAD_WEIGHTS))
# The rows of `weights`.
FIXED, FITTED, SQUARES = map(tl.constexpr, range(3))
# The rows of a request's `mixed`: our word for each place, the head's own choice, and our origin.
WORDS, CHOICES, ORIGIN = map(tl.constexpr, range(3))
FROM_HEAD = tl.constexpr(ORIGINS.index(Origin.HEAD))
CERTAIN = tl.constexpr(255 << ID_BITS.value)
SUM_BLOCK = tl.constexpr(4096)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def sum_kernel(
    logits: tl.tensor,  # [requests, stride]
    stride: tl.constexpr,
    slots: tl.tensor,  # [requests]: -1 for padding
    sums: tl.tensor,  # out: [requests, 3, PARTS]
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Of each block of the logits: the highest, its token, and the sum of the odds over its own."""
    row = tl.program_id(0) // PARTS
    part = tl.program_id(0) % PARTS
    if tl.load(slots + row) >= 0:
        ids = part * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
        block = tl.load(logits + row.to(tl.int64) * stride + ids, ids < WIDTH, other=-math.inf)
        block = tl.maximum(block.to(tl.float32), -1e30, tl.PropagateNan.ALL)
        best = tl.max(block)
        out = sums + row * 3 * PARTS + part
        tl.store(out, best)
        tl.store(out + PARTS, tl.min(tl.where(block == best, ids, WIDTH)).to(tl.float32))
        tl.store(out + 2 * PARTS, tl.sum(tl.exp(block - best)))


@triton.jit(
    do_not_specialize=["head_stride"],
    do_not_specialize_on_alignment=["slots", "head_drafts", "temperatures", "current_place"],
)
def mix_kernel(
    logits: tl.tensor,  # in and out. These three are as in `sum_kernel`.
    stride: tl.constexpr,
    slots: tl.tensor,
    head_drafts: tl.tensor,  # [requests, head_stride], up to this place
    head_stride: tl.tensor,
    temperatures: tl.tensor,  # [slots]
    current_place: tl.tensor,  # [1]
    sums: tl.tensor,
    weights: tl.tensor,  # [3, NUM_FEATURES]
    lesson_ids: tl.tensor,  # out: [NUM_TEACHERS, LANES, NUM_VOTERS]
    lessons: tl.tensor,  # out: the same, and then [NUM_FEATURES]
    chances: tl.tensor,  # out: as `lesson_ids`
    edits: tl.tensor,  # out: as in `Edits`
    mixed: tl.tensor,  # out: [requests, 3, LANES]
    claims: tl.tensor,  # these nine are as in `exchange_kernel`
    notes: tl.tensor,
    offers: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    readers: tl.tensor,
    LANES: tl.constexpr,
    READS_HISTORY: tl.constexpr,
    NUM_ANSWERS: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,  # these three are as in `HeadTraits`
    SHOWS_SEEDS: tl.constexpr,
    WATERMARKS: tl.constexpr,
    PARTS: tl.constexpr,
    PADDED_PARTS: tl.constexpr,
) -> None:
    """Set the logits of our candidates for one place. This is part of the head's CUDA graphs."""
    row = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    voters = tl.arange(0, NUM_VOTERS)
    slot = tl.load(slots + row).to(tl.int64)
    place = tl.load(current_place).to(tl.int32)
    own_logits = logits + row.to(tl.int64) * stride
    edited = tl.full((NUM_VOTERS,), -1, tl.int64)
    if slot >= 0:
        access = tl.load(claims + slot) >> ACCESS_SHIFT & 255
        note = notes + row * NOTE_WORDS
        if place < _count(note, access, temperatures + slot, SHOWS_SEEDS, WATERMARKS):
            before = tl.load(head_drafts + row * head_stride + lanes, lanes < place, other=-1)
            guess = _guess_after(before, place, tl.load(offers + row * LANES + lanes), lanes)
            ids, log_odds, own, theirs, is_guess = _candidates(
                words, table, readers + slot * READER_WORDS, tl.load(note + FIRST_SECOND), guess,
                place, lanes, READS_HISTORY, NUM_ANSWERS, VOCAB_SIZE,
            )  # fmt: skip
            log_total, choice = _total(sums + row * 3 * PARTS, PARTS, PADDED_PARTS)
            # Logits that are not numbers stay as they are, and teach nothing.
            ids = tl.where(tl.abs(log_total) < 1e29, ids, -1)
            heads = tl.load(own_logits + ids, ids >= 0, other=0).to(tl.float32) - log_total
            heads = tl.where(ids >= 0, heads, -math.inf)
            features = _features(log_odds, heads, own, theirs, is_guess)
            rest = 1 - tl.sum(tl.exp(heads))
            heads = tl.maximum(heads, MIN_LOG_PROB)
            # A request with no access may be seeded, and then no other may shape its drafts.
            which = tl.where(access & SAMPLES - 1 == 0, FIXED, FITTED) * NUM_FEATURES
            own_weights = tl.load(weights + which + tl.arange(0, NUM_FEATURES))
            log_probs = tl.minimum(heads + tl.sum(features * own_weights[None, :], 1), 30.0)
            odds = tl.where(ids >= 0, tl.exp(log_probs), 0.0)
            found = odds / (tl.sum(odds) + tl.maximum(rest, MIN_PROB))
            bits = (log_probs + log_total).to(tl.uint32, bitcast=True).to(tl.int64)
            edited = tl.where(ids >= 0, ids.to(tl.int64) << 32 | bits, -1)

            leads = found > 0.5
            out = mixed + row * 3 * LANES + place
            word = DRAWN | (255 * found + 0.5).to(tl.int32) << ID_BITS | ids
            origin = tl.where(is_guess, FROM_GUESS, (theirs > own).to(tl.int32))
            tl.store(out + WORDS * LANES, tl.max(tl.where(leads, word, KEEP)))
            tl.store(out + CHOICES * LANES, choice)
            tl.store(out + ORIGIN * LANES, tl.max(tl.where(leads, origin, -1)))
            if row < NUM_TEACHERS:
                at = (row * LANES + place) * NUM_VOTERS + voters
                tl.store(lesson_ids + at, ids)
                tl.store(chances + at, found)
                tl.store(
                    lessons + at[:, None] * NUM_FEATURES + tl.arange(0, NUM_FEATURES), features
                )
    tl.store(edits + row * NUM_VOTERS + voters, edited)
    tl.debug_barrier()  # all of the block's threads have read the head's logits
    edit_logits(own_logits, edited)


@triton.jit(
    do_not_specialize=["stamp", "head_stride"],
    do_not_specialize_on_alignment=["slots", "head_drafts", "temperatures", "records"],
)
def finish_kernel(
    slots: tl.tensor,
    head_drafts: tl.tensor,
    head_stride: tl.tensor,
    temperatures: tl.tensor,
    stamp: tl.tensor,
    records: tl.tensor,  # as in `exchange_kernel`
    teachers: tl.tensor,  # out: as in `learn_kernel`
    finished: tl.tensor,  # out: `Edits.words`
    head_choices: tl.tensor,  # out: as in `exchange_kernel`
    mixed: tl.tensor,  # these thirteen are as in `mix_kernel`
    claims: tl.tensor,
    notes: tl.tensor,
    offers: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    readers: tl.tensor,
    LANES: tl.constexpr,
    READS_HISTORY: tl.constexpr,
    NUM_ANSWERS: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    SHOWS_SEEDS: tl.constexpr,
    WATERMARKS: tl.constexpr,
    K: tl.constexpr,
    HEAD_TOKENS: tl.constexpr,  # these four are as in `HeadTraits`
    MIXES: tl.constexpr,
    MIN_SWAP: tl.constexpr,
    HEAD_SAMPLES: tl.constexpr,
) -> None:
    """Go on from the head's last token, and tell the courier of the whole draft."""
    row = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    slot = tl.load(slots + row).to(tl.int64)
    note = notes + row * NOTE_WORDS
    claim = tl.load(claims + slot)
    reader = readers + slot * READER_WORDS
    access = claim >> ACCESS_SHIFT & 255
    length = tl.load(reader + ENTERED).to(tl.int32)
    count = _count(note, access, temperatures + slot, SHOWS_SEEDS, WATERMARKS)
    offer = tl.load(offers + row * LANES + lanes)
    first_second = tl.load(note + FIRST_SECOND)
    is_heads = (lanes < HEAD_TOKENS) & (lanes < tl.load(note + COUNT))
    tokens = tl.load(head_drafts + row * head_stride + lanes, is_heads, other=-1).to(tl.int32)
    ours = tl.full((LANES,), KEEP, tl.int32)
    choices = tokens
    end = count * 0 + HEAD_TOKENS
    origin = count * 0 + FROM_HEAD

    if MIXES:
        own_mixed = mixed + row * 3 * LANES
        num_mixed = tl.minimum(count, HEAD_TOKENS)
        ours = tl.load(own_mixed + WORDS * LANES + lanes, lanes < num_mixed, other=KEEP)
        choices = tl.load(own_mixed + CHOICES * LANES + lanes, lanes < num_mixed, other=tokens)
        origin = tl.load(own_mixed + ORIGIN * LANES, count > 0, other=-1)
        origin = tl.where(origin < 0, FROM_HEAD, origin)
        if row < NUM_TEACHERS:
            teacher = teachers + 3 * row
            tl.store(teacher, tl.where(access & SAMPLES - 1 == 0, 0, num_mixed))
            tl.store(teacher + 1, slot)
            tl.store(teacher + 2, claim >> STAMP_SHIFT << STAMP_SHIFT | length)
    else:
        place = count * 0
        while place < tl.minimum(end, count):
            drafted, own_origin = draft(
                words, table, reader, first_second, length,
                _guess_after(tokens, place, offer, lanes), place + 1,
                READS_HISTORY, NUM_ANSWERS, VOCAB_SIZE, LANES,
            )  # fmt: skip
            swaps = (lanes == place) & (drafted >> ID_BITS >= MIN_SWAP)
            origin = tl.where((place == 0) & (tl.max(swaps.to(tl.int32)) > 0), own_origin, origin)
            # The head's later tokens follow its own, and are worth nothing after another.
            end = tl.min(tl.where(swaps & (drafted & ID_MASK != tokens), place + 1, end))
            ours = tl.where(swaps, drafted, ours)
            tokens = tl.where(swaps, drafted & ID_MASK, tokens)
            place += 1

    drafted, _ = draft(
        words, table, reader, first_second, length, _guess_after(tokens, end, offer, lanes),
        tl.where(end < count, count, 0), READS_HISTORY, NUM_ANSWERS, VOCAB_SIZE, LANES,
    )  # fmt: skip
    # vLLM verifies an empty place too, so it needs a valid id.
    tl.store(
        finished + row * K + lanes, tl.where(lanes < end, ours, tl.maximum(drafted, 0)), lanes < K
    )

    # The head may draw with the same noise again, so later guesses must not depend on its draws.
    is_drawn = _is_random(access, temperatures + slot) & HEAD_SAMPLES
    tokens = tl.where(lanes < end, tokens, tl.where(drafted >= 0, drafted & ID_MASK, -1))
    origin = tl.where(
        (origin == FROM_GUESS) & (tl.load(note + IS_PREDICTED) != 0), FROM_HISTORY, origin
    )
    is_told = (access & SERVICE != 0) & ~is_drawn
    told = tl.where(is_told & (tokens >= 0), FILLED | tokens, 0) | origin << ORIGIN_SHIFT
    told |= tl.where(tl.load(note + IS_COMPLETE) != 0, COMPLETE, 0)
    told = stamp.to(tl.int64) << STAMP_SHIFT | told
    tl.store(head_choices + slot * LANES + lanes, choices)
    tl.store(reader + HEAD_DRAFTED_AT, tl.where(is_told & (tl.max(choices) >= 0), length, 0))
    tl.store(records + row * (2 + 2 * K) + 2 + K + lanes, told, lanes < K, cache_modifier=".wt")


@triton.jit
def learn_kernel(
    teachers: tl.tensor,  # [NUM_TEACHERS, 3]: its places, its slot, and its generation and length
    weights: tl.tensor,  # these eight are as in `mix_kernel`
    lesson_ids: tl.tensor,
    lessons: tl.tensor,
    chances: tl.tensor,
    claims: tl.tensor,
    words: tl.tensor,
    readers: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """One step of Adagrad, on what the target said at the last step's places. It is one block."""
    rows = tl.arange(0, NUM_TEACHERS)
    kinds = tl.arange(0, NUM_FEATURES)
    slots = tl.load(teachers + 3 * rows + 1)
    then = tl.load(teachers + 3 * rows + 2)
    own_readers = readers + slots * READER_WORDS
    starts = then & COUNT_MASK
    counts = tl.minimum(tl.load(teachers + 3 * rows), tl.load(own_readers + ENTERED) - starts)
    counts = tl.where((tl.load(claims + slots) ^ then) >> STAMP_SHIFT == 0, counts, 0).to(tl.int32)
    gradient = tl.zeros((NUM_FEATURES,), tl.float32)
    place = tl.max(counts) - 1
    while place >= 0:
        at = (rows * LANES + place)[:, None] * NUM_VOTERS + tl.arange(0, NUM_VOTERS)
        said = tokens_at(words, own_readers, starts + place)
        errors = tl.where(tl.load(lesson_ids + at) == said[:, None], 1, 0) - tl.load(chances + at)
        errors = tl.where((place < counts)[:, None], errors, 0.0)
        features = tl.load(lessons + at[:, :, None] * NUM_FEATURES + kinds)
        gradient += tl.sum(tl.sum(errors[:, :, None] * features, 1), 0)
        place -= 1
    fitted = weights + FITTED * NUM_FEATURES + kinds
    squares = weights + SQUARES * NUM_FEATURES + kinds
    total = SQUARES_KEPT * tl.load(squares) + gradient * gradient
    moved = tl.load(fitted) + HEAD_RATE * gradient / tl.sqrt(total + FIRST_SQUARES)
    tl.debug_barrier()  # all of the block's threads have read what changes here
    if tl.max(tl.abs(gradient)) > 0:
        tl.store(squares, total)
        tl.store(fitted, moved)
    tl.store(teachers + 3 * rows, 0)


@triton.jit
def _is_random(access: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """The head's temperature may be 0 for a request that samples. On vLLM 0.34 we see no other."""
    return (access & SAMPLES != 0) | (tl.load(temperature) > 0)


@triton.jit
def _count(
    note: tl.tensor,
    access: tl.tensor,
    temperature: tl.tensor,
    SHOWS_SEEDS: tl.constexpr,
    WATERMARKS: tl.constexpr,
) -> tl.tensor:
    """The places that we may draft. A watermarked request has no access."""
    may_sample = ((access & SAMPLES - 1 != 0) | (not WATERMARKS)) & SHOWS_SEEDS
    return tl.where(may_sample | ~_is_random(access, temperature), tl.load(note + COUNT), 0)


@triton.jit
def _guess_after(
    tokens: tl.tensor, count: tl.tensor, offer: tl.tensor, lanes: tl.tensor
) -> tl.tensor:
    """A guess that is certain of these tokens, and then has the service's if that began alike."""
    ids = tokens.to(tl.int32) & ID_MASK
    is_alike = count_while(offer & ID_MASK == ids, lanes, lanes.shape[0]) >= count
    return tl.where(lanes < count, CERTAIN | ids, tl.where(is_alike, offer, -1))


@triton.jit
def _candidates(
    words: tl.tensor,
    table: tl.tensor,
    reader: tl.tensor,
    first_second: tl.tensor,
    guess: tl.tensor,
    place: tl.tensor,
    lanes: tl.tensor,
    READS_HISTORY: tl.constexpr,
    NUM_ANSWERS: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """By voter: a candidate or -1, its log-odds, its two levels, and whether it is the guess."""
    length = tl.load(reader + ENTERED).to(tl.int32)
    at = place - 1 - tl.arange(0, LONG_MATCH)
    drafted = clamp(tl.gather(guess, tl.maximum(at, 0), 0) & ID_MASK)
    tail = tl.where(at >= 0, drafted, tokens_at(words, reader, length + at))
    found, votes = find_votes(
        words, table, reader, first_second, length, tail, READS_HISTORY, NUM_ANSWERS, VOCAB_SIZE
    )
    ids, _, odds, total, own, theirs = weigh(table, found, votes)
    log_odds = tl.log((odds + 1.0) / (total - odds + 1.0))

    # A guess that no place votes for takes the last lane that has no candidate.
    word = tl.sum(tl.where(lanes == place, guess, 0))
    voters = tl.arange(0, NUM_VOTERS)
    lane = tl.max(
        tl.where(ids == word & ID_MASK, voters + NUM_VOTERS, tl.where(ids < 0, voters, 0))
    )
    is_guess = (voters == lane % NUM_VOTERS) & (word >= 0) & (word & ID_MASK < VOCAB_SIZE)
    chance = tl.maximum(word, 0) >> ID_BITS
    guessed = tl.maximum(tl.log((chance + 0.5) / (255.5 - chance)), log_odds)
    own = tl.where(ids >= 0, own, 0)
    theirs = tl.where(ids >= 0, theirs, 0)
    ids = tl.where(is_guess, word & ID_MASK, ids)
    log_odds = tl.where(is_guess, guessed, log_odds)
    return ids, tl.clamp(log_odds, -MAX_LOG_ODDS, MAX_LOG_ODDS), own, theirs, is_guess


@triton.jit
def _total(
    sums: tl.tensor, PARTS: tl.constexpr, PADDED_PARTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logarithm of the sum of all odds, and the likeliest token."""
    parts = tl.arange(0, PADDED_PARTS)
    bests = tl.load(sums + parts, parts < PARTS, other=-math.inf)
    best = tl.max(bests)
    ids = tl.load(sums + PARTS + parts, parts < PARTS, other=0)
    total = tl.sum(tl.load(sums + 2 * PARTS + parts, parts < PARTS, other=0) * tl.exp(bests - best))
    return best + tl.log(total), tl.min(tl.where(bests == best, ids.to(tl.int32), ID_MASK))


@triton.jit
def _features(
    log_odds: tl.tensor, heads: tl.tensor, own: tl.tensor, theirs: tl.tensor, is_guess: tl.tensor
) -> tl.tensor:
    """[voters, NUM_FEATURES]. They have about the same size, so that one rate suits all."""
    kinds = tl.arange(0, NUM_FEATURES)[None, :]
    log_odds = log_odds[:, None]
    heads = heads[:, None]
    features = tl.where(kinds == 1, log_odds / 2, 1.0)
    features = tl.where(kinds == 2, tl.maximum(log_odds - 1, 0) / 2, features)
    features = tl.where(kinds == 3, -1 - tl.maximum(heads, MIN_LOG_PROB) / 2, features)
    features = tl.where(kinds == 4, tl.where(heads == -math.inf, 1.0, 0.0), features)
    features = tl.where(kinds == 5, own[:, None] / 4, features)
    features = tl.where(kinds == 6, theirs[:, None] / 4, features)
    return tl.where(kinds == 7, tl.where(is_guess[:, None], 1.0, 0.0), features)
