"""The file in `--state-dir` that holds the memory's text.

It is a gzip stream, for the sake of its checksum, of MessagePack maps: a `_Header`, and then a
`_Batch` after another. A `Key` is an array, whose names are 10-byte BLAKE2b digests. Times are Unix
times, and tokens are little-endian uint32.
"""

from __future__ import annotations

import contextlib
import fcntl
import gzip
import hashlib
import json
import logging
import math
import os
import re
import time
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, Final, Literal, NamedTuple

import msgpack
import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from starsd_vllm.errors import StarSDError
from starsd_vllm.memory.erasures import Erasure, KnownFolder
from starsd_vllm.memory.scopes import Key
from starsd_vllm.protocol.chunks import Age, AnswerId, Chunk, id_by_text
from starsd_vllm.protocol.messages import FOLDER_ID_BYTES, Length, Pauses, Time
from starsd_vllm.protocol.scopes import CONTEXT_LEN, digest
from starsd_vllm.protocol.tokens import TOKEN_BYTES

logger = logging.getLogger(__name__)


FORMAT_VERSION = 3
FILE_NAME = "memory.gz"
ADAPTER_FORMAT: Final = "starsd-adapter"
# The folder may hold other people's files too.
_OUR_NAMES = re.compile(
    r"memory\.gz\.damaged-\d+|(?:(?:[0-9a-f]{20})?-){3}[0-9a-f]{20}\.safetensors(?:\.damaged-\d+)?"
)
# The thread that saves lets the service's loop run between two batches.
_BATCH_PIECES = 256


class Contents(NamedTuple):
    texts: list[tuple[Key, list[Chunk]]]
    erasures: list[Erasure]
    # These are as in `Memory`.
    keyed: dict[str, bytes]
    pauses: dict[str, Pauses]
    names: list[str]
    folders: list[KnownFolder]
    capacity: int  # the `--memory-tokens` under which it was saved, or 0 if that is not known

    def newest_time(self) -> float:
        times = [chunk.time for _, chunks in self.texts for chunk in chunks]
        times += [erasure.heard_at for erasure in self.erasures]
        return max(times, default=-math.inf)

    def set_back(self, seconds: float) -> Contents:
        """The same, with every time that much earlier. Times are never set forward."""
        if seconds <= 0:
            return self
        return self._replace(
            texts=[
                (key, [replace(chunk, time=chunk.time - seconds) for chunk in chunks])
                for key, chunks in self.texts
            ],
            erasures=[each._replace(heard_at=each.heard_at - seconds) for each in self.erasures],
            folders=[each._replace(time=each.time - seconds) for each in self.folders],
        )


class _Header(Struct):
    format: Literal["starsd-memory"]
    version: int
    # Version 1 has none of these, and its scopes have no salts. Its `erasures` are not read: each
    # replica had its own time for an erasure, so as orders they would erase each other.
    orders: list[Erasure] = msgspec.field(default_factory=list, name="generations")
    keyed: dict[str, bytes] = {}
    pauses: dict[str, Pauses] = {}
    names: list[str] = []
    # These two are there from version 3 on.
    folders: list[KnownFolder] = []
    capacity: int = 0


class _Piece(Struct, array_like=True, gc=False):
    """Its leading tokens only lead into it, and the next is token number `start` of the answer.

    Version 1 has only the first two fields, and 16 leading tokens, where 2**20 - 1 stands for none.
    """

    time: Time
    tokens: bytes
    answer: AnswerId | None = None
    start: Length = 0
    num_leading: Annotated[int, Meta(ge=0, le=CONTEXT_LEN)] = CONTEXT_LEN
    age_at_load_s: Age | None = None  # from version 3 on


