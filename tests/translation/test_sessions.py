"""Translated sessions, in a simulated service whose model knows the texts by heart."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from starsd_vllm.drafting import noise
from starsd_vllm.protocol.guesses import MARK_ID
from starsd_vllm.protocol.tokens import NO_TOKEN, unpack
from starsd_vllm.protocol.vocabulary import Vocabulary
from tests.support import toy
from tests.support.reciter import (
    BYTES,
    CODE,
    PROSE,
    TEXTS,
    WORLDLY,
    RecitingWorld,
    engine_with,
    ids_of,
    recite,
    small_tokenizer,
)
from tests.support.simulation import EXACT, Engine, World
from tests.support.watched import WatchedModelSource

MODEL = small_tokenizer("model")
TARGET = small_tokenizer("target")
IMAGE = TARGET.token_to_id("<|image|>")
NO_WAITS = {"timeout_ms": 0}

FRAGMENTS = [PROSE[:90], PROSE[150:260], CODE[:70], CODE[120:], WORLDLY[:12], WORLDLY[-28:]]
FRAGMENTS += [" ", "   ", "\n", "\n\n", "7", "1234567", "<think>", "</think>", "</", "think", ">"]
FRAGMENTS += ["<|eot_id|>", "<|image|>"]


def in_steps(world, engine, ids, rng):
    """Commit the ids a few at a time. Each table may have only the target's own ids."""
    at = rng.randrange(1, len(ids) + 1)
    engine.open("a", ids[:at])
    engine.say("a", [])
    while at < len(ids):
        count = rng.choice([1, 1, 2, 3, 5])
        engine.say("a", ids[at : at + count])
        engine.sleep(rng.choice([0, 0.2]))
        at += count
        guessed = set(unpack(engine.sessions["a"].table[2])) - {MARK_ID, NO_TOKEN}
        assert all(id_ < TARGET.get_vocab_size() for id_ in guessed)
    engine.sleep(0.2)
    world.check_accounts()
    return world.window()


@settings(max_examples=40)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=7), st.integers(0, 1 << 32))
def test_the_model_reads_the_same_text_however_it_was_split_into_steps(fragments, seed):
    rng = random.Random(seed)
    ids = [id_ for fragment in fragments for id_ in ids_of(TARGET, fragment)]
    text = "".join(fragments).replace("<|image|>", "").replace("<|eot_id|>", "<|im_end|>")
    world = RecitingWorld(model={"max_len": 1024, "is_recurrent": rng.random() < 0.5})
    engine = engine_with(TARGET, world, timeout_ms=rng.choice([0, 60_000]))
    settled = []
    for _ in range(2):
        tokens, num_loose, overhang = in_steps(world, engine, ids, rng)
        read = MODEL.decode(tokens[1:], skip_special_tokens=False)
        assert read.startswith(text)
        assert overhang or read == text
        settled.append(tokens[: len(tokens) - num_loose])
    assert settled[0] == settled[1]


@settings(max_examples=25)
@given(st.lists(st.integers(0, 700) | st.integers(0, NO_TOKEN), min_size=1, max_size=300))
def test_any_ids_give_only_valid_ones(ids):
    """Most are parts of characters, in no order. The short window slides often."""
    world = RecitingWorld(model={"max_len": 64})
    tokens, _, _ = in_steps(world, engine_with(TARGET, world), ids, random.Random(len(ids)))
    assert max(tokens) < MODEL.get_vocab_size()


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_a_model_that_knows_the_text_drafts_it_in_the_targets_tokens(text):
    world = RecitingWorld(model={"max_len": 1024})
    assert recite(engine_with(TARGET, world), ids_of(TARGET, text)) > 3


def test_look_ahead_goes_on_where_the_target_stops_inside_a_guessed_token():
    """The model has whole words, and the target has few of those."""
    ids = ids_of(TARGET, PROSE[:200])
    assert len(ids) > 1.2 * len(ids_of(MODEL, PROSE[:200]))
    world = RecitingWorld()
    assert recite(engine_with(TARGET, world, **NO_WAITS), ids, verify_s=1) > 4.2


