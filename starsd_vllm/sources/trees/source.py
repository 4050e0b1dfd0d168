"""Mixes the candidates of a model's pass with what each session's history and scope say.

The part of a source that a draft model and a head have in common.
"""

from __future__ import annotations

from collections.abc import Callable, Generator

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.index import LONG_MATCH, MIN_HISTORY_TOKENS, Labels, power_of_two
from starsd_vllm.learning.interface import Learning
from starsd_vllm.logs import plain
from starsd_vllm.memory.log import Index
from starsd_vllm.models.batch import Batch
from starsd_vllm.models.interface import NUM_CANDIDATES, Candidates, Pass, Profile
from starsd_vllm.protocol.messages import Hello, Refusal, TokenBytes
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.sources.estimate import Estimate
from starsd_vllm.sources.interface import (
    MAX_TABLES,
    TOTALS,
    Counts,
    PassResult,
    Quote,
    Report,
    SessionArrays,
    Slots,
    StateReader,
    Translator,
    Verifying,
    Wanted,
    preallocate,
)
from starsd_vllm.sources.options import SourceOptions
from starsd_vllm.sources.trees import passes, queues, scheduler, sessions, shared_noise
from starsd_vllm.sources.trees.state import GUESSES_PER_SLOT, MAX_GUESS_LEN, NONE, State

# A request that copies this many more tokens has its next draft without the model.
COPIED_TOKENS = 6
# Indexing a history of this many tokens holds the service up for about 20 ms.
MAX_HISTORY_TOKENS = 1 << 18
# The indices of all slots together never have room for more tokens. Each takes 18 bytes.
MAX_TOTAL_TOKENS = 1 << 29


