"""Trains a small EAGLE or EAGLE-3 head on a target's own answers. It needs no GPU.

python examples/train_eagle_head.py build/head
starsd serve build/head --target-model HuggingFaceTB/SmolLM2-135M-Instruct

It is a head to test with. Published ones have seen thousands of times as much text.
"""

import argparse
import itertools
import json
import math
import random
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from starsd_vllm.models.eagle.head import Head, weight_shapes

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Model-written. Each form is asked about each topic.
FORMS = """Explain {} to a child.|Write a short story about {}.|What are the pros and cons of {}?|\
Write an email to a colleague about {}.|List five facts about {}.|Write a Python function for {}.|\
How has {} changed over time?|Write a blog post about {}.|Give step-by-step advice on {}.|\
Pretend you are a teacher, and talk about {}.|Make up a word problem about {}, and solve it.|\
What do people get wrong about {}, and why?|Summarize {} as JSON.|Write a poem about {}.|\
Compare two approaches to {}.|I need help with {}. Where should I start?""".split("|")  # noqa: SIM905
TOPICS = """gardening,inflation,volcanoes,job interviews,sorting a list,the Roman empire,vaccines,\
baking bread,electric cars,chess,probability,a trip to Japan,sleep,neural networks,elections,\
jazz,saving money,the water cycle,friendship,searching text,black holes,running a shop,\
learning Spanish,prime numbers,recycling,photography,the immune system,moving house,triangles,\
databases,ancient Egypt,football,climate change,writing a novel,bridges,advertising,genetics,\
philosophy,counting words,teamwork""".split(",")  # noqa: SIM905


class Sample(NamedTuple):
    tokens: torch.Tensor
    prompt_len: int
    # For each token but the last: the inner layers' states side by side, and the final state.
    inner: torch.Tensor
    final: torch.Tensor


def aux_layers(target):
    """vLLM's default."""
    depth = target.config.num_hidden_layers
    return [2, depth // 2, depth - 3]


@torch.no_grad()
def record(target, prompts, max_tokens, temperature=0, stop=None):
    """The target's answers to one batch of prompts, with its hidden states."""
    seen = {module: [] for module in (target.model.layers[i] for i in aux_layers(target))}
    hooks = [each.register_forward_pre_hook(lambda m, x: seen[m].append(x[0])) for each in seen]
    finals = []
    hooks.append(target.model.norm.register_forward_hook(lambda m, x, y: finals.append(y)))
    padded = pad_sequence([torch.tensor(p) for p in prompts], True, -1, padding_side="left")
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
    output = target.generate(
        padded.clamp(0), attention_mask=padded >= 0, max_new_tokens=max_tokens,
        **{"do_sample": False, "eos_token_id": stop, "pad_token_id": 0, **sampling},
    )  # fmt: skip
    for hook in hooks:
        hook.remove()
    inner = torch.cat([torch.cat(steps, 1) for steps in seen.values()], 2)
    samples = []
    width = padded.shape[1]
    for prompt, tokens, *states in zip(prompts, output, inner, torch.cat(finals, 1), strict=True):
        answer = tokens[width:].tolist()
        start = width - len(prompt)
        end = width + [*answer[:-1], stop].index(stop) + 1
        kept = (each[start : end - 1].clone() for each in states)
        samples.append(Sample(tokens[start:end], len(prompt), *kept))
    return samples


def head_config(target, **more):
    kept = """vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads
    head_dim rms_norm_eps rope_parameters max_position_embeddings""".split()  # noqa: SIM905
    sizes = {name: getattr(target.config, name) for name in kept}
    return LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes, **more)


