"""Gives each session its draft. The service's guess is one opinion for the drafter."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from starsd_vllm.client.session import ORIGINS, Origin, Session
from starsd_vllm.drafting.host import Drafter
from starsd_vllm.drafting.mixer import SURE
from starsd_vllm.drafting.prediction import TRUSTED_RUN
from starsd_vllm.protocol.columns import NO_TABLE
from starsd_vllm.protocol.guesses import MARK, is_complete, num_confident
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# No guess reaches this far past its table's start.
_MAX_LAG_BYTES = 1024
_NO_GUESS = b"", b""


class Rules(NamedTuple):
    """A guess is complete at k tokens, at this length, or where its chance falls below this."""

    max_len: int
    min_confidence: float
    trims: bool = False  # whether a draft also ends there, as it does if the user set the minimum


def choose(sessions: Iterable[Session], k: int, rules: Rules, drafter: Drafter | None) -> None:
    """Set each session's `draft`, `confidences`, `complete` and `origin`."""
    sessions = list(sessions)
    length = min(k, rules.max_len)
    least = rules.min_confidence
    guesses = [_NO_GUESS if s.table is NO_TABLE else _guess(s, length) for s in sessions]
    predicted = _add_predictions(sessions, guesses, k)
    if drafter:
        drafts = drafter.draft([session.slot for session in sessions], k, guesses)
    else:
        drafts = [(*guess, ORIGINS.index(Origin.MODEL)) for guess in guesses]
    for session, (_, guessed), (tokens, chances, origin) in zip(
        sessions, guesses, drafts, strict=True
    ):
        session.complete = (
            predicted[session]
            if session in predicted
            else len(guessed) == length or bool(guessed and is_complete(guessed, length, least))
        ) or (len(chances) == k and min(chances) >= SURE)
        if rules.trims:
            count = num_confident(chances, least)
            tokens = tokens[: count * TOKEN_BYTES]
            chances = chances[:count]
        session.draft = tokens
        session.confidences = chances
        session.origin = ORIGINS[origin] if tokens else Origin.ENGINE
        if session in predicted and session.origin is Origin.MODEL:
            session.origin = Origin.ENGINE


def _add_predictions(
    sessions: list[Session], guesses: list[tuple[bytes, bytes]], k: int
) -> dict[Session, bool]:
    """Put them in the place of weaker guesses. Return those sessions, and whether it is trusted."""
    predicted = {}
    for row, session in enumerate(sessions):
        if session.prediction and (guess := session.prediction.guess(k))[0]:
            is_trusted = session.prediction.run >= TRUSTED_RUN
            if is_trusted or not guesses[row][0]:
                guesses[row] = guess
                predicted[session] = is_trusted
    return predicted


def _guess(session: Session, length: int) -> tuple[bytes, bytes]:
    """The first that begins with all that has been committed since its table was made."""
    _, start, tokens, confidences = session.table
    data = session.history
    start = start * TOKEN_BYTES
    lag = len(data) - start
    at = tokens.find(MARK + data[start:]) if 0 <= lag < _MAX_LAG_BYTES else -1
    if at % TOKEN_BYTES:
        return _NO_GUESS
    at += TOKEN_BYTES + lag
    tokens = tokens[at : at + length * TOKEN_BYTES].partition(MARK)[0]
    at = at // TOKEN_BYTES
    confidences = confidences[at : at + len(tokens) // TOKEN_BYTES]
    return tokens[: len(confidences) * TOKEN_BYTES], confidences
