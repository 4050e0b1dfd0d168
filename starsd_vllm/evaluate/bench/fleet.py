"""Runs fleets of replay engines against a real service, and measures them.

A *replay engine* has the real client, but no target. It sleeps for as long as a step would take,
and accepts a draft as far as it equals a recorded answer. Each engine of a fleet has a thread.

Each fleet runs in three *modes*: with plain decoding, with n-gram drafts alone, and with the
service's drafts. The first two are the baselines.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import random
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from starsd_vllm.client.connection import Network, open_network
from starsd_vllm.client.control import ForgetOrder
from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.client.endpoint import parse_endpoints
from starsd_vllm.client.link import greet_all, hello_of
from starsd_vllm.client.options import ClientOptions, unshared_name
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.bench.slow_link import SlowLink
from starsd_vllm.evaluate.conversation import Progress, Trace
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.replay import Proposer, ReplayBatch
from starsd_vllm.protocol.messages import CHECK, Welcome
from starsd_vllm.protocol.scopes import CONTEXT_LEN, digest
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.web import open_url

logger = logging.getLogger(__name__)

# Model-written questions, with the greedy answers of SmolLM2-360M-Instruct.
BUILT_IN_CHATS = Path(__file__).with_name("chats.jsonl")
# The most answers that the engines draw on.
MAX_TRACES = 1000
# Before a run is measured, its engines warm up for this share of its duration.
WARM_UP = 0.25
# The pace at which `Bench.fill_scope` sends answers.
FILL_TOKENS_PER_S = 50_000
CONNECT_TIMEOUT_S = 5.0
FORGET_TIMEOUT_S = 10.0

# These are the modes' names in the JSON file.
PLAIN_MODE = "plain"
NGRAM_MODE = "ngram"
SERVICE_MODE = "starsd"

# The options that `open` gets for each request, one after another.
RequestOptions = Iterator[Mapping[str, Any]]


def local_requests() -> RequestOptions:
    """Options that make each request stay in its engine, where it has only n-gram drafts."""
    return itertools.repeat({"remote": False})


def sample(conversations: Iterable[Iterable[Trace]], num_turns: int) -> list[Trace]:
    """All answers, or if there are over MAX_TRACES, a random choice that every run repeats."""
    chosen = set(random.Random(0).sample(range(num_turns), min(num_turns, MAX_TRACES)))
    traces = itertools.chain.from_iterable(conversations)
    return [trace for number, trace in enumerate(traces) if number in chosen]


@dataclass
class RunTotals:
    """What one engine has done in a run. A proposal is one call for the whole batch's drafts."""

    tokens: int = 0
    steps: int = 0
    drafts: int = 0  # that were verified
    # The tokens that were committed in verifying those drafts. Unlike `tokens`, this leaves out
    # each request's first token, which comes from its prefill.
    decoded_tokens: int = 0
    proposals: int = 0
    hits: int = 0  # proposals for which every draft was already at hand in full
    waits: int = 0  # proposals that waited for the service
    wait_s: float = 0.0  # all the time in proposals, waiting or not
    step_times: list[float] = field(default_factory=list)


class _NoDrafts:
    """The proposer for plain decoding, whose drafts are all empty."""

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None:
        pass

    def propose(self, new_tokens: Mapping[int, list[int]], k: int, /) -> dict[int, list[int]]:
        return {tag: [] for tag in new_tokens}

    def confidences(self, tag: int, /) -> list[float]:
        return []

    def release(self, tag: int, /) -> None:
        pass


class ReplayEngine:
    """An engine that replays `traces` in real time. Without a client, it decodes plainly."""

    def __init__(
        self,
        model: EngineModel,
        traces: Iterator[Trace],
        client: DraftClient | None,
        k: int,
        options: RequestOptions | None = None,
    ) -> None:
        self.model = model
        self.totals = RunTotals()
        self._requests = enumerate(zip(traces, options or itertools.repeat({}), strict=False))
        self._client = client
        self._batch = ReplayBatch(cast(Proposer, client or _NoDrafts()), k)

    def step(self) -> bool:
        """Fills the batch and takes one step. Returns False once the traces are used up."""
        batch = self._batch
        totals = self.totals
        started = time.monotonic()
        num_free = self.model.batch_size - len(batch.requests)
        for tag, (trace, options) in itertools.islice(self._requests, num_free):
            batch.add(tag, trace.prompt, trace.output, **options)
        if not batch.requests:
            return False
        num_tokens = sum(1 + len(request.draft) for request in batch.requests.values())
        step_s = self.model.cost.pass_s(num_tokens)

        # The replay's own work is done within the target's time.
        verified_at = time.monotonic() + step_s
        verified = batch.verify()
        num_decoded = sum(len(step.tokens) for step in verified)
        num_first_tokens = len(batch.requests) - len(verified)
        totals.tokens += num_decoded + num_first_tokens
        totals.drafts += len(verified)
        totals.decoded_tokens += num_decoded
        time.sleep(max(0, verified_at - time.monotonic()))

        if self._client:
            self._propose(self._client)
        else:
            batch.propose()
        totals.steps += 1
        totals.step_times.append(time.monotonic() - started)
        return True

    def run(
        self, phase: float, start: float, duration_s: float, stop: threading.Event
    ) -> RunTotals:
        """Warms up until `start`, and returns the totals of the `duration_s` after it.

        The engine first sleeps for `phase` of a step, so that a fleet does not step in unison.
        """
        time.sleep(phase * self.model.cost.fixed_s)
        while time.monotonic() < start and not stop.is_set():
            self.step()
        self.totals = RunTotals()
        end = start + duration_s
        while not stop.is_set() and (time.monotonic() < end or not self.totals.steps):
            self.step()
        return self.totals

    def _propose(self, client: DraftClient) -> None:
        totals = self.totals
        before = client.stats()
        started = time.monotonic()
        num_requests = len(self._batch.requests)
        self._batch.propose()
        totals.wait_s += time.monotonic() - started
        after = client.stats()
        totals.proposals += 1
        totals.hits += after["hits"] - before["hits"] == num_requests
        totals.waits += after["wait_seconds"] > before["wait_seconds"]


