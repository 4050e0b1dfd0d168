"""Measures how much of a draft model's gain survives translation, and the host time that it adds.

The same answers are replayed twice: in the draft model's own tokens, and in those of another
vocabulary, which `LOG@NAME` names. No contender has earlier answers. `text_kept` is the text that a
step commits with translation, as a ratio to the text without it.

The case "waited for" uses a real service with the real draft model. The other cases use the
simulator, with that model's recorded candidates. With `--sampled`, a real target samples answers to
the logs' prompts, and the figures are what shared noise gains across tokenizers.
"""

import logging
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import sampled
from benchmarks.support import sampled_answers
from benchmarks.support.common import DRAFT_MODEL, running_service, save, show
from benchmarks.support.pairs import PAIRS, Sample, pair_arguments, renderer_of
from starsd_vllm import DraftClient
from starsd_vllm.evaluate.conversation import Conversation, Turn
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.replay import replay
from starsd_vllm.evaluate.simulator.device import RecordedModel
from starsd_vllm.evaluate.simulator.network import PatientClient
from starsd_vllm.evaluate.suffix import Suffix
from starsd_vllm.protocol.tokens import pack, unpack

# Each fleet is (engines, requests in each engine). The first also gives the figure with no waits.
FLEETS = (8, 16), (16, 64)
DEFAULT_VOCABULARY = "llama3"


class Side(NamedTuple):
    """The answers in one vocabulary."""

    turns: list[Turn]
    model: RecordedModel
    characters_per_token: float


def turns_in(path, renderer, args):
    """Yield evenly spaced answers of a log, cut to `--characters`, each with its text's length."""
    with read_logs([path], renderer) as logs:
        indices = set(np.linspace(0, logs.main.num_turns - 1, args.answers).round().tolist())
        all_turns = (turn for conversation in logs.main for turn in conversation.turns())
        turns = [turn for index, turn in enumerate(all_turns) if index in indices]
    tokenizer = renderer.tokenizer
    for turn in turns:
        text = tokenizer.decode(unpack(turn.outputs[0]), skip_special_tokens=True)
        text = text[: args.characters]
        output = tokenizer.encode(text, add_special_tokens=False)
        yield Turn(turn.prompt, [pack(output)], {}), len(text)


def side_of(path, vocabulary, args):
    renderer = renderer_of(vocabulary, args)
    turns, lengths = zip(*turns_in(path, renderer, args), strict=True)
    # Only the second half of a sample is recorded, so the answers are given twice.
    with sampled.spooled(turns * 2) as traffic:
        name = f"{Path(path).name.partition('.')[0]}-pieces"
        log = Sample(name, traffic, renderer.vocabulary(), args.recordings)
        model = log.model(PAIRS["llama"].costs().window())
    num_tokens = sum(len(unpack(turn.outputs[0])) for turn in turns)
    return Side(list(turns), model, sum(lengths) / num_tokens)


def suffix_alone(turns):
    """Return `suffix`'s tokens per step, if each answer has an engine of its own."""
    steps = [
        step for turn in turns for step in replay([Conversation.of([turn])], [Suffix()], sampled.K)
    ]
    return statistics.mean(len(step.tokens) for step in steps)


def host_us_of(run):
    """Return the service's measured host time for one request's step, in microseconds.

    The time that it takes to simulate the GPU is not included.
    """
    return 1e6 * run.totals["service_measured_s"] / run.totals["drafts"]


def compared(own, other, rates):
    """Compare the two sides. `rates` has the tokens per step of `own`, and then of `other`."""
    own_text = rates[0] * own.characters_per_token
    return {
        "tokens_per_step": rates[1],
        "text_kept": rates[1] * other.characters_per_token / own_text,
    }


def measure(own, other, args):
    sides = own, other
    suffix = suffix_alone(other.turns)
    yield "suffix", {"tokens_per_step": suffix}
    if not args.simulated_only:
        with running_service("--max-model-len", str(own.model.window)) as service:
            clients = (
                DraftClient(service.endpoint, each.model.vocabulary, **sampled.WAITING)
                for each in sides
            )
            rates = list(map(sampled.waiting, clients, (own.turns, other.turns)))
        yield "waited for", compared(own, other, rates) | {"over_suffix": rates[1] / suffix}
    rates = [sampled.waiting(PatientClient(each.model), each.turns) for each in sides]
    yield "waited for, as recorded", compared(own, other, rates)

    for num_engines, num_requests in FLEETS:
        num_steps = args.steps * FLEETS[0][1] // num_requests
        # The sides take turns, and each one's fastest round counts, since noise only adds time.
        rounds = [
            [
                sampled.never_waiting(each.turns, each.model, num_engines, num_requests, num_steps)
                for each in sides
            ]
            for _ in range(args.rounds)
        ]
        found = compared(own, other, [run.num_tokens.mean() for run in rounds[0]])
        host_us = np.min([list(map(host_us_of, runs)) for runs in rounds], axis=0).tolist()
        found["host_us"] = host_us
        found["host_added"] = host_us[1] / host_us[0] - 1
        yield f"no waits, {num_engines * num_requests} sessions", found


def noise_gains(path, args):
    """Yield the tokens per step of translated drafts, without the target's noise and with it."""
    prompts = sampled_answers.prompts_of(path, 80)[1::2]
    by_sampling = {
        sampling: sampled_answers.answers_to(prompts, sampling, 256, args.recordings)
        for sampling in sampled.SAMPLINGS
    }
    with running_service(model=args.sampled) as service:

        def rate(answers, temperature, seed_of):
            client = DraftClient(service.endpoint, sampled_answers.TARGET, **sampled.WAITING)
            return sampled.waiting(client, sampled.turns_of(answers, temperature, seed_of))

        for sampling, answers in by_sampling.items():
            greedy = rate(answers, sampling.temperature, lambda answer: None)
            noise = rate(answers, sampling.temperature, lambda answer: answer.seed)
            yield str(sampling), {"greedy": greedy, "noise": noise, "ratio": noise / greedy}


def main():
    parser = pair_arguments(__doc__)
    parser.add_argument(
        "--answers", type=int, default=30, help="take this many answers from each log"
    )
    parser.add_argument(
        "--characters", type=int, default=2500, help="cut each answer at this many characters"
    )
    parser.add_argument(
        "--steps", type=int, default=240, help="how many steps the first simulated fleet runs"
    )
    parser.add_argument(
        "--rounds", type=int, default=5, help="how many times each simulated fleet runs"
    )
    parser.add_argument("--simulated-only", action="store_true", help="start no real service")
    parser.add_argument(
        "--sampled", metavar="MODEL", help=f"a draft model with other tokens than {DRAFT_MODEL}"
    )
    args = parser.parse_args()
    logging.getLogger("starsd_vllm").setLevel(logging.ERROR)
    # The model records first, since starting a service leaves this process with one core.
    cases = {}
    for given in args.files:
        path, _, vocabulary = given.partition("@")
        if args.sampled:
            cases[Path(path).name] = noise_gains(path, args)
            continue
        vocabulary = vocabulary or DEFAULT_VOCABULARY
        own = side_of(path, None, args)
        other = side_of(path, vocabulary, args)
        cases[f"{Path(path).name}, {vocabulary}"] = measure(own, other, args)
    results = {}
    for name, figures in cases.items():
        for case, found in figures:
            results[f"{name}, {case}"] = found
            show(f"{name}, {case}", found)
    save(args, "translation", results)


if __name__ == "__main__":
    main()
