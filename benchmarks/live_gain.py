"""The tokens per step that engines report they would make alone, beside a real run alone."""

import contextlib
from collections import Counter
from pathlib import Path

from benchmarks.support.common import DRAFT_MODEL, arguments, running_service, save, show
from benchmarks.support.conversations import WAITING, read_conversations, replay
from starsd_vllm import DraftClient
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS


def totals(conversations, endpoint, num_engines, **options):
    with contextlib.ExitStack() as stack:
        clients = (DraftClient(endpoint, DRAFT_MODEL, **options) for _ in range(num_engines))
        replay(conversations, engines := list(map(stack.enter_context, clients)), 4)
        return sum((Counter(engine.stats()) for engine in engines), Counter())


def rate(counts, prefix=""):
    return 1 + counts[f"{prefix}accepted_tokens"] / counts[f"{prefix}drafts"]


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="*", default=[BUILT_IN_CHATS], help="chats or traces")
    parser.add_argument("--chat-template", type=Path)
    args = parser.parse_args()
    results = {}
    with running_service(model="--memory-only") as service:
        for path in map(Path, args.files):
            conversations = read_conversations(path, args.chat_template)
            for size in (1, 8):
                scope = f"{path.stem}, {size} engines"
                live = totals(conversations, service.endpoint, size, scope=scope, **WAITING)
                real = totals(conversations, None, size, scope=scope)
                results[scope] = {
                    "sampled": live["compared_drafts"] / live["drafts"],
                    "with": rate(live, "compared_"),
                    "really with": rate(live),
                    "without": rate(live, "alone_"),
                    "really without": rate(real),
                }
                show(scope, results[scope])
    save(args, "live_gain", results)


if __name__ == "__main__":
    main()
