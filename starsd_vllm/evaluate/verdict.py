"""Says what to deploy, if anything."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from starsd_vllm.evaluate.contenders import MEMORY, MIX, MODEL, SUFFIX

# In tokens per step. At a GPU's pace, waiting for the service ate a gain of 8% (docs/memory.md).
# Beside a head nothing waits, so there the gain need only exceed the estimate's error.
MIN_GAIN, MIN_GAIN_BESIDE_HEAD = 1.1, 1.05
# A draft model takes an accelerator, and a scope lets users learn of each other's answers.
MIN_MODEL_GAIN, MIN_SCOPE_GAIN = 1.15, 1.02
ENOUGH_TOKENS = 10_000

NOTHING, BESIDE_HEAD = "nothing", "memory beside the head"
_SETUPS = {
    MEMORY: "memory alone, which needs no GPU",
    MODEL: "the draft model, with no scope",
    MIX: "the draft model with memory",
}


class Verdict(NamedTuple):
    setup: str  # a contender, or one of the two above
    text: str


def judge(
    rates: Mapping[str, float], num_engines: int, head_gain: float | None, num_tokens: int
) -> Verdict:
    """`rates` are tokens per step."""
    setup, text = _by_suffix(rates, num_engines) if head_gain is None else _by_head(head_gain)
    if num_tokens < ENOUGH_TOKENS:
        text += (
            f" These logs have only {num_tokens:,} tokens of answers, and a memory gains with more."
            " Try a longer log."
        )
    return Verdict(setup, text)


def _by_head(gain: float) -> Verdict:
    estimate = f"By an estimate, memory changes your head's tokens per step by {gain - 1:+.0%}"
    if gain < MIN_GAIN_BESIDE_HEAD:
        return Verdict(NOTHING, f"Do not deploy. {estimate}, which is too little to count on.")
    return Verdict(BESIDE_HEAD, f"Keep your head, and deploy memory beside it. {estimate}.")


def _by_suffix(rates: Mapping[str, float], num_engines: int) -> Verdict:
    setup, rival = MEMORY, rates[SUFFIX]
    if MIX in rates:
        with_model = MIX if rates[MIX] >= MIN_SCOPE_GAIN * rates[MODEL] else MODEL
        if rates[with_model] >= MIN_MODEL_GAIN * rates[MEMORY]:
            setup = with_model
    gain, engines = rates[setup] / rival, f"{num_engines} engine{'s' * (num_engines > 1)}"
    compared = f"{gain:.2f} times the tokens per step of vLLM's suffix on {engines}"
    if gain < MIN_GAIN:
        more = " A draft model may do better: add --draft." * (MIX not in rates)
        too_little = "and waiting for a service would use that up" if gain > 1 else "so use that"
        best = _SETUPS[setup].partition(",")[0].capitalize()
        return Verdict(NOTHING, f"Do not deploy. {best} makes {compared}, {too_little}.{more}")
    return Verdict(
        setup,
        f"Deploy {_SETUPS[setup]}. Expect {compared}. Tokens a second will gain less, since a step "
        "may wait for its drafts.",
    )
