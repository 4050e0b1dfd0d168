"""What may be done with a request that vLLM 0.34 or later has just admitted."""

from __future__ import annotations

import re
from typing import Any

from starsd_vllm.client.access import Access, Admission

KEPT_IN_ENGINE = Admission(0, 0.0, Access.NONE, 0)
# vLLM warms up on requests that it invents, such as _warmup_0_.
_INVENTED = re.compile(r"_\w*warmup\w*_")


def admit(states: Any, slot: int, data: Any, *, hit_is_known: bool, shares: bool) -> Admission:
    """`states` is vLLM's RequestState, and `data` its NewRequestData, which 0.34 does not pass.

    `hit_is_known`: the count of computed tokens is the prefix cache's hit. Otherwise the service
    may reuse a cached prefix only if the operator `shares` prefixes.
    """
    if _INVENTED.fullmatch(states.index_to_req_id[slot]):
        return KEPT_IN_ENGINE
    if hit_is_known:
        num_cached = int(states.num_computed_prefill_tokens[slot])
    else:
        num_cached = int(states.prefill_len.np[slot]) if shares else 0
    prompt_len = int(states.prompt_len.np[slot])
    if states.max_seq_len[slot] - prompt_len <= 1:
        return KEPT_IN_ENGINE
    if data is None:
        return Admission(num_cached, 0.0, Access.ALL, prompt_len)
    return Admission(num_cached, data.sampling_params.temperature, _access(data), prompt_len)


def _access(data: Any) -> Access:
    params = data.sampling_params
    extra = params.extra_args or {}
    opted_out = str(extra.get("starsd")).lower() in ("off", "false", "0")
    # Which sample a seed gives depends on the drafts, so those must not depend on other requests.
    if opted_out or (params.seed is not None and params.temperature > 0):
        return Access.NONE
    access = Access.ALL if extra.get("starsd_scope") is None else Access.NARROWED
    # A draft model could make nothing of the placeholders in these prompts.
    if data.mm_features or data.prompt_embeds is not None:
        access &= ~Access.SERVICE
    return access
