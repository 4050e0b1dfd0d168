"""Carries a request's `cache_salt`, `store` and `prediction`, which no extension point does.

These are the only places where we wrap vLLM, and only an engine that has selected us gets them.
They fail closed: each leaves a mark on the request, and a request that lacks one writes nothing.
"""

from __future__ import annotations

import copy
import functools
import importlib
import logging
import secrets
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from starsd_vllm.drafting import prediction
from starsd_vllm.errors import first_line
from starsd_vllm.protocol.scopes import salt_digest

logger = logging.getLogger(__name__)

# In `extra_args`, which vLLM may log. They hold no secret.
_SEEN, _UNSTORED = "starsd_seen", "starsd_unstored"
# Attributes of `NewRequestData`. They are pickled with the rest, and no `repr` shows them.
_SALT, _AGE = "starsd_salt", "starsd_age_s"
# In `extra_args` too: a prediction, which is there only where vLLM logs nothing, and before that a
# key to the request that has it. `NewRequestData` gets it as an attribute.
_PREDICTION, _PREDICTION_KEY = "starsd_prediction", "starsd_prediction_key"
_PREDICTING = weakref.WeakValueDictionary[str, Any]()
# A longer text is refused without being tokenized.
MAX_PREDICTION_CHARS = 8 * prediction.MAX_TOKENS
_OPENAI = "vllm.entrypoints.openai"


class Carried(NamedTuple):
    salt: bytes  # its digest, or empty
    stores: bool
    is_whole: bool  # else it may have a salt or a `store` that we did not see
    prediction: bytes | None  # packed, and empty if it was refused


def carried_by(data: Any) -> Carried:
    """What the wrappers have brought to the worker. `data` is vLLM's NewRequestData."""
    marks, salt = data.sampling_params.extra_args or {}, getattr(data, _SALT, None)
    is_whole = salt is not None and _SEEN in marks
    return Carried(salt or b"", _UNSTORED not in marks, is_whole, getattr(data, _PREDICTION, None))


def age_of(data: Any) -> float:
    return getattr(data, _AGE, 0.0)


@functools.cache
def wrap_scheduler() -> None:
    """The scheduler has each request's salt, whichever frontend it came through.

    It also knows how long the request has queued, and so whether it came before a `forget`.
    """
    from vllm.v1.core.sched.output import NewRequestData

    from_request = NewRequestData.from_request.__func__

    @functools.wraps(from_request)
    def with_salt(cls: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        data = from_request(cls, request, *args, **kwargs)
        if isinstance(salt := getattr(request, "cache_salt", ...), str | None):
            setattr(data, _SALT, salt_digest(salt))
        setattr(data, _AGE, max(time.time() - getattr(request, "arrival_time", 0), 0.0))
        if _PREDICTION in (marks := getattr(data.sampling_params, "extra_args", None) or {}):
            # After a crash, vLLM logs the step's sampling parameters.
            params = data.sampling_params = copy.copy(data.sampling_params)
            params.extra_args = marks = dict(marks)
            tokens = marks.pop(_PREDICTION)
            setattr(data, _PREDICTION, tokens if isinstance(tokens, bytes) else b"")
        return data

    NewRequestData.from_request = classmethod(with_salt)


@functools.cache
def wrap_frontend() -> None:
    """`store` never leaves the API server. The mark that it was looked for comes last."""
    try:
        for module, name in (
            ("chat_completion.protocol", "ChatCompletionRequest"),
            ("completion.protocol", "CompletionRequest"),
        ):
            _wrap(f"{_OPENAI}.{module}", name, "to_sampling_params", _noting_fields)
        # This one sets `store` to false for everyone, before it makes the sampling parameters.
        _wrap(f"{_OPENAI}.responses.serving", "OpenAIServingResponses", "create_responses", _early)
        # Requests of the offline `LLM` pass here too.
        _wrap("vllm.v1.engine.input_processor", "InputProcessor", "process_inputs", _marking)
    except (ImportError, AttributeError) as error:
        logger.warning("starsd cannot see `store` in this vLLM: %s.", first_line(error))


def _wrap(module: str, cls: str, method: str, wrapper: Callable[..., Any]) -> None:
    owner = getattr(importlib.import_module(module), cls)
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, method, wrapped)


def _note_store(request: Any) -> None:
    """A chat's `store` is not validated, and a value that we do not know means no."""
    if getattr(request, "store", None) not in (None, True):
        request.vllm_xargs = {**(request.vllm_xargs or {}), _UNSTORED: 1}


def _noting_fields(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    _note_store(request)
    params = original(request, *args, **kwargs)
    if getattr(request, "prediction", None) is not None:
        _PREDICTING[key := secrets.token_hex(16)] = request
        params.extra_args = {**(params.extra_args or {}), _PREDICTION_KEY: key}
    return params


def _early(original: Any, server: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    _note_store(request)
    return original(server, request, *args, **kwargs)


def _marking(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
    """The parameters are a copy, but their `extra_args` may still be the caller's."""
    request = original(processor, *args, **kwargs)
    if params := request.sampling_params:
        params.extra_args = marks = {**(params.extra_args or {}), _SEEN: 1}
        if (asking := _PREDICTING.pop(str(marks.pop(_PREDICTION_KEY, "")), None)) is not None:
            marks[_PREDICTION] = _text_of(asking.prediction)
        if _PREDICTION in marks:
            marks[_PREDICTION] = _tokens_of(marks[_PREDICTION], processor)
    return request


def _text_of(field: Any) -> str | None:
    """The text of OpenAI's `prediction`, or None if it is malformed. vLLM does not check it."""
    try:
        parts = field["content"]
        return parts if isinstance(parts, str) else "".join(part["text"] for part in parts)
    except (TypeError, LookupError):
        return None


def _tokens_of(given: Any, processor: Any) -> bytes:
    """Pack a prediction that is a text or token ids. Empty means that it is refused."""
    if isinstance(given, str) and len(given) <= MAX_PREDICTION_CHARS:
        try:
            given = processor.tokenizer.encode(given, add_special_tokens=False)
        except Exception:  # there may be no tokenizer, and half a surrogate pair fails in one
            return b""
    is_ids = not isinstance(given, str)
    return prediction.packed(given, processor.model_config.get_vocab_size()) if is_ids else b""
