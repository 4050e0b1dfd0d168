"""Real engines and a real service around the tiny models."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM

from harness.launch import ROOT, Engine, Service
from starsd_vllm.drafting import noise
from tests.engine.conftest import venv_of
from tests.support.tiny_target import VOCAB_SIZE

K, MAX_LEN = 5, 640
FLAGS = ["--served-model-name", "tiny", "--max-model-len", MAX_LEN, "--max-num-seqs", 8]
FLAGS += ["--max-num-batched-tokens", 64, "--block-size", 32, "--num-gpu-blocks-override", 24]


def prompt(length, seed=0):
    rng = random.Random(f"{length} {seed}")
    return [rng.randrange(3, VOCAB_SIZE) for _ in range(length)]


def start_service(models, name, folder, *more, port=None):
    flags = ["--device", "cpu", "--threads", 1, "--quantization", "none", "--session-timeout-s", 5]
    # The default window follows from timings, so on a busy machine it would be a shorter one.
    flags += ["--max-model-len", 1024, "--kv-cache-memory-bytes", "32M", *more]
    return Service(models / name, *flags, log=folder / f"{name}.log", port=port)


def start_engine(
    version, target, endpoint, *flags, log, env=(), timeout_ms=3000, options=None, **more
):
    """Plain vLLM, if `endpoint` is None, and no service if it is empty.

    `more` goes into the speculative config.
    """
    config = {"method": "starsd", **({"model": endpoint} if endpoint else {}), **more}
    if version <= "0.33":
        config = {"method": "custom_class", "model": "starsd_vllm.RemoteProposer"}
    elif options:
        config["speculator_options"] = options
    config["num_speculative_tokens"] = K
    env = {"STARSD_ENDPOINT": endpoint or "", "STARSD_TIMEOUT_MS": str(timeout_ms), **dict(env)}
    env["STARSD_CPU_OPS_ASYNC"] = str(int("--async-scheduling" in flags))
    env |= {"STARSD_MIN_CONFIDENCE": "0", "PYTHONPATH": str(ROOT)}
    config = None if endpoint is None else config
    return Engine(target, config, *FLAGS, *flags, log=log, venv=venv_of(version), env=env)


def generate(engine, prompt, max_tokens=16, model="tiny", **fields):
    """Each choice's token ids."""
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, **fields}
    reply = engine.client().completions.create(
        model=model, prompt=prompt, max_tokens=max_tokens, extra_body=fields
    )
    return [choice.token_ids for choice in reply.choices]


def abort(engine, request_id):
    """Disconnect in the middle of an answer."""
    body = {"request_id": request_id, "ignore_eos": True}
    with engine.client().completions.create(
        model="tiny", prompt=prompt(20), max_tokens=600, stream=True, extra_body=body
    ) as stream:
        next(stream), next(stream)


def greedy(folder, prompts, max_tokens):
    """What `transformers` makes of each prompt."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    options = {"do_sample": False, "max_new_tokens": max_tokens, "eos_token_id": None}
    return [model.generate(torch.tensor([p]), **options)[0, len(p) :].tolist() for p in prompts]


@torch.no_grad()
def sampled(folder, prompts, max_tokens, seed):
    """What `transformers` makes of each prompt at temperature 1, with vLLM's noise."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    texts = [list(each) for each in prompts]
    for text in texts:
        for _ in range(max_tokens):
            logits = model(torch.tensor([text])).logits[0, -1].numpy()
            text.append(noise.sample(logits, seed, len(text)))
    return [text[-max_tokens:] for text in texts]


def on_each(engines, function):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(function, engines))


@contextlib.contextmanager
def drafting(engine, tokens_per_step=2):
    before = engine.speculation()
    yield
    assert engine.tokens_per_step(since=before) >= tokens_per_step
