"""Whose answers draft for whom."""

import random
from types import SimpleNamespace

import pytest

from starsd_vllm import DraftClient, StarSDError
from starsd_vllm.drafting import index
from starsd_vllm.memory import scopes
from starsd_vllm.protocol.scopes import MAX_NAME_LEN
from tests.service.test_memory import TEXT, either_service, kept_text, recalls, scoped
from tests.support import toy
from tests.support.simulation import World

REQUESTS = {
    "plain": {},
    "customer": {"scope": "customer-17"},
    "another customer": {"scope": "customer-18"},
    "adapter": {"lora": "sql"},
    "another adapter": {"lora": "chat"},
    "adapter's customer": {"lora": "sql", "scope": "customer-17"},
    "too long a name": {"scope": "x" * (MAX_NAME_LEN + 1)},
    "salt": {"salt": "customer-17"},
    "another salt": {"salt": "s"},
    "customer's salt": {"scope": "customer-17", "salt": "s"},
    "unstored": {"store": False},
    "customer's unstored": {"scope": "customer-17", "store": False},
}
READERS = {
    "plain": {name for name in REQUESTS if "adapter" not in name},
    "customer": {"customer", "customer's salt", "customer's unstored"},
    "salt": {"salt"},
    "customer's salt": {"customer's salt"},
    "unstored": set(),
    "customer's unstored": set(),
    "adapter": {"adapter", "adapter's customer"},
    "adapter's customer": {"adapter's customer"},
    "too long a name": set(),
}


@pytest.mark.parametrize("num_replicas", [1, 2])
@pytest.mark.parametrize("writer", READERS)
def test_a_request_reads_its_engines_scope_and_its_own_and_writes_only_its_own(
    writer, num_replicas
):
    worlds = [World(memory_only=True) for _ in range(num_replicas)]
    (engine := scoped(*worlds)).answer(TEXT, **REQUESTS[writer])
    for reader in (engine, *map(scoped, worlds)):
        assert {name for name in REQUESTS if recalls(reader, **REQUESTS[name])} == READERS[writer]


@either_service
@pytest.mark.parametrize(
    "other",
    [{"scope": "b"}, {"scope": None}, {"tenant": "b"}, {"vocabulary": toy.OTHER_VOCABULARY}],
    ids=["scope", "none", "tenant", "tokenizer"],
)
def test_engines_share_only_if_tenant_tokenizer_and_scope_are_the_same(memory_only, other):
    world = World(memory_only=memory_only)
    scoped(world).answer(TEXT)
    assert not recalls(scoped(world, **other))
    assert recalls(scoped(world))


@either_service
@pytest.mark.parametrize("seed", range(3))
def test_within_its_share_nothing_that_others_send_changes_a_scopes_drafts(
    memory_only, seed, monkeypatch
):
    """The others say the same phrases, and overflow the memory. test_host.py has one engine's."""
    monkeypatch.setattr(index, "os", SimpleNamespace(urandom=bytes))  # the indices' keys
    book = random.Random(seed)
    phrases = [book.choices(range(12), k=book.randint(2, 12)) for _ in range(12)]

    def text(rng, count):
        return [token for _ in range(count) for token in rng.choice(phrases)][:count]

    def drafts(*, crowded):
        world = World(memory_only=memory_only, memory_tokens=6000, lookahead=False, token_s=1e-6)
        ours = scoped(world, ngram=True)
        others = [(scoped(world, **each), {}) for each in ({"scope": "b"}, {"tenant": "b"})]
        rng = random.Random(seed)
        noise = random.Random(seed + 100)
        found = []
        for step in range(60):
            if step % 12 == 0:
                ours.open("a", text(rng, 10))
            draft = ours.say("a", text(rng, 5))
            found.append((draft, ours.sessions["a"].confidences))
            if crowded:
                engine, request = noise.choice(others)
                engine.answer(text(noise, 200), text(noise, 10), **request)
            if crowded and step == 10:
                world.forget("a", "b")
            ours.sleep(0.01)
        assert (world.core.memory.num_tokens > 5800) == crowded
        return found

    alone = drafts(crowded=False)
    assert drafts(crowded=True) == alone
    assert sum(len(draft) == 4 for draft, _ in alone) > 40


