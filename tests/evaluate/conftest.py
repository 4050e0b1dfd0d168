"""Fixtures that read logs as `starsd eval` does."""

import contextlib
import json

import pytest

from harness.launch import DRAFT_MODEL
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer

WITH_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls is defined %}{{ m.tool_calls[0].function.name }}"
    "{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def renderer(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(WITH_TOOLS)
    return Renderer(DRAFT_MODEL, str(template))


@pytest.fixture
def read(renderer, tmp_path):
    """Writes some files and reads them as logs. Each is given as bytes, or as a list of records."""
    with contextlib.ExitStack() as stack:

        def read(*files, renderer=renderer, **options):
            paths = [tmp_path / f"log-{number}" for number in range(len(files))]
            for path, data in zip(paths, files, strict=True):
                is_raw = isinstance(data, bytes)
                path.write_bytes(data if is_raw else "\n".join(map(json.dumps, data)).encode())
            return stack.enter_context(read_logs(list(map(str, paths)), renderer, **options))

        yield read
