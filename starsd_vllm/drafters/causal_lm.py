"""The drafter for causal language models."""

from __future__ import annotations

import time
from array import array

from starsd_vllm.drafters.batch import make_batches
from starsd_vllm.drafters.interface import Prediction, Row
from starsd_vllm.drafters.kv_cache import KVCache, Sequence
from starsd_vllm.drafters.runner import Runner


class CausalLMDrafter:
    def __init__(
        self,
        runner: Runner,
        path: str,
        *,
        num_pages: int,
        max_len: int,
        vocab_size: int,
        relative_positions: bool,
    ) -> None:
        runner.allocate(num_pages, max_len)
        self.runner = runner
        self.path = path
        self.vocab_size = vocab_size
        kv = runner.kv

        def copy_page(source: int, target: int) -> None:
            kv[:, :, :, target] = kv[:, :, :, source]

        self.cache = KVCache(num_pages, max_len, relative_positions, copy_page)
        self.max_steps = 4 if kv.is_cuda else 1
        self.break_even_tokens = 16

    def run(self, rows: list[Row]) -> list[list[Prediction]]:
        order = sorted(range(len(rows)), key=lambda i: -rows[i].num_steps)
        batches = make_batches([rows[i] for i in order], self.vocab_size)
        predictions: list[list[Prediction]] = [[] for _ in rows]
        for ids, probs in self.runner.predict(batches):
            for i, prediction in zip(order, map(Prediction, ids, probs), strict=False):
                predictions[i].append(prediction)
        return predictions

    def warm_up(self) -> None:
        """Run passes of two sizes, which also tells what a token costs beside a pass."""
        many = min(self.cache.max_len, 256 if self.runner.kv.is_cuda else 64)
        sequence = Sequence(array("I", [0] * many))
        self.cache.reserve(sequence, many)

        def seconds(num_tokens: int) -> float:
            start = time.perf_counter()
            self.run([Row(sequence, num_tokens, 1)])
            return time.perf_counter() - start

        short, long = (min(seconds(size) for _ in range(3)) for size in (1, many))
        self.cache.evict(sequence)
        per_token = max(long - short, 1e-9) / (many - 1)
        self.break_even_tokens = min(max(round(short / per_token), 4), 512)
