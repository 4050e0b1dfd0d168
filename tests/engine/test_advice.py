"""Passes every `vllm serve` line that we print or document to vLLM's config, on a mocked H100."""

import contextlib
import io
import json
import random
import re
import shlex
import subprocess
import sys
from typing import get_args

import pytest
from transformers import LlamaConfig, Qwen2Config, Qwen3_5TextConfig, Qwen3Config

from harness.launch import ROOT
from starsd_vllm.cli import main
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.verdict import DRAFT_MODEL, MIX, SUFFIX, WITH_DRAFT_MODEL, lines_to_run
from starsd_vllm.models.paths import cuda_kv_bytes
from tests.support import toy
from tests.support.mocked_h100 import MEMORY_BYTES, RESULT
from tests.test_manual import PAGES, commands_of

pytestmark = pytest.mark.vllm
FLAG = "--speculative-config"
TARGETS = ("dense", "hybrid", "modules")
TOO_LONG = {
    "num_speculative_tokens": 16,
    "enable_adaptive_verification": True,
    "speculator_options": {"head_tokens": 3},
}


def save_configs(folder):
    """Save each model's config, since no weights are needed. The hybrid is as Qwen3.5-9B."""
    small = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
    mimo = Qwen2Config(num_hidden_layers=4, **small).to_dict()
    mimo["architectures"] = ["MiMoForCausalLM"]
    hybrid = Qwen3_5TextConfig(architectures=["Qwen3_5ForCausalLM"]).to_dict()
    eagle3 = LlamaConfig(num_hidden_layers=1, vocab_size=mimo["vocab_size"], **small).to_dict()
    dflash = Qwen3Config(num_hidden_layers=1, **small).to_dict()
    dflash["dflash_config"] = {"mask_token_id": 0, "target_layer_ids": [1, 2]}
    configs = {
        "dense": mimo | {"num_nextn_predict_layers": 1},
        "modules": mimo | {"num_nextn_predict_layers": 3},
        "hybrid": hybrid | {"mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"},
        "draft": mimo | {"architectures": ["Qwen2ForCausalLM"]},
        "eagle3": eagle3 | {"architectures": ["LlamaForCausalLMEagle3"]},
        "dflash": dflash | {"architectures": ["DFlashDraftModel"]},
    }
    for name, config in configs.items():
        (folder / name).mkdir()
        toy.save_tokenizer(folder / name)
        (folder / name / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))


def line(target, config):
    return ["vllm", "serve", str(target), FLAG, json.dumps(config)]


def joined(text):
    """Puts each command on one line. Its later lines are indented."""
    return re.sub(r"\\?\n  +", " ", text)


def printed_by(*words):
    """Run a `starsd` command, and return the `vllm serve` lines that it prints.

    A line that has only `--speculative-config` stands for the line before it, with that config.
    """
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(list(map(str, words))) == 0
    lines = []
    for text in joined(output.getvalue()).splitlines():
        if text.startswith(("vllm serve", FLAG)):
            found = shlex.split(text)
            lines.append(found if found[0] == "vllm" else [*lines[-1][:-2], *found])
    assert lines
    return lines


def documented(folder):
    """Yield each of the manual's `vllm serve` lines, for each of our targets that it suits."""
    for page in PAGES:
        for words in commands_of(page):
            if words[:2] != ["vllm", "serve"] or FLAG not in words:
                continue
            has_checkpoint = "HEAD" in words[-1]
            for target in TARGETS[:1] if has_checkpoint else TARGETS:
                config = words[-1].replace("HEAD", str(folder / "eagle3"))
                yield ["vllm", "serve", str(folder / target), *words[3:-1], config]


def advised_by_eval(folder):
    """Yield the lines of `starsd eval` for a log of repeated answers, where long drafts pay."""
    rng = random.Random(0)
    stock = [rng.sample(range(1000), 80) for _ in range(30)]
    records = [{"prompt_token_ids": [n], "output_token_ids": rng.choice(stock)} for n in range(99)]
    (folder / "log").write_text("\n".join(map(json.dumps, records)))
    for target in TARGETS:
        words = ["eval", folder / "log", "--target", folder / target, "--batch-size", 8]
        yield from printed_by(*words, "--engines", 8)
        yield from printed_by(*words, "--head-acceptance", "0.6,0.5,0.45,0.4,0.35", "--head-ms", 0)


