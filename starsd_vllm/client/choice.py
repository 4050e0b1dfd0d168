"""Chooses each session's draft on the host, and says whether a wait could improve it.

The service's guess is looked up in the session's table, and a client's prediction may replace it.
The drafter then weighs that guess, as one opinion, against its own n-gram matches. In the mailbox
step, kernels make the same choice on the GPU.
"""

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

# Packed tokens, and a byte of confidence for each.
_Guess = tuple[bytes, bytes]
_NO_GUESS: _Guess = b"", b""
# No guess reaches this far past its table's start, so a table that is further behind is useless.
_MAX_LAG_BYTES = 1024


class Rules(NamedTuple):
    """When a guess that has fewer than k tokens is complete, so that no step waits for more."""

    max_len: int  # The service sends no longer guess.
    min_confidence: float  # The service stops once the chance of the whole guess is below this.
    trims: bool = False  # Drafts are also cut at `min_confidence`, because the user has set it.


def choose(sessions: Iterable[Session], k: int, rules: Rules, drafter: Drafter | None) -> None:
    """Set each session's `draft`, `confidences`, `complete` and `origin`.

    Without a drafter, each draft is simply the guess.
    """
    sessions = list(sessions)
    max_len = min(k, rules.max_len)
    min_confidence = rules.min_confidence
    guesses = [_NO_GUESS if s.table is NO_TABLE else _find_guess(s, max_len) for s in sessions]
    predicted = _use_predictions(sessions, guesses, k)
    if drafter:
        drafts = drafter.draft([session.slot for session in sessions], k, guesses)
    else:
        drafts = [(*guess, ORIGINS.index(Origin.MODEL)) for guess in guesses]

    for session, guess, draft in zip(sessions, guesses, drafts, strict=True):
        _, guess_confidences = guess
        tokens, confidences, origin = draft
        if session in predicted:
            complete = predicted[session]
        elif len(guess_confidences) == max_len:
            complete = True
        elif guess_confidences:
            complete = is_complete(guess_confidences, max_len, min_confidence)
        else:
            complete = False
        # No step waits for a better draft than a whole one of which the drafter is sure.
        session.complete = complete or (len(confidences) == k and min(confidences) >= SURE)
        if rules.trims:
            count = num_confident(confidences, min_confidence)
            tokens = tokens[: count * TOKEN_BYTES]
            confidences = confidences[:count]
        session.draft = tokens
        session.confidences = confidences
        session.origin = ORIGINS[origin] if tokens else Origin.ENGINE
        if session in predicted and session.origin is Origin.MODEL:
            session.origin = Origin.ENGINE  # The drafter took the prediction for a service's guess.


def _use_predictions(sessions: list[Session], guesses: list[_Guess], k: int) -> dict[Session, bool]:
    """Replace a session's entry in `guesses` by its prediction, if that is trusted or has no rival.

    Return the sessions whose guesses were replaced, each with whether its prediction is trusted.
    """
    predicted = {}
    for row, session in enumerate(sessions):
        if not session.prediction:
            continue
        tokens, confidences = session.prediction.guess(k)
        is_trusted = session.prediction.run >= TRUSTED_RUN
        service_tokens, _ = guesses[row]
        if tokens and (is_trusted or not service_tokens):
            guesses[row] = tokens, confidences
            predicted[session] = is_trusted
    return predicted


def _find_guess(session: Session, max_len: int) -> _Guess:
    """Find the table's first guess that foresaw all tokens committed since the table was made.

    Return the rest of that guess, up to `max_len` tokens. `protocol/guesses.py` has the format.
    """
    _, table_start, tokens, confidences = session.table
    history = session.history
    start_byte = table_start * TOKEN_BYTES
    lag_bytes = len(history) - start_byte
    if not 0 <= lag_bytes < _MAX_LAG_BYTES:
        return _NO_GUESS
    mark_byte = tokens.find(MARK + history[start_byte:])
    if mark_byte < 0 or mark_byte % TOKEN_BYTES:
        return _NO_GUESS
    first_byte = mark_byte + TOKEN_BYTES + lag_bytes  # after the mark and the committed tokens
    tokens = tokens[first_byte : first_byte + max_len * TOKEN_BYTES].partition(MARK)[0]
    first = first_byte // TOKEN_BYTES
    confidences = confidences[first : first + len(tokens) // TOKEN_BYTES]
    return tokens[: len(confidences) * TOKEN_BYTES], confidences
