"""An engine with a real mailbox, whose device is the host's form of the drafter.

It has the calls of a `DraftClient`. tests/benchmarks holds its drafts equal to the kernels'.
"""

import time

import numpy as np

from starsd_vllm.client.access import admitted, new_answer_id
from starsd_vllm.client.ending import Spelling
from starsd_vllm.client.link import hello_of
from starsd_vllm.client.mirror import STEP_TOKENS
from starsd_vllm.drafting import loops
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.index import Labels
from starsd_vllm.drafting.mixer import SURE
from starsd_vllm.mailbox import layout as lay
from starsd_vllm.mailbox.box import Mailbox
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
from starsd_vllm.protocol.tokens import pack, unpack

MAX_LEN = 1 << 17
DEVICE_S = 0.000_050  # the aim for our kernels, which no GPU has confirmed


class SimulatedEngine:
    """`wake` and `wait` stand for its courier. The second takes a limit, and a test of its end."""

    def __init__(self, vocabulary, k, options, num_slots=256, clock=time.monotonic):
        self.options, self.labels, self._clock = options, Labels(clock()), clock
        self.memory = SharedMemory(Layout.of(num_slots, k, MAX_LEN, bool(options.scope)))
        self.mailbox, self._arrays = Mailbox(self.memory.arrays), self.memory.arrays
        self._vocabulary, self._drafter = vocabulary, Drafter(vocabulary.size)
        self._answers = AnswerIndex(options.memory_tokens, self.labels) if options.scope else None
        self._requests, self._free, self._num_opened = {}, list(range(num_slots)), 0
        self._ended, self.num_steps, self._taken = [], 0, 0
        self.wake = self.wait = lambda *args: None
        self.num_drafts = self.num_guessed = self.num_waits = 0

    def orders(self, endpoint):
        hello = hello_of(self.options, self._vocabulary)
        return CourierConfig(
            *(
                endpoint,
                {"scope": self.options.scope},
                hello,
                1,
                self.memory.layout,
                self.memory.fd,
            ),
            *(10, False, Spelling(), self._vocabulary.size, (self.labels.now, self.labels.key)),
        )

    def open(self, tag, prompt):
        self._vacate()
        slot, self._num_opened = self._free.pop(), self._num_opened + 1
        request = admitted(len(prompt))._replace(began_at=self._clock(), answer=new_answer_id())
        own = self._drafter.open(pack(prompt), True, self._answers, request.owner)
        self._requests[tag] = [slot, stamp(self._num_opened), own, list(prompt), 0]
        self.mailbox.describe(slot, stamp(self._num_opened), request, len(prompt))
        self.wake()

    def release(self, tag):
        """As in vLLM, the worker hears of it with the next step."""
        slot, _, own, *_ = self._requests.pop(tag)
        self._drafter.close(own)
        self._ended.append(slot)

    def confidences(self, tag):
        return []

    def propose(self, new_tokens, k):
        self._vacate()
        if self._answers:
            self._take_feed()
        requests, control = [self._requests[tag] for tag in new_tokens], self._arrays["control"]
        self._drafter.append([each[2] for each in requests], list(map(pack, new_tokens.values())))
        self.num_steps += 1
        stamped, index = stamp(self.num_steps) << STAMP_SHIFT, self.num_steps % lay.NUM_STEPS
        may_wait = self.mailbox.announce(
            self.num_steps, len(requests), k, False, self.mailbox.has_model
        )
        records = self._arrays["records"][index, : len(requests)]
        for record, request, tokens in zip(records, requests, new_tokens.values(), strict=True):
            slot, generation, _, history, _ = request
            history += tokens
            self._post(request)
            record[:2] = (
                stamped | slot << lay.SLOT_SHIFT | generation << 1 | 1,
                stamped | len(history),
            )
        drafts, told = self._pick(requests, k)
        records[:, 2 : 2 + k] = stamped | told
        missing, terms = np.flatnonzero(told[:, 0] & lay.COMPLETE == 0), control.item(lay.TERMS)
        is_met = len(missing) >= terms >> lay.LIMIT_BITS & lay.MAX_SLOTS
        limit_us = (
            terms & lay.MAX_LIMIT_US
            if may_wait and is_met and terms & ~FIELDS_MASK == stamped
            else 0
        )
        self._arrays["verdicts"][index, 0] = stamped | limit_us
        self.wake()
        if limit_us and len(missing):
            self.wait(limit_us / 1e6, lambda: control[lay.RELEASED] == stamp(self.num_steps))
            again, told[missing] = self._pick([requests[row] for row in missing], k)
            records[missing, 2 + k :] = stamped | told[missing]
            drafts = [again.pop(0) if row in missing else each for row, each in enumerate(drafts)]
            self.num_waits += 1
        self.num_drafts += len(drafts)
        self.num_guessed += int(np.count_nonzero(told[:, 0] >> lay.ORIGIN_SHIFT == 2))
        return dict(zip(new_tokens, drafts, strict=True))

    def _vacate(self):
        while self._ended:
            self.mailbox.vacate(slot := self._ended.pop())
            self._free.append(slot)

    def _pick(self, requests, k):
        """The drafts, and the words that tell the courier of them."""
        rules = self._arrays["control"][[lay.RULES + each[0] for each in requests]].tolist()
        lengths = [min(k, (each & 255) + 1) for each in rules]
        guesses = list(map(self._guess, requests, lengths))
        drafted = self._drafter.draft([each[2] for each in requests], k, guesses)
        drafts, told = [unpack(each[0]) for each in drafted], np.zeros((len(requests), k), np.int64)
        for row, (_, sure, origin) in enumerate(drafted):
            least = (rules[row] >> 8) / lay.CONFIDENCE_SCALE
            complete = is_complete(guesses[row][1], lengths[row], least)
            complete |= len(sure) == k and min(sure) >= SURE
            told[row, : len(sure)] = [lay.FILLED | token for token in drafts[row]]
            told[row] |= lay.COMPLETE * complete | origin << lay.ORIGIN_SHIFT
        return drafts, told

    def _guess(self, request, length):
        slot, generation, _, history, _ = request
        rows = self._arrays["guesses"][slot]
        lag = len(history) - (rows.item(0) >> lay.POSITION_SHIFT) & lay.POSITION_MASK
        if rows.item(0) >> STAMP_SHIFT == generation and lag < rows.shape[1]:
            fits = (rows[:, :lag] & ID_MASK == history[len(history) - lag :]).all(1)
            for row in rows[fits & (rows[:, lag] != 0)][:1]:
                words = [word for word in row[lag : lag + length].tolist() if word]
                return pack([w & ID_MASK for w in words]), bytes(w >> ID_BITS & 255 for w in words)
        return b"", b""

    def _post(self, request):
        (slot, generation, _, history, posted), ring = request, self._arrays["tokens"][request[0]]
        ack = self._arrays["acks"].item(slot)
        num_read = ack & FIELDS_MASK if ack >> STAMP_SHIFT == generation else 0
        stop = request[-1] = min(len(history), num_read + len(ring))
        for at in range(posted, stop):
            lap, place = divmod(at, len(ring))
            ring[place] = generation << STAMP_SHIFT | lap << ID_BITS | history[at]

    def _take_feed(self):
        fed, feed = self.mailbox.fed, self._arrays["feed"]
        if (fed ^ self._taken) >> STAMP_SHIFT:
            self._answers.clear(self._answers.capacity)
            self._taken = fed & ~FIELDS_MASK
        places = (self._taken & FIELDS_MASK) + np.arange(min(fed - self._taken, STEP_TOKENS))
        loops.enter(self._answers.words, feed[places % len(feed)])
        self._taken = self._arrays["control"][lay.TAKEN] = self._taken + len(places)
