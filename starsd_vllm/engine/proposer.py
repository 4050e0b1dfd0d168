"""Recognises requests by their tokens, since vLLM to 0.33 gives a proposer no request ids.

Whole histories are compared. Anything less could take a new request for one that has finished, and
draft it that one's text. The cost is a `memcmp` of what the KV cache holds: 4 bytes a token.

The adapter for vLLM 0.22 to 0.33.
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

# Being absent from a batch does not mean finished. A request that comes back later is new to us.
MAX_ABSENT_STEPS = 8


@dataclass(slots=True, eq=False)
class _Request:
    tag: int
    history: bytearray
    seen_step: int
    began_at: float

    @property
    def length(self) -> int:
        return len(self.history) // TOKEN_BYTES


class RequestRows:
    def __init__(
        self, client: EngineClient, k: int, vocab_size: int, has_scope: bool = False
    ) -> None:
        self._client = client
        self._k = k
        # vLLM skips the proposer while any request is within k tokens of the length limit.
        # But unseen tokens may also be a next turn's prompt, which a scope must not keep.
        self._max_unseen = 1 if has_scope else (k + 2) * (k + 1)
        # With a scope: when the requests began that we have lost sight of. A row that goes on from
        # one may be that request, and must not escape a `forget` by passing for a new one.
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
        self._step += 1
        sizes = lengths[: len(sampled)].tolist()
        requests = self._recognise([len(ids) for ids in sampled], sizes, tokens)
        new_tokens = {}
        for row, (request, length) in enumerate(zip(requests, sizes, strict=True)):
            if sampled[row]:  # else its prompt is still being read
                new = tokens[row, request.length : length]
                new_tokens[request.tag] = new.tolist()
                request.history += new.tobytes()
        drafts = self._client.propose(new_tokens, self._k) if new_tokens else {}
        if len(self._requests) > len(requests):
            self._release(self._step - MAX_ABSENT_STEPS)
        results = []
        for request, length in zip(requests, sizes, strict=True):
            draft = drafts.get(request.tag, [])[: max(0, tokens.shape[1] - length - 1)]
            results.append(draft if draft and max(draft) < self._vocab_size else [])
        return results

    def clear(self) -> None:
        self._last_rows = []
        self._release(self._step + 1)

    def _recognise(
        self, num_sampled: list[int], sizes: list[int], tokens: NDArray[np.int32]
    ) -> list[_Request]:
        def claim(request: _Request, row: int) -> bool:
            end = request.length
            if (
                request.seen_step == self._step
                or not num_sampled[row] <= sizes[row] - end <= num_sampled[row] * self._max_unseen
                or request.history != tokens[row, :end].data
            ):
                return False
            request.seen_step = self._step
            return True

        # Most requests keep their rows. The others have moved, come back, or are new.
        kept = {
            row: request
            for row, request in enumerate(self._last_rows[: len(sizes)])
            if claim(request, row)
        }
        if len(kept) < len(sizes):
            others = [r for r in self._requests.values() if r.seen_step != self._step]
            for row in range(len(sizes)):
                if row not in kept and (moved := next((r for r in others if claim(r, row)), None)):
                    kept[row] = moved
            self._lose_sight_of(r for r in others if r.seen_step != self._step)
            for row in range(len(sizes)):
                if row not in kept:
                    kept[row] = self._open(tokens[row, : sizes[row] - num_sampled[row]])
        self._last_rows = [kept[row] for row in range(len(sizes))]
        return self._last_rows

    def _open(self, tokens: NDArray[np.int32]) -> _Request:
        history = bytearray(tokens.data)
        earlier = self._lost.take_longest(memoryview(history)) if self._lost else None
        request = _Request(next(self._tags), history, self._step, earlier or time.monotonic())
        self._requests[request.tag] = request
        if earlier:
            self._client.resume(request.tag, tokens.tolist(), earlier)
        else:
            self._client.open(request.tag, tokens.tolist())
        return request

    def _lose_sight_of(self, requests: Iterable[_Request]) -> None:
        if self._lost:
            for request in requests:
                self._lost.put(request.history, request.began_at)

    def _release(self, seen_before: int) -> None:
        gone = [r for r in self._requests.values() if r.seen_step < seen_before]
        self._lose_sight_of(gone)
        for request in gone:
            del self._requests[request.tag]
            self._client.release(request.tag)


class RemoteProposer:
    """For `{"method": "custom_class", "model": "starsd_vllm.RemoteProposer"}`. vLLM builds it."""

    def __init__(self, vllm_config: Any) -> None:
        if has_speculators():
            raise wrong_adapter()
        from vllm.distributed import get_tp_group

        spec = vllm_config.speculative_config
        model = vllm_config.model_config
        # A mistake stops all ranks alike.
        _, options = read_settings(spec, vllm_config.additional_config)
        check_version(options, vllm_version(), has_lora=vllm_config.lora_config is not None)
        if model.enable_prompt_embeds:
            raise StarSDError(
                "With --enable-prompt-embeds, this vLLM would show us one request's tokens as "
                "another's. Leave it out, or use vLLM 0.35 or later."
            )
        self._group = get_tp_group()
        # Otherwise vLLM uses only the first rank's drafts.
        backend = vllm_config.parallel_config.distributed_executor_backend
        self._broadcasts = backend == "external_launcher"
        self._faults = FaultLog()
        self._rows: RequestRows | None = None
        if self._group.rank_in_group == 0:
            setup = read_setup(vllm_config)
            k = spec.num_speculative_tokens
            log_blocking("the mailbox needs vLLM 0.34 or later")
            client = start_client(setup)
            self._rows = RequestRows(client, k, setup.vocab_size, bool(setup.options.scope))

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """The draft model is the service's."""

    def propose(
        self,
        sampled_token_ids: list[list[int]],
        num_tokens_no_spec: Any,
        token_ids_cpu: Any,
        slot_mappings: Any = None,
    ) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in sampled_token_ids]
        if self._rows is not None:
            try:
                drafts = self._rows.propose(sampled_token_ids, num_tokens_no_spec, token_ids_cpu)
            except Exception as error:
                self._faults.report(error)
                with contextlib.suppress(Exception):
                    self._rows.clear()  # the next step opens every session anew
        if self._broadcasts:
            drafts = self._group.broadcast_object(drafts, src=0)
        return drafts
