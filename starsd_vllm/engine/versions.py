"""What differs between vLLM's versions, and checks of the interfaces that we rely on.

The first half of this module says which version has what, and how a user selects our plugin on
each. The second half checks vLLM's speculator interface at start-up. vLLM calls that interface
experimental, so a later version may change it, and the check then names what has changed.

Importing this module does not import vLLM.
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

PATCHABLE = (0, 21)  # This version takes a custom proposer once it has the patch in patches/.
FIRST_WITH_PROPOSERS = (0, 22)
FIRST_WITH_SPECULATORS = (0, 34)
FIRST_WITH_REQUEST_FIELDS = (0, 35)  # From here on, we see each request's sampling parameters.
# In earlier versions, an MTP head of several modules reads outside its cache of inputs whenever the
# target rejects more tokens than the head drafts. So no draft there may be longer than the head's.
FIRST_TO_CONTINUE_MODULES = (0, 35)
NEWEST_TESTED = (0, 36)
# vLLM's own methods that we can draft together with. They are selected as "starsd+mtp" and so on.
HEAD_METHODS = ("mtp", "eagle3", "eagle", "dflash", "dspark", "dfly", "draft_model")


def vllm_version() -> tuple[int, int]:
    """Import vLLM, and return its major and minor version."""
    from vllm import __version__

    return _parse(__version__)


def installed_version() -> tuple[int, int] | None:
    """Return vLLM's version, or None if it is absent, without the seconds that an import takes."""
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
    """Whether this vLLM has the speculator interface, and not `custom_class` proposers."""
    return vllm_version() >= FIRST_WITH_SPECULATORS


def selection(
    version: tuple[int, int], endpoint: str, k: int, **more: object
) -> tuple[dict[str, str], str]:
    """Return the environment variables and the `--speculative-config` that select our plugin.

    `more` has further fields for the speculative config.
    """
    if version >= FIRST_WITH_SPECULATORS:
        env = {}
        config = {"method": "starsd"}
        if endpoint:
            config["model"] = endpoint
    else:
        env = {"STARSD_ENDPOINT": endpoint}
        config = {"method": "custom_class", "model": "starsd_vllm.RemoteProposer"}
    return env, json.dumps({**config, "num_speculative_tokens": k, **more})


def selection_beside(method: str, k: int, options: dict[str, object], **more: object) -> str:
    """Return the `--speculative-config` for an engine that keeps its head, less empty options."""
    config = {"method": f"starsd+{method}", "num_speculative_tokens": k, **more}
    given = {name: value for name, value in options.items() if value}
    return json.dumps({**config, "speculator_options": given})


def wrong_adapter() -> StarSDError:
    """Return the error for a user who has selected the adapter for other versions of vLLM."""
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
    """Describe the request parameters that this vLLM rejects once any speculation is on."""
    beams = "beam search with allowed_token_ids"
    return beams if vllm_version() >= (0, 35) else f"min_p, logit_bias, or {beams}"


# What we expect of `BaseSpeculator`.
_PROPOSE_STARTS = (
    "self input_batch attn_metadata slot_mappings last_hidden_states aux_hidden_states num_sampled"
)
_PROPOSE_KEYWORDS = "dummy_run num_speculative_tokens"
_ABSTRACT_METHODS = {"init_cudagraph_manager", "capture", "propose"}
# The index of `temperature` among the arguments of a head's `propose` that follow `input_batch`.
TEMPERATURE_INDEX = 8
# The methods in which an autoregressive head loops over its draft's positions.
_HEAD_LOOPS = "_multi_step_decode", "_fused_multi_step_decode"
# The attributes that we read of RequestState, InputBatch and NewRequestData.
_REQUEST_STATE = (
    "index_to_req_id req_id_to_index all_token_ids.gpu total_len.gpu prompt_len.np prefill_len.np "
    "max_seq_len num_computed_prefill_tokens"
)
_INPUT_BATCH = "req_ids num_reqs idx_mapping num_tokens query_start_loc seq_lens"
_NEW_REQUEST_DATA = "sampling_params prefill_token_ids mm_features prompt_embeds"


def check_interface(req_states: Any) -> None:
    """Raise StarSDError if the speculator interface is not as we expect."""
    changes = list(_interface_changes(req_states))
    if changes:
        raise StarSDError(f"{_changes_message(changes)}.")


def head_changes(req_states: Any, head: type) -> str:
    """Return which changes in vLLM keep us from drafting with this class of head, or ""."""
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    changes = list(_interface_changes(req_states))
    after_batch = _parameters(DraftModelSpeculator, "propose")[2:]
    if after_batch[TEMPERATURE_INDEX : TEMPERATURE_INDEX + 1] != ["temperature"]:
        changes.append("propose takes its temperature elsewhere")
    if not hasattr(head, "compute_draft_logits"):
        changes.append("compute_draft_logits is gone")
    if any(base.__name__ == "AutoRegressiveSpeculator" for base in head.__mro__):
        for name in _HEAD_LOOPS:
            if _parameters(head, name)[-1:] != ["num_speculative_steps"]:
                changes.append(f"{name} no longer ends with num_speculative_steps")
    return _changes_message(changes) if changes else ""


def _changes_message(changes: list[str]) -> str:
    return (
        "vLLM {}.{} has changed an interface that starsd uses: ".format(*vllm_version())
        + "; ".join(changes)
        + ". Upgrade starsd-vllm, or use vLLM {}.{}".format(*NEWEST_TESTED)
    )


def _parameters(cls: type, method: str) -> list[str]:
    """Return the names of a method's parameters, or none if the class has no such method."""
    function = getattr(cls, method, None)
    return list(inspect.signature(function).parameters) if function else []


def _interface_changes(req_states: Any) -> Iterator[str]:
    """Describe each way in which the speculator interface differs from what we expect."""
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

    for method, expected in (
        ("add_request", ("self req_index", "self req_index new_req_data")),
        ("on_requests_finished", ("self finished_req_ids",)),
    ):
        found = _parameters(BaseSpeculator, method)
        if " ".join(found) not in expected:
            yield f"BaseSpeculator.{method} takes ({', '.join(found)})"
    propose_parameters = _parameters(BaseSpeculator, "propose")
    if not " ".join(propose_parameters).startswith(_PROPOSE_STARTS):
        yield "BaseSpeculator.propose has other leading parameters"
    for name in _PROPOSE_KEYWORDS.split():
        if name not in propose_parameters:
            yield f"BaseSpeculator.propose has no {name}"
    for name in sorted(BaseSpeculator.__abstractmethods__ - _ABSTRACT_METHODS):
        yield f"BaseSpeculator.{name} must now be implemented"
    for cls, names in ((InputBatch, _INPUT_BATCH), (NewRequestData, _NEW_REQUEST_DATA)):
        present = {field.name for field in dataclasses.fields(cls)}
        for name in sorted(set(names.split()) - present):
            yield f"{cls.__name__}.{name} is gone"
    for name in _REQUEST_STATE.split():
        try:
            operator.attrgetter(name)(req_states)
        except AttributeError:
            yield f"RequestState.{name} is gone"
