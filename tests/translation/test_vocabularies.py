"""The real vocabularies of five families, against their own tokenizers."""

import functools

import pytest
from tokenizers import Tokenizer

from harness import vocabularies
from harness.launch import DRAFT_MODEL
from starsd_vllm.hub import model_file
from starsd_vllm.protocol.vocabulary import Vocabulary, load_vocabulary
from tests.support.reciter import (
    CODE,
    PROSE,
    TEXTS,
    WORLDLY,
    RecitingWorld,
    engine_with,
    ids_of,
    recite,
    vocabulary_of,
)

pytestmark = pytest.mark.slow
# The target, and then the draft model. Each vocabulary is on both sides.
PAIRS = [
    *((name, "smollm") for name in vocabularies.NAMES),
    *zip(vocabularies.NAMES, [*vocabularies.NAMES[1:], vocabularies.NAMES[0]], strict=True),
]


@functools.cache
def tokenizer_of(name):
    if name == "smollm":
        return Tokenizer.from_file(str(model_file(DRAFT_MODEL, "tokenizer.json")))
    return Tokenizer.from_file(str(vocabularies.folder_of(name) / "tokenizer.json"))


def read_by(model, target, ids):
    world = RecitingWorld(tokenizer_of(model), texts=(), model={"max_len": 2048})
    engine = engine_with(tokenizer_of(target), world)
    engine.open("a", ids[:1])
    for id_ in ids[1:]:
        engine.say("a", [id_], k=1)
    return world.window()[0][1:]


@pytest.mark.parametrize(("target", "model"), PAIRS)
def test_the_model_reads_what_its_own_tokenizer_would_give(target, model):
    """SentencePiece puts a space before a text, so this one has its own."""
    text = " " + PROSE + WORLDLY + CODE + "x"
    expected = ids_of(tokenizer_of(model), text.removeprefix(" " * (model == "sentencepiece")))
    ids = ids_of(tokenizer_of(target), text.removeprefix(" " * (target == "sentencepiece")))
    read = read_by(model, target, ids)
    assert tokenizer_of(model).decode(read) == tokenizer_of(model).decode(expected)
    assert sum(id_ not in expected for id_ in read) <= 2
    assert abs(len(read) - len(expected)) <= 2


@pytest.mark.parametrize(("target", "model"), PAIRS)
@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_drafts_are_what_the_targets_tokenizer_would_give(target, model, text):
    world = RecitingWorld(tokenizer_of(model), texts=[text], model={"max_len": 1024})
    engine = engine_with(tokenizer_of(target), world)
    assert recite(engine, ids_of(tokenizer_of(target), text)) > (2.5 if text is WORLDLY else 3.5)


@pytest.mark.parametrize(
    ("target", "model", "written", "read"),
    [
        (
            "llama3",
            "qwen",
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n<|image|>Hi<|eot_id|>",
            "<|im_start|>user\n\nHi<|im_end|>",
        ),
        (
            "qwen",
            "llama4",
            "<|im_start|><|vision_start|><|image_pad|><|vision_end|><tool_call>{}</tool_call>",
            "<|header_start|><tool_call>{}</tool_call>",
        ),
        (
            "tekken",
            "smollm",
            "[INST][IMG][IMG_END]Hi[/INST]Yes</s>",
            "<|im_start|>Hi<|im_end|>Yes<|im_end|>",
        ),
        ("llama4", "gpt2", "<|header_start|>a<|patch|><|eot|>b", "ab"),
        ("gpt2", "qwen", "<think>So.</think> <tool_call", "<think>So.</think> <tool_call"),
    ],
)
def test_markers_are_mapped_by_their_role_or_their_text_and_others_left_out(
    target, model, written, read
):
    found = read_by(model, target, ids_of(tokenizer_of(target), written))
    assert found == ids_of(tokenizer_of(model), read)


def test_a_marker_that_the_model_spells_out_is_drafted_as_the_targets_one_token():
    text = "I will look that up now.\n</think>\n\n<tool_call>\n{}"
    ids = ids_of(tokenizer_of("qwen"), text)
    engine = engine_with(tokenizer_of("qwen"), RecitingWorld(tokenizer_of("llama3"), texts=[text]))
    at = ids.index(tokenizer_of("qwen").token_to_id("</think>"))
    assert engine.answer([], ids[:at], k=8)[:3] == ids[at : at + 3]


def test_two_tokenizers_that_differ_in_a_few_ids_give_right_drafts():
    own = tokenizer_of("smollm")
    ids = own.get_vocab()
    first = ids["Ġand"]
    second = ids["Ġhad"]
    swapped = Vocabulary("swapped", ids | {"Ġand": second, "Ġhad": first}, range(17))
    text = [{first: second, second: first}.get(id_, id_) for id_ in ids_of(own, PROSE)]
    world = RecitingWorld(own)
    engine = engine_with(own, world, vocabulary=swapped)
    assert recite(engine, text) == recite(engine_with(own, world), ids_of(own, PROSE)) > 4.5


@pytest.mark.parametrize(
    ("name", "first"),
    [("llama3", "<|begin_of_text|>"), ("qwen", "<|endoftext|>"), ("sentencepiece", "<s>")],
)
def test_a_text_starts_with_the_models_own_first_token(name, first):
    assert vocabulary_of(tokenizer_of(name)).start_id == tokenizer_of(name).token_to_id(first)


@pytest.mark.parametrize("name", ["qwen", "sentencepiece"])
def test_vllms_tokenizer_is_spelled_as_its_file_is(name):
    from tests.models.test_loading import engines_vocabulary

    ours = engines_vocabulary(vocabularies.folder_of(name)).token_bytes
    assert ours == vocabulary_of(tokenizer_of(name)).token_bytes


def test_tiktokens_own_encoding_is_spelled_as_its_conversion_is():
    from llama_models.llama3.tokenizer import Tokenizer

    vocabulary = load_vocabulary(Tokenizer.get_instance().model)
    assert vocabulary.token_bytes == vocabulary_of(tokenizer_of("llama3")).token_bytes


@pytest.mark.parametrize(
    ("name", "source", "saved_as"),
    [
        ("tekken", "tekken_240911.json", "tekken.json"),
        ("sentencepiece", "mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3"),
    ],
)
def test_mistrals_own_tokenizers_are_spelled_as_their_conversions_are(
    name, source, saved_as, tmp_path
):
    from tests.models.test_loading import engines_vocabulary

    packaged = vocabularies.packaged("mistral-common", f"mistral_common/data/{source}")
    (tmp_path / saved_as).symlink_to(packaged)
    ours = engines_vocabulary(tmp_path, tokenizer_mode="mistral").token_bytes
    theirs = vocabulary_of(tokenizer_of(name)).token_bytes
    # To Mistral's SentencePiece, the first token is ordinary text: "<unk>".
    assert (ours.lengths[1:], ours.is_byte_level) == (theirs.lengths[1:], theirs.is_byte_level)
    assert ours.joined.removeprefix(b"<unk>") == theirs.joined
