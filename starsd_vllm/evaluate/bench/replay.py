"""A replay engine: the real client, recorded tokens, and a sleep in place of the target."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, cast

from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.replay import Proposer, ReplayBatch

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
