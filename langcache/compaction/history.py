"""A call's messages, and which compaction applies to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import attrgetter
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, SystemMessage
from msgspec.structs import asdict, replace

from langcache.compaction.record import UNTOUCHED, CompactionRecord, PromptCount, digests, read
from langcache.compaction.sealing import Seals
from langcache.engine.engine import Engine
from langcache.planning.hashing import encode
from langcache.providers.signed_thinking import author, binds_thinking
from langcache.records.replies import REPLIES
from langcache.records.stamps import COMPACTION, PROMPT, carriers
from langcache.records.summary_keys import SummaryKey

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


class Scope(NamedTuple):
    """The calls that may share a record which no reply carries."""

    tenant: str | None = None
    thread: str | None = None
    strategy: str = ""
    instruction: str = ""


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
        self,
        messages: Sequence[BaseMessage],
        arguments: Mapping[str, Any],
        model: str | None,
        engine: Engine,
        key: SummaryKey,
        scope: Scope,
    ) -> None:
        """`model` names the one being called, or is `None` if thinking must stay whatever it is."""
        self.system, self.messages = split(messages)
        self._model, self.scope, self._texts = model, scope, engine.store.texts
        self.seals = Seals(engine, key, scope.tenant, self.system, arguments)
        self.system_hash = self.seals.system_hash
        backwards = range(len(self.messages) - 1, -1, -1)
        self.last_reply = next((i for i in backwards if self.messages[i].type in REPLIES), -1)
        self.record = UNTOUCHED
        self.pending: PendingRecord | None = None
        """Set while the record is not yet in the history."""
        self.edited = False
        """Its latest compaction was made for other messages."""
        self.unsteady = False
        """Its start is unlike that of any of its several compactions."""
        self._saw_other_system = False
        self._written: list[object] = []
        self._resolve()

    def system_varies(self) -> bool:
        """Whether this history has lately been sent under another system prompt or other tools."""
        kept = self.messages[self.record.dropped :]
        counts = (read(kept[i], PROMPT, PromptCount) for i in carriers(kept, PROMPT))
        hashes = {count.system for count in counts if count and count.key == self.seals.key.id}
        return self._saw_other_system or bool(hashes - {self.system_hash})

    @property
    def lost_metadata(self) -> bool:
        """Whether the latest reply lacks our count, as one that was stored as plain text does."""
        return (
            self.last_reply >= 0 and PROMPT not in self.messages[self.last_reply].response_metadata
        )

    def stored_record(self) -> dict[str, object]:
        """Encode the record as a reply is to carry it."""
        return asdict(self.seals.seal(self.record))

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
        unsigned = self._model is not None and any(map(binds_thinking, authors))
        self._hold(replace(record, seen=seen, unsigned=unsigned))

    def adopt(self, shared: Sequence[CompactionRecord]) -> bool:
        """Take up the furthest of other workers' records that holds, if it goes beyond ours."""
        stamped = (at for key in (PROMPT, COMPACTION) for at in carriers(self.messages, key))
        since = range(max(stamped, default=-1) + 1, len(self.messages) + 1)
        further = [r for r in shared if r.covers > self.record.covers and r.seen in since]
        if record := self._latest_that_holds(further):
            self._hold(record).sent = record.seen <= self.last_reply
        return record is not None

    def _hold(self, record: CompactionRecord) -> PendingRecord:
        """Make a record the current one, and keep it for this process's later calls."""
        length = record.depends_on or min(record.seen, len(self.messages))
        hashes = digests(self.messages, [record.depends_on, length])
        self.record = replace(record, hash=hashes[record.depends_on])
        self.pending = PendingRecord(self.record, self.system_hash)
        size = ENTRY_BYTES + 4 * len(record.summary or "")
        self._written.append((self.scope, hashes[length]))
        self._texts.put(self._written[-1], self.pending, size)
        index = self._index_key()
        lengths = [*(self._texts.get(index) or ())[-LENGTHS_KEPT:], (length, record.seen)]
        self._texts.put(index, lengths, ENTRY_BYTES + 100 * len(lengths))
        return self.pending

    def _index_key(self) -> object:
        return self.scope, "lengths", *(hash(message.text) for message in self.messages[:1])

    def _resolve(self) -> None:
        stamped = carriers(self.messages, COMPACTION)
        if self._adopt_pending(stamped[-1] if stamped else -1) or not stamped:
            return
        if record := self._latest_that_holds(self._stored(stamped[-1:])):
            self.record = record
            return
        records = self._stored(stamped)
        self.record = self._latest_that_holds(records[:-1]) or UNTOUCHED
        self.edited = not any(map(self.seals.lacks_key, records[-1:]))
        self.unsteady = self.edited and self.record is UNTOUCHED and len(stamped) >= UNSTEADY
        self.change()  # replies since were written to a view that is gone

    def _stored(self, stamped: Sequence[int]) -> list[CompactionRecord]:
        records = (read(self.messages[index], COMPACTION, CompactionRecord) for index in stamped)
        return [record for record in records if record]

    def _latest_that_holds(self, records: Sequence[CompactionRecord]) -> CompactionRecord | None:
        hashes = digests(self.messages, [record.depends_on for record in records])
        for record in reversed(records):
            hashed = hashes.get(record.depends_on)
            opened = self.seals.open(record, hashed) if hashed else None
            if opened and (record.task is None or record.task < record.dropped):
                return opened
        return None

    def _adopt_pending(self, last_carrier: int) -> bool:
        """Take up this process's own record, unless a later reply was written without it."""
        known = self._texts.get(self._index_key()) or ()
        if not (known := [(length, seen) for length, seen in known if seen > last_carrier]):
            return False
        counted = max(carriers(self.messages, PROMPT), default=-1)
        lengths = [length for length, seen in known if seen > counted]
        for hashed in reversed(digests(self.messages, lengths).values()):
            pending = self._texts.get((self.scope, hashed))
            if pending and max(counted, last_carrier) < pending.record.seen <= len(self.messages):
                other = pending.system_hash != self.system_hash
                self._saw_other_system |= other
                if not (other and pending.record.saw_system):
                    self.record, self.pending = pending.record, pending
                    return True
        # Without a thread, those records may be of other conversations that open alike.
        self.edited |= self.scope.thread is not None and any(
            counted < seen <= len(self.messages) for _, seen in known
        )
        return False
