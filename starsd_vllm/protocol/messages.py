"""The protocol's specification: every message, who sends it, when, and what its fields mean.

Any change to what travels takes a new VERSION, and both ends must have the same one. A message's
fields travel by name. Those of a record that is `array_like`, or a NamedTuple, travel in order.

A *replica* is one process of the service. Replicas never talk to each other, so an engine has each
of these exchanges with each replica:

    from an engine   when                                          the replica's reply
    Hello            on connecting, until it is welcomed           Welcome
    Step             in each step, and as requests start and end   StepReply, any number of them
    Renew            every second, if the engine has a scope       Renewal
    Sync             as answers grow, if the engine has a scope    Synced, if it asks for one

`starsd control` gives *orders* to every replica. An order needs no Hello.

    the order        the command                                   the replica's reply
    Forget           forget                                        Forgotten
    Save             load, after it has sent its text in Syncs     Saved
    Pause            pause, resume                                 Paused
    ListScopes       scopes, load                                  ScopeList

A replica may reply to any message with a Refusal. No message names its sender's *tenant*, because
the replica knows that from the connection's key.

Token ids travel as little-endian uint32, packed into `bytes`. A *session* is one request at one
replica, and its *history* is the request's prompt and its answer so far. The *replica's clock* is
the Unix time as that replica keeps it: read at its start, and then advanced by a monotonic clock.
"""

from __future__ import annotations

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from starsd_vllm.protocol.counters import COUNT, SECONDS, Counters
from starsd_vllm.protocol.cutoffs import ENTRY, MAX_NAMES, MAX_ORDER_NUMBER
from starsd_vllm.protocol.scopes import DIGEST_BYTES, Digest, Owner
from starsd_vllm.protocol.tokens import TOKEN_BYTES

VERSION = 9

# Limits

MAX_FRAME_BYTES = 8 << 20
# The most that the frames of hidden states after one message may have together.
MAX_STATES_BYTES = 64 << 20
# The longest window, and the most tokens in an `Open`.
MAX_MODEL_LEN = 1 << 20
MAX_HISTORY_LEN = 1 << 30
# The most tokens that a step may add to a history. To add more, the engine opens the session again.
MAX_UPDATE_TOKENS = 256
MAX_DRAFT_LEN = 32
# vLLM keeps a seed in a signed 64-bit integer.
MIN_SEED = -(1 << 63)
MAX_SEED = (1 << 63) - 1
MAX_SESSIONS_PER_ENGINE = 4096
MAX_VOCAB_SIZE = 1 << 22
# The largest vocabulary that can be translated: its tokens, and their bytes together. Gemma's has
# half as many tokens, with 2 MB.
MAX_TRANSLATED_TOKENS = 1 << 19
MAX_TRANSLATED_BYTES = 4 << 20
# A token with more bytes than this is left out of a translation.
MAX_TOKEN_LEN = 255
# The most characters in a name, a warning or an error message.
MAX_TEXT_LEN = 1024
# The largest batch of chunks. Adding one to a log holds the service up for a few milliseconds.
MAX_BATCH_BYTES = 160 << 10
# The most live text that an engine may ask for in one `Sync`.
MAX_LIVE_BYTES = 512 << 10
# The length of a state folder's identity.
FOLDER_ID_BYTES = 6
# The most state folders that an engine or a replica keeps track of for one tenant.
MAX_FOLDERS = 1024

# Every `Step` gets a reply, if only an empty one, unless the engine has had one this recently. So
# an engine can tell a dead replica from one that has nothing to say.
ACKNOWLEDGE_S = 1.0

# The types of fields. `codec.py` refuses a message that breaks their bounds.

