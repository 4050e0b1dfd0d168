"""Decides what may be done with a request that vLLM 0.34 or later has just scheduled.

The result is an `Admission`. It says whether the service may see the request, whether the request
may read its scope's shared answers and add to them, and how its answer ends.
"""

from __future__ import annotations

import functools
import logging
import re
from typing import Any

from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.session import Access, Admission, Ending, opts_out, owner_and_access
from starsd_vllm.engine.verification import Verifier
from starsd_vllm.engine.wrappers import request_fields
from starsd_vllm.protocol.scopes import digest

logger = logging.getLogger(__name__)

# The admission of a request that needs no drafts, or of which nothing is known. It is drafted from
# its own history alone. To be safe, it has a temperature of 1, and so counts as one that samples.
NO_ACCESS = Admission(0, 1.0, Access.NONE, 0)
# vLLM warms up on requests that it invents, with ids such as _warmup_0_.
_WARMUP_ID = re.compile(r"_\w*warmup\w*_")


def admit(
    req_states: Any,
    slot: int,
    data: Any,
    options: ClientOptions,
    default_ending: Ending,
    verifier: Verifier,
    *,
    hit_is_known: bool,
) -> Admission:
    """Return the admission of the request that vLLM has just put in this slot.

    `req_states` is vLLM's RequestState, and `data` is the request's NewRequestData. vLLM 0.34 does
    not pass `data`, and there every request is assumed to end as `default_ending` says.
    `hit_is_known` says whether vLLM's count of computed tokens is the prefix cache's hit.
    """
    if _WARMUP_ID.fullmatch(req_states.index_to_req_id[slot]):
        return NO_ACCESS
    if hit_is_known:
        num_cached = int(req_states.num_computed_prefill_tokens[slot])
    elif options.share_prefixes:
        num_cached = int(req_states.prefill_len.np[slot])
    else:
        num_cached = 0
    prompt_len = int(req_states.prompt_len.np[slot])
    max_len = int(req_states.max_seq_len[slot])
    if max_len - prompt_len <= 1:  # The prefill gives the only token, so no draft is verified.
        return NO_ACCESS
    if data is None:
        ending = default_ending._replace(max_len=max_len)
        return Admission(num_cached, 0.0, Access.ALL, prompt_len, ending=ending)

    params = data.sampling_params
    fields = request_fields(data)
    stores = fields.stores
    if options.scope and not (fields.is_complete or options.scope_all_requests):
        stores = False
        _warn_of_unseen_requests()
    if getattr(params, "repetition_detection", None):
        stores = False  # vLLM cuts such an answer at a position that only it knows.
    given_scope = (params.extra_args or {}).get("starsd_scope")
    scope = None if given_scope is None else str(given_scope)
    adapter = _adapter_digest(data.lora_request)
    owner, max_access = owner_and_access(scope, fields.salt, adapter, stores=stores)
    access = _narrowed_access(data, max_access)

    prediction = fields.prediction
    # The offline `LLM` accepts a NumPy integer as a seed, and does not convert it.
    seed = int(params.seed) if params.seed is not None and params.temperature > 0 else None
    if seed is not None and verifier is Verifier.STOCK:
        # Under vLLM's verifier, the sample that a seed gives depends on the drafts. To keep it
        # repeatable, the drafts may depend only on the request's own text.
        access = Access.NONE
        prediction = None
    return Admission(
        num_cached,
        params.temperature,
        access,
        prompt_len,
        owner,
        _ending(params, max_len),
        prediction=prediction,
        seed=seed if verifier is Verifier.SHARED_NOISE else None,
    )


def is_watermarked(data: Any) -> bool:
    """Whether an engine that adds watermarks would add one to this request.

    Only the engine's head can draft for such a request, since our drafts have no watermark.
    """
    params = data and data.sampling_params
    return bool(params and params.temperature > 0 and params.watermarking is not False)


def _ending(params: Any, max_len: int) -> Ending:
    stop_ids = frozenset({params.eos_token_id, *(params.stop_token_ids or ())} - {None})
    return Ending(max_len, stop_ids, tuple(params.stop or ()), params.skip_special_tokens)


def _adapter_digest(lora: Any) -> bytes:
    """Identify a LoRA adapter by its name and its path, as vLLM's prefix cache does."""
    return digest(repr((lora.lora_name, lora.lora_path))) if lora else b""


def _narrowed_access(data: Any, max_access: Access) -> Access:
    """Return what remains of `max_access`, given the request's opt-out and its kind of prompt."""
    if opts_out(data.sampling_params.extra_args or {}):
        return Access.NONE
    if data.mm_features or data.prompt_embeds is not None:
        # Such a prompt's token ids include placeholders, which mean nothing to a draft model.
        return max_access & ~Access.SERVICE
    return max_access


@functools.cache  # The cache makes it warn only once.
def _warn_of_unseen_requests() -> None:
    logger.warning(
        "A request has come by a route or a frontend that may hide `store` or `cache_salt` from "
        "us, so its answer stays out of the scope. To keep such answers, set scope_all_requests."
    )