def test_a_guess_of_a_longer_word_is_dropped_if_the_target_has_that_word_too():
    world = RecitingWorld(texts=["x = the order ordered"])
    engine = engine_with(TARGET, world)
    assert [len(ids_of(each, " ordered")) for each in (MODEL, TARGET)] == [1, 1]
    engine.open("a", ids_of(TARGET, "x = the order"))
    assert engine.say("a", [])[0] == TARGET.token_to_id("Ġordered")
    engine.say("a", ids_of(TARGET, " order"))
    assert world.window()[2] == 0


def test_a_wait_ends_with_the_draft_even_if_that_makes_fewer_than_k_tokens():
    """Each of the target's tokens takes several of the model's here, which is news at first."""
    world = RecitingWorld()
    engine = engine_with(TARGET, world)
    engine.open("a", ids_of(TARGET, WORLDLY[:3]))
    started = world.now
    assert 0 < len(engine.say("a", [], k=8)) < 8
    assert world.now - started < 1


def test_a_step_with_too_much_text_opens_its_session_again():
    world = RecitingWorld(model={"max_len": 1024})
    engine = engine_with(TARGET, world)
    ids = ids_of(TARGET, WORLDLY * 2 + PROSE)
    engine.open("a", ids[:1])
    count = len(ids_of(TARGET, WORLDLY * 2)) + 9
    assert count < 256 < len(ids_of(MODEL, WORLDLY * 2))
    assert engine.say("a", ids[1:count]) == ids[count : count + 4]


def test_a_prompt_of_nothing_but_an_image_gets_a_session():
    world = RecitingWorld()
    engine = engine_with(TARGET, world)
    engine.open("a", [IMAGE] * 50 + [NO_TOKEN - 1])
    engine.say("a", [])
    assert world.window() == ([MODEL.token_to_id("<|endoftext|>")], 0, 0)


def test_the_next_turn_of_a_chat_reads_only_what_is_new_and_only_if_the_engine_had_it():
    def num_reused(num_cached):
        world = RecitingWorld(model={"max_len": 1024})
        engine = engine_with(TARGET, world)
        engine.answer([], ids_of(TARGET, PROSE))
        engine.answer([], ids_of(TARGET, PROSE + CODE), num_cached=num_cached)
        return world.totals.reused_tokens

    whole = len(ids_of(MODEL, PROSE))
    half = len(ids_of(MODEL, PROSE[:200]))
    assert whole - 6 < num_reused(len(ids_of(TARGET, PROSE))) <= whole
    assert half - 6 < num_reused(len(ids_of(TARGET, PROSE[:200]))) <= half + 1
    assert num_reused(0) == 0


