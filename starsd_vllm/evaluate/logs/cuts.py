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

# Every reason for skipping cut text has these words. The verdict counts such records by them.
HAS_CUT = "has cut its text"
# Each logger's marker, with the reason that is given. All the markers have the word "truncated".
_MARKERS = {
    re.compile(r"\(litellm_truncated (?:skipped )?\d+ chars"): (
        f"LiteLLM {HAS_CUT}. Raise MAX_STRING_LENGTH_PROMPT_IN_DB there"
    ),
    re.compile(r"\.\.\.truncated by litellm|\[truncated by litellm\]"): (
        f"LiteLLM {HAS_CUT}. Use one of its loggers that keeps long text"
    ),
    re.compile("<truncated due to size exceeding limit>"): f"Langfuse {HAS_CUT}",
}
# No smaller limit is inferred, since very short texts such as labels are often of one length.
_MIN_INFERRED_LIMIT = 16
# If this many different texts all have the greatest length, that is hardly by chance.
_MIN_TEXTS_AT_LIMIT = 3


def check_unmarked(texts: Iterable[object]) -> None:
    """Raise UnusableError if one of these is a string with a logger's marker."""
    for text in texts:
        if isinstance(text, str) and "truncated" in text:
            for marker, reason in _MARKERS.items():
                if marker.search(text):
                    raise UnusableError(reason)


@dataclass
class MaxLogLen:
    """Finds the `--max-log-len` of one run of a server, from that run's lines in one file.

    A server states its flags as it starts, but a rotated log has lost that line. The limit then
    shows in the longest texts: several different ones have just that length, or one has as many ids
    as characters.
    """

    is_stated: bool = False  # whether the line with the server's flags has been seen
    stated_limit: int | None = None
    _longest: int = 0  # in characters or in ids
    _longest_texts: set[int] = field(default_factory=set)  # the hashes of texts of that length
    _has_as_many_ids: bool = False  # whether one of those has as many ids as characters

    def note(self, text: str, num_ids: int) -> None:
        """Take in a prompt or an answer, with the number of ids that were logged for it."""
        length = max(len(text), num_ids)
        if length > self._longest:
            self._longest = length
            self._longest_texts = set()
            self._has_as_many_ids = False
        if len(text) == self._longest and len(self._longest_texts) < _MIN_TEXTS_AT_LIMIT:
            self._longest_texts.add(hash(text))
            self._has_as_many_ids |= num_ids == len(text)

    def limit(self) -> int | None:
        """The length at which the server cut its texts, or None if it seems to have cut none."""
        if self.is_stated:
            return self.stated_limit
        is_limit = self._has_as_many_ids or len(self._longest_texts) >= _MIN_TEXTS_AT_LIMIT
        return self._longest if is_limit and self._longest >= _MIN_INFERRED_LIMIT else None


def check_within(limits: set[int | None], exchange: LoggedByVllm) -> None:
    """Raise UnusableError if a prompt or an answer has just the length of a server's limit."""
    texts = [exchange.prompt, *exchange.choices] if exchange.has_prompt else exchange.choices
    for text in texts:
        if len(text) in limits:
            raise UnusableError(
                f"vLLM {HAS_CUT} at a length of {len(text)}. Log without --max-log-len"
            )
