"""`starsd bench` and `starsd plan`."""

import json
import random
import statistics

import pytest

from benchmarks.support.published_configs import CONFIGS
from harness.launch import DRAFT_MODEL
from starsd_vllm.cli import main
from starsd_vllm.evaluate.bench.fleet import MAX_TRACES, sample
from starsd_vllm.evaluate.bench.results import held_to
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.plan import Round
from starsd_vllm.evaluate.synthetic import tokens_per_step
from tests.cli.reading import on_one_line, tables_in, width_of
from tests.evaluate.test_eval import phrases
from tests.support import toy


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def test_a_long_log_is_sampled_from_end_to_end():
    traces = [Trace([number], [1]) for number in range(10 * MAX_TRACES)]
    numbers = [trace.prompt[0] for trace in sample([traces], len(traces))]
    assert len(set(numbers)) == MAX_TRACES
    assert statistics.mean(numbers) == pytest.approx(len(traces) / 2, rel=0.1)
    assert sample([traces[:5], traces[5:9]], 9) == traces[:9]


@pytest.mark.slow
def test_bench_finds_the_acceptance_and_plan_reads_its_file(toy_service, tmp_path, capsys):
    toy.save_tokenizer(tmp_path)
    rng = random.Random(0)
    with (tmp_path / "traces").open("w") as file:
        for _ in range(24):
            tokens = rng.sample(range(1000), 10)
            while len(tokens) < 130:
                tokens += toy.verify(tokens, [], rng)
            print(
                json.dumps({"prompt_token_ids": tokens[:10], "output_token_ids": tokens[10:]}),
                file=file,
            )
    service = toy_service()
    results = tmp_path / "results.json"
    plot = tmp_path / "fleet.png"
    command = f"bench {service.endpoint} --target {tmp_path} --traces {tmp_path / 'traces'}"
    command += " --engines 1,3 --verify-ms 10,20 --link-ms 0,4 --concurrency 2 --duration-s 0.5"
    command += f" --timeout-ms 1000 --min-confidence 0 --status-url {service.url}/status"
    assert main(f"{command} --json {results} --plot {plot}".split()) == 0

    found = json.loads(results.read_text())
    assert found["calibration"]["tokens_per_step"] == pytest.approx(
        tokens_per_step(0.75, 4), rel=0.1
    )
    for run in found["runs"]:
        assert run["plain"]["tokens_per_step"] == 1
        assert run["ngram"]["tokens_per_step"] < 1.1 < 2 < run["starsd"]["tokens_per_step"]
        assert run["starsd"]["service"]["pass_ms"] > 0
    assert plot.read_bytes().startswith(b"\x89PNG")
    shown = capsys.readouterr().out
    assert "n-gram alone" in shown
    assert width_of(shown) <= 80

    plan = ["plan", str(results), "--engines", "3"]
    assert main([*plan, "--draft-model", str(tmp_path), "--concurrency", "2"]) == 0
    shown = on_one_line(capsys.readouterr().out)
    assert "N_full" in shown
    judged = found.pop("eval")
    assert shown.endswith(on_one_line(judged["verdict"]))
    speeds = judged["tokens_per_second"]
    assert speeds["suffix"] < 1.1 < 1.5 < min(speeds["model"], speeds["draft_model"])

    for run in found["runs"]:
        run["starsd"] = run["ngram"]
    advising = judged | {"setup": "model"}
    objection = "Do not deploy starsd: in the bench's own runs"
    assert held_to(found["runs"], advising)["verdict"].startswith(objection)
    results.write_text(json.dumps(found | {"eval": advising}))
    assert main(plan) == 0
    assert objection in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("num_phrases", "setup"), [(60, "memory"), (50_000, "nothing")])
def test_against_a_memory_bench_and_plan_say_what_eval_says(
    memory_service, tmp_path, capsys, num_phrases, setup
):
    traces = ({"prompt_token_ids": p, "output_token_ids": o} for p, o in phrases(120, num_phrases))
    log = tmp_path / "log"
    log.write_text("\n".join(map(json.dumps, traces)))
    service = memory_service()
    common = f"--target {toy.save_tokenizer(tmp_path)} --engines 8 --json"
    assert main(f"eval {log} {common} - --step-ms 20 --token-ms 0.01 --batch-size 2".split()) == 0
    expected = json.loads(capsys.readouterr().out)
    command = (
        f"bench {service.endpoint} --traces {log} {common} {tmp_path / 'bench'} --duration-s 1"
    )
    command += " --timeout-ms 1000"
    assert main(f"{command} --verify-ms 20 --verify-ms-per-token 0.01 --concurrency 2".split()) == 0
    verdict = on_one_line(expected["verdict"])
    assert verdict in on_one_line(capsys.readouterr().out)
    assert main(["plan", str(tmp_path / "bench")]) == 0
    assert on_one_line(capsys.readouterr().out).startswith(verdict)
    [run] = json.loads((tmp_path / "bench").read_text())["runs"]
    assert expected["setup"] == setup
    assert (run["starsd"]["tokens_per_step"] > 2) == (setup == "memory")
    assert service.metric("starsd:memory_tokens") == 0