def test_forgetting_a_scope_reaches_its_salts_and_a_salt_is_no_scopes_name():
    engine = scoped(world := World(memory_only=True))
    requests = [{"scope": "customer", "salt": "s"}, {"salt": "s"}]
    for request in requests:
        engine.answer(TEXT, **request)
    for name, left in (("s", [True, True]), ("customer", [False, True]), ("a", [False, False])):
        world.forget(name)
        engine.sleep(0.01)
        assert [recalls(engine, **request) for request in requests] == left


class TestLimits:
    def test_an_engine_past_the_last_scope_is_refused_until_one_is_erased(self):
        memory = (world := World(memory_only=True, session_timeout_s=0.1)).core.memory
        scoped(world).answer(TEXT)
        for number in range(scopes.MAX_ENGINE_SCOPES - 1):
            memory.join(scopes.Key("", b"", bytes(number)))
        world.sleep(2)  # its engine has gone, and its text holds the scope
        assert "scopes already" in scoped(world, scope="b").replica.link.refusal
        world.forget("a")
        assert not scoped(world, scope="b").replica.link.refusal

    def test_a_tenant_that_has_all_the_scopes_gives_up_its_stalest_to_another(self, monkeypatch):
        monkeypatch.setattr(scopes, "MAX_ENGINE_SCOPES", 4)
        world = World(memory_only=True)
        hogs = [scoped(world, tenant="hog", scope=str(number)) for number in range(4)]
        for hog in hogs:
            hog.answer(TEXT)
            hog.open("stays open", [1], scope="customer")
        others = [scoped(world, scope=name) for name in "abc"]
        assert [bool(each.replica.link.refusal) for each in others] == [False, False, True]
        others[0].answer(TEXT)
        assert [recalls(each) for each in (*others, *hogs[2:])] == [True, False, False, True, True]
        assert not any(recalls(scoped(world, tenant="hog", scope=name)) for name in "01")

    def test_requests_scopes_are_shared_out_too_even_if_their_requests_stay_open(self, monkeypatch):
        monkeypatch.setattr(scopes, "MAX_INNER_SCOPES", 8)
        hog, other = scoped(world := World(memory_only=True)), scoped(world, tenant="b")
        for token in range(500, 510):
            hog.open(token, [1], scope=str(token))
            hog.say(token, [token] * 5)
        world.sleep(0.01)
        assert set(kept_text(world)) & set(range(500, 510)) == set(range(500, 508))
        for token in range(600, 606):
            other.answer([token] * 5, scope=str(token))
        assert {t for t in kept_text(world) if 500 <= t < 700} == {
            *range(504, 508),
            *range(600, 604),
        }
        hog.say(500, TEXT)  # its scope's number is another's now
        world.sleep(0.01)
        assert TEXT[0] not in kept_text(world)
        assert not recalls(hog, [600] * 24, scope="500")

    def test_salts_that_are_used_once_push_out_each_other_and_no_customer(self, monkeypatch):
        monkeypatch.setattr(scopes, "MAX_INNER_SCOPES", 8)
        engine = scoped(world := World(memory_only=True))
        for request in ({"scope": "customer"}, {"salt": "regular"}):
            engine.answer(TEXT, **request)
        for number in range(30):
            engine.answer(TEXT, salt=str(number))
            engine.answer([7, 8], salt="regular")
        engine = scoped(world)
        assert recalls(engine, salt="regular")
        assert (recalls(engine, scope="customer"), recalls(engine, salt="29")) == (True, True)
        assert not recalls(engine, salt="0")

    def test_both_ends_refuse_an_engines_name_that_is_too_long(self):
        name = "x" * (MAX_NAME_LEN + 1)
        assert "128 characters" in scoped(World(), scope=name).replica.link.refusal
        with pytest.raises(StarSDError, match="at most 128 characters"):
            DraftClient("127.0.0.1:1", toy.VOCABULARY, scope=name)
