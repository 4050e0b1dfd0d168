"""Records a draft model's candidates. It reads each answer as a prompt, which is quick."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.simulator.candidates import Keys, RecordedCandidates, keys_in
from starsd_vllm.hub import HubOptions
from starsd_vllm.models.interface import NUM_CANDIDATES, Candidates
from starsd_vllm.models.loading import is_head, load_pretrained, quieten_transformers, read_config
from starsd_vllm.models.paths import max_len_of
from starsd_vllm.protocol.tokenizer import load_tokenizer
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.sources.ledger import SINK_LEN
from starsd_vllm.sources.paged.source import MIN_TEMPERATURE

# The logits of this many positions are widened to float32 at a time.
_SOFTMAX_ROWS = 256


class Recorder:
    """Of a long history, the model sees the first tokens and from half a window to a whole one."""

    def __init__(self, name: str, options: HubOptions, dtype: torch.dtype | None = None) -> None:
        """By default it runs in bfloat16, where the device has that."""
        quieten_transformers()
        config = read_config(name, options)
        if is_head(config):
            raise StarSDError(f"--draft {name} is a head. Use --head-acceptance.")
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        has_bfloat16 = device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16")
        dtype = dtype or (torch.bfloat16 if has_bfloat16 else torch.float32)
        self._model: Any = load_pretrained(name, config, options, dtype).to(device)
        self.max_len = max_len_of(self._model.config.get_text_config())
        self.vocabulary = Vocabulary.of(load_tokenizer(name, options), name)

    def record(self, traces: Iterable[Trace]) -> RecordedCandidates:
        parts = (part for text in _joined(traces) for part in self._read(*text))
        return RecordedCandidates.of(parts)

    def _read(
        self, text: list[int], wanted: NDArray[np.int64]
    ) -> Iterator[tuple[Keys, Candidates]]:
        """`wanted` has the positions after which the model's candidates are recorded."""
        half = self.max_len // 2
        while len(wanted):
            # Each pass records at most half a window of positions, which bounds its logits.
            start = max(wanted[0] + 1 - half, 0)
            count = min(wanted.searchsorted(start + self.max_len), half)
            positions = wanted[:count]
            window = text[start : positions[-1] + 1]
            if start:
                window[:SINK_LEN] = text[:SINK_LEN]
            yield keys_in(text, positions), self._candidates(window, positions - start)
            wanted = wanted[count:]

    @torch.inference_mode()
    def _candidates(self, window: list[int], rows: NDArray[np.int64]) -> Candidates:
        model = self._model
        tokens = torch.tensor([window], device=model.device)
        # The target's vocabulary may be padded beyond the draft model's.
        tokens[tokens >= model.get_input_embeddings().num_embeddings] = 0
        kept = torch.from_numpy(rows).to(model.device)
        logits = model(tokens, use_cache=False, logits_to_keep=kept).logits[0]
        best = [
            (chunk.float() / MIN_TEMPERATURE).softmax(-1).topk(NUM_CANDIDATES)
            for chunk in logits.split(_SOFTMAX_ROWS)
        ]
        ids = torch.cat([each.indices for each in best]).int()
        probs = torch.cat([each.values for each in best])
        return Candidates(ids.cpu().numpy(), probs.cpu().numpy())


def _joined(traces: Iterable[Trace]) -> Iterator[tuple[list[int], NDArray[np.int64]]]:
    """Yield texts with their answers' positions. Turns that continue each other are one text."""
    text: list[int] = []
    positions: list[int] = []
    for prompt, output in traces:
        if prompt[: len(text)] != text:
            yield text, np.array(positions, np.int64)
            positions = []
        text = prompt + output
        positions += range(len(prompt), len(text))
    yield text, np.array(positions, np.int64)
