"""Models and tokenizers as people keep them, under the flags of `vllm serve`."""

import json
import shlex
import shutil
import sys
import tempfile
from importlib import resources
from types import SimpleNamespace

import msgspec
import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from harness.launch import DRAFT_MODEL
from starsd_vllm import StarSDError, hub
from starsd_vllm.cli import main
from starsd_vllm.engine.startup import read_tokenizer
from starsd_vllm.hub import HubOptions
from starsd_vllm.models.loading import load_model
from starsd_vllm.models.options import ModelOptions
from starsd_vllm.protocol.vocabulary import Vocabulary, load_vocabulary
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.slow
TEKKEN_SIZE = 1800


def load(model, **options):
    small = {"device": "cpu", "quantization": "none", "kv_cache_memory_bytes": 1 << 22}
    return load_model(ModelOptions(str(model), **small, **options))


def engines_vocabulary(folder, **settings):
    """By vLLM's own choice of a tokenizer."""
    name = str(folder)
    defaults = {"model": name, "tokenizer": name, "runner_type": "generate", "code_revision": None}
    defaults |= {"tokenizer_mode": "auto", "tokenizer_revision": None, "trust_remote_code": False}
    config = SimpleNamespace(**defaults | settings, get_vocab_size=lambda: 320)
    return read_tokenizer(config, has_scope=False)[0]


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """The start of Mistral's real tekken.json, in each way that a model may have it."""
    root = tmp_path_factory.mktemp("mistral")
    tekken = json.loads((resources.files("mistral_common") / "data/tekken_240718.json").read_text())
    tekken["config"]["default_vocab_size"] = TEKKEN_SIZE
    del tekken["vocab"][TEKKEN_SIZE - tekken["config"]["default_num_special_tokens"] :]
    tiny_model("mistral", vocab_size=TEKKEN_SIZE).save_pretrained(root / "tekken")
    (root / "tekken/tekken.json").write_text(json.dumps(tekken))
    shutil.copytree(root / "tekken", root / "both")
    converted = AutoTokenizer.from_pretrained(root / "tekken", mistral_format=False)
    converted.backend_tokenizer.save(str(root / "both/tokenizer.json"))
    shutil.copytree(root / "both", root / "json", ignore=lambda *_: ["tekken.json"])
    shutil.copytree(root / "both", root / "consolidated")
    (root / "consolidated/consolidated.safetensors").touch()
    return root


@pytest.mark.parametrize("draft", ["tekken", "both", "json", "consolidated"])
def test_a_mistral_draft_serves_engines_with_either_spelling(mistral, draft):
    served = load(mistral / draft).vocabulary
    tekken, plain = (
        engines_vocabulary(mistral / "both", tokenizer_mode=mode).fingerprint()
        for mode in ("mistral", "hf")
    )
    assert tekken.digest != plain.digest
    assert served.accepts(tekken)
    assert served.accepts(plain)
    assert not served.accepts(msgspec.structs.replace(tekken, digest=b"1", byte_digest=b"2"))


def test_swapped_tokens_differ_in_their_bytes_too(mistral):
    ids = Tokenizer.from_file(str(mistral / "json/tokenizer.json")).get_vocab()
    ids["Ġthe"], ids["Ġof"] = ids["Ġof"], ids["Ġthe"]
    engine = engines_vocabulary(mistral / "both", tokenizer_mode="mistral")
    assert not Vocabulary("swapped", ids).accepts(engine.fingerprint())


@pytest.mark.parametrize(
    ("folder", "mode"),
    [("both", "mistral"), ("both", "auto"), ("consolidated", "auto"), ("consolidated", "hf")],
)
def test_check_sees_what_the_engine_will(mistral, folder, mode):
    ours = load_vocabulary(mistral / folder, HubOptions(tokenizer_mode=mode))
    theirs = engines_vocabulary(mistral / folder, tokenizer_mode=mode)
    assert ours.fingerprint() == theirs.fingerprint()


def test_an_engine_that_skips_its_tokenizer_starts_with_old_files_or_none(models, tmp_path, caplog):
    old = tmp_path / "old"
    bare = tmp_path / "bare"
    tiny_model("gpt2").config.save_pretrained(old)
    Tokenizer.from_file(str(models / "target/tokenizer.json")).model.save(str(old))
    assert {path.name for path in old.iterdir()} == {"config.json", "vocab.json", "merges.txt"}
    served = load_vocabulary(models / "draft")
    assert served.accepts(engines_vocabulary(old, skip_tokenizer_init=True).fingerprint())
    assert served.accepts(load_vocabulary(old).fingerprint())
    bare.mkdir()
    assert not served.accepts(engines_vocabulary(bare, skip_tokenizer_init=True).fingerprint())
    assert "Name one with --tokenizer" in caplog.text


