"""The adapter for vLLM 0.22 to 0.33, which build it as a `custom_class` proposer.

These versions give a proposer a table of token ids, with one row for each request in the batch.
They give no request ids, and do not say when a request starts or ends. Rows move and are reused,
and a request may sit out some steps. So `RequestRows` recognises each request by its tokens: a row
belongs to a known request if it begins with that request's history, and the rest is short enough
to be newly sampled.

Whole histories are compared. Anything less could mistake a new request for one that has finished,
and then draft from that other request's text. The comparison is a `memcmp` of 4 bytes for each
token in the KV cache.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.client.draft_client import EngineClient
from starsd_vllm.client.pool import Prefixes
from starsd_vllm.engine.settings import check_version, read_settings
from starsd_vllm.engine.startup import FaultLog, log_blocking, read_setup, start_client
from starsd_vllm.engine.versions import has_speculators, vllm_version, wrong_adapter
from starsd_vllm.errors import StarSDError
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# A request that is absent from a batch may not have finished, so its session stays open for this
# many steps. If the request comes back later than that, it gets a new session.
MAX_ABSENT_STEPS = 8


@dataclass(slots=True, eq=False)
class _Request:
    """A request that we have recognised."""

    tag: int  # The name of its session in the client.
    history: bytearray  # Its tokens so far, packed.
    seen_step: int  # The last step whose batch it was in.
    began_at: float  # By `time.monotonic`.

    @property
    def length(self) -> int:
        return len(self.history) // TOKEN_BYTES


class RequestRows:
    """Follows requests through vLLM's rows, and keeps a session of the client open for each."""

    def __init__(
        self, client: EngineClient, k: int, vocab_size: int, has_scope: bool = False
    ) -> None:
        self._client = client
        self._k = k
        # For each token that a step has sampled, a row may have this many that we have not seen.
        # They pile up because vLLM skips the proposer while any request is within k tokens of the
        # length limit. But unseen tokens may also be a next turn's prompt, which must not be stored
        # as an answer. So with a scope, a row may have only its sampled tokens.
        self._max_unseen = 1 if has_scope else (k + 2) * (k + 1)
        # With a scope, this has the start time of each request that has left the batch, by its
        # history. A row that continues such a history may be the same request, which must not
        # escape a `forget` by passing for a new one.
        self._lost = Prefixes[float]() if has_scope else None
        self._vocab_size = vocab_size
        self._last_rows: list[_Request] = []
        self._requests: dict[int, _Request] = {}
        self._tags = itertools.count()
        self._step = 0

    def propose(
        self,
        sampled: Sequence[Sequence[int]],
        lengths: NDArray[np.int32],
        tokens: NDArray[np.int32],
    ) -> list[list[int]]:
        """Return a draft for each row.

        `sampled` has each row's newly sampled tokens. `tokens` is [max_num_seqs, max_model_len],
        and `lengths` says how many of each row's tokens are committed.
        """
        self._step += 1
        row_lens = lengths[: len(sampled)].tolist()
        requests = self._recognise([len(ids) for ids in sampled], row_lens, tokens)
        new_tokens = {}
        for row, (request, length) in enumerate(zip(requests, row_lens, strict=True)):
            if sampled[row]:  # A row that is still in prefill has sampled nothing.
                new = tokens[row, request.length : length]
                new_tokens[request.tag] = new.tolist()
                request.history += new.tobytes()
        drafts = self._client.propose(new_tokens, self._k) if new_tokens else {}
        if len(self._requests) > len(requests):
            self._release(seen_before=self._step - MAX_ABSENT_STEPS)
        results = []
        for request, length in zip(requests, row_lens, strict=True):
            max_draft_len = max(0, tokens.shape[1] - length - 1)
            draft = drafts.get(request.tag, [])[:max_draft_len]
            results.append(draft if draft and max(draft) < self._vocab_size else [])
        return results

    def clear(self) -> None:
        """Release every session, so that the next step opens each row's anew."""
        self._last_rows = []
        self._release(seen_before=self._step + 1)

    def _recognise(
        self, num_sampled: list[int], row_lens: list[int], tokens: NDArray[np.int32]
    ) -> list[_Request]:
        """Return each row's request. A row that continues no known request gets a new one."""

        def claim(request: _Request, row: int) -> bool:
            """Mark the request as seen if it has no row yet, and this row continues it."""
            if request.seen_step == self._step:
                return False
            end = request.length
            num_unseen = row_lens[row] - end
            if not num_sampled[row] <= num_unseen <= num_sampled[row] * self._max_unseen:
                return False
            if request.history != tokens[row, :end].data:
                return False
            request.seen_step = self._step
            return True

        # Most requests keep their rows. The others have moved, have come back, or are new.
        num_rows = len(row_lens)
        by_row = {
            row: request
            for row, request in enumerate(self._last_rows[:num_rows])
            if claim(request, row)
        }
        if len(by_row) < num_rows:
            absent = [each for each in self._requests.values() if each.seen_step != self._step]
            for row in range(num_rows):
                if row not in by_row:
                    moved = next((each for each in absent if claim(each, row)), None)
                    if moved:
                        by_row[row] = moved
            self._note_lost(each for each in absent if each.seen_step != self._step)
            for row in range(num_rows):
                if row not in by_row:
                    by_row[row] = self._open(tokens[row, : row_lens[row] - num_sampled[row]])
        self._last_rows = [by_row[row] for row in range(num_rows)]
        return self._last_rows

    def _open(self, tokens: NDArray[np.int32]) -> _Request:
        """Open a session. If its tokens continue a lost request, it gets that one's start time."""
        history = bytearray(tokens.data)
        lost_began_at = self._lost.take_longest(memoryview(history)) if self._lost else None
        began_at = lost_began_at or time.monotonic()
        request = _Request(next(self._tags), history, seen_step=self._step, began_at=began_at)
        self._requests[request.tag] = request
        if lost_began_at:
            self._client.resume(request.tag, tokens.tolist(), lost_began_at)
        else:
            self._client.open(request.tag, tokens.tolist())
        return request

    def _note_lost(self, requests: Iterable[_Request]) -> None:
        if self._lost:
            for request in requests:
                self._lost.put(request.history, request.began_at)

    def _release(self, seen_before: int) -> None:
        """Release the requests that were last seen before this step."""
        gone = [each for each in self._requests.values() if each.seen_step < seen_before]
        self._note_lost(gone)
        for request in gone:
            del self._requests[request.tag]
            self._client.release(request.tag)


