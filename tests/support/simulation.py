"""The simulator's service and network, with faults, and with a clock that a test moves itself."""

import random
from collections import deque
from types import SimpleNamespace
from unittest import mock

import numpy as np

from starsd_vllm.client.link import hello_of
from starsd_vllm.client.live_gain import Alone, GainSampler
from starsd_vllm.client.local_log import LocalLog
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.pool import Pool
from starsd_vllm.client.retention import Lease, Retention, WallClock
from starsd_vllm.client.session import Admission, Ending, Session, owner_and_access
from starsd_vllm.client.stepper import Stepper
from starsd_vllm.cost import Cost
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.index import Labels
from starsd_vllm.evaluate.simulator import network as simulated
from starsd_vllm.memory.log import MIN_CAPACITY
from starsd_vllm.protocol import codec
from starsd_vllm.protocol.messages import VERSION, Forget
from starsd_vllm.protocol.scopes import digest, salt_digest
from starsd_vllm.protocol.tokens import pack, unpack
from starsd_vllm.service import core as service_core
from starsd_vllm.service.options import ServiceOptions
from tests.support import toy
from tests.support.watched import WatchedModelSource

EXACT = {"ngram": False, "min_confidence": 0, "timeout_ms": 60_000}


def _raise_again(error):
    raise error


class World(simulated.SimulatedService):
    """A pass takes `token_s` for each token, and for `break_even` more.

    With `overlaps`, the service takes messages during a pass, as it does on a GPU. An exception
    that the service would survive fails the test, unless the world `survives` it too.
    """

    wall_offset_s = 0.0  # The wall clock, which it reads at each start, is this far ahead.

    def __init__(
        self,
        *,
        token_s=0.0004,
        break_even=12,
        context_s=0.0,
        pair_s=0.0,
        model=(),
        overlaps=False,
        survives=False,
        **options,
    ):
        super().__init__()
        self.now = 1.0
        self.paused = False
        self.passes = []  # the engine of each session of each pass
        name = None if options.get("memory_only") else "toy"
        self._options = ServiceOptions(model=name, **options)
        self._model = dict(model)
        self.checks_cells = self._model.pop("check", True)
        self.token_s = token_s
        self.fixed_s = break_even * token_s
        self.context_s = context_s  # for each token of a row's context
        self.pair_s = pair_s  # the same for each of the row's tokens, if that takes longer
        self._overlaps = overlaps
        self._survives = survives
        self.restart()

    def monotonic(self):
        return self.now

    @property
    def totals(self):
        return SimpleNamespace(**self.core.all_totals())

    @property
    def sessions(self):
        """Of its last model."""
        return self.core.device.models[self._options.model_names[-1]].sessions

    def load(self, options, **model):
        self.model = toy.ToyModel(**model)
        return WatchedModelSource(self.model, toy.VOCABULARY, options)

    def restart(self):
        cost = Cost(self.fixed_s, self.token_s, self.context_s, pair_s=self.pair_s)
        self.pass_ends_at = 0
        sources = {}
        for options in self._options.for_each_model():
            self.source = sources[options.model] = self.load(options, cost=cost, **self._model)
            self.source.world = self
        self.core = service_core.Core(sources, self._options, self.wall_offset_s)
        for wire in self.wires:
            wire.reset()

    def forget(self, name, tenant=""):
        """As the first round of `starsd control forget` does."""
        name = digest(name) if isinstance(name, str) else name
        order = Forget(VERSION, name, int(self.now * 1e9))
        self.core.receive(b"control", tenant, [codec.encode(order)], self.now)

    def note_pass(self, slots, lengths, contexts):
        """Each session has a number of tokens and a context."""
        self.passes.append([self.core._running.sessions.engine_by_slot[slot] for slot in slots])
        attention_s = float(contexts @ np.maximum(self.context_s, lengths * self.pair_s))
        self.pass_ends_at = (
            self.now + self.fixed_s + int(lengths.sum()) * self.token_s + attention_s
        )

    def run_until(self, end, stop=lambda: False):
        describe = service_core.without_text if self._survives else _raise_again
        with mock.patch.object(service_core, "without_text", describe):
            while True:
                self._turn()
                if self.now >= end or stop():
                    return
                times = [q[0][0] for wire in self.wires for q in (wire.up, wire.down) if q]
                self.now = min([end, *(t for t in (*times, self.pass_ends_at) if t > self.now)])

    def sleep(self, seconds):
        self.run_until(self.now + seconds)

    def _turn(self, may_launch=True):
        if self.paused or (self.pass_ends_at > self.now and not self._overlaps):
            return
        self.turn(may_launch=may_launch)

    def launch(self):
        has_work = super().launch()
        assert has_work or not self.core.device.busy().any(), (
            "the service would sleep with work to do"
        )
        return has_work

    def check_accounts(self):
        sessions = self.sessions
        engines = self.core.registry.all_engines()
        self.source.check_accounts(set(sessions.engine_by_slot))
        assert {slot: e for e in engines for slot in e.slots.values()} == sessions.engine_by_slot
        awaited = np.flatnonzero(self.source.state.statuses["awaited"][:4096])
        assert {slot for e in sessions.waiting for slot in e.awaited} == set(awaited)


