"""Whose answers draft for whom."""

import random

import pytest

from starsd_vllm import DraftClient, StarSDError
from starsd_vllm.protocol.scopes import MAX_NAME_LEN, digest
from starsd_vllm.sources import scopes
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
}
READERS = {
    "plain": {"plain", "customer", "another customer", "too long a name"},
    "customer": {"customer"},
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
    (engine := scoped(*worlds, has_floor=True)).answer(TEXT, **REQUESTS[writer])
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
def test_within_its_share_nothing_that_others_send_changes_a_scopes_drafts(memory_only, seed):
    """The others say the same phrases, overflow the memory, and partly use the same engine."""
    book = random.Random(seed)
    phrases = [book.choices(range(12), k=book.randint(2, 12)) for _ in range(12)]

    def text(rng, count):
        return [token for _ in range(count) for token in rng.choice(phrases)][:count]

    def drafts(*, crowded):
        world = World(memory_only=memory_only, memory_tokens=6000, lookahead=False, token_s=1e-6)
        ours = scoped(world, has_floor=True, ngram=True)
        others = [(scoped(world, **each), {}) for each in ({"scope": "b"}, {"tenant": "b"})]
        others += [(ours, {"scope": "customer"}), (ours, {"lora": "sql"})]
        rng, noise, found = random.Random(seed), random.Random(seed + 100), []
        for step in range(60):
            if step % 12 == 0:
                ours.open("a", text(rng, 10))
            draft = ours.say("a", text(rng, 5))
            found.append((draft, ours.sessions["a"].confidences))
            if crowded:
                engine, request = noise.choice(others)
                engine.answer(text(noise, 200), text(noise, 10), **request)
            if crowded and step == 10:
                world.core.memory.forget("b", digest("a"), world.now)
            ours.sleep(0.01)
        assert (world.core.memory.num_tokens > 5800) == crowded
        return found

    alone = drafts(crowded=False)
    assert drafts(crowded=True) == alone
    assert sum(len(draft) == 4 for draft, _ in alone) > 40


class TestLimits:
    def test_an_engine_past_the_last_scope_is_refused_until_one_is_erased(self):
        memory = (world := World(memory_only=True, session_timeout_s=0.1)).core.memory
        scoped(world).answer(TEXT)
        for number in range(scopes.MAX_ENGINE_SCOPES - 1):
            memory.join(scopes.Key("", b"", bytes(number)))
        world.sleep(2)  # its engine has gone, and its text holds the scope
        assert "scopes already" in scoped(world, scope="b").replica.link.refusal
        memory.forget("", digest("a"), world.now)
        assert not scoped(world, scope="b").replica.link.refusal

    def test_a_request_past_the_last_scope_is_served_and_nothing_of_it_is_kept(self, monkeypatch):
        monkeypatch.setattr(scopes, "MAX_WITHIN_ONE", 2)
        engine = scoped(world := World(memory_only=True))
        engine.answer(TEXT)
        for token in (500, 501, 502):
            engine.answer([token] * 5, scope=str(token))
            assert recalls(engine, scope=str(token))
        assert {500, 501, 502} & set(kept_text(world)) == {500, 501}
        (other := scoped(world, scope="b")).answer(TEXT, scope="has room")
        assert recalls(other, scope="has room")

    def test_both_ends_refuse_an_engines_name_that_is_too_long(self):
        name = "x" * (MAX_NAME_LEN + 1)
        assert "128 characters" in scoped(World(), scope=name).replica.link.refusal
        with pytest.raises(StarSDError, match="at most 128 characters"):
            DraftClient("127.0.0.1:1", toy.VOCABULARY, scope=name)
