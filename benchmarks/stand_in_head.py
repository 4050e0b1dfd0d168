"""Tokens per step inside a head whose logits are known, on 8 replayed engines with one scope.

The head is a stand-in: the draft model's recorded logits. The rule is the kernels' host form.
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
    """Conversations take turns on the engines, each of which has weights of its own."""

    def __init__(self, conversations, recording, rule, has_scope=True):
        super().__init__(recorded_logits.VOCAB_SIZE, has_scope=has_scope)
        self._recording = recording
        self._rule = rule
        engines = itertools.cycle([head_rule.Weights() for _ in range(NUM_ENGINES)])
        self._weights = [w for turns, w in zip(conversations, engines, strict=False) for _ in turns]
        self._lengths = {}
        self._places = {}
        self.judged = []  # of the counted places that have our confidence: that, and if it passed

    def propose(self, new_tokens, k):
        super().propose(new_tokens, 0)
        lessons = {}
        for tag, tokens in new_tokens.items():
            self._lengths[tag] = self._lengths.get(tag, 0) + len(tokens)
            taught = list(zip(self._places.pop(tag, ()), tokens, strict=False))
            lessons.setdefault(self._weights[tag], []).extend(taught)
            for place, said in taught if tag >= len(self._weights) // 2 else ():
                if (chance := place.chances.max(initial=0)) > 0.5:
                    self.judged.append((chance, place.ids[place.chances.argmax()] == said))
        for weights, taught in lessons.items() if self._rule == "mix" else ():
            weights.learn(taught)
        return {tag: self._draft(tag, k) for tag in new_tokens}

    def _draft(self, tag, k):
        """After a wrong token the recording is of another text, but the draft has failed anyway."""
        at = self._lengths[tag] - 1
        slot = self._sessions[tag].slot
        ids, log_probs = (each[at : at + HEAD_TOKENS] for each in self._recording[tag][1:])
        if self._rule == "alone":
            return ids[:, 0].tolist()
        if self._rule == "swap":
            return head_rule.swapped(self.drafter, slot, ids[:, 0].tolist(), k)[0]
        tokens = []
        places = self._places.setdefault(tag, [])
        for recorded in zip(ids.tolist(), log_probs.tolist(), strict=True):
            head = dict(zip(*recorded, strict=True))
            least = recorded[1][-1] - UNRECORDED_GAP

            def log_probs_of(ids, head=head, least=least):
                return np.array([head.get(each, least) for each in ids.tolist()])

            places.append(place := self._weights[tag].mix(self.drafter, slot, tokens, log_probs_of))
            head |= zip(place.ids.tolist(), place.log_probs.tolist(), strict=True)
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
    parser.add_argument("files", nargs="*", default=[BUILT_IN_CHATS], help="chats or traces")
    parser.add_argument("--chat-template", type=Path)
    parser.add_argument("--recordings", type=Path, default=Path("build/recordings"))
    parser.add_argument("--conversations", type=int, help="only the first so many of each file")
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
