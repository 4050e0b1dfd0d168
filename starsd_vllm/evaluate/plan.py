"""The StarSD paper's model: one request at a time, and each target waits for every draft.

The cases that `starsd plan` judges. They go through the same code as those of `starsd eval`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.engine_model import EngineModel, Workload
from starsd_vllm.evaluate.options import PlanOptions
from starsd_vllm.evaluate.shared_model import MAX_SESSIONS, Bounds, Service
from starsd_vllm.evaluate.speed import FIXED_KS, Speed, at_fixed_k, fastest
from starsd_vllm.evaluate.synthetic import acceptance_of, invented_pacer, tokens_per_step
from starsd_vllm.evaluate.verdict import DRAFT_MODEL, MODEL, PLAIN, SUFFIX, Case


class Round(NamedTuple):
    """One step of one engine."""

    service_s: float  # the paper's S: the service drafts for this engine
    away_s: float  # the paper's Z: the engine verifies, and its messages travel
    num_tokens: float

    @property
    def n_full(self) -> int:
        """The fewest engines that leave the service no idle time."""
        return math.ceil(self.away_s / self.service_s) + 1

    def throughput(self, num_engines: int) -> float:
        """The tokens a second of the whole fleet."""
        seconds = max(num_engines * self.service_s, self.service_s + self.away_s)
        return num_engines * self.num_tokens / seconds


def _at_its_best_k(engine: EngineModel, acceptance: float) -> Speed:
    ks = filter(engine.allows, FIXED_KS)
    return fastest(
        at_fixed_k(np.array([1 / tokens_per_step(acceptance, k)]), engine, k) for k in ks
    )


class Plan:
    """All figures are for one token of an answer. The service runs at the given k."""

    def __init__(self, options: PlanOptions, acceptance: float, costs: Costs) -> None:
        k = options.num_speculative_tokens
        context = options.context_tokens
        workload = Workload(
            context=context,
            prompt_context=context / 2,
            prompt_tokens=np.array([options.prompt_ratio]),
        )
        self._options = options
        self._engine = engine = costs.engine(options.concurrency, workload)
        self._tokens_per_step = tokens_per_step(acceptance, k)
        model_steps = np.array([1 / self._tokens_per_step])
        ngram = at_fixed_k(np.array([1 / options.ngram_tokens_per_step]), engine, k)
        full = at_fixed_k(np.minimum(model_steps, ngram.num_steps), engine, k)
        self._bounds = Bounds(full, own=ngram)
        self._rivals = {PLAIN: at_fixed_k(np.ones(1), engine, 0)}
        ngram_acceptance = acceptance_of(options.ngram_tokens_per_step, k)
        self._rivals[SUFFIX] = fastest([ngram, _at_its_best_k(engine, ngram_acceptance)])
        self._no_local = costs.why_not_local(workload)
        if not self._no_local:
            self._rivals[DRAFT_MODEL] = _at_its_best_k(costs.with_draft_model(engine), acceptance)

        self._step_s = float(full.engine_ms[0] / full.num_steps[0]) * full.engine.batch_size / 1000
        # A head needs the hidden states of a step's tokens before it can draft.
        token_link_s = options.state_bytes / (options.link_gbps * 1e9 / 8)
        self.states_s = full.engine.batch_size * self._tokens_per_step * token_link_s
        # Those of prompts travel between steps, but they take room on the replica's link too.
        session_link_s = self._tokens_per_step * (1 + options.prompt_ratio) * token_link_s
        max_sessions = self._step_s / session_link_s if session_link_s else MAX_SESSIONS
        replica = costs.replica(costs.window())
        self._service = Service(
            pacer=invented_pacer(acceptance, options.prompt_ratio, context, replica.window),
            replica=replica._replace(
                max_num_seqs=options.max_num_seqs, looks_ahead=not options.state_bytes
            ),
            cost=1 / costs.num_gpus if options.service_cost is None else options.service_cost,
            link_s=options.link_ms / 1000 + self.states_s,
            sync_s=options.sync_ms / 1000,
            max_sessions=min(max_sessions, MAX_SESSIONS),
        )

    def case(self, num_engines: int) -> Case:
        speeds = self._rivals | {MODEL: self._service.best([self._bounds], num_engines)}
        return Case(num_engines, None, self._engine, speeds, self._no_local, is_from_log=False)

    def papers_round(self) -> Round:
        """S also counts the reading of prompts, which the paper leaves out."""
        service = self._service
        full = self._bounds.full
        cost = service.replica.cost
        context = min(self._options.context_tokens, service.replica.window)
        num_read = self._options.prompt_ratio * self._tokens_per_step
        draft_s = full.k * cost.pass_s(1, 1, context) + cost.prompt_s(num_read, context / 2)
        return Round(
            service_s=full.engine.batch_size * float(draft_s),
            away_s=self._step_s + service.link_s + service.sync_s,
            num_tokens=full.engine.batch_size * self._tokens_per_step,
        )
