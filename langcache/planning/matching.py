"""Finds the request that this one follows. Its history decides; a thread id only helps."""

import secrets
from functools import partial
from operator import attrgetter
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
_own = attrgetter("own")


class Match(NamedTuple):
    """The earlier request that is most like this one."""

    previous: ConversationRecord
    continues: bool
    """Otherwise it is another conversation that starts the same way."""
    shared: int
    """How many blocks of history both begin with."""
    is_direct: bool
    """This is its very next request, with none by another worker in between."""
    by_thread: bool


class HistoryKeys(dict[int, list[bytes]]):
    """By block: the keys of a request that ends there. The first is fit to leave the process."""

    __slots__ = ("_path", "_prompt", "_variant")

    def __init__(self, prompt: Prompt, origin: Origin, variant: bytes) -> None:
        self._prompt, self._path, self._variant = prompt, origin.path.encode(), variant

    def __missing__(self, index: int) -> list[bytes]:
        prompt, history = self._prompt, self._prompt.history
        block = history.blocks[index]
        is_short, alone = block.tokens < SHORT_TOKENS, self._path + block.digest
        keys = self[index] = [_private(alone) if is_short else prompt.digest(alone)]
        if is_short or not history.replies or index < history.replies[0]:
            # Many conversations open with the same words, and only their heads tell them apart.
            keys.insert(0, prompt.digest(self._variant + prompt.system.digest + block.digest))
        return keys


class ConversationMatcher:
    """The keys under which one request finds its predecessor, and is found in its turn."""

    def __init__(self, prompt: Prompt, origin: Origin, variant: bytes) -> None:
        self._variant, self._history, self._turn = variant, prompt.history, prompt.turn
        self.keys_at = HistoryKeys(prompt, origin, variant)
        self.reply_end = prompt.history.reply_end(prompt.turn)
        """The last block of the latest reply."""
        thread = origin.thread
        self._thread = (
            prompt.digest(variant + f"{origin.task}\0{thread}".encode()) if thread else None
        )

    def find(self, snapshot: Snapshot, compacted: bool) -> Match | None:
        """Find the earlier request that is most like this one."""
        threaded = snapshot.get(CONVERSATIONS, self._thread) if self._thread else None
        if threaded and (shared := self._shared_with(threaded)) == threaded.length:
            previous = threaded
            continues = shared < len(self._history.blocks) or self._goes_on(threaded)
        elif found := self._find(snapshot, threaded, compacted):
            previous, continues = found
            shared = self._shared_with(previous)
        else:
            return None
        if shared < previous.length and (earlier := snapshot.get(TEXTS, previous.digests.messages)):
            shared = self._history.shared_with(earlier)
        is_direct = continues and self._turn <= previous.turn + 1
        return Match(previous, continues, shared, is_direct, previous is threaded)

    def keys_to_load(self) -> list[bytes]:
        """List the keys that `find` may read."""
        keys = [key for index in self._where_to_look() for key in self.keys_at[index]]
        return [*keys, self._thread] if self._thread else keys

    def keys(self, match: Match | None) -> list[bytes]:
        """List the keys under which to store this request."""
        end = len(self._history.blocks) - 1
        keys = [*self.keys_at[end]]
        if self._thread and match and self._thread in match.previous.keys:
            # The thread will do, whatever becomes of the history.
            return [*keys, self._thread]
        keys += self.keys_at[self.reply_end] if self.reply_end != end else []
        others: list[bytes | None] = [self._thread, self._ending_key(end)]
        return [*keys, *filter(None, others)]

    def prefix_hashes(self) -> dict[int, bytes]:
        """Name the history at a few places near its end, the longest first."""
        end, reply, keys = len(self._history.blocks) - 1, self.reply_end, self.keys_at
        before = max(end - 1, reply)
        return {end: keys[end][0], before: keys[before][0], reply: keys[reply][0]}

    def _find(
        self, snapshot: Snapshot, threaded: ConversationRecord | None, compacted: bool
    ) -> tuple[ConversationRecord, bool] | None:
        """The request, and whether this one continues it."""
        sibling, get = None, partial(snapshot.get, CONVERSATIONS)
        for index in self._where_to_look():
            if (found := next(filter(None, map(get, self.keys_at[index])), None)) is None:
                continue
            if threaded and threaded.id == found.id:
                return threaded, self._goes_on(threaded)
            if self._turn > found.turn or self._extends(found):
                # A later turn on another provider, which is sent no thinking, hashes differently.
                latest = self._by_ending(snapshot) if self._turn > found.turn + 1 else None
                return latest if latest and latest.id == found.id else found, True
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
        for index, digest in previous.prefix_hashes.items():
            if index < len(self._history.blocks) and self.keys_at[index][0] == digest:
                return index + 1
        return 0

    def _where_to_look(self) -> list[int]:
        """The blocks at which an earlier request may have ended, the latest first."""
        history, turn, reply = self._history, self._turn, self.reply_end
        ends = [len(history.blocks) - 1, reply]
        if history.blocks[-1].from_model:  # the application may add to its last reply in place
            ends += range(reply - 1, history.replies[-1] - 1, -1)[:TURNS_BACK]
        for earlier in range(turn - 1, max(-1, turn - 1 - TURNS_BACK), -1):
            if history.replies[earlier]:
                ends.append(history.replies[earlier] - 1)
            if earlier == turn - 1:  # its end may have been an unsaved note
                ends.append(history.reply_end(earlier))
        return ends

    def _ending_key(self, end: int) -> bytes | None:
        """A request's last words, which a compaction or a sliding window keeps."""
        blocks = self._history.blocks
        for start in range(end, max(-1, end - 3), -1):
            if blocks[end].tokens - (start and blocks[start - 1].tokens) >= DISTINCT_TOKENS:
                return _private(self._variant + encode([*map(_own, blocks[start : end + 1])]))
        return None


def _private(data: bytes) -> bytes:
    """A record lists its keys, so even these must mean nothing outside this process."""
    return PRIVATE + xxh3_128_digest(data, _SALT)
