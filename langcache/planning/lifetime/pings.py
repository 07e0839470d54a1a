"""Decides what to do as an entry is about to lapse in a pause: ping it, compact, or let it go."""

from functools import partial
from math import ceil
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from langcache.planning.costs import Rates
from langcache.planning.lifetime.lapse import Lapse, before_lapse
from langcache.planning.lifetime.life_table import (
    Chances,
    LifeTable,
    assumed,
    return_chance,
    worth_a_ping,
)
from langcache.planning.records import (
    CONVERSATIONS,
    ENTRIES,
    ConversationRecord,
    Entry,
    PlacedEntry,
)
from langcache.planning.rules import DAY, HOUR
from langcache.planning.tables import TEXTS, Key, Snapshot, Table, Update

PING_MARGIN = 15.0
"""Seconds before expiry at which a ping is sent, so that it arrives in time."""
LONGEST_PAUSE = 4 * HOUR
"""By then 5-minute pings have cost more than a miss, even at Claude's lowest read price."""
RETURNING_AFTER_TEXT, RETURNING_AFTER_TOOL = 0.5, 0.9
"""Assumed of long pauses before any evidence: a user may have left, but a tool should answer."""

LIFE_TABLES = Table("pauses", LifeTable, capacity=8_000, lifetime=45 * DAY)
ENDED = Table("ended", float, capacity=10_000, lifetime=DAY)
"""When `end_thread` was called, by the digest of the thread."""


class Pause(Struct, frozen=True, kw_only=True):
    """A pause in a conversation, and the entry that is kept warm through it."""

    conversation: ConversationRecord
    thread: bytes | None = None
    key: bytes
    entry: Entry
    rates: Rates
    ping_cost: float
    spent: float = 0.0
    counted: bool = False
    """It is in the life tables."""

    @property
    def due(self) -> float:
        return self.entry.expires - self.entry.ttl + ping_interval(self.entry.ttl)

    def pinged(self, at: float, cost: float) -> "Pause":
        """Copy the pause, after a ping that read its entry."""
        entry = replace(self.entry, expires=at + self.entry.ttl, pinged=True)
        return replace(self, entry=entry, spent=self.spent + cost)


class PingPlan(NamedTuple):
    """What to do for a pause now. After "wait", ask again when the pause is next due."""

    action: Literal["ping", "compact", "wait", "lapse"]
    pause: Pause
    reason: str
    updates: list[Update]


def ping_interval(ttl: int) -> float:
    """Give the seconds between two pings of an entry."""
    return ttl - min(PING_MARGIN, ttl / 2)


def begin_pause(
    conversation: ConversationRecord, entry: PlacedEntry, rates: Rates, output_tokens: int = 0
) -> Pause:
    """Begin the pause after an answered request. Its pings each ask for `output_tokens`."""
    held = entry.entry.tokens
    cost = rates.prompt_cost(max(conversation.input_tokens, held), held, 0)
    cost += output_tokens * rates.output
    return Pause(
        conversation=conversation, key=entry.key, entry=entry.entry, rates=rates, ping_cost=cost
    )


def keys_for_ping(pause: Pause) -> list[Key]:
    """List the records that `plan_ping` reads."""
    keys: list[Key] = [(LIFE_TABLES, key) for key in _groups(pause.conversation, pause.entry.ttl)]
    keys += (CONVERSATIONS, pause.conversation.keys[0]), (ENTRIES, pause.key)
    return [*keys, (ENDED, pause.thread)] if pause.thread else keys


