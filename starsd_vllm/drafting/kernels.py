"""The device's form of the drafter. `index` and `mixer` describe the rule.

One tensor of words holds all indices: the answers', and then each history's. Within a launch, no
block reads what another writes, and buckets change only by `atomic_max`. So the order in which
blocks run changes nothing.
"""

# Triton reads annotations as it compiles, so these are not postponed.
import triton
import triton.language as tl

from starsd_vllm.drafting import index, mixer
from starsd_vllm.protocol import scopes, tokens

NO_TOKEN = tl.constexpr(tokens.NO_TOKEN)
CONTEXT_LEN = tl.constexpr(scopes.CONTEXT_LEN)
LEAD_IN = tl.constexpr(scopes.LEAD_IN)
LONG_MATCH = tl.constexpr(index.LONG_MATCH)
WAYS = tl.constexpr(index.WAYS)
NUM_INDEXED = tl.constexpr(len(index.INDEXED))
TOKENS_PER_BUCKET = tl.constexpr(index.TOKENS_PER_BUCKET)
TOKENS_PER_LONG_BUCKET = tl.constexpr(index.TOKENS_PER_LONG_BUCKET)
PRINT_BITS = tl.constexpr(index.PRINT_BITS)
TOKEN_BITS = tl.constexpr(index.TOKEN_BITS)
FIRST_PRINT_SHIFT = tl.constexpr(index.FIRST_PRINT_SHIFT)
SECOND_BITS = tl.constexpr(index.SECOND_BITS)
LAST_SECOND = tl.constexpr(index.LAST_SECOND)
MIXER = tl.constexpr(index.MIXER)
BUCKET_SHIFT = tl.constexpr(index.BUCKET_SHIFT)
BUCKET_BITS = tl.constexpr(index.BUCKET_BITS)
BUCKET_MASK = tl.constexpr((1 << index.BUCKET_BITS) - 1)
ENTRY_WORDS = tl.constexpr(index.ENTRY_WORDS)
FROM_HISTORY = tl.constexpr(index.FROM_HISTORY)
FROM_GUESS = tl.constexpr(index.FROM_GUESS)
NUM_GROUPS = tl.constexpr(mixer.NUM_GROUPS)
NUM_LEVELS = tl.constexpr(mixer.NUM_LEVELS)
LONGEST = tl.constexpr(mixer.LONGEST)
OTHER = tl.constexpr(mixer.OTHER)
GUESS_ADVANTAGE = tl.constexpr(mixer.GUESS_ADVANTAGE)
MIN_CHANCE = tl.constexpr(mixer.MIN_CHANCE)
NUM_VOTERS = tl.constexpr(mixer.NUM_GROUPS * index.WAYS)
# A drafted token is a word of its confidence and its id, or -1 for none.
ID_BITS = tl.constexpr(22)
ID_MASK = tl.constexpr((1 << 22) - 1)

# The words of a slot's reader: its index, how many tokens that has had, and the seeds it reads.
ADDRESS, CAPACITY, ENTERED, NUM_SEEDS, SEEDS = map(tl.constexpr, range(5))
# For an engine that remembers its own answers: the seed that it writes, or 0, and its second. Then
# places in its history: its answer's start, how far that is remembered, and its end.
WRITER, SECOND, ANSWER, REMEMBERED, END = map(tl.constexpr, range(7, 12))
# Its stop tokens fill the second sixteen, with -1 after them.
MAX_STOP_IDS = tl.constexpr(16)
# Its prediction's address and length, and then the fields of a `Prediction`.
PREDICTION, PREDICTION_LEN, FOLLOWED, RUN, CURSOR, ANCHOR = map(tl.constexpr, range(32, 38))
# Beside a head: the history's length when the head last drafted, if its own tokens are known.
HEAD_DRAFTED_AT = tl.constexpr(38)
READER_WORDS = tl.constexpr(40)

