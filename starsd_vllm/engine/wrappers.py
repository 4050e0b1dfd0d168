"""The only places where we wrap vLLM's code. Only an engine that has selected us gets them.

Most wrappers bring a request's `cache_salt`, `store` and `prediction` to the worker, which none of
vLLM's extension points does. A request passes them in this order:

1. In the API server, `HttpRequest` reads the private fields from the request's body as it arrives.
   It must, because each route parses its body into a class of its own, which drops the fields that
   it does not know.
2. Where vLLM makes the sampling parameters and processes the inputs, we record what we have seen as
   *marks* in `extra_args`, which travel with the request. A prediction is tokenized there too.
3. In the scheduler, we attach the salt's digest, the request's age and its prediction to the
   `NewRequestData` that goes to the worker.
4. In the worker, `request_fields` and `age_of` read all of that.

These wrappers fail closed: the frontend's and the scheduler's each leave a sign on the request, and
the answer of a request that lacks either is not stored, unless `scope_all_requests` is set. A route
that is not in `KNOWN_ROUTES` gets no such sign, since it may have ways to ask for privacy that we
do not know.

The remaining wrappers, at the end of this module, put our verification into an engine's verifier.
`verification.py` checks that they worked.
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
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import msgspec

from starsd_vllm.drafting import prediction
from starsd_vllm.errors import first_line
from starsd_vllm.protocol.scopes import salt_digest

logger = logging.getLogger(__name__)

# The routes whose answers may be added to a scope.
KNOWN_ROUTES = frozenset(
    {
        "/v1/chat/completions",
        "/v1/chat/completions/batch",
        "/v1/completions",
        "/v1/messages",
        "/v1/responses",
        "/invocations",
        "/inference/v1/generate",
        # These routes return the body of a request to /inference/v1/generate.
        "/v1/chat/completions/render",
        "/v1/completions/render",
        "/v1/messages/render",
        "/v1/responses/render",
    }
)
# A prediction whose text is longer than this is refused without being tokenized.
MAX_PREDICTION_CHARS = 8 * prediction.MAX_TOKENS

# The keys that a user can put in `vllm_xargs`.
_OUR_XARGS = ("starsd", "starsd_scope")

# Our marks in `extra_args`. vLLM may log them, so they hold no secret.
_SEEN = "starsd_seen"  # The frontend has looked for the private fields.
_UNSTORED = "starsd_unstored"  # The answer must not be stored.
_UNKNOWN_ROUTE = "starsd_unknown_route"  # The parameters were made on a route that is not listed.

# Our attributes of `NewRequestData`. They are pickled with the rest, and no `repr` shows them.
_SALT = "starsd_salt"
_AGE = "starsd_age_s"

# A prediction must not be logged, so it changes its form on the way. While vLLM may log the
# sampling parameters, `extra_args` has only a random key into `_REQUESTS_WITH_PREDICTIONS`. From
# the input processor to the scheduler, it has the packed tokens. `NewRequestData` then has those as
# an attribute.
_PREDICTION_KEY = "starsd_prediction_key"
_PREDICTION = "starsd_prediction"
_REQUESTS_WITH_PREDICTIONS = weakref.WeakValueDictionary[str, Any]()

_OPENAI = "vllm.entrypoints.openai"
_INPUTS = "vllm.v1.engine.input_processor"
# This package serves vLLM's gRPC routes, which have none of the private fields.
_GRPC_SERVICER = "smg_grpc_servicer"


def _wrap(module: str, cls: str, method: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method with `wrapper`, which gets the original and then the call's arguments."""
    owner = getattr(importlib.import_module(module), cls)
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, method), staticmethod)
    setattr(owner, method, staticmethod(wrapped) if is_static else wrapped)


# The API server: reading a request's body.

Receive = Callable[[], Awaitable[dict[str, Any]]]  # ASGI's `receive`.


class _PrivateFields(msgspec.Struct):
    """The fields of a request's body that say who may see its answer."""

    store: Any = None
    cache_salt: Any = None
    vllm_xargs: dict[str, Any] | None = None


