"""Prints how many steps of vLLM's own adaptive verification were compared with our model of it."""

from types import SimpleNamespace

import numpy as np
import torch
from vllm.v1.worker.gpu.spec_decode import adaptive_verification as real

from starsd_vllm.cost import Cost
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.speed import adaptive_lengths

K = 4
rng = np.random.default_rng(0)
budgets = set()
real.get_tp_group = lambda: SimpleNamespace(broadcast_object=lambda value, src: value)
for step in range(30):
    size = int(rng.integers(1, 9))
    token_ms = float(rng.choice([0.01, 0.3, 3, 30]))
    load = EngineModel(Cost(0.010, token_ms / 1000), size)
    # Few values, so that there are ties.
    stale, fresh = rng.choice(np.float32([0, 0.25, 0.5, 0.875, 1]), (2, size, K))
    manager = object.__new__(real.AdaptiveVerificationManager)
    manager.num_speculative_steps = K
    manager.num_bonus_tokens = 1
    manager._max_total_logits = 999
    manager._stale_confidences = [SimpleNamespace(np=stale)]
    manager._stale_idx = 0
    manager.cost_tables = np.zeros(99), 10 + token_ms * np.arange(99)
    lens = SimpleNamespace(np=np.ones(size))
    manager.req_states = SimpleNamespace(num_computed_tokens_np=np.full(size, 9), prefill_len=lens)
    budget = manager.get_num_tokens(np.full(size, K + 1), np.full(size, K), np.arange(size)) - size
    theirs = torch.full((size,), K * bool(budget), dtype=torch.int32)
    if 0 < budget < size * K:
        scratch = torch.empty(size * K, dtype=torch.int32)
        real.assign_draft_token_budget(
            torch.tensor(fresh), torch.arange(size), theirs, budget, scratch
        )
    assert adaptive_lengths(stale[None], fresh[None], load)[0].tolist() == theirs.tolist(), step
    budgets.add(budget)
assert len(budgets) > 8
print(step + 1)
