"""Chooses a request's cache key, where that steers it to the machine which holds its prefix."""

from langcache.planning.lookup import CacheLookup
from langcache.planning.prompt import Prompt
from langcache.planning.records import SHARD_OF, SHARDS
from langcache.planning.shards import MAX_SHARDS, CacheKeyShards
from langcache.planning.tables import Key, Snapshot, Update

ROUTED_CHARS = 1024
"""Without a key, OpenAI routes by about the first 256 tokens. Requests that agree on those share
one key, so that no key parts what the default keeps together, until its machine is full.
https://developers.openai.com/api/docs/guides/prompt-caching"""
DOCUMENT_CHARS = 4096
"""First messages that agree on so much, the least that is cached, go to the same shard."""


def keys_to_load(prompt: Prompt) -> list[Key]:
    """List the records that `choose_shard` may read."""
    opening = _opening(prompt)
    document = _document(prompt, opening)
    return [(SHARDS, opening), (SHARD_OF, document)] if document else [(SHARDS, opening)]


def choose_shard(
    lookup: CacheLookup, conversation: bytes, snapshot: Snapshot
) -> tuple[tuple[bytes, int], list[Update]]:
    """Name the request's prefix, and choose which of that prefix's keys to send."""
    prompt, previous, now = lookup.prompt, lookup.previous, lookup.now
    known = previous.shard if previous else None
    opening = _opening(prompt)
    document = None if previous else _document(prompt, opening)
    shard, used_at = known[1] if known else None, previous.timing.started if previous else now - 60
    if reply := lookup.context.latest_reply:
        shard = min(reply.shard, MAX_SHARDS - 1)
    elif document and (found := snapshot.get(SHARD_OF, document)):
        shard, used_at = found
    if shard is not None and lookup.context.kind != "call":
        return (opening, shard), []
    shards = snapshot.get(SHARDS, opening) or CacheKeyShards()
    shard, shards = shards.take(document or conversation, shard, now - used_at, now)
    updates = [SHARDS.put(opening, shards)]
    return (opening, shard), updates + ([SHARD_OF.put(document, (shard, now))] if document else [])


def _opening(prompt: Prompt) -> bytes:
    text = ""
    for block in prompt.blocks:
        if len(text := text + block.text[: ROUTED_CHARS - len(text)]) == ROUTED_CHARS:
            break
    return prompt.digest(prompt.root + text.encode())


def _document(prompt: Prompt, opening: bytes) -> bytes | None:
    text = prompt.history.blocks[0].text
    is_long = len(text) >= DOCUMENT_CHARS
    return prompt.digest(opening + text[:DOCUMENT_CHARS].encode()) if is_long else None
