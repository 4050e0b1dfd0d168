"""The adapter for an engine that has a head. It is mixed into the head's own speculator."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pcp_group
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from starsd_vllm.engine.contract import NUM_SAMPLED, TEMPERATURE, head_changes
from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.engine.head_config import own_config
from starsd_vllm.engine.mailbox_step import MailboxStep, MailboxUnusableError
from starsd_vllm.engine.ranks import Ranks
from starsd_vllm.engine.settings import check_version, read_settings, verifies_drafts
from starsd_vllm.engine.startup import FaultLog, read_setup
from starsd_vllm.engine.steps import Steps
from starsd_vllm.engine.versions import FIRST_WITH_REQUEST_FIELDS, vllm_version
from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.mailbox.chooser import Chooser, Head
from starsd_vllm.mailbox.swaps import Swaps

logger = logging.getLogger(__name__)


class AnyHeadSpeculator(BaseSpeculator):
    """vLLM wants one class for a method, but the head's depends on the target and checkpoint."""

    def __new__(cls, vllm_config: Any, device: torch.device, req_states: Any) -> Any:
        head = resolve_obj_by_qualname(own_config(vllm_config.speculative_config).speculator_class)
        takes_states = "req_states" in inspect.signature(head).parameters
        mixed = type(f"StarSD{head.__name__}", (BesideHead, head), {})
        speculator = mixed(vllm_config, device, *[req_states] * takes_states)
        speculator.starsd = _Partner(speculator, vllm_config, req_states)
        return speculator


class BesideHead(BaseSpeculator):
    """Only overrides are here, so that no name of ours meets one of a head's."""

    starsd: _Partner

    def load_model(self, target_model: Any) -> None:
        super().load_model(target_model)
        self.starsd.join(self)

    def add_request(self, req_index: int, *data: Any) -> None:
        super().add_request(req_index, *data)
        self.starsd.tell(Steps.add, req_index, data[0] if data else None)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        super().on_requests_finished(finished_req_ids)
        self.starsd.tell(Steps.finish, finished_req_ids)

    def reset_state(self) -> None:
        super().reset_state()
        self.starsd.forget_rates()

    def shutdown(self) -> None:
        self.starsd.tell(Steps.close)
        getattr(super(), "shutdown", lambda: None)()  # 0.34 has none

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        ours, head = self.starsd, super().propose
        if ours.swaps is None or kwargs.get("dummy_run"):
            return head(input_batch, *args, **kwargs)  # type: ignore[no-any-return]
        ours.post(input_batch, args[NUM_SAMPLED], kwargs.get("num_speculative_tokens"))
        if ours.chooses_first:
            ours.choose(input_batch, args[TEMPERATURE], None)
        drafts: Tensor = head(input_batch, *args, **kwargs)
        if not ours.chooses_first:
            ours.choose(input_batch, args[TEMPERATURE], drafts)
        # Unguarded: ranks that went on with different drafts would change the output.
        ours.swaps.apply(input_batch.idx_mapping, input_batch.num_reqs, drafts)
        return drafts

    def sample_draft(self, *args: Any, **kwargs: Any) -> Tensor:
        tokens: Tensor = super().sample_draft(*args, **kwargs)
        if self.starsd.swaps and self.starsd.chooses_first:
            return self.starsd.swaps.at(kwargs["spec_step_idx"], tokens)
        return tokens

    def _maybe_predict_acceptance(
        self, logits: Tensor, idx_mapping: Tensor, draft_step: Tensor
    ) -> None:
        """This runs inside the head's CUDA graphs."""
        super()._maybe_predict_acceptance(logits, idx_mapping, draft_step)
        self.starsd.sketch(logits, idx_mapping, draft_step, self.temperature)


