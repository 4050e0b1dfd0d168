"""Messages to and from MessagePack frames."""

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

# A frame of empty arrays would unpack to 60 times its size. Real messages stay far below this.
MAX_ITEMS = 64 * MAX_SESSIONS_PER_ENGINE

# By `type`. msgspec would inspect a union anew for every message.
_FROM_ENGINE, _FROM_SERVICE = (
    {kind.__struct_config__.tag: kind for kind in get_args(union)}
    for union in (EngineMessage, ServiceMessage)
)


class ProtocolError(Exception):
    """The peer's mistake. The text never quotes what it sent."""


class VersionError(ProtocolError):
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
        data = msgpack.unpackb(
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
    name = data.get("type") if isinstance(data, dict) else None
    if not (isinstance(name, str) and name in kinds):
        raise ProtocolError("a message has no known type")
    if "version" in kinds[name].__struct_fields__ and data.get("version") != VERSION:
        raise VersionError
    try:
        return msgspec.convert(data, kinds[name], builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        _, found, path = str(error).rpartition(" - at ")
        where = f" at {path[:60]}" if found else ""
        raise ProtocolError(f"a message has a missing or invalid field{where}") from None
