"""The adapter for vLLM 0.34 and later: the speculator that each worker's model runner calls.

If the engine has a head, the speculator must be an instance of that head's class, since the model
runner tests with `isinstance`. So `Speculator` builds a class that puts `_Overrides` in front of
the head's class, or in front of `_NoHead`. The overrides pass each call on to a `Drafting` object,
which has all of our state.

With a head, one call of `propose` has three parts:

1. `Drafting.begin_step` launches the kernels that index the new tokens and find the service's
   guess.
2. The head runs. If it drafts token by token, `Drafting.mix` edits its logits at each position.
3. `Drafting.finish_step` combines the head's draft with ours.

Without a head, the first part makes the whole draft, and the third only broadcasts it.

Only the first tensor-parallel rank drafts. That work is guarded, so a fault in it costs only our
drafts, and the rank still takes part in every broadcast. What all ranks do is not guarded, since
ranks that went on with different drafts would change the output.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.distributed import get_pcp_group, get_tp_group
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from starsd_vllm.engine import heads
from starsd_vllm.engine.draft_length import costs_of
from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.engine.mailbox_step import MailboxStep, MailboxUnusableError
from starsd_vllm.engine.request_table import RequestTable
from starsd_vllm.engine.settings import (
    check_pipeline,
    check_version,
    read_settings,
    verifies_drafts,
)
from starsd_vllm.engine.startup import FaultLog, read_setup
from starsd_vllm.engine.steps import Steps
from starsd_vllm.engine.verification import Verification
from starsd_vllm.engine.versions import HEAD_METHODS, check_interface, head_changes, vllm_version
from starsd_vllm.engine.wrappers import wrap_runner
from starsd_vllm.errors import StarSDError, first_line

if TYPE_CHECKING:
    from starsd_vllm.mailbox.beside_head import BesideHead
    from starsd_vllm.mailbox.edits import Edits

logger = logging.getLogger(__name__)


class Speculator(BaseSpeculator):
    """The class that vLLM is told to build. Calling it returns an instance of another class.

    vLLM wants one class for each speculative `method`, but a head's class depends on the target and
    checkpoint.
    """

    def __new__(cls, vllm_config: Any, device: torch.device, req_states: Any) -> Any:
        wrap_runner()
        drafting = Drafting(vllm_config, device, req_states)
        if drafting.head is None:
            speculator = type("StarSD", (_Overrides, _NoHead), {})(vllm_config)
        else:
            overrides = None if drafting.edits is None else _Overrides
            speculator = drafting.head.build(vllm_config, device, req_states, overrides)
        speculator.starsd = drafting
        if isinstance(speculator, _Overrides):
            speculator.draft_token_confidence_probs = drafting.drafts.confidences
        return speculator


class _Overrides(BaseSpeculator):
    """Passes the model runner's calls on to both the head and `starsd`.

    It has no methods but overrides, so that none of our names can collide with one of a head's.
    """

    starsd: Drafting

    def add_request(self, req_index: int, *data: Any) -> None:
        """`data` is the request's NewRequestData, or is empty on vLLM 0.34."""
        super().add_request(req_index, *data)
        self.starsd.add_request(req_index, data[0] if data else None)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        super().on_requests_finished(finished_req_ids)
        self.starsd.finish_requests(finished_req_ids)

    def shutdown(self) -> None:
        self.starsd.close()
        if hasattr(super(), "shutdown"):  # vLLM 0.34 has no such method.
            super().shutdown()

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Return the batch's drafts, as [requests, k]."""
        drafting = self.starsd
        if kwargs.get("dummy_run"):  # A dummy run passes all of its arguments by name.
            super().propose(input_batch, *args, **kwargs)
        else:
            _, _, last_hidden, aux_hidden, num_sampled, *_ = args
            k = kwargs.get("num_speculative_tokens")
            drafting.begin_step(input_batch, num_sampled, k, aux_hidden or [last_hidden])
            proposal = super().propose(input_batch, *args, **kwargs)
            drafting.finish_step(input_batch, proposal)
        return drafting.drafts.ids[: input_batch.num_reqs]

    def compute_draft_logits(self, *args: Any, **kwargs: Any) -> Tensor:
        logits: Tensor = super().compute_draft_logits(*args, **kwargs)
        self.starsd.mix(logits, self)
        return logits


class _NoHead(BaseSpeculator):
    """Stands in for the head in an engine that has none.

    Our few kernels are launched directly, so there are no CUDA graphs to capture.
    """

    def __init__(self, vllm_config: Any) -> None:
        spec = vllm_config.speculative_config
        self.enable_adaptive_verification: bool = spec.enable_adaptive_verification

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None: ...

    def capture(self) -> None: ...

    def propose(self, *args: Any, **kwargs: Any) -> None: ...


