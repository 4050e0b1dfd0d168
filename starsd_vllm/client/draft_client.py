"""An idle engine makes no calls, but it must still hear of erasures, and carry them out.

The client that any engine can use.

The client of a vLLM engine, which knows more of its requests than `DraftClient.open` takes.
"""

from __future__ import annotations

import functools
import logging
import math
import os
import random
import struct
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from numbers import Integral
from typing import Any, Self, TypeVar

from msgspec.structs import asdict

from starsd_vllm.client.connection import Network, open_network
from starsd_vllm.client.link import hello_of
from starsd_vllm.client.live_gain import BLOCKING_SAMPLE, Alone, GainSampler
from starsd_vllm.client.local_log import FIRST_CAPACITY, LocalLog
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.pool import Pool
from starsd_vllm.client.replica import AttachmentsFor
from starsd_vllm.client.retention import Lease, Retention
from starsd_vllm.client.session import Access, Admission, Ending, Session, Spelling, admitted
from starsd_vllm.client.stepper import Stepper
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.index import Labels
from starsd_vllm.drafting.prediction import packed
from starsd_vllm.errors import StarSDError, without_text
from starsd_vllm.options import from_mapping
from starsd_vllm.protocol.cutoffs import LEASE_S
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN, MAX_HISTORY_LEN, MAX_SEED, MIN_SEED, Hello
from starsd_vllm.protocol.tokens import TOKEN_BYTES, pack, pack_each, unpack_each
from starsd_vllm.protocol.vocabulary import Vocabulary, load_vocabulary

logger = logging.getLogger(__name__)

IDLE_S = 0.5
BUSY_S = 0.002

# A child must not inherit an owner that a keeper's thread has left half changed.
_tending = threading.RLock()
os.register_at_fork(
    before=_tending.acquire, after_in_parent=_tending.release, after_in_child=_tending.release
)


class IdlePoller:
    """Its owner enters it for each call. While the owner is idle, a thread calls `tend`.

    `tend` is a method of the owner, or None for no thread. It returns whether it has more to do.
    The thread ends with the owner.
    """

    def __init__(self, tend: Callable[[], object] | None) -> None:
        self._tend = tend and weakref.WeakMethod(tend)
        self._lock = threading.RLock()
        self._was_used = False
        self._thread: threading.Thread | None = None

    def __enter__(self) -> None:
        self._lock.acquire()
        self._was_used = True
        if self._tend and not (self._thread and self._thread.is_alive()):  # none survives a fork
            self._thread = threading.Thread(target=self._run, name="starsd-keeper", daemon=True)
            self._thread.start()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._tend = None

    def _run(self) -> None:
        is_busy = False
        while self._tend and self._tend():
            time.sleep(BUSY_S if is_busy else IDLE_S)
            was_used = self._was_used
            self._was_used = False
            is_busy = not was_used and self._tend_if_free()

    def _tend_if_free(self) -> bool:
        with _tending:
            if not self._lock.acquire(blocking=False):
                return False
            try:
                tend = self._tend and self._tend()
                return bool(tend and tend())
            except Exception as error:
                logger.error("Output is unaffected, but upkeep failed with %s", without_text(error))
                return False
            finally:
                self._lock.release()


REQUIRED_TIMEOUT_S = 10.0
_BAD_IDS = "token ids must be a sequence of integers, 0 or more."

Tag = TypeVar("Tag", bound=Hashable)


@functools.lru_cache  # so each k is named once
def warn_if_too_long(k: int) -> None:
    if k > MAX_DRAFT_LEN:
        logger.warning("k is %d, and starsd drafts %d tokens at most. Lower it.", k, MAX_DRAFT_LEN)


