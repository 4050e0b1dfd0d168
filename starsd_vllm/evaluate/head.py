"""Estimates what our drafter adds to a head, or to a draft model that runs in the engine.

This file calls either one the head. The head drafts the first `head_tokens` tokens of a draft, and
our drafter continues it up to k. The head's logits are not known here, so we follow the rule for a
head that hides them: our token replaces the head's only where our own confidence is high.

A recording says where our drafter is right. For a draft model, a second recording says the same
(`BesideDraftModel`). A real head is not run, so its hits are drawn at random, to fit its acceptance
rates (`HeadEstimate`). Positions and groups are as in a `Recording`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from starsd_vllm.drafting.mixer import MIN_SWAP
from starsd_vllm.engine.draft_length import USUAL_K
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.replay import Floats, Ints, Recording
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN

# A head and our drafter tend to be right at the same tokens. So where our token is right, the
# head's log-odds of being right rise by this much, times our confidence. On EAGLE-3's recordings,
# a value of 0 makes the estimate up to 8% too high, and 2 makes it always too low.
LIFT = 1.0


class _DrafterBesideHead:
    """Our drafter beside a head. A subclass describes the head, and sets these two attributes."""

    max_head_tokens: int
    _head_right: Ints  # [positions]: how many tokens the head has right, from that position on

    def __init__(self, recording: Recording) -> None:
        """`recording` is our drafter's."""
        self._recording = recording
        count = int(recording.ends[-1]) if len(recording.ends) else 0
        self._num_positions = count
        self._answer_starts = recording.answer_starts()
        self._answer_ends = np.append(self._answer_starts[1:], count)[: len(self._answer_starts)]

        # These arrays are by position. They are padded, so that they can be sliced at any depth of
        # a draft. The padding never counts, since an answer's last token ends every draft.
        padded_len = count + MAX_DRAFT_LEN
        self._ours_is_right = np.ones(padded_len, np.bool_)
        self._ours_is_right[recording.run_ends - 1] = False
        self._answer_goes_on = np.ones(padded_len, np.bool_)
        self._answer_goes_on[self._answer_ends - 1] = False
        self._confidences = np.zeros(padded_len, np.float32)
        self._confidences[:count] = recording.confidences_at(np.arange(count), 1)[:, 0]
        self._overrules = self._confidences >= np.float32(MIN_SWAP / 255)

    def head_steps(self, k: int) -> Floats:
        """[groups]: the steps that the head takes alone, with drafts of k tokens."""
        raise NotImplementedError

    def num_steps(self, head_tokens: int, ks: Sequence[int]) -> Iterator[Floats]:
        """For each k, yield the steps that each group takes with our drafter beside the head.

        Counting the steps of the head alone in the same way need not give `head_steps` exactly. So
        the results are scaled by the factor that makes those two agree.
        """
        head_right = np.minimum(self._head_right, head_tokens)
        count = self._num_positions
        # Follow a draft from every position at once, one token at a time.
        num_accepted = np.zeros_like(head_right)
        is_alive = np.ones(count, np.bool_)
        for depth in range(max(ks)):
            here = slice(depth, depth + count)
            # If a draft is still alive after a miss of the head's, we have taken it over.
            head_has_missed = head_right < depth
            is_ours = head_has_missed | self._overrules[here] | (depth >= head_tokens)
            is_right = np.where(is_ours, self._ours_is_right[here], head_right > depth)
            is_alive &= is_right & self._answer_goes_on[here]
            num_accepted += is_alive
        scale = self.head_steps(head_tokens).sum() / max(self._count_steps(head_right).sum(), 1)
        return (scale * self._count_steps(np.minimum(num_accepted, k)) for k in ks)

    def best(self, engines: Sequence[EngineModel], *, is_alone: bool = False) -> list[speed.Speed]:
        """Each engine's speed at its best `head_tokens` and k. `is_alone` omits our drafter."""
        speeds_by_engine: list[list[speed.Speed]] = [[] for _ in engines]
        for head_tokens in range(1, self.max_head_tokens + 1):
            ks = [head_tokens]
            if is_alone:
                steps_by_k = iter([self.head_steps(head_tokens)])
            else:
                ks += [k for k in speed.FIXED_KS if k > head_tokens]
                steps_by_k = self.num_steps(head_tokens, ks)
            for k, steps in zip(ks, steps_by_k, strict=True):
                for speeds, engine in zip(speeds_by_engine, engines, strict=True):
                    if engine.allows(k, head_tokens):
                        speeds.append(speed.at_fixed_k(steps, engine, k, head_tokens))
        return [speed.fastest(speeds) for speeds in speeds_by_engine]

    def _count_steps(self, num_accepted: Ints) -> Floats:
        """[groups]: the steps, given how many tokens a draft from each position has accepted."""
        positions = self._answer_starts
        ends = self._answer_ends
        starts_step = np.zeros(len(num_accepted), np.bool_)
        while len(positions):
            starts_step[positions] = True
            positions = positions + num_accepted[positions] + 1
            goes_on = positions < ends
            positions = positions[goes_on]
            ends = ends[goes_on]
        return self._recording.by_group(np.flatnonzero(starts_step), None)


