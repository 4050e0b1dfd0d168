"""Loads tokenizers, and tells whether two of them give ordinary tokens the same ids.

An engine sends the service a fingerprint of its vocabulary. Two tokenizers of one family may differ
in their special tokens, so a fingerprint's digest covers only the ordinary ones. The digest is the
XOR of a hash of each id with its token. That lets the service cheaply compute its own digest over
just those ids that are ordinary to the engine.

Mistral's tekken writes " the" where other byte-level tokenizers write "Ġthe". So it has a second
digest, of its tokens' bytes as the others spell them. For any other tokenizer the two are equal.

The loaders pick the tokenizer that vLLM would. A vocabulary that is in a tokenizer.json is loaded
without `transformers`.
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
from starsd_vllm.protocol.tokens import TOKEN_BYTES, pack

# A translated text starts with the first of these that the draft model has, or else its id 0.
_STARTS_OF_TEXTS = ("<|begin_of_text|>", "<bos>", "<s>", "<|startoftext|>", "<|endoftext|>")
# Options that load a model's tokenizer in Hugging Face's format, even if it has Mistral's too.
_HF_FORMAT = HubOptions(tokenizer_mode="hf")


def _byte_level(token: str | bytes) -> str:
    """Write a token as a byte-level BPE does, if it is given as bytes, as tiktoken's are."""
    return token.decode("latin-1").translate(BYTE_LEVEL) if isinstance(token, bytes) else token


def _hashes(tokens: Iterable[tuple[str, int]], size: int) -> NDArray[np.uint64]:
    """For each id, the hash of that id with its token, or 0 if it has no token."""
    hashes = [0] * size
    for token, id_ in tokens:
        pair = f"{id_} {token}".encode(errors="surrogatepass")
        hashes[id_] ^= int.from_bytes(hashlib.sha256(pair).digest()[:8], "little")
    return np.array(hashes, np.uint64)


def _digest(hashes: NDArray[np.uint64], included: NDArray[np.bool_]) -> bytes:
    """The XOR of the hashes of the included ids."""
    return int(np.bitwise_xor.reduce(hashes[: len(included)][included])).to_bytes(8, "little")


