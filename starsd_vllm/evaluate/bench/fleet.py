"""A replay engine: the real client, recorded tokens, and a sleep in place of the target.

Runs a fleet of replay engines, each on a thread, beside its two baselines.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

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
MAX_TRACES = 1000


def in_the_engine() -> Iterator[Mapping[str, Any]]:
    """Requests with these options have n-gram drafts alone."""
    return itertools.repeat({"remote": False})


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


@dataclass
class RunTotals:
    """A request's first token comes from its prompt, so it counts for throughput only."""

    tokens: int = 0
    steps: int = 0
    drafts: int = 0
    drafted_tokens: int = 0  # committed by the steps that verified those drafts
    proposals: int = 0
    hits: int = 0  # proposals whose drafts were all at hand in full
    waits: int = 0  # proposals that waited for the service
    wait_s: float = 0.0  # all the time in proposals
    step_times: list[float] = field(default_factory=list)


class _NoDrafts:
    """Plain decoding."""

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None:
        """It keeps nothing."""

    def propose(self, new_tokens: Mapping[int, list[int]], k: int, /) -> dict[int, list[int]]:
        return {tag: [] for tag in new_tokens}

    def confidences(self, tag: int, /) -> list[float]:
        return []

    def release(self, tag: int, /) -> None:
        """It has kept nothing."""


class ReplayEngine:
    """Without a client it decodes plainly. `options` are those of each request's `open`."""

    def __init__(
        self,
        model: EngineModel,
        traces: Iterator[Trace],
        client: DraftClient | None,
        k: int,
        options: Iterator[Mapping[str, Any]] | None = None,
        clock: Clock = time,
    ) -> None:
        self.model = model
        self.clock = clock
        self.totals = RunTotals()
        self._traces = enumerate(zip(traces, options or itertools.repeat({}), strict=False))
        self._client = client
        self._batch = ReplayBatch(cast(Proposer, client or _NoDrafts()), k)

    def step(self) -> bool:
        """Return False once the traces are used up."""
        batch = self._batch
        totals = self.totals
        started = self.clock.monotonic()
        room = self.model.batch_size - len(batch.requests)
        for tag, (trace, options) in itertools.islice(self._traces, room):
            batch.add(tag, *trace, **options)
        num_tokens = sum(1 + len(request.draft) for request in batch.requests.values())
        step_s = self.model.cost.pass_s(num_tokens)
        if not batch.requests:
            return False

        # The replay's own work is done within the target's time.
        verified_at = self.clock.monotonic() + step_s
        steps = batch.verify()
        num_drafted = sum(len(step.tokens) for step in steps)
        totals.tokens += num_drafted + len(batch.requests) - len(steps)
        totals.drafts += len(steps)
        totals.drafted_tokens += num_drafted
        self.clock.sleep(max(0, verified_at - self.clock.monotonic()))

        if self._client:
            self._propose(self._client)
        else:
            batch.propose()
        totals.steps += 1
        totals.step_times.append(self.clock.monotonic() - started)
        return True

    def _propose(self, client: DraftClient) -> None:
        totals = self.totals
        before = client.stats()
        started = self.clock.monotonic()
        num_requests = len(self._batch.requests)
        self._batch.propose()
        totals.wait_s += self.clock.monotonic() - started
        after = client.stats()
        totals.proposals += 1
        totals.hits += after["hits"] - before["hits"] == num_requests
        totals.waits += after["wait_seconds"] > before["wait_seconds"]


def sample(conversations: Iterable[Iterable[Trace]], num_turns: int) -> list[Trace]:
    """All answers, or of more than MAX_TRACES a random choice that is the same in every run."""
    chosen = set(random.Random(0).sample(range(num_turns), min(num_turns, MAX_TRACES)))
    traces = itertools.chain.from_iterable(conversations)
    return [trace for number, trace in enumerate(traces) if number in chosen]


# This part of a run's duration passes first, unmeasured.
WARM_UP = 0.25
WARM_UP_TOKENS_PER_S = 50_000
CONNECT_TIMEOUT_S = 5.0
FORGET_TIMEOUT_S = 10.0


