"""Fits the mixer's weights to the first half of each log's answers, and writes weights.json.

The answers are replayed. At a random sample of their tokens, the drafter's candidates are recorded
with the token that really came next. The weights are then fitted to predict that token. The
scoreboard counts only the second half of each log.

With `--draft`, a real draft model's candidates join the drafter's. The weights for a draft model's
passes are then fitted, in place of the engines' own.
"""

import itertools
import json
import random
from collections import deque
from pathlib import Path

import numpy as np
import torch

from benchmarks.support.common import DRAFT_MODEL, arguments, show
from starsd_vllm.drafting import loops, mixer
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.index import Labels
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.replay import replay
from starsd_vllm.models.interface import NUM_CANDIDATES
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.scopes import CONTEXT_LEN, LEAD_IN, Owner
from starsd_vllm.protocol.tokens import NO_TOKEN, pack

WEIGHTS = Path(mixer.__file__).with_name("weights.json")
LAG = 5  # Text reaches the shared answers this many tokens late, which is about two steps.
UNSCOPED_SHARE = 0.25  # This share of the requests does not read the shared answers.
# This share of the answers is shared in advance, as if the request had come before. No log has a
# request twice, but real traffic does. Without such repeats, a confident model would overrule an
# answer that the shared answers hold whole.
REPEATED_SHARE = 0.1
MODEL_WINDOW = 1536  # The draft model reads at most this many tokens of a request.
# The larger this penalty is, the closer each weight stays to the smooth function of its votes.
PENALTY = 3.0


