"""Which engine gets a conversation. It stays there, and every contender sees the same choice."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable

from starsd_vllm.protocol.tokens import TOKEN_BYTES

ROUND_ROBIN = "round-robin"
PREFIX = "prefix"
# It is given each conversation's first prompt, packed, and its count of answers.
Router = Callable[[bytes, int], int]

# An engine with a matching prefix is passed over once it has had this many times the mean of the
# answers, and this many more.
MAX_IMBALANCE = 1.25
SLACK = 32
MAX_PREFIXES = 1 << 18
_LENGTHS = sorted({int(8 * 1.2**power) * TOKEN_BYTES for power in range(72)})


def router(routing: str, num_engines: int) -> Router:
    if routing == PREFIX:
        return _ByPrefix(num_engines)
    turns = itertools.cycle(range(num_engines))
    return lambda prompt, num_answers: next(turns)


class _ByPrefix:
    """To an engine that has seen the longest prefix, if that is half of the prompt or more."""

    def __init__(self, num_engines: int) -> None:
        self._loads = [0] * num_engines
        self._seen: dict[tuple[int, int], int] = {}  # by length and checksum: a bit for each engine

    def __call__(self, prompt: bytes, num_answers: int) -> int:
        loads = self._loads
        engines = range(len(self._loads))
        lengths = [size for size in _LENGTHS if size < len(prompt) <= 2.4 * size] + [len(prompt)]
        shorter = [size for size in _LENGTHS if size < lengths[0]]
        keys = [(size, zlib.crc32(prompt[:size])) for size in shorter + lengths]
        most = MAX_IMBALANCE * sum(loads) / len(loads) + SLACK
        matches = (
            [each for each in engines if self._seen.get(key, 0) >> each & 1 and loads[each] <= most]
            for key in reversed(keys[len(shorter) :])
        )
        engine = min(next(filter(None, matches), engines), key=loads.__getitem__)
        loads[engine] += num_answers
        if len(self._seen) > MAX_PREFIXES:
            self._seen = dict(itertools.islice(self._seen.items(), MAX_PREFIXES // 2, None))
        for key in keys:
            self._seen[key] = self._seen.pop(key, 0) | 1 << engine
        return engine
