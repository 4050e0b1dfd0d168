"""The handshake with one replica, and the watch on whether that replica still replies.

A `Link` sends a `Hello` until the replica replies with a `Welcome`. From then on `Link.limits` is
set, and steps may be sent. Three things make the link start again:

- The replica says that it does not know this engine, as after a restart. The link says hello again
  at once, on the same connection, and still counts as up.
- The replica refuses the engine, other than to ask for its tokens' bytes. The link logs the reason,
  reconnects, and says hello after `RETRY_REFUSED_S`.
- A reply is due, and nothing arrives for `SILENCE_S`. The link logs a diagnosis and reconnects.

`greet_all` does the same handshake with every replica, for `starsd check` and `starsd bench`.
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

# If a reply is due and nothing arrives for this long, the connection counts as dead.
SILENCE_S = 3.0
RETRY_REFUSED_S = 1.0
# An unanswered hello is repeated, since it may have gone to a service that was then replaced.
REPEAT_HELLO_S = 0.5
# The same warning is logged at most this often.
REPEAT_WARNING_S = 60.0


def hello_of(options: ClientOptions, vocabulary: Vocabulary) -> Hello:
    """An engine's `Hello`. Its `tag` is left blank, since each `Link` fills in one of its own."""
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
        self.limits: Limits | None = None  # from the welcome. None while the engine is not welcome.
        self.refusal = ""  # why the replica refuses this engine, if it does
        self.wanted_layers: list[int] | None = None  # the `aux_layers` of the last refusal
        self.paused = False  # by `starsd control pause`. `Replica` sets this.
        # Whether anything has arrived since a step last asked for drafts that it then waited for.
        self.responsive = False

        self._hello = hello
        self._take_new_tag()
        self._hello_due_at = now
        self._hello_is_pending = False  # A hello has been sent, and has had no welcome yet.
        self._may_send_token_bytes = False
        self._was_welcome = False  # at some time since the last reconnection

        self._is_dropped = False  # A send has found no connection, and nothing has arrived since.
        self._unanswered_since: float | None = now  # when a reply became due. None if none is.
        self._heard_at = now

        # What was last logged, so that it is not repeated.
        self._logged_problem = ""
        self._warned_at = -math.inf
        self._logged_offer = "", False, ""  # a welcome's `model`, `translates` and `warning`

    @property
    def is_up(self) -> bool:
        return self.is_reachable and not self.paused

    @property
    def is_reachable(self) -> bool:
        """Whether the replica welcomes us, or has lost our record and is being greeted again."""
        if self.limits is None:
            return self._was_welcome and self._hello_is_pending
        return not self._is_dropped

    def close(self) -> None:
        self.transport.close()
        self.limits = None
        self._was_welcome = False

    def problem(self) -> str:
        """Why the link is not up, for a log line or an error."""
        if self.refusal:
            return f"the draft service at {self.label} refuses this engine: {self.refusal}"
        return f"the draft service at {self.label} is unreachable: {self.transport.diagnosis()}."

    def warn(self, problem: str, now: float) -> None:
        """Log a problem, unless the same one was logged a short while ago."""
        if problem != self._logged_problem or now - self._warned_at > REPEAT_WARNING_S:
            logger.warning("Trying again, since %s", problem)
            self._logged_problem = problem
            self._warned_at = now

    def send(self, message: Step | Renew | Sync, parts: Sequence[bytes], now: float) -> bool:
        """Send a message and the frames that follow it. Return whether it was sent."""
        sent = self.transport.send(codec.encode(message), parts)
        # A send also fails on a live connection whose queue is full, but that may pass.
        if not sent and not self.transport.is_connected():
            self._is_dropped = True
        # A replica need not reply to a step if it has sent anything within `ACKNOWLEDGE_S`.
        wants_no_reply = isinstance(message, Sync) and not message.serial
        reply_is_due = now > self._heard_at + ACKNOWLEDGE_S and not wants_no_reply
        if self._unanswered_since is None and reply_is_due:
            self._unanswered_since = now
        return sent

    def poll(self, now: float) -> Iterator[Welcome | StepReply | Renewal | Synced]:
        """Yield the messages that have arrived. Then say hello or reconnect, if that is due."""
        if self._pid != os.getpid():  # A forked child is another engine.
            self._take_new_tag()
            self.limits = None
            self._hello_due_at = now
        for _ in range(2 * QUEUE_FRAMES):
            frame = self.transport.receive()
            if frame is None:
                break
            self._unanswered_since = None
            self._heard_at = now
            self.responsive = True
            self._is_dropped = False
            try:
                message = codec.decode_from_service(frame)
            except codec.VersionError as error:
                message = Refusal("version", f"{error}.")
            except codec.ProtocolError as error:
                self.warn(f"the draft service at {self.label} is faulty: {error}.", now)
                break  # More junk may be slow to decode, and the step has a deadline.
            if isinstance(message, Refusal):
                self._on_refusal(message, now)
            elif isinstance(message, Welcome):
                self._on_welcome(message)
                yield message
            elif isinstance(message, StepReply | Renewal | Synced):
                yield message
        # The hello comes first, or an engine with slow steps would drop each connection unused.
        if self.limits is None and now >= self._hello_due_at:
            self._say_hello(now)
        self._watch_for_silence(now)

    def _take_new_tag(self) -> None:
        """Choose the tag by which the replica knows this engine.

        Each link has its own, because two addresses may lead to the same replica.
        """
        self._hello = replace(self._hello, tag=os.urandom(16))
        self._short_hello = codec.encode(replace(self._hello, token_bytes=None))
        self._pid = os.getpid()

    def _say_hello(self, now: float) -> None:
        if not self.transport.send(self._short_hello):
            return
        if not self._hello_is_pending:
            self._unanswered_since = now
        self._hello_due_at = now + REPEAT_HELLO_S
        self._hello_is_pending = True
        self._may_send_token_bytes = True

    def _watch_for_silence(self, now: float) -> None:
        if self._unanswered_since is not None and now - self._unanswered_since > SILENCE_S:
            self.refusal = ""
            self._reconnect(now, delay_s=0)
        # Until a welcome comes, a reply is always due, even if no hello could be sent.
        if self.limits is None and self._unanswered_since is None:
            self._unanswered_since = now if self._hello_is_pending else max(now, self._hello_due_at)

    def _on_welcome(self, welcome: Welcome) -> None:
        # A changed offer is logged too, since a service may be replaced so quickly that the link is
        # never seen to be down.
        offer = welcome.model, welcome.translates, welcome.warning
        if self._logged_problem or not self._was_welcome or offer != self._logged_offer:
            self._logged_offer = offer
            self._log_welcome(welcome)
        self.limits = welcome.limits
        self.refusal = ""
        self._hello_is_pending = False
        self._was_welcome = True
        self._logged_problem = ""

    def _log_welcome(self, welcome: Welcome) -> None:
        how = ""
        if welcome.translates:
            how = " It has another tokenizer, so its drafts are translated."
        logger.info("Drafting with %s at %s.%s", plain(welcome.model), self.label, how)
        if welcome.warning:
            logger.warning("The draft service at %s %s", self.label, plain(welcome.warning))

    def _on_refusal(self, refusal: Refusal, now: float) -> None:
        if refusal.code == UNKNOWN_TOKENS:
            # The replica needs our tokens' bytes to translate. They take a megabyte or two, so they
            # are sent only after a hello of ours, and only once for each.
            if self._may_send_token_bytes:
                self._may_send_token_bytes = False
                self.transport.send(codec.encode(self._hello))
        elif refusal.code == UNKNOWN_ENGINE:
            if self.limits is not None:
                self.limits = None
                self._hello_due_at = now
        else:
            self.refusal = plain(refusal.message)
            self.wanted_layers = refusal.aux_layers
            self._reconnect(now, delay_s=RETRY_REFUSED_S)

    def _reconnect(self, now: float, delay_s: float) -> None:
        """Log the problem, make a new connection, and say hello on it after the delay."""
        self.warn(self.problem(), now)
        self.transport.reset()
        self.limits = None
        self._hello_is_pending = False
        self._was_welcome = False
        self._hello_due_at = now + delay_s
        self._unanswered_since = None


