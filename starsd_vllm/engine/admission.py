"""What may be done with a request that vLLM 0.34 or later has just admitted."""

from __future__ import annotations

import re
from typing import Any

from starsd_vllm.client.access import Access, Admission, access_of, opts_out
from starsd_vllm.protocol.scopes import digest, narrowed_to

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
    params = data.sampling_params
    scope = (params.extra_args or {}).get("starsd_scope")
    narrowed = narrowed_to(None if scope is None else str(scope))
    adapter = digest(data.lora_request.lora_name) if data.lora_request else b""
    access = _access(data, access_of(narrowed, adapter))
    return Admission(num_cached, params.temperature, access, prompt_len, narrowed, adapter)


def is_watermarked(data: Any) -> bool:
    """On an engine that watermarks. Only a head can draft with the watermark."""
    params = data and data.sampling_params
    return bool(params and params.temperature > 0 and params.watermarking is not False)


def _access(data: Any, most: Access) -> Access:
    params = data.sampling_params
    opted_out = opts_out(params.extra_args or {})
    # Which sample a seed gives depends on the drafts, so those must not depend on other requests.
    if opted_out or (params.seed is not None and params.temperature > 0):
        return Access.NONE
    # A draft model could make nothing of the placeholders in these prompts.
    return most & ~Access.SERVICE if data.mm_features or data.prompt_embeds is not None else most
