"""The GPU's form of the drafter, in Triton.

`index` and `mixer` describe the rule, `device` owns the tensors, and `loops` is the host's form.

Two kernels write the indexes. `enter_kernel` runs first in every step, and adds the step's new
tokens. `remember_kernel` runs only in an engine that has a scope but no service, and adds the
engine's own answers to the index of answers. Drafting has no kernel of its own: the kernels in
`mailbox` call `draft`, or its parts `find_matches` and `score_candidates`.

The result never depends on the order in which a launch's programs run. No program reads what
another writes in the same launch, and buckets change only by `atomic_max` (see `_insert`).

Most functions here take some of these arguments:

    indexes         [words], int64. The index of answers, and after it each history's index.
    lookup          [entries], int64. The hash's constants and the mixer's weights: see `constants`.
    states          [slots, STATE_WORDS], int64. `state` points to one slot's row.
    first_second    Answers with an earlier second have expired, as in `Sweep`.
    READS_HISTORY   Whether matches in a request's own history vote.
    ANSWERS_LEN     The capacity of the index of answers, in tokens, or 0.
    LANES           The length of a vector with a lane for each position of a draft. It is k,
                    rounded up to a power of two.

A *context* is a vector of the tokens before a position, the last first. A *scored token* is an
int32 with a confidence (8 bits) above a token's id (22 bits), or -1 for no token.

An expression such as `k * 0` makes a scalar of k's type. Triton requires a variable to keep its
type through a loop or a branch.
"""

# Triton reads annotations as it compiles, so these are not postponed.
import triton
import triton.language as tl

from starsd_vllm.drafting import index, mixer
from starsd_vllm.protocol import scopes, tokens

# A kernel may read only those globals that are constexprs.
NO_TOKEN = tl.constexpr(tokens.NO_TOKEN)
CONTEXT_LEN = tl.constexpr(scopes.CONTEXT_LEN)
LEAD_IN = tl.constexpr(scopes.LEAD_IN)
LONG_MATCH = tl.constexpr(index.LONG_MATCH)
BUCKET_SIZE = tl.constexpr(index.BUCKET_SIZE)
NUM_INDEXED = tl.constexpr(len(index.INDEXED_LEVELS))
TOKENS_PER_BUCKET = tl.constexpr(index.TOKENS_PER_BUCKET)
TOKENS_PER_LONG_BUCKET = tl.constexpr(index.TOKENS_PER_LONG_BUCKET)
FINGERPRINT_BITS = tl.constexpr(index.FINGERPRINT_BITS)
TOKEN_BITS = tl.constexpr(index.TOKEN_BITS)
FIRST_FINGERPRINT_SHIFT = tl.constexpr(index.FIRST_FINGERPRINT_SHIFT)
SECOND_BITS = tl.constexpr(index.SECOND_BITS)
LAST_SECOND = tl.constexpr(index.LAST_SECOND)
HASH_FINALIZER = tl.constexpr(index.HASH_FINALIZER)
BUCKET_SHIFT = tl.constexpr(index.BUCKET_SHIFT)
BUCKET_BITS = tl.constexpr(index.BUCKET_BITS)
BUCKET_MASK = tl.constexpr((1 << index.BUCKET_BITS) - 1)
ENTRY_WORDS = tl.constexpr(index.ENTRY_WORDS)
ENTRY_RECORD = tl.constexpr(index.ENTRY_RECORD)
ENTRY_LABEL = tl.constexpr(index.ENTRY_LABEL)
ENTRY_BUCKETS = tl.constexpr(index.ENTRY_BUCKETS)
FROM_HISTORY = tl.constexpr(index.FROM_HISTORY)
FROM_GUESS = tl.constexpr(index.FROM_GUESS)
NUM_GROUPS = tl.constexpr(mixer.NUM_GROUPS)
NUM_LEVELS = tl.constexpr(mixer.NUM_LEVELS)
LEVEL_WEIGHTS_AT = tl.constexpr(mixer.LEVEL_WEIGHTS_AT)
OTHER_WEIGHTS_AT = tl.constexpr(mixer.OTHER_WEIGHTS_AT)
GUESS_ADVANTAGE = tl.constexpr(mixer.GUESS_ADVANTAGE)
MIN_CHANCE = tl.constexpr(mixer.MIN_CHANCE)
MAX_MATCHES = tl.constexpr(mixer.NUM_GROUPS * index.BUCKET_SIZE)
# The id in a scored token.
ID_BITS = tl.constexpr(22)
ID_MASK = tl.constexpr((1 << 22) - 1)
# Votes are summed in one word: 4 bits for each group's count, then a bit for each group's latest.
_LATEST_SHIFT = tl.constexpr(4 * mixer.NUM_GROUPS)

