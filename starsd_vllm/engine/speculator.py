"""The adapter for vLLM 0.34 and later. It is mixed into the engine's head, if that has one."""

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
    """vLLM wants one class for a method, but the head's depends on the target and checkpoint."""

    def __new__(cls, vllm_config: Any, device: torch.device, req_states: Any) -> Any:
        wrap_runner()
        ours = Drafting(vllm_config, device, req_states)
        if ours.head is None:
            speculator = type("StarSD", (_Overrides, _NoHead), {})(vllm_config)
        else:
            overrides = None if ours.edits is None else _Overrides
            speculator = ours.head.build(vllm_config, device, req_states, overrides)
        speculator.starsd = ours
        if isinstance(speculator, _Overrides):
            speculator.draft_token_confidence_probs = ours.drafts.confidences
        return speculator


class _Overrides(BaseSpeculator):
    """Only overrides are here, so that no name of ours meets one of a head's."""

    starsd: Drafting

    def add_request(self, req_index: int, *data: Any) -> None:
        super().add_request(req_index, *data)
        self.starsd.add_request(req_index, data[0] if data else None)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        super().on_requests_finished(finished_req_ids)
        self.starsd.finish_requests(finished_req_ids)

    def shutdown(self) -> None:
        self.starsd.tell(Steps.close)
        getattr(super(), "shutdown", lambda: None)()  # 0.34 has none

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        ours = self.starsd
        if kwargs.get("dummy_run"):  # which names all of its arguments
            super().propose(input_batch, *args, **kwargs)
        else:
            _, _, last_hidden, aux_hidden, num_sampled, *_ = args
            k = kwargs.get("num_speculative_tokens")
            ours.begin(input_batch, num_sampled, k, aux_hidden or [last_hidden])
            ours.finish(input_batch, super().propose(input_batch, *args, **kwargs))
        return ours.drafts.ids[: input_batch.num_reqs]

    def compute_draft_logits(self, *args: Any, **kwargs: Any) -> Tensor:
        logits: Tensor = super().compute_draft_logits(*args, **kwargs)
        self.starsd.mix(logits, self)
        return logits


class _NoHead(BaseSpeculator):
    """Our few kernels are launched directly, so there is nothing to capture."""

    def __init__(self, vllm_config: Any) -> None:
        spec = vllm_config.speculative_config
        self.enable_adaptive_verification: bool = spec.enable_adaptive_verification

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None: ...

    def capture(self) -> None: ...

    def propose(self, *args: Any, **kwargs: Any) -> None: ...


