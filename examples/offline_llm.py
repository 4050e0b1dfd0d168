"""Runs vLLM's offline `LLM` class with drafts from a service. It needs vLLM 0.34 or later.

Start a service, and then run this script:

    starsd serve HuggingFaceTB/SmolLM2-135M-Instruct &
    . patches/cpu-ops/env.sh    # only without a GPU
    python examples/offline_llm.py [ENDPOINT]
"""

import sys

from vllm import LLM, SamplingParams


def main(endpoint="tcp://127.0.0.1:7400"):
    llm = LLM(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        # With this method, `model` is the endpoint of the service.
        speculative_config={"method": "starsd", "model": endpoint, "num_speculative_tokens": 4},
        max_model_len=1024,
        # These two arguments are needed only without a GPU.
        dtype="float32",
        enforce_eager=True,
    )
    chat = [{"role": "user", "content": "How does a refrigerator work?"}]
    [output] = llm.chat(chat, SamplingParams(temperature=0, max_tokens=48))
    print(output.outputs[0].text)


if __name__ == "__main__":
    main(*sys.argv[1:])