class TestAScope:
    """The model knows nothing and the engine has no drafter, so the service's index drafts."""

    PROMPT = "My secret is a swordfish"

    def world_that_heard(self, step_len, **options):
        world = RecitingWorld(texts=(), **options)
        engine = engine_with(TARGET, world, scope="a")
        ids = ids_of(TARGET, PROSE)
        for tag in range(4):
            engine.open(tag, ids_of(TARGET, self.PROMPT))
        for at in range(0, len(ids), step_len):
            engine.say_each(dict.fromkeys(range(4), ids[at : at + step_len]))
            engine.sleep(0.1)
        for tag in range(4):
            engine.release(tag)
        engine.sleep(1)
        return world

    def reader(self, world, scope="a"):
        return engine_with(TARGET, world, scope=scope, has_drafter=False)

    @pytest.mark.parametrize("step_len", [1, 3, 200])
    def test_its_answers_are_mixed_into_the_models_guesses(self, step_len):
        world = self.world_that_heard(step_len)
        ids = ids_of(TARGET, PROSE)
        assert recite(self.reader(world, scope="b"), ids) < 2 < 3 < recite(self.reader(world), ids)

    def test_no_token_of_a_prompt_enters_its_index(self):
        world = self.world_that_heard(step_len=1)
        scope_log = next(each for each in world.core.memory.scope_logs.values() if each.indexers)
        records, _ = scope_log.indexers["toy"].index._text
        entered = MODEL.decode([int(each) & NO_TOKEN for each in records if each])
        answer = ids_of(MODEL, self.PROMPT + PROSE)[len(ids_of(MODEL, self.PROMPT)) :]
        assert set(entered) <= set(PROSE)
        assert 4 * (len(answer) - 6) < records.astype(bool).sum() <= 4 * len(answer)

    def test_the_tails_of_its_answers_expire_with_them(self):
        world = self.world_that_heard(step_len=3, memory_max_age=60)
        [indexer] = world.core.memory.scope_logs[1].indexers.values()
        assert indexer.index._tails["tokens"].any()
        for _ in range(60):
            world.sleep(1)
        assert not indexer.index._tails["tokens"].any()

    def test_what_is_forgotten_is_guessed_no_more(self):
        world = self.world_that_heard(step_len=3)
        world.forget("a")
        world.sleep(1)
        assert recite(self.reader(world), ids_of(TARGET, PROSE)) < 2


def test_a_prediction_is_followed_in_the_targets_own_tokens(toy_service, tmp_path):
    """It never leaves the engine, so it needs no translation. The model's guesses must yield."""
    from starsd_vllm import DraftClient

    MODEL.save(str(tmp_path / "tokenizer.json"))
    service = toy_service(model=tmp_path)
    ids = ids_of(TARGET, PROSE)
    with DraftClient(service.endpoint, TARGET, required=True, timeout_ms=5000) as client:
        client.open("a", ids[:3], prediction=ids[3:])
        for start, end in itertools.pairwise(range(3, 60, 5)):
            draft = client.propose({"a": ids[start:end]}, k=4)["a"]
        assert draft == ids[end : end + 4]
    assert service.metric("starsd:model_translated_engines") == 1


class TestSharedNoise:
    """Both sides have the toy's tokens, but the target numbers them otherwise and has markers."""

    SEED = 12345
    WORDS = tuple(f"Ġ{a}{b}{c}" for a, b, c in itertools.product("abcdefghij", repeat=3))

    def vocabulary(self, words, first=()):
        ids = {token: id_ for id_, token in enumerate([*first, *words, *BYTES])}
        return Vocabulary("words", ids, range(len(first)))

    def rate(self, told_seed, **options):
        own = self.vocabulary(self.WORDS)
        theirs = self.vocabulary(self.WORDS, first=["<|image|>", "<|pad|>", "<|other|>"])
        world = World(model={"max_len": 1024})
        world.load = lambda options, **model: self.source(world, own, options, model)
        world.restart()
        engine = Engine(world, vocabulary=theirs, **EXACT | options)
        engine.open("a", [0] * 7 + [10, 20, 30], seed=told_seed)
        history = engine.histories["a"]
        for _ in range(100):
            tokens = []
            for drafted in [*engine.drafts["a"], None]:
                text = history + tokens
                ids = np.add(toy.candidates([id_ - 3 for id_ in text[-3:]]), 3)
                added = noise.of_vocabulary(self.SEED, len(text), theirs.size)[ids]
                tokens.append(int(ids[(np.log(toy.CHANCES[:4]) + added).argmax()]))
                if tokens[-1] != drafted:
                    break
            engine.say("a", tokens)
            engine.sleep(0.2)
        return (len(history) - 10) / 100

    def source(self, world, vocabulary, options, model):
        world.model = toy.ToyModel(**model)
        return WatchedModelSource(world.model, vocabulary, options)

    @pytest.mark.parametrize("options", [{}, NO_WAITS], ids=["waiting", "look-ahead"])
    def test_it_goes_by_the_targets_ids_and_positions(self, options):
        assert self.rate(None, **options) < 3.8 < 4.3 < self.rate(self.SEED, **options)