class DraftClient:
    """Fetches drafts for an engine's requests. Use it from one thread at a time.

    `tokenizer` is the target model's: its name, its folder or the loaded tokenizer. With an
    `endpoint` of None, it drafts alone.
    docs/reference.md lists the options.
    """

    _num_in_lockstep = 1
    _attachments_for: AttachmentsFor | None = None
    _sample_size = BLOCKING_SAMPLE
    _lease_s = LEASE_S
    _spelling = Spelling()
    _ending = Ending()  # of each request that `open` starts

    def __init__(
        self, endpoint: str | Sequence[str] | None, tokenizer: Any, **options: Any
    ) -> None:
        self._options = ClientOptions(**from_mapping(ClientOptions, options))
        if self._options.aux_layers and not self._attachments_for:
            logger.warning("aux_layers has no effect, since a DraftClient sends no hidden states.")
        if self._options.head_tokens:
            logger.warning("head_tokens has no effect, since a DraftClient has no head.")
        network = self._open_network(endpoint)
        vocabulary = load_vocabulary(tokenizer)
        self._sessions: dict[Hashable, Session] = {}
        self._closed = False
        self._vocab_size = vocabulary.size
        self._has_endpoint = has_endpoint = endpoint is not None
        given = self._options
        now = time.monotonic()
        local_log = None
        lease = Lease(length_s=self._lease_s if has_endpoint else math.inf)
        if given.scope:
            answers = AnswerIndex(min(FIRST_CAPACITY, given.memory_tokens), Labels(now))
            local_log = LocalLog(Retention(given.scope, lease), answers, given.memory_tokens)
        hello = self._hello(vocabulary)
        self._pool = Pool(network, hello, random.Random(), local_log, self._attachments_for)
        sample_size = self._sample_size * has_endpoint
        alone = Alone(given, vocabulary.size, now) if sample_size else None
        self._stepper = Stepper(
            given,
            self._pool,
            time.monotonic,
            drafter=Drafter(vocabulary.size),
            num_in_lockstep=self._num_in_lockstep,
            comparison=GainSampler(sample_size, alone),
            spelling=self._spelling,
            has_endpoint=has_endpoint,
        )
        self._idle_poller = IdlePoller(
            self._tend if local_log and lease.length_s < math.inf else None
        )
        with self._idle_poller:
            self._pool.poll(time.monotonic())  # starts to connect
        if self._options.required:
            try:
                self.wait_ready(REQUIRED_TIMEOUT_S)
            except StarSDError:
                self.close()
                raise

    def wait_ready(self, timeout_s: float = 30.0) -> None:
        """Return once a replica has welcomed this engine, or raise StarSDError with the cause.

        With a scope, it also uses the time to read that scope's log.
        """
        self._check_open()
        if self._has_endpoint:
            deadline = time.monotonic() + timeout_s
            with self._idle_poller:
                self._pool.wait_ready(timeout_s, time.monotonic)
                self._pool.catch_up(deadline, time.monotonic)

    def open(
        self,
        tag: Hashable,
        prompt_token_ids: Sequence[int],
        num_cached_tokens: int = 0,
        temperature: float = 0.0,
        *,
        remote: bool = True,
        scope: str | None = None,
        cache_salt: str | None = None,
        store: bool = True,
        prediction: Sequence[int] | None = None,
        seed: int | None = None,
    ) -> None:
        """Start a session, or replace the one with this tag. This returns at once.

        The service may reuse a cached prefix as far as `num_cached_tokens`, or wholly with the
        option `share_prefixes`. With `remote=False` the tokens stay in this process, and the
        session is drafted from its own history alone.
        With a `scope` of its own, it reads that and the client's, and writes only its own.
        A `cache_salt` narrows that again. With `store=False`, nothing of its answer is kept.
        A `prediction` is the answer that you expect. It drafts for this session alone.
        A `seed` says that you sample with vLLM's noise for that seed, and verify by equality.
        Drafts then use that noise, so they would bias the output of a ratio test.
        """
        self._check_open()
        for name, value in (("num_cached_tokens", num_cached_tokens), ("temperature", temperature)):
            if not value >= 0:
                raise StarSDError(f"{name} must be a number, 0 or more, not {value!r}.")
        if isinstance(prompt_token_ids, Sized) and len(prompt_token_ids) > MAX_HISTORY_LEN:
            raise StarSDError(f"prompt_token_ids may have {MAX_HISTORY_LEN} tokens at most.")
        if not (scope is None or (isinstance(scope, str) and scope)):
            raise StarSDError(f"scope must be a name, or None, not {scope!r}.")
        if not isinstance(cache_salt, str | None):
            raise StarSDError("cache_salt must be a string, or None.")
        if not (seed is None or (isinstance(seed, Integral) and MIN_SEED <= int(seed) <= MAX_SEED)):
            raise StarSDError(f"seed must be a signed 64-bit integer, or None, not {seed!r}.")
        try:
            tokens = pack(prompt_token_ids)
        except (struct.error, TypeError):
            raise StarSDError(_BAD_IDS) from None
        length = len(tokens) // TOKEN_BYTES
        num_cached = length if self._options.share_prefixes else num_cached_tokens
        request = admitted(
            length,
            num_cached,
            temperature,
            remote=remote,
            scope=scope,
            cache_salt=cache_salt,
            store=store,
            seed=None if seed is None else int(seed),
        )
        expected = None if prediction is None else packed(prediction, self._vocab_size)
        self._begin(tag, tokens, request._replace(ending=self._ending, prediction=expected))

    def propose(self, new_token_ids: Mapping[Tag, Sequence[int]], k: int) -> dict[Tag, list[int]]:
        """Commit each session's new tokens, and return up to k tokens that may follow them.

        No fault of the service or the network raises, or holds this call past its deadline.
        With no sessions, it only reads on in the scope's log.
        """
        self._check_open()
        if not isinstance(k, int) or k < 0:
            raise StarSDError(f"k must be a whole number, 0 or more, not {k!r}.")
        warn_if_too_long(k)
        try:
            sessions = list(map(self._sessions.__getitem__, new_token_ids))
            new_tokens = pack_each(new_token_ids.values())
        except KeyError as error:
            raise StarSDError(f"no session has the tag {error}. Call open() first.") from None
        except (struct.error, TypeError):
            raise StarSDError(_BAD_IDS) from None
        with self._idle_poller:
            self._stepper.step(dict(zip(sessions, new_tokens, strict=True)), k)
        drafts = unpack_each([session.draft for session in sessions])
        return dict(zip(new_token_ids, drafts, strict=True))

    def confidences(self, tag: Hashable) -> list[float]:
        """For each token of the last draft, its chance of acceptance if those before it pass."""
        session = self._sessions.get(tag)
        return [confidence / 255 for confidence in session.confidences] if session else []

    def stats(self) -> dict[str, float]:
        """This client's totals, named as the service's `starsd:engine_*` counters are."""
        return asdict(self._stepper.counters)

    def release(self, tag: Hashable) -> None:
        """End a session. An unknown tag is ignored."""
        if (session := self._sessions.pop(tag, None)) is not None:
            with self._idle_poller:
                self._stepper.release([session])

    def close(self) -> None:
        if self._closed:
            return
        self._idle_poller.close()
        self._stepper.release(self._sessions.values())
        self._sessions.clear()
        self._pool.close(time.monotonic)
        self._stepper.erase()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _begin(self, tag: Hashable, tokens: bytes, request: Admission) -> None:
        self.release(tag)
        session = self._sessions[tag] = Session(bytearray(tokens), request)
        with self._idle_poller:
            self._stepper.open(session)
            if request.is_kept:
                self._stepper.note_kept(1)

    def _tend(self) -> bool:
        self._stepper.take_guesses()
        return self._stepper.tend()

    def _open_network(self, endpoint: str | Sequence[str] | None) -> Network:
        return open_network(endpoint, self._options.key_file)

    def _hello(self, vocabulary: Vocabulary) -> Hello:
        return hello_of(self._options, vocabulary)

    def _check_open(self) -> None:
        if self._closed:
            raise StarSDError("this DraftClient is closed.")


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
