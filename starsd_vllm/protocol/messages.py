"""The messages. Any change to them takes a new VERSION."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from starsd_vllm.protocol.counters import Counters
from starsd_vllm.protocol.cutoffs import ENTRY, MAX_NAMES, MAX_ORDER_NUMBER
from starsd_vllm.protocol.scopes import DIGEST_BYTES, Digest, Owner
from starsd_vllm.protocol.tokens import TOKEN_BYTES

VERSION = 9

MAX_FRAME_BYTES = 8 << 20
# The most that the frames of hidden states after one message may have together.
MAX_STATES_BYTES = 64 << 20
MAX_MODEL_LEN = 1 << 20
MAX_HISTORY_LEN = 1 << 30
MAX_UPDATE_TOKENS = 256
MAX_DRAFT_LEN = 32
# vLLM keeps a seed in a signed 64-bit integer.
MIN_SEED = -(1 << 63)
MAX_SEED = (1 << 63) - 1
# The step of `starsd check`, which says hello and is no engine.
CHECK = "check"
MAX_SESSIONS_PER_ENGINE = 4096
MAX_VOCAB_SIZE = 1 << 22
# The bounds of a vocabulary that is translated. Gemma's has half as many tokens, and 2 MB of them.
MAX_TRANSLATED_TOKENS = 1 << 19
MAX_TRANSLATED_BYTES = 4 << 20
# In bytes. A longer token is left out of a translation.
MAX_TOKEN_LEN = 255
MAX_TEXT_LEN = 1024
# The largest batch of chunks. Entering one holds the service up for a few milliseconds.
MAX_BATCH_BYTES = 160 << 10
# A reply takes the other engines' batches until it has this much.
MAX_LIVE_BYTES = 512 << 10

# A state folder's identity has this many bytes, and a tenant's replicas know this many folders.
FOLDER_ID_BYTES = 6
MAX_FOLDERS = 1024

# A step gets a reply, if only an empty one, unless the engine had one this recently.
ACKNOWLEDGE_S = 1.0

Text = Annotated[str, Meta(max_length=MAX_TEXT_LEN)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Length = Annotated[int, Meta(ge=0, le=MAX_HISTORY_LEN)]
Seed = Annotated[int, Meta(ge=MIN_SEED, le=MAX_SEED)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Time = Annotated[float, Meta(ge=-1e12, le=1e12)]
OrderNumber = Annotated[int, Meta(ge=0, le=MAX_ORDER_NUMBER)]
FolderId = Annotated[bytes, Meta(max_length=FOLDER_ID_BYTES)]  # or empty, for none
FolderIds = Annotated[list[FolderId], Meta(max_length=MAX_FOLDERS)]
# These two are as in `Cutoffs`.
Checksum = Annotated[bytes, Meta(max_length=8)]
Packed = Annotated[bytes, Meta(max_length=MAX_NAMES * ENTRY.size)]
_PER_SESSION = Meta(max_length=MAX_SESSIONS_PER_ENGINE)


class Pauses(NamedTuple):
    """The newest orders to pause or resume that hold for a tenant. Engines pass them on.

    An order is a number that grows with time, and is odd for a pause.
    """

    tenants: OrderNumber = 0  # the tenant's own
    operators: OrderNumber = 0  # for all tenants
    seal: Annotated[bytes, Meta(max_length=16)] = b""  # on the operator's, with the service's key

    @property
    def is_paused(self) -> bool:
        return bool((self.tenants | self.operators) & 1)

    def merged(self, other: Pauses) -> Pauses:
        return Pauses(max(self.tenants, other.tenants), *max(self[1:], other[1:]))


NEVER_PAUSED = Pauses()


class Fingerprint(Struct, frozen=True, omit_defaults=True):
    """A token-to-id map: see vocabulary.py."""

    size: Annotated[int, Meta(ge=1, le=MAX_VOCAB_SIZE)]
    special_ids: bytes
    digest: bytes
    byte_digest: bytes = b""  # if it differs


class TokenBytes(Struct, frozen=True):
    """How a vocabulary's tokens are spelled: see token_bytes.py."""

    lengths: Annotated[bytes, Meta(min_length=1, max_length=MAX_TRANSLATED_TOKENS)]  # uint8
    joined: Annotated[bytes, Meta(max_length=MAX_TRANSLATED_BYTES)]
    markers: Annotated[bytes, Meta(max_length=MAX_TRANSLATED_TOKENS * TOKEN_BYTES)]  # their ids
    is_byte_level: bool  # or else its merges start from whole characters, as in SentencePiece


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
    version: int
    tag: Annotated[bytes, Meta(min_length=8, max_length=64)]
    name: Text
    weight: Annotated[float, Meta(ge=0.01, le=100)]
    tokenizer: Text
    fingerprint: Fingerprint
    min_version: int = VERSION  # with this, a service of 0.3 or before says why it refuses
    target: Target | None = None
    step: Text = "blocking"  # or "mailbox", or CHECK
    scope: Text | None = None
    ngram: bool = False  # whether drafts may come from a session's own history
    draft_model: Text | None = None  # the one of the service's that it wants
    # The bytes travel only once the service has asked for them. Their digest is empty if the
    # tokenizer cannot be translated, and the last field then says why.
    token_bytes: TokenBytes | None = None
    token_bytes_digest: Annotated[bytes, Meta(max_length=16)] = b""
    untranslatable: Text = ""


