"""Loads the tokenizer that vLLM would. A vocabulary in tokenizer.json needs no `transformers`."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import os
from collections.abc import Iterator
from typing import Any

from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.hub import HubOptions, file_names, model_file
from starsd_vllm.protocol.vocabulary import Vocabulary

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
