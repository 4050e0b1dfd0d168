"""Adds speculative decoding to an engine of your own, with `DraftClient`.

The engine here is a greedy loop around a `transformers` model. Start a service, and then run this
script:

    starsd serve HuggingFaceTB/SmolLM2-135M-Instruct &
    python examples/draft_client.py [ENDPOINT]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from starsd_vllm import DraftClient

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_TOKENS = 32


@torch.no_grad()
def verify(model, history, draft):
    """Run one step of the target. Return the draft's accepted tokens, and then the target's own.

    This reads the whole history in every step, where a real engine would keep a KV cache.
    """
    logits = model(torch.tensor([history + draft]), logits_to_keep=len(draft) + 1).logits[0]
    # The target's choice at each position of the draft, and at the position after it.
    choices = logits.argmax(-1).tolist()
    num_accepted = 0
    while num_accepted < len(draft) and draft[num_accepted] == choices[num_accepted]:
        num_accepted += 1
    return choices[: num_accepted + 1]


def main(endpoint="tcp://127.0.0.1:7400"):
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    model = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    chat = [{"role": "user", "content": "Why do leaves change colour in autumn?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    output = []
    draft = []
    num_steps = 0
    tag = "req-1"  # names the request in every call
    with DraftClient(endpoint, tokenizer=TARGET) as client:
        client.wait_ready(timeout_s=30)
        client.open(tag, prompt)
        while len(output) < MAX_TOKENS and tokenizer.eos_token_id not in output:
            committed = verify(model, prompt + output, draft)
            output += committed
            num_steps += 1
            # Report the step's new tokens, and get the next draft, which may be short or empty.
            # An engine with a batch passes all of its requests in one call.
            drafts = client.propose({tag: committed}, k=4)
            draft = drafts[tag]
        client.release(tag)
    print(tokenizer.decode(output))
    print(f"({len(output)} tokens in {num_steps} steps)")


if __name__ == "__main__":
    main(*sys.argv[1:])
