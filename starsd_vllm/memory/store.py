"""A replica's `--state-dir`, and the format of the file that holds its shared answers.

The folder has:

    lock        an empty file, which one service at a time locks, and which identifies the folder
    memory.gz   the answers, the orders to forget or pause, and the rest of `Contents`
    adapters/   the adapters from `--learn`, whose format is in `learning/files.py`

A file is written as NAME.new and then renamed, so a crash leaves the old one whole. A file that
cannot be parsed is renamed to NAME.damaged-TIME.

`memory.gz` is a gzip stream, for the sake of its checksum, and is not compressed. It holds
MessagePack maps: a `_Header`, and then any number of `_Batch`es. The names of those two structs'
fields are the maps' keys. A `_Piece`, a `Key` and the other tuples are arrays, so the order of
their fields is part of the format. Names in a `Key` are 10-byte BLAKE2b digests. Times are Unix
times, and tokens are little-endian uint32. Files of all earlier versions can be read.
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
from collections.abc import Collection, Iterable, Iterator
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
# Matches a damaged `memory.gz`, and an adapter's file whether damaged or not. The folder may hold
# other people's files too, which must never be deleted.
_OUR_NAMES = re.compile(
    r"memory\.gz\.damaged-\d+|(?:(?:[0-9a-f]{20})?-){3}[0-9a-f]{20}\.safetensors(?:\.damaged-\d+)?"
)
# A batch has at most this many pieces. The saving thread lets the service's loop run between two.
_BATCH_PIECES = 256


class Contents(NamedTuple):
    """All that `memory.gz` holds."""

    texts: list[tuple[Key, list[Chunk]]]
    erasures: list[Erasure]
    keyed: dict[str, bytes]  # as in `Memory`
    pauses: dict[str, Pauses]  # as in `Memory`
    names: list[str]  # of the outer scopes, whose keys have only digests
    folders: list[KnownFolder]
    capacity: int  # the `--memory-tokens` under which it was saved, or 0 if that is not known

    def newest_time(self) -> float:
        """The latest time of any text or order."""
        times = [chunk.time for _, chunks in self.texts for chunk in chunks]
        times += [erasure.heard_at for erasure in self.erasures]
        return max(times, default=-math.inf)

    def set_back(self, seconds: float) -> Contents:
        """A copy with every time that much earlier. Times are never set forward."""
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
    """The file's first map. It has everything of `Contents` but the text."""

    format: Literal["starsd-memory"]
    version: int
    # Version 1 has none of the following fields, and its scopes have no salts. Its `erasures` are
    # not read: each replica had its own time for an erasure, so as orders they would erase each
    # other. The orders to forget are stored under the key "generations".
    orders: list[Erasure] = msgspec.field(default_factory=list, name="generations")
    keyed: dict[str, bytes] = {}
    pauses: dict[str, Pauses] = {}
    names: list[str] = []
    # These two are there from version 3 on.
    folders: list[KnownFolder] = []
    capacity: int = 0


class _Piece(Struct, array_like=True, gc=False):
    """A `Chunk` without its owner, which is in its batch's key.

    The first `num_leading` tokens are only context, and the next is token `start` of the answer.
    Version 1 has only the first two fields, and 16 leading tokens, where 2**20 - 1 stands for none.
    """

    time: Time
    tokens: bytes
    answer: AnswerId | None = None
    start: Length = 0
    num_leading: Annotated[int, Meta(ge=0, le=CONTEXT_LEN)] = CONTEXT_LEN
    age_at_load_s: Age | None = None  # from version 3 on


class _Batch(Struct):
    """Some of one scope's text. A scope may have many batches."""

    scope: Key
    pieces: list[_Piece]