class EngineSpec(NamedTuple):
    """What one engine of a fleet is like."""

    model: EngineModel
    link_s: float = 0.0  # the delay that is added to its round trips


@dataclass
class Bench:
    """A service to measure, with the answers to replay against it."""

    endpoint: str
    vocabulary: Vocabulary
    traces: list[Trace]
    k: int = 4
    client_options: dict[str, Any] = field(default_factory=dict)
    status_url: str | None = None
    scope: str | None = None  # only ever set by `in_new_scope`, so no real engine has it

    def connect(self, endpoint: str | None = None, **options: Any) -> DraftClient:
        """A client that the service has admitted. The `options` override the bench's own."""
        options = self.client_options | {"scope": self.scope} | options
        client = DraftClient(endpoint or self.endpoint, self.vocabulary, **options)
        try:
            client.wait_ready(CONNECT_TIMEOUT_S)
        except StarSDError:
            client.close()
            raise
        return client

    def welcome(self) -> Welcome:
        """The welcome of a replica with a draft model for this target, or else of any replica."""
        wanted = self.client_options.get("draft_model")
        options = ClientOptions(name="bench", scope=unshared_name(), draft_model=wanted)
        hello = hello_of(options, self.vocabulary)
        hello.step = CHECK
        greetings = greet_all(self._network(), hello, CONNECT_TIMEOUT_S)
        welcomes = [greeting.welcome for greeting in greetings if greeting.welcome]
        if not welcomes:
            raise StarSDError(greetings[0].problem)
        return max(welcomes, key=lambda each: each.has_model)

    @contextlib.contextmanager
    def in_new_scope(self) -> Iterator[Bench]:
        """This bench with a scope that nobody else knows, and that is erased afterwards."""
        scope = unshared_name()
        try:
            yield replace(self, scope=scope)
        finally:
            order = ForgetOrder(self._network(), digest(scope), time.time_ns(), time.monotonic)
            problems = order.begin(FORGET_TIMEOUT_S).problems
            if problems:
                logger.warning(
                    "%s may still hold the bench's answers. Erase them with: starsd control %s "
                    "forget --scope %s", ", ".join(problems), self.endpoint, scope
                )  # fmt: skip

    def fill_scope(self) -> None:
        """Puts the first half of the answers into the scope, and leaves the rest for the runs.

        `starsd eval` likewise counts only the second half of a log.
        """
        half = len(self.traces) // 2
        with self.connect() as client:
            for prompt, output in self.traces[:half]:
                client.open(0, prompt[-CONTEXT_LEN:])
                client.propose({0: []}, 0)
                client.propose({0: output}, 0)
                client.release(0)
                time.sleep(len(output) / FILL_TOKENS_PER_S)
        self.traces = self.traces[half:]

    def compare(
        self, specs: list[EngineSpec], duration_s: float, progress: Progress = lambda part: None
    ) -> dict[str, Any]:
        """Runs one fleet in all modes. The baselines ask for no drafts, so they run together."""
        baselines = self._run(
            specs, duration_s, (PLAIN_MODE, NGRAM_MODE), lambda part: progress(part / 2)
        )
        served = self._run(
            specs, duration_s, (SERVICE_MODE,), lambda part: progress((1 + part) / 2)
        )
        return {"engines": len(specs), **baselines, **served}

    def _run(
        self, specs: list[EngineSpec], duration_s: float, modes: tuple[str, ...], progress: Progress
    ) -> dict[str, dict[str, Any]]:
        """Runs one fleet for each mode at the same time, and returns each mode's summary."""
        stop = threading.Event()
        with contextlib.ExitStack() as stack:
            fleets = {mode: list(self._engines(stack, specs, mode)) for mode in modes}
            pool = stack.enter_context(ThreadPoolExecutor(len(specs) * len(modes)))
            stack.callback(stop.set)
            start = time.monotonic() + WARM_UP * duration_s
            phases = random.Random(0)
            futures = {
                mode: [
                    pool.submit(engine.run, phases.random(), start, duration_s, stop)
                    for engine in fleet
                ]
                for mode, fleet in fleets.items()
            }
            time.sleep(max(0, start - time.monotonic()))
            before = self.service_totals()
            while (left_s := start + duration_s - time.monotonic()) > 0:
                progress(1 - left_s / duration_s)
                time.sleep(min(left_s, 0.25))
            after = self.service_totals()
            summaries = {
                mode: _summary([future.result() for future in futures[mode]]) for mode in modes
            }
        if after and SERVICE_MODE in modes:
            summaries[SERVICE_MODE]["service"] = _service_summary(before, after, duration_s)
        return summaries

    def service_totals(self) -> dict[str, float]:
        """The counters in the service's /status, or none if its URL was not given."""
        if not self.status_url:
            return {}
        try:
            with open_url(self.status_url, 10) as response:
                return dict(json.load(response)["totals"])
        except (OSError, ValueError, KeyError) as error:
            raise StarSDError(
                f"{self.status_url} is not a ready service's /status: {error}"
            ) from None

    def _network(self) -> Network:
        return open_network(self.endpoint, self.client_options.get("key_file"))

    def _engines(
        self, stack: contextlib.ExitStack, specs: list[EngineSpec], mode: str
    ) -> Iterator[ReplayEngine]:
        """A fleet's engines, whose clients and proxies close with the `stack`."""
        endpoints: dict[float, str] = {0: self.endpoint}  # by their delay
        for index, spec in enumerate(specs):
            traces, options = self._requests_for(index, len(specs))
            client = None
            if mode == SERVICE_MODE:
                if spec.link_s not in endpoints:
                    endpoints[spec.link_s] = self._delayed_endpoint(stack, spec.link_s)
                client = self.connect(endpoints[spec.link_s], name=f"bench-{index}")
            else:
                options = local_requests()
                if mode == NGRAM_MODE:
                    client = self.connect(name="bench-ngram", ngram=True)
            if client:
                stack.enter_context(client)
            yield ReplayEngine(spec.model, itertools.cycle(traces), client, self.k, options)

    def _delayed_endpoint(self, stack: contextlib.ExitStack, round_trip_s: float) -> str:
        """An endpoint that leads to each replica through a slow link."""
        proxies = [
            stack.enter_context(contextlib.closing(SlowLink(str(replica), round_trip_s)))
            for replica in parse_endpoints(self.endpoint)
        ]
        return ",".join(proxy.endpoint for proxy in proxies)

    def _requests_for(
        self, index: int, num_engines: int
    ) -> tuple[list[Trace], RequestOptions | None]:
        """The answers that one engine goes round and round, which are the same in every mode."""
        if not self.scope:
            return random.Random(index).sample(self.traces, len(self.traces)), None
        # With shared answers, an answer that came twice would simply be recalled. So the engines
        # divide the answers among them, and each lap has a new request's scope within the bench's.
        # If there are more engines than answers, they form teams that have separate scopes.
        team, first = divmod(index, len(self.traces))
        traces = self.traces[first::num_engines]
        options = (
            {"scope": f"{num_engines} {team} {number // len(traces)}"}
            for number in itertools.count()
        )
        return traces, options


