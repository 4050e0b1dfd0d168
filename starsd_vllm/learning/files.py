"""The adapters in `--state-dir`, one safetensors file for each, named by its scope's digests.

Its tensors are `down`, `bias`, `up` and `favourites`, and its metadata is `_Metadata`.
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
from starsd_vllm.learning.interface import Learning, Saved
from starsd_vllm.memory.scopes import Key
from starsd_vllm.memory.store import ADAPTER_FORMAT, Store, replacing, set_aside
from starsd_vllm.protocol.scopes import digest

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2


class _Metadata(msgspec.Struct):
    format: Literal["starsd-adapter"]
    version: int
    base_model: str  # a digest of the weights, whatever their name or dtype
    scope: str  # as JSON
    time: float  # when it won its trial
    learned_since: float | None = None  # the time of its oldest text, from version 2 on


def files_of(
    store: Store, learnings: Sequence[Learning], max_age_s: float | None
) -> list[AdapterFiles]:
    """For each of a service's draft models."""
    served = {learning.base.identity for learning in learnings}
    if len(served) < len(learnings):
        raise StarSDError(
            "two of the draft models have the same weights, and would overwrite each other's "
            "adapters in --state-dir. Serve one of them."
        )
    return [AdapterFiles(store, learning, max_age_s, served) for learning in learnings]


class AdapterFiles:
    def __init__(
        self, store: Store, learning: Learning, max_age_s: float | None, served: Collection[str]
    ) -> None:
        """It begins by restoring what was saved. Files that find no place are left as they are.

        `served` has the identities of all the service's draft models.
        """
        self._served = served
        self._store = store
        self._learning = learning
        self._base = learning.base
        if max_age_s:
            store.expire(time.time() - max_age_s)
        found = self._read_all()
        learning.restore(found, time.time())
        self._written = {self._path(saved.key): saved for saved in learning.contents()}
        self._num_saved_changes = learning.num_changes
        logger.info("Restored %d of %d saved adapters.", len(self._written), len(found))

    def has_news(self) -> bool:
        return self._num_saved_changes != self._learning.num_changes

    def saving(self) -> Callable[[], None]:
        self._num_saved_changes = self._learning.num_changes
        return functools.partial(self._write, self._learning.contents())

    def _read_all(self) -> list[Saved]:
        """The saved adapters that were made for this draft model."""
        found = {}
        for path in sorted(self._store.adapters.glob("*.safetensors")):
            try:
                if saved := self._read(path):
                    found[saved.key] = saved
            except (SafetensorError, msgspec.MsgspecError, TypeError, ValueError):
                aside = set_aside(path)
                logger.warning("%s is damaged, so it is set aside as %s.", path, aside.name)
            except OSError as error:
                raise StarSDError(f"cannot read {path}: {error.strerror or error}.") from None
        return list(found.values())

    def _write(self, contents: list[Saved]) -> None:
        """Write those that are new, and delete those that no longer serve."""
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

    def _path(self, key: Key) -> Path:
        """Each draft model has files of its own, so that going back to one finds its adapters."""
        rest = digest(f"{self._base.identity} {key.tokenizer.hex()} {key.adapter.hex()}").hex()
        return self._store.adapter_path(key, f"{rest}.safetensors")

    def _metadata(self, saved: Saved) -> dict[str, str]:
        scope = msgspec.json.encode(saved.key).decode()
        times = saved.time, saved.learned_since
        fields = _Metadata(ADAPTER_FORMAT, FORMAT_VERSION, self._base.identity, scope, *times)
        return {name: str(value) for name, value in msgspec.structs.asdict(fields).items()}

    def _read(self, path: Path) -> Saved | None:
        with safe_open(path, "numpy") as file:
            fields = file.metadata() or {}
            if int(fields.get("version", 0)) > FORMAT_VERSION:
                raise StarSDError(
                    f"{path} has format version {int(fields['version'])}, and this release reads "
                    f"up to {FORMAT_VERSION}. Upgrade, or name another --state-dir."
                )
            metadata = msgspec.convert(fields, _Metadata, strict=False)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        key = msgspec.json.decode(metadata.scope, type=Key)
        if metadata.base_model != self._base.identity:
            if metadata.base_model not in self._served:
                logger.warning("%s was made for another draft model, so it is set aside.", path)
            return None
        if {name: each.shape for name, each in weights.items()} != self._base.shapes:
            raise ValueError
        ids = weights["favourites"]
        in_range = ids.dtype == np.int64 and 0 <= ids.min() <= ids.max() < self._base.vocab_size
        if not (in_range and all(np.isfinite(each).all() for each in weights.values())):
            raise ValueError
        # `forget` goes by names, and would miss a file that someone has renamed.
        path.rename(self._path(key))
        ahead_s = max(metadata.time - time.time(), 0)  # if the wall clock has gone back since
        learned_since = metadata.learned_since or metadata.time
        return Saved(key, metadata.time - ahead_s, learned_since - ahead_s, weights)
