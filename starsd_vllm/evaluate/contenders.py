"""Replays the logs for each of our ways of drafting."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.figures import Figures, count
from starsd_vllm.evaluate.head import Prospects
from starsd_vllm.evaluate.local_service import LocalClient, LocalService
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.replay import AT_ONCE, Drafter, replay
from starsd_vllm.evaluate.spool import Progress, Spool
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.sources.loading import load_source
from starsd_vllm.sources.memory.store import Contents

SUFFIX, MEMORY, MODEL, MIX = "suffix", "memory", "model", "model+memory"
# Memory replays twice as fast in larger batches. Each answer then finds a little less text there.
LONG_LOG_TOKENS, LONG_LOG_AT_ONCE = 200_000, 128


class Run(NamedTuple):
    contender: str
    k: int
    num_engines: int = 1  # which only `suffix` depends on


class Contenders:
    def __init__(self, options: EvalOptions, vocabulary: Vocabulary) -> None:
        """It loads the draft model now, so that a mistake there shows before any replay."""
        self._options, self._vocabulary = options, vocabulary
        self.names = [SUFFIX, MEMORY, *[MODEL, MIX] * bool(options.draft)]
        # A draft model on a CPU may take minutes for one step's prompts.
        common = ServiceOptions(lookahead=False, session_timeout_s=86400)
        self._served = {
            False: dataclasses.replace(common, memory_only=True),
            True: dataclasses.replace(
                common, model=options.draft, **vars(options.for_another_model())
            ),
        }
        self._source = functools.cache(lambda has_model: load_source(self._served[has_model]))
        if options.draft:
            if self._source(True).wants_states:
                raise StarSDError(f"--draft {options.draft} is a head. Use --head-acceptance.")
            with self._client(MODEL):
                pass

    def run(
        self,
        run: Run,
        logs: Spool,
        progress: Progress,
        prospects: Prospects | None = None,
        keep: Callable[[Contents], None] | None = None,
    ) -> Figures:
        """`keep` is given what the memory holds at the end."""
        is_long = run.contender == MEMORY and logs.num_answer_tokens > LONG_LOG_TOKENS
        at_once = self._options.concurrency or (LONG_LOG_AT_ONCE if is_long else AT_ONCE)
        with self._client(run.contender) as (client, service):
            steps = replay(logs, [cast(Drafter, client)], run.k, at_once)
            figures = count(steps, logs, progress, prospects)
        if keep:
            keep(service.core.memory.contents(time.monotonic()))
        return figures

    @contextlib.contextmanager
    def _client(self, name: str) -> Iterator[tuple[LocalClient, LocalService]]:
        has_model, options = name != MEMORY, self._options
        service = LocalService(
            self._source(has_model), self._served[has_model], options.tenant or ""
        )
        mixing = {"ngram": False} if name == MODEL else {"scope": options.scope}
        with LocalClient(service, self._vocabulary, **mixing) as client:
            yield client, service
