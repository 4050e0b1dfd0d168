"""Runs RL rollouts on Ray, with engines that draft from each other's answers.

All engines share one scope. So the samples of a prompt draft for each other, and the answers of
one round draft for the next. The service needs no draft model for that. The script samples a round,
updates the weights, and samples another. Every sample has a seed, so at the end an engine without
speculation must give the very same samples.

It needs vLLM 0.35 or later, this package's extra `[ray]`, and either two GPUs or none:

    . patches/cpu-ops/env.sh && export STARSD_CPU_OPS_RELOAD=1    # only without a GPU
    python examples/rollouts.py [MODEL]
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
# Each entry is [smallest batch, largest batch, draft length]. As a batch drains, verifying longer
# drafts costs it less.
K_BY_BATCH_SIZE = [[1, 8, 16], [9, 16, 8], [17, 32, 4], [33, 64, 2], [65, 256, 1]]


@ray.remote
class Engine:
    """A vLLM engine in a Ray actor. If `endpoint` is None, it decodes without speculation."""

    def __init__(self, model, endpoint, on_gpu):
        from vllm import LLM

        speculative_config = {
            "method": "starsd",
            "model": endpoint,
            "num_speculative_tokens": 16,
            "num_speculative_tokens_per_batch_size": K_BY_BATCH_SIZE,
            "speculator_options": {"scope": "rollouts"},
        }
        cpu_options = {}
        if not on_gpu:
            cpu_options = {"dtype": "float32", "enforce_eager": True, "num_gpu_blocks_override": 33}
        self.llm = LLM(
            model,
            speculative_config=speculative_config if endpoint else None,
            max_model_len=256,
            max_num_seqs=8,
            disable_log_stats=False,  # for `get_metrics`
            **cpu_options,
        )

    def sample(self, prompts, seeds):
        """Return the answers' token ids, and how many of their tokens came from drafts."""
        from vllm import SamplingParams

        options = {"n": SAMPLES_PER_ENGINE, "temperature": 0.3, "max_tokens": 32}
        params = [SamplingParams(seed=seed, **options) for seed in seeds]
        before = self._num_accepted()
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        answers = [list(answer.token_ids) for output in outputs for answer in output.outputs]
        return answers, self._num_accepted() - before

    def load_weights(self, folder):
        """Load new weights. The scope's old answers can stay, since every draft is verified."""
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
    """Have every engine sample every prompt. Return the answers, and the tokens per step."""
    # vLLM gives a request's n samples the seeds `seed` to `seed + n - 1`. So requests get seeds
    # that are n apart, and each round gets a range of its own.
    num_samples = len(engines) * len(PROMPTS) * SAMPLES_PER_ENGINE
    seeds = itertools.count(start=round_number * num_samples, step=SAMPLES_PER_ENGINE)
    calls = [engine.sample.remote(PROMPTS, [next(seeds) for _ in PROMPTS]) for engine in engines]
    answers = []
    num_accepted = 0
    for engine_answers, engine_accepted in ray.get(calls):
        answers += engine_answers
        num_accepted += engine_accepted
    num_tokens = sum(len(answer) for answer in answers)
    num_steps = num_tokens - num_accepted  # Each step adds one token that is the target's own.
    return answers, num_tokens / num_steps


def run_round(number, engines):
    answers, tokens_per_step = sample(number, engines)
    print(f"Round {number}: {tokens_per_step:.2f} tokens per step")
    return answers


def compare(answers, plain_engine, folder):
    """Repeat both rounds without speculation, and count the samples that are equal.

    In 16 bits, as on a GPU, a near tie can fall the other way and so change a sample.
    """
    engines = [plain_engine] * NUM_ENGINES  # One engine does the work of all, with their seeds.
    first_round, _ = sample(1, engines)
    ray.get(plain_engine.load_weights.remote(folder))
    second_round, _ = sample(2, engines)
    expected = first_round + second_round
    num_equal = sum(ours == plain for ours, plain in zip(answers, expected, strict=True))
    print(f"{num_equal} of {len(answers)} samples equal plain decoding's")


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    on_gpu = torch.cuda.is_available()
    ray.init(include_dashboard=False)
    # On several nodes, add keys=DIR here and a key_file to the engines' options.
    with (
        start_replicas(model=None, num_replicas=1, memory_only=True) as replicas,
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
        plain_engine = actor.remote(model, endpoint=None, on_gpu=on_gpu)
        compare(answers, plain_engine, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
