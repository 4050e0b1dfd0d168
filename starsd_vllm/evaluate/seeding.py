"""What a service would hold, if engines of one scope had served a log."""

from __future__ import annotations

import math
import re
import time
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from starsd_vllm.client.session import Access, Session, admitted
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.conversation import Provenance
from starsd_vllm.evaluate.logs.exchange import NoTrafficError
from starsd_vllm.evaluate.logs.reader import NOTABLE, Logs, served_names
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.memory.log import room_for
from starsd_vllm.memory.options import MemoryOptions
from starsd_vllm.memory.scope_logs import Memory
from starsd_vllm.memory.scopes import KEYLESS, MAX_INNER_SCOPES, Key
from starsd_vllm.memory.store import Store
from starsd_vllm.protocol.chunks import Chunk, id_by_text
from starsd_vllm.protocol.cutoffs import Cutoffs
from starsd_vllm.protocol.scopes import LEAD_IN, Owner, digest
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.protocol.vocabulary import Vocabulary

# Between two answers' times. It keeps them in the log's order.
APART_S = 1e-6
# A record may be this far in the future, since its logger has another clock.
MAX_SKEW_S = 60.0

_IN_DOUBT = "it may be private, so it stays out of the scope. It has a field that we cannot read"
_MAY_HIDE = (
    "its logger leaves out cache_salt and vllm_xargs, so it stays out of the scope. If no request "
    "had those, add --scope-all-requests"
)
_OTHER_MODEL = (
    "it names another model too, so it stays out of the scope. If that is the target as well, add "
    "it to --served-model-name, after a comma"
)
_FORGOTTEN = "its request began before a `forget`, so it stays out of the scope"
_UNTIMED = (
    "it does not say when its request began, and there has been a `forget`, so it stays out of "
    "the scope"
)


class SeedingOptions(Protocol):
    """What `starsd eval` and `starsd control load` both take."""

    @property
    def scope(self) -> str | None: ...
    @property
    def target(self) -> str | None: ...
    @property
    def served_model_name(self) -> str | None: ...
    @property
    def scope_all_requests(self) -> bool: ...