class Blender:
    def __init__(self, vocab_size: int, num_slots: int) -> None:
        self.max_history_len = min(MAX_HISTORY_TOKENS, MAX_TOTAL_TOKENS // power_of_two(num_slots))
        self._drafter = Drafter(vocab_size, (MIN_HISTORY_TOKENS, self.max_history_len))
        self._readers = np.full(num_slots, -1)  # each session's slot in the drafter

    def new_index(self, now: float, capacity: int) -> Index:
        return AnswerIndex(capacity, Labels(now))

    def open(
        self, slot: int, tokens: bytes, reads_history: bool, index: Index | None, owner: Owner
    ) -> None:
        assert isinstance(index, AnswerIndex | None)
        self._readers[slot] = self._drafter.open(tokens, reads_history, index, owner)

    def close(self, slot: int) -> None:
        if (reader := self._readers.item(slot)) >= 0:
            self._drafter.close(reader)
            self._readers[slot] = -1

    def commit(self, slots: Slots, counts: Counts, tokens: NDArray[np.uint32]) -> None:
        self._drafter.append_joined(self._readers[slots], counts, tokens)

    def needs(self, slots: Slots) -> NDArray[np.float64]:
        """For each session, how much a model could add to its engine's own drafts, out of 1.

        That takes the drafter to go wrong soon, and the model, which is mixed with it, to differ.
        """
        readers = self._readers[slots]
        reads = readers >= 0
        needs = np.ones(len(slots))
        if reads.any():
            needs[reads] -= self._drafter.chances(readers[reads], COPIED_TOKENS)
        return needs**2

    def blend(self, slots: NDArray[np.int32], tails: Counts, found: Candidates) -> Candidates:
        if (readers := self._readers[slots]).max(initial=-1) < 0:
            return found
        mixed = Candidates(
            found.ids[:, :NUM_CANDIDATES].copy(), found.probs[:, :NUM_CANDIDATES].copy()
        )
        self._drafter.blend(readers, tails, *mixed)
        return mixed


# A greedy target agrees with the draft's best token more often than the draft's own softmax
# says. At this temperature the two are about equal.
MIN_TEMPERATURE = 0.85


class TreeSource:
    """A subclass says what its model reads, and how it runs a batch."""

    state: State
    learning: Learning | None = None
    state_reader: StateReader | None = None
    looks_ahead = False
    untranslatable = "a head drafts only in its own target's tokens"

    def __init__(self, profile: Profile, vocabulary: Vocabulary, options: SourceOptions) -> None:
        on_cpu = profile.device == "cpu"
        self.cost = Estimate(
            profile.cost,
            max_rows=options.max_num_seqs or (64 if on_cpu else 1024),
            max_tokens=options.max_num_batched_tokens or (128 if on_cpu else 2048),
        )
        self.max_len = profile.max_len
        self.num_slots = profile.num_slots
        self.details = {"device": profile.device, "path": profile.path}
        self._profile = profile
        self._vocabulary = vocabulary
        self._pass: Pass | None = None
        size = MAX_TABLES * GUESSES_PER_SLOT * (1 + MAX_GUESS_LEN)
        self._table_tokens = preallocate((size,), np.uint32)
        self._table_confidences = preallocate((size,), np.uint8)

    def start(self, session_arrays: SessionArrays) -> None:
        self.blender = Blender(self._profile.vocab_size, self.num_slots)
        self.state = State.of(session_arrays, self._profile, self.cost.max_rows)
        self.state.common["max_tokens"] = self.cost.max_tokens
        self.state.common["looks_ahead"] = self.looks_ahead
        self._share_estimate()
        self._levels = self.state.engines["levels"]
        self._running = self.state.engines["is_running"]

    def refusal(self, hello: Hello) -> Refusal | None:
        if self._vocabulary.accepts(hello.fingerprint):
            return None
        return Refusal(
            "tokenizer",
            f"the engine's tokenizer ({plain(hello.tokenizer, 256)}) and the service's "
            f"({self._vocabulary.name}) give tokens different ids.",
        )

    def prepare(self, token_bytes: TokenBytes) -> Generator[None, None, Translator]:
        raise NotImplementedError(self.untranslatable)

    def join(self, engine: int) -> None:
        for name in ("useful_steps", "weight_changes", "information", "noise_lead"):
            self.state.engines[name][engine] = 0

    def close(self, slot: int) -> None:
        sessions.end(self.state, slot)

    def quote(self, slots: Slots, wanted: Wanted) -> Quote:
        counts = np.zeros((3, len(slots)), np.int64)
        sessions.quote(self.state, slots, *wanted, counts)
        return Quote(num_drafted=counts[0], num_read=counts[1], context=counts[2])

    def ask(self, slots: Slots, wanted: Wanted, verifying: Verifying) -> None:
        drafts, starts, lengths = verifying
        sessions.ask(self.state, slots, *wanted, drafts, starts, lengths, self.blender.needs(slots))

    def busy(self) -> NDArray[np.bool_]:
        count = self.state.common["num_engines"]
        return np.logical_or(self._levels[:count], self._running[:count])

    def urgency(self) -> float:
        return scheduler.urgency(self.state)

    def has_likely_work(self) -> bool:
        return bool((self._levels[: self.state.common["num_engines"]] & queues.LIKELY).any())

    def launch(self, now: float) -> float:
        state = self.state
        self._share_estimate()
        num_spans, num_tokens, num_logits = scheduler.schedule(state, self.cost.break_even, now)
        if not num_spans:
            return 0
        per_token = np.empty((passes.NUM_TOKEN_FIELDS, num_tokens), np.int32)
        per_span = np.empty((passes.NUM_SPAN_FIELDS, num_spans + 1), np.int32)
        scales = np.empty((1, num_logits), np.float32)
        tails = np.empty((LONG_MATCH, num_logits), np.int64)
        passes.pack(state, per_token, per_span, scales, tails)
        spans = per_span[:, :num_spans]
        batch = Batch(
            token_ids=per_token[passes.TOKEN_IDS],
            indices=per_token[passes.INDICES],
            positions=per_token[passes.INDICES],
            span_starts=per_span[passes.STARTS],
            slots=spans[passes.SLOTS],
            first_cells=spans[passes.SLOTS] * np.int32(state.common["slot_len"]),
            forks=spans[passes.FORKS],
            shifts=spans[passes.SHIFTS],
            sides=spans[passes.SIDES],
            loaded_at=spans[passes.LOADED_AT],
            saved_at=spans[passes.SAVED_AT],
            logit_spans=per_span[passes.LOGIT_SPANS, :num_logits],
            logit_scales=scales[0],
        )
        self._predicted = batch.slots[batch.logit_spans], tails
        self._pass = self._run(batch, tails)
        return float(state.common["work"])

    def is_done(self) -> bool:
        return self._pass is None or self._pass.is_done()

    def collect(self) -> PassResult:
        assert self._pass is not None
        found = self._pass.result()
        mixed = self.blender.blend(*self._predicted, found)
        self._note_candidates(mixed, found)
        ids, probs = mixed
        common = self.state.common
        guessed = np.empty(len(ids), np.int64)
        completed = np.empty(len(ids), np.int64)
        num_guessed, num_completed, num_engines = passes.unpack(
            self.state, ids, probs, found.ids, found.probs, guessed, completed
        )
        self._pass = None
        return PassResult(
            guessed[:num_guessed],
            completed[:num_completed],
            int(common["num_tokens"]),
            float(common["work"]),
            float(common["awaited_work"]),
            num_engines,
        )

    def abandon(self) -> Slots:
        state = self.state
        self._pass = None
        self._running[:] = False
        slots = state.running["slot"][: state.common["num_sessions"]].astype(np.int64)
        found = state.sessions[slots]
        involved: Slots = slots[found["is_open"] & (found["last_row"] != NONE)]
        return involved

    def guesses(self, slots: Slots) -> tuple[Counts, bytes, bytes]:
        return self.tables(slots, sessions.write_tables)

    def tables(
        self, slots: Slots, write: Callable[..., int], *more: object
    ) -> tuple[Counts, bytes, bytes]:
        """`write` is like `sessions.write_tables`, and takes any further arguments last."""
        ends = np.empty(len(slots), np.int64)
        tokens = self._table_tokens
        confidences = self._table_confidences
        size = write(self.state, slots, ends, tokens, confidences, *more)
        return ends, tokens[:size].tobytes(), confidences[:size].tobytes()

    def report(self) -> Report:
        common = self.state.common
        return Report(
            kv_cache_tokens=self.num_slots * self.max_len,
            kv_cache_usage_perc=int(common["num_open"]) / self.num_slots,
            totals={name: common[name].item() for name in TOTALS},
        )

    def _share_estimate(self) -> None:
        """The compiled loops cannot read the estimate itself."""
        self.state.common["draft_context_work"] = self.cost.draft_context_work
        self.state.common["read_context_work"] = self.cost.read_context_work

    def _begin(self, slot: int, num_reusable: int, temperature: float, seed: int | None) -> int:
        logit_scale = 1 / max(temperature, MIN_TEMPERATURE)
        noise_scale = 0.0 if seed is None else shared_noise.noise_scale(temperature)
        return sessions.begin(self.state, slot, num_reusable, logit_scale, noise_scale, seed or 0)

    def _run(self, batch: Batch, tails: Counts) -> Pass:
        """`tails` is [LONG_MATCH, logits], with the last tokens of each span that predicts."""
        raise NotImplementedError

    def _note_candidates(self, mixed: Candidates, own: Candidates) -> None:
        """A pass has found these, with the index and without. They are about to become guesses."""
