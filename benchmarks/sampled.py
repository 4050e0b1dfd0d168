"""Measures what shared noise gains on sampled requests, and makes the scoreboard for them.

A real target samples answers to a log's prompts with vLLM's noise, and those answers are then
replayed. Every second prompt is counted. The others fill the scope, and on MT-Bench they are the
ones on which the service's initial weights for the noise were chosen.

The case "each draft waited for" uses a real service with the real draft model. The other figures
are from the simulator, with that model's recorded candidates. Those of `draft_model` are computed
from both models' probabilities of the sampled tokens.
"""

import contextlib
import logging
from pathlib import Path

import numpy as np
import torch

from benchmarks.support.common import DRAFT_MODEL, running_service, save, show
from benchmarks.support.pairs import PAIRS, pair_arguments
from benchmarks.support.sampled_answers import TARGET, Sampling, answers_to, load, prompts_of
from starsd_vllm import DraftClient
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.contenders import with_model
from starsd_vllm.evaluate.conversation import Conversation, ObjectFile, Spool, Turn
from starsd_vllm.evaluate.engine_model import Workload
from starsd_vllm.evaluate.evaluation import evaluate
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.replay import replay
from starsd_vllm.evaluate.routing import ROUND_ROBIN
from starsd_vllm.evaluate.simulator.device import RecordedCandidates, RecordedModel, keys_in
from starsd_vllm.evaluate.simulator.fleet import SimulatedFleet, simulate
from starsd_vllm.evaluate.simulator.network import PatientClient
from starsd_vllm.evaluate.simulator.traffic import Answer, Traffic
from starsd_vllm.evaluate.verdict import MIX, MODEL, PLAIN, SUFFIX
from starsd_vllm.models.interface import NUM_TOP_TOKENS, Candidates
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.protocol.vocabulary import load_vocabulary
from starsd_vllm.sources.trees.source import MIN_TEMPERATURE

K = 4
SAMPLINGS = Sampling(0.6, 0.95), Sampling(1.0)
# A poorly matched model is the real one, with normal errors of this size in its logits.
POOR_MODELS_ERROR = 3.0
# The size of the simulated fleet that never waits, and the length of its run.
NUM_ENGINES = 8
NUM_REQUESTS = 16
NUM_STEPS = 240
WAITING = {"timeout_ms": 600_000, "min_confidence": 0, "required": True}


class DraftModelOutputs:
    """The draft model's candidates and log-probabilities at each token of some answers."""

    def __init__(self, answers, temperature):
        model = load(DRAFT_MODEL)
        generator = torch.Generator().manual_seed(0)
        self._vocabulary = load_vocabulary(DRAFT_MODEL)
        # Each answer's keys and candidates, by the size of the errors in the logits.
        self._parts = {0.0: [], POOR_MODELS_ERROR: []}
        # The draft model's log-probability less the target's, from each answer's second token on.
        self.log_ratios = []
        for answer in answers:
            text = answer.prompt + answer.output
            with torch.inference_mode():
                logits = model(torch.tensor([text])).logits[0, len(answer.prompt) :].float()
            log_probs = (logits / temperature).log_softmax(-1).numpy()
            own = log_probs[np.arange(len(logits) - 1), answer.output[1:]]
            self.log_ratios.append(own - answer.log_probs[1:])

            keys = keys_in(text, np.arange(len(answer.prompt), len(text)))
            errors = torch.randn(logits.shape, generator=generator)
            for size, parts in self._parts.items():
                scaled = (logits + size * errors) / max(temperature, MIN_TEMPERATURE)
                best = scaled.softmax(-1).topk(NUM_TOP_TOKENS)
                parts.append((keys, Candidates(best.indices.int().numpy(), best.values.numpy())))

    def model(self, window, error=0.0):
        return RecordedModel(RecordedCandidates.of(self._parts[error]), self._vocabulary, window)


def block_verified_steps(log_ratios, k):
    """Return an answer's expected number of steps, with sampled drafts and block verification.

    Given the answer, a step accepts at least n tokens with the chance min(1, r_1, ..., r_n). Here
    r_i is the draft model's probability of the next i tokens, over the target's. That follows from
    how block verification is defined.
    """
    steps_from = np.zeros(len(log_ratios) + 1)
    for start in reversed(range(len(log_ratios))):
        drafted = log_ratios[start : min(start + k, len(log_ratios) - 1)]
        at_least = np.exp(np.minimum.accumulate(np.append(0, drafted.cumsum())))
        exactly = -np.diff(at_least, append=0)
        steps_from[start] = 1 + exactly @ steps_from[start + 1 :][: len(exactly)]
    return steps_from[0]


def turns_of(answers, temperature, seed_of):
    """Make a turn of each answer. `seed_of(answer)` is the seed that the service is told."""
    return [
        Turn(pack(each.prompt), [pack(each.output)], {"temperature": temperature, "seed": seed})
        for each, seed in zip(answers, map(seed_of, answers), strict=True)
    ]


def waiting(client, turns):
    """Replay the turns on a client that waits for every draft, and return its tokens per step."""
    with client:
        steps = replay([Conversation.of([turn]) for turn in turns], [client], K)
        return float(np.mean([len(step.tokens) for step in steps]))


