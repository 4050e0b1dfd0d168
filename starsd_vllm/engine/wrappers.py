"""Which of vLLM's HTTP routes may add to a scope, and what each request's body asks for.

A route turns its body into a class of its own, which drops the fields that it does not know. So we
read the private fields from the body itself, as it arrives. A route that is not listed here keeps
nothing, since it may have ways to ask for privacy that we do not know.

The only places where we wrap vLLM. Only an engine that has selected us gets them.

Most carry a request's `cache_salt`, `store` and `prediction`, which no extension point does.
They fail closed: each leaves a mark on the request, and a request that lacks one writes nothing.

The others put our verification into an engine's verifier. `verification.py` checks that.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import inspect
import logging
import secrets
import sys
import time
import types
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import msgspec

from starsd_vllm.drafting import prediction
from starsd_vllm.errors import first_line
from starsd_vllm.protocol.scopes import salt_digest

logger = logging.getLogger(__name__)

KNOWN_ROUTES = frozenset(
    {
        "/v1/chat/completions",
        "/v1/chat/completions/batch",
        "/v1/completions",
        "/v1/messages",
        "/v1/responses",
        "/invocations",
        "/inference/v1/generate",
        # These make the body of a request to the one above.
        "/v1/chat/completions/render",
        "/v1/completions/render",
        "/v1/messages/render",
        "/v1/responses/render",
    }
)
_OUR_XARGS = ("starsd", "starsd_scope")

Receive = Callable[[], Awaitable[dict[str, Any]]]  # as in ASGI


class _PrivateFields(msgspec.Struct):
    store: Any = None
    cache_salt: Any = None
    vllm_xargs: dict[str, Any] | None = None


_DECODER = msgspec.json.Decoder(_PrivateFields)


def allows_storing(store: object) -> bool:
    """vLLM does not validate a chat's `store`, and a value that we do not know means no."""
    return store in (None, True)


class HttpRequest:
    def __init__(self, scope: Mapping[str, Any], receive: Receive) -> None:
        """The arguments are ASGI's."""
        path = scope.get("path", "").removeprefix(scope.get("root_path", "").rstrip("/"))
        self.is_known = scope["type"] == "http" and path in KNOWN_ROUTES
        self._receive = receive
        self._parts: list[bytes] = []
        self._fields: _PrivateFields | None = None  # until its body has been read and understood

    async def receive(self) -> dict[str, Any]:
        message = await self._receive()
        if self.is_known and message["type"] == "http.request":
            self._parts.append(message.get("body", b""))
            if not message.get("more_body"):
                body = b"".join(self._parts)
                self._parts = []
                with contextlib.suppress(ValueError, RecursionError, msgspec.MsgspecError):
                    self._fields = _DECODER.decode(body)
        return message

    def forbids_storing(self, extra_args: Mapping[str, Any]) -> bool:
        """Whether its body says so, or has `vllm_xargs` of ours that its route has dropped."""
        if self._fields is None:
            return self.is_known
        sent = self._fields.vllm_xargs or {}
        is_dropped = any(name in sent and name not in extra_args for name in _OUR_XARGS)
        return is_dropped or not allows_storing(self._fields.store)

    @property
    def has_salt(self) -> bool:
        return bool(self._fields and self._fields.cache_salt)


_CURRENT: ContextVar[HttpRequest | None] = ContextVar("starsd_http_request", default=None)


def current_request() -> HttpRequest | None:
    """The one that this task is serving. There is none where a program calls vLLM directly."""
    return _CURRENT.get()


@contextlib.contextmanager
def serving(request: HttpRequest) -> Iterator[None]:
    token = _CURRENT.set(request)
    try:
        yield
    finally:
        _CURRENT.reset(token)


# In `extra_args`, which vLLM may log. They hold no secret.
_SEEN = "starsd_seen"
_UNSTORED = "starsd_unstored"
_UNKNOWN_ROUTE = "starsd_unknown_route"
# Attributes of `NewRequestData`. They are pickled with the rest, and no `repr` shows them.
_SALT = "starsd_salt"
_AGE = "starsd_age_s"
# In `extra_args` too: a prediction, which is there only where vLLM logs nothing, and before that a
# key to the request that has it. `NewRequestData` gets it as an attribute.
_PREDICTION = "starsd_prediction"
_PREDICTION_KEY = "starsd_prediction_key"
_PREDICTING = weakref.WeakValueDictionary[str, Any]()
# A longer text is refused without being tokenized.
MAX_PREDICTION_CHARS = 8 * prediction.MAX_TOKENS
_OPENAI = "vllm.entrypoints.openai"
_INPUTS = "vllm.v1.engine.input_processor"
# It serves vLLM's gRPC routes, which have none of the private fields.
_GRPC_SERVICER = "smg_grpc_servicer"


class Carried(NamedTuple):
    salt: bytes  # its digest, or empty
    stores: bool
    is_whole: bool  # else it may have a salt or a `store` that we did not see
    prediction: bytes | None  # packed, and empty if it was refused


def carried_by(data: Any) -> Carried:
    """What the wrappers have brought to the worker. `data` is vLLM's NewRequestData."""
    marks = data.sampling_params.extra_args or {}
    salt = getattr(data, _SALT, None)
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
        _wrap("starlette.routing", "Router", "__call__", _reading_body)
        # `vllm run-batch` and Ray Serve make these requests without vLLM's routes.
        for module, name in (
            ("chat_completion.protocol", "ChatCompletionRequest"),
            ("completion.protocol", "CompletionRequest"),
        ):
            _wrap(f"{_OPENAI}.{module}", name, "to_sampling_params", _noting_fields)
        # This one sets `store` to false for everyone, before it makes the sampling parameters.
        _wrap(f"{_OPENAI}.responses.serving", "OpenAIServingResponses", "create_responses", _early)
        _wrap(f"{_OPENAI}.responses.protocol", "ResponsesRequest", "to_sampling_params", _noting)
        # Requests of the offline `LLM` pass through these two as well.
        _wrap(_INPUTS, "InputProcessor", "process_inputs", _tokenizing_prediction)
        _wrap(_INPUTS, "InputProcessor", "assign_request_id", _marking)
    except (ImportError, AttributeError) as error:
        logger.warning("starsd cannot see `store` in this vLLM: %s.", first_line(error))


