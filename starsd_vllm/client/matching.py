"""The rule for an engine's own drafts, which the host's code and the device's kernels share.

A match is an earlier place where the history's last tokens occurred, in the history itself or in
the engine's recent answers. The longest match wins, then the history's own, then the latest.
What followed it is the draft.
"""

from __future__ import annotations

from typing import NamedTuple

from starsd_vllm.protocol.messages import MAX_DRAFT_LEN
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# Longer matches count as this long. In replays of chat, SQL and tool calls, 12 did as well.
MAX_MATCH = 16
# A match of this many tokens predicts as well as a draft model, so no step waits for a better one.
LONG_MATCH = 6
# In the same replays, a match of n tokens went on with a chance of about n / (n + 3).
EVEN_ODDS_MATCH = 3
# One that reaches MAX_MATCH is often far longer, and went on as if it had this many tokens more.
UNSEEN_MATCH = 24
# A service that mixes has seen most matches too, so its guess counts this many times its chance.
MIXED_ADVANTAGE = 4

_LENGTHS = (n + UNSEEN_MATCH * (n >= MAX_MATCH) for n in range(MAX_MATCH + MAX_DRAFT_LEN))
_CONFIDENCES = bytes(255 * n // (n + EVEN_ODDS_MATCH) for n in _LENGTHS)


class Match(NamedTuple):
    length: int
    following: bytes

    @property
    def confidences(self) -> bytes:
        """Each token that is accepted makes the match longer."""
        return _CONFIDENCES[self.length : self.length + len(self.following) // TOKEN_BYTES]


NO_MATCH = Match(0, b"")


def common_suffix(tail: bytes | bytearray, text: bytearray, end: int) -> int:
    """How many of the tail's last tokens come just before byte `end` of the text."""
    size = min(len(tail), end)
    # Read this way, the last token is the lowest digits.
    difference = int.from_bytes(tail[-size:], "big") ^ int.from_bytes(text[end - size : end], "big")
    num_bits = (difference & -difference).bit_length() - 1 if difference else 8 * size
    return num_bits // (8 * TOKEN_BYTES)


def num_common(draft: bytes, tokens: bytes | bytearray) -> int:
    """How many of their first tokens are the same."""
    size = min(len(draft), len(tokens))
    difference = int.from_bytes(draft[:size]) ^ int.from_bytes(tokens[:size])
    return (8 * size - difference.bit_length()) // (8 * TOKEN_BYTES)


def guess_wins(tokens: bytes, confidences: bytes, match: Match, mixes: bool) -> bool:
    """Whether the service's guess is likelier than the match, at the token where they part."""
    if tokens.startswith(match.following):
        return True
    for at, confidence in enumerate(confidences):
        if not match.following.startswith(tokens[: (at + 1) * TOKEN_BYTES]):
            return confidence * (MIXED_ADVANTAGE if mixes else 1) >= _CONFIDENCES[match.length + at]
    return False  # the match says the same, and more
