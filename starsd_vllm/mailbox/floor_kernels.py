"""The floor on the device. `client.matching` has its rule, and `client.answers` its index."""

# Triton reads annotations as it compiles, so these are not postponed.
import triton
import triton.language as tl

from starsd_vllm.client import answers, matching
from starsd_vllm.client.access import Access

MAX_MATCH = tl.constexpr(matching.MAX_MATCH)
LEAD_IN = tl.constexpr(answers.LEAD_IN)
MAX_ANSWER_SHARE = tl.constexpr(answers.MAX_ANSWER_SHARE)
HASH_SHIFT = tl.constexpr(answers.HASH_SHIFT)
ENTRIES_PER_TOKEN = tl.constexpr(len(answers.CONTEXT_LENGTHS))
# Bit n is set if contexts of n + 1 tokens are indexed.
INDEXED = tl.constexpr(sum(1 << n - 1 for n in answers.CONTEXT_LENGTHS))
# A slot's claim is its generation (23 bits), its request's access (8), and a count (32).
ACCESS_SHIFT = tl.constexpr(32)
COUNT_MASK = tl.constexpr((1 << 31) - 1)
READS_ANSWERS = tl.constexpr(int(Access.READS_ANSWERS))
# Beside its access: the request's own temperature is above 0.
SAMPLES = tl.constexpr(Access.ALL + 1)
MAX_STOP_IDS = tl.constexpr(16)


