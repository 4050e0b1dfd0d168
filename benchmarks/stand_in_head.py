"""Measures tokens per step when our drafter mixes its candidates into a head's logits.

No head and no target run. The draft model's recorded logits stand in for a head's, and the logs'
answers are replayed on 8 engines that share a scope. A NumPy model of our kernels does the mixing.
The cases include the head alone, no shared answers, hidden logits, and drafts that our drafter
continues to 16 tokens.
"""

import itertools
from pathlib import Path

import numpy as np

from benchmarks.confidences import errors_by_tenth
from benchmarks.support import head_rule, recorded_logits
from benchmarks.support.common import arguments, save, show
from benchmarks.support.conversations import read_conversations, replay
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS
from starsd_vllm.evaluate.contenders import FleetDrafter

NUM_ENGINES = 8
HEAD_TOKENS = 4
# A token that was not recorded is taken to lie this far below the last one that was.
UNRECORDED_GAP = 2


class Fleet(FleetDrafter):
    """Drafts for all engines. Conversations take turns on them, and each has its own weights.

    `rule` is "alone" for the head's own drafts, "swap" for a head that hides its logits, "mix" for
    mixing with weights that learn, or "fixed" for mixing with the initial weights.
    """

    def __init__(self, conversations, recording, rule, has_scope=True):
        super().__init__(recorded_logits.VOCAB_SIZE, has_scope=has_scope)
        self._recording = recording
        self._rule = rule
        engines = itertools.cycle([head_rule.Weights() for _ in range(NUM_ENGINES)])
        # The weights of the engine that serves each answer, by tag.
        self._weights = [w for turns, w in zip(conversations, engines, strict=False) for _ in turns]
        self._lengths = {}
        self._candidates = {}
        # (confidence, was it right) for each counted position whose best candidate is above 0.5.
        self.judged = []

    def propose(self, new_tokens, k):
        super().propose(new_tokens, 0)
        samples_by_engine = {}
        for tag, tokens in new_tokens.items():
            self._lengths[tag] = self._lengths.get(tag, 0) + len(tokens)
            samples = list(zip(self._candidates.pop(tag, ()), tokens, strict=False))
            samples_by_engine.setdefault(self._weights[tag], []).extend(samples)
            is_counted = tag >= len(self._weights) // 2
            if is_counted:
                self._judge(samples)
        if self._rule == "mix":
            for weights, samples in samples_by_engine.items():
                weights.learn(samples)
        return {tag: self._draft(tag, k) for tag in new_tokens}

    def _judge(self, samples):
        for candidates, token in samples:
            chance = candidates.chances.max(initial=0)
            if chance > 0.5:
                self.judged.append((chance, candidates.ids[candidates.chances.argmax()] == token))

    def _draft(self, tag, k):
        """Make one request's draft from the recorded logits.

        The logits were recorded along the true answer, so after a wrong token they belong to
        another text. That does no harm, since the draft has already failed there.
        """
        at = self._lengths[tag] - 1
        slot = self._sessions[tag].slot
        ids, log_probs = (each[at : at + HEAD_TOKENS] for each in self._recording[tag][1:])
        if self._rule == "alone":
            return ids[:, 0].tolist()
        if self._rule == "swap":
            return head_rule.swapped(self.drafter, slot, ids[:, 0].tolist(), k)[0]
        tokens = []
        by_position = self._candidates.setdefault(tag, [])
        for recorded in zip(ids.tolist(), log_probs.tolist(), strict=True):
            head = dict(zip(*recorded, strict=True))
            unrecorded = recorded[1][-1] - UNRECORDED_GAP

            def log_probs_of(ids, head=head, unrecorded=unrecorded):
                return np.array([head.get(each, unrecorded) for each in ids.tolist()])

            candidates = self._weights[tag].mix(self.drafter, slot, tokens, log_probs_of)
            by_position.append(candidates)
            head |= zip(candidates.ids.tolist(), candidates.log_probs.tolist(), strict=True)
            tokens.append(max(head, key=head.get))
        return tokens + head_rule.continued(self.drafter, slot, tokens, k)[0]


def compare(conversations, recording):
    def run(rule, k=HEAD_TOKENS, **options):
        fleet = Fleet(conversations, recording, rule, **options)
        return replay(conversations, [fleet], k).tokens_per_step, fleet.judged

    mixed, judged = run("mix")
    return {
        "answer tokens": sum(len(each.output) for each in itertools.chain(*conversations)),
        "the head alone": run("alone")[0],
        "in its logits": mixed,
        "with no scope": run("mix", has_scope=False)[0],
        "with fixed weights and no scope": run("fixed", has_scope=False)[0],
        "with its logits hidden": run("swap")[0],
        "in its logits, and on to 16": run("mix", 16)[0],
        "errors by tenth": errors_by_tenth(*np.reshape(judged, (-1, 2)).T),
    }


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "files", nargs="*", default=[BUILT_IN_CHATS], help="the request logs to replay"
    )
    parser.add_argument("--chat-template", type=Path)
    parser.add_argument("--recordings", type=Path, default=Path("build/recordings"))
    parser.add_argument(
        "--conversations", type=int, help="replay only this many conversations of each log"
    )
    args = parser.parse_args()
    results = {}
    for path in map(Path, args.files):
        conversations = read_conversations(path, args.chat_template)[: args.conversations]
        traces = list(itertools.chain(*conversations))
        recording = recorded_logits.recording_of(path, traces, args.recordings)
        results[path.name] = compare(conversations, recorded_logits.read_recording(recording))
        show(path.name, results[path.name])
    save(args, "stand_in_head", results)


if __name__ == "__main__":
    main()
