"""Replicas on a real local Ray cluster."""

import http.client
import json
import os
import signal
import urllib.request

import pytest

from starsd_vllm import DraftClient, StarSDError
from tests.support.driver import answer, connect
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
OPTIONS = {"device": "cpu", "quantization": "none", "kv_cache_memory_bytes": "16M"}


@pytest.fixture(scope="module")
def start_replicas():
    ray = pytest.importorskip("ray")
    from starsd_vllm.ray import start_replicas

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        ray.init(
            "local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
        )  # fmt: skip
        yield start_replicas
        ray.shutdown()


def status(url):
    try:
        with urllib.request.urlopen(f"{url}/status", timeout=10) as response:
            return json.load(response)
    except (OSError, http.client.HTTPException):
        return {}


def test_a_killed_replica_comes_back_at_its_endpoint(start_replicas, models):
    import ray

    with (
        start_replicas([str(models / "stranger"), str(models / "draft")], 2, **OPTIONS) as replicas,
        DraftClient(
            replicas.endpoints, models / "target", ngram=False, min_confidence=0, timeout_ms=2000
        ) as client,
    ):

        def drafts():
            for tag in range(6):
                client.open(tag, [5 + tag, 6, 7])
            return client.propose({tag: [] for tag in range(6)}, k=4)

        client.wait_ready()
        expected = drafts()
        url = replicas.http_urls[0]
        assert [len(draft) for draft in expected.values()] == [4] * 6
        assert [each["engines"] for each in status(url)["models"].values()] == [0, 1]
        boot_id = status(url)["boot_id"]
        pid = ray.get(replicas.actors[0].__ray_call__.remote(lambda self: os.getpid()))
        os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: drafts() == expected)
        assert eventually(lambda: status(url).get("boot_id") not in (None, boot_id), 180)
        assert eventually(lambda: drafts() == expected and status(url)["num_sessions"])
    assert eventually(lambda: not any(map(status, replicas.http_urls)))


def test_memory_only_replicas_each_keep_a_state_folder(start_replicas, tmp_path):
    with (
        start_replicas(None, 2, memory_only=True, state_dir=str(tmp_path)) as replicas,
        connect(replicas.endpoints, scope="a", required=True) as client,
    ):
        assert eventually(lambda: all(status(url)["num_engines"] for url in replicas.http_urls))
        client.propose({}, k=1)  # which takes in the second welcome
        answer(client, [4, 5, 6])
        assert eventually(lambda: len(list(tmp_path.glob("*/memory.gz"))) == 2)


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (1, {"keys": "/no/such/folder"}, "cannot read the key file"),
        (1, {"thread": 2}, "Did you mean 'threads'"),
        (1, {"memory_only": True}, "serves no draft model"),
        (1, {"port": 7400}, "finds its own port"),
        (3, {"timeout_s": 1}, "Check `ray status`"),
    ],
)
def test_a_mistake_is_named(start_replicas, count, options, message):
    with pytest.raises(StarSDError, match=message):
        start_replicas("model", count, **options)
