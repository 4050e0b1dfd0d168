"""What a log asks of an engine besides its steps: the contexts that they read, and the prompts.

One engine at one load: what its steps and prompts cost, and how many requests it can run.
"""

from __future__ import annotations

import itertools
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from starsd_vllm.cost import Cost
from starsd_vllm.engine.draft_length import USUAL_K, OwnHead, max_batch_size
from starsd_vllm.evaluate.conversation import Spool
from starsd_vllm.evaluate.replay import Floats, groups_of
from starsd_vllm.evaluate.routing import router
from starsd_vllm.evaluate.simulator.traffic import Answer
from starsd_vllm.evaluate.suffix import Fleet
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# Between conversations, an engine's prefix cache is taken to keep this many blocks of this size.
CACHE_BLOCKS = 4096
BLOCK_TOKENS = 64


class Workload(NamedTuple):
    """Of the counted half of a log. Each context is a mean over tokens."""

    context: float = 0.0  # before a token of an answer
    shared_context: float = 0.0  # the part of that which an engine's last conversation had too
    prompt_context: float = 0.0  # before a token of a prompt that an engine must read
    prompt_tokens: Floats = np.zeros(1)  # those that the prefix cache lacks, by group


class _Lengths(NamedTuple):
    """Of one answer, in tokens."""

    prompt: int
    cached: int
    shared: int
    output: int


def workload_of(traffic: Spool, fleet: Fleet) -> Workload:
    counted = itertools.islice(_lengths(traffic, fleet), traffic.first_counted, None)
    prompts, cached, shared, outputs = np.fromiter(counted, (np.float64, 4)).T
    unread = prompts - cached
    groups = groups_of(traffic)[traffic.first_counted :]
    return Workload(
        context=float(np.average(prompts + outputs / 2, weights=outputs)),
        shared_context=float(np.average(shared, weights=outputs)),
        prompt_context=float((unread * (cached + unread / 2)).sum() / max(unread.sum(), 1)),
        prompt_tokens=np.bincount(groups, unread).astype(np.float64),
    )


def counted_answers(traffic: Spool, fleet: Fleet) -> Iterator[Answer]:
    turns = (turn for conversation in traffic for turn in conversation.turns())
    choices = ((turn, output) for turn in turns for output in turn.outputs)
    pairs = zip(choices, _lengths(traffic, fleet), strict=True)
    for (turn, output), lengths in itertools.islice(pairs, traffic.first_counted, None):
        yield Answer(turn.prompt, output, lengths.cached, turn.options)


def _lengths(traffic: Spool, fleet: Fleet) -> Iterator[_Lengths]:
    """A conversation stays on its engine, which has its last turn in the prefix cache."""
    route = router(fleet.routing, fleet.num_engines)
    caches = [_PrefixCache() for _ in range(fleet.num_engines)]
    for conversation in traffic:
        cache = caches[route(conversation.first_prompt, len(conversation))]
        salt = conversation.stored[0][1].options.get("cache_salt", "")
        num_hits, shared = cache.add(conversation.first_prompt, salt)
        for number, (common_bytes, turn) in enumerate(conversation.stored):
            prompt_len = (common_bytes + len(turn.prompt)) // TOKEN_BYTES
            cached = common_bytes // TOKEN_BYTES if number else num_hits
            for output in turn.outputs:
                yield _Lengths(prompt_len, cached, min(shared, cached), len(output) // TOKEN_BYTES)
                cached = prompt_len  # A request's choices share its prompt.


class _PrefixCache:
    def __init__(self) -> None:
        # Each block is known by a checksum of its whole prefix. The least recently used is first.
        self._blocks: dict[int, None] = {}
        self._last: set[int] = set()

    def add(self, prompt: bytes, salt: str) -> tuple[int, int]:
        """Return how many of the prompt's first tokens it had, and how many the last prompt had.

        Only the second kind are likely to be held by another running request too.
        """
        size = BLOCK_TOKENS * TOKEN_BYTES
        checksum = zlib.crc32(salt.encode(errors="surrogatepass"))
        checksums = []
        for end in range(size, len(prompt) + 1, size):
            checksum = zlib.crc32(prompt[end - size : end], checksum)
            checksums.append(checksum)
        num_hits = len(list(itertools.takewhile(self._blocks.__contains__, checksums)))
        num_shared = len(self._last.intersection(checksums))
        self._last = set(checksums)
        # As in vLLM, a prompt's last blocks are evicted before its first.
        for checksum in reversed(checksums):
            self._blocks[checksum] = self._blocks.pop(checksum, None)
        for checksum in list(
            itertools.islice(self._blocks, max(len(self._blocks) - CACHE_BLOCKS, 0))
        ):
            del self._blocks[checksum]
        return num_hits * BLOCK_TOKENS, num_shared * BLOCK_TOKENS


@dataclass(frozen=True, eq=False)
class EngineModel:
    cost: Cost  # of the target
    batch_size: int
    name: str = ""  # of the load
    workload: Workload = field(default_factory=Workload)
    prompt_token_ms: float = 0.0
    num_gpus: int = 1
    # By k, the most requests whose KV cache fits in its memory. Any others wait in its queue.
    max_requests: Callable[[int], int] = lambda k: sys.maxsize
    # Of a head or a draft model that runs in the engine, between the target's steps.
    drafter: Cost | None = None
    drafting_ms: float = 0.0  # set by `at`
    # These two follow from the target. A hybrid keeps a state for each position of a draft, so its
    # k stays short. vLLM runs the modules of an MTP head in whole rounds.
    is_hybrid: bool = False
    head: OwnHead = field(default_factory=lambda: OwnHead("mtp"))

    def at(self, k: int, head_tokens: int | None = None) -> EngineModel:
        """This engine with drafts of k tokens, all or `head_tokens` of them its `drafter`'s."""
        size = min(self.batch_size, self.max_requests(k))
        drafting_s = 0.0
        if self.drafter and k:
            context = self.workload.context
            # The first pass also reads the tokens that the target has just verified.
            drafting_s = self.drafter.pass_s(size * (k + 1), size, context)
            drafting_s += ((head_tokens or k) - 1) * self.drafter.pass_s(size, size, context)
        return replace(self, batch_size=size, drafting_ms=1000 * float(drafting_s))

    def allows(self, k: int, head_tokens: int | None = None) -> bool:
        """Whether vLLM takes this fixed k, with no cost that we leave out."""
        if head_tokens and self.head.usable_k(head_tokens) != head_tokens:
            return False
        if k <= (head_tokens or USUAL_K):
            return True
        return not self.is_hybrid and self.at(k).batch_size <= max_batch_size(k)

    def step_ms(self, num_drafted: Any) -> Any:
        """The time of a step with this many draft tokens in all. Arrays work too."""
        size = self.batch_size
        target_s = self.cost.pass_s(size + num_drafted, size, self.workload.context)
        return 1000 * target_s + self.drafting_ms

    def as_stated(self) -> tuple[float, float]:
        """The `--step-ms` and `--token-ms` that give its plain steps, and those at the usual k."""
        num_drafted = self.batch_size * USUAL_K
        token_ms = float(self.step_ms(num_drafted) - self.step_ms(0)) / num_drafted
        return float(self.step_ms(0)) - self.batch_size * token_ms, token_ms
