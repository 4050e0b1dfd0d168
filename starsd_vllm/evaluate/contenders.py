"""Our ways of drafting, each as one drafter that stands for a whole fleet."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import cast

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.engines import Engines
from starsd_vllm.evaluate.local_service import LocalClient, LocalService
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.replay import Drafter
from starsd_vllm.evaluate.verdict import MEMORY, MIX, MODEL
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.sources.interface import Source
from starsd_vllm.sources.loading import load_source

# By name: what starts a contender from an empty state, and stops it afterwards.
Contenders = dict[str, Callable[[], contextlib.AbstractContextManager[Drafter]]]


def in_this_process(options: EvalOptions, vocabulary: Vocabulary) -> Contenders:
    contenders: Contenders = {MEMORY: lambda: contextlib.nullcontext(Engines(vocabulary.size))}
    if not options.draft:
        return contenders
    # A draft model on a CPU may take minutes for one step's prompts.
    served = ServiceOptions(model=options.draft, lookahead=False, session_timeout_s=86400)
    served = dataclasses.replace(served, **vars(options.for_another_model()))
    if (source := load_source(served)).wants_states:
        raise StarSDError(f"--draft {options.draft} is a head. Use --head-acceptance.")
    return contenders | with_model(source, served, vocabulary)


def with_model(source: Source, served: ServiceOptions, vocabulary: Vocabulary) -> Contenders:
    @contextlib.contextmanager
    def start(**mixing: object) -> Iterator[Drafter]:
        with LocalClient(LocalService(source, served), vocabulary, **mixing) as client:
            yield cast(Drafter, client)

    with start():  # a mistake there shows before any replay
        return {MODEL: start, MIX: functools.partial(start, scope="replay")}
