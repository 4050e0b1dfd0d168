"""Replays conversations as `starsd eval` does, with the further figures that benchmarks want."""

import contextlib
import itertools
import time
from typing import NamedTuple

from benchmarks.common import DRAFT_MODEL
from starsd_vllm.evaluate import replay as replaying
from starsd_vllm.evaluate.logs import Logs
from starsd_vllm.evaluate.rendering import Renderer

MAX_LEN = 4096


class Figures(NamedTuple):
    tokens_per_step: float  # in the second half of the answers
    us: float  # of the drafter's, for a request's step
    verdicts: list  # each verified token's confidence, and whether it passed
    committed: list  # the tokens of each step that had a draft, counted or not


class Timed:
    def __init__(self, drafter):
        self.open, self.release, self.confidences = (
            drafter.open,
            drafter.release,
            drafter.confidences,
        )
        self._drafter, self.seconds, self.num_drafts = drafter, 0, 0

    def propose(self, new_tokens, k):
        started, drafts = time.perf_counter(), self._drafter.propose(new_tokens, k)
        self.seconds += time.perf_counter() - started
        self.num_drafts += len(drafts)
        return drafts


def read_conversations(path, template):
    """Each is a list of its answers, as far as they end within MAX_LEN tokens."""

    def fits(trace):
        return len(trace.prompt) + len(trace.output) <= MAX_LEN

    with contextlib.closing(Logs(Renderer(DRAFT_MODEL, template))) as logs:
        return [list(itertools.takewhile(fits, turns)) for turns in logs.read([str(path)])]


def replay(conversations, drafters, k):
    """Each drafter is one engine's, and has the calls of a `DraftClient`."""
    timed, first_counted = list(map(Timed, drafters)), sum(map(len, conversations)) // 2
    counted, verdicts, committed = [], [], []
    for drafter, tag, draft, tokens in replaying.replay(conversations, timed, k):
        committed.append(len(tokens))
        if tag >= first_counted:
            counted.append(len(tokens))
            verdicts += zip(drafter.confidences(tag), map(int.__eq__, draft, tokens), strict=False)
    us = 1e6 * sum(each.seconds for each in timed) / sum(each.num_drafts for each in timed)
    return Figures(sum(counted) / len(counted), us, verdicts, committed)
