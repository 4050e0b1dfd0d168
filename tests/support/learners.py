"""A simulated world whose service runs a tiny real draft model under `--learn`."""

import dataclasses
import random

import torch

from starsd_vllm.learning.trainer import Workspace
from starsd_vllm.models import paths
from starsd_vllm.sources.learner import LearningSource
from tests.support import toy
from tests.support.simulation import EXACT, Engine, World
from tests.support.tiny_models import tiny_model
from tests.support.watched import Watched

SLICE_S = 0.0002
TO_WIN = 4096  # tokens of jargon, until an adapter knows it
WORDS = range(260, 290)


class WatchedLearningSource(Watched, LearningSource):
    pass


class LearningWorld(World):
    def __init__(self, base=(), **options):
        self._base = dict(base)
        self.slices = []
        options = {"learn": True, "max_adapters": 3, "lookahead": False, "token_s": 1e-5, **options}
        super().__init__(model={"check": False}, **options)

    def load(self, options, cost):
        torch.set_num_threads(1)
        model = tiny_model("qwen3", vocab_size=toy.VOCAB_SIZE, **self._base)
        cpu = torch.device("cpu")
        with torch.no_grad():  # so that a hidden state tells the last token, and is soon learned
            model.model.embed_tokens.weight *= 100
        self.workspace = Workspace(model, cpu, options.max_adapters)
        settings = paths.Settings(cpu, torch.float32, int8=False, kv_cache_memory_bytes=1 << 24)
        cached = paths.build_model(model, list(range(60)), settings)
        cached.profile = dataclasses.replace(cached.profile, cost=cost)
        return WatchedLearningSource(cached, toy.VOCABULARY, self.workspace, options)

    def _turn(self):
        """A slice takes the service's time, as a pass does."""
        super()._turn(may_launch=False)
        core = self.core
        if core.launched_at is None and self.pass_ends_at <= self.now:
            if learning := core.next_learning():
                self.slices.append((bool(self.sessions.waiting), self.source.busy().any()))
                learning.run_slice()
                core.note_slice(SLICE_S)
                self.pass_ends_at = self.now + SLICE_S
            else:
                core.launch(self.now)

    def statuses(self):
        """By whether the scope is a request's own, where there is one engine's scope."""
        return {bool(each.key.narrowed): each for each in self.source.learning.statuses()}


def jargon(count, rng, stride=7):
    """Each word has one follower, which a random model cannot know."""
    first = rng.randrange(len(WORDS))
    return [WORDS[(first + stride * i) % len(WORDS)] for i in range(count)]


def noise(count, rng):
    return rng.choices(range(toy.VOCAB_SIZE), k=count)


def speaker(world, **options):
    return Engine(world, **{**EXACT, "scope": "a", "has_drafter": False, **options})


def speak(engine, num_tokens, text=jargon, step_s=0.01, k=1, **request):
    """Answers of 16 tokens, 32 at a time. Each step commits one token."""
    rng = random.Random(engine.rng.random())
    for _ in range(num_tokens // 512):
        answers = [text(18, rng) for _ in range(32)]
        for tag, answer in enumerate(answers):
            engine.open(tag, answer[:1], **request)
        for at in range(1, 18):
            engine.say_each({tag: answer[at : at + 1] for tag, answer in enumerate(answers)}, k)
            engine.sleep(step_s)
    for tag in list(engine.sessions):
        engine.release(tag)
    engine.sleep(0.2)
