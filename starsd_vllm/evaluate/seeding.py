"""What a service would hold, if engines of one scope had served a log just now."""

from __future__ import annotations

import time

from starsd_vllm.client.access import Access, admitted
from starsd_vllm.client.session import History, Session
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.spool import Spool
from starsd_vllm.memory.options import MemoryOptions
from starsd_vllm.memory.scopes import Key
from starsd_vllm.memory.shelves import Memory
from starsd_vllm.memory.store import Contents
from starsd_vllm.protocol.scopes import LEAD_IN, digest
from starsd_vllm.protocol.tokens import TOKEN_BYTES
from starsd_vllm.protocol.vocabulary import Vocabulary


def contents_of(traffic: Spool, options: EvalOptions, vocabulary: Vocabulary) -> Contents:
    memory = Memory(MemoryOptions())
    key = Key(options.tenant or "", vocabulary.fingerprint().digest, digest(str(options.scope)))
    scope = memory.join(key)
    for conversation in traffic:
        for prompt, outputs, given in conversation.turns():
            lead_in = prompt[-LEAD_IN * TOKEN_BYTES :]
            request = admitted(len(lead_in) // TOKEN_BYTES, **given)._replace(began_at=time.time())
            for output in outputs if Access.WRITES in request.access else ():
                memory.add(scope, Session(History(lead_in + output), *request).take_chunks())
    return memory.contents()
