"""Decides how an engine verifies drafts, and so whether those may use its sampler's noise.

vLLM's own verifier accepts a draft token by a ratio test, and draws its replacement with the
request's noise. That has the target's distribution only if the draft did not depend on that noise,
and which sample a seed gives then depends on the drafts.

Verification by equality samples every position as plain decoding would. The output then depends
only on the seed and the target, so drafts may come from anywhere, and may use the noise.

This fails closed. An engine keeps vLLM's verifier, and tells nobody of a seed, until a check on its
own sampler and verifier has passed on every rank.
"""

from __future__ import annotations

import copy
import enum
import logging
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from starsd_vllm.drafting import noise
from starsd_vllm.engine import wrappers
from starsd_vllm.engine.request_table import Request
from starsd_vllm.engine.settings import verifies_drafts
from starsd_vllm.engine.versions import FIRST_WITH_REQUEST_FIELDS, HEAD_METHODS, vllm_version
from starsd_vllm.errors import first_line
from starsd_vllm.protocol.messages import MAX_SEED, MIN_SEED

logger = logging.getLogger(__name__)

# The check's request. Both halves of its seed have bits set, since the hash takes them one by one.
_SEED = -0x123456789ABCDEF
_FIRST_POSITION = 1  # Any `max_model_len` that leaves room for a draft has the positions from here.


class Verifier(enum.Enum):
    """How an engine verifies drafts."""

    STOCK = enum.auto()
    EQUALITY = enum.auto()
    SHARED_NOISE = enum.auto()  # by equality too, and the service is told each request's seed


class Verification:
    """Every rank has one, and they all come to the same decision."""

    def __init__(
        self, vllm_config: Any, has_service: bool, gather: Callable[[Any], list[Any]]
    ) -> None:
        """`gather` takes this rank's value, and returns every rank's."""
        self.verifier = Verifier.STOCK
        self._config = vllm_config
        self._gather = gather
        # All ranks must give a request the same seed. Under prefill context parallelism, one rank
        # may have fallen back to vLLM's own speculator, which gives none.
        is_split = vllm_config.parallel_config.prefill_context_parallel_size > 1
        self._wants_noise = has_service and not is_split

    def take_over(self, runner: Any, logs: bool) -> None:
        """Call this once vLLM's model runner has built its sampler and its verifier."""
        self.verifier = Verifier.STOCK
        note: Callable[..., None] = logger.log if logs else lambda *args: None
        if reason := _why_stock(self._config):
            note(logging.INFO, "Using vLLM's own verifier, since %s.", reason)
            return
        problem, knows_noise = _install(runner, self._config)
        by_rank = self._gather((problem, knows_noise, self._wants_noise))
        problems, know_noise, want_noise = zip(*by_rank, strict=True)
        if problem := next(filter(None, problems), ""):
            wrappers.restore_rejection_sample(runner.rejection_sampler)
            note(logging.WARNING, "Using vLLM's own verifier, since our check failed: %s.", problem)
            return

        self.verifier = Verifier.EQUALITY
        note(logging.INFO, "Verifying by equality, so a seed gives plain decoding's output.")
        if not all(know_noise):
            note(logging.INFO, "Drafts are greedy, since this sampler's noise is not one we know.")
        elif any(want_noise):
            # Another node's environment may lack the endpoint, but its ranks must give seeds too.
            self.verifier = Verifier.SHARED_NOISE
        spec = self._config.speculative_config
        if _asks_for_ratio_test(spec):
            has_noise = self.verifier is Verifier.SHARED_NOISE
            note(
                logging.WARNING,
                "draft_sample_method and rejection_sample_method have no effect without a head. "
                "In their place, drafts %s and are verified by equality.",
                "use the target's own noise" if has_noise else "are greedy",
            )

    def give_seed(self, request: Request, data: Any) -> None:
        """Draw a seed for a request that samples without one, just before vLLM's sampler would.

        That tells us the seed, and keeps the request on that one stream of noise. Otherwise vLLM
        would draw a new seed after a preemption, and in a step with no drafts it might use
        FlashInfer's sampler, which has other noise. Drafts have a say in when those happen, so such
        a change could bias the output.
        """
        params = data and data.sampling_params
        if self.verifier is not Verifier.SHARED_NOISE or not params:
            return
        if params.seed is None and params.temperature > 0:
            # vLLM's own draw comes from this generator too, which is in one state on all ranks.
            drawn = int(np.random.randint(MIN_SEED, MAX_SEED))
            if request.drawn_seed is None:
                request.drawn_seed = drawn
            data.sampling_params = copy.copy(params)
            data.sampling_params.seed = request.drawn_seed


