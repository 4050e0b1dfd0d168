"""Simulated engines and replicas, to which anything may happen while they answer and forget.

Each answer has tokens of its own, so any token tells whose text it is, and how old.
"""

import copy
import itertools
import math
import random
from typing import NamedTuple

from starsd_vllm.client.control import ForgetOrder
from starsd_vllm.protocol import codec
from starsd_vllm.protocol.chunks import read_batch
from starsd_vllm.protocol.messages import VERSION, Pause, Sync
from starsd_vllm.protocol.scopes import digest
from starsd_vllm.protocol.tokens import unpack
from tests.support import simulation
from tests.support.simulation import World

SCOPE, CUSTOMERS = "a", (None, None, "x", "y")
TICK_S = 0.5  # as often as an idle engine is tended
FIRST_ID, ANSWER_LEN, CHUNK = 1000, 24, 6
LATE_S = 0.1  # the service's upkeep comes that often


class Answer(NamedTuple):
    tokens: list[int]
    customer: str | None
    began_at: float


class Replica(World):
    is_down, is_listed = False, True

    def come_back(self, with_state):
        saved = self.core.memory.contents()
        self.restart()
        self.is_down = self.paused = False
        if with_state:
            self.core.memory.restore(saved, self.now)

    def text(self):
        texts = self.core.memory.contents().texts
        return {token for _, pieces in texts for piece in pieces for token in unpack(piece.tokens)}


class Wire(simulation.Wire):
    def __init__(self, world, network):
        self._network, self.up = network, ()
        super().__init__(world)

    def is_connected(self):
        return not (self.world.is_down or self._network.is_cut_off)

    def send(self, frame, parts=()):
        message = codec.decode_from_engine(frame)
        for batch in (message.live, message.backlog) if isinstance(message, Sync) else ():
            for chunk in read_batch(batch, 0, -math.inf, math.inf):
                self._network.fleet.check(unpack(chunk.tokens), "passed on")
        return self.is_connected() and super().send(frame, parts)

    def carry(self, queue, frame):
        self.delay_s = self._network.delay_s
        if self.is_connected():
            super().carry(queue, frame)

    def reset(self):
        """What a frozen replica's socket has taken in is still read, once it wakes."""
        if self.up and self.world.paused:
            self.world.wires.append(copy.copy(self))
        super().reset()


class Network(simulation.Network):
    is_cut_off, delay_s = False, 0.0001
    TICK_S = 0.005

    def __init__(self, fleet):
        super().__init__(fleet.replicas)
        self.fleet = fleet

    def addresses(self, now):
        listed = {f"sim-{i}": (each,) for i, each in enumerate(self.worlds) if each.is_listed}
        self.listed = self.listed if self.listed == listed else listed
        return self.listed

    def connect(self, addresses):
        return Wire(addresses[0], self)


class Operator(Network):
    """The fleet goes on while the command waits."""

    def wait(self, wires, timeout_s):
        if wires:
            super().wait(wires, timeout_s)
        if not any(wire.has_frame() for wire in wires):
            self.fleet.tick()


class Engine(simulation.Engine):
    is_frozen = False

    def __init__(self, fleet):
        self.in_flight = {}
        options = {"scope": SCOPE, "ngram": False, "timeout_ms": 20, "min_confidence": 0}
        super().__init__(*fleet.replicas, network=Network(fleet), **options)

    def tend(self):
        super().tend()
        for chunk in self.mirror.log.oldest_first():
            self.network.fleet.check(unpack(chunk.tokens), "held by an engine")


