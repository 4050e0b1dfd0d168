"""The messages. New fields need defaults, and go last in the structs that travel as arrays."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from starsd_vllm.protocol.scopes import CONTEXT_LEN, DIGEST_BYTES
from starsd_vllm.protocol.tokens import TOKEN_BYTES

VERSION = 2
# From this version on, updates and tables travel in columns.
COLUMNS_VERSION = 2
# An engine of an earlier version does not know `paused`, and is refused during a pause.
PAUSE_VERSION = 2

MAX_FRAME_BYTES = 8 << 20
MAX_MODEL_LEN = 1 << 20
MAX_HISTORY_LEN = 1 << 30
MAX_UPDATE_TOKENS = 256
MAX_DRAFT_LEN = 32
# The step of `starsd check`, which says hello and is no engine.
CHECK = "check"
MAX_TABLE_GUESSES = 32
MAX_SESSIONS_PER_ENGINE = 4096
MAX_VOCAB_SIZE = 1 << 22
MAX_TEXT_LEN = 1024
# Of all of a step's passages. Entering that many holds the service up for about 10 ms.
MAX_PASSAGE_TOKENS, MAX_STEP_PASSAGES = 4096, 32

# A step gets an answer, if only an empty one, unless the engine had one this recently.
ACKNOWLEDGE_S = 1.0

Text = Annotated[str, Meta(max_length=MAX_TEXT_LEN)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Length = Annotated[int, Meta(ge=0, le=MAX_HISTORY_LEN)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Digest = Annotated[bytes, Meta(max_length=DIGEST_BYTES)]  # of a name, or empty: see scopes.py
_PER_SESSION = Meta(max_length=MAX_SESSIONS_PER_ENGINE)


class Fingerprint(Struct, frozen=True, omit_defaults=True):
    """A token-to-id map: see vocabulary.py."""

    size: Annotated[int, Meta(ge=1, le=MAX_VOCAB_SIZE)]
    special_ids: bytes
    digest: bytes
    byte_digest: bytes = b""  # if it differs


Layers = Annotated[list[Annotated[int, Meta(ge=0, le=4096)]], Meta(max_length=16)]


class Target(Struct, frozen=True):
    """The hidden states that an engine can supply, or that a head needs: see target.py."""

    name: Text
    num_layers: Length
    hidden_size: Length
    aux_layers: Layers  # none means the last state
    dtype: Text
    sample: bytes  # of its weights, or empty


class Hello(Struct, tag="hello"):
    version: int  # the newest that the engine speaks
    tag: Annotated[bytes, Meta(min_length=8, max_length=64)]
    name: Text
    weight: Annotated[float, Meta(ge=0.01, le=100)]
    tokenizer: Text
    fingerprint: Fingerprint
    min_version: int = 1
    target: Target | None = None
    step: Text = "blocking"  # or "mailbox", or CHECK
    scope: Text | None = None
    ngram: bool = False  # whether drafts may come from a session's own history


class Limits(Struct, frozen=True):
    max_frame_bytes: Annotated[int, Meta(ge=1 << 16)]
    max_model_len: Annotated[int, Meta(ge=32, le=MAX_MODEL_LEN)]
    head_len: Annotated[int, Meta(ge=1, le=1024)]
    max_draft_len: Annotated[int, Meta(ge=1)]
    max_sessions: Annotated[int, Meta(ge=1)]


class Welcome(Struct, tag="welcome"):
    version: int
    boot_id: bytes
    model: Text
    limits: Limits
    resumed: bool  # whether the service still knew the engine's tag
    draining: bool = False
    wants_states: bool = False
    has_model: bool = True  # for this engine
    mixes: bool = False  # its guesses weigh the matches that the engine has too
    remembers: bool = False  # it keeps the engine's scope
    erased_at: Seconds = 0.0  # it changes whenever that scope is forgotten
    warning: Text = ""
    paused: bool = False  # it takes no sessions, and has ended those that it had


class Refusal(Struct, tag="refusal"):
    code: Text
    message: Text
    aux_layers: Layers | None = None  # those that it would accept


# The one refusal that needs no operator: the engine says hello again at once.
UNKNOWN_ENGINE = "unknown_engine"


class Open(Struct, array_like=True, gc=False):
    """A history, less the `num_skipped` tokens that follow its first `head_len`."""

    session: Count
    tokens: bytes
    num_skipped: Length
    checksum: Annotated[int, Meta(ge=0, lt=2**32)]  # CRC-32 of the history before the tail
    num_cached: Length
    temperature: Annotated[float, Meta(ge=0, le=1e6)]
    num_answered: Length = 0  # its last tokens that are not the prompt's
    narrowed: Digest = b""  # the request's own scope
    adapter: Digest = b""

    @property
    def history_len(self) -> int:
        return len(self.tokens) // TOKEN_BYTES + self.num_skipped


class Update(Struct, array_like=True, gc=False):
    """Tokens committed from `start` on. The engine is verifying `draft`, or waiting if it's nil."""

    session: Count
    start: Length
    tokens: bytes
    draft: Annotated[bytes, Meta(max_length=4 * MAX_DRAFT_LEN)] | None