def fit(target, samples, config, *, eagle3, epochs, vocab_size, log=print):
    """Return the weights. The head learns the target's distribution over its commonest tokens."""
    torch.manual_seed(0)
    counts = torch.cat([sample.tokens for sample in samples]).bincount(minlength=config.vocab_size)
    token_ids = counts.argsort(descending=True, stable=True)[:vocab_size].sort().values
    output = target.lm_head.weight.detach()[token_ids]
    weights = {
        name: (0.02 * torch.randn(shape) if shape[1:] else torch.ones(shape)).requires_grad_()
        for name, shape in weight_shapes(config, eagle3=eagle3, num_aux=3 * eagle3).items()
    }
    shared = {"embed_tokens.weight": target.model.embed_tokens.weight.detach()}
    head = Head(config, {**weights, **shared, "lm_head.weight": output})
    optimizer = torch.optim.AdamW(weights.values(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    num_steps = epochs * math.ceil(len(samples) / 4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, num_steps, pct_start=0.1, cycle_momentum=False
    )
    for epoch in range(epochs):
        order = random.Random(epoch).sample(samples, len(samples))
        losses = []
        for start in range(0, len(order), 4):
            loss = _loss(head, order[start : start + 4], output, eagle3)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights.values(), 1)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        log(f"Epoch {epoch + 1} of {epochs}: loss {sum(losses) / len(losses):.2f}")
    weights = {name: weight.detach() for name, weight in weights.items()}
    if eagle3:  # EAGLE shares all of the target's output weights instead
        weights["lm_head.weight"] = output
        weights["d2t"] = token_ids - torch.arange(len(token_ids))
        weights["t2d"] = torch.isin(torch.arange(config.vocab_size), token_ids)
    return weights


def _loss(head, batch, output, eagle3):
    """Over a draft's first two tokens. The second follows from the head's own output."""

    def padded(parts):
        return pad_sequence(list(parts), batch_first=True)

    tokens = padded(sample.tokens[1:-1] for sample in batch)
    states = padded((sample.inner if eagle3 else sample.final)[:-1] for sample in batch)
    in_answer = padded(torch.arange(2, len(s.tokens)) > s.prompt_len for s in batch).flatten()
    wanted = (padded(s.final[1:] for s in batch).flatten(0, 1)[in_answer] @ output.T).softmax(1)
    size, length = tokens.shape
    causal = torch.ones(length, length).tril().bool()
    own = torch.eye(length).bool()
    first = []

    def attend(layer, q, k, v, scale, window):
        q, k, v = (each.unflatten(0, (size, length)).transpose(1, 2) for each in (q, k, v))
        if first:  # the true states' keys up to here, and then its own
            k, v = (torch.cat(pair, 2) for pair in zip(first, (k, v), strict=True))
        mask = torch.cat((causal & ~own, own), 1) if first else causal
        first[:] = first or (k, v)
        heads = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        return heads.transpose(1, 2).flatten(0, 1)

    features = head.features(states.flatten(0, 1))
    loss = 0
    for weight in (0.6, 0.4):
        outputs = head.forward(
            tokens.flatten(), torch.arange(length).repeat(size), features, attend
        )
        loss += weight * cross_entropy(head.logits(outputs[in_answer]), wanted)
        features = outputs.roll(1, 0)
    return loss


def save(folder, target, config, weights, layout="original"):
    eagle3 = "d2t" in weights
    described = json.loads(config.to_json_string())
    if eagle3:
        described["draft_vocab_size"] = len(weights["d2t"])
    if layout == "speculators":
        own = ("draft_vocab_size", "norm_before_fc", "fc_norm", "norm_output")
        described = {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "norm_before_residual": described.pop("norm_before_residual", False),
            **{name: described.pop(name) for name in own if name in described},
            "eagle_aux_hidden_state_layer_ids": aux_layers(target),
            "transformer_layer_config": described,
            "speculators_config": {
                "algorithm": "eagle3",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 4}],
                "verifier": {"name_or_path": target.name_or_path},
            },
        }
    elif eagle3:
        weights = {name.replace("layers.0.", "midlayer."): each for name, each in weights.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(described, indent=1))
    save_file(weights, folder / "model.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", default=TARGET, help="a Llama-like chat model")
    parser.add_argument("--method", choices=("eagle", "eagle3"), default="eagle3")
    parser.add_argument("--layout", choices=("original", "speculators"), default="original")
    parser.add_argument("--num-prompts", type=int, default=len(FORMS) * len(TOPICS))
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    eagle3 = args.method == "eagle3"
    if args.layout == "speculators" and not eagle3:
        parser.error("vLLM loads only EAGLE-3 heads in the speculators layout")
    tokenizer = AutoTokenizer.from_pretrained(args.target)
    target = AutoModelForCausalLM.from_pretrained(args.target, dtype=torch.float32)

    torch.manual_seed(0)
    questions = [form.format(topic) for topic, form in itertools.product(TOPICS, FORMS)]
    chats = [[{"role": "user", "content": text}] for text in questions[: args.num_prompts]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    samples = []
    for start in range(0, len(prompts), 64):
        samples += record(target, prompts[start : start + 64], 128, 0.5, tokenizer.eos_token_id)
        print(f"Recorded {len(samples)} of {len(prompts)} answers", flush=True)
    config = head_config(target, **{"fc_norm": True} if eagle3 else {})
    weights = fit(target, samples, config, eagle3=eagle3, epochs=args.epochs, vocab_size=6144)
    save(args.folder, target, config, weights, args.layout)
    print(f"starsd serve {args.folder} --target-model {args.target}")


if __name__ == "__main__":
    main()
