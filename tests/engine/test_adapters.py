"""The parts of the adapters that need no vLLM: following rows, reading settings, and warnings."""

import random
import re
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from starsd_vllm import StarSDError
from starsd_vllm.engine.draft_length import costs_of
from starsd_vllm.engine.proposer import MAX_ABSENT_STEPS, RequestRows
from starsd_vllm.engine.settings import check_pipeline, check_version, read_settings
from tests.support import toy


class RecordingClient:
    """Stands in for the client, and drafts as the toy model does."""

    def __init__(self):
        self.histories = {}
        self.opened = []  # The length of each prompt that a session was opened with.

    def open(self, tag, prompt):
        self.histories[tag] = list(prompt)
        self.opened.append(len(prompt))

    def propose(self, new, k):
        for tag, tokens in new.items():
            self.histories[tag] += tokens
        return {tag: toy.continuation(self.histories[tag], k) for tag in new}

    def release(self, tag):
        del self.histories[tag]


def propose(rows, histories, num_sampled):
    """Run one step on a batch that is laid out as in vLLM 0.33."""
    tokens = np.full((8, 400), 77, np.int32)  # The 77s are what earlier requests left behind.
    for row, history in enumerate(histories):
        tokens[row, : len(history)] = history
    lengths = np.array([len(h) for h in histories] + [9] * (8 - len(histories)), np.int32)
    return rows.propose(
        [h[len(h) - n :] for h, n in zip(histories, num_sampled, strict=True)], lengths, tokens
    )


@given(st.integers())
def test_requests_are_followed_as_rows_move_pause_and_are_reused(seed):
    rng = random.Random(seed)
    client = RecordingClient()
    rows = RequestRows(client, 4, toy.VOCAB_SIZE)
    live = []
    num_requests = 0
    for step in range(40):
        if len(live) < 6 and rng.random() < 0.5:
            live.append([7] * rng.randrange(50) + rng.sample(range(1000), 3))
            num_requests += 1
        if live and rng.random() < 0.15:
            live.pop(rng.randrange(len(live)))
        if rng.random() < 0.3:
            rng.shuffle(live)
        batch = live[:-1] if step % 5 == 4 else live  # The last request sits out some steps.
        counts = [rng.randint(1, 5) for _ in batch]
        for history, count in zip(batch, counts, strict=True):
            history += rng.sample(range(1000), count)
        if step % 7 != 6:  # In the other steps, vLLM skips the proposer.
            assert propose(rows, batch, counts) == [toy.continuation(h, 4) for h in batch]
    assert len(client.opened) <= num_requests
    for _ in range(MAX_ABSENT_STEPS + 1):
        propose(rows, [], [])
    assert not client.histories


def test_a_prompt_that_is_still_in_prefill_is_opened_once_and_gets_no_draft():
    client = RecordingClient()
    rows = RequestRows(client, 4, toy.VOCAB_SIZE)
    prompt = list(range(100))
    assert propose(rows, [prompt], [0]) == propose(rows, [prompt], [0]) == [[]]
    assert propose(rows, [[*prompt, 5]], [1]) == [toy.continuation([*prompt, 5], 4)]
    assert client.opened == [100]


def test_a_repeated_prompt_is_a_new_session():
    client = RecordingClient()
    rows = RequestRows(client, 4, toy.VOCAB_SIZE)
    for _ in range(2):
        propose(rows, [list(range(51))], [1])
    assert client.opened == [50, 50]


def test_a_request_is_not_taken_for_a_finished_one_of_the_same_length_and_end():
    client = RecordingClient()
    rows = RequestRows(client, 4, toy.VOCAB_SIZE)
    shared = list(range(100, 200))
    propose(rows, [[1, *shared]], [1])
    propose(rows, [[2, *shared, 7]], [1])
    assert list(client.histories.values()) == [[1, *shared], [2, *shared, 7]]


@pytest.mark.parametrize("way", ["a next turn", "preempted", "after a fault"])
def test_with_a_scope_a_row_that_continues_a_lost_request_keeps_its_age_and_stores_no_prompt(way):
    client = RecordingClient()
    resumed = []

    def resume(tag, tokens, began_at):
        resumed.append(began_at)
        client.open(tag, tokens)

    client.resume = resume
    rows = RequestRows(client, 4, toy.VOCAB_SIZE, has_scope=True)
    history = list(range(51))
    propose(rows, [history], [1])
    forgotten_at = time.monotonic()
    if way == "a next turn":
        history += [7] * 9
    elif way == "preempted":
        for _ in range(MAX_ABSENT_STEPS + 1):
            propose(rows, [], [])
    else:
        rows.clear()
    propose(rows, [[*history, 8], [9, *history]], [1, 1])
    assert client.opened == [50, len(history), len(history)]
    assert [began_at < forgotten_at for began_at in resumed] == [True]


def spec(**changes):
    """Return a stand-in for vLLM's SpeculativeConfig."""
    fields = {"method": None, "model": "starsd", "num_speculative_tokens": 4}
    return SimpleNamespace(**{**fields, **changes})


