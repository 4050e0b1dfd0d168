"""Tries the device at start-up: the real kernels, and this process in the courier's place."""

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

HISTORY = [1, 2, 3]
GUESS = 4
UNANSWERED_WAIT_S = 0.001
ANSWERED_WAIT_S = 5.0
# The two forms draft after these many of a text's tokens, of which so many are its prompt. It has
# few words, so that its blocks' entries contend for the same buckets.
LENGTHS = (300, 304)
PROMPT_LEN = 298
NUM_WORDS = 3


class CheckFailedError(Exception):
    """The text says what the device failed to do."""


def check(device: Device, memory: SharedMemory, vocab_size: int, has_courier: bool) -> None:
    """This also compiles the kernels, so that no request waits for that."""
    _compare_forms(device, memory, vocab_size)
    if has_courier:
        _check_waits(device)
    device.end(0)
    device.reset()


def check_beside_head(beside: BesideHead) -> None:
    """A head that has no opinion must be overruled with the next token of a cycle."""
    device = beside.device
    head = beside.head
    edits = beside.edits
    cycle = [1 + at % NUM_WORDS for at in range(60)]
    histories, slots, num_sampled = _batch_of(device, cycle)
    own = torch.zeros_like(device.drafts), torch.zeros_like(device.confidences)
    logits = own[1].new_zeros((1, head.vocab_size))
    device.begin(0, Admission(0, 0.0, Access.NONE, len(cycle)), len(cycle))
    beside.begin(histories, slots, num_sampled, 1, 1)
    if head.mixes:
        beside.mix(logits, slots, own[0], own[1][0], own[0][0, 0])
        own[0][0, 0] = logits.argmax()
    beside.finish(slots, 1, own[0], own[1][0])
    edits.apply(slots, 1, own, (device.drafts, device.confidences), None)
    overrules = device.drafter.constants[0] and (head.mixes or head.may_swap)
    if device.drafts[0, 0].item() != cycle[0] * overrules:
        raise CheckFailedError("the device did not overrule a head as it should")
    device.end(0)
    beside.skip()
    edits.clear()


def _batch_of(device: Device, history: list[int]) -> tuple[TokenTable, Tensor, Tensor]:
    """The arguments of a step with one request, in the first slot."""
    where = device.drafts.device
    tokens, lengths, num_sampled = (
        torch.tensor(each, dtype=torch.int32, device=where)
        for each in ([history], [len(history)], [1])
    )
    return TokenTable(tokens, lengths), torch.zeros(1, dtype=torch.int64, device=where), num_sampled


def _step(device: Device, history: list[int], k: int) -> tuple[list[int], list[float]]:
    """The draft, with its empty places, and its confidences."""
    device.propose(*_batch_of(device, history), 1, k)
    return device.drafts[0, :k].tolist(), device.confidences[0, :k].tolist()


def _compare_forms(device: Device, memory: SharedMemory, vocab_size: int) -> None:
    ours = device.drafter
    k = min(device.drafts.shape[1], MAX_DRAFT_LEN, 4)
    text: list[int] = np.random.default_rng(0).integers(NUM_WORDS, size=LENGTHS[-1]).tolist()
    owner = Owner(salt=b"check")
    request = Admission(0, 0.0, Access.ALL & ~Access.SERVICE, PROMPT_LEN, owner)
    request = request._replace(began_at=time.monotonic())
    device.begin(0, request, PROMPT_LEN)
    answers = AnswerIndex(ours.capacity, ours.labels) if ours.capacity else None
    host = Drafter(vocab_size, (ours.rooms.of(0)[1],) * 2)
    slot = host.open(pack(text[:PROMPT_LEN]), ours.constants[0], answers, owner)
    session = Session(bytearray(pack(text[:PROMPT_LEN])), request)
    if answers and not ours.remembers:
        other = Session(bytearray(pack(text[::-1])), request._replace(prompt_len=1, owner=Owner()))
        chunks = other.take_chunks()
        answers.add(chunks)
        Feed(memory.arrays, ours.capacity, ours.labels, Lease(math.inf)).add(chunks)
    for length in LENGTHS:
        new = pack(text[session.num_tokens : length])
        host.append([slot], [new])
        session.history += new
        [(tokens, confidences, _)] = host.draft([slot], k)
        padding = [0] * (k - len(confidences))
        draft, told = _step(device, text[:length], k)
        expected = for_budget(np.array([[*confidences, *padding]]) / 255)
        if draft != unpack(tokens) + padding or not np.allclose(told, expected):
            raise CheckFailedError("the device's drafts differ from the host's")
        if answers and ours.remembers:
            answers.add(session.take_chunks())
    device.mailbox.post_lease(Lease())


def _check_waits(device: Device) -> None:
    mailbox = device.mailbox

    def step(limit_s: float) -> int:
        mailbox.post_wait_rule(mailbox.launched + 1, WaitRule(1, limit_s), has_model=True)
        return _step(device, HISTORY, 1)[0][0]

    device.begin(0, Admission(0, 0.0, Access.SERVICE, len(HISTORY)), len(HISTORY))
    step(UNANSWERED_WAIT_S)  # the deadline alone must end this one
    with ThreadPoolExecutor(1) as pool:
        answered = pool.submit(_answer, mailbox, mailbox.launched + 1)
        started = time.monotonic()
        draft = step(ANSWERED_WAIT_S)
        was_released = time.monotonic() - started < ANSWERED_WAIT_S
    mailbox.end_waits()
    if not answered.result():
        raise CheckFailedError("what the device wrote to shared memory did not arrive")
    if draft != GUESS or not was_released:
        raise CheckFailedError("the device did not see what was written to shared memory")


def _answer(mailbox: Mailbox, number: int) -> bool:
    deadline = time.monotonic() + ANSWERED_WAIT_S
    while (step := mailbox.read_step(number)) is None:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    tokens = mailbox.take_tokens(step.slots, step.generations, np.zeros(1, np.int64), step.lengths)
    table = (0, len(HISTORY), *guesses.join([(pack([GUESS]), b"\xff")]))
    mailbox.write_guesses(step.slots, step.generations, [table], Rules(1, 0))
    mailbox.release(number)
    return tokens == [pack(HISTORY)]
