"""Chooses the draft model for a new engine, and builds a translator if the engine needs one.

An engine gets the first model that can draft for it as it is. Failing that, it gets the first that
can translate. A translator is built from the bytes of the engine's tokens, which the engine sends
only when asked. Building one takes too long to do between two passes, so it is done in slices, and
the engine's hello is held back until the last. Engines of one tenant that have the same tokenizer
share a translator.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace

from starsd_vllm.errors import without_text
from starsd_vllm.logs import plain
from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.messages import UNKNOWN_TOKENS, Hello, Refusal
from starsd_vllm.sources.interface import MAX_ENGINES, Source, Translator

logger = logging.getLogger(__name__)

# The most translators that one tenant may have at once. Each takes about 10 MB, and at most 30.
MAX_TRANSLATORS = 16

NO_MODEL = Refusal(
    "no_model", "it has no draft model, and passes on answers only within a `scope`."
)
SEND_TOKENS = Refusal(UNKNOWN_TOKENS, "say hello again, with the tokens' bytes.")


class Choice(NamedTuple):
    """The name of an engine's model, and its translator if the two have different tokenizers."""

    model: str
    translator: Translator | None = None


class HeldHello(NamedTuple):
    """A hello that was held back while its translator was being prepared."""

    peer: bytes
    tenant: str
    hello: Hello


class _Key(NamedTuple):
    """What identifies a translator.

    We do not check that a digest fits the bytes that came with it. So the tenant is part of the
    key, and no tenant can use what another has sent.
    """

    tenant: str
    digest: bytes
    model: str


@dataclass
class _Preparation:
    """A translator that is being built."""

    slices: Generator[None, None, Translator]
    waiting: dict[bytes, Hello] = field(default_factory=dict)  # the hellos that need it, by peer


class Prepared(NamedTuple):
    """The end of a preparation: the hellos that waited for it, and a refusal if it has failed."""

    hellos: list[HeldHello]
    refusal: Refusal | None


class Catalog:
    """The service's sources, by their models' names, and the translators that they have built."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.sources = sources
        # A translator lives for as long as an engine or an index refers to it.
        self._translators = WeakValueDictionary[_Key, Translator]()
        # Each tenant's newest translator is kept alive too. Otherwise an engine that is refused for
        # another reason would have it built again every second.
        self._newest: dict[str, Translator] = {}
        self._preparations: dict[_Key, _Preparation] = {}  # They take turns, in this order.

    @property
    def has_work(self) -> bool:
        return bool(self._preparations)

    def choose(self, peer: bytes, tenant: str, hello: Hello) -> Choice | Refusal | None:
        """Choose the model for this hello's engine, or say why there is none.

        None means that a translator is being prepared, and `work` will give the hello back.
        """
        if not self.sources:
            return NO_MODEL
        names = [name for name in self.sources if _is_wanted(name, hello.draft_model)]
        if not names:
            return Refusal(
                "draft_model",
                f"it has no model named {plain(str(hello.draft_model), 256)!r}. Set `draft_model` "
                f"to one of its own, or leave it out: {', '.join(self.sources)[:512]}.",
            )
        refusals = []
        for name in names:
            refusal = self.sources[name].refusal(hello)
            if refusal is None:
                return Choice(name)
            # This head fits the engine's target, which has only offered the wrong layers. That can
            # be put right, so the engine does not get another model instead.
            if refusal.aux_layers is not None:
                return refusal
            refusals.append(refusal)

        translating = [name for name in names if not self.sources[name].untranslatable]
        if translating and hello.token_bytes_digest:
            key = _Key(tenant, digest=hello.token_bytes_digest, model=translating[0])
            return self._choose_translated(peer, key, hello)
        refusal = refusals[0]
        if refusal.code != "tokenizer":
            return refusal
        if translating:
            reason = f"The engine's cannot be translated, since {plain(hello.untranslatable, 200)}."
        else:
            cause = self.sources[names[0]].untranslatable
            reason = f"The service's cannot be translated, since {cause}."
        advice = "Serve a draft model of the target's family."
        return Refusal("tokenizer", f"{refusal.message} {reason} {advice}")

    def work(self) -> Prepared | None:
        """Run one slice of one preparation. If that was its last slice, return its outcome."""
        if not self._preparations:
            return None
        key = next(iter(self._preparations))
        preparation = self._preparations.pop(key)
        refusal = None
        try:
            next(preparation.slices)
        except StopIteration as stop:
            self._translators[key] = stop.value
            self._newest[key.tenant] = stop.value
        except ProtocolError as error:
            refusal = Refusal("protocol", f"{error}.")
        except Exception as error:  # such as a lack of memory
            logger.error("Preparing a translator failed with %s", without_text(error))
            refusal = Refusal("tokenizer", "it has failed to prepare a translator. See its log.")
        else:
            self._preparations[key] = preparation  # Its next turn comes after the others'.
            return None
        hellos = [HeldHello(peer, key.tenant, hello) for peer, hello in preparation.waiting.items()]
        return Prepared(hellos, refusal)

    def abandon(self, tenant: str) -> None:
        """Drop the tenant's preparations and held hellos, which may have used a revoked key."""
        self._newest.pop(tenant, None)
        for key in [key for key in self._preparations if key.tenant == tenant]:
            del self._preparations[key]

    def _choose_translated(self, peer: bytes, key: _Key, hello: Hello) -> Choice | Refusal | None:
        """Use the translator of this key. If it is not built yet, hold the hello back for it."""
        if translator := self._translators.get(key):
            return Choice(key.model, translator)
        if key not in self._preparations:
            counts = Counter(each.tenant for each in [*self._translators, *self._preparations])
            if counts[key.tenant] >= MAX_TRANSLATORS:
                return Refusal(
                    "tokenizer",
                    f"it translates {MAX_TRANSLATORS} tokenizers for this tenant already. Run "
                    "another service for the engine's.",
                )
            if hello.token_bytes is None:
                return SEND_TOKENS
            slices = self.sources[key.model].prepare(hello.token_bytes)
            self._preparations[key] = _Preparation(slices)
        waiting = self._preparations[key].waiting
        if len(waiting) < MAX_ENGINES:  # Any others will repeat their hellos.
            # Only what the welcome needs is kept, so that held hellos stay small.
            waiting[peer] = replace(hello, token_bytes=None)
        return None


def _is_wanted(name: str, wanted: str | None) -> bool:
    """Whether a model fits a hello's `draft_model`. The last part of a name or a path is enough."""
    last_part = name.rstrip("/").rpartition("/")[2]
    return wanted in (None, name, last_part)