# The words of a slot's *state*. The first three describe its history's index.
ADDRESS = tl.constexpr(0)  # where that begins in `indexes`
CAPACITY = tl.constexpr(1)  # in tokens, a power of two
ENTERED = tl.constexpr(2)  # how many of the history's tokens it has taken in
NUM_READ_KEYS = tl.constexpr(3)
READ_KEYS = tl.constexpr(4)  # up to three owner keys with which it reads answers, the widest first
# These are for `remember_kernel`. All are 0 if the request's answer is not to be remembered.
WRITE_KEY = tl.constexpr(7)  # the owner key for the answer's records
WRITE_SECOND = tl.constexpr(8)  # the second for their labels
ANSWER_START = tl.constexpr(9)  # a position in the history, like the next two
REMEMBERED = tl.constexpr(10)  # how far the answer is in the index of answers
ANSWER_END = tl.constexpr(11)  # the request's length limit, until a stop token ends it sooner
STOP_IDS = tl.constexpr(16)  # its stop tokens, padded with -1 to MAX_STOP_IDS words
MAX_STOP_IDS = tl.constexpr(16)
# These are for `prediction_kernels`. The last four are as in a `Prediction`.
PREDICTION = tl.constexpr(32)  # the raw address of its tokens, which are int32
PREDICTION_LEN = tl.constexpr(33)  # 0 if there is none
NUM_FOLLOWED = tl.constexpr(34)
RUN = tl.constexpr(35)
CURSOR = tl.constexpr(36)
ANCHOR = tl.constexpr(37)
# Beside a head: the history's length when the head last drafted, or 0 if the head's own tokens of
# that step cannot be compared with the target's.
HEAD_DRAFTED_AT = tl.constexpr(38)
STATE_WORDS = tl.constexpr(40)

# Where each part of `lookup` begins. The first four have an entry for each length of context.
_MULTIPLIERS = tl.constexpr(0)  # for the earliest token of a context of that length
# The hash is shifted right, masked and shifted left, which puts its fingerprint where a record has
# it. The mask is 0 for a length that has no fingerprint.
_RIGHT_SHIFTS = tl.constexpr(index.LONG_MATCH)
_MASKS = tl.constexpr(2 * index.LONG_MATCH)
_LEFT_SHIFTS = tl.constexpr(3 * index.LONG_MATCH)
# The next two have an entry for each group: its context's length, and the level that a match needs.
_GROUP_LENGTHS = tl.constexpr(4 * index.LONG_MATCH)
_GROUP_LEVELS = tl.constexpr(_GROUP_LENGTHS.value + mixer.NUM_GROUPS)
_WEIGHTS = tl.constexpr(_GROUP_LEVELS.value + mixer.NUM_GROUPS)
_ODDS = tl.constexpr(_WEIGHTS.value + mixer.NUM_WEIGHTS)
_MAX_GAP = tl.constexpr(len(mixer.ODDS) - 1)


def constants() -> list[int]:
    """The contents of `lookup`."""
    right_shifts = [0] * index.LONG_MATCH
    masks = [0] * index.LONG_MATCH
    left_shifts = [0] * index.LONG_MATCH
    for n, length in enumerate(index.LENGTHS):
        bits = 64 - index.FIRST_FINGERPRINT_SHIFT if n == 0 else index.FINGERPRINT_BITS
        right_shifts[length - 1] = 64 - bits
        masks[length - 1] = (1 << bits) - 1
        left_shifts[length - 1] = index.FIRST_FINGERPRINT_SHIFT - index.FINGERPRINT_BITS * n
    group_levels = [*index.INDEXED_LEVELS, *index.INDEXED_LEVELS]
    group_lengths = [index.LENGTHS[level - 1] for level in group_levels]
    return [
        *index.MULTIPLIERS,
        *right_shifts,
        *masks,
        *left_shifts,
        *group_lengths,
        *group_levels,
        *mixer.ALONE.tolist(),
        *mixer.ODDS.tolist(),
    ]


# Adding tokens to the indexes.


