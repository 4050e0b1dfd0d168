"""What a target's files say about the k that suits it. This does not import vLLM.

Which k suits a target and its head, and what a larger one costs.

`starsd check` and `starsd eval` advise from the target's config.json. The engine warns from vLLM's
own configuration. tests/engine/test_advice.py holds the two together.
"""

from __future__ import annotations

import copy
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from starsd_vllm.engine.versions import FIRST_TO_CONTINUE_MODULES, HEAD_METHODS
from starsd_vllm.hub import HubOptions, model_file

# Each family has its own name for the number of its MTP modules, and its own place for that.
_MTP_COUNTS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_modules",
    "num_mtp_layers",
)
_SECTIONS = ("text_config", "mtp_config")
# A configuration describes recurrent layers with keys, or with types of layers, like these.
_RECURRENT = re.compile(
    r"mamba|^ssm_|^linear_(attention|attn|conv)|^conv$|conv_L_cache|hybrid_override_pattern"
    r"|attn_type_list|layer_group_size"
)


class OwnHead(NamedTuple):
    method: str
    num_modules: int = 1
    verifier: str | None = None  # the real target, if the checkpoint holds only the head

    def usable_k(self, k: int) -> int:
        """vLLM runs the modules of an MTP head in whole rounds."""
        return k if k < self.num_modules else k - k % self.num_modules


def find_head(target: str, options: HubOptions) -> OwnHead | None:
    try:
        return _in_config(options.config(target)) or _in_subfolder(target, options)
    except (OSError, ValueError):  # such as a tokenizer's folder, which has no config.json
        return None


def text_config(model: str, options: HubOptions) -> dict[str, Any]:
    """It is empty for a tokenizer's folder, which has no config.json."""
    try:
        config = options.config(model)
    except (OSError, ValueError):
        return {}
    return config.get("text_config") or config


def is_hybrid(target: str, options: HubOptions) -> bool:
    """Whether it has recurrent layers, for which vLLM keeps a state at each position of a draft."""
    config = text_config(target, options)
    names = [key for key, value in config.items() if value]
    names += config.get("layer_types") or config.get("layers_block_type") or []
    return any(_RECURRENT.search(str(name)) for name in names)


def _in_config(config: dict[str, Any]) -> OwnHead | None:
    speculators = config.get("speculators_config") or {}
    if (method := speculators.get("algorithm")) in HEAD_METHODS:
        return OwnHead(method, verifier=(speculators.get("verifier") or {}).get("name_or_path"))
    sections = [config, *(config.get(name) or {} for name in _SECTIONS)]
    count = max(section.get(name) or 0 for section in sections for name in _MTP_COUNTS)
    return OwnHead("mtp", count) if count > 0 else None


def _in_subfolder(target: str, options: HubOptions) -> OwnHead | None:
    """vLLM looks in the subfolder that has the method's name. For two, it reads the target."""
    for method in (method for method in HEAD_METHODS if method not in ("mtp", "dfly")):
        try:
            model_file(options.locate(target), f"{method}/config.json", **options.hub())
        except FileNotFoundError:
            continue
        return OwnHead(method)
    return None


# The positions past the head's that one step verifies, in all. docs/performance.md has their cost.
SAFE_EXTRA_PLACES = 8
# With no head, a k up to this is what any speculation would have.
USUAL_K = 4
# Under adaptive verification, a long draft costs only as much as is verified.
ADAPTIVE_K = 8
PAST_HEAD_K = 16
# These heads draft all of their tokens in one pass, and have CUDA graphs for as many requests as
# the target has at the whole k.
ONE_PASS_METHODS = ("dflash", "dspark", "dfly")
# By default, a step's CUDA graphs hold this many tokens. Only on a B200 do they hold more.
GRAPH_TOKENS = 512
# vLLM's fused kernel for Gated DeltaNet layers takes this many tokens of a request at most.
MAX_FUSED_GDN_TOKENS = 16
MIN_NOTABLE_BYTES = 1 << 30
_HINT = "`starsd check` prints a setting that avoids this."


class Advice(NamedTuple):
    """The longest k that costs neither CUDA graphs nor memory."""

    schedule: list[list[int]]  # a `num_speculative_tokens_per_batch_size`, for any engine
    adaptive_k: int | None  # under adaptive verification, unless that would lose

    @property
    def k(self) -> int:
        return self.schedule[0][2]


def advice_beside(
    head: OwnHead, head_tokens: int, version: tuple[int, int], *, is_hybrid: bool
) -> Advice:
    has_modules = head.num_modules > 1 and head_tokens > 1
    longest = max(head_tokens, PAST_HEAD_K)
    if is_hybrid or (has_modules and version < FIRST_TO_CONTINUE_MODULES):
        longest = head_tokens
    adaptive_k: int | None = head_tokens if head.method in ONE_PASS_METHODS else longest
    if has_modules or head.method == "dfly":
        adaptive_k = None
    return Advice(safe_schedule(head_tokens, longest), adaptive_k)


def adaptive_k_alone(k: int, *, is_hybrid: bool) -> int:
    """For an engine with no head, whose fixed length would be `k`."""
    return k if is_hybrid else max(k, ADAPTIVE_K)


def max_batch_size(k: int) -> int:
    """The most requests whose step fits in the CUDA graphs, if each has a draft of k tokens."""
    return GRAPH_TOKENS // (k + 1)


def within_graphs(k: int, head_tokens: int | None) -> dict[str, object]:
    """What a speculative config needs, so that a batch too large for this k gets the usual one."""
    usual = head_tokens or USUAL_K
    if k <= usual:
        return {}
    size = max_batch_size(k)
    return {"num_speculative_tokens_per_batch_size": [[1, size, k], [size + 1, size + 1, usual]]}


