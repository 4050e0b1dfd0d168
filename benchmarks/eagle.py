"""A head's tokens per step on unseen prompts, and what missing states cost it.

The target's greedy answers and states are recorded first, and then replayed to the real service.
"""

import contextlib

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import arguments, load_traces, running_service, save, show
from examples.train_eagle_head import TARGET, aux_layers, record
from starsd_vllm.client.head_client import HeadClient
from starsd_vllm.evaluate.bench.calibration import PATIENT
from starsd_vllm.protocol.target import describe, state_bytes

K, MAX_TOKENS = 4, 128


def replay(client, sample, states, *, first_state=0, restart_every=MAX_TOKENS, remote=True):
    """Yield the number of tokens that each step commits."""
    tokens, length = sample.tokens.tolist(), sample.prompt_len

    def add_states(start, end):
        client.add_states(0, start, states[start:end].flatten().view(torch.uint8).numpy().data)

    client.open(0, tokens[:length], remote=remote)
    add_states(first_state % length, length - 1)
    while client._sessions[0].backlog:  # as if the target took its time over the prompt
        client.send_prompts()
    count, restarted_at = 1, length
    while length + count < len(tokens):
        if length - restarted_at >= restart_every:
            client.open(0, tokens[:length])
            restarted_at = length
        add_states(length - 1, length - 1 + count)
        draft = client.propose({0: tokens[length : length + count]}, K)[0]
        length += count
        truth = tokens[length:-1]
        count = 1 + next(i for i in range(K + 1) if draft[i : i + 1] != (truth[i : i + 1] or None))
        yield count


def main():
    parser = arguments(__doc__, traces=True)
    parser.add_argument("--head", default="build/head", help="from examples/train_eagle_head.py")
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--num-prompts", type=int, default=40)
    args, results = parser.parse_args(), {}
    tokenizer = AutoTokenizer.from_pretrained(args.target)
    target = AutoModelForCausalLM.from_pretrained(args.target, dtype=torch.float32)
    traces = load_traces(args.traces)
    prompts = sorted(
        (t.prompt for t in traces[:: max(1, len(traces) // args.num_prompts)]), key=len
    )
    samples = [
        sample
        for start in range(0, len(prompts), 20)
        for sample in record(
            target, prompts[start : start + 20], MAX_TOKENS, 0, tokenizer.eos_token_id
        )
    ]
    cases = {
        "all states": ({}, {}),
        "a prefix cache hit of the whole prompt": ({}, {"first_state": -1}),
        "a restart every 32 tokens": ({}, {"restart_every": 32}),
        "a restart at every step": ({}, {"restart_every": 0, "first_state": -1}),
        "all states, with n-gram matching": ({"ngram": True}, {}),
        "n-gram alone": ({"ngram": True}, {"remote": False}),
    }
    with running_service("--target-model", args.target, model=args.head) as service:
        layers = aux_layers(target) if "reads layers" in service.log.read_text() else []
        described = describe(args.target, target.config.to_dict(), "float32", layers)
        results["state_bytes"] = state_bytes(described)
        for label, (options, losses) in cases.items():
            before = service.metric("starsd:received_bytes_total")
            client = HeadClient(service.endpoint, tokenizer, described, **PATIENT | options)
            with contextlib.closing(client):
                client.wait_ready()
                counts = [
                    count
                    for sample in samples
                    for count in replay(
                        client, sample, sample.inner if layers else sample.final, **losses
                    )
                ]
            received = service.metric("starsd:received_bytes_total") - before
            results[label] = {
                "tokens_per_step": sum(counts) / len(counts),
                "bytes_per_token": received / sum(len(s.tokens) for s in samples),
            }
            show(label, results[label])
    save(args, "eagle", results)


if __name__ == "__main__":
    main()
