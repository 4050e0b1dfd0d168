"""Decides how an engine verifies drafts, and so whether those may use its sampler's noise.

vLLM's own verifier accepts a draft token by a ratio test, and draws the replacement for a rejected
token with the request's noise. The output has the target's distribution only if the draft did not
depend on that noise. Even then, the sample that a seed gives depends on the drafts.

Verification by equality samples every position as plain decoding would, and accepts a draft for as
long as it equals those samples. The output then depends only on the seed and the target, so drafts
may come from anywhere, and may use the noise.

The decision fails closed. An engine keeps vLLM's verifier, and shares no seed with the service,
until a check of its own sampler and verifier has passed on every rank.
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

# The seed of the request that the check samples for. Both of its 32-bit halves have bits set, since
# the noise's hash takes the halves one by one.
_CHECK_SEED = -0x123456789ABCDEF
# The position of that request's first input. It is low enough for any `max_model_len` in which a
# draft fits.
_FIRST_POSITION = 1


class Verifier(enum.Enum):
    """How an engine verifies drafts."""

    STOCK = enum.auto()  # With vLLM's own verifier.
    EQUALITY = enum.auto()  # By equality.
    SHARED_NOISE = enum.auto()  # By equality, and the service gets each request's seed.


class Verification:
    """Chooses the verifier, and assigns seeds. Every rank has one, and they all decide alike."""

    def __init__(
        self, vllm_config: Any, has_service: bool, gather: Callable[[Any], list[Any]]
    ) -> None:
        """`gather` takes this rank's value, and returns every rank's."""
        self.verifier = Verifier.STOCK
        self._config = vllm_config
        self._gather = gather
        # Shared noise needs all ranks to give a request the same seed. Under prefill context
        # parallelism, one rank may have fallen back to vLLM's own speculator, which gives none.
        uses_pcp = vllm_config.parallel_config.prefill_context_parallel_size > 1
        self._wants_noise = has_service and not uses_pcp

    def choose_verifier(self, runner: Any, logs: bool) -> None:
        """Install verification by equality, if it suits this engine and its check passes.

        Call this on every rank, once vLLM's model runner has built its sampler and its verifier.
        The rank for which `logs` is true reports the decision.
        """

        def log(level: int, message: str, *args: object) -> None:
            if logs:
                logger.log(level, message, *args)

        self.verifier = Verifier.STOCK
        reason = _why_stock(self._config)
        if reason:
            log(logging.INFO, "Using vLLM's own verifier, since %s.", reason)
            return
        own_problem, knows_noise = _install(runner, self._config)
        by_rank = self._gather((own_problem, knows_noise, self._wants_noise))
        problems, know_noise, want_noise = zip(*by_rank, strict=True)
        problem = next(filter(None, problems), "")
        if problem:
            wrappers.restore_rejection_sample(runner.rejection_sampler)
            log(logging.WARNING, "Using vLLM's own verifier, since our check failed: %s.", problem)
            return

        self.verifier = Verifier.EQUALITY
        log(logging.INFO, "Verifying by equality, so a seed gives plain decoding's output.")
        if not all(know_noise):
            log(logging.INFO, "Drafts are greedy, since this sampler's noise is not one we know.")
        elif any(want_noise):
            # Another node's environment may lack the endpoint, but its ranks must give seeds too.
            self.verifier = Verifier.SHARED_NOISE
        if _asks_for_ratio_test(self._config.speculative_config):
            has_noise = self.verifier is Verifier.SHARED_NOISE
            log(
                logging.WARNING,
                "draft_sample_method and rejection_sample_method have no effect without a head. "
                "In their place, drafts %s and are verified by equality.",
                "use the target's own noise" if has_noise else "are greedy",
            )

    def assign_seed(self, request: Request, data: Any) -> None:
        """With shared noise, draw a seed for a sampled request that has none, as vLLM would.

        That way we know the seed, and the request stays on one stream of noise. Otherwise vLLM
        would draw a new seed after a preemption, and in a step with no drafts it might use
        FlashInfer's sampler, which has other noise. The drafts influence when either happens, so
        such a change of noise could bias the output.
        """
        params = data and data.sampling_params
        if self.verifier is not Verifier.SHARED_NOISE or not params:
            return
        if params.seed is None and params.temperature > 0:
            # vLLM draws its own seeds from this generator too, so it has one state on all ranks.
            drawn = int(np.random.randint(MIN_SEED, MAX_SEED))
            if request.drawn_seed is None:
                request.drawn_seed = drawn
            # The samples of one request may share their parameters, so change a copy.
            data.sampling_params = copy.copy(params)
            data.sampling_params.seed = request.drawn_seed


def _why_stock(vllm_config: Any) -> str:
    """Return why this engine must keep vLLM's verifier, or "" if it need not."""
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
    """Whether the config has a setting that only vLLM's own verifier can honour."""
    samples_drafts: bool = spec.draft_sample_method == "probabilistic"
    return samples_drafts or spec.rejection_sample_method == "block"


