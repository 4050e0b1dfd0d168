"""Runs a real draft model over logged answers, and records its candidates after each token.

The answers are known, so the model reads each one in a prefill, which is far quicker than decoding.
The replay and the simulator then look the candidates up, and run no model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.simulator.device import Keys, RecordedCandidates, keys_in
from starsd_vllm.hub import HubOptions
from starsd_vllm.models.eagle.cached_head import is_head
from starsd_vllm.models.interface import NUM_CANDIDATES, Candidates
from starsd_vllm.models.loading import load_pretrained, quieten_transformers, read_config
from starsd_vllm.models.paths import max_len_of
from starsd_vllm.models.window import SINK_LEN, num_skipped
from starsd_vllm.protocol.vocabulary import Vocabulary, load_tokenizer
from starsd_vllm.sources.translation.inbound import translate_history
from starsd_vllm.sources.translation.pair import ModelSide, build_pair, run_all_slices
from starsd_vllm.sources.trees.source import MIN_TEMPERATURE

# The logits of this many positions are widened to float32 at a time.
_SOFTMAX_ROWS = 256
# A pass records at most this many positions, which bounds its logits.
_MAX_POSITIONS = 4096
# A service leaves about this many tokens of a window free for guesses.
_GUESS_TOKENS = 17


def default_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 if the device supports it, or else float32."""
    has_bfloat16 = device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if has_bfloat16 else torch.float32


class Recorder:
    """A draft model, loaded through `transformers`."""

    def __init__(self, name: str, options: HubOptions, dtype: torch.dtype | None = None) -> None:
        """The model runs on a GPU if there is one, and by default in its `default_dtype`."""
        quieten_transformers()
        config = read_config(name, options)
        if is_head(config):
            raise StarSDError(f"--draft {name} is a head. Use --head-acceptance.")
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        dtype = dtype or default_dtype(device)
        self._model: Any = load_pretrained(name, config, options, dtype).to(device)
        self.max_len = max_len_of(self._model.config.get_text_config())
        self.vocabulary = Vocabulary.of(load_tokenizer(name, options), name)

    def record(self, traces: Iterable[Trace], max_len: int) -> RecordedCandidates:
        """Record each answer through the windows of `max_len` tokens that a service would use."""
        parts: list[tuple[Keys, Candidates]] = []
        for prompt, output in traces:
            text = prompt + output
            parts += self._read(text, np.arange(len(prompt), len(text)), max_len)
        return RecordedCandidates.of(parts)

    def record_whole(self, traces: Iterable[Trace]) -> RecordedCandidates:
        """Record with the model's longest windows, and read a conversation's turns as one text."""
        parts: list[tuple[Keys, Candidates]] = []
        for text, wanted in _joined(traces):
            parts += self._read(text, wanted, self.max_len)
        return RecordedCandidates.of(parts)

    def _read(
        self, text: list[int], wanted: NDArray[np.int64], max_len: int
    ) -> Iterator[tuple[Keys, Candidates]]:
        """Yield the candidates that follow the `wanted` positions, which are in rising order.

        Each pass opens a window at the first position that is left, and takes all that fit in it.
        """
        while len(wanted):
            skipped = num_skipped(int(wanted[0]) + 1, max_len, _GUESS_TOKENS)
            count = min(wanted.searchsorted(skipped + max_len - _GUESS_TOKENS), _MAX_POSITIONS)
            positions = wanted[:count]
            window = text[: positions[-1] + 1]
            del window[SINK_LEN : SINK_LEN + skipped]
            yield keys_in(text, positions), self.candidates(window, positions - skipped)
            wanted = wanted[count:]

    @torch.inference_mode()
    def candidates(self, window: list[int], rows: NDArray[np.int64]) -> Candidates:
        """The model's likeliest tokens after each of the positions `rows` of a window."""
        model = self._model
        tokens = torch.tensor([window], device=model.device)
        # The target's vocabulary may be padded beyond the draft model's.
        tokens[tokens >= model.get_input_embeddings().num_embeddings] = 0
        wanted = torch.from_numpy(rows).to(model.device)
        logits = model(tokens, use_cache=False, logits_to_keep=wanted).logits[0]
        best = [
            (chunk.float() / MIN_TEMPERATURE).softmax(-1).topk(NUM_CANDIDATES)
            for chunk in logits.split(_SOFTMAX_ROWS)
        ]
        ids = torch.cat([each.indices for each in best]).int()
        probs = torch.cat([each.values for each in best])
        return Candidates(ids.cpu().numpy(), probs.cpu().numpy())


def translation_of(target: Vocabulary, model: Vocabulary) -> Callable[[Trace], Trace]:
    """Make a function that gives a trace in the model's tokens, as a service's translator would.

    A step may end inside a word. The session's last tokens then differ from those of the whole
    text, and have no record. So such a step counts as one in which the model was wrong.
    """
    reader = ModelSide.of(model)
    assert reader
    assert target.token_bytes
    pair = run_all_slices(build_pair(target.token_bytes, reader))

    def translate(trace: Trace) -> Trace:
        history = np.array(trace.prompt + trace.output, np.uint32)
        tokens, _, prompt_len = translate_history(pair, history, num_cached=len(trace.prompt))
        return Trace(tokens[:prompt_len].tolist(), tokens[prompt_len:].tolist())

    return translate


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