class Member(NamedTuple):
    """One engine of a fleet."""

    model: EngineModel
    link_s: float = 0.0  # the delay that is added to its round trips


@dataclass
class Bench:
    endpoint: str
    vocabulary: Vocabulary
    traces: list[Trace]
    k: int = 4
    client_options: dict[str, Any] = field(default_factory=dict)
    status_url: str | None = None
    scope: str | None = None  # never a real engine's

    def connect(self, endpoint: str | None = None, **options: Any) -> DraftClient:
        options = self.client_options | {"scope": self.scope} | options
        client = DraftClient(endpoint or self.endpoint, self.vocabulary, **options)
        try:
            client.wait_ready(CONNECT_TIMEOUT_S)
        except StarSDError:
            client.close()
            raise
        return client

    def welcome(self) -> Welcome:
        """That of a replica with a draft model for this target, or else of any replica."""
        wanted = self.client_options.get("draft_model")
        options = ClientOptions(name="bench", scope=unshared_name(), draft_model=wanted)
        hello = hello_of(options, self.vocabulary)
        hello.step = CHECK
        greetings = greet_all(self._network(), hello, CONNECT_TIMEOUT_S)
        if not (welcomes := [each.welcome for each in greetings if each.welcome]):
            raise StarSDError(greetings[0].problem)
        return max(welcomes, key=lambda each: each.has_model)

    @contextlib.contextmanager
    def in_new_scope(self) -> Iterator[Bench]:
        """Nobody else knows its name, and its text is erased afterwards."""
        scope = unshared_name()
        try:
            yield replace(self, scope=scope)
        finally:
            order = ForgetOrder(self._network(), digest(scope), time.time_ns(), time.monotonic)
            if problems := order.begin(FORGET_TIMEOUT_S).problems:
                logger.warning(
                    "%s may still hold the bench's answers. Erase them with: starsd control %s "
                    "forget --scope %s", ", ".join(problems), self.endpoint, scope
                )  # fmt: skip

    def warm_up(self) -> None:
        """As in `starsd eval`, memory has the first half of the answers, and the rest are run."""
        half = len(self.traces) // 2
        with self.connect() as client:
            for prompt, output in self.traces[:half]:
                client.open(0, prompt[-CONTEXT_LEN:])
                client.propose({0: []}, 0)
                client.propose({0: output}, 0)
                client.release(0)
                time.sleep(len(output) / WARM_UP_TOKENS_PER_S)
        self.traces = self.traces[half:]

    def compare(
        self, specs: list[Member], duration_s: float, progress: Progress = lambda part: None
    ) -> dict[str, Any]:
        """The baselines ask nothing of the service, so they run together, and first."""
        plain, ngram = self.run(specs, duration_s, ("plain", "ngram"), lambda x: progress(x / 2))
        [starsd] = self.run(specs, duration_s, ("starsd",), lambda x: progress((1 + x) / 2))
        return {"engines": len(specs), "plain": plain, "ngram": ngram, "starsd": starsd}

    def run(
        self,
        specs: list[Member],
        duration_s: float,
        modes: tuple[str, ...],
        progress: Progress = lambda part: None,
    ) -> list[dict[str, Any]]:
        stop = threading.Event()
        with contextlib.ExitStack() as stack:
            fleets = [list(self._engines(stack, specs, mode)) for mode in modes]
            pool = stack.enter_context(ThreadPoolExecutor(len(specs) * len(modes)))
            stack.callback(stop.set)
            start = time.monotonic() + WARM_UP * duration_s
            phases = random.Random(0)
            futures = [
                [
                    pool.submit(drive, e, phases.random(), start, duration_s, stop.is_set)
                    for e in fleet
                ]
                for fleet in fleets
            ]
            time.sleep(max(0, start - time.monotonic()))
            before = self.service_totals()
            while (left_s := start + duration_s - time.monotonic()) > 0:
                progress(1 - left_s / duration_s)
                time.sleep(min(left_s, 0.25))
            after = self.service_totals()
            results = [summary([future.result() for future in fleet]) for fleet in futures]
        if after and "starsd" in modes:
            results[modes.index("starsd")]["service"] = service_summary(before, after, duration_s)
        return results

    def service_totals(self) -> dict[str, float]:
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
        self, stack: contextlib.ExitStack, specs: list[Member], mode: str
    ) -> Iterator[ReplayEngine]:
        links: dict[float, str] = {0: self.endpoint}
        for index, spec in enumerate(specs):
            client = None
            if mode == "ngram":
                client = stack.enter_context(self.connect(name="bench-ngram", ngram=True))
            elif mode == "starsd":
                if spec.link_s not in links:
                    proxies = [
                        stack.enter_context(contextlib.closing(SlowLink(str(each), spec.link_s)))
                        for each in parse_endpoints(self.endpoint)
                    ]
                    links[spec.link_s] = ",".join(proxy.endpoint for proxy in proxies)
                client = stack.enter_context(
                    self.connect(links[spec.link_s], name=f"bench-{index}")
                )
            traces = self.traces
            options = None
            if self.scope:
                # Memory would simply recall an answer that comes twice. So the engines share the
                # answers out, and each lap is in a new scope within the bench's.
                team, place = divmod(index, len(traces))
                traces = traces[place :: len(specs)]
                options = _lap_scopes(f"{len(specs)} {team}", len(traces))
            else:  # each engine has an order of its own, the same in every mode
                traces = random.Random(index).sample(traces, len(traces))
            options = options if mode == "starsd" else in_the_engine()
            yield ReplayEngine(spec.model, itertools.cycle(traces), client, self.k, options)


