"""Takes an engine's text, and gives it the other engines'."""

from __future__ import annotations

from starsd_vllm.memory.scope_logs import Memory
from starsd_vllm.protocol.chunks import FULL_BATCH_BYTES, read_batch, take, write_batch
from starsd_vllm.protocol.messages import Sync, Synced
from starsd_vllm.service.registry import Engine, Registry

# Each further engine makes all of them wait this much longer between two messages. Their chunks
# then grow, so that a large fleet takes no more messages than a small one.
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
    """Text passes only between ends that have carried out the same erasures."""
    scope_log = memory.scope_logs[engine.scope]
    time = memory.time(now)
    checksum = memory.erasures.tables[engine.tenant].checksum
    interval_s = INTERVAL_S * max(len(registry) - NUM_UNPACED_ENGINES, 0)
    if is_paused or message.checksum != checksum:
        return Synced(message.serial, None, interval_s)
    reply = Synced(message.serial, checksum, interval_s)
    journal = scope_log.journal
    live, backlog = (
        read_batch(batch, 0.0, memory.horizon(now), time)
        for batch in (message.live, message.backlog)
    )
    if live:
        journal.add(engine.index, message.live, min([chunk.time for chunk in live]), time)
        memory.add(engine.scope, live)
    # Old text must not push out newer text, or two ends would offer each other the same for ever.
    news = list(filter(scope_log.log.has, memory.add(engine.scope, backlog, may_evict=False)))
    if any(chunk.age_at_load_s is not None for chunk in news):
        scope_log.loaded_at = time  # A load is too much for the journal, so engines ask for it.
    elif news:
        chunks, _ = take(iter(news), FULL_BATCH_BYTES)
        journal.add(engine.index, write_batch(chunks), min(chunk.time for chunk in chunks), time)
    if message.backlog:
        reply.is_whole = all(map(scope_log.log.has, backlog))
        reply.had_news = bool(news)
        reply.oldest = min(scope_log.log.oldest(), time)
    if message.cursor is not None:
        reply.live = journal.read(engine.index, message.cursor, message.max_live_bytes)
    if message.wants_backlog:
        chunks, reply.position = take(
            scope_log.log.newest_first(message.position), FULL_BATCH_BYTES
        )
        reply.backlog = write_batch(chunks)
    reply.loaded_at = scope_log.loaded_at
    reply.cursor = journal.cursor
    return reply