class Sampler:
    """Replaces the drafter in a replay, and records what the mixer sees before some of the tokens.

    It drafts nothing, so each step of the replay commits one token.
    """

    def __init__(self, outputs, share, model):
        # A sample is (weight indices, strengths, the right row). It has a row for each candidate,
        # and a last row for all other tokens.
        self.samples = []
        self._outputs = outputs
        self._share = share
        self._model = model
        self._drafter = Drafter(NO_TOKEN)
        self._answers = AnswerIndex(4 << 20, Labels(0, b"fit"))
        self._requests = {}
        self._delayed_chunks = deque([] for _ in range(LAG))
        self._rng = random.Random(0)
        self._weight_indices = np.zeros((loops.MAX_CANDIDATES, mixer.NUM_GROUPS + 1), np.int64)
        self._strengths = np.zeros((1, loops.MAX_CANDIDATES), np.float32)
        self._scratch = np.zeros(loops.SCRATCH_SHAPE, np.int64)

    def open(self, tag, prompt, **options):
        answers = None if self._rng.random() < UNSCOPED_SHARE else self._answers
        slot = self._drafter.open(pack(prompt), True, answers, Owner())
        output = self._outputs[tag]
        model_candidates = None
        if self._model and self._rng.random() < self._share:
            model_candidates = self._model(
                list(prompt[-MODEL_WINDOW // 2 :]), output[: MODEL_WINDOW // 2]
            )
            if self._rng.random() < REPEATED_SHARE:
                text = pack([*prompt[-LEAD_IN:], *output])
                self._answers.add([Chunk(0, 0, min(len(prompt), LEAD_IN), text, 0, Owner())])
        self._requests[tag] = (
            slot,
            list(prompt[-LEAD_IN:]),
            iter(enumerate(output[1:])),
            model_candidates,
        )

    def propose(self, new_tokens, k):
        slots = [self._requests[tag][0] for tag in new_tokens]
        self._drafter.append(slots, list(map(pack, new_tokens.values())))
        self._answers.add(self._delayed_chunks.popleft())
        self._delayed_chunks.append([])
        for tag, tokens in new_tokens.items():
            slot, text, following, model_candidates = self._requests[tag]
            text[:] = text[-CONTEXT_LEN:] + tokens
            self._delayed_chunks[-1].append(Chunk(0, 0, len(text) - 1, pack(text), 0, Owner()))
            at, token = next(following, (0, None))
            if token is None:
                continue
            if model_candidates and at + 1 < len(model_candidates[0]):
                self._record(slot, token, *(each[at + 1 : at + 2] for each in model_candidates))
            elif not self._model and self._rng.random() < self._share:
                self._record(slot, token, np.zeros((0, 1), np.int32), np.zeros((0, 1), np.float32))
        return {tag: [] for tag in new_tokens}

    def release(self, tag):
        self._drafter.close(self._requests.pop(tag)[0])

    def _record(self, slot, token, ids, probs):
        """Add a sample in which `token` comes next, unless there are no candidates."""
        nothing_drafted = np.zeros(0, np.uint32)
        count = loops.explain(
            self._drafter.states,
            slot,
            nothing_drafted,
            ids,
            probs,
            self._weight_indices,
            self._strengths,
            self._scratch,
        )
        if count:
            # The last row has only one weight. Index 0 is an empty group's, whose weight is 0.
            self._weight_indices[count, 1:] = 0
            right = [*self._scratch[loops.TOKENS, :count].tolist(), token].index(token)
            weight_indices = self._weight_indices[: count + 1]
            strengths = self._strengths[0, : count + 1]
            self.samples.append((weight_indices.astype(np.int16), strengths.copy(), right))


def load_model(name):
    """Return a function that gives the model's likeliest ids and probabilities for an answer."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.inference_mode()
    def likeliest(prompt, output):
        ids = torch.tensor([prompt + output[:-1]])
        best = model(ids, logits_to_keep=len(output)).logits[0].softmax(-1).topk(NUM_CANDIDATES)
        return best.indices.int().numpy(), best.values.numpy()

    return likeliest


def collect(path, args, model):
    """Replay the first half of a log, and return its samples."""
    with read_logs([str(path)], Renderer(args.target, args.chat_template)) as logs:
        first_half = list(itertools.islice(logs.main, logs.main.objects.count // 2))
    outputs = [trace.output for trace in itertools.chain(*first_half)]
    num_positions = sum(
        min(len(each), MODEL_WINDOW // 2) if model else len(each) for each in outputs
    )
    sampler = Sampler(outputs, args.samples / num_positions, model)
    for _ in replay(first_half, [sampler], k=0):
        pass
    show(Path(path).name, {"samples": len(sampler.samples)})
    return sampler.samples


def smooth_basis():
    """Return a matrix [weights, features] that makes the weights a smooth function of the votes.

    Through it, what is learned from common votes carries over to rare ones.
    """
    group, size, count, latest = np.indices(mixer.VOTES_SHAPE).reshape(4, -1)
    share = count / np.maximum(size, 1)
    terms = np.stack([count > 0, share, np.log1p(count), share == 1, latest, np.log1p(size)], 1)
    votes = (np.eye(mixer.NUM_GROUPS)[group, :, None] * terms[:, None]).reshape(len(group), -1)
    eye = np.eye(mixer.NUM_LEVELS)
    levels = np.hstack([eye.repeat(mixer.NUM_LEVELS, 0), np.tile(eye, (mixer.NUM_LEVELS, 1))])
    return torch.block_diag(*map(torch.tensor, (votes, levels, levels, np.ones((1, 1))))).float()


def fit(files):
    """Fit the weights to each log's samples, and return them as scaled integers.

    Each log counts the same, however many samples it has.
    """
    samples = list(itertools.chain(*files))
    weight_indices = torch.tensor(np.concatenate([sample[0] for sample in samples]))
    strengths = torch.tensor(np.concatenate([sample[1] for sample in samples]))
    sizes = torch.tensor([len(sample[1]) for sample in samples])
    right_rows = sizes.cumsum(0) - sizes + torch.tensor([sample[2] for sample in samples])
    sample_of_row = torch.repeat_interleave(sizes)
    weight_indices = weight_indices.int()
    shares = torch.cat([torch.full((len(each),), 1 / len(each) / len(files)) for each in files])
    basis = smooth_basis()
    has_weight = torch.ones(mixer.NUM_WEIGHTS)
    has_weight[: mixer.LEVEL_WEIGHTS_AT].view(mixer.VOTES_SHAPE)[:, 0] = 0
    num_weights, num_features = basis.shape
    smooth = torch.zeros(num_features, requires_grad=True)
    residual = torch.zeros(num_weights, requires_grad=True)

    def weights():
        return (basis @ smooth + residual) * has_weight

    def loss():
        optimizer.zero_grad()
        table = weights()
        scores = table.index_select(0, weight_indices.ravel()).view(weight_indices.shape).sum(1)
        scores = scores + table[mixer.MODEL_WEIGHT_AT] * strengths
        totals = torch.zeros(len(sizes)).index_add(0, sample_of_row, scores.clamp(max=60).exp())
        penalty = (PENALTY * residual.square().sum() + smooth.square().sum() / 10) / len(sizes)
        value = shares @ (totals.log() - scores[right_rows]) + penalty
        value.backward()
        return value

    optimizer = torch.optim.LBFGS([smooth, residual], max_iter=150, line_search_fn="strong_wolfe")
    optimizer.step(loss)
    show("fitted", {"loss": loss().item()})
    return (mixer.SCALE * weights()).round().int().tolist()


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="+", help="the request logs to fit to")
    parser.add_argument("--target", default=DRAFT_MODEL, help="the model whose tokenizer is used")
    parser.add_argument("--chat-template")
    parser.add_argument("--draft", help="fit the weights for the passes of this draft model")
    parser.add_argument(
        "--samples", type=int, default=80_000, help="take about this many from each log, at most"
    )
    parser.add_argument("--weights", type=Path, default=WEIGHTS, help="the file to write")
    args = parser.parse_args()
    fitted = json.loads(WEIGHTS.read_text())
    model = load_model(args.draft) if args.draft else None
    files = [collect(path, args, model) for path in args.files]
    fitted["with_model" if model else "alone"] = fit(files)
    args.weights.write_text(json.dumps(fitted, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
