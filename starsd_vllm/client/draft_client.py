"""`DraftClient`, through which any inference engine can get drafts.

It checks its caller's arguments, and runs the blocking step of a `Stepper` on real sockets and the
real clock. `EngineClient` extends it for vLLM, and `IdlePoller` looks after it between calls.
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

# With the option `required`, start-up waits this long for a welcome.
REQUIRED_TIMEOUT_S = 10.0
_BAD_IDS = "token ids must be a sequence of integers, 0 or more."

Tag = TypeVar("Tag", bound=Hashable)


@functools.lru_cache  # so that each k is warned of only once
def warn_if_too_long(k: int) -> None:
    if k > MAX_DRAFT_LEN:
        logger.warning("k is %d, and starsd drafts %d tokens at most. Lower it.", k, MAX_DRAFT_LEN)


class DraftClient:
    """Fetches drafts for an engine's requests. Use it from one thread at a time.

    `tokenizer` is the target model's: its name, its folder or the loaded tokenizer. With an
    `endpoint` of None, the client drafts without a service. docs/reference.md lists the options.
    """

    # A subclass may set any of these before it calls `__init__`.
    _num_in_lockstep = 1  # the engines that stall when this one waits, itself included
    _attachments_for: AttachmentsFor | None = None
    _sample_size = BLOCKING_SAMPLE  # of the live gain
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
        self._has_endpoint = endpoint is not None

        now = time.monotonic()
        local_log = self._new_local_log(now)
        hello = self._hello(vocabulary)
        self._pool = Pool(network, hello, random.Random(), local_log, self._attachments_for)
        self._stepper = Stepper(
            self._options,
            self._pool,
            time.monotonic,
            drafter=Drafter(vocabulary.size),
            num_in_lockstep=self._num_in_lockstep,
            gain_sampler=self._new_gain_sampler(now),
            spelling=self._spelling,
            has_endpoint=self._has_endpoint,
        )
        must_renew = local_log is not None and local_log.retention.lease.can_lapse
        self._idle_poller = IdlePoller(self._tend if must_renew else None)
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

        With a scope, the rest of the time is used to fetch that scope's shared answers.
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

        - `num_cached_tokens`: the service may reuse a cached prefix of this length. With the option
          `share_prefixes`, it may reuse any.
        - `remote=False`: the tokens stay in this process, and the session is drafted from its own
          history alone.
        - `scope`: the session reads the answers of this scope and of the client's, and writes only
          to this one. A `cache_salt` narrows that again in the same way.
        - `store=False`: nothing of the answer is stored.
        - `prediction`: the answer that you expect. It is used for this session's drafts alone.
        - `seed`: pass it only if you sample with vLLM's noise for that seed, and verify by
          equality. Drafts then use that noise, so they would bias the output of a ratio test.
        """
        self._check_open()
        for name, value in (("num_cached_tokens", num_cached_tokens), ("temperature", temperature)):
            if not value >= 0:  # which NaN fails too
                raise StarSDError(f"{name} must be a number, 0 or more, not {value!r}.")
        if isinstance(prompt_token_ids, Sized) and len(prompt_token_ids) > MAX_HISTORY_LEN:
            raise StarSDError(f"prompt_token_ids may have {MAX_HISTORY_LEN} tokens at most.")
        if scope is not None and not (isinstance(scope, str) and scope):
            raise StarSDError(f"scope must be a name, or None, not {scope!r}.")
        if not isinstance(cache_salt, str | None):
            raise StarSDError("cache_salt must be a string, or None.")
        is_valid_seed = isinstance(seed, Integral) and MIN_SEED <= int(seed) <= MAX_SEED
        if seed is not None and not is_valid_seed:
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
        With no sessions, the call only fetches more of the scope's shared answers.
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
        """End all sessions, disconnect, and erase this client's copy of the shared answers."""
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
        session = Session(bytearray(tokens), request)
        self._sessions[tag] = session
        with self._idle_poller:
            self._stepper.open(session)
            if request.is_local:
                self._stepper.note_local(1)

    def _new_local_log(self, now: float) -> LocalLog | None:
        if not self._options.scope:
            return None
        # Without an endpoint, there is no `forget` to miss and nobody to renew a lease.
        lease = Lease(length_s=self._lease_s if self._has_endpoint else math.inf)
        capacity = self._options.memory_tokens
        index = AnswerIndex(min(FIRST_CAPACITY, capacity), Labels(now))
        return LocalLog(Retention(self._options.scope, lease), index, capacity)

    def _new_gain_sampler(self, now: float) -> GainSampler:
        if not (self._has_endpoint and self._sample_size):
            return GainSampler(0)
        return GainSampler(self._sample_size, Alone(self._options, self._vocab_size, now))

    def _tend(self) -> bool:
        """The work of the `IdlePoller`'s thread. Return whether there is more to do."""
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
    """The client of a vLLM engine, which knows more of its requests than `open` takes."""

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
        """Start a session for what may be the rest of a request that began at `began_at`.

        The session takes that time, so it cannot escape a `forget` by passing for a new request.
        """
        request = Admission(
            num_cached=len(tokens) if self._options.share_prefixes else 0,
            temperature=0.0,
            access=Access.ALL,
            prompt_len=len(tokens),
            ending=self._ending,
            began_at=began_at,
        )
        self.admit(tag, tokens, request)


