"""Finds the request that this one follows. Its history decides; a thread id only helps."""

import secrets
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_128_digest

from langcache.planning.context import Origin
from langcache.planning.hashing import encode
from langcache.planning.prompt import Prompt
from langcache.planning.records import CONVERSATIONS, ConversationRecord
from langcache.planning.tables import PRIVATE, TEXTS, Snapshot

SHORT_TOKENS = 64
"""A history shorter than this could be guessed from its hash."""
TURNS_BACK = 4
"""Other agents or workers may have taken the turns in between."""
DISTINCT_TOKENS = 12
"""Fewer last words than this, such as "yes", end many conversations' requests."""
_SALT = secrets.randbits(64)


class Match(NamedTuple):
    """The earlier request that is most like this one."""

    previous: ConversationRecord
    continues: bool
    """Otherwise it is another conversation that starts the same way."""
    shared: int
    """How many blocks of history both begin with."""
    by_thread: bool = False

    def is_direct(self, prompt: Prompt) -> bool:
        """Whether `prompt` is its very next request, with none by another worker in between."""
        return self.continues and prompt.turn <= self.previous.turn + 1


class ConversationMatcher:
    """The keys under which one request finds its predecessor, and is found in its turn."""

    def __init__(self, prompt: Prompt, origin: Origin, site: bytes) -> None:
        digest, history = prompt.digest, prompt.history
        self._digest, self._site, self._history = digest, site, history
        self._head = prompt.system.digest
        self._place = origin.place.encode()
        self._turn = len(history.replies)
        self._keys: dict[int, list[bytes]] = {}
        self._base = history.reply_end(self._turn)
        self._thread = origin.thread and digest(site + f"{origin.task}\0{origin.thread}".encode())

    def find(self, snapshot: Snapshot, compacted: bool) -> Match | None:
        threaded = snapshot.get(CONVERSATIONS, self._thread) if self._thread else None
        if threaded and self._shared_with(threaded) == threaded.length:
            appended = threaded.length < len(self._history.blocks)
            return Match(threaded, appended or self._goes_on(threaded), threaded.length, True)
        if (found := self._find(snapshot, threaded, compacted)) is None:
            return None
        previous, continues = found
        shared = self._shared_with(previous)
        if shared < previous.length and (earlier := snapshot.get(TEXTS, previous.digests.messages)):
            shared = self._history.shared_with(earlier)
        return Match(previous, continues, shared, previous is threaded)

    def keys_to_load(self) -> list[bytes]:
        keys = [key for index in self._where_to_look() for key in self._keys_at(index)]
        return [*keys, self._thread] if self._thread else keys

    def keys(self, match: Match | None) -> list[bytes]:
        """Those under which to store this request."""
        end = len(self._history.blocks) - 1
        keys = [*self._keys_at(end)]
        if self._thread and match and self._thread in match.previous.keys:
            # The thread will do, whatever becomes of the history.
            return [*keys, self._thread]
        keys += self._keys_at(self._base) if self._base != end else []
        return keys + [key for key in (self._thread, self._ending_key(end)) if key]

    def name(self, index: int) -> bytes:
        """For the history up to a block, fit to leave the process."""
        return self._keys_at(index)[0]

    def prefix_hashes(self) -> dict[int, bytes]:
        end = len(self._history.blocks) - 1
        return {index: self.name(index) for index in (end, max(end - 1, self._base), self._base)}

    def _find(
        self, snapshot: Snapshot, threaded: ConversationRecord | None, compacted: bool
    ) -> tuple[ConversationRecord, bool] | None:
        sibling, get = None, partial(snapshot.get, CONVERSATIONS)
        for index in self._where_to_look():
            if found := next(filter(None, map(get, self._keys_at(index))), None):
                if threaded and threaded.id == found.id:
                    return threaded, self._goes_on(threaded)
                if self._turn > found.turn + 1 and (latest := self._by_ending(snapshot)):
                    # A turn on another provider, which is sent no thinking, hashes differently.
                    return latest if latest.id == found.id else found, True
                if self._turn > found.turn or self._extends(found):
                    return found, True
                sibling = sibling or found
        if sibling:
            return sibling, False
        # The start of the history was rewritten.
        if threaded and (self._turn or compacted):
            return threaded, True
        return (found, True) if (found := self._by_ending(snapshot)) else None

    def _by_ending(self, snapshot: Snapshot) -> ConversationRecord | None:
        ending = self._ending_key(self._history.replies[-1] - 1) if self._turn else None
        return snapshot.get(CONVERSATIONS, ending) if ending else None

    def _extends(self, previous: ConversationRecord) -> bool:
        return self._shared_with(previous) == previous.length < len(self._history.blocks)

    def _goes_on(self, threaded: ConversationRecord) -> bool:
        """A thread also holds one-off requests, which may all open with the same examples."""
        return not threaded.fresh or self._turn != threaded.turn

    def _shared_with(self, previous: ConversationRecord) -> int:
        """How many blocks the two histories are known to share, without the earlier one's text."""
        blocks = self._history.blocks
        for index, digest in previous.prefix_hashes.items():
            if index < len(blocks) and self.name(index) == digest:
                return index + 1
        return 0

    def _where_to_look(self) -> Iterator[int]:
        history, turn = self._history, self._turn
        yield len(history.blocks) - 1
        yield self._base
        if history.blocks[-1].from_model:  # the application may add to its last reply in place
            yield from range(self._base - 1, history.replies[-1] - 1, -1)[:TURNS_BACK]
        for earlier in range(turn - 1, max(-1, turn - 1 - TURNS_BACK), -1):
            if history.replies[earlier]:
                yield history.replies[earlier] - 1
            if earlier == turn - 1:  # its end may have been an unsaved note
                yield history.reply_end(earlier)

    def _keys_at(self, index: int) -> list[bytes]:
        if keys := self._keys.get(index):
            return keys
        history = self._history
        block = history.blocks[index]
        is_short = block.tokens < SHORT_TOKENS
        alone = self._place + block.digest
        keys = self._keys[index] = [_private(alone) if is_short else self._digest(alone)]
        if is_short or not history.replies or index < history.replies[0]:
            # Many conversations open with the same words, and only their heads tell them apart.
            keys.insert(0, self._digest(self._site + self._head + block.digest))
        return keys

    def _ending_key(self, end: int) -> bytes | None:
        """A request's last words, which a compaction or a sliding window keeps."""
        history = self._history
        for start in range(end, max(-1, end - 3), -1):
            if history.blocks[end].tokens - history.tokens_before(start) >= DISTINCT_TOKENS:
                ending = [block.own for block in history.blocks[start : end + 1]]
                return _private(self._site + encode(ending))
        return None


def _private(data: bytes) -> bytes:
    """A record lists its keys, so even these must mean nothing outside this process."""
    return PRIVATE + xxh3_128_digest(data, _SALT)
