"""The part of a source that a draft model and a head have in common."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.learning.interface import Learning
from starsd_vllm.logs import plain
from starsd_vllm.models.batch import PAGE_SIZE, Batch, Ints
from starsd_vllm.models.interface import Pass, Profile
from starsd_vllm.protocol.messages import Hello, Refusal
from starsd_vllm.protocol.scopes import CONTEXT_LEN
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.sources.blending import Blender
from starsd_vllm.sources.estimate import Estimate
from starsd_vllm.sources.interface import (
    MAX_TABLES,
    TOTALS,
    Counts,
    PassResult,
    Quote,
    Report,
    Verifying,
    Wanted,
)
from starsd_vllm.sources.ledger import Ledger, Slots, preallocate
from starsd_vllm.sources.options import SourceOptions
from starsd_vllm.sources.paged import passes, queues, scheduler, sessions
from starsd_vllm.sources.paged.state import MAX_BRANCHES, MAX_GUESS_LEN, SESSION, State

# A greedy target agrees with the draft's best token more often than the draft's own softmax
# says. At this temperature the two are about equal.
MIN_TEMPERATURE = 0.85

_NEW_SESSION = np.zeros((), SESSION)


class PagedSource:
    """A subclass says what its model reads, and how it runs a batch."""

    state: State
    learning: Learning | None = None

    def __init__(self, profile: Profile, vocabulary: Vocabulary, options: SourceOptions) -> None:
        on_cpu = profile.device == "cpu"
        self.cost = Estimate(
            profile.cost,
            max_rows=options.max_num_seqs or (64 if on_cpu else 256),
            max_tokens=options.max_num_batched_tokens or (128 if on_cpu else 2048),
        )
        self.max_len = profile.max_len
        self.details = {"device": profile.device, "path": profile.path}
        self._profile, self._vocabulary = profile, vocabulary
        self._pass: Pass | None = None
        size = MAX_TABLES * (1 + MAX_BRANCHES) * (1 + MAX_GUESS_LEN)
        self._table_tokens = preallocate((size,), np.uint32)
        self._table_confidences = preallocate((size,), np.uint8)

    def start(self, ledger: Ledger) -> None:
        self.blender = Blender(self._profile.vocab_size, self.max_len)
        self.state = State.of(ledger, self._profile, self.cost.max_rows)
        self.state.common["max_tokens"] = self.cost.max_tokens
        self._share_estimate()
        self._levels, self._running = self.state.engines["levels"], self.state.engines["is_running"]

    def refusal(self, hello: Hello) -> Refusal | None:
        if self._vocabulary.accepts(hello.fingerprint):
            return None
        return Refusal(
            "tokenizer",
            f"the engine's tokenizer ({plain(hello.tokenizer, 256)}) and the service's "
            f"({self._vocabulary.name}) give tokens different ids. Serve a draft model of "
            "the target's family.",
        )

    def close(self, slot: int) -> None:
        sessions.end(self.state, slot)

    def quote(self, slots: Slots, wanted: Wanted) -> Quote:
        counts = np.zeros((4, len(slots)), np.int64)
        sessions.quote(self.state, slots, *wanted, counts)
        return Quote(counts[0], counts[1], counts[2], counts[3])

    def ask(self, slots: Slots, wanted: Wanted, verifying: Verifying) -> None:
        drafts, starts, lengths = verifying
        sessions.ask(self.state, slots, *wanted, drafts, starts, lengths, self.blender.needs(slots))

    def busy(self) -> NDArray[np.bool_]:
        count = self.state.common["num_engines"]
        return np.logical_or(self._levels[:count], self._running[:count])

    def has_likely_work(self) -> bool:
        return bool((self._levels[: self.state.common["num_engines"]] & queues.LIKELY).any())

    def launch(self, now: float) -> float:
        state = self.state
        self._share_estimate()
        num_spans, num_tokens, width = scheduler.schedule(state, self.cost.break_even, now)
        if not num_spans:
            return 0
        per_token = np.empty((4, num_tokens), np.int32)
        per_span = np.empty((6, num_spans + 1), np.int32)
        page_table = np.zeros((num_spans, width), np.int32)
        carry_table = np.zeros_like(page_table) if self._profile.num_carries else page_table
        scales = np.empty((1, num_spans), np.float32)
        num_logits, num_copies = passes.pack(
            state, per_token, per_span, page_table, carry_table, scales
        )
        batch = Batch(
            token_ids=per_token[0],
            positions=per_token[1],
            indices=per_token[2],
            slots=per_token[3],
            span_starts=per_span[0],
            page_table=page_table,
            carry_table=carry_table,
            logit_scales=scales[0, :num_logits],
            copies=per_span[2:4, :num_copies],
            carry_copies=per_span[4:, :num_copies],
        )
        tails = np.empty((CONTEXT_LEN, num_logits), np.int64)
        passes.write_tails(state, tails)
        self._pass = self._run(batch, per_span[1, :-1], tails)
        self._predicted = per_span[1, :num_logits], tails
        num_sink_tokens = num_tokens - int(state.common["num_tokens"])
        return float(state.common["work"]) + num_sink_tokens

    def is_done(self) -> bool:
        return self._pass is None or self._pass.is_done()

    def collect(self) -> PassResult:
        assert self._pass is not None
        ids, probs = self.blender.blend(*self._predicted, self._pass.result())
        common = self.state.common
        guessed, completed = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
        num_guessed, num_completed, num_engines = passes.unpack(
            self.state, ids, probs, guessed, completed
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
        state, self._pass = self.state, None
        self._running[:] = False
        slots = np.unique(state.rows["slot"][: state.common["num_rows"]]).astype(np.int64)
        found = state.sessions[slots]
        involved: Slots = slots[found["is_open"] & (found["last_pass"] > 0)]
        return involved

    def guesses(self, slots: Slots) -> tuple[Counts, bytes, bytes]:
        ends = np.empty(len(slots), np.int64)
        tokens, confidences = self._table_tokens, self._table_confidences
        size = sessions.write_tables(self.state, slots, ends, tokens, confidences)
        return ends, tokens[:size].tobytes(), confidences[:size].tobytes()

    def report(self) -> Report:
        common, num_pages = self.state.common, self._profile.num_pages
        pools = zip(self.state.pools, (num_pages, self._profile.num_carries), strict=True)
        usage = max(1 - int(pool["num_available"]) / size for pool, size in pools if size)
        return Report(num_pages * PAGE_SIZE, usage, {name: common[name].item() for name in TOTALS})

    def _share_estimate(self) -> None:
        """The compiled loops cannot read the estimate itself."""
        self.state.common["draft_context_work"] = self.cost.draft_context_work
        self.state.common["read_context_work"] = self.cost.read_context_work

    def _begin(self, slot: int, prompt_len: int, num_cached: int, temperature: float) -> int:
        self.state.sessions[slot] = _NEW_SESSION
        scale = 1 / max(temperature, MIN_TEMPERATURE)
        return sessions.begin(self.state, slot, prompt_len, num_cached, scale)

    def _run(self, batch: Batch, slots: Ints, tails: Counts) -> Pass:
        """`slots` has each span's session, and `tails` the last tokens of those that predict."""
        raise NotImplementedError