def test_the_tokenizer_and_the_config_may_come_from_elsewhere(models, tmp_path):
    shutil.copytree(models / "draft", tmp_path / "weights", ignore=shutil.ignore_patterns("*.json"))
    elsewhere = {"hf_config_path": str(models / "draft")}
    with pytest.raises(StarSDError, match="cannot load the tokenizer"):
        load(tmp_path / "weights", **elsewhere)
    changes = {"hf_overrides": {"max_position_embeddings": 128}}
    loaded = load(tmp_path / "weights", tokenizer=str(models / "stranger"), **elsewhere, **changes)
    assert loaded.model.profile.max_len == 128
    assert loaded.vocabulary.fingerprint() == load_vocabulary(models / "stranger").fingerprint()


def test_downloads_go_to_the_download_dir_and_follow_the_revision(tmp_path):
    load_vocabulary(DRAFT_MODEL, HubOptions(download_dir=str(tmp_path), revision="main"))
    assert list(tmp_path.rglob("tokenizer.json"))
    with pytest.raises(StarSDError, match="cannot load the tokenizer"):
        load_vocabulary(DRAFT_MODEL, HubOptions(revision="main", tokenizer_revision="no-such"))


def test_every_command_takes_the_flags_and_none_repeats_the_token(
    memory_service, models, tmp_path, capsys
):
    endpoint = memory_service().endpoint
    log = tmp_path / "log.jsonl"
    out = tmp_path / "out.json"
    chat = [{"role": "user", "content": "Say it"}, {"role": "assistant", "content": "it " * 9}]
    log.write_text("\n".join(json.dumps({"messages": chat, "id": i}) for i in range(4)))
    flags = ["--tokenizer", models / "target", "--trust-remote-code", "--hf-overrides", '{"a": 1}']
    for command in (
        ["eval", log, "--json", out],
        ["bench", endpoint, "--requests", log, "--engines", 1, "--duration-s", 0.2, "--json", out],
        ["check", endpoint],
    ):
        words = [*command, "--target", tmp_path, *flags, "--hf-token", "hf_secret"]
        assert main(list(map(str, words))) == 0
        output = "".join(capsys.readouterr())
        assert "hf_secret" not in output + out.read_text()
    assert shlex.join(map(str, ["vllm", "serve", tmp_path, *flags])) in output


@pytest.mark.parametrize(
    ("name", "package"), [("s3://bucket/draft", "runai_model_streamer"), ("a/b", "modelscope")]
)
def test_a_bucket_and_modelscope_are_read_through_vllms_own_packages(
    models, tmp_path, monkeypatch, name, package
):
    """The packages are stand-ins, with the signatures of the real ones."""

    def pull_files(model_path, dst, allow_pattern=None, ignore_pattern=None):
        assert model_path == f"{name}/"
        ignore = shutil.ignore_patterns(*ignore_pattern or ())
        return shutil.copytree(models / "draft", dst, ignore=ignore, dirs_exist_ok=True)

    def snapshot_download(model_id, revision=None, cache_dir=None, ignore_patterns=None):
        return pull_files(f"{model_id}/", cache_dir, None, ignore_patterns)

    hub._fetch.cache_clear()
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(StarSDError, match=f"pip install .?{package.replace('_', '-')}"):
        load(name)
    client = SimpleNamespace(pull_files=pull_files, snapshot_download=snapshot_download)
    monkeypatch.setitem(sys.modules, package, client)
    vocabulary = load_vocabulary(name, HubOptions(download_dir=str(tmp_path)))
    assert not list(tmp_path.rglob("*.safetensors"))
    assert load(name, download_dir=str(tmp_path)).vocabulary.accepts(vocabulary.fingerprint())


@pytest.mark.parametrize(
    ("file", "given", "message"),
    [
        ("adapter_config.json", "", "PEFT adapter.*merge_and_unload"),
        ("draft.Q8_0.gguf", "", "GGUF format.*gguf_file="),
        ("draft.Q8_0.gguf", "draft.Q8_0.gguf", "GGUF format.*gguf_file="),
        ("params.json", "", "Mistral's own format.*convert"),
    ],
)
def test_a_format_that_we_dont_read_is_named_with_its_way_out(tmp_path, file, given, message):
    (tmp_path / file).write_text("{}")
    with pytest.raises(StarSDError, match=message):
        load(tmp_path / given)


@pytest.mark.parametrize("method", ["awq", "gptq", "fp8"])
def test_a_quantized_draft_that_cannot_load_is_named_with_its_way_out(models, method):
    quantized = {"quantization_config": {"quant_method": method, "bits": 4}}
    with pytest.raises(StarSDError, match=f"quantized with {method}.*unquantized model"):
        load(models / "draft", hf_overrides=quantized)


@pytest.mark.parametrize("command", [["serve", "any"], ["eval", "log", "--target", "any"]])
def test_the_lack_of_a_temporary_folder_is_named(command, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", None)
        patch.setattr(tempfile, "_candidate_tempdir_list", lambda: ["/proc"])
        assert main(command) == 1
    assert "no writable temporary folder. Set TMPDIR" in capsys.readouterr().err
