"""Converts each API's messages and streams to the one form that a chat template takes.

That form is the one that vLLM gives to a template. A message has a "role" and a "content" that is
one string, and an assistant's may have "reasoning" and "tool_calls". `MessageConverter` makes such
messages.

A streamed response is first put together by `assembled`, as it would have been without streaming.
That works for chat and text completions, the Responses API and Anthropic's Messages API.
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
# The types of a content's parts that hold text, and those that hold media.
_TEXT_TYPES = {"text", "input_text", "output_text", "reasoning_text", "refusal"}
_MEDIA_TYPE = re.compile(r"(input_)?(image|audio|video|file|document)(_url|_embeds|_pil)?")

# The start of a stream of server-sent events, and the JSON of one event.
_SSE_START = re.compile(r"\s*(?:(?:event|id|retry)?:[^\n]*\n\s*)*+data: ?\{")
_SSE_DATA = re.compile(r"^data: ?(\{.*)", re.MULTILINE)


class MessageConverter:
    """Converts the messages of one record. Media are left out, and noted in `has_media`."""

    def __init__(self) -> None:
        self.has_media = False

    def of_chat(self, given: list[Json]) -> list[Json]:
        """Convert OpenAI's, Anthropic's or OpenTelemetry's messages."""
        messages = []
        for message in given:
            if not isinstance(message.get("role"), str):
                raise UnusableError('a message has no "role"')
            if "parts" in message:
                blocks = list(map(_block_of, message["parts"]))
                message = {"role": message["role"], "content": blocks}
            if isinstance(message.get("content"), list):
                messages += self._of_blocks(message)
            else:
                messages.append(self._message(message))
        return messages

    def of_items(self, items: str | list[Json], role: str = "user") -> list[Json]:
        """Convert the Responses API's items. `role` is for messages that state none.

        An assistant's adjacent items make one message.
        """
        if isinstance(items, str):
            items = [{"content": items}]
        messages: list[Json] = []
        for item in items:
            kind = item.get("type", "message")
            if kind == "function_call_output":
                messages.append(self._tool_result(item.get("call_id"), item["output"]))
            elif kind == "message" and item.get("role", role) != "assistant":
                messages += self.of_chat([{"role": role, **item}])
            elif kind in ("message", "reasoning", "function_call"):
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
            else:
                raise _unknown("an item", kind)
        return [self._message(each) for each in messages]

    def of_sharegpt(self, turns: list[Json]) -> list[Json]:
        """Convert ShareGPT's turns."""
        messages: list[Json] = []
        for turn in turns:
            role = turn.get("from") or turn["role"]
            value = turn.get("value", turn.get("content"))
            if role == "function_call":
                functions = decoded(value)
                if not isinstance(functions, list):
                    functions = [functions]
                calls = [{"function": function} for function in functions]
                messages.append({"role": "assistant", "tool_calls": calls})
            else:
                messages.append({"role": _SHAREGPT_ROLES.get(role, role), "content": value})
        return self.of_chat(messages)

    def system(self, content: Any) -> list[Json]:
        """A list with the system message, or an empty one if there is no content."""
        return [{"role": "system", "content": self.text(content)}] if content else []

    def text(self, content: Any) -> str:
        """The text of a content, which is a string, a list of parts or None."""
        if isinstance(content, list):
            return "\n".join(text for text in map(self._part_text, content) if text is not None)
        if not (content is None or isinstance(content, str)):
            raise UnusableError('a "content" is neither text nor a list of parts')
        return content or ""

    def _of_blocks(self, given: Json) -> list[Json]:
        """Convert a message whose content is a list of blocks.

        Each result of a tool becomes a message of its own. Those come before the user's words.
        """
        message = {**given}
        messages = []
        parts = []
        for block in given["content"]:
            kind = block.get("type") if isinstance(block, dict) else None
            if kind == "tool_result":
                messages.append(self._tool_result(block.get("tool_use_id"), block.get("content")))
            elif kind == "tool_use":
                call = _call_of(block.get("id"), block["name"], block.get("input"))
                message["tool_calls"] = [*(message.get("tool_calls") or ()), call]
            elif kind == "thinking":
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            elif kind != "redacted_thinking":  # vLLM drops those blocks too.
                parts.append(block)
        if parts or not messages:
            messages.append(self._message({**message, "content": parts}))
        return messages

    def _part_text(self, part: Any) -> str | None:
        """The text of one part of a content, or None if the part is an image or the like."""
        if isinstance(part, str):
            return part
        kind = part.get("type", "text")
        if kind in _TEXT_TYPES:
            return self.text(part.get("refusal") or part["text"])
        if not _MEDIA_TYPE.fullmatch(kind):
            raise _unknown("a block", kind)
        self.has_media = True
        return None

    def _tool_result(self, call_id: Any, content: Any) -> Json:
        return {"role": "tool", "tool_call_id": call_id, "content": self.text(content)}

    def _message(self, given: Json) -> Json:
        """Bring a message's content, tool calls and reasoning to the form that templates take."""
        message = {**given, "content": self.text(given.get("content"))}
        calls = message.pop("tool_calls", None) or []
        legacy_call = message.pop("function_call", None)
        if legacy_call:
            calls = [{"function": legacy_call}]
        if calls:
            message["tool_calls"] = [self._call(each) for each in calls]
        # The reasoning may be under either name, and a template may read either.
        reasoning = message.pop("reasoning", None)
        reasoning_content = message.pop("reasoning_content", None)
        thought = self.text(reasoning or reasoning_content)
        if thought:
            message["reasoning"] = message["reasoning_content"] = thought
        return message

    def _call(self, call: Json) -> Json:
        """A tool call with its arguments decoded, as templates take it."""
        kind = call.get("type") or "function"
        if kind != "function":
            raise _unknown("a tool call", kind)
        function = call["function"]
        arguments = decoded(function.get("arguments") or {})
        function = {**function, "name": self.text(function["name"]), "arguments": arguments}
        return {**call, "type": kind, "function": function}


