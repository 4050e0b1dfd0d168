"""Builds real tokenizers for the tests and benchmarks, and saves them as they are on a model hub.

The vocabularies come from their makers' Python packages, except GPT-2's, which is downloaded. Each
tokenizer gets a chat template in its family's form, which also renders tool calls.
"""

import contextlib
import importlib.metadata
import os
import shutil
import tempfile
from pathlib import Path

from harness.launch import ROOT

FOLDER = ROOT / "build/vocabularies"
NAMES = "llama3", "llama4", "qwen", "tekken", "sentencepiece", "gpt2"
# Qwen's package has only the ordinary tokens. In Qwen3, these two lists follow them. The markers in
# the second list are not special tokens, so users see them in a decoded text.
QWEN_SPECIAL = """
    endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start quad_end
    vision_start vision_end vision_pad image_pad video_pad
"""
QWEN_MARKERS = """
    <tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|>
    <|file_sep|> <tool_response> </tool_response> <think> </think>
"""
# The Jinja for the body of a message `m`: its content, and then its tool calls.
_MESSAGE = (
    "{{ m.content or '' }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
)


def packaged(package, path):
    """Return the location of a file in an installed package."""
    return Path(importlib.metadata.distribution(package).locate_file(path))


def folder_of(name):
    """Return the folder in build/ of one of NAMES, after building the tokenizer if need be."""
    folder = FOLDER / name
    if not folder.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            _MAKERS[name](Path(scratch)).save_pretrained(f"{scratch}/saved")
            with contextlib.suppress(OSError):  # Another process has made it meanwhile.
                os.rename(f"{scratch}/saved", folder)
    return folder


def _template(start, end_of_header, end, first=""):
    """Return a chat template that writes `first`, and then a turn for each message.

    A turn is `start`, the role, `end_of_header`, the message and `end`.
    """
    turn = start + "{{ m.role }}" + end_of_header + _MESSAGE + end
    prompt = "{% if add_generation_prompt %}" + start + "assistant" + end_of_header + "{% endif %}"
    template = first + "{% for m in messages %}" + turn + "{% endfor %}" + prompt
    # Jinja drops a newline that follows a block, and keeps one that is in an expression.
    return template.replace("\n", "{{ '\\n' }}")


def _from_tiktoken(path, pattern, special, **settings):
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter(str(path), pattern, extra_special_tokens=list(special))
    return PreTrainedTokenizerFast(tokenizer_object=converter.converted(), **settings)


def _llama3(scratch):
    from llama_models.llama3.tokenizer import Tokenizer

    template = _template(
        start="<|start_header_id|>",
        end_of_header="<|end_header_id|>\n\n",
        end="<|eot_id|>",
        first="<|begin_of_text|>",
    )
    return _from_tiktoken(
        packaged("llama-models", "llama_models/llama3/tokenizer.model"),
        Tokenizer.pat_str,
        Tokenizer.get_instance().special_tokens,
        eos_token="<|eot_id|>",
        chat_template=template,
    )


def _llama4(scratch):
    from llama_models.llama4.tokenizer import Tokenizer

    template = _template(
        start="<|header_start|>",
        end_of_header="<|header_end|>\n\n",
        end="<|eot|>",
        first="<|begin_of_text|>",
    )
    return _from_tiktoken(
        packaged("llama-models", "llama_models/llama4/tokenizer.model"),
        Tokenizer.O200K_PATTERN,
        Tokenizer.get_instance().special_tokens,
        eos_token="<|eot|>",
        chat_template=template,
    )


def _qwen(scratch):
    """Qwen splits a text as Llama 3 does, except that it takes digits one at a time."""
    from llama_models.llama3.tokenizer import Tokenizer

    tokenizer = _from_tiktoken(
        packaged("qwen-agent", "qwen_agent/utils/qwen.tiktoken"),
        Tokenizer.pat_str.replace(r"\p{N}{1,3}", r"\p{N}"),
        [f"<|{name}|>" for name in QWEN_SPECIAL.split()],
        eos_token="<|im_end|>",
        chat_template=_template(start="<|im_start|>", end_of_header="\n", end="<|im_end|>\n"),
    )
    tokenizer.add_tokens(QWEN_MARKERS.split())
    return tokenizer


def _mistral(scratch, source, name):
    """Convert the file `source` of mistral-common, which a model on a hub has as `name`."""
    from transformers import AutoTokenizer, MistralConfig

    shutil.copy(packaged("mistral-common", f"mistral_common/data/{source}"), scratch / name)
    MistralConfig().save_pretrained(scratch)
    tokenizer = AutoTokenizer.from_pretrained(scratch, mistral_format=False)
    tokenizer.chat_template = (
        "<s>{% for m in messages %}{% if m.role == 'assistant' %}" + _MESSAGE + "</s>"
        "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
    )
    return tokenizer


def _gpt2(scratch):
    from transformers import AutoTokenizer

    template = _template(start="", end_of_header=": ", end="\n")
    return AutoTokenizer.from_pretrained("openai-community/gpt2", chat_template=template)


# Each function takes an empty scratch folder, and returns a `transformers` tokenizer.
_MAKERS = {
    "llama3": _llama3,
    "llama4": _llama4,
    "qwen": _qwen,
    "tekken": lambda scratch: _mistral(scratch, "tekken_240911.json", "tekken.json"),
    "sentencepiece": lambda scratch: _mistral(
        scratch, "mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model"
    ),
    "gpt2": _gpt2,
}