class _Batch(Struct):
    scope: Key
    pieces: list[_Piece]


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).expanduser()
        self._path = self.folder / FILE_NAME
        self.adapters = self.folder / "adapters"
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = private(self.folder / "lock", os.O_RDWR | os.O_CREAT)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for path in (unfinished(self._path), *self.adapters.glob("*.new")):
                    path.unlink(missing_ok=True)
            except OSError:
                self.close()
                raise
        except BlockingIOError:
            raise StarSDError(
                f"another service is using --state-dir {folder}. Give each one its own."
            ) from None
        except OSError as error:
            raise StarSDError(f"cannot use --state-dir {folder}: {error.strerror}.") from None

    def close(self) -> None:
        os.close(self._lock)

    def read(self) -> Contents:
        try:
            return self._read()
        except FileNotFoundError:
            pass
        except (
            gzip.BadGzipFile,
            EOFError,
            zlib.error,
            ValueError,
            TypeError,
            msgspec.MsgspecError,
        ):
            aside = set_aside(self._path)
            logger.warning(
                "%s is damaged, so it is set aside as %s. The memory starts empty.",
                self._path,
                aside.name,
            )
        except OSError as error:
            raise StarSDError(f"cannot read {self._path}: {error.strerror}.") from None
        return Contents([], [], {}, {}, [], [], 0)

    def write(self, contents: Contents) -> None:
        with (
            replacing(self._path) as file,
            gzip.GzipFile(fileobj=file, mode="wb", compresslevel=0) as stream,
        ):
            header = _Header("starsd-memory", FORMAT_VERSION, *contents[1:])
            stream.write(msgspec.msgpack.encode(header))
            for key, chunks in contents.texts:
                for at in range(0, len(chunks), _BATCH_PIECES):
                    pieces = [
                        _Piece(c.time, c.tokens, c.answer, c.start, c.num_leading, c.age_at_load_s)
                        for c in chunks[at : at + _BATCH_PIECES]
                    ]
                    stream.write(msgspec.msgpack.encode(_Batch(key, pieces)))

    @property
    def identity(self) -> bytes:
        """It stays the same across restarts, but a copy of the folder has another.

        The lock file is made once and never written, so its inode and its time tell it apart.
        """
        status = os.fstat(self._lock)
        made = f"{status.st_ino} {status.st_mtime_ns}".encode()
        return hashlib.blake2b(made, digest_size=FOLDER_ID_BYTES).digest()

    def adapter_path(self, key: Key, rest: str) -> Path:
        """Its name says whose it is, so that `erase` need not open it."""
        names = digest(key.tenant).hex(), key.name.hex(), key.narrowed.hex(), rest
        return self.adapters / "-".join(names)

    def erase(self, names: Collection[tuple[str, bytes | None]]) -> None:
        """Delete each tenant's adapters of that name, or all of them for None.

        Damaged memories go too, since they may hold anybody's text.
        """
        for path in self.adapters.glob("*-*-*-*"):
            tenant, *own = path.name.split("-")[:3]
            if any(
                digest(whose).hex() == tenant and (name is None or name.hex() in own)
                for whose, name in names
            ):
                path.unlink()
        if names:
            for path in self.folder.glob(f"{FILE_NAME}.damaged-*"):
                path.unlink()
            for folder in filter(Path.exists, (self.adapters, self.folder)):
                sync_folder(folder)

    def expire(self, oldest: float) -> None:
        """Delete the adapters that have learned from older text, and files of no known age."""
        for path in (*self.folder.glob(f"{FILE_NAME}.damaged-*"), *self.adapters.glob("*")):
            try:
                if _oldest_text(path) < oldest:
                    path.unlink()
                    logger.info("Deleted %s, which may be older than --memory-max-age.", path)
            except OSError as error:
                logger.error("%s may be too old, and cannot be deleted: %s.", path, error.strerror)

    def _read(self) -> Contents:
        unpacker = msgpack.Unpacker(max_buffer_size=0)
        unpacker.feed(gzip.decompress(self._path.read_bytes()))
        first = next(unpacker, None)
        if isinstance(first, dict) and first.get("version", 0) > FORMAT_VERSION:
            raise StarSDError(
                f"{self._path} has format version {first['version']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade, or name another --state-dir."
            )
        header = msgspec.convert(first, _Header)
        texts = dict[Key, list[Chunk]]()
        seen = Counter[bytes]()
        for batch in (msgspec.convert(each, _Batch) for each in unpacker):
            chunks = texts.setdefault(batch.scope, [])
            owner = batch.scope.owner
            for p in batch.pieces:
                answer = id_by_text(owner, p.tokens, seen) if p.answer is None else p.answer
                chunk = Chunk(answer, p.start, p.num_leading, p.tokens, p.time, owner)
                chunk.age_at_load_s = p.age_at_load_s
                if len(p.tokens) % TOKEN_BYTES or chunk.size <= 0:
                    raise ValueError
                chunks += chunk.split()
        return Contents(
            list(texts.items()),
            header.orders,
            header.keyed,
            header.pauses,
            header.names,
            header.folders,
            header.capacity,
        )


def _oldest_text(path: Path) -> float:
    """The time of what a file has learned from: any time if it is damaged, and none if not ours.

    It reads an adapter's JSON header, since a memory-only service has no `safetensors`. Version 1
    has only the time of the adapter's trial.
    """
    if path.suffix == ".safetensors":
        with path.open("rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
            size = int.from_bytes(file.read(8), "little")
            metadata = dict(json.loads(file.read(min(size, 1 << 20)))["__metadata__"])
            if metadata["format"] == ADAPTER_FORMAT:
                return float(metadata.get("learned_since") or metadata["time"])
    return -math.inf if _OUR_NAMES.fullmatch(path.name) else math.inf


def private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def unfinished(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Only its owner can read it, and the old file stays until the new one is whole on disk."""
    try:
        with open(unfinished(path), "wb", opener=private) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished(path).replace(path)
    finally:
        unfinished(path).unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def set_aside(damaged: Path) -> Path:
    return damaged.rename(f"{damaged}.damaged-{time.time_ns()}")