def safe_schedule(head_tokens: int, k: int) -> list[list[int]]:
    """A `num_speculative_tokens_per_batch_size`. vLLM carries its last k on to larger batches."""
    sizes = [1 << power for power in range(SAFE_EXTRA_PLACES.bit_length() + 1)]
    schedule = []
    first = 1
    for length, group in itertools.groupby(
        sizes, lambda size: min(head_tokens + SAFE_EXTRA_PLACES // size, k)
    ):
        last = max(group)
        schedule.append([first, last, length])
        first = last + 1
    return schedule


def costs_of(vllm_config: Any, head_tokens: int | None) -> Iterator[str]:
    """Warnings, each of what this engine's setting costs beyond a fixed k of `head_tokens`."""
    spec = vllm_config.speculative_config
    k = spec.num_speculative_tokens
    usual = head_tokens or (k if spec.method in HEAD_METHODS else USUAL_K)
    if spec.enable_adaptive_verification and spec.use_multi_module_mtp():
        yield (
            "An MTP head of several modules has full CUDA graphs only for steps that verify all "
            f"{k} tokens of every draft, so under adaptive verification nearly every step loses "
            f"them. {_HINT}"
        )
    if k <= usual:
        return
    yield from _lost_graphs(vllm_config, usual)
    model = vllm_config.model_config
    if spec.draft_sample_method == "probabilistic" and head_tokens:
        num_rows = vllm_config.scheduler_config.max_num_seqs * (k - usual)
        num_bytes = num_rows * model.get_vocab_size() * model.head_dtype.itemsize
        if num_bytes >= MIN_NOTABLE_BYTES:
            yield (
                f"With k={k}, the logits of sampled drafts take {num_bytes / 2**30:.1f} GiB more "
                f"from the KV cache than with k={usual}. Lower k or --max-num-seqs."
            )
    if model.is_hybrid:
        yield from _lost_to_states(vllm_config, usual)


def _lost_graphs(vllm_config: Any, usual: int) -> Iterator[str]:
    spec = vllm_config.speculative_config
    k = spec.num_speculative_tokens
    num_seqs = vllm_config.scheduler_config.max_num_seqs
    graphs = vllm_config.compilation_config
    schedule = sorted(spec.num_speculative_tokens_per_batch_size or [(1, 1, k)])

    def length_at(size: int) -> int:
        return int(min([length for first, _, length in schedule if first <= size][-1], k))

    # From vLLM 0.36 on, this maximum also covers the head's own small graphs, so it is too high.
    # The target's graphs end at a number of requests.
    max_tokens = graphs.max_cudagraph_capture_size or 0
    max_requests = getattr(graphs, "max_decode_cudagraph_capture_requests", None) or num_seqs
    if max_requests < num_seqs:
        max_tokens = min(max_tokens, max_requests * (length_at(max_requests) + 1))
    usual_requests = min(num_seqs, max_tokens // (usual + 1))
    sizes = range(1, usual_requests + 1)
    size = next((n for n in sizes if n * (length_at(n) + 1) > max_tokens), None)
    if size is None:
        return
    limit = f"The CUDA graphs hold {max_tokens} tokens."
    usually = f"With k={usual}, they would fit about {usual_requests} requests. {_HINT}"
    if not spec.enable_adaptive_verification:
        yield (
            f"{limit} With k={length_at(size)}, a step of {size} requests is too large for them, "
            f"and far slower. {usually}"
        )
    elif spec.method in ONE_PASS_METHODS:  # The target's own steps adapt to fit.
        yield f"{limit} With k={k}, this head runs eagerly above {size - 1} requests. {usually}"


def _lost_to_states(vllm_config: Any, usual: int) -> Iterator[str]:
    k = vllm_config.speculative_config.num_speculative_tokens
    is_gdn = hasattr(vllm_config.model_config.hf_text_config, "linear_conv_kernel_dim")
    if is_gdn and usual < MAX_FUSED_GDN_TOKENS <= k:
        yield (
            f"With k={k}, a request has {k + 1} tokens in a step, and vLLM's fused GDN kernel "
            f"takes {MAX_FUSED_GDN_TOKENS} at most. So every step runs slower kernels. {_HINT}"
        )
    if getattr(vllm_config.cache_config, "use_replayssm", False):  # which keeps one state
        return
    ours, usually = (_state_bytes(vllm_config, each) / 1e6 for each in (k, usual))
    yield (
        f"This target keeps a recurrent state for each position of a draft. With k={k}, each "
        f"request holds {ours:,.0f} MB of them on a GPU, against {usually:,.0f} MB with k={usual}. "
        f"Fewer requests will fit. {_HINT}"
    )


def _state_bytes(vllm_config: Any, k: int) -> int:
    from vllm.model_executor.models import ModelRegistry

    config = copy.copy(vllm_config)
    config.speculative_config = copy.copy(config.speculative_config)
    config.speculative_config.num_speculative_tokens = k
    model = config.model_config
    parallel = config.parallel_config
    cls, _ = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)
    shapes = cls.get_mamba_state_shape_from_config(config)
    dtypes = cls.get_mamba_state_dtype_from_config(config)
    layer_bytes = sum(math.prod(s) * d.itemsize for s, d in zip(shapes, dtypes, strict=True))
    kinds = ("linear_attention", "mamba", "conv")
    num_layers = max(model.get_num_layers_by_block_type(parallel, kind) for kind in kinds)
    return int((k + 1) * (num_layers or model.get_num_layers(parallel)) * layer_bytes)