def plan_ping(pause: Pause, snapshot: Snapshot, now: float, offer: Lapse | None = None) -> PingPlan:
    """Decide what to do for a pause. `offer` prices a compaction, where one can be made now."""
    pause = _refreshed(pause, snapshot.get(ENTRIES, pause.key))
    if reason := _reason_to_stop(pause, snapshot, now):
        return PingPlan("lapse", pause, reason, [])
    if pause.due > now:
        return PingPlan("wait", pause, "another request or ping has refreshed it", [])
    ttl, timing = pause.entry.ttl, pause.conversation.timing
    interval, groups = ping_interval(ttl), _groups(pause.conversation, ttl)
    spans = ceil(LONGEST_PAUSE / interval) - 1
    updates = []
    if not pause.counted:
        opened = partial(_opened, int(timing.started // interval), spans)
        updates = [LIFE_TABLES.change(key, opened) for key in groups]
        pause = replace(pause, counted=True)
    chances = assumed(RETURNING_AFTER_TOOL if timing.reply else RETURNING_AFTER_TEXT, spans)
    for key in groups:
        if table := snapshot.get(LIFE_TABLES, key):
            chances = table.chances(chances, int(now // interval))
    ahead = chances[max(0, round((now - timing.started) / interval) - 1) :]
    action = _choose(pause, ahead, offer)
    reason = "too unlikely" if action == "lapse" else "likely enough to pay for it"
    return PingPlan(action, pause, f"a late return is {reason}", updates)


def end_pause(previous: ConversationRecord, gap: float | None, shared_tokens: int) -> list[Update]:
    """List what the request that follows `previous` after `gap` seconds teaches about pings."""
    entry = previous.entries.get(previous.route)
    if not (entry and gap) or previous.timing.reply is None:
        return []
    ttl = entry.entry.ttl
    if not (interval := ping_interval(ttl)) <= gap < LONGEST_PAUSE:
        return []
    began, span = int(previous.timing.started // interval), ceil((gap - ttl) / interval) - 1
    kept = min(1.0, shared_tokens / max(1, entry.entry.tokens)) if span >= 0 else 0.0
    return [
        LIFE_TABLES.change(key, lambda old: old and old.close(began, max(0, span), kept))
        for key in _groups(previous, ttl)
    ]


def _groups(conversation: ConversationRecord, ttl: int) -> list[bytes]:
    """The life tables that a pause belongs to, widest first. All call sites share the first."""
    timing = conversation.timing
    stage = "first turn" if timing.first else "paused" if timing.paused else "unbroken"
    site = conversation.site.hex()
    names = f"{ttl}", f"{ttl} {site} {stage}", f"{ttl} {site} {stage} {timing.reply!a}"
    return [xxh3_128_digest(name.encode()) for name in names]


def _opened(began: int, spans: int, old: LifeTable | None) -> LifeTable:
    return (old or LifeTable()).open(began, spans)


def _refreshed(pause: Pause, entry: Entry | None) -> Pause:
    """Pings that others sent for the same entry count against its limits too."""
    if entry is None or entry.expires <= pause.entry.expires:
        return pause
    sent = round((entry.expires - entry.ttl - entry.sent_at) / ping_interval(entry.ttl))
    return replace(pause, entry=entry, spent=max(pause.spent, sent * pause.ping_cost))


def _reason_to_stop(pause: Pause, snapshot: Snapshot, now: float) -> str | None:
    latest = snapshot.get(CONVERSATIONS, pause.conversation.keys[0])
    if latest is None or latest.timing.reply is None:
        return "the conversation has moved on"
    ended = snapshot.get(ENDED, pause.thread) if pause.thread else None
    if ended and ended >= pause.conversation.timing.started:
        return "its thread was ended"
    return "the entry has lapsed" if now >= pause.entry.expires else None


def _choose(
    pause: Pause, ahead: Chances, offer: Lapse | None
) -> Literal["ping", "compact", "lapse"]:
    entry, cost = pause.entry, pause.ping_cost
    miss = pause.rates.miss_cost(entry.tokens, entry.ttl)
    affordable = max(0, int((miss - pause.spent) / cost)) if cost > 0 else len(ahead)
    may_ping = miss > 0 and worth_a_ping(ahead[:affordable], cost / miss)
    if offer is None:
        return "ping" if may_ping else "lapse"
    remembered = int(TEXTS.lifetime // ping_interval(entry.ttl))  # then the summary is forgotten
    ever, soon = return_chance(ahead[:remembered]), return_chance(ahead[:1])
    return before_lapse(offer, ever=ever, soon=soon, ping_cost=cost if may_ping else None)
