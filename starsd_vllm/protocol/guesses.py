"""Guesses: continuations of a history. A row is n token ids and then n bytes of confidence.

A confidence is the chance, out of 255, that a token is accepted if those before it were.
"""

from __future__ import annotations

from collections.abc import Sequence

from starsd_vllm.protocol.tokens import TOKEN_BYTES, pack


def confidence_byte(probability: float) -> int:
    # Written so that NaN gives 0.
    return round(min(probability, 1) * 255) if probability > 0 else 0


def pack_row(tokens: Sequence[int], confidences: bytes | bytearray) -> bytes:
    return pack(tokens) + confidences


def find(rows: list[bytes], committed: bytes | bytearray, k: int) -> tuple[bytes, bytes]:
    """Up to k tokens that follow `committed` in the first row that has any, with confidences."""
    skipped = len(committed)
    for row in rows:
        if row.startswith(committed):
            end = len(row) // (TOKEN_BYTES + 1) * TOKEN_BYTES
            if end > skipped:
                stop = skipped + k * TOKEN_BYTES
                tokens = row[skipped : stop if stop < end else end]
                first = end + skipped // TOKEN_BYTES
                return tokens, row[first : first + len(tokens) // TOKEN_BYTES]
    return b"", b""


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
