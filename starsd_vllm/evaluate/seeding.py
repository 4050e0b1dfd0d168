"""Fills a scope from a log, with what the scope would hold if its engines had served that log.

`starsd control load` sends the answers to a running service, and `starsd eval --state-dir` writes
them to a stopped service's folder. Other users can get drafts from these answers. So an answer
stays out unless its record shows that an engine would have shared it. It stays out if:

- its request's own options forbid sharing, as `store: false` does;
- its record has a field that may ask for privacy, but cannot be read (see `logs/privacy.py`);
- its logger leaves such fields out, unless the operator says that no request had any;
- its record names a model other than the target, which may be a LoRA adapter;
- its request began before a `forget` that covers it, or may have.
"""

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
from starsd_vllm.memory.log import max_retained_tokens
from starsd_vllm.memory.options import MemoryOptions
from starsd_vllm.memory.scope_logs import Memory
from starsd_vllm.memory.scopes import KEYLESS, MAX_INNER_SCOPES, Key
from starsd_vllm.memory.store import Store
from starsd_vllm.protocol.chunks import Chunk, id_by_text
from starsd_vllm.protocol.cutoffs import Cutoffs
from starsd_vllm.protocol.scopes import LEAD_IN, Owner, digest
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.protocol.vocabulary import Vocabulary

# Loaded answers get times that are this far apart, which keeps them in the log's order.
APART_S = 1e-6
# A record may be this far in the future, since its logger has another clock.
MAX_SKEW_S = 60.0

# The reasons for which a record is skipped.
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
    """The options that `starsd eval` and `starsd control load` both take."""

    @property
    def scope(self) -> str | None: ...
    @property
    def target(self) -> str | None: ...
    @property
    def served_model_name(self) -> str | None: ...
    @property
    def scope_all_requests(self) -> bool: ...


class Seeding:
    """Chooses the answers of a log that may enter a scope.

    A record that stays out for another reason than its request's options is counted as skipped in
    the `Logs`, so that the operator is told.
    """

    def __init__(self, logs: Logs, options: SeedingOptions) -> None:
        """Raises StarSDError if the whole log must stay out."""
        if logs.is_from_vllm:
            raise StarSDError(
                "a scope cannot be filled from vLLM's own log, which does not show which requests "
                "had a cache_salt or store: false."
            )
        names = {str(options.target), *served_names(options.served_model_name or "")}
        self._target_names = set(map(_without_provider, names))
        model = next(iter(logs.models))
        # The names include "", unless `--served-model-name` is given. So a log may name no model.
        if _without_provider(model) not in self._target_names:
            raise StarSDError(
                f"these answers are by {model!r}, which is not --target. If that is the name under "
                "which the target itself is served, say so with --served-model-name. A LoRA "
                "adapter's answers must not be loaded, since the target's users would get them."
            )
        self._logs = logs
        self._scope = digest(str(options.scope))
        self._trusts_logger = options.scope_all_requests

    def chunks_to_load(self, cutoffs: Cutoffs, now: float, capacity: int) -> list[Chunk]:
        """The answers for `starsd control load`. Raises StarSDError unless all of them fit.

        `now` is on the clock of the cutoffs, and `capacity` is the service's `--memory-tokens`.
        """
        logs = self._logs
        if len(logs.models) > 1:
            names = ", ".join(map(repr, logs.models))
            raise StarSDError(f"the logs are of {names}. Choose one with --served-model-name.")
        if logs.missed.total() > NOTABLE * logs.num_records:
            problem = "over a tenth of the records is unusable."
            raise StarSDError("\n".join([problem, *logs.notes()]))
        chunks = []
        num_tokens = 0
        for chunk in self.chunks(cutoffs, now, time.time()):
            chunks.append(chunk)
            num_tokens += chunk.size
            if num_tokens > capacity:
                break
        if not chunks and logs.skipped.keys() & {_IN_DOUBT, _MAY_HIDE, _OTHER_MODEL}:
            raise StarSDError("\n".join(["none of the records can be loaded.", *logs.notes()]))
        num_answers = len({chunk.answer for chunk in chunks})
        if num_tokens > max_retained_tokens(capacity, num_tokens, num_answers):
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
        added = memory.contents()
        merged = saved._replace(texts=saved.texts + added.texts, names=saved.names + added.names)
        try:
            store.write(merged)
        except OSError as error:
            raise StarSDError(f"cannot write to {store.folder}: {error.strerror}.") from None

    def chunks(self, cutoffs: Cutoffs, now: float, unix_now: float) -> Iterator[Chunk]:
        """Yield the most used model's answers that may enter the scope.

        They are timed as if the last had come just before `now`, which is on the clock of the
        cutoffs. `unix_now` is the same moment on the clock of the log's records.
        """
        traffic = self._logs.main
        seen = Counter[bytes]()
        loaded_at = now - traffic.num_turns * APART_S
        complete_since = cutoffs.complete_since

        def max_age_s(owner: Owner) -> float:
            """An older request began before a `forget` that covers this owner, or may cover it."""
            return now - max(cutoffs.time_for(self._scope, owner), complete_since)

        for conversation in traffic:
            skipped_records = set()  # A transcript has several turns, but is counted only once.
            for prompt, outputs, options, provenance in conversation.turns():
                lead_in = prompt[-LEAD_IN * TOKEN_BYTES :]
                admission = admitted(len(lead_in) // TOKEN_BYTES, **options)
                age_s = _age_of(provenance, unix_now)
                may_write = Access.WRITES in admission.access
                objection = self._objection(provenance)
                if may_write and not objection and age_s > max_age_s(admission.owner):
                    objection = NoTrafficError(_FORGOTTEN if age_s < math.inf else _UNTIMED)
                if objection and provenance.where not in skipped_records:
                    skipped_records.add(provenance.where)
                    self._logs.skip(provenance.where, objection)
                if not may_write:
                    continue
                for output in outputs:
                    # An id counts the earlier answers with the same text. An answer that stays out
                    # is counted too, so that the others' ids do not depend on which stay out.
                    answer_id = id_by_text(admission.owner, lead_in + output, seen)
                    loaded_at += APART_S
                    if objection:
                        continue
                    admission = admission._replace(began_at=loaded_at, answer=answer_id)
                    for chunk in Session(bytearray(lead_in + output), admission).take_chunks():
                        # A later `forget` goes by when the request really began.
                        chunk.age_at_load_s = max(age_s - (now - loaded_at), 0.0)
                        yield chunk

    def _objection(self, provenance: Provenance) -> NoTrafficError | None:
        """Why a record must stay out of the scope whatever its age, if it must."""
        if provenance.doubt:
            return NoTrafficError(_IN_DOUBT, f"see {provenance.doubt}")
        other_models = set(map(_without_provider, provenance.models)) - self._target_names
        if other_models:
            return NoTrafficError(_OTHER_MODEL, min(other_models))
        if provenance.may_hide_fields and not self._trusts_logger:
            return NoTrafficError(_MAY_HIDE)
        return None


def _without_provider(model: str) -> str:
    """Remove the provider that LiteLLM writes before the name that vLLM serves."""
    return re.sub("^(hosted_vllm|vllm|openai)/", "", model)


def _age_of(provenance: Provenance, unix_now: float) -> float:
    """How long ago a request may have begun. That is infinite if its record has no time.

    A time that is further in the future than MAX_SKEW_S is no better than none.
    """
    age_s = unix_now - provenance.began_at
    return max(age_s, 0.0) if age_s > -MAX_SKEW_S else math.inf
