"""A chat of 20 turns and 100,000 tokens: bytes sent, tokens read and time to the first draft."""

import time

from benchmarks.common import DRAFT_MODEL, arguments, load_traces, running_service, save, show
from starsd_vllm import DraftClient
from starsd_vllm.evaluate.bench.calibration import PATIENT

TURNS, TURN_TOKENS, ANSWER_TOKENS, BLOCK = 20, 5000, 20, 16


def turn(service, client, prompt, answer, num_cached):
    before, started = service.status()["totals"], time.perf_counter()
    client.open("chat", prompt, num_cached)
    assert len(client.propose({"chat": answer[:1]}, 4)["chat"]) == 4
    seconds = time.perf_counter() - started
    for token in answer[1:]:
        client.propose({"chat": [token]}, 4)
    client.release("chat")
    after = service.status()["totals"]
    return {
        "history": len(prompt),
        "beyond_hit": len(prompt) - num_cached,
        "tokens_read": after["prefill_tokens"] - before["prefill_tokens"],
        "bytes_sent": after["received_bytes"] - before["received_bytes"],
        "first_draft_s": seconds,
    }


def main():
    args = arguments(__doc__, traces=True).parse_args()
    text = [token for trace in load_traces(args.traces) for token in trace.prompt + trace.output]
    text *= TURNS * TURN_TOKENS // len(text) + 1
    results = {}
    options = {**PATIENT, "timeout_ms": 600_000}
    with (
        running_service() as service,
        DraftClient(service.endpoint, DRAFT_MODEL, **options) as client,
    ):
        client.wait_ready()
        for number in range(1, TURNS + 1):
            end = number * TURN_TOKENS
            prompt, answer = text[: end - ANSWER_TOKENS], text[end - ANSWER_TOKENS : end]
            # As in vLLM: the whole blocks of all that it has computed.
            hit = max(0, end - TURN_TOKENS - 1) // BLOCK * BLOCK
            results[number] = turn(service, client, prompt, answer, hit)
            show(f"turn {number}", results[number])
        results["without a hit"] = turn(service, client, prompt, answer, 0)
        show("the last turn without a hit", results["without a hit"])
    save(args, "conversation", results)


if __name__ == "__main__":
    main()
