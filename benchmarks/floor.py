"""Tokens per step with no service: our floor against vLLM's `suffix`, on replayed answers."""

import logging
from pathlib import Path

from benchmarks.common import DRAFT_MODEL, arguments, save, show
from benchmarks.conversations import read_conversations, replay
from harness.launch import free_port
from starsd_vllm import DraftClient
from starsd_vllm.evaluate.bench.workload import BUILT_IN_CHATS
from starsd_vllm.evaluate.suffix import Suffix


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="*", default=[BUILT_IN_CHATS], help="chats or traces")
    parser.add_argument("--chat-template", type=Path)
    args, results = parser.parse_args(), {}
    logging.getLogger("starsd_vllm").setLevel(logging.ERROR)
    for path in args.files:
        conversations = read_conversations(path, args.chat_template)
        for k in (4, 8):
            figures = {"suffix": replay(conversations, [Suffix()], k)[0]}
            for name, scope in (("no scope", None), ("scope", "replay")):
                with DraftClient(f"127.0.0.1:{free_port()}", DRAFT_MODEL, scope=scope) as client:
                    figures[name], figures[f"{name}, us"], *_ = replay(conversations, [client], k)
            figures["over suffix"] = figures["scope"] / figures["suffix"]
            results[label := f"{Path(path).stem}, k={k}"] = figures
            show(label, figures)
    save(args, "floor", results)


if __name__ == "__main__":
    main()
