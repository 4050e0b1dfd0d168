"""An engine's side of the mailbox step, with the host's form of the drafter in place of a GPU.

It has the calls of a `DraftClient`. tests/evaluate/test_simulator.py holds the words that it
writes to the mailbox equal to those of the real kernels.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.client.link import hello_of
from starsd_vllm.client.local_log import STEP_TOKENS
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.session import Spelling, admitted, new_answer_id
from starsd_vllm.drafting import loops
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.index import FROM_GUESS, Labels
from starsd_vllm.drafting.mixer import SURE
from starsd_vllm.mailbox import layout as lay
from starsd_vllm.mailbox.host import Mailbox
from starsd_vllm.mailbox.layout import (
    FIELDS_MASK,
    ID_BITS,
    ID_MASK,
    STAMP_SHIFT,
    Layout,
    SharedMemory,
    stamp,
)
from starsd_vllm.mailbox.supervisor import CourierConfig
from starsd_vllm.protocol.guesses import is_complete
from starsd_vllm.protocol.tokens import pack, pack_each, unpack
from starsd_vllm.protocol.vocabulary import Vocabulary

MAX_MODEL_LEN = 1 << 17
# The aim for our kernels in each step, which no GPU has confirmed.
DEVICE_S = 0.000_050


@dataclass(slots=True)
class _Request:
    slot: int  # in the mailbox
    generation: int
    drafter_slot: int
    history: list[int]
    num_posted: int = 0


class SimulatedEngine:
    def __init__(
        self,
        vocabulary: Vocabulary,
        k: int,
        options: ClientOptions,
        num_slots: int = 256,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.options = options
        self.memory = SharedMemory(Layout.of(num_slots, k, MAX_MODEL_LEN, bool(options.scope)))
        self.mailbox = Mailbox(self.memory.arrays)
        # These two stand for its courier. `wait` takes a limit, and a test for the wait's end.
        self.wake: Callable[[], None] = lambda: None
        self.wait: Callable[[float, Callable[[], bool]], None] = lambda limit_s, is_over: None
        self.num_steps = 0
        self.num_waits = 0
        self.num_drafts = 0
        self.num_guessed = 0  # the drafts that began with a guess of the service's
        self._arrays = self.memory.arrays
        self._vocabulary = vocabulary
        self._clock = clock
        self._labels = Labels(clock(), b"simulated")
        self._drafter = Drafter(vocabulary.size)
        self._answers = AnswerIndex(options.memory_tokens, self._labels) if options.scope else None
        self._requests: dict[int, _Request] = {}
        self._free_slots = list(range(num_slots))
        self._ended_slots: list[int] = []
        self._num_opened = 0
        self._taken = 0  # how far it has read the feed of its scope's answers

    def courier_config(self, endpoint: str) -> CourierConfig:
        return CourierConfig(
            endpoint=endpoint,
            options={"scope": self.options.scope},
            hello=hello_of(self.options, self._vocabulary),
            num_in_lockstep=1,
            layout=self.memory.layout,
            memory_fd=self.memory.fd,
            greeting_timeout_s=10,
            beside_head=False,
            spelling=Spelling(),
            vocab_size=self._vocabulary.size,
            labels=(self._labels.now, self._labels.key),
        )

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None:
        self._vacate()
        self._num_opened += 1
        admission = admitted(len(prompt), **options)
        admission = admission._replace(began_at=self._clock(), answer=new_answer_id())
        request = self._requests[tag] = _Request(
            slot=self._free_slots.pop(),
            generation=stamp(self._num_opened),
            drafter_slot=self._drafter.open(pack(prompt), True, self._answers, admission.owner),
            history=list(prompt),
        )
        self.mailbox.describe(request.slot, request.generation, admission, len(prompt))
        self.wake()

    def release(self, tag: int, /) -> None:
        """As in vLLM, the worker hears of it with the next step."""
        request = self._requests.pop(tag)
        self._drafter.close(request.drafter_slot)
        self._ended_slots.append(request.slot)

    def confidences(self, tag: int, /) -> list[float]:
        return []

    def propose(self, new_tokens: Mapping[int, list[int]], k: int, /) -> dict[int, list[int]]:
        self._vacate()
        if self._answers:
            self._take_feed(self._answers)
        requests = [self._requests[tag] for tag in new_tokens]
        drafter_slots = [request.drafter_slot for request in requests]
        self._drafter.append(drafter_slots, pack_each(new_tokens.values()))

        self.num_steps += 1
        step_stamp = stamp(self.num_steps)
        stamped = step_stamp << STAMP_SHIFT
        index = self.num_steps % lay.NUM_STEPS
        mailbox = self.mailbox
        may_wait = mailbox.announce(self.num_steps, len(requests), k, False, mailbox.has_model)
        records = self._arrays["records"][index, : len(requests)]
        for record, request, tokens in zip(records, requests, new_tokens.values(), strict=True):
            request.history += tokens
            self._post_tokens(request)
            record[0] = stamped | request.slot << lay.SLOT_SHIFT | request.generation << 1 | 1
            record[1] = stamped | len(request.history)
        drafts, words = self._pick(requests, k)
        records[:, 2 : 2 + k] = stamped | words

        missing = np.flatnonzero(words[:, 0] & lay.COMPLETE == 0)
        limit_us = self._limit_us(stamped, len(missing)) if may_wait else 0
        self._arrays["verdicts"][index, 0] = stamped | limit_us
        self.wake()
        if limit_us and len(missing):
            control = self._arrays["control"]
            self.wait(limit_us / 1e6, lambda: control[lay.RELEASED] == step_stamp)
            second_drafts, words[missing] = self._pick([requests[row] for row in missing], k)
            records[missing, 2 + k :] = stamped | words[missing]
            for row, draft in zip(missing, second_drafts, strict=True):
                drafts[row] = draft
            self.num_waits += 1
        origins = words[:, 0] >> lay.ORIGIN_SHIFT
        self.num_guessed += int(np.count_nonzero(origins == FROM_GUESS))
        self.num_drafts += len(drafts)
        return dict(zip(new_tokens, drafts, strict=True))

    def _vacate(self) -> None:
        for slot in self._ended_slots:
            self.mailbox.vacate(slot)
        self._free_slots += self._ended_slots
        self._ended_slots = []

    def _limit_us(self, stamped: int, num_missing: int) -> int:
        """How long this step may wait, by the terms that the courier has posted for it."""
        wait_rule: int = self._arrays["control"].item(lay.WAIT_RULE)
        min_missing = wait_rule >> lay.LIMIT_BITS & lay.MAX_SLOTS
        if wait_rule & ~FIELDS_MASK != stamped or num_missing < min_missing:
            return 0
        return wait_rule & lay.MAX_LIMIT_US

    def _pick(self, requests: list[_Request], k: int) -> tuple[list[list[int]], NDArray[np.int64]]:
        """The drafts, and the words that tell the courier of them."""
        rules = self._arrays["control"][[lay.RULES + each.slot for each in requests]].tolist()
        lengths = [min(k, (each & 255) + 1) for each in rules]
        guesses = list(map(self._guess, requests, lengths))
        drafted = self._drafter.draft([each.drafter_slot for each in requests], k, guesses)
        drafts = []
        words = []
        for row, (tokens, confidences, origin) in enumerate(drafted):
            min_confidence = (rules[row] >> 8) / lay.CONFIDENCE_SCALE
            complete = is_complete(guesses[row][1], lengths[row], min_confidence)
            complete |= len(confidences) == k and min(confidences) >= SURE
            flags = lay.COMPLETE * complete | origin << lay.ORIGIN_SHIFT
            draft = unpack(tokens)
            drafts.append(draft)
            words.append([flags | lay.FILLED | each for each in draft] + [flags] * (k - len(draft)))
        return drafts, np.array(words, np.int64)

    def _guess(self, request: _Request, length: int) -> tuple[bytes, bytes]:
        """The tokens and the confidences of the first guess that has foreseen the history."""
        history = request.history
        rows = self._arrays["guesses"][request.slot]
        first_word = rows.item(0)
        lag = len(history) - (first_word >> lay.POSITION_SHIFT) & lay.POSITION_MASK
        if first_word >> STAMP_SHIFT == request.generation and lag < rows.shape[1]:
            has_foreseen = (rows[:, :lag] & ID_MASK == history[len(history) - lag :]).all(1)
            for row in rows[has_foreseen & (rows[:, lag] != 0)][:1]:
                words = [word for word in row[lag : lag + length].tolist() if word]
                tokens = pack([word & ID_MASK for word in words])
                return tokens, bytes(word >> ID_BITS & 255 for word in words)
        return b"", b""

    def _post_tokens(self, request: _Request) -> None:
        ring = self._arrays["tokens"][request.slot]
        ack = self._arrays["acks"].item(request.slot)
        num_read = ack & FIELDS_MASK if ack >> STAMP_SHIFT == request.generation else 0
        stop = min(len(request.history), num_read + len(ring))
        stamped = request.generation << STAMP_SHIFT
        for position in range(request.num_posted, stop):
            lap, index = divmod(position, len(ring))
            ring[index] = stamped | lap << ID_BITS | request.history[position]
        request.num_posted = stop

    def _take_feed(self, answers: AnswerIndex) -> None:
        fed = self.mailbox.fed
        feed = self._arrays["feed"]
        if (fed ^ self._taken) >> STAMP_SHIFT:
            answers.clear(answers.capacity)
            self._taken = fed & ~FIELDS_MASK
        places = (self._taken & FIELDS_MASK) + np.arange(min(fed - self._taken, STEP_TOKENS))
        loops.enter(answers.words, feed[places % len(feed)])
        self._taken += len(places)
        self._arrays["control"][lay.TAKEN] = self._taken
