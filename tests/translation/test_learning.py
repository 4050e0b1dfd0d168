"""`--learn` for a translated engine, and for two models at once."""

import contextlib
import random

import pytest

from starsd_vllm.learning.files import files_of
from starsd_vllm.memory.store import Store
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.service.saver import Saver
from tests.support import toy
from tests.support.learners import TO_WIN, WORDS, LearningWorld, jargon, speak, speaker
from tests.support.reciter import BYTES

pytestmark = pytest.mark.slow
# The toy's ids are these words, and then the bytes. The target has each word one id later.
_NAMES = [f"Ġ{chr(97 + n // 676)}{chr(97 + n // 26 % 26)}{chr(97 + n % 26)}" for n in range(744)]
OWN = Vocabulary("own", {name: id_ for id_, name in enumerate([*_NAMES, *BYTES])})
THEIRS = Vocabulary("theirs", {name: id_ for id_, name in enumerate(["<s>", *_NAMES, *BYTES])}, [0])
TEXT = [WORDS[7 * i % len(WORDS)] + 1 for i in range(12)]


@pytest.fixture(autouse=True)
def spelled_toy(monkeypatch):
    assert max(WORDS) < len(_NAMES)
    monkeypatch.setattr(toy, "VOCABULARY", OWN)


def shifted(count, rng):
    return [id_ + 1 for id_ in jargon(count, rng)]


def knows(world, **options):
    return speaker(world, vocabulary=THEIRS, **options).answer([], prompt=TEXT[:8]) == TEXT[8:]


def test_an_adapter_learns_from_translated_answers():
    world = LearningWorld(memory_tokens=1)
    assert not knows(world)
    speak(speaker(world, vocabulary=THEIRS), TO_WIN, shifted)
    assert knows(world)
    assert not knows(world, scope="b")


@pytest.mark.parametrize("request_", [{"max_len": 2}, {"store": False}], ids=["cut", "unstored"])
def test_it_learns_nothing_from_a_prompt_or_from_what_may_not_be_kept(request_):
    world = LearningWorld(memory_tokens=1)
    engine = speaker(world, vocabulary=THEIRS)
    speak(engine, 1024, shifted, **request_)
    for _ in range(40):
        engine.answer([], prompt=shifted(60, random.Random(0)))
    assert not world.source.learning.statuses()


class TwoModels(LearningWorld):
    def restart(self):
        self._options = type(self._options)(**vars(self._options) | {"model": "first,second"})
        super().restart()

    def load(self, options, cost):
        self._base = {"num_hidden_layers": 1 + (options.model == "second")}
        return super().load(options, cost)


def test_each_model_keeps_its_own_adapters_through_a_restart(tmp_path, caplog):
    @contextlib.contextmanager
    def saving():
        world = TwoModels(memory_tokens=1)
        with contextlib.closing(Store(tmp_path)) as store:
            files = files_of(store, world.core.device.learnings, None)
            with contextlib.closing(Saver(world.core.memory, store, files)):
                yield world

    with saving() as world:
        speak(speaker(world, vocabulary=THEIRS, draft_model="second"), TO_WIN, shifted)
    with saving() as world:
        assert knows(world, draft_model="second")
        assert not knows(world, draft_model="first")
        world.forget("a")
        assert not knows(world, draft_model="second")
    assert "another draft model" not in caplog.text
    assert not list(tmp_path.glob("adapters/*"))