class Wire(simulated.Wire):
    """`faults` holds what happens to the next messages, in either direction."""

    def __init__(self, world, delay_s=0.0001, tenant=""):
        super().__init__(world, delay_s, tenant)
        self.world = world
        self.faults = deque()
        self.bytes_sent = 0
        self.parts = {}  # the raw frames that have followed each message

    def carry(self, queue, frames):
        fault = self.faults.popleft() if self.faults else None
        arrival = self.world.now + self.delay_s + (0.7 if fault == "late" else 0)
        queue.extend([(arrival, frames)] * {"lost": 0, "repeated": 2}.get(fault, 1))

    def send(self, frame, parts=()):
        self.bytes_sent += len(frame) + sum(map(len, parts))
        self.parts[frame] = parts
        return super().send(frame, parts)


class Network:
    """Worlds by label. They keep to one clock, to within a tick."""

    TICK_S = 0.0005

    def __init__(self, worlds, *wire_options):
        self.worlds = list(worlds)
        self.listed = {f"sim-{i}": (world,) for i, world in enumerate(worlds)}
        self.listed_once = dict(self.listed)
        self.unresolved = []
        self._wire_options = wire_options

    def addresses(self, now):
        return self.listed

    def connect(self, addresses):
        return Wire(*addresses, *self._wire_options)

    def wait(self, wires, timeout_s):
        first, *others = self.worlds
        end = first.now + max(timeout_s, 1e-9)
        ticks = others and wires

        def has_frame():
            return any(wire.has_frame() for wire in wires)

        while first.now < end:
            first.run_until(min(end, first.now + self.TICK_S) if ticks else end, has_frame)
            for world in others:
                world.run_until(first.now)
            if has_frame():
                return