@pytest.fixture
def plan(capsys):
    """Runs `starsd plan`, and returns its output on one line, and its table's rows."""

    def run(flags):
        assert main(["plan", *flags.split()]) == 0
        shown = capsys.readouterr().out
        assert width_of(shown) <= 80
        [rows] = tables_in(shown)
        return on_one_line(shown), rows

    return run


def test_the_papers_model_follows_its_formulas():
    paper = Round(service_s=0.020, away_s=0.050, num_tokens=3)
    assert paper.n_full == 4  # ceil(50 / 20) + 1
    assert paper.throughput(2) == pytest.approx(2 * 3 / 0.070)
    assert paper.throughput(4) == paper.throughput(8) == pytest.approx(3 / 0.020)
    assert tokens_per_step(0.7, 4) == pytest.approx(0.7 * (1 - 0.7**4) / (1 - 0.7) + 1)


@pytest.mark.slow
def test_plan_says_when_one_more_engine_would_serve_better(plan):
    flags = "--verify-ms 20 --pass-ms 2 --row-ms 0.01 --acceptance 0.75 --prompt-ratio 0"
    shown, rows = plan(f"{flags} --engines 1,12")
    assert [row["what to run"] for row in rows] == ["a local draft model", "a shared draft model"]
    assert "S = 8 ms and Z = 20 ms" in shown
    assert "Deploy a shared draft model" in shown
    assert "use a local draft model" in plan(f"{flags} --engines 1")[0]


@pytest.mark.slow
def test_plan_runs_a_slow_local_draft_model_at_its_best_k(plan):
    flags = "--verify-ms 25 --pass-ms 6 --row-ms 0.0011 --acceptance 0.6 --engines 1"
    _, [row] = plan(f"{flags} --prompt-ratio 0 --num-speculative-tokens 8")
    assert row["local model"] == f"{1.96 * 25 / (25 + 2 * 6):.2f}x"


@pytest.mark.slow
def test_a_heads_states_take_link_time_and_can_fill_the_link(plan):
    flags = "--verify-ms 20 --pass-ms 0.1 --acceptance 0.75 --concurrency 8 --engines 4"
    _, [model] = plan(flags)
    shown, [head] = plan(f"{flags} --state-bytes 25000 --link-gbps 0.8")
    assert f"take {8 * tokens_per_step(0.75, 4) * 25_000 / 1e5:.2f} ms of each step" in shown
    # Each engine would send 6e7 bytes a second, and a replica's link takes 1e8.
    assert model["replicas"] == "1"
    assert head["replicas"] == "3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "advised"),
    [
        ("--acceptance 0.2 --pass-ms 1", "vLLM's suffix decoding"),
        ("--acceptance 0.7 --pass-ms 200", "vLLM's suffix decoding"),
        ("--acceptance 0.7 --pass-ms 1 --verify-ms-per-token 50", "plain decoding"),
    ],
    ids=["poor drafts", "late drafts", "a busy target"],
)
def test_plan_advises_no_replica_that_would_add_nothing(plan, flags, advised):
    shown, [row] = plan(f"--verify-ms 20 --ngram-tokens-per-step 1.25 --engines 4 {flags}")
    assert row["what to run"] == advised
    assert "Do not deploy" in shown


def test_plan_names_what_it_lacks(capsys):
    assert main(["plan", "--verify-ms", "20"]) == 1
    assert "--pass-ms, --acceptance" in capsys.readouterr().err


@pytest.mark.slow
def test_plan_takes_costs_and_memory_from_the_models_configs(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3-32b"]))
    flags = f"--gpu h100 --target {tmp_path} --draft-model {DRAFT_MODEL} --acceptance 0.7"
    shown, _ = plan(f"{flags} --engines 2 --gpu-price 2")
    gained_mib = int(shown.partition("each engine gains ")[2].split()[0])
    assert gained_mib == pytest.approx(2 * 134_515_008 / 2**20, abs=1)
    assert f"{30 * 2 * 3 * 64 * 2 / 1024} KiB a token" in shown
    assert "a million output tokens cost" in shown
