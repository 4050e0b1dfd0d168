"""The contenders that are replayed with our own code: our drafter, and a draft model.

Each is one `Proposer` that stands for a whole fleet, because its drafts do not depend on which
engine runs a request. The engines of a scope all have the same shared answers, and a draft model
gives every engine the same guesses. That is not so for vLLM's `suffix`, which is in `suffix.py`.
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

# A step's tokens join the shared answers this many steps later, even on the engine that wrote them.
LAG_STEPS = 2
# Each confidence out of 255, as a fraction.
_FRACTIONS = [byte / 255 for byte in range(256)]

# Starts a contender from an empty state, and stops it at the end of the block.
Start = Callable[[], contextlib.AbstractContextManager[Proposer]]
# Takes an engine's options, and gives a client that waits for each of the draft model's drafts.
Connect = Callable[..., DraftClient]


class FleetDrafter:
    """Our drafter in all the engines of a fleet, with no draft model.

    With `has_scope`, the engines share their answers in one scope. Without it, each request is
    drafted from its own history alone.
    """

    def __init__(self, vocab_size: int, *, has_scope: bool = True) -> None:
        self.drafter = Drafter(vocab_size)
        self._answers = None
        if has_scope:
            # The key of the hashes is fixed, so that a replay can be repeated.
            self._answers = AnswerIndex(ClientOptions().memory_tokens, Labels(0, b"replay"))
        self._sessions: dict[int, Session] = {}
        # The chunks that each of the last steps wrote, which have not reached the index yet.
        self.on_the_way = deque[list[Chunk]]([] for _ in range(LAG_STEPS))

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None:
        admission = admitted(len(prompt), **options)
        tokens = pack(prompt)
        session = Session(bytearray(tokens), admission)
        answers = self._answers if Access.READS_ANSWERS in admission.access else None
        session.slot = self.drafter.open(
            tokens, reads_history=True, answers=answers, owner=admission.owner
        )
        self._sessions[tag] = session

    def propose(self, new_tokens: Mapping[int, list[int]], k: int, /) -> dict[int, list[int]]:
        sessions = [self._sessions[tag] for tag in new_tokens]
        packed = pack_each(new_tokens.values())
        slots = [session.slot for session in sessions]
        self.drafter.append(slots, packed)
        if self._answers:
            self._answers.add(self.on_the_way.popleft())
            chunks = list[Chunk]()
            for session, tokens in zip(sessions, packed, strict=True):
                if Access.WRITES in session.admission.access:
                    session.history += tokens
                    chunks += session.take_chunks()
            self.on_the_way.append(chunks)
        for session, drafted in zip(sessions, self.drafter.draft(slots, k), strict=True):
            session.draft, session.confidences, _ = drafted
        drafts = unpack_each([session.draft for session in sessions])
        return dict(zip(new_tokens, drafts, strict=True))

    def confidences(self, tag: int, /) -> list[float]:
        return [_FRACTIONS[byte] for byte in self._sessions[tag].confidences]

    def release(self, tag: int, /) -> None:
        self.drafter.close(self._sessions.pop(tag).slot)


class Contenders(NamedTuple):
    """The contenders to replay, apart from `suffix`."""

    starts: dict[str, Start]  # by the contender's name
    # The shared draft model's recorded candidates, for the simulator. If a contender has a draft
    # model but this is None, the simulator runs on invented text.
    model: RecordedModel | None = None


def without_model(vocabulary: Vocabulary) -> Contenders:
    """The one contender that needs no draft model: our drafter with a scope."""
    return Contenders({MEMORY: lambda: contextlib.nullcontext(FleetDrafter(vocabulary.size))})


def with_model(served: RecordedModel, local: RecordedModel | None) -> Contenders:
    """Our drafter with a scope, and the contenders that run one draft model.

    `served` is that model as the service runs it, on a short window. `local` is the same model as
    vLLM's `draft_model` runs it in an engine, or None to leave that rival out.
    """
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
    """How to start each contender that has a draft model.

    `scopes` names our contenders, and gives each one's scope. With `connect_local`, vLLM's
    `draft_model` is included too. Its drafts are the model's alone, without our drafter.
    """

    @contextlib.contextmanager
    def start_ours(scope: str | None) -> Iterator[Proposer]:
        with connect(ngram=True, scope=scope) as client:
            yield cast(Proposer, client)

    @contextlib.contextmanager
    def start_local(connect: Connect) -> Iterator[Proposer]:
        with connect(ngram=False, scope=None) as client:
            yield cast(Proposer, _IgnoringOptions(client))

    starts: dict[str, Start] = {}
    if connect_local:
        starts[DRAFT_MODEL] = functools.partial(start_local, connect_local)
    for name, scope in scopes.items():
        starts[name] = functools.partial(start_ours, scope)
    return starts


class _IgnoringOptions:
    """A client that drops each request's options, to stand for a draft model inside an engine.

    Such a model also drafts for local requests, which a real client would not send to a service.
    """

    def __init__(self, client: DraftClient) -> None:
        self._client = client
        self.propose = client.propose
        self.confidences = client.confidences
        self.release = client.release

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None:
        self._client.open(tag, prompt)


class DraftModelRecorder:
    """Runs a real draft model over the counted half of a log, and records its candidates.

    If the model has another tokenizer than the target, it reads a translation of the log.
    """

    def __init__(self, name: str, options: HubOptions, vocabulary: Vocabulary) -> None:
        """Load the model. `vocabulary` is the target's."""
        from starsd_vllm.evaluate.simulator.recorder import Recorder, translation_of

        self._recorder = Recorder(name, options)
        self._vocabulary = vocabulary
        self._translate: Callable[[Trace], Trace] = lambda trace: trace
        own_vocabulary = self._recorder.vocabulary
        self.translates = not own_vocabulary.accepts(vocabulary.fingerprint())
        if not self.translates:
            return
        for whose, each in (("the target", vocabulary), (name, own_vocabulary)):
            if each.untranslatable:
                raise StarSDError(
                    f"the tokenizers of the target and of {name} give tokens different ids, and "
                    f"that of {whose} cannot be translated, since {each.untranslatable}. Give a "
                    "draft model of the target's family."
                )
        self._translate = translation_of(vocabulary, own_vocabulary)

    def record(self, traffic: Spool, window: int | None, progress: Progress) -> RecordedModel:
        """Record the model on a service's window of this many tokens.

        With no `window`, the model sees as much of each history as it can, as in vLLM's engines.
        """

        def counted_traces() -> Iterator[Trace]:
            first = traffic.first_counted
            traces = itertools.islice(itertools.chain.from_iterable(traffic), first, None)
            for number, trace in enumerate(traces):
                progress(number / (traffic.num_turns - first))
                yield self._translate(trace)

        recorder = self._recorder
        if window is None:
            window = recorder.max_len
            candidates = recorder.record_whole(counted_traces())
        else:
            window = min(window, recorder.max_len)
            candidates = recorder.record(counted_traces(), window)
        own_vocabulary = recorder.vocabulary if self.translates else None
        return RecordedModel(candidates, self._vocabulary, window, own_vocabulary)
