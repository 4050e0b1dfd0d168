"""The manual's links lead somewhere, and its commands run."""

import argparse
import contextlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness.launch import FRUGAL_CPU_ENV, ROOT, Server, cpu_environment, free_port
from starsd_vllm.cli import COMMANDS
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.options import from_mapping
from tests import option_tables

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "patches/README.md"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
STARSD = Path(sys.prefix) / "bin/starsd"


def commands_of(page):
    """The words of each line of its shell blocks."""
    for language, block in FENCED.findall(page.read_text()):
        joined = re.sub(r"\\?\n  +", " ", block) if language == "sh" else ""
        for line in joined.splitlines():
            if words := shlex.split(line, comments=True):
                yield words


def all_commands(*start):
    found = [words for page in PAGES for words in commands_of(page) if start[0] in words[:2]]
    found = [words[words.index(start[0]) :] for words in found]
    return [words for words in found if tuple(words[: len(start)]) == start]


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_reference_page_is_up_to_date():
    assert option_tables.PAGE.read_text() == option_tables.rendered(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_our_commands_take_the_flags_that_it_shows():
    found = all_commands("starsd")
    assert len(found) > 20
    for _, name, *words in found:
        COMMANDS[name].add_arguments(parser := argparse.ArgumentParser(allow_abbrev=False))
        parser.parse_args(words)


def test_engines_take_the_options_that_it_shows():
    flag = "--speculative-config"
    lines = [words for words in all_commands("vllm", "serve") if flag in words]
    assert len(lines) > 5
    for words in lines:
        config = json.loads(words[words.index(flag) + 1])
        from_mapping(ClientOptions, config.get("speculator_options", {}))


def test_its_benchmarks_and_make_targets_exist():
    text = "".join(page.read_text() for page in PAGES)
    for name in re.findall(r"benchmarks\.([a-z_]+)", text):
        assert (ROOT / f"benchmarks/{name}.py").exists(), name
    for name in re.findall(r"(?:`|^)make ([a-z-]+)", text, re.M):
        assert f"\n{name}:" in (ROOT / "Makefile").read_text(), name


@pytest.mark.matrix
@pytest.mark.vllm
@pytest.mark.parametrize(
    "page", ["README", "docs/does-it-pay", "docs/operating", "docs/security", "docs/setups"]
)
def test_a_pages_commands_run_in_their_order(page, models, heads, tmp_path):
    """With tiny models and free ports. test_advice.py has the other pages' lines for vLLM."""
    port = free_port()
    http_port = free_port()
    api_port = free_port()
    names = {"TARGET": models / "target", "DRAFT_MODEL": models / "draft", "7400": port}
    names |= {"7401": http_port, "HEAD": heads / "eagle3", "::": "127.0.0.1"}
    names |= {"OTHER_MODEL": models / "stranger", "SERVICE_HOST": "127.0.0.1"}
    chats = [[{"role": "user", "content": f"Say {n}."}] for n in range(24)]
    answer = {"role": "assistant", "content": "The quick brown fox jumps over the lazy dog."}
    records = (json.dumps({"messages": [*chat, answer]}) for chat in chats)
    (tmp_path / "requests.jsonl").write_text("\n".join(records))
    env = cpu_environment() | FRUGAL_CPU_ENV | {"STARSD_KV_CACHE_MEMORY_BYTES": "32M"}
    env |= {"STARSD_PORT": str(port), "STARSD_HTTP_PORT": str(http_port)}
    where = {"log": tmp_path / "log", "env": env, "cwd": tmp_path}

    def filled(word):
        return re.sub("|".join(names), lambda found: str(names[found[0]]), word)

    with contextlib.ExitStack() as running:

        def serve(*words):
            running.close()
            running.enter_context(Server([STARSD, *words], http_port, **where)).wait_healthy()

        serve("serve", models / "draft")
        for words in commands_of(ROOT / f"{page}.md"):
            if "HEAD" in words:
                names["TARGET"] = heads / "target"
            if "starsd+mtp" in "".join(words):
                words = [str(heads / "mtp") if word == "TARGET" else word for word in words]
            words = list(map(filled, words))
            if words[:2] == ["starsd", "serve"]:
                serve(*words[1:])
            elif words[0] == "starsd":
                once = [f"127.0.0.1:{http_port}", "--once"] * (words[1] == "top")
                subprocess.run([STARSD, *words[1:], *once], env=env, cwd=tmp_path, check=True)
            elif words[0] == "vllm" and page == "README":
                flags = ["--dtype", "float32", "--enforce-eager", "--num-gpu-blocks-override", 33]
                flags += ["--host", "127.0.0.1", "--port", api_port]
                command = [STARSD.with_name("vllm"), *words[1:], *flags]
                with Server(command, api_port, **where) as engine:
                    client = engine.wait_healthy().client()
                    client.completions.create(model=words[2], prompt="One, two", max_tokens=8)
                    assert engine.metric("vllm:spec_decode_num_drafts_total") > 0
