"""An engine's counters, and the live gain that follows from them.

Each counter is declared once, as a field of `Counters`. The engine's steps carry that struct to the
service, which exports each field as a metric with the description that it has here. `make docs`
copies those descriptions into the manual.
"""

from __future__ import annotations

from typing import Annotated, NamedTuple, get_args, get_type_hints

from msgspec import Meta, Struct

# The bounds on any count and any duration that a peer sends, also in `messages`.
COUNT = Meta(ge=0, le=2**53)
SECONDS = Meta(ge=0, le=1e12)


class Counters(Struct, array_like=True):
    """An engine's totals at one replica. A draft is one request's part in one step.

    The fields travel in this order, so a change to them takes a new protocol VERSION.
    """

    steps: Annotated[int, COUNT, "Steps that the engine has taken."] = 0
    wait_seconds: Annotated[float, SECONDS, "Time spent waiting for drafts."] = 0.0
    step_seconds: Annotated[float, SECONDS, "Time that steps took, without their waits."] = 0.0
    drafts: Annotated[int, COUNT, "Drafts: one for each request in each step."] = 0
    hits: Annotated[int, COUNT, "Drafts that were ready in full, with no need to wait."] = 0
    misses: Annotated[int, COUNT, "Drafts that the service did not supply in full."] = 0
    draft_tokens: Annotated[int, COUNT, "Tokens proposed to the target."] = 0
    accepted_tokens: Annotated[int, COUNT, "Tokens that the target accepted."] = 0
    kept_requests: Annotated[
        int, COUNT, "Requests that never left the engine, such as those that opted out."
    ] = 0

    # The accepted tokens again, by the origin of their draft. These have no descriptions, because
    # they are exported together, as the labels of one metric.
    accepted_model: Annotated[int, COUNT] = 0
    accepted_memory: Annotated[int, COUNT] = 0
    accepted_engine: Annotated[int, COUNT] = 0
    accepted_head: Annotated[int, COUNT] = 0

    # The drafts again, by whether the service's guess was used, or else by why it was not. These
    # are the labels of one metric too.
    outcome_used: Annotated[int, COUNT] = 0
    outcome_weaker: Annotated[int, COUNT] = 0
    outcome_late: Annotated[int, COUNT] = 0
    outcome_busy: Annotated[int, COUNT] = 0
    outcome_no_room: Annotated[int, COUNT] = 0
    outcome_unreachable: Annotated[int, COUNT] = 0
    outcome_paused: Annotated[int, COUNT] = 0

    # For the live gain, the engine replays a sample of its requests as if there were no service.
    compared_drafts: Annotated[
        int, COUNT, "Drafts of the requests that are picked to measure the live gain."
    ] = 0
    compared_accepted_tokens: Annotated[
        int, COUNT, "Tokens that the target accepted of the picked requests' drafts."
    ] = 0
    alone_drafts: Annotated[
        int, COUNT, "Drafts that the picked requests would have needed without the service."
    ] = 0
    alone_accepted_tokens: Annotated[
        int, COUNT, "Tokens that the target would have accepted of those drafts."
    ] = 0
    aided_drafts: Annotated[
        int, COUNT, "Drafts of all the requests that the service can help, picked or not."
    ] = 0
    unaided_drafts: Annotated[
        int, COUNT, "Drafts of the other requests, which stay in the engine or have a prediction."
    ] = 0
    unaided_accepted_tokens: Annotated[
        int, COUNT, "Tokens that the target accepted of those other requests' drafts."
    ] = 0

    predictions: Annotated[int, COUNT, "Requests that came with a prediction."] = 0
    refused_predictions: Annotated[
        int, COUNT, "Requests whose prediction was malformed or too long."
    ] = 0
    predicted_tokens: Annotated[int, COUNT, "Tokens of answers that matched a prediction."] = 0
    mispredicted_tokens: Annotated[
        int, COUNT, "Tokens of answers that differed from their prediction."
    ] = 0


def descriptions(counters: type) -> dict[str, str]:
    """The descriptions that a class's fields are annotated with, by the fields' names."""
    return {
        name: note
        for name, hint in get_type_hints(counters, include_extras=True).items()
        for note in get_args(hint)
        if isinstance(note, str)
    }


class Gain(NamedTuple):
    """How an engine has done with the service, and how it would have done without."""

    with_us: float  # tokens per step, over all of the engine's requests
    without: float  # the same, if there had been no service
    waiting: float  # the fraction of the engine's time that it spent waiting for drafts

    @property
    def ratio(self) -> float:
        """The speed-up: the ratio of tokens per step, less the time lost to waits."""
        return self.with_us / self.without * (1 - self.waiting)


def live_gain(counters: Counters) -> Gain | None:
    """Estimate the service's gain from an engine's counters, or return None without a sample.

    The sampled requests give the tokens per step of all the requests that the service can help,
    both with it and without it. The other requests count the same on both sides.
    """
    if not (counters.compared_drafts and counters.alone_drafts):
        return None
    aided_rate = 1 + counters.compared_accepted_tokens / counters.compared_drafts
    alone_rate = 1 + counters.alone_accepted_tokens / counters.alone_drafts
    # `compared_drafts` counts a draft one step before `aided_drafts` does, so over a short
    # interval only the first may have grown.
    num_aided = counters.aided_drafts or counters.compared_drafts
    aided_tokens = aided_rate * num_aided
    num_tokens = aided_tokens + counters.unaided_drafts + counters.unaided_accepted_tokens
    total_s = counters.wait_seconds + counters.step_seconds
    return Gain(
        with_us=num_tokens / (num_aided + counters.unaided_drafts),
        without=num_tokens / (aided_tokens / alone_rate + counters.unaided_drafts),
        waiting=counters.wait_seconds / total_s if counters.step_seconds else 0,
    )
