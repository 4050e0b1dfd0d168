"""What engines get from the fleet's memory, in simulated time."""

import pytest

from starsd_vllm.client.session import Spelling
from starsd_vllm.protocol.scopes import LEAD_IN
from starsd_vllm.protocol.tokens import unpack
from tests.support import toy
from tests.support.simulation import EXACT, Engine, World

TEXT = list(range(100, 140))
either_service = pytest.mark.parametrize("memory_only", [True, False], ids=["alone", "mixed"])


def scoped(*worlds, **options):
    return Engine(*worlds, **{**EXACT, "scope": "a", **options})


def recalls(engine, text=TEXT, **request):
    """Asking enters nothing, since the question is a prompt."""
    engine.catch_up()
    return engine.answer([], prompt=text[:20], **request) == text[20:24]


def kept_text(world):
    texts = world.core.memory.contents().texts
    return [token for _, pieces in texts for piece in pieces for token in unpack(piece.tokens)]


@either_service
@pytest.mark.parametrize("k", [4, 0])
def test_an_answer_drafts_for_another_engine_while_it_is_still_in_flight(memory_only, k):
    """Beside a model the reader has no drafter, so its draft is the service's own mix."""
    world = World(memory_only=memory_only)
    writer = scoped(world)
    reader = scoped(world, has_drafter=memory_only)
    assert not recalls(reader)
    writer.open("a", [1, 2, 3])
    for start in range(0, len(TEXT), 5):
        writer.say("a", TEXT[start : start + 5], k)
    writer.sleep(0.01)
    assert recalls(reader)
    assert world.core.memory.num_tokens == len(TEXT)


def test_of_a_prompt_only_the_end_is_kept_and_it_finds_the_answers_first_words():
    engine = scoped(world := World(memory_only=True))
    engine.answer(TEXT, prompt=(prompt := list(range(500, 600))))
    assert set(kept_text(world)) & set(prompt) == set(prompt[-LEAD_IN:])
    assert engine.answer([], prompt=[7, *prompt[-LEAD_IN:]]) == TEXT[:4]
    assert not recalls(engine, prompt)


@either_service
def test_nothing_is_kept_without_a_scope_or_of_an_answer_of_one_token(memory_only):
    world = World(memory_only=memory_only)
    scoped(world, scope=None, ngram=True).answer(TEXT)
    scoped(world).answer(TEXT[:1])
    assert not kept_text(world)


@pytest.mark.parametrize("ngram", [True, False])
def test_without_a_scope_the_model_is_mixed_with_the_history_unless_ngram_is_false(ngram):
    engine = scoped(World(), scope=None, ngram=ngram, has_drafter=False)
    text = [1, 2, 3]
    for _ in range(40):
        text.append(toy.candidates(text)[1])  # the model's second choice
    prompt = text + text[:20]
    assert engine.answer([], prompt) == (text[20:24] if ngram else toy.continuation(prompt, 4))


def test_without_a_scope_a_long_match_in_the_answer_so_far_counts_too():
    engine = scoped(World(), scope=None, ngram=True, has_drafter=False)
    text = [1, 2, 3]
    engine.open("a", text)
    for _ in range(60):
        text.append(toy.candidates(text)[1])
        engine.say("a", text[-1:])
    assert engine.say("a", text[:20]) == text[20:24]


def test_the_model_goes_on_from_the_token_that_memory_chose():
    engine = scoped(World(), has_drafter=False)
    engine.answer(TEXT)
    assert engine.answer([], TEXT[:-2]) == TEXT[-2:] + toy.continuation(TEXT, 2)


def test_an_answer_longer_than_a_chunk_is_kept_whole_and_once():
    engine, text = scoped(world := World(memory_only=True)), list(range(2900))
    engine.open("a", [2950, 2951])
    for start, end in [*((at, at + 5) for at in range(0, 300, 5)), (300, 2800), (2800, 2900)]:
        engine.say("a", text[start:end])
    engine.release("a")
    engine.sleep(0.01)
    assert world.core.memory.num_tokens == len(text)
    assert sum(recalls(engine, text[start:]) for start in range(0, 2870, 96)) == 30


