"""`--state-dir`: the memory across restarts, crashes and bad disks."""

import gzip
import resource
import shutil
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgpack
import pytest

from harness.launch import ROOT
from starsd_vllm import StarSDError
from starsd_vllm.memory.log import MIN_ANSWERS
from starsd_vllm.memory.options import MemoryOptions
from starsd_vllm.memory.scope_logs import Memory
from starsd_vllm.memory.scopes import Key
from starsd_vllm.memory.store import FILE_NAME, Store
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.scopes import Owner, digest
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.service.saver import Saver
from tests.service.test_adapter_files import rewrite
from tests.service.test_memory import TEXT, kept_text, recalls, scoped
from tests.support import driver
from tests.support.simulation import World
from tests.support.waiting import eventually

# Written by each format's first release. It has TEXT in the scope "a", and LATER for a customer.
# From format 2 on, it has SALTED under a salt, and an order. In format 3, LATER is from a log,
# and a replica's folder is known.
SAMPLES = sorted((Path(__file__).parent.parent / "releases").glob("memory-format-*.gz"))
LATER = list(range(300, 340))
SALTED = list(range(500, 540))


def restored(folder, **options):
    world = World(memory_only=True, **options)
    world.sleep(100)
    world.core.memory.restore((store := Store(folder)).read(), world.now)
    store.close()
    return world


@pytest.fixture
def saved(tmp_path):
    shutil.copy(SAMPLES[0], tmp_path / FILE_NAME)
    return tmp_path / FILE_NAME


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_every_format_opens_whole(sample, tmp_path):
    shutil.copy(sample, tmp_path / FILE_NAME)
    engine = scoped(world := restored(tmp_path))
    has_salts = sample != SAMPLES[0]
    assert world.core.memory.num_tokens == len(TEXT + LATER + SALTED * has_salts)
    assert recalls(engine)
    assert (recalls(engine, SALTED, salt="salt"), recalls(engine, SALTED)) == (has_salts, False)
    assert bool(world.core.memory.erasures.get("", digest("a"))) == has_salts
    saved = world.core.memory.contents()
    is_newest = sample == SAMPLES[2]
    ages = {chunk.age_at_load_s for _, chunks in saved.texts for chunk in chunks}
    assert (ages - {None}, len(saved.folders)) == (({0.25}, 1) if is_newest else (set(), 0))
    assert (recalls(engine, LATER, scope="customer-17"), recalls(engine, LATER)) == (True, False)


def test_smaller_bounds_apply_to_what_was_saved(saved):
    assert restored(saved.parent, memory_tokens=50).core.memory.num_tokens <= 50
    assert not kept_text(restored(saved.parent, memory_max_age=50))
    assert kept_text(restored(saved.parent, memory_max_age=200))


@pytest.mark.parametrize("stop", ["stop", "kill"])
def test_a_real_service_keeps_its_memory_in_private_files(memory_service, tmp_path, stop):
    folder = tmp_path / "new/state"
    service = memory_service("--state-dir", folder, "--drain-timeout-s", 0)
    with driver.connect(service.endpoint, scope="../a", required=True) as client:
        driver.answer(client, TEXT)
        assert eventually((folder / FILE_NAME).exists)
        driver.answer(client, LATER)
    getattr(service, stop)()
    service.start().wait_healthy()
    with driver.connect(service.endpoint, scope="../a", required=True) as client:
        assert driver.recalls(client, TEXT)
        assert stop == "kill" or driver.recalls(client, LATER)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.parent.rglob("*")}
    assert modes == {"state": 0o700, "lock": 0o600, FILE_NAME: 0o600}


def test_a_start_with_less_room_stops_and_leaves_the_file_unless_told_to_trim(
    memory_service, saved
):
    before = saved.read_bytes()
    flags = ["--state-dir", saved.parent, "--memory-tokens", 50]
    with pytest.raises(RuntimeError, match=r"80 tokens .* --memory-tokens 50.* --trim-state"):
        memory_service(*flags)
    assert saved.read_bytes() == before
    memory_service(*flags, "--trim-state").stop()
    assert 0 < restored(saved.parent).core.memory.num_tokens <= 50


def test_a_service_that_is_full_of_short_answers_starts_again_with_the_same_flags(tmp_path):
    options = MemoryOptions(memory_tokens=65536)
    memory = Memory(options)
    scope = memory.join(Key("", b"tokenizer", digest("a")))
    for number, length in enumerate([1000] * 30 + [5] * 4120):
        memory.add(scope, [Chunk(number, 0, 0, pack(range(length)), number, Owner())])
    assert memory.scope_logs[scope].log.num_answers > MIN_ANSWERS
    (store := Store(tmp_path)).write(memory.contents())
    Saver(restarted := Memory(options, offset_s=5000), store).close()
    store.close()
    assert restarted.num_tokens > 20_000


def test_sigterm_with_a_full_disk_exits_with_1(memory_service, tmp_path):
    service = memory_service("--state-dir", tmp_path / "state")
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
    with driver.connect(service.endpoint, scope="a", required=True) as client:
        driver.answer(client, list(range(1000)) * 2)
    service.stop()
    assert service.process.returncode == 1
    assert "are not saved, since it cannot write to" in service.log.read_text()


