"""A model of vLLM's adaptive verification, which gives each request's draft a length of its own.

tests/engine/test_overlap.py checks `lengths` against vLLM's budget code and its kernel.
"""

from __future__ import annotations

import numpy as np

from starsd_vllm.drafting.mixer import for_budget
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.recording import Floats, Ints, Recording

# The requests that are simulated at once, in as many engines as that takes.
NUM_LANES = 1024


def lengths(stale: Floats, fresh: Floats, engine: EngineModel) -> Ints:
    """How much of each draft is verified. The confidences are [engines, requests, k].

    The previous step's set an engine's budget, and this step's only divide it.
    """
    num_engines, batch_size, k = fresh.shape
    chances = np.sort(stale.cumprod(axis=2, dtype=np.float64).reshape(num_engines, -1))[:, ::-1]
    expected = batch_size + np.pad(chances.cumsum(axis=1), ((0, 0), (1, 0)))
    budgets = (expected / engine.step_ms(np.arange(batch_size * k + 1))).argmax(axis=1)
    chances = fresh.cumprod(axis=2).reshape(num_engines, -1)
    ranked = np.sort(chances)[:, ::-1]
    least = np.take_along_axis(ranked, np.maximum(budgets - 1, 0)[:, None], axis=1)
    above = chances > least
    tied = chances == least
    taken = above | tied & (tied.cumsum(axis=1) <= (budgets - above.sum(axis=1))[:, None])
    return np.asarray(taken.reshape(fresh.shape).sum(axis=2))


def simulate(recording: Recording, engine: EngineModel, k: int) -> tuple[Floats, Floats]:
    """The steps that each group of conversations takes, and the target's time in them.

    The answers are dealt out to full batches. A request that has done its share goes on with
    another's, uncounted, so that its batch stays full.
    """
    shape = max(1, NUM_LANES // engine.batch_size), engine.batch_size, k
    count = shape[0] * shape[1]
    total = recording.ends[-1]
    runs = np.linspace(0, len(recording.run_ends), count + 1).astype(np.int64)
    bounds = np.append(0, recording.run_ends)[runs]
    lanes = np.random.default_rng(0).permutation(count)
    places = bounds[lanes]
    ends = bounds[lanes + 1]
    is_start = np.zeros(total, np.bool_)
    is_start[recording.answer_starts()] = True
    before = recording.drafts_at((places - 1) % total)
    stale = _told(recording, np.append(0, recording.ends)[before], k)
    num_steps, ms = np.zeros((2, len(recording.num_tokens)))
    while (counts := places < ends).any():
        here = places % total
        fresh = _told(recording, here, k)
        stale[is_start[here]] = 1  # as vLLM has it for a new request
        verified = lengths(stale.reshape(shape), fresh.reshape(shape), engine)
        step_ms = np.repeat(engine.step_ms(verified.sum(axis=1)), engine.batch_size)
        num_steps += recording.by_group(here, counts)
        ms += recording.by_group(here, counts * step_ms)
        places += np.minimum(verified.ravel(), recording.num_right(here)) + 1
        stale = fresh
    return num_steps, ms


def _told(recording: Recording, places: Ints, k: int) -> Floats:
    confidences = recording.confidences_at(places, k)
    return for_budget(confidences) if recording.is_ours else confidences
