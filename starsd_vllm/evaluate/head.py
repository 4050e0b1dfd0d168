"""Estimates what our drafter adds to a head or a draft model that runs in the engine.

A head is not run. Its hits are drawn at random, to fit its acceptance rates. Its logits are not
known, so we overrule it by our own confidence alone, as beside a head that hides them.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

import numpy as np

from starsd_vllm.drafting.mixer import MIN_SWAP
from starsd_vllm.engine.draft_length import USUAL_K
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.replay import Floats, Ints, Recording
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN

# Where our token is right, the head's log-odds rise by this, times our confidence. With 0 the
# estimate is up to 8% too high on EAGLE-3's recordings, and with 2 always too low.
LIFT = 1.0


class _Beside:
    """Our drafter beside a head, which a subclass describes."""

    max_head_tokens: int
    _runs: Ints  # how many tokens the head has right, from each place on

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        count = int(recording.ends[-1]) if len(recording.ends) else 0
        self._starts = recording.answer_starts()
        self._ends = np.append(self._starts[1:], count)[: len(self._starts)]
        # An answer's last token ends every draft. So the padding is never reached.
        self._is_right, self._goes_on = np.ones((2, count + MAX_DRAFT_LEN), np.bool_)
        self._is_right[recording.run_ends - 1] = self._goes_on[self._ends - 1] = False
        confidences = np.zeros(count + MAX_DRAFT_LEN, np.float32)
        confidences[:count] = recording.confidences_at(np.arange(count), 1)[:, 0]
        self._swaps = confidences >= np.float32(MIN_SWAP / 255)
        self._confidences = confidences

    def num_steps(self, head_tokens: int, ks: Sequence[int]) -> Iterator[Floats]:
        """Each group's steps at each k, scaled so that the head alone has its given rates."""
        runs = np.minimum(self._runs, head_tokens)
        count = len(self._runs)
        passed = np.zeros_like(runs)
        is_alive = np.ones(count, np.bool_)
        for depth in range(max(ks)):
            at = slice(depth, depth + count)
            # Once the head has missed, a draft that still lives is ours.
            is_ours = (runs < depth) | self._swaps[at] | (depth >= head_tokens)
            is_alive &= np.where(is_ours, self._is_right[at], runs > depth) & self._goes_on[at]
            passed += is_alive
        scale = self.alone(head_tokens).sum() / max(self._walk(runs).sum(), 1)
        return (scale * self._walk(np.minimum(passed, k)) for k in ks)

    def alone(self, k: int) -> Floats:
        """The head's steps, by group."""
        raise NotImplementedError

    def best(self, engines: Sequence[EngineModel], *, is_alone: bool = False) -> list[speed.Speed]:
        """Each engine's speed, with the best `head_tokens` and k."""
        speeds: list[list[speed.Speed]] = [[] for _ in engines]
        for count in range(1, self.max_head_tokens + 1):
            ks = [count, *(k for k in speed.FIXED_KS if k > count and not is_alone)]
            all_steps = [self.alone(count)] if is_alone else self.num_steps(count, ks)
            for k, steps in zip(ks, all_steps, strict=True):
                for found, engine in zip(speeds, engines, strict=True):
                    if engine.allows(k, head_tokens=count):
                        found.append(speed.at_fixed_k(steps, engine, k, head_tokens=count))
        return [speed.fastest(found) for found in speeds]

    def _walk(self, passed: Ints) -> Floats:
        """Count each group's steps, given how many tokens would pass from each place."""
        places = self._starts
        ends = self._ends
        is_start = np.zeros(len(passed), np.bool_)
        while len(places):
            is_start[places] = True
            places = places + passed[places] + 1
            goes_on = places < ends
            places = places[goes_on]
            ends = ends[goes_on]
        return self._recording.by_group(np.flatnonzero(is_start), None)


class Estimate(_Beside):
    """Beside a head of which only the acceptance rates are known."""

    def __init__(self, recording: Recording, rates: Sequence[float]) -> None:
        super().__init__(recording)
        self.rates = rates
        self.max_head_tokens = len(rates)
        lifts = LIFT * self._confidences * self._is_right
        self._runs = _draw_runs(lifts, rates, len(lifts) - MAX_DRAFT_LEN)

    def alone(self, k: int) -> Floats:
        return self._recording.num_tokens / (1 + sum(self.rates[:k]))

    def gain(self) -> float:
        """Our tokens per step over the head's, at the head's own k."""
        k = len(self.rates)
        [steps] = self.num_steps(k, [k])
        return float(self.alone(k).sum() / steps.sum()) if steps.any() else 1.0


class BesideDraftModel(_Beside):
    """`starsd+draft_model`. That model has been replayed, so its hits need not be drawn."""

    max_head_tokens = USUAL_K

    def __init__(self, recording: Recording, draft_model: Recording) -> None:
        super().__init__(recording)
        self._draft_model = draft_model
        places = np.arange(len(self._swaps) - MAX_DRAFT_LEN)
        self._runs = np.minimum(draft_model.num_right(places), USUAL_K)

    def alone(self, k: int) -> Floats:
        return self._draft_model.num_steps(k)


def _draw_runs(lifts: Floats, rates: Sequence[float], count: int) -> Ints:
    """How many tokens the head has right, from each place on."""
    rng = np.random.default_rng(0)
    runs = np.zeros(count, np.uint8)
    alive = np.arange(count)
    for depth, rate in enumerate(rates):
        margins = lifts[alive + depth] + rng.logistic(size=len(alive))
        alive = np.sort(alive[np.argsort(-margins)[: round(rate * count)]])
        runs[alive] += 1
    return np.asarray(runs)


def checked_rates(rates: tuple[float, ...]) -> tuple[float, ...]:
    if len(rates) > MAX_DRAFT_LEN or any(map(operator.lt, rates, rates[1:])):
        raise StarSDError(
            f"--head-acceptance takes up to {MAX_DRAFT_LEN} rates that never rise. Each is the "
            'part of all drafts that passed a position: vLLM\'s "Per-position acceptance rate".'
        )
    return rates
