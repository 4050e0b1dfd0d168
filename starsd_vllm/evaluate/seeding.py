"""What a service would hold, if engines of one scope had served a log just now."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator

from starsd_vllm.client.access import Access, admitted
from starsd_vllm.client.session import Session
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.logs.reader import NOTABLE, Logs
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.memory.log import room_for
from starsd_vllm.memory.options import MemoryOptions
from starsd_vllm.memory.scopes import MAX_INNER_SCOPES, Key
from starsd_vllm.memory.shelves import Memory
from starsd_vllm.memory.store import Contents
from starsd_vllm.protocol.chunks import Chunk, id_by_text
from starsd_vllm.protocol.scopes import LEAD_IN, digest
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.protocol.vocabulary import Vocabulary

# Between two answers' times. It keeps them in the log's order.
APART_S = 1e-6


def check_keepable(logs: Logs) -> None:
    if logs.is_from_vllm:
        raise StarSDError(
            "a scope cannot be filled from vLLM's own log, which does not show which requests had "
            "a cache_salt or store: false."
        )


def chunks_of(logs: Logs, now: float) -> Iterator[Chunk]:
    """The most used model's answers, as if the last had begun just before `now`."""
    seen, began_at = Counter[bytes](), now - logs.main.num_turns * APART_S
    for conversation in logs.main:
        for prompt, outputs, given in conversation.turns():
            lead_in = prompt[-LEAD_IN * TOKEN_BYTES :]
            request = admitted(len(lead_in) // TOKEN_BYTES, **given)
            for output in outputs if Access.WRITES in request.access else ():
                answer = id_by_text(request.owner, text := lead_in + output, seen)
                request = request._replace(began_at=(began_at := began_at + APART_S), answer=answer)
                yield from Session(bytearray(text), request).take_chunks()


def chunks_to_load(logs: Logs, capacity: int) -> list[Chunk]:
    """The answers for `starsd control load`, if they fit. Their times count up to 0."""
    check_keepable(logs)
    if len(logs.models) > 1:
        names = ", ".join(map(repr, logs.models))
        raise StarSDError(f"the logs are of {names}. Choose one with --served-model-name.")
    if logs.missed.total() > NOTABLE * logs.num_records:
        raise StarSDError("\n".join(["over a tenth of the records is unusable.", *logs.notes()]))
    chunks, size = [], 0
    for chunk in chunks_of(logs, 0):
        chunks.append(chunk)
        if (size := size + chunk.size) > capacity:
            break
    if size > room_for(capacity, size, len({chunk.answer for chunk in chunks})):
        raise StarSDError(
            f"these answers do not fit in the service's --memory-tokens of {capacity:,}. Raise "
            "that, or load fewer with --max-turns."
        )
    if len({chunk.owner for chunk in chunks}) > MAX_INNER_SCOPES:
        raise StarSDError(f"the logs have over {MAX_INNER_SCOPES:,} requests' scopes and salts.")
    return chunks


def contents_of(logs: Logs, options: EvalOptions, vocabulary: Vocabulary) -> Contents:
    memory, name = Memory(MemoryOptions()), str(options.scope)
    scope = memory.join(Key(options.tenant or "", vocabulary.fingerprint().digest, digest(name)))
    memory.shelves[scope].name = name
    for chunk in chunks_of(logs, time.time()):
        memory.add(scope, [chunk])
    return memory.contents()