class TestWhereTheModelCannotDraft:
    def test_memory_answers_what_it_has_no_time_for(self):
        world = World(token_s=0.05)
        scoped(world, timeout_ms=0).answer(TEXT)
        assert recalls(scoped(world, timeout_ms=5))
        assert not world.totals.awaited_drafts

    def test_memory_answers_an_engine_that_overloads_it(self):
        world = World(token_s=0.01, overlaps=True, model={"num_slots": 1024, "check": False})
        engine = scoped(world, timeout_ms=5)
        for tag in range(32):
            engine.open(tag, 4)
        engine.rate(verify_s=0.02, steps=40)
        engine.answer(TEXT)
        assert engine.replica.load > 2
        assert recalls(engine)

    def test_another_tokenizer_gets_memory_and_a_warning_if_it_has_a_scope(self, caplog):
        world = World()
        other = scoped(world, vocabulary=toy.OTHER_VOCABULARY)
        other.answer(TEXT)
        assert recalls(other)
        assert "only passes on this scope's answers" in caplog.text
        assert not world.passes
        unscoped = scoped(world, vocabulary=toy.OTHER_VOCABULARY, scope=None)
        assert "different ids" in unscoped.replica.link.refusal

    def test_an_engine_without_a_scope_is_told_why_memory_alone_gives_it_nothing(self, caplog):
        engine = Engine(World(memory_only=True))
        assert engine.answer([], TEXT + TEXT[:20]) == TEXT[20:24]
        assert "only within a `scope`" in caplog.text


def test_old_answers_are_erased_even_of_a_request_that_goes_on():
    engine = scoped(world := World(memory_only=True, memory_max_age=20))
    engine.open("long", [1])
    engine.say("long", TEXT)
    for seconds in range(30):
        engine.sleep(1)
        assert seconds > 18 or recalls(engine)
    assert not recalls(engine)
    assert not kept_text(world)


@pytest.mark.parametrize("chunk", [1, 3, 11])
@pytest.mark.parametrize(
    "ending",
    [{"max_len": 11}, {"stop_ids": frozenset({107, 109})}, {"stops": ("none", "6 t10")}],
    ids=["length", "stop token", "stop string"],
)
def test_only_what_the_user_received_is_kept(ending, chunk):
    worlds = [World(memory_only=True) for _ in range(2)]
    spelling = Spelling(tuple(f" t{token}" for token in range(toy.VOCAB_SIZE)))
    (engine := scoped(*worlds, spelling=spelling)).open("a", [1, 2, 3], **ending)
    for start in range(0, 11, chunk):
        engine.say("a", TEXT[start : start + chunk])
    engine.release("a")
    engine.sleep(0.01)
    for world in worlds:
        assert (world.core.memory.num_tokens, set(kept_text(world)) & set(TEXT)) == (8, {*TEXT[:8]})
        world.restart()
    assert engine.answer([], TEXT[:6]) == TEXT[6:8]


class TestReplicas:
    def test_each_learns_every_finished_answer_once(self):
        worlds = [World(memory_only=True) for _ in range(3)]
        writer = scoped(*worlds)
        texts = [list(range(at, at + 40)) for at in range(100, 900, 100)]
        for text in texts:
            writer.answer(text)
        for world in worlds:
            assert world.core.memory.num_tokens == 40 * len(texts)
            reader = scoped(world)
            assert all(recalls(reader, text) for text in texts)

    def test_one_that_restarts_gets_the_whole_of_an_answer_in_flight(self):
        engine = scoped(world := World(memory_only=True), timeout_ms=10)
        engine.open("a", [1, 2, 3])
        engine.say("a", TEXT[:30])
        world.restart()
        for token in TEXT[30:]:
            engine.say("a", [token])
            engine.sleep(0.6)
        assert recalls(engine)
        assert world.core.memory.num_tokens == len(TEXT)

    def test_news_of_an_answer_from_before_an_erasure_is_dropped(self):
        worlds = [World(memory_only=True) for _ in range(2)]
        (engine := scoped(*worlds)).open("a", [1, 2, 3])
        engine.say("a", TEXT[:20])
        engine.sleep(1)
        for world in worlds:
            world.forget("a")
        engine.say("a", TEXT[20:])
        engine.release("a")
        engine.sleep(1)
        assert not any(map(kept_text, worlds))
        engine.answer(TEXT)
        assert all(map(kept_text, worlds))
