"""Which draft length, k, suits a target and its head, and what a larger one costs.

A large k can cost an engine its CUDA graphs, or KV cache. This module has three parts:

1. What a target's files say about it: whether it has a head, and whether it has recurrent layers.
2. The settings that `starsd check` and `starsd eval` advise from those facts.
3. The warnings that an engine logs at start-up, which come from vLLM's own config.

tests/engine/test_advice.py checks that no advised setting draws a warning. Importing this module
does not import vLLM.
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

# Each model family has its own key for the number of its MTP modules. The key may be at the top of
# config.json, or in one of the `_SECTIONS`.
_MTP_COUNTS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_modules",
    "num_mtp_layers",
)
_SECTIONS = ("text_config", "mtp_config")
# The keys and the layer types by which a config.json describes recurrent layers.
_RECURRENT = re.compile(
    r"mamba|^ssm_|^linear_(attention|attn|conv)|^conv$|conv_L_cache|hybrid_override_pattern"
    r"|attn_type_list|layer_group_size"
)


class OwnHead(NamedTuple):
    """A head that comes with a target, and that its engine can run."""

    method: str  # vLLM's name for it, which is one of `HEAD_METHODS`.
    num_modules: int = 1  # Only an MTP head has several.
    verifier: str | None = None  # The real target's name, if the checkpoint holds only the head.

    def usable_k(self, k: int) -> int:
        """Round k down to whole rounds of an MTP head's modules, if it is more than one round."""
        return k if k < self.num_modules else k - k % self.num_modules


def find_head(target: str, options: HubOptions) -> OwnHead | None:
    """Return the head that a target's config.json declares or its folder holds, if any."""
    try:
        return _head_in_config(options.config(target)) or _head_in_subfolder(target, options)
    except (OSError, ValueError):  # For example, a tokenizer's folder has no config.json.
        return None


def text_config(model: str, options: HubOptions) -> dict[str, Any]:
    """Return the language model's config, or {} if it has none, as in a tokenizer's folder."""
    try:
        config = options.config(model)
    except (OSError, ValueError):
        return {}
    return config.get("text_config") or config


def is_hybrid(target: str, options: HubOptions) -> bool:
    """Whether a target has recurrent layers, whose state vLLM keeps for each draft position."""
    config = text_config(target, options)
    names = [key for key, value in config.items() if value]
    names += config.get("layer_types") or config.get("layers_block_type") or []
    return any(_RECURRENT.search(str(name)) for name in names)


def _head_in_config(config: dict[str, Any]) -> OwnHead | None:
    speculators = config.get("speculators_config") or {}
    method = speculators.get("algorithm")
    if method in HEAD_METHODS:
        return OwnHead(method, verifier=(speculators.get("verifier") or {}).get("name_or_path"))
    sections = [config, *(config.get(name) or {} for name in _SECTIONS)]
    count = max(section.get(name) or 0 for section in sections for name in _MTP_COUNTS)
    return OwnHead("mtp", count) if count > 0 else None


def _head_in_subfolder(target: str, options: HubOptions) -> OwnHead | None:
    """Look for a head where vLLM does, in the subfolder that is named after its method."""
    for method in HEAD_METHODS:
        if method in ("mtp", "dfly"):  # vLLM reads these two from the target's own checkpoint.
            continue
        try:
            model_file(options.locate(target), f"{method}/config.json", **options.hub())
        except FileNotFoundError:
            continue
        return OwnHead(method)
    return None