def _summary(engines: list[RunTotals]) -> dict[str, Any]:
    """One fleet's figures in one mode, as the JSON file has them."""

    def total(name: str) -> float:
        return float(sum(getattr(totals, name) for totals in engines))

    def ratio(numerator: str, denominator: str) -> float:
        return total(numerator) / max(total(denominator), 1)

    rates = [totals.tokens / sum(totals.step_times) for totals in engines]
    step_times = [seconds for totals in engines for seconds in totals.step_times]
    return {
        "tokens_per_s": sum(rates),
        "tokens_per_s_by_engine": rates,
        "tokens_per_step": ratio("decoded_tokens", "drafts"),
        "wait_ms": 1000 * ratio("wait_s", "proposals"),
        "hit_rate": ratio("hits", "proposals"),
        "no_wait_rate": 1 - ratio("waits", "proposals"),
        # A step's tokens arrive together, so this is the gap that a reader sees.
        "p99_token_gap_ms": 1000 * float(np.percentile(step_times, 99)),
    }


def _service_summary(
    before: dict[str, float], after: dict[str, float], duration_s: float
) -> dict[str, float]:
    """How busy the service was between two readings of its counters."""
    change = {name: after[name] - before[name] for name in after}
    num_passes = max(change["passes"], 1)
    mean_s = change["pass_seconds"] / num_passes
    variance = change["pass_seconds_squared"] / num_passes - mean_s**2
    return {
        "idle": max(0, 1 - change["pass_seconds"] / duration_s),
        "queue_ms": 1000 * change["queue_seconds"] / max(change["awaited_drafts"], 1),
        "pass_ms": 1000 * mean_s,
        "pass_variance_ms2": 1e6 * max(0, variance),
    }
