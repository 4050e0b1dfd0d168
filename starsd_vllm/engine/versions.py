"""What differs between vLLM's versions.

The parts of vLLM's speculator interface that we use. vLLM calls it experimental.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import operator
import re
from collections.abc import Iterator
from typing import Any

from starsd_vllm.errors import StarSDError

PATCHABLE = (0, 21)  # see patches/
FIRST_WITH_PROPOSERS = (0, 22)
FIRST_WITH_SPECULATORS = (0, 34)
FIRST_WITH_REQUEST_FIELDS = (0, 35)  # it shows us a request's sampling parameters
# Before it, an MTP head of several modules reads outside its cache of inputs whenever the target
# rejects more tokens than the head drafts. So no draft may be longer than such a head's own.
FIRST_TO_CONTINUE_MODULES = (0, 35)
NEWEST_TESTED = (0, 36)
# vLLM's own methods that we can work beside, as "starsd+mtp" and so on.
HEAD_METHODS = ("mtp", "eagle3", "eagle", "dflash", "dspark", "dfly", "draft_model")


def vllm_version() -> tuple[int, int]:
    from vllm import __version__

    return _parse(__version__)


def installed_version() -> tuple[int, int] | None:
    """vLLM's version, if it is installed. Importing it would take seconds."""
    from importlib import metadata

    try:
        return _parse(metadata.version("vllm"))
    except metadata.PackageNotFoundError:
        return None


def _parse(version: str) -> tuple[int, int]:
    match = re.match(r"(\d+)\.(\d+)", version)
    found = (int(match[1]), int(match[2])) if match else (0, 0)
    # A build from source without tags calls itself "dev" or 0.1.
    return found if found > (0, 1) else NEWEST_TESTED


def has_speculators() -> bool:
    return vllm_version() >= FIRST_WITH_SPECULATORS


def selection(
    version: tuple[int, int], endpoint: str, k: int, **more: object
) -> tuple[dict[str, str], str]:
    """The variables and the `--speculative-config` that select our plugin on this vLLM."""
    if version >= FIRST_WITH_SPECULATORS:
        env = {}
        config = {"method": "starsd", **({"model": endpoint} if endpoint else {})}
    else:
        env = {"STARSD_ENDPOINT": endpoint}
        config = {"method": "custom_class", "model": "starsd_vllm.RemoteProposer"}
    return env, json.dumps({**config, "num_speculative_tokens": k, **more})


def selection_beside(method: str, k: int, options: dict[str, object], **more: object) -> str:
    """The `--speculative-config` for an engine that keeps its head. Empty options are left out."""
    config = {"method": f"starsd+{method}", "num_speculative_tokens": k, **more}
    given = {name: value for name, value in options.items() if value}
    return json.dumps({**config, "speculator_options": given})


def wrong_adapter() -> StarSDError:
    env, config = selection(vllm_version(), "tcp://HOST:7400", 4)
    if has_speculators():
        mistake = "starsd_vllm.RemoteProposer is for vLLM 0.22 to 0.33"
    else:
        mistake = 'The method "starsd" needs vLLM 0.34 or later, also beside a head'
    setting = "".join(f"set {name}={value} and " for name, value in env.items())
    version = "{}.{}".format(*vllm_version())
    return StarSDError(
        f"{mistake}. On vLLM {version}, {setting}use --speculative-config '{config}'"
    )


def refused_requests() -> str:
    """The requests that this vLLM rejects once any speculation is on."""
    beams = "beam search with allowed_token_ids"
    return beams if vllm_version() >= (0, 35) else f"min_p, logit_bias, or {beams}"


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