# How many positions beyond the head's own tokens a step may verify, summed over its batch.
# docs/performance.md has their cost.
SAFE_EXTRA_POSITIONS = 8
# The k that an engine with no head would have under any method, so we warn only above it.
USUAL_K = 4
# Under adaptive verification, a long draft costs only as much as is verified, so k can be this.
ADAPTIVE_K = 8
# The longest k that we advise for an engine in which the drafter continues the head's draft.
PAST_HEAD_K = 16
# These heads draft all of their tokens in one pass. They have CUDA graphs only for as many requests
# as the target's graphs hold at the whole k.
ONE_PASS_METHODS = ("dflash", "dspark", "dfly")
# By default, a step's CUDA graphs hold this many tokens. Only on a B200 do they hold more.
GRAPH_TOKENS = 512
# vLLM's fused kernel for Gated DeltaNet layers takes at most this many tokens of a request.
MAX_FUSED_GDN_TOKENS = 16
# We warn of the memory that sampled drafts' logits take only if it is at least this much.
MIN_NOTABLE_BYTES = 1 << 30
_HINT = "`starsd check` prints a setting that avoids this."


class Advice(NamedTuple):
    """The longest drafts that cost an engine with a head neither CUDA graphs nor memory."""

    schedule: list[list[int]]  # A `num_speculative_tokens_per_batch_size` that suits any engine.
    adaptive_k: int | None  # The k for adaptive verification, or None if that would be a loss.

    @property
    def k(self) -> int:
        """The schedule's largest k, which is that of the smallest batches."""
        return self.schedule[0][2]


def advice_beside(
    head: OwnHead, head_tokens: int, version: tuple[int, int], *, is_hybrid: bool
) -> Advice:
    """Advise an engine whose head drafts `head_tokens` tokens, on this version of vLLM."""
    has_modules = head.num_modules > 1 and head_tokens > 1
    longest = max(head_tokens, PAST_HEAD_K)
    if is_hybrid or (has_modules and version < FIRST_TO_CONTINUE_MODULES):
        longest = head_tokens
    if has_modules or head.method == "dfly":
        adaptive_k = None
    elif head.method in ONE_PASS_METHODS:
        adaptive_k = head_tokens
    else:
        adaptive_k = longest
    return Advice(safe_schedule(head_tokens, longest), adaptive_k)


def adaptive_k_alone(k: int, *, is_hybrid: bool) -> int:
    """Return the k for adaptive verification in an engine with no head, given its fixed k."""
    return k if is_hybrid else max(k, ADAPTIVE_K)


def max_batch_size(k: int) -> int:
    """Return how many requests with drafts of k tokens fit in a step's CUDA graphs."""
    return GRAPH_TOKENS // (k + 1)


def within_graphs(k: int, head_tokens: int | None) -> dict[str, object]:
    """Return the config fields that give the usual k to a batch too large for graphs at this k."""
    usual = head_tokens or USUAL_K
    if k <= usual:
        return {}
    size = max_batch_size(k)
    return {"num_speculative_tokens_per_batch_size": [[1, size, k], [size + 1, size + 1, usual]]}


