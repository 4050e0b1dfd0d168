"""Saves the adapters that serve in `--state-dir`, and restores them at start-up.

Each adapter is one safetensors file in the folder `adapters`. Its name is made of the digests of
its scope and its draft model: see `AdapterFiles._path`. Its tensors are those of an `Adapter`:

    down        float32  [hidden, rank]
    bias        float32  [rank]
    up          float32  [rank, hidden]
    favourites  int64    [favourites]

Its metadata has the fields of `_Metadata`, each as a string. Files outlive releases, so a change to
any of this needs a new FORMAT_VERSION.
"""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from starsd_vllm.errors import StarSDError
from starsd_vllm.learning.interface import Learning, Saved, Weights
from starsd_vllm.memory.scopes import Key
from starsd_vllm.memory.store import ADAPTER_FORMAT, Store, replacing, set_aside
from starsd_vllm.protocol.scopes import digest

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2


class _Metadata(msgspec.Struct):
    """A file's metadata. Times are Unix times."""

    format: Literal["starsd-adapter"]
    version: int  # the FORMAT_VERSION of the release that wrote it
    base_model: str  # a digest of the draft model's weights, whatever their name or dtype
    scope: str  # the scope's `Key`, as JSON
    time: float  # when the adapter won its trial
    learned_since: float | None = None  # the time of its oldest text. Version 1 lacks this.


def files_of(
    store: Store, learnings: Sequence[Learning], max_age_s: float | None
) -> list[AdapterFiles]:
    """Restore the adapters of each of a service's draft models, and return what saves them."""
    identities = {learning.base.identity for learning in learnings}
    if len(identities) < len(learnings):
        raise StarSDError(
            "two of the draft models have the same weights, and would overwrite each other's "
            "adapters in --state-dir. Serve one of them."
        )
    return [AdapterFiles(store, learning, max_age_s, identities) for learning in learnings]


class AdapterFiles:
    """Keeps one draft model's files in line with the adapters that serve."""

    def __init__(
        self,
        store: Store,
        learning: Learning,
        max_age_s: float | None,
        served_identities: Collection[str],
    ) -> None:
        """Delete the files that have expired, and restore the others.

        If there are more than `learning` can hold, the rest stay on the disk as they are.
        `served_identities` has the identities of all the service's draft models.
        """
        self._served_identities = served_identities
        self._store = store
        self._learning = learning
        self._base = learning.base
        if max_age_s:
            store.expire(time.time() - max_age_s)
        found = self._read_all()
        learning.restore(found, time.time())
        # What the files hold. Only these files are ever deleted here.
        self._written = {self._path(saved.key): saved for saved in learning.contents()}
        self._num_saved_changes = learning.num_changes
        logger.info("Restored %d of %d saved adapters.", len(self._written), len(found))

    def has_news(self) -> bool:
        """Whether the adapters that serve have changed since the last call of `saving`."""
        return self._num_saved_changes != self._learning.num_changes

    def saving(self) -> Callable[[], None]:
        """Take a snapshot, and return a function that writes it. Another thread may run that."""
        self._num_saved_changes = self._learning.num_changes
        return functools.partial(self._write, self._learning.contents())

    def _path(self, key: Key) -> Path:
        """The file for this scope's adapter.

        The name depends on the draft model too, so that going back to a model finds its adapters.
        """
        rest = digest(f"{self._base.identity} {key.tokenizer.hex()} {key.adapter.hex()}").hex()
        return self._store.adapter_path(key, f"{rest}.safetensors")

    def _write(self, contents: list[Saved]) -> None:
        """Write the adapters that are new, and delete the files of those that no longer serve."""
        wanted = {self._path(saved.key): saved for saved in contents}
        for path in self._written.keys() - wanted.keys():
            path.unlink(missing_ok=True)
            del self._written[path]
        for path, saved in wanted.items():
            if self._written.get(path) is not saved:
                self._store.adapters.mkdir(mode=0o700, exist_ok=True)
                with replacing(path) as file:
                    file.write(safetensors.numpy.save(saved.weights, self._metadata(saved)))
                self._written[path] = saved

    def _metadata(self, saved: Saved) -> dict[str, str]:
        metadata = _Metadata(
            format=ADAPTER_FORMAT,
            version=FORMAT_VERSION,
            base_model=self._base.identity,
            scope=msgspec.json.encode(saved.key).decode(),
            time=saved.time,
            learned_since=saved.learned_since,
        )
        return {name: str(value) for name, value in msgspec.structs.asdict(metadata).items()}

    def _read_all(self) -> list[Saved]:
        """Read the adapters that were made for this draft model, and set damaged files aside."""
        found = {}
        for path in sorted(self._store.adapters.glob("*.safetensors")):
            try:
                saved = self._read(path)
            except (SafetensorError, msgspec.MsgspecError, TypeError, ValueError):
                aside = set_aside(path)
                logger.warning("%s is damaged, so it is set aside as %s.", path, aside.name)
            except OSError as error:
                raise StarSDError(f"cannot read {path}: {error.strerror or error}.") from None
            else:
                if saved:
                    found[saved.key] = saved
        return list(found.values())

    def _read(self, path: Path) -> Saved | None:
        """Read and check one file. The result is None if it was made for another draft model."""
        with safe_open(path, "numpy") as file:
            fields = file.metadata() or {}
            version = int(fields.get("version", 0))
            if version > FORMAT_VERSION:
                raise StarSDError(
                    f"{path} has format version {version}, and this release reads "
                    f"up to {FORMAT_VERSION}. Upgrade, or name another --state-dir."
                )
            metadata = msgspec.convert(fields, _Metadata, strict=False)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        key = msgspec.json.decode(metadata.scope, type=Key)
        if metadata.base_model != self._base.identity:
            if metadata.base_model not in self._served_identities:
                logger.warning("%s was made for another draft model, so it is set aside.", path)
            return None
        self._check(weights)
        # `forget` finds files by their names, and would miss one that someone has renamed.
        path.rename(self._path(key))

        # If the wall clock has gone back since the file was written, its times go back too.
        ahead_s = max(metadata.time - time.time(), 0)
        learned_since = metadata.learned_since or metadata.time
        return Saved(
            key=key,
            time=metadata.time - ahead_s,
            learned_since=learned_since - ahead_s,
            weights=weights,
        )

    def _check(self, weights: Weights) -> None:
        """Raise ValueError unless these weights can serve with the draft model."""
        if {name: array.shape for name, array in weights.items()} != self._base.shapes:
            raise ValueError("the tensors have other names or shapes")
        ids = weights["favourites"]
        if ids.dtype != np.int64 or ids.min() < 0 or ids.max() >= self._base.vocab_size:
            raise ValueError("the favourites are not ids of the model's tokens")
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise ValueError("a weight is not finite")
