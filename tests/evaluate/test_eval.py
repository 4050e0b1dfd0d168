"""`starsd eval` from end to end: its figures, its verdict, and what it prints and writes."""

import http.server
import itertools
import json
import random
import re
import subprocess
import sys
import threading

import pytest

from benchmarks.support.conversations import replay
from harness.launch import DRAFT_MODEL, ROOT
from starsd_vllm import DraftClient
from starsd_vllm.cli import main
from starsd_vllm.evaluate import suffix
from starsd_vllm.evaluate.conversation import Trace
from tests.cli.reading import commands_in, on_one_line, row_of, tables_in, width_of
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
    """Answers of stock phrases. A fleet soon knows them all, and one of its 8 engines does not."""
    rng = random.Random(0)
    stock = [rng.sample(range(1000), 12) for _ in range(num_phrases)]
    return [
        Trace(rng.sample(range(1000), 5), [t for each in rng.sample(stock, 3) for t in each])
        for _ in range(count)
    ]


def templated(count=240):
    """A prompt's start decides its answer, so an engine that has seen it once drafts it whole."""
    rng = random.Random(0)
    stock = [rng.sample(range(1000), 30) for _ in range(24)]
    topics = rng.choices(range(len(stock)), k=count)
    return [Trace([t] * 40 + [n, t, t], stock[t]) for n, t in enumerate(topics)]


