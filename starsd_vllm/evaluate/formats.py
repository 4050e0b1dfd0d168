"""Finds the request and the answer in a record, whichever API or tool has written it."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field
from typing import Any

from starsd_vllm.client.access import opts_out
from starsd_vllm.evaluate.records import UnusableError

Json = dict[str, Any]

_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


@dataclass
class Chat:
    """Its messages are as vLLM gives them to a chat template."""

    messages: list[Json]
    template_options: Json = field(default_factory=dict)
    has_response: bool = False  # its last message is one, and the others were a request
    is_prefilled: bool = False  # that goes on from the message before it


@dataclass
class Completion:
    prompt: str | list[int]
    output: str | list[int]


def request_of(record: Json) -> Json:
    request = _decoded(record.get("request") or record.get("body") or record)
    if isinstance(request, dict):
        request = _decoded(request.get("body") or request)
    return request if isinstance(request, dict) else {}


def exchange_of(record: Json) -> Chat | Completion:
    if "output_token_ids" in record or ("prompt_token_ids" in record and len(record) == 1):
        return Completion(*(_ids(record, key) for key in ("prompt_token_ids", "output_token_ids")))
    try:
        return _exchange(request_of(record), _response_of(record))
    except (AttributeError, KeyError, IndexError, TypeError):
        raise UnusableError("a field is missing, or is not of the API's type") from None


def options_of(request: Json) -> Json:
    """What an engine would let this request share, as the arguments of `DraftClient.open`."""
    fields = request.get("vllm_xargs")
    fields = fields if isinstance(fields, dict) else {}
    scope = fields.get("starsd_scope")
    is_seeded = request.get("seed") is not None and request.get("temperature") != 0
    if is_seeded or opts_out(fields) or scope == "":
        return {"remote": False}
    return {} if scope is None else {"scope": str(scope)}


def _exchange(request: Json, response: Json | str | None) -> Chat | Completion:
    if isinstance(request.get("messages"), list):
        messages = [_message(each) for each in request["messages"]]
    elif isinstance(request.get("conversations"), list):
        messages = _with_system(request.get("system"), _sharegpt(request["conversations"]))
    elif "input" in request:
        messages = _with_system(request.get("instructions"), _items(request["input"]))
    elif "prompt" in request:
        return _completion(request["prompt"], response)
    else:
        raise UnusableError('it has no "messages", "conversations", "input", "prompt" or token ids')
    options = dict(request.get("chat_template_kwargs") or {})
    if tools := _decoded(request.get("tools")):
        options["tools"] = [_tool(each) for each in tools]
    is_prefilled = bool(request.get("continue_final_message") or messages[-1].get("prefix"))
    if response is None:
        return Chat(messages[:-1] if is_prefilled else messages, options)
    return Chat([*messages, _answer(response)], options, True, is_prefilled)


def _response_of(record: Json) -> Json | str | None:
    """Text is the answer itself, unless it is the JSON of a whole response."""
    response = record.get("response")
    if response is None:
        response = record if record.keys() & {"choices", "output"} else None
    elif isinstance(whole := _decoded(response), dict) and (
        whole is response or whole.keys() & {"choices", "object", "status_code"} or _is_error(whole)
    ):
        response = whole
    elif response.startswith("data: {"):
        raise UnusableError("its response is a stream of events. Log the whole response")
    if isinstance(response, dict) and response.get("status_code", 200) == 200:
        response = _decoded(response.get("body", response))
    is_error = isinstance(response, dict) and _is_error(response)
    if is_error or (response is None and record.get("error")):
        raise UnusableError("its response is an error")
    return response


def _is_error(response: Json) -> bool:
    has_failed = response.get("object") == "error" or response.get("status_code", 200) != 200
    return has_failed or isinstance(response.get("error"), dict)


def _answer(response: Json | str) -> Json:
    if isinstance(response, str):
        return {"role": "assistant", "content": response}
    if "choices" in response:
        return _message({"role": "assistant", **response["choices"][0]["message"]})
    if "output" not in response:
        return _message({"role": "assistant", **response})
    if not (messages := _items(response["output"], "assistant")):
        raise UnusableError("its answer is empty")
    return messages[-1]


def _completion(prompt: Any, response: Json | str | None) -> Completion:
    if response is None:
        raise UnusableError("it has no answer")
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        prompt = prompt[0]  # which the first choice answers
    prompt = prompt if isinstance(prompt, str) else _ids({"prompt": prompt}, "prompt")
    text = _text(response if isinstance(response, str) else response["choices"][0]["text"])
    # With `echo`, the text repeats the prompt.
    return Completion(prompt, text.removeprefix(prompt) if isinstance(prompt, str) else text)


def _message(given: Json) -> Json:
    if not isinstance(given.get("role"), str):
        raise UnusableError('a message has no "role"')
    message = {**given, "content": _text(given.get("content"))}
    calls = message.pop("tool_calls", None) or []
    if legacy := message.pop("function_call", None):
        calls = [{"function": legacy}]
    if calls:
        message["tool_calls"] = [_call(each) for each in calls]
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message["reasoning"] = message["reasoning_content"] = reasoning
    return message


def _call(call: Json) -> Json:
    function = call["function"]
    arguments = _decoded(function.get("arguments") or {})
    function = {**function, "name": _text(function["name"]), "arguments": arguments}
    return {"type": "function", **call, "function": function}


def _tool(tool: Json) -> Json:
    """The Responses API and ShareGPT leave out the level that chat templates expect."""
    if "function" in tool or "name" not in tool:
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def _sharegpt(turns: list[Json]) -> list[Json]:
    messages = []
    for turn in turns:
        role, value = turn.get("from") or turn["role"], turn.get("value", turn.get("content"))
        if role == "function_call":
            calls = [{"function": json_} for json_ in _listed(_decoded(value))]
            messages.append(_message({"role": "assistant", "tool_calls": calls}))
        else:
            messages.append(_message({"role": _SHAREGPT_ROLES.get(role, role), "content": value}))
    return messages


def _items(items: str | list[Json], role: str = "user") -> list[Json]:
    """Of the Responses API. An assistant's reasoning, text and calls make one message."""
    messages: list[Json] = []
    for item in [{"content": items}] if isinstance(items, str) else items:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            content = _text(item["output"])
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
            )
        elif kind == "message" and item.get("role", role) != "assistant":
            messages.append({"role": item.get("role", role), "content": _text(item["content"])})
        elif kind in ("message", "reasoning", "function_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            if kind == "function_call":
                function = {"name": item["name"], "arguments": item.get("arguments")}
                messages[-1]["tool_calls"].append({"id": item.get("call_id"), "function": function})
            elif kind == "reasoning":
                messages[-1]["reasoning"] = _text(item.get("content"))
            else:
                messages[-1]["content"] += _text(item["content"])
    return [_message(each) for each in messages]


def _with_system(system: Any, messages: list[Json]) -> list[Json]:
    return [{"role": "system", "content": _text(system)}] * bool(system) + messages


def _text(content: Any) -> str:
    if isinstance(content, list):
        parts = (part if isinstance(part, str) else part.get("text") for part in content)
        return "\n".join(part for part in parts if part is not None)
    if not (content is None or isinstance(content, str)):
        raise UnusableError('a "content" is neither text nor a list of parts')
    return content or ""


def _ids(record: Json, key: str) -> list[int]:
    ids = record.get(key)
    if not (isinstance(ids, list) and ids and all(type(i) is int and 0 <= i < 2**32 for i in ids)):
        raise UnusableError(f"{key} must be a list of token ids")
    return ids


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _decoded(value: Any) -> Any:
    """Databases and proxies often store JSON within JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
