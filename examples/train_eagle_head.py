"""Trains a small EAGLE or EAGLE-3 head on a target's own answers. It needs no GPU.

The script records the target's answers with their hidden states, fits a head to the target's
distribution of next tokens, and saves the head in a layout that `starsd serve` and vLLM read:

    python examples/train_eagle_head.py build/head
    starsd serve build/head --target-model HuggingFaceTB/SmolLM2-135M-Instruct

The result is a head to test with. Published heads have seen thousands of times as much text.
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
# The prompts are each of these forms with each of these topics. Both lists are model-written.
FORMS = [
    "Explain {} to a child.",
    "Write a short story about {}.",
    "What are the pros and cons of {}?",
    "Write an email to a colleague about {}.",
    "List five facts about {}.",
    "Write a Python function for {}.",
    "How has {} changed over time?",
    "Write a blog post about {}.",
    "Give step-by-step advice on {}.",
    "Pretend you are a teacher, and talk about {}.",
    "Make up a word problem about {}, and solve it.",
    "What do people get wrong about {}, and why?",
    "Summarize {} as JSON.",
    "Write a poem about {}.",
    "Compare two approaches to {}.",
    "I need help with {}. Where should I start?",
]
TOPICS = [
    "gardening", "inflation", "volcanoes", "job interviews", "sorting a list", "the Roman empire",
    "vaccines", "baking bread", "electric cars", "chess", "probability", "a trip to Japan", "sleep",
    "neural networks", "elections", "jazz", "saving money", "the water cycle", "friendship",
    "searching text", "black holes", "running a shop", "learning Spanish", "prime numbers",
    "recycling", "photography", "the immune system", "moving house", "triangles", "databases",
    "ancient Egypt", "football", "climate change", "writing a novel", "bridges", "advertising",
    "genetics", "philosophy", "counting words", "teamwork",
]  # fmt: skip

RECORDING_BATCH_SIZE = 64
TRAINING_BATCH_SIZE = 4
# The loss covers the first two tokens of a draft, with these weights.
STEP_WEIGHTS = (0.6, 0.4)
# The head's layer copies these settings from the target's config.
INHERITED_SETTINGS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "rope_parameters",
    "max_position_embeddings",
)


class Sample(NamedTuple):
    """A prompt and its answer, with the target's hidden states for every token but the last."""

    tokens: torch.Tensor  # [num_tokens]
    prompt_len: int
    inner: torch.Tensor  # [num_tokens - 1, 3 * hidden_size]: the aux layers' inputs, side by side
    final: torch.Tensor  # [num_tokens - 1, hidden_size]: the output layer's input


