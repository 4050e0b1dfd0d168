"""Finds the fields by which a record's request asked for privacy, wherever a logger has put them.

Proxies and tracers nest, rename and stringify a request's fields in more ways than a list could
hold. So this reads the whole record, except for what was said in its messages. A private field
counts at any depth. Anything else that looks like one raises a *doubt*, and the answers of a record
in doubt never enter a scope.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from typing import Any

from starsd_vllm.client.access import depends_on_seed, opts_out
from starsd_vllm.evaluate.logs import streams
from starsd_vllm.evaluate.logs.exchange import Json, UnusableError
from starsd_vllm.evaluate.logs.messages import decoded

# Why a request stays in its engine. These words follow "requests that".
SEEDED = "have a seed"
OPTED_OUT = "opt out"
HAS_MEDIA = "have images or other media"

# These are matched against a key's letters, in lower case.
_PRIVATE_KEY = re.compile(r"store|salt|starsd|xargs|repetitiondetection|(?<!exp)lora")
_MODEL_KEY = re.compile(r"model(name)?$")
# In a string, the common words count only where they stand as a field's name would.
_PRIVATE_TEXT = re.compile(
    r"cache[\W_]*salt|starsd[\W_]*scope|xargs|repetition[\W_]*detection|lora[\W_]*(name|request)"
    r"|((store|salt)\w{0,32}|starsd)[\s'\"\\]*($|[:=,%&<>)\]]|false|no\b|off\b|0)",
    re.IGNORECASE,
)
# A logger that hides a salt leaves one that `forget --cache-salt` could not name.
_MASKED = re.compile(r"\*\*|\.\.\.|redacted|masked", re.IGNORECASE)

# An object with one of these keys is a request, a response, a message or a part of one.
_API_KEYS = frozenset({
    "role", "from", "type", "index", "object", "model", "messages", "conversations", "choices",
})  # fmt: skip
# These words are too common for that. They make an object a request if they hold the record's own.
_PROMPTS = ("prompt", "input", "instruction")
# In such an object, these may hold what was said, or else a whole request or response.
_ENVELOPES = frozenset({"prompt", "input", "output", "response", "completion"})
# These hold what was said, if they are strings or lists of strings.
_SAID = _ENVELOPES | {
    "content", "text", "delta", "thinking", "partial_json", "reasoning", "reasoning_content",
    "refusal", "summary", "system", "instructions", "instruction", "stop",
}  # fmt: skip
# These hold schemas, arguments and tokens, whose keys are the user's own words.
_USERS_OWN = frozenset({
    "tools", "functions", "tool_choice", "tool_calls", "function_call", "response_format",
    "structured_outputs", "logprobs", "prompt_logprobs",
})  # fmt: skip
# So do these, in an object that is a tool's call, its result or a schema.
_CALLS_OWN = _USERS_OWN | _ENVELOPES | {"name", "arguments", "schema"}
_CALL_TYPE = re.compile(r"tool_use|tool_call|function_call|json_schema")


@dataclass
class Marks:
    """What a record says about its privacy and its model."""

    request: Json  # as the reader has found it in the record
    stores: bool = True
    opts_out: bool = False
    salts: set[str] = field(default_factory=set)
    scopes: set[str] = field(default_factory=set)
    models: list[str] = field(default_factory=list)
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


def sharing(request: Json, marks: Marks, *, has_media: bool = False) -> tuple[Json, str]:
    """The arguments of `DraftClient.open`, and why the request stays in its engine, if it does."""
    # The API takes a seed of -1 for none. Without a temperature, nearly every model samples.
    seed = None if request.get("seed") == -1 else request.get("seed")
    causes = {
        SEEDED: depends_on_seed(seed, request.get("temperature") not in (0, "0")),
        OPTED_OUT: marks.opts_out,
        HAS_MEDIA: has_media,
    }
    cause = next(filter(causes.get, causes), "")
    return {"remote": False} if cause else marks.options(), cause


def marks_of(record: Json, request: Json) -> Marks:
    marks = Marks(request)
    _read_object(record, marks, is_api=False)
    if len(marks.salts) > 1:
        marks.raise_doubt("cache_salt")
    if len(marks.scopes) > 1:
        marks.raise_doubt("starsd_scope")
    return marks


def _read_object(fields: Json, marks: Marks, *, is_api: bool) -> None:
    is_api = is_api or not _API_KEYS.isdisjoint(fields) or _has_prompt(fields, marks.request)
    exempt = _USERS_OWN if is_api else frozenset()
    if "type" in fields and _CALL_TYPE.search(str(fields["type"])):
        exempt = _CALLS_OWN
    elif "from" in fields:  # ShareGPT's message
        exempt |= {"value"}
    for key, value in fields.items():
        if key in exempt or _take_field(key, value, marks):
            continue
        if _matches(_PRIVATE_KEY, key) and value not in (None, "", [], {}):
            marks.raise_doubt(key)
        elif _matches(_MODEL_KEY, key) and isinstance(decoded(value), str) and "=" not in value:
            marks.models += [value] if value else []
        else:
            _read_value(value, key, marks, is_said=is_api and key in _SAID)


def _has_prompt(fields: Json, request: Json) -> bool:
    return any(key in fields and fields[key] == request.get(key) for key in _PROMPTS)


def _take_field(key: str, value: Any, marks: Marks) -> bool:
    """Return whether this is one of vLLM's own fields, with a value that vLLM would take."""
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
                _read_object(nested, marks, is_api=False)
            else:
                marks.raise_doubt(key)
        case _:
            return False
    return True


def _read_value(value: Any, key: str, marks: Marks, *, is_said: bool) -> None:
    if isinstance(value, dict):
        _read_object(value, marks, is_api=key in ("delta", "message", "parts"))
    elif isinstance(value, list | tuple):
        if not set(map(type, value)) <= {int}:  # Token ids are many, and say nothing.
            for each in _events_in(value) or value:
                _read_value(each, key, marks, is_said=is_said)
    elif isinstance(value, bytes):
        _read_text(value.decode(errors="replace"), key, marks, is_said=False)
    elif isinstance(value, str) and not (is_said and key not in _ENVELOPES):
        _read_text(value, key, marks, is_said=is_said)


def _read_text(text: str, key: str, marks: Marks, *, is_said: bool) -> None:
    nested = _events_in(text) or decoded(text)
    if nested is not text:
        _read_value(nested, key, marks, is_said=is_said)
        return
    may_hold_fields = not is_said or text.lstrip().startswith(("{", "["))
    if may_hold_fields and _PRIVATE_TEXT.search(text):
        marks.raise_doubt(key)


def _events_in(value: Any) -> list[Json]:
    try:
        return streams.events_of(value)
    except UnusableError:  # Then it is read as text.
        return []


@functools.lru_cache(4096)
def _matches(pattern: re.Pattern[str], key: str) -> bool:
    return bool(pattern.search(re.sub("[^a-z]", "", key.lower())))
