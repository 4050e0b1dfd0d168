"""Each limit on what the service holds: at the limit it works, and beyond it nobody else pays."""

import pytest
from msgspec.structs import replace

from starsd_vllm.client.link import hello_of
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.protocol import codec, messages
from starsd_vllm.protocol.messages import Open, Refusal, Step
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.service import registry, totals
from starsd_vllm.service.metrics import snapshot
from tests.support import toy
from tests.support.simulation import EXACT, Engine, World

BIG = {"num_slots": 4100, "check": False}


def replies_to(engine, step):
    core = engine.world.core
    now = engine.world.now
    core.receive(engine.wire.peer, "", [codec.encode(step)], now)
    return [message for _, message in core.take_messages(now)]


def opening(number, tokens=(1, 2), num_skipped=0):
    return Open(number, pack(tokens), num_skipped, 0, 0.0)


def test_an_engine_has_at_most_its_share_of_sessions():
    greedy, other = Engine(world := World(model=BIG)), Engine(world, **EXACT)
    limit = messages.MAX_SESSIONS_PER_ENGINE
    replies_to(greedy, Step(opens=[opening(number) for number in range(1, limit + 1)]))
    replies_to(greedy, Step(opens=[opening(limit + 1)]))
    assert len(world.sessions) == limit
    other.open(0, 5)
    other.step()
    assert other.has_exact_drafts()


def test_a_session_beyond_the_services_limit_gets_drafts_once_there_is_room():
    engine = Engine(world := World(model={"num_slots": 3}), **EXACT)
    for tag in range(4):
        engine.open(tag, 5)
    engine.rate(verify_s=0.1, steps=3)
    assert [len(draft) for draft in engine.drafts.values()] == [4, 4, 4, 0]
    engine.release(0)
    engine.rate(verify_s=0.1, steps=20)
    assert engine.has_exact_drafts()
    world.check_accounts()


def test_an_engine_beyond_the_limit_replaces_an_idle_one_or_is_refused(monkeypatch):
    monkeypatch.setattr(registry, "MAX_ENGINES", 2)
    world = World()
    engines = []
    Engine(world)  # idle
    for _ in range(3):
        engines.append(engine := Engine(world, **EXACT))
        engine.open(0, 5)
        engine.step()
    assert [engine.has_exact_drafts() for engine in engines] == [True, True, False]
    assert "has 2 engines already" in engines[2].replica.link.refusal


def test_engines_beyond_the_limit_of_names_share_one_label(monkeypatch):
    monkeypatch.setattr(totals, "MAX_ENGINE_LABELS", 2)
    world = World()
    for name in "abcd":
        hello = replace(hello_of(ClientOptions(name=name), toy.VOCABULARY), tag=8 * name.encode())
        world.core.receive(name.encode(), "", [codec.encode(hello)], world.now)
    assert list(snapshot(world.core)["engines"]) == ["a", "b", totals.OTHER_ENGINES]


@pytest.mark.parametrize(
    ("beyond", "message"),
    [
        (opening(1, range(257)), "from 1 to max_opening_len"),
        (opening(1, range(256), messages.MAX_HISTORY_LEN), "1073741824 tokens at most"),
    ],
)
def test_an_opening_beyond_a_limit_is_refused_by_name(beyond, message):
    replies = replies_to(Engine(World(), ngram=False), Step(opens=[beyond]))
    [reply] = [each for each in replies if type(each) is Refusal]
    assert message in reply.message


def test_a_step_with_more_tokens_than_an_update_may_have_opens_the_session_again():
    engine = Engine(World(model={**BIG, "max_len": 1024}), **EXACT)
    engine.open(0, 5)
    session = engine.sessions[0]
    for count, number in ((messages.MAX_UPDATE_TOKENS, 1), (messages.MAX_UPDATE_TOKENS + 1, 2)):
        engine.stepper.step({session: pack(range(count))}, 4)
        assert (session.number, session.draft) == (number, pack(toy.continuation(range(count), 4)))


def test_a_draft_is_at_most_32_tokens_long():
    engine = Engine(World(model={**BIG, "max_len": 1024}), **EXACT)
    engine.open(0, 5)
    engine.step(k=40)
    assert engine.has_exact_drafts(k=32)


def test_a_pass_stays_within_its_rows_and_tokens():
    world = World(model=BIG, max_num_seqs=5, max_num_batched_tokens=9)
    sizes = []
    note_pass = world.note_pass
    world.note_pass = lambda *rows: (sizes.append(rows[1].sum()), note_pass(*rows))
    engine = Engine(world, **EXACT)
    for tag in range(12):
        engine.open(tag, 30)
    engine.rate(verify_s=0.1, steps=3)
    assert (max(map(len, world.passes)), max(sizes)) == (5, 9)


def test_an_id_beyond_the_draft_models_vocabulary_never_reaches_it():
    """A target's vocabulary may be padded. The C pass would read outside its embeddings."""
    engine = Engine(world := World(model=BIG), **EXACT)
    beyond = world.model.profile.vocab_size
    engine.open(0, [beyond, 2**32 - 1, 1, 2, 3])
    engine.step()
    assert engine.has_exact_drafts()
    assert world.model.kv[..., 0].max() < beyond
