import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from starsd_vllm.client.choice import Rules, choose
from starsd_vllm.client.session import Access, Admission, Session
from starsd_vllm.protocol import codec, columns, guesses
from starsd_vllm.protocol.messages import VERSION, Forget, Hello, Open, Pause, Step, StepReply
from starsd_vllm.protocol.tokens import pack, unpack
from starsd_vllm.protocol.vocabulary import Vocabulary
from tests.support import toy
from tests.support.liar import tables_of
from tests.support.simulation import EXACT, Engine, World

STEP = Step(
    opens=[Open(1, pack([5, 6]), 0, 0, 0.0)],
    updates=columns.write_updates([1], [2], [pack([7])], [None]),
    k=4,
)
REPLY = StepReply(tables_of([(1, 3, *guesses.join([(pack([8, 9]), b"\xff\x80")]))]), lost=[2])
ids = st.lists(st.integers(0, 3), max_size=6)


def test_messages_survive_the_wire():
    assert codec.decode_from_engine(codec.encode(STEP)) == STEP
    assert codec.decode_from_service(codec.encode(REPLY)) == REPLY


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(b"", id="empty"),
        pytest.param(codec.encode(STEP)[:-3], id="truncated"),
        pytest.param(b"\x91" * 100_000, id="nested"),
        pytest.param(b"\xdd\xff\xff\xff\xff", id="claims a huge array"),
        pytest.param(msgpack.packb([[[]] * 4096] * 1000), id="too many items"),
        pytest.param(b"\x00" * (9 << 20), id="oversized"),
        pytest.param(b"\x81\x90\x01", id="array as a key"),
        pytest.param(b"\x80\x04\x95\x02\x00\x00\x00\x00\x00\x00\x00N.", id="pickle"),
        pytest.param(msgpack.packb({"type": "step", "k": 31337}), id="out of range"),
        pytest.param(msgpack.packb({"type": "step", "due_s": float("nan")}), id="nan"),
        pytest.param(msgpack.packb({"type": "31337"}), id="unknown type"),
    ],
)
@pytest.mark.parametrize("decode", [codec.decode_from_engine, codec.decode_from_service])
def test_bad_frames_are_refused_without_being_quoted(frame, decode):
    with pytest.raises(codec.ProtocolError) as caught:
        decode(frame)
    assert "31337" not in str(caught.value)


@given(st.lists(ids, max_size=4), ids, st.integers(1, 5))
def test_a_draft_is_the_rest_of_the_first_guess_that_foresaw_the_step(rows, committed, k):
    table = guesses.join((pack(row), bytes(row)) for row in rows)
    size = len(committed)
    expected = next((row[size : size + k] for row in rows if row[:size] == committed), [])
    session = Session(
        bytearray(pack([9, *committed])), Admission(0, 0, Access.ALL, 1), table=(0, 1, *table)
    )
    choose([session], k, Rules(32, 0), drafter=None)
    assert unpack(session.draft) == list(session.confidences) == expected


@given(st.lists(st.tuples(st.integers(0, 99), st.lists(ids, max_size=3)), max_size=4))
def test_tables_survive_their_columns(found):
    tables = [
        (number, start, *guesses.join((pack(row), bytes(row)) for row in rows))
        for number, (start, rows) in enumerate(found)
    ]
    assert list(columns.read_tables(tables_of(tables))) == tables


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"starts": b""}, "equally long"),
        ({"sessions": bytes(16)}, "each session once"),
        ({"tokens": pack([7])}, "as long as their columns say"),
        ({"lengths": b"\xff" * 4}, "an update may have"),
        ({"starts": b"\xff" * 8}, "a history may have"),
        ({"draft_lengths": b"\x21\x00"}, "a draft may have"),
    ],
)
def test_columns_that_break_a_rule_are_refused_by_that_rule(changes, message):
    updates = columns.write_updates([1, 2], [5, 6], [pack([7]), pack([8])], [None, pack([9])])
    assert columns.read_updates(updates).draft_lengths.tolist() == [-1, 1]
    with pytest.raises(codec.ProtocolError, match=message):
        columns.read_updates(replace(updates, **changes))


@pytest.mark.parametrize("version", [VERSION - 1, VERSION + 1])
def test_another_release_is_refused_and_the_log_says_why(version, caplog):
    core = World().core
    hello = Hello(version, b"12345678", "e", 1, "toy", toy.VOCABULARY.fingerprint())
    for message in (hello, Forget(version, bytes(10), 1), Pause(version, True)):
        core.receive(b"peer", "", [codec.encode(message)], 0)
        [(_, reply)] = core.take_messages(0)
        assert (reply.code, "different releases" in reply.message) == ("version", True)
    assert "different releases" in caplog.text


def test_opening_a_tag_again_voids_the_guesses_on_their_way():
    engine = Engine(World(), delay_s=0.05, **EXACT)
    engine.open(0, [1, 2, 3])
    engine.step()
    engine.open(0, [4, 5, 6])
    engine.step()
    assert engine.has_exact_drafts()
    assert len(engine.world.sessions) == 1


class TestVocabulary:
    WORDS = tuple(f"w{i}" for i in range(100))

    def vocabulary(self, words=WORDS, special=()):
        return Vocabulary("v", {word: i for i, word in enumerate(words)}, special)

    @pytest.mark.parametrize(
        ("words", "special"),
        [
            pytest.param(WORDS, [], id="the same"),
            pytest.param([*WORDS, "<pad0>", "<pad1>"], [100, 101], id="padded"),
            pytest.param(WORDS, [0, 5], id="marks more as special"),
        ],
    )
    def test_compatible_both_ways(self, words, special):
        first = self.vocabulary()
        second = self.vocabulary(words, special)
        assert first.accepts(second.fingerprint())
        assert second.accepts(first.fingerprint())

    def test_special_tokens_may_have_other_names(self):
        first, second = (self.vocabulary([name, *self.WORDS], [0]) for name in ("<s>", "<bos>"))
        assert first.accepts(second.fingerprint())

    @given(st.lists(st.integers(0, 99), min_size=2, max_size=2, unique=True))
    def test_two_swapped_ids_are_not_compatible(self, pair):
        words = list(self.WORDS)
        (a, b) = pair
        words[a], words[b] = words[b], words[a]
        assert not self.vocabulary().accepts(self.vocabulary(words).fingerprint())

    def test_an_engine_with_more_ordinary_tokens_is_not_compatible(self):
        assert not self.vocabulary().accepts(self.vocabulary([*self.WORDS, "more"]).fingerprint())
