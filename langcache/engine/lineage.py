"""Finds the request that this one follows. Its history decides; a thread id only helps."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from langcache.engine.requests import Origin
from langcache.planning.prompt import Digest, Section
from langcache.state.records import Conversation
from langcache.state.store import PRIVATE, Table

OPENING_CHARS = 256
SHORT_TOKENS = 64
"""A history shorter than this could be guessed from its hash."""
TURNS_BACK = 4
"""Other agents or workers may have taken the turns in between."""
DISTINCT_TOKENS = 8
_VARIABLE = re.compile(r"[a-fA-F]*\d[0-9a-fA-F-]*")


class Link(NamedTuple):
    previous: Conversation
    continues: bool
    """Otherwise it is another conversation that starts the same way."""
    shared: int
    """How many blocks of history both begin with."""


def site_key(digest: Digest, origin: Origin, tools: Section, system: Section) -> bytes:
    """One place in an application: its node, its tools and how its instructions begin."""
    opening = system.blocks[0].text[:OPENING_CHARS] if system.blocks else ""
    names = sorted(block.name or "" for block in tools.blocks)
    masked = _VARIABLE.sub("0", opening)[: OPENING_CHARS // 2]
    return digest("\0".join([origin.tenant, origin.place, masked, *names]).encode())


class Lineage:
    """The keys under which one request finds its predecessor, and is found in its turn."""

    def __init__(self, digest: Digest, origin: Origin, site: bytes, history: Section) -> None:
        self._digest, self._site, self._history = digest, site, history
        self._place = origin.place.encode()
        self._turn = len(history.replies)
        self._thread = origin.thread and digest(site + f"{origin.task}\0{origin.thread}".encode())

    def find(self, table: Table[Conversation], compacted: bool) -> tuple[Conversation, bool] | None:
        """The predecessor, and whether this request continues its conversation."""
        threaded = table.get(self._thread) if self._thread else None
        if threaded and self.shared_with(threaded) == threaded.length:
            return threaded, self._turn > threaded.turn or self._turn > threaded.examples
        for index in self._where_to_look():
            for key in self._keys_at(index):
                if found := table.get(key):
                    same = threaded is not None and threaded.id == found.id
                    if threaded and same:
                        return threaded, max(self._turn, threaded.turn) > threaded.examples
                    return found, self._turn > found.turn
        # The start of the history was rewritten.
        if threaded and (self._turn or compacted):
            return threaded, True
        exchange = self._exchange_key(self._turn - 1)
        return (found, True) if exchange and (found := table.get(exchange)) else None

    def keys(self) -> list[bytes]:
        end, base = len(self._history.blocks) - 1, self._history.reply_end(self._turn)
        keys = self._keys_at(end) + (self._keys_at(base) if base != end else [])
        return keys + [key for key in (self._thread, self._exchange_key(self._turn)) if key]

    def landmarks(self) -> dict[int, bytes]:
        blocks = self._history.blocks
        last = range(max(0, len(blocks) - 3), len(blocks))
        return {i: blocks[i].digest for i in (0, self._history.reply_end(self._turn), *last)}

    def shared_with(self, previous: Conversation) -> int:
        """How many blocks the two histories are known to share, without the earlier one's text."""
        blocks, shared = self._history.blocks, 0
        for index, digest in previous.landmarks.items():
            if shared <= index < len(blocks) and blocks[index].digest == digest:
                shared = index + 1
        return shared

    def _where_to_look(self) -> Iterator[int]:
        history, turn = self._history, self._turn
        yield len(history.blocks) - 1
        for earlier in range(turn - 1, max(-1, turn - 1 - TURNS_BACK), -1):
            if history.replies[earlier]:
                yield history.replies[earlier] - 1
            if earlier == turn - 1:  # its end may have been an unsaved note
                yield history.reply_end(earlier)
        yield history.reply_end(turn)

    def _keys_at(self, index: int) -> list[bytes]:
        block = self._history.blocks[index]
        if block.tokens >= SHORT_TOKENS:
            return [self._digest(self._place + block.digest)]
        return [self._digest(self._site + block.digest), PRIVATE + self._place + block.digest]

    def _exchange_key(self, turn: int) -> bytes | None:
        """A reply and what answered it, which a compaction or a sliding window keeps."""
        history = self._history
        if turn < 1 or (end := history.reply_end(turn)) + 1 >= len(history.blocks):
            return None
        reply, answer = history.blocks[end : end + 2]
        if answer.tokens - history.tokens_before(end) < DISTINCT_TOKENS:
            return None
        return PRIVATE + self._site + reply.own.to_bytes(8) + answer.own.to_bytes(8)
