"""The fleets that `starsd plan` judges, from an acceptance rate and costs in place of a log.

`Plan.case` simulates a shared draft model on invented text, and gives the same kind of `Case` that
`starsd eval` judges. `Round` is the StarSD paper's simpler model, which `plan` shows beside it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.engine_model import EngineModel, Workload
from starsd_vllm.evaluate.options import PlanOptions
from starsd_vllm.evaluate.shared_model import MAX_SESSIONS, Bounds, ServicePlanner
from starsd_vllm.evaluate.speed import FIXED_KS, Speed, at_fixed_k, fastest
from starsd_vllm.evaluate.synthetic import acceptance_of, invented_pacer, tokens_per_step
from starsd_vllm.evaluate.verdict import DRAFT_MODEL, MODEL, PLAIN, SUFFIX, Case


class Round(NamedTuple):
    """One step of one engine, in the StarSD paper's model.

    There, the service drafts for one engine at a time, and each engine waits for every draft.
    """

    service_s: float  # the paper's S: the time in which the service drafts for this engine
    away_s: float  # the paper's Z: the time in which the engine verifies and its messages travel
    num_tokens: float  # that the engine commits in the step

    @property
    def n_full(self) -> int:
        """The fewest engines that leave the service no idle time."""
        return math.ceil(self.away_s / self.service_s) + 1

    def throughput(self, num_engines: int) -> float:
        """The tokens a second of the whole fleet."""
        round_s = max(num_engines * self.service_s, self.service_s + self.away_s)
        return num_engines * self.num_tokens / round_s


class Plan:
    """The contenders of `starsd plan`, for any number of engines.

    With no log to count, each `Speed` here is for one output token. The shared draft model runs at
    the given k, and each rival at its best k.
    """

    def __init__(self, options: PlanOptions, acceptance: float, costs: Costs) -> None:
        k = options.num_speculative_tokens
        workload = Workload(
            context=options.context_tokens,
            prompt_context=options.context_tokens / 2,
            prompt_tokens=np.array([options.prompt_ratio]),
        )
        engine = costs.engine(options.concurrency, workload)
        self._options = options
        self._engine = engine
        self._tokens_per_step = tokens_per_step(acceptance, k)

        # An engine's speed lies between these two: with none of the model's drafts, and with all.
        ngram = _at_rate(options.ngram_tokens_per_step, engine, k)
        full = _at_rate(max(self._tokens_per_step, options.ngram_tokens_per_step), engine, k)
        self._bounds = Bounds(full, own=ngram)

        ngram_acceptance = acceptance_of(options.ngram_tokens_per_step, k)
        self._rivals = {
            PLAIN: _at_rate(1, engine, k=0),
            SUFFIX: fastest([ngram, _at_its_best_k(engine, ngram_acceptance)]),
        }
        self._no_local = costs.why_not_local(workload)
        if not self._no_local:
            self._rivals[DRAFT_MODEL] = _at_its_best_k(costs.with_draft_model(engine), acceptance)

        batch_size = full.engine.batch_size
        self._step_s = float(full.engine_ms[0] / full.num_steps[0]) * batch_size / 1000
        # A head in the service cannot draft until it has the hidden states of a step's tokens.
        self._token_link_s = options.state_bytes / (options.link_gbps * 1e9 / 8)
        self.states_s = batch_size * self._tokens_per_step * self._token_link_s
        self._service = self._service_of(acceptance, costs)

    def case(self, num_engines: int) -> Case:
        speeds = self._rivals | {MODEL: self._service.best([self._bounds], num_engines)}
        return Case(
            num_engines,
            routing=None,
            load=self._engine,
            speeds=speeds,
            no_local=self._no_local,
            is_from_log=False,
        )

    def papers_round(self) -> Round:
        """This plan in the paper's model. Unlike the paper's, its S counts prefill too."""
        service = self._service
        full = self._bounds.full
        cost = service.replica.cost
        context = min(self._options.context_tokens, service.replica.window)
        num_prefilled = self._options.prompt_ratio * self._tokens_per_step
        request_s = full.k * cost.pass_s(1, 1, context) + cost.prompt_s(num_prefilled, context / 2)
        return Round(
            service_s=full.engine.batch_size * float(request_s),
            away_s=self._step_s + service.link_s + service.sync_s,
            num_tokens=full.engine.batch_size * self._tokens_per_step,
        )

    def _service_of(self, acceptance: float, costs: Costs) -> ServicePlanner:
        options = self._options
        # Prompts' hidden states travel between steps, but they use up a replica's link too.
        session_link_s = self._tokens_per_step * (1 + options.prompt_ratio) * self._token_link_s
        max_sessions = self._step_s / session_link_s if session_link_s else MAX_SESSIONS
        replica = costs.replica(costs.window())
        return ServicePlanner(
            pacer=invented_pacer(
                acceptance, options.prompt_ratio, options.context_tokens, replica.window
            ),
            replica=replica._replace(
                max_num_seqs=options.max_num_seqs, looks_ahead=not options.state_bytes
            ),
            cost=1 / costs.num_gpus if options.service_cost is None else options.service_cost,
            link_s=options.link_ms / 1000 + self.states_s,
            sync_s=options.sync_ms / 1000,
            max_sessions=min(max_sessions, MAX_SESSIONS),
        )


def _at_rate(rate: float, engine: EngineModel, k: int) -> Speed:
    """The speed of a contender that makes `rate` tokens per step."""
    return at_fixed_k(np.array([1 / rate]), engine, k)


def _at_its_best_k(engine: EngineModel, acceptance: float) -> Speed:
    allowed = filter(engine.allows, FIXED_KS)
    return fastest(_at_rate(tokens_per_step(acceptance, k), engine, k) for k in allowed)
