"""Measures the host time that a blocking step takes when all of its guesses are at hand.

The client and the service are real, and the service runs a toy draft model. No target runs: each
step appends 1 to 5 tokens that the toy model expects. The figures are median microseconds, for 1
and 256 requests with histories of 100 and 100,000 tokens.

Three callers are timed: `direct` calls the client's `propose`, `to_0_33` is the proposer for vLLM
0.33 and earlier, and `from_0_34` is the blocking step for later versions.
"""

import os
import random
import statistics
import time
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.support.common import CPUS, arguments, running_service, save, show
from starsd_vllm.client.draft_client import EngineClient
from starsd_vllm.client.session import Access, Admission
from starsd_vllm.engine.blocking_step import BlockingStep
from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.engine.proposer import RequestRows
from starsd_vllm.engine.request_table import RequestTable
from tests.support import toy

K = 4
STEPS = 25


def direct(client, histories):
    """Call the client itself.

    Like the other two callers, this opens the histories and returns `prepare`. That function takes
    a step's new tokens, does the engine's own work, and returns the call that is to be timed.
    """
    for tag, history in enumerate(histories):
        client.open(tag, history)

    def prepare(new):
        new_tokens = dict(enumerate(new))
        return lambda: client.propose(new_tokens, K)

    return prepare


def _token_buffer(histories):
    """Return a token table like vLLM's, its rows' lengths, and a function that appends to them."""
    tokens = np.zeros((len(histories), len(histories[0]) + 8 * STEPS), np.int32)
    tokens[:, : len(histories[0])] = histories
    lengths = np.full(len(histories), len(histories[0]), np.int32)

    def append(new):
        for row, ids in enumerate(new):
            tokens[row, lengths[row] : lengths[row] + len(ids)] = ids
            lengths[row] += len(ids)

    return tokens, lengths, append


def to_0_33(client, histories):
    rows = RequestRows(client, K, toy.VOCAB_SIZE)
    tokens, lengths, append = _token_buffer(histories)

    def prepare(new):
        append(new)
        return lambda: rows.propose(new, lengths, tokens)

    return prepare


def from_0_34(client, histories):
    tokens, lengths, append = _token_buffer(histories)
    ids = [str(row) for row in range(len(histories))]
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=torch.from_numpy(tokens)),
        total_len=SimpleNamespace(gpu=torch.from_numpy(lengths)),
        req_id_to_index={req_id: row for row, req_id in enumerate(ids)},
    )
    requests = RequestTable()
    drafts = Drafts.zeros(len(ids), K, "cpu")
    step = BlockingStep(client, states, requests, drafts, toy.VOCAB_SIZE, adaptive=False)
    for row, history in enumerate(histories):
        request = requests.add(ids[row], row)
        admission = Admission(
            num_cached=0, temperature=0, access=Access.ALL, prompt_len=len(history)
        )
        requests.set_admission(request, admission)
        step.begin(request, len(history), history)
    batch = SimpleNamespace(req_ids=ids, num_reqs=len(ids), idx_mapping=torch.arange(len(ids)))

    def prepare(new):
        append(new)
        num_sampled = torch.tensor([len(each) for each in new])
        return lambda: step.propose(batch, num_sampled, K, ())

    return prepare


def measure(service, caller, num_sessions, length, pause_s):
    """Return the median microseconds of the steps in which no draft was missing."""
    rng = random.Random(0)
    histories = (
        np.random.default_rng(0).integers(toy.VOCAB_SIZE, size=(num_sessions, length)).tolist()
    )
    with EngineClient(
        service.endpoint, toy.VOCABULARY, timeout_ms=60_000, min_confidence=0
    ) as client:
        client.wait_ready()
        prepare = caller(client, histories)
        times = []
        for _ in range(STEPS):
            new = [toy.continuation(history, rng.randint(1, K + 1)) for history in histories]
            for history, tokens in zip(histories, new, strict=True):
                history += tokens
            step = prepare(new)
            hits = client.stats()["hits"]
            started = time.perf_counter()
            step()
            seconds = time.perf_counter() - started
            if client.stats()["hits"] - hits == num_sessions:
                times.append(seconds)
            # Spin until the next step. An engine's core is busy, and a sleeping core wakes slowly.
            while time.perf_counter() < started + pause_s:
                pass
    return 1e6 * statistics.median(times)


def main():
    args = arguments(__doc__).parse_args()
    results = {}
    torch.set_num_threads(1)
    flags = ("--max-model-len", "512", "--kv-cache-memory-bytes", "1M")
    with running_service(*flags, model="toy", module="tests.support.toy") as service:
        os.sched_setaffinity(0, CPUS)  # As in an engine, ZeroMQ's thread may use another core.
        for caller in (direct, to_0_33, from_0_34):
            for sessions, pause_s in ((1, 0.005), (256, 0.3)):
                label = f"{caller.__name__}, {sessions} sessions, microseconds by history length"
                results[label] = {
                    n: measure(service, caller, sessions, n, pause_s) for n in (100, 100_000)
                }
                show(label, results[label])
    save(args, "blocking_step", results)


if __name__ == "__main__":
    main()
