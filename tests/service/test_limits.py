"""A service that is sent too much, and an engine that can open no more files."""

import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import zmq

from harness.launch import ROOT, free_port
from starsd_vllm.protocol import codec
from starsd_vllm.protocol.messages import MAX_FRAME_BYTES
from tests.service.test_memory import TEXT
from tests.support.driver import answer, connect, recalls


def status_bytes(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) << 10


@pytest.mark.parametrize(("count", "size"), [(96, MAX_FRAME_BYTES), (50_000, 1)])
def test_a_message_of_too_many_frames_is_refused_without_being_copied(memory_service, count, size):
    service = memory_service()
    before = status_bytes(service.process, "VmHWM")
    limit = status_bytes(service.process, "VmData") + (1 << 30)
    resource.prlimit(service.process.pid, resource.RLIMIT_DATA, (limit, limit))
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        peer.connect(service.endpoint)
        peer.send_multipart([os.urandom(size)] * count, copy=False)
        assert peer.poll(60_000)
        assert "64 MiB in all" in codec.decode_from_service(peer.recv()).message
    assert status_bytes(service.process, "VmHWM") - before < count * size + (32 << 20)
    with connect(service.endpoint, scope="a", required=True) as client:
        answer(client, TEXT)
        assert recalls(client, TEXT)


# ZeroMQ frees a closed socket's descriptors in another thread, so the next socket may or may not
# find them free. Here they are numbered above the limit, and the next socket can never use them.
OUT_OF_FILES = """
import os, resource, sys
from starsd_vllm import StarSDError
from starsd_vllm.client import link
from tests.support.driver import answer, connect

endpoint = sys.argv[1]
num_spare = int(sys.argv[2])
link.SILENCE_S = float(sys.argv[3])

files = [os.dup(0) for _ in range(256)]
client = connect(endpoint, ngram=True, scope="a", timeout_ms=5)
assert answer(client, [7], [7, 8]) == [8, 7, 8, 7]
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
for _ in range(num_spare):
    os.close(files.pop(0))

for _ in range(40):
    assert answer(client, [7], [7, 8]) == [8, 7, 8, 7]
    try:
        client.wait_ready(0.04)
    except StarSDError as error:
        problem = error
print(problem)

for each in files:
    os.close(each)
link.SILENCE_S = 3
print("alone", flush=True)
client.wait_ready()
"""


@pytest.mark.parametrize(
    ("num_spare", "silence_s"),
    [
        # A silent connection is replaced, and the new one needs three descriptors.
        pytest.param(0, 0.05, id="no socket"),
        pytest.param(1, 0.05, id="no monitor"),
        pytest.param(2, 0.05, id="no reader for the monitor"),
        # The first socket stays, and ZeroMQ does not say why it cannot connect it.
        pytest.param(0, 600, id="no TCP connection"),
    ],
)
def test_an_engine_with_no_free_descriptors_drafts_alone_and_connects_later(
    memory_service, num_spare, silence_s
):
    port = free_port()
    arguments = [f"127.0.0.1:{port}", str(num_spare), str(silence_s)]
    command = [sys.executable, "-c", OUT_OF_FILES, *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as engine:
        said = "".join(iter(lambda: engine.stdout.readline().replace("alone\n", ""), ""))
        memory_service(port=port)
        assert engine.wait(60) == 0, said
    assert "cannot open a socket" in said
