"""Tells whether two tokenizers give ordinary tokens the same ids.

A fingerprint is the XOR of a hash of each (id, token), so the service can leave out of its own
digest the ids that are special to the engine, at little cost.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.protocol.messages import MAX_TEXT_LEN, Fingerprint


class Vocabulary:
    def __init__(self, name: str, ids: Mapping[str, int], special_ids: Iterable[int] = ()) -> None:
        self.name = name[: MAX_TEXT_LEN // 4]
        self.size = max(ids.values()) + 1
        hashes = [0] * self.size
        for token, id_ in ids.items():
            pair = f"{id_} {token}".encode(errors="surrogatepass")
            hashes[id_] ^= int.from_bytes(hashlib.sha256(pair).digest()[:8], "little")
        self._hashes = np.array(hashes, np.uint64)
        # An id without a token counts as special.
        self._special = self._hashes == 0
        self._special[[id_ for id_ in special_ids if id_ < self.size]] = True

    @classmethod
    def of(cls, tokenizer: Any, name: str | None = None) -> Vocabulary:
        """From a tokenizer of `tokenizers`, `transformers` or vLLM."""
        if hasattr(tokenizer, "compile"):  # from `tokenizers` 1.0 on, only this form has ids
            tokenizer = tokenizer.compile()
        if hasattr(tokenizer, "added_tokens"):
            added = list(tokenizer.added_tokens)
        elif hasattr(tokenizer, "get_added_tokens_decoder"):
            added = list(tokenizer.get_added_tokens_decoder())
        else:
            added = [*tokenizer.get_added_vocab().values(), *tokenizer.all_special_ids]
        name = name or getattr(tokenizer, "name_or_path", "") or "an unnamed tokenizer"
        return cls(str(name), tokenizer.get_vocab(), added)

    def fingerprint(self) -> Fingerprint:
        special_ids = np.flatnonzero(self._special).astype("<u4").tobytes()
        return Fingerprint(self.size, special_ids, self._digest(~self._special))

    def accepts(self, other: Fingerprint) -> bool:
        """Whether every ordinary token of the other vocabulary has the same id in this one."""
        if len(other.special_ids) % 4:
            return False
        special_ids = np.frombuffer(other.special_ids, "<u4")
        ordinary = np.ones(other.size, bool)
        ordinary[special_ids[special_ids < other.size]] = False
        if ordinary[self.size :].any() or not ordinary.any():
            return False
        return self._digest(ordinary[: self.size]) == other.digest

    def _digest(self, included: NDArray[np.bool_]) -> bytes:
        hashes = self._hashes[: len(included)][included]
        return int(np.bitwise_xor.reduce(hashes)).to_bytes(8, "little")