class Limits(Struct, frozen=True):
    max_frame_bytes: Annotated[int, Meta(ge=1 << 16)]
    max_model_len: Annotated[int, Meta(ge=32, le=MAX_MODEL_LEN)]
    max_opening_len: Annotated[int, Meta(ge=32, le=MAX_MODEL_LEN)]  # it has no use for more tokens
    sink_len: Annotated[int, Meta(ge=1, le=1024)]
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
    translates: bool = False  # whether that model has another tokenizer than the engine
    looks_ahead: bool = True  # or else it drafts only while an engine waits
    warning: Text = ""
    pauses: Pauses = NEVER_PAUSED  # during one it takes no sessions, and has ended those it had


class Refusal(Struct, tag="refusal"):
    code: Text
    message: Text
    aux_layers: Layers | None = None  # those that it would accept


# These two refusals need no operator. The engine says hello again at once, and after the second it
# includes its `token_bytes`.
UNKNOWN_ENGINE = "unknown_engine"
UNKNOWN_TOKENS = "unknown_tokens"


class Open(Struct, array_like=True, gc=False):
    """A history, less the `num_skipped` tokens that follow its first `sink_len`."""

    session: Count
    tokens: bytes
    num_skipped: Length
    num_cached: Length
    temperature: Annotated[float, Meta(ge=0, le=1e6)]
    num_answered: Length = 0  # its last tokens that are not the prompt's
    owner: Owner = Owner()
    may_train: bool = False  # whether its answer may be kept
    age_s: Seconds = 0.0  # of its request
    seed: Seed | None = None  # if its guesses may use the noise that its target samples with

    @property
    def history_len(self) -> int:
        return len(self.tokens) // TOKEN_BYTES + self.num_skipped


class Updates(Struct, array_like=True, gc=False):
    """For each session: the tokens committed from `start` on, and the draft that is being verified.

    The columns hold little-endian numbers. Tokens and drafts are joined in order.
    """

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


class Step(Struct, tag="step", omit_defaults=True):
    releases: Annotated[list[Count], _PER_SESSION] = []
    opens: Annotated[list[Open], _PER_SESSION] = []
    # Sessions whose users receive no more than this many tokens of their histories.
    ends: Annotated[list[tuple[Count, Length]], _PER_SESSION] = []
    updates: Updates | None = None
    k: Annotated[int, Meta(ge=1, le=MAX_DRAFT_LEN)] = 1
    min_confidence: Annotated[float, Meta(ge=0, le=1)] = 0.0
    # How long the engine waits, if it does, or else how soon it expects its next step.
    due_s: Seconds = 0.0
    counters: Counters | None = None
    states: Annotated[list[States], _PER_SESSION] = []
    serial: Count = 0  # counts the steps with states
    # When it was sent, on the replica's calendar. Ages count from then, however late it is read.
    time: Seconds | None = None
    waited_s: Seconds = 0.0  # in the step that it reports on
    pauses: Pauses = NEVER_PAUSED


class Tables(Struct, array_like=True, gc=False):
    """For each session: guesses at what follows a history of `start` tokens.

    The columns hold little-endian numbers, and guesses.py describes the last two.
    """

    sessions: bytes  # uint64
    starts: bytes  # uint32
    ends: bytes  # uint32: where each table ends in `tokens`, and in `confidences`
    tokens: bytes
    confidences: bytes


class StepReply(Struct, tag="step_reply", omit_defaults=True):
    tables: Tables | None = None
    declined: Annotated[list[int], _PER_SESSION] = []  # don't wait for these in this step
    lost: Annotated[list[int], _PER_SESSION] = []  # open these again
    no_room: Annotated[list[int], _PER_SESSION] = []  # the cache is full: try these again later
    pass_s: Seconds = 0.0
    overloaded: bool = False  # waiting would not pay for this engine
    load: Annotated[float, Meta(ge=0, le=1e12)] = 0.0
    draining: bool = False  # it is about to stop: open new sessions elsewhere
    serial: Count = 0  # that of the last step received
    # If all were declined for their unread prompts: when to expect half of those to be read.
    retry_s: Seconds = 0.0
    pauses: Pauses = NEVER_PAUSED


class Folder(Struct, array_like=True):
    """A replica's `--state-dir`, which keeps text while that replica is stopped."""

    identity: FolderId
    label: Text  # the replica's, as an engine knows it
    silent_s: Seconds  # since an engine last heard from that replica


Folders = Annotated[list[Folder], Meta(max_length=MAX_FOLDERS)]