def with_a_draft_model(folder):
    """Yield `eval`'s lines for each set-up with a draft model, with a fixed and an adaptive k."""
    options = EvalOptions(target=str(folder / "dense"), draft=str(folder / "draft"))
    fixed = {"k": 8, "adaptive": False}
    for shared in (fixed, {"k": 8, "adaptive": True}):
        best = {DRAFT_MODEL: shared, MIX: shared | {"replicas": 2}}
        best |= dict.fromkeys(WITH_DRAFT_MODEL, fixed | {"head_tokens": 2})
        speeds = dict.fromkeys([*best, SUFFIX], 1.0)
        results = {"best": best, "tokens_per_second": speeds, "tokens_per_second_per_gpu": speeds}
        for name in (DRAFT_MODEL, WITH_DRAFT_MODEL[1], MIX):
            lines = map(joined, lines_to_run(options, results | {"advised": name, "setup": name}))
            yield from (shlex.split(text) for text in lines if text.startswith("vllm serve"))


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    """Map each group's name to its lines, each with what vLLM made of it in one shared process."""
    from vllm.config.speculative import MTPModelTypes

    folder = tmp_path_factory.mktemp("targets")
    save_configs(folder)
    checks = [["--target", folder / target] for target in TARGETS]
    checks += [
        ["--target", folder / "dense", "--head-method", name, "--head-model", folder / name]
        for name in ("eagle3", "dflash")
    ]
    dflash = {"method": "starsd+dflash", "model": str(folder / "dflash")}
    groups = {
        "the manual": list(documented(folder)),
        "check": [each for words in checks for each in printed_by("check", *words)],
        "eval": [*advised_by_eval(folder), *with_a_draft_model(folder)],
        "names": [
            line(folder / "dense", {"method": f"starsd+{name}", "num_speculative_tokens": 3})
            for name in get_args(MTPModelTypes)
        ],
        "too long": [
            line(folder / "hybrid", TOO_LONG | {"method": "starsd+mtp"}),
            line(folder / "modules", TOO_LONG | {"method": "starsd+mtp"}),
            line(folder / "dense", TOO_LONG | dflash),
            line(
                folder / "dense",
                TOO_LONG | {"method": "starsd+mtp", "enable_adaptive_verification": False},
            ),
        ],
    }
    lines = [[*words, "--skip-tokenizer-init"] for group in groups.values() for words in group]
    process = subprocess.run(
        [sys.executable, "-m", "tests.support.mocked_h100"],
        input=json.dumps(lines),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-4000:]
    said = (text.partition(RESULT)[2] for text in process.stdout.splitlines())
    results = map(json.loads, filter(None, said))
    return {name: [(words, next(results)) for words in group] for name, group in groups.items()}


@pytest.mark.parametrize("source", ["the manual", "check", "eval"])
def test_vllm_takes_each_line_and_it_costs_no_graphs_and_no_states(resolved, source):
    assert {words[2].rpartition("/")[2] for words, _ in resolved[source]} == set(TARGETS)
    for words, found in resolved[source]:
        assert (found.get("error"), found.get("warnings")) == (None, []), words
        # Check the same things again, from vLLM's own figures and not from our warnings.
        head_tokens = json.loads(words[-1]).get("speculator_options", {}).get("head_tokens")
        assert not found["is_hybrid"] or found["k"] <= (head_tokens or 4), words
        assert not (found["has_modules"] and found["adapts"]), words
        if found["method"] == "dflash":
            assert found["graph_requests"] >= 0.95 * 512 / (head_tokens + 1), words


def test_a_dense_target_is_still_advised_a_long_draft(resolved):
    lengths = [found["k"] for words, found in resolved["check"] if words[2].endswith("dense")]
    assert max(lengths) == 16


def test_each_of_vllms_names_for_mtp_works_after_our_prefix(resolved):
    assert len(resolved["names"]) > 20
    assert {found.get("method") for _, found in resolved["names"]} == {"mtp"}


def test_a_k_that_is_too_long_gets_a_warning_with_the_size_of_the_loss(resolved):
    said = [found.get("error") or " ".join(found["warnings"]) for _, found in resolved["too long"]]
    hybrid, modules, dflash, fixed = said
    assert "983 MB of them on a GPU, against 211 MB" in hybrid
    assert "GDN kernel takes 16 at most" in hybrid
    assert "nearly every step loses them" in modules
    assert "510 tokens. With k=16, this head runs eagerly above 30 requests" in dflash
    assert "510 tokens. With k=16, a step of 31 requests" in fixed


@pytest.mark.parametrize("weights_gib", [0.3, 1.2, 2.3], ids=["135M", "0.6B", "1B"])
def test_a_stock_engine_finds_its_memory_free_next_to_a_service_with_no_flags(weights_gib):
    from vllm.config import CacheConfig

    gib = 1 << 30
    weights = int(weights_gib * gib)
    # These two are allowances, since neither has been measured.
    context = int(0.75 * gib)
    activations = int(0.75 * gib)
    cache = cuda_kv_bytes(MEMORY_BYTES - weights - context, MEMORY_BYTES, weights, None)
    free = MEMORY_BYTES - weights - cache - activations - 2 * context
    assert cache >= gib
    assert free >= CacheConfig.DEFAULT_GPU_MEMORY_UTILIZATION * MEMORY_BYTES
