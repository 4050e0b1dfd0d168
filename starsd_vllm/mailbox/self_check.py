"""The start-up check of the mailbox step, on the real GPU and the real shared memory.

The mailbox relies on things that depend on the GPU, its driver and Triton's version. So before an
engine serves, it runs a few steps for an invented request, with this process standing in for the
courier. The check fails unless:

- the kernels draft exactly what the host's form of the drafter does,
- a wait ends at its deadline if nobody releases it, and
- stores cross the bus in both directions while a kernel is running.

The check also compiles the kernels, so that no request has to wait for that.
"""

from __future__ import annotations

import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from starsd_vllm.client.choice import Rules
from starsd_vllm.client.pacing import WaitRule
from starsd_vllm.client.retention import Lease
from starsd_vllm.client.session import Access, Admission, Session
from starsd_vllm.drafting.device import TokenTable
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.mixer import for_budget
from starsd_vllm.mailbox.beside_head import BesideHead
from starsd_vllm.mailbox.courier import Feed
from starsd_vllm.mailbox.device import Device
from starsd_vllm.mailbox.host import Mailbox
from starsd_vllm.mailbox.layout import SharedMemory
from starsd_vllm.protocol import guesses
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import pack, unpack

SLOT = 0
# The two forms of the drafter are compared on a random text, at these lengths of its history.
LENGTHS = (300, 304)
PROMPT_LEN = 298
# The text has so few different tokens that the kernel's programs contend for the same buckets.
NUM_IDS = 3
# The waits are tried on this history. It repeats nothing, so only a guess can draft for it.
HISTORY = [1, 2, 3]
GUESS = 4
UNANSWERED_WAIT_S = 0.001
ANSWERED_WAIT_S = 5.0


class CheckFailedError(Exception):
    """The text says what the device failed to do."""


def check(device: Device, memory: SharedMemory, vocab_size: int, has_courier: bool) -> None:
    """Raise CheckFailedError unless the device works. Call this before the courier starts."""
    _compare_forms(device, memory, vocab_size)
    if has_courier:
        _check_waits(device)
    device.end(SLOT)
    device.reset()


def check_beside_head(beside: BesideHead) -> None:
    """Check that the drafter overrules a head that has no opinion, in a history that is a cycle."""
    device = beside.device
    head = beside.head
    cycle = [1 + position % NUM_IDS for position in range(20 * NUM_IDS)]
    histories, slots, num_sampled = _batch_of(device, cycle)
    # The head finds all tokens equally likely, and drafts token 0.
    head_drafts = torch.zeros_like(device.drafts)
    head_confidences = torch.zeros_like(device.confidences)
    logits = head_confidences.new_zeros((1, head.vocab_size))
    temperatures = head_confidences.new_zeros(1)

    device.begin(SLOT, _greedy_request(Access.NONE, len(cycle)), len(cycle))
    beside.begin(histories, slots, num_sampled, num_reqs=1, k=1)
    if head.mixes:
        beside.mix(logits, slots, head_drafts, temperatures, position=head_drafts.new_zeros(()))
        head_drafts[0, 0] = logits.argmax()
    beside.finish(slots, num_reqs=1, drafts=head_drafts, temperatures=temperatures)
    beside.edits.apply(
        slots,
        num_reqs=1,
        head=(head_drafts, head_confidences),
        out=(device.drafts, device.confidences),
        predictions=None,
    )

    can_overrule = device.drafter.reads_history and (head.mixes or head.may_swap)
    if device.drafts[0, 0].item() != (cycle[0] if can_overrule else 0):
        raise CheckFailedError("the device did not overrule a head as it should")
    device.end(SLOT)
    beside.skip()
    beside.edits.clear()


