"""Each API's messages, as vLLM turns them into those of a chat template.

Puts a streamed response together: of chat or text completions, Responses or Messages.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections import defaultdict
from typing import Any

from starsd_vllm.evaluate.logs.exchange import Json, UnusableError

_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_TEXTS = {"text", "input_text", "output_text", "reasoning_text", "refusal"}
_MEDIA = re.compile(r"(input_)?(image|audio|video|file|document)(_url|_embeds|_pil)?")


class Messages:
    """Converts the messages of one record, and notes whether any has media."""

    def __init__(self) -> None:
        self.has_media = False

    def of_chat(self, given: list[Json]) -> list[Json]:
        """OpenAI's, Anthropic's or OpenTelemetry's. Tools' results come before a user's words."""
        messages = []
        for each in given:
            if not isinstance(each.get("role"), str):
                raise UnusableError('a message has no "role"')
            if "parts" in each:
                each = {"role": each["role"], "content": list(map(_block_of, each["parts"]))}
            if not isinstance(blocks := each.get("content"), list):
                messages.append(self._message(each))
                continue
            message = {**each}
            results = []
            others = []
            for block in blocks:
                kind = block.get("type") if isinstance(block, dict) else None
                if kind == "tool_result":
                    results.append(self._result(block.get("tool_use_id"), block.get("content")))
                elif kind == "tool_use":
                    call = _call_of(block.get("id"), block["name"], block.get("input"))
                    message["tool_calls"] = [*(message.get("tool_calls") or ()), call]
                elif kind == "thinking":
                    message["reasoning"] = message.get("reasoning", "") + block["thinking"]
                elif kind != "redacted_thinking":  # which vLLM drops too
                    others.append(block)
            messages += results
            if others or not results:
                messages.append(self._message({**message, "content": others}))
        return messages

    def of_items(self, items: str | list[Json], role: str = "user") -> list[Json]:
        """Convert the Responses API's items. An assistant's adjacent ones make one message."""
        messages: list[Json] = []
        for item in [{"content": items}] if isinstance(items, str) else items:
            kind = item.get("type", "message")
            if kind == "function_call_output":
                messages.append(self._result(item.get("call_id"), item["output"]))
            elif kind == "message" and item.get("role", role) != "assistant":
                messages += self.of_chat([{"role": role, **item}])
            elif kind not in ("message", "reasoning", "function_call"):
                raise _unknown("an item", kind)
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": "", "tool_calls": []})
                last = messages[-1]
                if kind == "function_call":
                    call = _call_of(item.get("call_id"), item["name"], item.get("arguments"))
                    last["tool_calls"].append(call)
                elif kind == "reasoning":
                    last["reasoning"] = last.get("reasoning", "") + self.text(item.get("content"))
                else:
                    last["content"] += self.text(item["content"])
        return [self._message(each) for each in messages]

    def of_sharegpt(self, turns: list[Json]) -> list[Json]:
        messages: list[Json] = []
        for turn in turns:
            role = turn.get("from") or turn["role"]
            value = turn.get("value", turn.get("content"))
            if role == "function_call":
                calls = decoded(value)
                calls = calls if isinstance(calls, list) else [calls]
                messages.append(
                    {"role": "assistant", "tool_calls": [{"function": c} for c in calls]}
                )
            else:
                messages.append({"role": _SHAREGPT_ROLES.get(role, role), "content": value})
        return self.of_chat(messages)

    def system(self, content: Any) -> list[Json]:
        return [{"role": "system", "content": self.text(content)}] if content else []

    def text(self, content: Any) -> str:
        if isinstance(content, list):
            return "\n".join(part for part in map(self._part, content) if part is not None)
        if not (content is None or isinstance(content, str)):
            raise UnusableError('a "content" is neither text nor a list of parts')
        return content or ""

    def _part(self, part: Any) -> str | None:
        if isinstance(part, str):
            return part
        if (kind := part.get("type", "text")) in _TEXTS:
            return self.text(part.get("refusal") or part["text"])
        if not _MEDIA.fullmatch(kind):
            raise _unknown("a block", kind)
        self.has_media = True
        return None

    def _result(self, call_id: Any, content: Any) -> Json:
        return {"role": "tool", "tool_call_id": call_id, "content": self.text(content)}

    def _message(self, given: Json) -> Json:
        message = {**given, "content": self.text(given.get("content"))}
        calls = message.pop("tool_calls", None) or []
        if legacy := message.pop("function_call", None):
            calls = [{"function": legacy}]
        if calls:
            message["tool_calls"] = [self._call(each) for each in calls]
        reasoning = message.pop("reasoning", None), message.pop("reasoning_content", None)
        if thought := self.text(reasoning[0] or reasoning[1]):
            message["reasoning"] = message["reasoning_content"] = thought
        return message

    def _call(self, call: Json) -> Json:
        if (kind := call.get("type") or "function") != "function":
            raise _unknown("a tool call", kind)
        function = call["function"]
        arguments = decoded(function.get("arguments") or {})
        function = {**function, "name": self.text(function["name"]), "arguments": arguments}
        return {**call, "type": kind, "function": function}


