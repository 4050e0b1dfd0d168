"""The real kernels on their own, on a GPU or under Triton's interpreter."""

import math

import torch

from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.pacing import NO_WAIT
from starsd_vllm.client.retention import Lease
from starsd_vllm.client.session import Access, Admission
from starsd_vllm.drafting.device import TokenTable
from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.mailbox.beside_head import BesideHead, HeadTraits
from starsd_vllm.mailbox.courier import Feed
from starsd_vllm.mailbox.device import Device
from starsd_vllm.mailbox.edits import Edits
from starsd_vllm.mailbox.layout import Layout, SharedMemory
from tests.support.slots import Slots
from tests.support.toy import VOCAB_SIZE

OURS = [5, 6, 7, 8]


class Rig:
    def __init__(self, num_slots=3, k=4, ring_len=16, max_len=256, has_courier=True, **options):
        where = "cuda" if torch.cuda.is_available() else "cpu"
        self.slots = Slots(num_slots, max_len, where)
        self.drafts = Drafts.zeros(num_slots, k, where)
        self.memory = SharedMemory(Layout(num_slots, k, ring_len, feed_len=2048))
        self.options = ClientOptions(**{"memory_tokens": 1024, **options})
        self.device = Device(
            self.memory, self.options, *self.drafts, VOCAB_SIZE, max_len, has_courier
        )
        self.mailbox = self.device.mailbox
        self.requests = {}
        self.k = k
        self.histories = TokenTable(self.slots.all_token_ids.gpu, self.slots.total_len.gpu)
        self.mailbox.post_wait_rule(0, NO_WAIT, has_model=has_courier)
        drafter = self.device.drafter
        self.feed = Feed(self.memory.arrays, drafter.capacity, drafter.labels, Lease(math.inf))

    def add(self, req_id, tokens, access=Access.ALL, temperature=0.0, **fields):
        request = self.requests[req_id] = Admission(0, temperature, access, len(tokens), **fields)
        self.device.begin(self.slots.add(req_id, tokens), request, len(tokens))

    def finish(self, req_id):
        slot = self.slots.req_id_to_index[req_id]
        self.device.end(slot)
        del self.requests[req_id]
        self.slots.remove(req_id)

    def step(self, new_tokens, k=None):
        batch, num_sampled = self.slots.commit(new_tokens)
        self.drafts.ids.fill_(-1)  # as vLLM may
        k = self.k if k is None else k
        self.device.propose(self.histories, batch.idx_mapping, num_sampled, batch.num_reqs, k)
        return dict(zip(new_tokens, self.drafts.ids.tolist(), strict=False))

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.device.close()
        self.memory.close()


class StandInHead:
    """What a speculator does beside its head, whose logits the test gives."""

    def __init__(self, device, histories, slots, num_tokens=2, mixes=True, **described):
        (num_slots, k) = device.drafts.shape
        where = device.drafts.device
        self.edits = Edits(num_slots, k, num_tokens, where)
        self.own = Drafts.zeros(num_slots, k, where)
        head = HeadTraits(num_tokens, described.pop("vocab_size", VOCAB_SIZE), mixes, **described)
        self.beside = BesideHead(device, head, self.edits)
        self._histories = histories
        self._slots = slots
        self.out, self.temperatures = (
            Drafts(device.drafts, device.confidences),
            self.own[1][:, 0].clone(),
        )
        self.own.confidences.fill_(0.5)
        self.predictions = self.sampled = None

    @classmethod
    def on(cls, rig, **described):
        return cls(rig.device, rig.histories, rig.slots, **described)

    def step(self, new_tokens, logits_after, k=None, draw=lambda logits, place: logits.argmax(1)):
        """`logits_after` takes a request's id and the head's tokens so far."""
        batch, num_sampled = self._slots.commit(new_tokens)
        n = batch.num_reqs
        slots = batch.idx_mapping
        head = self.beside.head
        tokens = self.own.ids
        self.beside.begin(self._histories, slots, num_sampled, n, k or tokens.shape[1])
        self.logits = []
        for place in range(head.num_tokens):
            rows = zip(new_tokens, tokens[:, :place].tolist(), strict=False)
            logits = torch.stack([logits_after(*each) for each in rows]).to(tokens.device)
            if head.mixes:
                self.beside.mix(logits, slots, tokens, self.temperatures, tokens.new_tensor(place))
            self.logits.append(logits)
            tokens[:n, place] = draw(logits, place)
        self.beside.finish(slots, n, tokens, self.temperatures)
        self.edits.apply(slots, n, self.own, self.out, self.predictions)
        if self.sampled:
            self.edits.write_rows(slots, n, self.temperatures, self.sampled)
        return dict(zip(new_tokens, self.out.ids.tolist(), strict=False))


def saying(tokens, chance=0.9):
    """A head that gives these tokens this chance. It has none for those of OURS."""

    def logits_after(req_id, before):
        logits = torch.full((VOCAB_SIZE,), math.log((1 - chance) / (VOCAB_SIZE - 5)))
        logits[OURS] = -math.inf
        logits[tokens[len(before)]] = math.log(chance)
        return logits + 7

    return logits_after
