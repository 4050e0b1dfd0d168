"""Finds where an answer ends for its user.

A step commits every token that the target accepts, and vLLM cuts the answer afterwards: its
scheduler at a stop token or the length limit, and its frontend, some steps later, at a stop string.
What comes after the cut was never received, and so is never kept.
"""

from __future__ import annotations

from typing import NamedTuple

from starsd_vllm.protocol.messages import MAX_HISTORY_LEN
from starsd_vllm.protocol.tokens import TOKEN_BYTES, unpack

# What a token reads as if it holds only part of a character.
_PART = "\N{REPLACEMENT CHARACTER}"


class Ending(NamedTuple):
    """How a request asks to end."""

    max_len: int = MAX_HISTORY_LEN  # of its history
    stop_ids: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()
    skips_special: bool = True  # special tokens add nothing to its text


class Spelling(NamedTuple):
    """What each token adds to a text. Without it, any token may complete a stop string."""

    texts: tuple[str, ...] = ()
    special_ids: frozenset[int] = frozenset()


class AnswerEnd:
    """Reads an answer as it grows. As in vLLM's `token_ids`, the token that stops it counts."""

    __slots__ = ("_ending", "_num_read", "_tail", "length")

    def __init__(self, ending: Ending, prompt_len: int) -> None:
        self.length: int | None = None  # of the history at the end, once that has come
        self._ending = ending
        self._num_read = prompt_len
        self._tail = ""  # the answer's last characters, with which a stop string may begin

    def read(self, history: bytearray, spelling: Spelling) -> None:
        """Take in the tokens that are new."""
        if self.length is not None:
            return
        max_len, stop_ids, stops, _ = self._ending
        first = self._num_read
        tokens = unpack(history[self._num_read * TOKEN_BYTES :])
        self._num_read += len(tokens)
        if stops or self._num_read >= max_len or not stop_ids.isdisjoint(tokens):
            for length, token in enumerate(tokens, first + 1):
                if length >= max_len or token in stop_ids or self._may_stop(token, spelling):
                    self.length = length
                    return

    def _may_stop(self, token: int, spelling: Spelling) -> bool:
        """Whether this token may complete a stop string. Where it cannot tell, it says yes."""
        stops = self._ending.stops
        if not stops or (self._ending.skips_special and token in spelling.special_ids):
            return False
        if token >= len(spelling.texts):
            return True
        text = self._tail + spelling.texts[token]
        self._tail = text[-max(map(len, stops)) :]
        return any(stop in text or (_PART in text and not stop.isascii()) for stop in stops)
