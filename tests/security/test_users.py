"""A service without keys, and real processes of another user."""

import json
import os
import socket
import subprocess
import sys

import pytest
import zmq

from harness.launch import ROOT
from starsd_vllm.security.users import is_guest
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.service.router import Router
from tests.service.test_memory import TEXT
from tests.support import driver
from tests.support.hosts import needs_ipv6

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
NOBODY = 65534

# The other user may not be able to read this checkout. So root first runs a command and a draft,
# which import modules, load compiled code and read the package's version as they go.
OTHER_USER = f"""
import functools, json, os, sys
from importlib import metadata
from tests.support import driver
from starsd_vllm import StarSDError
from starsd_vllm.cli import main
endpoint, text = sys.argv[1], {TEXT}
metadata.version = functools.cache(metadata.version)
main(["control", "127.0.0.1:1", "forget", "--scope", "a", "--timeout-s", "0.1"])
with driver.connect(None, ngram=True) as client:
    driver.answer(client, [7], [7, 8])
os.setuid({NOBODY})
found = {{}}
with driver.connect(endpoint, required=True) as client:
    found["drafts"] = driver.Request(client).step()
with driver.connect(endpoint, scope="a") as client:
    try:
        client.wait_ready()
    except StarSDError as error:
        found["refusal"] = str(error)
    found["reads"] = driver.answer(client, [], text[:20]) == text[20:24]
found["orders"] = [main(["control", endpoint, "pause"]), driver.forget(endpoint, "a")]
print(json.dumps(found))
"""


def as_other_user(endpoint):
    output = subprocess.check_output([sys.executable, "-c", OTHER_USER, endpoint], cwd=ROOT)
    return json.loads(output.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["127.0.0.1", pytest.param("[::1]", marks=needs_ipv6), "ipc"])
def test_another_user_gets_drafts_but_no_scope_and_gives_no_order(way, toy_service, tmp_path):
    path = f"@starsd-test-{os.getpid()}"  # an abstract socket, which has no permissions
    host = "127.0.0.1" if way == "ipc" else way
    service = toy_service("--ipc-path", path, "--state-dir", tmp_path, host=host)
    endpoint = f"ipc://{path}" if way == "ipc" else service.endpoint
    with driver.connect(endpoint, scope="a", required=True) as ours:
        driver.answer(ours, TEXT)
        found = as_other_user(endpoint)
        assert "only its own user may use a scope" in found.pop("refusal")
        assert found == {"drafts": True, "reads": False, "orders": [1, 1]}
    assert service.metric("starsd:memory_tokens") == len(TEXT)
    assert service.metric("starsd:num_paused_tenants") == 0


@pytest.mark.slow
def test_insecure_trusts_every_user(toy_service, tmp_path):
    service = toy_service("--insecure", "--state-dir", tmp_path)
    with driver.connect(service.endpoint, scope="a") as ours:
        ours.wait_ready()
        driver.answer(ours, TEXT)
    assert as_other_user(service.endpoint) == {"drafts": True, "reads": True, "orders": [0, 0]}


SEND_AND_LEAVE = f"""
import os, sys, zmq
os.setuid({NOBODY})
with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
    dealer.connect(sys.argv[1])
    dealer.send(b"theirs")
"""


@pytest.mark.parametrize("is_reused", [False, True], ids=["closed", "reused by our own user"])
def test_a_message_that_is_read_after_its_connection_has_closed_is_not_trusted(is_reused):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    router = Router("127.0.0.1", ServiceOptions(port=port))

    def admit(command):
        """Its messages stay unread."""
        process = subprocess.Popen([sys.executable, "-c", command, router.endpoint])
        assert router._authenticator.socket.poll(30_000)
        router._authenticator.answer()
        return process

    admit(SEND_AND_LEAVE).wait()
    assert router._authenticator._closings.poll(30_000)
    stays = SEND_AND_LEAVE.replace(f"os.setuid({NOBODY})", "") + "    dealer.recv()"
    ours = admit(stays.replace("theirs", "ours")) if is_reused else None
    try:
        found, fds = {}, set()
        while len(found) <= is_reused:
            _, frame = router._router.recv_multipart(copy=False)
            found[frame.bytes] = is_guest(router._authenticator.tenant_of(frame))
            fds.add(frame.get(zmq.SRCFD))
    finally:
        router.close()
        if ours:
            ours.kill(), ours.wait()
    assert (found.pop(b"theirs"), found.get(b"ours", False), len(fds)) == (True, False, 1)
