"""What a large k costs an engine that verifies all k places, and how to keep that small."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from starsd_vllm.engine.versions import HEAD_METHODS

# The places past the head's that one step verifies, in all. docs/performance.md has their cost.
SAFE_EXTRA_PLACES = 8
# With no head, a k up to this is what any speculation would have.
USUAL_K = 4
MIN_NOTABLE_BYTES = 1 << 30
_HINT = "`starsd check` prints a num_speculative_tokens_per_batch_size that avoids this."


def safe_schedule(head_tokens: int, k: int) -> list[list[int]]:
    """A `num_speculative_tokens_per_batch_size`. vLLM carries its last k on to larger batches."""
    sizes = [1 << power for power in range(SAFE_EXTRA_PLACES.bit_length() + 1)]
    schedule, first = [], 1
    for length, group in itertools.groupby(
        sizes, lambda size: min(head_tokens + SAFE_EXTRA_PLACES // size, k)
    ):
        schedule.append([first, last := max(group), length])
        first = last + 1
    return schedule


def costs_of(vllm_config: Any, head_tokens: int | None) -> Iterator[str]:
    """Warnings, each of what k costs beyond `head_tokens`."""
    spec, num_seqs = vllm_config.speculative_config, vllm_config.scheduler_config.max_num_seqs
    k, model = spec.num_speculative_tokens, vllm_config.model_config
    usual = head_tokens or (k if spec.method in HEAD_METHODS else USUAL_K)
    if k <= usual:
        return
    most = vllm_config.compilation_config.max_cudagraph_capture_size or 0
    schedule = sorted(spec.num_speculative_tokens_per_batch_size or [(1, 1, k)])
    for size in range(1, min(num_seqs, most // (usual + 1)) + 1):
        length = min([each for first, _, each in schedule if first <= size][-1], k)
        # Adaptive verification knows what a step past the graphs costs.
        if size * (length + 1) > most and not spec.enable_adaptive_verification:
            yield (
                f"With k={length}, a step of {size} requests is too large for the CUDA graphs, "
                f"which k={usual} would fit up to {most // (usual + 1)}. Such steps are far "
                f"slower. {_HINT}"
            )
            break
    if spec.draft_sample_method == "probabilistic" and head_tokens:
        num_bytes = num_seqs * (k - usual) * model.get_vocab_size() * model.head_dtype.itemsize
        if num_bytes >= MIN_NOTABLE_BYTES:
            yield (
                f"With k={k}, the logits of sampled drafts take {num_bytes / 2**30:.1f} GiB more "
                f"from the KV cache than with k={usual}. Lower k or --max-num-seqs."
            )
    if model.is_hybrid:
        yield (
            f"This target keeps a state for each place of a draft, so with k={k} each request "
            f"holds {k + 1} of them, where k={usual} takes {usual + 1}. Fewer requests will fit."
        )
