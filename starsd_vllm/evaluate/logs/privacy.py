"""Finds the fields by which a record's request asked for privacy, wherever a logger has put them.

A log's answers can be loaded into a scope that other users get drafts from (`seeding.py`). So a
field that is missed here can leak an answer, while a false alarm only leaves one answer out.

Proxies and tracers nest, rename and stringify a request's fields in more ways than a list could
hold. So the whole record is scanned, at any depth, and also inside strings that hold JSON or a
stream's events. There are three outcomes for what the scan meets:

- One of vLLM's own fields, with a value that we can read, counts as if the request had sent it.
  These are `store`, `cache_salt`, `starsd_scope`, `starsd` and `repetition_detection`.
- Anything else that looks like such a field raises a *doubt*. Examples are `{"X-Cache-Salt": "a"}`,
  `{"store": "no"}` and the string "Params(store=False)". The answers of a record in doubt never
  enter a scope.
- What users and models wrote is passed over, or a chat about a store would raise a doubt. But that
  holds only directly in an *API object*: one that is known to be a request, a response, a choice or
  an event. Anywhere else, a key such as "content" or "tools" is scanned like any other.

The scan also collects the models that the record names, since one may be a LoRA adapter.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from starsd_vllm.client.session import opts_out
from starsd_vllm.evaluate.logs.exchange import Json, UnusableError
from starsd_vllm.evaluate.logs.messages import decoded, events_of

# The reasons why a request stays in its engine. In the verdict, they follow "requests that".
OPTED_OUT = "opt out"
HAS_MEDIA = "have images or other media"

# These three are matched against a key's letters alone, in lower case. The look-behind stops words
# such as "exploration" from counting as LoRA.
_PRIVATE_KEY = re.compile(r"store|salt|starsd|xargs|repetitiondetection|(?<!exp)lora")
_MODEL_KEY = re.compile(r"model(name)?$")
_CACHE_CONTROL = re.compile(r"cachecontrol$")
# This finds a private field in a string that is not JSON. The names on the first line count
# anywhere. The words on the second count only where they stand as a field's name would.
_PRIVATE_TEXT = re.compile(
    r"cache[\W_]*salt|starsd[\W_]*scope|xargs|repetition[\W_]*detection|lora[\W_]*(name|request)"
    r"|((store|salt)\w{0,32}|starsd)[\s'\"\\]*($|[:=,%&<>)\]]|false|no\b|off\b|0)",
    re.IGNORECASE,
)
# A salt that a logger has masked raises a doubt, since `forget --cache-salt` could not name it.
_MASKED = re.compile(r"\*\*|\.\.\.|redacted|masked", re.IGNORECASE)

# An object with one of these keys is a request or a response.
_API_KEYS = frozenset({"messages", "conversations", "choices", "role"})
# These keys are too common to prove that. An object with one of them is a request only if it has
# the same value there as the record's own request.
_PROMPTS = ("prompt", "input", "instruction")
# A string that matches this is a serialized request or response. It is scanned even if it was taken
# for a prompt or an answer.
_SERIALIZED = re.compile(r"""\s*\{.*['"](messages|prompt|input|choices)['"]\s*:""", re.DOTALL)
# In an API object, these keys hold messages, or the parts or the text of a message.
_SAID = frozenset({
    "messages", "conversations", "prompt", "input", "output", "content", "parts", "text", "system",
    "instructions", "instruction", "reasoning", "reasoning_content", "stop",
})  # fmt: skip
# In an API object, these keys hold nothing but what users and models wrote. They are not scanned.
_USERS_OWN = frozenset({
    "tools", "functions", "tool_choice", "tool_calls", "function_call",
    "response_format", "structured_outputs", "documents", "logprobs", "prompt_logprobs",
})  # fmt: skip
# The same goes for these keys, but only in a response's choice or in an event of a stream.
_EVENTS_OWN = frozenset(
    {"message", "delta", "text", "arguments", "name", "item", "part", "content_block"}
)
# LiteLLM and Langfuse log only the parameters that they know, under one of these keys.
_SUMMARIES = frozenset({"model_parameters", "modelParameters"})
# Such a record may also have the request as it was sent, under one of these keys.
_RAW_REQUESTS = ("request", "body", "proxy_server_request")


@dataclass
class Marks:
    """What a record says about its privacy and its model."""

    stores: bool = True  # False if any field forbids storing the answer
    opts_out: bool = False  # whether the request opts out, as with `"starsd": "off"`
    salts: set[str] = field(default_factory=set)  # every `cache_salt`
    scopes: set[str] = field(default_factory=set)  # every `starsd_scope`
    request_models: set[str] = field(default_factory=set)  # the `model` of each API object
    other_models: set[str] = field(default_factory=set)  # under any other key that names a model
    has_extra_body: bool = False  # whether the record shows an `extra_body` or `vllm_xargs`
    doubt: str = ""  # the first key that raised a doubt

    def options(self) -> Json:
        """The keyword arguments of `DraftClient.open`.

        Several salts or scopes raise a doubt, so which of them is taken matters only to the replay.
        As in an engine, an empty scope means that the answer is not stored.
        """
        options: Json = {}
        if self.scopes - {""}:
            options["scope"] = max(self.scopes)
        if self.salts:
            options["cache_salt"] = max(self.salts)
        if not self.stores or "" in self.scopes:
            options["store"] = False
        return options

    def raise_doubt(self, key: str) -> None:
        if not self.doubt:
            self.doubt = key or "its top level"


def sharing(marks: Marks, *, has_media: bool = False) -> tuple[Json, str]:
    """The keyword arguments of `DraftClient.open`, and why the request is local, or else ""."""
    if marks.opts_out:
        return {"remote": False}, OPTED_OUT
    if has_media:
        return {"remote": False}, HAS_MEDIA
    return marks.options(), ""


def marks_of(record: Json, request: Json, said: Container[str] = ()) -> Marks:
    """Scan a whole record.

    `request` is the request that the caller has found in the record. `said` has those of its
    prompts and answers that are plain strings.
    """
    scan = _Scan(request, said)
    scan.read_object(record, is_api=True)
    marks = scan.marks
    if len(marks.salts) > 1:
        marks.raise_doubt("cache_salt")
    if len(marks.scopes) > 1:
        marks.raise_doubt("starsd_scope")
    return marks


def may_hide_fields(record: Json, marks: Marks) -> bool:
    """Whether the record's logger may have left out `extra_body`, in which clients send a salt."""
    is_summary = not _SUMMARIES.isdisjoint(record)
    shows_such_fields = marks.has_extra_body or marks.salts or marks.scopes
    if not is_summary or shows_such_fields:
        return False
    has_raw_request = any(decoded(record.get(name)) for name in _RAW_REQUESTS)
    return not has_raw_request


class _Scan:
    """Walks through one record, and collects its `marks`.

    In the methods that read a value, `key` is the nearest key above that value. `in_api` says that
    the object with this key is an API object.
    """

    def __init__(self, request: Json, said: Container[str]) -> None:
        self.marks = Marks()
        self._request = request
        self._said = said

    def read_object(self, fields: Json, *, is_api: bool, is_event: bool = False) -> None:
        """Scan an object's fields.

        `is_api` says that the caller knows it to be an API object, and `is_event` that it is a
        choice or an event in particular.
        """
        marks = self.marks
        is_api = is_api or self._is_request_or_response(fields)
        for key, value in fields.items():
            is_users_own = (is_api and key in _USERS_OWN) or (is_event and key in _EVENTS_OWN)
            if is_users_own:
                continue
            if self._take_field(key, value):
                continue
            is_empty_scope = value == "" and "scope" in key.lower()  # That asks for privacy too.
            has_value = value not in (None, "", [], {}) or is_empty_scope
            if _matches(_PRIVATE_KEY, key) and has_value:
                marks.raise_doubt(key)
            elif _matches(_MODEL_KEY, key) and _is_name(value):
                if is_api and key == "model":
                    marks.request_models.add(value)
                else:
                    marks.other_models.add(value)
            elif not _matches(_CACHE_CONTROL, key):  # HTTP's own "no-store" is only about caches.
                self._read_value(value, key, in_api=is_api)

    def _is_request_or_response(self, fields: Json) -> bool:
        return (
            not _API_KEYS.isdisjoint(fields)
            or fields.get("object") == "response"
            or any(key in fields and fields[key] == self._request.get(key) for key in _PROMPTS)
        )

    def _take_field(self, key: str, value: Any) -> bool:
        """Note what one of vLLM's own fields says. Return whether the field has been dealt with.

        The result is False for any other key, and for a value that cannot be read for certain.
        """
        marks = self.marks
        match key, value:
            case "store", None | bool():
                marks.stores &= value is not False
            case "store", _:  # Loggers may stringify it. Any value but "true" forbids storing.
                word = str(value).lower()
                marks.stores &= word == "true"
                return word in ("true", "false")
            case "cache_salt", str() if value and not _MASKED.search(value):
                marks.salts.add(value)
            case "starsd_scope", str() | int() | float():
                marks.scopes.add(str(value))
            case "starsd", str() | int() | float():
                marks.opts_out |= opts_out({key: value})
            case "repetition_detection", _:  # Engines do not store such a request's answer either.
                marks.stores &= not decoded(value)
            case "vllm_xargs" | "extra_body", _ if value:
                nested = decoded(value)
                if isinstance(nested, dict):
                    marks.has_extra_body = True
                    self.read_object(nested, is_api=False)
                else:
                    marks.raise_doubt(key)
            case _:
                return False
        return True

    def _read_value(self, value: Any, key: str, *, in_api: bool) -> None:
        if isinstance(value, dict):
            is_choice = in_api and key == "choices"
            self.read_object(value, is_api=is_choice, is_event=is_choice)
        elif isinstance(value, list | tuple):
            self._read_list(value, key, in_api=in_api)
        elif isinstance(value, bytes):
            self._read_text(value.decode(errors="replace"), key, in_api=False)
        elif isinstance(value, str):
            self._read_text(value, key, in_api=in_api)

    def _read_list(self, values: Sequence[Any], key: str, *, in_api: bool) -> None:
        kinds = set(map(type, values))
        if kinds <= {int}:  # Lists of token ids are long, and can hold no field.
            return
        # A list of names, such as the parameters that a model supports, gives none of them a value.
        # But two strings may be a key and its value, and so may any list with a word such as "off".
        is_names = kinds == {str} and len(values) > 2 and all(map(str.isidentifier, values))
        if is_names and not any(each.lower() in ("false", "no", "off") for each in values):
            return
        events = _events_in(values)
        for each in events or values:
            if not isinstance(each, dict):
                self._read_value(each, key, in_api=in_api)
            elif events:
                self.read_object(each, is_api=True, is_event=True)
            elif in_api and key in _SAID and not {"role", "from", "type"}.isdisjoint(each):
                # This is a message, or a part of one. Only vLLM's own fields count in it.
                for name, value in each.items():
                    self._take_field(name, value)
            else:
                self._read_value(each, key, in_api=in_api)

    def _read_text(self, text: str, key: str, *, in_api: bool) -> None:
        is_prompt_or_answer = in_api and text in self._said and not _SERIALIZED.match(text)
        if is_prompt_or_answer:
            return
        nested = _events_in(text) or decoded(text)  # `decoded` returns other text as it is.
        if nested is not text:
            self._read_value(nested, key, in_api=in_api)
            return
        is_prose = in_api and key in _SAID and not text.lstrip().startswith("{")
        if not is_prose and _PRIVATE_TEXT.search(text):
            self.marks.raise_doubt(key)


def _is_name(value: Any) -> bool:
    """Whether this can be a model's name. A string with "=" or "{" may hold fields instead."""
    return isinstance(value, str) and bool(value) and not re.search(r"[={]", value)


def _events_in(value: Any) -> list[Json]:
    """The events, if this is a stream. A broken stream has none, so it is scanned as text."""
    try:
        return events_of(value)
    except UnusableError:
        return []


@functools.lru_cache(4096)
def _matches(pattern: re.Pattern[str], key: str) -> bool:
    """Search a key's letters, so that "X-Cache-Salt", "cacheSalt" and "cache_salt" are alike."""
    return bool(pattern.search(re.sub("[^a-z]", "", key.lower())))
