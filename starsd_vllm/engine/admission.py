"""What may be done with a request that vLLM 0.34 or later has just admitted."""

from __future__ import annotations

import functools
import logging
import re
from typing import Any

from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.session import Access, Admission, Ending, opts_out, owner_and_access
from starsd_vllm.engine.verification import Verifier
from starsd_vllm.engine.wrappers import carried_by
from starsd_vllm.protocol.scopes import digest

logger = logging.getLogger(__name__)

# For a request of which nothing is known. To be safe, it counts as one that samples.
KEPT_IN_ENGINE = Admission(0, 1.0, Access.NONE, 0)
# vLLM warms up on requests that it invents, such as _warmup_0_.
_INVENTED = re.compile(r"_\w*warmup\w*_")


def admit(
    states: Any,
    slot: int,
    data: Any,
    options: ClientOptions,
    usual: Ending,
    verifier: Verifier,
    *,
    hit_is_known: bool,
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
    prompt_len = int(states.prompt_len.np[slot])
    max_len = int(states.max_seq_len[slot])
    if max_len - prompt_len <= 1:
        return KEPT_IN_ENGINE
    if data is None:
        ending = usual._replace(max_len=max_len)
        return Admission(num_cached, 0.0, Access.ALL, prompt_len, ending=ending)
    params = data.sampling_params
    salt, stores, is_whole, prediction = carried_by(data)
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
    access = _access(data, most)
    # The offline `LLM` passes a NumPy integer on as it is.
    seed = int(params.seed) if params.seed is not None and params.temperature > 0 else None
    if seed is not None and verifier is Verifier.STOCK:
        # Under vLLM's verifier, which sample a seed gives depends on the drafts. So only the
        # request's own text may shape those.
        access = Access.NONE
        prediction = None
    return Admission(
        num_cached,
        params.temperature,
        access,
        prompt_len,
        owner,
        ending,
        prediction=prediction,
        seed=seed if verifier is Verifier.SHARED_NOISE else None,
    )


def is_watermarked(data: Any) -> bool:
    """Whether a watermarking engine marks this request. Then only a head can draft for it."""
    params = data and data.sampling_params
    return bool(params and params.temperature > 0 and params.watermarking is not False)


def _adapter(lora: Any) -> bytes:
    """vLLM's prefix cache, too, tells adapters apart by their names and paths."""
    return digest(repr((lora.lora_name, lora.lora_path))) if lora else b""


def _access(data: Any, most: Access) -> Access:
    if opts_out(data.sampling_params.extra_args or {}):
        return Access.NONE
    # A draft model could make nothing of the placeholders in these prompts.
    return most & ~Access.SERVICE if data.mm_features or data.prompt_embeds is not None else most


@functools.cache
def _warn_of_unseen_requests() -> None:
    logger.warning(
        "A request has come by a route or a frontend that may hide `store` or `cache_salt` from "
        "us, so its answer stays out of the scope. To keep such answers, set scope_all_requests."
    )