def aux_layers(target):
    """Return the target's inner layers whose inputs an EAGLE-3 head reads by default in vLLM."""
    num_layers = target.config.num_hidden_layers
    return [2, num_layers // 2, num_layers - 3]


@torch.no_grad()
def record(target, prompts, max_tokens, temperature=0, stop=None):
    """Have the target answer one batch of prompts, and return a `Sample` for each.

    `prompts` are lists of token ids, and `stop` is the id that ends an answer.
    """
    # Hooks collect the states of each forward pass, as [batch, the pass's tokens, hidden_size].
    # A shallow target has the same layer twice in this list.
    layers = [target.model.layers[index] for index in aux_layers(target)]
    layer_inputs = {layer: [] for layer in layers}
    final_states = []

    def save_input(layer, inputs):
        layer_inputs[layer].append(inputs[0])

    def save_output(norm, inputs, output):
        final_states.append(output)

    hooks = [layer.register_forward_pre_hook(save_input) for layer in layer_inputs]
    hooks.append(target.model.norm.register_forward_hook(save_output))
    rows = [torch.tensor(prompt) for prompt in prompts]
    padded = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    sampling = {"do_sample": False}
    if temperature:
        sampling = {"do_sample": True, "temperature": temperature}
    sequences = target.generate(
        padded.clamp(min=0),
        attention_mask=padded >= 0,
        max_new_tokens=max_tokens,
        eos_token_id=stop,
        pad_token_id=0,
        **sampling,
    )
    for hook in hooks:
        hook.remove()

    inner = torch.cat([torch.cat(layer_inputs[layer], dim=1) for layer in layers], dim=2)
    final = torch.cat(final_states, dim=1)
    answer_start = padded.shape[1]
    samples = []
    for row, prompt in enumerate(prompts):
        # Cut off the padding before the prompt and after the stop token.
        answer = sequences[row, answer_start:].tolist()
        answer_len = answer.index(stop) + 1 if stop in answer else len(answer)
        start = answer_start - len(prompt)
        end = answer_start + answer_len
        sample = Sample(
            tokens=sequences[row, start:end],
            prompt_len=len(prompt),
            inner=inner[row, start : end - 1].clone(),
            final=final[row, start : end - 1].clone(),
        )
        samples.append(sample)
    return samples


def head_config(target, **more):
    """Return the config of a head that has one layer of the target's sizes."""
    settings = {name: getattr(target.config, name) for name in INHERITED_SETTINGS}
    return LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"], **settings, **more)


def fit(target, samples, config, *, eagle3, epochs, vocab_size, log=print):
    """Train a head, and return the weights for its checkpoint.

    The head learns the target's distribution over the `vocab_size` commonest tokens of the samples,
    or over all tokens if that is None. The embedding and the output layer are the target's, and are
    not trained.
    """
    torch.manual_seed(0)
    counts = torch.cat([sample.tokens for sample in samples]).bincount(minlength=config.vocab_size)
    token_ids = counts.argsort(descending=True, stable=True)[:vocab_size].sort().values
    lm_head = target.lm_head.weight.detach()[token_ids]  # [vocab_size, hidden_size]
    embedding = target.model.embed_tokens.weight.detach()
    weights = _initial_weights(config, eagle3)
    head = Head(config, {**weights, "embed_tokens.weight": embedding, "lm_head.weight": lm_head})

    optimizer = torch.optim.AdamW(weights.values(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    num_steps = epochs * math.ceil(len(samples) / TRAINING_BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=2e-3, total_steps=num_steps, pct_start=0.1, cycle_momentum=False
    )
    for epoch in range(epochs):
        shuffled = random.Random(epoch).sample(samples, len(samples))
        losses = []
        for start in range(0, len(shuffled), TRAINING_BATCH_SIZE):
            loss = _loss(head, shuffled[start : start + TRAINING_BATCH_SIZE], lm_head, eagle3)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights.values(), max_norm=1)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        log(f"Epoch {epoch + 1} of {epochs}: loss {sum(losses) / len(losses):.2f}")

    weights = {name: weight.detach() for name, weight in weights.items()}
    # An EAGLE-3 checkpoint has its own reduced output layer, while EAGLE uses all of the target's.
    if eagle3:
        weights["lm_head.weight"] = lm_head
        # What to add to each of the head's ids to get the target's id.
        weights["d2t"] = token_ids - torch.arange(len(token_ids))
        # Which of the target's ids the head has.
        weights["t2d"] = torch.isin(torch.arange(config.vocab_size), token_ids)
    return weights


def _initial_weights(config, eagle3):
    """Return the weights to train. Matrices start small and random, and norms start at one."""
    shapes = weight_shapes(config, eagle3=eagle3, num_aux=3 if eagle3 else 0)
    weights = {}
    for name, shape in shapes.items():
        is_norm = len(shape) == 1
        weight = torch.ones(shape) if is_norm else 0.02 * torch.randn(shape)
        weights[name] = weight.requires_grad_()
    return weights


def _loss(head, batch, lm_head, eagle3):
    """Return the head's cross-entropy to the target, over the first two tokens of a draft.

    At position i, the head reads a feature of token i along with token i + 1, and predicts token
    i + 2. For a draft's first token, that feature comes from the target's states. For the second,
    it is the head's own output at position i - 1, just as when the head drafts.
    """

    def padded(parts):
        return pad_sequence(list(parts), batch_first=True)

    tokens = padded(sample.tokens[1:-1] for sample in batch)  # [batch_size, length]
    states = padded((sample.inner if eagle3 else sample.final)[:-1] for sample in batch)
    final_states = padded(sample.final[1:] for sample in batch).flatten(0, 1)
    # The loss covers only what a head drafts, which is the answer after its first token.
    is_drafted = padded(torch.arange(2, len(sample.tokens)) > sample.prompt_len for sample in batch)
    is_drafted = is_drafted.flatten()
    target_probs = (final_states[is_drafted] @ lm_head.T).softmax(dim=1)

    batch_size, length = tokens.shape
    positions = torch.arange(length).repeat(batch_size)
    attend = _TwoStepAttention(batch_size, length)
    features = head.features(states.flatten(0, 1))  # [batch_size * length, hidden_size]
    loss = 0
    for step_weight in STEP_WEIGHTS:
        outputs = head.forward(tokens.flatten(), positions, features, attend)
        loss += step_weight * cross_entropy(head.logits(outputs[is_drafted]), target_probs)
        features = outputs.roll(1, dims=0)
    return loss


class _TwoStepAttention:
    """The attention of a one-layer head in training, which is called once for each draft step.

    The first step is causal. In the second step, a position sees what the KV cache would hold
    during a draft: the first step's keys and values of all earlier positions, and then its own.
    """

    def __init__(self, batch_size, length):
        self._shape = (batch_size, length)
        self._causal = torch.ones(length, length).tril().bool()
        self._diagonal = torch.eye(length).bool()
        self._first_step = None

    def __call__(self, layer, q, k, v, scale, sliding_window):
        # From [batch_size * length, heads, head_dim] to [batch_size, heads, length, head_dim].
        q, k, v = (heads.unflatten(0, self._shape).transpose(1, 2) for heads in (q, k, v))
        if self._first_step is None:
            self._first_step = (k, v)
            mask = self._causal
        else:
            first_k, first_v = self._first_step
            k = torch.cat((first_k, k), dim=2)
            v = torch.cat((first_v, v), dim=2)
            mask = torch.cat((self._causal & ~self._diagonal, self._diagonal), dim=1)
        output = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        return output.transpose(1, 2).flatten(0, 1)


def save(folder, target, config, weights, layout="original"):
    """Write a head's config.json and weights, in the original layout or that of `speculators`."""
    eagle3 = "d2t" in weights
    config_json = json.loads(config.to_json_string())
    if eagle3:
        config_json["draft_vocab_size"] = len(weights["d2t"])
    if layout == "speculators":
        config_json = _speculators_config(config_json, target)
    elif eagle3:  # The original EAGLE-3 calls its one layer `midlayer`.
        weights = {
            name.replace("layers.0.", "midlayer."): weight for name, weight in weights.items()
        }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_json, indent=1))
    save_file(weights, folder / "model.safetensors")


