"""Puts a streamed response together: of chat or text completions, Responses or Messages."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from typing import Any

from starsd_vllm.evaluate.logs.exchange import Json, UnusableError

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