Text = Annotated[str, Meta(max_length=MAX_TEXT_LEN)]
Count = Annotated[int, COUNT]
Length = Annotated[int, Meta(ge=0, le=MAX_HISTORY_LEN)]
Seed = Annotated[int, Meta(ge=MIN_SEED, le=MAX_SEED)]
Seconds = Annotated[float, SECONDS]
Time = Annotated[float, Meta(ge=-1e12, le=1e12)]
Layers = Annotated[list[Annotated[int, Meta(ge=0, le=4096)]], Meta(max_length=16)]
# Of two orders about the same thing, the one with the higher number is the newer.
OrderNumber = Annotated[int, Meta(ge=0, le=MAX_ORDER_NUMBER)]
# The identity of a replica's `--state-dir`. It is empty for a replica that has none.
FolderId = Annotated[bytes, Meta(max_length=FOLDER_ID_BYTES)]
FolderIds = Annotated[list[FolderId], Meta(max_length=MAX_FOLDERS)]
# A table of cutoffs, as `Cutoffs.pack` writes it, and its `Cutoffs.checksum`.
PackedCutoffs = Annotated[bytes, Meta(max_length=MAX_NAMES * ENTRY.size)]
Checksum = Annotated[bytes, Meta(max_length=8)]
# Chunks of answers, as `chunks.write_batch` writes them. Empty bytes are a batch without chunks.
ChunkBatch = Annotated[bytes, Meta(max_length=MAX_BATCH_BYTES)]
# Where a chunk stands in a scope's log, which is sorted by these: its `time`, `answer` and `start`.
LogPosition = tuple[Time, int, int]
_PER_SESSION = Meta(max_length=MAX_SESSIONS_PER_ENGINE)


class Pauses(NamedTuple):
    """The newest orders to pause or resume that hold for a tenant.

    Welcomes, steps and their replies all carry this record, so engines pass an order on to any
    replica that missed it. An order is a number that grows with time. It is odd for a pause, and
    even for a resumption.
    """

    tenant_order: OrderNumber = 0  # the newest order that the tenant gave for itself
    operator_order: OrderNumber = 0  # the newest order that the operator gave for all tenants
    # An HMAC of `operator_order` under the service's key, so that no tenant can forge that order.
    signature: Annotated[bytes, Meta(max_length=16)] = b""

    @property
    def is_paused(self) -> bool:
        """Whether either of the two orders is a pause."""
        return bool((self.tenant_order | self.operator_order) & 1)

    def merged(self, other: Pauses) -> Pauses:
        """The newer order of each kind. The operator's order keeps its signature."""
        operator_order, signature = max(
            (self.operator_order, self.signature), (other.operator_order, other.signature)
        )
        return Pauses(max(self.tenant_order, other.tenant_order), operator_order, signature)


NEVER_PAUSED = Pauses()


# The handshake


class Fingerprint(Struct, frozen=True, omit_defaults=True):
    """In a `Hello`: a summary of the engine's map from tokens to ids. See `vocabulary.py`."""

    size: Annotated[int, Meta(ge=1, le=MAX_VOCAB_SIZE)]  # the highest id, plus one
    special_ids: bytes  # the packed ids of the added tokens, and the ids that have no token
    digest: bytes  # a hash of all the other tokens and their ids
    # The same hash, but of the tokens' bytes and not of their names. Empty if the two are equal.
    byte_digest: bytes = b""


class TokenBytes(Struct, frozen=True):
    """In a `Hello`: the bytes that each of the engine's tokens stands for. See `token_bytes.py`."""

    # For each id, the number of its token's bytes, as a uint8.
    lengths: Annotated[bytes, Meta(min_length=1, max_length=MAX_TRANSLATED_TOKENS)]
    # All tokens' bytes, in the order of their ids.
    joined: Annotated[bytes, Meta(max_length=MAX_TRANSLATED_BYTES)]
    # The packed ids of the added tokens that users see, such as `<think>`.
    markers: Annotated[bytes, Meta(max_length=MAX_TRANSLATED_TOKENS * TOKEN_BYTES)]
    # Whether the tokenizer's merges start from bytes. SentencePiece's start from whole characters.
    is_byte_level: bool


