"""Has a real target sample answers with vLLM's noise, since a log does not record the noise.

With verification by equality, a seed's answer is the same whatever is drafted. So each answer is
sampled once, and a replay of it takes exactly the steps that a live target would.
"""

import json
import zlib
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, StaticCache, TopPLogitsWarper

from starsd_vllm.drafting import noise
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.simulator.recorder import default_dtype
from starsd_vllm.protocol.messages import MAX_SEED
from starsd_vllm.protocol.tokens import unpack

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# This many prompts are answered at once. Their KV cache takes about 4 GB.
BATCH_SIZE = 40
MAX_PROMPT_TOKENS = 256


class Sampling(NamedTuple):
    temperature: float
    top_p: float = 1.0

    def __str__(self):
        text = f"temperature {self.temperature:g}"
        if self.top_p < 1:
            text += f", top-p {self.top_p:g}"
        return text


class Answer(NamedTuple):
    prompt: list[int]
    seed: int
    output: list[int]
    log_probs: list[float]  # of each token of the output, in the distribution that it came from


def prompts_of(path, count):
    """Return up to `count` short, distinct first prompts, evenly spaced over a log."""
    with read_logs([str(path)], Renderer(TARGET, None)) as logs:
        distinct = dict.fromkeys(conversation.first_prompt for conversation in logs.main)
    prompts = [each for each in map(unpack, distinct) if len(each) <= MAX_PROMPT_TOKENS]
    count = min(count, len(prompts))
    return [prompts[number * len(prompts) // count] for number in range(count)]


def answers_to(prompts, sampling, max_tokens, folder, target=TARGET):
    """Return the target's answers. They are stored in `folder`, so they are sampled only once."""
    checksum = zlib.crc32(repr((target, prompts, tuple(sampling), max_tokens)).encode())
    path = folder / f"sampled-{checksum:08x}.json"
    if not path.exists():
        model = load(target)
        seeds = np.random.default_rng(checksum).integers(MAX_SEED, size=len(prompts)).tolist()
        answers = []
        for start in range(0, len(prompts), BATCH_SIZE):
            part = slice(start, start + BATCH_SIZE)
            answers += _sample(model, prompts[part], seeds[part], sampling, max_tokens)
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(answers))
    return [Answer(*fields) for fields in json.loads(path.read_text())]


def load(name):
    """Load a model on the CPU, in the dtype that `Recorder` would use there."""
    dtype = default_dtype(torch.device("cpu"))
    # On a CPU, torch's fused attention takes four times as long for one token in bfloat16.
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")


@torch.inference_mode()
def _sample(model, prompts, seeds, sampling, max_tokens):
    """Sample the answers to one batch of prompts, which are padded on the left."""
    answers = [Answer(prompt, seed, [], []) for prompt, seed in zip(prompts, seeds, strict=True)]
    stop_id = model.config.eos_token_id
    longest = max(map(len, prompts))
    tokens = torch.tensor([[stop_id] * (longest - len(each)) + each for each in prompts])
    mask = torch.tensor([[0] * (longest - len(each)) + [1] * len(each) for each in prompts])
    cache = StaticCache(model.config, max_cache_len=longest + max_tokens)
    for _ in range(max_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        found = model(
            tokens,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            logits_to_keep=1,
        )
        logits = found.logits[:, 0].float() / sampling.temperature
        if sampling.top_p < 1:
            logits = TopPLogitsWarper(sampling.top_p)(None, logits)
        for answer, log_probs in zip(answers, logits.log_softmax(-1).numpy(), strict=True):
            if answer.output[-1:] != [stop_id]:
                _extend(answer, log_probs)
        if all(answer.output[-1] == stop_id for answer in answers):
            break
        tokens = torch.tensor([answer.output[-1:] for answer in answers])
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    return answers


def _extend(answer, log_probs):
    """Sample an answer's next token, with the noise that vLLM would use at its position."""
    index = len(answer.prompt) + len(answer.output)
    token = noise.sample(log_probs, answer.seed, index)
    answer.output.append(token)
    answer.log_probs.append(float(log_probs[token]))
