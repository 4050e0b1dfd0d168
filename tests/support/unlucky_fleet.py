"""Simulated engines and replicas, to which anything may happen while they answer and forget.

Each answer has tokens of its own, so any token tells whose text it is, and how old.
"""

import copy
import itertools
import math
import random
from collections import Counter
from typing import NamedTuple

from starsd_vllm import StarSDError
from starsd_vllm.client.control import WAIT_S, ForgetOrder, Loader
from starsd_vllm.client.retention import WallClock
from starsd_vllm.evaluate.conversation import Conversation, Provenance, Turn
from starsd_vllm.evaluate.logs.reader import Logs
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.seeding import Seeding
from starsd_vllm.protocol import codec
from starsd_vllm.protocol.chunks import read_batch
from starsd_vllm.protocol.messages import VERSION, Pause, Sync
from starsd_vllm.protocol.scopes import digest, salt_digest
from starsd_vllm.protocol.tokens import pack, unpack
from tests.support import simulation
from tests.support.simulation import World

SCOPE = "a"
SALT = "s"
# The fields by which a request is known.
CUSTOMERS = ({}, {}, {"scope": "x"}, {"scope": "y"}, {"cache_salt": SALT})
EPOCH_S = 1e6  # A right wall clock is this far ahead of the simulation's.
TICK_S = 0.5  # as often as an idle engine is tended
FIRST_ID = 1000
ANSWER_LEN = 24
CHUNK = 6
LATE_S = 0.1  # the service's upkeep comes that often
SAVE_S = 5.0
# The slowest link takes 1.2 s each way, and a time may cross it twice.
UNCERTAIN_S = 5.0


class Answer(NamedTuple):
    tokens: list[int]
    customer: dict[str, str]
    began_at: float

    @property
    def names(self):
        return {SCOPE, *self.customer.values()}

    @property
    def request(self):
        return {"scope": self.customer.get("scope"), "salt": self.customer.get("cache_salt")}


class Promise(NamedTuple):
    name: str
    began_at: float
    holds_from: float


class Traffic(list):
    @property
    def num_turns(self):
        return len(self)


class Replica(World):
    """With a `folder`, it is its own saver, and its disk is a variable."""

    is_down = False
    is_listed = True
    wall_offset_s = EPOCH_S

    def __init__(self, folder, **options):
        self.folder = folder
        self.disk = None
        self.saved_at = 0.0
        super().__init__(**options)

    def restart(self):
        super().restart()
        self.is_down = self.paused = False
        if self.folder:
            self.core.saver = self
            self.core.forgetting.folder = self.folder
        if self.disk:
            self.core.memory.restore(self.disk, self.now)

    def save(self):
        memory = self.core.memory
        self.disk = memory.contents().set_back(memory.offset_s - self.wall_offset_s)
        self.saved_at = self.now

    def when_saved(self, waiter, only_erasures):
        self.save()
        waiter("")

    def run_until(self, end, stop=lambda: False):
        super().run_until(end, stop)
        if self.folder and not self.is_down and self.now > self.saved_at + SAVE_S:
            self.save()

    def text(self):
        texts = self.core.memory.contents().texts
        return {token for _, pieces in texts for piece in pieces for token in unpack(piece.tokens)}


class Wire(simulation.Wire):
    def __init__(self, world, network):
        self._network = network
        self.up = ()
        super().__init__(world)

    def is_connected(self):
        return not (self.world.is_down or self._network.is_cut_off)

    def send(self, frame, parts=()):
        message = codec.decode_from_engine(frame)
        for batch in (message.live, message.backlog) if isinstance(message, Sync) else ():
            for chunk in read_batch(batch, 0, -math.inf, math.inf):
                self._network.fleet.check(unpack(chunk.tokens), "passed on")
        return self.is_connected() and super().send(frame, parts)

    def carry(self, queue, frames):
        self.delay_s = self._network.delay_s
        if self.is_connected():
            super().carry(queue, frames)

    def reset(self):
        """What a frozen replica's socket has taken in is still read, once it wakes."""
        if self.up and self.world.paused:
            self.world.wires.append(copy.copy(self))
        super().reset()


class Network(simulation.Network):
    is_cut_off = False
    delay_s = 0.0001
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
    wall_offset_s = EPOCH_S

    def __init__(self, fleet):
        self.in_flight = {}
        options = {"scope": SCOPE, "ngram": False, "timeout_ms": 20, "min_confidence": 0}
        super().__init__(*fleet.replicas, network=Network(fleet), **options)

    def tend(self):
        super().tend()
        for chunk in self.local_log.log.oldest_first():
            self.network.fleet.check(unpack(chunk.tokens), "held by an engine")


