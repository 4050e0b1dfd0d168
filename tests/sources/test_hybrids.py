"""Qwen3.5, LFM2 and Gemma 4 in the real service, against `transformers`. The weights are random."""

import dataclasses
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from starsd_vllm.models import paths
from starsd_vllm.models.loading import load_model
from starsd_vllm.models.options import ModelOptions
from starsd_vllm.models.self_check import SAMPLE_TEXT
from starsd_vllm.models.window import SINK_LEN
from tests.support import tiny_target, toy
from tests.support.simulation import EXACT, Engine, World
from tests.support.tiny_models import HYBRIDS, VOCAB_SIZE, tiny_model
from tests.support.watched import WatchedModelSource

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
WINDOW = 96
torch.set_num_threads(1)


class HybridWorld(World):
    def __init__(self, model, **options):
        settings = paths.Settings(
            CPU, torch.float32, int8=False, max_model_len=WINDOW, kv_cache_memory_bytes=1 << 24
        )
        self.cached = paths.build_model(model, list(range(60)), settings)
        super().__init__(model={"check": False}, token_s=1e-5, **options)

    def load(self, options, cost):
        self.cached.profile = dataclasses.replace(self.cached.profile, cost=cost)
        return WatchedModelSource(self.cached, toy.VOCABULARY, options)


@pytest.mark.parametrize("family", HYBRIDS)
@torch.no_grad()
def test_drafts_are_the_greedy_continuation_across_rejections_forks_and_slides(family):
    model = tiny_model(family, tie_word_embeddings=False, final_logit_softcapping=None)
    rng = random.Random(0)
    model.lm_head.weight *= 2  # so that runners-up are likely enough for a branch
    world = HybridWorld(model, overlaps=True)
    engine = Engine(world, **EXACT)
    shared = rng.choices(range(VOCAB_SIZE), k=37)

    def window_of(tag):
        history = engine.histories[tag]
        slot = world.core.registry.all_engines()[0].slots[engine.sessions[tag].number]
        return history[:SINK_LEN] + history[SINK_LEN + world.source.state.windows[slot][1] :]

    def second_best(text):
        return model(torch.tensor([text])).logits[0, -1].topk(2).indices[1].item()

    def step(tags):
        new = {tag: engine.drafts[tag][: rng.randint(0, 4)] for tag in tags}
        engine.sleep(0.001)
        before = {tag: window_of(tag) for tag in tags}
        for tag in tags:
            new[tag].append(second_best(before[tag] + new[tag]))
        num_hits = engine.counters.hits
        drafts = engine.say_each(new)
        engine.sleep(0.05)
        for tag in tags:
            # Look-ahead was done before the service heard of the step, and so before any slide.
            was_at_hand = engine.counters.hits > num_hits
            text = before[tag] + new[tag] if was_at_hand else window_of(tag)
            logits = model(torch.tensor([text + drafts[tag][:3]])).logits[0]
            assert drafts[tag] == logits[-4:].argmax(-1).tolist()
        world.check_accounts()

    engine.open(0, shared)
    for _ in range(45):
        step([0])
    num_foreseen = engine.counters.hits
    for tag in range(1, 14):
        engine.open(tag, shared + rng.choices(range(VOCAB_SIZE), k=9 * tag), num_cached=32)
        step([tag])
        step([rng.choice(list(engine.sessions))])
        if tag % 2:
            engine.release(tag)
    assert num_foreseen >= 3  # each by a branch, since the target never took the best token
    assert len(window_of(0)) < len(engine.histories[0]) - WINDOW // 2
    assert (world.totals.reused_tokens > 0) == (not world.cached.profile.is_recurrent)


@pytest.mark.parametrize(
    ("family", "kind", "vision"),
    [
        ("qwen3_5_text", "qwen3_5", {"depth": 1, "hidden_size": 16, "num_heads": 2}),
        ("gemma4_text", "gemma4", None),
    ],
)
def test_the_text_of_a_multimodal_checkpoint_is_served(tmp_path, family, kind, vision):
    text = tiny_model(family, vocab_size=tiny_target.VOCAB_SIZE, vocab_size_per_layer_input=320)
    config = AutoConfig.for_model(kind, text_config=text.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.get_decoder().load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    tiny_target.tiny_tokenizer(SAMPLE_TEXT).save_pretrained(tmp_path)
    options = ModelOptions(str(tmp_path), quantization="none", kv_cache_memory_bytes=1 << 22)
    assert load_model(options).model.profile.path == "fused"