class Renew(Struct, tag="renew", omit_defaults=True):
    """From an engine with a scope, for its lease. It has the cutoffs if they may be news."""

    asked_at: Seconds  # on the engine's clock
    checksum: Checksum
    cutoffs: Packed = b""
    folders: Folders = []  # of all the replicas that the engine has met


class Renewal(Struct, tag="renewal"):
    """The reply, which is also sent unasked when a name is forgotten."""

    asked_at: Seconds  # that of the last `Renew`
    checksum: Checksum
    cutoffs: Packed
    time: Seconds  # on the replica's calendar
    max_age_s: Seconds | None
    folder: FolderId = b""  # its own
    gone: FolderIds = []  # those of the engine's folders that it need report no more


# Chunks of answers, as chunks.py writes them. A replica passes a batch on as it came.
ChunkBatch = Annotated[bytes, Meta(max_length=MAX_BATCH_BYTES)]
# A log is in the order of its chunks' times, answers and starts.
Position = tuple[Time, int, int]


class Sync(Struct, tag="sync", omit_defaults=True):
    """From an engine with a scope. It brings text, and may ask for text."""

    serial: Count  # 0 wants no reply
    checksum: Checksum  # of the cutoffs under which all of its text may be kept
    live: ChunkBatch = b""  # what the engine's own requests have committed since its last
    backlog: ChunkBatch = b""  # older text, which the replica may lack
    cursor: Count | None = None  # from the last reply, if it wants the other engines' live text
    max_live_bytes: Annotated[int, Meta(ge=0, le=MAX_LIVE_BYTES)] = 0
    wants_backlog: bool = False
    position: Position | None = None  # from which that goes back in time. None is the newest.


class Synced(Struct, tag="synced", omit_defaults=True):
    serial: Count
    checksum: Checksum | None  # None if nothing was taken or sent
    interval_s: Seconds  # the least between two messages with live text
    cursor: Count = 0
    live: Annotated[list[ChunkBatch], _PER_SESSION] = []
    backlog: ChunkBatch = b""
    position: Position | None = None  # where that goes on, if it does
    # Of the engine's backlog: whether any was news, and the time of the replica's oldest text.
    had_news: bool = False
    is_whole: bool = True  # whether the replica holds all of it now
    oldest: Time = 0.0
    loaded_at: Time | None = None  # when the scope last got text from a log, if it has


class Forget(Struct, tag="forget"):
    """From `starsd control`, which needs no hello. Repeating it changes nothing."""

    version: int
    name: Annotated[bytes, Meta(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]
    number: OrderNumber
    age_s: Seconds = 0.0  # since the command began
    # The folders that no longer exist, by the operator's word.
    gone: FolderIds = []


class Forgotten(Struct, tag="forgotten"):
    """It is sent once the replica's disk has caught up."""

    version: int
    number: OrderNumber  # of the name's newest order, which may not be this one
    known_s: Seconds  # how long the replica has known that order
    num_tokens: Count  # that it erased then
    num_keyless_tokens: Count  # those of them that were saved before it had `--keys`
    knows_scope: bool  # whether it has ever had text or an engine of that name
    folder: FolderId  # its own
    folders: Folders  # the others that the tenant's engines have told it of
    problem: Text = ""  # why it may still hold some


class Save(Struct, tag="save"):
    """From `starsd control load`, after its last batch."""

    version: int


class Saved(Struct, tag="saved"):
    """It is sent once the replica's disk has caught up."""

    version: int
    boot_id: bytes
    folder: FolderId
    problem: Text = ""  # why a restart may lose the text


class Pause(Struct, tag="pause"):
    """From `starsd control` too. It holds for all engines of the sender's tenant."""

    version: int
    paused: bool
    time: OrderNumber = 0  # as a Unix time in nanoseconds
    all_tenants: bool = False  # which takes the service's own key


class Paused(Struct, tag="paused"):
    """It is sent once the replica's disk has caught up."""

    version: int
    num_engines: Count
    pauses: Pauses
    problem: Text = ""  # why a restart may undo it


class ListScopes(Struct, tag="list_scopes"):
    """From `starsd control` too. It asks for the sender's tenant's."""

    version: int
    scope: Digest = b""  # or only for those of this name, a request's own among them


class ListedScope(Struct):
    name: Text  # or the start of its digest, if no engine has named it
    tokenizer: bytes  # its fingerprint's digest
    num_tokens: Count
    newest_s: Seconds  # the ages of its answers
    oldest_s: Seconds
    num_engines: Count
    num_inner: Count  # the requests' own scopes within it


class ScopeList(Struct, tag="scope_list"):
    version: int
    scopes: list[ListedScope]
    max_tokens: Count  # `--memory-tokens`


Order = Forget | Save | Pause | ListScopes
OrderReply = Forgotten | Saved | Paused | ScopeList
EngineMessage = Hello | Step | Renew | Sync | Order
ServiceMessage = Welcome | Refusal | StepReply | Renewal | Synced | OrderReply
