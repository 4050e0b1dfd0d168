"""Finds the request and the answers in a record, whichever API or tool has written it."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from starsd_vllm.evaluate.conversation import Provenance
from starsd_vllm.evaluate.logs.cuts import check_unmarked
from starsd_vllm.evaluate.logs.exchange import (
    Chat,
    Completion,
    Exchange,
    Json,
    NoTrafficError,
    Text,
    UnusableError,
)
from starsd_vllm.evaluate.logs.messages import Messages, assembled, decoded, events_of, tool_of
from starsd_vllm.evaluate.logs.privacy import marks_of, may_hide_fields, sharing

# Where proxies and tracers put a request's options.
_NESTS = ("model_parameters", "modelParameters", "optional_params", "extra_body")
_MODELS = ("model", "provided_model_name")
_TIMES = ("startTime", "start_time", "timestamp", "created_at", "created", "time")
# A time with no zone may be local, and no zone is further ahead of UTC than this.
_MAX_ZONE_S = 14 * 3600
# A larger Unix time counts milliseconds, microseconds or nanoseconds.
_MAX_UNIX_S = 1e11
_TOKEN_FIELDS = ("prompt_token_ids", "output_token_ids")
_ITEMS = ("reasoning", "function_call")
_ERROR = "its response is an error"


def exchanges_of(record: Json) -> list[Exchange]:
    """There are several if a request has several prompts."""
    try:
        request, response = _halves(record)
        messages = Messages()
        exchanges = _exchanges(request, response, messages)
        sources = [request, record, response if isinstance(response, dict) else {}]
        marks = marks_of(record, request, _said_in(request, response))
        models = [str(each[name]) for name in _MODELS for each in sources if each.get(name)]
        named = {*models, *marks.request_models} or marks.other_models
        found = (_time(each.get(name)) for each in (record, sources[2], request) for name in _TIMES)
        times = list(filter(None, found))
        options, cause = sharing(marks, has_media=messages.has_media)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise UnusableError("a field is missing, or is not of the API's type") from None
    began_at = min((time.earliest for time in times), default=-math.inf)
    provenance = Provenance(
        began_at=began_at,
        models=frozenset(named),
        doubt=marks.doubt,
        may_hide_fields=may_hide_fields(record, marks),
    )
    for each in exchanges:
        each.model = models[0] if models else ""
        each.time = times[0].as_utc if times else None
        each.options = options
        each.kept_because = cause
        each.provenance = provenance
        each.temperature = request.get("temperature")
    return exchanges


def _halves(record: Json) -> tuple[Json, Any]:
    """The request, with all its options at its top level, and the response or None."""
    if record.get("cache_hit") in (True, "True", "true"):
        raise NoTrafficError("a cache answered it, and no engine")
    if record.get("status") in ("failure", "failed") or record.get("level") == "ERROR":
        raise UnusableError(_ERROR)
    if record.keys() & {"traceId", "trace_id"} and {"type", "input"} <= record.keys():  # Langfuse
        if str(record["type"]).upper() != "GENERATION":
            raise NoTrafficError("it is part of a trace, but no generation")
        given = decoded(record["input"])
        response = _response(record.get("output"))
        request = given if isinstance(given, dict) else {_key_for(given): given}
        if response is None:
            raise UnusableError("it has no answer")
    else:
        request = decoded(record.get("request") or record.get("body") or record)
        request = decoded(request.get("body") or request) if isinstance(request, dict) else {}
        response = _response(_answer_field(record))
        if response is None and record.get("error"):
            raise UnusableError(_ERROR)
    request = {**request}
    for holder in (record, request):
        for name in _NESTS:
            if isinstance(nested := decoded(holder.get(name)), dict):
                request |= {key: value for key, value in nested.items() if request.get(key) is None}
    return request, response


def _said_in(request: Json, response: Any) -> list[str]:
    """The prompts and answers that are plain strings, and so might pass for something else."""
    texts = [request.get(name) for name in ("prompt", "input", "instruction")]
    if isinstance(response, dict):
        texts.append(response.get("content"))
        texts += [choice.get("text") for choice in response.get("choices") or ()]
    return [text for text in (*texts, response) if isinstance(text, str)]


def _key_for(given: Any) -> str:
    is_chat = isinstance(given, list) and all("role" in each for each in given)
    return "messages" if is_chat else "input"


def _answer_field(record: Json) -> Any:
    for name in ("response", "completion"):
        if record.get(name) is not None:
            return record[name]
    if "choices" in record:
        return record
    output = record.get("output")
    return record if isinstance(output, list) else output


def _response(given: Any) -> Any:
    """Text is the answer itself, unless it is a stream, or the JSON of a whole response."""
    response = decoded(given)
    if events := events_of(response):
        return assembled(events)
    if isinstance(given, str) and not _is_envelope(response):
        return given
    if isinstance(response, dict):
        has_failed = response.get("status_code", 200) != 200 or response.get("status") == "failed"
        kinds = response.get("object"), response.get("type")
        if has_failed or "error" in kinds or isinstance(response.get("error"), dict):
            raise UnusableError(_ERROR)
        if "body" in response:
            return _response(response["body"])
    return response


def _is_envelope(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(
            isinstance(each, dict)
            and (each.get("role") == "assistant" or each.get("type") in _ITEMS)
            for each in value
        )
    return isinstance(value, dict) and (
        (isinstance(choices := value.get("choices"), list) and dict in map(type, choices))
        or value.get("object") in ("response", "error")
        or value.get("role") == "assistant"
        or isinstance(value.get("error"), dict)
        or {"status_code", "body"} <= value.keys()
    )


def _exchanges(request: Json, response: Any, messages: Messages) -> list[Exchange]:
    if "output_token_ids" in request or ("prompt_token_ids" in request and response is None):
        prompt, output = (_ids(request.get(key), key) for key in _TOKEN_FIELDS)
        return [Completion(prompt, [output])]
    if isinstance(given := decoded(request.get("messages")), list):
        said = messages.system(request.get("system")) + messages.of_chat(given)
    elif isinstance(given := request.get("conversations"), list):
        said = messages.system(request.get("system")) + messages.of_sharegpt(given)
    elif isinstance(given := request.get("instruction"), str):  # Alpaca
        asked = "\n".join(filter(None, [given, request.get("input")]))
        said = messages.system(request.get("system")) + messages.of_items(asked)
    elif "input" in request:
        said = messages.system(request.get("instructions")) + messages.of_items(request["input"])
    elif isinstance(given := request.get("prompt"), list) and isinstance(given[0], dict):
        said = messages.of_chat(given)
    elif "prompt" in request:
        return _completions(request["prompt"], response, request.get("n") or 1)
    else:
        check_unmarked([request.get("messages")])  # Cut as one string, they are no longer JSON.
        raise UnusableError('it has no "messages", "conversations", "input", "prompt" or token ids')
    choices = [] if response is None else _choices(response, messages)
    _check_not_redacted(each["content"] for each in said + choices)
    options = dict(decoded(request.get("chat_template_kwargs")) or {})
    if tools := decoded(request.get("tools")):
        options["tools"] = [tool_of(each) for each in tools]
    is_prefilled = bool(request.get("continue_final_message") or said[-1].get("prefix"))
    if is_prefilled and not choices:
        return [Chat(said[:-1], [], options)]
    return [Chat(said, choices, options, is_prefilled)]


def _check_not_redacted(texts: Iterable[object]) -> None:
    if "redacted-by-litellm" in texts:
        raise UnusableError("its text is redacted. In LiteLLM, unset turn_off_message_logging")


def _choices(response: Any, messages: Messages) -> list[Json]:
    if isinstance(response, str):
        given = [{"content": response}]
    elif isinstance(response, list) and not any("type" in each for each in response):
        given = [each for each in response if each["role"] == "assistant"]
    elif isinstance(response, list) or "output" in response:
        items = response if isinstance(response, list) else response["output"]
        given = messages.of_items(items, "assistant")[-1:]
    elif "choices" in response:
        given = [each["message"] for each in response["choices"]]
    elif response.keys() & {"content", "tool_calls", "parts"}:
        given = [response]
    else:
        _check_not_redacted(response.values())
        raise UnusableError("its response is of a format that is not known")
    if not given:
        raise UnusableError("it has no answer")
    return [messages.of_chat([{**each, "role": "assistant"}])[-1] for each in given]


def _completions(prompts: Any, response: Any, n: int) -> list[Exchange]:
    if response is None:
        raise UnusableError("it has no answer")
    if isinstance(prompts, str) or isinstance(prompts[0], int):
        prompts = [prompts]
    texts = defaultdict[int, list[Text]](list)
    choices: list[Json] = [{"text": response}] if isinstance(response, str) else response["choices"]
    for at, choice in enumerate(choices):
        which = choice.get("index", at) // n if len(prompts) > 1 else 0
        text = Messages().text(choice["text"])
        prompt = prompts[which]
        _check_not_redacted([text, prompt])
        # With `echo`, the text repeats the prompt.
        texts[which].append(text.removeprefix(prompt) if isinstance(prompt, str) else text)
    prompts = [each if isinstance(each, str) else _ids(each, "prompt") for each in prompts]
    return [Completion(prompts[which], each) for which, each in texts.items()]


def _ids(ids: Any, name: str) -> list[int]:
    if not (isinstance(ids, list) and ids and all(type(i) is int and 0 <= i < 2**32 for i in ids)):
        raise UnusableError(f"{name} must be a list of token ids")
    return ids


class _Time(NamedTuple):
    as_utc: float
    earliest: float  # whatever its zone


def _time(value: Any) -> _Time | None:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, str):
            is_number = value.replace(".", "", 1).isdigit() and len(value) > len("YYYYMMDD")
            value = float(value) if is_number else datetime.fromisoformat(value)
        if isinstance(value, datetime):
            seconds = value.replace(tzinfo=value.tzinfo or UTC).timestamp()
            return _Time(seconds, seconds if value.tzinfo else seconds - _MAX_ZONE_S)
        if isinstance(value, int | float) and math.isfinite(value):
            while value > _MAX_UNIX_S:
                value /= 1000
            return _Time(float(value), float(value))
    return None
