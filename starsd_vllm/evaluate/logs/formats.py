"""Finds the request and the answers in a JSON record, whichever API or tool has written it.

No record says what its format is, so that is told from its keys. A record is first split into a
request and a response, and the request's keys then say which API it is for. docs/does-it-pay.md
lists the formats.
"""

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
from starsd_vllm.evaluate.logs.messages import (
    MessageConverter,
    assembled,
    decoded,
    events_of,
    tool_of,
)
from starsd_vllm.evaluate.logs.privacy import marks_of, may_hide_fields, sharing

# Proxies and tracers put a request's options under these keys.
_OPTION_KEYS = ("model_parameters", "modelParameters", "optional_params", "extra_body")
# The keys of a model's name and of a time, in the order of preference.
_MODEL_KEYS = ("model", "provided_model_name")
_TIME_KEYS = ("startTime", "start_time", "timestamp", "created_at", "created", "time")
# A time with no zone may be local, and no zone is further ahead of UTC than this.
_MAX_ZONE_S = 14 * 3600
# A larger Unix time counts milliseconds, microseconds or nanoseconds.
_MAX_UNIX_S = 1e11
# The Responses API's items of these types are an assistant's, although they have no role.
_ASSISTANT_ITEMS = ("reasoning", "function_call")
_ERROR = "its response is an error"


class _Time(NamedTuple):
    """A logged time, in Unix seconds."""

    as_utc: float  # if a time without a zone is taken to be in UTC
    earliest: float  # whatever its zone is


def exchanges_of(record: Json) -> list[Exchange]:
    """A record's exchanges: one for each prompt. Raises UnusableError if it cannot be used."""
    try:
        request, response = _request_and_response(record)
        converter = MessageConverter()
        exchanges = _exchanges(request, response, converter)
        marks = marks_of(record, request, said=_plain_texts(request, response))
        response_fields = response if isinstance(response, dict) else {}
        models = _models_in([request, record, response_fields])
        times = _times_in([record, response_fields, request])
        options, local_because = sharing(marks, has_media=converter.has_media)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise UnusableError("a field is missing, or is not of the API's type") from None
    provenance = Provenance(
        began_at=min((time.earliest for time in times), default=-math.inf),
        # A name under a less certain key counts only if the record has no other.
        models=frozenset({*models, *marks.request_models} or marks.other_models),
        doubt=marks.doubt,
        may_hide_fields=may_hide_fields(record, marks),
    )
    for exchange in exchanges:
        exchange.model = models[0] if models else ""
        exchange.time = times[0].as_utc if times else None
        exchange.options = options
        exchange.local_because = local_because
        exchange.provenance = provenance
        exchange.temperature = request.get("temperature")
    return exchanges


def _request_and_response(record: Json) -> tuple[Json, Any]:
    """The request, with all its options at its top level, and the response or None."""
    if record.get("cache_hit") in (True, "True", "true"):
        raise NoTrafficError("a cache answered it, and no engine")
    if record.get("status") in ("failure", "failed") or record.get("level") == "ERROR":
        raise UnusableError(_ERROR)
    is_langfuse = record.keys() & {"traceId", "trace_id"} and {"type", "input"} <= record.keys()
    if is_langfuse:
        request, response = _langfuse_halves(record)
    else:
        request = decoded(record.get("request") or record.get("body") or record)
        request = decoded(request.get("body") or request) if isinstance(request, dict) else {}
        response = _response(_response_field(record))
        if response is None and record.get("error"):
            raise UnusableError(_ERROR)
    request = {**request}
    for holder in (record, request):
        for name in _OPTION_KEYS:
            nested = decoded(holder.get(name))
            if isinstance(nested, dict):
                request |= {key: value for key, value in nested.items() if request.get(key) is None}
    return request, response


