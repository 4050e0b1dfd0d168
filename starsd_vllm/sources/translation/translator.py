"""Translates between an engine's tokens and a draft model's, through the bytes that they spell.

A translated session is like any other inside the source. Its window, its guesses and its n-gram
index are all in the model's tokens, which are those that the model's own tokenizer would give.

More text can change how the last word or two of a text are split. So a window ends in a few *loose*
tokens, which are encoded again with each step's bytes. The others have *settled*. Mostly the loose
ones stay as they are. If they change, the session loses its guesses and reads those tokens again.
Only settled tokens enter the index, an adapter's training or a recurrent state, since none of those
can be taken back.

The target may stop inside a token that the model has guessed:

    the target has committed   | the| Pyth|
    the window ends in         | the| Pythagorean|
                                          ^^^^^^^ the overhang

That token then joins the window, as a loose one. Its *overhang* begins each of the session's
guesses when they are translated back, so the look-ahead that followed it is not lost.
"""

from __future__ import annotations

import math

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from starsd_vllm.drafting.host import AnswerIndex
from starsd_vllm.drafting.index import Labels
from starsd_vllm.protocol.messages import (
    MAX_DRAFT_LEN,
    MAX_SESSIONS_PER_ENGINE,
    MAX_UPDATE_TOKENS,
    Open,
)
from starsd_vllm.protocol.tokens import NO_TOKEN
from starsd_vllm.sources.interface import (
    Commits,
    Counts,
    Slots,
    Translated,
    Verifying,
    Wanted,
    preallocate,
)
from starsd_vllm.sources.translation import inbound, outbound
from starsd_vllm.sources.translation.answers import TranslatedIndex
from starsd_vllm.sources.translation.inbound import translate_history
from starsd_vllm.sources.translation.pair import Pair
from starsd_vllm.sources.trees.source import TreeSource
from starsd_vllm.sources.trees.state import NONE

# A session's stretch starts here, which is usual for English.
FIRST_STRETCH = 1.1
# The model drafts this many tokens more than it needs on average, since the number varies.
EXTRA_TOKENS = 0.5


class TreeTranslator:
    """A `Translator` for one vocabulary and one draft model."""

    def __init__(self, source: TreeSource, pair: Pair) -> None:
        self._source = source
        self._pair = pair
        self._has_seeds = False  # whether any of its sessions has had one
        self._settled = preallocate((MAX_SESSIONS_PER_ENGINE * MAX_UPDATE_TOKENS,), np.uint32)
        self._drafts = preallocate((MAX_SESSIONS_PER_ENGINE * MAX_DRAFT_LEN,), np.uint32)

    def translate_opening(self, opening: Open) -> tuple[Open, int]:
        history = np.frombuffer(opening.tokens, "<u4").astype(np.uint32)
        num_cached = 0 if opening.num_skipped else opening.num_cached
        tokens, num_loose, num_cached = translate_history(self._pair, history, num_cached)
        translated = replace(
            opening, tokens=tokens.tobytes(), num_skipped=0, num_cached=num_cached, num_answered=0
        )
        return translated, num_loose

    def adopt(self, slot: int) -> None:
        session = self._source.state.sessions[slot]
        session["translator"] = self._pair.number
        session["stretch"] = FIRST_STRETCH
        session["last_token"] = NO_TOKEN
        self._has_seeds |= bool(session["noise_scale"])

    def update(
        self, slots: Slots, commits: Commits, verifying: Verifying, wanted: Wanted
    ) -> Translated:
        per_session = np.empty((inbound.NUM_STEP_FIELDS, len(slots)), np.int64)
        settled = self._settled
        drafts = self._drafts
        num_settled, num_failed, stretch = inbound.update(
            self._source.state,
            self._pair,
            slots,
            wanted.k,
            commits.counts,
            commits.ends,
            commits.tokens.astype(np.uint32),
            verifying.starts,
            verifying.lengths,
            verifying.tokens,
            per_session,
            settled,
            drafts,
        )
        failed = slots[:0]
        if num_failed:
            has_failed = per_session[inbound.SETTLED_COUNTS] == NONE
            failed = slots[has_failed]
            slots = slots[~has_failed]
            per_session = np.ascontiguousarray(per_session[:, ~has_failed])
        return Translated(
            slots=slots,
            failed=failed,
            counts=per_session[inbound.SETTLED_COUNTS],
            tokens=settled[:num_settled],
            verifying=Verifying(
                drafts, per_session[inbound.DRAFT_STARTS], per_session[inbound.DRAFT_LENGTHS]
            ),
            k=max(math.ceil(wanted.k * stretch + EXTRA_TOKENS), 1),
        )

    def guesses(self, slots: Slots) -> tuple[Counts, bytes, bytes]:
        return self._source.tables(slots, outbound.write_tables, self._pair)

    def new_index(self, now: float, capacity: int) -> AnswerIndex:
        return TranslatedIndex(self._pair, capacity, Labels(now))

    def write_noise_keys(self, ids: NDArray[np.int32], model_ids: NDArray[np.int32]) -> None:
        if self._has_seeds:
            outbound.write_noise_keys(self._source.state, self._pair, ids, model_ids)
