"""A tokenizer's tokens. It tells whether two tokenizers give ordinary tokens the same ids.

A fingerprint is the XOR of a hash of each (id, token), so the service can leave out of its own
digest the ids that are special to the engine, at little cost.

Mistral's tekken writes " the" where other byte-level tokenizers write "Ġthe". So its tokens have a
second digest, of their bytes as the others spell them. For any other, the two are the same.

Loads the tokenizer that vLLM would. A vocabulary in tokenizer.json needs no `transformers`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.hub import HubOptions, file_names, model_file
from starsd_vllm.protocol.messages import MAX_TEXT_LEN, Fingerprint, TokenBytes
from starsd_vllm.protocol.token_bytes import BYTE_LEVEL, UntranslatableError, token_bytes_of
from starsd_vllm.protocol.tokens import pack

# A translated text starts with the first of these that the draft model has, or else its id 0.
_STARTS_OF_TEXTS = ("<|begin_of_text|>", "<bos>", "<s>", "<|startoftext|>", "<|endoftext|>")


def _byte_level(token: str | bytes) -> str:
    """Tokenizers that wrap tiktoken may give their tokens as bytes."""
    return token.decode("latin-1").translate(BYTE_LEVEL) if isinstance(token, bytes) else token


def _hashes(tokens: Iterable[tuple[str, int]], size: int) -> NDArray[np.uint64]:
    hashes = [0] * size
    for token, id_ in tokens:
        pair = f"{id_} {token}".encode(errors="surrogatepass")
        hashes[id_] ^= int.from_bytes(hashlib.sha256(pair).digest()[:8], "little")
    return np.array(hashes, np.uint64)


def _digest(hashes: NDArray[np.uint64], included: NDArray[np.bool_]) -> bytes:
    return int(np.bitwise_xor.reduce(hashes[: len(included)][included])).to_bytes(8, "little")


class Vocabulary:
    def __init__(
        self,
        name: str,
        ids: Mapping[str, int],
        special_ids: Iterable[int] = (),
        bytes_of: Callable[[int], bytes] | None = None,
        markers: Iterable[int] = (),
    ) -> None:
        """`special_ids` are all the added tokens, and `markers` are those that users see."""
        self.name = name[: MAX_TEXT_LEN // 4]
        self.size = max(ids.values()) + 1
        self._hashes = self._byte_hashes = _hashes(ids.items(), self.size)
        # An id without a token counts as special.
        self._special = self._hashes == 0
        added = {id_ for id_ in special_ids if id_ < self.size}
        self._special[list(added)] = True

        names = {id_: _byte_level(token) for token, id_ in ids.items()}
        if bytes_of:
            spelled = {id_: _byte_level(bytes_of(id_)) for id_ in range(self.size)}
            self._byte_hashes = _hashes(zip(spelled.values(), spelled, strict=True), self.size)
            names = spelled | {id_: names[id_] for id_ in added & names.keys()}
        starts = map(ids.get, _STARTS_OF_TEXTS)
        self.start_id = next((id_ for id_ in starts if id_ in added), 0)  # Qwen's "<s>" is text.
        self.token_bytes: TokenBytes | None = None
        self.untranslatable = ""  # why it has no `token_bytes`
        visible = added.intersection(markers)
        try:
            self.token_bytes = token_bytes_of(names, hidden=added - visible, markers=visible)
        except UntranslatableError as error:
            self.untranslatable = str(error)

    @classmethod
    def of(cls, tokenizer: Any, name: str | None = None) -> Vocabulary:
        """From a tokenizer of `tokenizers`, `transformers`, tiktoken or vLLM."""
        name = str(name or getattr(tokenizer, "name_or_path", "") or "an unnamed tokenizer")
        if hasattr(tokenizer, "token_byte_values"):
            return cls._of_tiktoken(tokenizer)
        # vLLM and `transformers` each wrap Mistral's own tokenizer in their way.
        inner = getattr(tokenizer, "tokenizer", None)
        inner = getattr(getattr(inner, "instruct_tokenizer", None), "tokenizer", inner)
        if inner is not None and hasattr(inner, "id_to_piece"):
            # Pieces of a character all read as U+FFFD, and vLLM keeps the lowest such id.
            ids = {inner.id_to_piece(id_): id_ for id_ in reversed(range(inner.n_words))}
            bytes_of = getattr(inner, "id_to_byte_piece", None)
            return cls(name, ids, tokenizer.all_special_ids, bytes_of)
        if hasattr(tokenizer, "compile"):  # from `tokenizers` 1.0 on, only this form has ids
            tokenizer = tokenizer.compile()
        if hasattr(tokenizer, "get_added_tokens_decoder"):
            described = tokenizer.get_added_tokens_decoder()
            added = list(described)
        else:
            described = getattr(tokenizer, "added_tokens_decoder", {})
            added = [*tokenizer.get_added_vocab().values(), *tokenizer.all_special_ids]
        markers = [id_ for id_, token in described.items() if not getattr(token, "special", True)]
        return cls(name, tokenizer.get_vocab(), added, markers=markers)

    @classmethod
    def _of_tiktoken(cls, encoding: Any) -> Vocabulary:
        id_of = encoding.encode_single_token
        ids = {_byte_level(token): id_of(token) for token in encoding.token_byte_values()}
        special = {token: id_of(token) for token in encoding.special_tokens_set}
        return cls(encoding.name, ids | special, special.values())

    @property
    def special_ids(self) -> list[int]:
        ids: list[int] = np.flatnonzero(self._special).tolist()
        return ids

    def fingerprint(self) -> Fingerprint:
        special_ids = pack(self.special_ids)
        digest, by_bytes = (_digest(h, ~self._special) for h in (self._hashes, self._byte_hashes))
        return Fingerprint(self.size, special_ids, digest, by_bytes if by_bytes != digest else b"")

    def accepts(self, other: Fingerprint) -> bool:
        """Whether every ordinary token of the other vocabulary has the same id in this one."""
        if len(other.special_ids) % 4:
            return False
        special_ids = np.frombuffer(other.special_ids, "<u4")
        ordinary = np.ones(other.size, bool)
        ordinary[special_ids[special_ids < other.size]] = False
        if ordinary[self.size :].any() or not ordinary.any():
            return False
        ordinary = ordinary[: self.size]
        same_bytes = _digest(self._byte_hashes, ordinary) == (other.byte_digest or other.digest)
        return same_bytes or _digest(self._hashes, ordinary) == other.digest


_AS_IT_IS = HubOptions(tokenizer_mode="hf")


def load_tokenizer(model: str, options: HubOptions, *, spares_torch: bool = False) -> Any:
    """One of `transformers`. Its class for any tokenizer.json spares the 700 MiB of torch."""
    name, options = _source(model, options)
    with _explained(name):
        place = options.locate(name)
        if spares_torch and not options.trust_remote_code:
            with contextlib.suppress(FileNotFoundError):
                model_file(place, "tokenizer.json", **options.hub())
                return _load(place, options, "PreTrainedTokenizerFast")
        return _load(place, options)


def load_vocabulary(tokenizer: Any, options: HubOptions = _AS_IT_IS) -> Vocabulary:
    """`tokenizer` is a model's name, a folder, a tokenizer.json, or a loaded tokenizer."""
    if isinstance(tokenizer, Vocabulary):
        return tokenizer
    from tokenizers import Tokenizer

    is_loaded = hasattr(tokenizer, "get_vocab") or hasattr(tokenizer, "token_byte_values")
    if is_loaded or isinstance(tokenizer, Tokenizer):
        return Vocabulary.of(tokenizer)
    if not isinstance(tokenizer, str | os.PathLike):
        raise StarSDError("tokenizer must be a model's name, a path or a loaded tokenizer.")
    name, options = _source(os.fspath(tokenizer), options)
    with _explained(name):
        if os.path.isfile(place := options.locate(name)):
            return Vocabulary.of(Tokenizer.from_file(place), name)
        if not _is_mistrals(place, options):
            with contextlib.suppress(FileNotFoundError):
                path = model_file(place, "tokenizer.json", **options.hub())
                return Vocabulary.of(Tokenizer.from_file(str(path)), name)
        return Vocabulary.of(_load(place, options), name)


