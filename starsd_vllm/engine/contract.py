"""The parts of vLLM's speculator interface that we use. vLLM calls it experimental."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Iterator
from typing import Any

from starsd_vllm.engine.versions import NEWEST_TESTED, vllm_version
from starsd_vllm.errors import StarSDError

_PROPOSE_STARTS = (
    "self input_batch attn_metadata slot_mappings last_hidden_states aux_hidden_states num_sampled"
)
# Its place among a head's arguments that follow `input_batch`.
TEMPERATURE = 8
_HEAD_LOOPS = "_multi_step_decode", "_fused_multi_step_decode"
_PROPOSE_KEYWORDS = "dummy_run num_speculative_tokens"
_ABSTRACT_METHODS = {"init_cudagraph_manager", "capture", "propose"}
_REQUEST_STATE = (
    "index_to_req_id req_id_to_index all_token_ids.gpu total_len.gpu prompt_len.np prefill_len.np "
    "max_seq_len num_computed_prefill_tokens"
)
_INPUT_BATCH = "req_ids num_reqs idx_mapping num_tokens query_start_loc seq_lens"
_NEW_REQUEST_DATA = "sampling_params prefill_token_ids mm_features prompt_embeds"


def check_interface(req_states: Any) -> None:
    if changes := list(_changes(req_states)):
        raise StarSDError(f"{_described(changes)}.")


def head_changes(req_states: Any, head: type) -> str:
    """Why we cannot work beside this head, or nothing."""
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator as Head

    changes = list(_changes(req_states))
    if list(inspect.signature(Head.propose).parameters)[2:][TEMPERATURE:][:1] != ["temperature"]:
        changes.append("propose takes its temperature elsewhere")
    if not hasattr(head, "compute_draft_logits"):
        changes.append("compute_draft_logits is gone")
    if any(base.__name__ == "AutoRegressiveSpeculator" for base in head.__mro__):
        for name in _HEAD_LOOPS:
            loop = getattr(head, name, None)
            if not loop or [*inspect.signature(loop).parameters][-1] != "num_speculative_steps":
                changes.append(f"{name} no longer ends with num_speculative_steps")
    return _described(changes) if changes else ""


def _described(changes: list[str]) -> str:
    return (
        "vLLM {}.{} has changed an interface that starsd uses: ".format(*vllm_version())
        + "; ".join(changes)
        + ". Upgrade starsd-vllm, or use vLLM {}.{}".format(*NEWEST_TESTED)
    )


def _changes(req_states: Any) -> Iterator[str]:
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

    def parameters(method: str) -> list[str]:
        function = getattr(BaseSpeculator, method, None)
        return list(inspect.signature(function).parameters) if function else []

    for method, expected in (
        ("add_request", ("self req_index", "self req_index new_req_data")),
        ("on_requests_finished", ("self finished_req_ids",)),
    ):
        if " ".join(parameters(method)) not in expected:
            yield f"BaseSpeculator.{method} takes ({', '.join(parameters(method))})"
    if not " ".join(parameters("propose")).startswith(_PROPOSE_STARTS):
        yield "BaseSpeculator.propose has other leading parameters"
    for name in _PROPOSE_KEYWORDS.split():
        if name not in parameters("propose"):
            yield f"BaseSpeculator.propose has no {name}"
    for name in sorted(BaseSpeculator.__abstractmethods__ - _ABSTRACT_METHODS):
        yield f"BaseSpeculator.{name} must now be implemented"
    for cls, names in ((InputBatch, _INPUT_BATCH), (NewRequestData, _NEW_REQUEST_DATA)):
        for name in sorted(set(names.split()) - {field.name for field in dataclasses.fields(cls)}):
            yield f"{cls.__name__}.{name} is gone"
    for name in _REQUEST_STATE.split():
        try:
            operator.attrgetter(name)(req_states)
        except AttributeError:
            yield f"RequestState.{name} is gone"
