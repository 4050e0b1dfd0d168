"""The ways of drafting that are replayed, each as one drafter that stands for a whole fleet."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.engines import Engines
from starsd_vllm.evaluate.replay import Proposer
from starsd_vllm.evaluate.simulator.device import RecordedModel
from starsd_vllm.evaluate.spool import Progress, Spool
from starsd_vllm.evaluate.verdict import DRAFT_MODEL, MEMORY, MIX, MODEL
from starsd_vllm.hub import HubOptions
from starsd_vllm.protocol.vocabulary import Vocabulary

# It starts a contender from an empty state, and stops it afterwards.
Start = Callable[[], contextlib.AbstractContextManager[Proposer]]
# It takes an engine's options, and gives a client that waits for each of the model's drafts.
Connect = Callable[..., DraftClient]


class Contenders(NamedTuple):
    starts: dict[str, Start]
    # If a draft model's candidates are not known, its pace is simulated on invented text.
    model: RecordedModel | None = None


def without_model(vocabulary: Vocabulary) -> Contenders:
    return Contenders({MEMORY: lambda: contextlib.nullcontext(Engines(vocabulary.size))})


def with_model(served: RecordedModel, local: RecordedModel | None) -> Contenders:
    """One draft model: as the service runs it on a short window, and as an engine can."""
    from starsd_vllm.evaluate.simulator.patient import PatientClient

    starts = without_model(served.vocabulary).starts
    starts |= model_starts(
        connect=functools.partial(PatientClient, served),
        scopes={MODEL: None, MIX: "replay"},
        connect_local=functools.partial(PatientClient, local) if local else None,
    )
    return Contenders(starts, served)


def model_starts(
    connect: Connect, scopes: dict[str, str | None], connect_local: Connect | None
) -> dict[str, Start]:
    """vLLM's `draft_model`, and our contenders that have a draft model, each with its scope."""

    @contextlib.contextmanager
    def ours(scope: str | None) -> Iterator[Proposer]:
        with connect(ngram=True, scope=scope) as client:
            yield cast(Proposer, client)

    @contextlib.contextmanager
    def local(connect: Connect) -> Iterator[Proposer]:
        with connect(ngram=False, scope=None) as client:
            yield cast(Proposer, _ForEveryRequest(client))

    starts: dict[str, Start] = {}
    if connect_local:
        starts[DRAFT_MODEL] = functools.partial(local, connect_local)
    return starts | {name: functools.partial(ours, scope) for name, scope in scopes.items()}


class _ForEveryRequest:
    """A draft model inside an engine also drafts for the requests that may not leave it."""

    def __init__(self, client: DraftClient) -> None:
        self._client = client
        self.propose = client.propose
        self.confidences = client.confidences
        self.release = client.release

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None:
        self._client.open(tag, prompt)


class DraftModel:
    """A real draft model, which reads the counted half of a log."""

    def __init__(self, name: str, options: HubOptions, vocabulary: Vocabulary) -> None:
        from starsd_vllm.evaluate.simulator.recorder import Recorder, translation_of

        self._recorder = Recorder(name, options)
        self._vocabulary = vocabulary
        self._translate: Callable[[Trace], Trace] = lambda trace: trace
        own = self._recorder.vocabulary
        self.translates = not own.accepts(vocabulary.fingerprint())
        if not self.translates:
            return
        for whose, each in (("the target", vocabulary), (name, own)):
            if each.untranslatable:
                raise StarSDError(
                    f"the tokenizers of the target and of {name} give tokens different ids, and "
                    f"that of {whose} cannot be translated, since {each.untranslatable}. Give a "
                    "draft model of the target's family."
                )
        self._translate = translation_of(vocabulary, own)

    def record(self, traffic: Spool, window: int | None, progress: Progress) -> RecordedModel:
        """With no `window`, it sees as much of each history as it can, as in vLLM's engines."""

        def counted() -> Iterator[Trace]:
            first = traffic.first_counted
            traces = itertools.islice(itertools.chain.from_iterable(traffic), first, None)
            for number, trace in enumerate(traces):
                progress(number / (traffic.num_turns - first))
                yield self._translate(trace)

        recorder = self._recorder
        if window is None:
            window = recorder.max_len
            candidates = recorder.record_whole(counted())
        else:
            window = min(window, recorder.max_len)
            candidates = recorder.record(counted(), window)
        own = recorder.vocabulary if self.translates else None
        return RecordedModel(candidates, self._vocabulary, window, own)
