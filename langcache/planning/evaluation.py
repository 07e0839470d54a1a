"""Evaluates a response: what is now warm, and what that teaches."""

from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from langcache.planning.context import Quote
from langcache.planning.layout import Thinking
from langcache.planning.learning import read_from_others, site_updates, ttl_updates
from langcache.planning.lookup import CacheLookup
from langcache.planning.pauses import ConversationTiming
from langcache.planning.planner import Plan
from langcache.planning.prompt import CHARS_PER_TOKEN, WHOLE, Place
from langcache.planning.records import (
    CONVERSATIONS,
    ENTRIES,
    INTACT,
    ROUTES,
    ConversationRecord,
    Entry,
    PlacedEntry,
    RouteState,
)
from langcache.planning.rules import HOUR
from langcache.planning.shadow import ShadowWrite, WritePolicy
from langcache.planning.stock import stock_usage
from langcache.planning.tables import PRIVATE, TEXTS, Snapshot, Update
from langcache.planning.usage import Usage

ESTIMATE_SLACK = 1.05
"""A marker whose estimated place is so little beyond what was cached did write its entry."""
SCALE_SLACK = 0.005
"""A route's count of tokens must differ from the last by this share to be worth remembering."""
BLOCK_BYTES = 400  # a Block, its digest and its places in lists
SECTION_BYTES = 3000
"""About what an empty Section takes in memory, with its key."""


class ResponseFacts(NamedTuple):
    """What a provider's response showed."""

    sent_at: float
    ended_at: float
    usage: Usage | None = None
    """Only if it counts this request's prompt, and just once."""
    complete: bool = True
    tool: str | None = None
    """The first tool that the reply calls."""
    id: str | None = None
    miss_reason: str | None = None
    thinks: bool = False
    """The reply holds signed thinking."""
    dropped_thinking: bool = False
    """The provider dropped some of the request's, since the prompt before it had changed."""
    unexplained_miss: bool = False
    """It read less than it should have, for no known cause."""


class Result(NamedTuple):
    """What follows from a response."""

    entry: PlacedEntry | None
    """The longest that the request left."""
    conversation: ConversationRecord | None
    after: Quote
    """For the same prompt again, by the provider's counts."""
    stock: Usage | None
    """The counts that stock caching would have had, where they differ from the real ones."""
    updates: list[Update]


def evaluate(plan: Plan, facts: ResponseFacts, snapshot: Snapshot) -> Result:
    """Work out what a response shows, and the changes to the store that follow from it."""
    lookup, usage = plan.lookup, facts.usage
    tokens = max(1, usage.input if usage else lookup.tokens)
    read = usage.billable()[0] if usage else 0
    from_others = read_from_others(plan, read, snapshot)
    entries = entries_left(plan, facts.sent_at, usage)
    longest = entries[-1] if entries else None
    updates = _route_updates(lookup, facts, tokens, from_others)
    updates += _entry_updates(plan, entries) + _text_updates(lookup, snapshot)
    stock = conversation = None
    if lookup.context.kind != "prewarm":
        duration, counts = facts.ended_at - facts.sent_at, usage or Usage(tokens)
        stock, written = stock_usage(lookup, counts, duration, from_others, snapshot)
        updates += written
    if plan.timing and facts.complete:
        timing = replace(plan.timing, reply=facts.tool or "")
        updates += ttl_updates(plan, timing, usage, stock) if usage else []
        conversation = _conversation(plan, facts, timing, tokens, read, longest)
        updates += _conversation_updates(conversation, lookup.previous)
        updates += site_updates(plan, round(read * lookup.prompt.tokens / tokens), from_others)
    after = plan.quote._replace(tokens=tokens, warm_tokens=0, warm_until=None)
    if longest:
        held = longest.entry
        after = after._replace(warm_tokens=held.tokens, warm_until=held.expires, ttl=held.ttl)
    return Result(longest, conversation, after, stock, updates)


