"""Fits the mixer's weights to the first half of each file's answers, and writes weights.json.

The scoreboard counts only the second half. With `--draft`, the weights for a draft model's passes
are fitted in place of the engines' own.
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
LAG = 5  # tokens, which is about two steps
UNSCOPED_SHARE = 0.25  # of the requests, which do not read the answers
# No file has a request twice, but real traffic does. Without some, a model that is sure of itself
# would overrule an answer that memory knows whole.
REPEATED_SHARE = 0.1
MODEL_WINDOW = 1536  # tokens that the draft model reads of a request
# How far a weight may stray from the smooth function of its votes.
PENALTY = 3.0


class Sampler:
    """Stands in a drafter's place, and notes what the mixer would have seen before some tokens."""

    def __init__(self, outputs, share, model):
        self.samples = []  # kinds, strengths, and the right candidate or else the last row
        self._outputs = outputs
        self._share = share
        self._model = model
        self._drafter = Drafter(NO_TOKEN)
        self._answers = AnswerIndex(4 << 20, Labels(0, b"fit"))
        self._requests = {}
        self._late = deque([] for _ in range(LAG))
        self._rng = random.Random(0)
        self._kinds = np.zeros((loops.MAX_CANDIDATES, mixer.NUM_GROUPS + 1), np.int64)
        self._strengths = np.zeros((1, loops.MAX_CANDIDATES), np.float32)
        self._scratch = np.zeros(loops.SCRATCH_SHAPE, np.int64)

    def open(self, tag, prompt, **options):
        answers = None if self._rng.random() < UNSCOPED_SHARE else self._answers
        slot = self._drafter.open(pack(prompt), True, answers, Owner())
        output = self._outputs[tag]
        opinions = None
        if self._model and self._rng.random() < self._share:
            opinions = self._model(list(prompt[-MODEL_WINDOW // 2 :]), output[: MODEL_WINDOW // 2])
            if self._rng.random() < REPEATED_SHARE:
                text = pack([*prompt[-LEAD_IN:], *output])
                self._answers.add([Chunk(0, 0, min(len(prompt), LEAD_IN), text, 0, Owner())])
        self._requests[tag] = slot, list(prompt[-LEAD_IN:]), iter(enumerate(output[1:])), opinions

    def propose(self, new_tokens, k):
        slots = [self._requests[tag][0] for tag in new_tokens]
        self._drafter.append(slots, list(map(pack, new_tokens.values())))
        self._answers.add(self._late.popleft())
        self._late.append([])
        for tag, tokens in new_tokens.items():
            slot, text, following, opinions = self._requests[tag]
            text[:] = text[-CONTEXT_LEN:] + tokens
            self._late[-1].append(Chunk(0, 0, len(text) - 1, pack(text), 0, Owner()))
            at, token = next(following, (0, None))
            if token is None:
                continue
            if opinions and at + 1 < len(opinions[0]):
                self._note(slot, token, *(each[at + 1 : at + 2] for each in opinions))
            elif not self._model and self._rng.random() < self._share:
                self._note(slot, token, np.zeros((0, 1), np.int32), np.zeros((0, 1), np.float32))
        return {tag: [] for tag in new_tokens}

    def release(self, tag):
        self._drafter.close(self._requests.pop(tag)[0])

    def _note(self, slot, token, ids, probs):
        given = np.zeros(0, np.uint32), ids, probs, self._kinds, self._strengths, self._scratch
        if count := loops.explain(self._drafter.states, slot, *given):
            self._kinds[count, 1:] = 0  # which is the kind of an empty group, and has no weight
            right = [*self._scratch[loops.TOKENS, :count].tolist(), token].index(token)
            kinds = self._kinds[: count + 1]
            strengths = self._strengths[0, : count + 1]
            self.samples.append((kinds.astype(np.int16), strengths.copy(), right))


def load_model(name):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.inference_mode()
    def likeliest(prompt, output):
        ids = torch.tensor([prompt + output[:-1]])
        best = model(ids, logits_to_keep=len(output)).logits[0].softmax(-1).topk(NUM_CANDIDATES)
        return best.indices.int().numpy(), best.values.numpy()

    return likeliest


def collect(path, args, model):
    with read_logs([str(path)], Renderer(args.target, args.chat_template)) as logs:
        first_half = list(itertools.islice(logs.main, logs.main.objects.count // 2))
    outputs = [trace.output for trace in itertools.chain(*first_half)]
    num_places = sum(min(len(each), MODEL_WINDOW // 2) if model else len(each) for each in outputs)
    sampler = Sampler(outputs, args.samples / num_places, model)
    deque(replay(first_half, [sampler], k=0), maxlen=0)
    show(Path(path).name, {"samples": len(sampler.samples)})
    return sampler.samples


def smooth_basis():
    """[weights, features]. It carries what common votes teach over to the rare ones."""
    group, size, count, latest = np.indices(mixer.VOTES_SHAPE).reshape(4, -1)
    share = count / np.maximum(size, 1)
    terms = np.stack([count > 0, share, np.log1p(count), share == 1, latest, np.log1p(size)], 1)
    votes = (np.eye(mixer.NUM_GROUPS)[group, :, None] * terms[:, None]).reshape(len(group), -1)
    eye = np.eye(mixer.NUM_LEVELS)
    levels = np.hstack([eye.repeat(mixer.NUM_LEVELS, 0), np.tile(eye, (mixer.NUM_LEVELS, 1))])
    return torch.block_diag(*map(torch.tensor, (votes, levels, levels, np.ones((1, 1))))).float()


def fit(files):
    """Each file counts the same."""
    samples = list(itertools.chain(*files))
    kinds, strengths = (torch.tensor(np.concatenate([s[n] for s in samples])) for n in (0, 1))
    sizes = torch.tensor([len(sample[1]) for sample in samples])
    rights = sizes.cumsum(0) - sizes + torch.tensor([sample[2] for sample in samples])
    owners = torch.repeat_interleave(sizes)
    kinds = kinds.int()
    shares = torch.cat([torch.full((len(each),), 1 / len(each) / len(files)) for each in files])
    basis = smooth_basis()
    has_weight = torch.ones(mixer.NUM_WEIGHTS)
    has_weight[: mixer.LEVEL_WEIGHTS_AT].view(mixer.VOTES_SHAPE)[:, 0] = 0
    smooth, rough = (torch.zeros(size, requires_grad=True) for size in basis.shape[::-1])

    def weights():
        return (basis @ smooth + rough) * has_weight

    def loss():
        optimizer.zero_grad()
        table = weights()
        scores = table.index_select(0, kinds.ravel()).view(kinds.shape).sum(1)
        scores = scores + table[mixer.MODEL_WEIGHT_AT] * strengths
        totals = torch.zeros(len(sizes)).index_add(0, owners, scores.clamp(max=60).exp())
        penalty = (PENALTY * rough.square().sum() + smooth.square().sum() / 10) / len(sizes)
        (value := shares @ (totals.log() - scores[rights]) + penalty).backward()
        return value

    optimizer = torch.optim.LBFGS([smooth, rough], max_iter=150, line_search_fn="strong_wolfe")
    optimizer.step(loss)
    show("fitted", {"loss": loss().item()})
    return (mixer.SCALE * weights()).round().int().tolist()


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="+", help="logs")
    parser.add_argument("--target", default=DRAFT_MODEL, help="for its tokenizer")
    parser.add_argument("--chat-template")
    parser.add_argument("--draft", help="a draft model")
    parser.add_argument("--samples", type=int, default=80_000, help="from each file, at most")
    parser.add_argument("--weights", type=Path, default=WEIGHTS, help="the file to write")
    args = parser.parse_args()
    fitted = json.loads(WEIGHTS.read_text())
    model = args.draft and load_model(args.draft)
    files = [collect(path, args, model) for path in args.files]
    fitted["with_model" if model else "alone"] = fit(files)
    args.weights.write_text(json.dumps(fitted, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
