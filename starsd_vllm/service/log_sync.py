"""The replica's end of a `Sync`: it stores an engine's text, and replies with the other engines'.

A scope's *log* has all of its answers. Its *journal* has the batches of the last few seconds, which
engines read from a cursor as live text. `client/log_sync.py` explains the whole exchange.
"""

from __future__ import annotations

from starsd_vllm.memory.scope_logs import Memory, ScopeLog
from starsd_vllm.protocol.chunks import FULL_BATCH_BYTES, Chunk, read_batch, take, write_batch
from starsd_vllm.protocol.messages import Sync, Synced
from starsd_vllm.service.registry import Engine, Registry

# Each engine beyond the first NUM_UNPACED_ENGINES makes all of them wait INTERVAL_S longer between
# two messages. Their chunks then grow, so a large fleet sends no more messages than a small one.
INTERVAL_S = 0.001
NUM_UNPACED_ENGINES = 8


def sync(
    memory: Memory,
    engine: Engine,
    message: Sync,
    registry: Registry,
    now: float,
    *,
    is_paused: bool,
) -> Synced:
    """Store the text that a `Sync` brings, and return the reply.

    Text passes only between ends that have carried out the same erasures, and not during a pause.
    """
    scope_log = memory.scope_logs[engine.scope]
    time = memory.time(now)
    checksum = memory.erasures.tables[engine.tenant].checksum
    interval_s = INTERVAL_S * max(len(registry) - NUM_UNPACED_ENGINES, 0)
    if is_paused or message.checksum != checksum:
        return Synced(message.serial, checksum=None, interval_s=interval_s)
    reply = Synced(message.serial, checksum=checksum, interval_s=interval_s)
    log = scope_log.log
    journal = scope_log.journal

    # Both batches are checked before either is stored.
    horizon = memory.horizon(now)
    live = read_batch(message.live, offset_s=0.0, horizon=horizon, now=time)
    backlog = read_batch(message.backlog, offset_s=0.0, horizon=horizon, now=time)
    if live:
        journal.add(engine.index, message.live, min([chunk.time for chunk in live]), time)
        memory.add(engine.scope, live)
    # Old text must not push out newer text, or two ends would offer each other the same for ever.
    added = memory.add(engine.scope, backlog, may_evict=False)
    stored = list(filter(log.has, added))  # A full log drops its oldest text again at once.
    _pass_on(scope_log, engine, stored, time)

    if message.backlog:
        reply.is_whole = all(map(log.has, backlog))
        reply.had_news = bool(stored)
        reply.oldest = min(log.oldest(), time)
    if message.cursor is not None:
        reply.live = journal.read(engine.index, message.cursor, message.max_live_bytes)
    if message.wants_backlog:
        chunks, reply.position = take(log.newest_first(message.position), FULL_BATCH_BYTES)
        reply.backlog = write_batch(chunks)
    reply.loaded_at = scope_log.loaded_at
    reply.cursor = journal.cursor
    return reply


def _pass_on(scope_log: ScopeLog, sender: Engine, stored: list[Chunk], time: float) -> None:
    """Let the scope's other engines learn of the chunks that a backlog has added to the log."""
    if any(chunk.age_at_load_s is not None for chunk in stored):
        # `starsd control load` brings too much for the journal, so engines ask for the whole log.
        scope_log.loaded_at = time
    elif stored:
        chunks, _ = take(iter(stored), FULL_BATCH_BYTES)
        oldest = min(chunk.time for chunk in chunks)
        scope_log.journal.add(sender.index, write_batch(chunks), oldest, time)
