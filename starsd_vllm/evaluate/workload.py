"""What a log asks of an engine besides its steps: the contexts that they read, and the prompts."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from starsd_vllm.evaluate.recording import Floats, groups_of
from starsd_vllm.evaluate.rival import Fleet
from starsd_vllm.evaluate.routing import router
from starsd_vllm.evaluate.simulator.traffic import Answer
from starsd_vllm.evaluate.spool import Spool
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
