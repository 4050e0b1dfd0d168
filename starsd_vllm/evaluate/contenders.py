"""Our ways of drafting, each as one drafter that stands for a whole fleet."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import cast

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.local_service import LocalClient, LocalService
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.replay import Drafter
from starsd_vllm.evaluate.verdict import MEMORY, MIX, MODEL
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.sources.loading import load_source
from starsd_vllm.sources.memory.store import Contents

# By name: what starts a contender from an empty state, and stops it afterwards.
Contenders = dict[str, Callable[[], contextlib.AbstractContextManager[Drafter]]]


def in_this_process(
    options: EvalOptions, vocabulary: Vocabulary, keep: Callable[[Contents], None] | None = None
) -> Contenders:
    """`keep` is given what memory holds at the end of its first replay."""
    # A draft model on a CPU may take minutes for one step's prompts.
    common = ServiceOptions(lookahead=False, session_timeout_s=86400)
    served = {
        False: dataclasses.replace(common, memory_only=True),
        True: dataclasses.replace(common, model=options.draft, **vars(options.for_another_model())),
    }
    source = functools.cache(lambda has_model: load_source(served[has_model]))

    @contextlib.contextmanager
    def start(name: str) -> Iterator[Drafter]:
        nonlocal keep
        has_model = name != MEMORY
        service = LocalService(source(has_model), served[has_model], options.tenant or "")
        mixing = {"ngram": False} if name == MODEL else {"scope": options.scope or "replay"}
        with LocalClient(service, vocabulary, **mixing) as client:
            yield cast(Drafter, client)
        if keep and not has_model:
            keep(service.core.memory.contents())
            keep = None

    if options.draft:  # a mistake there shows before any replay
        if source(True).wants_states:
            raise StarSDError(f"--draft {options.draft} is a head. Use --head-acceptance.")
        with start(MODEL):
            pass
    names = [MEMORY, *[MODEL, MIX] * bool(options.draft)]
    return {name: functools.partial(start, name) for name in names}
