"""Builds the engine's own head, and holds all that we rely on inside vLLM's heads.

`versions.head_changes` checks those internals at start-up.

An *autoregressive* head, such as EAGLE or MTP, runs one pass for each token, so we can edit its
logits at each position. A *parallel* head, such as DFlash, drafts all of its positions in one pass.

With the option `head_tokens`, the head drafts only the first few of the k positions, and our
drafter continues from there. The model runner still expects k positions of everything. The classes
at the end of this module shorten the head's work without the runner noticing.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.engine.settings import verifies_drafts
from starsd_vllm.engine.speculator_config import stock_head_config
from starsd_vllm.engine.versions import FIRST_WITH_REQUEST_FIELDS, TEMPERATURE_INDEX, vllm_version

if TYPE_CHECKING:
    from starsd_vllm.mailbox.beside_head import HeadTraits
    from starsd_vllm.mailbox.edits import Sampled


class Proposal(NamedTuple):
    """The result of a head's `propose`, before we have edited it."""

    drafts: Drafts
    temperatures: Tensor  # [slots]
    predictions: Tensor | None  # [slots, positions], from vLLM's estimator of acceptance rates.
    sampled: Sampled | None  # The distributions of the drafts, if the head samples them.


class HeadSpec:
    """What is known of the engine's head before it is built."""

    def __init__(self, vllm_config: Any, num_tokens: int) -> None:
        """`num_tokens` is how many tokens of each draft the head makes."""
        spec = vllm_config.speculative_config
        self._config = vllm_config
        self._spec = spec
        self.num_tokens = num_tokens
        head_config = stock_head_config(spec)
        self.cls = resolve_obj_by_qualname(head_config.speculator_class)
        self._is_autoregressive: bool = not head_config.parallel_drafting
        self._samples: bool = spec.draft_sample_method == "probabilistic"
        # Whether the head draws each token from `compute_draft_logits`, where we can mix in ours.
        self.mixes = self._is_autoregressive and not spec.use_local_argmax_reduction
        models = vllm_config.model_config, spec.draft_model_config
        self._vocab_size: int = min(model.get_vocab_size() for model in models)

    @property
    def problem(self) -> str:
        """Why this head must run without our drafts, or "" if it need not."""
        if not verifies_drafts(self._spec):
            return "this engine verifies no drafts"
        # XPress never writes the draft logits that the verifier reads. Those that we wrote for our
        # tokens would stay there, and be applied to its own later drafts.
        if self._samples and getattr(self.cls, "_speculator_name", "") == "XPress":
            return 'XPress cannot take our drafts with "probabilistic" drafting'
        return ""

    def traits(self) -> HeadTraits:
        """Return what the mailbox's kernels need to know of this head."""
        from starsd_vllm.mailbox.beside_head import HeadTraits

        return HeadTraits(
            num_tokens=self.num_tokens,
            vocab_size=self._vocab_size,
            mixes=self.mixes,
            # Each MTP module caches what it computed from the earlier modules' tokens, and uses
            # that if they are accepted. So we must not swap those tokens for ours.
            may_swap=not self._spec.use_multi_module_mtp(),
            samples=self._samples,
            shows_seeds=vllm_version() >= FIRST_WITH_REQUEST_FIELDS,
            watermarks=self._config.watermark_config is not None,
        )

    def can_mix(self, logits: Tensor) -> bool:
        """Whether each row of these logits is contiguous, and covers the shared vocabulary."""
        return logits.shape[1] >= self._vocab_size and logits.stride(1) == 1

    def build(
        self, config: Any, device: torch.device, req_states: Any, overrides: Any = None
    ) -> Any:
        """Build the head, with the class `overrides` in front of its own.

        With no `overrides`, the result is vLLM's own head, which drafts all k tokens.
        """
        takes_states = "req_states" in inspect.signature(self.cls).parameters
        extra_args = [req_states] if takes_states else []
        if overrides is None:
            return self.cls(config, device, *extra_args)
        k = self._spec.num_speculative_tokens
        if not self._is_autoregressive and self.num_tokens < k:
            config = self._shortened_config(config)
        buffers = _HeadBuffers(self.num_tokens, k)
        bases = (overrides, _Shortened, self.cls)
        cls = type(f"StarSD{self.cls.__name__}", bases, {"starsd_buffers": buffers})
        head = cls(config, device, *extra_args)
        buffers.confidences = head.draft_token_confidence_probs.zero_()
        return head

    def _shortened_config(self, config: Any) -> Any:
        """Copy the config with a k of `num_tokens`, since a parallel head sizes its pass by k."""
        spec = copy.copy(self._spec)
        spec.num_speculative_tokens = self.num_tokens
        config = copy.copy(config)
        config.__class__ = _ShortConfig
        config.speculative_config = spec
        return config