@pytest.fixture
def evaluate(tmp_path, capsys, monkeypatch):
    """Runs the command on some traces, and returns its JSON and what it has shown to the user."""
    monkeypatch.setenv("COLUMNS", "80")

    def run(traces, *flags, target=None, status=0, **more):
        capsys.readouterr()
        records = ({"prompt_token_ids": p, "output_token_ids": o, **more} for p, o in traces)
        log = tmp_path / "log"
        log.write_text("\n".join(map(json.dumps, records)))
        flags = [log, "--target", target or toy.save_tokenizer(tmp_path), "--json", "-", *flags]
        assert main(["eval", *map(str, flags)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if out else None, err

    return run


def test_its_figures_are_those_of_a_real_service_and_of_suffix_in_each_engine(
    evaluate, memory_service
):
    traces = phrases()
    found, shown = evaluate(traces)
    conversations = [[trace] for trace in traces]
    options = {**EXACT, "ngram": True, "scope": "a", "required": True}
    with DraftClient(memory_service().endpoint, toy.VOCABULARY, **options) as client:
        served = replay(conversations, [client], 4).tokens_per_step
    rival = replay(conversations, [suffix.Suffix() for _ in range(8)], 4).tokens_per_step
    assert found["tokens_per_step"] == pytest.approx({"suffix": rival, "memory": served}, rel=0.02)
    assert found["version"] == 1
    assert found["num_turns"] == 120
    assert found["num_skipped"] == 0
    assert found["verdict"].startswith("Deploy shared answers")
    [engine] = commands_in(shown, "vllm serve")
    assert re.fullmatch("scope-[0-9a-f]{12}", json.loads(engine[-1])["speculator_options"]["scope"])
    assert "starsd serve --memory-only" in shown


@pytest.mark.parametrize(
    ("traces", "engines"),
    [(phrases(40, 5000), 8), (templated(), 1)],
    ids=["no repeats", "one engine"],
)
def test_it_says_not_to_deploy_where_a_fleet_adds_nothing(evaluate, traces, engines):
    found, shown = evaluate(traces, "--engines", engines)
    assert found["verdict"].startswith("Do not deploy")
    assert "starsd serve" not in shown
    assert ('"method": "suffix"' in shown) == (engines == 1)


def test_answers_of_one_token_make_no_step_and_no_crash(evaluate):
    assert evaluate([Trace([1], [2])])[0]["tokens_per_step"] == {"suffix": 1, "memory": 1}


def test_a_heads_rates_come_from_a_flag_a_file_or_an_engine(evaluate, tmp_path):
    class Engine(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(METRICS.encode())

    (tmp_path / "metrics").write_text(METRICS)
    given, _ = evaluate(phrases(), "--head-acceptance", "0.5,0.2")
    with http.server.HTTPServer(("127.0.0.1", 0), Engine) as server:
        threading.Thread(target=server.handle_request).start()
        for source in (f"http://127.0.0.1:{server.server_port}/metrics", tmp_path / "metrics"):
            assert evaluate(phrases(), "--head-metrics", source)[0]["head"] == given["head"]
    assert given["head"]["tokens_per_step"] == 1.7
    assert given["head"]["estimated_gain"] > 1.2
    half_new = [*itertools.chain(*zip(phrases(60, 20), phrases(60, 5000), strict=True))]
    found, shown = evaluate(half_new, "--head-acceptance", "0.6,0.3,0.2", "--head-ms", 0.1)
    assert "estimate" in found["verdict"]
    assert "starsd+" in shown
    [engine] = commands_in(shown, "vllm serve")
    config = json.loads(engine[-1])
    best = found["best"][found["advised"]]
    assert config["speculator_options"]["head_tokens"] == best["head_tokens"] <= best["k"]
    assert config["num_speculative_tokens"] == best["k"]
    found, _ = evaluate(phrases(60, 5000), "--head-acceptance", ",".join("1" * 8))
    assert found["verdict"].startswith("Do not deploy starsd: keep your head.")


def test_a_head_whose_requests_copy_their_prompts_is_continued_with_no_service(evaluate):
    texts = [random.Random(seed).sample(range(1000), 300) for seed in range(20)]
    flags = "--head-acceptance", "0.8,0.7", "--batch-size", 1
    found, shown = evaluate([Trace(text[:200], text) for text in texts], *flags)
    assert found["best"][found["advised"]] == {"k": 16, "adaptive": False, "head_tokens": 2}
    assert "no service" in found["verdict"]
    assert "endpoint" not in shown
    assert "starsd serve" not in shown


def test_a_gain_in_tokens_per_step_is_no_verdict_without_seconds(evaluate):
    light, shown = evaluate(phrases(), "--step-ms", 10, "--token-ms", 0.001, "--batch-size", 2)
    assert light["setup"] == "memory"
    assert light["gain"]["ratio"] > 1.2
    assert len(light["cases"]) == 3
    assert light["gain"]["gpus_saved"] == pytest.approx(100 - 100 / light["gain"]["ratio"])
    assert light["gain"]["with_prompts"] == light["gain"]["ratio"] < light["gain"]["decoding"]
    assert f'"num_speculative_tokens": {light["best"]["memory"]["k"]}' in shown
    busy, shown = evaluate(phrases(), "--step-ms", 1, "--token-ms", 1, "--batch-size", 256)
    assert busy["tokens_per_step"] == light["tokens_per_step"]
    assert busy["setup"] == "nothing"
    assert "do not speculate at this load" in busy["verdict"]
    assert "serve" not in shown
    assert evaluate(phrases(), "--link-ms", 100)[0]["advised"] == "memory"  # it never waits


def test_with_no_flags_it_shows_three_loads_both_routings_and_one_engine(evaluate):
    traces = templated()
    found, shown = evaluate(traces)
    cases = {(c["engines"], c["routing"], c["load"]["batch_size"]): c for c in found["cases"]}
    assert len(cases) == 9
    assert found["load"]["name"] == "medium"
    assert found["setup"] == "memory"
    assert cases[8, "round-robin", 64]["tokens_per_second"] == found["tokens_per_second"]
    assert cases[8, "prefix", 64]["setup"] == cases[1, "round-robin", 64]["setup"] == "nothing"
    for words in ("round-robin router", "prefix-aware router", "for 8 engines", "On one engine"):
        assert words in found["verdict"]
    assert "your own fleet with --engines, --routing and --batch-size." in on_one_line(shown)
    routed, shown = evaluate(traces, "--routing", "prefix", "--engines", 8)
    assert routed["tokens_per_second"] == cases[8, "prefix", 64]["tokens_per_second"]
    assert "your own fleet with --batch-size." in on_one_line(shown)


def test_it_explains_its_verdict_in_80_columns_and_with_plain_labels(evaluate):
    found, shown = evaluate(phrases(), "--gpu-price", 2)
    shown = shown[shown.index("Deploy") :]  # after the lines of progress
    assert width_of(shown[: shown.index("vllm serve")]) <= 80  # The target's path may be longer.
    assert width_of(shown.partition("--speculative-config")[2]) <= 80
    gain = f"{found['gain']['ratio'] - 1:.0%}"
    assert shown.startswith(f"Deploy shared answers: {gain} more throughput than vLLM's suffix")
    for paragraph in found["verdict"].split("\n\n"):
        assert paragraph in on_one_line(shown)
    assert not re.search("memory(?!-only)", shown)

    speeds = found["tokens_per_second_per_gpu"]
    assert row_of(shown, "shared answers")["throughput"] == f"{speeds['memory']:.2f}x"
    assert row_of(shown, "vLLM's suffix decoding")["throughput"] == f"{speeds['suffix']:.2f}x"
    _, fleets = tables_in(shown)
    assert [row["requests"] for row in fleets] == ["16", "64", "256"] * 3
    assert fleets[1]["gain"] == f"+{gain}"


def test_a_shell_reads_the_printed_commands_as_they_are_meant(evaluate, tmp_path):
    scope = "it's a scope whose name is too long to share a line"
    flags = ["--scope", scope, "--tensor-parallel-size", 2, "--state-dir", tmp_path / "a b"]
    _, shown = evaluate(phrases(), *flags)
    stand_ins = 'starsd() { printf \'%s\\0\' "$@"; }; vllm() { starsd "$@"; }'
    script = stand_ins + shown.partition("What to type:")[2]
    *words, config, _ = subprocess.check_output(["sh", "-c", script], text=True).split("\0")
    assert words == [
        *("serve", "--memory-only", "--state-dir", str(tmp_path / "a b")),
        *("serve", str(tmp_path), "--tensor-parallel-size", "2", "--speculative-config"),
    ]
    assert json.loads(config)["speculator_options"] == {"scope": scope}


def test_a_long_log_gives_the_same_figures_in_other_processes(evaluate, monkeypatch):
    here = evaluate(phrases(), "--engines", 8)[0]
    monkeypatch.setattr("starsd_vllm.evaluate.suffix.MIN_TOKENS_FOR_PROCESSES", 0)
    assert evaluate(phrases(), "--engines", 8)[0] == here


def test_the_verdict_names_opting_out_and_skipped_records_as_causes(evaluate):
    verdict = evaluate(phrases(), vllm_xargs={"starsd": "off"})[0]["verdict"]
    assert "100% of the tokens answer requests that opt out" in verdict
    assert "--draft" not in verdict
    for num_bad, warns in ((13, False), (14, True)):
        verdict = evaluate(phrases() + num_bad * [Trace([1], [-1])])[0]["verdict"]
        assert verdict.startswith("Skipped 10% of the records" if warns else "Deploy")


def test_a_steps_cost_comes_from_an_engines_metrics(evaluate, tmp_path):
    totals = {
        "iteration_tokens_total_count": 100,
        "iteration_tokens_total_sum": 8000,
        "inter_token_latency_seconds_count": 3200,
        "inter_token_latency_seconds_sum": 64,
        "spec_decode_num_draft_tokens_total": 5000,
        "spec_decode_num_accepted_tokens_total": 3000,
    }
    path = tmp_path / "metrics"
    path.write_text(
        "".join(
            f"# TYPE vllm:{name} {'counter' if 'spec' in name else 'gauge'}\nvllm:{name} {value}\n"
            for name, value in totals.items()
        )
    )
    load = evaluate(phrases(9), "--engine-metrics", path, "--token-ms", 0.05)[0]["load"]
    expected = {"name": "given", "step_ms": 15, "token_ms": 0.05, "batch_size": 32}
    assert load.items() >= expected.items()
    load = evaluate(phrases(9), "--engine-metrics", path)[0]["load"]
    assert load["step_ms"] + 100 * load["token_ms"] == pytest.approx(20)


def test_another_models_answers_are_judged_apart_and_not_saved(memory_service, tmp_path, capsys):
    target = str(toy.save_tokenizer(tmp_path))
    texts = {"small": list(range(100, 130)), target: list(range(300, 340))}
    records = [
        {"model": m, "prompt_token_ids": [1], "output_token_ids": t} for m, t in texts.items()
    ]
    log = tmp_path / "log"
    log.write_text(json.dumps(records))
    state = ["--state-dir", str(tmp_path / "state")]
    command = ["eval", str(log), "--target", target, "--scope", "a", *state]
    assert main([*command, "--json", "-"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["model"] == target
    assert found["by_model"]["small"]["num_answer_tokens"] == 30
    log.write_text(json.dumps(records[0]))
    assert main(command) == 1
    assert "--served-model-name" in capsys.readouterr().err
    log.write_text("INFO [a.py:1] Generated response a: output: 't1 t2', output_token_ids: [1, 2]")
    assert main(command) == 1
    assert "cache_salt" in capsys.readouterr().err
    with driver.connect(memory_service(*state).endpoint, scope="a", required=True) as client:
        assert [driver.recalls(client, each) for each in texts.values()] == [False, True]


@pytest.mark.parametrize(
    ("fields", "recalled"),
    [
        ({}, [True, True]),
        ({"vllm_xargs": {"starsd_scope": "mine"}}, [False, True]),
        ({"vllm_xargs": {"starsd_scope": "\ud800"}}, [False, False]),
        ({"vllm_xargs": {"starsd": "off"}}, [False, False]),
        ({"cache_salt": "secret"}, [False, False]),
        ({"store": False}, [False, False]),
    ],
)
def test_a_service_starts_with_what_the_logs_requests_would_have_shared(
    evaluate, memory_service, tmp_path, fields, recalled
):
    texts = [list(range(n, n + 40)) for n in (100, 300)]
    flags = ["--state-dir", tmp_path / "state"]
    evaluate([Trace([1], texts[0])], *flags, "--scope", "a", **fields)
    evaluate([Trace([1], texts[1])], *flags, "--scope", "a")
    with driver.connect(memory_service(*flags).endpoint, scope="a", required=True) as client:
        assert [driver.recalls(client, texts[0], scope=each) for each in (None, "mine")] == recalled
        assert driver.recalls(client, texts[1])
    assert "another service is using" in evaluate(phrases(), *flags, "--scope", "a", status=1)[1]
    assert "with --scope" in evaluate(phrases(), *flags, status=1)[1]


@pytest.mark.slow
def test_with_a_draft_model_it_replays_that_models_own_drafts(evaluate, models):
    from tests.engine.tiny import greedy, prompt

    prompts = [prompt(5, seed) for seed in range(4)]
    traces = list(zip(prompts, greedy(models / "target", prompts, 31), strict=True))
    flags = ["--draft", models / "target", "--engines", 8, "--batch-size", 2]
    flags += ["--gpu", "h100", "--step-ms", 25]
    found, shown = evaluate(traces, *flags, target=models / "target")
    rates = found["tokens_per_step"]
    with_model = [rates[name] for name in ("draft_model", "model", "model+memory")]
    assert rates["memory"] < 1.5 < 3.5 < min(with_model)
    # So small a model costs an engine less than a ninth GPU would.
    assert found["verdict"].startswith("Do not deploy starsd: use a local draft model.")
    assert len(tables_in(shown)[0]) == len(found["best"])
    methods = [json.loads(words[-1])["method"] for words in commands_in(shown, "vllm serve")]
    assert methods == ["draft_model", "starsd+draft_model"]
    assert "at such a temperature the figures are low, both for" in found["verdict"]
    cold, _ = evaluate(traces, *flags, target=models / "target", temperature=0)
    assert "temperature" not in cold["verdict"]
    refusal = evaluate(traces, "--draft", models / "target", status=1)[1]
    assert "that of the target cannot be translated" in refusal


@pytest.mark.slow
def test_a_draft_model_with_another_tokenizer_is_translated_and_is_no_local_rival(evaluate):
    from harness import vocabularies
    from harness.launch import DRAFT_MODEL
    from tests.support.reciter import CODE, PROSE, ids_of
    from tests.translation.test_vocabularies import tokenizer_of

    texts = [
        ids_of(tokenizer_of("llama3"), text) for text in ("Hello, you.", "So. So.", PROSE, CODE)
    ]
    traces = [(ids[:2], ids[2:]) for ids in texts]
    flags = ["--draft", DRAFT_MODEL, "--engines", 2, "--batch-size", 1]
    found, _ = evaluate(traces, *flags, target=vocabularies.folder_of("llama3"))
    rates = found["tokens_per_step"]
    assert rates["model"] > 1.3 * rates["memory"]
    assert "draft_model" not in rates
    assert "because it has another tokenizer than the target" in found["verdict"]


@pytest.mark.slow
def test_without_torch_it_writes_a_page_and_figures_that_hold_no_text_of_the_logs(tmp_path):
    said = [
        {"role": role, "content": "The password is swordfish."} for role in ("user", "assistant")
    ]
    (tmp_path / "swordfish").write_text(
        "swordfish\n"
        + json.dumps({"messages": said})
        + "\n"
        + 40 * (json.dumps({"messages": said, "model": "<script>"}) + "\n")
    )
    code = "import sys; sys.modules['torch'] = None; from starsd_vllm.cli import main; exit(main())"
    flags = ["--target", DRAFT_MODEL, "--scope", "<script>", "--head-acceptance", "0.1"]
    flags += ["--json", tmp_path / "json", "--report", tmp_path / "html"]
    command = [sys.executable, "-c", code, "eval", tmp_path / "swordfish", *flags]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "Reading: " in ran.stderr, ran.stderr
    page = (tmp_path / "html").read_text()
    figures = (tmp_path / "json").read_text()
    assert "swordfish" not in page + figures
    assert page.count("<svg") == 3
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert not re.search(r'(src|href)="[^#]', page)
    assert json.loads(figures)["skipped"] == {"it is not JSON": 1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--head-acceptance", "0.5,0.7"], "never rise"),
        (["--head-metrics", "{}/log"], "counts no drafts"),
        (["--engine-metrics", "{}/log"], "counts no steps"),
        (["--gpu", "h100"], "Give --step-ms and --token-ms"),
        (["--report", "{}/log"], "is one of the logs"),
        (["--report", "{}/no/page"], "cannot write"),
        (["--chat-template", "{}/none"], "cannot read --chat-template"),
    ],
)
def test_a_mistake_is_named_before_any_replay(evaluate, tmp_path, flags, message):
    evaluate(phrases(1))
    shown = evaluate(phrases(), *(flag.format(tmp_path) for flag in flags), status=1)[1]
    assert message in shown
    assert "Reading" not in shown


def test_suffix_forgets_what_has_left_its_corpus(monkeypatch):
    monkeypatch.setattr(suffix, "CORPUS_TOKENS", 100)
    engine = suffix.Suffix()
    texts = [list(range(n, n + 40)) for n in range(0, 400, 100)]
    for text in texts:
        engine.open(0, [999])
        engine.propose({0: text}, 4)
        engine.release(0)
    for tag, text in enumerate(texts):
        engine.open(tag, text[:10])
    drafts = engine.propose({tag: [] for tag in range(4)}, 4)
    is_recalled = [drafts[tag] == text[10:14] for tag, text in enumerate(texts)]
    assert is_recalled == [False, False, True, True]
