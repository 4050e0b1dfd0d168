"""The handshake with a service, and the watch on whether it still answers.

Talks to each replica as an engine would, for `starsd check`.
"""

from __future__ import annotations

import logging
import math
import os
import socket
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from starsd_vllm.client.connection import QUEUE_FRAMES, Network, Transport
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.errors import StarSDError
from starsd_vllm.logs import plain
from starsd_vllm.protocol import codec, columns
from starsd_vllm.protocol.messages import (
    ACKNOWLEDGE_S,
    MAX_TEXT_LEN,
    UNKNOWN_ENGINE,
    UNKNOWN_TOKENS,
    VERSION,
    Hello,
    Limits,
    Refusal,
    Renew,
    Renewal,
    Step,
    StepReply,
    Sync,
    Synced,
    Welcome,
)
from starsd_vllm.protocol.token_bytes import digest_of
from starsd_vllm.protocol.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# A reply that is due and this late means a dead connection.
SILENCE_S = 3.0
RETRY_REFUSED_S = 1.0
# A hello may have gone to a service that has since been replaced.
REPEAT_HELLO_S = 0.5
REPEAT_WARNING_S = 60.0


def hello_of(options: ClientOptions, vocabulary: Vocabulary) -> Hello:
    """An engine's greeting. Each link puts an identity of its own in its `tag`."""
    name = (options.name or f"{socket.gethostname()}-{os.getpid()}")[:256]
    token_bytes = vocabulary.token_bytes
    return Hello(
        version=VERSION,
        tag=bytes(16),
        name=name,
        weight=options.weight,
        tokenizer=vocabulary.name,
        fingerprint=vocabulary.fingerprint(),
        scope=options.scope,
        ngram=options.ngram,
        draft_model=options.draft_model and options.draft_model[-MAX_TEXT_LEN:],
        token_bytes=token_bytes,
        token_bytes_digest=digest_of(token_bytes) if token_bytes else b"",
        untranslatable=vocabulary.untranslatable,
    )