def _why_stock(vllm_config: Any) -> str:
    spec = vllm_config.speculative_config
    if vllm_version() < FIRST_WITH_REQUEST_FIELDS:
        return "verification by equality needs vLLM 0.35 or later"
    if not verifies_drafts(spec):
        return "this engine verifies no drafts"
    if vllm_config.watermark_config is not None:
        return "this engine adds watermarks"
    if spec.method in HEAD_METHODS and _asks_for_ratio_test(spec):
        return 'the head is set to "probabilistic" or "block"'
    return ""


def _asks_for_ratio_test(spec: Any) -> bool:
    samples: bool = spec.draft_sample_method == "probabilistic"
    return samples or spec.rejection_sample_method == "block"


def _install(runner: Any, vllm_config: Any) -> tuple[str, bool]:
    """Return what is wrong with our verification on this rank, and whether we know its noise."""
    try:
        from starsd_vllm.engine.verification_kernels import verify_by_equality

        wrappers.replace_rejection_sample(runner.rejection_sampler, verify_by_equality)
        try:
            return "", _check(runner, vllm_config)
        finally:
            _set_sampling(runner.sampler, temperature=0)  # as vLLM's dummy runs expect of the slot
    except Exception as error:  # A driver, a compiler or another vLLM may raise anything.
        return first_line(error), False


def _check(runner: Any, vllm_config: Any) -> bool:
    """Raise unless the verifier commits the sampler's tokens. Return whether our noise gives those.

    The logits are nearly flat, so a ratio test would accept almost no draft. vLLM passes the logits
    on in the model's dtype at temperature 1, and as a float32 copy at any other.
    """
    k = vllm_config.speculative_config.num_speculative_tokens
    model = vllm_config.model_config
    shape = k + 1, model.get_vocab_size()
    logits = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    logits = logits.to(runner.device, model.dtype)
    knows_noise = True
    for temperature, num_right in ((1.0, k), (0.7, k - 1)):
        _set_sampling(runner.sampler, temperature)
        plain = runner.sampler(logits.clone(), _batch([0] * k, runner.device))
        tokens = plain.sampled_token_ids[:, 0].tolist()

        draft = tokens[:num_right] + [(token + 1) % shape[1] for token in tokens[num_right:k]]
        found = runner.rejection_sampler(logits.clone(), _batch(draft, runner.device), None)
        committed = found.sampled_token_ids[0, : found.num_sampled.item()].tolist()
        if committed != tokens[: num_right + 1]:
            raise RuntimeError("this engine's verifier does not commit its sampler's tokens")
        knows_noise &= tokens == _foreseen(logits.float().cpu() / temperature)
    return knows_noise


def _set_sampling(sampler: Any, temperature: float) -> None:
    from vllm import SamplingParams

    sampler.add_request(0, SamplingParams(temperature=temperature, seed=_SEED))
    sampler.apply_staged_writes()


def _foreseen(logits: Tensor) -> list[int]:
    rows = enumerate(logits.numpy(), _FIRST_POSITION + 1)
    return [noise.sample(row, _SEED, index) for index, row in rows]


def _batch(draft: list[int], device: torch.device) -> SimpleNamespace:
    """What the samplers read of vLLM's InputBatch, for one request in slot 0."""
    num_rows = len(draft) + 1
    length = _FIRST_POSITION + num_rows

    def on_device(values: Iterable[int], dtype: torch.dtype) -> Tensor:
        return torch.tensor(list(values), dtype=dtype, device=device)

    return SimpleNamespace(
        num_reqs=1,
        input_ids=on_device([0, *draft], torch.int32),
        positions=on_device(range(_FIRST_POSITION, length), torch.int64),
        logits_indices=on_device(range(num_rows), torch.int64),
        idx_mapping=on_device([0], torch.int64),
        idx_mapping_np=np.zeros(1, np.intp),
        expanded_idx_mapping=on_device([0] * num_rows, torch.int64),
        expanded_local_pos=on_device(range(num_rows), torch.int32),
        cu_num_logits=on_device([0, num_rows], torch.int32),
        cu_num_logits_np=np.array([0, num_rows], np.int32),
        seq_lens=on_device([length], torch.int32),
        seq_lens_cpu_upper_bound=torch.tensor([length], dtype=torch.int32, device="cpu"),
    )