class Target(Struct, frozen=True):
    """In a `Hello`: the hidden states that the engine can supply. See `target.py`.

    A head in the service describes the states that it needs in the same way.
    """

    name: Text  # the target model's name, for error messages
    num_layers: Length  # 0 if the model's config does not say
    hidden_size: Length  # likewise
    aux_layers: Layers  # the layers whose states are sent. An empty list means the last state.
    dtype: Text  # the states' dtype, such as "bfloat16"
    sample: bytes  # a few of the embedding's weights as float32, or empty if they cannot be read


# The `Hello.step` of `starsd check` and `starsd control load`, which say hello but are no engines.
CHECK = "check"


class Hello(Struct, tag="hello"):
    """An engine's first message on a connection, which it repeats until it has a reply."""

    version: int  # the engine's VERSION
    # A random identity. The engine keeps it when it reconnects, and so keeps its sessions.
    tag: Annotated[bytes, Meta(min_length=8, max_length=64)]
    name: Text  # the engine's name in the service's log and metrics
    # The engine's share of a busy replica, relative to the other engines' weights.
    weight: Annotated[float, Meta(ge=0.01, le=100)]
    tokenizer: Text  # the tokenizer's name, for error messages
    fingerprint: Fingerprint  # tells whether a draft model gives tokens the engine's ids
    # Only a service of release 0.3 or earlier reads this. It can then say why it refuses.
    min_version: int = VERSION
    target: Target | None = None  # None if the engine cannot send hidden states
    step: Text = "blocking"  # the kind of step that the engine runs: "blocking", "mailbox" or CHECK
    scope: Text | None = None  # the name of the scope in which the engine shares answers, if any
    ngram: bool = False  # whether guesses may also draw on n-grams of a session's own history
    draft_model: Text | None = None  # the model that the engine wants. None lets the service pick.
    # What the service needs to translate for another tokenizer. It takes a megabyte or two, so the
    # engine includes it only after an UNKNOWN_TOKENS refusal.
    token_bytes: TokenBytes | None = None
    # The digest of `token_bytes`, which is sent even when they are not. It is empty if the
    # tokenizer cannot be translated, and `untranslatable` then gives the reason.
    token_bytes_digest: Annotated[bytes, Meta(max_length=16)] = b""
    untranslatable: Text = ""


class Limits(Struct, frozen=True):
    """In a `Welcome`: the limits that the engine must keep to at this replica."""

    max_frame_bytes: Annotated[int, Meta(ge=1 << 16)]  # the largest frame that the replica reads
    max_model_len: Annotated[int, Meta(ge=32, le=MAX_MODEL_LEN)]  # the draft model's window
    # The most tokens in an `Open`. The replica has no use for more of a history.
    max_opening_len: Annotated[int, Meta(ge=32, le=MAX_MODEL_LEN)]
    # How many of a history's first tokens an `Open` keeps, however many it skips after them.
    sink_len: Annotated[int, Meta(ge=1, le=1024)]
    max_draft_len: Annotated[int, Meta(ge=1)]  # the highest `Step.k` that the replica serves
    max_sessions: Annotated[int, Meta(ge=1)]  # the most sessions that the engine may have open


class Welcome(Struct, tag="welcome"):
    """A replica's reply to a `Hello` that it accepts. The engine may then send other messages."""

    version: int  # the replica's VERSION
    boot_id: bytes  # random at each start of the replica, so a change shows a restart
    model: Text  # the name of the engine's draft model, or else of all that the replica serves
    limits: Limits
    # Whether the replica still knew `Hello.tag`. If not, it has none of the engine's sessions.
    resumed: bool
    draining: bool = False  # as in `StepReply`
    wants_states: bool = False  # whether the model is a head, so that steps must carry `States`
    has_model: bool = True  # whether a model drafts for this engine. If not, it opens no sessions.
    translates: bool = False  # whether that model has another tokenizer than the engine
    # Whether the model drafts past the draft that is being verified. If not, most drafts need a
    # wait.
    looks_ahead: bool = True
    # Why the engine has no model, for its log. It completes "The draft service at HOST ...".
    warning: Text = ""
    # During a pause the replica opens no sessions, and has closed those that it had.
    pauses: Pauses = NEVER_PAUSED