def never_waiting(
    turns, model, num_engines=NUM_ENGINES, num_requests=NUM_REQUESTS, num_steps=NUM_STEPS
):
    """Simulate the scoreboard's fleet of Llama engines on one replica, and return the run."""
    costs = PAIRS["llama"].costs()
    step_s = costs.engine(num_requests, Workload()).step_ms(num_requests * K) / 1000
    fleet = SimulatedFleet(
        num_engines, num_requests, K, step_s, options=ClientOptions(timeout_ms=0)
    )
    traffic = Traffic(Answer(turn.prompt, turn.outputs[0], 0, turn.options) for turn in turns)
    return simulate(fleet, traffic, model, costs.replica(model.window), num_steps)


def gains(answers, temperature, drafts, service):
    """Return each case's tokens per step with greedy drafts, and with drafts that use the noise."""
    greedy = turns_of(answers, temperature, lambda answer: None)
    seeded = turns_of(answers, temperature, lambda answer: answer.seed)
    wrongly_seeded = turns_of(answers, temperature, lambda answer: answer.seed ^ 1)
    window = PAIRS["llama"].costs().window()

    def real(turns):
        return waiting(DraftClient(service.endpoint, DRAFT_MODEL, **WAITING), turns)

    def recorded(turns, error=0.0):
        return waiting(PatientClient(drafts.model(window, error)), turns)

    def without_waits(turns):
        return float(never_waiting(turns, drafts.model(window)).num_tokens.mean())

    found = {
        "each draft waited for": [real(each) for each in (greedy, seeded)],
        "with no waits": [without_waits(each) for each in (greedy, seeded)],
        "a poorly matched model": [recorded(each, POOR_MODELS_ERROR) for each in (greedy, seeded)],
        "the wrong seed": [recorded(each) for each in (greedy, wrongly_seeded)],
    }
    return {
        name: {"greedy": before, "noise": after, "ratio": after / before}
        for name, (before, after) in found.items()
    }


@contextlib.contextmanager
def spooled(turns):
    with ObjectFile.temporary() as objects:
        traffic = Spool(objects)
        for turn in turns:
            traffic.append(Conversation.of([turn]))
        yield traffic


def scoreboard(turns, drafts, costs, args):
    """Yield each batch size and its row of the scoreboard.

    The rivals' figures are ratios to plain decoding, and ours are ratios to the stronger rival.
    """
    options = EvalOptions(
        engines=args.engines,
        routing=ROUND_ROBIN,
        batch_size=tuple(args.batch_sizes),
        adaptive_verification=False,
    )
    model = drafts.model(args.window or costs.window())
    with spooled(turns) as traffic:
        evaluation = evaluate(options, traffic, with_model(model, model), costs)
    steps = {
        k: np.array([block_verified_steps(each, k) for each in drafts.log_ratios])
        for k in speed.FIXED_KS
    }
    for case in evaluation.cases.values():
        engine = costs.with_draft_model(case.load)
        local = speed.fastest(speed.at_fixed_k(steps[k], engine, k) for k in steps)
        rivals = {
            SUFFIX: case.over_plain(SUFFIX),
            "draft_model": speed.ratio(local.gpu_ms, case.speeds[PLAIN].gpu_ms),
        }
        ours = {name: case.over_plain(name) / max(rivals.values()) for name in (MODEL, MIX)}
        yield case.load.batch_size, rivals | ours


def prepare(path, sampling, args):
    """Return the answers that fill the scope, the counted answers, and the latter's drafts."""
    prompts = prompts_of(path, args.prompts)
    halves = prompts[:-1:2], prompts[1::2]
    earlier, counted = (
        answers_to(half, sampling, args.max_tokens, args.recordings, args.target) for half in halves
    )
    return earlier, counted, DraftModelOutputs(counted, sampling.temperature)


def measure(temperature, earlier, counted, drafts, args):
    num_tokens = sum(map(len, drafts.log_ratios))
    num_steps = sum(block_verified_steps(each, K) for each in drafts.log_ratios)
    yield "counted", {"tokens": num_tokens, "draft_model's per step": num_tokens / num_steps}
    with running_service() as service:
        yield from gains(counted, temperature, drafts, service).items()
    turns = turns_of(earlier + counted, temperature, lambda answer: answer.seed)
    for pair in args.pairs:
        for size, row in scoreboard(turns, drafts, PAIRS[pair].costs(), args):
            yield f"{pair}, {size} requests", row


def main():
    parser = pair_arguments(__doc__)
    parser.add_argument("--target", default=TARGET, help="the model that samples the answers")
    parser.add_argument(
        "--prompts", type=int, default=80, help="take at most this many prompts from each log"
    )
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()
    logging.getLogger("starsd_vllm").setLevel(logging.ERROR)
    # The models run first, since starting a service leaves this process with one core.
    prepared = {
        (path, sampling): prepare(path, sampling, args)
        for path in args.files
        for sampling in SAMPLINGS
    }
    results = {}
    for (path, sampling), parts in prepared.items():
        for case, found in measure(sampling.temperature, *parts, args):
            label = f"{Path(path).name.partition('.')[0]}, {sampling}, {case}"
            results[label] = found
            show(label, found)
    save(args, "sampled", results)


if __name__ == "__main__":
    main()
