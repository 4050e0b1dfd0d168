"""Encodes messages as MessagePack frames, and decodes them.

A peer is not trusted, so decoding bounds the memory that a frame can take, and checks every field
against its declaration in `messages.py`.
"""

from __future__ import annotations

from typing import Any, cast, get_args

import msgpack
import msgspec

from starsd_vllm.protocol.messages import (
    MAX_FRAME_BYTES,
    MAX_SESSIONS_PER_ENGINE,
    VERSION,
    EngineMessage,
    ServiceMessage,
)

# The most items that all of a frame's arrays and maps may have together. Without this limit, a
# frame of empty arrays would unpack to 60 times its size. Real messages stay far below it.
MAX_ITEMS = 64 * MAX_SESSIONS_PER_ENGINE


def _classes_by_tag(union: Any) -> dict[str, Any]:
    return {kind.__struct_config__.tag: kind for kind in get_args(union)}


# We look up a message's class ourselves, because msgspec would inspect a union for every message.
_FROM_ENGINE = _classes_by_tag(EngineMessage)
_FROM_SERVICE = _classes_by_tag(ServiceMessage)


class ProtocolError(Exception):
    """The peer has broken the protocol. The error's text never quotes what the peer sent."""


class VersionError(ProtocolError):
    """The peer has another protocol VERSION."""

    def __init__(self) -> None:
        super().__init__(
            "the two ends run different releases of starsd-vllm, which do not work together. "
            "Install the same one on both"
        )


def encode(message: EngineMessage | ServiceMessage) -> bytes:
    return msgspec.msgpack.encode(message)


def decode_from_engine(frame: bytes) -> EngineMessage:
    return cast(EngineMessage, _decode(frame, _FROM_ENGINE))


def decode_from_service(frame: bytes) -> ServiceMessage:
    return cast(ServiceMessage, _decode(frame, _FROM_SERVICE))


def _decode(frame: bytes, kinds: dict[str, Any]) -> Any:
    """Decode a message of one of these classes, which are by tag, or raise ProtocolError."""
    data = _unpack(frame)
    tag = data.get("type") if isinstance(data, dict) else None
    if not (isinstance(tag, str) and tag in kinds):
        raise ProtocolError("a message has no known type")
    kind = kinds[tag]
    # The version is checked first, since another version's fields may not fit this one's class.
    if "version" in kind.__struct_fields__ and data.get("version") != VERSION:
        raise VersionError
    try:
        return msgspec.convert(data, kind, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        # msgspec's text may quote a value, so only the field's path is passed on.
        _, has_path, path = str(error).rpartition(" - at ")
        where = f" at {path[:60]}" if has_path else ""
        raise ProtocolError(f"a message has a missing or invalid field{where}") from None


def _unpack(frame: bytes) -> Any:
    """Unpack a frame into lists, dictionaries and plain values, within the limits on size."""
    if len(frame) > MAX_FRAME_BYTES:
        raise ProtocolError(f"a frame exceeds {MAX_FRAME_BYTES} bytes")
    num_items = 0

    def count(container: Any) -> Any:
        nonlocal num_items
        num_items += len(container)
        if num_items > MAX_ITEMS:
            raise ProtocolError(f"a frame has more than {MAX_ITEMS} items")
        return container

    # An item takes a byte at least, so small frames need no counting.
    hook = count if len(frame) > MAX_ITEMS else None
    try:
        return msgpack.unpackb(
            frame,
            max_array_len=MAX_SESSIONS_PER_ENGINE,
            max_map_len=64,
            max_str_len=1 << 16,
            max_ext_len=0,
            list_hook=hook,
            object_hook=hook,
        )
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ProtocolError("a frame is not MessagePack, or exceeds the limits on size") from None
