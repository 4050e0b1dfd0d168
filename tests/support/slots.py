"""Requests as vLLM 0.36 keeps them for a speculator: its RequestState and InputBatch."""

from types import SimpleNamespace

import numpy as np
import torch

from starsd_vllm.client.session import Spelling
from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.engine.request_table import RequestTable
from starsd_vllm.engine.startup import Setup
from starsd_vllm.engine.steps import Steps
from starsd_vllm.engine.verification import Verifier
from starsd_vllm.protocol.scopes import salt_digest
from tests.support import toy


class Slots:
    def __init__(self, num_slots, max_len, device="cpu"):
        def zeros(*shape):
            return SimpleNamespace(gpu=torch.zeros(shape, dtype=torch.int32, device=device))

        self.device = torch.device(device)
        self.all_token_ids = zeros(num_slots, max_len)
        self.total_len = zeros(num_slots)
        self.prompt_len, self.prefill_len = (
            SimpleNamespace(np=np.zeros(num_slots, np.int32)) for _ in range(2)
        )
        self.max_seq_len = np.full(num_slots, max_len + 2)
        self.num_computed_prefill_tokens = np.zeros(num_slots, np.int32)
        self.index_to_req_id = {}
        self.req_id_to_index = {}
        self.histories = {}
        self._free = list(range(num_slots))[::-1]

    def add(self, req_id, tokens, prompt_len=None):
        slot = self.req_id_to_index[req_id] = self._free.pop()
        self.index_to_req_id[slot] = req_id
        self.histories[req_id] = []
        self.prompt_len.np[slot] = prompt_len or len(tokens)
        self.prefill_len.np[slot] = len(tokens)
        self.append(req_id, tokens)
        return slot

    def append(self, req_id, tokens):
        slot = self.req_id_to_index[req_id]
        history = self.histories[req_id]
        start = len(history)
        history += tokens
        self.all_token_ids.gpu[slot, start : len(history)] = torch.tensor(tokens)
        self.total_len.gpu[slot] = len(history)

    def remove(self, req_id):
        self._free.append(slot := self.req_id_to_index.pop(req_id))
        del self.index_to_req_id[slot]
        return self.histories.pop(req_id)

    def commit(self, new_tokens):
        """Return the step's batch, and its `num_sampled`."""
        for req_id, tokens in new_tokens.items():
            self.append(req_id, tokens)
        slots = torch.tensor([self.req_id_to_index[r] for r in new_tokens], device=self.device)
        batch = SimpleNamespace(req_ids=list(new_tokens), num_reqs=len(slots), idx_mapping=slots)
        counts = [len(tokens) for tokens in new_tokens.values()]
        return batch, torch.tensor(counts, dtype=torch.int32, device=self.device)


def new_request(tokens, seed=None, temperature=0.0, mm_features=(), lora=None, **xargs):
    params = SimpleNamespace(seed=seed, temperature=temperature, extra_args=xargs)
    params.watermarking = xargs.pop("watermarking", True)
    params.eos_token_id = xargs.pop("eos", None)
    params.skip_special_tokens = True
    params.stop_token_ids = xargs.pop("stop_token_ids", [])
    params.stop = xargs.pop("stop", [])
    carried = {"starsd_salt": salt_digest(xargs.pop("cache_salt", None))}
    carried["starsd_age_s"] = xargs.pop("queued_s", 0.0)
    carried["starsd_prediction"] = xargs.pop("prediction", None)
    if xargs.pop("is_seen", True):
        xargs["starsd_seen"] = 1
    if not xargs.pop("store", True):
        xargs["starsd_unstored"] = 1
    return SimpleNamespace(
        **carried,
        sampling_params=params,
        prefill_token_ids=list(tokens),
        mm_features=mm_features,
        lora_request=lora and SimpleNamespace(lora_name="tuned", lora_path=lora),
        prompt_embeds=None,
    )


class Worker:
    """Either real step, for the toy's vocabulary. It uses a GPU if there is one."""

    def __init__(self, endpoint, num_slots=4, k=4, max_len=256, watermarks=False, **options):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.slots = Slots(num_slots, max_len, device)
        self.drafts = Drafts.zeros(num_slots, k, device)
        described = {"beside_head": options.pop("beside_head", False), "watermarks": watermarks}
        described["spelling"] = Spelling(tuple(f" t{i}" for i in range(toy.VOCAB_SIZE)))
        setup = Setup(endpoint, options, toy.VOCABULARY, toy.VOCAB_SIZE, **described)
        self.requests = RequestTable()
        self.steps = Steps(
            setup, self.slots, self.requests, self.drafts, adaptive=True, reports_hits=True
        )
        self.k = k
        self.histories = self.slots.histories

    def add(self, req_id, tokens, prompt_len=None, max_tokens=10_000, **fields):
        verifier = fields.pop("verifier", Verifier.SHARED_NOISE)
        slot = self.slots.add(req_id, tokens, prompt_len)
        self.slots.max_seq_len[slot] = self.slots.prompt_len.np[slot] + max_tokens
        self.steps.add(self.requests.add(req_id, slot), new_request(tokens, **fields), verifier)

    def finish(self, req_id):
        self.steps.finish(self.requests.finish({req_id}))
        self.slots.remove(req_id)

    def step(self, new_tokens, k=None):
        """Each request's k places."""
        batch, num_sampled = self.slots.commit(new_tokens)
        self.steps.current.propose(batch, num_sampled, self.k if k is None else k, ())
        return dict(zip(new_tokens, self.drafts.ids.tolist(), strict=False))

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.steps.close()
