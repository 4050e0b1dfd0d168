"""`starsd bench` and `starsd plan`."""

import dataclasses
import json
import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.launch import DRAFT_MODEL
from starsd_vllm.cli import main
from starsd_vllm.evaluate.bench.replay import MAX_TRACES, sample
from starsd_vllm.evaluate.capacity import batched, paper, plan
from starsd_vllm.evaluate.capacity.deployment import Deployment, tokens_per_step
from starsd_vllm.evaluate.capacity.plan import load_footprint
from starsd_vllm.evaluate.conversation import Trace
from tests.evaluate.test_eval import phrases
from tests.support import toy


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
    service, results, plot = toy_service(), tmp_path / "results.json", tmp_path / "fleet.png"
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
    assert "n-gram alone" in capsys.readouterr().out

    assert main(["plan", str(results), "--draft-model", str(tmp_path)]) == 0
    assert "N_full" in capsys.readouterr().out

    assert found.pop("eval")["setup"] == "model"
    for run in found["runs"]:
        run["starsd"] = run["ngram"]
    results.write_text(json.dumps(found))
    assert main(["plan", str(results)]) == 0
    assert capsys.readouterr().out.startswith("Do not deploy: the bench")


@pytest.mark.slow
@pytest.mark.parametrize(("num_phrases", "setup"), [(60, "memory"), (50_000, "nothing")])
def test_against_a_memory_bench_and_plan_say_what_eval_says(
    memory_service, tmp_path, capsys, num_phrases, setup
):
    traces = ({"prompt_token_ids": p, "output_token_ids": o} for p, o in phrases(120, num_phrases))
    (log := tmp_path / "log").write_text("\n".join(map(json.dumps, traces)))
    service, common = (
        memory_service(),
        f"--target {toy.save_tokenizer(tmp_path)} --engines 8 --json",
    )
    assert main(f"eval {log} {common} - --step-ms 20 --token-ms 0.01 --batch-size 2".split()) == 0
    expected = json.loads(capsys.readouterr().out)
    command = (
        f"bench {service.endpoint} --traces {log} {common} {tmp_path / 'bench'} --duration-s 1"
    )
    command += " --timeout-ms 1000"
    assert main(f"{command} --verify-ms 20 --verify-ms-per-token 0.01 --concurrency 2".split()) == 0
    assert expected["verdict"] in " ".join(capsys.readouterr().out.split())
    assert main(["plan", str(tmp_path / "bench")]) == 0
    assert " ".join(capsys.readouterr().out.split()).startswith(expected["verdict"])
    [run] = json.loads((tmp_path / "bench").read_text())["runs"]
    assert (expected["setup"], run["starsd"]["tokens_per_step"] > 2) == (setup, setup == "memory")
    assert service.metric("starsd:memory_tokens") == 0


def test_the_papers_model_follows_its_formulas():
    d = Deployment(4, 3.0, 1.2, pass_s=0.005, row_s=0.001, verify_s=0.045, link_s=0.005)
    assert paper.n_full(d) == 4  # ceil(50 / 20) + 1
    assert paper.throughput(d, 2) == pytest.approx(2 * 3 / 0.070)
    assert paper.throughput(d, 4) == paper.throughput(d, 8) == pytest.approx(3 / 0.020)
    assert plan.most_engines_above(d.plain_rate(), paper.throughput, d) == 6  # 150 / N > 22.2
    assert tokens_per_step(0.7, 4) == pytest.approx(0.7 * (1 - 0.7**4) / (1 - 0.7) + 1)


@given(
    st.builds(
        Deployment,
        k=st.just(4),
        tokens_per_step=st.floats(1.5, 4.5),
        ngram_tokens_per_step=st.floats(1, 1.5),
        pass_s=st.floats(0.001, 0.03),
        row_s=st.floats(0.00001, 0.001),
        verify_s=st.floats(0.005, 1),
        link_s=st.floats(0, 0.1),
        concurrency=st.integers(1, 64),
        prompt_ratio=st.floats(0, 10),
    ),
    st.integers(1, 500),
)
def test_an_engines_predicted_rate_falls_with_load_between_its_bounds(d, n):
    rate, later = (batched.throughput(d, size) / size for size in (n, 2 * n))
    ceiling = d.concurrency * d.tokens_per_step / d.step_s
    assert d.ngram_rate() * 0.999 <= later <= rate * 1.001 <= ceiling * 1.002


@pytest.mark.parametrize("engines", [40, 200, 1000])
def test_plan_advises_the_fewest_replicas_that_keep_most_of_the_gain(engines):
    d = Deployment(4, 3.0, 1.2, pass_s=0.002, row_s=0.00001, verify_s=0.025, concurrency=16)

    def kept_gain(replicas):
        each = math.ceil(engines / replicas)
        alone, shared = batched.throughput(d, 1), batched.throughput(d, each) / each
        return (shared - d.ngram_rate()) / (alone - d.ngram_rate())

    replicas = plan.forecast(d, engines, 1).replicas
    assert kept_gain(replicas - 1) < 0.8 <= kept_gain(replicas)


@pytest.mark.parametrize(("engines", "local_wins"), [(1, True), (16, False)])
def test_plan_says_when_one_more_engine_would_serve_better(capsys, engines, local_wins):
    flags = f"--verify-ms 20 --pass-ms 1.5 --row-ms 0.01 --acceptance 0.75 --engines {engines}"
    assert main(["plan", *flags.split()]) == 0
    assert ("locally" in capsys.readouterr().out) == local_wins


def test_a_heads_states_take_link_time_and_can_fill_the_link():
    d = Deployment(4, 3.0, 1.2, pass_s=1e-4, row_s=1e-6, verify_s=0.02, concurrency=8)
    head = dataclasses.replace(d, state_bytes=25_000, link_bytes_per_s=1e8, prompt_ratio=1)
    assert head.round_trip_s == pytest.approx(8 * 3 * 25_000 / 1e8)
    assert (
        batched.throughput(head, 1) < 8 * 3 / (0.02 + head.round_trip_s) < batched.throughput(d, 1)
    )
    assert batched.n_full(head) == 2  # each engine would send 6e7 bytes a second
    assert batched.n_full(d) > 10


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--acceptance 0.2 --pass-ms 1", "n-gram drafts 1.25"),
        ("--acceptance 0.7 --pass-ms 200", "too late"),
        ("--acceptance 0.7 --pass-ms 1 --verify-ms-per-token 50", "costs this target more"),
    ],
)
def test_plan_advises_no_replica_that_would_add_nothing(capsys, flags, reason):
    assert main(f"plan --verify-ms 20 --ngram-tokens-per-step 1.25 {flags}".split()) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert (shown[:13], reason in shown, "replicas" in shown) == ("Do not deploy", True, False)


def test_plan_names_what_it_lacks(capsys):
    assert main(["plan", "--verify-ms", "20"]) == 1
    assert "--pass-ms, --acceptance" in capsys.readouterr().err


def test_a_models_footprint_comes_from_its_config():
    footprint = load_footprint(DRAFT_MODEL)
    assert footprint.weight_bytes == pytest.approx(2 * 134_515_008, rel=0.001)
    assert footprint.kv_bytes_per_token == 30 * 2 * 3 * 64 * 2
