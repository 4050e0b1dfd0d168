"""Adapters in `--state-dir`."""

import contextlib
import json
import re
import shutil
import stat
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

from starsd_vllm import DraftClient, StarSDError
from starsd_vllm.cli import main
from starsd_vllm.learning.files import files_of
from starsd_vllm.memory.store import Store
from starsd_vllm.protocol.scopes import digest
from starsd_vllm.service.saver import Saver
from tests.support import driver
from tests.support.learners import TO_WIN, WORDS, LearningWorld, jargon, speak, speaker
from tests.support.simulation import EXACT
from tests.support.waiting import eventually

# Written by each format's first release, after `speak` in the scope "a".
SAMPLES = sorted((Path(__file__).parent.parent / "releases").glob("adapter-format-*.safetensors"))
TEXT = [WORDS[7 * i % len(WORDS)] for i in range(12)]


@contextlib.contextmanager
def saving(folder, max_age_s=None, **options):
    world = LearningWorld(memory_tokens=1, **options)
    with contextlib.closing(Store(folder)) as store:
        files = files_of(store, world.core.device.learnings, max_age_s)
        with contextlib.closing(Saver(world.core.memory, store, files)) as world.saver:
            yield world


def knows(world, **request):
    return speaker(world).answer([], prompt=TEXT[:8], **request) == TEXT[8:]


def knows_at_start(folder, **options):
    with saving(folder, **options) as world:
        return knows(world)


def names(folder):
    return sorted(path.name for path in (folder / "adapters").iterdir())


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "adapters").mkdir()
    return Path(shutil.copy(SAMPLES[-1], tmp_path / "adapters"))


def rewrite(path, tensors=(), **metadata):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | metadata
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | dict(tensors), path, metadata)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_every_format_opens_whole(sample, tmp_path):
    (tmp_path / "adapters").mkdir()
    shutil.copy(sample, tmp_path / "adapters")
    assert knows_at_start(tmp_path)


def test_training_goes_on_from_a_restored_adapter(saved, tmp_path):
    with saving(tmp_path) as world:
        speak(speaker(world), 512)
        world.workspace.bank[0] = world.workspace.trainers[0].candidate()
        assert knows(world)
        before = world.source.learning.contents()[0].weights
        after = world.workspace.bank[0]
        assert np.corrcoef(before["down"].ravel(), after.down.ravel())[0, 1] > 0.9


def test_another_models_adapter_is_set_aside_and_found_again(saved, tmp_path, caplog):
    assert knows_at_start(tmp_path)
    with saving(tmp_path, base={"intermediate_size": 128}) as world:
        assert not knows(world)
        speak(speaker(world), TO_WIN)
    assert "was made for another draft model" in caplog.text
    assert len(names(tmp_path)) == 2
    assert knows_at_start(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: rewrite(path, format="pt"),
        lambda path: rewrite(path, version="one"),
        lambda path: rewrite(path, scope="[]"),
        lambda path: rewrite(path, {"bias": np.zeros(3, np.float32)}),
        lambda path: rewrite(path, {"bias": np.full(128, np.nan, np.float32)}),
        lambda path: rewrite(path, {"favourites": np.arange(256) + 900}),
    ],
    ids=["empty", "cut", "format", "version", "scope", "shape", "NaN", "ids"],
)
def test_a_damaged_file_is_set_aside_with_a_message(saved, tmp_path, damage, caplog):
    damage(saved)
    assert not knows_at_start(tmp_path)
    [aside] = names(tmp_path)
    assert f"set aside as {aside}" in caplog.text


def test_a_newer_format_stops_the_service(saved, tmp_path):
    rewrite(saved, version="3")
    with pytest.raises(StarSDError, match="format version 3"):
        knows_at_start(tmp_path)
    assert names(tmp_path) == [saved.name]


def test_an_adapter_past_the_age_limit_is_deleted(saved, tmp_path):
    rewrite(saved, time=str(time.time()), learned_since=str(time.time() - 500))
    assert knows_at_start(tmp_path, max_age_s=1000)
    assert not knows_at_start(tmp_path, max_age_s=100)
    assert not names(tmp_path)


@pytest.mark.slow
def test_one_that_finds_no_place_stays_on_the_disk_until_it_is_forgotten(saved, tmp_path):
    with saving(tmp_path) as world:
        speak(speaker(world), 2 * TO_WIN, lambda *args: jargon(*args, stride=11), scope="customer")
    with saving(tmp_path, max_adapters=1) as world:
        assert knows(world, scope="customer")  # by the engine's scope
    assert len(names(tmp_path)) == 2
    with contextlib.closing(Store(tmp_path)) as store:
        store.erase([("other tenant", digest("a"))])
        assert len(names(tmp_path)) == 2
        store.erase([("", digest("customer"))])
    assert len(names(tmp_path)) == 1
    assert knows_at_start(tmp_path)


def test_a_service_that_does_not_learn_forgets_adapters_too(saved, tmp_path, memory_service):
    assert knows_at_start(tmp_path)
    assert driver.forget(memory_service("--state-dir", tmp_path).endpoint, "a") == 0
    assert not names(tmp_path)


@pytest.mark.slow
def test_a_real_service_learns_and_a_copy_of_its_folder_starts_another(
    toy_service, models, tmp_path, capsys
):
    def start(folder):
        flags = ["--learn", "--memory-tokens", 1, "--state-dir", folder, "--quantization", "none"]
        return toy_service(*flags, model=models / "draft", module="starsd_vllm.cli")

    def connect(service):
        options = {**EXACT, "scope": "[red]a", "required": True}
        return DraftClient(service.endpoint, str(models / "draft"), **options)

    def has_learned():
        for tag in range(30):
            client.open(tag, WORDS[tag : tag + 1])
        for at in range(1, 10):
            client.propose({tag: [WORDS[(tag + 7 * at) % 30]] for tag in range(30)}, k=1)
        adapters = json.loads(first.get("/status"))["adapters"]
        return adapters and (adapters[0]["served_right"] or 0) > 0.98

    def share_right():
        texts = [[WORDS[(tag + 7 * at) % 30] for at in range(5)] for tag in range(30)]
        return sum(driver.answer(client, [], text[:4])[:1] == text[4:] for text in texts) / 30

    with connect(first := start(tmp_path / "first")) as client:
        assert eventually(has_learned, 300)
        assert main(["top", first.url, "--once"]) == 0
        assert re.search(r"\[red\]a +adapter +\d+ +\d+ +\d% +(9\d|100)%", capsys.readouterr().out)
    assert first.metric("starsd:learned_tokens_total") >= 512
    assert first.metric("starsd:adapter_swaps_total") >= 1
    first.stop()
    paths = [tmp_path / "first/adapters", *tmp_path.glob("first/adapters/*.safetensors")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600]

    with connect(second := start(shutil.copytree(tmp_path / "first", tmp_path / "copy"))) as client:
        assert share_right() >= 0.9
        assert driver.forget(second.endpoint, "[red]a") == 0
        assert not names(tmp_path / "copy")
        assert share_right() <= 0.1