class _Partner:
    """Our part of a speculator. The first tensor-parallel rank chooses, and every rank swaps."""

    def __init__(self, head: Any, vllm_config: Any, req_states: Any) -> None:
        """Our tensors are made here, since a sleeping engine may lose those of `load_model`."""
        self._config, self._states = vllm_config, req_states
        spec = vllm_config.speculative_config
        # A mistake stops all ranks alike.
        _, options = read_settings(spec, vllm_config.additional_config)
        check_version(options, vllm_version(), has_lora=vllm_config.lora_config is not None)
        self._insists = options.get("overlap") is True
        self._k: int = spec.num_speculative_tokens
        self._ranks, self._faults = Ranks(head.device), FaultLog()
        # Each module of such a head caches what it made of the earlier modules' tokens, and vLLM
        # keeps that for the tokens that were accepted. So the modules must be given ours.
        self.chooses_first: bool = spec.use_multi_module_mtp()
        self.swaps: Swaps | None = None  # None where the head runs alone
        self._steps: Steps | None = None
        self._chooser: Chooser | None = None
        self._vocab_size = 0
        # Under prefill context parallelism, vLLM gives every rank the first one's drafts.
        is_copy = get_pcp_group().rank_in_group > 0
        self._problem = "" if is_copy else _problem_in(self._start, head)

    def join(self, head: Any) -> None:
        """Once the head has loaded. If any rank has a problem, it runs alone on all."""
        if self.swaps and not self._problem:
            self._problem = _problem_in(_attach, self.swaps, head)
        if problem := next(filter(None, self._ranks.gather(self._problem)), ""):
            self.tell(Steps.close)
            self.swaps = self._steps = self._chooser = None
            if self._insists:
                raise StarSDError(f"overlap is true, but {problem}.")
            if self._ranks.is_first:
                logger.warning("The head runs alone, since %s.", problem)

    def tell(self, method: Any, *args: Any) -> None:
        if self._steps is not None:
            self._faults.guard(method, self._steps, *args)

    def forget_rates(self) -> None:
        if self._chooser:
            self._chooser.reset()

    def post(self, batch: Any, num_sampled: Tensor, k: int | None) -> None:
        if self._chooser:
            step = (batch.idx_mapping, num_sampled, batch.num_reqs, self._k if k is None else k)
            self._faults.guard(self._chooser.post, *step)

    def sketch(self, logits: Tensor, *more: Tensor) -> None:
        # DFlash2 shows only the scores of a few candidates.
        if self._chooser and not self.chooses_first and logits.shape[1] >= self._vocab_size:
            self._faults.guard(self._chooser.sketches.note, logits, *more)

    def choose(self, batch: Any, temperatures: Tensor, drafts: Tensor | None) -> None:
        assert self.swaps is not None
        if self._chooser and not self._faults.guard(self._chooser.choose, temperatures, drafts):
            self.swaps.clear()
        self._ranks.broadcast(self.swaps.words[: batch.num_reqs])

    def _start(self, head: Any) -> None:
        setup = read_setup(self._config) if self._ranks.is_first else None
        if changes := head_changes(self._states):
            raise _RunsAloneError(changes)
        if not verifies_drafts(self._config.speculative_config):
            raise _RunsAloneError("this engine verifies no drafts")
        # It never writes the logits that the sampler reads, so ours would stay for its own drafts.
        if head.use_draft_logits and getattr(head, "_speculator_name", "") == "XPress":
            raise _RunsAloneError('XPress cannot take our drafts with "probabilistic" drafting')
        self.swaps = Swaps(head.draft_tokens)
        if setup is None:
            return
        num_slots, k = head.draft_tokens.shape
        drafts = Drafts.zeros(num_slots, k, head.device)
        reports_hits = self._config.kv_transfer_config is None
        self._steps = Steps(setup, self._states, drafts, adaptive=False, reports_hits=reports_hits)
        step = self._steps.current
        assert isinstance(step, MailboxStep)
        self._vocab_size = min(setup.vocab_size, head.vocab_size)
        described = Head(
            samples=head.use_draft_logits,
            shows_seeds=vllm_version() >= FIRST_WITH_REQUEST_FIELDS,
            vocab_size=self._vocab_size,
        )
        self._chooser = Chooser(step.device, step.histories, described, self.swaps)


class _RunsAloneError(Exception):
    """The text says why."""


def _problem_in(function: Callable[..., None], *args: Any) -> str:
    """Call it. Return why the head must run alone, if it must."""
    try:
        function(*args)
    except _RunsAloneError as error:
        return str(error)
    except MailboxUnusableError as error:
        return f"the mailbox cannot be used: {error}"
    except StarSDError:  # such as a service that is `required`
        raise
    except Exception as error:  # a driver or a compiler may raise anything
        return f"our start-up check failed ({first_line(error) or type(error).__name__})"
    return ""


def _attach(swaps: Swaps, head: Any) -> None:
    cache, estimator = head.draft_logits, head.acceptance_estimator
    sampler = getattr(head, "candidate_sampler", None)  # DFlash2's
    is_adaptive = head.enable_adaptive_verification
    swaps.attach(
        confidences=head.draft_token_confidence_probs if is_adaptive else None,
        predictions=estimator and estimator.predictions,
        logits=cache and cache.values,
        logit_rows=cache and cache.row_mapping,
        candidates=cache and sampler and sampler.cached_candidate_ids,
    )