def mix_inputs(head: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the arguments that `BesideHead.mix` takes after the logits.

    An autoregressive head keeps these tensors at fixed addresses, so a CUDA graph can read them.
    """
    return head.idx_mapping, head.draft_tokens, head.temperature, head.current_draft_step


class _ShortConfig(VllmConfig):
    """The config of a parallel head that drafts fewer than k tokens.

    A head's loader makes copies of its config, and each copy resolves its derived fields again.
    """

    def _set_cudagraph_sizes(self) -> None:
        """Leave the graphs' sizes alone. The target shares them, and needs those for all of k."""


class _HeadBuffers:
    """The tensors in which the head writes its own confidences and draft logits.

    The model runner reads both from the speculator's attributes, and expects the values for the
    final drafts of k positions. So the head's own tensors are swapped in only while the head runs.
    """

    confidences: Tensor

    def __init__(self, num_tokens: int, k: int) -> None:
        self.num_tokens = num_tokens
        self.k = k
        self.logits: Any = None

    @contextlib.contextmanager
    def swapped_into(self, head: Any) -> Iterator[None]:
        runner_confidences = head.draft_token_confidence_probs
        runner_logits = head.draft_logits
        head.draft_token_confidence_probs = self.confidences
        head.draft_logits = self.logits
        try:
            yield
        finally:
            head.draft_token_confidence_probs = runner_confidences
            head.draft_logits = runner_logits


class _Shortened(BaseSpeculator):
    """A mixin that makes a head draft only the first `head_tokens` of the k positions."""

    starsd_buffers: _HeadBuffers

    def load_model(self, target_model: Any) -> None:
        """Load the head. If its cache of draft logits is narrow, give the runner one of width k."""
        super().load_model(target_model)
        buffers = self.starsd_buffers
        self.num_speculative_steps = buffers.num_tokens
        buffers.logits = self.draft_logits
        if buffers.logits and buffers.logits.values.shape[1] < buffers.k:
            narrow = buffers.logits.values  # [rows, head_tokens, vocabulary]
            # The copy shares the tensors that say which rank has which row.
            self.draft_logits: Any = copy.copy(buffers.logits)
            self.draft_logits.values = narrow.new_zeros((len(narrow), buffers.k, narrow.shape[2]))

    def capture(self) -> None:
        with self.starsd_buffers.swapped_into(self):
            super().capture()

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> Proposal | None:
        """Run the head, and return what it has drafted. A dummy run returns None."""
        from starsd_vllm.mailbox.edits import Sampled

        buffers = self.starsd_buffers
        with buffers.swapped_into(self):
            super().propose(input_batch, *args, **kwargs)
        if kwargs.get("dummy_run"):
            return None
        sampled = None
        cache = self.draft_logits
        if cache:
            # DFlash2 clears only the logits of its last candidates. So where we write into its own
            # cache, our tokens must be recorded among those candidates.
            sampler = getattr(self, "candidate_sampler", None)
            is_shared = cache is buffers.logits
            candidates = sampler.cached_candidate_ids if sampler and is_shared else None
            sampled = Sampled(cache.values, buffers.logits.values, cache.row_mapping, candidates)
        estimator = self.acceptance_estimator
        return Proposal(
            drafts=Drafts(self.draft_tokens, buffers.confidences),
            temperatures=args[TEMPERATURE_INDEX],
            predictions=estimator.predictions if estimator else None,
            sampled=sampled,
        )

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        """DFlash's graphs take in all that the target has verified: k + 1 tokens a request."""
        return int(min(num_reqs * (self.starsd_buffers.k + 1), self.max_num_tokens))

    # We shorten these two loops, and do not pass a smaller k to `propose`, since vLLM looks up a
    # captured graph by the step's k.

    def _multi_step_decode(self, *args: Any, **kwargs: Any) -> None:
        self._run_shortened(super()._multi_step_decode, *args, **kwargs)

    def _fused_multi_step_decode(self, *args: Any, **kwargs: Any) -> None:
        self._run_shortened(super()._fused_multi_step_decode, *args, **kwargs)

    def _run_shortened(
        self, loop: Any, *args: Any, num_speculative_steps: int | None = None
    ) -> None:
        """Call a loop for at most the head's own tokens. The count is the loop's last argument."""
        others = list(args)
        count = others.pop() if num_speculative_steps is None else num_speculative_steps
        loop(*others, min(count, self.starsd_buffers.num_tokens))