def safe_schedule(head_tokens: int, k: int) -> list[list[int]]:
    """Return a `num_speculative_tokens_per_batch_size` that adds few positions to any step.

    Each entry is [first batch size, last batch size, k], and vLLM applies the last entry's k to
    larger batches too. The requests of a batch share `SAFE_EXTRA_POSITIONS` equally. So with 3 head
    tokens and a k of 16, one request gets 11 tokens, two get 7, and nine or more get 3.
    """
    sizes = [1 << power for power in range(SAFE_EXTRA_POSITIONS.bit_length() + 1)]
    schedule = []
    first = 1
    for length, group in itertools.groupby(
        sizes, lambda size: min(head_tokens + SAFE_EXTRA_POSITIONS // size, k)
    ):
        last = max(group)
        schedule.append([first, last, length])
        first = last + 1
    return schedule


def costs_of(vllm_config: Any, head_tokens: int | None) -> Iterator[str]:
    """Yield a warning for each thing that this engine's draft length costs it.

    The costs are relative to a fixed k of `head_tokens`, or of `USUAL_K` if there is no head.
    """
    spec = vllm_config.speculative_config
    k = spec.num_speculative_tokens
    if head_tokens:
        usual = head_tokens
    elif spec.method in HEAD_METHODS:
        usual = k  # The head drafts all k tokens, as it would without us.
    else:
        usual = USUAL_K
    if spec.enable_adaptive_verification and spec.use_multi_module_mtp():
        yield (
            "An MTP head of several modules has full CUDA graphs only for steps that verify all "
            f"{k} tokens of every draft, so under adaptive verification nearly every step loses "
            f"them. {_HINT}"
        )
    if k <= usual:
        return
    yield from _graph_warnings(vllm_config, usual)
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
        yield from _state_warnings(vllm_config, usual)


def _graph_warnings(vllm_config: Any, usual: int) -> Iterator[str]:
    """Warn if some batch would fit in the CUDA graphs at the usual k, but not at this engine's."""
    spec = vllm_config.speculative_config
    k = spec.num_speculative_tokens
    num_seqs = vllm_config.scheduler_config.max_num_seqs
    graphs = vllm_config.compilation_config
    schedule = sorted(spec.num_speculative_tokens_per_batch_size or [(1, 1, k)])

    def length_at(size: int) -> int:
        """Return the draft length that the schedule gives a batch of this size."""
        lengths = [length for first, _, length in schedule if first <= size]
        return int(min(lengths[-1], k))

    # From vLLM 0.36 on, this maximum also covers the head's own small graphs, so it is too high for
    # the target. The target's graphs end at a number of requests, which gives the true limit.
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
    comparison = f"With k={usual}, they would fit about {usual_requests} requests. {_HINT}"
    if not spec.enable_adaptive_verification:
        yield (
            f"{limit} With k={length_at(size)}, a step of {size} requests is too large for them, "
            f"and far slower. {comparison}"
        )
    elif spec.method in ONE_PASS_METHODS:  # The target's own steps adapt to fit.
        yield f"{limit} With k={k}, this head runs eagerly above {size - 1} requests. {comparison}"


def _state_warnings(vllm_config: Any, usual: int) -> Iterator[str]:
    """Warn of what a long draft costs a target that has recurrent layers."""
    k = vllm_config.speculative_config.num_speculative_tokens
    is_gdn = hasattr(vllm_config.model_config.hf_text_config, "linear_conv_kernel_dim")
    if is_gdn and usual < MAX_FUSED_GDN_TOKENS <= k:
        yield (
            f"With k={k}, a request has {k + 1} tokens in a step, and vLLM's fused GDN kernel "
            f"takes {MAX_FUSED_GDN_TOKENS} at most. So every step runs slower kernels. {_HINT}"
        )
    if getattr(vllm_config.cache_config, "use_replayssm", False):  # It keeps only one state.
        return
    state_mb = _state_bytes(vllm_config, k) / 1e6
    usual_mb = _state_bytes(vllm_config, usual) / 1e6
    yield (
        f"This target keeps a recurrent state for each position of a draft. With k={k}, each "
        f"request holds {state_mb:,.0f} MB of them on a GPU, against {usual_mb:,.0f} MB with "
        f"k={usual}. Fewer requests will fit. {_HINT}"
    )


def _state_bytes(vllm_config: Any, k: int) -> int:
    """Return the bytes of recurrent state that one request holds on one GPU at this k."""
    from vllm.model_executor.models import ModelRegistry

    config = copy.copy(vllm_config)
    config.speculative_config = copy.copy(config.speculative_config)
    config.speculative_config.num_speculative_tokens = k
    model = config.model_config
    parallel = config.parallel_config
    cls, _ = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)
    shapes = cls.get_mamba_state_shape_from_config(config)
    dtypes = cls.get_mamba_state_dtype_from_config(config)
    layer_bytes = sum(
        math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)
    )
    kinds = ("linear_attention", "mamba", "conv")
    num_layers = max(model.get_num_layers_by_block_type(parallel, kind) for kind in kinds)
    return int((k + 1) * (num_layers or model.get_num_layers(parallel)) * layer_bytes)
