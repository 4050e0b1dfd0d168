"""Tokens per step beside a head, over those of the head alone, on 8 replayed engines.

The head is a stand-in: the draft model's recorded drafts and chances. The service and the log
are real, and the drafter is the host's form. The device's choice is its model in NumPy.
Beside that gain stand `starsd eval`'s estimate of it, and the live gain that the engines report.
"""

import contextlib
import itertools
from pathlib import Path

import numpy as np

from benchmarks import recorded_device
from benchmarks.choice_model import ChoiceModel
from benchmarks.common import arguments, running_service, save, show
from benchmarks.conversations import WAITING, numbered, read_conversations, replay
from benchmarks.live_gain import rate
from starsd_vllm import DraftClient
from starsd_vllm.client.access import Access
from starsd_vllm.client.comparison import MAILBOX_SAMPLE, Comparison, Counts, head_code
from starsd_vllm.client.session import History, Session
from starsd_vllm.evaluate.bench.workload import BUILT_IN_CHATS
from starsd_vllm.evaluate.capacity.deployment import acceptance_of
from starsd_vllm.evaluate.conversation import conversation_of
from starsd_vllm.evaluate.engines import Engines
from starsd_vllm.evaluate.head import rates_beside
from starsd_vllm.evaluate.recording import record
from starsd_vllm.evaluate.replay import AT_ONCE, Request
from starsd_vllm.evaluate.routing import ROUND_ROBIN
from starsd_vllm.evaluate.spool import Shelf, Spool
from starsd_vllm.protocol.tokens import pack

NUM_ENGINES = 8
CONTENDERS = {
    "beside": {},
    "by the rule above temperature 0": {"unseen": True},
    "without the head's logits": {"shows_logits": False},
    "by the rule for several MTP modules": {
        "unseen": True,
        "has_run": False,
        "shows_logits": False,
    },
    "with no service": {"is_alone": True},
}


class Engine:
    """It has the calls of a `DraftClient`."""

    def __init__(self, ids, probs, client, shows_logits=True, **rule):
        self._first_counted = len(ids) // 2
        self._ids, self._probs, self._shows_logits = ids, probs, shows_logits
        self._client, self._choice, self._rule = client, ChoiceModel(), rule
        self.places = {}  # by tag: its trace's number, and its place in that
        self._comparison, self._sessions, self.counts = (
            Comparison(MAILBOX_SAMPLE),
            {},
            Counts(),
        )

    def open(self, tag, prompt):
        self.places[tag] = [prompt[0], len(prompt) - 1]
        self._client.open(tag, prompt)
        self._sessions[tag] = Session(History(b""), 0, 0, Access.ALL, 0)
        if tag >= self._first_counted:
            self._comparison.begin(self._sessions[tag])

    def release(self, tag):
        self.counts.update(self._comparison.end(self._sessions.pop(tag)))
        self._client.release(tag)

    def confidences(self, tag):
        return []

    def propose(self, new_tokens, k):
        drafts = self._client.propose(new_tokens, k)
        self._choice.number += 1
        for tag, tokens in new_tokens.items():
            self.places[tag][1] += len(tokens)
            number, place = self.places[tag]
            ids, probs = (
                each[number, place : place + k].tolist() for each in (self._ids, self._probs)
            )
            likely = [dict(zip(*each, strict=True)) for each in zip(ids, probs, strict=True)]
            head = [each[0] for each in ids], likely if self._shows_logits else None
            confidences = [round(255 * each) for each in self._client.confidences(tag)]
            self._choice.learn(tag, tokens, len(new_tokens))
            drafts[tag] = self._choice.choose(tag, drafts[tag], confidences, *head, **self._rule)
            self._sessions[tag].history.data += pack(tokens)
            self._sessions[tag].head_draft = list(map(head_code, head[0]))
        self.counts.update(self._comparison.follow(k))
        return drafts


def steps_alone(trace, best_ids, k):
    request, count = Request(trace.output, position=1), 0
    while request.position < len(trace.output):
        request.draft = best_ids[len(trace.prompt) + request.position - 1 :][:k].tolist()
        count += bool(request.verify())
    return count


def live_gain(engines):
    counts = sum((engine.counts for engine in engines), Counts())
    return rate(counts, "compared_") / rate(counts, "alone_")


def estimate(conversations, k, alone):
    """The gain that `starsd eval` expects beside a head with the same chance at each place."""
    vocabulary, chance = recorded_device.vocabulary(), acceptance_of(alone, k)
    with Shelf.temporary() as shelf:
        traffic = Spool(shelf)
        for each in conversations:
            traffic.append(conversation_of(each))
        memory = record(
            traffic, [Engines(vocabulary.size)], AT_ONCE, ROUND_ROBIN, lambda part: None
        )
    rates, tokens = tuple(chance**place for place in range(1, k + 1)), memory.num_tokens
    return tokens.sum() / (tokens / rates_beside(memory, rates)).sum() / (1 + sum(rates))


def compare(conversations, recording, endpoint, k):
    with np.load(recording) as found:
        ids, probs = found["ids"], found["probs"].clip(1e-9)
    traces, figures = list(itertools.chain(*conversations)), {}
    for name, changes in CONTENDERS.items():
        rule, options, address = dict(changes), WAITING, endpoint
        if rule.pop("is_alone", False):
            options, address = {}, None
        with contextlib.ExitStack() as stack:
            clients = (
                DraftClient(address, recorded_device.vocabulary(), scope=f"{name} {k}", **options)
                for _ in range(NUM_ENGINES)
            )
            engines = [Engine(ids, probs, stack.enter_context(each), **rule) for each in clients]
            ours = replay(conversations, engines, k).tokens_per_step
        opened = (each for engine in engines for each in engine.places.items())
        counted = [number for tag, (number, _) in opened if tag >= len(traces) // 2]
        steps = sum(steps_alone(traces[n], ids[n, :, 0], k) for n in counted)
        alone = sum(len(traces[n].output) - 1 for n in counted) / steps
        figures.setdefault("the head's tokens per step", alone)
        figures[name] = ours / alone
        if name == "beside":
            figures["live gain"] = live_gain(engines)
            figures["estimate"] = estimate(conversations, k, alone)
    return figures


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="*", default=[BUILT_IN_CHATS], help="chats or traces")
    parser.add_argument("--chat-template", type=Path)
    parser.add_argument("--recordings", type=Path, default=Path("build/recordings"))
    args, results = parser.parse_args(), {}
    for path in map(Path, args.files):
        conversations = read_conversations(path, args.chat_template)
        traces = list(itertools.chain(*conversations))
        recording = recorded_device.recording_of(path, traces, args.recordings)
        with running_service(model="--memory-only") as service:
            for k in (4, 8):
                label = f"{path.stem}, k={k}"
                results[label] = compare(numbered(conversations), recording, service.endpoint, k)
                show(label, results[label])
    save(args, "beside_head", results)


if __name__ == "__main__":
    main()
