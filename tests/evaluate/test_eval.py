"""`starsd eval`."""

import http.server
import json
import random
import re
import shlex
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.conversations import replay
from harness.launch import DRAFT_MODEL, ROOT
from starsd_vllm import DraftClient
from starsd_vllm.cli import main
from starsd_vllm.evaluate import suffix
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.head import Prospects
from starsd_vllm.evaluate.verdict import judge
from tests.support import driver, toy
from tests.support.simulation import EXACT

METRICS = """# TYPE vllm:spec_decode_num_drafts_total counter
vllm:spec_decode_num_drafts_total{engine="0"} 60.0
vllm:spec_decode_num_drafts_total{engine="1"} 40.0
vllm:spec_decode_num_drafts_created{engine="0"} 1.7e9
vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="0",position="0"} 30.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="0",position="1"} 20.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="1",position="0"} 20.0
vllm:spec_decode_num_accepted_tokens_per_pos_created{engine="0",position="5"} 1.7e9
"""


def phrases(count=120, num_phrases=60):
    """The fleet soon has them all, and one engine in eight does not."""
    rng = random.Random(0)
    stock = [rng.sample(range(1000), 12) for _ in range(num_phrases)]
    return [
        Trace(rng.sample(range(1000), 5), [t for each in rng.sample(stock, 3) for t in each])
        for _ in range(count)
    ]


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(traces, *flags, target=None, status=0, **more):
        capsys.readouterr()
        records = ({"prompt_token_ids": p, "output_token_ids": o, **more} for p, o in traces)
        (log := tmp_path / "log").write_text("\n".join(map(json.dumps, records)))
        flags = [log, "--target", target or toy.save_tokenizer(tmp_path), "--json", "-", *flags]
        assert main(["eval", *map(str, flags)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if out else None, err

    return run


def test_its_figures_are_those_of_a_real_service_and_of_suffix_in_each_engine(
    evaluate, memory_service
):
    found, shown = evaluate(traces := phrases())
    conversations = [[trace] for trace in traces]
    options = {**EXACT, "ngram": True, "scope": "a", "required": True}
    with DraftClient(memory_service().endpoint, toy.VOCABULARY, **options) as client:
        served = replay(conversations, [client], 4).tokens_per_step
    rival = replay(conversations, [suffix.Suffix() for _ in range(8)], 4).tokens_per_step
    assert found["tokens_per_step"] == {"suffix": rival, "memory": pytest.approx(served, rel=0.02)}
    assert (found["version"], found["num_turns"], found["num_skipped"]) == (1, 120, 0)
    assert found["verdict"].startswith("Deploy memory alone")
    [engine] = [shlex.split(line) for line in shown.splitlines() if line.startswith("vllm serve")]
    assert json.loads(engine[-1])["speculator_options"] == {"scope": "default"}
    assert "starsd serve --memory-only" in shown


@pytest.mark.parametrize(
    ("traces", "engines"),
    [(phrases(40, 5000), 8), (phrases(120, 5), 1)],
    ids=["no repeats", "one engine"],
)
def test_it_says_not_to_deploy_where_a_fleet_adds_nothing(evaluate, traces, engines):
    found, shown = evaluate(traces, "--engines", engines)
    assert found["verdict"].startswith("Do not deploy")
    assert "vllm serve" not in shown


def test_answers_of_one_token_make_no_step_and_no_crash(evaluate):
    assert evaluate([Trace([1], [2])])[0]["tokens_per_step"] == {"suffix": 1, "memory": 1}


def test_a_heads_rates_come_from_a_flag_a_file_or_an_engine(evaluate, tmp_path):
    class Engine(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200), self.end_headers(), self.wfile.write(METRICS.encode())

    (tmp_path / "metrics").write_text(METRICS)
    given, shown = evaluate(phrases(), "--head-acceptance", "0.5,0.2")
    with http.server.HTTPServer(("127.0.0.1", 0), Engine) as server:
        threading.Thread(target=server.handle_request).start()
        for source in (f"http://127.0.0.1:{server.server_port}/metrics", tmp_path / "metrics"):
            assert evaluate(phrases(), "--head-metrics", source)[0]["head"] == given["head"]
    assert (given["head"]["tokens_per_step"], given["head"]["estimated_gain"] > 1.2) == (1.7, True)
    assert "estimate" in given["verdict"]
    assert "starsd+" in shown
    assert evaluate(phrases(), "--head-acceptance", "1,1")[0]["verdict"].startswith("Do not deploy")


@given(st.floats(0.05, 0.95), st.floats(0.05, 0.95))
def test_beside_a_head_a_memory_of_even_quality_counts_only_if_it_is_the_better(ours, head):
    prospects = Prospects(1)
    for step in range(100):
        prospects.add([ours], step < 100 * ours)
    assert prospects.gain_beside((head,)) == pytest.approx(
        (1 + max(ours, head)) / (1 + head), abs=0.03
    )


@pytest.mark.parametrize(
    ("memory", "model", "mix", "setup"),
    [
        (2.5, 2.6, 2.7, "memory"),
        (2.5, 2.7, 3.2, "model+memory"),
        (2, 3.1, 3.1, "model"),
        (1.5, 1.9, 2.1, "nothing"),
    ],
)
def test_a_model_and_a_scope_are_advised_only_where_each_adds_enough(memory, model, mix, setup):
    rates = {"suffix": 2, "memory": memory, "model": model, "model+memory": mix}
    assert judge(rates, 8, None, 10**6).setup == setup


@pytest.mark.parametrize(
    ("fields", "recalled"),
    [
        ({}, [True, True]),
        ({"starsd_scope": "mine"}, [False, True]),
        ({"starsd": "off"}, [False, False]),
    ],
)
def test_a_service_starts_with_what_the_logs_requests_would_have_shared(
    evaluate, memory_service, tmp_path, fields, recalled
):
    texts, flags = [list(range(n, n + 40)) for n in (100, 300)], ["--state-dir", tmp_path / "state"]
    evaluate([Trace([1], texts[0])], *flags, "--scope", "a", vllm_xargs=fields)
    evaluate([Trace([1], texts[1])], *flags, "--scope", "a")
    with driver.connect(memory_service(*flags).endpoint, scope="a", required=True) as client:
        assert [driver.recalls(client, texts[0], scope=each) for each in (None, "mine")] == recalled
        assert driver.recalls(client, texts[1])
    assert "another service is using" in evaluate(phrases(), *flags, status=1)[1]


@pytest.mark.slow
def test_with_a_draft_model_it_replays_that_models_own_drafts(evaluate, models):
    from tests.engine.tiny import greedy, prompt

    prompts = [prompt(5, seed) for seed in range(4)]
    traces = list(zip(prompts, greedy(models / "target", prompts, 31), strict=True))
    found, shown = evaluate(traces, "--draft", models / "target", target=models / "target")
    rates = found["tokens_per_step"]
    assert rates["memory"] < 1.5 < 3.5 < min(rates["model"], rates["model+memory"])
    [plan] = [shlex.split(line) for line in shown.splitlines() if line.startswith("starsd plan")]
    assert main(plan[1:]) == 0
    assert "different ids" in evaluate(traces, "--draft", models / "target", status=1)[1]


@pytest.mark.slow
def test_without_torch_it_writes_a_page_and_figures_that_hold_no_text_of_the_logs(tmp_path):
    said = [
        {"role": role, "content": "The password is swordfish."} for role in ("user", "assistant")
    ]
    (tmp_path / "swordfish").write_text(
        "swordfish\n" + 40 * (json.dumps({"messages": said}) + "\n")
    )
    code = "import sys; sys.modules['torch'] = None; from starsd_vllm.cli import main; exit(main())"
    flags = ["--target", DRAFT_MODEL, "--scope", "<script>", "--head-acceptance", "0.1"]
    flags += ["--json", tmp_path / "json", "--report", tmp_path / "html"]
    command = [sys.executable, "-c", code, "eval", tmp_path / "swordfish", *flags]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (ran.returncode, "Reading: " in ran.stderr) == (0, True), ran.stderr
    page, figures = (tmp_path / "html").read_text(), (tmp_path / "json").read_text()
    assert "swordfish" not in page + figures
    assert (page.count("<svg"), "&lt;script&gt;" in page, "<script" in page) == (3, True, False)
    assert not re.search(r'(src|href)="[^#]', page)
    assert json.loads(figures)["skipped"] == {"it is not JSON": 1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--head-acceptance", "0.5,0.7"], "never rise"),
        (["--head-metrics", "{}/log"], "counts no drafts"),
        (["--report", "{}/log"], "is one of the logs"),
        (["--report", "{}/no/page"], "cannot write"),
        (["--chat-template", "{}/none"], "cannot read --chat-template"),
    ],
)
def test_a_mistake_is_named_before_any_replay(evaluate, tmp_path, flags, message):
    evaluate(phrases(1))
    shown = evaluate(phrases(), *(flag.format(tmp_path) for flag in flags), status=1)[1]
    assert (message in shown, "Reading" in shown) == (True, False)


def test_suffix_forgets_what_has_left_its_corpus(monkeypatch):
    monkeypatch.setattr(suffix, "CORPUS_TOKENS", 100)
    engine, texts = suffix.Suffix(), [list(range(n, n + 40)) for n in range(0, 400, 100)]
    for text in texts:
        engine.open(0, [999]), engine.propose({0: text}, 4), engine.release(0)
    for tag, text in enumerate(texts):
        engine.open(tag, text[:10])
    drafts = engine.propose({tag: [] for tag in range(4)}, 4)
    assert [drafts[tag] == text[10:14] for tag, text in enumerate(texts)] == [
        False,
        False,
        True,
        True,
    ]
