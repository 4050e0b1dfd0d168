"""Starts real engines and services with the tiny models, and computes what they should output."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM

from harness.launch import ROOT, Engine, Service
from starsd_vllm.drafting import noise
from tests.engine.conftest import venv_of
from tests.support.tiny_target import VOCAB_SIZE

K = 5
MAX_LEN = 640
FLAGS = ["--served-model-name", "tiny", "--max-model-len", MAX_LEN, "--max-num-seqs", 8]
FLAGS += ["--max-num-batched-tokens", 64, "--block-size", 32, "--num-gpu-blocks-override", 24]


def prompt(length, seed=0):
    """Return random token ids, which are the same for the same arguments."""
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
    """Start a tiny engine. `more` goes into its speculative config.

    If `endpoint` is None, the engine is plain vLLM. If it is empty, the engine drafts alone.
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
    """Request a completion, greedy by default, and return each choice's token ids."""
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
        next(stream)
        next(stream)


def greedy(folder, prompts, max_tokens):
    """Return the greedy answer that `transformers` gives to each prompt."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    options = {"do_sample": False, "max_new_tokens": max_tokens, "eos_token_id": None}
    return [model.generate(torch.tensor([p]), **options)[0, len(p) :].tolist() for p in prompts]


@torch.no_grad()
def sampled(folder, prompts, max_tokens, seed):
    """Return the answer of `transformers` to each prompt, at temperature 1 with vLLM's noise."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    texts = [list(each) for each in prompts]
    for text in texts:
        for _ in range(max_tokens):
            logits = model(torch.tensor([text])).logits[0, -1].numpy()
            text.append(noise.sample(logits, seed, len(text)))
    return [text[-max_tokens:] for text in texts]


def on_each(items, function):
    """Call the function on all the items at the same time, and return the results."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(function, items))


@contextlib.contextmanager
def drafting(engine, tokens_per_step=2):
    """Assert that the engine makes at least this many tokens per step within the block."""
    before = engine.speculation()
    yield
    assert engine.tokens_per_step(since=before) >= tokens_per_step
