"""Qwen3.5, LFM2 and Gemma 4 in the real service, against `transformers`. The weights are random."""

import dataclasses
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from starsd_vllm.models import paths
from starsd_vllm.models.batch import MIN_CARRIES
from starsd_vllm.models.cache import bytes_of
from starsd_vllm.models.fused_model import FusedModel
from starsd_vllm.models.loading import load_model
from starsd_vllm.models.options import ModelOptions
from starsd_vllm.models.self_check import SAMPLE_TEXT
from tests.support import tiny_target, toy
from tests.support.simulation import EXACT, Engine, World
from tests.support.tiny_models import HYBRIDS, VOCAB_SIZE, tiny_model
from tests.support.watched import WatchedModelSource

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
torch.set_num_threads(1)


class HybridWorld(World):
    def __init__(self, model, num_pages, **options):
        slabs = FusedModel(model, CPU, torch.float32).slabs
        budget = num_pages * bytes_of(slabs, carried=False)
        budget += MIN_CARRIES * bytes_of(slabs, carried=True)
        settings = paths.Settings(CPU, torch.float32, int8=False, kv_cache_memory_bytes=budget)
        self.paged = paths.build_model(model, list(range(60)), settings)
        super().__init__(model={"check": False}, token_s=1e-5, **options)

    def load(self, options, cost):
        self.paged.profile = dataclasses.replace(self.paged.profile, cost=cost)
        return WatchedModelSource(self.paged, toy.VOCABULARY, options)


@pytest.mark.parametrize("family", HYBRIDS)
@torch.no_grad()
def test_drafts_are_the_greedy_continuation_across_rejections_forks_and_evictions(family):
    model = tiny_model(family, tie_word_embeddings=False, final_logit_softcapping=None)
    rng = random.Random(0)
    model.lm_head.weight *= 2  # so that runners-up are likely enough for a branch
    world = HybridWorld(model, num_pages=40, overlaps=True)
    engine = Engine(world, **EXACT)
    shared = rng.choices(range(VOCAB_SIZE), k=37)

    def second_best(history):
        return model(torch.tensor([history])).logits[0, -1].topk(2).indices[1].item()

    def step(tags):
        new = {tag: engine.drafts[tag][: rng.randint(0, 4)] for tag in tags}
        for tag in tags:
            new[tag].append(second_best(engine.histories[tag] + new[tag]))
        for tag, draft in engine.say_each(new).items():
            if tag in tags:
                logits = model(torch.tensor([engine.histories[tag] + draft[:3]])).logits[0]
                assert draft == logits[-4:].argmax(-1).tolist()
        engine.sleep(0.05)
        world.check_accounts()

    engine.open(0, shared)
    for _ in range(12):
        step([0])
    num_foreseen = engine.counters.hits
    for tag in range(1, 14):
        engine.open(tag, shared + rng.choices(range(VOCAB_SIZE), k=3 * tag), num_cached=32)
        step([tag, rng.randrange(tag)])
    assert num_foreseen >= 3  # each by a branch, since the target never took the best token
    assert world.totals.reused_tokens >= 32
    assert world.totals.evictions > 0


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
