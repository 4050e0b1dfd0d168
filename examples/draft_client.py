"""Speculative decoding in an engine of your own: `DraftClient` and a `transformers` target.

starsd serve HuggingFaceTB/SmolLM2-135M-Instruct &
python examples/draft_client.py [ENDPOINT]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from starsd_vllm import DraftClient

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"


@torch.no_grad()
def verify(model, history, draft):
    """The draft's accepted tokens, and one of the target's own. A real engine keeps a KV cache."""
    logits = model(torch.tensor([history + draft]), logits_to_keep=len(draft) + 1).logits[0]
    choices = logits.argmax(-1).tolist()
    accepted = next((i for i, token in enumerate(draft) if token != choices[i]), len(draft))
    return choices[: accepted + 1]


def main(endpoint="tcp://127.0.0.1:7400"):
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    model = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    chat = [{"role": "user", "content": "Why do leaves change colour in autumn?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    output = []
    draft = []
    steps = 0
    with DraftClient(endpoint, tokenizer=TARGET) as client:
        client.wait_ready(timeout_s=30)
        client.open("req-1", prompt)
        while len(output) < 32 and tokenizer.eos_token_id not in output:
            committed = verify(model, prompt + output, draft)
            output = output + committed
            steps = steps + 1
            draft = client.propose({"req-1": committed}, k=4)["req-1"]
        client.release("req-1")
    print(tokenizer.decode(output))
    print(f"({len(output)} tokens in {steps} steps)")


if __name__ == "__main__":
    main(*sys.argv[1:])
