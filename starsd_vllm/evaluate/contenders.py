"""The drafts of a fleet of engines that share a scope. They all have the same log.

The ways of drafting that are replayed, each as one drafter that stands for a whole fleet.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from starsd_vllm.client.draft_client import DraftClient
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.session import Access, Session, admitted
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.index import Labels
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.conversation import Progress, Spool, Trace
from starsd_vllm.evaluate.replay import Proposer
from starsd_vllm.evaluate.simulator.device import RecordedModel
from starsd_vllm.evaluate.verdict import DRAFT_MODEL, MEMORY, MIX, MODEL
from starsd_vllm.hub import HubOptions
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.tokens import pack, pack_each, unpack_each
from starsd_vllm.protocol.vocabulary import Vocabulary

# A step's tokens are drafted from this many steps later, even on their own engine.
LAG_STEPS = 2
_FRACTIONS = [byte / 255 for byte in range(256)]


class Engines:
    def __init__(self, vocab_size: int, *, has_scope: bool = True) -> None:
        self.drafter = Drafter(vocab_size)
        self._answers = None
        if has_scope:  # with a fixed key, so that a replay can be repeated
            self._answers = AnswerIndex(ClientOptions().memory_tokens, Labels(0, b"replay"))
        self._sessions: dict[int, Session] = {}
        self.on_the_way = deque[list[Chunk]]([] for _ in range(LAG_STEPS))

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None:
        request = admitted(len(prompt), **options)
        tokens = pack(prompt)
        session = self._sessions[tag] = Session(bytearray(tokens), request)
        answers = self._answers if Access.READS_ANSWERS in request.access else None
        session.slot = self.drafter.open(tokens, True, answers, request.owner)

    def propose(self, new_tokens: Mapping[int, list[int]], k: int, /) -> dict[int, list[int]]:
        sessions = [self._sessions[tag] for tag in new_tokens]
        packed = pack_each(new_tokens.values())
        slots = [session.slot for session in sessions]
        self.drafter.append(slots, packed)
        if self._answers:
            self._answers.add(self.on_the_way.popleft())
            chunks = list[Chunk]()
            self.on_the_way.append(chunks)
            for session, tokens in zip(sessions, packed, strict=True):
                if Access.WRITES in session.admission.access:
                    session.history += tokens
                    chunks += session.take_chunks()
        for session, drafted in zip(sessions, self.drafter.draft(slots, k), strict=True):
            session.draft, session.confidences, _ = drafted
        return dict(zip(new_tokens, unpack_each([s.draft for s in sessions]), strict=True))

    def confidences(self, tag: int, /) -> list[float]:
        return [_FRACTIONS[byte] for byte in self._sessions[tag].confidences]

    def release(self, tag: int, /) -> None:
        self.drafter.close(self._sessions.pop(tag).slot)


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
    from starsd_vllm.evaluate.simulator.network import PatientClient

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