class Vocabulary:
    """What the handshake and translation need to know of a tokenizer's tokens."""

    def __init__(
        self,
        name: str,
        ids: Mapping[str, int],
        special_ids: Iterable[int] = (),
        bytes_of: Callable[[int], bytes] | None = None,
        markers: Iterable[int] = (),
    ) -> None:
        """`ids` maps each token to its id.

        `special_ids` are the ids of all the added tokens, and `markers` are those of them that
        users see. `bytes_of` gives an id's bytes, for a tokenizer whose names do not spell them.
        """
        self.name = name[: MAX_TEXT_LEN // 4]
        self.size = max(ids.values()) + 1
        self._hashes = _hashes(ids.items(), self.size)
        self._byte_hashes = self._hashes
        # An id without a token counts as special.
        self._special = self._hashes == 0
        added = {id_ for id_ in special_ids if id_ < self.size}
        self._special[list(added)] = True

        names = {id_: _byte_level(token) for token, id_ in ids.items()}
        if bytes_of:
            spelled = {id_: _byte_level(bytes_of(id_)) for id_ in range(self.size)}
            self._byte_hashes = _hashes(((token, id_) for id_, token in spelled.items()), self.size)
            names = spelled | {id_: names[id_] for id_ in added & names.keys()}

        # Only an added token can start a text. In Qwen's vocabulary, "<s>" is ordinary text.
        start_ids = map(ids.get, _STARTS_OF_TEXTS)
        self.start_id = next((id_ for id_ in start_ids if id_ in added), 0)

        self.token_bytes: TokenBytes | None = None
        self.untranslatable = ""  # the reason, if `token_bytes` stays None
        visible = added.intersection(markers)
        try:
            self.token_bytes = token_bytes_of(names, hidden=added - visible, markers=visible)
        except UntranslatableError as error:
            self.untranslatable = str(error)

    @classmethod
    def of(cls, tokenizer: Any, name: str | None = None) -> Vocabulary:
        """Read the vocabulary of a tokenizer of `tokenizers`, `transformers`, tiktoken or vLLM."""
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
        if hasattr(tokenizer, "compile"):  # From `tokenizers` 1.0 on, only the result has ids.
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
        digest = _digest(self._hashes, ~self._special)
        byte_digest = _digest(self._byte_hashes, ~self._special)
        return Fingerprint(
            size=self.size,
            special_ids=pack(self.special_ids),
            digest=digest,
            byte_digest=byte_digest if byte_digest != digest else b"",
        )

    def accepts(self, other: Fingerprint) -> bool:
        """Whether every ordinary token of the other vocabulary has the same id in this one."""
        if len(other.special_ids) % TOKEN_BYTES:
            return False
        special_ids = np.frombuffer(other.special_ids, "<u4")
        ordinary = np.ones(other.size, bool)
        ordinary[special_ids[special_ids < other.size]] = False
        if ordinary[self.size :].any() or not ordinary.any():
            return False
        ordinary = ordinary[: self.size]
        same_bytes = _digest(self._byte_hashes, ordinary) == (other.byte_digest or other.digest)
        return same_bytes or _digest(self._hashes, ordinary) == other.digest


def load_tokenizer(model: str, options: HubOptions, *, spares_torch: bool = False) -> Any:
    """Load a model's tokenizer with `transformers`.

    With `spares_torch`, a tokenizer.json is loaded by the generic class for such files, which does
    not import torch and so saves 700 MiB.
    """
    name, options = _tokenizer_source(model, options)
    with _explaining_errors(name):
        location = options.locate(name)
        if spares_torch and not options.trust_remote_code:
            with contextlib.suppress(FileNotFoundError):
                model_file(location, "tokenizer.json", **options.hub())
                return _load(location, options, "PreTrainedTokenizerFast")
        return _load(location, options)


def load_vocabulary(tokenizer: Any, options: HubOptions = _HF_FORMAT) -> Vocabulary:
    """Load a vocabulary from a model's name, a folder, a tokenizer.json or a loaded tokenizer."""
    if isinstance(tokenizer, Vocabulary):
        return tokenizer
    from tokenizers import Tokenizer

    is_loaded = hasattr(tokenizer, "get_vocab") or hasattr(tokenizer, "token_byte_values")
    if is_loaded or isinstance(tokenizer, Tokenizer):
        return Vocabulary.of(tokenizer)
    if not isinstance(tokenizer, str | os.PathLike):
        raise StarSDError("tokenizer must be a model's name, a path or a loaded tokenizer.")
    name, options = _tokenizer_source(os.fspath(tokenizer), options)
    with _explaining_errors(name):
        location = options.locate(name)
        if os.path.isfile(location):
            return Vocabulary.of(Tokenizer.from_file(location), name)
        if not _is_mistral_format(location, options):
            with contextlib.suppress(FileNotFoundError):
                path = model_file(location, "tokenizer.json", **options.hub())
                return Vocabulary.of(Tokenizer.from_file(str(path)), name)
        return Vocabulary.of(_load(location, options), name)


def uses_mistrals(model: str, options: HubOptions) -> bool:
    """Whether vLLM would load this model's tokenizer in Mistral's format."""
    name, options = _tokenizer_source(model, options)
    return _is_mistral_format(options.locate(name), options)


def _tokenizer_source(model: str, options: HubOptions) -> tuple[str, HubOptions]:
    """The name of the model's tokenizer, and the options with that tokenizer's revision."""
    name = options.tokenizer or model
    model_revision = options.revision if name == model else None
    revision = options.tokenizer_revision or model_revision
    return name, dataclasses.replace(options, revision=revision)


def _is_mistral_format(location: str, options: HubOptions) -> bool:
    """Whether to load Mistral's format. Under `auto`, vLLM does if the weights are in it too."""
    if options.tokenizer_mode != "auto":
        return options.tokenizer_mode == "mistral"
    names = file_names(location, options.revision, options.hf_token)
    has_tokenizer = "tekken.json" in names or fnmatch.filter(names, "tokenizer.model.v*")
    return bool(has_tokenizer and fnmatch.filter(names, "consolidated*.safetensors"))


def _load(location: str, options: HubOptions, loader: str = "AutoTokenizer") -> Any:
    """Load a tokenizer with the class of `transformers` that `loader` names, or Mistral's."""
    if location.startswith(("/", ".")) and not os.path.isdir(location):
        raise FileNotFoundError("there is no such folder")
    # Otherwise `transformers` prints a warning if torch is not installed.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        import transformers
    except ImportError:
        raise ImportError(
            'found no tokenizer.json to use. For other formats: pip install "starsd-vllm[bench]"'
        ) from None
    if _is_mistral_format(location, options):
        if not transformers.utils.is_mistral_common_available():
            raise ImportError("it is in Mistral's format: pip install mistral-common")
        hub = options.hub() | {"revision": options.revision or "main"}
        return transformers.MistralCommonBackend.from_pretrained(location, **hub)
    tokenizer = getattr(transformers, loader).from_pretrained(
        location, mistral_format=False, **options.pretrained()
    )
    # From a config.json alone, `transformers` makes a tokenizer that encodes nothing.
    if not tokenizer.encode("a tokenizer", add_special_tokens=False):
        raise FileNotFoundError("it has no tokenizer")
    return tokenizer


@contextlib.contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    """Turn any failure to load this tokenizer into an error that the user can act on."""
    try:
        yield
    except StarSDError:
        raise
    except Exception as error:  # The hub and the file formats each raise their own types.
        raise StarSDError(
            f"cannot load the tokenizer of {name!r}: {first_line(error)}. Give the name or the "
            "folder of one."
        ) from None
