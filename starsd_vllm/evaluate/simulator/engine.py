"""An engine's side of the mailbox step, with the drafter's numba form in place of a GPU.

In a real engine, the worker and its kernels write each step to the mailbox, and a courier talks to
the service. `SimulatedEngine` plays the worker and the kernels for a real courier.
`mailbox/layout.py` describes the words that it reads and writes. tests/evaluate/test_simulator.py
checks that it posts the same drafts as the real kernels.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.client.link import hello_of
from starsd_vllm.client.local_log import STEP_TOKENS
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.session import Spelling, admitted, new_answer_id
from starsd_vllm.drafting import loops
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.index import FROM_GUESS, Labels
from starsd_vllm.drafting.mixer import SURE
from starsd_vllm.mailbox import layout as lay
from starsd_vllm.mailbox.host import Mailbox
from starsd_vllm.mailbox.layout import (
    FIELDS_MASK,
    ID_BITS,
    ID_MASK,
    STAMP_SHIFT,
    Layout,
    SharedMemory,
    stamp,
)
from starsd_vllm.mailbox.supervisor import CourierConfig
from starsd_vllm.protocol.guesses import is_complete
from starsd_vllm.protocol.tokens import pack, pack_each, unpack
from starsd_vllm.protocol.vocabulary import Vocabulary

MAX_MODEL_LEN = 1 << 17
# The time that we aim at for our kernels in each step. No GPU has confirmed it.
DEVICE_S = 0.000_050

# A request's record has two words before those of its drafts.
_FIRST_DRAFT_WORD = 2
# The lowest bit of a record's first word says that the request sampled a token in this step.
_SAMPLED = 1
# A slot's word of rules has `max_len` - 1 in this many low bits, and `min_confidence` above them.
_MAX_LEN_BITS = 8
_MAX_LEN_MASK = (1 << _MAX_LEN_BITS) - 1
_CONFIDENCE_MASK = 255


@dataclass(slots=True)
class _EngineRequest:
    slot: int  # in the mailbox
    generation: int  # the stamp of this request's words
    drafter_slot: int
    history: list[int]
    num_posted: int = 0  # the history's tokens that have been written to the mailbox


class SimulatedEngine:
    """A `Proposer` that drafts through a mailbox, as an engine on a GPU does."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        k: int,
        options: ClientOptions,
        num_slots: int = 256,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.options = options
        self.memory = SharedMemory(Layout.of(num_slots, k, MAX_MODEL_LEN, bool(options.scope)))
        self.mailbox = Mailbox(self.memory.arrays)
        # Whoever runs the courier sets these two. `wake` tells the courier that there is news.
        # `wait` takes a limit in seconds and a test, and returns once the test or the limit is met.
        self.wake: Callable[[], None] = lambda: None
        self.wait: Callable[[float, Callable[[], bool]], None] = lambda limit_s, is_over: None
        self.num_steps = 0
        self.num_waits = 0
        self.num_drafts = 0
        self.num_guessed = 0  # the drafts that began with a guess of the service's
        self._arrays = self.memory.arrays
        self._vocabulary = vocabulary
        self._clock = clock
        self._labels = Labels(clock(), b"simulated")
        self._drafter = Drafter(vocabulary.size)
        self._answers = AnswerIndex(options.memory_tokens, self._labels) if options.scope else None
        self._requests: dict[int, _EngineRequest] = {}
        self._free_slots = list(range(num_slots))
        self._ended_slots: list[int] = []
        self._num_opened = 0
        # How far the feed of shared answers has been read, under the stamp of the feed's epoch.
        self._taken = 0

    def courier_config(self, endpoint: str) -> CourierConfig:
        """The settings for a courier that serves this engine's mailbox."""
        return CourierConfig(
            endpoint=endpoint,
            options={"scope": self.options.scope},
            hello=hello_of(self.options, self._vocabulary),
            num_in_lockstep=1,
            layout=self.memory.layout,
            memory_fd=self.memory.fd,
            greeting_timeout_s=10,
            beside_head=False,
            spelling=Spelling(),
            vocab_size=self._vocabulary.size,
            labels=(self._labels.now, self._labels.key),
        )

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None:
        self._vacate()
        self._num_opened += 1
        admission = admitted(len(prompt), **options)
        admission = admission._replace(began_at=self._clock(), answer=new_answer_id())
        request = _EngineRequest(
            slot=self._free_slots.pop(),
            generation=stamp(self._num_opened),
            drafter_slot=self._drafter.open(
                pack(prompt), reads_history=True, answers=self._answers, owner=admission.owner
            ),
            history=list(prompt),
        )
        self._requests[tag] = request
        self.mailbox.describe(request.slot, request.generation, admission, len(prompt))
        self.wake()

    def release(self, tag: int, /) -> None:
        """End a request. As in vLLM, its slot in the mailbox is vacated only with the next step."""
        request = self._requests.pop(tag)
        self._drafter.close(request.drafter_slot)
        self._ended_slots.append(request.slot)

    def confidences(self, tag: int, /) -> list[float]:
        return []

    def propose(self, new_tokens: Mapping[int, list[int]], k: int, /) -> dict[int, list[int]]:
        """Post a step and draft. If the wait rule says so, wait for guesses and draft again."""
        self._vacate()
        if self._answers:
            self._take_feed(self._answers)
        requests = [self._requests[tag] for tag in new_tokens]
        drafter_slots = [request.drafter_slot for request in requests]
        self._drafter.append(drafter_slots, pack_each(new_tokens.values()))

        # Post the new tokens and the first drafts.
        self.num_steps += 1
        step_stamp = stamp(self.num_steps)
        stamped = step_stamp << STAMP_SHIFT
        index = self.num_steps % lay.NUM_STEPS
        mailbox = self.mailbox
        may_wait = mailbox.announce(
            self.num_steps, len(requests), k, beside_head=False, has_model=mailbox.has_model
        )
        records = self._arrays["records"][index, : len(requests)]
        for record, request, tokens in zip(records, requests, new_tokens.values(), strict=True):
            request.history += tokens
            self._post_tokens(request)
            slot_field = request.slot << lay.SLOT_SHIFT
            record[0] = stamped | slot_field | (request.generation << 1) | _SAMPLED
            record[1] = stamped | len(request.history)
        drafts, words = self._pick(requests, k)
        records[:, _FIRST_DRAFT_WORD : _FIRST_DRAFT_WORD + k] = stamped | words

        # Post the wait decision. After a wait, the incomplete drafts are picked a second time.
        missing = np.flatnonzero((words[:, 0] & lay.COMPLETE) == 0)
        limit_us = self._limit_us(stamped, len(missing)) if may_wait else 0
        self._arrays["wait_decisions"][index, 0] = stamped | limit_us
        self.wake()
        if limit_us and len(missing):
            control = self._arrays["control"]
            self.wait(limit_us / 1e6, lambda: control[lay.RELEASED] == step_stamp)
            second_drafts, second_words = self._pick([requests[row] for row in missing], k)
            words[missing] = second_words
            records[missing, _FIRST_DRAFT_WORD + k :] = stamped | second_words
            for row, draft in zip(missing, second_drafts, strict=True):
                drafts[row] = draft
            self.num_waits += 1

        origins = words[:, 0] >> lay.ORIGIN_SHIFT
        self.num_guessed += int(np.count_nonzero(origins == FROM_GUESS))
        self.num_drafts += len(drafts)
        return dict(zip(new_tokens, drafts, strict=True))

    def _vacate(self) -> None:
        for slot in self._ended_slots:
            self.mailbox.vacate(slot)
        self._free_slots += self._ended_slots
        self._ended_slots = []

    def _limit_us(self, stamped: int, num_missing: int) -> int:
        """How long this step may wait, by the wait rule that the courier has posted for it."""
        wait_rule: int = self._arrays["control"].item(lay.WAIT_RULE)
        is_for_this_step = (wait_rule & ~FIELDS_MASK) == stamped
        min_missing = (wait_rule >> lay.LIMIT_BITS) & lay.MAX_SLOTS
        if not is_for_this_step or num_missing < min_missing:
            return 0
        return wait_rule & lay.MAX_LIMIT_US

    def _pick(
        self, requests: list[_EngineRequest], k: int
    ) -> tuple[list[list[int]], NDArray[np.int64]]:
        """Return the drafts, and the [requests, k] unstamped words that tell the courier of them.

        A draft is *complete* if no wait could improve on it.
        """
        rules = self._arrays["control"][[lay.RULES + each.slot for each in requests]].tolist()
        max_lens = [min(k, (each & _MAX_LEN_MASK) + 1) for each in rules]
        guesses = list(map(self._guess, requests, max_lens))
        drafted = self._drafter.draft([each.drafter_slot for each in requests], k, guesses)
        drafts = []
        words = []
        for row, (tokens, confidences, origin) in enumerate(drafted):
            min_confidence = (rules[row] >> _MAX_LEN_BITS) / lay.CONFIDENCE_SCALE
            _, guess_confidences = guesses[row]
            has_whole_guess = is_complete(guess_confidences, max_lens[row], min_confidence)
            is_sure = len(confidences) == k and min(confidences) >= SURE
            flags = origin << lay.ORIGIN_SHIFT
            if has_whole_guess or is_sure:
                flags |= lay.COMPLETE
            draft = unpack(tokens)
            drafts.append(draft)
            words.append([flags | lay.FILLED | each for each in draft] + [flags] * (k - len(draft)))
        return drafts, np.array(words, np.int64)

    def _guess(self, request: _EngineRequest, max_len: int) -> tuple[bytes, bytes]:
        """The packed tokens and the confidences that follow in the first guess that is still right.

        The table of guesses starts at an earlier length of the history. A guess is still right if
        it begins with the `lag` tokens that have been committed since, and goes on past them.
        """
        history = request.history
        table = self._arrays["guesses"][request.slot]  # [guesses, tokens]
        first_word = table.item(0)
        lag = (len(history) - (first_word >> lay.POSITION_SHIFT)) & lay.POSITION_MASK
        if first_word >> STAMP_SHIFT != request.generation or lag >= table.shape[1]:
            return b"", b""
        has_foreseen = ((table[:, :lag] & ID_MASK) == history[len(history) - lag :]).all(axis=1)
        usable = table[has_foreseen & (table[:, lag] != 0)]
        if not len(usable):
            return b"", b""
        words = [word for word in usable[0, lag : lag + max_len].tolist() if word]
        tokens = pack([word & ID_MASK for word in words])
        return tokens, bytes((word >> ID_BITS) & _CONFIDENCE_MASK for word in words)

    def _post_tokens(self, request: _EngineRequest) -> None:
        """Write new tokens to the request's ring, without overwriting any that are still unread."""
        ring = self._arrays["tokens"][request.slot]
        ack = self._arrays["acks"].item(request.slot)
        num_read = ack & FIELDS_MASK if ack >> STAMP_SHIFT == request.generation else 0
        stop = min(len(request.history), num_read + len(ring))
        stamped = request.generation << STAMP_SHIFT
        for position in range(request.num_posted, stop):
            lap, index = divmod(position, len(ring))
            ring[index] = stamped | (lap << ID_BITS) | request.history[position]
        request.num_posted = stop

    def _take_feed(self, answers: AnswerIndex) -> None:
        """Enter one step's worth of the shared answers that the courier has fed into the index."""
        fed = self.mailbox.fed
        feed = self._arrays["feed"]
        is_new_epoch = fed >> STAMP_SHIFT != self._taken >> STAMP_SHIFT
        if is_new_epoch:  # An erasure begins a new epoch, which starts from an empty index.
            answers.clear(answers.capacity)
            self._taken = fed & ~FIELDS_MASK
        entries = (self._taken & FIELDS_MASK) + np.arange(min(fed - self._taken, STEP_TOKENS))
        loops.enter(answers.words, feed[entries % len(feed)])
        self._taken += len(entries)
        self._arrays["control"][lay.TAKEN] = self._taken
