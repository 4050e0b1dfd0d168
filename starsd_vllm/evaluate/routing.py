"""Chooses the engine that gets a conversation, as a load balancer would.

A conversation stays on its engine. The choice depends only on the log, so it is the same for every
contender.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable

from starsd_vllm.protocol.tokens import TOKEN_BYTES

ROUND_ROBIN = "round-robin"
PREFIX = "prefix"

# Takes a conversation's first prompt, packed, and its number of answers. Returns an engine's index.
Router = Callable[[bytes, int], int]

# An engine's load is the number of answers that it has had. An engine with a matching prefix is
# passed over once its load exceeds MAX_IMBALANCE times the mean load, plus SLACK.
MAX_IMBALANCE = 1.25
SLACK = 32
# Beyond this many prefixes, the router forgets the half that it has not seen for longest.
MAX_PREFIXES = 1 << 18
# The sizes, in bytes, at which prefixes are compared. Each is about 1.2 times the one before.
_PREFIX_SIZES = sorted({int(8 * 1.2**power) * TOKEN_BYTES for power in range(72)})
# A prefix counts as a match if the prompt is at most this many times as long. That is half of the
# prompt, rounded down to one of the sizes above.
_MAX_PROMPT_OVER_PREFIX = 2.4

# A prefix's size and checksum.
_Prefix = tuple[int, int]


def router(routing: str, num_engines: int) -> Router:
    """Make a new router. `routing` is ROUND_ROBIN or PREFIX."""
    if routing == PREFIX:
        return _PrefixRouter(num_engines)
    engines = itertools.cycle(range(num_engines))
    return lambda prompt, num_answers: next(engines)


class _PrefixRouter:
    """Sends a prompt to the least loaded of the engines that have seen its longest prefix.

    A prefix counts only if it is about half of the prompt or more. A prompt without such a prefix
    goes to the least loaded engine of all.
    """

    def __init__(self, num_engines: int) -> None:
        self._loads = [0] * num_engines
        # For each prefix, a bit for each engine that has seen it. The most recent prefix is last.
        self._seen: dict[_Prefix, int] = {}

    def __call__(self, prompt: bytes, num_answers: int) -> int:
        sizes = [size for size in _PREFIX_SIZES if size < len(prompt)] + [len(prompt)]
        prefixes = [(size, zlib.crc32(prompt[:size])) for size in sizes]
        engine = min(self._candidates(prefixes, len(prompt)), key=self._loads.__getitem__)
        self._loads[engine] += num_answers
        self._remember(prefixes, engine)
        return engine

    def _candidates(self, prefixes: list[_Prefix], prompt_size: int) -> list[int]:
        """The engines to choose from, for a prompt with these prefixes, shortest first."""
        loads = self._loads
        engines = list(range(len(loads)))
        max_load = MAX_IMBALANCE * sum(loads) / len(loads) + SLACK
        for size, checksum in reversed(prefixes):
            if prompt_size > _MAX_PROMPT_OVER_PREFIX * size:
                break
            seen_by = self._seen.get((size, checksum), 0)
            matching = [each for each in engines if seen_by >> each & 1 and loads[each] <= max_load]
            if matching:
                return matching
        return engines

    def _remember(self, prefixes: list[_Prefix], engine: int) -> None:
        if len(self._seen) > MAX_PREFIXES:
            self._seen = dict(itertools.islice(self._seen.items(), MAX_PREFIXES // 2, None))
        for prefix in prefixes:
            self._seen[prefix] = self._seen.pop(prefix, 0) | 1 << engine