def _compare_forms(device: Device, memory: SharedMemory, vocab_size: int) -> None:
    """Check that the GPU and the host draft the same from one history and the same answers."""
    on_device = device.drafter
    k = min(device.drafts.shape[1], MAX_DRAFT_LEN, 4)
    text: list[int] = np.random.default_rng(0).integers(NUM_IDS, size=LENGTHS[-1]).tolist()
    prompt = pack(text[:PROMPT_LEN])
    owner = Owner(salt=b"check")
    request = _greedy_request(Access.ALL & ~Access.SERVICE, PROMPT_LEN)
    request = request._replace(owner=owner, began_at=time.monotonic())
    device.begin(SLOT, request, PROMPT_LEN)

    # With indexes of the same sizes, the same contexts collide in both forms.
    answers = AnswerIndex(on_device.capacity, on_device.labels) if on_device.capacity else None
    _, history_capacity = on_device.allocator.block_of(SLOT)
    on_host = Drafter(vocab_size, capacities=(history_capacity, history_capacity))
    host_slot = on_host.open(prompt, on_device.reads_history, answers, owner)
    if answers and not on_device.remembers:
        # Both get another request's answer. The feed posts a lease that never lapses.
        other_request = request._replace(prompt_len=1, owner=Owner())
        chunks = Session(bytearray(pack(text[::-1])), other_request).take_chunks()
        answers.add(chunks)
        Feed(memory.arrays, on_device.capacity, on_device.labels, Lease(math.inf)).add(chunks)

    session = Session(bytearray(prompt), request)
    for length in LENGTHS:
        new_tokens = pack(text[session.num_tokens : length])
        on_host.append([host_slot], [new_tokens])
        session.history += new_tokens
        [(host_tokens, host_confidences, _)] = on_host.draft([host_slot], k)
        padding = [0] * (k - len(host_confidences))
        expected_draft = unpack(host_tokens) + padding
        expected_confidences = for_budget(np.array([[*host_confidences, *padding]]) / 255)
        draft, confidences = _step(device, text[:length], k)
        if draft != expected_draft or not np.allclose(confidences, expected_confidences):
            raise CheckFailedError("the device's drafts differ from the host's")
        if answers and on_device.remembers:
            answers.add(session.take_chunks())
    device.mailbox.post_lease(Lease())


def _check_waits(device: Device) -> None:
    """Check one wait that only its deadline can end, and one that a guess and a release end."""
    mailbox = device.mailbox

    def draft_with_wait(limit_s: float) -> int:
        wait_rule = WaitRule(min_missing=1, limit_s=limit_s)
        mailbox.post_wait_rule(mailbox.launched + 1, wait_rule, has_model=True)
        [token], _ = _step(device, HISTORY, k=1)
        return token

    device.begin(SLOT, _greedy_request(Access.SERVICE, len(HISTORY)), len(HISTORY))
    draft_with_wait(UNANSWERED_WAIT_S)
    with ThreadPoolExecutor(1) as pool:
        has_arrived = pool.submit(_answer, mailbox, mailbox.launched + 1)
        started = time.monotonic()
        drafted = draft_with_wait(ANSWERED_WAIT_S)
        was_released = time.monotonic() - started < ANSWERED_WAIT_S
    mailbox.end_waits()
    if not has_arrived.result():
        raise CheckFailedError("what the device wrote to shared memory did not arrive")
    if drafted != GUESS or not was_released:
        raise CheckFailedError("the device did not see what was written to shared memory")


def _answer(mailbox: Mailbox, number: int) -> bool:
    """Act as the courier: post a guess for this step, and release it.

    Return whether the step and its history arrived intact.
    """
    deadline = time.monotonic() + ANSWERED_WAIT_S
    while (step := mailbox.read_step(number)) is None:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    starts = np.zeros(1, np.int64)
    histories = mailbox.take_tokens(step.slots, step.generations, starts, step.lengths)
    tokens, confidences = guesses.join([(pack([GUESS]), b"\xff")])
    table = (0, len(HISTORY), tokens, confidences)
    rules = Rules(max_len=1, min_confidence=0)
    mailbox.write_guesses(step.slots, step.generations, [table], rules)
    mailbox.release(number)
    return histories == [pack(HISTORY)]


def _greedy_request(access: Access, prompt_len: int) -> Admission:
    return Admission(num_cached=0, temperature=0.0, access=access, prompt_len=prompt_len)


def _batch_of(device: Device, history: list[int]) -> tuple[TokenTable, Tensor, Tensor]:
    """The `histories`, `slots` and `num_sampled` of a step whose one request has this history."""
    where = device.drafts.device
    tokens = torch.tensor([history], dtype=torch.int32, device=where)
    lengths = torch.tensor([len(history)], dtype=torch.int32, device=where)
    slots = torch.tensor([SLOT], dtype=torch.int64, device=where)
    num_sampled = torch.ones(1, dtype=torch.int32, device=where)
    return TokenTable(tokens, lengths), slots, num_sampled


def _step(device: Device, history: list[int], k: int) -> tuple[list[int], list[float]]:
    """Run a step, and wait for it. Return its k draft tokens, 0 where empty, and confidences."""
    histories, slots, num_sampled = _batch_of(device, history)
    device.propose(histories, slots, num_sampled, num_reqs=1, k=k)
    return device.drafts[0, :k].tolist(), device.confidences[0, :k].tolist()