def _langfuse_halves(record: Json) -> tuple[Json, Any]:
    """The request and the response. Langfuse's `input` is a whole request, or only its prompt."""
    if str(record["type"]).upper() != "GENERATION":
        raise NoTrafficError("it is part of a trace, but no generation")
    given = decoded(record["input"])
    response = _response(record.get("output"))
    if isinstance(given, dict):
        request = given
    elif isinstance(given, list) and all("role" in each for each in given):
        request = {"messages": given}
    else:
        request = {"input": given}
    if response is None:
        raise UnusableError("it has no answer")
    return request, response


def _plain_texts(request: Json, response: Any) -> list[str]:
    """The prompts and answers that are plain strings, which the privacy scan must pass over."""
    texts = [request.get(name) for name in ("prompt", "input", "instruction")]
    if isinstance(response, dict):
        texts.append(response.get("content"))
        texts += [choice.get("text") for choice in response.get("choices") or ()]
    return [text for text in (*texts, response) if isinstance(text, str)]


def _models_in(objects: list[Json]) -> list[str]:
    return [str(each[key]) for key in _MODEL_KEYS for each in objects if each.get(key)]


def _times_in(objects: list[Json]) -> list[_Time]:
    times = (_time(each.get(key)) for each in objects for key in _TIME_KEYS)
    return [time for time in times if time]


def _response_field(record: Json) -> Any:
    """The part of a record that holds its response. That may be the record itself, or None."""
    for name in ("response", "completion"):
        if record.get(name) is not None:
            return record[name]
    if "choices" in record:
        return record
    output = record.get("output")
    return record if isinstance(output, list) else output


def _response(given: Any) -> Any:
    """Decode a response, and put it together if it was streamed. Raises if it is an error.

    A string is the answer itself, unless it is a stream or the JSON of a whole response.
    """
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
    """Whether decoded JSON is a response of some API, and not an answer that happens to be JSON."""
    if isinstance(value, list):
        return bool(value) and all(
            isinstance(each, dict)
            and (each.get("role") == "assistant" or each.get("type") in _ASSISTANT_ITEMS)
            for each in value
        )
    if not isinstance(value, dict):
        return False
    choices = value.get("choices")
    has_choices = isinstance(choices, list) and dict in map(type, choices)
    return (
        has_choices
        or value.get("object") in ("response", "error")
        or value.get("role") == "assistant"
        or isinstance(value.get("error"), dict)
        or {"status_code", "body"} <= value.keys()
    )


def _exchanges(request: Json, response: Any, converter: MessageConverter) -> list[Exchange]:
    """The exchanges with their text alone. The caller fills in the other fields."""
    if "output_token_ids" in request or ("prompt_token_ids" in request and response is None):
        prompt = _ids(request.get("prompt_token_ids"), "prompt_token_ids")
        output = _ids(request.get("output_token_ids"), "output_token_ids")
        return [Completion(prompt, [output])]
    messages = _messages(request, converter)
    if messages is not None:
        return [_chat(request, messages, response, converter)]
    if "prompt" in request:
        return _completions(request["prompt"], response, n=request.get("n") or 1)
    # Messages that were logged as one string are no longer JSON if a logger has cut them.
    check_unmarked([request.get("messages")])
    raise UnusableError('it has no "messages", "conversations", "input", "prompt" or token ids')


def _messages(request: Json, converter: MessageConverter) -> list[Json] | None:
    """The request's messages, or None if it is not a chat."""
    messages = decoded(request.get("messages"))
    if isinstance(messages, list):
        return converter.system(request.get("system")) + converter.of_chat(messages)
    turns = request.get("conversations")
    if isinstance(turns, list):
        return converter.system(request.get("system")) + converter.of_sharegpt(turns)
    instruction = request.get("instruction")
    if isinstance(instruction, str):  # Alpaca
        question = "\n".join(filter(None, [instruction, request.get("input")]))
        return converter.system(request.get("system")) + converter.of_items(question)
    if "input" in request:  # the Responses API
        return converter.system(request.get("instructions")) + converter.of_items(request["input"])
    prompt = request.get("prompt")
    if isinstance(prompt, list) and isinstance(prompt[0], dict):
        return converter.of_chat(prompt)
    return None


