"""All that is known about a request before any decision: what it follows, and what is warm."""

from typing import NamedTuple

from msgspec import Struct

from langcache.planning import candidates
from langcache.planning.context import CallContext, Quote, Route, Settings
from langcache.planning.layout import Layout, Situation, lay_out
from langcache.planning.matching import ConversationMatcher, Match
from langcache.planning.prompt import WHOLE, Place, Prompt
from langcache.planning.records import (
    ALL_LOST,
    ENTRIES,
    INTACT,
    ConversationRecord,
    Digests,
    Entry,
    RouteState,
)
from langcache.planning.remedies import route_state
from langcache.planning.sites import CallSite, resolve_call_site, variant_name
from langcache.planning.tables import TEXTS, Snapshot

LONGEST_TAIL = 64
"""Blocks. Clearing old tool results moves along behind the end by fewer than this."""
SHORT_HISTORY = 3
"""Blocks. A history of fewer that is all lost may be only a question with an unsaved note."""
SHRUNK = 0.9
"""A prompt whose start was replaced is taken for compacted if it shrank to this share."""


class CacheLookup(Struct, frozen=True, kw_only=True):
    """A request, the conversation that it continues, and the cache entries that it can read."""

    context: CallContext
    route: Route
    route_state: RouteState
    now: float
    original: Prompt
    """As the application wrote it."""
    given: Prompt
    """The same, unless `append_only` has rearranged it."""
    prompt: Prompt
    """As it is to be sent."""
    layout: Layout
    others_exist: bool
    """Other workers send to this route too, and share no store with this one."""
    matcher: ConversationMatcher
    match: Match | None
    previous: ConversationRecord | None
    is_direct: bool
    """It follows the previous request, with no turn on another worker in between."""
    steps_back: bool
    """It retries, edits or branches from an earlier turn, so it has no new reply."""
    site: CallSite
    digests: Digests
    scale: float
    """Real tokens for each estimated one."""
    tokens: int
    same_head: bool
    """As the previous request's, and sent to the same route with the same settings."""
    kept_blocks: int
    """How many blocks of the previous history this request sends again as they were."""
    shared_estimate: int
    """How much of the conversation's previous prompt this one begins with, unscaled."""
    lost: int | None
    """How many blocks the previous request lost from its end, or `ALL_LOST`. `None` where that
    says nothing of the next request, as after a compaction or a retry."""
    tail_blocks: int
    """How many of this request's last blocks the next one is expected to lack."""
    compacted: bool
    forks: bool
    """Another request of this process has held more of its history than its previous one did."""
    turn_ends: list[Place]
    """Where its conversation's earlier requests ended, the latest first."""
    last_turn_end: Place | None
    layers: list[Place]
    """Where other conversations may part from this one. Empty if all lie inside a warm entry."""
    seen: dict[Place, Entry]
    """The prefixes that were sent before, of those that were looked up."""
    warm: Place | None
    """The longest entry that is known to be alive."""
    warm_tokens: int
    stock_ttl: int
    """The lifetime of stock caching's entries."""

    def tokens_at(self, place: Place) -> int:
        """Estimate the provider's count of the prompt up to a place."""
        return round(self.prompt.prefixes[place].tokens * self.scale)

    @property
    def resumed(self) -> Place | None:
        """An earlier turn with this head, in a conversation that has had another head since."""
        return None if self.same_head else _resumed(self.seen, self.layers)

    @property
    def may_hold_stale_thinking(self) -> bool:
        """Its history has thinking, and is not known to have grown only by its own replies."""
        if "thinking" not in self.given.history.first:
            return False
        previous, reply = self.previous, self.context.latest_reply
        if previous is None or previous.doomed or not (self.same_head and self.is_direct):
            return True
        # Another node may have written the latest reply, to a prompt of its own.
        is_anothers = bool(reply and reply.id and reply.id != previous.response_id)
        return is_anothers or self.kept_blocks < previous.length


class _Past(NamedTuple):
    """How a request stands to the one that it continues."""

    previous: ConversationRecord | None
    on_this_route: bool
    same_head: bool
    kept: int
    steps_back: bool
    compacted: bool
    forks: bool


class _Found(NamedTuple):
    """The records of a prompt's prefixes."""

    seen: dict[Place, Entry]
    warm: Place | None
    layers: list[Place]