@pytest.mark.parametrize("is_ahead_at_start", [False, True])
def test_a_wall_clock_that_is_ahead_for_a_moment_gives_no_text_a_time_in_the_future(
    tmp_path, monkeypatch, is_ahead_at_start
):
    real = time.time
    monkeypatch.setattr("time.time", lambda: real() + 3600 * is_ahead_at_start)
    options = {"memory_only": True, "state_dir": tmp_path, "memory_max_age": 10}
    with driver.in_this_process(**options) as (port, _):
        monkeypatch.setattr("time.time", lambda: real() + 3600)
        time.sleep(0.3)
        monkeypatch.undo()
        with driver.connect(f"127.0.0.1:{port}", scope="a", required=True) as client:
            driver.answer(client, TEXT)
    saved = (store := Store(tmp_path)).read()
    store.close()
    assert time.time() - 10 < saved.newest_time() <= time.time()


def test_text_that_was_saved_with_a_time_in_the_future_ages_from_the_start(saved):
    world = World(memory_only=True, memory_max_age=10)
    contents = (store := Store(saved.parent)).read()
    store.close()
    world.core.memory.offset_s = contents.newest_time() - 3600
    world.core.memory.restore(contents, world.now)
    assert kept_text(world)
    world.sleep(11)
    assert not kept_text(world)


KILLED_WHILE_SAVING = """
import os, sys
from starsd_vllm.memory.store import Store
store = Store(sys.argv[1])
contents = store.read()
def texts():
    yield from 1000 * contents.texts
    os.kill(os.getpid(), 9)
store.write(contents._replace(texts=texts()))
"""


def test_a_kill_during_a_save_leaves_the_last_state(saved):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, saved.parent], cwd=ROOT)
    assert (killed.returncode, len(list(saved.parent.iterdir()))) == (-9, 3)
    assert restored(saved.parent).core.memory.num_tokens == len(TEXT + LATER)
    assert len(list(saved.parent.iterdir())) == 2


def test_a_full_disk_leaves_the_last_state_and_fails_an_erasure(memory_service, saved, capsys):
    before = saved.read_bytes()
    service = memory_service("--state-dir", saved.parent)
    unlimited = resource.RLIM_INFINITY
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (4096, unlimited))
    with driver.connect(service.endpoint, scope="b", required=True) as client:
        driver.answer(client, list(range(1000)) * 2)
        assert eventually(lambda: "The last saved memory stays" in service.log.read_text())
        assert driver.recalls(client, range(1000))
    assert driver.forget(service.endpoint, "a") == 1
    assert "cannot write to" in capsys.readouterr().err
    assert saved.read_bytes() == before
    assert service.metric("starsd:failed_saves_total") >= 2
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    assert driver.forget(service.endpoint, "a") == 0
    assert (digest("customer-17") in before, digest("customer-17") in saved.read_bytes()) == (1, 0)


def test_an_age_limit_holds_for_files_that_the_service_does_not_use(memory_service, tmp_path):
    (adapters := tmp_path / "state/adapters").mkdir(parents=True)
    sample = SAMPLES[0].with_name("adapter-format-2.safetensors")
    ours = "{0}-{0}--{0}.safetensors".format("a" * 20)
    for name, age_s in (("old", 7200), ("new", 0)):
        shutil.copy(sample, path := adapters / f"{name}.safetensors")
        rewrite(path, time=str(time.time()), learned_since=str(time.time() - age_s))
    for path in (adapters / f"{ours}.damaged-1", adapters.parent / "memory.gz.damaged-1"):
        path.write_bytes(pack(TEXT))
    for name in ("theirs.safetensors", "theirs.damaged-1"):
        (adapters / name).write_text("not ours")
    memory_service("--state-dir", adapters.parent, "--memory-max-age", "1h")
    left = {"adapters", "lock", "new.safetensors", "theirs.safetensors", "theirs.damaged-1"}
    assert eventually(lambda: {path.name for path in adapters.parent.rglob("*")} == left)


def test_steps_go_on_while_the_disk_hangs(tmp_path, monkeypatch):
    engine, disk = scoped(world := World(memory_only=True)), threading.Semaphore(0)
    monkeypatch.setattr("os.fsync", lambda file: disk.acquire(timeout=30))
    saver = Saver(world.core.memory, store := Store(tmp_path))
    for text in (TEXT, LATER):
        engine.answer(text)
        saver.turn(world.now + 100)
        assert recalls(engine, text)
    assert not (tmp_path / FILE_NAME).exists()
    disk.release(10)
    saver.close()
    store.close()
    assert kept_text(restored(tmp_path)) == kept_text(world)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
        lambda data: b"some other file",
        lambda data: gzip.compress(msgpack.packb({"version": "one"})),
        lambda data: gzip.compress(gzip.decompress(data) + msgpack.packb([1])),
    ],
    ids=["empty", "cut", "a flipped bit", "not gzip", "a wrong header", "a wrong batch"],
)
def test_a_damaged_file_is_set_aside_with_a_message(saved, damage, caplog):
    saved.write_bytes(damaged := damage(saved.read_bytes()))
    assert not kept_text(restored(saved.parent))
    [aside] = saved.parent.glob(f"{FILE_NAME}*")
    assert aside.read_bytes() == damaged
    assert f"set aside as {aside.name}" in caplog.text


def test_a_newer_file_a_folder_in_use_and_a_file_for_a_folder_are_refused(saved):
    saved.write_bytes(gzip.compress(msgpack.packb({"format": "starsd-memory", "version": 99})))
    store = Store(saved.parent)
    with pytest.raises(StarSDError, match="format version 99"):
        store.read()
    with pytest.raises(StarSDError, match="another service is using"):
        Store(saved.parent)
    with pytest.raises(StarSDError, match="cannot use --state-dir"):
        Store(saved)
    store.close()