# `greet_all` times this many round trips to each replica.
ROUND_TRIPS = 9

Reply = TypeVar("Reply", Welcome, StepReply)


class Greeting(NamedTuple):
    """What `greet_all` has found out about one replica."""

    label: str
    welcome: Welcome | None
    problem: str  # empty if the replica has welcomed us and answered every round trip
    round_trip_s: float  # the median
    wanted_layers: list[int] | None  # as in `Link`


def greet_all(network: Network, hello: Hello, timeout_s: float) -> list[Greeting]:
    """Greet each replica as an engine would, and time the round trip to it.

    Raises StarSDError if no endpoint has an address within the timeout.
    """
    deadline = time.monotonic() + timeout_s
    while not network.addresses(time.monotonic()):
        if time.monotonic() > deadline:
            raise StarSDError(network.problem)
        time.sleep(0.01)
    time.sleep(0.1)  # Give the other host names a moment to resolve.
    greetings = []
    for label, addresses in network.addresses(time.monotonic()).items():
        link = Link(label, network.connect(addresses), hello, time.monotonic())
        greetings.append(_greet(network, link, timeout_s))
    return greetings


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
    """Wait for a message of this kind. Return None after a refusal or the timeout."""
    deadline = time.monotonic() + timeout_s
    while (now := time.monotonic()) < deadline and not link.refusal:
        for message in list(link.poll(now)):
            if isinstance(message, kind):
                return message
        network.wait([link.transport], 0.01)
    return None
