"""RL rollouts on Ray: samples of one prompt, and of the last round, draft for each other.

. patches/cpu-ops/env.sh && export STARSD_CPU_OPS_RELOAD=1    # only without a GPU
python examples/rollouts.py [MODEL]

It needs vLLM 0.35 or later, the extra `[ray]`, and two GPUs or none.
"""

import sys
import tempfile

import ray
import torch
from transformers import AutoModelForCausalLM

from starsd_vllm.ray import start_replicas

NUM_ENGINES, SAMPLES_PER_ENGINE = 2, 2
PROMPTS = ["The first ten prime numbers are", "def fibonacci(n):"]
# From a batch's size to its k. As a batch drains, longer drafts cost it less.
K_BY_BATCH_SIZE = [[1, 8, 16], [9, 16, 8], [17, 32, 4], [33, 64, 2], [65, 256, 1]]


@ray.remote
class Engine:
    def __init__(self, model, endpoint, on_gpu):
        from vllm import LLM

        speculative_config = {
            "method": "starsd",
            "model": endpoint,
            "num_speculative_tokens": 16,
            "num_speculative_tokens_per_batch_size": K_BY_BATCH_SIZE,
            "speculator_options": {"scope": "rollouts"},
        }
        on_cpu = {"dtype": "float32", "enforce_eager": True, "num_gpu_blocks_override": 33}
        self.llm = LLM(
            model,
            speculative_config=speculative_config,
            max_model_len=256,
            max_num_seqs=8,
            disable_log_stats=False,
            **({} if on_gpu else on_cpu),
        )

    def sample(self, prompts):
        """Return the answers' token ids, and how many of their tokens were drafted."""
        from vllm import SamplingParams

        # No seed: a seeded request is drafted from its own history only.
        params = SamplingParams(n=SAMPLES_PER_ENGINE, temperature=0.3, max_tokens=32)
        before, outputs = self._num_accepted(), self.llm.generate(prompts, params, use_tqdm=False)
        answers = [list(each.token_ids) for output in outputs for each in output.outputs]
        return answers, self._num_accepted() - before

    def load_weights(self, folder):
        """The scope needs no reset: the new weights verify whatever the old ones said."""
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        self.llm.reset_prefix_cache()

    def _num_accepted(self):
        name = "vllm:spec_decode_num_accepted_tokens"
        return sum(metric.value for metric in self.llm.get_metrics() if metric.name == name)


def train(model, answers, folder):
    """Your trainer goes here. This one takes a small step towards the first answer."""
    policy, tokens = AutoModelForCausalLM.from_pretrained(model), torch.tensor(answers[:1])
    policy.float()(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(policy.parameters(), lr=1e-4).step()
    policy.save_pretrained(folder)


def run_round(number, engines):
    results = ray.get([engine.sample.remote(PROMPTS) for engine in engines])
    answers = [answer for each, _ in results for answer in each]
    num_tokens, num_drafted = sum(map(len, answers)), sum(count for _, count in results)
    print(f"Round {number}: {num_tokens / (num_tokens - num_drafted):.2f} tokens per step")
    return answers


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    on_gpu = torch.cuda.is_available()
    ray.init(include_dashboard=False)
    # On several nodes, add keys=DIR here and a key_file to the engines' options.
    with start_replicas(None, 1, memory_only=True) as replicas:
        actor = Engine.options(num_cpus=0, num_gpus=int(on_gpu))
        engines = [actor.remote(model, replicas.endpoints[0], on_gpu) for _ in range(NUM_ENGINES)]
        answers = run_round(1, engines)
        with tempfile.TemporaryDirectory() as folder:
            train(model, answers, folder)
            ray.get([engine.load_weights.remote(folder) for engine in engines])
        run_round(2, engines)


if __name__ == "__main__":
    main(*sys.argv[1:])
