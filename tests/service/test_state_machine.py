"""Clients and a service in memory, through lost, late and repeated messages and restarts."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.support import toy
from tests.support.simulation import Engine, World

engines = st.integers(0, 1)
tags = st.integers(0, 2)
TIMEOUT_S = 0.5


class Fleet(RuleBasedStateMachine):
    @initialize(
        num_slots=st.sampled_from([1, 3, 6, 6]),
        is_recurrent=st.booleans(),
        max_len=st.sampled_from([64, 96, 320]),
        overlaps=st.booleans(),
        max_num_seqs=st.sampled_from([1, 3, 64]),
        max_num_batched_tokens=st.sampled_from([7, 128]),
        lookahead=st.booleans(),
    )
    def start(self, **options):
        names = ("num_slots", "is_recurrent", "max_len")
        model = {name: options.pop(name) for name in names}
        self.world = World(model=model, token_s=1e-5, session_timeout_s=10, **options)
        self.engines = [
            Engine(self.world, ngram=False, min_confidence=0, timeout_ms=1000 * TIMEOUT_S),
            Engine(self.world, ngram=False, seed=1),
        ]
        self.last_history = [1]
        self.is_healthy = model["num_slots"] == 6  # until the first fault
        for engine in self.engines:
            engine.open(0, 40)

    @rule(engine=engines, tag=tags, length=st.integers(1, 200))
    def open(self, engine, tag, length):
        self.engines[engine].open(tag, length)

    @rule(engine=engines, tag=tags, more=st.integers(0, 30))
    def open_next_turn(self, engine, tag, more):
        prompt = self.last_history + list(range(more))
        self.engines[engine].open(tag, prompt, num_cached=len(self.last_history))

    @rule(engine=engines, tag=tags)
    def release(self, engine, tag):
        self.engines[engine].release(tag)

    @rule(
        engine=engines,
        k=st.integers(0, 10),
        verify_s=st.sampled_from([0, 0.0003, 0.05]),
        steps=st.integers(1, 8),
    )
    def generate(self, engine, k, verify_s, steps):
        engine = self.engines[engine]
        for _ in range(steps):
            started = self.world.now
            engine.step(k)
            limit_s = 1.0 if engine.options.timeout_ms == "auto" else TIMEOUT_S
            assert self.world.now - started <= limit_s + 1e-6
            for tag, history in engine.histories.items():
                draft = engine.drafts[tag]
                assert draft == toy.continuation(history, k)[: len(draft)]
                if self.is_healthy and engine is self.engines[0]:
                    assert len(draft) == min(k, self.world.source.max_len // 8)
                self.last_history = list(history)
            self.world.sleep(verify_s)

    @rule(engine=engines, faults=st.lists(st.sampled_from(["lost", "late", "repeated", None])))
    def spoil_frames(self, engine, faults):
        self.engines[engine].wire.faults.extend(faults)
        self.is_healthy &= not any(faults)

    @rule(engine=engines)
    def drop_connection(self, engine):
        self.engines[engine].wire.reset()
        self.is_healthy = False

    @rule()
    def restart(self):
        self.world.restart()
        self.is_healthy = False

    @rule(paused=st.booleans())
    def pause(self, paused):
        self.world.paused = paused
        self.is_healthy &= not paused

    @rule(seconds=st.sampled_from([0.01, 3, 11, 200]))
    def idle(self, seconds):
        self.world.sleep(seconds)

    @invariant()
    def accounts_balance(self):
        self.world.check_accounts()

    def teardown(self):
        """Once the faults end, drafting recovers by itself, and nothing is left over."""
        if not hasattr(self, "world"):
            return
        self.world.paused = False
        for engine in self.engines:
            engine.wire.faults.clear()
        engine = self.engines[0]
        for tag in range(3):
            engine.release(tag)
        engine.open(0, 30)
        for _ in range(200):
            engine.step()
            if engine.has_exact_drafts():
                break
            self.world.sleep(0.1)
        assert engine.has_exact_drafts()
        self.world.sleep(12)
        self.world.sleep(12)
        assert not self.world.sessions
        assert self.world.source.report().kv_cache_usage_perc == 0


TestFleet = Fleet.TestCase
TestFleet.settings = settings(stateful_step_count=40)