class Updates(Struct, array_like=True, gc=False):
    """`Update`s in columns of little-endian numbers. Tokens and drafts are joined in order."""

    sessions: bytes  # uint64
    starts: bytes  # uint32
    lengths: bytes  # uint16
    draft_lengths: bytes  # int8: -1 if the engine is waiting
    tokens: bytes
    drafts: bytes


class States(Struct, array_like=True, gc=False):
    """Names a raw frame of states from position `start` on, and the token that followed each."""

    session: Count
    start: Length
    tokens: bytes


class Passage(Struct, array_like=True, gc=False):
    """Part of an answer that no update has brought. The first `start` tokens only lead into it."""

    tokens: bytes
    start: Annotated[int, Meta(ge=0, le=CONTEXT_LEN)]
    age_s: Seconds  # of its request
    narrowed: Digest
    adapter: Digest


class Counters(Struct, array_like=True):
    """An engine's totals at one service. A draft is one session's part in one step."""

    steps: Count = 0
    wait_seconds: Seconds = 0.0
    drafts: Count = 0
    hits: Count = 0  # drafts that were at hand in full
    misses: Count = 0  # drafts that the service did not supply in full
    draft_tokens: Count = 0
    accepted_tokens: Count = 0
    # The same tokens, by where their draft came from.
    accepted_model: Count = 0
    accepted_memory: Count = 0
    accepted_engine: Count = 0
    accepted_head: Count = 0
    # Drafts, by whether they were the service's, or else why not.
    outcome_used: Count = 0
    outcome_weaker: Count = 0
    outcome_late: Count = 0
    outcome_busy: Count = 0
    outcome_unreachable: Count = 0
    outcome_paused: Count = 0
    kept_requests: Count = 0
    # Of a sample of requests: as they ran, and as they would have without the service.
    compared_drafts: Count = 0
    compared_accepted_tokens: Count = 0
    alone_drafts: Count = 0
    alone_accepted_tokens: Count = 0


class Step(Struct, tag="step", omit_defaults=True):
    releases: Annotated[list[Count], _PER_SESSION] = []
    opens: Annotated[list[Open], _PER_SESSION] = []
    updates: Annotated[list[Update], _PER_SESSION] = []
    k: Annotated[int, Meta(ge=0, le=MAX_DRAFT_LEN)] = 1  # 0 only if the service remembers
    min_confidence: Annotated[float, Meta(ge=0, le=1)] = 0.0
    # How long the engine waits, if it does, or else how soon it expects its next step.
    due_s: Seconds = 0.0
    counters: Counters | None = None
    states: Annotated[list[States], _PER_SESSION] = []
    serial: Count = 0  # counts the steps with states
    columns: Updates | None = None  # in place of `updates`
    passages: Annotated[list[Passage], Meta(max_length=MAX_STEP_PASSAGES)] = []


class Table(Struct, array_like=True, gc=False):
    """Guesses at what follows a history of `start` tokens. Each is n ids and n confidences."""

    session: int
    start: int
    guesses: Annotated[list[bytes], Meta(max_length=MAX_TABLE_GUESSES)]


class Tables(Struct, array_like=True, gc=False):
    """`Table`s in columns of little-endian numbers. guesses.py describes the last two."""

    sessions: bytes  # uint64
    starts: bytes  # uint32
    ends: bytes  # uint32: where each table ends in `tokens`, and in `confidences`
    tokens: bytes
    confidences: bytes


class Answer(Struct, tag="answer", omit_defaults=True):
    tables: Annotated[list[Table], _PER_SESSION] = []
    declined: Annotated[list[int], _PER_SESSION] = []  # don't wait for these in this step
    lost: Annotated[list[int], _PER_SESSION] = []  # open these again
    pass_s: Seconds = 0.0
    overloaded: bool = False  # waiting would not pay for this engine
    load: Annotated[float, Meta(ge=0, le=1e12)] = 0.0
    draining: bool = False  # it is about to stop: open new sessions elsewhere
    serial: Count = 0  # that of the last step received
    columns: Tables | None = None  # in place of `tables`
    # If all were declined for their unread prompts: when to expect half of those to be read.
    retry_s: Seconds = 0.0
    erased_at: Seconds = 0.0  # these two are as in `Welcome`
    paused: bool = False
    recalled: bool = False  # its tables are from memory alone


class Forget(Struct, tag="forget"):
    """From `starsd control`, which needs no hello."""

    scope: Annotated[bytes, Meta(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]


class Forgotten(Struct, tag="forgotten"):
    num_tokens: Count = 0
    problem: Text = ""  # why its disk may still hold them


class Pause(Struct, tag="pause"):
    """From `starsd control` too. It holds for all engines of the sender's tenant."""

    paused: bool


class Paused(Struct, tag="paused"):
    num_engines: Count = 0


EngineMessage = Hello | Step | Forget | Pause
ServiceMessage = Welcome | Refusal | Answer | Forgotten | Paused
