"""A draft model that knows some texts by heart, in the tokens of its real tokenizer."""

import functools

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from starsd_vllm.models.interface import Candidates
from starsd_vllm.protocol.token_bytes import BYTE_LEVEL
from starsd_vllm.protocol.vocabulary import Vocabulary
from tests.support import toy
from tests.support.simulation import EXACT, Engine, World
from tests.support.watched import WatchedModelSource

CONTEXT_LEN = 4
BYTES = [chr(BYTE_LEVEL.get(byte, byte)) for byte in range(256)]
PROSE = (
    "The lighthouse keeper's daughter counted ships for eleven years, and wrote each one down.\n\n"
    "Nobody had asked her to. When the harbourmaster finally read her notebooks, he found that "
    "three Norwegian trawlers had never been registered (unbelievably), and that a Portuguese "
    "schooner had sailed past twice on the same afternoon.\n\n"
    '"Why didn\'t you tell me?" he asked. She shrugged, and sharpened another pencil.\n'
)
CODE = (
    "def median(values):\n    ordered = sorted(values)\n    if not ordered:\n"
    '        raise ValueError("nothing to order")\n\n    middle = len(ordered) // 2\n'
    "    return ordered[middle] * 1000003 + 31415926535  # 2718281828\n"
    "\tprint(f'{median.__name__:>12}',        0x7FFF)\n"
)
WORLDLY = (
    "灯塔看守人的女儿数了十一年的船\uff0c并把每一艘都记了下来。没有人要求她这样做。"
    "Der Hafenmeister las ihre Hefte \u2014 und schwieg. Ещё три судна не были учтены. "
    "灯台の娘は船を数えた 🚢🧮👩\u200d🔬 𓂀 ꙮ, और फिर सो गई।\n"
)
TEXTS = {"prose": PROSE, "code": CODE, "other scripts": WORLDLY}


@functools.cache
def small_tokenizer(name):
    """Each is trained on other text and to another size, so that they split words differently."""
    text, size, special = {
        "model": (PROSE + CODE, 420, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]),
        "target": (WORLDLY + CODE + PROSE[200:], 600, ["<|eot_id|>", "<|image|>"]),
    }[name]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.add_tokens(["<think>", "</think>"] if name == "target" else ["</think>"])
    return tokenizer


@functools.cache
def vocabulary_of(tokenizer):
    return Vocabulary.of(tokenizer)


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


class Reciter(toy.ToyModel):
    """Its first candidate is what followed the longest context that it knows. Others are junk."""

    def __init__(self, tokenizer, texts, **options):
        super().__init__(**options)
        self._vocab_size = tokenizer.get_vocab_size()
        self._following = {}
        for text in texts:
            ids = ids_of(tokenizer, text)
            for end in range(1, len(ids)):
                for start in range(max(end - CONTEXT_LEN, 0), end):
                    self._following.setdefault(tuple(ids[start:end]), ids[end])

    def launch(self, batch):
        self.store(batch)
        spans = batch.logit_spans[:, None]
        at = batch.indices[batch.logit_indices][:, None] + np.arange(1 - CONTEXT_LEN, 1)
        cells = batch.first_cells[spans] + toy.cells_of(batch, spans, np.maximum(at, 0))
        contexts = self.kv[cells, 0]
        ids, probs = toy.predict(contexts[:, -3:])
        ids %= self._vocab_size
        for row, context in enumerate(map(tuple, contexts.tolist())):
            known = (self._following.get(context[start:]) for start in range(CONTEXT_LEN))
            ids[row, 0] = next((each for each in known if each is not None), ids[row, 0])
        return Candidates(ids, probs)


class RecitingWorld(World):
    def __init__(self, tokenizer=None, texts=(PROSE, CODE, WORLDLY), **options):
        self.tokenizer = tokenizer or small_tokenizer("model")
        self._texts = texts
        super().__init__(**options)

    def load(self, options, **model):
        self.model = Reciter(self.tokenizer, self._texts, **model)
        return WatchedModelSource(self.model, vocabulary_of(self.tokenizer), options)

    def window(self):
        """The tokens of its one session, how many of those are loose, and their overhang."""
        [slot] = self.sessions.engine_by_slot
        state = self.source.state
        window = state.windows[slot]
        tokens = state.tokens[slot, : window["length"]].tolist()
        return tokens, int(window["num_loose"]), int(state.sessions[slot]["overhang"])


def engine_with(tokenizer, world, **options):
    vocabulary = vocabulary_of(tokenizer)
    options = EXACT | {"vocabulary": vocabulary} | options
    return Engine(world, vocab_size=vocabulary.size, **options)


def recite(engine, ids, prompt_len=6, k=4, verify_s=0.0, **request):
    """A target says these tokens, and accepts each draft as far as it is right. Tokens per step."""
    engine.open("a", ids[:prompt_len], **request)
    at = prompt_len
    num_steps = 0
    while at < len(ids):
        count = 1
        for drafted, token in zip(engine.drafts["a"], ids[at:-1], strict=False):
            if drafted != token:
                break
            count += 1
        engine.say("a", ids[at : at + count], k)
        engine.sleep(verify_s)
        at += count
        num_steps += 1
    return (len(ids) - prompt_len) / num_steps