def _speculators_config(config_json, target):
    """Rewrite a config for `speculators`, which nests the layer's settings inside the head's."""
    layer_config = dict(config_json)
    head_settings = {"norm_before_residual": layer_config.pop("norm_before_residual", False)}
    for name in ("draft_vocab_size", "norm_before_fc", "fc_norm", "norm_output"):
        if name in layer_config:
            head_settings[name] = layer_config.pop(name)
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        **head_settings,
        "eagle_aux_hidden_state_layer_ids": aux_layers(target),
        "transformer_layer_config": layer_config,
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 4}],
            "verifier": {"name_or_path": target.name_or_path},
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where to save the head")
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
    for start in range(0, len(prompts), RECORDING_BATCH_SIZE):
        batch = prompts[start : start + RECORDING_BATCH_SIZE]
        samples += record(
            target, batch, max_tokens=128, temperature=0.5, stop=tokenizer.eos_token_id
        )
        print(f"Recorded {len(samples)} of {len(prompts)} answers", flush=True)
    config = head_config(target, fc_norm=True) if eagle3 else head_config(target)
    weights = fit(target, samples, config, eagle3=eagle3, epochs=args.epochs, vocab_size=6144)
    save(args.folder, target, config, weights, args.layout)
    print(f"starsd serve {args.folder} --target-model {args.target}")


if __name__ == "__main__":
    main()