def look_up(
    given: Prompt,
    context: CallContext,
    route: Route,
    settings: Settings,
    snapshot: Snapshot,
    now: float,
) -> CacheLookup:
    """Find a request's conversation and call site, lay it out, and see what of it is cached."""
    variant = variant_name(given, context.origin)
    matcher = ConversationMatcher(given, context.origin, variant)
    match = matcher.find(snapshot, context.compacted)
    site = resolve_call_site(given, context, variant, snapshot)
    state = route_state(route.key, snapshot)
    layout = lay_out(
        Situation(given, context, route.rules, settings, match, site, state, snapshot, now)
    )
    prompt, length = layout.prompt, len(given.history.blocks)
    tools = prompt.tools.digest
    digests = Digests(
        prompt.digest(tools),
        prompt.digest(tools + prompt.system.digest),
        matcher.keys_at[length - 1][0],
    )
    past = _compare(prompt, context, route, digests, match, matcher.reply_end, snapshot)
    previous, ends = past.previous, candidates.turn_ends(prompt, length)
    scale = (
        previous.input_tokens / previous.estimate
        if previous and past.on_this_route
        else state.scale
    )
    found = _find_entries(prompt, context, route, match, past, ends, snapshot, now)
    tokens, lost = round(prompt.tokens * scale), _lost(past, found)
    return CacheLookup(
        context=context,
        route=route,
        route_state=state,
        now=now,
        original=context.original_prompt or given,
        given=given,
        prompt=prompt,
        layout=layout,
        others_exist=state.others_until > now,
        matcher=matcher,
        match=match,
        previous=previous,
        is_direct=match is not None and match.is_direct,
        steps_back=past.steps_back,
        site=site,
        digests=digests,
        scale=scale,
        tokens=tokens,
        same_head=past.same_head,
        kept_blocks=past.kept,
        shared_estimate=_shared_estimate(prompt, past, found),
        lost=lost,
        tail_blocks=site.variant.tail_blocks if lost is None else _last_loss(lost, previous),
        compacted=past.compacted,
        forks=past.forks,
        turn_ends=ends,
        last_turn_end=ends[0] if ends else None,
        layers=found.layers,
        seen=found.seen,
        warm=found.warm,
        warm_tokens=min(tokens, found.seen[found.warm].tokens) if found.warm else 0,
        stock_ttl=given.requested_ttl or route.rules.ttls[0],
    )


def quote(lookup: CacheLookup, settings: Settings) -> Quote:
    """Price a request by what is warm."""
    route, entry = lookup.route, lookup.seen[lookup.warm] if lookup.warm else None
    rates = route.prices(lookup.tokens, lookup.now)
    return Quote(
        route.provider,
        route.model,
        lookup.tokens,
        lookup.warm_tokens,
        entry.expires if entry else None,
        entry.ttl if entry else route.rules.lifetimes(settings.ttl)[0],
        rates or route.rules.usual_rates,
        rates is not None,
        route.price_list,
    )


def _compare(
    prompt: Prompt,
    context: CallContext,
    route: Route,
    digests: Digests,
    match: Match | None,
    reply_end: int,
    snapshot: Snapshot,
) -> _Past:
    kept = _kept_blocks(prompt, match) if match else 0
    own = match.previous.length if match and match.continues else 0
    forks = own < prompt.seen_before < len(prompt.history.blocks)
    if match is None or not match.continues:
        return _Past(None, False, False, kept, False, context.compacted, forks)
    previous, here = match.previous, match.previous.route == route.key
    same_head = here and (previous.digests.system, previous.settings) == (
        digests.system,
        prompt.settings,
    )
    steps_back = prompt.turn <= previous.turn and (kept > reply_end or not prompt.turn)
    compacted = context.compacted or _was_compacted(prompt, match, snapshot)
    return _Past(previous, here, same_head, kept, steps_back, compacted, forks)


def _kept_blocks(prompt: Prompt, match: Match) -> int:
    """The shared blocks, up to the first call whose arguments have changed their order."""
    sent, orders = match.previous.argument_orders, prompt.orders
    if orders[: len(sent)] == sent:
        return match.shared
    calls = zip(prompt.history.calls, orders, sent, strict=False)
    reordered = (index for index, ours, theirs in calls if ours != theirs)
    return min(match.shared, next(reordered, match.shared))


