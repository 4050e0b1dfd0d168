"""A head made of arithmetic, for the simulation. A position's state is its last two tokens.

Its drafts are the toy's own if, and only if, each state is read with the token that followed it.
"""

import numpy as np

from starsd_vllm.client.head_client import StateOutbox
from starsd_vllm.models.batch import slot_len
from starsd_vllm.models.interface import HiddenStates
from starsd_vllm.protocol.messages import Target
from starsd_vllm.protocol.tokens import pack, unpack
from starsd_vllm.sources.eagle import EagleSource
from tests.support import simulation, toy
from tests.support.watched import Watched

WIDTH = 1024
TARGET = Target("toy", 1, WIDTH, [], "float32", b"")
STATE_BYTES = 4 * WIDTH


class ToyHead(toy.ToyModel):
    def run(self, batch, inputs):
        self.store(batch)
        contexts = []
        starts = batch.span_starts
        for start, end, given in zip(starts[:-1], starts[1:], inputs, strict=True):
            if isinstance(given, HiddenStates):
                assert len(given.data) == (end - start) * STATE_BYTES
                state = unpack(given.data[-STATE_BYTES:][:8])
            else:
                assert end - start == 1
                state = given
            contexts.append([*state, batch.token_ids[end - 1]])
        predicting = np.array(contexts)[batch.logit_spans]
        return toy.predict(predicting), predicting[:, 1:].tolist()

    def drop_oldest(self, slot, count, num_kept):
        cells = self.kv[slot * slot_len(self.profile.max_len) :]
        cells[:num_kept] = cells[count : count + num_kept].copy()


class WatchedEagleSource(Watched, EagleSource):
    pass


class World(simulation.World):
    def load(self, options, **model):
        self.model = ToyHead(**model)
        return WatchedEagleSource(self.model, toy.VOCABULARY, TARGET, options)

    def check_accounts(self):
        super().check_accounts()
        states = self.source._states
        assert states.keys() == self.sessions.engine_by_slot.keys()
        assert self.source.num_unread_bytes == sum(len(own.unread) for own in states.values())


class Engine(simulation.Engine):
    def __init__(self, *worlds, **options):
        self.outbox = StateOutbox(STATE_BYTES)
        self.attachments_for = self.outbox.sender_for
        self.next_positions = {}  # by tag, of the first state that the outbox has not had
        super().__init__(*worlds, **options)

    def hello(self):
        hello = super().hello()
        hello.target = TARGET
        return hello

    def open(self, tag, prompt, num_cached=0):
        super().open(tag, prompt, num_cached)
        self.next_positions[tag] = min(num_cached, len(self.histories[tag]) - 1)

    def commit(self, tag, tokens):
        super().commit(tag, tokens)
        session = self.sessions[tag]
        history = [0, *self.histories[tag]]
        positions = range(self.next_positions[tag], len(history) - 2)
        states = b"".join(pack(history[at : at + 2]).ljust(STATE_BYTES) for at in positions)
        self.outbox.add(session, self.pool.replica_of(session), positions.start, states)
        self.next_positions[tag] += len(positions)

    def step(self, k=4, tags=None):
        num_tokens = super().step(k, tags)
        self.outbox.send_prompts(self.pool.replicas, self.world.now)
        return num_tokens