def tool_of(tool: Json) -> Json:
    """The other APIs leave out the level that chat templates expect."""
    if "function" in tool or "name" not in tool:
        return tool
    names = {"input_schema": "parameters"}
    function = {names.get(k, k): v for k, v in tool.items() if k not in ("type", "cache_control")}
    return {"type": "function", "function": function}


def decoded(value: Any) -> Any:
    """Databases and proxies often store JSON within JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _block_of(part: Json) -> Json:
    """One of OpenTelemetry's parts, as one of Anthropic's blocks."""
    match part.get("type"):
        case "text":
            return {"text": part["content"]}
        case "reasoning":
            return {"type": "thinking", "thinking": part["content"]}
        case "tool_call":
            return {**part, "type": "tool_use", "input": part.get("arguments")}
        case "tool_call_response":
            result = part.get("response", part.get("result"))
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
            return {"type": "tool_result", "tool_use_id": part.get("id"), "content": text}
        case "blob" | "uri":
            return {"type": "file"}
    return part


def _call_of(call_id: Any, name: Any, arguments: Any) -> Json:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def _unknown(what: str, kind: Any) -> UnusableError:
    name = f" ({kind})" if re.fullmatch("[a-z_]{1,40}", str(kind)) else ""
    return UnusableError(f"it has {what} of a type that is not known{name}")


_SSE = re.compile(r"\s*(?:(?:event|id|retry)?:[^\n]*\n\s*)*+data: ?\{")
_DATA = re.compile(r"^data: ?(\{.*)", re.MULTILINE)


def events_of(response: Any) -> list[Json]:
    """The events of a stream, as server-sent text or as a list. Anything else has none."""
    if isinstance(response, list) and all(isinstance(each, str) for each in response):
        response = "\n".join(response)
    if isinstance(response, str) and _SSE.match(response):
        try:
            return [json.loads(data) for data in _DATA.findall(response)]
        except (ValueError, RecursionError):
            raise UnusableError("an event of its stream is not JSON") from None
    if isinstance(response, list) and response and isinstance(first := response[0], dict):
        kind = str(first.get("type"))
        if "choices" in first or kind == "message_start" or kind.startswith("response."):
            return response
    return []


def assembled(events: list[Json]) -> Json:
    """The response as it would have been without streaming."""
    for event in events:
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            raise UnusableError("its response is an error")
    if any("choices" in event for event in events):
        return _of_chunks(events)
    if any(event.get("type") == "message_start" for event in events):
        return _of_blocks(events)
    for event in events:
        if event.get("type") in ("response.completed", "response.incomplete"):
            return dict(event["response"])
    raise UnusableError("its stream has no end, or is of a kind that is not known")


def _of_chunks(events: list[Json]) -> Json:
    choices: dict[int, Json] = defaultdict(lambda: {"message": {}})
    calls: dict[int, dict[int, Json]] = defaultdict(lambda: defaultdict(lambda: {"function": {}}))
    for chunk in (each for event in events for each in event.get("choices") or ()):
        index = chunk.get("index", 0)
        delta = chunk.get("delta") or {}
        _extend(choices[index], chunk, "text")
        _extend(choices[index]["message"], delta, "content", "reasoning", "reasoning_content")
        legacy = [{"function": delta["function_call"]}] if delta.get("function_call") else []
        for part in delta.get("tool_calls") or legacy:
            call = calls[index][part.get("index", 0)]
            call |= {key: part[key] for key in ("id", "type") if part.get(key)}
            _extend(call["function"], part.get("function") or {}, "name", "arguments")
    for index, each in calls.items():
        choices[index]["message"]["tool_calls"] = list(each.values())
    whole = [{**choice, "index": index} for index, choice in sorted(choices.items())]
    return {**events[0], "choices": _joined(whole)}


def _of_blocks(events: list[Json]) -> Json:
    message = {}
    blocks = {}
    parts = defaultdict[int, Json](dict)
    for event in events:
        if (kind := event.get("type")) == "message_start":
            message = event["message"]
        elif kind == "content_block_start":
            blocks[event["index"]] = block = event["content_block"]
            _extend(parts[event["index"]], block, "text", "thinking")
        elif kind == "content_block_delta":
            _extend(parts[event["index"]], event["delta"], "text", "thinking", "partial_json")
    content = [block | _joined(parts[index]) for index, block in blocks.items()]
    for block in content:
        if arguments := block.pop("partial_json", ""):
            block["input"] = arguments
    return {**message, "content": content}


class _Parts(list[str]):
    """The pieces of a text. Joining them at each event would take quadratic time."""


def _extend(whole: Json, delta: Json, *keys: str) -> None:
    for key in keys:
        if delta.get(key) is not None:
            whole.setdefault(key, _Parts()).append(delta[key])


def _joined(value: Any) -> Any:
    if isinstance(value, _Parts):
        return "".join(value)
    if isinstance(value, dict):
        return {key: _joined(each) for key, each in value.items()}
    return list(map(_joined, value)) if isinstance(value, list) else value