class RemoteProposer:
    """The proposer for vLLM 0.22 to 0.33, which each of vLLM's workers builds.

    Select it with `{"method": "custom_class", "model": "starsd_vllm.RemoteProposer"}`.
    """

    def __init__(self, vllm_config: Any) -> None:
        if has_speculators():
            raise wrong_adapter()
        from vllm.distributed import get_tp_group

        spec = vllm_config.speculative_config
        model = vllm_config.model_config
        # Every rank checks the settings, so that a mistake stops all of them alike.
        _, options = read_settings(spec, vllm_config.additional_config)
        check_version(options, vllm_version(), has_lora=vllm_config.lora_config is not None)
        if model.enable_prompt_embeds:
            raise StarSDError(
                "With --enable-prompt-embeds, this vLLM would show us one request's tokens as "
                "another's. Leave it out, or use vLLM 0.35 or later."
            )
        self._group = get_tp_group()
        # Only the first rank drafts. vLLM uses that rank's drafts, except under
        # `external_launcher`, where each rank uses its own result.
        backend = vllm_config.parallel_config.distributed_executor_backend
        self._broadcasts = backend == "external_launcher"
        self._faults = FaultLog()
        self._rows: RequestRows | None = None
        if self._group.rank_in_group == 0:
            setup = read_setup(vllm_config)
            k = spec.num_speculative_tokens
            log_blocking("the mailbox needs vLLM 0.34 or later")
            client = start_client(setup)
            self._rows = RequestRows(
                client, k, setup.vocab_size, has_scope=bool(setup.options.scope)
            )

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to load, since the draft model runs in the service."""

    def propose(
        self,
        sampled_token_ids: list[list[int]],
        num_tokens_no_spec: Any,
        token_ids_cpu: Any,
        slot_mappings: Any = None,
    ) -> list[list[int]]:
        """Return a draft for each row. After a fault in our code, all of the drafts are empty."""
        drafts: list[list[int]] = [[] for _ in sampled_token_ids]
        if self._rows is not None:
            try:
                drafts = self._rows.propose(sampled_token_ids, num_tokens_no_spec, token_ids_cpu)
            except Exception as error:
                self._faults.report(error)
                with contextlib.suppress(Exception):
                    self._rows.clear()
        if self._broadcasts:
            drafts = self._group.broadcast_object(drafts, src=0)
        return drafts