class Refusal(Struct, tag="refusal"):
    """A replica's reply to any message that it does not accept.

    Except after UNKNOWN_ENGINE and UNKNOWN_TOKENS, the engine logs the message, reconnects, and
    says hello again a second later.
    """

    code: Text  # a short name for the cause, such as "version", "tokenizer" or "protocol"
    # The cause and its fix. It completes "the draft service at HOST refuses this engine: ...".
    message: Text
    # If the engine offered the wrong layers' states: the `Target.aux_layers` that the head needs.
    aux_layers: Layers | None = None


# These two codes need no operator, because the engine says hello again at once.
# The replica has had no `Hello` on this connection, or has dropped the engine's record since.
UNKNOWN_ENGINE = "unknown_engine"
# The replica wants to translate for the engine, so the next `Hello` must include `token_bytes`.
UNKNOWN_TOKENS = "unknown_tokens"


# Drafting


class Open(Struct, array_like=True, gc=False):
    """In a `Step`: opens a session, and gives its history so far.

    The engine sends one when a request starts, and again when a session must be rebuilt, as after
    the replica has lost it.
    """

    session: Count  # the session's number in later messages. The engine counts from 1.
    # The history. If that is too long for one opening, this has its first `Limits.sink_len` tokens
    # and its tail, and `num_skipped` counts the tokens between them.
    tokens: bytes
    num_skipped: Length
    # How many of the history's first tokens the engine found in its own prefix cache. The replica
    # reuses no more than these from its KV cache.
    num_cached: Length
    temperature: Annotated[float, Meta(ge=0, le=1e6)]  # the request's sampling temperature
    num_answered: Length = 0  # how many of the history's last tokens are answer, and not prompt
    owner: Owner = Owner()  # the part of the engine's scope that the request reads and writes
    may_train: bool = False  # whether the answer may be stored, and so may train an adapter
    age_s: Seconds = 0.0  # how long before `Step.time` the request began
    # The request's seed, if guesses may use the noise that the target samples with.
    seed: Seed | None = None

    @property
    def history_len(self) -> int:
        """The length of the whole history, with the skipped tokens."""
        return len(self.tokens) // TOKEN_BYTES + self.num_skipped


class Updates(Struct, array_like=True, gc=False):
    """In a `Step`: each session's newly committed tokens, and the draft that is being verified.

    The first four fields are columns of little-endian numbers, with one row for each session. See
    `columns.py`. The replica skips tokens that it already has. If an update starts beyond the end
    of the replica's copy of the history, the session is lost.
    """

    sessions: bytes  # uint64: the session's number
    starts: bytes  # uint32: the position in the history of the first new token
    lengths: bytes  # uint16: the number of new tokens
    draft_lengths: bytes  # int8: the draft's length, or -1 if the engine is waiting for a draft
    tokens: bytes  # all sessions' new tokens, joined in the order of the rows
    drafts: bytes  # all sessions' drafts, joined in the same order


class States(Struct, array_like=True, gc=False):
    """In a `Step`: describes one frame of the target's hidden states, which a head drafts from.

    The frames follow the step's own frame, in the order of these records. Each has the raw states
    of consecutive positions of one session, in the shape and dtype that `Hello.target` gave.
    """

    session: Count  # the session's number
    start: Length  # the position in the history of the frame's first state
    tokens: bytes  # for each state, the token at the next position


