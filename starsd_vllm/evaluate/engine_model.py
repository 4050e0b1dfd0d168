"""A model of one engine at one load: what its steps and prompts cost, and how many requests fit.

A step's time depends on the contexts that it reads, and an engine also spends time on prefill. Both
follow from the log, and `workload_of` sums them up in a `Workload`. It models each engine's prefix
cache to tell which prompt tokens need a prefill. `EngineModel` joins a workload with the target's
`Cost` and a batch size.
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
from starsd_vllm.evaluate.suffix import RoutedFleet
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# An engine's prefix cache is taken to hold this many blocks of conversations' first prompts.
CACHE_BLOCKS = 4096
BLOCK_TOKENS = 64


class Workload(NamedTuple):
    """What the counted half of a log asks of an engine, besides its steps. All is in tokens."""

    context: float = 0.0  # the mean context of a token of an answer
    # The part of `context` that the engine's previous conversation had too. The KV cache is taken
    # to store that part once for all running requests.
    shared_context: float = 0.0
    prompt_context: float = 0.0  # the mean context of a prompt token that needs a prefill
    prompt_tokens: Floats = np.zeros(1)  # [groups]: the prompt tokens that the prefix cache lacks


class _AnswerLengths(NamedTuple):
    """The lengths of one answer and its prompt, in tokens."""

    prompt: int
    cached: int  # the part of the prompt that the engine's prefix cache has
    shared: int  # the part of `cached` that the engine's previous conversation began with too
    output: int


def workload_of(traffic: Spool, fleet: RoutedFleet) -> Workload:
    counted = itertools.islice(_answer_lengths(traffic, fleet), traffic.first_counted, None)
    prompts, cached, shared, outputs = np.fromiter(counted, (np.float64, 4)).T
    uncached = prompts - cached
    groups = groups_of(traffic)[traffic.first_counted :]
    return Workload(
        context=float(np.average(prompts + outputs / 2, weights=outputs)),
        shared_context=float(np.average(shared, weights=outputs)),
        prompt_context=float((uncached * (cached + uncached / 2)).sum() / max(uncached.sum(), 1)),
        prompt_tokens=np.bincount(groups, uncached).astype(np.float64),
    )


def counted_answers(traffic: Spool, fleet: RoutedFleet) -> Iterator[Answer]:
    """Yield the counted half of the answers for the simulator, each with its prefix cache hit."""
    turns = (turn for conversation in traffic for turn in conversation.turns())
    choices = ((turn, output) for turn in turns for output in turn.outputs)
    pairs = zip(choices, _answer_lengths(traffic, fleet), strict=True)
    for (turn, output), lengths in itertools.islice(pairs, traffic.first_counted, None):
        yield Answer(turn.prompt, output, lengths.cached, turn.options)


def _answer_lengths(traffic: Spool, fleet: RoutedFleet) -> Iterator[_AnswerLengths]:
    """Yield the lengths of every answer, in order.

    A conversation stays on its engine, whose prefix cache always has its previous turn. So only a
    conversation's first prompt is looked up in the model of that cache.
    """
    route = router(fleet.routing, fleet.num_engines)
    caches = [_PrefixCache() for _ in range(fleet.num_engines)]
    for conversation in traffic:
        cache = caches[route(conversation.first_prompt, len(conversation))]
        _, first_turn = conversation.stored[0]
        salt = first_turn.options.get("cache_salt", "")
        first_cached, shared = cache.add(conversation.first_prompt, salt)
        for number, (common_bytes, turn) in enumerate(conversation.stored):
            prompt_len = (common_bytes + len(turn.prompt)) // TOKEN_BYTES
            cached = first_cached if number == 0 else common_bytes // TOKEN_BYTES
            for output in turn.outputs:
                output_len = len(output) // TOKEN_BYTES
                yield _AnswerLengths(prompt_len, cached, min(shared, cached), output_len)
                cached = prompt_len  # A request's choices share its prompt.


class _PrefixCache:
    """One engine's prefix cache. A block is known by a checksum of the prompt up to its end."""

    def __init__(self) -> None:
        self._blocks: dict[int, None] = {}  # The least recently used block is first.
        self._previous_blocks: set[int] = set()  # of the last prompt that was added

    def add(self, prompt: bytes, salt: str) -> tuple[int, int]:
        """Return how many of the prompt's first tokens were cached, and how many the last one had.

        Only the tokens that the last prompt had too are likely to be held by a running request.
        """
        blocks = _block_checksums(prompt, salt)
        num_hits = len(list(itertools.takewhile(self._blocks.__contains__, blocks)))
        num_shared = len(self._previous_blocks.intersection(blocks))
        self._previous_blocks = set(blocks)
        # As in vLLM, a prompt's last blocks are evicted before its first.
        for block in reversed(blocks):
            self._blocks.pop(block, None)
            self._blocks[block] = None
        num_evicted = max(len(self._blocks) - CACHE_BLOCKS, 0)
        for block in list(itertools.islice(self._blocks, num_evicted)):
            del self._blocks[block]
        return num_hits * BLOCK_TOKENS, num_shared * BLOCK_TOKENS


