"""Real heads behind the real service. engine/test_heads.py compares their maths with vLLM's."""

import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from examples.train_eagle_head import record
from starsd_vllm import DraftClient, StarSDError
from starsd_vllm.cli import main
from starsd_vllm.client.head_client import HeadClient
from starsd_vllm.hub import HubOptions
from starsd_vllm.models.eagle.checkpoint import read_checkpoint
from starsd_vllm.models.eagle.head import Head
from starsd_vllm.protocol.target import check, describe
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.sources.loading import load_source
from tests.engine.tiny import start_service
from tests.support.simulation import EXACT
from tests.support.tiny_heads import AUX_LAYERS, NUM_TOKENS, PROMPTS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def target(heads):
    return AutoModelForCausalLM.from_pretrained(heads / "target")


@pytest.fixture(scope="module")
def service(heads, tmp_path_factory):
    """This layout names its target. The weights are in int8, as they are by default."""
    folder = tmp_path_factory.mktemp("head")
    with start_service(heads, "speculators", folder, "--quantization", "int8") as service:
        yield service.wait_healthy()


def connect(service, target, dtype="float32"):
    described = describe(target.name_or_path, target.config.to_dict(), dtype, AUX_LAYERS)
    client = HeadClient(service.endpoint, target.name_or_path, described, **EXACT)
    client.wait_ready()
    return client


def read(head, target, target_config, **changes):
    config = json.loads((head / "config.json").read_text()) | changes
    return read_checkpoint(str(head), config, str(target), target_config, HubOptions())


