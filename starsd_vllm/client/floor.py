"""The drafts that an engine makes with no service, on the host. `matching` has the rule."""

from __future__ import annotations

from starsd_vllm.client.access import Access, joins_answers
from starsd_vllm.client.answers import Answers
from starsd_vllm.client.matching import MAX_MATCH, NO_MATCH, Match
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.session import Session
from starsd_vllm.protocol.tokens import TOKEN_BYTES


class Floor:
    def __init__(self, options: ClientOptions) -> None:
        self._reads_history = options.ngram
        self._answers = Answers() if options.scope else None

    def expire(self, horizon: float) -> None:
        """Forget the answers of the requests that began before then."""
        if self._answers:
            self._answers.expire(horizon)

    def may_match_long(self, session: Session) -> bool:
        return bool(self._answers) or (self._reads_history and session.history.has_long_match())

    def match(self, session: Session, k: int, at_least: int = 1) -> Match:
        best = session.history.match(k, at_least) if self._reads_history else NO_MATCH
        if self._answers and best.length < MAX_MATCH and Access.READS_ANSWERS in session.access:
            found = self._answers.match(session.history.data, k)
            if found.length > best.length and found.length >= at_least:
                return found
        return best

    def remember(self, session: Session) -> None:
        if self._answers and joins_answers(session.access, session.owner):
            history = session.history.data[: session.kept_len * TOKEN_BYTES]
            self._answers.add(history, session.prompt_len, session.began_at)
