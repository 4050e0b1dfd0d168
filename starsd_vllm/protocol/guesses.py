"""The layout of a table of guesses. A guess is the service's continuation of a history.

A session's table has all its guesses in one string of packed token ids, with a mark before each:

    MARK the cat sat MARK the dog MARK a cat

So one search, for the mark and the tokens that a step has committed, finds the guess that foresaw
that step. A second string has one byte of confidence for each id and mark. It is the chance, out of
255, that the token is accepted if those before it were.
"""

from __future__ import annotations

from collections.abc import Iterable

from starsd_vllm.protocol.tokens import pack

# A real id's highest byte is 0, so the mark's bytes occur nowhere else, not even across two ids.
MARK_ID = 0xFEFFFFFF
MARK = pack([MARK_ID])


def join(guesses: Iterable[tuple[bytes, bytes]]) -> tuple[bytes, bytes]:
    """Build a table's two strings from each guess's tokens and confidences."""
    all_tokens = []
    all_confidences = []
    for tokens, confidences in guesses:
        all_tokens.append(MARK + tokens)
        all_confidences.append(b"\0" + confidences)
    return b"".join(all_tokens), b"".join(all_confidences)


def num_confident(confidences: bytes | bytearray, min_confidence: float) -> int:
    """How many tokens come before the chance of accepting them all falls below the minimum."""
    chance = 1.0
    for count, confidence in enumerate(confidences):
        chance *= confidence / 255
        if chance < min_confidence:
            return count
    return len(confidences)


def is_complete(confidences: bytes | bytearray, k: int, min_confidence: float) -> bool:
    """Whether a guess has k tokens, or has reached a token that is too unlikely to draft.

    Both ends go by this rule, so that an engine never waits for a token that is not coming.
    """
    return len(confidences) >= k or num_confident(confidences, min_confidence) < len(confidences)
