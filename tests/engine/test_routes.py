"""Every route of vLLM's is classified, and a request's body is read whatever its route."""

import ast
import asyncio
import json

import pytest

from starsd_vllm.engine.wrappers import KNOWN_ROUTES, HttpRequest
from tests.engine.conftest import venv_of

# These routes can generate, but their answers stay out of a scope. They have no private fields, or
# their answers are labels and transcripts.
STORE_NOTHING = """/cohere/v2/chat /cohere/v2/chat/render /generative_scoring /v1/decisions
/v1/systemone /v1/audio/transcriptions /v1/audio/translations /v1/realtime"""
GENERATE_NOTHING = """/pooling /v1/embeddings /v2/embed /classify /score /v1/score /rerank
/v1/rerank /v2/rerank /v1/chat/completions/derender /v1/completions/derender /tokenize /detokenize
/v1/messages/count_tokens /v1/responses/{response_id}/cancel /v1/load_lora_adapter
/v1/unload_lora_adapter /v1/fault_tolerance/apply /ping /start_profile /stop_profile
/reset_prefix_cache /reset_mm_cache /reset_encoder_cache /collective_rpc /sleep /wake_up
/release_kv_cache_memory /checkpoint/prepare /checkpoint/restore /scale_elastic_ep
/is_scaling_elastic_ep /pause /resume /abort_requests /init_weight_transfer_engine
/shutdown_weight_transfer_engine /start_weight_update /start_draft_weight_update /update_weights
/finish_weight_update /update_weight_version /weight_checker /inference/v1/abort_requests"""


def routes_of(version):
    """Find the routes in vLLM's source, since a server has only those that its flags allow."""
    [package] = venv_of(version).glob("lib/python*/site-packages/vllm")
    found = set()
    for path in package.glob("entrypoints/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            verb = getattr(getattr(node, "func", None), "attr", None)
            if verb in ("post", "put", "websocket", "api_route", "add_api_route") and node.args:
                found.add(getattr(node.args[0], "value", None))
    return {route for route in found if isinstance(route, str) and route.startswith("/")}


@pytest.mark.vllm
@pytest.mark.parametrize("version", ["0.36", pytest.param("0.35", marks=pytest.mark.matrix)])
def test_each_of_vllms_routes_is_classified(version):
    found = routes_of(version)
    assert found - KNOWN_ROUTES - {*STORE_NOTHING.split(), *GENERATE_NOTHING.split()} == set()
    assert version != "0.36" or found >= KNOWN_ROUTES


def received(body, path="/v1/messages", root_path=""):
    """Return a request that has received this body in pieces, and passed them on unchanged."""
    parts = [body[at : at + 7] for at in range(0, len(body), 7)]
    messages = [{"type": "http.request", "body": part, "more_body": True} for part in parts]
    messages.append({"type": "http.request"})
    waiting = iter(messages)

    async def receive():
        return next(waiting)

    request = HttpRequest({"type": "http", "path": path, "root_path": root_path}, receive)
    assert [asyncio.run(request.receive()) for _ in messages] == messages
    return request


@pytest.mark.parametrize(
    ("body", "forbids"),
    [
        (b'{"messages": [{"store": false}]}', False),
        (b'{"store": true}', False),
        (b'{"store": null}', False),
        (b'{"store": false}', True),
        (b'{"st\\u006fre": "no"}', True),
        (b'{"store": true, "store": 0}', True),
        (b'{"vllm_xargs": {"starsd_scope": "which the route has dropped"}}', True),
        (json.dumps({"store": False}).encode("utf-16"), True),
    ],
)
def test_a_body_forbids_storing_unless_it_plainly_allows_it(body, forbids):
    assert received(body).forbids_storing(extra_args={}) == forbids


def test_a_route_is_known_under_a_root_path_but_not_under_another_prefix():
    assert received(b"{}", "/api/v1/messages", root_path="/api").is_known
    assert received(b"{}", "/v1/messages", root_path="/").is_known
    assert not received(b"{}", "/api/v1/messages").is_known
