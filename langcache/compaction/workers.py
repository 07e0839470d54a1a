"""Compaction on several workers, where no reply carries the record from one to the next."""

from langcache.compaction.history import ENTRY_BYTES, History
from langcache.compaction.record import CompactionRecord, digest, digests
from langcache.engine.engine import Engine
from langcache.engine.io import IO
from langcache.planning.rules import DAY
from langcache.planning.tables import Table
from langcache.records.replies import REPLIES

RECORDS = Table("compactions", CompactionRecord, capacity=16 * 2**20, lifetime=7 * DAY)
"""Sealed records, by the start of their history. The weights are bytes."""


def share(engine: Engine, history: History) -> None:
    """Put the history's record where the other workers will look for it."""
    if engine.store.shared and (covers := history.record.covers):
        sealed = history.seals.seal(history.record)
        weight = ENTRY_BYTES + len(sealed.encrypted_summary or "")
        engine.store.commit([RECORDS.put(_keys(history, covers)[-1], sealed, weight=weight)])


async def adopt_shared(engine: Engine, history: History, io: IO) -> bool:
    """Take up a further compaction that another worker has made, and say whether there was one."""
    if not (store := engine.store).shared:
        return False
    keys = _keys(history, len(history.messages))
    await io.call(store.load, store.aload, [(RECORDS, key) for key in keys])
    return history.adopt([record for key in keys if (record := store.get(RECORDS, key))])


def turns_since_served(engine: Engine, history: History) -> int | None:
    """Count the replies since this process last had the conversation, which is 1 for a lone worker.

    `None` if it has not had it. Each call is noted for the next.
    """
    messages, texts = history.messages, engine.store.texts
    key, length = (history.scope, "served", digest(messages[:1])), history.last_reply + 1
    before, last_reply = texts.get(key) or (0, None)
    texts.put(key, (length, digest(messages[length - 2 : length])), ENTRY_BYTES)
    if not 0 < before < length or digest(messages[before - 2 : before]) != last_reply:
        return None
    return sum(message.type in REPLIES for message in messages[before:length])


def _keys(history: History, length: int) -> list[bytes]:
    """Name the history's start at each power of two, since a reader knows no record's length."""
    hashes = digests(history.messages, (1 << power for power in range(length.bit_length())))
    scope = ascii(history.scope)
    return [history.seals.key.digest(f"{scope}{each}".encode())[:16] for each in hashes.values()]
