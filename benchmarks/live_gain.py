"""Checks the tokens per step that engines report they would make without the service.

A log's answers are replayed on 1 and on 8 real clients, first with a real `--memory-only` service
and then with none. "with" and "without" are the engines' own figures, from the share of their
drafts that "sampled" gives. "really with" and "really without" count all drafts of the two runs.
"""

import contextlib
from collections import Counter
from pathlib import Path

from benchmarks.support.common import DRAFT_MODEL, arguments, running_service, save, show
from benchmarks.support.conversations import WAITING, read_conversations, replay
from starsd_vllm import DraftClient
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS


def totals(conversations, endpoint, num_engines, **options):
    """Replay the conversations at k=4, and return the sum of all engines' counters."""
    with contextlib.ExitStack() as stack:
        clients = (DraftClient(endpoint, DRAFT_MODEL, **options) for _ in range(num_engines))
        engines = [stack.enter_context(client) for client in clients]
        replay(conversations, engines, k=4)
        return sum((Counter(engine.stats()) for engine in engines), Counter())


def tokens_per_step(counts, prefix=""):
    return 1 + counts[f"{prefix}accepted_tokens"] / counts[f"{prefix}drafts"]


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "files", nargs="*", default=[BUILT_IN_CHATS], help="the request logs to replay"
    )
    parser.add_argument("--chat-template", type=Path)
    args = parser.parse_args()
    results = {}
    with running_service(model="--memory-only") as service:
        for path in map(Path, args.files):
            conversations = read_conversations(path, args.chat_template)
            for size in (1, 8):
                scope = f"{path.stem}, {size} engines"
                live = totals(conversations, service.endpoint, size, scope=scope, **WAITING)
                alone = totals(conversations, None, size, scope=scope)
                results[scope] = {
                    "sampled": live["compared_drafts"] / live["drafts"],
                    "with": tokens_per_step(live, "compared_"),
                    "really with": tokens_per_step(live),
                    "without": tokens_per_step(live, "alone_"),
                    "really without": tokens_per_step(alone),
                }
                show(scope, results[scope])
    save(args, "live_gain", results)


if __name__ == "__main__":
    main()