@triton.jit(
    do_not_specialize=["stride"],
    do_not_specialize_on_alignment=["histories", "lengths", "slots", "num_sampled"],
)
def match_kernel(
    histories: tl.tensor,  # [slots, stride]
    stride: tl.tensor,
    lengths: tl.tensor,  # [slots]
    slots: tl.tensor,  # [requests]
    num_sampled: tl.tensor,  # [requests]
    claims: tl.tensor,  # [slots, 2], where the second counts the tokens in `copies`
    copies: tl.tensor,  # [slots, WINDOW]
    text: tl.tensor,  # [CAPACITY]
    index: tl.tensor,  # [CAPACITY * ENTRIES_PER_TOKEN]
    multipliers: tl.tensor,  # [MAX_MATCH]
    matches: tl.tensor,  # out: [requests, LANES], with -1 after the last token
    match_lens: tl.tensor,  # out: [requests]
    WINDOW: tl.constexpr,  # 0 without `ngram`
    CAPACITY: tl.constexpr,  # 0 without a scope
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    history = histories + slot * stride
    length = tl.minimum(tl.load(lengths + slot), stride).to(tl.int32)
    claim = tl.load(claims + 2 * slot + 1)
    if WINDOW > 0:
        copy = copies + slot * WINDOW
        _update_copy(copy, history, (claim & COUNT_MASK).to(tl.int32), length, WINDOW, BLOCK)
        tl.debug_barrier()
        tl.store(claims + 2 * slot + 1, claim >> ACCESS_SHIFT << ACCESS_SHIFT | length)

    lanes = tl.arange(0, LANES)
    best, following = length * 0, tl.full((LANES,), -1, tl.int32)
    if tl.load(num_sampled + row) > 0:
        if WINDOW > 0:
            best, end = _match_history(copies + slot * WINDOW, length, WINDOW, BLOCK)
            if best > 0:  # a match that reaches the history's end is a cycle
                following = tl.load(history + end + lanes % (length - end))
        if CAPACITY > 0:  # noqa: SIM102 (this one is decided as the kernel compiles)
            if (best < MAX_MATCH) & (claim >> ACCESS_SHIFT & READS_ANSWERS != 0):
                found, place = _match_answers(history, length, text, index, multipliers, CAPACITY)
                if found > best:
                    tokens = tl.load(text + place + lanes, place + lanes < CAPACITY, other=-1)
                    count = tl.min(tl.where(tokens < 0, lanes, LANES))
                    best, following = found, tl.where(lanes < count, tokens, -1)
    tl.store(matches + row * LANES + lanes, following)
    tl.store(match_lens + row, best)


@triton.jit
def _update_copy(
    copy: tl.tensor,
    history: tl.tensor,
    num_copied: tl.tensor,
    length: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """vLLM keeps histories in host memory, which is too slow to search.

    The copy is a ring of each id's low 16 bits. Those only find the match, so a wrong one is rare
    and costs only its acceptance.
    """
    start = tl.maximum(num_copied, length - WINDOW)
    while start < length:
        at = start + tl.arange(0, BLOCK)
        tokens = tl.load(history + at, at < length)
        tl.store(copy + (at & WINDOW - 1), tokens.to(tl.int16), at < length)
        start += BLOCK


@triton.jit
def _match_history(
    copy: tl.tensor, length: tl.tensor, WINDOW: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The best match's length, and the place after it. Blocks are searched newest first."""
    oldest = tl.maximum(length - WINDOW, 0)
    best, end, newest = length * 0, length * 0, length - 1
    while (newest > oldest) & (best < MAX_MATCH):
        ends = newest - tl.arange(0, BLOCK)
        # A better match must agree one token further back, which rules out most blocks at once.
        alive = _agree(copy, ends, ends > oldest, best, oldest, length, WINDOW)
        depth, latest = length * 0, newest
        while (latest > 0) & (depth < MAX_MATCH):
            alive = _agree(copy, ends, alive, depth, oldest, length, WINDOW)
            latest = tl.max(tl.where(alive, ends, 0))
            depth += 1
            if (latest > 0) & (depth > best):
                best, end = depth, latest
        newest -= BLOCK
    return best, end


@triton.jit
def _agree(
    copy: tl.tensor,
    ends: tl.tensor,
    alive: tl.tensor,
    depth: tl.tensor,
    oldest: tl.tensor,
    length: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """The live ends that have the same token as the history's end, `depth` tokens back."""
    at = ends - 1 - depth
    alive &= at >= oldest
    wanted = tl.load(copy + (length - 1 - depth & WINDOW - 1))
    return alive & (tl.load(copy + (at & WINDOW - 1), alive) == wanted)


@triton.jit
def _match_answers(
    history: tl.tensor,
    length: tl.tensor,
    text: tl.tensor,
    index: tl.tensor,
    multipliers: tl.tensor,
    CAPACITY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `Answers.match`, with lane n for the context of n + 1 tokens."""
    back = tl.arange(0, MAX_MATCH)
    tail = tl.load(history + length - 1 - back, back < length, other=-2)
    hashes = tl.cumsum(tail.to(tl.int64) * tl.load(multipliers + back), 0)
    indexed = (tl.full((MAX_MATCH,), INDEXED, tl.int32) >> back & 1 != 0) & (back < length)
    entries = hashes >> HASH_SHIFT & CAPACITY * ENTRIES_PER_TOKEN - 1
    places = tl.load(index + entries, indexed, other=0)
    at = places[:, None] - 1 - back[None, :]  # [context, depth]
    agrees = tl.load(text + at, at >= 0, other=-1) == tail[None, :]
    found = tl.min(tl.where(agrees, MAX_MATCH, back[None, :]), 1)
    chosen = back == tl.max(tl.where((found > back) & (tl.load(text + places) >= 0), back, -1))
    return tl.sum(tl.where(chosen, found, 0)), tl.sum(tl.where(chosen, places, 0))


@triton.jit(
    do_not_specialize=["stride", "slot", "prompt_len", "max_len", "second"],
    do_not_specialize_on_alignment=["histories", "lengths", "stop_ids"],
)
def remember_kernel(
    histories: tl.tensor,
    stride: tl.tensor,
    lengths: tl.tensor,
    slot: tl.tensor,
    prompt_len: tl.tensor,
    max_len: tl.tensor,
    stop_ids: tl.tensor,  # [MAX_STOP_IDS], filled up with -1
    second: tl.tensor,
    seconds: tl.tensor,  # [CAPACITY]: when each token's request began
    text: tl.tensor,  # answers, each followed by -1
    text_head: tl.tensor,  # [1]
    index: tl.tensor,
    multipliers: tl.tensor,
    CAPACITY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As `Answers.add`, up to the answer's first stop token."""
    history, stops = (
        histories + slot.to(tl.int64) * stride,
        tl.load(stop_ids + tl.arange(0, MAX_STOP_IDS)),
    )
    length = tl.minimum(tl.minimum(tl.load(lengths + slot), stride), max_len).to(tl.int32)
    first = prompt_len
    while first < length:
        places = first + tl.arange(0, BLOCK)
        said = tl.load(history + places, places < length, other=-2)
        length = tl.min(tl.where(said[:, None] == stops[None, :], places[:, None] + 1, length))
        first += BLOCK
    if length - prompt_len > 1:
        count = length - tl.maximum(prompt_len - LEAD_IN, 0)
        count = tl.minimum(count, CAPACITY // MAX_ANSWER_SHARE)
        answer = history + length - count
        head = tl.load(text_head)
        head = tl.where(head + count < CAPACITY, head, 0)
        start = count * 0
        while start <= count:
            at = start + tl.arange(0, BLOCK)
            tl.store(text + head + at, tl.load(answer + at, at < count, other=-1), at <= count)
            tl.store(seconds + head + at, second, at <= count)
            tl.debug_barrier()
            hashes = tl.zeros((BLOCK,), tl.int64)
            for back in tl.static_range(MAX_MATCH):
                inside = (at > back) & (at < count)
                tokens = tl.load(text + head + at - 1 - back, inside, other=0)
                hashes += tokens.to(tl.int64) * tl.load(multipliers + back)
                if INDEXED >> back & 1:
                    entries = hashes >> HASH_SHIFT & CAPACITY * ENTRIES_PER_TOKEN - 1
                    tl.store(index + entries, head + at, inside)
            start += BLOCK
        tl.store(text_head, head + count + 1)