_DECODER = msgspec.json.Decoder(_PrivateFields)


def _allows_storing(store: object) -> bool:
    """vLLM does not validate a chat's `store`, so any value but null or true counts as false."""
    return store in (None, True)


class HttpRequest:
    """One HTTP request, whose private fields we read as vLLM receives its body."""

    def __init__(self, scope: Mapping[str, Any], receive: Receive) -> None:
        """`scope` and `receive` are ASGI's."""
        root_path = scope.get("root_path", "").rstrip("/")
        path = scope.get("path", "").removeprefix(root_path)
        self.is_known = scope["type"] == "http" and path in KNOWN_ROUTES
        self._receive = receive
        self._parts: list[bytes] = []
        self._fields: _PrivateFields | None = None  # None until the whole body has been parsed.

    async def receive(self) -> dict[str, Any]:
        """Stand in for ASGI's `receive`, and pass each message on unchanged."""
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
        """Whether the body is a reason not to store the answer.

        It is if its `store` says so, if we could not parse it, or if it has one of our `vllm_xargs`
        that the route has dropped from `extra_args`. The body of an unknown route is never read.
        """
        if self._fields is None:
            return self.is_known
        sent = self._fields.vllm_xargs or {}
        is_dropped = any(name in sent and name not in extra_args for name in _OUR_XARGS)
        return is_dropped or not _allows_storing(self._fields.store)

    @property
    def has_salt(self) -> bool:
        return bool(self._fields and self._fields.cache_salt)


# The HTTP request that the current task is serving. It is None where a program calls vLLM directly.
_HTTP_REQUEST: ContextVar[HttpRequest | None] = ContextVar("starsd_http_request", default=None)


async def _watch_body(original: Any, router: Any, scope: Any, receive: Any, send: Any) -> None:
    """Wraps Starlette's router, so that each request's body passes through an `HttpRequest`."""
    if scope["type"] == "lifespan":
        await original(router, scope, receive, send)
        return
    request = HttpRequest(scope, receive)
    token = _HTTP_REQUEST.set(request)
    try:
        await original(router, scope, request.receive, send)
    finally:
        _HTTP_REQUEST.reset(token)


# The frontend: marking a request's sampling parameters.


@functools.cache  # The cache makes it wrap only once in a process.
def wrap_frontend() -> None:
    """Wrap the frontend, which alone sees `store` and `prediction`.

    The wrapper that sets `_SEEN` is installed last. So if an earlier one cannot be installed, no
    request gets that mark.
    """
    try:
        _wrap("starlette.routing", "Router", "__call__", _watch_body)
        # `vllm run-batch` and Ray Serve make these requests without going through vLLM's routes.
        for module, name in (
            ("chat_completion.protocol", "ChatCompletionRequest"),
            ("completion.protocol", "CompletionRequest"),
        ):
            _wrap(f"{_OPENAI}.{module}", name, "to_sampling_params", _mark_store_and_params)
        # `create_responses` sets `store` to false for everyone before it makes the sampling
        # parameters, so we must read the user's value first.
        responses = f"{_OPENAI}.responses"
        _wrap(f"{responses}.serving", "OpenAIServingResponses", "create_responses", _mark_store)
        _wrap(f"{responses}.protocol", "ResponsesRequest", "to_sampling_params", _mark_params)
        # Requests of the offline `LLM` pass through these two methods as well.
        _wrap(_INPUTS, "InputProcessor", "process_inputs", _tokenize_prediction)
        _wrap(_INPUTS, "InputProcessor", "assign_request_id", _mark_seen)
    except (ImportError, AttributeError) as error:
        logger.warning("starsd cannot see `store` in this vLLM: %s.", first_line(error))


def _copy_store_to_xargs(request: Any) -> None:
    """If a parsed request forbids storing, say so in `vllm_xargs`, which become `extra_args`."""
    if not _allows_storing(getattr(request, "store", None)):
        request.vllm_xargs = {**(request.vllm_xargs or {}), _UNSTORED: 1}