@triton.jit(
    do_not_specialize=["stride", "num_reqs", "num_parts", "first_fed", "num_fed", "parity"],
    do_not_specialize_on_alignment=["histories", "lengths", "slots"],
)
def enter_kernel(
    histories: tl.tensor,  # [slots, stride]: vLLM's table of each request's tokens
    stride: tl.tensor,
    lengths: tl.tensor,  # [slots]: of the histories
    slots: tl.tensor,  # [requests]: each request's slot
    num_reqs: tl.tensor,
    num_parts: tl.tensor,  # the number of programs that share each history
    first_fed: tl.tensor,  # the first row of `feed` to enter
    num_fed: tl.tensor,  # how many rows of `feed` to enter
    parity: tl.tensor,  # which of the two `cursors` is the current one
    feed: tl.tensor,  # [FEED_LEN, ENTRY_WORDS]: the mailbox's ring of answers' entries
    indexes: tl.tensor,  # in and out: [words]
    lookup: tl.tensor,  # [entries]
    states: tl.tensor,  # in and out: [slots, STATE_WORDS]
    cursors: tl.tensor,  # in and out: [2]: the next position in the index of answers
    spans: tl.tensor,  # out: [requests]: how many tokens `remember_kernel` is to enter
    READS_HISTORY: tl.constexpr,
    ANSWERS_LEN: tl.constexpr,
    FEED_LEN: tl.constexpr,  # 0 if there is no feed
    MAX_SPAN: tl.constexpr,  # the most tokens of one answer that a step remembers, or 0
    BLOCK: tl.constexpr,
) -> None:
    """Add each history's new tokens to its index, and the feed's new entries to that of answers.

    The first `num_reqs * num_parts` programs do the histories, BLOCK tokens at a time. Each further
    program enters BLOCK rows of the feed.

    A history's programs all read its ENTERED, so none may change it, and `exchange_kernel` does.
    For the same reason there are two `cursors`: a launch reads one, and writes the other.
    """
    program = tl.program_id(0)
    offsets = tl.arange(0, BLOCK)
    if program < num_reqs * num_parts:
        row = program // num_parts
        part = program % num_parts
        slot = tl.load(slots + row).to(tl.int64)
        state = states + slot * STATE_WORDS
        history = histories + slot * stride
        length = tl.minimum(tl.load(lengths + slot), stride).to(tl.int32)
        records = indexes + tl.load(state + ADDRESS)
        capacity = tl.load(state + CAPACITY)
        # Tokens that the ring would overwrite at once are skipped.
        first_new = tl.maximum(tl.load(state + ENTERED), length - capacity).to(tl.int32)
        start = first_new + part * BLOCK
        while start < length:
            positions = start + offsets
            is_new = positions < length
            ids = clamp_ids(tl.load(history + positions, is_new))
            contexts = _contexts_in(history, positions, is_new, CONTEXT_LEN)
            fingerprints, buckets = _hash_contexts(lookup, contexts, 0, capacity, NUM_INDEXED)
            tl.store(records + (positions & (capacity - 1)), fingerprints | ids, is_new)
            if READS_HISTORY:
                new_positions = tl.where(is_new, positions, 0)
                _insert(records + capacity, buckets, new_positions)
                long_contexts = _contexts_in(history, positions, is_new, LONG_MATCH)
                long_buckets = _long_buckets(lookup, long_contexts, capacity)
                _insert(records + capacity, long_buckets, new_positions)
            start += num_parts * BLOCK
        if MAX_SPAN > 0:  # noqa: SIM102 (this condition is decided as the kernel compiles)
            if part == 0:
                tl.store(spans + row, _take_span(state, history, length, MAX_SPAN))
    elif FEED_LEN > 0:
        fed = (program - num_reqs * num_parts) * BLOCK + offsets
        cursor = tl.load(cursors + parity)
        entries = feed + (first_fed + fed) % FEED_LEN * ENTRY_WORDS
        new_records = tl.load(entries + ENTRY_RECORD)
        labels = tl.load(entries + ENTRY_LABEL)
        halves = (entries + ENTRY_BUCKETS).to(tl.pointer_type(tl.int32))
        fed_buckets = tl.load(halves[:, None] + tl.arange(0, NUM_INDEXED))
        # Another process wrote these numbers, and they must not lead outside the index.
        fed_buckets = tl.minimum(tl.maximum(fed_buckets, 0), (ANSWERS_LEN - 1) // TOKENS_PER_BUCKET)
        positions = tl.where(fed < num_fed, cursor + fed, 0)
        end = cursor + num_fed
        _enter_answers(indexes, new_records, labels, fed_buckets, positions, end, ANSWERS_LEN)
        tl.store(cursors + 1 - parity, end)


@triton.jit(do_not_specialize=["num_reqs", "parity"], do_not_specialize_on_alignment=["slots"])
def remember_kernel(
    slots: tl.tensor,  # [requests]. All but the last argument are as in `enter_kernel`.
    num_reqs: tl.tensor,
    parity: tl.tensor,
    indexes: tl.tensor,  # in and out: [words]
    lookup: tl.tensor,  # [entries]
    states: tl.tensor,  # [slots, STATE_WORDS]
    cursors: tl.tensor,  # in and out: [2]
    spans: tl.tensor,  # [requests]
    ANSWERS_LEN: tl.constexpr,
    MAX_SPAN: tl.constexpr,
    ROWS: tl.constexpr,  # a power of two that no batch's size exceeds
) -> None:
    """Copy the new tokens of the engine's own answers from their histories to the index of answers.

    One program does one request. The requests get their positions in the batch's order.
    """
    row = tl.program_id(0)
    rows = tl.arange(0, ROWS)
    offsets = tl.arange(0, MAX_SPAN)
    all_spans = tl.load(spans + rows, rows < num_reqs, other=0)
    cursor = tl.load(cursors + parity)
    end = cursor + tl.sum(all_spans)
    tl.store(cursors + 1 - parity, end)
    span = tl.load(spans + row)
    if span > 0:
        state = states + tl.load(slots + row).to(tl.int64) * STATE_WORDS
        # `_take_span` has already moved REMEMBERED past these tokens.
        in_history = tl.load(state + REMEMBERED) - span + offsets
        key = tl.load(state + WRITE_KEY)
        before = in_history[:, None] - 1 - tl.arange(0, CONTEXT_LEN)
        # Of the prompt, only the last LEAD_IN tokens are stored with an answer.
        is_stored = before >= tl.load(state + ANSWER_START) - LEAD_IN
        contexts = tl.where(is_stored, tokens_at(indexes, state, before), NO_TOKEN)
        fingerprints, buckets = _hash_contexts(lookup, contexts, key, ANSWERS_LEN, NUM_INDEXED)
        records = fingerprints | tokens_at(indexes, state, in_history)
        label = key >> SECOND_BITS << SECOND_BITS | tl.load(state + WRITE_SECOND)
        first = cursor + tl.sum(tl.where(rows < row, all_spans, 0))
        positions = tl.where(offsets < span, first + offsets, 0)
        _enter_answers(indexes, records, label, buckets, positions, end, ANSWERS_LEN)


@triton.jit
def _take_span(
    state: tl.tensor,
    history: tl.tensor,  # [length]
    length: tl.tensor,
    MAX_SPAN: tl.constexpr,
) -> tl.tensor:
    """Return how many more of an answer's tokens to remember, and move REMEMBERED past them.

    The answer ends with its first stop token. As in `Session.take_chunks`, its first token waits
    for the second, so that an answer of one token is never stored.
    """
    start = tl.load(state + REMEMBERED)
    end = tl.load(state + ANSWER_END)
    positions = start + tl.arange(0, MAX_SPAN)
    in_answer = positions < tl.minimum(length, end)
    ids = tl.load(history + positions, in_answer, other=-2)  # -1 would equal the stops' padding
    stop_ids = tl.load(state + STOP_IDS + tl.arange(0, MAX_STOP_IDS))
    end = tl.min(tl.where(ids[:, None] == stop_ids[None, :], positions[:, None] + 1, end))
    stop = tl.minimum(tl.minimum(length, end), start + MAX_SPAN)
    stop = tl.where(stop > tl.maximum(start, tl.load(state + ANSWER_START) + 1), stop, start)
    tl.debug_barrier()  # Every thread must have read these two words before any writes them.
    tl.store(state + ANSWER_END, end)
    tl.store(state + REMEMBERED, stop)
    return (stop - start).to(tl.int32)


@triton.jit
def _enter_answers(
    indexes: tl.tensor,
    records: tl.tensor,  # [n]
    labels: tl.tensor,  # [n], or one for all
    buckets: tl.tensor,  # [n, NUM_INDEXED]
    positions: tl.tensor,  # [n]: 0 for a lane that has no token
    end: tl.tensor,  # the position after the last that this whole launch enters
    ANSWERS_LEN: tl.constexpr,
) -> None:
    """Add n tokens to the index of answers."""
    # If a launch enters more than one lap of the ring, two programs would write the same record. So
    # only the last lap is written.
    survives = (positions > 0) & (positions >= end - ANSWERS_LEN)
    at = positions % ANSWERS_LEN
    tl.store(indexes + at, records, survives)
    tl.store(indexes + _labels_at(ANSWERS_LEN) + at, labels, survives)
    _insert(indexes + ANSWERS_LEN, buckets, positions)


@triton.constexpr_function
def _labels_at(capacity: int) -> int:
    """Where the labels begin in an index of answers. This equals `index.num_words`."""
    num_buckets = -(-capacity // TOKENS_PER_BUCKET.value)
    return int(capacity + num_buckets * BUCKET_SIZE.value // 2)


@triton.jit
def _insert(
    first_bucket: tl.tensor,  # a pointer to the index's buckets
    buckets: tl.tensor,  # [n, buckets for each position]
    positions: tl.tensor,  # [n]: 0 for a lane that has nothing to insert
) -> None:
    """Insert positions into their buckets, while other programs may insert into the same ones.

    A position walks down its bucket. Each entry keeps the later of its own position and the one
    that arrives, and the earlier one walks on. So however the programs interleave, the bucket ends
    up with its BUCKET_SIZE latest positions in order, exactly as on the host.
    """
    entries = first_bucket.to(tl.pointer_type(tl.int32)) + buckets * BUCKET_SIZE
    walking = tl.broadcast_to(positions[:, None], buckets.shape).to(tl.int32)
    for rank in tl.static_range(BUCKET_SIZE):
        held = tl.atomic_max(entries + rank, walking, walking > 0, sem="relaxed")
        walking = tl.where(walking > 0, tl.minimum(held, walking), 0)


# Contexts and their hashes.


@triton.jit
def clamp_ids(ids: tl.tensor) -> tl.tensor:
    """Turn ids that a record cannot hold into NO_TOKEN. An image's placeholders may be such ids."""
    return tl.where((ids >= 0) & (ids < NO_TOKEN), ids, NO_TOKEN).to(tl.int64)


@triton.jit
def tokens_at(indexes: tl.tensor, state: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """A history's tokens at these positions, from its index, whose ring must still have them.

    `positions` may have any shape. A negative position gives NO_TOKEN.
    """
    at = tl.load(state + ADDRESS) + (positions & (tl.load(state + CAPACITY) - 1))
    return tl.where(positions >= 0, tl.load(indexes + at) & NO_TOKEN, NO_TOKEN)


@triton.jit
def _contexts_in(
    history: tl.tensor,  # one row of vLLM's table of tokens
    positions: tl.tensor,  # [n]
    is_wanted: tl.tensor,  # [n]
    LENGTH: tl.constexpr,
) -> tl.tensor:
    """The positions' contexts, as [n, LENGTH]."""
    before = positions[:, None] - 1 - tl.arange(0, LENGTH)
    return clamp_ids(tl.load(history + before, is_wanted[:, None] & (before >= 0), other=-1))


@triton.jit
def _finalize(totals: tl.tensor) -> tl.tensor:
    """The second stage of the hash that `index` defines."""
    return (totals ^ totals >> 32) * HASH_FINALIZER


@triton.jit
def _bucket(hashes: tl.tensor, num_buckets: tl.tensor) -> tl.tensor:
    return (hashes >> BUCKET_SHIFT & BUCKET_MASK) * num_buckets >> BUCKET_BITS


@triton.jit
def _long_buckets(
    lookup: tl.tensor,
    contexts: tl.tensor,  # [n, LONG_MATCH]
    capacity: tl.tensor,
) -> tl.tensor:
    """The long contexts' buckets in a history's index, as [n, 1]. See `loops._long_bucket`."""
    multipliers = tl.load(lookup + _MULTIPLIERS + tl.arange(0, LONG_MATCH))
    hashes = _finalize(tl.sum((contexts + 1) * multipliers[None, :], 1, keep_dims=True))
    return capacity // TOKENS_PER_BUCKET + _bucket(hashes, capacity // TOKENS_PER_LONG_BUCKET)


@triton.jit
def _hash_contexts(
    lookup: tl.tensor,
    contexts: tl.tensor,  # [n, CONTEXT_LEN]
    key: tl.tensor,  # [n, 1], or one for all
    capacity: tl.tensor,  # of the index: [n, 1], or one for all
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The contexts' fingerprints as a record has them, [n], and their buckets, [n, GROUPS]."""
    by_length = lookup + tl.arange(0, CONTEXT_LEN)[None, :]
    totals = tl.cumsum((contexts + 1) * tl.load(by_length + _MULTIPLIERS), 1) + key
    hashes = _finalize(totals)  # Column i is the hash of the last i + 1 tokens.
    bits = hashes >> tl.load(by_length + _RIGHT_SHIFTS) & tl.load(by_length + _MASKS)
    fingerprints = tl.sum(bits << tl.load(by_length + _LEFT_SHIFTS), 1)
    columns = tl.load(lookup + _GROUP_LENGTHS + tl.arange(0, GROUPS)).to(tl.int32) - 1
    by_group = tl.gather(hashes, tl.broadcast_to(columns[None, :], (contexts.shape[0], GROUPS)), 1)
    num_buckets = (capacity + TOKENS_PER_BUCKET - 1) // TOKENS_PER_BUCKET
    return fingerprints, _bucket(by_group, num_buckets)


# Drafting. One program runs these for one request.


@triton.jit
def draft(
    indexes: tl.tensor,
    lookup: tl.tensor,
    state: tl.tensor,
    first_second: tl.tensor,
    length: tl.tensor,  # of the history
    guess: tl.tensor,  # [LANES] scored tokens
    k: tl.tensor,
    READS_HISTORY: tl.constexpr,
    ANSWERS_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Draft up to k tokens, as `loops.draft` does. Return [LANES] scored tokens, and the origin."""
    lanes = tl.arange(0, LANES)
    back = tl.arange(0, LONG_MATCH)
    context = tokens_at(indexes, state, length - 1 - back)
    drafted = tl.full((LANES,), -1, tl.int32)
    origin = k * 0 + FROM_HISTORY
    position = k * 0
    while position < k:
        chosen = tl.sum(tl.where(lanes == position, guess, 0))  # guess[position]
        chosen_origin = k * 0 + FROM_GUESS
        confidence = tl.maximum(chosen, 0) >> ID_BITS
        if confidence * GUESS_ADVANTAGE < 255:  # Otherwise no candidate could beat the guess.
            matches, is_match = find_matches(
                indexes, lookup, state, first_second, length, context,
                READS_HISTORY, ANSWERS_LEN, VOCAB_SIZE,
            )  # fmt: skip
            if tl.sum(is_match.to(tl.int32)) > 0:
                own, own_origin = _best(lookup, matches, is_match)
                if (chosen >= 0) & (own & ID_MASK == chosen & ID_MASK):
                    chosen = tl.maximum(chosen, own)  # the higher of the two confidences
                elif (chosen < 0) | (own >> ID_BITS > confidence * GUESS_ADVANTAGE):
                    chosen = own
                    chosen_origin = own_origin
                    guess = tl.full((LANES,), -1, tl.int32)
        origin = tl.where((position == 0) & (chosen >= 0), chosen_origin, origin)
        drafted = tl.where(lanes == position, chosen, drafted)
        # Append the chosen token to the context.
        context = tl.gather(context, tl.maximum(back - 1, 0), 0)
        context = tl.where(back == 0, clamp_ids(chosen & ID_MASK), context)
        position = tl.where(chosen < 0, k, position + 1)  # Triton has no `break`.
    return drafted, origin


@triton.jit
def find_matches(
    indexes: tl.tensor,
    lookup: tl.tensor,
    state: tl.tensor,
    first_second: tl.tensor,
    length: tl.tensor,  # of the history
    context: tl.tensor,  # [LONG_MATCH]
    READS_HISTORY: tl.constexpr,
    ANSWERS_LEN: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Look a context up in the history and in the answers, in all eight groups at once.

    Return two [NUM_GROUPS, BUCKET_SIZE] arrays. The first has `level << ID_BITS | token`. The
    second says which of those are matches that vote.
    """
    groups = tl.arange(0, NUM_GROUPS)[:, None]
    ranks = tl.arange(0, BUCKET_SIZE)[None, :]
    in_history = groups < NUM_INDEXED
    num_keys = tl.load(state + NUM_READ_KEYS)
    # These three describe each group's index.
    records = indexes + tl.where(in_history, tl.load(state + ADDRESS), 0)
    capacity = tl.where(in_history, tl.load(state + CAPACITY), max(ANSWERS_LEN, 1)).to(tl.int32)
    first_position = tl.where(in_history, tl.maximum(length - capacity, 1), 1)

    short_context = tl.gather(context, tl.arange(0, CONTEXT_LEN), 0)
    contexts = tl.broadcast_to(short_context[None, :], (NUM_GROUPS, CONTEXT_LEN))
    long_bucket = _long_buckets(lookup, context[None, :], tl.load(state + CAPACITY))
    matches = tl.zeros((NUM_GROUPS, BUCKET_SIZE), tl.int32)
    # Round n reads the answers with the n-th owner key, and round 0 also reads the history. The
    # widest owner comes first, so a narrower one's match replaces one of the same group and rank.
    n = num_keys * 0
    while n < tl.maximum(num_keys, 1):
        key = tl.where(in_history, 0, tl.load(state + READ_KEYS + n))
        fingerprints, buckets = _hash_contexts(lookup, contexts, key, capacity, NUM_GROUPS)
        first_bucket = (records + capacity).to(tl.pointer_type(tl.int32))
        is_read = tl.where(in_history, (n == 0) & READS_HISTORY, n < num_keys)
        own_bucket = tl.gather(buckets, groups, 1)  # buckets[group, group]
        positions = tl.load(first_bucket + own_bucket * BUCKET_SIZE + ranks, is_read, 0)
        fits = positions >= first_position
        at = positions % capacity
        record = tl.load(records + at, fits, other=0)

        # Any long matches replace the short ones, in all four of the history's groups.
        long_entries = first_bucket + long_bucket * BUCKET_SIZE + ranks
        long_positions = tl.load(long_entries, is_read & in_history, 0)
        is_long = long_positions >= first_position
        long_record = tl.load(records + (long_positions & (capacity - 1)), is_long, other=0)
        is_long &= (long_record ^ fingerprints[:, None]) >> TOKEN_BITS == 0
        has_long = tl.max(is_long.to(tl.int32), 1, keep_dims=True) > 0
        fits = tl.where(has_long, is_long, fits)
        record = tl.where(has_long, long_record, record)

        label = tl.load(indexes + _labels_at(ANSWERS_LEN) + at, fits & ~in_history, other=0)
        difference = record ^ fingerprints[:, None]
        level = tl.zeros((NUM_GROUPS, BUCKET_SIZE), tl.int32)
        for i in tl.static_range(NUM_LEVELS - 1):
            agrees = difference >> (FIRST_FINGERPRINT_SHIFT - FINGERPRINT_BITS * i) == 0
            level += agrees.to(tl.int32)
        has_owner = (label ^ key) >> SECOND_BITS == 0
        may_read = has_owner & (label & LAST_SECOND >= first_second)
        fits &= (level >= tl.load(lookup + _GROUP_LEVELS + groups)) & (in_history | may_read)
        matches = tl.where(fits, level << ID_BITS | (record & NO_TOKEN).to(tl.int32), matches)
        n += 1
    return matches, (matches != 0) & (matches & NO_TOKEN < min(VOCAB_SIZE, NO_TOKEN))


@triton.jit
def score_candidates(
    lookup: tl.tensor,
    matches: tl.tensor,  # [NUM_GROUPS, BUCKET_SIZE], from `find_matches`
    is_match: tl.tensor,  # [NUM_GROUPS, BUCKET_SIZE]
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Apply the mixer to the matches. Return six values, of which all but one are [MAX_MATCHES].

    Each match has a lane. Of the matches that vote for the same token, one represents that
    candidate.

        ids              the candidate that the lane represents, or -1
        scores
        odds             0 in a lane that represents no candidate
        total            a scalar: the sum of all odds, including those of all other tokens
        history_levels   the highest level among the matches for the lane's token in the history
        answers_levels   the same in the answers
    """
    group_sizes = tl.sum(is_match.to(tl.int32), 1)
    groups = tl.arange(0, NUM_GROUPS)[:, None]
    ranks = tl.arange(0, BUCKET_SIZE)[None, :]
    lanes = tl.arange(0, MAX_MATCHES)
    one = tl.full((), 1, tl.int64)
    is_latest = ranks == tl.min(tl.where(is_match, ranks, BUCKET_SIZE), 1)[:, None]
    vote = one << (4 * groups) | tl.where(is_latest, one << (groups + _LATEST_SHIFT), 0)
    vote = tl.reshape(tl.where(is_match, vote, 0), (MAX_MATCHES,))
    matches = tl.reshape(tl.where(is_match, matches, NO_TOKEN), (MAX_MATCHES,))
    ids = matches & NO_TOKEN
    level = matches >> ID_BITS
    level_in_history = tl.where(lanes < MAX_MATCHES // 2, level, 0)

    # Matches lie along the first axis, so that each thread adds up its candidates' votes alone.
    agree = ids[:, None] == ids[None, :]
    votes = tl.sum(tl.where(agree, vote[:, None], 0), 0)
    # One maximum finds both a token's highest level in the history and a lane to represent it.
    leader = tl.max(tl.where(agree, (level_in_history * MAX_MATCHES + lanes)[:, None], 0), 0)
    answers_levels = tl.max(tl.where(agree, (level - level_in_history)[:, None], 0), 0)
    history_levels = leader // MAX_MATCHES
    is_candidate = (leader % MAX_MATCHES == lanes) & (ids != NO_TOKEN)

    # The weights are chosen as in `loops._weight_index`, for [NUM_GROUPS, MAX_MATCHES] at once.
    weights = lookup + _WEIGHTS
    by_size = groups * (BUCKET_SIZE + 1) + group_sizes[:, None]
    by_votes = by_size * (BUCKET_SIZE + 1) + (votes >> (4 * groups) & 15)
    has_latest = votes >> (groups + _LATEST_SHIFT) & 1
    scores = tl.sum(tl.load(weights + 2 * by_votes + has_latest), 0)
    scores += tl.load(weights + LEVEL_WEIGHTS_AT + history_levels * NUM_LEVELS + answers_levels)
    other_weights = weights + OTHER_WEIGHTS_AT + tl.max(history_levels) * NUM_LEVELS
    other_score = tl.load(other_weights + tl.max(answers_levels))

    top_score = tl.max(tl.where(is_candidate, scores, other_score))
    top_score = tl.maximum(top_score, other_score)
    odds_by_gap = lookup + _ODDS
    gaps = tl.minimum(top_score - scores, _MAX_GAP)
    odds = tl.load(odds_by_gap + gaps, is_candidate, other=0).to(tl.int32)
    total = tl.sum(odds)
    total += tl.load(odds_by_gap + tl.minimum(top_score - other_score, _MAX_GAP)).to(tl.int32)
    return tl.where(is_candidate, ids, -1), scores, odds, total, history_levels, answers_levels


@triton.jit
def _best(
    lookup: tl.tensor,
    matches: tl.tensor,  # [NUM_GROUPS, BUCKET_SIZE], from `find_matches`
    is_match: tl.tensor,  # [NUM_GROUPS, BUCKET_SIZE]
) -> tuple[tl.tensor, tl.tensor]:
    """The likeliest candidate as a scored token, and its origin. A tie goes to the lowest id."""
    ids, scores, odds, total, history_levels, answers_levels = score_candidates(
        lookup, matches, is_match
    )
    # One maximum picks the winner and carries its id. The lowest bit is FROM_ANSWERS, or else 0,
    # which is FROM_HISTORY.
    ranks = scores << 32 | (NO_TOKEN - ids) << 1 | (answers_levels > history_levels).to(tl.int32)
    best = tl.max(tl.where(ids >= 0, ranks, -(1 << 62)))
    token = NO_TOKEN - (best >> 1 & NO_TOKEN).to(tl.int32)
    confidence = (255 * tl.max(odds) + total // 2) // total
    return confidence << ID_BITS | token, (best & 1).to(tl.int32)


@triton.jit
def for_budget(confidences: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Do what `mixer.for_budget` does, for one draft. Both arguments are [LANES]."""
    chances = tl.maximum(tl.cumprod(confidences, 0), MIN_CHANCE)
    before = tl.where(lanes > 0, tl.gather(chances, tl.maximum(lanes - 1, 0), 0), 1.0)
    return tl.minimum(chances / before, 1.0)  # A GPU's division is not exact, and may exceed 1.