class Engine:
    """Requests with the toy target, through the client's own stepper."""

    wall_offset_s = 0.0
    attachments_for = None

    def __init__(
        self,
        *worlds,
        delay_s=0.0001,
        tenant="",
        seed=0,
        acceptance=0.75,
        num_in_lockstep=1,
        vocabulary=toy.VOCABULARY,
        has_drafter=True,
        vocab_size=1 << 20,
        sample_size=0,
        spelling=None,
        network=None,
        **options,
    ):
        world = worlds[0]
        self.world = world
        self.rng = random.Random(seed)
        self.acceptance = acceptance
        self.network = network or Network(worlds, delay_s, tenant)
        self.vocabulary = vocabulary
        self.options = options = ClientOptions(**{"name": "sim", **options})
        self.local_log = None
        if options.scope:
            capacity = min(MIN_CAPACITY, options.memory_tokens)
            answers = AnswerIndex(capacity, Labels(world.now, b"%d" % seed))
            retention = Retention(options.scope, Lease(), WallClock(lambda: self.wall_offset_s))
            self.local_log = LocalLog(retention, answers, options.memory_tokens)
        self.pool = Pool(
            self.network, self.hello(), random.Random(seed), self.local_log, self.attachments_for
        )
        alone = Alone(options, vocab_size, world.now) if sample_size else None
        self.stepper = Stepper(
            options,
            self.pool,
            lambda: world.now,
            drafter=Drafter(vocab_size) if has_drafter else None,
            num_in_lockstep=num_in_lockstep,
            gain_sampler=GainSampler(sample_size, alone),
            spelling=spelling,
        )
        self.counters = self.stepper.counters
        self.sessions = {}
        self.histories = {}
        self.drafts = {}
        for _ in range(2 + bool(options.scope)):
            self.pool.poll(world.now)
            self.sleep(2 * delay_s + 0.1)
        self.catch_up()
        self.replica = self.pool.replicas[0]
        self.wire = self.replica.link.transport

    def hello(self):
        return hello_of(self.options, self.vocabulary)

    def sleep(self, seconds):
        self.network.wait([], seconds)

    def catch_up(self):
        """As `wait_ready` does."""
        self.stepper.take_guesses()
        self.pool.catch_up(self.world.now + 0.05, lambda: self.world.now)

    def tend(self):
        """As the `IdlePoller` does."""
        self.stepper.take_guesses()
        return self.stepper.tend()

    def open(
        self,
        tag,
        prompt,
        num_cached=0,
        scope=None,
        lora=None,
        salt=None,
        store=True,
        seed=None,
        **ending,
    ):
        self.release(tag)
        if isinstance(prompt, int):
            prompt = [self.rng.randrange(toy.VOCAB_SIZE) for _ in range(prompt)]
        adapter = digest(lora) if lora else b""
        owner, access = owner_and_access(scope, salt_digest(salt), adapter, stores=store)
        temperature = 0.0 if seed is None else 1.0
        request = Admission(
            num_cached, temperature, access, len(prompt), owner, Ending(**ending), seed=seed
        )
        self.sessions[tag] = Session(bytearray(pack(prompt)), request)
        self.histories[tag] = list(prompt)
        self.drafts[tag] = []
        self.stepper.open(self.sessions[tag])

    def release(self, tag):
        if tag in self.sessions:
            self.stepper.release([self.sessions.pop(tag)])
            del self.histories[tag], self.drafts[tag]

    def commit(self, tag, tokens):
        self.histories[tag] += tokens

    def step(self, k=4, tags=None):
        """Verify the last drafts, and get the next. Return the number of tokens committed."""
        new = {}
        for tag in self.sessions if tags is None else tags:
            new[tag] = toy.verify(self.histories[tag], self.drafts[tag], self.rng, self.acceptance)
            self.commit(tag, new[tag])
        self.stepper.step({self.sessions[tag]: pack(tokens) for tag, tokens in new.items()}, k)
        self.drafts.update({tag: unpack(self.sessions[tag].draft) for tag in new})
        return sum(map(len, new.values()))

    def say(self, tag, tokens, k=4):
        """Commit these tokens, and return the next draft."""
        return self.say_each({tag: list(tokens)}, k)[tag]

    def say_each(self, new, k=4):
        for tag, tokens in new.items():
            self.commit(tag, tokens)
        self.stepper.step({self.sessions[tag]: pack(tokens) for tag, tokens in new.items()}, k)
        self.drafts.update({tag: unpack(self.sessions[tag].draft) for tag in new})
        return self.drafts

    def answer(self, tokens, prompt=(1, 2, 3), k=4, **request):
        """A whole request of one step. Return its draft."""
        self.open("whole", prompt, **request)
        draft = self.say("whole", tokens, k)
        self.release("whole")
        self.sleep(0.01)
        return draft

    def rate(self, verify_s, steps, k=4):
        """Tokens a second."""
        start = self.world.now
        tokens = 0
        for _ in range(steps):
            tokens += self.step(k)
            self.sleep(verify_s)
        return tokens / (self.world.now - start)

    def has_exact_drafts(self, k=4):
        return all(self.drafts[tag] == toy.continuation(h, k) for tag, h in self.histories.items())
