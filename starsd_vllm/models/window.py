"""The window: the part of a history that a draft model sees. This imports no torch.

A window is the history's first few tokens, the *sink*, followed by its tail. The model reads it as
a text of its own, from position 0. When the window is full it *slides*: it drops the older half of
its tail, and the model reads what is left again. That costs one more token of prefill for each
token of an answer. In return every draft is exactly the model's own on its window, whatever the
model's position encoding, and also if its layers are recurrent.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from starsd_vllm.cost import Cost

# Models put much of their attention on a text's first tokens, and fail without them.
SINK_LEN = 16
# A tail starts at one of this many places for each window's length of history. So prompts that
# differ only in their last few tokens have windows that begin alike, which can be reused.
NUM_STARTS = 16

# The default is one of these, so that noise in start-up's timing seldom changes it.
DEFAULT_LENS = (256, 512, 1024, 2048)
# A CPU reads half of a window in about a quarter of a second, and has no drafts for it meanwhile.
MAX_DEFAULT_LENS = {"cpu": 1024, "cuda": DEFAULT_LENS[-1]}
# About this many sessions share a pass of a busy service.
BUSY_SESSIONS = {"cpu": 4, "cuda": 128}
# A small cache gets shorter windows, until it holds this many sessions. Half of a window costs a
# session a few percent of its tokens per step, and no slot at all costs it the whole gain.
MIN_SESSIONS = {"cpu": 16, "cuda": 64}


def num_skipped(history_len: int, max_len: int, room: int) -> int:
    """How many tokens a new window leaves out after the sink, if it needs `room` for guesses."""
    if history_len + room <= max_len:
        return 0
    grid = max_len // NUM_STARTS
    return (history_len - max_len // 2) // grid * grid


def default_len(
    cost: Cost, device: str, num_slots_at: Callable[[int], float] = lambda max_len: math.inf
) -> int:
    """The longest window that a busy service reads in no more time than a pass takes anyway.

    A longer window drafts better, but leaves time for fewer passes in each of an engine's steps.
    `num_slots_at` says how many windows of a length the cache holds.
    """
    idle_pass_s = cost.pass_s(1)
    num_sessions = BUSY_SESSIONS[device]
    longest = DEFAULT_LENS[0]
    for max_len in DEFAULT_LENS:
        mean_len = 3 * max_len // 4
        without_s = cost.pass_s(num_sessions, num_sessions, 0)
        reading_s = cost.pass_s(num_sessions, num_sessions, mean_len) - without_s
        has_room = num_slots_at(max_len) >= MIN_SESSIONS[device]
        if has_room and reading_s <= idle_pass_s and max_len <= MAX_DEFAULT_LENS[device]:
            longest = max_len
    return longest