# Where each part of `table` begins. The first four go by a context's length: its last token's
# multiplier, and how its hash is shifted, masked and shifted back into a record.
_MULTIPLIERS, _RIGHT, _MASKS, _LEFT = (tl.constexpr(n * index.LONG_MATCH) for n in range(4))
# These two have an item for each group: its context's length, and its least level.
_LENGTHS = tl.constexpr(4 * index.LONG_MATCH)
_LEVELS = tl.constexpr(_LENGTHS.value + mixer.NUM_GROUPS)
_WEIGHTS = tl.constexpr(_LEVELS.value + mixer.NUM_GROUPS)
_ODDS = tl.constexpr(_WEIGHTS.value + mixer.NUM_WEIGHTS)
_NUM_ODDS = tl.constexpr(len(mixer.ODDS))


def constants() -> list[int]:
    """The kernels' `table`."""
    rights, masks, lefts = ([0] * index.LONG_MATCH for _ in range(3))
    for lower, length in enumerate(index.LENGTHS):
        bits = index.PRINT_BITS if lower else 64 - index.FIRST_PRINT_SHIFT
        rights[length - 1] = 64 - bits
        masks[length - 1] = (1 << bits) - 1
        lefts[length - 1] = index.FIRST_PRINT_SHIFT - index.PRINT_BITS * lower
    levels = [*index.INDEXED] * 2
    by_group = [index.LENGTHS[level - 1] for level in levels] + levels
    weights = mixer.ALONE.tolist() + mixer.ODDS.tolist()
    return [*index.MULTIPLIERS, *rights, *masks, *lefts, *by_group, *weights]


