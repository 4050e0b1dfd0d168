"""Carries a request's `cache_salt` and `store` to the worker, which no extension point does.

These are the only places where we wrap vLLM, and only an engine that has selected us gets them.
They fail closed: each leaves a mark on the request, and a request that lacks one writes nothing.
"""

from __future__ import annotations

import functools
import importlib
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from starsd_vllm.errors import first_line
from starsd_vllm.protocol.scopes import salt_digest

logger = logging.getLogger(__name__)

# In `extra_args`, which vLLM may log. They hold no secret.
_SEEN, _UNSTORED = "starsd_seen", "starsd_unstored"
# Attributes of `NewRequestData`. They are pickled with the rest, and no `repr` shows them.
_SALT, _AGE = "starsd_salt", "starsd_age_s"
_OPENAI = "vllm.entrypoints.openai"


class Carried(NamedTuple):
    salt: bytes  # its digest, or empty
    stores: bool
    is_whole: bool  # else it may have a salt or a `store` that we did not see


def carried_by(data: Any) -> Carried:
    """In the worker. `data` is vLLM's NewRequestData."""
    marks, salt = data.sampling_params.extra_args or {}, getattr(data, _SALT, None)
    return Carried(salt or b"", _UNSTORED not in marks, salt is not None and _SEEN in marks)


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
            _wrap(f"{_OPENAI}.{module}", name, "to_sampling_params", _noting_store)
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


def _noting_store(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    _note_store(request)
    return original(request, *args, **kwargs)


def _early(original: Any, server: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    _note_store(request)
    return original(server, request, *args, **kwargs)


def _marking(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The parameters are a copy, but their `extra_args` may still be the caller's."""
    request = original(*args, **kwargs)
    if params := request.sampling_params:
        params.extra_args = {**(params.extra_args or {}), _SEEN: 1}
    return request