class Store:
    """A state folder, which this process has locked until `close`."""

    def __init__(self, folder: str) -> None:
        """Make and lock the folder, and delete any files that a crash has left half written."""
        self.folder = Path(folder).expanduser()
        self._path = self.folder / FILE_NAME
        self.adapters = self.folder / "adapters"
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = _open_private(self.folder / "lock", os.O_RDWR | os.O_CREAT)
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
        """What was last saved. That is nothing if the file is missing or damaged."""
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
        return Contents(
            texts=[], erasures=[], keyed={}, pauses={}, names=[], folders=[], capacity=0
        )

    def write(self, contents: Contents) -> None:
        with (
            replacing(self._path) as file,
            gzip.GzipFile(fileobj=file, mode="wb", compresslevel=0) as stream,
        ):
            header = _Header(
                format="starsd-memory",
                version=FORMAT_VERSION,
                orders=contents.erasures,
                keyed=contents.keyed,
                pauses=contents.pauses,
                names=contents.names,
                folders=contents.folders,
                capacity=contents.capacity,
            )
            stream.write(msgspec.msgpack.encode(header))
            for key, chunks in contents.texts:
                for first in range(0, len(chunks), _BATCH_PIECES):
                    pieces = [
                        _Piece(c.time, c.tokens, c.answer, c.start, c.num_leading, c.age_at_load_s)
                        for c in chunks[first : first + _BATCH_PIECES]
                    ]
                    stream.write(msgspec.msgpack.encode(_Batch(key, pieces)))

    @property
    def identity(self) -> bytes:
        """The folder's id. It stays the same across restarts, but a copy of the folder has another.

        The id comes from the inode and the time of the lock file, which is never written.
        """
        status = os.fstat(self._lock)
        made = f"{status.st_ino} {status.st_mtime_ns}".encode()
        return hashlib.blake2b(made, digest_size=FOLDER_ID_BYTES).digest()

    def adapter_path(self, key: Key, rest: str) -> Path:
        """The path of an adapter's file. Its name says whose it is, so `erase` need not open it."""
        names = digest(key.tenant).hex(), key.name.hex(), key.narrowed.hex(), rest
        return self.adapters / "-".join(names)

    def erase(self, names: Collection[tuple[str, bytes | None]]) -> None:
        """Delete the adapters of each tenant and name. A name of None stands for all of them.

        Damaged copies of `memory.gz` go too, since they may hold anybody's text. The text in
        `memory.gz` itself goes with the next `write`.
        """
        for path in self.adapters.glob("*-*-*-*"):
            file_tenant, *file_names = path.name.split("-")[:3]  # as in `adapter_path`
            if any(
                digest(tenant).hex() == file_tenant and (name is None or name.hex() in file_names)
                for tenant, name in names
            ):
                path.unlink()
        if names:
            for path in self.folder.glob(f"{FILE_NAME}.damaged-*"):
                path.unlink()
            for folder in filter(Path.exists, (self.adapters, self.folder)):
                sync_folder(folder)

    def expire(self, oldest: float) -> None:
        """Delete the adapters that have learned from text before `oldest`, and damaged files."""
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
        batches = (msgspec.convert(each, _Batch) for each in unpacker)
        return Contents(
            texts=_texts_of(batches),
            erasures=header.orders,
            keyed=header.keyed,
            pauses=header.pauses,
            names=header.names,
            folders=header.folders,
            capacity=header.capacity,
        )


def _texts_of(batches: Iterable[_Batch]) -> list[tuple[Key, list[Chunk]]]:
    """Each scope's chunks. Raises ValueError if a piece is malformed."""
    texts: dict[Key, list[Chunk]] = {}
    seen = Counter[bytes]()
    for batch in batches:
        chunks = texts.setdefault(batch.scope, [])
        owner = batch.scope.owner
        for piece in batch.pieces:
            answer = piece.answer
            if answer is None:  # Version 1 has no ids.
                answer = id_by_text(owner, piece.tokens, seen)
            chunk = Chunk(answer, piece.start, piece.num_leading, piece.tokens, piece.time, owner)
            chunk.age_at_load_s = piece.age_at_load_s
            if len(piece.tokens) % TOKEN_BYTES or chunk.size <= 0:
                raise ValueError
            chunks += chunk.split()
    return list(texts.items())


def _oldest_text(path: Path) -> float:
    """The time of the oldest text that may have shaped this file.

    That is -inf for a damaged file of ours, so that it always expires, and inf for a file that is
    not ours, so that it never does. An adapter's JSON header is parsed here, since a memory-only
    service has no `safetensors`. An adapter of version 1 has only the time of its trial.
    """
    if path.suffix == ".safetensors":
        with path.open("rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
            size = int.from_bytes(file.read(8), "little")
            metadata = dict(json.loads(file.read(min(size, 1 << 20)))["__metadata__"])
            if metadata["format"] == ADAPTER_FORMAT:
                return float(metadata.get("learned_since") or metadata["time"])
    return -math.inf if _OUR_NAMES.fullmatch(path.name) else math.inf


def _open_private(path: str | Path, flags: int) -> int:
    """Open a file like `os.open`. If it is new, only its owner may read or write it."""
    return os.open(path, flags, 0o600)


def unfinished(path: Path) -> Path:
    """The name under which a file's next version is written."""
    return path.with_name(f"{path.name}.new")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a private file that replaces `path`, but only once it is whole on the disk."""
    try:
        with open(unfinished(path), "wb", opener=_open_private) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished(path).replace(path)
    finally:
        unfinished(path).unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Make the renames and deletions in this folder survive a crash."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def set_aside(damaged: Path) -> Path:
    """Rename a damaged file so that it is not overwritten, and return its new path."""
    return damaged.rename(f"{damaged}.damaged-{time.time_ns()}")