class Step(Struct, tag="step", omit_defaults=True):
    """An engine's report of what has happened to its sessions.

    The engine sends one in each of its steps, and one before that if it waits for drafts. It also
    sends steps without `updates`, as when a request starts or ends. The replica applies the parts
    in this order: `releases`, `opens`, `ends`, `states`, `updates`.
    """

    releases: Annotated[list[Count], _PER_SESSION] = []  # the numbers of the sessions to close
    opens: Annotated[list[Open], _PER_SESSION] = []
    # Pairs of a session's number and a length. The session's user receives no more of the history
    # than that, as after a stop string, so later tokens must not train an adapter.
    ends: Annotated[list[tuple[Count, Length]], _PER_SESSION] = []
    updates: Updates | None = None
    # The drafts that the engine wants for the updated sessions. A draft is complete at k tokens, or
    # where the chance that all of its tokens are accepted falls below `min_confidence`.
    k: Annotated[int, Meta(ge=1, le=MAX_DRAFT_LEN)] = 1
    min_confidence: Annotated[float, Meta(ge=0, le=1)] = 0.0
    # How long the engine will wait for drafts, if it waits, or else how soon its next step is due.
    due_s: Seconds = 0.0
    counters: Counters | None = None  # the engine's totals at this replica, for the metrics
    states: Annotated[list[States], _PER_SESSION] = []
    # How many steps with states the engine has sent since its last welcome. The replica confirms
    # each new value in `StepReply.serial`, so that the engine can limit the states in flight.
    serial: Count = 0
    # When the step was sent, on the replica's clock. `Open.age_s` counts from then, however late
    # the step is read. It is None until the engine has had a `Renewal`.
    time: Seconds | None = None
    waited_s: Seconds = 0.0  # how long the engine has waited for drafts in this step
    pauses: Pauses = NEVER_PAUSED  # the newest orders that the engine has heard from any replica


class Tables(Struct, array_like=True, gc=False):
    """In a `StepReply`: a table of guesses for each of some sessions, which replaces its last.

    The first three fields are columns of little-endian numbers, with one row for each session. See
    `columns.py`. `guesses.py` describes one table's tokens and confidences.
    """

    sessions: bytes  # uint64: the session's number
    starts: bytes  # uint32: the length of the history that the guesses continue
    ends: bytes  # uint32: the number of tokens in this table and those before it
    tokens: bytes  # all tables' tokens, joined in the order of the rows
    confidences: bytes  # one byte for each of those tokens


class StepReply(Struct, tag="step_reply", omit_defaults=True):
    """A replica's guesses for an engine, and its own state.

    Replies do not pair up with steps. The replica sends one whenever it has something to tell:
    awaited drafts at once, and look-ahead by the middle of the engine's step and again near its
    end. Also see ACKNOWLEDGE_S.
    """

    tables: Tables | None = None
    # Sessions whose drafts the engine should not wait for. Either they cannot be ready in time, or
    # a head lacks their newest hidden state.
    declined: Annotated[list[int], _PER_SESSION] = []
    # Sessions that the replica no longer has. The engine opens them again.
    lost: Annotated[list[int], _PER_SESSION] = []
    # Sessions that got no slot in the KV cache, or gave theirs up because the engine had more than
    # its share. The engine opens them again later, or at another replica.
    no_room: Annotated[list[int], _PER_SESSION] = []
    pass_s: Seconds = 0.0  # the time to draft one token for a typical session of this engine
    overloaded: bool = False  # whether the engine asks for so much that waiting would not pay
    load: Annotated[float, Meta(ge=0, le=1e12)] = 0.0  # the replica's `starsd:load`
    draining: bool = False  # whether the replica is about to stop, so new sessions go elsewhere
    serial: Count = 0  # the last `Step.serial` that the replica has received
    # Set if all awaited drafts were declined because their prompts are still unread. It is how soon
    # the replica could have half of those drafts.
    retry_s: Seconds = 0.0
    pauses: Pauses = NEVER_PAUSED  # as in `Welcome`


# Leases and cutoffs. `cutoffs.py` says what a cutoff is.


class Folder(Struct, array_like=True):
    """In a `Renew` or a `Forgotten`: a replica's `--state-dir`.

    A folder retains text while its replica is stopped, so `forget` must know of all folders.
    """

    identity: FolderId
    label: Text  # the name by which an engine knows the folder's replica
    silent_s: Seconds  # how long ago an engine last heard from that replica


