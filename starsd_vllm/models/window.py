"""The window: the part of a history that a draft model sees, and the choice of its length.

A window is the history's first few tokens, the *sink*, followed by its tail:

    history:  | sink |     skipped     |       tail       |
    window:   | sink |       tail       |

The model reads a window as a text of its own, from position 0. When the window is full it *slides*:
it drops the older half of its tail, and the model reads what is left again. That costs one more
token of prefill for each token of an answer. In return, every draft is exactly what the model gives
on its window, whatever its position encoding, and also if its layers are recurrent.

This module imports no torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from starsd_vllm.cost import Cost

# Models put much of their attention on a text's first tokens, and fail without them.
SINK_LEN = 16
# A tail can start only at evenly spaced positions, of which there are this many in a window's
# length. So prompts that differ only in their last few tokens get windows that begin alike, and
# one can reuse the other's KV cache.
NUM_STARTS = 16

# The default window has one of these few lengths, so that noise in start-up's timing seldom
# changes it.
DEFAULT_LENS = (256, 512, 1024, 2048)
# A CPU's default is limited further, because it needs about a quarter of a second to prefill half
# of such a window, and the session gets no drafts meanwhile.
MAX_DEFAULT_LENS = {"cpu": 1024, "cuda": DEFAULT_LENS[-1]}
# About this many sessions share a pass of a busy service.
BUSY_SESSIONS = {"cpu": 4, "cuda": 128}
# A small cache gets shorter windows, until it holds this many sessions. Halving the window costs a
# session a few percent of its tokens per step, while a session without a slot loses the whole gain.
MIN_SESSIONS = {"cpu": 16, "cuda": 64}


def num_skipped(history_len: int, max_len: int, room: int) -> int:
    """Return how many tokens a new window leaves out after the sink.

    It leaves out none if the history fits with `room` more tokens for guesses. Otherwise the window
    starts about half full.
    """
    if history_len + room <= max_len:
        return 0
    spacing = max_len // NUM_STARTS
    return (history_len - max_len // 2) // spacing * spacing


def default_len(
    cost: Cost, device: str, num_slots_at: Callable[[int], float] = lambda max_len: math.inf
) -> int:
    """Choose the window's length for a model whose passes have this cost.

    A longer window drafts better, but leaves time for fewer passes in each of an engine's steps.
    The choice is the longest for which a busy pass spends no more time on reading its windows than
    a pass of one token takes. `num_slots_at` says how many windows of a length the cache holds.
    """
    idle_pass_s = cost.pass_s(1)
    num_sessions = BUSY_SESSIONS[device]
    longest = DEFAULT_LENS[0]
    for max_len in DEFAULT_LENS:
        mean_len = 3 * max_len // 4  # A window that slides is between half full and full.
        without_windows_s = cost.pass_s(num_sessions, num_sessions, 0)
        reading_s = cost.pass_s(num_sessions, num_sessions, mean_len) - without_windows_s
        has_enough_slots = num_slots_at(max_len) >= MIN_SESSIONS[device]
        is_quick_to_read = reading_s <= idle_pass_s
        if has_enough_slots and is_quick_to_read and max_len <= MAX_DEFAULT_LENS[device]:
            longest = max_len
    return longest
