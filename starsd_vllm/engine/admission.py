"""What may be done with a request that vLLM 0.34 or later has just admitted."""

from __future__ import annotations

import functools
import logging
import re
from typing import Any

from starsd_vllm.client.access import Access, Admission, depends_on_seed, opts_out, owner_and_access
from starsd_vllm.client.ending import Ending
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.engine.wrappers import carried_by
from starsd_vllm.protocol.scopes import digest

logger = logging.getLogger(__name__)

# For a request of which nothing is known. To be safe, it counts as one that samples.
KEPT_IN_ENGINE = Admission(0, 1.0, Access.NONE, 0)
# vLLM warms up on requests that it invents, such as _warmup_0_.
_INVENTED = re.compile(r"_\w*warmup\w*_")


def admit(
    states: Any, slot: int, data: Any, options: ClientOptions, usual: Ending, *, hit_is_known: bool
) -> Admission:
    """`states` is vLLM's RequestState, and `data` its NewRequestData, which 0.34 does not pass.

    Without that, a request is taken to end in the `usual` way. `hit_is_known`: the count of
    computed tokens is the prefix cache's hit.
    """
    if _INVENTED.fullmatch(states.index_to_req_id[slot]):
        return KEPT_IN_ENGINE
    if hit_is_known:
        num_cached = int(states.num_computed_prefill_tokens[slot])
    else:
        num_cached = int(states.prefill_len.np[slot]) if options.share_prefixes else 0
    prompt_len, max_len = int(states.prompt_len.np[slot]), int(states.max_seq_len[slot])
    if max_len - prompt_len <= 1:
        return KEPT_IN_ENGINE
    if data is None:
        ending = usual._replace(max_len=max_len)
        return Admission(num_cached, 0.0, Access.ALL, prompt_len, ending=ending)
    params, (salt, stores, is_whole, _) = data.sampling_params, carried_by(data)
    if options.scope and not (is_whole or options.scope_all_requests):
        stores = False
        _warn_of_unseen_requests()
    # vLLM cuts such an answer at a place that only it knows.
    stores = stores and not getattr(params, "repetition_detection", None)
    scope = (params.extra_args or {}).get("starsd_scope")
    owner, most = owner_and_access(
        None if scope is None else str(scope), salt, _adapter(data.lora_request), stores=stores
    )
    stop_ids = frozenset({params.eos_token_id, *(params.stop_token_ids or ())} - {None})
    ending = Ending(max_len, stop_ids, tuple(params.stop or ()), params.skip_special_tokens)
    return Admission(num_cached, params.temperature, _access(data, most), prompt_len, owner, ending)


def is_watermarked(data: Any) -> bool:
    """Whether a watermarking engine marks this request. Then only a head can draft for it."""
    params = data and data.sampling_params
    return bool(params and params.temperature > 0 and params.watermarking is not False)


def prediction_of(data: Any) -> bytes | None:
    """The request's prediction. A seeded one gets None, since drafts change its sample."""
    params = data and data.sampling_params
    if not params or depends_on_seed(params.seed, params.temperature > 0):
        return None
    return carried_by(data).prediction


def _adapter(lora: Any) -> bytes:
    """vLLM's prefix cache, too, tells adapters apart by their names and paths."""
    return digest(repr((lora.lora_name, lora.lora_path))) if lora else b""


def _access(data: Any, most: Access) -> Access:
    params = data.sampling_params
    if opts_out(params.extra_args or {}) or depends_on_seed(params.seed, params.temperature > 0):
        return Access.NONE
    # A draft model could make nothing of the placeholders in these prompts.
    return most & ~Access.SERVICE if data.mm_features or data.prompt_embeds is not None else most


@functools.cache
def _warn_of_unseen_requests() -> None:
    logger.warning(
        "A request has come by a route or a frontend that may hide `store` or `cache_salt` from "
        "us, so its answer stays out of the scope. To keep such answers, set scope_all_requests."
    )