def _lap_scopes(name: str, lap_len: int) -> Iterator[Mapping[str, Any]]:
    return ({"scope": f"{name} {number // lap_len}"} for number in itertools.count())


def drive(
    engine: ReplayEngine,
    phase: float,
    start: float,
    duration_s: float,
    must_stop: Callable[[], bool] = lambda: False,
) -> RunTotals:
    """Run until `start` unmeasured, and then for the duration."""
    now = engine.clock.monotonic
    engine.clock.sleep(phase * engine.model.cost.fixed_s)
    while now() < start and not must_stop():
        engine.step()
    engine.totals = RunTotals()
    while not must_stop() and (now() < start + duration_s or not engine.totals.steps):
        engine.step()
    return engine.totals


def summary(runs: list[RunTotals]) -> dict[str, Any]:
    def ratio(top: str, bottom: str) -> float:
        sums = [sum(getattr(totals, name) for totals in runs) for name in (top, bottom)]
        return float(sums[0] / max(sums[1], 1))

    rates = [totals.tokens / sum(totals.step_times) for totals in runs]
    step_times = [seconds for totals in runs for seconds in totals.step_times]
    return {
        "tokens_per_s": sum(rates),
        "tokens_per_s_by_engine": rates,
        "tokens_per_step": ratio("drafted_tokens", "drafts"),
        "wait_ms": 1000 * ratio("wait_s", "proposals"),
        "hit_rate": ratio("hits", "proposals"),
        "no_wait_rate": 1 - ratio("waits", "proposals"),
        # A step's tokens arrive together, so this is the gap that a reader sees.
        "p99_token_gap_ms": 1000 * float(np.percentile(step_times, 99)),
    }


def service_summary(
    before: dict[str, float], after: dict[str, float], duration_s: float
) -> dict[str, float]:
    change = {name: after[name] - before[name] for name in after}
    passes = max(change["passes"], 1)
    mean = change["pass_seconds"] / passes
    return {
        "idle": max(0, 1 - change["pass_seconds"] / duration_s),
        "queue_ms": 1000 * change["queue_seconds"] / max(change["awaited_drafts"], 1),
        "pass_ms": 1000 * mean,
        "pass_variance_ms2": 1e6 * max(0, change["pass_seconds_squared"] / passes - mean**2),
    }