Folders = Annotated[list[Folder], Meta(max_length=MAX_FOLDERS)]


class Renew(Struct, tag="renew", omit_defaults=True):
    """An engine's request to renew its lease, which lets it retain its scope's older answers.

    An engine with a scope sends one every second, and at once if it learns of a cutoff or a folder.
    """

    asked_at: Seconds  # when this was sent, on the engine's clock
    checksum: Checksum  # the checksum of the engine's cutoffs
    # The engine's cutoffs, on the replica's clock. They are included only if the checksum in the
    # last `Renewal` differs from the engine's.
    cutoffs: PackedCutoffs = b""
    folders: Folders = []  # the state folders of all the replicas that the engine has met


class Renewal(Struct, tag="renewal"):
    """A replica's reply to a `Renew`. It is also sent unasked when a name is forgotten."""

    asked_at: Seconds  # the last `Renew.asked_at`, from which the lease runs
    checksum: Checksum  # the checksum of the replica's cutoffs for this tenant
    cutoffs: PackedCutoffs  # those cutoffs, or empty if the last `Renew` had the same checksum
    time: Seconds  # when this was sent, on the replica's clock. It lets the engine convert times.
    max_age_s: Seconds | None  # the replica's `--memory-max-age`, which the engine keeps to too
    folder: FolderId = b""  # the replica's own state folder
    # Those of `Renew.folders` that an operator has declared gone. The engine stops reporting them.
    gone: FolderIds = []


# Shared answers. `client/log_sync.py` explains live text and backlogs.


class Sync(Struct, tag="sync", omit_defaults=True):
    """Text from an engine's copy of its scope's log, and a request for text that the engine lacks.

    An engine with a scope sends these as its answers grow, and while either end may lack older
    text. `starsd control load` sends its text in them too.
    """

    serial: Count  # a number for the reply to repeat, or 0 if the engine wants no reply
    # The checksum of the cutoffs that all of this text has passed. Unless the replica's own is the
    # same, it neither takes nor gives any text.
    checksum: Checksum
    # What the engine's own requests have committed since its last `Sync`. The replica passes this
    # batch on to the scope's other engines as it came.
    live: ChunkBatch = b""
    backlog: ChunkBatch = b""  # older text, which the replica may lack
    # The last `Synced.cursor`, to ask for the other engines' live text since then. With None, the
    # engine asks for no live text.
    cursor: Count | None = None
    # The replica adds live batches to its reply until they have at least this many bytes.
    max_live_bytes: Annotated[int, Meta(ge=0, le=MAX_LIVE_BYTES)] = 0
    wants_backlog: bool = False  # whether the engine asks for a batch of older text
    # Where that batch begins, going back in time: the last `Synced.position`, or an older one. None
    # begins at the newest text.
    position: LogPosition | None = None


class Synced(Struct, tag="synced", omit_defaults=True):
    """A replica's reply to a `Sync` whose serial is not 0."""

    serial: Count  # the `Sync.serial`
    # The checksum that both ends have. It is None if the replica took no text and sent none,
    # because its checksum differs or the tenant is paused.
    checksum: Checksum | None
    interval_s: Seconds  # the least time that the engine leaves between its messages with live text
    cursor: Count = 0  # marks the newest live text that the replica has, for the next `Sync`
    live: Annotated[list[ChunkBatch], _PER_SESSION] = []  # the other engines' live text, if asked
    backlog: ChunkBatch = b""  # older text, if asked for, with the newest answers first
    # Where the next batch of that begins, or None after the last.
    position: LogPosition | None = None
    # The next three fields are set only if the `Sync` brought a backlog.
    had_news: bool = False  # whether any of that text was new to the replica, which now holds it
    is_whole: bool = True  # whether the replica now holds every chunk of that text
    oldest: Time = 0.0  # the time of the replica's oldest text in this scope
    # When the scope last got text that comes from `starsd control load`, if it has. Such text is
    # not passed on as live text, so an engine that sees a new time here asks for the whole log.
    loaded_at: Time | None = None