class Drafting:
    """Our part. The first tensor-parallel rank drafts, and broadcasts whatever happens.

    Its own work is guarded. What all ranks do is not, since different drafts would change the
    output. Our tensors are made here, since a sleeping engine may lose those of `load_model`.
    """

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        self._config = vllm_config
        self._states = req_states
        spec = vllm_config.speculative_config
        # A mistake stops all ranks alike.
        endpoint, options = read_settings(spec, vllm_config.additional_config)
        check_version(options, vllm_version(), has_lora=vllm_config.lora_config is not None)
        self._k: int = spec.num_speculative_tokens
        self._adapts: bool = spec.enable_adaptive_verification
        self._ranks = Ranks(device)
        self._faults = FaultLog()
        self._requests = RequestTable()
        self.verification = Verification(vllm_config, endpoint is not None, self._ranks.gather_all)
        self.drafts = Drafts.zeros(vllm_config.scheduler_config.max_num_seqs, self._k, device)
        self._steps: Steps | None = None
        self._beside: BesideHead | None = None
        self._mixes = self._has_begun = False
        self.head: heads.HeadSpec | None = None
        self.edits: Edits | None = None  # None also where the head runs as it would without us
        if spec.method in HEAD_METHODS:
            self.head = heads.HeadSpec(vllm_config, options.get("head_tokens", self._k))
            self._join(self.head, insists=options.get("overlap") is True)
        else:
            check_interface(req_states)
            check_pipeline(vllm_config)
            if self._ranks.is_first and verifies_drafts(spec):
                self._start_steps()
        if self._steps:
            self._faults.guard(_warn_of_costs, vllm_config, options.get("head_tokens"))

    def meet_runner(self, runner: Any) -> None:
        self.verification.take_over(runner, logs=self._ranks.is_first)

    def add_request(self, slot: int, data: Any) -> None:
        request = self._requests.add(self._states.index_to_req_id[slot], slot)
        self.verification.give_seed(request, data)
        self.tell(Steps.add, request, data, self.verification.verifier)

    def finish_requests(self, req_ids: set[str]) -> None:
        self.tell(Steps.finish, self._requests.finish(req_ids))

    def tell(self, method: Any, *args: Any) -> None:
        if self._steps is not None:
            self._faults.guard(method, self._steps, *args)

    def begin(
        self, batch: Any, num_sampled: Tensor, k: int | None, hidden: Sequence[Tensor]
    ) -> None:
        if self._steps is None:
            return
        k = self._k if k is None else min(k, self._k)
        step = self._steps.current
        self._has_begun = self._faults.guard(step.propose, batch, num_sampled, k, hidden)
        if not self._has_begun:
            self.drafts.ids.zero_()  # it holds the last step's, in which vLLM may have written -1
            if self._beside:
                self._beside.skip()

    def mix(self, logits: Tensor, built: Any) -> None:
        """This runs inside the head's CUDA graphs."""
        if not (self._mixes and self.edits and self.head and self.head.can_mix(logits)):
            return
        if self._beside and not self._faults.guard(
            self._beside.mix, logits, *heads.mix_inputs(built)
        ):
            self.edits.logits.fill_(-1)
        self._ranks.broadcast(self.edits.logits[: len(logits)])
        if not self._beside:
            self.edits.edit(logits)

    def finish(self, batch: Any, proposal: heads.Proposal | None) -> None:
        n = batch.num_reqs
        slots = batch.idx_mapping
        if proposal is None or self.edits is None:
            for tensor in self.drafts[: 1 + self._adapts]:
                self._ranks.broadcast(tensor[:n])
            return
        own, temperatures, predictions, sampled = proposal
        if self._beside and not (
            self._has_begun
            and self._faults.guard(self._beside.finish, slots, n, own.ids, temperatures)
        ):
            self.edits.clear()
        self._ranks.broadcast(self.edits.words[:n])
        self.edits.apply(slots, n, own, self.drafts, predictions)
        if sampled:
            self.edits.write_rows(slots, n, temperatures, sampled)

    def _start_steps(self) -> Steps:
        self._steps = Steps(
            read_setup(self._config),
            self._states,
            self._requests,
            self.drafts,
            adaptive=self._adapts,
            # With a KV connector, the count of computed tokens is not the prefix cache's hit.
            reports_hits=self._config.kv_transfer_config is None,
        )
        return self._steps

    def _join(self, head: heads.HeadSpec, insists: bool) -> None:
        """If any rank has a problem, the head runs alone on all."""
        from starsd_vllm.mailbox.edits import Edits  # some builds of vLLM have no Triton

        changes = head_changes(self._states, head.cls)
        self.edits = Edits(len(self.drafts.ids), self._k, head.num_tokens, self.drafts.ids.device)
        # Under prefill context parallelism, vLLM gives every rank the first one's drafts.
        is_copy = get_pcp_group().rank_in_group > 0
        problem = changes or head.problem
        if self._ranks.is_first and not (problem or is_copy):
            problem = self._start_beside(head, self.edits)
        problem = next(filter(None, self._ranks.gather(problem)), "")
        self._mixes = head.mixes and not (problem or is_copy)
        if not problem:
            return
        self.tell(Steps.close)
        self._steps = self._beside = None
        self.edits.clear()
        if insists:
            raise StarSDError(f"overlap is true, but {problem}.")
        # Data-parallel ranks need the same number of passes, whichever of them has a problem.
        pads = head.num_tokens < self._k and not changes
        self.edits = self.edits if pads else None
        if self._ranks.is_first:
            advice = f" Its drafts are padded, so lower k to {head.num_tokens}." * pads
            logger.warning("The head runs alone, since %s.%s", problem, advice)

    def _start_beside(self, head: heads.HeadSpec, edits: Edits) -> str:
        """Return why the head must run alone, if it must."""
        try:
            step = self._start_steps().current
            assert isinstance(step, MailboxStep)
            self._beside = step.join(head.described(), edits)
        except MailboxUnusableError as error:
            return f"the mailbox cannot be used: {error}"
        except StarSDError:  # such as a service that is `required`
            raise
        except Exception as error:  # a driver or a compiler may raise anything
            return f"our start-up check failed ({first_line(error)})"
        return ""


def _warn_of_costs(vllm_config: Any, head_tokens: int | None) -> None:
    for cost in costs_of(vllm_config, head_tokens):
        logger.warning(cost)


class Ranks:
    """An engine's tensor-parallel ranks. The first one drafts, and the others take its drafts."""

    def __init__(self, device: torch.device) -> None:
        """Every rank must make one, since that takes a broadcast."""
        self._group = group = get_tp_group()
        self.is_first: bool = group.rank_in_group == 0
        # The group's own broadcast would open a second NCCL communicator beside vLLM's.
        nccl = getattr(group.device_communicator, "pynccl_comm", None)
        self._sender = group if nccl is None or nccl.disabled else group.device_communicator
        # Whatever a first broadcast allocates must be there before vLLM sizes its KV cache.
        self.broadcast(torch.zeros(1, dtype=torch.int64, device=device))

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite each rank's tensor with the first rank's."""
        self._sender.broadcast(tensor, 0)

    def gather(self, text: str) -> list[str]:
        return _gather(self._group, text)

    def gather_all(self, value: Any) -> list[Any]:
        """From the ranks of prefill context parallelism too, each of which samples for itself."""
        return list(itertools.chain(*_gather(get_pcp_group(), _gather(self._group, value))))


def _gather(group: Any, value: Any) -> list[Any]:
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group.cpu_group)
    return values