def _block_checksums(prompt: bytes, salt: str) -> list[int]:
    """For each whole block of a packed prompt, a checksum of the salt and all tokens so far."""
    size = BLOCK_TOKENS * TOKEN_BYTES
    checksum = zlib.crc32(salt.encode(errors="surrogatepass"))
    checksums = []
    for end in range(size, len(prompt) + 1, size):
        checksum = zlib.crc32(prompt[end - size : end], checksum)
        checksums.append(checksum)
    return checksums


@dataclass(frozen=True, eq=False)
class EngineModel:
    """One engine at one load. Call `at` to get it at one k, before asking for a step's time."""

    cost: Cost  # of the target
    batch_size: int
    name: str = ""  # of the load, such as "medium"
    workload: Workload = field(default_factory=Workload)
    prompt_token_ms: float = 0.0  # the time to prefill one token
    num_gpus: int = 1
    # For a given k, the most requests that fit in the KV cache. Any others wait in the queue.
    max_requests: Callable[[int], int] = lambda k: sys.maxsize
    # The cost of a head or a draft model that runs in the engine, between the target's steps.
    drafter: Cost | None = None
    drafting_ms: float = 0.0  # what `drafter` adds to each step. `at` sets it.
    # A hybrid target stores a recurrent state for each position of a draft, so its k stays short.
    is_hybrid: bool = False
    # The head limits `head_tokens`, since vLLM runs the modules of an MTP head in whole rounds.
    head: OwnHead = field(default_factory=lambda: OwnHead("mtp"))

    def at(self, k: int, head_tokens: int | None = None) -> EngineModel:
        """This engine with drafts of k tokens, and with only as many requests as then fit.

        If the engine has a `drafter`, that drafts `head_tokens` of the k tokens, or else all.
        """
        size = min(self.batch_size, self.max_requests(k))
        drafting_s = 0.0
        if self.drafter and k:
            context = self.workload.context
            num_passes = head_tokens or k
            # The first pass also reads the tokens that the target has just verified.
            drafting_s = self.drafter.pass_s(size * (k + 1), size, context)
            drafting_s += (num_passes - 1) * self.drafter.pass_s(size, size, context)
        return replace(self, batch_size=size, drafting_ms=1000 * float(drafting_s))

    def allows(self, k: int, head_tokens: int | None = None) -> bool:
        """Whether vLLM takes this fixed k, and it has no cost that this model leaves out.

        A k beyond the usual one has such a cost on a hybrid target, and in a batch that then
        outgrows vLLM's CUDA graphs.
        """
        if head_tokens and self.head.usable_k(head_tokens) != head_tokens:
            return False
        if k <= (head_tokens or USUAL_K):
            return True
        return not self.is_hybrid and self.at(k).batch_size <= max_batch_size(k)

    def step_ms(self, num_drafted: Any) -> Any:
        """The time of a step that verifies this many draft tokens in all. Arrays work too."""
        size = self.batch_size
        target_s = self.cost.pass_s(size + num_drafted, size, self.workload.context)
        return 1000 * target_s + self.drafting_ms

    def as_stated(self) -> tuple[float, float]:
        """The `--step-ms` and `--token-ms` that match its steps with no draft and at USUAL_K."""
        num_drafted = self.batch_size * USUAL_K
        token_ms = float(self.step_ms(num_drafted) - self.step_ms(0)) / num_drafted
        step_ms = float(self.step_ms(0)) - self.batch_size * token_ms
        return step_ms, token_ms
