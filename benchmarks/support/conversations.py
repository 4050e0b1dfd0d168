"""Replays conversations as `starsd eval` does, and returns the figures that benchmarks need."""

import itertools
import time
from typing import NamedTuple

from benchmarks.support.common import DRAFT_MODEL
from starsd_vllm.evaluate import replay as replaying
from starsd_vllm.evaluate.conversation import conversation_of
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer

MAX_LEN = 4096
WAITING = {"timeout_ms": 60_000, "min_confidence": 0, "required": True}


class Figures(NamedTuple):
    tokens_per_step: float  # in the second half of the answers
    us: float  # the drafter's mean microseconds for one request's step
    committed: list  # how many tokens each step with a draft committed, in all the answers


class TimedDrafter:
    """Wraps a drafter, and adds up its time in `propose`."""

    def __init__(self, drafter):
        self.open = drafter.open
        self.release = drafter.release
        self.confidences = drafter.confidences
        self._drafter = drafter
        self.seconds = 0
        self.num_drafts = 0

    def propose(self, new_tokens, k):
        started = time.perf_counter()
        drafts = self._drafter.propose(new_tokens, k)
        self.seconds += time.perf_counter() - started
        self.num_drafts += len(drafts)
        return drafts


def read_conversations(path, template):
    """Return each conversation's traces, up to the last one that fits in MAX_LEN tokens."""

    def fits(trace):
        return len(trace.prompt) + len(trace.output) <= MAX_LEN

    with read_logs([str(path)], Renderer(DRAFT_MODEL, template)) as logs:
        conversations = (list(itertools.takewhile(fits, each)) for each in logs.main)
        return [traces for traces in conversations if traces]


def replay(conversations, drafters, k):
    """Replay the conversations. Each drafter is one engine, with the calls of a `DraftClient`."""
    timed = list(map(TimedDrafter, drafters))
    first_counted = sum(map(len, conversations)) // 2
    counted = []
    committed = []
    for _, tag, _, tokens in replaying.replay(map(conversation_of, conversations), timed, k):
        committed.append(len(tokens))
        if tag >= first_counted:
            counted.append(len(tokens))
    us = 1e6 * sum(each.seconds for each in timed) / sum(each.num_drafts for each in timed)
    return Figures(sum(counted) / len(counted), us, committed)
