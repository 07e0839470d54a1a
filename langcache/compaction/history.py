"""A call's messages, and which compaction applies to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import attrgetter

from langchain_core.messages import BaseMessage, SystemMessage
from msgspec.structs import asdict, replace

from langcache.compaction.record import UNTOUCHED, CompactionRecord, PromptCount, digests, read
from langcache.engine.engine import Engine
from langcache.planning.hashing import encode
from langcache.providers.signed_thinking import author, binds_thinking
from langcache.providers.strip_markers import plain_content
from langcache.records.replies import REPLIES
from langcache.records.sealing import Sealer
from langcache.records.stamps import COMPACTION, PROMPT, carriers

PURPOSE = b"langcache compaction, format 2"
ENTRY_BYTES = 1000
"""About what a small object takes in memory, with its key."""
LENGTHS_KEPT = 64
"""Bounds the search for a pending record among conversations that open alike."""
UNSTEADY = 3
"""So many records that no longer match are a pattern, and not one edit."""
_content = attrgetter("content")


def split(messages: Sequence[BaseMessage]) -> tuple[list[BaseMessage], list[BaseMessage]]:
    """Part the leading system messages, which no compaction touches, from the history."""
    start = 0
    while start < len(messages) and isinstance(messages[start], SystemMessage):
        start += 1
    return list(messages[:start]), list(messages[start:])


def footprint(messages: Sequence[BaseMessage]) -> int:
    """Estimate the bytes that messages take in memory."""
    contents = list(map(_content, messages))
    blocks = encode(list(compress(contents, map(isinstance, contents, repeat(list)))))
    return sum(map(len, contents)) + len(blocks) + ENTRY_BYTES * len(messages)


@dataclass
class PendingRecord:
    """This process's copy of a record, for when no reply carries it into the thread."""

    record: CompactionRecord
    system_hash: str
    sent: bool = False
    avoided_usd: float = 0.0
    """By summarizing during a pause, if the conversation returns."""


