"""An engine with a real mailbox and a real courier, whose device is the host's form of the drafter.

It has the calls of a `DraftClient`, and serves only a memory-only service: it reads no guesses.
"""

import time

import numpy as np

from starsd_vllm.client.access import admitted, new_answer_id
from starsd_vllm.client.ending import Spelling
from starsd_vllm.client.link import hello_of
from starsd_vllm.client.mirror import STEP_TOKENS
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.drafting import loops
from starsd_vllm.drafting.host import Answers, Drafter
from starsd_vllm.drafting.index import Labels
from starsd_vllm.mailbox import layout as lay
from starsd_vllm.mailbox.box import Mailbox
from starsd_vllm.mailbox.layout import FIELDS_MASK, STAMP_SHIFT, Layout, stamp
from starsd_vllm.mailbox.memory import SharedMemory
from starsd_vllm.mailbox.orders import Orders
from starsd_vllm.mailbox.supervisor import Supervisor
from starsd_vllm.protocol.tokens import pack, unpack

NUM_SLOTS, MAX_LEN = 256, 1 << 17


class SimulatedEngine:
    def __init__(self, endpoint, vocabulary, k, scope):
        options, labels = ClientOptions(scope=scope), Labels(time.monotonic())
        self._memory = memory = SharedMemory(Layout.of(NUM_SLOTS, k, MAX_LEN, is_fed=True))
        self._mailbox, self._arrays = Mailbox(memory.arrays), memory.arrays
        self._drafter, self._answers = (
            Drafter(vocabulary.size),
            Answers(options.memory_tokens, labels),
        )
        self._requests, self._free, self._num_opened = {}, list(range(NUM_SLOTS)), 0
        self._ended, self._number, self._taken = [], 0, 0
        orders = Orders(
            *(endpoint, {"scope": scope}, hello_of(options, vocabulary), 1, memory.layout),
            *(memory.fd, 10, False, Spelling(), vocabulary.size, (labels.now, labels.key)),
        )
        self.courier = Supervisor(orders, lambda: None)
        assert not self.courier.start()

    def open(self, tag, prompt):
        slot, self._num_opened = self._free.pop(), self._num_opened + 1
        request = admitted(len(prompt))._replace(began_at=time.monotonic(), answer=new_answer_id())
        own = self._drafter.open(pack(prompt), True, self._answers, request.owner)
        self._requests[tag] = [slot, stamp(self._num_opened), own, list(prompt), 0]
        self._mailbox.describe(slot, stamp(self._num_opened), request, len(prompt))
        self.courier.wake()

    def release(self, tag):
        """As in vLLM, the worker hears of it with the next step."""
        slot, _, own, *_ = self._requests.pop(tag)
        self._drafter.close(own)
        self._ended.append(slot)

    def confidences(self, tag):
        return []

    def propose(self, new_tokens, k):
        while self._ended:
            self._mailbox.vacate(slot := self._ended.pop())
            self._free.append(slot)
        self._take_feed()
        requests = [self._requests[tag] for tag in new_tokens]
        slots = [own for _, _, own, *_ in requests]
        self._drafter.append(slots, list(map(pack, new_tokens.values())))
        drafts = [unpack(tokens) for tokens, _, _ in self._drafter.draft(slots, k)]
        self._number += 1
        self._mailbox.announce(self._number, len(requests), k, False, 0)
        records = self._arrays["records"][self._number % lay.NUM_STEPS]
        for record, request, tokens, draft in zip(
            records, requests, new_tokens.values(), drafts, strict=False
        ):
            slot, generation, _, history, _ = request
            history += tokens
            self._post(request)
            told = [lay.FILLED | token for token in draft] + [0] * (k - len(draft))
            fields = [slot << lay.SLOT_SHIFT | generation << 1 | 1, len(history), *told]
            record[: 2 + k] = np.array(fields) | stamp(self._number) << STAMP_SHIFT
        return dict(zip(new_tokens, drafts, strict=True))

    def close(self):
        self.courier.stop()
        self._memory.close()

    def _post(self, request):
        (slot, generation, _, history, posted), ring = request, self._arrays["tokens"][request[0]]
        ack = self._arrays["acks"].item(slot)
        num_read = ack & FIELDS_MASK if ack >> STAMP_SHIFT == generation else 0
        stop = request[-1] = min(len(history), num_read + len(ring))
        laps, places = np.divmod(np.arange(posted, stop), len(ring))
        ring[places] = (
            generation << STAMP_SHIFT | laps << lay.ID_BITS | np.array(history[posted:stop], int)
        )

    def _take_feed(self):
        fed, feed = self._mailbox.fed, self._arrays["feed"]
        if (fed ^ self._taken) >> STAMP_SHIFT:
            self._answers.clear(self._answers.capacity)
            self._taken = fed & ~FIELDS_MASK
        places = (self._taken & FIELDS_MASK) + np.arange(min(fed - self._taken, STEP_TOKENS))
        loops.enter(self._answers.words, feed[places % len(feed)])
        self._taken = self._arrays["control"][lay.TAKEN] = self._taken + len(places)
