"""The service's draft models: which one an engine gets, and whether it needs a translator."""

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

# The most that one tenant's engines may have at once. Each takes about 10 MB, and at most 30.
MAX_TRANSLATORS = 16

NO_MODEL = Refusal(
    "no_model", "it has no draft model, and passes on answers only within a `scope`."
)
SEND_TOKENS = Refusal(UNKNOWN_TOKENS, "say hello again, with the tokens' bytes.")


class Choice(NamedTuple):
    model: str
    translator: Translator | None = None


class Greeting(NamedTuple):
    """A hello that was held back while its translator was being prepared."""

    peer: bytes
    tenant: str
    hello: Hello


class _Key(NamedTuple):
    """We do not check a digest, so no tenant may use what another has sent under it."""

    tenant: str
    digest: bytes
    model: str


@dataclass
class _Preparation:
    slices: Generator[None, None, Translator]
    waiting: dict[bytes, Hello] = field(default_factory=dict)  # by peer


class Prepared(NamedTuple):
    greetings: list[Greeting]
    refusal: Refusal | None  # if it has failed


class Catalog:
    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.sources = sources
        # A translator lives while an engine or an index has it. A tenant's newest is kept as well,
        # or an engine that is refused for another reason would have it built again every second.
        self._newest: dict[str, Translator] = {}
        self._translators = WeakValueDictionary[_Key, Translator]()
        self._preparations: dict[_Key, _Preparation] = {}  # They take turns, in this order.

    @property
    def has_work(self) -> bool:
        return bool(self._preparations)

    def choose(self, peer: bytes, tenant: str, hello: Hello) -> Choice | Refusal | None:
        """None means that a translator is being prepared, and `work` will give the hello back."""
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
            if refusal.aux_layers is not None:  # The engine can put that right, and have its head.
                return refusal
            refusals.append(refusal)

        translating = [name for name in names if not self.sources[name].untranslatable]
        if translating and hello.token_bytes_digest:
            return self._translated(
                peer, _Key(tenant, hello.token_bytes_digest, translating[0]), hello
            )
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
        """Do one slice of one preparation. Return its outcome, if that was its last."""
        if not self._preparations:
            return None
        key = next(iter(self._preparations))
        preparation = self._preparations.pop(key)
        outcome: Refusal | None
        try:
            next(preparation.slices)
        except StopIteration as stop:
            self._translators[key] = self._newest[key.tenant] = stop.value
            outcome = None
        except ProtocolError as error:
            outcome = Refusal("protocol", f"{error}.")
        except Exception as error:  # such as a lack of memory
            logger.error("Preparing a translator failed with %s", without_text(error))
            outcome = Refusal("tokenizer", "it has failed to prepare a translator. See its log.")
        else:
            self._preparations[key] = preparation
            return None
        waiting = preparation.waiting.items()
        return Prepared([Greeting(peer, key.tenant, hello) for peer, hello in waiting], outcome)

    def abandon(self, tenant: str) -> None:
        """One of its keys has been revoked, so no hello that is held back may be answered."""
        self._newest.pop(tenant, None)
        for key in [key for key in self._preparations if key.tenant == tenant]:
            del self._preparations[key]

    def _translated(self, peer: bytes, key: _Key, hello: Hello) -> Choice | Refusal | None:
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
    """The last part of a name or a path will do."""
    return wanted in (None, name, name.rstrip("/").rpartition("/")[2])