def _install(runner: Any, vllm_config: Any) -> tuple[str, bool]:
    """Put our verification into this rank's verifier, and check it.

    Return what is wrong, or "" if nothing is, and whether we can compute the sampler's noise.
    """
    try:
        from starsd_vllm.engine.verification_kernels import verify_by_equality

        wrappers.replace_rejection_sample(runner.rejection_sampler, verify_by_equality)
        try:
            return "", _check(runner, vllm_config)
        finally:
            # The check has used slot 0, which vLLM's dummy runs expect to be greedy.
            _set_sampling(runner.sampler, temperature=0)
    except Exception as error:  # A driver, a compiler or another vLLM may raise anything.
        return first_line(error), False


def _check(runner: Any, vllm_config: Any) -> bool:
    """Raise unless the verifier commits the tokens that vLLM's plain sampler draws.

    Return whether our own computation of the noise gives those tokens too.

    The logits are nearly flat, so a ratio test would accept almost no draft. The check runs at two
    temperatures, because vLLM passes the logits on in the model's dtype at temperature 1, and as a
    float32 copy at any other. The first draft is all correct, and the second ends in a wrong token.
    """
    k = vllm_config.speculative_config.num_speculative_tokens
    model = vllm_config.model_config
    vocab_size = model.get_vocab_size()
    generator = torch.Generator().manual_seed(0)
    logits = torch.rand((k + 1, vocab_size), generator=generator, device="cpu")
    logits = logits.to(runner.device, model.dtype)
    knows_noise = True
    for temperature, num_correct in ((1.0, k), (0.7, k - 1)):
        _set_sampling(runner.sampler, temperature)
        plain = runner.sampler(logits.clone(), _batch([0] * k, runner.device))
        tokens = plain.sampled_token_ids[:, 0].tolist()

        wrong_tokens = [(token + 1) % vocab_size for token in tokens[num_correct:k]]
        draft = tokens[:num_correct] + wrong_tokens
        verified = runner.rejection_sampler(logits.clone(), _batch(draft, runner.device), None)
        committed = verified.sampled_token_ids[0, : verified.num_sampled.item()].tolist()
        if committed != tokens[: num_correct + 1]:
            raise RuntimeError("this engine's verifier does not commit its sampler's tokens")
        knows_noise &= tokens == _sample_on_host(logits.float().cpu() / temperature)
    return knows_noise


def _set_sampling(sampler: Any, temperature: float) -> None:
    """Give slot 0 of vLLM's sampler this temperature and the check's seed."""
    from vllm import SamplingParams

    sampler.add_request(0, SamplingParams(temperature=temperature, seed=_CHECK_SEED))
    sampler.apply_staged_writes()


def _sample_on_host(logits: Tensor) -> list[int]:
    """Sample each row with our noise. A row gives the token after its input's position."""
    rows = enumerate(logits.numpy(), _FIRST_POSITION + 1)
    return [noise.sample(row, _CHECK_SEED, index) for index, row in rows]


def _batch(draft: list[int], device: torch.device) -> SimpleNamespace:
    """Return the fields of vLLM's InputBatch that the samplers read, for one request in slot 0."""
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