# Orders. `starsd control` repeats an order until it has a reply. An order holds for its sender's
# tenant, and its `version`, like that of its reply, is the sender's VERSION.


class Forget(Struct, tag="forget"):
    """An order to erase a name's text from before now. Repeating an order changes nothing."""

    version: int
    # The digest of an engine's scope, of a request's own scope, or of a cache salt.
    name: Annotated[bytes, Meta(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]
    number: OrderNumber  # as in `Cutoff`
    age_s: Seconds = 0.0  # how long ago the command began, which is the moment of the cutoff
    gone: FolderIds = []  # state folders that the operator says have been deleted for good


class Forgotten(Struct, tag="forgotten"):
    """The reply to a `Forget`. It is sent once the text has left the replica's disk too."""

    version: int
    number: OrderNumber  # that of the name's newest order, which may be another than this one
    known_s: Seconds  # how long the replica has known that order
    num_tokens: Count  # how many tokens the replica erased for that order
    num_keyless_tokens: Count  # how many of those it had saved before it had `--keys`
    knows_scope: bool  # whether the replica has ever had text or an engine of that name
    folder: FolderId  # the replica's own state folder
    folders: Folders  # the other state folders that the tenant's engines have reported
    problem: Text = ""  # why the replica may still hold some of the text, if it may


class Save(Struct, tag="save"):
    """An order to write the logs to disk. `starsd control load` sends it after its last batch."""

    version: int


class Saved(Struct, tag="saved"):
    """The reply to a `Save`. It is sent once the replica's disk has the text."""

    version: int
    boot_id: bytes  # as in `Welcome`. If it has changed, a restart may have lost earlier batches.
    folder: FolderId  # the replica's own state folder. If it has none, nothing was saved.
    problem: Text = ""  # why saving failed, so that a restart may lose the text


class Pause(Struct, tag="pause"):
    """An order to pause or resume drafting and the sharing of answers, for all of a tenant."""

    version: int
    paused: bool  # True to pause, and False to resume
    time: OrderNumber = 0  # when the order was given, as a Unix time in nanoseconds
    # Whether the order holds for all tenants. Under `--keys`, that takes the service's own key.
    all_tenants: bool = False


class Paused(Struct, tag="paused"):
    """The reply to a `Pause`. It is sent once the replica's disk has the order."""

    version: int
    num_engines: Count  # how many of the replica's engines the order holds for
    pauses: Pauses  # the orders that now hold. The operator's pause outlasts a tenant's resumption.
    problem: Text = ""  # why saving failed, so that a restart may undo the order


class ListScopes(Struct, tag="list_scopes"):
    """An order to list the tenant's scopes."""

    version: int
    # If not empty, only text of this name is listed: that of an engine's scope, or of a request's
    # own scope within one.
    scope: Digest = b""


class ListedScope(Struct):
    """In a `ScopeList`: one scope that engines have joined or that has text."""

    name: Text  # the scope's name, or the start of its digest if no engine has told the name
    tokenizer: bytes  # the `Fingerprint.digest` of the scope's engines
    num_tokens: Count  # the tokens of its answers
    newest_s: Seconds  # the age of its newest answer
    oldest_s: Seconds  # the age of its oldest answer
    num_engines: Count  # the engines that are in it
    num_inner: Count  # the requests' own scopes that have text within it


class ScopeList(Struct, tag="scope_list"):
    """The reply to a `ListScopes`."""

    version: int
    scopes: list[ListedScope]  # sorted by name
    max_tokens: Count  # the replica's `--memory-tokens`


Order = Forget | Save | Pause | ListScopes
OrderReply = Forgotten | Saved | Paused | ScopeList
EngineMessage = Hello | Step | Renew | Sync | Order
ServiceMessage = Welcome | Refusal | StepReply | Renewal | Synced | OrderReply
