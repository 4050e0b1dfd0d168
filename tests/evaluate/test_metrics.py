"""An engine's /metrics, as each kind of deployment exports them, against the steps that it took."""

import random
import re
import subprocess
import sys

import numpy as np
import prometheus_client
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, multiprocess, values

from starsd_vllm import StarSDError
from starsd_vllm.evaluate.metrics import read_head_rates, read_load

LABELS = ["model_name", "engine"]
STEP_MS = 25
TOKEN_MS = 0.06


class ApiServer:
    """Records its own requests' part of each step, as vLLM's `PrometheusStatLogger` does."""

    def __init__(self, registry):
        given = {"documentation": "", "labelnames": LABELS, "registry": registry}
        self.gaps = Histogram("vllm:inter_token_latency_seconds", **given)
        self.iterations = Histogram("vllm:iteration_tokens_total", **given)
        self.running = Gauge("vllm:num_requests_running", multiprocess_mode="mostrecent", **given)

    def record(self, labels, num_requests, step_ms):
        self.iterations.labels(*labels).observe(num_requests)
        for _ in range(num_requests):
            self.gaps.labels(*labels).observe(step_ms / 1000)


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Runs 200 steps of plain decoding on each rank, and returns the file of its metrics."""

    def export(batch_size, num_servers=1, num_ranks=1, is_busy=False, models=("m",)):
        registry = CollectorRegistry()
        if num_servers > 1:
            monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
            monkeypatch.setattr(values, "ValueClass", values.MultiProcessValue())
            multiprocess.MultiProcessCollector(registry)
        server = ApiServer(registry if num_servers == 1 else None)
        rng = random.Random(0)
        for labels in [(model, rank) for model in models for rank in range(num_ranks)]:
            for _ in range(200):
                owners = rng.choices(range(num_servers), k=batch_size)
                for owner in set(owners):
                    server.record(labels, owners.count(owner), STEP_MS + TOKEN_MS * batch_size)
            server.running.labels(*labels).set(batch_size * is_busy)
        path = tmp_path / "metrics.txt"
        path.write_bytes(prometheus_client.generate_latest(registry))
        return path

    return export


@pytest.mark.parametrize(
    ("batch_size", "deployment"),
    [
        (8, {}),
        (8, {"num_ranks": 4}),
        (1, {"num_servers": 2}),
        (8, {"num_servers": 2}),
        (64, {"num_servers": 2}),
        (6, {"num_servers": 4, "num_ranks": 4}),
        (64, {"num_servers": 8, "num_ranks": 8}),
        (64, {"num_servers": 5, "num_ranks": 2, "is_busy": True}),
    ],
    ids=str,
)
def test_the_batch_is_one_ranks_however_many_api_servers_it_has(
    export, batch_size, deployment, caplog
):
    load = read_load(str(export(batch_size, **deployment)), TOKEN_MS, None)
    assert load.batch_size == batch_size
    assert load.step_ms == pytest.approx(STEP_MS, rel=0.01)
    assert ("is an estimate" in caplog.text) == ("num_servers" in deployment)


@pytest.mark.parametrize("prefix", ["ray_vllm_", "ray_vllm:", "vllm_"])
def test_rays_names_are_read(export, prefix):
    path = export(8)
    expected = read_load(str(path), None, None)
    path.write_text(path.read_text().replace("vllm:", prefix))
    assert read_load(str(path), None, None) == expected


def test_several_models_are_not_added_up(export):
    with pytest.raises(StarSDError, match=r"'large', 'small'.*model_name"):
        read_load(str(export(8, models=("large", "small"))), None, None)


def test_a_position_that_ray_leaves_out_has_no_acceptances(tmp_path):
    registry = CollectorRegistry()
    name = "ray_vllm_spec_decode_num"
    Counter(f"{name}_drafts", "", registry=registry).inc(100)
    accepted = Counter(f"{name}_accepted_tokens_per_pos", "", ["position"], registry=registry)
    verified = Counter(f"{name}_verified_tokens_per_pos", "", ["position"], registry=registry)
    accepted.labels(0).inc(50)
    for position in range(2):
        verified.labels(position).inc(100)
    prometheus_client.write_to_textfile(str(tmp_path / "metrics"), registry)
    assert read_head_rates(str(tmp_path / "metrics")) == (0.5, 0.0)


SPECULATION = """
import sys, types
import numpy, prometheus_client
from vllm.v1.spec_decode.metrics import SpecDecodingProm, SpecDecodingStats
k, *drafts = numpy.load(sys.argv[1]).tolist()
registry = prometheus_client.CollectorRegistry()
config = types.SimpleNamespace(num_speculative_tokens=k[0])
counters = SpecDecodingProm(config, ["model_name", "engine"], {0: ["m", "0"]}, registry=registry)
stats = SpecDecodingStats.new(k[0])
for num_accepted, num_verified in drafts:
    stats.observe_draft_stats_per_req(k[0], num_accepted, num_verified)
counters.observe(stats)
prometheus_client.write_to_textfile(sys.argv[2], registry)
"""


@pytest.mark.slow
def test_tokens_that_adaptive_verification_cut_neither_cost_time_nor_count_as_rejected(
    tmp_path, caplog
):
    k = 16
    batch_size = 32
    num_steps = 200
    rng = np.random.default_rng(0)
    confidences = rng.beta(1.2, 0.5, (num_steps * batch_size, k))
    passes = np.cumprod(rng.random(confidences.shape) < confidences, axis=1)
    num_verified = (np.cumprod(confidences, axis=1) > 0.3).sum(axis=1)
    num_accepted = np.minimum(passes.sum(axis=1), num_verified)
    np.save(tmp_path / "drafts.npy", [(k, k), *zip(num_accepted, num_verified, strict=True)])
    path = tmp_path / "metrics"
    subprocess.run([sys.executable, "-c", SPECULATION, tmp_path / "drafts.npy", path], check=True)

    registry = CollectorRegistry()
    server = ApiServer(registry)
    steps = zip(np.split(num_accepted, num_steps), np.split(num_verified, num_steps), strict=True)
    for accepted, verified in steps:
        server.iterations.labels("m", 0).observe(batch_size + accepted.sum())
        step_ms = STEP_MS + TOKEN_MS * (batch_size + verified.sum())
        for _ in range(batch_size):
            server.gaps.labels("m", 0).observe(step_ms / 1000)
    path.write_text(path.read_text() + prometheus_client.generate_latest(registry).decode())

    rates = read_head_rates(str(path))
    whole = passes.sum(axis=1).mean()
    assert num_accepted.mean() < 0.8 * whole
    assert sum(rates) == pytest.approx(whole, rel=0.15)
    assert "rough estimate" in caplog.text
    assert list(rates) == sorted(rates, reverse=True)
    assert read_load(str(path), TOKEN_MS, None).step_ms == pytest.approx(STEP_MS)

    # An older vLLM has no count of verified tokens.
    path.write_text(re.sub(r".*num_verified.*\n", "", path.read_text()))
    assert sum(read_head_rates(str(path))) == pytest.approx(num_accepted.mean())
