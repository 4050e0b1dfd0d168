"""The answers that a bench replays."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable
from pathlib import Path

from starsd_vllm.evaluate.conversation import Trace

# Model-written questions, with the greedy answers of SmolLM2-360M-Instruct.
BUILT_IN_CHATS = Path(__file__).with_name("chats.jsonl")
MAX_TRACES = 1000


def sample(conversations: Iterable[Iterable[Trace]], num_turns: int) -> list[Trace]:
    """All answers, or of more than MAX_TRACES a random choice that is the same in every run."""
    chosen = set(random.Random(0).sample(range(num_turns), min(num_turns, MAX_TRACES)))
    traces = itertools.chain.from_iterable(conversations)
    return [trace for number, trace in enumerate(traces) if number in chosen]