def _was_compacted(prompt: Prompt, match: Match, snapshot: Snapshot) -> bool:
    """By someone else: in one step the history lost its older part, and the prompt shrank."""
    previous, history = match.previous, prompt.history
    if history.summaries and history.summaries[-1] >= match.shared:
        return True
    shrank = prompt.tokens < previous.estimate * SHRUNK and not previous.rewritten
    if not shrank or match.shared >= min(previous.length, len(history.blocks)) - 1:
        return False
    # A history that keeps its start and loses its end is only stored without its latest steps.
    before = snapshot.get(TEXTS, previous.digests.messages) if match.shared else None
    return before is None or before.blocks[-1].own in {block.own for block in history.blocks}


def _find_entries(
    prompt: Prompt,
    context: CallContext,
    route: Route,
    match: Match | None,
    past: _Past,
    turn_ends: list[Place],
    snapshot: Snapshot,
    now: float,
) -> _Found:
    """Look for the conversation's longest entry, and then for those that it shares with others."""
    own = match.previous.entries.get(route.key) if match else None
    seen, warm = dict[Place, Entry](), None

    def find(place: Place) -> Entry | None:
        prefix = prompt.prefixes[place]
        entry = snapshot.get(ENTRIES, prefix.key)
        if own and own.key == prefix.key and (entry is None or entry.expires < own.entry.expires):
            entry = own.entry
        if entry is None or entry.layout != prefix.layout:
            return None
        seen[place] = entry
        return entry

    written_at = own.place if own and past.previous else None
    for place in _own_places(prompt, context, past, turn_ends, written_at):
        # With the same head, a prefix that was sent unwritten may well lie behind a written one.
        if (entry := find(place)) and (entry.expires or not past.same_head):
            warm = place if entry.expires > now else None
            break
    layers = _layers_to_check(prompt, past, warm, now)
    for place in layers:
        if (entry := find(place)) and entry.expires > now:
            warm = max(place, warm or place)
    return _Found(seen, warm, layers)


def _own_places(
    prompt: Prompt,
    context: CallContext,
    past: _Past,
    turn_ends: list[Place],
    written_at: Place | None,
) -> list[Place]:
    """Where an entry of this conversation's may lie, the longest first."""
    shared = past.kept if past.same_head else len(prompt.history.blocks)
    if prompt.turn and prompt.history.replies[-1] > shared:
        turn_ends = candidates.turn_ends(prompt, shared)
    if written_at and written_at[0] < prompt.history_start + shared and written_at not in turn_ends:
        index, offset = written_at
        if (
            prompt.blocks[index].markable
            if offset == WHOLE
            else offset in prompt.cuts.get(index, ())
        ):
            turn_ends = sorted([written_at, *turn_ends], reverse=True)
    return candidates.request_ends(prompt, is_summary=context.kind == "summary") + turn_ends


def _layers_to_check(prompt: Prompt, past: _Past, warm: Place | None, now: float) -> list[Place]:
    """Inside a conversation's own warm entry, layers save it nothing.

    They are still looked at once a minute, to note for other conversations that they are in use.
    """
    previous, forks = past.previous, past.forks
    is_inside = warm is not None and past.same_head and warm[0] >= prompt.history_start
    if previous and is_inside and not forks and previous.timing.started // 60 == now // 60:
        return []
    return candidates.layers(prompt, first=previous is None, forks=forks)


def _shared_estimate(prompt: Prompt, past: _Past, found: _Found) -> int:
    if past.same_head:
        return prompt.head_tokens + (past.kept and prompt.history.blocks[past.kept - 1].tokens)
    return prompt.prefixes[max(found.seen)].tokens if past.previous and found.seen else 0


def _lost(past: _Past, found: _Found) -> int | None:
    if past.previous is None or past.compacted or not past.on_this_route:
        return None
    if not past.same_head:
        return INTACT if _resumed(found.seen, found.layers) else ALL_LOST
    if past.steps_back:
        return None
    lost = past.previous.length - past.kept
    return lost if lost <= LONGEST_TAIL and (past.kept or lost < SHORT_HISTORY) else ALL_LOST


def _last_loss(lost: int, previous: ConversationRecord | None) -> int:
    """A note may be added to only every other request, so the one before counts too."""
    return max(0, lost or (previous and previous.lost) or 0)


def _resumed(seen: dict[Place, Entry], layers: list[Place]) -> Place | None:
    longest = max(seen, default=None)
    return None if longest in layers else longest
