"""Tells a chat's own answers from those that it only brings along.

A server's log has a record for each turn, and each repeats the turns before it. Replaying those
again would show a memory texts that no target wrote twice.
"""

from __future__ import annotations

import hashlib
import json
from collections import OrderedDict

from starsd_vllm.evaluate.formats import Chat

# An answer is recognized until this many others have come.
MAX_KNOWN = 1 << 18


class Repeats:
    def __init__(self) -> None:
        # By the digest of all messages up to an answer: whether a record has ended with it.
        self._known: OrderedDict[bytes, bool] = OrderedDict()

    def new_answers(self, chat: Chat) -> list[int]:
        """Their places in its messages. A transcript that comes twice counts twice."""
        digest, answers = hashlib.blake2b(digest_size=12), {}
        for at, message in enumerate(chat.messages):
            calls = [call["function"] for call in message.get("tool_calls", ())]
            said = [message["role"], message["content"].strip(), calls]
            digest.update(json.dumps(said, sort_keys=True).encode())
            is_prefill = chat.is_prefilled and at == len(chat.messages) - 2
            if at and message["role"] == "assistant" and not is_prefill:
                answers[at] = digest.digest()
        last, known, new = max(answers, default=None), self._known, []
        for at, key in answers.items():
            has_ended = known.pop(key, None)
            if at == last or has_ended is None or not (has_ended or chat.has_response):
                new.append(at)
            known[key] = bool(has_ended) or at == last
        while len(known) > MAX_KNOWN:
            known.popitem(last=False)
        return new