class Link:
    """One connection to one replica. It says hello until it is welcome, and again after silence."""

    def __init__(self, label: str, transport: Transport, hello: Hello, now: float) -> None:
        self.label = label
        self.transport = transport
        self.limits: Limits | None = None  # set while the service welcomes us
        self.refusal = ""
        self.wanted_layers: list[int] | None = None  # from the last refusal
        self._cut = False  # the connection has dropped, and nothing has arrived since
        self._hello = hello
        self._take_identity()
        self._hello_at = now  # when the next hello is due
        self._greeting = False  # one is on its way
        self._may_send_tokens = False
        self._unanswered_since: float | None = now
        self._heard_at = now
        self._problem = ""
        self._warned_at = -math.inf
        self._was_welcome = False
        self._offer = "", False, ""  # as it was last logged
        # Whether the service has answered anything since the engine last waited in vain.
        self.responsive = False
        self.paused = False  # as in `Welcome`

    @property
    def is_up(self) -> bool:
        return self.is_reachable and not self.paused

    @property
    def is_reachable(self) -> bool:
        """It welcomes us, or it has forgotten us and a round trip will mend that."""
        if self.limits is None:
            return self._was_welcome and self._greeting
        return not self._cut

    def close(self) -> None:
        self.transport.close()
        self.limits = None
        self._was_welcome = False

    def problem(self) -> str:
        if self.refusal:
            return f"the draft service at {self.label} refuses this engine: {self.refusal}"
        return f"the draft service at {self.label} is unreachable: {self.transport.diagnosis()}."

    def send(self, message: Step | Renew | Sync, parts: Sequence[bytes], now: float) -> bool:
        sent = self.transport.send(codec.encode(message), parts)
        if not (sent or self.transport.is_connected()):  # else its queue is full, which may pass
            self._cut = True
        wants_none = isinstance(message, Sync) and not message.serial
        reply_is_due = now > self._heard_at + ACKNOWLEDGE_S and not wants_none
        if self._unanswered_since is None and reply_is_due:
            self._unanswered_since = now
        return sent

    def poll(self, now: float) -> Iterator[Welcome | StepReply | Renewal | Synced]:
        """Yield what has arrived, then greet or reconnect if that is due."""
        if self._pid != os.getpid():
            self._take_identity()
            self.limits = None
            self._hello_at = now
        for _ in range(2 * QUEUE_FRAMES):
            if (frame := self.transport.receive()) is None:
                break
            self._unanswered_since = None
            self._heard_at = now
            self.responsive = True
            self._cut = False
            try:
                message = codec.decode_from_service(frame)
            except codec.VersionError as error:
                message = Refusal("version", f"{error}.")
            except codec.ProtocolError as error:
                self.warn(f"the draft service at {self.label} is faulty: {error}.", now)
                break  # junk may be slow to decode, and the step has a deadline
            if isinstance(message, Refusal):
                self._on_refusal(message, now)
            elif isinstance(message, Welcome):
                self._on_welcome(message)
                yield message
            elif isinstance(message, StepReply | Renewal | Synced):
                yield message
        # The hello comes first, or an engine with slow steps would drop each connection unused.
        if self.limits is None and now >= self._hello_at and self.transport.send(self._frame):
            if not self._greeting:
                self._unanswered_since = now
            self._hello_at = now + REPEAT_HELLO_S
            self._greeting = True
            self._may_send_tokens = True
        if self._unanswered_since is not None and now - self._unanswered_since > SILENCE_S:
            self.refusal = ""
            self._reconnect(now, delay_s=0)
        if self.limits is None and self._unanswered_since is None:
            self._unanswered_since = now if self._greeting else max(now, self._hello_at)

    def _take_identity(self) -> None:
        """Two addresses may lead to one service, and a forked child is another engine."""
        self._hello = replace(self._hello, tag=os.urandom(16))
        self._frame = codec.encode(replace(self._hello, token_bytes=None))
        self._pid = os.getpid()

    def _on_welcome(self, welcome: Welcome) -> None:
        # A service may be replaced so quickly that the link is never seen to be down.
        offer = welcome.model, welcome.translates, welcome.warning
        if self._problem or not self._was_welcome or offer != self._offer:
            self._offer = offer
            how = " It has another tokenizer, so its drafts are translated." * welcome.translates
            logger.info("Drafting with %s at %s.%s", plain(welcome.model), self.label, how)
            if welcome.warning:
                logger.warning("The draft service at %s %s", self.label, plain(welcome.warning))
        self.limits = welcome.limits
        self._greeting = False
        self._was_welcome = True
        self.refusal = self._problem = ""

    def _on_refusal(self, refusal: Refusal, now: float) -> None:
        if refusal.code == UNKNOWN_TOKENS:
            # They take a megabyte or two, so they answer only a hello of ours, and only once.
            if self._may_send_tokens:
                self._may_send_tokens = False
                self.transport.send(codec.encode(self._hello))
        elif refusal.code != UNKNOWN_ENGINE:
            self.refusal = plain(refusal.message)
            self.wanted_layers = refusal.aux_layers
            self._reconnect(now, RETRY_REFUSED_S)
        elif self.limits is not None:
            self.limits = None
            self._hello_at = now

    def _reconnect(self, now: float, delay_s: float) -> None:
        self.warn(self.problem(), now)
        self.transport.reset()
        self.limits = None
        self._greeting = False
        self._was_welcome = False
        self._hello_at = now + delay_s
        self._unanswered_since = None

    def warn(self, problem: str, now: float) -> None:
        if problem != self._problem or now - self._warned_at > REPEAT_WARNING_S:
            logger.warning("Trying again, since %s", problem)
            self._problem = problem
            self._warned_at = now


ROUND_TRIPS = 9

Reply = TypeVar("Reply", Welcome, StepReply)


class Greeting(NamedTuple):
    label: str
    welcome: Welcome | None
    problem: str
    round_trip_s: float
    wanted_layers: list[int] | None


def greet_all(network: Network, hello: Hello, timeout_s: float) -> list[Greeting]:
    deadline = time.monotonic() + timeout_s
    while not network.addresses(time.monotonic()):
        if time.monotonic() > deadline:
            raise StarSDError(network.problem)
        time.sleep(0.01)
    time.sleep(0.1)  # for the other names
    addresses = network.addresses(time.monotonic())
    return [
        _greet(network, Link(label, network.connect(each), hello, time.monotonic()), timeout_s)
        for label, each in addresses.items()
    ]


def _greet(network: Network, link: Link, timeout_s: float) -> Greeting:
    welcome = _receive(network, link, Welcome, timeout_s)
    times: list[float] = []
    while welcome and len(times) < ROUND_TRIPS:
        started = time.monotonic()
        link.send(Step(updates=columns.echo()), (), started)
        if not _receive(network, link, StepReply, timeout_s):
            break
        times.append(time.monotonic() - started)
    problem = "" if len(times) == ROUND_TRIPS else link.problem()
    link.close()
    round_trip_s = statistics.median(times or [0])
    return Greeting(link.label, welcome, problem, round_trip_s, link.wanted_layers)


def _receive(network: Network, link: Link, kind: type[Reply], timeout_s: float) -> Reply | None:
    deadline = time.monotonic() + timeout_s
    while (now := time.monotonic()) < deadline and not link.refusal:
        for message in list(link.poll(now)):
            if isinstance(message, kind):
                return message
        network.wait([link.transport], 0.01)
    return None