def _mark_store(original: Any, server: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    _copy_store_to_xargs(request)
    return original(server, request, *args, **kwargs)


def _mark_store_and_params(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    _copy_store_to_xargs(request)
    return _mark_params(original, request, *args, **kwargs)


def _mark_params(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `to_sampling_params`, to mark what the HTTP request and its prediction say.

    A rendering route returns these parameters to its caller, who sends them in a later request. So
    they must have the marks for this body already, without waiting for `_mark_seen`.
    """
    params = original(request, *args, **kwargs)
    marks = dict(params.extra_args or {})
    http = _HTTP_REQUEST.get()
    if http and http.forbids_storing(marks):
        marks[_UNSTORED] = 1
    if http and not http.is_known:
        marks[_UNKNOWN_ROUTE] = 1
    if getattr(request, "prediction", None) is not None:
        key = secrets.token_hex(16)
        marks[_PREDICTION_KEY] = key
        _REQUESTS_WITH_PREDICTIONS[key] = request
    params.extra_args = marks or None
    return params


def _tokenize_prediction(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `process_inputs`, to put a prediction's packed tokens in `extra_args`.

    The prediction comes from an API request, by its key, or a caller has put it in `extra_args`.
    """
    request = original(processor, *args, **kwargs)
    params = request.sampling_params
    if params:
        # vLLM has copied the parameters, but their `extra_args` may still be the caller's dict.
        marks = dict(params.extra_args or {})
        key = str(marks.pop(_PREDICTION_KEY, ""))
        api_request = _REQUESTS_WITH_PREDICTIONS.pop(key, None)
        if api_request is not None:
            marks[_PREDICTION] = _prediction_text(api_request.prediction)
        if _PREDICTION in marks:
            marks[_PREDICTION] = _packed_prediction(marks[_PREDICTION], processor)
        params.extra_args = marks
    return request


def _prediction_text(field: Any) -> str | None:
    """Return the text of OpenAI's `prediction`, or None if it is malformed. vLLM never checks."""
    try:
        parts = field["content"]
        return parts if isinstance(parts, str) else "".join(part["text"] for part in parts)
    except (TypeError, LookupError):
        return None


def _packed_prediction(given: Any, processor: Any) -> bytes:
    """Pack a prediction that is a text or token ids. An empty result means that it is refused."""

    def encode(text: str) -> list[int]:
        return list(processor.tokenizer.encode(text, add_special_tokens=False))

    if isinstance(given, str):
        if len(given) > MAX_PREDICTION_CHARS:
            return b""
        try:
            given = prediction.in_both_line_endings(given, encode)
        except Exception:  # There may be no tokenizer, or it may fail on half a surrogate pair.
            return b""
    return prediction.packed(given, processor.model_config.get_vocab_size())


def _mark_seen(original: Any, request: Any) -> Any:
    """Wraps `assign_request_id`, to mark a request whose private fields we have looked for.

    That method runs in the task that serves the HTTP request, whereas `process_inputs` may not.
    """
    params = request.sampling_params
    if params:
        marks = {**(params.extra_args or {}), _SEEN: 1}
        http = _HTTP_REQUEST.get()
        # With no HTTP request, the caller is a Python program, unless this process serves gRPC.
        is_unknown = not http.is_known if http else _GRPC_SERVICER in sys.modules
        if is_unknown or _UNKNOWN_ROUTE in marks:
            del marks[_SEEN]
        if http:
            has_lost_salt = http.has_salt and not request.cache_salt
            if has_lost_salt or http.forbids_storing(marks):
                marks[_UNSTORED] = 1
        params.extra_args = marks
    return original(request)


# The scheduler: adding to what the worker gets.


@functools.cache
def wrap_scheduler() -> None:
    """Attach each request's salt, age and prediction to its `NewRequestData`.

    The scheduler has the salt, whichever frontend the request came through. It also knows how long
    the request has queued, which tells whether the request came before a `forget`.
    """
    from vllm.v1.core.sched.output import NewRequestData

    from_request = NewRequestData.from_request.__func__

    @functools.wraps(from_request)
    def with_our_fields(cls: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        data = from_request(cls, request, *args, **kwargs)
        # If this vLLM keeps the salt in some other way, `_SALT` stays unset, which fails closed.
        salt = getattr(request, "cache_salt", ...)
        if isinstance(salt, str | None):
            setattr(data, _SALT, salt_digest(salt))
        setattr(data, _AGE, max(time.time() - getattr(request, "arrival_time", 0), 0.0))
        _move_prediction_to_attribute(data)
        return data

    NewRequestData.from_request = classmethod(with_our_fields)


def _move_prediction_to_attribute(data: Any) -> None:
    """Take a prediction out of the sampling parameters, since vLLM logs those after a crash."""
    marks = getattr(data.sampling_params, "extra_args", None) or {}
    if _PREDICTION not in marks:
        return
    # Change only copies, since the scheduler needs the prediction again after a preemption.
    marks = dict(marks)
    tokens = marks.pop(_PREDICTION)
    data.sampling_params = copy.copy(data.sampling_params)
    data.sampling_params.extra_args = marks
    setattr(data, _PREDICTION, tokens if isinstance(tokens, bytes) else b"")


# The worker: reading what the wrappers above have brought.


class RequestFields(NamedTuple):
    """The fields of a request that reach the worker only through our wrappers."""

    salt: bytes  # The digest of its `cache_salt`, or empty if it has none.
    stores: bool  # Whether its answer may be stored.
    is_complete: bool  # If not, the request may have a salt or a `store` that we did not see.
    prediction: bytes | None  # Its packed tokens, which are empty if the prediction was refused.


def request_fields(data: Any) -> RequestFields:
    """Read our fields from vLLM's NewRequestData."""
    marks = data.sampling_params.extra_args or {}
    salt = getattr(data, _SALT, None)
    return RequestFields(
        salt=salt or b"",
        stores=_UNSTORED not in marks,
        is_complete=salt is not None and _SEEN in marks,
        prediction=getattr(data, _PREDICTION, None),
    )


def age_of(data: Any) -> float:
    """Return the seconds from a request's arrival until it was scheduled, or 0 if unknown."""
    return getattr(data, _AGE, 0.0)


# The model runner: putting our verification into its verifier.


@functools.cache
def wrap_runner() -> None:
    """Show our speculator the model runner, once that has loaded the model.

    vLLM never gives a speculator the runner, and the runner builds its verifier in `load_model`.
    """
    try:
        _wrap("vllm.v1.worker.gpu.model_runner", "GPUModelRunner", "load_model", _after_load_model)
    except (ImportError, AttributeError) as error:
        logger.warning("starsd cannot verify by equality in this vLLM: %s.", first_line(error))


def _after_load_model(original: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(runner, *args, **kwargs)
    drafting = getattr(runner.speculator, "starsd", None)
    if drafting:
        drafting.on_model_loaded(runner)
    return result


def replace_rejection_sample(verifier: Any, function: Callable[..., Any]) -> None:
    """Make this one verifier call `function` instead of vLLM's `rejection_sample`.

    The verifier gets a copy of its method `_verify`, in which only that global name differs. So
    vLLM still applies the sampling parameters and computes the logprobs, and other engines in this
    process are untouched.
    """
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    # Some targets bring a verifier of their own, which may pass only some batches on to vLLM's.
    if type(verifier) is not RejectionSampler:
        raise TypeError("this target has a verifier of its own")
    stock = RejectionSampler._verify
    patched = types.FunctionType(stock.__code__, stock.__globals__ | {"rejection_sample": function})
    verifier._verify = types.MethodType(patched, verifier)


def restore_rejection_sample(verifier: Any) -> None:
    """Undo `replace_rejection_sample`, if it has changed this verifier."""
    getattr(verifier, "__dict__", {}).pop("_verify", None)
