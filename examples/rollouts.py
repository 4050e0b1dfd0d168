"""RL rollouts on Ray: samples of one prompt, and of the last round, draft for each other.

Every sample has a seed, so at the end a plain engine must give the very same samples.

. patches/cpu-ops/env.sh && export STARSD_CPU_OPS_RELOAD=1    # only without a GPU
python examples/rollouts.py [MODEL]

It needs vLLM 0.35 or later, the extra `[ray]`, and two GPUs or none.
"""

import itertools
import sys
import tempfile

import ray
import torch
from transformers import AutoModelForCausalLM

from starsd_vllm.ray import start_replicas

NUM_ENGINES = 2
SAMPLES_PER_ENGINE = 2
PROMPTS = ["The first ten prime numbers are", "def fibonacci(n):"]
# From a batch's size to its k. As a batch drains, longer drafts cost it less.
K_BY_BATCH_SIZE = [[1, 8, 16], [9, 16, 8], [17, 32, 4], [33, 64, 2], [65, 256, 1]]


@ray.remote
class Engine:
    def __init__(self, model, endpoint, on_gpu):
        """With no endpoint, it decodes plainly."""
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
            speculative_config=speculative_config if endpoint else None,
            max_model_len=256,
            max_num_seqs=8,
            disable_log_stats=False,
            **({} if on_gpu else on_cpu),
        )

    def sample(self, prompts, seeds):
        """Return the answers' token ids, and how many of their tokens were drafted."""
        from vllm import SamplingParams

        options = {"n": SAMPLES_PER_ENGINE, "temperature": 0.3, "max_tokens": 32}
        params = [SamplingParams(seed=seed, **options) for seed in seeds]
        before = self._num_accepted()
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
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
    policy = AutoModelForCausalLM.from_pretrained(model)
    tokens = torch.tensor(answers[:1])
    policy.float()(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(policy.parameters(), lr=1e-4).step()
    policy.save_pretrained(folder)


def sample(round_number, engines):
    """Return the answers, and the tokens per step."""
    # vLLM gives a request's samples its seed and the ones that follow.
    num_samples = len(engines) * len(PROMPTS) * SAMPLES_PER_ENGINE
    seeds = itertools.count(round_number * num_samples, SAMPLES_PER_ENGINE)
    results = ray.get(
        [each.sample.remote(PROMPTS, [next(seeds) for _ in PROMPTS]) for each in engines]
    )
    answers = [answer for each, _ in results for answer in each]
    num_tokens = sum(map(len, answers))
    num_drafted = sum(count for _, count in results)
    return answers, num_tokens / (num_tokens - num_drafted)


def run_round(number, engines):
    answers, tokens_per_step = sample(number, engines)
    print(f"Round {number}: {tokens_per_step:.2f} tokens per step")
    return answers


def compare(answers, plain, folder):
    """In 16 bits, as on a GPU, a near tie can fall the other way and so change a sample."""
    expected, _ = sample(1, [plain] * NUM_ENGINES)
    ray.get(plain.load_weights.remote(folder))
    expected += sample(2, [plain] * NUM_ENGINES)[0]
    num_equal = sum(ours == theirs for ours, theirs in zip(answers, expected, strict=True))
    print(f"{num_equal} of {len(answers)} samples equal plain decoding's")


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    on_gpu = torch.cuda.is_available()
    ray.init(include_dashboard=False)
    # On several nodes, add keys=DIR here and a key_file to the engines' options.
    with (
        start_replicas(None, 1, memory_only=True) as replicas,
        tempfile.TemporaryDirectory() as folder,
    ):
        actor = Engine.options(num_cpus=0, num_gpus=int(on_gpu))
        engines = [actor.remote(model, replicas.endpoints[0], on_gpu) for _ in range(NUM_ENGINES)]
        answers = run_round(1, engines)
        train(model, answers, folder)
        ray.get([engine.load_weights.remote(folder) for engine in engines])
        answers += run_round(2, engines)
        for engine in engines:
            ray.kill(engine)
        compare(answers, actor.remote(model, None, on_gpu), folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
