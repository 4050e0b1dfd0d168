"""A real engine whose target has its tokenizer in the older files, vocab.json and merges.txt."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from tests.engine.tiny import drafting, generate, greedy, prompt, start_engine, start_service
from tests.support.waiting import eventually

pytestmark = [pytest.mark.vllm, pytest.mark.matrix]


@pytest.mark.parametrize("version", ["0.36", "0.33"])
def test_without_its_tokenizer_or_a_tokenizer_json_an_engine_still_drafts(
    models, tmp_path, version
):
    target = tmp_path / "target"
    log = tmp_path / "engine.log"
    shutil.copytree(models / "target", target, ignore=shutil.ignore_patterns("tokenizer*"))
    Tokenizer.from_file(str(models / "target/tokenizer.json")).model.save(str(target))
    (target / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    with (
        start_service(models, "draft", tmp_path) as service,
        start_engine(version, target, service.endpoint, "--skip-tokenizer-init", log=log) as engine,
    ):
        service.wait_healthy()
        engine.wait_healthy()
        generate(engine, prompt(3), 4)
        assert eventually(lambda: "Drafting with" in log.read_text())
        with drafting(engine, 1.5):
            assert generate(engine, prompt(20), 32) == greedy(models / "target", [prompt(20)], 32)