def first_drafts(client, samples, convert=lambda states: states):
    for tag, sample in enumerate(samples):
        client.open(tag, sample.tokens[: sample.prompt_len].tolist())
        states = convert(sample.inner[: sample.prompt_len])
        client.add_states(tag, 0, states.flatten().view(torch.uint8).numpy().data)
    new = {tag: [int(sample.tokens[sample.prompt_len])] for tag, sample in enumerate(samples)}
    return list(client.propose(new, k=2).values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_states_may_have_any_dtype_and_those_of_a_broken_engine_harm_nobody(service, target, dtype):
    samples = record(target, PROMPTS[:3], NUM_TOKENS)
    with connect(service, target) as client:
        expected = first_drafts(client, samples)
        assert any(
            draft == s.tokens[s.prompt_len + 1 :][:2].tolist()
            for draft, s in zip(expected, samples, strict=True)
        )
        first_drafts(client, record(target, PROMPTS[3:], 2), lambda states: states * torch.nan)
    with connect(service, target, dtype) as client:
        found = first_drafts(client, samples, lambda states: states.to(getattr(torch, dtype)))
    assert [draft[0] for draft in found] == [draft[0] for draft in expected]


def test_a_client_without_states_is_refused(service, heads):
    with pytest.raises(StarSDError, match=r"EAGLE head.*vLLM 0\.34 and later"):
        DraftClient(service.endpoint, heads / "target", required=True)


def test_check_prints_the_layers_to_expose(service, heads, models, capsys):
    assert main(["check", service.endpoint, "--target", str(heads / "target")]) == 0
    config = json.loads(shlex.split(capsys.readouterr().out.splitlines()[-1])[-1])
    assert config["speculator_options"] == {"aux_layers": AUX_LAYERS}
    assert main(["check", service.endpoint, "--target", str(models / "target")]) == 1
    assert "2 layers of 128 against 8 layers of 128" in capsys.readouterr().err


def test_a_target_is_known_in_any_dtype_and_told_from_a_retrained_one(heads, tmp_path):
    def described(model, name):
        model.save_pretrained(tmp_path / name)
        return describe(str(tmp_path / name), model.config.to_dict(), "float32", [])

    model = AutoModelForCausalLM.from_pretrained(heads / "target")
    original = described(model, "float32")
    for dtype in (torch.float16, torch.bfloat16):
        copy = described(model.to(dtype), str(dtype))
        assert copy.sample not in (b"", original.sample)
        assert check(copy, original) is None
    model.model.embed_tokens.weight.data *= 1.05
    assert "embeddings differ" in check(described(model, "retrained"), original).message


def test_a_pickled_head_loads_and_shares_only_the_targets_two_ends(heads, target, tmp_path):
    weights = load_file(heads / "eagle/model.safetensors")
    shutil.copytree(heads / "eagle", tmp_path / "head", ignore=lambda *_: ["model.safetensors"])
    torch.save(weights, tmp_path / "head/pytorch_model.bin")
    files = json.loads((heads / "target/model.safetensors.index.json").read_text())["weight_map"]
    unused = set(files.values()) - {files["lm_head.weight"], files["model.embed_tokens.weight"]}
    assert unused
    shutil.copytree(heads / "target", tmp_path / "target", ignore=lambda *_: unused)
    found = read(tmp_path / "head", tmp_path / "target", target.config)
    weights["lm_head.weight"] = target.lm_head.weight
    weights["embed_tokens.weight"] = target.model.embed_tokens.weight
    torch.testing.assert_close(found.weights, weights, rtol=0, atol=0)


class TestPublishedForms:
    @pytest.fixture
    def changed(self, heads, target, tmp_path):
        """Reads the EAGLE-3 head with other tensors, or another config."""

        def run(tensors=(), **changes):
            shutil.copytree(heads / "eagle3", tmp_path, dirs_exist_ok=True)
            weights = load_file(heads / "eagle3/model.safetensors") | dict(tensors)
            save_file(weights, tmp_path / "model.safetensors")
            return read(tmp_path, heads / "target", target.config, **changes)

        return run

    @pytest.mark.parametrize(
        ("suffix", "shape"),
        [("scale", ()), ("scale", (256,)), ("scale", (256, 1)), ("scale_inv", (3, 2))],
    )
    def test_fp8_scales_are_applied(self, changed, suffix, shape):
        name = "mlp.up_proj.weight"
        scale = (torch.rand(shape) + 0.5) / 300
        whole = scale.reshape(-1, 1)
        if suffix == "scale_inv":
            whole = torch.kron(scale, torch.ones(96, 96))[:256, :128]
        expected = changed().weights[f"layers.0.{name}"]
        tensors = {
            f"midlayer.{name}": (expected / whole).to(torch.float8_e4m3fn),
            f"midlayer.{name}_{suffix}": scale,
            "midlayer.mlp.up_proj.input_scale": torch.ones(()),
        }
        found = changed(tensors, quantization_config={"weight_block_size": [96, 96]})
        assert (found.weights[f"layers.0.{name}"] - expected).norm() < 0.04 * expected.norm()

    @pytest.mark.parametrize(
        ("tensors", "message"),
        [
            ({"midlayer.gate.weight": torch.ones(2, 2)}, "no use for its layers.0.gate.weight"),
            ({"fc.weight": torch.ones(128, 384, dtype=torch.int8)}, "has no weight_scale"),
        ],
    )
    def test_a_tensor_that_we_would_not_use_rightly_is_an_error(self, changed, tensors, message):
        with pytest.raises(StarSDError, match=message):
            changed(tensors)

    @pytest.mark.parametrize(
        ("changes", "expected"),
        [
            ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 6]}}, [2, 4, 7]),
            ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 3, 6]}}, [2, 3, 6]),
            ({"eagle_aux_hidden_state_layer_ids": [1, 3, 6]}, [1, 3, 6]),
            ({"eagle_config": None}, AUX_LAYERS),
        ],
    )
    def test_nested_ids_that_begin_at_one_name_a_layers_output(self, changed, changes, expected):
        assert changed(**changes).aux_layers == expected

    @pytest.mark.parametrize(
        "changes",
        [
            {"model_type": "kimi_k2", "architectures": ["LlamaForCausalLMEagle3"]},
            {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}},
            {"rope_parameters": {"rope_type": "mrope", "mrope_section": [4, 6, 6]}},
        ],
    )
    def test_llama_layers_under_another_label_compute_the_same(self, changed, changes):
        tokens = torch.arange(5)
        features = torch.randn(5, 128)
        found, expected = (
            Head(*checkpoint[:2]).forward(tokens, tokens, features, lambda _, q, *more: q)
            for checkpoint in (changed(**changes), changed())
        )
        assert torch.equal(found, expected)

    def test_other_layers_are_refused(self, changed):
        with pytest.raises(StarSDError, match="Llama's or Qwen3's, not kimi_k2"):
            changed(model_type="kimi_k2", architectures=["Eagle3DeepseekV2ForCausalLM"])

    def test_the_heads_need_not_divide_the_hidden_size(self, changed):
        tensors = {"q": torch.ones(6 * 32, 256), "o": torch.ones(128, 6 * 32)}
        tensors = {f"midlayer.self_attn.{name}_proj.weight": t for name, t in tensors.items()}
        config = changed(tensors, num_attention_heads=6).config
        assert (config.hidden_size, config.head_dim) == (128, 32)


@pytest.mark.parametrize(
    ("head", "target_name", "message"),
    [
        ("eagle", None, "add --target-model"),
        ("eagle3", None, "Add --target-model"),
        ("target", "target", "is no EAGLE head"),
        ("eagle3", "none", "there is no such folder"),
    ],
)
def test_a_mistake_is_named(heads, head, target_name, message):
    target_model = target_name and str(heads / target_name)
    options = ServiceOptions(model=str(heads / head), target_model=target_model, device="cpu")
    with pytest.raises(StarSDError, match=message):
        load_source(options)
