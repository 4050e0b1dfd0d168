"""How a vocabulary reaches a service, and what becomes of one that cannot be used."""

import gc
import logging
from unittest import mock

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, models

from starsd_vllm.client.link import hello_of
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.memory.scopes import NO_SCOPE
from starsd_vllm.protocol import codec
from starsd_vllm.protocol.messages import (
    MAX_TRANSLATED_BYTES,
    MAX_TRANSLATED_TOKENS,
    UNKNOWN_TOKENS,
    Refusal,
    TokenBytes,
    Welcome,
)
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.service.catalog import MAX_TRANSLATORS
from starsd_vllm.sources.translation.encoder import Encoder
from tests.support.reciter import (
    BYTES,
    PROSE,
    RecitingWorld,
    engine_with,
    ids_of,
    recite,
    small_tokenizer,
    vocabulary_of,
)
from tests.support.simulation import World

TARGET = small_tokenizer("target")
HELLO = hello_of(ClientOptions(), vocabulary_of(TARGET))


def send(world, hello, tenant="", peer=b"peer"):
    world.core.receive(peer, tenant, [codec.encode(replace(hello, tag=peer * 8))], world.now)


def replies(world):
    return [message for _, message in world.core.take_messages(world.now)]


def greet(world, hello, **whose):
    send(world, hello, **whose)
    while world.core.has_chores:
        world.core.keep_up(world.now)
    [reply] = replies(world)
    return reply


def test_the_bytes_travel_once_and_only_to_a_service_that_needs_them(caplog):
    caplog.set_level(logging.INFO)
    size = len(HELLO.token_bytes.joined)
    matching = engine_with(TARGET, RecitingWorld(TARGET))
    assert "translated" not in caplog.text
    world = RecitingWorld()
    first = engine_with(TARGET, world)
    second = engine_with(TARGET, world)
    assert max(matching.wire.bytes_sent, second.wire.bytes_sent) < size < first.wire.bytes_sent
    assert caplog.text.count("so its drafts are translated") == 2
    assert world.totals.refusals == 0


def test_an_engine_sends_them_again_to_a_service_that_has_restarted():
    world = RecitingWorld()
    engine = engine_with(TARGET, world)
    world.restart()
    assert recite(engine, ids_of(TARGET, PROSE), verify_s=0.1) > 2.5


def test_an_engine_logs_that_the_service_which_replaced_its_own_translates(caplog):
    caplog.set_level(logging.INFO)
    world = RecitingWorld(TARGET)
    engine = engine_with(TARGET, world)
    world.tokenizer = small_tokenizer("model")
    world.restart()
    recite(engine, ids_of(TARGET, PROSE[:80]), verify_s=0.1)
    assert caplog.text.count("so its drafts are translated") == 1


def test_no_tenant_gets_what_another_has_sent_under_the_same_digest():
    world = RecitingWorld()
    assert greet(world, HELLO, tenant="a").translates
    without = replace(HELLO, token_bytes=None)
    assert greet(world, without, tenant="a", peer=b"second").translates
    assert greet(world, without, tenant="b", peer=b"third").code == UNKNOWN_TOKENS


def test_a_tenant_has_so_many_at_once_and_those_of_engines_that_have_left_do_not_count():
    world = RecitingWorld()

    def greeted(number, tenant="a"):
        hello = replace(HELLO, token_bytes_digest=b"%d" % number)
        return greet(world, hello, tenant=tenant, peer=b"%d" % number)

    assert all(greeted(number).translates for number in range(MAX_TRANSLATORS))
    assert f"translates {MAX_TRANSLATORS} tokenizers" in greeted(100).message
    assert greeted(101, tenant="b").translates
    world.core.revoke("a")
    gc.collect()
    assert greeted(102).translates


