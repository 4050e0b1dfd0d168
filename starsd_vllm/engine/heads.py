"""All that we rely on inside vLLM's heads. `contract.head_changes` checks it at start-up.

A head either *steps*, with a pass for each token, or drafts all of its places in one pass.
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
from starsd_vllm.engine.speculator_config import own_config
from starsd_vllm.engine.versions import FIRST_WITH_REQUEST_FIELDS, TEMPERATURE, vllm_version

if TYPE_CHECKING:
    from starsd_vllm.mailbox.beside_head import HeadTraits
    from starsd_vllm.mailbox.edits import Sampled


class Proposal(NamedTuple):
    """What a head's `propose` has left."""

    drafts: Drafts
    temperatures: Tensor  # [slots]
    predictions: Tensor | None  # [slots, places], of vLLM's estimator of acceptance
    sampled: Sampled | None


class HeadSpec:
    """What is known of the engine's head before it is built."""

    def __init__(self, vllm_config: Any, num_tokens: int) -> None:
        self._config = vllm_config
        self.num_tokens = num_tokens
        spec = self._spec = vllm_config.speculative_config
        config = own_config(spec)
        self.cls = resolve_obj_by_qualname(config.speculator_class)
        self._steps: bool = not config.parallel_drafting
        self._samples: bool = spec.draft_sample_method == "probabilistic"
        self.mixes = self._steps and not spec.use_local_argmax_reduction
        models = vllm_config.model_config, spec.draft_model_config
        self._vocab_size: int = min(model.get_vocab_size() for model in models)

    @property
    def problem(self) -> str:
        if not verifies_drafts(self._spec):
            return "this engine verifies no drafts"
        # It never writes the logits that the sampler reads, so ours would stay for its own drafts.
        if self._samples and getattr(self.cls, "_speculator_name", "") == "XPress":
            return 'XPress cannot take our drafts with "probabilistic" drafting'
        return ""

    def described(self) -> HeadTraits:
        from starsd_vllm.mailbox.beside_head import HeadTraits

        return HeadTraits(
            num_tokens=self.num_tokens,
            vocab_size=self._vocab_size,
            mixes=self.mixes,
            # Each module caches what it made of the earlier ones' tokens, if those are accepted.
            may_swap=not self._spec.use_multi_module_mtp(),
            samples=self._samples,
            shows_seeds=vllm_version() >= FIRST_WITH_REQUEST_FIELDS,
            watermarks=self._config.watermark_config is not None,
        )

    def can_mix(self, logits: Tensor) -> bool:
        return logits.shape[1] >= self._vocab_size and logits.stride(1) == 1

    def build(self, config: Any, device: torch.device, states: Any, overrides: Any = None) -> Any:
        """With no `overrides`, it is vLLM's own, and drafts all k tokens."""
        more = [states] * ("req_states" in inspect.signature(self.cls).parameters)
        if overrides is None:
            return self.cls(config, device, *more)
        own = _Own(self.num_tokens, self._spec.num_speculative_tokens)
        if not self._steps and own.num_tokens < own.k:
            # Its pass has as many queries as its configuration has places.
            config = copy.copy(config)
            spec = copy.copy(self._spec)
            config.__class__ = _ShortConfig
            config.speculative_config = spec
            spec.num_speculative_tokens = self.num_tokens
        mixed = type(
            f"StarSD{self.cls.__name__}", (overrides, _Shortened, self.cls), {"starsd_own": own}
        )
        head = mixed(config, device, *more)
        own.confidences = head.draft_token_confidence_probs.zero_()
        return head


def mix_inputs(head: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments of `BesideHead.mix`, which a stepping head keeps at fixed addresses."""
    return head.idx_mapping, head.draft_tokens, head.temperature, head.current_draft_step


class _ShortConfig(VllmConfig):
    """A head's loader makes copies of its configuration, and each resolves its fields again."""

    def _set_cudagraph_sizes(self) -> None:
        """They are shared with the target, and must stay those for the whole k."""


class _Own:
    """The runner reads k places of a head's confidences and logits. These are the head's own."""

    confidences: Tensor

    def __init__(self, num_tokens: int, k: int) -> None:
        self.num_tokens = num_tokens
        self.k = k
        self.logits: Any = None

    @contextlib.contextmanager
    def lent_to(self, head: Any) -> Iterator[None]:
        runners = head.draft_token_confidence_probs, head.draft_logits
        head.draft_token_confidence_probs = self.confidences
        head.draft_logits = self.logits
        try:
            yield
        finally:
            head.draft_token_confidence_probs, head.draft_logits = runners


class _Shortened(BaseSpeculator):
    """Has a head draft only `head_tokens` of the k places."""

    starsd_own: _Own

    def load_model(self, target_model: Any) -> None:
        super().load_model(target_model)
        own = self.starsd_own
        self.num_speculative_steps = own.num_tokens
        own.logits = self.draft_logits
        if own.logits and (narrow := own.logits.values).shape[1] < own.k:
            # The copy shares the tensors that say which rank has which row.
            self.draft_logits: Any = copy.copy(own.logits)
            self.draft_logits.values = narrow.new_zeros((len(narrow), own.k, narrow.shape[2]))

    def capture(self) -> None:
        with self.starsd_own.lent_to(self):
            super().capture()

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> Proposal | None:
        from starsd_vllm.mailbox.edits import Sampled

        own = self.starsd_own
        with own.lent_to(self):
            super().propose(input_batch, *args, **kwargs)
        if kwargs.get("dummy_run"):
            return None
        estimator = self.acceptance_estimator
        sampled = None
        if cache := self.draft_logits:
            sampler = getattr(self, "candidate_sampler", None)  # DFlash2's
            clears = sampler.cached_candidate_ids if sampler and cache is own.logits else None
            sampled = Sampled(cache.values, own.logits.values, cache.row_mapping, clears)
        drafts = Drafts(self.draft_tokens, own.confidences)
        return Proposal(drafts, args[TEMPERATURE], estimator and estimator.predictions, sampled)

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        """DFlash's graphs take in the tokens that the target has verified."""
        return int(min(num_reqs * (self.starsd_own.k + 1), self.max_num_tokens))

    # These two are cut short, and not `propose`, since a captured graph is found by the step's k.

    def _multi_step_decode(self, *args: Any, **kwargs: Any) -> None:
        self._shortened(super()._multi_step_decode, *args, **kwargs)

    def _fused_multi_step_decode(self, *args: Any, **kwargs: Any) -> None:
        self._shortened(super()._fused_multi_step_decode, *args, **kwargs)

    def _shortened(self, loop: Any, *args: Any, num_speculative_steps: int | None = None) -> None:
        *others, count = args if num_speculative_steps is None else (*args, num_speculative_steps)
        loop(*others, min(count, self.starsd_own.num_tokens))
