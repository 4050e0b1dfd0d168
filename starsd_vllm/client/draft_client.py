"""The client that any engine can use."""

from __future__ import annotations

import os
import random
import socket
import struct
import time
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from starsd_vllm.client.connection import Sockets
from starsd_vllm.client.endpoint import parse_endpoints
from starsd_vllm.client.history import History
from starsd_vllm.client.link import hello_of
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.pool import Pool
from starsd_vllm.client.session import Session
from starsd_vllm.client.stepper import Stepper
from starsd_vllm.client.tokenizer import load_vocabulary
from starsd_vllm.errors import StarSDError
from starsd_vllm.options import from_mapping
from starsd_vllm.protocol.keys import read_engine_key
from starsd_vllm.protocol.messages import Hello
from starsd_vllm.protocol.tokens import pack, unpack
from starsd_vllm.protocol.vocabulary import Vocabulary

REQUIRED_TIMEOUT_S = 10.0
# After one replica's welcome, the others get this long, so that the first sessions are spread.
STRAGGLER_TIMEOUT_S = 0.25

Tag = TypeVar("Tag", bound=Hashable)


class DraftClient:
    """Fetches drafts for an engine's requests. Use it from one thread at a time.

    `tokenizer` is the target model's: its name, its folder or the loaded tokenizer.
    docs/configuration.md lists the options.
    """

    def __init__(self, endpoint: str | Sequence[str], tokenizer: Any, **options: Any) -> None:
        self._options = ClientOptions(**from_mapping(ClientOptions, options))
        endpoints = parse_endpoints(endpoint)
        key_file = self._options.key_file
        key = read_engine_key(Path(key_file)) if key_file else None
        vocabulary = load_vocabulary(tokenizer)
        self._vocab_size = vocabulary.size
        self._sessions: dict[Hashable, Session] = {}
        self._closed = False
        self._pool = Pool(Sockets(endpoints, key), self._hello(vocabulary), random.Random())
        self._stepper = Stepper(self._options, self._pool, time.monotonic)
        self._pool.poll(time.monotonic())  # starts to connect
        if self._options.required:
            try:
                self.wait_ready(REQUIRED_TIMEOUT_S)
            except StarSDError:
                self.close()
                raise

    def wait_ready(self, timeout_s: float = 30.0) -> None:
        """Return once a replica has welcomed this engine, or raise StarSDError with the cause."""
        self._check_open()
        pool, deadline = self._pool, time.monotonic() + timeout_s
        for replica in pool.replicas:
            replica.link.refusal = ""
        while True:
            now = time.monotonic()
            pool.poll(now)
            links = [replica.link for replica in pool.replicas]
            welcome = any(link.limits for link in links)
            if now >= deadline or (links and all(link.limits or link.refusal for link in links)):
                break
            if welcome:
                deadline = min(deadline, now + STRAGGLER_TIMEOUT_S)
            pool.network.wait([link.transport for link in links], min(deadline - now, 0.01))
        if not welcome:
            raise StarSDError(pool.problem())

    def open(
        self,
        tag: Hashable,
        prompt_token_ids: Sequence[int],
        num_cached_tokens: int = 0,
        temperature: float = 0.0,
        *,
        remote: bool = True,
    ) -> None:
        """Start a session, or replace the one with this tag. This returns at once.

        The service may reuse a cached prefix as far as `num_cached_tokens`. With `remote=False`
        the tokens stay in this process, and the session gets n-gram drafts only.
        """
        self._check_open()
        if not (num_cached_tokens >= 0 and temperature >= 0):
            raise StarSDError("num_cached_tokens and temperature must not be negative.")
        history = History(_pack(prompt_token_ids))
        self.release(tag)
        session = Session(history, int(num_cached_tokens), min(float(temperature), 100.0), remote)
        self._sessions[tag] = session
        if remote:
            self._pool.open(session, time.monotonic())
        if self._options.ngram:
            history.long_match(1)  # builds the index now, while the service reads the prompt

    def propose(self, new_token_ids: Mapping[Tag, Sequence[int]], k: int) -> dict[Tag, list[int]]:
        """Commit each session's new tokens, and return up to k tokens that may follow them.

        No fault of the service or the network raises, or holds this call past its deadline.
        """
        self._check_open()
        if not isinstance(k, int) or k < 0:
            raise StarSDError(f"k must be a whole number, 0 or more, not {k!r}.")
        try:
            new_tokens = {self._sessions[tag]: _pack(ids) for tag, ids in new_token_ids.items()}
        except KeyError as error:
            raise StarSDError(f"no session has the tag {error}. Call open() first.") from None
        self._stepper.step(new_tokens, k)
        drafts = {}
        for tag, session in zip(new_token_ids, new_tokens, strict=True):
            draft = drafts[tag] = unpack(session.draft)
            if draft and max(draft) >= self._vocab_size:
                del draft[next(i for i, id_ in enumerate(draft) if id_ >= self._vocab_size) :]
                session.confidences = session.confidences[: len(draft)]
        return drafts

    def confidences(self, tag: Hashable) -> list[float]:
        """For each token of the last draft, its chance of acceptance if those before it pass."""
        session = self._sessions.get(tag)
        return [confidence / 255 for confidence in session.confidences] if session else []

    def release(self, tag: Hashable) -> None:
        """End a session. An unknown tag is ignored."""
        if (session := self._sessions.pop(tag, None)) is not None:
            self._pool.release([session], time.monotonic())

    def close(self) -> None:
        if self._closed:
            return
        self._pool.release(self._sessions.values(), time.monotonic())
        self._sessions.clear()
        self._pool.close()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _hello(self, vocabulary: Vocabulary) -> Hello:
        name = self._options.name or f"{socket.gethostname()}-{os.getpid()}"
        return hello_of(name, self._options.weight, vocabulary)

    def _check_open(self) -> None:
        if self._closed:
            raise StarSDError("this DraftClient is closed.")


def _pack(token_ids: Sequence[int]) -> bytes:
    try:
        return pack(token_ids)
    except (struct.error, TypeError):
        raise StarSDError("token ids must be a sequence of integers, 0 or more.") from None
