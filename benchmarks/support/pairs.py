"""The scoreboard's pairs of models, and the samples of logs that they are judged on.

The costs are those of the named models. The drafts are SmolLM2-135M-Instruct's. A log is counted in
that model's tokens too, unless another vocabulary is named for it. Then the drafts are translated.
"""

import contextlib
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.support.common import DRAFT_MODEL, arguments
from benchmarks.support.published_configs import CONFIGS
from harness import vocabularies
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS
from starsd_vllm.evaluate.contenders import DraftModelRecorder, with_model
from starsd_vllm.evaluate.conversation import Spool
from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.hardware.shapes import Shape
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.simulator.device import RecordedCandidates, RecordedModel
from starsd_vllm.hub import HubOptions
from starsd_vllm.protocol.vocabulary import Vocabulary, load_vocabulary


class Pair(NamedTuple):
    target: str
    num_gpus: int
    draft: str

    def costs(self):
        return Costs(
            gpu="h100",
            num_gpus=self.num_gpus,
            target=Shape.of(CONFIGS[self.target]),
            draft=Shape.of(CONFIGS[self.draft]),
        )


PAIRS = {
    "llama": Pair("llama-3.3-70b", 4, "llama-3.2-1b"),
    "qwen": Pair("qwen3-32b", 2, "qwen3-0.6b"),
}


def pair_arguments(doc):
    parser = arguments(doc)
    parser.add_argument(
        "files",
        nargs="*",
        default=[str(BUILT_IN_CHATS)],
        help="the request logs. LOG:N reads only as far as the conversation with the Nth answer. "
        "LOG@NAME and LOG:N@NAME count in the tokens of one of these vocabularies: "
        f"{', '.join(vocabularies.NAMES)}.",
    )
    parser.add_argument("--chat-template")
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[16, 64])
    parser.add_argument("--engines", type=int, default=8)
    parser.add_argument(
        "--window", type=int, help="the service's window in tokens (default: each pair's own)"
    )
    parser.add_argument("--recordings", type=Path, default=Path("build/recordings"))
    return parser


def checksum_of(traffic):
    """Identify a sample, since another part of a log or another template needs a new recording."""
    checksum = 0
    for conversation in traffic:
        for _, turn in conversation.stored:
            checksum = zlib.crc32(b"".join([turn.prompt, *turn.outputs]), checksum)
    return checksum


class Sample(NamedTuple):
    """The part of a log that a benchmark replays, and the folder for its recordings."""

    name: str
    traffic: Spool
    vocabulary: Vocabulary
    recordings: Path

    def model(self, window):
        """Return the draft model's candidates, which are recorded once and then read from a file.

        A `window` of None stands for the model's longest window.
        """
        stem = f"{self.name}-{checksum_of(self.traffic):08x}-{window or 'whole'}"
        path = self.recordings / f"{stem}.npz"
        if not path.exists():
            draft_model = DraftModelRecorder(DRAFT_MODEL, HubOptions(), self.vocabulary)
            model = draft_model.record(self.traffic, window, lambda part: None)
            self.recordings.mkdir(parents=True, exist_ok=True)
            np.savez(path, **model.candidates._asdict(), window=model.window)
        with np.load(path) as saved:
            candidates = RecordedCandidates(saved["keys"], saved["ids"], saved["probs"])
            window = window or int(saved["window"])
        own = load_vocabulary(DRAFT_MODEL)
        translates = not own.accepts(self.vocabulary.fingerprint())
        return RecordedModel(candidates, self.vocabulary, window, own if translates else None)

    def contenders(self, window):
        """Return all contenders. Translated drafts also stand in for the local draft model's."""
        return with_model(served=self.model(window), local=self.model(None))


def renderer_of(vocabulary, args):
    """Return a vocabulary's renderer. A named vocabulary comes with its family's chat template."""
    if vocabulary:
        return Renderer(str(vocabularies.folder_of(vocabulary)), None)
    return Renderer(DRAFT_MODEL, args.chat_template)


@contextlib.contextmanager
def sample(given, args):
    """Read the `Sample` that an argument of the form LOG[:N][@NAME] names."""
    log, _, vocabulary = given.partition("@")
    path, _, max_turns = log.partition(":")
    name = Path(path).name.partition(".")[0]
    renderer = renderer_of(vocabulary, args)
    with read_logs([path], renderer, max_turns=int(max_turns) if max_turns else None) as logs:
        yield Sample(name, logs.main, renderer.vocabulary(), args.recordings)