class Seeding:
    """Chooses the answers of a log that may enter a scope. The log counts the others as skipped."""

    def __init__(self, logs: Logs, options: SeedingOptions) -> None:
        """Raises StarSDError if none of them may."""
        if logs.is_from_vllm:
            raise StarSDError(
                "a scope cannot be filled from vLLM's own log, which does not show which requests "
                "had a cache_salt or store: false."
            )
        names = {str(options.target), *served_names(options.served_model_name or "")}
        self._names = set(map(_without_provider, names))
        model = next(iter(logs.models))
        if _without_provider(model) not in self._names:
            raise StarSDError(
                f"these answers are by {model!r}, which is not --target. If that is the name under "
                "which the target itself is served, say so with --served-model-name. A LoRA "
                "adapter's answers must not be loaded, since the target's users would get them."
            )
        self._logs = logs
        self._scope = digest(str(options.scope))
        self._trusts_logger = options.scope_all_requests

    def chunks_to_load(self, cutoffs: Cutoffs, now: float, capacity: int) -> list[Chunk]:
        """The answers for `starsd control load`, if they fit. `now` is on the cutoffs' clock."""
        logs = self._logs
        if len(logs.models) > 1:
            names = ", ".join(map(repr, logs.models))
            raise StarSDError(f"the logs are of {names}. Choose one with --served-model-name.")
        if logs.missed.total() > NOTABLE * logs.num_records:
            problem = "over a tenth of the records is unusable."
            raise StarSDError("\n".join([problem, *logs.notes()]))
        chunks = []
        size = 0
        for chunk in self.chunks(cutoffs, now, time.time()):
            chunks.append(chunk)
            size += chunk.size
            if size > capacity:
                break
        if not chunks and logs.skipped.keys() & {_IN_DOUBT, _MAY_HIDE, _OTHER_MODEL}:
            raise StarSDError("\n".join(["none of the records can be loaded.", *logs.notes()]))
        if size > room_for(capacity, size, len({chunk.answer for chunk in chunks})):
            raise StarSDError(
                f"these answers do not fit in the service's --memory-tokens of {capacity:,}. Raise "
                "that, or load fewer with --max-turns."
            )
        if len({chunk.owner for chunk in chunks}) > MAX_INNER_SCOPES:
            raise StarSDError(
                f"the logs have over {MAX_INNER_SCOPES:,} requests' scopes and salts."
            )
        return chunks

    def add_to(self, store: Store, options: EvalOptions, vocabulary: Vocabulary) -> None:
        """Write the answers after those that a stopped service's folder holds."""
        now = time.time()
        saved = store.read()
        tenant = options.tenant or KEYLESS
        memory = Memory(MemoryOptions())
        memory.erasures.restore(saved.erasures, now)
        scope = memory.join(Key(tenant, vocabulary.fingerprint().digest, self._scope))
        memory.scope_logs[scope].name = str(options.scope)
        for chunk in self.chunks(memory.erasures.tables[tenant], now, unix_now=now):
            memory.add(scope, [chunk])
        more = memory.contents()
        try:
            store.write(
                saved._replace(texts=saved.texts + more.texts, names=saved.names + more.names)
            )
        except OSError as error:
            raise StarSDError(f"cannot write to {store.folder}: {error.strerror}.") from None

    def chunks(self, cutoffs: Cutoffs, now: float, unix_now: float) -> Iterator[Chunk]:
        """The most used model's answers, as if the last had come just before `now`."""
        traffic = self._logs.main
        seen = Counter[bytes]()
        loaded_at = now - traffic.num_turns * APART_S
        complete_since = cutoffs.complete_since

        def max_age_s(owner: Owner) -> float:
            return now - max(cutoffs.time_for(self._scope, owner), complete_since)

        for conversation in traffic:
            skipped = set()
            for prompt, outputs, options, provenance in conversation.turns():
                lead_in = prompt[-LEAD_IN * TOKEN_BYTES :]
                request = admitted(len(lead_in) // TOKEN_BYTES, **options)
                age_s = _age_of(provenance, unix_now)
                may_write = Access.WRITES in request.access
                objection = self._objection(provenance)
                if may_write and not objection and age_s > max_age_s(request.owner):
                    objection = NoTrafficError(_FORGOTTEN if age_s < math.inf else _UNTIMED)
                if objection and provenance.where not in skipped:
                    skipped.add(provenance.where)
                    self._logs.skip(provenance.where, objection)
                for output in outputs if may_write else ():
                    # An answer that stays out takes its id too, so that the others keep theirs.
                    answer = id_by_text(request.owner, lead_in + output, seen)
                    loaded_at += APART_S
                    if objection:
                        continue
                    request = request._replace(began_at=loaded_at, answer=answer)
                    for chunk in Session(bytearray(lead_in + output), request).take_chunks():
                        chunk.age_at_load_s = max(age_s - (now - loaded_at), 0.0)
                        yield chunk

    def _objection(self, provenance: Provenance) -> NoTrafficError | None:
        if provenance.doubt:
            return NoTrafficError(_IN_DOUBT, f"see {provenance.doubt}")
        others = set(map(_without_provider, provenance.models)) - self._names
        if others:
            return NoTrafficError(_OTHER_MODEL, min(others))
        if provenance.may_hide_fields and not self._trusts_logger:
            return NoTrafficError(_MAY_HIDE)
        return None


def _without_provider(model: str) -> str:
    """LiteLLM writes one of these before the name that vLLM serves."""
    return re.sub("^(hosted_vllm|vllm|openai)/", "", model)


def _age_of(provenance: Provenance, unix_now: float) -> float:
    """A time in the future is no better than none."""
    age_s = unix_now - provenance.began_at
    return max(age_s, 0.0) if age_s > -MAX_SKEW_S else math.inf