def _chat(request: Json, messages: list[Json], response: Any, converter: MessageConverter) -> Chat:
    choices = [] if response is None else _choices(response, converter)
    _check_not_redacted(each["content"] for each in messages + choices)
    options = dict(decoded(request.get("chat_template_kwargs")) or {})
    if tools := decoded(request.get("tools")):
        options["tools"] = [tool_of(each) for each in tools]
    is_prefilled = bool(request.get("continue_final_message") or messages[-1].get("prefix"))
    if is_prefilled and not choices:  # The client wrote the last message, so that is no answer.
        return Chat(messages[:-1], choices=[], template_options=options)
    return Chat(messages, choices, template_options=options, is_prefilled=is_prefilled)


def _check_not_redacted(texts: Iterable[object]) -> None:
    if "redacted-by-litellm" in texts:
        raise UnusableError("its text is redacted. In LiteLLM, unset turn_off_message_logging")


def _choices(response: Any, converter: MessageConverter) -> list[Json]:
    """The answers in a chat's response, each as one assistant's message."""
    if isinstance(response, str):
        given = [{"content": response}]
    elif isinstance(response, list) and not any("type" in each for each in response):
        given = [each for each in response if each["role"] == "assistant"]
    elif isinstance(response, list) or "output" in response:
        items = response if isinstance(response, list) else response["output"]
        given = converter.of_items(items, role="assistant")[-1:]
    elif "choices" in response:
        given = [each["message"] for each in response["choices"]]
    elif response.keys() & {"content", "tool_calls", "parts"}:
        given = [response]
    else:
        _check_not_redacted(response.values())
        raise UnusableError("its response is of a format that is not known")
    if not given:
        raise UnusableError("it has no answer")
    return [converter.of_chat([{**each, "role": "assistant"}])[-1] for each in given]


def _completions(prompts: Any, response: Any, n: int) -> list[Exchange]:
    """Read the completions API, whose requests may have several prompts with n choices each."""
    if response is None:
        raise UnusableError("it has no answer")
    if isinstance(prompts, str) or isinstance(prompts[0], int):
        prompts = [prompts]
    answers_by_prompt = defaultdict[int, list[Text]](list)
    choices: list[Json] = [{"text": response}] if isinstance(response, str) else response["choices"]
    for number, choice in enumerate(choices):
        prompt_index = choice.get("index", number) // n if len(prompts) > 1 else 0
        text = MessageConverter().text(choice["text"])
        prompt = prompts[prompt_index]
        _check_not_redacted([text, prompt])
        if isinstance(prompt, str):
            text = text.removeprefix(prompt)  # With `echo`, the text repeats the prompt.
        answers_by_prompt[prompt_index].append(text)
    prompts = [each if isinstance(each, str) else _ids(each, "prompt") for each in prompts]
    return [Completion(prompts[index], answers) for index, answers in answers_by_prompt.items()]


def _ids(ids: Any, name: str) -> list[int]:
    """Check that the field of this name is a list of token ids, and return it."""
    if not (isinstance(ids, list) and ids and all(type(i) is int and 0 <= i < 2**32 for i in ids)):
        raise UnusableError(f"{name} must be a list of token ids")
    return ids


def _time(value: Any) -> _Time | None:
    """Read a Unix time, a time in ISO 8601 or a `datetime`. Anything else gives None."""
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, str):
            is_number = value.replace(".", "", 1).isdigit() and len(value) > len("YYYYMMDD")
            value = float(value) if is_number else datetime.fromisoformat(value)
        if isinstance(value, datetime):
            seconds = value.replace(tzinfo=value.tzinfo or UTC).timestamp()
            earliest = seconds if value.tzinfo else seconds - _MAX_ZONE_S
            return _Time(seconds, earliest)
        if isinstance(value, int | float) and math.isfinite(value):
            while value > _MAX_UNIX_S:
                value /= 1000
            return _Time(float(value), float(value))
    return None