class Drafting:
    """All of our state in one worker. Every rank has one, but only the first has a `Steps`.

    Our tensors are allocated here and not in `load_model`, since an engine that sleeps may lose
    the tensors that were allocated there.
    """

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        self._config = vllm_config
        self._req_states = req_states
        spec = vllm_config.speculative_config
        # Every rank checks the settings, so that a mistake stops all of them alike.
        endpoint, options = read_settings(spec, vllm_config.additional_config)
        check_version(options, vllm_version(), has_lora=vllm_config.lora_config is not None)
        self._k: int = spec.num_speculative_tokens
        self._adaptive: bool = spec.enable_adaptive_verification
        self._ranks = Ranks(device)
        self._faults = FaultLog()
        self._requests = RequestTable()
        self.verification = Verification(
            vllm_config, has_service=endpoint is not None, gather=self._ranks.gather_all
        )
        self.drafts = Drafts.zeros(vllm_config.scheduler_config.max_num_seqs, self._k, device)
        self._steps: Steps | None = None
        # The part of the mailbox step that works with the head. Only the first rank has it.
        self._head_step: BesideHead | None = None
        self._mixes = False  # Whether this rank edits the head's logits.
        self._has_begun = False  # Whether `begin_step` succeeded in the current step.
        self.head: heads.HeadSpec | None = None
        # The first rank's changes to the head's draft, which every rank applies. This is None if
        # there is no head, or if the head runs as it would without us.
        self.edits: Edits | None = None
        if spec.method in HEAD_METHODS:
            self.head = heads.HeadSpec(vllm_config, options.get("head_tokens", self._k))
            self._attach_head(self.head, must_succeed=options.get("overlap") is True)
        else:
            check_interface(req_states)
            check_pipeline(vllm_config)
            if self._ranks.is_first and verifies_drafts(spec):
                self._start_steps()
        if self._steps:
            self._faults.guard(_warn_of_costs, vllm_config, options.get("head_tokens"))

    def on_model_loaded(self, runner: Any) -> None:
        """`wrappers` calls this once the model runner has built its sampler and its verifier."""
        self.verification.choose_verifier(runner, logs=self._ranks.is_first)

    def add_request(self, slot: int, data: Any) -> None:
        """Record a new or resumed request. `data` is its NewRequestData, or None on vLLM 0.34."""
        request = self._requests.add(self._req_states.index_to_req_id[slot], slot)
        self.verification.assign_seed(request, data)
        if self._steps is not None:
            self._faults.guard(self._steps.add, request, data, self.verification.verifier)

    def finish_requests(self, req_ids: set[str]) -> None:
        finished = self._requests.finish(req_ids)
        if self._steps is not None:
            self._faults.guard(self._steps.finish, finished)

    def close(self) -> None:
        if self._steps is not None:
            self._faults.guard(self._steps.close)

    def begin_step(
        self, batch: Any, num_sampled: Tensor, k: int | None, hidden: Sequence[Tensor]
    ) -> None:
        """Run our step on the first rank. `k` is this step's own limit, if vLLM has set one."""
        if self._steps is None:
            return
        k = self._k if k is None else min(k, self._k)
        step = self._steps.current
        self._has_begun = self._faults.guard(step.propose, batch, num_sampled, k, hidden)
        if not self._has_begun:
            # The tensor may still have the last step's drafts, in which vLLM may have written -1.
            self.drafts.ids.zero_()
            if self._head_step:
                self._head_step.skip()

    def mix(self, logits: Tensor, speculator: Any) -> None:
        """Set our candidates' logits in the head's logits for one position, on every rank.

        This runs inside the head's CUDA graphs.
        """
        if not (self._mixes and self.edits and self.head and self.head.can_mix(logits)):
            return
        if self._head_step:
            # This edits the first rank's logits, and records the edits for the other ranks.
            has_mixed = self._faults.guard(
                self._head_step.mix, logits, *heads.mix_inputs(speculator)
            )
            if not has_mixed:
                self.edits.logits.fill_(-1)  # -1 means no edit.
        self._ranks.broadcast(self.edits.logits[: len(logits)])
        if not self._head_step:
            self.edits.edit(logits)

    def finish_step(self, batch: Any, proposal: heads.Proposal | None) -> None:
        """Leave the same final drafts in every rank's `drafts`. `proposal` is the head's."""
        num_reqs = batch.num_reqs
        slots = batch.idx_mapping
        if proposal is None or self.edits is None:
            self._ranks.broadcast(self.drafts.ids[:num_reqs])
            if self._adaptive:
                self._ranks.broadcast(self.drafts.confidences[:num_reqs])
            return
        head_drafts, temperatures, predictions, sampled = proposal
        if self._head_step:
            has_finished = self._has_begun and self._faults.guard(
                self._head_step.finish, slots, num_reqs, head_drafts.ids, temperatures
            )
            if not has_finished:
                self.edits.clear()  # The head's draft then stands unchanged.
        self._ranks.broadcast(self.edits.words[:num_reqs])
        self.edits.apply(slots, num_reqs, head_drafts, self.drafts, predictions)
        if sampled:
            self.edits.write_rows(slots, num_reqs, temperatures, sampled)

    def _start_steps(self) -> Steps:
        self._steps = Steps(
            read_setup(self._config),
            self._req_states,
            self._requests,
            self.drafts,
            adaptive=self._adaptive,
            # With a KV connector, the count of computed tokens is not the prefix cache's hit.
            reports_hits=self._config.kv_transfer_config is None,
        )
        return self._steps

    def _attach_head(self, head: heads.HeadSpec, must_succeed: bool) -> None:
        """Prepare to draft together with the engine's head.

        If any rank has a problem, the head runs alone on all of them. With `must_succeed`, a
        problem stops the engine instead.
        """
        from starsd_vllm.mailbox.edits import Edits  # Some builds of vLLM have no Triton.

        changes = head_changes(self._req_states, head.cls)
        self.edits = Edits(len(self.drafts.ids), self._k, head.num_tokens, self.drafts.ids.device)
        # Under prefill context parallelism, vLLM gives every rank the first one's drafts.
        gets_copied_drafts = get_pcp_group().rank_in_group > 0
        problem = changes or head.problem
        if self._ranks.is_first and not (problem or gets_copied_drafts):
            problem = self._start_with_head(head, self.edits)
        problem = next(filter(None, self._ranks.gather(problem)), "")
        self._mixes = head.mixes and not (problem or gets_copied_drafts)
        if not problem:
            return

        self.close()
        self._steps = None
        self._head_step = None
        self.edits.clear()
        if must_succeed:
            raise StarSDError(f"overlap is true, but {problem}.")
        # Data-parallel ranks must all run the same number of passes, even if only some of them have
        # a problem. So the head still drafts only its own tokens, and the rest is padded.
        pads = head.num_tokens < self._k and not changes
        if not pads:
            self.edits = None
        if self._ranks.is_first:
            advice = f" Its drafts are padded, so lower k to {head.num_tokens}." if pads else ""
            logger.warning("The head runs alone, since %s.%s", problem, advice)

    def _start_with_head(self, head: heads.HeadSpec, edits: Edits) -> str:
        """Start the mailbox step with the head. Return why the head must run alone, or ""."""
        try:
            step = self._start_steps().current
            assert isinstance(step, MailboxStep)
            self._head_step = step.attach_head(head.traits(), edits)
        except MailboxUnusableError as error:
            return f"the mailbox cannot be used: {error}"
        except StarSDError:  # For example, a service that is `required` is unreachable.
            raise
        except Exception as error:  # A driver or a compiler may raise anything.
            return f"our start-up check failed ({first_line(error)})"
        return ""


