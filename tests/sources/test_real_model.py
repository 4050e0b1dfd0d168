"""The real service with SmolLM2-135M-Instruct, against `transformers`."""

import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.launch import DRAFT_MODEL, ROOT, TARGET_MODEL, Service
from starsd_vllm import DraftClient, StarSDError
from starsd_vllm.models.window import SINK_LEN, num_skipped
from tests.support.prompts import PROMPTS
from tests.support.simulation import EXACT
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
WINDOW = 96


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    flags = ["--device", "cpu", "--quantization", "none", "--dtype", "float32"]
    flags += ["--max-model-len", str(WINDOW), "--kv-cache-memory-bytes", "256M"]
    with Service(DRAFT_MODEL, *flags, log=tmp_path_factory.mktemp("real") / "log") as service:
        yield service.wait_healthy()


def test_drafts_equal_the_greedy_continuation_of_their_windows_across_rejections(service):
    tokenizer = AutoTokenizer.from_pretrained(DRAFT_MODEL)
    text = tokenizer.encode("".join(PROMPTS))

    def run_engine(seed):
        rng = random.Random(seed)
        seen = []
        histories = {f"req-{i}": text[seed + i : seed + i + rng.randint(5, 150)] for i in range(4)}
        drafts = {tag: [] for tag in histories}
        with DraftClient(service.endpoint, tokenizer=TARGET_MODEL, **EXACT) as client:
            client.wait_ready()
            for tag, history in histories.items():
                client.open(tag, history)
            for step in range(5):
                tags = rng.sample(sorted(histories), 4 if step % 2 == 0 else 2)
                # Some of the draft is accepted. Then comes a token of the target's own, or none.
                new = {
                    t: drafts[t][: rng.randint(0, 4)] + rng.sample(text, rng.random() < 0.8)
                    for t in tags
                }
                drafts |= client.propose(new, k=4)
                for tag in tags:
                    histories[tag] = histories[tag] + new[tag]
                    seen.append((histories[tag], drafts[tag]))
        return seen

    with ThreadPoolExecutor(4) as pool:
        seen = [pair for pairs in pool.map(run_engine, range(4)) for pair in pairs]

    model = AutoModelForCausalLM.from_pretrained(DRAFT_MODEL, dtype=torch.float32)

    @torch.no_grad()
    def is_greedy(text, draft):
        logits = model(torch.tensor([text + draft[:3]]), logits_to_keep=4).logits[0]
        return draft == logits.argmax(-1).tolist()

    for history, draft in seen:
        # The window was made when the session opened or last slid, which was a few steps ago.
        lengths = range(len(history), max(len(history) - 25, 0), -1)
        counts = dict.fromkeys(num_skipped(n, WINDOW, room) for n in lengths for room in (9, 1))
        windows = (history[:SINK_LEN] + history[SINK_LEN + count :] for count in counts)
        assert any(is_greedy(window, draft) for window in windows)
    assert sum(len(history) > WINDOW for history, _ in seen) > 8
    assert len(seen) == 64
    assert service.metric("starsd:shared_passes_total") > 0
    assert eventually(lambda: service.metric("starsd:kv_cache_usage_perc") == 0)


def test_a_client_with_another_tokenizer_gets_drafts_in_its_own_tokens(service):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    with DraftClient(service.endpoint, tokenizer, required=True, **EXACT) as client:
        client.open("a", tokenizer.encode("Monday, Tuesday, Wednesday,"))
        assert client.propose({"a": []}, 4)["a"] == tokenizer.encode(" Thursday, Friday,")


def test_a_tokenizer_that_cannot_be_translated_is_refused_with_both_names(service):
    with (
        DraftClient(service.endpoint, tokenizer="google-bert/bert-base-uncased") as client,
        pytest.raises(StarSDError, match=rf"bert-base-uncased.*{DRAFT_MODEL}.*byte-level"),
    ):
        client.wait_ready()


def test_the_draft_client_example_runs(service):
    command = [sys.executable, ROOT / "examples/draft_client.py", service.endpoint]
    tokens, steps = re.search(
        r"(\d+) tokens in (\d+) steps", subprocess.check_output(command, text=True)
    ).groups()
    assert int(tokens) > int(steps)
