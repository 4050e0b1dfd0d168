"""Translates between an engine's tokens and a draft model's, through the bytes that they spell.

A translated session is like any other inside the source. Its window, its guesses and its n-gram
index are all in the model's tokens, which are those that the model's own tokenizer would give.

More text can change how the last word or two of a text are split. So a window ends in a few *loose*
tokens, which are encoded again with each step's bytes. The tokens before them have *settled*.
Mostly the loose tokens stay as they are. If they change, the session loses its guesses, and the
model reads the changed tokens again. Only settled tokens enter the index, an adapter's training or
a recurrent state, since none of these can take a token back.

The target may stop inside a token that the model has guessed:

    the target has committed   | the| Pyth|
    the window ends in         | the| Pythagorean|
                                          ^^^^^^^ the overhang

The whole token then joins the window, as a loose one. The bytes that the target has yet to say are
its *overhang*. They are put before each of the session's guesses when those are translated back, so
the look-ahead that followed the token is not lost.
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

# At first, one of the target's tokens is taken to be this many of the model's, as in English.
FIRST_TOKEN_RATIO = 1.1
# The ratio varies, so this is added to the number of the model's tokens that the engine's k takes
# on average, before that is rounded up.
EXTRA_TOKENS = 0.5


class TreeTranslator:
    """Translates for the engines that have one vocabulary, to and from one draft model.

    It implements the `Translator` of `sources/interface.py`, which describes its methods.
    """

    def __init__(self, source: TreeSource, pair: Pair) -> None:
        self._source = source
        self._pair = pair
        self._has_seeds = False  # whether any of its sessions has ever used shared noise
        # `update` returns views of these two, which hold a step's settled tokens and its drafts.
        self._settled = preallocate((MAX_SESSIONS_PER_ENGINE * MAX_UPDATE_TOKENS,), np.uint32)
        self._drafts = preallocate((MAX_SESSIONS_PER_ENGINE * MAX_DRAFT_LEN,), np.uint32)

    def translate_opening(self, opening: Open) -> tuple[Open, int]:
        history = np.frombuffer(opening.tokens, "<u4").astype(np.uint32)
        # `num_cached` counts in the whole history, so it does not fit one that has a gap.
        num_cached = 0 if opening.num_skipped else opening.num_cached
        tokens, num_loose, num_cached = translate_history(self._pair, history, num_cached)
        translated = replace(
            opening, tokens=tokens.tobytes(), num_skipped=0, num_cached=num_cached, num_answered=0
        )
        return translated, num_loose

    def adopt(self, slot: int) -> None:
        session = self._source.state.sessions[slot]
        session["pair_number"] = self._pair.number
        session["token_ratio"] = FIRST_TOKEN_RATIO
        session["last_token"] = NO_TOKEN
        self._has_seeds |= bool(session["noise_scale"])

    def update(
        self, slots: Slots, commits: Commits, verifying: Verifying, wanted: Wanted
    ) -> Translated:
        per_session = np.empty((inbound.NUM_STEP_FIELDS, len(slots)), np.int64)
        num_settled, num_failed, token_ratio = inbound.update(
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
            self._settled,
            self._drafts,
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
            tokens=self._settled[:num_settled],
            verifying=Verifying(
                tokens=self._drafts,
                starts=per_session[inbound.DRAFT_STARTS],
                lengths=per_session[inbound.DRAFT_LENGTHS],
            ),
            k=max(math.ceil(wanted.k * token_ratio + EXTRA_TOKENS), 1),
        )

    def guesses(self, slots: Slots) -> tuple[Counts, bytes, bytes]:
        return self._source.tables(slots, outbound.write_tables, self._pair)

    def new_index(self, now: float, capacity: int) -> AnswerIndex:
        return TranslatedIndex(self._pair, capacity, Labels(now))

    def write_noise_keys(self, ids: NDArray[np.int32], model_ids: NDArray[np.int32]) -> None:
        """Look up the target's ids and positions for a pass's candidates, before they are ranked.

        The source calls this after each pass. The arguments are as for `trees.passes.unpack`.
        """
        if self._has_seeds:
            outbound.write_noise_keys(self._source.state, self._pair, ids, model_ids)