class Fleet:
    """With `right_clocks`, it also checks that no replica erases what no order has named."""

    def __init__(self, seed, max_age_s=None, num_saving=2, right_clocks=True):
        self.rng = random.Random(seed)
        self.max_age_s = max_age_s
        self.right_clocks = right_clocks
        self._folders = (b"%06d" % number for number in itertools.count())
        folders = [next(self._folders) if at < num_saving else b"" for at in range(2)]
        self.replicas = [Replica(f, memory_only=True, memory_max_age=max_age_s) for f in folders]
        self.answers = []
        self.promises = []  # of the commands that have exited with 0
        self.counts = Counter()  # of what has happened, so that a test can see that it did
        self._last_order_at = {}  # by name, whatever came of it
        self._held = {}  # each running replica's text, after the last tick
        self._untimed = set()  # the tokens that were loaded without a time
        self._gone = []  # the folders that have been deleted
        self._repairs = []
        self._is_calm = False  # Nothing new may then go wrong.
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
        if self.rng.random() < 0.06 and not self._is_calm:
            self.rng.choice([self._hit_engine, self._hit_replica])()
        if self.rng.random() < 0.02 and not self.right_clocks:
            self._step_clock()
        for engine in self.engines:
            if not engine.is_frozen:
                self.rng.choices([self._write, self._ask, Engine.tend], [1, 1, 5])[0](engine)
        end = self.now + TICK_S
        for replica in self.replicas:
            replica.run_until(end)
        if self.right_clocks and not self.max_age_s:
            self._check_losses()

    def forget(self, name, waits=True):
        """Return why the command exits with 1, or else nothing."""
        began_at = self.now
        number = int((began_at + self._operators_offset_s()) * 1e9)
        digested = salt_digest(name) if name == SALT else digest(name)
        self._last_order_at[name] = math.inf
        command = ForgetOrder(Operator(self), digested, number, lambda: self.now, self._gone)
        failures = command.begin(5).failures(waits=waits)
        if waits and not failures:
            failures = command.wait(5, float).failures(waits=True)
        # A frozen replica may read a failed command's order much later, and date it from then.
        self._last_order_at[name] = self.now + 30 if failures else began_at
        if not failures:
            self.counts["forgotten" if waits else "forgotten with no wait"] += 1
            self.promises.append(Promise(name, began_at, self.now + (0 if waits else WAIT_S)))
            for replica in self.replicas:
                if replica.is_listed:
                    self.check(replica.text(), "held")
        for engine in self.engines if waits else ():
            engine.is_frozen = False
            self._ask_everything(engine)
        return failures

    def forget_with_no_wait(self, name):
        """An engine is stalled, and every replica restarts as soon as the command has ended."""
        self._calm_down()
        stalled = self.engines[0]
        stalled.is_frozen = True
        failures = self.forget(name, waits=False)
        self.engines[1:] = []
        for replica in self.replicas:
            replica.restart()
        self.run(2)
        stalled.is_frozen = False
        self.engines += [Engine(self) for _ in range(2)]
        self._is_calm = False
        self.run(WAIT_S + 1)
        self._ask_everything(stalled)
        return failures

    def forget_while_one_is_stopped(self, name):
        """Return the failures of the command, before the operator says that the folder is gone."""
        self._calm_down()
        stopped, running = self.replicas
        stopped.is_down = True
        stopped.is_listed = False
        failures = self.forget(name)
        if failures:
            self._gone.append(stopped.folder)
            assert not self.forget(name)
            stopped.folder = next(self._folders)
            stopped.disk = None
        # It starts first, and meets only engines that have never heard of the order.
        running.is_down = True
        stopped.is_listed = True
        stopped.restart()
        informed = self.engines
        self.engines = []
        self.engines = [Engine(self)]
        self.run(4)
        self._ask_everything(self.engines[0])
        running.restart()
        self.engines = informed
        self.run(3)
        self._is_calm = False
        return failures

    def load(self):
        """Load a log of earlier answers and of a new one. If that succeeds, kill the replicas."""
        new = self._new_answer()
        # Only a disk is sure to remember an order.
        earlier = self.answers[:-1] if self.replicas[0].folder else []
        traffic = Traffic()
        for answer in [*self.rng.sample(earlier, min(len(earlier), 30)), new]:
            provenance = Provenance(began_at=answer.began_at + EPOCH_S)
            if answer is not new and self.rng.random() < 0.2:
                provenance = Provenance()
                self._untimed.update(answer.tokens)
            turn = Turn(pack([1]), [pack(answer.tokens)], answer.customer, provenance)
            traffic.append(Conversation.of([turn]))
        seeding = Seeding(logs := Logs({"": traffic}), EvalOptions(scope=SCOPE))
        offset_s = self._operators_offset_s()
        hello = self.engines[0].hello()
        loader = Loader(Operator(self), hello, 5, lambda: self.now, WallClock(lambda: offset_s))
        try:
            cutoffs = loader.connect()
            chunks = list(seeding.chunks(cutoffs, self.now, self.now + offset_s))
            loader.send(chunks, float)
            loader.save()
        except StarSDError:
            return
        finally:
            loader.close()
        self.counts["loaded"] += len(chunks)
        self.counts["kept out"] += logs.skipped.total()
        for replica in self.replicas:
            if replica.folder:
                replica.restart()
                is_named = self._may_be_erased(new.tokens[0])
                assert is_named or not self.right_clocks or set(new.tokens) <= replica.text()
            self.check(replica.text(), "loaded")

    def is_gone(self, token):
        answer = self._answer_of(token)
        if answer is None:
            return False
        if self.max_age_s and answer.began_at < self.now - self.max_age_s - LATE_S:
            return True
        return any(
            name in answer.names and answer.began_at < began_at and self.now >= holds_from
            for name, began_at, holds_from in self.promises
        )

    def check(self, tokens, verb):
        gone = [self._answer_of(token) for token in tokens if self.is_gone(token)]
        assert not gone, f"{verb} at {self.now:.1f}: {gone[0]}, after {self.promises}"

    def _answer_of(self, token):
        at = (token - FIRST_ID) // ANSWER_LEN
        return self.answers[at] if 0 <= at < len(self.answers) else None

    def _new_answer(self):
        first = FIRST_ID + len(self.answers) * ANSWER_LEN
        tokens = list(range(first, first + ANSWER_LEN))
        self.answers.append(Answer(tokens, self.rng.choice(CUSTOMERS), self.now))
        return self.answers[-1]

    def _may_be_erased(self, token):
        answer = self._answer_of(token)
        if answer is None:
            return True
        ordered_at = max(self._last_order_at.get(name, -math.inf) for name in answer.names)
        if token in self._untimed:
            return ordered_at > -math.inf
        return answer.began_at < ordered_at + UNCERTAIN_S

    def _check_losses(self):
        held = {replica.core: replica.text() for replica in self.replicas}
        for core in held.keys() & self._held.keys():
            lost = [t for t in self._held[core] - held[core] if not self._may_be_erased(t)]
            assert not lost, f"lost at {self.now:.1f}: {self._answer_of(lost[0])}"
        self._held = held

    def _operators_offset_s(self):
        return EPOCH_S + (0 if self.right_clocks else self.rng.choice([-3600, 0, 3600]))

    def _write(self, engine):
        """An answer takes several steps, and some take minutes."""
        if not engine.in_flight or self.rng.random() < 0.3:
            answer = self._new_answer()
            engine.in_flight[answer.tokens[0]] = answer
            engine.open(answer.tokens[0], [1], **answer.request)
        tag = self.rng.choice([*engine.in_flight, *[max(engine.in_flight)] * 8])
        chunk = engine.in_flight[tag].tokens[len(engine.histories[tag]) - 1 :][:CHUNK]
        self.check(engine.say_each({tag: chunk})[tag], "drafted")
        if len(engine.histories[tag]) > ANSWER_LEN:
            engine.release(tag)
            del engine.in_flight[tag]

    def _ask(self, engine, answer=None):
        if answer := answer or (self.answers and self.rng.choice(self.answers[-40:])):
            start = self.rng.choice([0, 12])
            engine.open("question", answer.tokens[start : start + 2], **answer.request)
            self.check(draft := engine.say("question", []), "drafted")
            engine.release("question")
            self.counts["recalled"] += bool(draft)
            self.counts["asked in vain"] += self.is_gone(answer.tokens[start + 2])

    def _ask_everything(self, engine):
        gone = [answer for answer in self.answers if self.is_gone(answer.tokens[2])]
        for answer in gone[-12:]:
            self._ask(engine, answer)

    def _later(self, seconds, repair):
        self._repairs.append((self.now + self.rng.choice(seconds), repair))

    def _calm_down(self):
        self._is_calm = True
        while self._repairs:
            self._repairs.pop()[1]()
        self.run(6)

    def _step_clock(self):
        """One machine's wall clock is an hour wrong, for a second or for minutes."""
        machines = self.replicas + self.engines
        if all(each.wall_offset_s == EPOCH_S for each in machines):
            machine = self.rng.choice(machines)
            machine.wall_offset_s += self.rng.choice([-3600, 3600])
            self._later([1, 20, 150], lambda: setattr(machine, "wall_offset_s", EPOCH_S))
            self.counts["clock steps"] += 1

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
        if replica.is_down or replica.paused:
            return
        fault = self.rng.choice(["freeze", "crash", "stop", "pause"])
        if fault == "pause":
            self._order_pause(replica, True)
            self._later([2, 10], lambda: self._order_pause(replica, False))
        elif fault == "freeze":
            replica.paused = True
            self._later([1, 2, 8, 30], lambda: setattr(replica, "paused", False))
        else:
            if fault == "stop" and replica.folder:
                replica.save()
            replica.is_down = True
            self._later([0, 2, 20], replica.restart)

    def _order_pause(self, replica, paused):
        replica.core.receive(b"control", "", [codec.encode(Pause(VERSION, paused))], self.now)