class History:
    """A call's messages, with the latest record that is true of them."""

    def __init__(
        self, messages: Sequence[BaseMessage], model: str | None, engine: Engine, scope: object
    ) -> None:
        """Pending records are shared only within `scope`.

        `model` is the name of the one being called, or `None` if thinking must stay whatever it is.
        """
        self.system, self.messages = split(messages)
        self._model, self._scope = model, scope
        self._texts, self._digest = engine.store.texts, engine.digest
        self._system_text = encode([plain_content(message.content) for message in self.system])
        self.system_hash = self._digest(self._system_text)[:8].hex()
        backwards = range(len(self.messages) - 1, -1, -1)
        self.last_reply = next((i for i in backwards if self.messages[i].type in REPLIES), -1)
        self.record = UNTOUCHED
        self.pending: PendingRecord | None = None
        """Set while the record is not yet in the history."""
        self.unsteady = False
        """Its start is unlike that of any of its several compactions."""
        self._saw_other_system = False
        self._written: list[object] = []
        self._resolve()

    def system_varies(self) -> bool:
        """Whether this history has lately been sent under another system prompt."""
        kept = self.messages[self.record.dropped :]
        counts = (read(kept[i], PROMPT, PromptCount) for i in carriers(kept, PROMPT))
        hashes = {count.system for count in counts if count} - {None, self.system_hash}
        return self._saw_other_system or bool(hashes)

    def stored_record(self) -> dict[str, object]:
        """Encode the record as a reply is to carry it."""
        record = self.record
        if record.summary is not None:
            text = record.summary.encode(errors="surrogatepass")
            encrypted = self._sealer(record, record.hash).seal(text)
            record = replace(record, format=2, hash="", summary=None, encrypted_summary=encrypted)
        return asdict(record)

    def adopt_newer(self) -> bool:
        """Take up a compaction that a parallel call has made since this one began, if any has."""
        record, pending = self.record, self.pending
        self._adopt_pending(max(carriers(self.messages, COMPACTION), default=-1))
        if self.record.dropped <= record.dropped:
            self.record, self.pending = record, pending
        return self.record is not record

    def forget_changes(self) -> None:
        """Keep later calls from using what this one has compacted."""
        for key in self._written:
            self._texts.drop(key)

    def prompt_count(self) -> PromptCount | None:
        """Find the provider's count of the prompt before the latest reply, if this extends it."""
        if self.pending or self.last_reply < self.record.dropped:
            return None
        found = read(self.messages[self.last_reply], PROMPT, PromptCount)
        # That prompt may have ended in a note or two that the thread does not keep.
        return found if found and 0 <= found.messages - self.last_reply <= 2 else None

    def change(self, *, answered: bool = False, **changes: object) -> None:
        """Compact further. `answered` says that these messages have been answered."""
        record = replace(self.record, **changes)
        seen = len(self.messages) + 1 if answered else self.last_reply + 1
        replies = [m for m in self.messages[record.dropped :] if m.type in REPLIES]
        authors = {self._model or "", *filter(None, map(author, replies))}
        # It is found by all that its summary saw, or it might tell of another conversation.
        length = len(self.messages) if answered else max(record.covers, seen)
        hashes = digests(self.messages, [record.covers, length])
        unsigned = self._model is not None and any(map(binds_thinking, authors))
        self.record = replace(record, hash=hashes[record.covers], seen=seen, unsigned=unsigned)
        self.pending = PendingRecord(self.record, self.system_hash)
        size = ENTRY_BYTES + 4 * len(record.summary or "")
        self._written.append((self._scope, hashes[length]))
        self._texts.put(self._written[-1], self.pending, size)
        index = self._index_key()
        lengths = [*(self._texts.get(index) or ())[-LENGTHS_KEPT:], (length, seen)]
        self._texts.put(index, lengths, ENTRY_BYTES + 100 * len(lengths))

    def _index_key(self) -> object:
        return self._scope, "lengths", *(hash(message.text) for message in self.messages[:1])

    def _resolve(self) -> None:
        stamped = carriers(self.messages, COMPACTION)
        if self._adopt_pending(stamped[-1] if stamped else -1) or not stamped:
            return
        if self._adopt_stored(stamped[-1:]):
            return
        # The history was edited. Replies since were written to a view that is gone.
        self.unsteady = not self._adopt_stored(stamped[:-1]) and len(stamped) >= UNSTEADY
        self.change()

    def _adopt_stored(self, stamped: Sequence[int]) -> bool:
        records = [
            r for i in stamped if (r := read(self.messages[i], COMPACTION, CompactionRecord))
        ]
        hashes = digests(self.messages, [record.covers for record in records])
        for record in reversed(records):
            opened = self._open(record, hashes.get(record.covers))
            if opened and (record.task or 0) <= record.dropped:
                self.record = opened
                return True
        return False

    def _open(self, record: CompactionRecord, hashed: str | None) -> CompactionRecord | None:
        """A stored record, if it was made for these messages and this system prompt."""
        if record.format == 1 or hashed is None:
            return record if hashed == record.hash else None
        if (text := self._sealer(record, hashed).unseal(record.encrypted_summary or "")) is None:
            return None
        summary = text.decode(errors="surrogatepass")
        return replace(record, format=1, hash=hashed, summary=summary, encrypted_summary=None)

    def _sealer(self, record: CompactionRecord, hashed: str) -> Sealer:
        """Make a summary's key, which needs the messages that its writer saw."""
        seen = hashed.encode() + self._system_text * record.saw_system
        return Sealer(self._digest(seen), PURPOSE)

    def _adopt_pending(self, last_carrier: int) -> bool:
        """Take up this process's own record, unless a later reply was written without it."""
        known = self._texts.get(self._index_key()) or ()
        if not (known := [(length, seen) for length, seen in known if seen > last_carrier]):
            return False
        counted = max(carriers(self.messages, PROMPT), default=-1)
        lengths = [length for length, seen in known if seen > counted]
        for hashed in reversed(digests(self.messages, lengths).values()):
            pending = self._texts.get((self._scope, hashed))
            if pending and max(counted, last_carrier) < pending.record.seen <= len(self.messages):
                other = pending.system_hash != self.system_hash
                self._saw_other_system |= other
                if not (other and pending.record.saw_system):
                    self.record, self.pending = pending.record, pending
                    return True
        return False