class HeadEstimate(_DrafterBesideHead):
    """Our drafter beside a head of which only the acceptance rates are known.

    `rates` has the part of all drafts that pass each position, as vLLM logs it.
    """

    def __init__(self, recording: Recording, rates: Sequence[float]) -> None:
        super().__init__(recording)
        self.rates = rates
        self.max_head_tokens = len(rates)
        lifts = LIFT * self._confidences * self._ours_is_right
        self._head_right = _draw_head_right(lifts, rates, self._num_positions)

    def head_steps(self, k: int) -> Floats:
        return self._recording.num_tokens / (1 + sum(self.rates[:k]))

    def gain(self) -> float:
        """Our tokens per step over the head's, at the head's own k."""
        k = len(self.rates)
        [steps] = self.num_steps(k, [k])
        return float(self.head_steps(k).sum() / steps.sum()) if steps.any() else 1.0


class BesideDraftModel(_DrafterBesideHead):
    """The method `starsd+draft_model`. That model has been replayed, so its hits are known."""

    max_head_tokens = USUAL_K

    def __init__(self, recording: Recording, draft_model: Recording) -> None:
        super().__init__(recording)
        self._draft_model = draft_model
        positions = np.arange(self._num_positions)
        self._head_right = np.minimum(draft_model.num_right(positions), USUAL_K)

    def head_steps(self, k: int) -> Floats:
        return self._draft_model.num_steps(k)


def _draw_head_right(lifts: Floats, rates: Sequence[float], num_positions: int) -> Ints:
    """[positions]: draw how many tokens the head has right, from each position on.

    At each depth, just as many drafts survive as that depth's rate says. The survivors are those
    with the highest sum of their lift and logistic noise.
    """
    rng = np.random.default_rng(0)
    num_right = np.zeros(num_positions, np.uint8)
    alive = np.arange(num_positions)
    for depth, rate in enumerate(rates):
        margins = lifts[alive + depth] + rng.logistic(size=len(alive))
        survivors = np.argsort(-margins)[: round(rate * num_positions)]
        alive = np.sort(alive[survivors])
        num_right[alive] += 1
    return np.asarray(num_right)


def checked_rates(rates: tuple[float, ...]) -> tuple[float, ...]:
    """Return the values of `--head-acceptance`, or raise StarSDError if no head could have them."""
    ever_rises = any(earlier < later for earlier, later in itertools.pairwise(rates))
    if len(rates) > MAX_DRAFT_LEN or ever_rises:
        raise StarSDError(
            f"--head-acceptance takes up to {MAX_DRAFT_LEN} rates that never rise. Each is the "
            'part of all drafts that passed a position: vLLM\'s "Per-position acceptance rate".'
        )
    return rates