def entries_left(plan: Plan, sent_at: float, usage: Usage | None) -> list[PlacedEntry]:
    """List the entries that a request wrote or renewed, shortest first; as planned if no usage."""
    lookup, prompt, rules = plan.lookup, plan.lookup.prompt, plan.lookup.route.rules
    scale = usage.input / prompt.tokens if usage else lookup.scale
    read, written = usage.billable() if usage else (lookup.warm_tokens, 0)
    is_exact = usage is not None and usage.written is not None and rules.max_marks > 0
    markers = _renewed(plan, plan.warm) if plan.warm and read else plan.markers
    entries, last = [], max(markers, default=None)
    for place, ttl in markers.items():
        prefix = prompt.prefixes[place]
        tokens = round(prefix.tokens * scale)
        if tokens < rules.min_tokens or (is_exact and tokens > (read + written) * ESTIMATE_SLACK):
            continue
        tokens = read + written if is_exact and place == last else tokens
        write = _new_write(plan.write, prefix.tokens)
        entry = Entry(lookup.now, tokens, prefix.layout, sent_at + ttl, ttl, False, write)
        entries.append(PlacedEntry(prefix.key, entry, place))
    return entries


def _renewed(plan: Plan, warm: Place) -> dict[Place, int]:
    """The entry that was read, and the markers after it.

    No provider with markers says that a read renews the entries inside the one read.
    """
    markers = {warm: plan.lookup.seen[warm].ttl}
    for place, ttl in plan.markers.items():
        if place > warm or (place < warm and not plan.lookup.route.rules.max_marks):
            markers[place] = ttl
    return dict(sorted(markers.items()))


def _new_write(write: ShadowWrite | None, tokens: int) -> ShadowWrite | None:
    """The request's shadow write, if that is what first holds a prefix of this size."""
    return write if write and tokens > write.ends[WritePolicy.NOTHING] else None


def _route_updates(
    lookup: CacheLookup, facts: ResponseFacts, tokens: int, from_others: bool
) -> list[Update]:
    known, news = lookup.route_state, dict[str, object]()
    scale = tokens / lookup.prompt.tokens
    # What a provider adds to a short prompt says nothing of how it counts text.
    if tokens >= lookup.route.rules.min_tokens and abs(scale - known.scale) > SCALE_SLACK * scale:
        news["scale"] = scale
    if from_others:
        news["others_until"] = lookup.now + HOUR
    if facts.thinks and not known.thinks:
        news["thinks"] = True
    if not news:
        return []
    return [
        ROUTES.change(PRIVATE + lookup.route.key, lambda old: replace(old or RouteState(), **news))
    ]


def _entry_updates(plan: Plan, entries: list[PlacedEntry]) -> list[Update]:
    """What was written, and what was only sent, which is the evidence for writing it next time."""
    lookup, prompt, updates = plan.lookup, plan.lookup.prompt, []
    unwritten = {*lookup.layers, prompt.end} if plan.timing else set()
    for key, entry, place in entries:
        updates.append(ENTRIES.put(key, entry, entry.lifetime))
        unwritten.discard(place)
    before_tail = plan.choice.before_tail if plan.choice and prompt.end in unwritten else None
    if before_tail and all(each.place != before_tail for each in entries):
        unwritten.add(before_tail)
    for place in filter(None, unwritten):
        prefix = prompt.prefixes[place]
        entry = lookup.seen.get(place) or Entry(0, lookup.tokens_at(place), prefix.layout)
        entry = replace(entry, sent_at=lookup.now, write=_new_write(plan.write, prefix.tokens))
        updates.append(ENTRIES.change(prefix.key, partial(_unless_newer, entry)))
    return updates


def _unless_newer(entry: Entry, held: Entry | None) -> Entry:
    """A concurrent call may have written it meanwhile."""
    is_newer = held is not None and held.layout == entry.layout and held.expires > entry.expires
    return held if held and is_newer else entry


