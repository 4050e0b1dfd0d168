"""Where an answer ends, against a real tokenizer's text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from starsd_vllm.client.session import AnswerEnd, Ending, Spelling
from starsd_vllm.engine.startup import spelling_of
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.protocol.vocabulary import Vocabulary

WORDS = ["a", " cat", " sat", "\n", "Observation:", " é", "停", "<end>"]


class Wrapped:
    """As vLLM's tokenizers are called."""

    def __init__(self, kind):
        self.inner = inner = Tokenizer(models.BPE())
        options = {"vocab_size": 270, "special_tokens": ["<end>"], "show_progress": False}
        if kind == "bytes":
            inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            inner.decoder = decoders.ByteLevel()
            options["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
        else:  # which drops the space at a text's start
            inner.pre_tokenizer = pre_tokenizers.Metaspace()
            inner.decoder = decoders.Metaspace()
        inner.train_from_iterator(
            ["".join(WORDS[:5])] * 9 + ["é 停"], trainers.BpeTrainer(**options)
        )
        self.decode = inner.decode
        self.spelling = spelling_of(self, Vocabulary.of(inner))

    def encode(self, text, add_special_tokens=False):
        return self.inner.encode(text).ids


TOKENIZERS = {kind: Wrapped(kind) for kind in ("bytes", "pieces")}
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join)


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(text=texts, stop=texts, size=st.integers(1, 9), skips=st.booleans(), chunk=st.integers(1, 5))
def test_it_never_ends_after_a_stop_string_and_for_ascii_exactly_there(
    kind, text, stop, size, skips, chunk
):
    tokenizer = TOKENIZERS[kind]
    stop = stop[-size:]
    tokens = tokenizer.encode("a" + text)
    start = len(tokenizer.encode("a"))
    lengths = range(start + 1, len(tokens) + 1)
    said = {n: tokenizer.decode(tokens[:n], skip_special_tokens=skips)[1:] for n in lengths}
    expected = next((n for n in lengths if stop in said[n]), None)
    end = AnswerEnd(Ending(stops=(stop,), skips_special=skips), start)
    for length in range(start, len(tokens) + chunk, chunk):
        end.read(bytearray(pack(tokens[:length])), tokenizer.spelling)
    if stop.isascii():
        assert end.length == expected
    elif expected:
        assert end.length <= expected


def test_without_a_spelling_an_answer_with_stop_strings_ends_at_once():
    (end := AnswerEnd(Ending(stops=("x",)), 1)).read(bytearray(pack([1, 2, 3, 4])), Spelling())
    assert end.length == 2
