"""Evaluates a response: what is now warm, and what that teaches."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from langcache.planning.context import Quote
from langcache.planning.forecast import stock_usage
from langcache.planning.layout import Thinking
from langcache.planning.learning import read_from_others, site_updates, ttl_updates
from langcache.planning.pauses import ConversationTiming
from langcache.planning.planner import Plan
from langcache.planning.prompt import CHARS_PER_TOKEN, Place
from langcache.planning.records import (
    CONVERSATIONS,
    INTACT,
    PREFIXES,
    ROUTES,
    ConversationRecord,
    Entry,
    Prefix,
    RouteState,
)
from langcache.planning.rules import HOUR
from langcache.planning.shadow import Write
from langcache.planning.tables import PRIVATE, TEXTS, Snapshot, Update
from langcache.planning.usage import Usage

ESTIMATE_SLACK = 1.05
"""A marker whose estimated place is so little beyond what was cached did write its entry."""
BLOCK_BYTES = 400  # a Block, its digest and its places in lists
SECTION_BYTES = 3000
"""About what an empty Section takes in memory, with its key."""


class Answer(NamedTuple):
    """What a provider's response showed."""

    sent_at: float
    ended_at: float
    usage: Usage | None = None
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

    @property
    def counted(self) -> Usage | None:
        """The usage, if it counts this request's prompt just once."""
        usage = self.usage
        return usage if usage and usage.input > 0 and not usage.several_passes else None


class Result(NamedTuple):
    """What follows from an answer."""

    entry: Entry | None
    """The longest that the request left."""
    conversation: ConversationRecord | None
    after: Quote
    """For the same prompt again, by the provider's counts."""
    stock: Usage | None
    """The counts that stock caching would have had, where they differ from the real ones."""
    updates: list[Update]


def evaluate(plan: Plan, answer: Answer, snapshot: Snapshot) -> Result:
    """Work out what an answer shows, and the changes to the store that follow from it."""
    lookup, counted, prompt = plan.lookup, answer.counted, plan.lookup.prompt
    tokens = counted.input if counted else max(1, lookup.tokens)
    read = counted.billable()[0] if counted else 0
    from_others = read_from_others(plan, read, snapshot)
    entries = entries_left(plan, answer.sent_at, counted)
    entry = entries[-1] if entries else None
    updates = [
        ROUTES.change(
            PRIVATE + lookup.route.key, partial(_route, plan, answer, tokens, from_others)
        ),
        *_sent_prefixes(plan, {each.place for each in entries}),
        *(PREFIXES.put(key, prefix, prefix.lifetime) for key, prefix, _ in entries),
        *_texts(plan, snapshot),
    ]
    stock = conversation = None
    if counted and lookup.context.kind != "prewarm":
        duration = answer.ended_at - answer.sent_at
        stock, written = stock_usage(plan, counted, duration, from_others, snapshot)
        updates += written
    if plan.timing and answer.complete:
        timing = replace(plan.timing, reply=answer.tool or "")
        updates += ttl_updates(plan, timing, counted, stock) if counted else []
        conversation = _conversation(plan, answer, timing, tokens, read, entry)
        updates += _remember(conversation, lookup.previous)
        updates += site_updates(plan, round(read * prompt.tokens / tokens), from_others)
    held = entry.prefix if entry else None
    after = plan.quote._replace(
        tokens=tokens,
        warm_tokens=held.tokens if held else 0,
        warm_until=held.expires if held else None,
        ttl=held.ttl if held else plan.quote.ttl,
    )
    return Result(entry, conversation, after, stock, updates)


def entries_left(plan: Plan, sent_at: float, usage: Usage | None) -> list[Entry]:
    """The entries that a request wrote or renewed, shortest first. With no `usage`, as planned."""
    lookup, warm, markers = plan.lookup, plan.warm, plan.markers
    prompt, rules, longest_ttl = lookup.prompt, lookup.route.rules, None
    scale = usage.input / prompt.tokens if usage else lookup.scale
    read, written = usage.billable() if usage else (lookup.warm_tokens, 0)
    is_exact = usage is not None and usage.written is not None and rules.max_marks > 0
    if warm and read:
        ttl = lookup.seen[warm].ttl
        # No provider says that a read renews the entries inside the one read, nor Claude that a
        # write outlives the entry that it builds on.
        markers = {p: t for p, t in markers.items() if p > warm or not rules.max_marks}
        markers[warm] = ttl
        longest_ttl = ttl if rules.lookback > 1 else None
    entries, places = [], sorted(markers)
    for place in places:
        tokens = round(prompt.tokens_at(place) * scale)
        if tokens < rules.min_tokens or (is_exact and tokens > (read + written) * ESTIMATE_SLACK):
            continue
        if is_exact and place == places[-1]:
            tokens = read + written
        ttl = min(markers[place], longest_ttl or markers[place])
        layout = prompt.layout_hash(place)
        prefix = Prefix(
            lookup.now, tokens, layout, sent_at + ttl, ttl, False, _new_write(plan, place)
        )
        entries.append(Entry(prompt.key(place), prefix, place))
    return entries


