"""A replay engine: the real client, recorded tokens, and a sleep in place of the target."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.replay import Request


@dataclass(frozen=True)
class EngineSpec:
    verify_s: float
    verify_s_per_token: float = 0.0
    concurrency: int = 1
    link_s: float = 0.0
    traces: list[Trace] | None = None  # its own, in place of the fleet's
    prompt_s_per_token: float = 0.0
    pads: bool = False  # it verifies k tokens of each draft, however short, as vLLM 0.34 does


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


@dataclass
class Tally:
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


class ReplayEngine:
    """Without a client it decodes plainly, and with `remote=False` it has n-gram drafts alone."""

    def __init__(
        self,
        spec: EngineSpec,
        traces: Iterator[Trace],
        client: DraftClient | None,
        k: int,
        remote: bool = True,
        clock: Clock = time,
    ) -> None:
        self.spec = spec
        self.clock = clock
        self.tally = Tally()
        self._traces = traces
        self._client = client
        self._k = k
        self._remote = remote
        self._requests: dict[int, Request] = {}
        self._tags = itertools.count()

    def step(self) -> bool:
        """Return False once the traces are used up."""
        spec, client, requests, tally = self.spec, self._client, self._requests, self.tally
        started, step_s = self.clock.monotonic(), spec.verify_s
        for request in requests.values():
            step_s += (1 + (self._k if spec.pads else len(request.draft))) * spec.verify_s_per_token
        for trace in itertools.islice(self._traces, spec.concurrency - len(requests)):
            requests[tag := next(self._tags)] = Request(trace)
            step_s += spec.verify_s_per_token + len(trace.prompt) * spec.prompt_s_per_token
            if client:
                client.open(tag, trace.prompt, remote=self._remote)
        if not requests:
            return False

        # The replay's own work is done within the target's time.
        verified_at, new_tokens, finished = self.clock.monotonic() + step_s, {}, []
        for tag, request in requests.items():
            drafted = request.position > 0
            tokens = request.verify()
            tally.tokens += len(tokens)
            tally.drafts += drafted
            tally.drafted_tokens += drafted * len(tokens)
            if request.position < len(request.trace.output):
                new_tokens[tag] = tokens
            else:
                finished.append(tag)
        self.clock.sleep(max(0, verified_at - self.clock.monotonic()))

        for tag in finished:
            del requests[tag]
            if client:
                client.release(tag)
        if client and new_tokens:
            self._propose(client, new_tokens)
        tally.steps += 1
        tally.step_times.append(self.clock.monotonic() - started)
        return True

    def _propose(self, client: DraftClient, new_tokens: dict[int, list[int]]) -> None:
        tally, before, started = self.tally, client.stats(), self.clock.monotonic()
        for tag, draft in client.propose(new_tokens, self._k).items():
            self._requests[tag].draft = draft
        tally.wait_s += self.clock.monotonic() - started
        after = client.stats()
        tally.proposals += 1
        tally.hits += after["hits"] - before["hits"] == len(new_tokens)
        tally.waits += after["wait_seconds"] > before["wait_seconds"]
