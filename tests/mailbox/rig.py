"""The real kernels on their own, on a GPU or under Triton's interpreter."""

import math

import torch

from starsd_vllm.client.access import Access, Admission
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.pacing import NO_WAIT
from starsd_vllm.client.retention import Lease
from starsd_vllm.drafting.device import Histories
from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.mailbox.chooser import Chooser, Head
from starsd_vllm.mailbox.device import Device
from starsd_vllm.mailbox.feed import Feed
from starsd_vllm.mailbox.layout import Layout
from starsd_vllm.mailbox.memory import SharedMemory
from starsd_vllm.mailbox.swaps import Swaps
from tests.support.slots import Slots
from tests.support.toy import VOCAB_SIZE


class Rig:
    def __init__(self, num_slots=3, k=4, ring_len=16, max_len=256, has_courier=True, **options):
        where = "cuda" if torch.cuda.is_available() else "cpu"
        self.slots, self.drafts = (
            Slots(num_slots, max_len, where),
            Drafts.zeros(num_slots, k, where),
        )
        self.memory, self.options = (
            SharedMemory(Layout(num_slots, k, ring_len, feed_len=2048)),
            ClientOptions(**{"memory_tokens": 1024, **options}),
        )
        self.device = Device(
            self.memory, self.options, *self.drafts, VOCAB_SIZE, max_len, has_courier
        )
        self.mailbox, self.requests, self.k = self.device.mailbox, {}, k
        self.histories = Histories(self.slots.all_token_ids.gpu, self.slots.total_len.gpu)
        self.mailbox.post_terms(0, NO_WAIT, has_model=has_courier)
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
    """What a speculator does beside its head, whose drafts and chances the test gives."""

    def __init__(self, device, histories, slots, samples=False, shows_seeds=True, **tensors):
        self.drafts, self._slots = torch.zeros_like(device.drafts), slots
        self.temperatures = torch.zeros_like(self.drafts[:, 0], dtype=torch.float32)
        self.swaps = Swaps(self.drafts)
        self.swaps.attach(**tensors)
        head = Head(samples, shows_seeds, VOCAB_SIZE)
        self.chooser = Chooser(device, histories, head, self.swaps)

    def step(self, new_tokens, drafts, probs=None, meanwhile=lambda: None, has_run=True):
        """`probs` has a dict of the likely tokens for each place, the same for all requests."""
        batch, num_sampled = self._slots.commit(new_tokens)
        n, k, slots = batch.num_reqs, self.drafts.shape[1], batch.idx_mapping
        self.chooser.post(slots, num_sampled, n, k)
        meanwhile()
        self.drafts[:n] = torch.tensor(drafts)
        sketches = self.chooser.sketches
        sketches.log_probs[slots] = -math.inf if probs else math.nan
        for place, likely in enumerate(probs or ()):
            for token, prob in likely.items():
                at = slots, place, token % sketches.ids.shape[2]
                sketches.ids[at], sketches.log_probs[at] = token, math.log(prob)
        self.chooser.choose(self.temperatures, self.drafts if has_run else None)
        self.swaps.apply(slots, n, self.drafts)
        return dict(zip(new_tokens, self.drafts.tolist(), strict=False))