def _text_updates(lookup: CacheLookup, snapshot: Snapshot) -> list[Update]:
    """Sections are kept to spare the next request their parsing, and to say what changed."""
    prompt, updates = lookup.prompt, []
    sections = prompt.tools, prompt.system, prompt.history
    for name, section in zip(lookup.digests, sections, strict=True):
        if section.blocks and snapshot.get(TEXTS, name) is not section:
            size = section.tokens * CHARS_PER_TOKEN + section.wide_bytes + SECTION_BYTES
            updates.append(
                TEXTS.put(name, section, weight=size + len(section.blocks) * BLOCK_BYTES)
            )
    return updates


def _conversation(
    plan: Plan,
    facts: ResponseFacts,
    timing: ConversationTiming,
    tokens: int,
    read: int,
    entry: PlacedEntry | None,
) -> ConversationRecord:
    lookup, prompt, previous = plan.lookup, plan.lookup.prompt, plan.lookup.previous
    # A reply's thinking is bound to any text at the end, which the application did not write there.
    doomed = facts.dropped_thinking or (facts.thinks and lookup.context.unwritten_end)
    doomed |= lookup.layout.thinking is Thinking.DOOMED
    is_writable = prompt.end == (len(prompt.blocks) - 1, WHOLE)
    is_writable |= not (prompt.open_turn or lookup.route.rules.max_marks)
    record = ConversationRecord(
        id=plan.conversation,
        site=lookup.site.key,
        variant=lookup.site.variant_key,
        head=prompt.head,
        original_head=lookup.original.head,
        route=lookup.route.key,
        turn=prompt.turn,
        examples=plan.examples,
        digests=lookup.digests,
        settings=prompt.settings,
        length=len(prompt.history.blocks),
        prefix_hashes=lookup.matcher.prefix_hashes(),
        estimate=prompt.tokens,
        input_tokens=tokens,
        open_tokens=0 if is_writable else _open_tokens(lookup, tokens, entry),
        cuts=prompt.cuts,
        doomed=doomed,
        tool_set=prompt.tools.set_name,
        given_tool_order=lookup.given.tools.order,
        tool_order=prompt.tools.order,
        argument_orders=prompt.orders,
        lost=lookup.lost,
        write=plan.write,
        timing=timing,
        entries={lookup.route.key: entry} if entry else {},
        compacted=lookup.compacted,
        shard=plan.shard,
        ask_why=facts.unexplained_miss,
        response_id=facts.id,
        keys=lookup.matcher.keys(lookup.match),
    )
    if previous is None:
        return record
    return replace(
        record,
        fresh=False,
        # The provider may not mind a change that we took for a break, and it has the last word.
        lost=INTACT if read >= previous.input_tokens - previous.open_tokens else lookup.lost,
        entries=previous.entries | record.entries,
        compacted=record.compacted or previous.compacted,
        rewritten=lookup.kept_blocks < previous.length - 1,
        ask_why=record.ask_why or previous.ask_why,
        # Other conversations that open alike share the keys of a first request.
        earlier_keys=[] if previous.fresh else [*set(previous.keys).difference(record.keys)],
    )


def _open_tokens(lookup: CacheLookup, tokens: int, entry: PlacedEntry | None) -> int:
    prompt = lookup.prompt
    if entry and entry.place == prompt.end:
        return tokens - entry.entry.tokens
    return tokens - round(
        prompt.prefixes[prompt.end].tokens * tokens / prompt.tokens if prompt.end else 0
    )


def _conversation_updates(
    conversation: ConversationRecord, previous: ConversationRecord | None
) -> list[Update]:
    """The request before this one stays, for a branch to find; the one before that goes."""
    weight = 1 + len(conversation.argument_orders) // 100
    updates = CONVERSATIONS.put_all(conversation.keys, conversation, weight)
    if previous is None or previous.fresh:
        return updates
    if previous.digests.messages != conversation.digests.messages:
        updates.append(TEXTS.drop(previous.digests.messages))
    return CONVERSATIONS.put_all(previous.earlier_keys, None) + updates
