"""Chooses between the mailbox and the blocking step, and tells that one of vLLM's requests."""

from __future__ import annotations

import dataclasses
import logging
import time
from typing import Any

import torch

from starsd_vllm.client.session import new_answer_id
from starsd_vllm.engine.admission import KEPT_IN_ENGINE, admit, is_watermarked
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
    """It admits each request once, and keeps that admission through preemptions."""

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
        """`reports_hits`: a new request's count of computed tokens is the prefix cache's hit."""
        self._setup = setup
        self._options = setup.options
        self._states = req_states
        self._drafts = drafts
        self._adaptive = adaptive
        self._reports_hits = reports_hits
        self._requests = requests
        self._has_met_head = False
        self._staging = None if setup.beside_head else staging_buffer(drafts.ids.device)
        self.current: MailboxStep | BlockingStep = self._start()

    def add(self, request: Request, data: Any, verifier: Verifier) -> None:
        slot = request.slot
        assert slot is not None
        admission = KEPT_IN_ENGINE
        earlier = request.admission  # if it was preempted
        try:
            self._follow_service()
            # After a preemption, the count is no longer the hit.
            admission = admit(
                self._states,
                slot,
                data,
                self._options,
                self._setup.ending,
                verifier,
                hit_is_known=self._reports_hits and not earlier,
            )
            if self._setup.beside_head and self._setup.watermarks and is_watermarked(data):
                admission = KEPT_IN_ENGINE._replace(
                    prompt_len=admission.prompt_len, prediction=admission.prediction
                )
        finally:  # whatever happens, it must not pass for the slot's last request
            began_at = earlier.began_at if earlier else time.monotonic() - age_of(data)
            answer = earlier.answer if earlier else new_answer_id()
            admission = admission._replace(began_at=began_at, answer=answer)
            self._requests.set_admission(request, admission)
            num_tokens = int(self._states.prefill_len.np[slot])
            tokens = data and data.prefill_token_ids
            self.current.begin(request, num_tokens, tokens)

    def finish(self, requests: list[Request]) -> None:
        for request in requests:
            self.current.end(request)

    def close(self) -> None:
        self.current.close()

    def _start(self) -> MailboxStep | BlockingStep:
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
        if platform := _foreign_platform(self._drafts):
            raise MailboxUnusableError(f"its kernels are for NVIDIA GPUs, and this is {platform}")
        if _has_gpu(self._drafts) and not self._setup.shares_host_memory:
            raise MailboxUnusableError("this GPU cannot read host memory in place")
        step = MailboxStep(self._setup, self._states, self._requests, self._drafts)
        courier = f"its courier in process {step.courier.pid}" if step.courier else "no courier"
        logger.info("Using the mailbox step, with %s.", courier)
        return step

    def _start_blocking(self, setup: Setup, greet: bool = True) -> BlockingStep:
        assert self._staging is not None, "no step blocks beside a head"
        client = start_client(setup, greet=greet)
        return BlockingStepWithStates(
            client,
            self._states,
            self._requests,
            self._drafts,
            setup.vocab_size,
            self._adaptive,
            self._staging,
        )

    def _follow_service(self) -> None:
        """A service that came up after the engine may turn out to serve a head."""
        step = self.current
        if self._has_met_head or not (isinstance(step, MailboxStep) and step.wants_states):
            return
        self._has_met_head = True
        if self._setup.beside_head or self._options.overlap is True:
            when = "beside a head" if self._setup.beside_head else "while overlap is true"
            logger.error("The service cannot draft %s: %s.", when, SERVES_A_HEAD)
            return
        log_blocking(SERVES_A_HEAD)
        given = self._setup.given | {"required": False}
        self.current = self._start_blocking(dataclasses.replace(self._setup, given=given), False)
        # Only the courier knew whether a `forget` has come since these requests began.
        for request in self._requests:
            if request.admission is not None:
                self._requests.set_admission(request, request.admission.unwritten())
        step.close()


def _has_gpu(drafts: Drafts) -> bool:
    return drafts.ids.device.type != "cpu"


def _foreign_platform(drafts: Drafts) -> str:
    """On ROCm the kernels would compile without their clock, and so without their wait."""
    kind = drafts.ids.device.type
    return "ROCm" if torch.version.hip else "" if kind in ("cpu", "cuda") else kind
