"""Recorded requests, from token ids or from logged chats."""

from __future__ import annotations

import codecs
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from starsd_vllm.errors import StarSDError

# Model-written questions, with the greedy answers of SmolLM2-360M-Instruct.
BUILT_IN_CHATS = Path(__file__).with_name("chats.jsonl")


class Trace(NamedTuple):
    prompt: list[int]
    output: list[int]


def read_traces(path: str | Path) -> list[Trace]:
    return _read_lines(path, _trace)


def read_chats(path: str | Path, tokenizer: Any) -> list[Trace]:
    """`tokenizer` is the target's, from `transformers`."""
    return _read_lines(path, lambda record: _chat(record, tokenizer))


def _read_lines(path: str | Path, convert: Callable[[dict[str, Any]], Trace]) -> list[Trace]:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise StarSDError(f"cannot read {path}: {error.strerror}.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    traces = []
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                record = json.loads(text)
                if not isinstance(record, dict):
                    raise ValueError("a line must hold one JSON object")
                traces.append(convert(record))
        except UnicodeDecodeError:
            raise StarSDError(f"{path}, line {number}: not UTF-8. Save it as UTF-8.") from None
        except json.JSONDecodeError as error:
            problem = f"not JSON ({error.msg}, at column {error.colno})"
            raise StarSDError(f"{path}, line {number}: {problem}.") from None
        except ValueError as error:
            raise StarSDError(f"{path}, line {number}: {error}.") from None
    if not traces:
        raise StarSDError(f"{path} has no requests.")
    return traces


def _trace(record: dict[str, Any]) -> Trace:
    for key in ("prompt_token_ids", "output_token_ids"):
        ids = record.get(key)
        if not (
            isinstance(ids, list) and ids and all(type(i) is int and 0 <= i < 2**32 for i in ids)
        ):
            hint = ". Chats go to --requests" if "messages" in record else ""
            raise ValueError(f"{key} must be a list of token ids{hint}")
    return Trace(record["prompt_token_ids"], record["output_token_ids"])


def _chat(record: dict[str, Any], tokenizer: Any) -> Trace:
    """The answer is the response's first choice, or else the last message."""
    request = record.get("request") or record.get("body") or record
    messages = request.get("messages") if isinstance(request, dict) else None
    if not isinstance(messages, list):
        hint = ". Token ids go to --traces" if "prompt_token_ids" in record else ""
        raise ValueError(f'a chat needs a list of "messages"{hint}')
    response = record.get("response", record)
    if isinstance(response, str):
        messages = [*messages, {"role": "assistant", "content": response}]
    elif isinstance(response, dict) and (choices := response.get("choices")):
        first = choices[0] if isinstance(choices, list) else None
        messages = [*messages, first.get("message") if isinstance(first, dict) else None]
    messages = [_with_plain_content(message) for message in messages]
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise ValueError('a chat must end with the assistant\'s answer, or have a "response"')

    options = {"tools": request.get("tools"), "tokenize": False}
    try:
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
        whole = tokenizer.apply_chat_template(messages, **options)
    except Exception as error:  # templates raise what they like
        raise ValueError(
            f"the target's chat template rejects it ({type(error).__name__})"
        ) from None
    answer = whole[len(prompt) :].rstrip() if whole.startswith(prompt) else messages[-1]["content"]
    trace = Trace(*(tokenizer.encode(text, add_special_tokens=False) for text in (prompt, answer)))
    if not trace.output:
        raise ValueError("the answer is empty")
    return trace


def _with_plain_content(message: Any) -> dict[str, Any]:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise ValueError('each message needs a "role"')
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(p["text"] for p in content if isinstance(p, dict) and "text" in p)
    if not isinstance(content, str):
        raise ValueError('a message\'s "content" must be text, or a list of parts')
    return {**message, "content": content}
