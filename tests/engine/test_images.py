"""Requests with images, in one batch with requests of text, on a tiny random LLaVA."""

import base64
import contextlib
import io
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    CLIPImageProcessor,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

from tests.engine.tiny import drafting, generate, on_each, prompt, start_engine, start_service
from tests.support.waiting import has_no_sessions

pytestmark = [pytest.mark.vllm, pytest.mark.matrix]
TEMPLATE = (
    "{% for part in messages[0].content %}{{ part.text if part.type == 'text' else '<image>' }}"
    "{% endfor %}"
)


def save_llava(text_model, folder):
    """Save a LLaVA that has this language model and a random vision tower."""
    text = AutoModelForCausalLM.from_pretrained(text_model)
    tokenizer = AutoTokenizer.from_pretrained(text_model)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    vision = CLIPVisionConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2,
        image_size=32, patch_size=8, hidden_act="silu",
    )  # fmt: skip
    image_id = tokenizer.convert_tokens_to_ids("<image>")
    torch.manual_seed(0)
    model = LlavaForConditionalGeneration(
        LlavaConfig(vision_config=vision, text_config=text.config, image_token_index=image_id)
    )
    model.model.language_model = text.model
    model.lm_head = text.lm_head
    model.save_pretrained(folder)
    # vLLM expects the names that published checkpoints have.
    path = folder / "model.safetensors"
    weights = load_file(path)
    tower = re.compile(r"^vision_tower\.(?!vision_model)")
    save_file({tower.sub("vision_tower.vision_model.", k): v for k, v in weights.items()}, path)
    LlavaProcessor(
        CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)


def describe(engine, colour):
    """Return the token ids of the answer to an image of one colour."""
    from PIL import Image

    png = io.BytesIO()
    Image.new("RGB", (32, 32), colour).save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "rain"}]
    reply = engine.client().chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": content}],
        temperature=0,
        max_tokens=16,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )
    return reply.choices[0].token_ids


def test_an_image_request_is_the_same_and_stays_in_the_engine(models, tmp_path):
    target = tmp_path / "llava"
    save_llava(models / "padded-target", target)
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(start_service(models, "draft", tmp_path))
        plain, ours = (
            stack.enter_context(start_engine("0.36", target, endpoint, log=tmp_path / name))
            for name, endpoint in (("plain.log", None), ("ours.log", service.endpoint))
        )
        for server in (service, plain, ours):
            server.wait_healthy()

        def outputs(engine):
            return on_each(
                ("red", "blue", None),
                lambda colour: describe(engine, colour) if colour else generate(engine, prompt(20)),
            )

        expected = outputs(plain)
        assert expected[0] != expected[1]
        assert outputs(ours) == expected
        assert service.metric("starsd:prefill_tokens_total") == 20
        with drafting(ours):
            generate(ours, prompt(21), 24)
        assert has_no_sessions(service)
