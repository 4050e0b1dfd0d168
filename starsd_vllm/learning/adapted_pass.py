"""Applies each row's adapter to a pass, and keeps what training needs of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from starsd_vllm.learning.adapter import PlainRows
from starsd_vllm.learning.bank import PLAIN, Bank, Places
from starsd_vllm.learning.samples import Unconfirmed
from starsd_vllm.models.interface import NUM_CANDIDATES, Candidates, Pass
from starsd_vllm.models.runner import DeviceCandidates
from starsd_vllm.models.transfer import Download, upload

# The most that one pass gives. A GPU makes far more than can be used, and each must be copied.
MAX_SAMPLES = 64


def adapt(
    found: DeviceCandidates,
    logit_scales: NDArray[np.float32],
    bank: Bank,
    places: Places,
    unconfirmed: Unconfirmed,
    keys: NDArray[np.int64],  # 0 for a row that must not become a sample
) -> Pass:
    # An adapter ranks only these, so an adapted pass offers a sampler's noise no others.
    found = found._replace(
        ids=found.ids[:, :NUM_CANDIDATES].contiguous(),
        probs=found.probs[:, :NUM_CANDIDATES].contiguous(),
    )
    sampled = keys.nonzero()[0][:MAX_SAMPLES]

    def finish(hidden: NDArray[Any], plain: Candidates, served: Candidates) -> Candidates:
        kept = Candidates(plain.ids[sampled], plain.probs[sampled])
        unconfirmed.add(keys[sampled], hidden, kept, served.ids[sampled, 0])
        return served

    if bank.in_torch:
        return _DevicePass(found, logit_scales, bank, places, sampled, finish)
    hidden, ids, probs = (each.numpy() for each in (found.hidden.float(), *found[1:]))
    hidden = hidden * logit_scales[:, None]
    plain = Candidates(ids, probs)
    return finish(hidden[sampled], plain, bank.rerank_on_cpu(hidden, plain, places))


class _DevicePass(Download):
    """Its work follows the model's in the device's stream. A CUDA graph knows nothing of it."""

    def __init__(
        self,
        plain: DeviceCandidates,
        logit_scales: NDArray[np.float32],
        bank: Bank,
        places: Places,
        sampled: NDArray[np.intp],
        finish: Callable[[NDArray[Any], Candidates, Candidates], Candidates],
    ) -> None:
        device = plain.hidden.device
        hidden = plain.hidden * upload(logit_scales[:, None], device)
        kept = hidden.index_select(0, upload(sampled, device)).to(torch.float16)
        self._is_adapted = places != PLAIN
        self._finish = finish
        rows = PlainRows(hidden, plain.ids, plain.probs)
        adapted = bank.rerank(rows, places) if self._is_adapted.any() else ()
        super().__init__(kept, plain.ids, plain.probs, *adapted)

    def result(self) -> Candidates:
        hidden, ids, probs, *adapted = self.arrays()
        served = Candidates(ids.copy(), probs.copy())
        for old, new in zip(served, adapted, strict=False):
            old[self._is_adapted] = new[self._is_adapted]
        return self._finish(hidden, Candidates(ids, probs), served)
