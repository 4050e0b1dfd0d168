"""`starsd top` fits its terminal, for a fleet with long names, two replicas and two models."""

import pytest
from msgspec.structs import asdict

from starsd_vllm.cli import main, top
from starsd_vllm.protocol.counters import Counters
from tests.cli.reading import on_one_line, row_of, tables_in, width_of

# An engine's default name is its host's, with its process id.
NAMES = [
    "vllm-qwen3-32b-7c9d8f6b5-x2k4p-412",
    "vllm-qwen3-32b-7c9d8f6b5-m8w7z-412",
    "vllm-llama-70b-5d6f7b9c8-q4r9t-398",
]
URLS = "http://qwen3-starsd-0:7401", "http://qwen3-starsd-1:7401"
MODELS = "Qwen/Qwen3-0.6B", "meta-llama/Llama-3.2-1B-Instruct"


def engine(rate, alone_rate, **counts):
    """An engine's entry in /status, with these tokens per step with the service and without it."""
    counters = Counters(
        steps=1000,
        step_seconds=30,
        wait_seconds=0.2,
        drafts=32_000,
        aided_drafts=32_000,
        compared_drafts=1000,
        compared_accepted_tokens=round(1000 * (rate - 1)),
        alone_drafts=1000,
        alone_accepted_tokens=round(1000 * (alone_rate - 1)),
        **counts,
    )
    return asdict(counters) | {"sessions": 32, "scope_tokens": 8_400_000, "silent_seconds": 0.5}


def status(names, load, **more_counts):
    helped = {"accepted_model": 610, "accepted_memory": 240, "accepted_engine": 150}
    helped |= {"outcome_used": 820, "outcome_weaker": 160, "outcome_late": 20}
    late = {"accepted_model": 90, "accepted_memory": 110, "accepted_engine": 800}
    late |= {"outcome_used": 140, "outcome_weaker": 60, "outcome_late": 800}
    engines = [engine(2.61, 1.98, **helped), engine(2.55, 2.01, **helped, **more_counts)]
    engines.append(engine(1.74, 1.72, **late))
    return {
        "state": "ready",
        "num_engines": 3,
        "num_sessions": 96,
        "load": load,
        "kv_cache_usage_perc": 0.3,
        "memory_tokens": 16_800_000,
        "paused": [],
        "models": {
            MODELS[0]: {
                "engines": 2,
                "sessions": 64,
                "load": load - 0.2,
                "kv_cache_usage_perc": 0.4,
            },
            MODELS[1]: {"engines": 1, "sessions": 32, "load": 0.2, "kv_cache_usage_perc": 0.2},
        },
        "engines": dict(zip(names, engines, strict=True)),
        "engine_steps": dict.fromkeys(names, "mailbox"),
        "scoped_engines": names,
    }


@pytest.fixture
def shown(capsys, monkeypatch):
    def shown(width, names=NAMES, **more_counts):
        replicas = {
            URLS[0]: status(names, load=0.46, **more_counts),
            URLS[1]: status(names, load=0.41, **more_counts),
        }
        monkeypatch.setenv("COLUMNS", str(width))
        monkeypatch.setattr(top, "_fetch", replicas.get)
        assert main(["top", *URLS, "--once"]) == 0
        output = capsys.readouterr().out
        assert width_of(output) <= width
        return output

    return shown


@pytest.mark.parametrize("width", [80, 100, 200])
def test_each_engine_has_its_whole_name_and_its_figures_on_one_line(shown, width):
    output = shown(width)
    expected = {"gain": "+31%", "with us": "2.61", "alone": "1.98", "reqs": "64"}
    expected |= {"shared tokens": "8.4M", "step": "mailbox", "from model": "61%", "used": "82%"}
    assert row_of(output, NAMES[0]).items() >= expected.items()
    assert row_of(output, NAMES[2])["late"] == "80%"
    assert f"No gain for {NAMES[2]}: drafts come too late." in on_one_line(output)
    _, replicas, _ = tables_in(output)
    assert [(row["replica, draft model"], row["load"]) for row in replicas] == [
        *((URLS[0], "46%"), (MODELS[0], "26%"), (MODELS[1], "20%")),
        *((URLS[1], "41%"), (MODELS[0], "21%"), (MODELS[1], "20%")),
    ]


@pytest.mark.parametrize(("width", "num_tables"), [(80, 4), (200, 3)])
def test_more_columns_than_fit_make_a_further_table(shown, width, num_tables):
    rare = "outcome_busy", "outcome_no_room", "outcome_unreachable", "outcome_paused"
    output = shown(width, accepted_head=1000, kept_requests=7, **dict.fromkeys(rare, 250))
    assert len(tables_in(output)) == num_tables
    row = row_of(output, NAMES[1])
    assert row.items() >= {"from head": "50%", "used": "41%", "local reqs": "14"}.items()
    assert row["busy"] == row["no room"] == row["cut off"] == row["paused"] == "12%"


def test_a_name_that_leaves_its_figures_no_space_gets_a_line_to_itself(shown):
    name = "a-pod-whose-name-has-all-63-characters-that-kubernetes-would-let-412"
    lines = shown(80, names=[name, *NAMES[1:]]).splitlines()
    assert lines[lines.index(name) + 1].split()[:3] == ["+31%", "2.61", "1.98"]


def test_adapters_are_told_apart_by_their_replica_and_their_model(capsys, monkeypatch):
    adapter = {"scope": "support", "serving": True, "learned_tokens": 1_250_000, "swaps": 12}
    adapter |= {"plain_right": 0.5, "served_right": 0.6}
    adapters = [adapter | {"model": model} for model in MODELS]
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(top, "_fetch", lambda url: status(NAMES, load=0.4) | {"adapters": adapters})
    assert main(["top", *URLS, "--once"]) == 0
    output = capsys.readouterr().out
    assert width_of(output) <= 80
    assert all(f"The adapters that {url} has learned" in output for url in URLS)
    assert row_of(output, f"support ({MODELS[0]})")["gain"] == "+20%"