class Fleet:
    def __init__(self, seed, max_age_s=None):
        self.rng, self.max_age_s = random.Random(seed), max_age_s
        self.replicas = [Replica(memory_only=True, memory_max_age=max_age_s) for _ in range(2)]
        self.answers, self.forgotten_at = [], {}
        self.num_recalled = self.num_asked_in_vain = 0
        self._ids, self._repairs = itertools.count(FIRST_ID, ANSWER_LEN), []
        self._steady = None  # a replica to which nothing may happen
        self.engines = [Engine(self) for _ in range(3)]

    @property
    def now(self):
        return self.replicas[0].now

    def run(self, seconds):
        for _ in range(int(seconds / TICK_S)):
            self.tick()

    def tick(self):
        for repair in [each for each in self._repairs if each[0] <= self.now]:
            self._repairs.remove(repair)
            repair[1]()
        if self.rng.random() < 0.06:
            self.rng.choice([self._hit_engine, self._hit_replica])()
        for engine in self.engines:
            if not engine.is_frozen:
                self.rng.choices([self._write, self._ask, Engine.tend], [1, 1, 5])[0](engine)
        end = self.now + TICK_S
        for replica in self.replicas:
            replica.run_until(end)

    def forget(self, name, behind_a_replicas_back=False):
        """Return whether the command exits with 0."""
        if behind_a_replicas_back:
            self._mend_all()
            self._steady, away = self.replicas
            away.is_down, away.is_listed = True, False
        began_at = self.now
        command = ForgetOrder(Operator(self), digest(name), int(began_at * 1e9), lambda: self.now)
        if succeeds := not (command.begin(5).problems or command.wait(5, float).problems):
            self.forgotten_at[name] = began_at
            for replica in self.replicas:
                if replica.is_listed:
                    self.check(replica.text(), "held")
        if behind_a_replicas_back:
            away.come_back(with_state=True)
            away.is_listed = True
            self.engines[0] = Engine(self)  # which has never heard of it
            self._ask_everything(self.engines[0])
            self.run(3)
            self._steady = None
        for engine in self.engines:
            engine.is_frozen = False
            self._ask_everything(engine)
        return succeeds

    def is_gone(self, token):
        if not FIRST_ID <= token < FIRST_ID + len(self.answers) * ANSWER_LEN:
            return False
        _, customer, began_at = self.answers[(token - FIRST_ID) // ANSWER_LEN]
        is_old = self.max_age_s and began_at < self.now - self.max_age_s - LATE_S
        return is_old or began_at < max(self.forgotten_at.get(n, 0) for n in (SCOPE, customer))

    def check(self, tokens, verb):
        gone = [self.answers[(t - FIRST_ID) // ANSWER_LEN] for t in tokens if self.is_gone(t)]
        assert not gone, f"{verb} at {self.now:.1f}: {gone[0]}, after {self.forgotten_at}"

    def _write(self, engine):
        """An answer takes several steps, and some take minutes."""
        if not engine.in_flight or self.rng.random() < 0.3:
            first = next(self._ids)
            answer = Answer(
                [*range(first, first + ANSWER_LEN)], self.rng.choice(CUSTOMERS), self.now
            )
            self.answers.append(answer)
            engine.in_flight[first] = answer
            engine.open(first, [1], scope=answer.customer)
        tag = self.rng.choice([*engine.in_flight, *[max(engine.in_flight)] * 8])
        chunk = engine.in_flight[tag].tokens[len(engine.histories[tag]) - 1 :][:CHUNK]
        self.check(engine.say_each({tag: chunk})[tag], "drafted")
        if len(engine.histories[tag]) > ANSWER_LEN:
            engine.release(tag)
            del engine.in_flight[tag]

    def _ask(self, engine, answer=None):
        if answer := answer or (self.answers and self.rng.choice(self.answers[-40:])):
            start = self.rng.choice([0, 12])
            engine.open("question", answer.tokens[start : start + 2], scope=answer.customer)
            self.check(draft := engine.say("question", []), "drafted")
            engine.release("question")
            self.num_recalled += bool(draft)
            self.num_asked_in_vain += self.is_gone(answer.tokens[start + 2])

    def _ask_everything(self, engine):
        gone = [answer for answer in self.answers if self.is_gone(answer.tokens[2])]
        for answer in gone[-12:]:
            self._ask(engine, answer)

    def _later(self, seconds, repair):
        self._repairs.append((self.now + self.rng.choice(seconds), repair))

    def _mend_all(self):
        while self._repairs:
            self._repairs.pop()[1]()

    def _hit_engine(self):
        engine = self.engines[at := self.rng.randrange(len(self.engines))]
        target, name, value, usual = self.rng.choice(
            [
                (engine, "is_frozen", True, False),
                (engine.network, "is_cut_off", True, False),
                (engine.network, "delay_s", 1.2, 0.0001),
                (None, "restart", None, None),
            ]
        )
        if target is None:
            self.engines[at] = Engine(self)
        else:
            setattr(target, name, value)
            self._later([2, 20, 70, 150], lambda: setattr(target, name, usual))

    def _hit_replica(self):
        replica = self.rng.choice(self.replicas)
        if self._steady or replica.is_down or replica.paused:
            return
        fault = self.rng.choice(["freeze", "crash", "restart", "pause"])
        if fault == "pause":
            self._order_pause(replica, True)
            self._later([2, 10], lambda: self._order_pause(replica, False))
        elif fault == "freeze":
            replica.paused = True
            self._later([1, 2, 8, 30], lambda: setattr(replica, "paused", False))
        else:
            replica.is_down = True
            self._later([0, 2, 20], lambda: replica.come_back(with_state=fault == "restart"))

    def _order_pause(self, replica, paused):
        replica.core.receive(b"control", "", [codec.encode(Pause(VERSION, paused))], self.now)