def _warn_of_costs(vllm_config: Any, head_tokens: int | None) -> None:
    for warning in costs_of(vllm_config, head_tokens):
        logger.warning(warning)


class Ranks:
    """An engine's tensor-parallel ranks. The first one drafts, and the others take its drafts."""

    def __init__(self, device: torch.device) -> None:
        """Every rank must call this, since it makes a first broadcast."""
        group = get_tp_group()
        self._group = group
        self.is_first: bool = group.rank_in_group == 0
        # The group's own broadcast would open a second NCCL communicator, besides vLLM's.
        nccl = getattr(group.device_communicator, "pynccl_comm", None)
        self._sender = group if nccl is None or nccl.disabled else group.device_communicator
        # Whatever a first broadcast allocates must be there before vLLM sizes its KV cache.
        self.broadcast(torch.zeros(1, dtype=torch.int64, device=device))

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite each rank's tensor with the first rank's."""
        self._sender.broadcast(tensor, 0)

    def gather(self, text: str) -> list[str]:
        """Return every tensor-parallel rank's text."""
        return _gather(self._group, text)

    def gather_all(self, value: Any) -> list[Any]:
        """Return every rank's value, across prefill context parallelism too.

        Each of those ranks samples for itself, so they must all agree on the verifier.
        """
        by_group = _gather(get_pcp_group(), _gather(self._group, value))
        return list(itertools.chain.from_iterable(by_group))


def _gather(group: Any, value: Any) -> list[Any]:
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group.cpu_group)
    return values