@functools.cache
def wrap_runner() -> None:
    """A speculator never sees the model runner, which builds its verifier as it loads the model."""
    try:
        _wrap("vllm.v1.worker.gpu.model_runner", "GPUModelRunner", "load_model", _showing_runner)
    except (ImportError, AttributeError) as error:
        logger.warning("starsd cannot verify by equality in this vLLM: %s.", first_line(error))


def replace_rejection_sample(verifier: Any, function: Callable[..., Any]) -> None:
    """Have this one verifier call the function in the place of vLLM's `rejection_sample`.

    It gets a copy of its own method, in which only that name differs. So vLLM still applies the
    sampling parameters and computes the logprobs, and other engines in this process are untouched.
    """
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    # Some targets bring a verifier of their own, which may pass only some batches on to vLLM's.
    if type(verifier) is not RejectionSampler:
        raise TypeError("this target has a verifier of its own")
    stock = RejectionSampler._verify
    ours = types.FunctionType(stock.__code__, stock.__globals__ | {"rejection_sample": function})
    verifier._verify = types.MethodType(ours, verifier)


def restore_rejection_sample(verifier: Any) -> None:
    getattr(verifier, "__dict__", {}).pop("_verify", None)


def _showing_runner(original: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(runner, *args, **kwargs)
    if ours := getattr(runner.speculator, "starsd", None):
        ours.meet_runner(runner)
    return result


def _wrap(module: str, cls: str, method: str, wrapper: Callable[..., Any]) -> None:
    owner = getattr(importlib.import_module(module), cls)
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, method), staticmethod)
    setattr(owner, method, staticmethod(wrapped) if is_static else wrapped)


async def _reading_body(original: Any, router: Any, scope: Any, receive: Any, send: Any) -> None:
    if scope["type"] == "lifespan":
        await original(router, scope, receive, send)
        return
    request = HttpRequest(scope, receive)
    with serving(request):
        await original(router, scope, request.receive, send)


def _note_store(request: Any) -> None:
    if not allows_storing(getattr(request, "store", None)):
        request.vllm_xargs = {**(request.vllm_xargs or {}), _UNSTORED: 1}


def _early(original: Any, server: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    _note_store(request)
    return original(server, request, *args, **kwargs)


def _noting_fields(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    _note_store(request)
    return _noting(original, request, *args, **kwargs)


def _noting(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """A rendering route returns these parameters, so they must carry the body's `store` already."""
    params = original(request, *args, **kwargs)
    marks = dict(params.extra_args or {})
    http = current_request()
    if http and http.forbids_storing(marks):
        marks[_UNSTORED] = 1
    if http and not http.is_known:
        marks[_UNKNOWN_ROUTE] = 1
    if getattr(request, "prediction", None) is not None:
        marks[_PREDICTION_KEY] = secrets.token_hex(16)
        _PREDICTING[marks[_PREDICTION_KEY]] = request
    params.extra_args = marks or None
    return params


def _tokenizing_prediction(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
    """The parameters are a copy, but their `extra_args` may still be the caller's."""
    request = original(processor, *args, **kwargs)
    if params := request.sampling_params:
        marks = dict(params.extra_args or {})
        asking = _PREDICTING.pop(str(marks.pop(_PREDICTION_KEY, "")), None)
        if asking is not None:
            marks[_PREDICTION] = _text_of(asking.prediction)
        if _PREDICTION in marks:
            marks[_PREDICTION] = _tokens_of(marks[_PREDICTION], processor)
        params.extra_args = marks
    return request


def _marking(original: Any, request: Any) -> Any:
    """This runs in the task that serves the request, which `process_inputs` may not."""
    if params := request.sampling_params:
        marks = {**(params.extra_args or {}), _SEEN: 1}
        http = current_request()
        is_unknown = not http.is_known if http else _GRPC_SERVICER in sys.modules
        if is_unknown or _UNKNOWN_ROUTE in marks:
            del marks[_SEEN]
        has_lost_salt = http and http.has_salt and not request.cache_salt
        if has_lost_salt or (http and http.forbids_storing(marks)):
            marks[_UNSTORED] = 1
        params.extra_args = marks
    return original(request)


def _text_of(field: Any) -> str | None:
    """The text of OpenAI's `prediction`, or None if it is malformed. vLLM does not check it."""
    try:
        parts = field["content"]
        return parts if isinstance(parts, str) else "".join(part["text"] for part in parts)
    except (TypeError, LookupError):
        return None


def _tokens_of(given: Any, processor: Any) -> bytes:
    """Pack a prediction that is a text or token ids. Empty means that it is refused."""
    if isinstance(given, str):
        if len(given) > MAX_PREDICTION_CHARS:
            return b""
        encode = functools.partial(_encode, processor)
        try:
            given = prediction.in_both_line_endings(given, encode)
        except Exception:  # there may be no tokenizer, and half a surrogate pair fails in one
            return b""
    return prediction.packed(given, processor.model_config.get_vocab_size())


def _encode(processor: Any, text: str) -> list[int]:
    return list(processor.tokenizer.encode(text, add_special_tokens=False))