def uses_mistrals(model: str, options: HubOptions) -> bool:
    name, options = _source(model, options)
    return _is_mistrals(options.locate(name), options)


def _source(model: str, options: HubOptions) -> tuple[str, HubOptions]:
    name = options.tokenizer or model
    revision = options.tokenizer_revision or (options.revision if name == model else None)
    return name, dataclasses.replace(options, revision=revision)


def _is_mistrals(place: str, options: HubOptions) -> bool:
    """Under `auto`, vLLM takes Mistral's tokenizer where the weights are in its format too."""
    if options.tokenizer_mode != "auto":
        return options.tokenizer_mode == "mistral"
    names = file_names(place, options.revision, options.hf_token)
    has_tokenizer = "tekken.json" in names or fnmatch.filter(names, "tokenizer.model.v*")
    return bool(has_tokenizer and fnmatch.filter(names, "consolidated*.safetensors"))


def _load(place: str, options: HubOptions, loader: str = "AutoTokenizer") -> Any:
    if place.startswith(("/", ".")) and not os.path.isdir(place):
        raise FileNotFoundError("there is no such folder")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would miss torch aloud
    try:
        import transformers
    except ImportError:
        raise ImportError(
            'found no tokenizer.json to use. For other formats: pip install "starsd-vllm[bench]"'
        ) from None
    if _is_mistrals(place, options):
        if not transformers.utils.is_mistral_common_available():
            raise ImportError("it is in Mistral's format: pip install mistral-common")
        hub = options.hub() | {"revision": options.revision or "main"}
        return transformers.MistralCommonBackend.from_pretrained(place, **hub)
    tokenizer = getattr(transformers, loader).from_pretrained(
        place, mistral_format=False, **options.pretrained()
    )
    if not tokenizer.encode("a tokenizer", add_special_tokens=False):  # made from config.json alone
        raise FileNotFoundError("it has no tokenizer")
    return tokenizer


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except StarSDError:
        raise
    except Exception as error:  # the hub and the file formats each have their own
        raise StarSDError(
            f"cannot load the tokenizer of {name!r}: {first_line(error)}. Give the name or the "
            "folder of one."
        ) from None
