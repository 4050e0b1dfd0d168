"""The part of a source that a draft model and a head have in common.

`TreeSource` implements the `Source` of `sources/interface.py` by calling this package's compiled
loops. One pass goes like this:

    launch    `scheduler.schedule` picks the rows, `passes.pack` makes a `Batch` of them, and the
              subclass's `_run` starts the model.
    collect   The `Blender` mixes the n-gram index's votes into the model's candidates, and
              `passes.unpack` adds the best of those to the guesses.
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
    RemainingTokens,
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
from starsd_vllm.sources.trees.state import (
    GUESSES_PER_SLOT,
    LEARNED_FIELDS,
    MAX_GUESS_LEN,
    NONE,
    State,
)

# If the n-gram drafter foresees this many tokens, a request has its next draft without the model.
COPIED_TOKENS = 6
# Indexing a history of this many tokens holds the service up for about 20 ms.
MAX_HISTORY_TOKENS = 1 << 18
# The capacity of all slots' indices together is at most this many tokens. Each takes 18 bytes.
MAX_TOTAL_TOKENS = 1 << 29
# The model's logits are read at the request's temperature, but at no less than this. A greedy
# target agrees with the model's best token more often than the model's own softmax says, and at
# this temperature the two are about equal.
MIN_TEMPERATURE = 0.85


class Blender:
    """Mixes what each session's history and scope say into the model's candidates.

    It runs the same n-gram drafter as an engine does, and implements the protocol of the same name
    in `sources/interface.py`. A session that was never opened here keeps the model's candidates.
    """

    def __init__(self, vocab_size: int, num_slots: int) -> None:
        self.max_history_len = min(MAX_HISTORY_TOKENS, MAX_TOTAL_TOKENS // power_of_two(num_slots))
        self._drafter = Drafter(vocab_size, (MIN_HISTORY_TOKENS, self.max_history_len))
        # For each of the source's slots, the session's slot in the drafter, or -1 if it has none.
        self._drafter_slots = np.full(num_slots, -1)

    def new_index(self, now: float, capacity: int) -> Index:
        return AnswerIndex(capacity, Labels(now))

    def open(
        self, slot: int, tokens: bytes, reads_history: bool, index: Index | None, owner: Owner
    ) -> None:
        assert isinstance(index, AnswerIndex | None)
        self._drafter_slots[slot] = self._drafter.open(tokens, reads_history, index, owner)

    def close(self, slot: int) -> None:
        drafter_slot = self._drafter_slots.item(slot)
        if drafter_slot >= 0:
            self._drafter.close(drafter_slot)
            self._drafter_slots[slot] = -1

    def commit(self, slots: Slots, counts: Counts, tokens: NDArray[np.uint32]) -> None:
        self._drafter.append_joined(self._drafter_slots[slots], counts, tokens)

    def needs(self, slots: Slots) -> NDArray[np.float64]:
        """For each session, from 0 to 1, how much a model could add to its engine's own drafts.

        For the model to help, the n-gram drafter must go wrong soon, and the model must differ from
        the drafter although the two are mixed. So the drafter's chance of going wrong is squared.
        """
        drafter_slots = self._drafter_slots[slots]
        is_indexed = drafter_slots >= 0
        miss_chances = np.ones(len(slots))
        if is_indexed.any():
            hit_chances = self._drafter.chances(drafter_slots[is_indexed], COPIED_TOKENS)
            miss_chances[is_indexed] -= hit_chances
        return miss_chances**2

    def blend(self, slots: NDArray[np.int32], tails: Counts, own: Candidates) -> Candidates:
        """Mix the index's votes into the model's `own` candidates, which stay as they are.

        `slots` is [logits], and `tails` is [LONG_MATCH, logits] with each row's last tokens.
        """
        drafter_slots = self._drafter_slots[slots]
        if drafter_slots.max(initial=-1) < 0:
            return own
        ids = own.ids[:, :NUM_CANDIDATES].copy()
        probs = own.probs[:, :NUM_CANDIDATES].copy()
        self._drafter.blend(drafter_slots, tails, ids, probs)
        return Candidates(ids, probs)


class TreeSource:
    """A `Source` that drafts a trunk and branches. That protocol describes the public methods.

    A subclass says what its model reads, with `open`, `commit` and `slide`, and how it runs a
    batch, with `_run`.
    """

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
        self._pass: Pass | None = None  # the one that is running
        # `tables` writes into these two. Each guess takes a mark and its tokens.
        capacity = MAX_TABLES * GUESSES_PER_SLOT * (1 + MAX_GUESS_LEN)
        self._table_tokens = preallocate((capacity,), np.uint32)
        self._table_confidences = preallocate((capacity,), np.uint8)

    def start(self, session_arrays: SessionArrays) -> None:
        self.blender = Blender(self._profile.vocab_size, self.num_slots)
        self.state = State.of(session_arrays, self._profile, self.cost.max_rows)
        self.state.common["max_tokens"] = self.cost.max_tokens
        self.state.common["looks_ahead"] = self.looks_ahead
        self._copy_estimate()
        # These two are views of the state, by an engine's index.
        self._engine_levels = self.state.engines["levels"]
        self._engine_is_running = self.state.engines["is_running"]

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
        self.state.engines[LEARNED_FIELDS][engine] = 0

    def close(self, slot: int) -> None:
        sessions.end(self.state, slot)

    def remaining_tokens(self, slots: Slots, wanted: Wanted) -> RemainingTokens:
        fields = np.zeros((sessions.NUM_REMAINING_FIELDS, len(slots)), np.int64)
        sessions.remaining_tokens(self.state, slots, wanted.k, wanted.min_confidence, fields)
        return RemainingTokens(
            num_to_draft=fields[sessions.NUM_TO_DRAFT],
            num_to_read=fields[sessions.NUM_TO_READ],
            context=fields[sessions.CONTEXT],
        )

    def ask(self, slots: Slots, wanted: Wanted, verifying: Verifying) -> None:
        sessions.ask(
            self.state,
            slots,
            wanted.k,
            wanted.min_confidence,
            verifying.tokens,
            verifying.starts,
            verifying.lengths,
            self.blender.needs(slots),
        )

    def busy(self) -> NDArray[np.bool_]:
        count = self.state.common["num_engines"]
        return np.logical_or(self._engine_levels[:count], self._engine_is_running[:count])

    def urgency(self) -> float:
        return scheduler.urgency(self.state)

    def has_likely_work(self) -> bool:
        count = self.state.common["num_engines"]
        return bool((self._engine_levels[:count] & queues.LIKELY).any())

    def launch(self, now: float) -> float:
        state = self.state
        self._copy_estimate()
        num_spans, num_tokens, num_logits = scheduler.schedule(state, self.cost.break_even, now)
        if not num_spans:
            return 0
        batch, tails = self._pack(num_spans, num_tokens, num_logits)
        # `collect` needs these two, to mix the index into the candidates.
        self._logit_slots = batch.slots[batch.logit_spans]
        self._logit_tails = tails
        self._pass = self._run(batch, tails)
        return float(state.common["work"])

    def is_done(self) -> bool:
        return self._pass is None or self._pass.is_done()

    def collect(self) -> PassResult:
        assert self._pass is not None
        own = self._pass.result()
        mixed = self.blender.blend(self._logit_slots, self._logit_tails, own)
        self._note_candidates(mixed, own)
        guessed = np.empty(len(mixed.ids), np.int64)
        completed = np.empty(len(mixed.ids), np.int64)
        num_guessed, num_completed, num_engines = passes.unpack(
            self.state, mixed.ids, mixed.probs, own.ids, own.probs, guessed, completed
        )
        self._pass = None
        common = self.state.common
        return PassResult(
            guessed=guessed[:num_guessed],
            completed=completed[:num_completed],
            num_tokens=int(common["num_tokens"]),
            work=float(common["work"]),
            awaited_work=float(common["awaited_work"]),
            num_engines=num_engines,
        )

    def abandon(self) -> Slots:
        state = self.state
        self._pass = None
        self._engine_is_running[:] = False
        slots = state.running["slot"][: state.common["num_sessions"]].astype(np.int64)
        # A slot may have been closed since the launch, or given to a session that has no row.
        records = state.sessions[slots]
        involved: Slots = slots[records["is_open"] & (records["last_row"] != NONE)]
        return involved

    def guesses(self, slots: Slots) -> tuple[Counts, bytes, bytes]:
        return self.tables(slots, sessions.write_tables)

    def tables(
        self, slots: Slots, write: Callable[..., int], *extra_args: object
    ) -> tuple[Counts, bytes, bytes]:
        """What `guesses` returns, as written by `write`. A translator passes a function of its own.

        `write` takes the arguments of `sessions.write_tables`, and then `extra_args`.
        """
        ends = np.empty(len(slots), np.int64)
        tokens = self._table_tokens
        confidences = self._table_confidences
        size = write(self.state, slots, ends, tokens, confidences, *extra_args)
        return ends, tokens[:size].tobytes(), confidences[:size].tobytes()

    def report(self) -> Report:
        common = self.state.common
        return Report(
            kv_cache_tokens=self.num_slots * self.max_len,
            kv_cache_usage_perc=int(common["num_open"]) / self.num_slots,
            totals={name: common[name].item() for name in TOTALS},
        )

    def _copy_estimate(self) -> None:
        """Copy the costs of context into the state, since compiled code cannot read an object."""
        self.state.common["draft_context_work"] = self.cost.draft_context_work
        self.state.common["read_context_work"] = self.cost.read_context_work

    def _pack(self, num_spans: int, num_tokens: int, num_logits: int) -> tuple[Batch, Counts]:
        """The scheduled rows as a batch, and the tails that `_run` takes with it."""
        per_token = np.empty((passes.NUM_TOKEN_FIELDS, num_tokens), np.int32)
        per_span = np.empty((passes.NUM_SPAN_FIELDS, num_spans + 1), np.int32)
        logit_scales = np.empty((1, num_logits), np.float32)
        tails = np.empty((LONG_MATCH, num_logits), np.int64)
        passes.pack(self.state, per_token, per_span, logit_scales, tails)
        spans = per_span[:, :num_spans]  # Only STARTS uses the last column.
        batch = Batch(
            token_ids=per_token[passes.TOKEN_IDS],
            indices=per_token[passes.INDICES],
            positions=per_token[passes.INDICES],
            span_starts=per_span[passes.STARTS],
            slots=spans[passes.SLOTS],
            first_cells=spans[passes.SLOTS] * np.int32(self.state.common["slot_len"]),
            forks=spans[passes.FORKS],
            shifts=spans[passes.SHIFTS],
            sides=spans[passes.SIDES],
            loaded_at=spans[passes.LOADED_AT],
            saved_at=spans[passes.SAVED_AT],
            logit_spans=per_span[passes.LOGIT_SPANS, :num_logits],
            logit_scales=logit_scales[0],
        )
        return batch, tails

    # Subclasses call or override the rest.

    def _begin(self, slot: int, num_reusable: int, temperature: float, seed: int | None) -> int:
        """Open a session, and return as `Source.open` does. Without a seed it uses no noise."""
        logit_scale = 1 / max(temperature, MIN_TEMPERATURE)
        noise_scale = 0.0 if seed is None else shared_noise.noise_scale(temperature)
        return sessions.begin(self.state, slot, num_reusable, logit_scale, noise_scale, seed or 0)

    def _run(self, batch: Batch, tails: Counts) -> Pass:
        """Start the model on a batch.

        `tails` is [LONG_MATCH, logits], with the last tokens of each span that wants logits.
        """
        raise NotImplementedError

    def _note_candidates(self, mixed: Candidates, own: Candidates) -> None:
        """A hook that sees a pass's candidates just before they are added to the guesses.

        `mixed` has the n-gram index mixed in, and `own` is from the model alone.
        """
