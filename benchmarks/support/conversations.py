"""Replays conversations as `starsd eval` does, with the further figures that benchmarks want."""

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
    us: float  # of the drafter's, for a request's step
    committed: list  # the tokens of each step that had a draft, counted or not


class Timed:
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
    """Each is a list of its answers, as far as they end within MAX_LEN tokens."""

    def fits(trace):
        return len(trace.prompt) + len(trace.output) <= MAX_LEN

    with read_logs([str(path)], Renderer(DRAFT_MODEL, template)) as logs:
        return list(filter(None, (list(itertools.takewhile(fits, each)) for each in logs.main)))


def replay(conversations, drafters, k):
    """Each drafter is one engine's, and has the calls of a `DraftClient`."""
    timed = list(map(Timed, drafters))
    first_counted = sum(map(len, conversations)) // 2
    counted = []
    committed = []
    for _, tag, _, tokens in replaying.replay(map(conversation_of, conversations), timed, k):
        committed.append(len(tokens))
        if tag >= first_counted:
            counted.append(len(tokens))
    us = 1e6 * sum(each.seconds for each in timed) / sum(each.num_drafts for each in timed)
    return Figures(sum(counted) / len(counted), us, committed)