def test_other_engines_get_drafts_while_the_largest_vocabulary_is_prepared():
    """All its tokens are alike, which is the worst case for a table."""
    world = RecitingWorld()
    engine = engine_with(world.tokenizer, world)
    ids = ids_of(world.tokenizer, PROSE)
    length = MAX_TRANSLATED_BYTES // MAX_TRANSLATED_TOKENS
    largest = TokenBytes(
        lengths=bytes([length]) * MAX_TRANSLATED_TOKENS,
        joined=b"a" * MAX_TRANSLATED_BYTES,
        markers=pack(range(MAX_TRANSLATED_TOKENS)),
        is_byte_level=True,
    )
    send(world, replace(HELLO, token_bytes=largest))
    engine.open("a", ids[:9])
    world.core.receive(engine.wire.peer, "", engine.wire.up.popleft()[1], world.now)
    num_slices = 0
    while world.core.has_chores:
        assert not replies(world) or num_slices == 0
        world.core.keep_up(world.now)
        num_slices += 1
    assert 60 < num_slices < 80
    assert [type(each) for each in replies(world)] == [Welcome]
    assert engine.say("a", []) == ids[9:13]


def test_a_preparation_that_fails_costs_only_its_own_engines(monkeypatch):
    world = RecitingWorld()
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "empty", mock.Mock(side_effect=MemoryError))
        assert "failed to prepare" in greet(world, HELLO).message
    assert greet(world, HELLO).translates


def test_an_engine_that_is_refused_for_another_reason_sends_its_bytes_only_once(monkeypatch):
    world = RecitingWorld()
    monkeypatch.setattr(world.core.memory, "join", lambda key: NO_SCOPE)
    assert greet(world, replace(HELLO, scope="a")).code == "scope"
    gc.collect()
    assert greet(world, replace(HELLO, scope="a", token_bytes=None)).code == "scope"


def test_a_hello_that_was_held_back_is_not_answered_once_its_key_is_revoked():
    world = RecitingWorld()
    send(world, HELLO, tenant="a")
    world.core.revoke("a")
    world.sleep(1)
    assert not world.core.registry.all_engines()


@pytest.mark.parametrize(
    "changes",
    [
        {"joined": b"short"},
        {"markers": b"odd"},
        {"markers": pack([1 << 20])},
        {"lengths": b""},
        {"lengths": bytes(MAX_TRANSLATED_TOKENS + 1), "joined": b""},
        {"joined": bytes(MAX_TRANSLATED_BYTES + 1)},
    ],
    ids=["too few bytes", "half an id", "no such marker", "no tokens", "too many", "too large"],
)
def test_bytes_that_do_not_add_up_are_refused(changes):
    world = RecitingWorld()
    reply = greet(world, replace(HELLO, token_bytes=replace(HELLO.token_bytes, **changes)))
    assert (type(reply), reply.code) == (Refusal, "protocol")
    assert greet(world, HELLO).translates


@pytest.mark.parametrize(
    ("tokens", "reason"),
    [
        (["[UNK]", "the", "##ir"], "neither a byte-level BPE nor SentencePiece with byte fallback"),
        ([*BYTES, *map(chr, range(0x4E00, 0x5E00))], "neither a byte-level BPE"),
        ([*BYTES, *(f"{n:0250}" for n in range(17_000))], "more than 4,194,304 bytes"),
    ],
    ids=["WordPiece", "multilingual WordPiece", "too large"],
)
def test_a_tokenizer_that_cannot_be_translated_is_refused_with_the_reason(tokens, reason):
    tokenizer = Tokenizer(models.WordPiece({token: id_ for id_, token in enumerate(tokens)}))
    world = RecitingWorld()
    assert reason in engine_with(tokenizer, world).replica.link.refusal


def test_such_an_engine_still_drafts_from_its_own_text_and_its_scope(caplog):
    words = Vocabulary("words", {f"w{id_}": id_ for id_ in range(100)})
    world = RecitingWorld()
    writer, reader = (
        engine_with(TARGET, world, vocabulary=words, scope="a", ngram=True) for _ in range(2)
    )
    assert "The engine's cannot be translated, since it is neither" in caplog.text
    assert reader.answer([], [*range(60, 80), *range(60, 70)]) == [70, 71, 72, 73]
    writer.answer(range(10, 50))
    reader.sleep(1)
    reader.catch_up()
    assert reader.answer([], range(10, 30)) == [30, 31, 32, 33]


def test_a_model_whose_own_tokenizer_cannot_be_translated_says_so():
    refusal = engine_with(TARGET, World()).replica.link.refusal
    assert "The service's cannot be translated, since it is neither" in refusal