def test_the_speculative_config_wins_over_additional_config_and_the_environment(monkeypatch):
    for name, value in {"ENDPOINT": "env:1", "WEIGHT": "2", "NAME": "env", "NGRAM": "no"}.items():
        monkeypatch.setenv(f"STARSD_{name}", value)
    additional = {"starsd": {"weight": "3", "name": "additional"}, "others": 1}
    assert read_settings(spec(), None)[0] == "env:1"
    assert read_settings(spec(model="own:1", speculator_options={"weight": 4}), additional) == (
        "own:1",
        {"ngram": False, "name": "additional", "weight": 4},
    )


def test_only_what_needs_a_service_needs_an_endpoint(monkeypatch):
    monkeypatch.delenv("STARSD_ENDPOINT", raising=False)
    proposer = spec(method="custom_class", model="starsd_vllm.RemoteProposer")
    assert read_settings(proposer, {}) == (None, {})
    with pytest.raises(StarSDError, match="required needs a draft service: set STARSD_ENDPOINT"):
        read_settings(proposer, {"starsd": {"required": True}})


def test_aux_layers_is_refused_where_vllm_cannot_use_it():
    own = spec(model="own:1", speculator_options={"aux_layers": [2, "16", 29]})
    assert read_settings(own, {})[1] == {"aux_layers": (2, 16, 29)}
    additional = {"starsd": {"endpoint": "own:1", "aux_layers": "2, 16, 29"}}
    with pytest.raises(StarSDError, match="speculator_options"):
        read_settings(spec(), additional)
    with pytest.raises(StarSDError, match=r"vLLM 0\.34 or later"):
        read_settings(spec(method="custom_class"), additional)


def test_head_tokens_needs_a_head_and_must_be_known_early():
    with pytest.raises(StarSDError, match="head_tokens needs a head"):
        read_settings(spec(speculator_options={"head_tokens": 3}), {})
    with pytest.raises(StarSDError, match="needs head_tokens early"):
        read_settings(spec(method="mtp"), {"starsd": {"head_tokens": 3}})


@pytest.mark.parametrize(
    ("changes", "is_hybrid", "warning"),
    [
        ({"num_speculative_tokens": 3}, True, None),
        ({"enable_adaptive_verification": False}, False, "step of 31 requests .* about 128"),
        ({"enable_adaptive_verification": False, "schedule": [(1, 8, 16), (9, 9, 3)]}, False, None),
        (
            {"enable_adaptive_verification": False, "schedule": [(1, 8, 16), (9, 9, 7)]},
            False,
            "k=7, a step of 65",
        ),
        ({"draft_sample_method": "probabilistic"}, False, "take 3.7 GiB more"),
        ({}, False, None),
    ],
)
def test_an_engine_warns_where_its_k_costs_graphs_or_memory(changes, is_hybrid, warning):
    model = SimpleNamespace(
        is_hybrid=is_hybrid, get_vocab_size=lambda: 150_000, head_dtype=np.dtype("f2")
    )
    fields = {"num_speculative_tokens": 16, "enable_adaptive_verification": True}
    fields |= {"use_multi_module_mtp": lambda: False}
    fields |= {"num_speculative_tokens_per_batch_size": changes.get("schedule")}
    config = SimpleNamespace(
        speculative_config=spec(**{**fields, "draft_sample_method": "greedy", **changes}),
        scheduler_config=SimpleNamespace(max_num_seqs=1024),
        compilation_config=SimpleNamespace(max_cudagraph_capture_size=512),
        model_config=model,
    )
    warnings = list(costs_of(config, head_tokens=3))
    if warning is None:
        assert warnings == []
    else:
        [only] = warnings
        assert re.search(warning, only)


def test_a_pipeline_without_async_scheduling_is_refused():
    scheduler = SimpleNamespace(async_scheduling=True)
    parallel = SimpleNamespace(pipeline_parallel_size=2)
    config = SimpleNamespace(parallel_config=parallel, scheduler_config=scheduler)
    check_pipeline(config)
    scheduler.async_scheduling = False
    with pytest.raises(StarSDError, match="--async-scheduling"):
        check_pipeline(config)


@pytest.mark.parametrize(
    ("options", "too_old", "new_enough", "message"),
    [
        ({"overlap": True}, (0, 33), (0, 34), "overlap needs vLLM 0.34"),
        ({"scope": "a"}, (0, 34), (0, 35), "scope_all_requests"),
    ],
)
def test_an_option_that_this_vllm_cannot_honour_stops_it(options, too_old, new_enough, message):
    check_version(options, new_enough, has_lora=True)
    check_version(
        options | {"overlap": "auto", "scope_all_requests": True}, too_old, has_lora=False
    )
    with pytest.raises(StarSDError, match=message):
        check_version(options, too_old, has_lora=False)


def test_a_scope_stops_an_engine_under_the_rust_frontend_but_not_the_offline_llm(monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    check_version({"scope": "a"}, (0, 36), has_lora=False)
    monkeypatch.setattr("sys.argv", ["vllm", "serve", "target"])
    for options in ({}, {"scope": "a", "scope_all_requests": True}):
        check_version(options, (0, 36), has_lora=False)
    with pytest.raises(StarSDError, match="Rust frontend"):
        check_version({"scope": "a"}, (0, 36), has_lora=False)


def test_a_scope_is_refused_where_it_would_mix_the_answers_of_adapters():
    check_version({}, (0, 34), has_lora=True)
    with pytest.raises(StarSDError, match="LoRA"):
        check_version({"scope": "a", "scope_all_requests": True}, (0, 34), has_lora=True)
