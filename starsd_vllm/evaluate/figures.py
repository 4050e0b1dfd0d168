"""What is counted in a replay. None of it grows with the logs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from starsd_vllm.evaluate.head import Prospects
from starsd_vllm.evaluate.replay import Step
from starsd_vllm.evaluate.spool import Progress, Spool

NUM_STRETCHES = 10


class Figures(NamedTuple):
    tokens_per_step: float  # in the second half of the answers, once a memory has had the first
    by_tokens_seen: list[tuple[int, float]]  # the end of each stretch, and its tokens per step


def count(
    steps: Iterable[Step], logs: Spool, progress: Progress, prospects: Prospects | None = None
) -> Figures:
    total = logs.num_answer_tokens - logs.num_turns
    num_tokens = num_steps = num_seen = stretch_start = stretch_steps = 0
    first_counted, stretches = logs.num_turns // 2, list[tuple[int, float]]()
    for number, (drafter, tag, _, tokens) in enumerate(steps):
        num_seen, stretch_steps = num_seen + len(tokens), stretch_steps + 1
        if tag >= first_counted:
            num_tokens, num_steps = num_tokens + len(tokens), num_steps + 1
            if prospects:
                prospects.add(drafter.confidences(tag), len(tokens) - 1)
        if num_seen * NUM_STRETCHES >= total * (len(stretches) + 1):
            stretches.append((num_seen, (num_seen - stretch_start) / stretch_steps))
            stretch_start, stretch_steps = num_seen, 0
        if not number % 256:
            progress(num_seen / total)
    return Figures(num_tokens / num_steps if num_steps else 1.0, stretches)
