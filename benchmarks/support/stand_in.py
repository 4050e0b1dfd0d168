"""A stand-in for a GPU engine: a CUDA graph of a fixed length, with the host one step ahead.

Its answers are replayed. They lie in the token table from the start, and a step only moves each
history's length past the tokens that it accepts.
"""

import random
import time
from types import SimpleNamespace

import torch

from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.engine.request_table import RequestTable
from starsd_vllm.engine.startup import Setup
from starsd_vllm.engine.steps import Steps
from starsd_vllm.engine.verification import Verifier
from tests.support import toy
from tests.support.slots import Slots, new_request

K = 4
PROMPT_LEN = 64
LIFE_STEPS = 100
MAX_LEN = PROMPT_LEN + (K + 1) * (LIFE_STEPS + 1)
HOST_S = 0.002  # vLLM's own work on the host in a step


def make_texts(count):
    """Invent texts in which three tokens out of four are those that the toy draft model expects."""
    rng = random.Random(0)
    texts = []
    for _ in range(count):
        text = rng.choices(range(toy.VOCAB_SIZE), k=PROMPT_LEN)
        while len(text) < MAX_LEN:
            text += toy.verify(text, [], rng)
        texts.append(text)
    return texts


class Forward:
    """Matrix products that keep the GPU busy for `seconds`. On a CPU, there are none."""

    def __init__(self, device, seconds):
        self._count = 0
        if device.type == "cuda":
            self._matrices = torch.randn((3, 2048, 2048), dtype=torch.float16, device=device)
            self._count = 100
            for _ in range(4):  # the clock speed settles meanwhile
                self._count = max(1, round(self._count * seconds / seconds_of(as_graph(self), 20)))

    def __call__(self):
        for _ in range(self._count):
            torch.mm(self._matrices[0], self._matrices[1], out=self._matrices[2])


def as_graph(function):
    """Capture a function's kernels in a CUDA graph, and return the function that replays them."""
    function()  # lets the libraries set themselves up
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def seconds_of(function, count):
    """Return the GPU's mean seconds for one call, over `count` calls."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / count


class StandIn:
    """An engine that always has `batch_size` requests, and drafts through our real `Steps`."""

    def __init__(self, forward, texts, batch_size, device, endpoint, options):
        """`options` are our speculator's. If they are None, the engine has no speculator."""
        self._forward = forward
        self._texts = texts
        self._on_gpu = device.type == "cuda"
        self._device_texts = torch.tensor(texts, dtype=torch.int32, device=device)
        self._slots = Slots(batch_size, MAX_LEN, device)
        self._drafts = Drafts.zeros(batch_size, K, device)
        rows = torch.arange(batch_size, device=device)
        self._batch = SimpleNamespace(
            req_ids=[""] * batch_size, num_reqs=batch_size, idx_mapping=rows
        )
        self._positions = torch.arange(K, device=device)
        self._num_sampled = torch.zeros(batch_size, dtype=torch.int32, device=device)
        self._num_tokens = torch.zeros((), dtype=torch.int64, device=device)
        self._run_model = as_graph(self._model) if self._on_gpu else self._model
        self._requests = RequestTable()
        self._steps = None
        self._num_steps = 0
        self._num_requests = 0
        if options is not None:
            setup = Setup(endpoint, options, toy.VOCABULARY, toy.VOCAB_SIZE)
            self._steps = Steps(
                setup, self._slots, self._requests, self._drafts, adaptive=False, reports_hits=True
            )
        # The mailbox's `propose` must never wait for the GPU, so torch is told to raise if it does.
        self._forbids_sync = self._on_gpu and bool(options and options["overlap"])
        for slot in range(batch_size):
            self._admit(slot)

    def run(self, num_steps):
        """Run some steps. `propose_us` is the host's median time, and other figures are means."""
        tokens = int(self._num_tokens)
        last = None
        proposals = []
        started = time.perf_counter()
        for _ in range(num_steps):
            self._schedule()
            self._run_model()
            sampled = torch.cuda.current_stream().record_event() if self._on_gpu else None
            proposals.append(self._propose())
            if last is not None:
                last.synchronize()
            last = sampled
        tokens = int(self._num_tokens) - tokens  # Reading the count waits for the device.
        seconds = time.perf_counter() - started
        return {
            "step_ms": 1000 * seconds / num_steps,
            "propose_us": 1e6 * sorted(proposals)[num_steps // 2],
            "tokens_per_step": tokens / num_steps / self._batch.num_reqs,
            "tokens_per_s": tokens / seconds,
        }

    def close(self):
        if self._steps:
            self._steps.close()

    def _model(self):
        """Keep the GPU busy, and then verify the drafts against the replayed answers."""
        self._forward()
        lengths = self._slots.total_len.gpu
        truth = self._slots.all_token_ids.gpu.gather(1, lengths[:, None] + self._positions)
        self._num_sampled.copy_(1 + (truth == self._drafts.ids).cumprod(1).sum(1))
        lengths += self._num_sampled
        self._num_tokens += self._num_sampled.sum()

    def _schedule(self):
        """Spend vLLM's host time, and replace the requests that have run for LIFE_STEPS steps."""
        ready_at = time.perf_counter() + HOST_S
        while time.perf_counter() < ready_at:
            pass
        self._num_steps += 1
        for slot in range(self._num_steps % LIFE_STEPS, self._batch.num_reqs, LIFE_STEPS):
            if self._steps:
                self._steps.finish(self._requests.finish({self._batch.req_ids[slot]}))
            self._admit(slot)

    def _admit(self, slot):
        slots = self._slots
        index = self._num_requests % len(self._texts)
        self._num_requests += 1
        slots.req_id_to_index.pop(self._batch.req_ids[slot], None)
        req_id = str(self._num_requests)
        self._batch.req_ids[slot] = req_id
        slots.index_to_req_id[slot] = req_id
        slots.req_id_to_index[req_id] = slot
        slots.prompt_len.np[slot] = slots.prefill_len.np[slot] = PROMPT_LEN
        slots.all_token_ids.gpu[slot].copy_(self._device_texts[index])
        slots.total_len.gpu[slot].fill_(PROMPT_LEN)
        self._drafts.ids[slot].fill_(-1)
        if self._steps:
            request = new_request(self._texts[index][:PROMPT_LEN])
            self._steps.add(self._requests.add(req_id, slot), request, Verifier.EQUALITY)

    def _propose(self):
        """Draft for the next step, and return the host's seconds."""
        if self._forbids_sync:
            torch.cuda.set_sync_debug_mode("error")
        started = time.perf_counter()
        if self._steps:
            self._steps.current.propose(self._batch, self._num_sampled, K, ())
        seconds = time.perf_counter() - started
        if self._forbids_sync:
            torch.cuda.set_sync_debug_mode("default")
        return seconds
