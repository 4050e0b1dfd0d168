"""The mailbox step of vLLM 0.34 and later, which never blocks the host.

`propose` only launches kernels, so vLLM can prepare the next pass while this one runs. The kernels
draft on the device. They exchange tokens and guesses with the courier, a helper process that talks
to the service, through the mailbox, which is memory that both share.

The package `mailbox` has those three parts. This module starts them, and passes vLLM's requests on
to them. An engine with no endpoint has no courier.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace
from torch import Tensor

from starsd_vllm.client.draft_client import REQUIRED_TIMEOUT_S
from starsd_vllm.client.link import hello_of
from starsd_vllm.client.session import Access
from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.engine.request_table import Request, RequestTable
from starsd_vllm.engine.startup import GREETING_TIMEOUT_S, SERVING_ALONE, Setup
from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.mailbox.layout import Layout, SharedMemory
from starsd_vllm.mailbox.supervisor import CourierConfig, Supervisor

if TYPE_CHECKING:
    from starsd_vllm.mailbox.beside_head import BesideHead, HeadTraits
    from starsd_vllm.mailbox.edits import Edits

logger = logging.getLogger(__name__)

SERVES_A_HEAD = "the service runs an EAGLE head, whose hidden states need the blocking step"


class MailboxUnusableError(Exception):
    """This engine cannot use the mailbox step. The message says why."""


class MailboxStep:
    """Owns the mailbox, its courier, and the `Device` whose kernels fill `drafts`."""

    def __init__(
        self, setup: Setup, req_states: Any, requests: RequestTable, drafts: Drafts
    ) -> None:
        """Start all three parts, or raise MailboxUnusableError and leave nothing running.

        Raises StarSDError if the service is `required` and has not welcomed the courier.
        """
        options = setup.options
        tokens = req_states.all_token_ids.gpu
        num_slots, k = drafts.ids.shape
        max_len = tokens.shape[1]
        has_courier = setup.endpoint is not None
        shares_answers = has_courier and bool(options.scope)
        layout = Layout.of(num_slots, k, max_len, shares_answers)
        self.courier: Supervisor | None = None
        self._requests = requests
        with contextlib.ExitStack() as stack:
            try:
                # Some builds of vLLM have no Triton, and only these modules need it.
                from starsd_vllm.drafting.device import TokenTable
                from starsd_vllm.mailbox import device, self_check

                memory = stack.enter_context(contextlib.closing(SharedMemory(layout)))
                self.histories = TokenTable(tokens, req_states.total_len.gpu)
                self.device = device.Device(
                    memory,
                    options,
                    drafts.ids,
                    drafts.confidences,
                    setup.vocab_size,
                    max_len,
                    has_courier,
                )
                stack.callback(self.device.close)
                self_check.check(self.device, memory, setup.vocab_size, has_courier)
                problem = self._start_courier(setup, memory, stack) if has_courier else ""
            except Exception as error:  # A driver or a compiler may raise anything.
                cause = first_line(error)
                raise MailboxUnusableError(f"its start-up check failed ({cause})") from error
            if self.wants_states:
                raise MailboxUnusableError(SERVES_A_HEAD)
            if problem and options.required:
                raise StarSDError(problem)
            # All went well, so the clean-up is put off until the step is closed.
            self.close = stack.pop_all().close
        self._propose: Callable[..., None] = self.device.propose
        if problem:
            logger.warning(SERVING_ALONE, problem)

    @property
    def wants_states(self) -> bool:
        """Whether the service runs a head, and so needs hidden states that we cannot send."""
        return bool(self.courier and self.courier.wants_states)

    def attach_head(self, head: HeadTraits, edits: Edits) -> BesideHead:
        """Draft together with the engine's own head.

        After this call, `propose` only begins a step. The returned object finishes the step, once
        the head has run.
        """
        from starsd_vllm.mailbox import beside_head, self_check

        head_step = beside_head.BesideHead(self.device, head, edits)
        self_check.check_beside_head(head_step)
        self._propose = head_step.begin
        return head_step

    def begin(self, request: Request, num_tokens: int, tokens: list[int] | None) -> None:
        """Hand a slot over to a new or resumed request, whose history has `num_tokens` tokens.

        `tokens` is not used, since the courier gets the history from the device.
        """
        admission = request.admission
        assert admission is not None
        assert request.slot is not None
        if request.previous_slot is not None:
            self.device.end(request.previous_slot)
        self.device.begin(request.slot, admission, num_tokens)
        # A resumed request that still held a slot has been counted already.
        is_new_local = admission.is_local and request.previous_slot is None
        self.device.mailbox.note_local(is_new_local, self._requests.num_local)
        if self.courier and (Access.SERVICE in admission.access or admission.is_local):
            self.courier.wake()

    def end(self, request: Request) -> None:
        """Release a finished request's slot, unless another request has taken that over."""
        if request.slot is not None:
            self.device.end(request.slot)
            self.device.mailbox.note_local(0, self._requests.num_local)

    def propose(self, batch: Any, num_sampled: Tensor, k: int, hidden: Sequence[Tensor]) -> None:
        """Launch the kernels that draft up to k tokens for each request of vLLM's InputBatch."""
        self._propose(self.histories, batch.idx_mapping, num_sampled, batch.num_reqs, k)

    def _start_courier(
        self, setup: Setup, memory: SharedMemory, stack: contextlib.ExitStack
    ) -> str:
        """Start the courier. Return why no replica has welcomed it, or "" if one has."""
        options = setup.options
        labels = self.device.drafter.labels
        assert setup.endpoint is not None
        config = CourierConfig(
            endpoint=setup.endpoint,
            options=setup.courier_options,
            hello=replace(hello_of(options, setup.vocabulary), target=setup.target, step="mailbox"),
            num_in_lockstep=setup.num_in_lockstep,
            layout=memory.layout,
            memory_fd=memory.fd,
            greeting_timeout_s=REQUIRED_TIMEOUT_S if options.required else GREETING_TIMEOUT_S,
            beside_head=setup.beside_head,
            spelling=setup.spelling,
            vocab_size=setup.vocab_size,
            labels=(labels.now, labels.key),
        )
        self.courier = Supervisor(config, after_exit=self.device.mailbox.end_waits)
        stack.callback(self.courier.stop)
        return self.courier.start()