def tool_of(tool: Json) -> Json:
    """Nest a tool's definition under "function", as templates expect and only the chat API does."""
    if "function" in tool or "name" not in tool:
        return tool
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.items()
        if key not in ("type", "cache_control")
    }
    return {"type": "function", "function": function}


def decoded(value: Any) -> Any:
    """Parse a string that holds a JSON object or array, and return anything else as it is.

    Databases and proxies often store JSON within JSON.
    """
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _block_of(part: Json) -> Json:
    """Convert one of OpenTelemetry's parts to one of Anthropic's blocks."""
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
    """A reason must not quote a record's text, so the type is named only if it looks like one."""
    name = f" ({kind})" if re.fullmatch("[a-z_]{1,40}", str(kind)) else ""
    return UnusableError(f"it has {what} of a type that is not known{name}")


def events_of(response: Any) -> list[Json]:
    """The events of a stream that was logged as server-sent text, or as a list of lines or events.

    Anything that is not a stream has no events.
    """
    if isinstance(response, list) and all(isinstance(each, str) for each in response):
        response = "\n".join(response)
    if isinstance(response, str) and _SSE_START.match(response):
        try:
            return [json.loads(data) for data in _SSE_DATA.findall(response)]
        except (ValueError, RecursionError):
            raise UnusableError("an event of its stream is not JSON") from None
    if isinstance(response, list) and response and isinstance(response[0], dict):
        first = response[0]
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
        return _assembled_completion(events)
    if any(event.get("type") == "message_start" for event in events):
        return _assembled_message(events)
    for event in events:  # The Responses API ends a stream with the whole response.
        if event.get("type") in ("response.completed", "response.incomplete"):
            return dict(event["response"])
    raise UnusableError("its stream has no end, or is of a kind that is not known")


def _assembled_completion(events: list[Json]) -> Json:
    """Put the chunks of a chat completion or a text completion together."""
    choices: dict[int, Json] = defaultdict(lambda: {"message": {}})
    # By the choice's index, and then by the call's.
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


def _assembled_message(events: list[Json]) -> Json:
    """Put the events of Anthropic's Messages API together."""
    message = {}
    blocks = {}
    parts = defaultdict[int, Json](dict)
    for event in events:
        kind = event.get("type")
        if kind == "message_start":
            message = event["message"]
        elif kind == "content_block_start":
            block = event["content_block"]
            blocks[event["index"]] = block
            _extend(parts[event["index"]], block, "text", "thinking")
        elif kind == "content_block_delta":
            _extend(parts[event["index"]], event["delta"], "text", "thinking", "partial_json")
    content = [block | _joined(parts[index]) for index, block in blocks.items()]
    for block in content:
        if arguments := block.pop("partial_json", ""):
            block["input"] = arguments
    return {**message, "content": content}


class _Pieces(list[str]):
    """The pieces of a streamed text. Joining them at each event would take quadratic time."""


def _extend(whole: Json, delta: Json, *keys: str) -> None:
    """Append the delta's text under each of these keys to the pieces in `whole`."""
    for key in keys:
        if delta.get(key) is not None:
            whole.setdefault(key, _Pieces()).append(delta[key])


def _joined(value: Any) -> Any:
    """Replace all the `_Pieces` in a value by their texts."""
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, dict):
        return {key: _joined(each) for key, each in value.items()}
    return list(map(_joined, value)) if isinstance(value, list) else value
