"""Finds the fields by which a record's request asked for privacy, wherever a logger has put them.

Proxies and tracers nest, rename and stringify a request's fields in more ways than a list could
hold. So this reads the whole record, except for what was said in its messages. A private field
counts at any depth. Anything else that looks like one raises a *doubt*, and the answers of a record
in doubt never enter a scope.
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

# Why a request stays in its engine. These words follow "requests that".
OPTED_OUT = "opt out"
HAS_MEDIA = "have images or other media"

# These are matched against a key's letters, in lower case.
_PRIVATE_KEY = re.compile(r"store|salt|starsd|xargs|repetitiondetection|(?<!exp)lora")
_MODEL_KEY = re.compile(r"model(name)?$")
_CACHE_CONTROL = re.compile(r"cachecontrol$")
# In a string, the common words count only where they stand as a field's name would.
_PRIVATE_TEXT = re.compile(
    r"cache[\W_]*salt|starsd[\W_]*scope|xargs|repetition[\W_]*detection|lora[\W_]*(name|request)"
    r"|((store|salt)\w{0,32}|starsd)[\s'\"\\]*($|[:=,%&<>)\]]|false|no\b|off\b|0)",
    re.IGNORECASE,
)
# A logger that hides a salt leaves one that `forget --cache-salt` could not name.
_MASKED = re.compile(r"\*\*|\.\.\.|redacted|masked", re.IGNORECASE)

# An object with one of these keys is a request or a response.
_API_KEYS = frozenset({"messages", "conversations", "choices", "role"})
# These words are too common for that. They make an object a request if they hold the record's own.
_PROMPTS = ("prompt", "input", "instruction")
# A text with such a key is a request or a response, even if it was read as a prompt.
_SERIALIZED = re.compile(r"""\s*\{.*['"](messages|prompt|input|choices)['"]\s*:""", re.DOTALL)
# In a request or a response, these hold messages, or the parts or the text of one.
_SAID = frozenset({
    "messages", "conversations", "prompt", "input", "output", "content", "parts", "text", "system",
    "instructions", "instruction", "reasoning", "reasoning_content", "stop",
})  # fmt: skip
# These hold nothing but what users and models wrote, so their keys are not ours to judge.
_USERS_OWN = frozenset({
    "tools", "functions", "tool_choice", "tool_calls", "function_call",
    "response_format", "structured_outputs", "documents", "logprobs", "prompt_logprobs",
})  # fmt: skip
# So do these, in a response's choice or in an event of a stream.
_EVENTS_OWN = frozenset(
    {"message", "delta", "text", "arguments", "name", "item", "part", "content_block"}
)
# LiteLLM and Langfuse log only the parameters that they know, under one of these keys.
_SUMMARIES = frozenset({"model_parameters", "modelParameters"})
_RAW_REQUESTS = ("request", "body", "proxy_server_request")


@dataclass
class Marks:
    """What a record says about its privacy and its model."""

    stores: bool = True
    opts_out: bool = False
    salts: set[str] = field(default_factory=set)
    scopes: set[str] = field(default_factory=set)
    request_models: set[str] = field(default_factory=set)  # of requests and responses in it
    other_models: set[str] = field(default_factory=set)  # under any other key that names one
    has_extra_body: bool = False
    doubt: str = ""  # the first key that raised one

    def options(self) -> Json:
        """The arguments of `DraftClient.open`."""
        options: Json = {}
        if self.scopes - {""}:
            options["scope"] = max(self.scopes)
        if self.salts:
            options["cache_salt"] = max(self.salts)
        if not self.stores or "" in self.scopes:
            options["store"] = False
        return options

    def raise_doubt(self, key: str) -> None:
        self.doubt = self.doubt or key or "its top level"


def sharing(marks: Marks, *, has_media: bool = False) -> tuple[Json, str]:
    """The arguments of `DraftClient.open`, and why the request stays in its engine, if it does."""
    causes = {OPTED_OUT: marks.opts_out, HAS_MEDIA: has_media}
    cause = next(filter(causes.get, causes), "")
    return {"remote": False} if cause else marks.options(), cause


def marks_of(record: Json, request: Json, said: Container[str] = ()) -> Marks:
    """`request` is the one that the reader has found in it, and `said` its prompts and answers."""
    scan = _Scan(request, said)
    scan.read_object(record, is_api=True)
    marks = scan.marks
    if len(marks.salts) > 1:
        marks.raise_doubt("cache_salt")
    if len(marks.scopes) > 1:
        marks.raise_doubt("starsd_scope")
    return marks


def may_hide_fields(record: Json, marks: Marks) -> bool:
    """Whether it is by a logger that leaves out `extra_body`, in which clients send a salt."""
    if _SUMMARIES.isdisjoint(record) or marks.has_extra_body or marks.salts or marks.scopes:
        return False
    return not any(decoded(record.get(name)) for name in _RAW_REQUESTS)


class _Scan:
    def __init__(self, request: Json, said: Container[str]) -> None:
        self.marks = Marks()
        self._request = request
        self._said = said

    def read_object(self, fields: Json, *, is_api: bool, is_event: bool = False) -> None:
        """`is_api` says that it is known to be a request, a response, a choice or an event."""
        marks = self.marks
        is_api = is_api or self._is_request_or_response(fields)
        for key, value in fields.items():
            is_users_own = (is_api and key in _USERS_OWN) or (is_event and key in _EVENTS_OWN)
            if is_users_own or self._take_field(key, value):
                continue
            # Even an empty `starsd_scope` asks for privacy.
            has_value = value not in (None, "", [], {}) or (value == "" and "scope" in key.lower())
            if _matches(_PRIVATE_KEY, key) and has_value:
                marks.raise_doubt(key)
            elif _matches(_MODEL_KEY, key) and _is_name(value):
                is_own = is_api and key == "model"
                (marks.request_models if is_own else marks.other_models).add(value)
            elif not _matches(_CACHE_CONTROL, key):  # HTTP's own "no-store" is about caches.
                self._read_value(value, key, in_api=is_api)

    def _is_request_or_response(self, fields: Json) -> bool:
        return (
            not _API_KEYS.isdisjoint(fields)
            or fields.get("object") == "response"
            or any(key in fields and fields[key] == self._request.get(key) for key in _PROMPTS)
        )

    def _take_field(self, key: str, value: Any) -> bool:
        """Return whether this is one of vLLM's own fields, with a value that vLLM would take."""
        marks = self.marks
        match key, value:
            case "store", None | bool():
                marks.stores &= value is not False
            case "store", _:
                word = str(value).lower()
                marks.stores &= word == "true"
                return word in ("true", "false")
            case "cache_salt", str() if value and not _MASKED.search(value):
                marks.salts.add(value)
            case "starsd_scope", str() | int() | float():
                marks.scopes.add(str(value))
            case "starsd", str() | int() | float():
                marks.opts_out |= opts_out({key: value})
            case "repetition_detection", _:
                marks.stores &= not decoded(value)
            case "vllm_xargs" | "extra_body", _ if value:
                if isinstance(nested := decoded(value), dict):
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
        if kinds <= {int}:  # Token ids are many, and say nothing.
            return
        # A list of names, such as the parameters that a model supports, gives none of them a value.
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
                for name, value in each.items():  # It is a message, or a part of one.
                    self._take_field(name, value)
            else:
                self._read_value(each, key, in_api=in_api)

    def _read_text(self, text: str, key: str, *, in_api: bool) -> None:
        if in_api and text in self._said and not _SERIALIZED.match(text):
            return
        nested = _events_in(text) or decoded(text)
        if nested is not text:
            self._read_value(nested, key, in_api=in_api)
            return
        is_prose = in_api and key in _SAID and not text.lstrip().startswith("{")
        if not is_prose and _PRIVATE_TEXT.search(text):
            self.marks.raise_doubt(key)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and not re.search(r"[={]", value)


def _events_in(value: Any) -> list[Json]:
    try:
        return events_of(value)
    except UnusableError:  # Then it is read as text.
        return []


@functools.lru_cache(4096)
def _matches(pattern: re.Pattern[str], key: str) -> bool:
    return bool(pattern.search(re.sub("[^a-z]", "", key.lower())))
