"""Measures the service's resident memory by its number of sessions, and over a long soak.

The service and its client are real, the prompts are random tokens, and no target runs. First the
real draft model serves 100 and then 1,000 sessions. Then a toy model serves many short sessions,
and the memory of both ends is sampled ten times, so that a leak shows as growth.
"""

import random
import time

import psutil

from benchmarks.support.common import DRAFT_MODEL, arguments, running_service, save, show
from starsd_vllm import DraftClient
from starsd_vllm.evaluate.bench.results import PATIENT
from tests.support import toy

KV_MIB = 512


def rss_mib(pid=None):
    return psutil.Process(pid).memory_info().rss / 2**20


def by_sessions():
    """Measure the service under two loads, each with more tokens than its KV cache holds."""
    started = time.monotonic()
    rng = random.Random(0)
    with running_service("--kv-cache-memory-bytes", f"{KV_MIB}M") as service:
        results = {"start_s": time.monotonic() - started, "idle_mib": rss_mib(service.process.pid)}
        for count, length in ((100, 250), (1000, 30)):
            with DraftClient(service.endpoint, DRAFT_MODEL, **PATIENT) as client:
                client.wait_ready()
                for tag in range(count):
                    client.open(tag, rng.sample(range(40_000), length))
                for _ in range(2):
                    client.propose({tag: [rng.randrange(40_000)] for tag in range(count)}, 4)
                results[f"{count} sessions"] = {
                    "rss_mib": rss_mib(service.process.pid),
                    "sessions": service.metric("starsd:num_sessions"),
                    "kv_cache_usage": service.metric("starsd:kv_cache_usage_perc"),
                }
    return {"kv_cache_mib": KV_MIB, **results}


def soak(total, batch=100):
    """Open and release `total` sessions. Each tenth of them has a new client, with a new name."""
    rng = random.Random(0)
    results = {}
    with running_service(model="toy", module="tests.support.toy") as service:
        for done in range(total // 10, total + 1, total // 10):
            with DraftClient(
                service.endpoint, toy.VOCABULARY, **{**PATIENT, "name": done}
            ) as client:
                client.wait_ready()
                for first in range(done - total // 10, done, batch):
                    tags = range(first, first + batch)
                    for tag in tags:
                        client.open(tag, rng.sample(range(toy.VOCAB_SIZE), 40))
                    drafts = client.propose({tag: [1] for tag in tags}, 4)
                    client.propose({tag: [*draft[:2], 1] for tag, draft in drafts.items()}, 4)
                    for tag in tags:
                        client.release(tag)
                results[done] = {
                    "service_mib": rss_mib(service.process.pid),
                    "client_mib": rss_mib(),
                }
    return results


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "--thousands", type=int, default=100, help="how many thousands of sessions the soak opens"
    )
    args = parser.parse_args()
    results = {"by_sessions": by_sessions(), "soak": soak(1000 * args.thousands)}
    show("resident_memory", results)
    save(args, "resident_memory", results)


if __name__ == "__main__":
    main()
