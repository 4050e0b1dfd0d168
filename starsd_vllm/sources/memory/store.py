"""The file in `--state-dir` that holds the memory's text. The counts are rebuilt from it.

It is a gzip stream, for the sake of its checksum, of MessagePack objects: a header, and then
batches of one scope's pieces. docs/memory.md describes them.
"""

from __future__ import annotations

import fcntl
import gzip
import logging
import os
import zlib
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgpack
import msgspec
from msgspec import Meta, Struct

from starsd_vllm.errors import StarSDError
from starsd_vllm.protocol.scopes import CONTEXT_LEN, digest
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.sources.durable import private, replacing, set_aside, sync_folder, unfinished
from starsd_vllm.sources.memory.archive import Piece
from starsd_vllm.sources.scopes import Key

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE_NAME = "memory.gz"
# The thread that saves lets the service's loop run between two batches.
_BATCH_PIECES = 256

_Tokens = Annotated[bytes, Meta(min_length=(CONTEXT_LEN + 1) * TOKEN_BYTES)]


class Contents(NamedTuple):
    texts: list[tuple[Key, list[Piece]]]
    erasures: list[tuple[str, bytes, float]]  # a tenant, a name's digest and a time


class _Header(Struct):
    format: Literal["starsd-memory"]
    version: int
    erasures: list[tuple[str, bytes, float]] = []


class _Batch(Struct):
    scope: Key
    pieces: list[tuple[float, _Tokens]]


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).expanduser()
        self._path, self.adapters = self.folder / FILE_NAME, self.folder / "adapters"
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
        return Contents([], [])

    def write(self, contents: Contents) -> None:
        with (
            replacing(self._path) as file,
            gzip.GzipFile(fileobj=file, mode="wb", compresslevel=0) as stream,
        ):
            header = _Header("starsd-memory", FORMAT_VERSION, contents.erasures)
            stream.write(msgspec.msgpack.encode(header))
            for key, pieces in contents.texts:
                for at in range(0, len(pieces), _BATCH_PIECES):
                    records = [(p.time, p.tokens) for p in pieces[at : at + _BATCH_PIECES]]
                    stream.write(msgspec.msgpack.encode(_Batch(key, records)))

    def add(self, more: Contents) -> None:
        """Write them after what the folder holds."""
        saved = self.read()
        try:
            self.write(Contents(saved.texts + more.texts, saved.erasures))
        except OSError as error:
            raise StarSDError(f"cannot write to {self.folder}: {error.strerror}.") from None

    def adapter_path(self, key: Key, rest: str) -> Path:
        """Its name says whose it is, so that `erase` need not open it."""
        names = digest(key.tenant).hex(), key.name.hex(), key.narrowed.hex(), rest
        return self.adapters / "-".join(names)

    def erase(self, tenant: str, name: bytes) -> None:
        """Delete a scope's adapters, and damaged memories, which may hold anybody's text."""
        adapters = list(self.adapters.glob(f"{digest(tenant).hex()}*-{name.hex()}-*"))
        for path in adapters:
            path.unlink()
        if adapters:
            sync_folder(self.adapters)
        for path in self.folder.glob(f"{FILE_NAME}.damaged-*"):
            path.unlink()

    def _read(self) -> Contents:
        unpacker = msgpack.Unpacker(max_buffer_size=0)
        unpacker.feed(gzip.decompress(self._path.read_bytes()))
        first = next(unpacker, None)
        if isinstance(first, dict) and first.get("version", 0) > FORMAT_VERSION:
            raise StarSDError(
                f"{self._path} has format version {first['version']}, and this release reads "
                f"version {FORMAT_VERSION}. Upgrade, or name another --state-dir."
            )
        header, texts = msgspec.convert(first, _Header), dict[Key, list[Piece]]()
        for batch in (msgspec.convert(each, _Batch) for each in unpacker):
            if any(len(tokens) % TOKEN_BYTES for _, tokens in batch.pieces):
                raise ValueError
            texts.setdefault(batch.scope, []).extend(Piece(t, 0, ids) for t, ids in batch.pieces)
        return Contents(list(texts.items()), header.erasures)
