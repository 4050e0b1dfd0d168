"""Replays conversations on a fleet, and counts tokens per step. No time passes for the target.

A file is replayed once, in order, and the second half of its answers is counted. Sixteen
conversations take turns, and conversation c goes to engine c mod N. A first token is given.
"""

import itertools
import json
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import DRAFT_MODEL
from starsd_vllm.bench.replay import Request
from starsd_vllm.bench.workload import Trace, read_traces

AT_ONCE, MAX_LEN = 16, 4096


class Figures(NamedTuple):
    tokens_per_step: float
    us: float  # of the drafter's, for a request's step
    verdicts: list  # each verified token's confidence, and whether it passed
    committed: list  # the tokens of each step that had a draft, counted or not


def read_conversations(path, template):
    """Each is a list of its answers. A line has token ids, or a chat's `messages`."""
    from transformers import AutoTokenizer

    records = [json.loads(line) for line in Path(path).read_text().splitlines()]
    if "messages" not in records[0]:
        return [[trace] for trace in read_traces(path)]
    tokenizer = AutoTokenizer.from_pretrained(DRAFT_MODEL)
    if template:
        tokenizer.chat_template = template.read_text()
    return [list(_answers(record["messages"], tokenizer)) for record in records]


def _answers(messages, tokenizer):
    for call in (call for message in messages for call in message.get("tool_calls") or []):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    render = tokenizer.apply_chat_template
    for end, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = render(messages[:end], tokenize=False, add_generation_prompt=True)
            answer = render(messages[: end + 1], tokenize=False)[len(prompt) :].rstrip()
            trace = Trace(tokenizer.encode(prompt), tokenizer.encode(answer))
            if len(trace.prompt) + len(trace.output) > MAX_LEN:
                return
            yield trace


def replay(conversations, drafters, k):
    """Each drafter is one engine's, and has the calls of a `DraftClient`."""
    waiting = ((c % len(drafters), deque(each)) for c, each in enumerate(conversations) if each)
    num_uncounted, tags = sum(map(len, conversations)) // 2, itertools.count()
    batches, verdicts, committed = [{} for _ in drafters], [], []
    tokens = steps = seconds = num_drafts = 0

    def begin(engine, turns):
        batches[engine][tag := next(tags)] = (request := Request(turns.popleft()), turns)
        drafters[engine].open(tag, request.trace.prompt)

    for conversation in itertools.islice(waiting, AT_ONCE):
        begin(*conversation)
    while any(batches):
        for engine, (drafter, batch) in enumerate(zip(drafters, batches, strict=True)):
            new_tokens = {}
            for tag, (request, _) in batch.items():
                has_begun = request.position > 0
                count = len(new_tokens.setdefault(tag, request.verify()))
                committed += [count] * has_begun
                if has_begun and tag >= num_uncounted:
                    tokens, steps = tokens + count, steps + 1
                    passed = map(int.__eq__, request.draft, new_tokens[tag])
                    verdicts += zip(drafter.confidences(tag), passed, strict=False)
            started = time.perf_counter()
            drafts = drafter.propose(new_tokens, k) if batch else {}
            seconds, num_drafts = seconds + time.perf_counter() - started, num_drafts + len(drafts)
            for tag, (request, turns) in list(batch.items()):
                request.draft = drafts[tag]
                if request.position == len(request.trace.output):
                    del batch[tag]
                    drafter.release(tag)
                    if conversation := (engine, turns) if turns else next(waiting, None):
                        begin(*conversation)
    return Figures(tokens / steps, 1e6 * seconds / num_drafts, verdicts, committed)