def _route(
    plan: Plan, answer: Answer, tokens: int, from_others: bool, old: RouteState | None
) -> RouteState:
    lookup, state = plan.lookup, old or RouteState()
    # What a provider adds to a short prompt says nothing of how it counts text.
    is_long = tokens >= lookup.route.rules.min_tokens
    return replace(
        state,
        scale=tokens / lookup.prompt.tokens if is_long else state.scale,
        others_until=lookup.now + HOUR if from_others else state.others_until,
        thinks=state.thinks or answer.thinks,
    )


def _sent_prefixes(plan: Plan, written: set[Place]) -> list[Update]:
    """What was sent and not written, which is the evidence for writing it next time."""
    lookup, prompt, updates = plan.lookup, plan.lookup.prompt, []
    places = {*lookup.layers, prompt.end}
    if plan.boundaries and not written.issuperset([prompt.end]):
        places.add(plan.boundaries.before_tail)
    for place in filter(None, places - written) if plan.timing else ():
        write = _new_write(plan, place)
        if seen := lookup.seen.get(place):
            prefix = replace(seen, sent_at=lookup.now, write=write)
        else:
            layout = prompt.layout_hash(place)
            prefix = Prefix(lookup.now, lookup.tokens_at(place), layout, write=write)
        updates.append(PREFIXES.change(prompt.key(place), partial(_unless_newer, prefix)))
    return updates


def _unless_newer(prefix: Prefix, held: Prefix | None) -> Prefix:
    """A concurrent call may have written it meanwhile."""
    is_newer = held is not None and held.layout == prefix.layout and held.expires > prefix.expires
    return held if held and is_newer else prefix


def _new_write(plan: Plan, place: Place) -> Write | None:
    """The request's shadow write, if that is what first holds this place."""
    write = plan.write
    return write if write and plan.lookup.prompt.tokens_at(place) > write.ends[0] else None


def _texts(plan: Plan, snapshot: Snapshot) -> Iterator[Update]:
    """Sections are kept to spare the next request their parsing, and to say what changed."""
    lookup = plan.lookup
    for name, (_, section, _) in zip(lookup.digests, lookup.prompt.sections(), strict=True):
        if section.blocks and snapshot.get(TEXTS, name) is not section:
            size = section.tokens * CHARS_PER_TOKEN + section.wide_bytes + SECTION_BYTES
            yield TEXTS.put(name, section, weight=size + len(section.blocks) * BLOCK_BYTES)


def _conversation(
    plan: Plan,
    answer: Answer,
    timing: ConversationTiming,
    tokens: int,
    read: int,
    entry: Entry | None,
) -> ConversationRecord:
    lookup, prompt, previous = plan.lookup, plan.lookup.prompt, plan.lookup.previous
    keys, entries = lookup.matcher.keys(lookup.match), previous.entries if previous else {}
    # The provider may not mind a change that we took for a break, and it has the last word.
    unbroken = previous is not None and read >= previous.input_tokens - previous.open_tokens
    open_tokens = 0
    if prompt.open_turn:
        cached = round(prompt.tokens_at(prompt.end) * tokens / prompt.tokens) if prompt.end else 0
        open_tokens = tokens - (
            entry.prefix.tokens if entry and entry.place == prompt.end else cached
        )
    return ConversationRecord(
        id=plan.conversation,
        site=lookup.site.key,
        variant=lookup.site.variant_key,
        head=prompt.head_digest(),
        route=lookup.route.key,
        turn=prompt.turn,
        examples=plan.examples,
        fresh=previous is None,
        digests=lookup.digests,
        settings=prompt.settings,
        length=len(prompt.history.blocks),
        prefix_hashes=lookup.matcher.prefix_hashes(),
        estimate=prompt.tokens,
        input_tokens=tokens,
        open_tokens=open_tokens,
        cuts=prompt.cuts,
        doomed=answer.dropped_thinking or lookup.layout.thinking is Thinking.DOOMED,
        tool_set=prompt.digest(prompt.tools.set_digest),
        given_tool_order=lookup.given.tools.order,
        tool_order=prompt.tools.order,
        argument_orders=prompt.orders,
        lost=INTACT if unbroken else lookup.lost,
        write=plan.write,
        timing=timing,
        entries=entries | {lookup.route.key: entry} if entry else entries,
        compacted=lookup.compacted or (previous is not None and previous.compacted),
        rewritten=previous is not None and lookup.kept_blocks < previous.length - 1,
        shard=plan.shard,
        ask_why=answer.unexplained_miss or (previous is not None and previous.ask_why),
        response_id=answer.id,
        keys=keys,
        earlier_keys=[key for key in previous.keys if key not in keys] if previous else [],
    )


def _remember(
    conversation: ConversationRecord, previous: ConversationRecord | None
) -> list[Update]:
    """The request before this one stays, for a branch to find; the one before that goes."""
    updates = []
    if previous:
        forget = partial(_unless_of, previous.id)
        updates = [CONVERSATIONS.change(key, forget) for key in previous.earlier_keys]
        if not previous.fresh and previous.digests.messages != conversation.digests.messages:
            updates.append(TEXTS.drop(previous.digests.messages))
    weight = 1 + len(conversation.argument_orders) // 100
    return updates + [
        CONVERSATIONS.put(key, conversation, None, weight) for key in conversation.keys
    ]


def _unless_of(conversation: bytes, held: ConversationRecord | None) -> ConversationRecord | None:
    return None if held is None or held.id == conversation else held
