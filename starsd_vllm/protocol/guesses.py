"""Guesses: continuations of a history.

A session's table has all its guesses in one string of token ids, with a mark before each. A second
string has a byte of confidence for each id and mark: the chance, out of 255, that the token is
accepted if those before it were. So one search finds the guess that foresaw a step's outcome.
"""

from __future__ import annotations

from collections.abc import Iterable

from starsd_vllm.protocol.tokens import pack

# A real id's last byte is 0, so these bytes occur nowhere else, not even across two ids.
MARK_ID = 0xFEFFFFFF
MARK = pack([MARK_ID])


def join(guesses: Iterable[tuple[bytes, bytes]]) -> tuple[bytes, bytes]:
    """A table, from each guess's tokens and confidences."""
    marked = [(MARK + tokens, b"\0" + confidences) for tokens, confidences in guesses]
    return b"".join(each[0] for each in marked), b"".join(each[1] for each in marked)


def num_confident(confidences: bytes | bytearray, min_confidence: float) -> int:
    """How many tokens come before the chance of accepting them all falls below the minimum."""
    chance = 1.0
    for count, confidence in enumerate(confidences):
        chance *= confidence / 255
        if chance < min_confidence:
            return count
    return len(confidences)


def is_complete(confidences: bytes | bytearray, k: int, min_confidence: float) -> bool:
    """Both ends use this, so that an engine never waits for a token that is not coming."""
    return len(confidences) >= k or num_confident(confidences, min_confidence) < len(confidences)