@triton.jit(
    do_not_specialize=["stride", "num_reqs", "num_parts", "first_fed", "num_fed", "turn"],
    do_not_specialize_on_alignment=["histories", "lengths", "slots"],
)
def enter_kernel(
    histories: tl.tensor,  # [slots, stride]
    stride: tl.tensor,
    lengths: tl.tensor,  # [slots]
    slots: tl.tensor,  # [requests]
    num_reqs: tl.tensor,
    num_parts: tl.tensor,  # the blocks that share each history
    first_fed: tl.tensor,
    num_fed: tl.tensor,
    turn: tl.tensor,  # which of the `cursors` is the current one
    feed: tl.tensor,  # [FEED_LEN, ENTRY_WORDS], a ring
    words: tl.tensor,
    table: tl.tensor,
    readers: tl.tensor,  # [slots, READER_WORDS]
    cursors: tl.tensor,  # [2]: the answers' next place
    spans: tl.tensor,  # out: [requests], for `remember_kernel`
    READS_HISTORY: tl.constexpr,
    NUM_ANSWERS: tl.constexpr,  # the capacity of their index
    FEED_LEN: tl.constexpr,
    SPAN: tl.constexpr,  # the most tokens of a request that a step remembers, or 0
    BLOCK: tl.constexpr,
) -> None:
    """Enter each history's new tokens. Any further blocks enter answers from the feed."""
    block = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    if block < num_reqs * num_parts:
        row = block // num_parts
        part = block % num_parts
        slot = tl.load(slots + row).to(tl.int64)
        reader = readers + slot * READER_WORDS
        history = histories + slot * stride
        length = tl.minimum(tl.load(lengths + slot), stride).to(tl.int32)
        records = words + tl.load(reader + ADDRESS)
        capacity = tl.load(reader + CAPACITY)
        start = tl.maximum(tl.load(reader + ENTERED), length - capacity).to(tl.int32) + part * BLOCK
        while start < length:
            places = start + lanes
            is_new = places < length
            said = clamp(tl.load(history + places, is_new))
            tails = _tails_in(history, places, is_new, CONTEXT_LEN)
            prints, buckets = _describe(table, tails, 0, capacity, NUM_INDEXED)
            tl.store(records + (places & capacity - 1), prints | said, is_new)
            if READS_HISTORY:
                entered = tl.where(is_new, places, 0)
                _insert(records + capacity, buckets, entered)
                long_tails = _tails_in(history, places, is_new, LONG_MATCH)
                _insert(records + capacity, _long_buckets(table, long_tails, capacity), entered)
            start += num_parts * BLOCK
        if SPAN > 0:  # noqa: SIM102 (this one is decided as the kernel compiles)
            if part == 0:
                tl.store(spans + row, _take_span(reader, history, length, SPAN))
    elif FEED_LEN > 0:
        at = (block - num_reqs * num_parts) * BLOCK + lanes
        cursor = tl.load(cursors + turn)
        entries = feed + (first_fed + at) % FEED_LEN * ENTRY_WORDS
        record = tl.load(entries)
        label = tl.load(entries + 1)
        halves = (entries + 2).to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, NUM_INDEXED)
        ours = tl.minimum(tl.maximum(tl.load(halves), 0), (NUM_ANSWERS - 1) // TOKENS_PER_BUCKET)
        places = tl.where(at < num_fed, cursor + at, 0)
        _enter_answers(words, record, label, ours, places, cursor + num_fed, NUM_ANSWERS)
        tl.store(cursors + 1 - turn, cursor + num_fed)


@triton.jit(do_not_specialize=["num_reqs", "turn"], do_not_specialize_on_alignment=["slots"])
def remember_kernel(
    slots: tl.tensor,  # all are as in `enter_kernel`
    num_reqs: tl.tensor,
    turn: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    readers: tl.tensor,
    cursors: tl.tensor,
    spans: tl.tensor,
    NUM_ANSWERS: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Enter the engine's own answers, in the order of its batch."""
    row = tl.program_id(0)
    rows = tl.arange(0, ROWS)
    lanes = tl.arange(0, SPAN)
    counts = tl.load(spans + rows, rows < num_reqs, other=0)
    cursor = tl.load(cursors + turn)
    end = cursor + tl.sum(counts)
    tl.store(cursors + 1 - turn, end)
    count = tl.load(spans + row)
    if count > 0:
        reader = readers + tl.load(slots + row).to(tl.int64) * READER_WORDS
        at = tl.load(reader + REMEMBERED) - count + lanes
        seed = tl.load(reader + WRITER)
        before = at[:, None] - 1 - tl.arange(0, CONTEXT_LEN)
        is_kept = before >= tl.load(reader + ANSWER) - LEAD_IN
        tails = tl.where(is_kept, tokens_at(words, reader, before), NO_TOKEN)
        prints, buckets = _describe(table, tails, seed, NUM_ANSWERS, NUM_INDEXED)
        record = prints | tokens_at(words, reader, at)
        label = seed >> SECOND_BITS << SECOND_BITS | tl.load(reader + SECOND)
        first = cursor + tl.sum(tl.where(rows < row, counts, 0))
        places = tl.where(lanes < count, first + lanes, 0)
        _enter_answers(words, record, label, buckets, places, end, NUM_ANSWERS)


@triton.jit
def tokens_at(words: tl.tensor, reader: tl.tensor, places: tl.tensor) -> tl.tensor:
    """A history's tokens at these places, as long as its ring still has them."""
    at = tl.load(reader + ADDRESS) + (places & tl.load(reader + CAPACITY) - 1)
    return tl.where(places >= 0, tl.load(words + at) & NO_TOKEN, NO_TOKEN)


@triton.jit
def draft(
    words: tl.tensor,
    table: tl.tensor,
    reader: tl.tensor,
    first_second: tl.tensor,
    length: tl.tensor,
    guess: tl.tensor,  # [LANES]
    k: tl.tensor,
    READS_HISTORY: tl.constexpr,
    NUM_ANSWERS: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `loops.draft`: the drafted words, and where the first came from."""
    lanes = tl.arange(0, LANES)
    back = tl.arange(0, LONG_MATCH)
    tail = tokens_at(words, reader, length - 1 - back)
    drafted = tl.full((LANES,), -1, tl.int32)
    origin = k * 0 + FROM_HISTORY
    place = k * 0
    while place < k:
        word = tl.sum(tl.where(lanes == place, guess, 0))
        came_from = k * 0 + FROM_GUESS
        chance = tl.maximum(word, 0) >> ID_BITS
        if chance * GUESS_ADVANTAGE < 255:
            found, votes = find_votes(
                words, table, reader, first_second, length, tail,
                READS_HISTORY, NUM_ANSWERS, VOCAB_SIZE,
            )  # fmt: skip
            if tl.sum(votes.to(tl.int32)) > 0:
                own, own_origin = _best(table, found, votes)
                if (word >= 0) & (own & ID_MASK == word & ID_MASK):
                    word = tl.maximum(word, own)
                elif (word < 0) | (own >> ID_BITS > chance * GUESS_ADVANTAGE):
                    word = own
                    came_from = own_origin
                    guess = tl.full((LANES,), -1, tl.int32)
        origin = tl.where((place == 0) & (word >= 0), came_from, origin)
        drafted = tl.where(lanes == place, word, drafted)
        tail = tl.gather(tail, tl.maximum(back - 1, 0), 0)
        tail = tl.where(back == 0, clamp(word & ID_MASK), tail)
        place = tl.where(word < 0, k, place + 1)
    return drafted, origin


@triton.jit
def for_budget(confidences: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """As `mixer.for_budget`."""
    chances = tl.maximum(tl.cumprod(confidences, 0), MIN_CHANCE)
    before = tl.where(lanes > 0, tl.gather(chances, tl.maximum(lanes - 1, 0), 0), 1.0)
    return tl.minimum(chances / before, 1.0)  # a GPU's division is not exact


@triton.jit
def clamp(ids: tl.tensor) -> tl.tensor:
    """An image's placeholders may lie outside any vocabulary."""
    return tl.where((ids >= 0) & (ids < NO_TOKEN), ids, NO_TOKEN).to(tl.int64)


@triton.jit
def _tails_in(
    history: tl.tensor, places: tl.tensor, is_wanted: tl.tensor, LENGTH: tl.constexpr
) -> tl.tensor:
    """[places, LENGTH]: the tokens before each place, the last first."""
    before = places[:, None] - 1 - tl.arange(0, LENGTH)
    return clamp(tl.load(history + before, is_wanted[:, None] & (before >= 0), other=-1))


@triton.jit
def _mixed(sums: tl.tensor) -> tl.tensor:
    return (sums ^ sums >> 32) * MIXER


@triton.jit
def _bucket(hashes: tl.tensor, num_buckets: tl.tensor) -> tl.tensor:
    return (hashes >> BUCKET_SHIFT & BUCKET_MASK) * num_buckets >> BUCKET_BITS


@triton.jit
def _long_buckets(table: tl.tensor, tails: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """[n, LONG_MATCH] tokens to [n, 1] buckets, as `loops._long_bucket`."""
    multipliers = tl.load(table + _MULTIPLIERS + tl.arange(0, LONG_MATCH))
    hashes = _mixed(tl.sum((tails + 1) * multipliers[None, :], 1, keep_dims=True))
    return capacity // TOKENS_PER_BUCKET + _bucket(hashes, capacity // TOKENS_PER_LONG_BUCKET)


@triton.jit
def _describe(
    table: tl.tensor, tails: tl.tensor, seed: tl.tensor, capacity: tl.tensor, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[n, CONTEXT_LEN] tokens, the last first, to [n] prints and [n, GROUPS] buckets."""
    by_length = table + tl.arange(0, CONTEXT_LEN)[None, :]
    sums = tl.cumsum((tails + 1) * tl.load(by_length + _MULTIPLIERS), 1) + seed
    hashes = _mixed(sums)
    bits = hashes >> tl.load(by_length + _RIGHT) & tl.load(by_length + _MASKS)
    prints = tl.sum(bits << tl.load(by_length + _LEFT), 1)
    lasts = tl.load(table + _LENGTHS + tl.arange(0, GROUPS)).to(tl.int32) - 1
    hashes = tl.gather(hashes, tl.broadcast_to(lasts[None, :], (tails.shape[0], GROUPS)), 1)
    return prints, _bucket(hashes, (capacity + TOKENS_PER_BUCKET - 1) // TOKENS_PER_BUCKET)


@triton.jit
def _insert(first_word: tl.tensor, buckets: tl.tensor, places: tl.tensor) -> None:
    """Each way keeps the later of two places, and hands the other on. 0 is no place."""
    ways = first_word.to(tl.pointer_type(tl.int32)) + buckets * WAYS
    carried = tl.broadcast_to(places[:, None], buckets.shape).to(tl.int32)
    for way in tl.static_range(WAYS):
        held = tl.atomic_max(ways + way, carried, carried > 0, sem="relaxed")
        carried = tl.where(carried > 0, tl.minimum(held, carried), 0)


@triton.jit
def _enter_answers(
    words: tl.tensor,
    records: tl.tensor,
    labels: tl.tensor,
    buckets: tl.tensor,
    places: tl.tensor,
    end: tl.tensor,  # of all that this launch enters
    NUM_ANSWERS: tl.constexpr,
) -> None:
    lasts = (places > 0) & (places >= end - NUM_ANSWERS)
    at = places % NUM_ANSWERS
    tl.store(words + at, records, lasts)
    tl.store(words + _labels_at(NUM_ANSWERS) + at, labels, lasts)
    _insert(words + NUM_ANSWERS, buckets, places)


@triton.constexpr_function
def _labels_at(capacity: int) -> int:
    """As `index.num_words`."""
    return int(capacity + -(-capacity // TOKENS_PER_BUCKET.value) * WAYS.value // 2)


@triton.jit
def _take_span(
    reader: tl.tensor, history: tl.tensor, length: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """How many more of its answer's tokens to remember. A first one waits for the second."""
    start = tl.load(reader + REMEMBERED)
    end = tl.load(reader + END)
    places = start + tl.arange(0, SPAN)
    is_said = places < tl.minimum(length, end)
    said = tl.load(history + places, is_said, other=-2)
    stops = tl.load(reader + MAX_STOP_IDS + tl.arange(0, MAX_STOP_IDS))
    end = tl.min(tl.where(said[:, None] == stops[None, :], places[:, None] + 1, end))
    stop = tl.minimum(tl.minimum(length, end), start + SPAN)
    stop = tl.where(stop > tl.maximum(start, tl.load(reader + ANSWER) + 1), stop, start)
    tl.debug_barrier()  # all of the block's threads have read these two
    tl.store(reader + END, end)
    tl.store(reader + REMEMBERED, stop)
    return (stop - start).to(tl.int32)


@triton.jit
def find_votes(
    words: tl.tensor,
    table: tl.tensor,
    reader: tl.tensor,
    first_second: tl.tensor,
    length: tl.tensor,
    tail: tl.tensor,  # [LONG_MATCH], the last first
    READS_HISTORY: tl.constexpr,
    NUM_ANSWERS: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Both are [groups, ways]: each place's level and token, and whether it votes."""
    groups = tl.arange(0, NUM_GROUPS)[:, None]
    ways = tl.arange(0, WAYS)[None, :]
    in_history = groups < NUM_INDEXED
    num_seeds = tl.load(reader + NUM_SEEDS)
    records = words + tl.where(in_history, tl.load(reader + ADDRESS), 0)
    capacity = tl.where(in_history, tl.load(reader + CAPACITY), max(NUM_ANSWERS, 1)).to(tl.int32)
    first_place = tl.where(in_history, tl.maximum(length - capacity, 1), 1)
    recent = tl.gather(tail, tl.arange(0, CONTEXT_LEN), 0)
    tails = tl.broadcast_to(recent[None, :], (NUM_GROUPS, CONTEXT_LEN))
    long_bucket = _long_buckets(table, tail[None, :], tl.load(reader + CAPACITY))
    found = tl.zeros((NUM_GROUPS, WAYS), tl.int32)
    n = num_seeds * 0
    while n < tl.maximum(num_seeds, 1):  # a narrower owner's places take a wider's ways
        seed = tl.where(in_history, 0, tl.load(reader + SEEDS + n))
        prints, buckets = _describe(table, tails, seed, capacity, NUM_GROUPS)
        first_bucket = (records + capacity).to(tl.pointer_type(tl.int32))
        is_read = tl.where(in_history, (n == 0) & READS_HISTORY, n < num_seeds)
        places = tl.load(first_bucket + tl.gather(buckets, groups, 1) * WAYS + ways, is_read, 0)
        fits = places >= first_place
        at = places % capacity
        record = tl.load(records + at, fits, other=0)

        # Any long matches replace the short ones, in all four of the history's groups.
        long_places = tl.load(first_bucket + long_bucket * WAYS + ways, is_read & in_history, 0)
        is_long = long_places >= first_place
        long_record = tl.load(records + (long_places & capacity - 1), is_long, other=0)
        is_long &= (long_record ^ prints[:, None]) >> TOKEN_BITS == 0
        has_long = tl.max(is_long.to(tl.int32), 1, keep_dims=True) > 0
        fits = tl.where(has_long, is_long, fits)
        record = tl.where(has_long, long_record, record)

        label = tl.load(words + _labels_at(NUM_ANSWERS) + at, fits & ~in_history, other=0)
        difference = record ^ prints[:, None]
        level = tl.zeros((NUM_GROUPS, WAYS), tl.int32)
        for lower in tl.static_range(NUM_LEVELS - 1):
            level += (difference >> FIRST_PRINT_SHIFT - PRINT_BITS * lower == 0).to(tl.int32)
        is_ours = ((label ^ seed) >> SECOND_BITS == 0) & (label & LAST_SECOND >= first_second)
        fits &= (level >= tl.load(table + _LEVELS + groups)) & (in_history | is_ours)
        found = tl.where(fits, level << ID_BITS | (record & NO_TOKEN).to(tl.int32), found)
        n += 1
    return found, (found != 0) & (found & NO_TOKEN < min(VOCAB_SIZE, NO_TOKEN))


@triton.jit
def weigh(
    table: tl.tensor, found: tl.tensor, votes: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One voter stands for each candidate, and the others have -1.

    By voter: that token, its score and its odds. Then the total of all odds. By voter again: its
    highest level in the history, and in the answers.
    """
    sizes = tl.sum(votes.to(tl.int32), 1)
    groups = tl.arange(0, NUM_GROUPS)[:, None]
    ways = tl.arange(0, WAYS)[None, :]
    voters = tl.arange(0, NUM_VOTERS)
    one = tl.full((), 1, tl.int64)
    is_latest = ways == tl.min(tl.where(votes, ways, WAYS), 1)[:, None]
    ballots = one << 4 * groups | tl.where(is_latest, one << groups + 4 * NUM_GROUPS, 0)
    ballots = tl.reshape(tl.where(votes, ballots, 0), (NUM_VOTERS,))
    found = tl.reshape(tl.where(votes, found, NO_TOKEN), (NUM_VOTERS,))
    ids = found & NO_TOKEN
    levels = found >> ID_BITS
    in_history = tl.where(voters < NUM_VOTERS // 2, levels, 0)
    # Voters lie along the first axis, so that each thread adds up its candidates' votes alone.
    agree = ids[:, None] == ids[None, :]
    tally = tl.sum(tl.where(agree, ballots[:, None], 0), 0)
    leader = tl.max(tl.where(agree, (in_history * NUM_VOTERS + voters)[:, None], 0), 0)
    theirs = tl.max(tl.where(agree, (levels - in_history)[:, None], 0), 0)
    own = leader // NUM_VOTERS
    is_candidate = (leader % NUM_VOTERS == voters) & (ids != NO_TOKEN)

    weights = table + _WEIGHTS
    kinds = (groups * (WAYS + 1) + sizes[:, None]) * (WAYS + 1) + (tally >> 4 * groups & 15)
    scores = tl.sum(tl.load(weights + 2 * kinds + (tally >> groups + 4 * NUM_GROUPS & 1)), 0)
    scores += tl.load(weights + LONGEST + own * NUM_LEVELS + theirs)
    other = tl.load(weights + OTHER + tl.max(own) * NUM_LEVELS + tl.max(theirs))
    top = tl.max(tl.where(is_candidate, scores, other))
    top = tl.maximum(top, other)
    by_gap = table + _ODDS
    last = _NUM_ODDS - 1
    odds = tl.load(by_gap + tl.minimum(top - scores, last), is_candidate, other=0).to(tl.int32)
    total = tl.sum(odds) + tl.load(by_gap + tl.minimum(top - other, last)).to(tl.int32)
    return tl.where(is_candidate, ids, -1), scores, odds, total, own, theirs


@triton.jit
def _best(table: tl.tensor, found: tl.tensor, votes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The likeliest token's word, and its origin."""
    ids, scores, odds, total, own, theirs = weigh(table, found, votes)
    ranks = scores << 32 | (NO_TOKEN - ids) << 1 | (theirs > own).to(tl.int32)
    best = tl.max(tl.where(ids >= 0, ranks, -(1 << 62)))
    token = NO_TOKEN - (best >> 1 & NO_TOKEN).to(tl.int32)
    return (255 * tl.max(odds) + total // 2) // total << ID_BITS | token, (best & 1).to(tl.int32)
