"""Which of vLLM's HTTP routes may add to a scope, and what each request's body asks for.

A route turns its body into a class of its own, which drops the fields that it does not know. So we
read the private fields from the body itself, as it arrives. A route that is not listed here keeps
nothing, since it may have ways to ask for privacy that we do not know.
"""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import msgspec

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
