"""Chooses each session's draft: the service's guess, or the floor's match."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from starsd_vllm.client.floor import Floor
from starsd_vllm.client.matching import LONG_MATCH, MAX_MATCH, guess_wins
from starsd_vllm.client.session import Session, Source
from starsd_vllm.protocol.guesses import MARK, confidence_byte, is_complete, num_confident
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# A whole guess that starts this well seldom loses to a short match, so none is sought.
_CONFIDENT = confidence_byte(0.5)
# No guess reaches this far past its table's start.
_MAX_LAG_BYTES = 1024


class Rules(NamedTuple):
    """A guess is complete at k tokens, at this length, or where its chance falls below this."""

    max_len: int
    min_confidence: float
    trims: bool = False  # whether it also ends there, as it does if the user set the minimum
    mixes: bool = False  # as in `Welcome`. A confidence of 0 then ends a guess.

    @property
    def enough_match(self) -> int:
        """No step waits for a better draft than a match of this length."""
        return MAX_MATCH if self.mixes else LONG_MATCH


def choose(sessions: Iterable[Session], k: int, rules: Rules, floor: Floor | None) -> None:
    """Set each session's `draft`, `confidences`, `complete` and `source`."""
    length, min_confidence, trims = min(k, rules.max_len), rules.min_confidence, rules.trims
    size, mixes, enough_match = length * TOKEN_BYTES, rules.mixes, rules.enough_match
    engine = Source.ENGINE
    for session in sessions:
        _, start, tokens, confidences = session.table
        data, start = session.history.data, start * TOKEN_BYTES
        lag = len(data) - start
        # The first guess that begins with all that has been committed since the table was made.
        at = tokens.find(MARK + data[start:]) if 0 <= lag < _MAX_LAG_BYTES else -1
        if at % TOKEN_BYTES:
            tokens = confidences = b""
        else:
            at += TOKEN_BYTES + lag
            tokens, at = tokens[at : at + size].partition(MARK)[0], at // TOKEN_BYTES
            confidences = confidences[at : at + len(tokens) // TOKEN_BYTES]
        if not (complete := len(tokens) == size):
            tokens = tokens[: len(confidences) * TOKEN_BYTES]
            complete = is_complete(confidences, length, min_confidence)
        is_confident = complete and confidences[0] >= _CONFIDENT
        if mixes and (count := confidences.find(0)) >= 0:
            tokens, confidences = tokens[: count * TOKEN_BYTES], confidences[:count]
        if trims:
            count = num_confident(confidences, min_confidence)
            tokens, confidences = tokens[: count * TOKEN_BYTES], confidences[:count]
        session.source = session.table_source if tokens else engine
        if floor and (not is_confident or floor.may_match_long(session)):
            at_least = LONG_MATCH if is_confident else 1
            match = session.match = session.match or floor.match(session, k, at_least)
            complete = complete or match.length >= enough_match
            if not guess_wins(tokens, confidences, match, mixes):
                tokens, confidences, session.source = match.following, match.confidences, engine
        session.draft, session.confidences, session.complete = tokens, confidences, complete