# How long an `IdlePoller` sleeps between two calls: usually, and while there is more to do.
IDLE_S = 0.5
BUSY_S = 0.002

# An `IdlePoller`'s thread holds this lock while it works, and a fork waits for it. Otherwise the
# child could inherit a client that the thread has left half changed.
_fork_lock = threading.RLock()
os.register_at_fork(
    before=_fork_lock.acquire, after_in_parent=_fork_lock.release, after_in_child=_fork_lock.release
)


class IdlePoller:
    """Calls a method of its owner on a thread, whenever the owner is idle.

    An idle engine makes no calls, but it must still renew its lease and carry out any `forget`.
    The owner wraps its own work in `with poller:`, which keeps the thread out meanwhile.
    """

    def __init__(self, tend: Callable[[], object] | None) -> None:
        """`tend` is a bound method that returns whether it has more to do, or None for no thread.

        Only a weak reference to it is held, so the thread ends when the owner is collected.
        """
        self._tend_ref = weakref.WeakMethod(tend) if tend else None
        self._lock = threading.RLock()
        self._was_used = False  # by the owner, since the thread last woke
        self._thread: threading.Thread | None = None

    def __enter__(self) -> None:
        self._lock.acquire()
        self._was_used = True
        # The thread starts at the first use, and again after a fork, which no thread survives.
        if self._tend_ref and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, name="starsd-idle", daemon=True)
            self._thread.start()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()

    def close(self) -> None:
        """Wait for a running call of `tend`, and make no more."""
        with self._lock:
            self._tend_ref = None

    def _live_tend(self) -> Callable[[], object] | None:
        """The owner's method, or None if the poller is closed or the owner is gone."""
        tend_ref = self._tend_ref
        return tend_ref() if tend_ref else None

    def _run(self) -> None:
        is_busy = False
        while self._live_tend():
            time.sleep(BUSY_S if is_busy else IDLE_S)
            was_used = self._was_used
            self._was_used = False
            is_busy = not was_used and self._tend_if_free()

    def _tend_if_free(self) -> bool:
        """Call `tend` unless the owner is at work. Return whether it has more to do."""
        with _fork_lock:
            if not self._lock.acquire(blocking=False):
                return False
            try:
                tend = self._live_tend()
                return bool(tend and tend())
            except Exception as error:
                logger.error("Output is unaffected, but upkeep failed with %s", without_text(error))
                return False
            finally:
                self._lock.release()
