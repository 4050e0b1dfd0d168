"""Recognises text that a logger has cut.

The starts of requests are more alike than the rest, so cut text would promise a gain that the whole
text lacks. LiteLLM and Langfuse leave a marker where they cut. vLLM's `--max-log-len N` leaves
none: it keeps the first N characters of each text, and the first N ids of each list.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from starsd_vllm.evaluate.logs.exchange import LoggedByVllm, UnusableError

# Each reason for skipping cut text has these words, by which the verdict counts them.
HAS_CUT = "has cut its text"
_MARKERS = {
    re.compile(r"\(litellm_truncated (?:skipped )?\d+ chars"): (
        f"LiteLLM {HAS_CUT}. Raise MAX_STRING_LENGTH_PROMPT_IN_DB there"
    ),
    re.compile(r"\.\.\.truncated by litellm|\[truncated by litellm\]"): (
        f"LiteLLM {HAS_CUT}. Use one of its loggers that keeps long text"
    ),
    re.compile("<truncated due to size exceeding limit>"): f"Langfuse {HAS_CUT}",
}
# Whole texts are often of one length if they are shorter than this, as labels are.
_MIN_INFERRED_LIMIT = 16
# So many different texts are hardly all the longest by chance.
_MIN_TEXTS_AT_LIMIT = 3


def check_unmarked(texts: Iterable[object]) -> None:
    """Raise if one of these is a text with a logger's marker."""
    for text in texts:
        if isinstance(text, str) and "truncated" in text:
            for marker, reason in _MARKERS.items():
                if marker.search(text):
                    raise UnusableError(reason)


@dataclass
class Lengths:
    """What one run of a server shows of its `--max-log-len`, within one file.

    The server states its flags as it starts, but a rotated log has lost that line. Then the limit
    shows in the longest text: several different texts have just that length, or one has as many
    ids as characters.
    """

    is_stated: bool = False
    stated_limit: int | None = None
    _longest: int = 0  # in characters or in ids
    _longest_texts: set[int] = field(default_factory=set)  # by their hashes
    _has_as_many_ids: bool = False

    def note(self, text: str, num_ids: int) -> None:
        length = max(len(text), num_ids)
        if length > self._longest:
            self._longest = length
            self._longest_texts = set()
            self._has_as_many_ids = False
        if len(text) == self._longest and len(self._longest_texts) < _MIN_TEXTS_AT_LIMIT:
            self._longest_texts.add(hash(text))
            self._has_as_many_ids |= num_ids == len(text)

    def limit(self) -> int | None:
        if self.is_stated:
            return self.stated_limit
        is_limit = self._has_as_many_ids or len(self._longest_texts) >= _MIN_TEXTS_AT_LIMIT
        return self._longest if is_limit and self._longest >= _MIN_INFERRED_LIMIT else None


def check_within(limits: set[int | None], exchange: LoggedByVllm) -> None:
    """Raise if its prompt or its answer has just the length at which a server cut its log."""
    texts = [exchange.prompt, *exchange.choices] if exchange.has_prompt else exchange.choices
    for text in texts:
        if len(text) in limits:
            raise UnusableError(
                f"vLLM {HAS_CUT} at a length of {len(text)}. Log without --max-log-len"
            )
