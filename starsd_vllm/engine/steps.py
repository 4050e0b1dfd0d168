"""Chooses an engine's kind of step, and passes each request's start and end on to that step.

With `overlap: auto`, an engine with a GPU uses the mailbox step if its start-up check passes, and
any other engine uses the blocking step. An engine with its own head always uses the mailbox step.

The choice can change once while the engine serves. If the service turns out to run an EAGLE head,
the blocking step replaces the mailbox step, because only it can send hidden states.
"""

from __future__ import annotations

import dataclasses
import logging
import time
from typing import Any

import torch

from starsd_vllm.client.session import Admission, new_answer_id
from starsd_vllm.engine.admission import NO_ACCESS, admit, is_watermarked
from starsd_vllm.engine.blocking_step import BlockingStep, BlockingStepWithStates, staging_buffer
from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.engine.mailbox_step import SERVES_A_HEAD, MailboxStep, MailboxUnusableError
from starsd_vllm.engine.request_table import Request, RequestTable
from starsd_vllm.engine.startup import Setup, log_blocking, start_client
from starsd_vllm.engine.verification import Verifier
from starsd_vllm.engine.wrappers import age_of
from starsd_vllm.errors import StarSDError

logger = logging.getLogger(__name__)


class Steps:
    """Admits requests, and owns the step in use, which is `current`. Only the first rank has it."""

    def __init__(
        self,
        setup: Setup,
        req_states: Any,
        requests: RequestTable,
        drafts: Drafts,
        *,
        adaptive: bool,
        reports_hits: bool,
    ) -> None:
        """`adaptive` says whether the engine uses adaptive verification.

        `reports_hits` says whether a new request's count of computed tokens is the prefix cache's
        hit.
        """
        self._setup = setup
        self._options = setup.options
        self._req_states = req_states
        self._drafts = drafts
        self._adaptive = adaptive
        self._reports_hits = reports_hits
        self._requests = requests
        self._has_seen_service_head = False
        # The buffer is allocated for the mailbox step too, since the blocking step may replace it.
        self._staging = None if setup.beside_head else staging_buffer(drafts.ids.device)
        self.current: MailboxStep | BlockingStep = self._start()

    def add(self, request: Request, data: Any, verifier: Verifier) -> None:
        """Admit a new or resumed request, and start it in the current step.

        `data` is vLLM's NewRequestData, or None on vLLM 0.34. A resumed request is admitted again,
        but keeps the time at which it began, and its answer's id.
        """
        slot = request.slot
        assert slot is not None
        earlier = request.admission  # This is None unless the request is being resumed.
        admission = NO_ACCESS
        try:
            self._block_if_service_runs_head()
            admission = self._admit(slot, data, verifier, is_resumed=earlier is not None)
        finally:
            # Even after a fault, the step must learn that the slot has a new request. Otherwise it
            # would treat this request as the slot's earlier one, with that one's owner and access.
            if earlier is None:
                began_at = time.monotonic() - age_of(data)
                admission = admission._replace(began_at=began_at, answer=new_answer_id())
            else:
                admission = admission._replace(began_at=earlier.began_at, answer=earlier.answer)
            self._requests.set_admission(request, admission)
            num_tokens = int(self._req_states.prefill_len.np[slot])
            tokens = None if data is None else data.prefill_token_ids
            self.current.begin(request, num_tokens, tokens)

    def finish(self, requests: list[Request]) -> None:
        """End these requests, which `RequestTable.finish` has returned."""
        for request in requests:
            self.current.end(request)

    def close(self) -> None:
        self.current.close()

    def _admit(self, slot: int, data: Any, verifier: Verifier, *, is_resumed: bool) -> Admission:
        admission = admit(
            self._req_states,
            slot,
            data,
            self._options,
            self._setup.ending,
            verifier,
            # After a preemption, the count of computed tokens is not the prefix cache's hit.
            hit_is_known=self._reports_hits and not is_resumed,
        )
        if self._setup.beside_head and self._setup.watermarks and is_watermarked(data):
            return NO_ACCESS._replace(
                prompt_len=admission.prompt_len, prediction=admission.prediction
            )
        return admission

    def _start(self) -> MailboxStep | BlockingStep:
        """Start the step that the option `overlap` and this engine allow, and log which it is."""
        overlap = self._options.overlap
        if self._setup.beside_head:
            if not overlap:
                logger.warning("overlap=false has no effect: beside a head, no step blocks.")
            return self._start_mailbox()
        if not overlap:
            reason = "overlap is false"
        elif overlap == "auto" and not _has_gpu(self._drafts):
            reason = "this engine has no GPU"
        else:
            try:
                return self._start_mailbox()
            except MailboxUnusableError as error:
                if overlap is True:
                    raise StarSDError(
                        f'overlap is true, but the mailbox cannot be used: {error}. With "auto", '
                        "the engine would use the blocking step."
                    ) from error
                log_blocking(f"the mailbox cannot be used: {error}", logging.WARNING)
                return self._start_blocking(self._setup)
        log_blocking(reason)
        return self._start_blocking(self._setup)

    def _start_mailbox(self) -> MailboxStep:
        if self._options.aux_layers:
            raise MailboxUnusableError(SERVES_A_HEAD)
        platform = _unsupported_platform(self._drafts)
        if platform:
            raise MailboxUnusableError(f"its kernels are for NVIDIA GPUs, and this is {platform}")
        if _has_gpu(self._drafts) and not self._setup.shares_host_memory:
            raise MailboxUnusableError("this GPU cannot read host memory in place")
        step = MailboxStep(self._setup, self._req_states, self._requests, self._drafts)
        courier = f"its courier in process {step.courier.pid}" if step.courier else "no courier"
        logger.info("Using the mailbox step, with %s.", courier)
        return step

    def _start_blocking(self, setup: Setup, *, greet: bool = True) -> BlockingStep:
        assert self._staging is not None, "no step blocks beside a head"
        client = start_client(setup, greet=greet)
        return BlockingStepWithStates(
            client,
            self._req_states,
            self._requests,
            self._drafts,
            setup.vocab_size,
            self._adaptive,
            self._staging,
        )

    def _block_if_service_runs_head(self) -> None:
        """Switch to the blocking step if a service that came up after the engine runs a head."""
        step = self.current
        needs_blocking = isinstance(step, MailboxStep) and step.wants_states
        if self._has_seen_service_head or not needs_blocking:
            return
        self._has_seen_service_head = True
        if self._setup.beside_head or self._options.overlap is True:
            when = "beside a head" if self._setup.beside_head else "while overlap is true"
            logger.error("The service cannot draft %s: %s.", when, SERVES_A_HEAD)
            return
        log_blocking(SERVES_A_HEAD)
        # The engine is serving, so the new client must not wait for the service or insist on it.
        given_options = self._setup.given_options | {"required": False}
        setup = dataclasses.replace(self._setup, given_options=given_options)
        self.current = self._start_blocking(setup, greet=False)
        # The new step opens each running request's session as it first sees the request. Only the
        # courier knew whether a `forget` has come since they began, so their answers aren't stored.
        for request in self._requests:
            if request.admission is not None:
                self._requests.set_admission(request, request.admission.unwritten())
        step.close()


def _has_gpu(drafts: Drafts) -> bool:
    return drafts.ids.device.type != "cpu"


def _unsupported_platform(drafts: Drafts) -> str:
    """Return the platform's name if the mailbox's kernels do not support it, or else ""."""
    if torch.version.hip:
        # The kernels would compile on ROCm, but without their clock, and so they could not wait.
        return "ROCm"
    kind = drafts.ids.device.type
    return "" if kind in ("cpu", "cuda") else kind
