"""The client of a vLLM engine, which knows more of its requests than `DraftClient.open` takes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from starsd_vllm.client.access import Access, Admission
from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.client.ending import Ending, Spelling
from starsd_vllm.protocol.tokens import pack


class EngineClient(DraftClient):
    def __init__(
        self,
        endpoint: str | Sequence[str] | None,
        tokenizer: Any,
        *,
        num_in_lockstep: int = 1,
        spelling: Spelling = DraftClient._spelling,
        ending: Ending = DraftClient._ending,
        **options: Any,
    ) -> None:
        self._num_in_lockstep = num_in_lockstep
        self._spelling = spelling
        self._ending = ending
        super().__init__(endpoint, tokenizer, **options)

    def admit(self, tag: Hashable, tokens: Sequence[int], request: Admission) -> None:
        """Start a session. After a preemption, the tokens include the start of the answer."""
        self._begin(tag, pack(tokens), request)

    def resume(self, tag: Hashable, tokens: Sequence[int], began_at: float) -> None:
        """Start a session for what may be the rest of a request that began at that time."""
        num_cached = len(tokens) * self._options.share_prefixes
        request = Admission(num_cached, 0.0, Access.ALL, len(tokens), ending=self._ending)
        self.admit(tag, tokens, request._replace(began_at=began_at))
