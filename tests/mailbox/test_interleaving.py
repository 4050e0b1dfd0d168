"""The real kernels and the real courier, with their writes reaching each other word by word."""

import random
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest

from starsd_vllm.client.choice import Rules
from starsd_vllm.client.pacing import NO_WAIT
from starsd_vllm.client.session import Access
from starsd_vllm.mailbox.courier import Courier
from starsd_vllm.mailbox.host import Mailbox
from starsd_vllm.mailbox.layout import SharedMemory
from starsd_vllm.protocol import guesses
from starsd_vllm.protocol.tokens import pack, unpack
from tests.mailbox.rig import Rig
from tests.support.toy import VOCAB_SIZE

# Request n has only the ids from 10 n to 10 n + 9. Its text uses the first three.
IDS = 10


class SlowBus:
    """Two views of the memory. Writes to one word keep their order, and no others do."""

    def __init__(self, views, rng):
        self._views = views
        self._rng = rng
        self._known = [view.copy() for view in views]
        self._on_the_way = defaultdict(deque)
        self.held_back = set()  # addresses

    def deliver(self, chance):
        for side, (view, known) in enumerate(zip(self._views, self._known, strict=True)):
            for address in np.flatnonzero(view != known).tolist():
                self._on_the_way[1 - side, address].append(view[address])
            known[:] = view
        for (side, address), words in self._on_the_way.items():
            while words and address not in self.held_back and self._rng.random() < chance:
                self._views[side][address] = self._known[side][address] = words.popleft()


class Guesser:
    """Stands for the stepper, its pool and a service. It checks all that the courier tells it."""

    retention = None
    replicas = (SimpleNamespace(has_model=True),)

    def __init__(self, truth, rng):
        self.pool = self
        self.sessions = set()
        self._truth = truth
        self._rng = rng

    def open(self, session):
        self.sessions.add(session)

    def release(self, sessions):
        self.sessions -= set(sessions)

    def assign(self, sessions, now):
        return sessions

    def count(self, counts):
        assert min(counts.values()) >= 0

    def rules(self, replica):
        return Rules(32, 0)

    def commit(self, new_tokens, k):
        for session, tokens in new_tokens.items():
            session.history += tokens

    def wait(self, sessions, batch_size, wait_rule):
        for session in sessions:
            assert {token // IDS for token in unpack(session.draft)} <= {self._owner(session)}

    def take_guesses(self):
        rng = self._rng
        sessions = sorted(self.sessions, key=self._owner)
        for session in sessions:
            own = [self._owner(session) * IDS + n for n in (0, 1, 2, 3, 4)]
            rows = [[first, *rng.choices([*own, *own, VOCAB_SIZE], k=5)] for first in own[:3]]
            table = guesses.join((pack(row), b"\xff" * len(row)) for row in rows)
            session.table = (0, session.num_tokens, *table)
        return {"replica": sessions} if sessions else {}

    def tend(self):
        return False

    def report(self, waited_s, timed_out):
        pass

    def wait_rule(self, batch_size):
        return NO_WAIT

    def _owner(self, session):
        history = unpack(session.history)
        assert history == self._truth[history[0] // IDS][: len(history)]
        return history[0] // IDS


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_no_torn_or_stale_word_gives_an_invalid_id_or_another_requests_tokens(seed):
    rng = random.Random(seed)
    truth = {}
    private = set()
    num_guessed = 0
    with Rig(num_slots=2, k=2, ring_len=8, ngram=False) as rig:
        theirs = SharedMemory(rig.memory.layout)
        bus = SlowBus([rig.memory.words, theirs.words], rng)
        guess_addresses = range(theirs.words.size)[-theirs.arrays["guesses"].size :]

        class Interrupted(Mailbox):
            def __getattribute__(self, name):
                bus.deliver(rng.choice([0, 0, 0, 0.3]))
                return super().__getattribute__(name)

        def new_courier():
            return Courier(
                Interrupted(theirs.arrays), guesser := Guesser(truth, rng), float
            ), guesser

        def step(chance):
            new = {n: [n * IDS + rng.randrange(3)] for n in rig.requests}
            bus.deliver(chance)
            drafts = rig.step(new)
            for n, draft in drafts.items():
                assert {token // IDS for token in draft if token} <= {n} - private
            bus.deliver(chance)
            return sum(any(draft) for draft in drafts.values())

        courier, guesser = new_courier()
        for _ in range(60):
            if rig.requests and rng.random() < 0.25:  # a preempted one just loses its slot
                n = rng.choice(list(rig.requests))
                rig.finish(n) if rng.random() < 0.5 else (rig.requests.pop(n), rig.slots.remove(n))
            while len(rig.requests) < 2:
                n = len(truth) + 1
                private |= {n} if n % 5 == 0 else set()
                prompt = [n * IDS + rng.randrange(3) for _ in range(rng.choice([3, 3, 3, 20]))]
                rig.add(n, prompt, Access.NONE if n in private else Access.ALL)
                truth[n] = rig.slots.histories[n]
                # So that its first guesses are mixed with those of the slot's last request.
                bus.held_back = set(rng.sample(guess_addresses, len(guess_addresses) // 3))
            num_guessed += step(rng.choice([0.3, 0.9, 1, 1]))
            assert not private & set(((rig.memory.arrays["tokens"] & 0xFFFF) // IDS).flat)
            if rng.random() < 0.3:
                bus.held_back.clear()
            if rng.random() < 0.05:
                courier, guesser = new_courier()
            if rng.random() < 0.9:
                courier.turn()
        assert num_guessed > 5

        for _ in range(10):  # once all words arrive, so do all histories
            step(1)
            courier.turn()
        arrived = sorted(unpack(session.history) for session in guesser.sessions)
        assert arrived == sorted(truth[n] for n in rig.requests if n not in private)
        theirs.close()


def test_a_late_courier_passes_on_the_last_tokens_of_a_request_that_has_ended():
    with Rig(num_slots=2, k=2, ring_len=8, ngram=False) as rig:
        rig.add(1, [IDS, IDS + 1], Access.ALL)
        text = rig.slots.histories[1]
        guesser = Guesser({1: text}, random.Random(0))
        courier = Courier(rig.mailbox, guesser, float)
        rig.step({1: [IDS + 2]})
        courier.turn()
        (session,) = guesser.sessions

        rig.step({1: [IDS]})
        rig.finish(1)
        courier.turn()

        assert unpack(session.history) == [IDS, IDS + 1, IDS + 2, IDS]
        assert not guesser.sessions
